"""The examples and the demo, run as they stand on a tiny model."""

import os
import runpy
import subprocess
import sys
from pathlib import Path

import peft
import pytest

from support import oracle, ranks
from support.backends import needs_newest
from support.models import save_tiny_llama

ROOT = Path(__file__).parents[2]


def run_example(name, *arguments):
    def job():
        sys.argv = [name, *map(str, arguments)]
        model = runpy.run_path(str(ROOT / "examples" / name))["model"]
        return oracle.live_parameters(model)

    return ranks.run(1, job)[0]


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text.txt").write_text("\n".join(f"w{i} w{i + 1} w{i + 2}" for i in range(16)))
    return tmp_path / "text.txt"


@pytest.mark.quick
def test_finetune_and_its_restart(base, text, tmp_path):
    flags = ["--output_dir", tmp_path / "out", "--use_cpu", "--report_to", "none", "--max_steps"]
    run_example("finetune.py", base, text, *flags, 2)
    again = run_example("finetune.py", base, text, *flags, 4)
    assert again.logged("Resuming from") == 1
    oracle.assert_same_lora(tmp_path / "out/final_adapter", again.value)
    assert isinstance(
        peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "out/final_adapter"), peft.PeftModel
    )


def test_own_loop(base, text, tmp_path):
    run_example("own_loop.py", base, text, tmp_path / "out", 2)
    again = run_example("own_loop.py", base, text, tmp_path / "out", 4)
    assert again.logged("Resuming from") == 1
    oracle.assert_same_lora(tmp_path / "out/final_adapter", again.value)


@needs_newest
@pytest.mark.exhaustive
@pytest.mark.parametrize("flags", [[], ["--without-deepspeed"]])
def test_the_demo(tmp_path, flags):
    # Large weights, so that a tiny model's losses are above the demo's tolerance.
    base = save_tiny_llama(tmp_path, initializer_range=0.5)
    command = [sys.executable, ROOT / "scripts/demo.py", "--model", base, "--steps", "16", *flags]
    done = subprocess.run(
        command, env={**os.environ, "PYTHONPATH": str(ROOT)}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    rows = [line.split() for line in done.stdout.splitlines() if line.startswith(("stock", "with"))]
    assert [row[-1] for row in rows] == ["WRONG", "right"] * 2, done.stdout
    assert [row[-2] for row in rows[1::2]] == ["0.000"] * 2
