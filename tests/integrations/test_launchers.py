"""`hf-safe-save run` around real launchers, and a script that knows nothing of the callback."""

import json

import pytest
import torch

from support import launchers, oracle, ranks
from support.backends import needs_newest

pytestmark = needs_newest

SCRIPT = """
import peft, torch, transformers

args = transformers.TrainingArguments(
    "out", max_steps=2, learning_rate=1e-2, use_cpu=True, ddp_backend="gloo", report_to=[]
)
model = transformers.AutoModelForCausalLM.from_pretrained("base")
model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM"))
rows = [{"input_ids": ids, "labels": ids} for ids in torch.arange(4, 68).view(16, 4)]
transformers.Trainer(model, args, train_dataset=rows).train()
if args.process_index == 0:
    torch.save({name: p.detach() for name, p in model.named_parameters()}, "live.pt")
torch.distributed.destroy_process_group()
"""
# Stands in for pdsh and ssh: it runs its command here, in a shell that lacks the caller's Python variables.
PDSH = """#!/bin/bash
shift 5
unset $(compgen -e PYTHON)
exec bash -c "$(sed 's/%n/0/' <<<"$*")"
"""
DEEPSPEED = "deepspeed --hostfile hosts --no_ssh_check --master_addr 127.0.0.1 --master_port {port}"
exhaustive = pytest.mark.exhaustive


@pytest.mark.parametrize(
    "launcher",
    [
        "torchrun --nproc_per_node 2 --master_port {port}",
        pytest.param("accelerate launch --config_file cpu.json --main_process_port {port}", marks=exhaustive),
        pytest.param(DEEPSPEED, marks=exhaustive),
        pytest.param(f"{DEEPSPEED} --force_multi", marks=exhaustive),
    ],
    ids=["torchrun", "accelerate", "deepspeed", "deepspeed-pdsh"],
)
def test_every_rank_gets_the_callback_with_its_options(base, tmp_path, launcher, monkeypatch):
    (tmp_path / "base").symlink_to(base)
    (tmp_path / "train.py").write_text(SCRIPT)
    (tmp_path / "hosts").write_text("localhost slots=2\n")
    # accelerate starts several ranks only for what it takes for a GPU job. The script keeps them on the CPU.
    config = {"compute_environment": "LOCAL_MACHINE", "distributed_type": "MULTI_GPU", "num_processes": 2}
    (tmp_path / "cpu.json").write_text(json.dumps(config))
    (tmp_path / "pdsh").write_text(PDSH)
    (tmp_path / "pdsh").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")

    line = launcher.format(port=ranks.free_port()).split()
    log = launchers.run("--subdir", "my 'copy'", "--", *line, "train.py", cwd=tmp_path)
    assert log.count(f"{launchers.STARTED} backend ddp, 2 ranks, subdir=\"my 'copy'\".") == 1
    assert ("pdsh -S" in log) == ("force_multi" in launcher)
    oracle.assert_same_lora(tmp_path / "out/my 'copy'", torch.load(tmp_path / "live.pt"))
