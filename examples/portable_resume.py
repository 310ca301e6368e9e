"""Train on two ZeRO-3 ranks, lose them halfway, and finish in one process.

torchrun --nproc_per_node 2 examples/portable_resume.py MODEL TEXT_FILE OUTPUT_DIR
python examples/portable_resume.py MODEL TEXT_FILE OUTPUT_DIR
"""

import os
import sys
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForLanguageModeling,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)

from hf_safe_save import SafeAdapterSave, latest_checkpoint

name, text_file, output_dir = sys.argv[1:]
ranks = int(os.environ.get("WORLD_SIZE", 1))
on_cpu = torch.cuda.device_count() < ranks

ZERO3 = {
    "zero_optimization": {"stage": 3, "reduce_bucket_size": 1_000_000},
    "train_micro_batch_size_per_gpu": "auto",
    "gradient_accumulation_steps": "auto",
    "gradient_clipping": "auto",
}
if ranks > 1 and on_cpu:
    os.environ.update(DS_ACCELERATOR="cpu", ACCELERATE_TORCH_DEVICE="cpu", LOCAL_SIZE=str(ranks))
    import deepspeed

    # DeepSpeed would first compile its own collectives for the CPU. gloo's do the same job.
    deepspeed.ops.__compatible_ops__.update(
        {op: False for op in deepspeed.ops.__compatible_ops__ if "comm" in op}
    )
    deepspeed.init_distributed("gloo")


class StopHalfway(TrainerCallback):
    """Stands in for the loss of a node."""

    def on_save(self, args, state, control, **kwargs):
        control.should_training_stop |= ranks > 1


args = TrainingArguments(
    output_dir,
    deepspeed=ZERO3 if ranks > 1 else None,
    use_cpu=on_cpu,
    max_steps=8,
    save_steps=4,
    learning_rate=1e-3,
    per_device_train_batch_size=2,
    # The same global batch on any number of ranks keeps the order of the data.
    gradient_accumulation_steps=2 // ranks,
    report_to="none",
)
tokenizer = AutoTokenizer.from_pretrained(name)
tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
lines = [line for line in Path(text_file).read_text().splitlines() if line.strip()]
torch.manual_seed(0)
model = AutoModelForCausalLM.from_pretrained(name)
model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", r=8, target_modules=["q_proj", "v_proj"]))

trainer = Trainer(
    model=model,
    args=args,
    train_dataset=[{"input_ids": ids} for ids in tokenizer(lines, truncation=True, max_length=512).input_ids],
    data_collator=DataCollatorForLanguageModeling(tokenizer, mlm=False),
    processing_class=tokenizer,
    callbacks=[SafeAdapterSave(portable=True), StopHalfway()],
)
trainer.train(resume_from_checkpoint=latest_checkpoint(output_dir))
