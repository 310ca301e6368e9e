"""PPO with LoRA on TRL's Trainer-based PPOTrainer (TRL 0.13 to 1.12). The callback is the only addition.

python examples/trl_ppo.py
torchrun --nproc_per_node 2 examples/trl_ppo.py
accelerate launch --use_deepspeed --zero_stage 3 examples/trl_ppo.py
"""

import argparse
import os

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from hf_safe_save import SafeAdapterSave

try:
    from trl.experimental.ppo import PPOConfig, PPOTrainer
except ImportError:
    from trl import PPOConfig, PPOTrainer

parser = argparse.ArgumentParser()
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument(
    "--reward-model", help="by default --model with an untrained head, which scores at random"
)
parser.add_argument("--output-dir", default="outputs/trl_ppo")
options = parser.parse_args()

on_cpu = not torch.cuda.is_available()
args = PPOConfig(
    output_dir=options.output_dir,
    total_episodes=8,
    per_device_train_batch_size=2,
    num_ppo_epochs=1,
    response_length=8,
    num_sample_generations=0,
    learning_rate=1e-4,
    save_steps=2,
    report_to="none",
    bf16=False,
    gradient_checkpointing=False,
    use_cpu=on_cpu,
    ddp_backend="gloo" if on_cpu and "RANK" in os.environ else None,
)
tokenizer = AutoTokenizer.from_pretrained(options.model, padding_side="left")
prompts = Dataset.from_list(
    [{"input_ids": tokenizer(f"The number after {n} is").input_ids} for n in range(64)]
)

# Every rank must make up the same head.
torch.manual_seed(args.seed)
reward_model, value_model = (
    AutoModelForSequenceClassification.from_pretrained(
        options.reward_model or options.model, num_labels=1
    ).float()
    for _ in range(2)
)
trainer = PPOTrainer(
    args=args,
    processing_class=tokenizer,
    model=AutoModelForCausalLM.from_pretrained(options.model).float(),
    ref_model=None,
    reward_model=reward_model,
    value_model=value_model,
    train_dataset=prompts,
    eval_dataset=prompts,
    peft_config=LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj", "v_proj"]),
    callbacks=[SafeAdapterSave()],
)
trainer.train()
trainer.save_model()
