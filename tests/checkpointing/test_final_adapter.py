"""final_adapter/ is all that save_model would write, whole or not at all, and says which step it holds."""

import copy
import errno
import json
import os
import shutil
import signal
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

from hf_safe_save import SafeAdapterSave, SafeSaveError, latest_checkpoint, verify
from support import oracle, ranks
from support.backends import world_of
from support.damage import WEIGHTS
from support.faults import FileOperations, failing
from support.training import Trainer, build_trainer, checkpoints, lora, on, overwriting, train

RECORD = "safe_save_final.json"
exhaustive = pytest.mark.exhaustive
needs_jit = pytest.mark.skipif(
    not hasattr(transformers.TrainingArguments, "enable_jit_checkpoint"), reason="no SIGTERM checkpoints"
)
# The loss falls at each step, so by this measure the first checkpoint is the best.
FIRST_IS_BEST = {
    "eval_strategy": "steps",
    "eval_steps": 2,
    "load_best_model_at_end": True,
    "metric_for_best_model": "loss",
    "greater_is_better": True,
    "label_names": ["labels"],
    "rows": [{"input_ids": oracle.PROBE["input_ids"][0], "labels": oracle.PROBE["input_ids"][0]}] * 16,
}


def listing(folder):
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*")}


def record_of(run):
    return json.loads((run / "final_adapter" / RECORD).read_text())


def run(base, folder, *callbacks, backend="single", **options):
    def job():
        return oracle.observe(train(backend, base, folder, [*callbacks, SafeAdapterSave()], **options))

    return ranks.run(world_of(backend), job)[0]


class AddsFiles(Trainer):
    """As sentence-transformers and ms-swift do."""

    def _save(self, output_dir=None, state_dict=None):
        super()._save(output_dir, state_dict)
        if self.args.should_save:
            Path(output_dir, "1_Empty").mkdir(exist_ok=True)
            Path(output_dir, "2_Dense").mkdir(exist_ok=True)
            Path(output_dir, "2_Dense/rate").write_text(str(self.args.learning_rate))
            if (above := Path(output_dir).with_name("args.json")).exists():
                shutil.copy(above, output_dir)

    def save_model(self, output_dir=None, _internal_call=False):
        # It drops `_internal_call`, so with push_to_hub it would push.
        super().save_model(output_dir)
        self.accelerator.wait_for_everyone()
        Path(output_dir, f"rank-{self.args.process_index}").touch()


@pytest.mark.parametrize(
    ("backend", "guard"),
    [
        pytest.param("single", True, marks=pytest.mark.core),
        ("single", False),
        ("zero3", True),
        *(pytest.param(name, True, marks=exhaustive) for name in ("ddp", "zero2", "fsdp1", "fsdp2")),
        *(pytest.param(name, False, marks=exhaustive) for name in ("ddp", "zero3", "fsdp2")),
    ],
)
def test_it_has_what_a_subclass_writes_and_pushes_nothing(base, tmp_path, backend, guard):
    def job():
        callbacks = [SafeAdapterSave(guard_trainer=guard, timeout=20)]
        options = {"trainer_class": AddsFiles, "save_strategy": "no", "max_steps": 2}
        trainer = build_trainer(backend, base, tmp_path, callbacks, **options)
        trainer.args.push_to_hub, trainer.push_to_hub = True, lambda **_: print("PUSHED")
        trainer.train()
        trainer.args.push_to_hub = False
        trainer.save_model(str(tmp_path / "saved"))
        return oracle.observe(trainer)

    (tmp_path / "args.json").write_text("{}")
    first, final = ranks.run(world_of(backend), job)[0], tmp_path / "final_adapter"
    oracle.assert_holds(base, final, first.value)
    assert {"args.json", "1_Empty", "2_Dense/rate", f"rank-{world_of(backend) - 1}"} <= listing(final)
    assert listing(final) == listing(tmp_path / "saved") | {RECORD, "safe_save_outputs.json"} or not guard
    assert verify(final).proven
    assert torch.load(final / "training_args.bin", weights_only=False).push_to_hub
    assert not first.logged("PUSHED")
    assert not first.logged("hf_safe_save WARNING")
    assert not first.logged("_safe_save_tmp")
    assert first.logged(f"s: {final}\n") == 1
    assert not list(tmp_path.rglob("_*"))


def test_a_subclasss_adapter_is_converted_for_the_original_base(base, tmp_path):
    def adapt(model):
        return lora(model, init_lora_weights="pissa_niter_4")

    listener = on("on_train_end", lambda *_: None)
    outcome = run(base, tmp_path, listener, adapt=adapt, trainer_class=AddsFiles, max_steps=2)
    assert oracle.distance(base, tmp_path / "final_adapter", outcome.value["logits"]) < 1e-5
    assert "2_Dense/rate" in listing(tmp_path / "final_adapter")
    assert "initial_adapter.safetensors" not in listing(tmp_path / "final_adapter")
    assert record_of(tmp_path)["holds"] == "last"
    assert not outcome.logged("[adapter-re")


class WithHead(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.policy, self.head = lora(model), torch.nn.Linear(96, 96)

    def forward(self, input_ids, labels=None):
        logits = self.head(self.policy(input_ids).logits)
        return {"loss": logits.square().mean(), "logits": logits}


@pytest.mark.core
def test_it_has_a_head_that_trains_outside_the_peft_model(base, tmp_path):
    def job():
        trainer = train("single", base, tmp_path, [SafeAdapterSave()], adapt=WithHead, save_strategy="no")
        return oracle.live_parameters(trainer.model)

    live = ranks.run(1, job)[0].value
    oracle.assert_same_lora(tmp_path / "final_adapter", live)
    assert torch.equal(
        load_file(tmp_path / "final_adapter/model.safetensors")["head.bias"], live["head.bias"]
    )


@pytest.mark.parametrize("backend", ["single", pytest.param("zero3", marks=exhaustive), "ddp"])
def test_a_save_model_that_cannot_save_here_costs_a_warning(base, tmp_path, backend):
    class ParsesTheStep(Trainer):
        def save_model(self, output_dir=None, _internal_call=False):
            super().save_model(output_dir, _internal_call)
            if self.args.should_save:
                Path(output_dir, "half").touch()
                int(output_dir.rpartition("checkpoint-")[2])

    outcome = run(base, tmp_path, backend=backend, trainer_class=ParsesTheStep, max_steps=2)
    oracle.assert_holds(base, tmp_path / "final_adapter", outcome.value)
    assert outcome.logged("hf_safe_save WARNING") == outcome.logged("because that failed: ValueError") == 1
    assert "half" not in listing(tmp_path / "final_adapter")
    assert record_of(tmp_path)["complete"] is False


@exhaustive
def test_a_rank_that_fails_while_its_peer_is_in_a_collective_raises(base, tmp_path):
    class FailsOnOne(Trainer):
        def save_model(self, output_dir=None, _internal_call=False):
            assert self.args.should_save
            torch.distributed.barrier()

    options = {"trainer_class": FailsOnOne, "save_strategy": "no"}
    outcomes = ranks.launch(2, lambda: train("ddp", base, tmp_path, [SafeAdapterSave()], **options), limit=60)
    assert [outcome.ending for outcome in outcomes] == ["raised", "raised"]
    assert verify(tmp_path / "final_adapter").proven
    assert record_of(tmp_path)["complete"] is False


def test_an_upload_that_fails_in_save_model_is_no_fault_of_the_disk(base, tmp_path):
    class Uploads(Trainer):
        def save_model(self, output_dir=None, _internal_call=False):
            raise ConnectionError("the upload failed")

    outcome = run(base, tmp_path, trainer_class=Uploads, save_strategy="no")
    oracle.assert_holds(base, tmp_path / "final_adapter", outcome.value)
    assert outcome.logged("the upload failed") == 1


@exhaustive
def test_a_save_model_for_rank_0_alone_does_not_hang_a_sharded_run(base, tmp_path):
    class OnRankZero(Trainer):
        def save_model(self, output_dir=None, _internal_call=False):
            if self.args.should_save:
                super().save_model(output_dir, _internal_call)

    def job():
        options = {"trainer_class": OnRankZero, "save_strategy": "no"}
        return oracle.observe(train("zero3", base, tmp_path, [SafeAdapterSave(timeout=10)], **options))

    first = ranks.run(2, job)[0]
    oracle.assert_holds(base, tmp_path / "final_adapter", first.value)
    assert first.logged("every rank must call") == 1


@pytest.mark.parametrize(("copies", "guard"), [(False, True), (True, True), (False, False)])
def test_a_save_model_that_merges_leaves_the_live_model_alone(base, tmp_path, copies, guard):
    class Merges(Trainer):
        def _save(self, output_dir=None, state_dict=None):
            self.model.save_pretrained(output_dir)
            model = copy.deepcopy(self.model) if copies else self.model
            model.merge_and_unload().save_pretrained(Path(output_dir, "merged"))

    def job():
        callbacks = [SafeAdapterSave(guard_trainer=guard)]
        trainer = train("single", base, tmp_path, callbacks, trainer_class=Merges, save_strategy="no")
        trainer.model.save_pretrained(tmp_path / "afterwards")
        live = oracle.observe(trainer)
        trainer.model.merge_and_unload()
        return live

    live = ranks.run(1, job)[0].value
    for folder in ("final_adapter", "afterwards"):
        oracle.assert_holds(base, tmp_path / folder, live)
    assert (tmp_path / "final_adapter/merged/model.safetensors").exists() == copies


def struck(base, folder, at, fault, exchanges):
    """A second run into the same folder, with a fault in its final save."""
    operations = FileOperations(folder, at, fault)
    if not exchanges:
        failing(os, "link", errno.EPERM)
    arm = on("on_epoch_end", lambda *_: setattr(operations, "armed", True))
    options = {"trainer_class": AddsFiles, "save_strategy": "no", "max_steps": 1, "tokenizer": False}
    trainer = train(
        "single", base, folder, [SafeAdapterSave(), arm, overwriting()], learning_rate=0.5, **options
    )
    operations.armed = False
    return oracle.live_parameters(trainer.model), operations.seen


@pytest.mark.parametrize("exchanges", [True, pytest.param(False, marks=exhaustive)])
@pytest.mark.parametrize(
    ("fault", "stride"), [("kill", 11), *(pytest.param(f, 1, marks=exhaustive) for f in ("kill", "ENOSPC"))]
)
def test_a_fault_leaves_the_earlier_folder_or_the_new_one(base, tmp_path, exchanges, fault, stride):
    def contents(run):
        names = (WEIGHTS, "2_Dense/rate", RECORD, "notes.txt")
        found = [p.read_bytes() if (p := run / "final_adapter" / name).exists() else None for name in names]
        # The record's identity is drawn anew by each run.
        found[2] = found[2] and json.loads(found[2])["adapters"]
        return found

    run(base, tmp_path / "old", trainer_class=AddsFiles, save_strategy="no", max_steps=2)
    (tmp_path / "old/final_adapter/notes.txt").write_text("mine")
    folder = shutil.copytree(tmp_path / "old", tmp_path / "run")
    live, points = ranks.run(1, lambda: struck(base, folder, None, None, exchanges))[0].value
    oracle.assert_same_lora(folder / "final_adapter", live)
    assert not list(folder.rglob("_*"))
    old, new, seen = contents(tmp_path / "old"), contents(folder), []
    assert new[1::2] == [b"0.5", b"mine"]
    for at in range(len(points) - 1, -1, -stride):
        shutil.rmtree(folder)
        shutil.copytree(tmp_path / "old", folder)
        (outcome,) = ranks.launch(1, lambda: struck(base, folder, at, fault, exchanges))  # noqa: B023
        seen.append(found := contents(folder))
        assert outcome.ending != "returned" or found == new, points[at]
        if found not in (old, new):
            # One file at a time: each is whole, and the record is absent.
            assert not exchanges and found[2] is None, points[at]
            assert all(found[i] in (old[i], new[i]) for i in (0, 1, 3)), points[at]
    assert old in seen and new in seen


def test_a_final_adapter_that_cannot_get_its_name_is_kept(base, tmp_path):
    def job():
        trainer = build_trainer("single", base, tmp_path, [SafeAdapterSave()], save_strategy="no")
        (tmp_path / "final_adapter").write_text("a file is in the way")
        with pytest.raises(SafeSaveError, match="The final adapter is complete in") as refused:
            trainer.train()
        return str(refused.value), oracle.live_parameters(trainer.model)

    message, live = ranks.run(1, job)[0].value
    (kept,) = tmp_path.glob(f"*/{RECORD}")
    assert str(kept.parent) in message
    oracle.assert_same_lora(kept.parent, live)


def test_an_older_safetensors_file_does_not_outlive_a_new_pickle(base, tmp_path):
    def job():
        trainer = build_trainer("single", base, tmp_path, [SafeAdapterSave()], save_strategy="no")
        trainer.args.save_safetensors = False
        trainer.train()
        return oracle.observe(trainer)

    run(base, tmp_path, save_strategy="no", max_steps=1)
    assert oracle.distance(base, tmp_path / "final_adapter", ranks.run(1, job)[0].value["logits"]) < 1e-5


class LoadsTheBestItself(Trainer):
    def _load_best_model(self):
        peft.set_peft_model_state_dict(self.model, load_file(Path(self.state.best_model_checkpoint, WEIGHTS)))


class FailsToLoadTheBest(Trainer):
    def _load_best_model(self):
        pass


def halve(args, state, control, model):
    for parameter in model.parameters():
        parameter.data.mul_(0.5 if parameter.requires_grad else 1)


@pytest.mark.parametrize(
    ("options", "callbacks", "step", "holds"),
    [
        ({}, [], 4, "last"),
        ({**FIRST_IS_BEST, "load_best_model_at_end": False}, [], 4, "last"),
        pytest.param(FIRST_IS_BEST, [], 2, "best", marks=pytest.mark.core),
        ({**FIRST_IS_BEST, "trainer_class": LoadsTheBestItself}, [], 2, "best"),
        ({**FIRST_IS_BEST, "trainer_class": FailsToLoadTheBest}, [], 4, "last"),
        ({}, [on("on_train_end", halve)], 4, "modified"),
    ],
)
def test_it_records_the_step_that_it_holds(base, tmp_path, options, callbacks, step, holds):
    run(base, tmp_path, *callbacks, **options)
    record = record_of(tmp_path)
    assert (record["step"], record["holds"], record["last_step"], record["complete"]) == (
        step,
        holds,
        4,
        True,
    )
    sealed = json.loads((tmp_path / f"checkpoint-{step}/safe_save.json").read_text())["adapters"][0]["digest"]
    assert (record["adapters"] == {".": sealed}) == (holds != "modified")
    fixture = json.loads((Path(__file__).parents[1] / "fixtures/written/final_record_v2.json").read_text())
    assert {key: type(value) for key, value in record.items()} == {k: type(v) for k, v in fixture.items()}


def terminated(base, folder, step, backend="single", guard=True, **options):
    """The last rank gets SIGTERM while it takes `step`."""
    callbacks = [SafeAdapterSave(guard_trainer=guard, timeout=20)]
    trainer = build_trainer(backend, base, folder, callbacks, enable_jit_checkpoint=True, **options)
    (manager,) = [c.jit_manager for c in trainer.callback_handler.callbacks if hasattr(c, "jit_manager")]
    manager.kill_wait = 0

    def signal_self(*_):
        if ranks.rank() == world_of(backend) - 1:
            os.kill(os.getpid(), signal.SIGTERM)
            while not manager.is_checkpoint_requested:
                os.sched_yield()

    trainer.add_callback(on("on_step_begin" if guard else "on_optimizer_step", signal_self, step - 1))
    trainer.train()
    assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
    return trainer.args.save_total_limit


@needs_jit
@pytest.mark.parametrize(("backend", "guard"), [("single", True), ("single", False), ("ddp", True)])
def test_a_run_that_sigterm_cuts_short_writes_none(base, tmp_path, backend, guard):
    first = ranks.run(world_of(backend), lambda: terminated(base, tmp_path, 3, backend, guard))[0]
    assert checkpoints(tmp_path) == ["checkpoint-2", "checkpoint-3"]
    assert not (tmp_path / "final_adapter").exists()
    assert first.logged("there is no final adapter") == 1
    assert not first.logged("hf_safe_save WARNING")


@needs_jit
def test_sigterm_in_the_last_step_cuts_nothing_short(base, tmp_path):
    (only,) = ranks.run(1, lambda: terminated(base, tmp_path, 4))
    assert record_of(tmp_path)["step"] == 4
    assert not only.logged("hf_safe_save WARNING")


@needs_jit
def test_the_checkpoint_on_sigterm_is_not_deleted_for_the_best(base, tmp_path):
    (only,) = ranks.run(1, lambda: terminated(base, tmp_path, 3, save_total_limit=1, **FIRST_IS_BEST))
    assert latest_checkpoint(tmp_path) == str(tmp_path / "checkpoint-3")
    assert only.value == 1


@pytest.mark.core
@pytest.mark.parametrize("by_signal", [True, False])
def test_a_scripts_own_sigterm_handler_counts_and_early_stopping_does_not(base, tmp_path, by_signal):
    def job():
        def stop(*_):
            trainer.control.should_save = trainer.control.should_training_stop = True

        signal.signal(signal.SIGTERM, stop)
        trigger = on(
            "on_step_end", lambda *_: signal.raise_signal(signal.SIGTERM) if by_signal else stop(), 3
        )
        trainer = build_trainer("single", base, tmp_path, [SafeAdapterSave(), trigger])
        trainer.train()
        assert signal.getsignal(signal.SIGTERM) is stop

    ranks.run(1, job)
    assert checkpoints(tmp_path) == ["checkpoint-2", "checkpoint-3"]
    assert (tmp_path / "final_adapter").exists() != by_signal


@pytest.mark.parametrize("stops_at_once", [True, False])
def test_sigterm_never_costs_the_newest_weights(base, tmp_path, stops_at_once):
    def stop(args, state, control, model):
        control.should_save, control.should_training_stop = stops_at_once, True

    def job():
        signal.signal(signal.SIGTERM, lambda *_: None)
        trigger = on(
            "on_step_begin", lambda *_: signal.raise_signal(signal.SIGTERM), 4 if stops_at_once else 0
        )
        callbacks = [SafeAdapterSave(), trigger, on("on_step_end", stop, 5)]
        options = {**FIRST_IS_BEST, "load_best_model_at_end": False, "save_total_limit": 1, "max_steps": 9}
        return oracle.observe(train("single", base, tmp_path, callbacks, **options))

    live = ranks.run(1, job)[0].value
    oracle.assert_holds(base, tmp_path / ("checkpoint-5" if stops_at_once else "final_adapter"), live)
    assert (tmp_path / "final_adapter").exists() != stops_at_once
