"""A loop of your own, under any sharding of accelerate's. Run it again after an interruption.

accelerate launch examples/own_loop.py MODEL TEXT_FILE OUTPUT_DIR [STEPS]
"""

import random
import sys
from pathlib import Path

import torch
from accelerate import Accelerator
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from hf_safe_save import Checkpointer

name, text_file, output_dir, steps = (*sys.argv[1:], 100)[:4]
accelerator = Accelerator()
if accelerator.state.deepspeed_plugin:
    # DeepSpeed would take this from a data loader.
    accelerator.state.deepspeed_plugin.deepspeed_config["train_micro_batch_size_per_gpu"] = 1
lines = [line for line in Path(text_file).read_text(encoding="utf-8-sig").splitlines() if line.strip()]
rows = AutoTokenizer.from_pretrained(name)(lines).input_ids
random.Random(0).shuffle(rows)

model = get_peft_model(AutoModelForCausalLM.from_pretrained(name), LoraConfig(task_type="CAUSAL_LM")).train()
optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-4)
model, optimizer = accelerator.prepare(model, optimizer)

# On every rank, with the wrapped model, and with no gathering of your own.
with Checkpointer(output_dir, model, state={"optimizer": optimizer}, save_total_limit=2) as checkpointer:
    for step in range(checkpointer.resume() + 1, int(steps) + 1):
        # The step says which row is next, so the data needs no state.
        row = rows[(step * accelerator.num_processes + accelerator.process_index) % len(rows)]
        ids = torch.tensor([row], device=accelerator.device)
        loss = model(input_ids=ids, labels=ids).loss
        accelerator.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        # `should_save` is true after SIGTERM.
        if step % 20 == 0 or step == int(steps) or checkpointer.should_save(step):
            checkpointer.save(step, metrics={"loss": loss})
