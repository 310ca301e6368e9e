"""On real devices, over NCCL. These start fresh processes: the test process is set up for the CPU."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers

from hf_safe_save import SafeAdapterSave
from support import oracle
from support.models import token_rows
from support.training import ARGUMENTS, lora

pytestmark = pytest.mark.gpu
ROOT = Path(__file__).parents[2]


def zero3(**zero):
    sizes = {"train_micro_batch_size_per_gpu": "auto", "gradient_accumulation_steps": "auto"}
    return {
        "deepspeed": {
            **sizes,
            "zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0, **zero},
        }
    }


SETUPS = {
    "plain": {},
    "zero3": zero3(),
    "zero3-offload": zero3(offload_param={"device": "cpu"}),
    "fsdp2": {"fsdp": True, "fsdp_config": {"version": 2}},
    "device-map": {},
}


@pytest.mark.parametrize(
    ("setup", "world", "devices"),
    [*((setup, n, n) for setup in SETUPS if setup != "device-map" for n in (1, 2)), ("device-map", 0, 2)],
)
def test_training(base, tmp_path, setup, world, devices):
    if torch.cuda.device_count() < devices:
        pytest.skip(f"needs {devices} CUDA devices")
    environment = {
        k: v for k, v in os.environ.items() if k not in ("DS_ACCELERATOR", "ACCELERATE_TORCH_DEVICE")
    }
    environment["PYTHONPATH"] = os.pathsep.join([str(ROOT), str(ROOT / "tests")])
    launcher = ["-m", "torch.distributed.run", "--standalone", f"--nproc_per_node={world}"] if world else []
    subprocess.run(
        [sys.executable, *launcher, __file__, setup, base, tmp_path], env=environment, check=True, timeout=600
    )
    oracle.assert_same_lora(tmp_path / "checkpoint-4", torch.load(tmp_path / "live.pt", map_location="cpu"))


def main(setup, base, folder):
    args = transformers.TrainingArguments(folder, **ARGUMENTS, **SETUPS[setup])
    first = dict.fromkeys(["model.embed_tokens", "model.rotary_emb", "model.layers.0"], 0)
    places = {**first, "model.layers.1": 1, "model.norm": 1, "lm_head": 1} if setup == "device-map" else None
    model = lora(transformers.AutoModelForCausalLM.from_pretrained(base, device_map=places))
    trainer = transformers.Trainer(model, args, train_dataset=token_rows(), callbacks=[SafeAdapterSave()])
    trainer.train()
    assert places or "nccl" in torch.distributed.get_backend()
    live = oracle.live_parameters(trainer.model)
    if args.process_index == 0:
        torch.save(live, Path(folder, "live.pt"))


if __name__ == "__main__":
    main(*sys.argv[1:])
