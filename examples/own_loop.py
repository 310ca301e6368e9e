"""`save_adapter` in a loop of your own, under whatever sharding accelerate is configured for.

accelerate launch examples/own_loop.py MODEL TEXT_FILE OUTPUT_DIR
"""

import sys
from pathlib import Path

import torch
from accelerate import Accelerator
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from hf_safe_save import save_adapter

name, text_file, output_dir = sys.argv[1:]
accelerator = Accelerator()
tokenizer = AutoTokenizer.from_pretrained(name)
lines = [line for line in Path(text_file).read_text().splitlines() if line.strip()]
loader = torch.utils.data.DataLoader([torch.tensor(ids) for ids in tokenizer(lines).input_ids], batch_size=1)

model = get_peft_model(AutoModelForCausalLM.from_pretrained(name), LoraConfig(task_type="CAUSAL_LM"))
optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-4)
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
for ids in loader:
    accelerator.backward(model(input_ids=ids, labels=ids).loss)
    optimizer.step()
    optimizer.zero_grad()

# On every rank, with the wrapped model, and with no gathering of your own.
save_adapter(model, output_dir, is_main_process=accelerator.is_main_process)
