"""Times `export` of the standard adapter, which needs no new base, and measures the memory that it takes.

python -m benchmarks export
"""

import os
import statistics
import tempfile
import time
from pathlib import Path

from benchmarks.merging import in_new_process, resident


def generate(folder, sizes):
    """The standard adapter as an rsLoRA, so that every layer is rewritten, and a tiny one to warm up with."""
    import peft
    import transformers

    from hf_safe_save import save_adapter

    tiny = {**sizes, "num_hidden_layers": 1, "vocab_size": 64}
    for home, config in ((folder, sizes), (folder / "tiny", tiny)):
        transformers.LlamaForCausalLM(transformers.LlamaConfig(**config)).save_pretrained(home / "base")
        model = transformers.LlamaForCausalLM.from_pretrained(home / "base")
        lora = peft.LoraConfig(r=64, target_modules="all-linear", use_rslora=True, init_lora_weights=False)
        save_adapter(peft.get_peft_model(model, lora), home / "adapter")


def run(folder, turn):
    """The seconds and the peak of memory, both after the imports."""
    from hf_safe_save import export

    export(folder / "tiny/adapter", folder / f"tiny/output-{turn}", server="vllm")
    Path("/proc/self/clear_refs").write_text("5")
    before, start = resident("VmRSS"), time.perf_counter()
    if not (report := export(folder / "adapter", folder / f"output-{turn}", server="vllm")).ok:
        raise SystemExit(str(report.findings))
    return time.perf_counter() - start, resident("VmHWM") - before


def main():
    from benchmarks.saving import SMOL

    with tempfile.TemporaryDirectory(dir=os.environ.get("BENCH_DIR")) as scratch:
        in_new_process(generate, Path(scratch), SMOL)
        size = Path(scratch, "adapter/adapter_model.safetensors").stat().st_size
        seconds, memory = zip(*(in_new_process(run, Path(scratch), turn) for turn in range(3)), strict=True)
    print("| Adapter | `export` | Memory |\n|---|---|---|")
    print(f"| {size / 1e6:.0f} MB | {statistics.median(seconds):.1f} s | {max(memory) / size:.1f}x |")
