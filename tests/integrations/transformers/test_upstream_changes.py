"""Changes that a later release might make. Each leaves the run protected, or is named when it is not."""

import errno
import inspect
import os
import shutil
import textwrap
from pathlib import Path

import pytest
import transformers
import transformers.trainer

from hf_safe_save import SafeAdapterSave, latest_checkpoint, verify
from support import oracle, ranks
from support.backends import needs_newest
from support.faults import FileOperations, failing
from support.hub import record_uploads
from support.training import Trainer, checkpoints, on, own_slice, train
from support.writer import join_writer

pytestmark = pytest.mark.core
PROTECTED, PARTLY, WARNING = (
    "This run is protected",
    "This run is only partly protected",
    "hf_safe_save WARNING",
)
DECORATOR = """
import functools
def decorate(method):
    @functools.wraps(method)
    def wrapper(*args, **kwargs):
        return method(*args, **kwargs)
    return wrapper
"""


def decorate(*names, module="transformers.utils.deprecation"):
    exec(DECORATOR, scope := {"__name__": module})
    for name in names:
        setattr(Trainer, name, scope["decorate"](getattr(Trainer, name)))


def edit(old, new, *, renames=True):
    """Compiles each of the Trainer's methods again, with `new` in place of `old`."""
    for name, method in list(vars(Trainer).items()):
        if inspect.isfunction(method) and old in (source := inspect.getsource(method)) and name != "__init__":
            exec(textwrap.dedent(source).replace(old, new), vars(transformers.trainer), scope := {})
            if renames:
                delattr(Trainer, name)
            for new_name, function in scope.items():
                setattr(Trainer, new_name, function)


@pytest.mark.parametrize("module", ["transformers.utils.deprecation", "torch.utils._contextlib", "my_script"])
def test_decorated_pushes_wait_for_the_seal_and_leave_out_working_files(base, tmp_path, module):
    def job():
        decorate("_push_from_checkpoint", "push_to_hub", module=module)
        uploads, operations = record_uploads(), FileOperations(tmp_path)
        operations.armed = True
        train("single", base, tmp_path, [SafeAdapterSave()], push_to_hub=True).push_to_hub()
        assert "open /adapter_model.safetensors" not in operations.seen
        return uploads

    (tmp_path / "export").mkdir()
    (tmp_path / "export/_safe_save_previous.README.md").touch()
    outcome = ranks.run(1, job)[0]
    assert ["adapter_model.safetensors" in files for files in outcome.value] == [True] * 3
    assert not [name for files in outcome.value for name in files if name.startswith("export/")]
    assert not outcome.logged(WARNING)


@pytest.mark.parametrize("module", ["transformers.utils.deprecation", "torch.utils._contextlib", "my_script"])
def test_only_a_scripts_decorator_counts_as_an_override(base, tmp_path, module):
    def job():
        decorate("_save_checkpoint", "save_model", "_save", "_load_best_model", module=module)
        return oracle.observe(train("single", base, tmp_path, [SafeAdapterSave(background=True)]))

    outcome = ranks.run(1, job)[0]
    assert outcome.logged(WARNING) == outcome.logged("[saved-in-foreground]") == (module == "my_script")
    oracle.assert_holds(base, tmp_path / "checkpoint-4", outcome.value)


def test_the_last_sane_checkpoint_outlives_a_renamed_step_of_the_loop(base, tmp_path):
    class Rising(Trainer):
        def evaluate(self, *args, **kwargs):
            self.control.should_evaluate = False
            return {"eval_epoch": self.state.epoch}

    def job():
        edit("_maybe_log_save_evaluate", "_after_step")
        assert not hasattr(Trainer, "_maybe_log_save_evaluate")
        explode = on("on_step_end", lambda *given: own_slice(given[-1]).fill_(1e25), 4)
        best = {"eval_strategy": "steps", "eval_steps": 2, "metric_for_best_model": "epoch"}
        options = {"greater_is_better": True, "save_total_limit": 1, "trainer_class": Rising}
        return train("single", base, tmp_path, [SafeAdapterSave(), explode], **best, **options).args

    outcome = ranks.run(1, job)[0]
    assert checkpoints(tmp_path) == ["checkpoint-2", "checkpoint-4"]
    assert outcome.logged(PROTECTED) == outcome.value.save_total_limit == 1


@needs_newest
@pytest.mark.parametrize("background", [False, True])
def test_a_speed_up_that_is_missing_is_skipped(base, tmp_path, background):
    def job():
        from torch.distributed.checkpoint import state_dict

        state_dict._gather = vars(state_dict).pop("_gather_state_dict")
        source = inspect.getsource(state_dict._maybe_full_or_cpu_state_dict)
        exec(source.replace("_gather_state_dict", "_gather"), vars(state_dict))
        edit("_save_rng_state", "_save_random_state")
        callbacks, full = [SafeAdapterSave(background=background)], {"state_dict_type": "FULL_STATE_DICT"}
        return oracle.observe(train("fsdp2", base, tmp_path, callbacks, fsdp=full))

    outcome = ranks.run(2, job)[0]
    assert (outcome.logged(PROTECTED), outcome.logged(WARNING)) == (1, 0)
    oracle.assert_holds(base, tmp_path / "checkpoint-4", outcome.value)
    assert verify(tmp_path / "checkpoint-4").resumable


@pytest.mark.parametrize("name", ["_save_checkpoint", "_load_from_checkpoint", None])
def test_without_the_guard_the_opening_line_says_so(base, tmp_path, name):
    def job():
        if name:
            edit(name, f"{name}_v2")
        return oracle.observe(train("single", base, tmp_path, [SafeAdapterSave(guard_trainer=bool(name))]))

    outcome = ranks.run(1, job)[0]
    assert (outcome.logged(PROTECTED), outcome.logged(PARTLY)) == (0, 1)
    assert outcome.logged(f"no method {name}") == outcome.logged(WARNING) == bool(name)
    oracle.assert_holds(base, latest_checkpoint(tmp_path), outcome.value)


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("_save_checkpoint", "not written by _save_checkpoint"),
        ("_push_from_checkpoint", "Pushes do not wait"),
    ],
)
def test_a_method_that_is_still_there_and_no_longer_called_is_named(base, tmp_path, name, words):
    def job():
        record_uploads()
        edit(name, f"{name}_v2", renames=False)
        return oracle.observe(train("single", base, tmp_path, [SafeAdapterSave()], push_to_hub=True))

    outcome = ranks.run(1, job)[0]
    assert outcome.logged("[guard-unavailable]") == outcome.logged(words) == 1
    oracle.assert_holds(base, latest_checkpoint(tmp_path), outcome.value)


def test_deleting_before_the_seal_is_named_and_the_only_checkpoint_left_then_stays(base, tmp_path):
    def rotate(*args, output_dir, **kwargs):
        for older in sorted(Path(output_dir).glob("checkpoint-*"))[:-1]:
            shutil.rmtree(older)

    def job():
        rotate.__globals__["__name__"] = "transformers.trainer_utils"
        transformers.trainer.rotate_checkpoints = Trainer._rotate_checkpoints = rotate
        full = on("on_step_end", lambda *_: (join_writer(), failing(os, "fsync", errno.ENOSPC)), 4)
        train("single", base, tmp_path, [SafeAdapterSave(), full], save_total_limit=1)

    (outcome,) = ranks.refused(1, job, "write-failed")
    assert outcome.logged("An older checkpoint was deleted before the new one was sealed") == 1
    assert latest_checkpoint(tmp_path) == str(tmp_path / "checkpoint-4")


@pytest.mark.skipif(not hasattr(transformers.TrainingArguments, "enable_jit_checkpoint"), reason="too old")
def test_a_checkpoint_on_sigterm_that_the_guard_does_not_know_is_named(base, tmp_path):
    def job():
        from transformers import trainer_jit_checkpoint as module

        exec(inspect.getsource(module).replace("jit_manager", "manager"), vars(module))
        train("single", base, tmp_path, [SafeAdapterSave()], enable_jit_checkpoint=True)

    outcome = ranks.run(1, job)[0]
    assert (outcome.logged(PARTLY), outcome.logged("Not protected: the checkpoint on SIGTERM")) == (1, 2)
