"""LoRA fine-tuning whose saves are proven. Run it again after a crash, and it resumes.

python examples/finetune.py MODEL TEXT_FILE --output_dir out
torchrun --nproc_per_node 8 examples/finetune.py MODEL TEXT_FILE --output_dir out --deepspeed zero3.json
MIRROR=s3://bucket/run python examples/finetune.py MODEL TEXT_FILE --output_dir out
"""

import os
import sys
from pathlib import Path

from peft import LoraConfig, get_peft_model
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForLanguageModeling,
    HfArgumentParser,
    Trainer,
    TrainingArguments,
)

from hf_safe_save import SafeAdapterSave

name, text_file, *flags = sys.argv[1:]
(args,) = HfArgumentParser(TrainingArguments).parse_args_into_dataclasses(flags)

tokenizer = AutoTokenizer.from_pretrained(name)
tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
lines = [line for line in Path(text_file).read_text().splitlines() if line.strip()]
model = AutoModelForCausalLM.from_pretrained(name)
model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", r=16, target_modules="all-linear"))

trainer = Trainer(
    model=model,
    args=args,
    train_dataset=[{"input_ids": ids} for ids in tokenizer(lines, truncation=True, max_length=512).input_ids],
    data_collator=DataCollatorForLanguageModeling(tokenizer, mlm=False),
    processing_class=tokenizer,
    callbacks=[SafeAdapterSave(auto_resume=True, mirror=os.environ.get("MIRROR") or None)],
)
# It continues from the newest whole checkpoint, if any. The adapter ends up in OUTPUT_DIR/final_adapter.
trainer.train()
