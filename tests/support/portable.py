"""Runs that change backend halfway. Every setup has the same global batch, and so sees the same data."""

import gc
import os
import shutil

import torch

from hf_safe_save import SafeAdapterSave
from support import backends, oracle, ranks
from support.models import token_rows
from support.training import build_trainer, lora

GLOBAL_BATCH = 12
# Three steps to an epoch: the break is in the middle of the second.
ROWS, BREAK, STEPS = 36, 4, 8
TOLERANCE = 1e-4
FIRST_IS_BEST = {
    "eval_strategy": "steps",
    "eval_steps": BREAK,
    "load_best_model_at_end": True,
    # The loss falls.
    "metric_for_best_model": "loss",
    "greater_is_better": True,
}


def adapt(model):
    """Sizes that three ranks do not divide, and a norm, which gets no weight decay."""
    return lora(model, r=5, target_modules=["q_proj", "down_proj"], modules_to_save=["model.norm"])


def build(backend, base, folder, *, portable=True, callback=None, others=(), accumulate=1, **options):
    """Call it inside a rank."""
    # Building a Trainer collects garbage many times, which takes longer than these runs do.
    gc.freeze()
    settings = {
        "adapt": adapt,
        "rows": token_rows(ROWS),
        "tokenizer": False,
        "max_steps": STEPS,
        "save_steps": BREAK,
        "warmup_steps": 2,
        "weight_decay": 0.1,
        "gradient_accumulation_steps": accumulate,
        "per_device_train_batch_size": GLOBAL_BATCH // ranks_here() // accumulate,
    }
    ours = [] if portable is None else [SafeAdapterSave(portable=portable, **(callback or {}))]
    return build_trainer(backend, base, folder, [*ours, *others], **{**settings, **options})


def ranks_here():
    return int(os.environ.get("WORLD_SIZE", 1))


def finish(backend, base, folder, resume=None, **options):
    """The trained parameters at the end of a run. Call it inside a rank."""
    trainer = build(backend, base, folder, **options)
    trainer.train(resume_from_checkpoint=resume if resume in (None, True) else str(resume))
    if backend == "zero0":
        assert trainer.model_wrapped.zero_optimization_stage() == 0
    else:
        backends.assert_really_running(trainer, backend)
    return trained(trainer)


def trained(trainer):
    return {name: value.float() for name, value in oracle.live_parameters(trainer.model).items()}


def on_ranks(backend, *args, world=None, **options):
    """Rank 0's Outcome of `finish`."""
    return ranks.run(world or backends.world_of(backend), lambda: finish(backend, *args, **options))[0]


def change(base, folder, source, target, *, first=None, then=None, **both):
    """The Outcomes of an unbroken run under `source`, and of its second half under `target`."""
    whole = on_ranks(source, base, folder / "whole", **both, **(first or {}))
    half = on_ranks(
        target, base, folder / "half", folder / "whole" / f"checkpoint-{BREAK}", **both, **(then or {})
    )
    assert half.logged("Resumed from the portable files") == 1
    return whole, half


def assert_carries_over(*args, **options):
    whole, half = change(*args, **options)
    assert gap(whole.value, half.value) < TOLERANCE
    return half


def refusal(code, backend, *args, world=None, **options):
    """The error that every rank raises."""
    world = world or backends.world_of(backend)
    return ranks.refused(world, lambda: finish(backend, *args, **options), code)[0].error


def gap(first, second):
    assert first.keys() == second.keys()
    return max((first[name] - second[name]).abs().max().item() for name in first if first[name].numel())


def copy_of(checkpoint, folder):
    return shutil.copytree(checkpoint, folder / checkpoint.name)


def flip_last_byte(path):
    data = bytearray(path.read_bytes())
    data[-1] ^= 1
    path.write_bytes(data)


def stored(checkpoint):
    """Every portable tensor, read by safetensors itself."""
    from safetensors.torch import load_file

    files = sorted((checkpoint / "portable").glob("*.safetensors"))
    return {key: value for file in files for key, value in load_file(file).items()}


def assert_close(first, second, tolerance):
    assert first.keys() == second.keys()
    for key, value in first.items():
        torch.testing.assert_close(value, second[key], rtol=tolerance, atol=tolerance * value.abs().max())
