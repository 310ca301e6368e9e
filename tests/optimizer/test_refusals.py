"""What cannot be resumed is refused by name, and what the stack can resume by itself is not."""

import importlib
import inspect
import json
import shutil

import pytest
import torch
import transformers

from hf_safe_save import SafeSaveError, latest_checkpoint
from support import portable, ranks
from support.backends import needs_newest, world_of
from support.portable import TOLERANCE, copy_of, flip_last_byte, gap, on_ranks, refusal
from support.training import lora, on

exhaustive = pytest.mark.exhaustive


def plain(checkpoint, folder, *, sealed=True):
    """As if it had been saved without the option, or without the callback."""
    copy = copy_of(checkpoint, folder)
    shutil.rmtree(copy / "portable")
    seal = json.loads((copy / "safe_save.json").read_text())
    seal["files"] = {name: size for name, size in seal["files"].items() if not name.startswith("portable/")}
    (copy / "safe_save.json").write_text(json.dumps(seal))
    if not sealed:
        (copy / "safe_save.json").unlink()
    return copy


@pytest.mark.parametrize(
    ("source", "target", "world", "sealed"),
    [
        pytest.param("zero3", "single", 1, True, marks=pytest.mark.core),
        ("zero2", "single", 1, False),
        ("zero3", "zero3", 3, False),
        ("zero2", "zero3", 2, True),
        ("ddp", "zero2", 2, True),
        pytest.param("fsdp2", "single", 1, True, marks=needs_newest),
        pytest.param("single", "fsdp2", 2, True, marks=needs_newest),
        pytest.param("fsdp1", "fsdp2", 2, True, marks=needs_newest),
    ],
)
def test_without_portable_files_the_error_names_the_option(
    base, tmp_path, unbroken, source, target, world, sealed
):
    plain(unbroken(source).halfway, tmp_path, sealed=sealed)
    error = refusal("backend-changed", target, base, tmp_path, True, world=world, portable=False)
    assert "portable=True" in error
    assert [path.name for path in tmp_path.iterdir()] == ["checkpoint-4"]


def test_the_hooks_alone_stop_a_resume_that_dropped_the_optimizer_state(base, tmp_path, unbroken):
    checkpoint = plain(unbroken("zero2").halfway, tmp_path)
    options = {"portable": False, "callback": {"guard_trainer": False}}
    assert "under ZeRO-2 on 2 ranks" in refusal(
        "backend-changed", "single", base, tmp_path, checkpoint, **options
    )


@pytest.mark.parametrize(
    ("source", "target", "world", "sealed"),
    [
        pytest.param("ddp", "single", 1, True, marks=pytest.mark.core),
        ("single", "ddp", 3, False),
        ("zero1", "zero2", 2, True),
        pytest.param("zero2", "zero2", 2, False, marks=exhaustive),
        pytest.param("zero3", "zero3", 2, False, marks=exhaustive),
        pytest.param("fsdp2", "fsdp2", 3, True, marks=needs_newest),
    ],
)
def test_what_the_stack_can_resume_needs_no_option(base, tmp_path, unbroken, source, target, world, sealed):
    plain(unbroken(source).halfway, tmp_path, sealed=sealed)
    # Older Trainers keep the checkpoint's batch size.
    accumulate = 2 if target == "single" else 1
    outcome = on_ranks(target, base, tmp_path, True, world=world, portable=False, accumulate=accumulate)
    assert gap(outcome.value, unbroken(source).weights) < TOLERANCE
    assert not outcome.logged("backend-changed")


MISFITS = {
    "another shape": {"r": 3},
    "are trainable now": {"target_modules": ["q_proj", "down_proj", "k_proj"]},
    "does not have them": {"target_modules": ["q_proj"]},
}


@pytest.mark.parametrize(
    ("source", "target", "reason"),
    [
        *(("zero2", "single", reason) for reason in MISFITS),
        ("single", "single", "are trainable now"),
        pytest.param("single", "zero3", "another shape", marks=pytest.mark.core),
    ],
)
def test_a_checkpoint_of_another_model_is_refused_before_anything_is_loaded(
    base, tmp_path, unbroken, source, target, reason
):
    def job():
        config = {"r": 5, "target_modules": ["q_proj", "down_proj"], "modules_to_save": ["model.norm"]}
        trainer = portable.build(target, base, tmp_path, adapt=lambda m: lora(m, **config | MISFITS[reason]))
        before = {name: p.clone() for name, p in trainer.model.named_parameters()}
        with pytest.raises(SafeSaveError, match=f"checkpoint-misfit.*{reason}.*lora_"):
            trainer.train(resume_from_checkpoint=str(halfway))
        assert all(torch.equal(p, before[name]) for name, p in trainer.model.named_parameters())
        assert trainer.optimizer is None

    halfway = unbroken(source).halfway
    ranks.run(world_of(target), job)


def test_another_optimizer_is_refused(base, tmp_path, unbroken):
    error = refusal("checkpoint-misfit", "single", base, tmp_path, unbroken("zero2").halfway, optim="sgd")
    assert "the state of adam" in error
    assert "SGD" in error


@pytest.mark.parametrize(
    ("backend", "optim", "name"),
    [
        pytest.param("single", "adafactor", "Adafactor", marks=pytest.mark.core),
        ("zero2", "adafactor", "Adafactor"),
        pytest.param("single", "adamw_bnb_8bit", "bitsandbytes", marks=needs_newest),
    ],
)
def test_other_state_is_refused_by_name_when_training_begins(base, tmp_path, backend, optim, name):
    error = refusal("unsupported-setup", backend, base, tmp_path, optim=optim)
    assert name in error
    assert optim in error
    assert not list(tmp_path.iterdir())


def test_an_optimizer_with_a_step_of_its_own_or_a_foreign_parameter_is_refused(base, tmp_path):
    class Custom(torch.optim.AdamW):
        def step(self, closure=None):
            return super().step(closure)

    def job():
        for kind, extra, words in (
            (Custom, [], "Custom"),
            (torch.optim.AdamW, [torch.ones(7)], r"shape \[7\]"),
        ):
            trainer = portable.build("single", base, tmp_path)
            trainer.optimizer = kind([p for p in trainer.model.parameters() if p.requires_grad] + extra)
            with pytest.raises(SafeSaveError, match=words):
                trainer.train()
            assert trainer.state.global_step == 0

    ranks.run(1, job)


@pytest.mark.parametrize("target", ["single", "ddp"])
def test_damaged_files_that_a_resume_needs_are_never_loaded(base, tmp_path, unbroken, target):
    run = shutil.copytree(unbroken("zero3").folder, tmp_path / "run")
    flip_last_byte(run / "checkpoint-8/portable/state-00001.safetensors")
    error = refusal("portable-damaged", target, base, run, True)
    assert "state-00001.safetensors" in error
    assert f"Those of {run / 'checkpoint-4'} are undamaged" in error


def test_damaged_files_that_a_resume_can_do_without_stop_nothing(base, tmp_path, unbroken):
    flip_last_byte(copy_of(unbroken("ddp").halfway, tmp_path) / "portable/state-00001.safetensors")
    assert gap(on_ranks("single", base, tmp_path, True).value, unbroken("ddp").weights) < TOLERANCE


def test_they_stand_in_for_the_backends_own_files_and_are_skipped_if_both_are_lost(base, tmp_path, unbroken):
    run = shutil.copytree(unbroken("zero2").folder, tmp_path / "run")
    for shards in run.glob("checkpoint-*/global_step*"):
        shutil.rmtree(shards)
    assert latest_checkpoint(run) == str(run / "checkpoint-8")
    flip_last_byte(run / "checkpoint-8/portable/state-00001.safetensors")
    assert latest_checkpoint(run) == str(run / "checkpoint-4")
    outcome = on_ranks("zero2", base, run, True)
    assert outcome.logged(f"Skipped {run / 'checkpoint-8'}")
    assert gap(outcome.value, unbroken("zero2").weights) == 0


def test_a_full_disk_fails_the_checkpoint_on_every_rank_and_keeps_the_last(base, tmp_path):
    def job():
        from hf_safe_save.storage.atomic import Transaction

        stage = Transaction.stage

        def full(self, path, *args):
            if path.match("checkpoint-8/portable/state-*"):
                raise OSError(28, "No space left on device")
            stage(self, path, *args)

        Transaction.stage = full
        portable.finish("zero2", base, tmp_path, save_total_limit=1)

    ranks.refused(2, job, "write-failed")
    assert latest_checkpoint(tmp_path) == str(tmp_path / "checkpoint-4")


@pytest.mark.core
def test_the_private_names_that_it_relies_on_are_there():
    from hf_safe_save.integrations.transformers.resuming import DEEPSPEED_LOADER, Resuming

    methods = {name: m for name, m in vars(transformers.Trainer).items() if inspect.isfunction(m)}
    callers = {name for name, m in methods.items() if f"{DEEPSPEED_LOADER}(" in inspect.getsource(m)}
    (resumes,) = callers - {"_load_best_model"}
    assert resumes in {"_inner_training_loop", "_prepare_for_training"}
    assert f"self.{resumes}(" in inspect.getsource(methods["_inner_training_loop"]) or resumes in vars(
        Resuming
    )
    for name in ("_inner_training_loop", "_load_optimizer_and_scheduler", "_load_rng_state"):
        assert callable(getattr(transformers.Trainer, name))
    loaders = {name for name in vars(transformers.Trainer) if name.startswith("_load_")}
    known = {
        "best_model",
        "callback_state",
        "from_checkpoint",
        "optimizer_and_scheduler",
        "rng_state",
        "scaler",
    }
    assert loaders <= {f"_load_{name}" for name in known}


@needs_newest
@pytest.mark.parametrize(
    ("module", "name"),
    [
        ("superoffload.superoffload_stage3", "SuperOffloadOptimizer_Stage3"),
        ("reflow.reflow_stage3", "ReflowOptimizer_Stage3"),
        (None, "ZenFlow"),
    ],
)
def test_deepspeeds_offloaders_that_keep_state_elsewhere_are_refused(base, tmp_path, module, name):
    """They need a GPU, so a real ZeRO-3 optimizer is given their class, or their flag."""

    def disguise(trainer):
        optimizer = trainer.model_wrapped.optimizer
        if module is None:
            optimizer.zenflow = True
        else:
            optimizer.__class__ = getattr(importlib.import_module(f"deepspeed.runtime.{module}"), name)

    def job():
        others = [on("on_train_begin", lambda *_: disguise(trainer))]
        trainer = portable.build("zero3", base, tmp_path, others=others)
        trainer.train()

    assert name in ranks.refused(2, job, "unsupported-setup")[0].error
