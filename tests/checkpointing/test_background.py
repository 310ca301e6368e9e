"""`background=True`. The disk is held shut by a gate, so that no test depends on how fast it is."""

import errno
import json
import os
import signal
import threading

import pytest
import torch
import transformers
from transformers.integrations import WandbCallback
from transformers.integrations.integration_utils import WandbLogModel

from hf_safe_save import SafeAdapterSave, SafeSaveError, latest_checkpoint, verify
from support import oracle, ranks
from support.backends import cases, needs_newest, world_of
from support.faults import failing
from support.training import Trainer, build_trainer, checkpoints, lora, on, own_slice, train
from support.writer import join_writer

FOREGROUND = "[saved-in-foreground]"
LONG = pytest.mark.exhaustive


def in_background():
    return threading.current_thread() is not threading.main_thread()


class Gate(transformers.TrainerCallback):
    """From the end of step `shut` to the end of step `opened`, no fsync returns and torch.save cannot start.

    If training itself came to either, it would wait for ever, so that is an error.
    """

    def __init__(self, shut=2, opened=4):
        self.steps, self.is_open = (shut, opened), threading.Event()
        self.is_open.set()
        fsync, save = os.fsync, torch.save

        def gated(call):
            def wait(*args, **kwargs):
                if in_background():
                    assert self.is_open.wait(60)
                # The Trainer's arguments are the one pickle that is not staged.
                elif call is fsync or not isinstance(args[0], transformers.TrainingArguments):
                    assert self.is_open.is_set() or hasattr(args[-1], "write"), "training waits for the disk"
                return call(*args, **kwargs)

            return wait

        os.fsync, torch.save = gated(fsync), gated(save)

    def on_step_end(self, args, state, control, **kwargs):
        if state.global_step in self.steps:
            self.is_open.clear() if state.global_step == self.steps[0] else self.is_open.set()


def with_dropout(model):
    return lora(model, lora_dropout=0.2)


def assert_equal(ours, theirs, where):
    assert type(ours) is type(theirs), where
    if isinstance(ours, dict):
        assert list(ours) == list(theirs), where
        ours, theirs = list(ours.values()), list(theirs.values())
    if isinstance(ours, (list, tuple)):
        assert len(ours) == len(theirs), where
        for mine, other in zip(ours, theirs, strict=True):
            assert_equal(mine, other, where)
    elif isinstance(ours, torch.Tensor):
        assert (ours.dtype, ours.requires_grad) == (theirs.dtype, theirs.requires_grad), where
        assert torch.equal(ours, theirs), where
    elif hasattr(ours, "tolist"):
        assert ours.tolist() == theirs.tolist(), where
    elif hasattr(ours, "__dict__") and type(ours).__eq__ is object.__eq__ and not hasattr(ours, "value"):
        assert_equal(vars(ours), vars(theirs), where)
    else:
        assert ours == theirs, where


def files_of(folder):
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}


FULL, SHARDED = ({"fsdp": {"state_dict_type": f"{kind}_STATE_DICT"}} for kind in ("FULL", "SHARDED"))


@pytest.mark.parametrize(
    ("backend", "options"),
    [
        pytest.param("single", {}, marks=pytest.mark.core),
        ("ddp", {}),
        pytest.param("zero1", {}, marks=LONG),
        pytest.param("zero2", {}, marks=LONG),
        pytest.param("zero3", {}, marks=pytest.mark.core),
        pytest.param("fsdp1", FULL, marks=[needs_newest, LONG]),
        pytest.param("fsdp1", SHARDED, marks=[needs_newest, LONG]),
        pytest.param("fsdp2", FULL, marks=needs_newest),
        pytest.param("fsdp2", SHARDED, marks=needs_newest),
    ],
)
def test_a_checkpoint_holds_its_own_step_and_stock_resumes_from_it(base, tmp_path, backend, options):
    def job(folder, callbacks, **more):
        seen = {}
        look = on("on_step_end", lambda *given: seen.update(oracle.live_parameters(trainer.model)), step=2)
        trainer = build_trainer(backend, base, folder, [look, *callbacks], adapt=with_dropout, **options)
        trainer.train(**more)
        return seen, oracle.live_parameters(trainer.model)

    world, ours, stock = world_of(backend), tmp_path / "ours/checkpoint-2", tmp_path / "stock/checkpoint-2"
    outcome = ranks.run(world, lambda: job(ours.parent, [SafeAdapterSave(background=True), Gate()]))[0]
    at_step_2, at_the_end = outcome.value
    assert not outcome.logged(FOREGROUND)
    oracle.assert_same_lora(ours, at_step_2)
    oracle.assert_same_lora(ours.parent / "checkpoint-4", at_the_end)
    assert verify(ours.parent).ok

    ranks.run(world, lambda: job(stock.parent, []))
    assert files_of(stock) - files_of(ours) == set()
    assert json.loads((ours / "trainer_state.json").read_text())["global_step"] == 2
    pickles = [n for n in files_of(stock) if n.endswith((".pt", ".pth", ".bin")) and n != "training_args.bin"]
    assert len(pickles) >= 2
    for name in pickles:
        assert_equal(*(torch.load(folder / name, weights_only=False) for folder in (ours, stock)), name)
    for name in (name for name in files_of(stock) if name.endswith(".distcp")):
        assert (ours / name).read_bytes() == (stock / name).read_bytes()

    def resumed(source):
        resume = {"resume_from_checkpoint": str(source)}
        return ranks.run(world, lambda: job(tmp_path / "resumed", [], **resume))[0].value[1]

    # From its own sharded files, stock FSDP1 resumes without the optimizer's state.
    assert_equal(resumed(ours), resumed(stock) if backend == "fsdp1" else at_the_end, "resumed")


@pytest.mark.parametrize(
    "backend", ["single", "zero3", *(pytest.param(b, marks=[needs_newest, LONG]) for b in ("fsdp1", "fsdp2"))]
)
def test_portable_files_are_those_of_the_foreground(base, tmp_path, backend):
    def job(background):
        callbacks = [SafeAdapterSave(portable=True, background=background), *([Gate()] if background else [])]
        train(backend, base, tmp_path / str(background), callbacks)

    for background in (False, True):
        ranks.run(world_of(backend), lambda: job(background))  # noqa: B023
    ours, theirs = tmp_path / "True/checkpoint-2", tmp_path / "False/checkpoint-2"
    assert files_of(ours) == files_of(theirs)
    names = [name for name in files_of(ours) if name.startswith("portable/")]
    assert len(names) == 2
    for name in [*names, "adapter_model.safetensors"]:
        mine, other = ((folder / name).read_bytes() for folder in (ours, theirs))
        if name.endswith(".json"):
            mine, other = ({**json.loads(text), "run_id": None, "digest": None} for text in (mine, other))
        assert mine == other, name


def test_the_folder_is_no_checkpoint_until_it_is_sealed_and_the_one_before_stays(base, tmp_path):
    def job():
        seen = []

        def look(*_):
            seen.extend(
                [latest_checkpoint(tmp_path), checkpoints(tmp_path), files_of(tmp_path / "checkpoint-4")]
            )

        callbacks = [SafeAdapterSave(background=True), on("on_step_end", look, step=5), Gate(4, 5)]
        # Step 2's must be done before the gate shuts.
        callbacks.insert(0, on("on_step_end", lambda *_: join_writer(), step=4))
        return seen, oracle.observe(
            train("single", base, tmp_path, callbacks, max_steps=5, save_total_limit=1)
        )

    (latest, folders, files), live = ranks.run(1, job)[0].value
    assert (latest, folders) == (str(tmp_path / "checkpoint-2"), ["checkpoint-2", "checkpoint-4"])
    assert not files & {"trainer_state.json", "adapter_model.safetensors", "optimizer.pt"}
    assert checkpoints(tmp_path) == ["checkpoint-5"]
    oracle.assert_holds(base, tmp_path / "checkpoint-5", live)


def fail_checkpoint(step, rank=0):
    """That rank's thread finds the disk full."""
    if ranks.rank() == rank:
        failing(
            torch, "save", errno.ENOSPC, lambda _, path: in_background() and f"checkpoint-{step}" in str(path)
        )


@pytest.mark.parametrize("backend", cases("ddp", core=()) + cases("zero3"))
def test_a_failure_on_one_rank_stops_all_at_the_next_save(base, tmp_path, backend):
    def job():
        fail_checkpoint(4, rank=1)
        callbacks = [SafeAdapterSave(background=True, timeout=20)]
        trainer = build_trainer(backend, base, tmp_path, callbacks, max_steps=9, save_total_limit=1)
        with pytest.raises(SafeSaveError, match="No space left") as raised:
            trainer.train()
        return trainer.state.global_step, [finding.ranks for finding in raised.value.findings]

    outcomes = ranks.run(2, job)
    assert [outcome.value for outcome in outcomes] == [(6, [(1,)])] * 2
    assert outcomes[0].logged("The checkpoint of step 4 failed")
    assert checkpoints(tmp_path) == ["checkpoint-2"]
    assert verify(tmp_path / "checkpoint-2").ok


def test_a_failure_of_the_last_checkpoint_raises_and_the_final_adapter_is_saved(base, tmp_path):
    def job():
        fail_checkpoint(4)
        trainer = build_trainer(
            "single", base, tmp_path, [SafeAdapterSave(background=True)], save_total_limit=1
        )
        with pytest.raises(SafeSaveError, match="No space left"):
            trainer.train()
        return oracle.observe(trainer)

    oracle.assert_holds(base, tmp_path / "final_adapter", ranks.run(1, job)[0].value)
    assert checkpoints(tmp_path) == ["checkpoint-2"]


@pytest.mark.core
@pytest.mark.parametrize(("fails", "best"), [(None, 4), (4, 2)])
def test_the_best_is_waited_for_and_is_never_one_that_failed(base, tmp_path, fails, best):
    def job():
        fail_checkpoint(fails)
        callback = SafeAdapterSave(background=True, on_checkpoint_failure="continue")
        options = {"load_best_model_at_end": True, "eval_strategy": "steps", "eval_steps": 2}
        gate = Gate(4, None)
        opens = on("on_epoch_end", lambda *_: threading.Timer(0.3, gate.is_open.set).start(), step=4)
        joins = on("on_step_end", lambda *_: join_writer(), step=4)
        trainer = train(
            "single", base, tmp_path, [callback, joins, gate, opens], save_total_limit=1, **options
        )
        return trainer.state.best_model_checkpoint, oracle.observe(trainer)

    path, live = ranks.run(1, job)[0].value
    assert path == str(tmp_path / f"checkpoint-{best}")
    assert checkpoints(tmp_path) == [f"checkpoint-{best}"]
    oracle.assert_holds(base, path, live)


def test_nan_is_refused_at_its_own_step(base, tmp_path):
    def job():
        poison = on("on_step_end", lambda *given: own_slice(given[-1]).fill_(torch.nan), step=4)
        train("single", base, tmp_path, [SafeAdapterSave(background=True), poison], max_steps=9)

    ranks.refused(1, job, "not-finite")
    assert checkpoints(tmp_path) == ["checkpoint-2"]


def interrupt(*_):
    raise KeyboardInterrupt


def terminate(*_):
    os.kill(os.getpid(), signal.SIGTERM)
    # Training might otherwise reach its end, which waits anyway.
    threading.Event().wait(30)


@pytest.mark.parametrize(("stop", "ending"), [(interrupt, "raised"), (terminate, "killed")])
def test_an_exception_and_sigterm_wait_for_the_checkpoint_in_flight(base, tmp_path, stop, ending):
    def job():
        gate = Gate(2, None)
        opens = on("on_step_end", lambda *_: threading.Timer(0.3, gate.is_open.set).start(), step=3)
        train(
            "ddp", base, tmp_path, [SafeAdapterSave(background=True), gate, opens, on("on_step_end", stop, 3)]
        )

    assert [outcome.ending for outcome in ranks.launch(2, job, limit=25)] == [ending] * 2
    assert latest_checkpoint(tmp_path) == str(tmp_path / "checkpoint-2")


def test_save_model_is_on_the_disk_when_it_returns_and_nothing_stays_changed(base, tmp_path):
    def job():
        def save(*_):
            trainer.save_model(str(tmp_path / "mine"))
            seen.append((verify(tmp_path / "mine").ok, oracle.live_parameters(trainer.model)))

        seen, stock = [], (torch.save, signal.getsignal(signal.SIGTERM))
        callbacks = [SafeAdapterSave(background=True), on("on_step_begin", save, step=2)]
        trainer = build_trainer("zero3", base, tmp_path / "run", callbacks)
        trainer.train()
        assert (torch.save, signal.getsignal(signal.SIGTERM)) == stock
        return seen[0]

    is_sound, live = ranks.run(2, job)[0].value
    assert is_sound
    oracle.assert_same_lora(tmp_path / "mine", live)


def test_a_callback_on_one_rank_finds_a_complete_checkpoint_and_is_named_once(base, tmp_path):
    def job():
        found = []
        look = on(
            "on_save",
            lambda _, state, *__: found.append(verify(tmp_path / f"checkpoint-{state.global_step}").ok),
        )
        train("ddp", base, tmp_path, [SafeAdapterSave(background=True), *[look] * (ranks.rank() == 0)])
        return found

    outcome = ranks.run(2, job)[0]
    assert outcome.value == [True, True]
    assert (outcome.logged(FOREGROUND), outcome.logged("UserCallback_on_save")) == (1, 1)


@pytest.mark.core
@pytest.mark.parametrize(("setting", "waits"), [("false", False), ("end", False), ("checkpoint", True)])
def test_a_stock_logger_costs_a_wait_only_if_it_uploads_checkpoints(base, tmp_path, setting, waits):
    class Offline(WandbCallback):
        def __init__(self):
            self._log_model, self._initialized = WandbLogModel(setting), False

        on_train_begin = on_train_end = on_log = lambda *args, **kwargs: None

    def job():
        train(
            "single",
            base,
            tmp_path,
            [SafeAdapterSave(background=True), Offline(), *([] if waits else [Gate()])],
        )

    assert ranks.run(1, job)[0].logged(FOREGROUND) == waits


class WritesACardFirst(Trainer):
    def _save_checkpoint(self, model, trial):
        self.cards = getattr(self, "cards", 0) + 1
        super()._save_checkpoint(model, trial)


class ReadsTheCheckpoint(Trainer):
    def _save_checkpoint(self, model, trial):
        super()._save_checkpoint(model, trial)
        assert verify(f"{self.args.output_dir}/checkpoint-{self.state.global_step}").ok


class ReadsTheOptimizer(Trainer):
    def _save_optimizer_and_scheduler(self, output_dir):
        super()._save_optimizer_and_scheduler(output_dir)
        assert torch.load(f"{output_dir}/optimizer.pt")["state"]


class ReadsTheAdapter(Trainer):
    def save_model(self, output_dir=None, _internal_call=False):
        super().save_model(output_dir, _internal_call)
        assert oracle.load_file(f"{output_dir}/adapter_model.safetensors")


@pytest.mark.parametrize("kind", [WritesACardFirst, ReadsTheCheckpoint, ReadsTheOptimizer, ReadsTheAdapter])
def test_a_subclass_finds_what_it_has_had_saved(base, tmp_path, kind):
    def job():
        callbacks = [SafeAdapterSave(background=True), *([Gate()] if kind is WritesACardFirst else [])]
        return oracle.observe(train("single", base, tmp_path, callbacks, trainer_class=kind))

    outcome = ranks.run(1, job)[0]
    assert outcome.logged(FOREGROUND) == (kind is not WritesACardFirst)
    oracle.assert_holds(base, tmp_path / "checkpoint-4", outcome.value)
    assert verify(tmp_path).ok


def test_each_node_finishes_its_own_copy(base, tmp_path):
    def job():
        callbacks = [SafeAdapterSave(background=True, subdir="copy"), Gate()]
        return oracle.observe(
            train("ddp", base, tmp_path / str(ranks.rank()), callbacks, save_on_each_node=True)
        )

    for node, outcome in enumerate(ranks.run(2, job, ranks_per_node=1)):
        assert latest_checkpoint(tmp_path / str(node)) == str(tmp_path / f"{node}/checkpoint-4")
        oracle.assert_holds(base, tmp_path / f"{node}/checkpoint-4/copy", outcome.value)


def test_without_the_guard_it_says_so_once(base, tmp_path):
    def job():
        train("single", base, tmp_path, [SafeAdapterSave(background=True, guard_trainer=False)])

    assert ranks.run(1, job)[0].logged(FOREGROUND) == 1
    assert latest_checkpoint(tmp_path) == str(tmp_path / "checkpoint-4")


def test_a_push_that_saves_the_model_runs_at_its_own_step(base, tmp_path):
    class SavesToPush(Trainer):
        def init_hf_repo(self, *args, **kwargs):
            pass

        def _push_from_checkpoint(self, folder):
            self.save_model(f"{folder}-pushed", _internal_call=True)

    def job():
        callbacks = [SafeAdapterSave(background=True)]
        train("single", base, tmp_path, callbacks, trainer_class=SavesToPush, push_to_hub=True)

    assert ranks.run(1, job, limit=30)[0].logged(FOREGROUND) == 1
    oracle.assert_same_files(tmp_path / "checkpoint-2-pushed", tmp_path / "checkpoint-2")


@needs_newest
def test_a_failed_best_gives_way_although_an_unsaved_step_was_better_since(base, tmp_path):
    class Improving(Trainer):
        def evaluate(self, *args, **kwargs):
            super().evaluate(*args, **kwargs)
            return {"eval_loss": abs(5 - self.state.global_step)}

    def job():
        fail_checkpoint(4)
        callback = SafeAdapterSave(background=True, on_checkpoint_failure="continue")
        options = {"eval_strategy": "steps", "eval_steps": 1, "metric_for_best_model": "loss", "max_steps": 6}
        trainer = train(
            "single", base, tmp_path, [callback], trainer_class=Improving, save_total_limit=1, **options
        )
        return trainer.state.best_model_checkpoint

    assert ranks.run(1, job)[0].value == str(tmp_path / "checkpoint-2")
    assert checkpoints(tmp_path) == ["checkpoint-2"]
