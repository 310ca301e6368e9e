"""A LoRA for sentence-transformers. Nothing in it names this package, and it resumes after a crash.

hf-safe-save run --auto-resume -- python examples/embeddings.py MODEL --output_dir out
"""

import sys

from datasets import Dataset
from peft import LoraConfig
from sentence_transformers import (
    SentenceTransformer,
    SentenceTransformerTrainer,
    SentenceTransformerTrainingArguments,
)
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss
from transformers import HfArgumentParser

name, *flags = sys.argv[1:]
(args,) = HfArgumentParser(SentenceTransformerTrainingArguments).parse_args_into_dataclasses(flags)

model = SentenceTransformer(name)
model.add_adapter(LoraConfig(task_type="FEATURE_EXTRACTION", r=8, target_modules=["query", "value"]))
pairs = Dataset.from_list([{"anchor": f"{i} + {i}", "positive": f"{2 * i}"} for i in range(32)])

# SentenceTransformer("OUTPUT_DIR/final_adapter") loads the result.
SentenceTransformerTrainer(model, args, pairs, loss=MultipleNegativesRankingLoss(model)).train()
