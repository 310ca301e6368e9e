"""What a save sealed can be resumed, and what it has lost since cannot."""

import transformers
from transformers.trainer_callback import ExportableState

from hf_safe_save import SafeAdapterSave, latest_checkpoint, verify
from support import ranks
from support.training import WithHead, train


def test_a_state_past_our_own_limits_still_resumes(base, tmp_path):
    class Remembers(transformers.TrainerCallback, ExportableState):
        def state(self):
            return {"args": {}, "attributes": {"seen": "x" * 9_000_000}}

    def job(**options):
        return train("single", base, tmp_path, [SafeAdapterSave(), Remembers()], **options).state.global_step

    ranks.run(1, lambda: job(max_steps=2))
    assert ranks.run(1, lambda: job(resume=True))[0].logged("Resuming from") == 1


def test_a_wrappers_state_that_is_gone_sends_all_to_the_checkpoint_before(base, tmp_path):
    def job(**options):
        train("single", base, tmp_path, [SafeAdapterSave()], adapt=WithHead, **options)

    ranks.run(1, job)
    (tmp_path / "checkpoint-4/model.safetensors").unlink()
    assert verify(tmp_path / "checkpoint-4").resumable is False
    assert latest_checkpoint(tmp_path) == str(tmp_path / "checkpoint-2")
    ranks.run(1, lambda: job(resume=True))
