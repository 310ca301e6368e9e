"""A new backend is one subclass and one entry in `BACKENDS`."""

import json

import pytest

from hf_safe_save import SafeAdapterSave, verify
from hf_safe_save.backends import BACKENDS, Backend
from support import ranks
from support.training import train


class Mine(Backend):
    @classmethod
    def detect(cls, model, setup):
        return cls("mine", setup)

    def can_load(self, saved_by, world_size):
        return saved_by == self.name


@pytest.mark.core
def test_a_registered_backend_is_sealed_by_name_and_decides_what_it_can_resume(base, tmp_path):
    def job(folder, *, registered, **options):
        if registered:
            BACKENDS.insert(0, Mine)
        return train("single", base, tmp_path / folder, [SafeAdapterSave()], **options).state.global_step

    ranks.run(1, lambda: job("mine", registered=True))
    halfway = tmp_path / "mine/checkpoint-2"
    assert json.loads((halfway / "safe_save.json").read_text())["backend"] == "mine"
    assert verify(halfway).resumable
    assert ranks.run(1, lambda: job("again", registered=True, resume=halfway))[0].value == 4

    ranks.run(1, lambda: job("plain", registered=False))
    other = tmp_path / "plain/checkpoint-2"
    ranks.refused(1, lambda: job("refused", registered=True, resume=other), "backend-changed")
