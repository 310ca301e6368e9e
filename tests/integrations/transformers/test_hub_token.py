"""No file of a protected run holds `hub_token`, and the Trainer can still use it."""

import pytest
import torch

from hf_safe_save import SafeAdapterSave
from support import ranks
from support.hub import record_uploads
from support.training import Trainer, train

TOKEN = "hf_NotARealToken"


class SavesItsOwnWay(Trainer):
    def _save(self, output_dir=None, state_dict=None):
        self.model.save_pretrained(output_dir)
        torch.save(self.args, f"{output_dir}/training_args.bin")


@pytest.mark.core
@pytest.mark.parametrize(
    ("ours", "kind"),
    [
        ({"subdir": "copy"}, Trainer),
        ({"background": True}, Trainer),
        ({}, SavesItsOwnWay),
        ({"guard_trainer": False}, Trainer),
    ],
)
def test_no_file_holds_it(base, tmp_path, ours, kind):
    is_guarded = ours.get("guard_trainer", True)

    def job():
        record_uploads()
        callbacks = [SafeAdapterSave(mirror=tmp_path / "mirror", **ours)]
        trainer = train(
            "single",
            base,
            tmp_path / "run",
            callbacks,
            trainer_class=kind,
            hub_token=TOKEN,
            push_to_hub=is_guarded,
        )
        if is_guarded:
            trainer.args.model_init_kwargs = {"token": TOKEN}
            trainer.push_to_hub()
        return trainer.args.hub_token

    assert ranks.run(1, job)[0].value == TOKEN
    assert len(list(tmp_path.rglob("training_args.bin"))) >= 6
    assert [
        path for path in tmp_path.rglob("*") if path.is_file() and TOKEN.encode() in path.read_bytes()
    ] == []
    assert torch.load(tmp_path / "run/checkpoint-2/training_args.bin", weights_only=False).max_steps == 4
