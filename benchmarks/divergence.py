"""Times the look at the trained weights that follows each logged step."""

import statistics
import types

import peft
import transformers

from benchmarks.rescue import WIDTHS, seconds
from hf_safe_save.checkpointing.divergence import is_suspected
from support import ranks


def look():
    base = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(**WIDTHS, num_hidden_layers=30, vocab_size=99)
    )
    model = peft.get_peft_model(base, peft.LoraConfig(r=64, target_modules="all-linear"))
    run = types.SimpleNamespace(model=model, world_size=1)
    return statistics.median(seconds(lambda: is_suspected(run)) for _ in range(21))


def main():
    print(
        f"\nLooking for NaN after a logged step, in one process: {ranks.run(1, look)[0].value * 1000:.0f} ms"
    )
