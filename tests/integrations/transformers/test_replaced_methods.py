"""Nothing is deleted or pushed before the seal, whichever of the Trainer's methods a script has replaced."""

import copy
import functools
import os
import shutil
import types
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import save_file

from hf_safe_save import SafeAdapterSave, latest_checkpoint, verify
from hf_safe_save.integrations.transformers.patching import overrides
from support import oracle, ranks
from support.backends import assert_really_running
from support.training import Trainer, build_trainer, checkpoints, on, own_slice


def writes_itself(self, output_dir=None, *args, **kwargs):
    os.makedirs(output_dir, exist_ok=True)
    save_file(peft.get_peft_model_state_dict(self.model), Path(output_dir, "adapter_model.safetensors"))
    self.model.peft_config["default"].save_pretrained(output_dir)
    torch.save(self.args, Path(output_dir, "training_args.bin"))
    Path(output_dir, "mine").touch()


def checkpoints_itself(self, *args, **kwargs):
    folder = Path(self.args.output_dir, f"checkpoint-{self.state.global_step}")
    writes_itself(self, str(folder))
    self.state.save_to_json(str(folder / "trainer_state.json"))
    for older in sorted(folder.parent.glob("checkpoint-*"))[: -self.args.save_total_limit]:
        shutil.rmtree(older)


REPLACEMENTS = {"save_model": writes_itself, "_save": writes_itself, "_save_checkpoint": checkpoints_itself}
PLACES = ["instance, before", "instance, after", "instance, in training", "Trainer", "its class", "subclass"]


def trainer_with(name, function, place, base, folder, callbacks=(), backend="single"):
    """`function` may be None, for one that calls the method which it replaces."""

    def replace(target):
        found = getattr(target, name)
        if isinstance(target, type):
            setattr(target, name, function or functools.wraps(found)(lambda *a, **k: found(*a, **k)))
        else:
            setattr(target, name, types.MethodType(function or (lambda _, *a, **k: found(*a, **k)), target))

    kind = type("Mine", (Trainer,), {}) if place == "subclass" else Trainer
    trainer = build_trainer(backend, base, folder, callbacks, trainer_class=kind, save_total_limit=1)
    if place in ("instance, before", "Trainer", "subclass"):
        replace(trainer if place == "instance, before" else kind)
    SafeAdapterSave(timeout=20).attach(trainer)
    if place in ("instance, after", "its class"):
        replace(trainer if place == "instance, after" else type(trainer))
    if place == "instance, in training":
        trainer.add_callback(on("on_step_end", lambda *_: replace(trainer), step=1))
    return trainer


def poison():
    return on("on_step_end", lambda a, s, c, model: own_slice(model).fill_(float("nan")), step=4)


def combinations():
    for index, name in enumerate(REPLACEMENTS):
        for number, place in enumerate(PLACES):
            for wraps in (False, True):
                in_ci = (number + 2 * wraps + 2) % 3 == index and (name != "_save" or not wraps)
                marks = [] if in_ci else [pytest.mark.exhaustive]
                yield pytest.param(name, place, wraps, marks=marks)


@pytest.mark.parametrize(("name", "place", "wraps"), combinations())
def test_the_last_good_checkpoint_outlives_a_bad_one(base, tmp_path, name, place, wraps):
    function = None if wraps else REPLACEMENTS[name]
    ranks.refused(
        1, lambda: trainer_with(name, function, place, base, tmp_path, [poison()]).train(), "not-finite"
    )
    assert checkpoints(tmp_path) == ["checkpoint-2"]
    assert verify(tmp_path / "checkpoint-2").proven
    assert (tmp_path / "checkpoint-2/mine").exists() != wraps
    assert torch.load(tmp_path / "checkpoint-2/training_args.bin", weights_only=False).save_total_limit == 1


@pytest.mark.core
@pytest.mark.parametrize(
    ("backend", "name", "function"),
    [
        ("single", "save_model", writes_itself),
        ("single", "_save_checkpoint", None),
        pytest.param("zero3", "save_model", writes_itself, marks=pytest.mark.exhaustive),
        pytest.param("zero3", "save_model", None, marks=pytest.mark.exhaustive),
        pytest.param("fsdp2", "_save_checkpoint", None, marks=pytest.mark.exhaustive),
    ],
)
def test_the_limit_is_kept_after_the_seal(base, tmp_path, backend, name, function):
    def job():
        def on_the_writer(self, *args, **kwargs):
            if self.args.should_save:
                function(self, *args, **kwargs)

        replacement = function and on_the_writer
        trainer = trainer_with(name, replacement, "instance, after", base, tmp_path, backend=backend)
        trainer.train()
        assert_really_running(trainer, backend)
        assert type(trainer.args.save_total_limit) is int
        return oracle.observe(trainer)

    live = ranks.run(1 if backend == "single" else 2, job)[0].value
    assert checkpoints(tmp_path) == ["checkpoint-4"]
    assert latest_checkpoint(tmp_path) == str(tmp_path / "checkpoint-4")
    for folder in ("checkpoint-4", "final_adapter"):
        oracle.assert_holds(base, tmp_path / folder, live)


@pytest.mark.core
@pytest.mark.parametrize("fails", [False, True])
def test_a_scripts_own_rotation_and_push_wait_for_the_seal(base, tmp_path, fails):
    class Rotates(Trainer):
        def save_model(self, output_dir=None, _internal_call=False):
            writes_itself(self, output_dir)

        def _save_checkpoint(self, *args, **kwargs):
            super()._save_checkpoint(*args, **kwargs)
            self._rotate_checkpoints()

        def _rotate_checkpoints(self, *args, **kwargs):
            """Keeps the first and the newest."""
            for name in checkpoints(tmp_path)[1:-1]:
                shutil.rmtree(tmp_path / name)

    def job():
        callbacks = [SafeAdapterSave(), *[poison()] * fails]
        options = {"trainer_class": Rotates, "save_steps": 1, "save_total_limit": 1}
        trainer = build_trainer("single", base, tmp_path, callbacks, **options)
        trainer.args.push_to_hub = True
        trainer._push_from_checkpoint = lambda folder: print("PUSHED", verify(folder).proven)
        trainer.train()

    (outcome,) = ranks.refused(1, job, "not-finite") if fails else ranks.run(1, job)
    assert checkpoints(tmp_path) == ["checkpoint-1", "checkpoint-3" if fails else "checkpoint-4"]
    assert outcome.logged("PUSHED") == outcome.logged("PUSHED True") == 4 - fails


def test_a_copy_calls_its_own_replacement_and_removing_the_callback_gives_it_back(base, tmp_path):
    def job():
        trainer = build_trainer("single", base, tmp_path / "original")
        trainer.save_model = replacement = functools.partial(writes_itself, trainer)
        SafeAdapterSave().attach(trainer)
        twin = copy.deepcopy(trainer)
        twin.args.output_dir = str(tmp_path / "twin")
        twin.train()
        trainer.remove_callback(SafeAdapterSave)
        assert trainer.save_model is replacement
        return oracle.observe(twin)

    oracle.assert_holds(base, tmp_path / "twin/checkpoint-4", ranks.run(1, job)[0].value)


@pytest.mark.core
def test_no_method_of_transformers_own_trainers_counts_as_replaced():
    names = ("save_model", "_save", "_save_checkpoint", "_push_from_checkpoint", "_rotate_checkpoints")
    for kind in (Trainer, transformers.Seq2SeqTrainer):
        assert not [name for name in (*names, "_load_best_model") if overrides(object.__new__(kind), name)]


def test_a_function_around_a_failed_checkpoint_finishes_when_training_goes_on(base, tmp_path):
    def job():
        trainer = build_trainer("single", base, tmp_path, [SafeAdapterSave(on_checkpoint_failure="continue")])

        def spoil_save_and_heal(*args, **kwargs):
            weight = own_slice(trainer.model)
            sound = weight.clone()
            weight.fill_(float("nan")) if trainer.state.global_step == 2 else None
            type(trainer)._save_checkpoint(trainer, *args, **kwargs)
            weight.copy_(sound)

        trainer._save_checkpoint = spoil_save_and_heal
        trainer.train()

    assert ranks.run(1, job)[0].logged("step 2 failed and was set aside") == 1
    assert checkpoints(tmp_path) == ["checkpoint-4"]
