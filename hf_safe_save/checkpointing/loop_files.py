"""The files that the training loop writes for itself: the optimizer's, the scheduler's and the random state.

The Trainer, accelerate and DeepSpeed each decide what goes into them, and all write through torch. So their
own code runs as ever, and for the length of that call, in that thread, a few functions are ours.
"""

from __future__ import annotations

import contextlib
import functools
import io
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import peft.utils.save_and_load
import torch

from hf_safe_save.backends import dtensor
from hf_safe_save.checkpointing.context import RunContext
from hf_safe_save.checkpointing.stand_ins import standing_in
from hf_safe_save.checkpointing.store.part import Checkpoint
from hf_safe_save.distributed.coordinator import Coordinator
from hf_safe_save.distributed.gather import Gather
from hf_safe_save.distributed.host_memory import as_tensor
from hf_safe_save.distributed.staging import Staging, size_of
from hf_safe_save.optimizer.live import Parameters

_NO_ROOM = "the host has too little free memory for a copy"


@contextlib.contextmanager
def writing_loop_files(run: RunContext, checkpoint: Checkpoint, staging: Staging | None) -> Iterator[None]:
    """All ranks call this around the loop's code. With `staging`, the files are left for the thread.

    All of this only saves time, so a function that a release no longer has is left out.
    """
    # DeepSpeed and FSDP sync some files, one after another. The thread syncs them all, side by side.
    stand_ins: list[tuple[object, str, Callable[..., Any]]] = [(os, "fsync", lambda *_: None)]
    if staging is not None:
        stand_ins.append((torch, "save", functools.partial(stage_file, run, checkpoint.folder, staging)))
    if run.backend.file_format == "fsdp":
        from torch.distributed import checkpoint as dcp
        from torch.distributed.checkpoint import state_dict

        # A full model is left to torch, which takes less memory for it.
        if run.targets:
            gather = functools.partial(_gather_for_rank_0, checkpoint.coordinator, staging)
            stand_ins.append((state_dict, "_gather_state_dict", gather))
            gather = functools.partial(_gather_for_all, checkpoint.coordinator)
            stand_ins.append((peft.utils.save_and_load, "_gather_state_dict_for_save", gather))
        if staging is not None and (run.targets or _fits_shards(run, staging)):
            stand_ins.append((dcp, "FileSystemWriter", functools.partial(_staged_writer, staging)))
    with contextlib.ExitStack() as stack:
        for stand_in in stand_ins:
            stack.enter_context(standing_in(*stand_in))
        yield


def stage_file(
    run: RunContext,
    folder: Path,
    staging: Staging | None,
    save: Callable[..., None],
    obj: object,
    f: Any,
    *args: Any,
    **kwargs: Any,
) -> None:
    """Stands in for `torch.save`, whose arguments have these names.

    With `staging`, it writes later if it can.
    """
    if staging is None:
        pass
    elif not (isinstance(f, (str, os.PathLike)) and Path(f).absolute().is_relative_to(folder)):
        if run.backend.file_format != "fsdp":
            run.warn_of_foreground("the backend writes its files in a way of its own", "Some files are")
    elif not staging.can_copy(obj):
        run.warn_of_foreground("its tensors are of a class of their own", "The optimizer's state is")
    elif not staging.has_room(size_of(obj)):
        run.warn_of_foreground(_NO_ROOM, "Some files are")
    else:
        staging.later(functools.partial(save, staging.copy_of(obj), f, *args, **kwargs))
        return
    save(obj, f, *args, **kwargs)


def _fits_shards(run: RunContext, staging: Staging) -> bool:
    """Whether this rank's share of a full model does, in fp32 and with Adam's two moments."""
    parameters = Parameters(run.model)
    shards = map(parameters.local_shard, parameters.names)
    if not (fits := staging.has_room(sum(s.local.numel() * (12 if s.trainable else 4) for s in shards))):
        run.warn_of_foreground(_NO_ROOM, "Some files are")
    return fits


def _staged_writer(staging: Staging, make_writer: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """For FSDP's sharded files. Planning them takes collectives, so they are made now, but in memory."""
    writer = make_writer(*args, **kwargs)
    disk: Any = getattr(writer, "fs", None)
    if not hasattr(disk, "create_stream"):
        return writer

    class InMemory(type(disk)):  # type: ignore[misc]
        @contextlib.contextmanager
        def create_stream(self, path: Any, mode: str) -> Iterator[io.BytesIO]:
            stream = _StaysOpen()
            yield stream
            staging.later(lambda: Path(path).write_bytes(stream.getbuffer()))

        def rename(self, path: Any, new_path: Any) -> None:
            staging.later(lambda: disk.rename(path, new_path))

    writer.fs, writer.sync_files = InMemory(), False
    return writer


class _StaysOpen(io.BytesIO):
    def close(self) -> None:
        """Closing would drop the bytes."""


def _gather_for_rank_0(
    coordinator: Coordinator,
    staging: Staging | None,
    gather_each: Callable[..., dict[str, Any]],
    state_dict: dict[str, Any],
    *more: Any,
    **options: Any,
) -> dict[str, Any]:
    """For FSDP2's full state dicts, where torch would run a collective for each tensor."""
    if not more and options.get("cpu_offload") and tuple(options.get("ranks_only", ())) == (0,):
        state_dict = _unsharded(coordinator, state_dict, staging, everywhere=False)
    # torch sees to the rest, and gives the other ranks nothing.
    return gather_each(state_dict, *more, **options)


def _gather_for_all(
    coordinator: Coordinator, gather_each: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    """The same for FSDP2's sharded files, for which PEFT gathers the adapter on every rank."""
    if len(args) == 1 and not kwargs:
        args = (_unsharded(coordinator, args[0], None, everywhere=True),)
    return gather_each(*args, **kwargs)


def _unsharded(
    coordinator: Coordinator, state_dict: Any, staging: Staging | None, *, everywhere: bool
) -> Any:
    """`state_dict` with its DTensors gathered on the host, in a few collectives. Elsewhere they are empty."""
    sharded: list[Any] = []
    _map_dtensors(sharded.append, state_dict)
    if not sharded:
        return state_dict
    shards = {}

    def allocate() -> Gather:
        shards.update(
            {str(n): dtensor.shard_of(tensor, coordinator.rank) for n, tensor in enumerate(sharded)}
        )
        return Gather(shards, coordinator.rank, everywhere or coordinator.leads, staging)

    gather = coordinator.agree(allocate)
    gather.run_for_all(coordinator.leader) if everywhere else gather.run([coordinator.leader])
    unsharded = (as_tensor(data, shards[n].dtype, shards[n].shape) for n, data in gather.finish().items())
    return _map_dtensors(lambda _: next(unsharded, torch.empty(0)), state_dict)


def _map_dtensors(change: Callable[[Any], object], value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _map_dtensors(change, item) for key, item in value.items()}
    # A quantized one's bytes are not its elements, so it is left to torch.
    is_plain = dtensor.manages(value) and type(value._local_tensor) in (torch.Tensor, torch.nn.Parameter)
    return change(value) if is_plain else value
