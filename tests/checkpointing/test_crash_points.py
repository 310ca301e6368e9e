"""Kills a real process at each file operation of a checkpoint, or makes that operation fail."""

import functools
import itertools
import random
import shutil

import pytest
import torch
import transformers

from hf_safe_save import SafeAdapterSave, latest_checkpoint, verify
from support import oracle, ranks
from support.backends import world_of
from support.faults import FileOperations
from support.training import lora, train
from support.writer import join_writer

FAULTS = ("kill", "ENOSPC", "EIO")


def job(backend, base, folder, callbacks=(), background=False, **options):
    options.update(max_steps=3, save_steps=1, save_total_limit=1, adapt=lambda m: lora(m, lora_dropout=0.2))
    return oracle.live_parameters(
        train(
            backend, base, folder, [SafeAdapterSave(timeout=10, background=background), *callbacks], **options
        ).model
    )


def is_sealed(checkpoint):
    return latest_checkpoint(checkpoint.parent) == str(checkpoint)


def struck(backend, background, base, folder, rank=None, at=None, fault=None):
    """Watches the second checkpoint, from the end of its step until it is sealed."""
    operations = FileOperations(folder, at if rank == ranks.rank() else None, fault)

    class Window(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            join_writer()
            operations.armed = state.global_step == 2

        def on_step_begin(self, args, state, control, **kwargs):
            join_writer()
            operations.armed = False
            # A thread's failure is raised by the next save.
            has_failed = not is_sealed(folder / "checkpoint-2")
            if at is not None and state.global_step == 2 and not has_failed:
                raise KeyboardInterrupt("the checkpoint went through")

    return job(backend, base, folder, [Window()], background), operations.seen


def listing(folder):
    """Names and sizes, less what was set aside and the random part of temporary names."""
    paths = [path for path in folder.rglob("*") if "_failed" not in path.parts]
    sizes = [(str(path).partition("_tmp.")[0], path.is_file() and path.stat().st_size) for path in paths]
    return tuple(sorted(sizes))


@pytest.mark.parametrize(
    ("backend", "background", "sample"),
    [
        ("single", False, 70),
        ("single", True, 24),
        ("zero3", False, 6),
        ("zero3", True, 5),
        pytest.param("single", False, None, marks=pytest.mark.exhaustive),
        pytest.param("single", True, None, marks=pytest.mark.exhaustive),
        pytest.param("zero3", False, None, marks=pytest.mark.exhaustive),
        pytest.param("zero3", True, None, marks=pytest.mark.exhaustive),
    ],
)
def test_the_last_sealed_checkpoint_verifies_and_resumes(base, tmp_path, backend, background, sample):
    world = world_of(backend)
    unbroken = ranks.run(world, lambda: struck(backend, background, base, tmp_path / "unbroken"))
    points = [(rank, at) for rank, outcome in enumerate(unbroken) for at in range(len(outcome.value[1]))]
    assert len(points) > 40
    trials = list(itertools.product(points, FAULTS))
    newest, resumed_from = set(), set()
    for (rank, at), fault in random.Random(0).sample(trials, sample) if sample else trials:
        folder = tmp_path / "run"
        where = f"{fault} on rank {rank} at {unbroken[rank].value[1][at]}"
        trial = functools.partial(struck, backend, background, base, folder, rank, at, fault)
        outcomes = ranks.launch(world, trial, grace=3)
        if world > 1 and not outcomes[rank].logged("STRUCK"):
            # Whichever rank is first makes DeepSpeed's folder, so a rank may have one operation less.
            assert (rank, at + 1) not in points, where
            shutil.rmtree(folder)
            continue
        assert outcomes[rank].logged("STRUCK"), where
        assert outcomes[rank].ending == ("killed" if fault == "kill" else "raised"), where
        went_through = outcomes[rank].error_type == "KeyboardInterrupt"
        assert fault == "kill" or went_through or outcomes[rank].error_type == "SafeSaveError", where

        latest = latest_checkpoint(folder)
        assert latest in [
            str(folder / f"checkpoint-{step}") for step in ((2,) if went_through else (1, 2))
        ], where
        assert verify(latest).ok, where
        for weights in folder.glob("checkpoint-*/adapter_model.safetensors"):
            assert len(oracle.load_file(weights)) == 8, where
        newest.add(latest)

        # Many faults leave the same files behind, and resuming depends on nothing else.
        if (left := listing(folder)) not in resumed_from:
            resumed_from.add(left)
            resumed = ranks.run(world, lambda: job(backend, base, tmp_path / "run", resume=True))[0].value
            assert all(torch.equal(value, resumed[name]) for name, value in unbroken[0].value[0].items()), (
                where
            )
            assert not list(folder.rglob("_safe_save_tmp*")), where
        shutil.rmtree(folder)
    # A few trials may all strike before the seal.
    assert len(newest) == 2 or sample < 20
    print(f"CRASH POINTS {backend}: {len(points)}, states: {len(resumed_from)}")
