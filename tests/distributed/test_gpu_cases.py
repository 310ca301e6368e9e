"""The cases of `make test-gpu` on CPU ranks, so that a run on a GPU tests the product and not the script."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from on_gpu import cases
from support import ranks

IN_CI = ("fp16", "device-map", "zero3")


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.exhaustive] * (name not in IN_CI)) for name in cases.CASES]
)
def test_case(base, tmp_path, name):
    if reason := cases.what_is_missing(name, "cpu"):
        pytest.skip(reason)
    outcomes = ranks.run(
        cases.CASES[name].world, lambda: cases.run(name, "cpu", base, tmp_path), ranks_per_node=1
    )
    assert not outcomes[0].logged("hf_safe_save WARNING")
    assert all(cost["pause"] > 0 for cost in cases.judge(tmp_path).values())


@pytest.mark.exhaustive
def test_the_command():
    command = ["make", "test-gpu", f"PYTHON={sys.executable}", "CASES=--cpu bf16 ddp"]
    environment = {
        k: v for k, v in os.environ.items() if k not in ("DS_ACCELERATOR", "ACCELERATE_TORCH_DEVICE")
    }
    done = subprocess.run(
        command, cwd=Path(__file__).parents[2], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count("| passed |") == 2
    assert "NO GPU IS TESTED" in done.stdout
