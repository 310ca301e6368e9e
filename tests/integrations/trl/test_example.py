"""examples/trl_ppo.py, as a user would start it on two ranks."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from hf_safe_save import verify
from support import oracle, ranks, reinforcement

ROOT = Path(__file__).parents[3]


@pytest.mark.skipif(not reinforcement.HAS_TRAINER_PPO, reason="needs TRL 0.13 to 1.12")
def test_the_ppo_example_runs_under_torchrun(base, tmp_path):
    torchrun = ["-m", "torch.distributed.run", "--nproc_per_node=2", f"--master_port={ranks.free_port()}"]
    script = [ROOT / "examples/trl_ppo.py", "--model", base, "--output-dir", tmp_path]
    paths = os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])
    subprocess.run([sys.executable, *torchrun, *script], env={**os.environ, "PYTHONPATH": paths}, check=True)
    assert verify(tmp_path).proven
    model = oracle.reload(base, tmp_path)
    assert all(torch.any(value) for name, value in model.named_parameters() if "lora_B" in name)
