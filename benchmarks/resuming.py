"""What the callback adds between two steps, and how long a stream takes to resume."""

# Each lambda is called before its loop goes on.
# ruff: noqa: B023

import contextlib
import io
import itertools
import statistics
import tempfile
import time
from pathlib import Path

import torch

from hf_safe_save import SafeAdapterSave
from support import ranks
from support.backends import world_of
from support.models import save_tiny_llama, token_rows
from support.training import Trainer, build_trainer, on

STEPS, BATCHES_OF_A_STEP = 600, 100
CALLBACKS = {
    "Stock": lambda: [],
    "Default": lambda: [SafeAdapterSave()],
    "`auto_resume` and `save_minutes`": lambda: [SafeAdapterSave(auto_resume=True, save_minutes=30)],
}


def between_steps(backend, base, folder, callbacks):
    """The median time from an optimizer's step until the next step has begun, which includes its batch."""
    ends, begins = [], []
    clocks = [
        on("on_optimizer_step", lambda *_: ends.append(time.perf_counter())),
        on("on_step_begin", lambda *_: begins.append(time.perf_counter())),
    ]
    options = {"max_steps": STEPS, "save_strategy": "no", "rows": token_rows(4 * STEPS), "tokenizer": False}
    build_trainer(backend, base, folder, callbacks + clocks, **options).train()
    return statistics.median(begin - end for end, begin in zip(ends, begins[1:], strict=False))


class OnlyReads(Trainer):
    """It gets through 100,000 batches sooner, as it computes nothing."""

    def training_step(self, *_):
        return torch.zeros(())


def stream_run(base, folder, callbacks, resume=None, **options):
    """The seconds until the first step begins."""
    import datasets

    numbers = datasets.Dataset.from_dict({"number": range(220_000)}).to_iterable_dataset(num_shards=2)
    stream = numbers.map(lambda row: dict.fromkeys(("input_ids", "labels"), [4 + row["number"] % 90] * 12))
    begins = []
    clock = on("on_step_begin", lambda *_: begins.append(time.perf_counter()))
    options.update(gradient_accumulation_steps=BATCHES_OF_A_STEP, trainer_class=OnlyReads, tokenizer=False)
    trainer = build_trainer("single", base, folder, [*callbacks, clock], **options)
    trainer.train_dataset, start = stream, time.perf_counter()
    trainer.train(resume_from_checkpoint=resume)
    return begins[0] - start


def main():
    with tempfile.TemporaryDirectory() as scratch:
        base, folders = (
            save_tiny_llama(Path(scratch, "base")),
            (Path(scratch, str(n)) for n in itertools.count()),
        )

        def timed(world, job, folder=None):
            folder = folder or next(folders)
            with contextlib.redirect_stdout(io.StringIO()):
                return ranks.run(world, lambda: job(folder), limit=900)[0].value

        print("\n| Between two steps |", " | ".join(CALLBACKS), "|\n" + "| --- " * 4 + "|", flush=True)
        for backend in ("single", "ddp"):
            turns = [
                [
                    timed(world_of(backend), lambda f: between_steps(backend, base, f, make()))
                    for make in CALLBACKS.values()
                ]
                for _ in range(3)
            ]
            medians = [f"{statistics.median(times) * 1e6:.0f} µs" for times in zip(*turns, strict=True)]
            print(f"| {backend} |", " | ".join(medians), "|", flush=True)

        print("\n| Resuming a stream | Stock | Ours |\n" + "| --- " * 3 + "|", flush=True)
        for steps in (1, 1000):
            folder = next(folders)
            saving = {"max_steps": steps, "save_steps": steps}
            timed(1, lambda f: stream_run(base, f, [SafeAdapterSave()], **saving), folder)
            again = {
                "resume": str(folder / f"checkpoint-{steps}"),
                "max_steps": steps + 1,
                "save_strategy": "no",
            }
            times = [
                timed(1, lambda f: stream_run(base, f, CALLBACKS[name](), **again))
                for name in ("Stock", "Default")
            ]
            print(
                f"| At batch {steps * BATCHES_OF_A_STEP:,} |",
                " | ".join(f"{t:.2f} s" for t in times),
                "|",
                flush=True,
            )
