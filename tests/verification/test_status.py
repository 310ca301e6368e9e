"""`CheckpointStatus`: what each state of a checkpoint means, and how little is read to say so."""

import builtins
import json
import shutil
from collections import Counter
from pathlib import Path

import numpy
import pytest
from safetensors.numpy import save_file

from hf_safe_save import latest_checkpoint, verify
from hf_safe_save.verification.latest import list_checkpoints
from hf_safe_save.verification.status import CheckpointStatus

FIXTURES = Path(__file__).parents[1] / "fixtures"
SEAL, STATE = "safe_save.json", "trainer_state.json"
STAGES = ("writing", "awaits_seal", "sealed", "finished")


@pytest.fixture
def checkpoint(tmp_path):
    return shutil.copytree(FIXTURES / "checkpoint_v2/checkpoint-2", tmp_path / "checkpoint-2")


@pytest.fixture
def opened(monkeypatch):
    """How often each file has been opened, by name."""
    counts, real = Counter(), builtins.open

    def counting(file, *args, **kwargs):
        counts[Path(str(file)).name] += 1
        return real(file, *args, **kwargs)

    monkeypatch.setattr(builtins, "open", counting)
    return counts


def in_state(state):
    def change(folder):
        (folder / SEAL).write_text(json.dumps({**json.loads((folder / SEAL).read_text()), "state": state}))

    return change


def without(*names):
    return lambda folder: [(folder / name).unlink() for name in names]


def assert_all_agree(checkpoint, obstacle):
    verdict = CheckpointStatus(checkpoint).verdict
    assert obstacle in verdict.obstacle if obstacle else verdict.resumable
    assert verify(checkpoint).resumable == (not obstacle)
    assert latest_checkpoint(checkpoint.parent) == (None if obstacle else str(checkpoint))


@pytest.mark.parametrize(
    ("change", "stages", "obstacle"),
    [
        (in_state("writing"), {"writing"}, "did not finish"),
        (in_state("saved"), {"awaits_seal", "finished"}, ""),
        (in_state("complete"), {"sealed", "finished"}, ""),
        (in_state("unknown"), {"finished"}, "seal is unreadable"),
        (without(STATE), {"sealed", "finished"}, f"no {STATE}"),
        (without("optimizer.pt"), {"sealed", "finished"}, "lost optimizer.pt"),
        (without(SEAL, "optimizer.pt", "scheduler.pt"), {"finished"}, ""),
        (without(SEAL, STATE), set(), f"no {STATE}"),
    ],
)
def test_each_state_of_a_checkpoint(checkpoint, change, stages, obstacle):
    change(checkpoint)
    status = CheckpointStatus(checkpoint)
    assert {stage for stage in STAGES if getattr(status, stage)} == stages
    assert bool(status.verdict.doubt) == ("awaits_seal" in stages)
    assert_all_agree(checkpoint, obstacle)


def test_a_folder_that_is_not_there(tmp_path):
    status = CheckpointStatus(tmp_path / "checkpoint-3")
    assert (status.step, status.finished, status.verdict.obstacle) == (3, False, "there is no such folder")


def test_what_retention_asks_reads_only_the_seal(checkpoint, opened):
    assert [(status.sealed, status.finished) for status in list_checkpoints(checkpoint.parent)] == [
        (True, True)
    ]
    assert opened == {SEAL: 1}


def test_a_second_question_reads_nothing_again(checkpoint, opened):
    status = CheckpointStatus(checkpoint)
    assert status.verdict.resumable
    assert "optimizer.pt" in opened
    opened.clear()
    assert status.verdict.resumable
    assert status.adapter(checkpoint).ok
    assert status.files.changed_for_resuming() == []
    assert not opened


@pytest.mark.parametrize(
    ("files", "indexed", "obstacle"),
    [
        ({"model.safetensors": "lm_head.weight"}, [], ""),
        ({"model.safetensors": "v_head.weight"}, [], "no adapter"),
        ({"a.safetensors": "lm_head.weight", "b.safetensors": "v_head.weight"}, ["a", "b"], ""),
        ({"a.safetensors": "lm_head.weight"}, ["a", "b"], "lost b.safetensors"),
        ({"model-00001-of-00002.safetensors": "lm_head.weight"}, [], "no weights"),
    ],
)
def test_a_full_model_resumes_if_the_trainer_could_load_it(checkpoint, files, indexed, obstacle):
    without(SEAL, "optimizer.pt", "scheduler.pt", "adapter_config.json", "adapter_model.safetensors")(
        checkpoint
    )
    for name, key in files.items():
        save_file({key: numpy.ones(2)}, checkpoint / name)
    if indexed:
        index = {"weight_map": {name: f"{name}.safetensors" for name in indexed}}
        (checkpoint / "model.safetensors.index.json").write_text(json.dumps(index))
    verdict = CheckpointStatus(checkpoint).verdict
    assert obstacle in verdict.obstacle if obstacle else verdict.resumable
