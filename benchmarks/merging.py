"""Times `merge` beside PEFT's merge_and_unload, axolotl's merge by shards, and a plain copy of the base.

python -m benchmarks.merging [--gigabytes 0.5 5] [--repeats 3]

The first run installs axolotl, without its dependencies, into .venvs/axolotl-merge.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).parents[1]
WAYS = ("ours", "peft", "axolotl", "copy")
AXOLOTL = ROOT / ".venvs/axolotl-merge"


def install_axolotl():
    """Only what its merge imports, so that all ways run on the same torch and PEFT."""
    pins = (ROOT / "stacks/axolotl.no-deps.txt").read_text().split()
    wanted = [pin for pin in pins if pin.partition("==")[0] in ("axolotl", "click", "colorama")]
    if not (AXOLOTL / "axolotl").exists():
        command = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", AXOLOTL]
        subprocess.run([*command, *wanted], check=True)


def generate(folder, gigabytes):
    """A Llama in bf16, and a LoRA of rank 16 on all its linear layers."""
    import peft
    import torch
    import transformers

    if gigabytes:
        generate(folder / "tiny", 0)
    width = 64 if not gigabytes else 1024 if gigabytes < 2 else 2048
    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "vocab_size": 32000}
    layers = max(1, round((gigabytes * 1e9 / 2 - 64000 * width) / (16 * width**2)))
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=layers, **sizes))
    model = model.bfloat16().to_empty(device="cpu")
    noise = (torch.randn(32000 * width) * 0.02).bfloat16()
    for parameter in model.parameters():
        parameter.data.copy_(noise[: parameter.numel()].view_as(parameter))
    model.save_pretrained(folder / "base", max_shard_size="2GB")
    model.name_or_path = str(folder / "base")
    config = peft.LoraConfig(
        task_type="CAUSAL_LM", r=16, target_modules="all-linear", init_lora_weights=False
    )
    peft.get_peft_model(model, config).save_pretrained(folder / "adapter")
    return {"largest": 4 * max(parameter.numel() for parameter in model.parameters())}


def resident(field):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(field))


def run(folder, way):
    """The seconds and the peak of memory, both after the imports."""
    # PEFT and transformers import much on first use.
    once(folder / "tiny", way)
    Path("/proc/self/clear_refs").write_text("5")
    return once(folder, way)


def once(folder, way):
    if way != "copy":
        import peft
        import torch
        from transformers import LlamaForCausalLM

        from hf_safe_save import merge
    if way == "axolotl":
        sys.path.append(str(AXOLOTL))
        from axolotl.cli.utils.lora_merge import merge_lora_sharded_efficient

    output, before, start = folder / "output", resident("VmRSS"), time.perf_counter()
    if way == "ours":
        if not (report := merge(folder / "adapter", output)).ok:
            raise SystemExit(str(report.findings))
    elif way == "peft":
        base = LlamaForCausalLM.from_pretrained(folder / "base", torch_dtype=torch.bfloat16)
        peft.PeftModel.from_pretrained(base, folder / "adapter").merge_and_unload().save_pretrained(output)
    elif way == "axolotl":
        merge_lora_sharded_efficient(folder / "base", folder / "adapter", output)
    else:
        shutil.copytree(folder / "base", output)
    for path in output.iterdir():
        with open(path, "rb") as file:
            os.fsync(file.fileno())
    result = {"seconds": time.perf_counter() - start, "memory": resident("VmHWM") - before}
    shutil.rmtree(output)
    return result


def in_new_process(function, folder, argument):
    call = f"{function.__name__}(Path({str(folder)!r}), {argument!r})"
    home = Path(function.__code__.co_filename).stem
    code = f"import json; from benchmarks.{home} import *; print(json.dumps({call})); os.sync()"
    # The tests' set-up, which the other parts use, leaves torch one thread.
    environment = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
    environment.update(HF_HUB_OFFLINE="1", AXOLOTL_DO_NOT_TRACK="1")
    done = subprocess.run([sys.executable, "-c", code], cwd=ROOT, env=environment, capture_output=True)
    if done.returncode:
        raise SystemExit(done.stderr.decode())
    return json.loads(done.stdout.splitlines()[-1])


def row(folder, gigabytes, repeats):
    largest = in_new_process(generate, folder, gigabytes)["largest"]
    base, adapter = (sum(f.stat().st_size for f in (folder / n).iterdir()) for n in ("base", "adapter"))
    runs = [{way: in_new_process(run, folder, way) for way in WAYS} for _ in range(repeats)]
    ours, *others = (statistics.median(turn[way]["seconds"] for turn in runs) for way in WAYS)
    memory = [max(turn[way]["memory"] for turn in runs) for way in WAYS[:3]]
    return [
        f"{base / 1e9:.1f} GB",
        f"{ours:.1f} s",
        *(f"{seconds:.1f} s, {ours / seconds:.2f}x" for seconds in others),
        *(f"{size / 1e6:,.0f} MB" for size in (memory[0], 4 * largest + adapter, *memory[1:])),
    ]


def main(argv=()):
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--gigabytes", type=float, nargs="+", default=[0.5, 5], help="the sizes of the bases")
    parser.add_argument("--repeats", type=int, default=3, help="each time is the median of so many runs")
    arguments = parser.parse_args(argv)
    install_axolotl()
    # Each way is synced to the disk. Beside its time is the ratio of ours to it.
    print("| Base | `merge` | PEFT | axolotl | Copy | Memory | Bound | PEFT's | axolotl's |")
    print("|---" * 9 + "|")
    for gigabytes in arguments.gigabytes:
        with tempfile.TemporaryDirectory(dir=os.environ.get("BENCH_DIR")) as scratch:
            print("| " + " | ".join(row(Path(scratch), gigabytes, arguments.repeats)) + " |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
