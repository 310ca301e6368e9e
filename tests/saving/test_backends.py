"""The callback as the only change to a script, on every backend."""

import json

import pytest
import torch
from support import oracle, ranks
from support.backends import cases, world_of
from support.training import lora, train

from hf_safe_save import SafeAdapterSave, latest_checkpoint, verify

EVERY = ("single", "ddp", "zero1", "zero2", "zero3", "fsdp1", "fsdp2", "tp", "tp+fsdp2")


@pytest.mark.parametrize("backend", cases(*EVERY))
def test_every_folder_holds_the_live_adapter_and_training_is_undisturbed(base, tmp_path, backend):
    def with_dropout(model):
        return lora(
            model, lora_dropout=0.0 if "tp" in backend else 0.3, target_modules=["q_proj", "down_proj"]
        )

    def job(folder, callbacks):
        trainer = train(backend, base, tmp_path / folder, callbacks, adapt=with_dropout)
        trainer.save_model(str(tmp_path / folder / "saved"))
        return oracle.observe(trainer)

    ours = ranks.run(world_of(backend), lambda: job("ours", [SafeAdapterSave(subdir="copy")]))
    stock = ranks.run(world_of(backend), lambda: job("stock", []))

    live, run = ours[0].value, tmp_path / "ours"
    for name, value in stock[0].value["parameters"].items():
        assert torch.equal(value, live["parameters"][name]), name
    for folder in ("checkpoint-4", "checkpoint-4/copy", "copy", "saved"):
        oracle.assert_holds(base, run / folder, live)
        assert {"README.md", "tokenizer_config.json", "training_args.bin"} <= {
            p.name for p in (run / folder).iterdir()
        }
    assert not (run / "adapter_model.safetensors").exists()
    assert verify(run).ok
    assert latest_checkpoint(run) == str(run / "checkpoint-4")
    seal = json.loads((run / "checkpoint-4/safe_save.json").read_text())
    assert (seal["state"], seal["backend"], seal["world_size"]) == ("complete", backend, world_of(backend))

    stock_files = {
        p.relative_to(tmp_path / "stock/checkpoint-4") for p in (tmp_path / "stock/checkpoint-4").rglob("*")
    }
    assert stock_files <= {p.relative_to(run / "checkpoint-4") for p in (run / "checkpoint-4").rglob("*")}
    assert ours[0].logged("Saved and verified 8 tensors") == 4
    assert not any(rank.logged("hf_safe_save WARNING") for rank in ours)
    assert not any(rank.logged("Saved and verified") for rank in ours[1:])
