"""Times `verify` beside a plain read, and `repair` beside DeepSpeed's zero_to_fp32.py.

python -m benchmarks.rescue [--megabytes 512] [--layers 30] [--repeats 5]
"""

import argparse
import contextlib
import importlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

ROOT = Path(__file__).parents[1]
FLOAT_TYPES = ("float64", "float32", "bfloat16", "float16", "float8_e4m3fn", "float8_e5m2")
# SmolLM2-135M's layers. With r=64 on every linear layer, 30 of them give 420 tensors and 78 MB.
WIDTHS = {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3}
# A child's peak memory starts at its parent's, so a small process starts the one that is measured.
MEASURE = (
    "import resource, subprocess, sys, time; start = time.perf_counter();"
    "subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL);"
    "print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
)


def seconds(action):
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def measure(*words):
    """The seconds and the peak resident megabytes of one Python process."""
    command = [sys.executable, "-c", MEASURE, sys.executable, *map(str, words)]
    elapsed, peak = subprocess.run(command, cwd=ROOT, check=True, capture_output=True).stdout.split()
    return float(elapsed), int(peak) * (1 if sys.platform == "darwin" else 1024) / 1e6


def medians(runs):
    return [statistics.median(column) for column in zip(*runs, strict=True)]


def plain_read(path):
    buffer = bytearray(256 * 1024)
    with open(path, "rb", buffering=0) as file:
        while file.readinto(buffer):
            pass


def write_adapter(folder, dtype_name, megabytes):
    import torch
    from safetensors.torch import save_file

    factor = torch.randn(64, 8192).to(getattr(torch, dtype_name))
    tensors = {}
    for layer in range(max(1, round(megabytes * 1e6 / (2 * factor.nbytes)))):
        module = f"base_model.model.model.layers.{layer}.self_attn.q_proj"
        tensors[f"{module}.lora_A.weight"] = factor.clone()
        tensors[f"{module}.lora_B.weight"] = factor.reshape(8192, 64).clone()
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 64, "lora_alpha": 16, "target_modules": ["q_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder / "adapter_model.safetensors"


def bench_verify(scratch, megabytes, repeats):
    from hf_safe_save import verify

    print("| Type | File | `verify` | Plain read |\n|---|---|---|---|")
    for name in FLOAT_TYPES:
        path = write_adapter(scratch / "large", name, megabytes)
        if not verify(path.parent).ok:
            raise SystemExit(f"The {name} adapter did not verify.")
        actions = (partial(verify, path.parent), partial(plain_read, path))
        ours, read = medians([seconds(action) for action in actions] for _ in range(repeats))
        size = path.stat().st_size
        print(
            f"| {name} | {size / 1e6:.0f} MB | {size / ours / 1e9:.1f} GB/s | {size / read / 1e9:.1f} GB/s |"
        )

    print("\n| Command | Time | Peak memory |\n|---|---|---|")
    for file in (write_adapter(scratch / "small", "float32", 4), path):
        elapsed, peak = medians(measure("-m", "hf_safe_save", "verify", file.parent) for _ in range(repeats))
        print(
            f"| `hf-safe-save verify`, {file.stat().st_size / 1e6:.0f} MB | {elapsed:.2f} s | {peak:.0f} MB |"
        )


def bench_repair(scratch, layers, repeats):
    from support import models, ranks, training

    base = models.save_tiny_llama(scratch / "base", num_hidden_layers=layers, **WIDTHS)

    def train():
        adapt = partial(training.lora, r=64, target_modules="all-linear")
        training.train("zero3", base, scratch / "run", adapt=adapt, max_steps=1, save_steps=1)

    # The ranks' logs are not the benchmark's output.
    with open(os.devnull, "w") as quiet, contextlib.redirect_stdout(quiet):
        ranks.run(2, train, limit=900)
    checkpoint = scratch / "run/checkpoint-1"
    (checkpoint / "adapter_model.safetensors").unlink(missing_ok=True)
    ours, theirs = [], []
    for repeat in range(repeats):
        output = scratch / f"repaired{repeat}"
        ours.append(measure("-m", "hf_safe_save", "repair", checkpoint, "--output", output))
        theirs.append(measure(checkpoint / "zero_to_fp32.py", checkpoint, scratch / f"converted{repeat}"))
    size = (output / "adapter_model.safetensors").stat().st_size / 1e6
    for name, runs in (("hf-safe-save repair", ours), ("zero_to_fp32.py", theirs)):
        elapsed, peak = medians(runs)
        print(f"| `{name}`, {size:.0f} MB from 2 ZeRO-3 ranks | {elapsed:.2f} s | {peak:.0f} MB |")


def main(argv=()):
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--megabytes", type=int, default=512, help="the size of the file that is verified")
    parser.add_argument("--layers", type=int, default=30, help="the depth of the model that is repaired")
    parser.add_argument("--repeats", type=int, default=5, help="each figure is the median of so many runs")
    arguments = parser.parse_args(argv)
    sys.path.insert(0, str(ROOT / "tests"))
    # Before torch is imported: it sets the environment that forked CPU ranks need.
    importlib.import_module("conftest")
    with tempfile.TemporaryDirectory() as scratch:
        bench_verify(Path(scratch), arguments.megabytes, arguments.repeats)
        bench_repair(Path(scratch), arguments.layers, arguments.repeats)


if __name__ == "__main__":
    main(sys.argv[1:])
