"""By default the files are written while training waits, and a thread seals them."""

import errno
import os
import shutil
import threading
import time

import pytest
import torch

import __main__
from hf_safe_save import SafeAdapterSave, SafeSaveError, latest_checkpoint, verify
from hf_safe_save.checkpointing.store import steps
from support import damage, oracle, ranks
from support.backends import cases, world_of
from support.faults import failing
from support.training import Trainer, build_trainer, checkpoints, lora, on, train
from support.writer import join_writer


def holding_the_disk(at=4, then=lambda: None):
    """Callbacks by which no fsync returns from the end of step `at` until `then` has run, a step later."""
    is_open, fsync = threading.Event(), os.fsync

    def held(descriptor):
        assert is_open.wait(30), "training waits for the disk"
        fsync(descriptor)

    return [
        on("on_step_end", lambda *_: (join_writer(), setattr(os, "fsync", held)), at),
        on("on_step_end", lambda *_: (then(), is_open.set()), at + 1),
    ]


@pytest.mark.parametrize("backend", cases("single", "ddp", "zero3", "fsdp2", core=["single"]))
def test_the_pause_has_no_fsync_and_a_copy_made_before_the_seal_resumes(base, tmp_path, backend):
    run, options = tmp_path / "run", {"max_steps": 6, "save_total_limit": 1}

    def copy():
        if ranks.rank() == 0:
            assert checkpoints(run) == ["checkpoint-2", "checkpoint-4"]
            assert latest_checkpoint(run) == str(run / "checkpoint-2")
            shutil.copytree(run / "checkpoint-4", tmp_path / "copy/checkpoint-4")

    def job(folder, callbacks, **more):
        return oracle.live_parameters(train(backend, base, folder, callbacks, **options, **more).model)

    world = world_of(backend)
    unbroken = ranks.run(world, lambda: job(run, [SafeAdapterSave(), *holding_the_disk(then=copy)]))[0]
    assert not unbroken.logged("hf_safe_save WARNING")
    assert checkpoints(run) == ["checkpoint-6"]
    ranks.run(world, lambda: job(tmp_path / "copy", [SafeAdapterSave()], resume=True))
    oracle.assert_same_lora(tmp_path / "copy/final_adapter", unbroken.value)


def test_nor_with_portable_files_a_second_copy_and_a_callback_that_reads_them(base, tmp_path):
    def job():
        found = []
        look = on("on_save", lambda *_: found.append(verify(tmp_path / "checkpoint-4")), step=4)
        ours = SafeAdapterSave(portable=True, subdir="copy")
        train("single", base, tmp_path, [ours, look, *holding_the_disk()], max_steps=5)
        return [(report.ok, report.resumable) for report in found]

    assert ranks.run(1, job)[0].value == [(True, True)]
    assert latest_checkpoint(tmp_path) == str(tmp_path / "checkpoint-5")


@pytest.mark.parametrize("backend", ["single", "ddp"])
def test_a_failure_in_the_thread_stops_every_rank_at_the_next_logged_step(base, tmp_path, backend):
    def job():
        def is_of_step_10(descriptor):
            return "checkpoint-10" in os.readlink(f"/proc/self/fd/{descriptor}")

        failing(os, "fsync", errno.EIO, is_of_step_10)
        callbacks = [SafeAdapterSave(), on("on_step_end", lambda *_: join_writer(), 11)]
        options = {"max_steps": 20, "save_steps": 5, "logging_strategy": "steps", "logging_steps": 3}
        trainer = build_trainer(backend, base, tmp_path, callbacks, save_total_limit=1, **options)
        with pytest.raises(SafeSaveError, match="write-failed"):
            trainer.train()
        return trainer.state.global_step

    assert {outcome.value for outcome in ranks.run(world_of(backend), job)} == {12}
    assert checkpoints(tmp_path) == ["checkpoint-5"]


@pytest.mark.parametrize("taken", ["", "adapter_model.safetensors"])
def test_an_uploader_that_moves_files_away_before_the_seal_stops_no_run(base, tmp_path, taken):
    def job():
        move = holding_the_disk(
            then=lambda: shutil.move(tmp_path / "run/checkpoint-4" / taken, tmp_path / "moved")
        )
        look = on(
            "on_step_end", lambda *_: (join_writer(), print("KEPT", latest_checkpoint(tmp_path / "run"))), 6
        )
        train(
            "single",
            base,
            tmp_path / "run",
            [SafeAdapterSave(), *move, look],
            max_steps=6,
            save_total_limit=1,
        )

    outcome = ranks.run(1, job)[0]
    assert outcome.logged(f"KEPT {tmp_path}/run/checkpoint-2") == outcome.logged("before the seal") == 1
    assert checkpoints(tmp_path / "run") == ["checkpoint-6"]


@pytest.mark.parametrize("moment", ["before the hashes", "before the seal"])
def test_a_folder_that_vanishes_at_the_last_moment_is_not_made_again(base, tmp_path, moment):
    def job():
        def vanishing(*args, stock=steps.hash_files if moment == "before the hashes" else steps.seal_bytes):
            if threading.current_thread() is not threading.main_thread():
                shutil.rmtree(tmp_path / "checkpoint-4", ignore_errors=True)
            return stock(*args)

        setattr(steps, "hash_files" if moment == "before the hashes" else "seal_bytes", vanishing)
        train("single", base, tmp_path, [SafeAdapterSave()], save_total_limit=1)

    ranks.run(1, job)
    assert checkpoints(tmp_path) == ["checkpoint-2"]


def test_a_file_that_is_deleted_before_the_seal_counts_as_lost(base, tmp_path):
    def job():
        delete = holding_the_disk(then=(tmp_path / "checkpoint-4/optimizer.pt").unlink)
        train("single", base, tmp_path, [SafeAdapterSave(), *delete], max_steps=5)

    ranks.run(1, job)
    assert "lost optimizer.pt" in damage.told(verify(tmp_path / "checkpoint-4"))


def slow_disk():
    fsync = os.fsync
    os.fsync = lambda descriptor: (time.sleep(0.1), fsync(descriptor))


def test_a_callback_finds_the_seal_at_the_end_of_an_epoch_and_may_change_its_directory_before(base, tmp_path):
    def job():
        def elsewhere(*_):
            os.chdir(tmp_path / "tool")
            join_writer()
            os.chdir(tmp_path)

        os.chdir(tmp_path)
        found = []
        slow = on("on_step_end", lambda *_: slow_disk(), 2)
        look = on(
            "on_epoch_end", lambda *_: found.extend([latest_checkpoint("run"), checkpoints(tmp_path / "run")])
        )
        train(
            "single",
            base,
            "run",
            [SafeAdapterSave(), slow, on("on_step_end", elsewhere, 3), look],
            save_total_limit=2,
        )
        return found

    (tmp_path / "tool").mkdir()
    outcome = ranks.run(1, job)[0]
    assert outcome.value == ["run/checkpoint-4", ["checkpoint-2", "checkpoint-4"]]
    assert not outcome.logged("hf_safe_save WARNING")


def test_a_checkpoint_that_fails_late_is_not_the_one_to_beat(base, tmp_path):
    class Scored(Trainer):
        def evaluate(self, *args, **kwargs):
            super().evaluate(*args, **kwargs)
            return {"eval_loss": [0.5, 0.1, 0.3, 0.4][self.state.global_step - 1]}

    def job():
        def is_late_failure(descriptor):
            return "checkpoint-2" in os.readlink(f"/proc/self/fd/{descriptor}") and not time.sleep(0.3)

        failing(os, "fsync", errno.EIO, is_late_failure)
        options = {
            "eval_strategy": "steps",
            "eval_steps": 1,
            "save_steps": 1,
            "metric_for_best_model": "loss",
        }
        callbacks = [SafeAdapterSave(on_checkpoint_failure="continue")]
        train("single", base, tmp_path, callbacks, trainer_class=Scored, save_total_limit=1, **options)

    ranks.run(1, job)
    assert checkpoints(tmp_path) == ["checkpoint-3"]


@pytest.mark.core
def test_a_checkpoint_that_the_script_asks_for_is_sealed_when_the_call_returns(base, tmp_path):
    def job():
        def save(*_):
            trainer._save_checkpoint(trainer.model, None)
            os._exit(0)

        callbacks = [SafeAdapterSave(background=True), on("on_step_end", save, 3)]
        trainer = build_trainer("single", base, tmp_path, callbacks)
        trainer.train()

    ranks.launch(1, job)
    assert latest_checkpoint(tmp_path) == str(tmp_path / "checkpoint-3")


class Uncopyable(torch.Tensor):
    def __deepcopy__(self, memo):
        raise NotImplementedError


def test_a_tensor_subclass_in_the_optimizers_state_is_written_at_once(base, tmp_path):
    def job():
        def add(*_):
            next(iter(trainer.optimizer.state.values()))["odd"] = torch.ones(2).as_subclass(Uncopyable)

        callbacks = [SafeAdapterSave(background=True), on("on_step_end", add, 1)]
        Uncopyable.__module__, __main__.Uncopyable = "__main__", Uncopyable
        trainer = build_trainer("single", base, tmp_path, callbacks)
        trainer.train()
        return type(
            torch.load(tmp_path / "checkpoint-2/optimizer.pt", weights_only=False)["state"][0]["odd"]
        ).__name__

    outcome = ranks.run(1, job)[0]
    assert (outcome.value, outcome.logged("[saved-in-foreground]")) == ("Uncopyable", 1)


@pytest.mark.core
def test_so_is_that_of_torchaos_8_bit_optimizer(base, tmp_path):
    pytest.importorskip("torchao")

    def job(folder, callbacks):
        # Its step would be compiled, which takes a minute.
        torch.compile = lambda function, **options: function
        options = {"optim": "adamw_torch_8bit", "adapt": lambda model: lora(model, r=256)}
        train("single", base, tmp_path / folder, callbacks, **options)
        state = torch.load(tmp_path / folder / "checkpoint-2/optimizer.pt", weights_only=False)["state"]
        return [(type(s["exp_avg"]).__name__, s["exp_avg"].codes.tolist()) for s in state.values()]

    ours = ranks.run(1, lambda: job("ours", [SafeAdapterSave(background=True)]))[0]
    assert ours.value[0][0] == "OptimState8bit"
    assert ours.value == ranks.run(1, lambda: job("stock", []))[0].value
    assert ours.logged("[saved-in-foreground]") == 1
    assert verify(tmp_path / "ours/checkpoint-4").resumable


@pytest.mark.parametrize(
    "config", [{"checkpoint": {"writer": {"type": "python", "decoupled": True}}}, {"datastates_ckpt": {}}]
)
def test_a_writer_of_deepspeed_that_finishes_later_is_refused_before_training(base, tmp_path, config):
    def job():
        train("zero3", base, tmp_path, [SafeAdapterSave()], deepspeed_config=config)

    assert next(iter(config)) in ranks.refused(2, job, "unsupported-setup")[0].error
    assert checkpoints(tmp_path) == []
