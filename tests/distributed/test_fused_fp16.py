"""A fused optimizer skips an overflowed step inside its kernel, and accelerate does not hear of it."""

import pytest
import torch

from hf_safe_save import SafeAdapterSave
from support import ranks
from support.training import build_trainer


@pytest.mark.parametrize(("scale", "learns", "warnings"), [(2.0**127, True, 0), (1.0, False, 1)])
def test_only_steps_that_were_taken_count_as_steps(base, tmp_path, scale, learns, warnings):
    def job():
        trainer = build_trainer("single", base, tmp_path, [SafeAdapterSave()], optim="adamw_torch_fused")
        # accelerate makes one only for a GPU.
        trainer.accelerator.scaler = scaler = torch.amp.GradScaler("cpu", init_scale=scale)
        trained = [parameter for parameter in trainer.model.parameters() if parameter.requires_grad]
        for parameter in trained:
            parameter.register_hook(lambda gradient: gradient * (1e30 if learns else 0))
        before = [parameter.clone() for parameter in trained]
        trainer.train()
        assert all(map(torch.equal, before, trained))
        assert (scaler.get_scale() < scale) == learns
        assert not trainer.optimizer.step_was_skipped

    assert ranks.run(1, job)[0].logged("adapter-unchanged") == warnings
