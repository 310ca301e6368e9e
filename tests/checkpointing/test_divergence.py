"""A run that has diverged stops at its next log, says how to go on, and keeps its last sane checkpoint."""

import json
import math
import re
import shlex
import threading
import time

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

from hf_safe_save import SafeAdapterSave, latest_checkpoint, verify
from hf_safe_save.checkpointing import divergence, manager
from hf_safe_save.cli import main
from hf_safe_save.distributed.staging import Staging
from support import damage, ranks, strict_device
from support.backends import cases, world_of
from support.training import Trainer, build_trainer, checkpoints, lora, on, own_slice, p_tuning, train
from support.writer import join_writer

# Checkpoints at 4 and 8, and a log at each even step.
LONG = {"max_steps": 12, "save_steps": 4, "logging_strategy": "steps", "logging_steps": 2}


def poison(step=5, rank=0, fragment="lora_B"):
    def act(args, state, control, model):
        if ranks.rank() == rank:
            own_slice(model, fragment)[0] = math.nan

    return on("on_step_end", act, step)


def exploding_from(step):
    """Callbacks by which each save from `step` on finds a tensor times 1e25. Training itself never does."""
    sane = []

    def explode(args, state, control, model):
        if state.global_step >= step:
            sane.append(own_slice(model).clone())
            own_slice(model).mul_(1e25)

    def restore(args, state, control, model):
        if sane and not own_slice(model).isnan().any():
            own_slice(model).copy_(sane.pop())

    return on("on_step_end", explode), on("on_step_begin", restore)


def say_steps():
    return on("on_step_end", lambda args, state, *_: print(f"[ended {state.global_step}]", flush=True))


def last_step(outcome):
    return int(re.findall(r"\[ended (\d+)\]", outcome.log)[-1])


def stopped(backend, base, folder, *callbacks, **options):
    def job():
        train(backend, base, folder, [say_steps(), *callbacks], **{**LONG, **options})

    return ranks.refused(world_of(backend), job, "not-finite", limit=90)


@pytest.mark.parametrize(
    "backend", cases("single", "zero3", "fsdp2", core=["zero3"], exhaustive=["ddp", "zero2", "fsdp1", "tp"])
)
def test_it_stops_at_the_next_log_although_the_trainer_hides_the_loss(base, tmp_path, backend):
    callbacks = SafeAdapterSave(), poison(rank=world_of(backend) - 1)
    for outcome in stopped(backend, base, tmp_path, *callbacks):
        assert last_step(outcome) == 6
        assert "step 6." in outcome.error
        assert f"last good checkpoint is {tmp_path / 'checkpoint-4'}." in outcome.error
    assert checkpoints(tmp_path) == ["checkpoint-4"]


class LogsOnRankZero(Trainer):
    def log(self, *args, **kwargs):
        if self.is_world_process_zero():
            super().log(*args, **kwargs)


def test_a_trainer_that_logs_on_one_rank_and_a_strict_device(base, tmp_path):
    strict = on("on_train_begin", lambda *_: strict_device.install())
    callbacks = SafeAdapterSave(), strict, poison(rank=1)
    outcomes = stopped("ddp", base, tmp_path, *callbacks, trainer_class=LogsOnRankZero)
    assert [last_step(outcome) for outcome in outcomes] == [6, 6]


@pytest.mark.parametrize(
    ("guard", "options", "step"),
    [
        (False, {}, 6),
        (False, {"logging_strategy": "no"}, 8),
        (True, {"logging_strategy": "no"}, 8),
        (True, {"logging_strategy": "epoch", "rows": [{"input_ids": [3, 4], "labels": [3, 4]}] * 14}, 7),
    ],
)
def test_the_error_names_the_step_and_the_checkpoint(base, tmp_path, guard, options, step):
    (outcome,) = stopped("single", base, tmp_path, SafeAdapterSave(guard_trainer=guard), poison(), **options)
    assert last_step(outcome) == step
    assert f"step {step}. The last good checkpoint is {tmp_path / 'checkpoint-4'}." in outcome.error


def test_before_the_first_checkpoint(base, tmp_path):
    (outcome,) = stopped("single", base, tmp_path, SafeAdapterSave(), poison(1), logging_first_step=True)
    assert f"step 1. {tmp_path} has no good checkpoint" in outcome.error


@pytest.mark.parametrize(("fails", "good"), [(False, 8), (True, 4)])
def test_the_checkpoint_in_flight_counts_once_it_is_sealed(base, tmp_path, fails, good):
    def hold_back(*_):
        """The checkpoint of step 8 is written only once the NaN has been seen."""
        join_writer()
        write, look, is_seen = Staging.write, divergence.is_suspected, threading.Event()

        def write_late(self):
            assert is_seen.wait(30)
            time.sleep(0.3)
            return 1 / 0 if fails else write(self)

        Staging.write = write_late
        divergence.is_suspected = lambda run: (look(run), is_seen.set())[0]

    callbacks = SafeAdapterSave(background=True), on("on_step_end", hold_back, 7), poison(9)
    (outcome,) = stopped("single", base, tmp_path, *callbacks, save_total_limit=1)
    assert f"step 10. The last good checkpoint is {tmp_path / f'checkpoint-{good}'}." in outcome.error
    assert checkpoints(tmp_path) == [f"checkpoint-{good}"]


def fast_pissa(model):
    return lora(model, init_lora_weights="pissa_niter_4")


@pytest.mark.parametrize("adapt", [lora, fast_pissa])
def test_the_advice_works(base, tmp_path, adapt, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tokens = torch.tensor([[3, 4, 5, 6]])

    def logits(model):
        with torch.no_grad():
            return model(tokens).logits

    keep = on("on_step_end", lambda a, s, c, model: torch.save(logits(model), "logits.pt"), 4)
    (outcome,) = stopped("single", base, tmp_path / "run", SafeAdapterSave(), keep, poison(), adapt=adapt)
    *commands, call = re.findall("`(.*?)`", outcome.error)
    for command in commands:
        assert main(shlex.split(command)[1:]) == 0

    def go_on():
        model = transformers.AutoModelForCausalLM.from_pretrained(base)
        model = eval(call, {"PeftModel": peft.PeftModel, "base": model})
        torch.testing.assert_close(logits(model), torch.load("logits.pt"), atol=1e-4, rtol=1e-4)
        trainer = train("single", base, "again", [SafeAdapterSave()], model=model, learning_rate=1e-4)
        return trainer.lr_scheduler.base_lrs[0]

    again = ranks.run(1, go_on)[0]
    assert again.value == 1e-4
    assert not again.logged("nothing-trainable") and not again.logged("adapter-unchanged")


def test_a_prompt_adapter_gets_no_advice_that_peft_refuses(base, tmp_path):
    callbacks = SafeAdapterSave(), poison(fragment="prompt_encoder")
    (outcome,) = stopped("single", base, tmp_path, *callbacks, adapt=p_tuning)
    assert "checkpoint-4" in outcome.error and "is_trainable" not in outcome.error


def test_continue_trains_on_and_says_so_once(base, tmp_path):
    (outcome,) = stopped(
        "single", base, tmp_path, SafeAdapterSave(on_checkpoint_failure="continue"), poison()
    )
    assert last_step(outcome) == 12
    assert outcome.logged("Training goes on, as") == 1
    assert checkpoints(tmp_path) == ["checkpoint-4"]


def test_skipped_steps_are_no_alarm_and_only_logged_ones_are_looked_at(base, tmp_path):
    def job():
        looked, look = [], divergence.is_suspected
        divergence.is_suspected = lambda run: looked.append(run.state.global_step) or look(run)
        manager.snapshot_of = lambda *_: pytest.fail("The adapter was gathered")
        trainer = build_trainer("single", base, tmp_path, [SafeAdapterSave()], **LONG)
        # accelerate makes one only for a GPU.
        trainer.accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=2.0**127)
        for parameter in trainer.model.parameters():
            if parameter.requires_grad:
                parameter.register_hook(lambda gradient: gradient * 1e30)
        trainer.train()
        return looked, [entry["grad_norm"] for entry in trainer.state.log_history if "grad_norm" in entry]

    looked, norms = ranks.run(1, job)[0].value
    assert looked == [2, 6, 10]
    assert len(norms) == 6 and not any(map(math.isfinite, norms))


@pytest.mark.parametrize(
    ("backend", "background", "limit"),
    [
        ("single", False, 1),
        ("single", True, 2),
        pytest.param("zero3", False, 1, marks=pytest.mark.exhaustive),
    ],
)
def test_exploded_weights_warn_and_do_not_cost_the_last_sane_checkpoint(
    base, tmp_path, backend, background, limit
):
    def job():
        callbacks = [SafeAdapterSave(background=background), *exploding_from(6)]
        train(backend, base, tmp_path, callbacks, max_steps=10, save_total_limit=limit)

    assert ranks.run(world_of(backend), job)[0].logged("weights-exploded") == 1
    assert checkpoints(tmp_path) == ["checkpoint-10", "checkpoint-4"]
    largest = max(t.abs().max() for t in load_file(tmp_path / "checkpoint-10" / damage.WEIGHTS).values())
    assert 1e20 < largest < math.inf
    assert latest_checkpoint(tmp_path) == str(tmp_path / "checkpoint-4")
    report = verify(tmp_path / "checkpoint-10")
    assert report.ok and report.resumable and "weights-exploded" in damage.codes(report, "warning")
    assert json.loads((tmp_path / "checkpoint-10/safe_save.json").read_text())["adapters"][0]["exploded"]


def test_nor_when_the_metric_calls_them_the_best(base, tmp_path):
    best = {"load_best_model_at_end": True, "eval_strategy": "steps", "eval_steps": 2}
    best.update(metric_for_best_model="epoch", greater_is_better=True)

    class Rising(Trainer):
        def evaluate(self, *args, **kwargs):
            self.control.should_evaluate = False
            return {"eval_epoch": self.state.epoch}

    def job():
        callbacks = [SafeAdapterSave(), *exploding_from(4)]
        train("single", base, tmp_path, callbacks, save_total_limit=1, trainer_class=Rising, **best)

    ranks.run(1, job)
    assert checkpoints(tmp_path) == ["checkpoint-2", "checkpoint-4"]


def test_nan_after_an_explosion_names_the_checkpoint_from_before(base, tmp_path):
    callbacks = SafeAdapterSave(), *exploding_from(8), poison(9)
    (outcome,) = stopped("single", base, tmp_path, *callbacks, save_total_limit=1)
    assert f"The last good checkpoint is {tmp_path / 'checkpoint-4'}." in outcome.error
