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
    live = run_example("own_loop.py", base, text, tmp_path / "out").value
    oracle.assert_same_lora(tmp_path / "out", live)


@needs_newest
@pytest.mark.parametrize("flags", [[], pytest.param(["--without-deepspeed"], marks=pytest.mark.exhaustive)])
def test_the_demo(base, flags):
    command = [sys.executable, ROOT / "scripts/demo.py", "--model", base, "--steps", "2", *flags]
    done = subprocess.run(
        command, env={**os.environ, "PYTHONPATH": str(ROOT)}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    (ours,) = [line for line in done.stdout.splitlines() if line.startswith("with SafeAdapterSave")]
    assert ours.endswith("0.000   right")
    assert "WRONG" in done.stdout or "stock save was right" in done.stdout
