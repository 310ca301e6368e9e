"""Whatever fails, every rank learns of it and the last good checkpoint stays."""

import datetime
import errno
import gc
import json
import os
import signal
import stat
import time
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file

from hf_safe_save import SafeAdapterSave, SafeSaveError, latest_checkpoint, save_adapter, verify
from hf_safe_save.distributed.coordinator import coordinate
from hf_safe_save.distributed.store import default_link
from hf_safe_save.errors import fail
from hf_safe_save.findings import Code
from support import oracle, ranks
from support.backends import cases, world_of
from support.faults import failing
from support.models import token_rows
from support.training import checkpoints, lora, on, own_slice, train
from support.writer import join_writer

WEIGHTS = "adapter_model.safetensors"


def at_step(step, action, rank=None):
    def act(args, state, control, model):
        # Or the fault might hit the checkpoint before.
        join_writer()
        if rank in (None, ranks.rank()):
            action(model)

    return on("on_step_end", act, step)


def poison(model):
    own_slice(model)[0] = float("nan")


def assert_only_the_first_is_left(folder):
    assert checkpoints(folder) == ["checkpoint-2"]
    assert latest_checkpoint(folder) == str(folder / "checkpoint-2")
    assert not list(folder.rglob("_safe_save_tmp*"))


@pytest.mark.parametrize("backend", cases("single", "ddp", "zero3", "fsdp2", exhaustive=["zero2"]))
def test_nan_on_the_last_rank(base, tmp_path, backend):
    last = world_of(backend) - 1
    callbacks = [SafeAdapterSave(), at_step(4, poison, last)]
    outcomes = ranks.refused(
        last + 1, lambda: train(backend, base, tmp_path, callbacks, save_total_limit=1), "not-finite"
    )
    assert "layers.0.self_attn.q_proj.lora_B" in outcomes[0].error
    assert last == 0 or "not-finite on rank 1]" in outcomes[0].error
    assert_only_the_first_is_left(tmp_path)
    kept = load_file(tmp_path / "_failed/refused_weights.safetensors")
    # A replica's NaN is not in the writer's copy.
    assert any(tensor.isnan().any() for tensor in kept.values()) == (backend not in ("ddp", "zero2"))


def test_without_the_callback_nan_replaces_the_last_good_checkpoint(base, tmp_path):
    ranks.run(1, lambda: bool(train("single", base, tmp_path, [at_step(4, poison)], save_total_limit=1)))
    assert checkpoints(tmp_path) == ["checkpoint-4"]
    assert latest_checkpoint(tmp_path) is None


@pytest.mark.core
@pytest.mark.parametrize("guard", [True, False])
def test_replicas_that_differ(base, tmp_path, guard):
    callbacks = [
        SafeAdapterSave(guard_trainer=guard),
        at_step(4, lambda model: own_slice(model).add_(1e-6), 2),
    ]
    outcomes = ranks.refused(3, lambda: train("ddp", base, tmp_path, callbacks), "replicas-differ")
    assert "replicas-differ on rank 2]" in outcomes[0].error
    assert_only_the_first_is_left(tmp_path)


def test_nan_in_save_model_raises_on_every_replica(base, tmp_path):
    def job():
        trainer = train("ddp", base, tmp_path, [SafeAdapterSave()])
        poison(trainer.model)
        trainer.save_model(str(tmp_path / "final_adapter"))

    ranks.refused(2, job, "not-finite")
    assert all(t.isfinite().all() for t in load_file(tmp_path / "final_adapter" / WEIGHTS).values())


def test_ranks_with_different_adapters(base, tmp_path):
    unfreeze = at_step(4, lambda model: model.base_model.model.model.norm.requires_grad_(True), 1)
    ranks.refused(2, lambda: train("zero3", base, tmp_path, [SafeAdapterSave(), unfreeze]), "ranks-disagree")


def break_the_gather(model):
    from hf_safe_save.distributed.gather import Buckets

    Buckets._pack = lambda *args: 1 / 0


def corrupt_what_is_synced(model):
    real = os.fsync

    def fsync(descriptor):
        status = os.fstat(descriptor)
        if stat.S_ISREG(status.st_mode) and status.st_size > 6000:
            os.pwrite(descriptor, b"\x55", status.st_size - 2)
        real(descriptor)

    os.fsync = fsync


FAULTS = {
    "full-disk": (0, lambda model: failing(os, "fsync", errno.ENOSPC), "write-failed"),
    "read-only": (0, lambda model: failing(os, "mkdir", errno.EROFS), "write-failed"),
    "read-back": (0, corrupt_what_is_synced, "read-back-differs"),
    "exception": (1, break_the_gather, "step-failed"),
}


@pytest.mark.parametrize(
    ("backend", "fault"),
    [*(("zero3", fault) for fault in FAULTS), ("ddp", "read-back"), ("zero2", "read-back")],
)
def test_a_fault_on_one_rank_raises_on_all(base, tmp_path, backend, fault):
    rank, action, code = FAULTS[fault]
    callbacks = [SafeAdapterSave(), at_step(4, action, rank)]
    outcomes = ranks.refused(2, lambda: train(backend, base, tmp_path, callbacks, save_total_limit=1), code)
    assert f"{code} on rank {rank}]" in outcomes[1].error
    assert_only_the_first_is_left(tmp_path)


def test_an_exception_in_another_callback_reaches_every_rank(base, tmp_path):
    callbacks = [on("on_save", lambda *_: 1 / (1 - ranks.rank()), step=4), SafeAdapterSave()]
    first, second = ranks.launch(
        2, lambda: train("ddp", base, tmp_path, callbacks, save_total_limit=1), grace=20
    )
    assert (first.error_type, second.error_type) == ("SafeSaveError", "ZeroDivisionError")
    assert "on rank 1] ZeroDivisionError" in first.error
    assert latest_checkpoint(tmp_path) == str(tmp_path / "checkpoint-2")


@pytest.mark.parametrize("event", ["on_step_end", "on_save"])
@pytest.mark.parametrize("lost", [0, 1])
def test_a_rank_that_is_lost_is_named(base, tmp_path, event, lost):
    vanish = on(event, lambda *_: os._exit(0) if ranks.rank() == lost else None, step=4)
    callbacks = [SafeAdapterSave(timeout=2), on("on_step_end", lambda *_: join_writer(), step=3), vanish]
    outcomes = ranks.launch(2, lambda: train("ddp", base, tmp_path, callbacks), limit=60)
    assert f"[ranks-missing on rank {lost}]" in outcomes[1 - lost].error
    assert latest_checkpoint(tmp_path) == str(tmp_path / "checkpoint-2")


@pytest.mark.parametrize("backend", ["ddp", "zero3"])
def test_slow_storage_trips_neither_timeout_nor_the_collectives_watchdog(base, tmp_path, backend):
    def slow_down(model):
        real, delays = os.replace, [0, 0, 0, 3.5]
        # Any collective that waits for the disk now fails.
        torch.distributed.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=3))
        if ranks.rank() == 0:
            os.replace = lambda *args: (time.sleep(delays.pop() if delays else 0), real(*args))

    upload = on("on_save", lambda *_: time.sleep(0 if ranks.rank() else 3.5), step=2)
    callbacks = [SafeAdapterSave(timeout=2), at_step(2, slow_down), upload]
    live = ranks.run(2, lambda: oracle.observe(train(backend, base, tmp_path, callbacks)))[0].value
    oracle.assert_holds(base, tmp_path / "checkpoint-4", live)


@pytest.mark.quick
@pytest.mark.parametrize("backend", cases("single", "zero3", exhaustive=["ddp"]))
def test_continue_sets_failed_checkpoints_aside_and_trains_on(base, tmp_path, backend):
    def job():
        steps, heard = [0], []
        failing(
            os, "replace", errno.EIO, lambda _, target: steps[0] in (2, 3) and Path(target).name == WEIGHTS
        )
        callbacks = [
            SafeAdapterSave(on_checkpoint_failure="continue"),
            on("on_step_end", lambda args, state, *_: steps.__setitem__(0, state.global_step)),
            on("on_save", lambda args, state, *_: heard.append(state.global_step)),
        ]
        trainer = train(backend, base, tmp_path, callbacks, save_steps=1)
        assert heard == [1, 4]
        return oracle.observe(trainer)

    first = ranks.run(world_of(backend), job)[0]
    assert first.logged("hf_safe_save ERROR") == first.logged("set aside") == 2
    assert checkpoints(tmp_path) == ["checkpoint-1", "checkpoint-4"]
    assert [path.name for path in (tmp_path / "_failed").iterdir()] == ["step-3"]
    oracle.assert_holds(base, tmp_path / "checkpoint-4", first.value)
    assert verify(tmp_path).ok


def test_continue_survives_the_trainers_own_files_and_forgets_a_best_that_failed(base, tmp_path):
    def job():
        failing(torch, "save", errno.ENOSPC, lambda _, file: str(file).endswith("checkpoint-4/optimizer.pt"))
        best = {
            "eval_strategy": "steps",
            "eval_steps": 2,
            "load_best_model_at_end": True,
            "label_names": ["labels"],
        }
        callback = SafeAdapterSave(on_checkpoint_failure="continue")
        rows = [{"input_ids": oracle.PROBE["input_ids"][0], "labels": oracle.PROBE["input_ids"][0]}] * 16
        trainer = train("ddp", base, tmp_path, [callback], save_total_limit=1, rows=rows, **best)
        losses = [entry["eval_loss"] for entry in trainer.state.log_history if "eval_loss" in entry]
        assert losses[1] < losses[0] == trainer.state.best_metric
        return oracle.observe(trainer)

    live = ranks.run(2, job)[0].value
    assert_only_the_first_is_left(tmp_path)
    oracle.assert_holds(base, tmp_path / "checkpoint-2", live)


def test_the_final_save_raises_even_with_continue(base, tmp_path):
    callbacks = [SafeAdapterSave(on_checkpoint_failure="continue"), at_step(3, poison)]
    ranks.refused(1, lambda: train("single", base, tmp_path, callbacks), "not-finite")
    assert_only_the_first_is_left(tmp_path)
    assert not (tmp_path / "final_adapter").exists()


@pytest.mark.parametrize("number", [errno.EPERM, errno.ENOSYS, errno.EOPNOTSUPP])
def test_mounts_without_rename_chmod_or_fsync(base, tmp_path, number):
    def job():
        for name in ("rename", "replace", "chmod", "fchmod", "fsync", "link"):
            failing(os, name, number)
        # The second run saves over the first's checkpoints and final adapter.
        train("single", base, tmp_path, [SafeAdapterSave()], learning_rate=1.0)
        return oracle.observe(train("single", base, tmp_path, [SafeAdapterSave()]))

    live = ranks.run(1, job)[0].value
    for folder in ("checkpoint-4", "final_adapter"):
        oracle.assert_holds(base, tmp_path / folder, live)
    assert verify(tmp_path / "_earlier/run-1/final_adapter").proven
    assert [path.name for path in tmp_path.rglob("_*")] == ["_earlier"]


@pytest.mark.parametrize("has_rename", [True, False])
def test_saving_over_a_good_adapter_keeps_it_until_the_new_one_is_proven(
    base, tmp_path, monkeypatch, has_rename
):
    def model(rank):
        return lora(transformers.AutoModelForCausalLM.from_pretrained(base), r=rank)

    save_adapter(model(4), tmp_path)
    before = {path.name: path.read_bytes() for path in tmp_path.iterdir()}
    real_replace, real_fsync, strikes = os.replace, os.fsync, [1]

    def replace(source, target):
        if not has_rename or Path(target).name == WEIGHTS:
            raise OSError(errno.EIO if has_rename else errno.ENOSYS, "no rename")
        real_replace(source, target)

    def fsync(descriptor):
        if (
            os.readlink(f"/proc/self/fd/{descriptor}") == str(tmp_path / WEIGHTS)
            and strikes
            and strikes.pop()
        ):
            os.pwrite(descriptor, b"wrong", 100)
        real_fsync(descriptor)

    monkeypatch.setattr(os, "replace", replace)
    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(SafeSaveError, match="write-failed" if has_rename else "read-back-differs"):
        save_adapter(model(8), tmp_path)
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_files_get_the_users_umask(base, tmp_path):
    def job():
        os.umask(0o027)
        train("single", base, tmp_path, [SafeAdapterSave()])

    ranks.run(1, job)
    for name in (WEIGHTS, "adapter_config.json", "safe_save.json", "README.md"):
        assert stat.S_IMODE((tmp_path / "checkpoint-4" / name).stat().st_mode) == 0o640


def test_what_a_killed_save_left_is_cleared_by_the_next(base, tmp_path):
    model = lora(transformers.AutoModelForCausalLM.from_pretrained(base))

    def killed():
        os.replace = lambda *args: os._exit(9)
        save_adapter(model, tmp_path)

    ranks.launch(1, killed)
    assert {path.name[:14] for path in tmp_path.iterdir()} == {"_safe_save_tmp"}
    save_adapter(model, tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["README.md", "adapter_config.json", WEIGHTS]


@pytest.mark.skipif(
    not hasattr(transformers.TrainingArguments, "enable_jit_checkpoint"), reason="no SIGTERM checkpoints"
)
@pytest.mark.parametrize("backend", ["single", "ddp", "zero3"])
def test_the_checkpoint_on_sigterm_is_sealed_when_the_signal_comes_at_different_times(
    base, tmp_path, backend
):
    def job(signalled, folder, **options):
        def signal_self(*_):
            from transformers import trainer_jit_checkpoint

            (manager,) = [o for o in gc.get_objects() if type(o) is trainer_jit_checkpoint.CheckpointManager]
            manager.kill_wait = 0
            os.kill(os.getpid(), signal.SIGTERM)
            while not manager.is_checkpoint_requested:
                time.sleep(0.01)

        moment = ("on_step_begin", 2) if ranks.rank() == world_of(backend) - 1 else ("on_epoch_end", None)
        callbacks = [
            SafeAdapterSave(timeout=20),
            *([on(moment[0], signal_self, moment[1])] if signalled else []),
        ]
        options.update(
            enable_jit_checkpoint=True,
            save_strategy="no",
            max_steps=6,
            adapt=lambda m: lora(m, lora_dropout=0.2),
        )
        return oracle.observe(train(backend, base, tmp_path / folder, callbacks, **options))

    world = world_of(backend)
    stopped = ranks.run(world, lambda: job(True, "run"))[0].value
    assert checkpoints(tmp_path / "run") == ["checkpoint-3"]
    assert json.loads((tmp_path / "run/checkpoint-3/safe_save.json").read_text())["state"] == "complete"
    oracle.assert_holds(base, tmp_path / "run/checkpoint-3", stopped)
    resumed = ranks.run(world, lambda: job(False, "run", resume=True))[0].value
    unbroken = ranks.run(world, lambda: job(False, "unbroken"))[0].value
    assert torch.equal(resumed["logits"], unbroken["logits"])


def test_continue_waits_for_refused_weights_on_slow_storage(base, tmp_path):
    def job():
        real = os.replace
        os.replace = lambda *paths: (time.sleep(3 * ("refused" in str(paths[1]))), real(*paths))
        heal = at_step(3, lambda model: [p.data.nan_to_num_(0.0) for p in model.parameters()])
        stop = on(
            "on_step_end", lambda args, state, control, _: setattr(control, "should_training_stop", True), 3
        )
        train(
            "zero2",
            base,
            tmp_path,
            [SafeAdapterSave(on_checkpoint_failure="continue"), at_step(2, poison), heal, stop],
        )

    assert ranks.run(2, job)[0].logged("step 2 failed and was set aside") == 1


def test_without_the_guard_a_failure_of_ours_leaves_the_only_checkpoint(base, tmp_path):
    full = at_step(4, lambda model: failing(os, "fsync", errno.ENOSPC))
    callbacks = [SafeAdapterSave(guard_trainer=False), full]
    ranks.refused(1, lambda: train("single", base, tmp_path, callbacks, save_total_limit=1), "write-failed")
    assert latest_checkpoint(tmp_path) == str(tmp_path / "checkpoint-4")


def test_replicas_that_all_save_to_one_folder_without_rename(base, tmp_path):
    def job():
        torch.manual_seed(0)
        model = lora(transformers.AutoModelForCausalLM.from_pretrained(base))
        torch.distributed.init_process_group("gloo")
        failing(os, "replace", errno.ENOSYS)
        for _ in range(10):
            own_slice(model).add_(1)
            torch.distributed.barrier()
            save_adapter(model, tmp_path)
        return oracle.live_parameters(model)

    oracle.assert_same_lora(tmp_path, ranks.run(3, job)[0].value)


def test_a_rank_that_is_slow_to_hear_an_outcome_hears_it_although_the_leader_has_raised_since():
    def job():
        torch.distributed.init_process_group("gloo")
        with coordinate("test", 30, "") as coordinator:
            if not coordinator.leads:
                link, read = default_link(), default_link().read
                link.read = lambda *args: (time.sleep(0.3), read(*args))[1]
            coordinator.from_leader(lambda: time.sleep(0.1))
            raise fail(Code.RESTORED_WRONGLY, "All ranks conclude this from the outcome.")

    ranks.refused(2, job, "restored-wrongly")


@pytest.mark.core
def test_accumulation_that_does_not_divide_an_epoch_stops_no_run(base, tmp_path):
    """transformers 4.46 then lets the ranks drift apart."""
    options = {"rows": token_rows(12), "gradient_accumulation_steps": 2, "max_steps": 6}

    def job():
        return oracle.live_parameters(train("ddp", base, tmp_path, [SafeAdapterSave()], **options).model)

    first, second = ranks.run(2, job)
    oracle.assert_same_lora(tmp_path / "final_adapter", first.value)
    drifted = any(not torch.equal(value, second.value[name]) for name, value in first.value.items())
    assert first.logged("Upgrade transformers") == drifted == transformers.__version__.startswith("4.46.")
