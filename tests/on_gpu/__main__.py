"""`make test-gpu`: saves on a real GPU, beside stock's. Without one, the same cases run on CPU ranks."""

import argparse
import importlib.util
import os
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

NEEDED = ("torch", "transformers", "peft", "accelerate", "safetensors", "numpy", "xxhash", "rich", "regex")
# The benchmark's standard work: the layers of SmolLM2-135M, with an adapter of 78 MB.
MODEL = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30}
MODEL.update(num_attention_heads=9, num_key_value_heads=3)
SECONDS_FOR_A_CASE = 180
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}


def environment(device, rank, world, port):
    """Each rank takes itself for a node with one device, which is how two can share it under any NCCL."""
    variables = {**os.environ, "OMP_NUM_THREADS": "1"}
    if device == "cuda":
        variables["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    else:
        variables.update(CUDA_VISIBLE_DEVICES="", DS_ACCELERATOR="cpu", ACCELERATE_TORCH_DEVICE="cpu")
    if world > 1:
        variables.update(RANK=str(rank), WORLD_SIZE=str(world), LOCAL_RANK="0", LOCAL_WORLD_SIZE="1")
        variables.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), GLOO_SOCKET_IFNAME="lo")
        variables.update(NCCL_HOSTID=f"rank{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
        variables.update(NCCL_NVLS_ENABLE="0", NCCL_MAX_CTAS="2")
    return variables


def launch(name, world, device, base, folder):
    """Fresh processes, as CUDA does not survive a fork. Raises with the end of their output."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "on_gpu.cases", name, device, str(base), str(folder)]
    with open(folder / "log", "a") as log:
        ranks = [
            subprocess.Popen(command, env=environment(device, rank, world, port), stdout=log, stderr=log)
            for rank in range(world)
        ]
    deadline = time.monotonic() + SECONDS_FOR_A_CASE
    try:
        while None in (codes := [rank.poll() for rank in ranks]) and not any(codes):
            if time.monotonic() > deadline:
                break
            time.sleep(0.1)
    finally:
        for rank in ranks:
            rank.kill()
            rank.wait()
    output = (folder / "log").read_text(errors="replace")
    assert codes == [0] * world, f"The ranks ended with {codes}:\n{output[-6000:]}"
    assert "hf_safe_save WARNING" not in output, output[-6000:]


def main():
    if missing := [name for name in NEEDED if not importlib.util.find_spec(name)]:
        sys.exit(f"Every case is skipped: {sys.executable} lacks {', '.join(missing)}.")
    os.environ.update(OFFLINE)
    import torch

    from on_gpu import cases
    from support.models import save_tiny_llama

    parser = argparse.ArgumentParser(prog="python -m on_gpu", description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"of {', '.join(cases.CASES)}; all by default")
    parser.add_argument("--cpu", action="store_true", help="on CPU ranks, even if there is a GPU")
    options = parser.parse_args()
    if unknown := set(options.cases) - cases.CASES.keys():
        parser.error(f"there is no case {min(unknown)!r}")
    device = "cuda" if torch.cuda.is_available() and not options.cpu else "cpu"
    if device == "cuda":
        print(f"torch {torch.__version__} on {torch.cuda.get_device_name()}. Memory is the whole device's.")
    else:
        print(f"torch {torch.__version__} on CPU ranks: NO GPU IS TESTED. Memory is rank 0's resident set.")
    print("\n| Case | Result | Stock | Default | Background |\n" + "| --- " * 5 + "|")
    failures, started = [], time.monotonic()
    with tempfile.TemporaryDirectory() as scratch:
        base = save_tiny_llama(Path(scratch, "base"), **MODEL)
        for name in options.cases or cases.CASES:
            folder, cells = Path(scratch, name), []
            folder.mkdir()
            if reason := cases.what_is_missing(name, device):
                result = f"skipped: {reason}"
            else:
                try:
                    launch(name, cases.CASES[name].world, device, base, folder)
                    result, costs = "passed", cases.judge(folder).values()
                    cells = [f"{c['pause'] * 1000:,.0f} ms, {c['memory'] / 1e6:,.0f} MB" for c in costs]
                except Exception as error:
                    result = "FAILED"
                    failures.append(f"\n{name}: {type(error).__name__}: {error}")
            print("|", " | ".join([name, result, *cells]), "|", flush=True)
    print(*failures, f"\n{len(failures)} failed, in {time.monotonic() - started:.0f} s.", sep="\n")
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
