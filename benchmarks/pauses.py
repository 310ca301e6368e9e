"""How long a real training loop stands still for a checkpoint: from a step's end to the next one's start."""

import contextlib
import functools
import io
import os
import statistics
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType

from benchmarks.saving import Work, build, memory_rise
from hf_safe_save import SafeAdapterSave
from support import backends, ranks
from support.writer import join_writer

MODES = ("stock", "default", "background")
STANDARD = Work("standard")
SHARDED = Work("sharded files", fsdp_files="SHARDED_STATE_DICT")
LARGE = Work("ten times the bytes", lora={"r": 640}, repeats=2)
# 1 GB in fp32.
FULL = Work(
    "full",
    {"hidden_size": 1152, "intermediate_size": 4608, "num_hidden_layers": 10},
    repeats=2,
    has_adapter=False,
)
TINY = Work("tiny", {"num_hidden_layers": 2, "vocab_size": 512}, {"r": 4}, repeats=2)
_STEPS_PER_SAVE = 2


def measure(backend, work, mode, fsync_delay=0):
    """Rank 0's results: medians in seconds, and sizes in bytes."""
    with tempfile.TemporaryDirectory(dir=os.environ.get("BENCH_DIR")) as folder:
        job = functools.partial(_on_rank, backend, work, Path(folder), mode, fsync_delay)
        with contextlib.redirect_stdout(io.StringIO()):
            return ranks.run(backends.world_of(backend), job, limit=1800)[0].value


def _on_rank(backend, work, folder, mode, fsync_delay):
    fsync = os.fsync
    os.fsync = lambda descriptor: (time.sleep(fsync_delay), fsync(descriptor))
    clock = _Clock()
    protection = (
        []
        if mode == "stock"
        else [SafeAdapterSave(background=mode == "background", portable=mode == "portable")]
    )
    # The first checkpoint warms up, and the last has no step after it.
    steps = (work.repeats + 2) * _STEPS_PER_SAVE
    arguments = {"max_steps": steps, "save_steps": _STEPS_PER_SAVE, "save_total_limit": 1}
    trainer = build(backend, work, folder, [*protection, clock], **arguments)
    trainer.train()
    backends.assert_really_running(trainer, backend)
    results = {"pause": statistics.median(clock.pauses[1:]), "run": clock.last - clock.first}
    results["memory"] = clock.memory
    # Beside a sharded full model, the copies would not fit into memory.
    if mode == "background" and work is not TINY and (work.has_adapter or backend == "single"):
        results |= _floors(trainer, folder)
    return results


class _Clock(transformers.TrainerCallback):
    """The whole run is timed from the step after the warm-up to the start of the last checkpoint."""

    def __init__(self):
        self.pauses, self.first, self.last = [], None, None
        self._stopped, self._peak = None, contextlib.ExitStack()

    def on_step_end(self, args, state, control, **kwargs):
        if control.should_save:
            # The pause is for saves that are far enough apart. The whole run pays for this wait.
            _wait_for_writes()
            if not self.pauses:
                self._rise = self._peak.enter_context(memory_rise())
            self._stopped = self.last = time.perf_counter()

    def on_step_begin(self, args, state, control, **kwargs):
        if self._stopped is not None:
            _wait_for_ranks()
            self.pauses.append(time.perf_counter() - self._stopped)
            self._stopped = None
            if self.first is None:
                _wait_for_writes()
                self._peak.close()
                self.memory, self.first = self._rise[0], time.perf_counter()


def _floors(trainer, folder):
    """For as many bytes as this rank has of the adapter and of Adam's two moments."""
    parameters = [p for p in trainer.model.parameters() if p.requires_grad]
    shards = [getattr(p, "ds_tensor", getattr(p, "_local_tensor", p)).detach() for p in parameters]
    tensors = {f"{ranks.rank()}.{place}": shard.clone() for place, shard in enumerate(shards * 3)}
    if len(shards[0].flatten()) == parameters[0].numel() and ranks.rank():
        # Replicas are written by rank 0 alone.
        tensors = {}
    buffers = [torch.empty_like(tensor) for tensor in tensors.values()]

    def copy():
        for buffer, tensor in zip(buffers, tensors.values(), strict=True):
            buffer.copy_(tensor)

    def timed(action):
        _wait_for_ranks()
        start = time.perf_counter()
        pending = action()
        pause = time.perf_counter() - start
        return pause if pending is None else (pending.result(), pause)[1]

    def async_save(kind):
        return dcp.async_save(tensors, checkpoint_id=folder / "dcp", async_checkpointer_type=kind)

    if not dist.is_initialized():
        # The process mode needs a group, also in one process.
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(ranks.free_port()))
        dist.init_process_group("gloo", rank=0, world_size=1)
    actions = {
        "copy": copy,
        **{kind.value: functools.partial(async_save, kind) for kind in AsyncCheckpointerType},
    }
    return {name: min(timed(action) for _ in range(2)) for name, action in actions.items()}


def _wait_for_writes():
    join_writer()
    _wait_for_ranks()


def _wait_for_ranks():
    if dist.is_initialized():
        dist.barrier()
