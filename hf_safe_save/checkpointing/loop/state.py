"""The objects in a plain loop's `state`, and each rank's random state."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from hf_safe_save.backends import Setup, find_backend
from hf_safe_save.checkpointing.context import RunContext
from hf_safe_save.checkpointing.data.generators import Generators
from hf_safe_save.checkpointing.loop_files import stage_file
from hf_safe_save.checkpointing.storable import read_state, storable
from hf_safe_save.checkpointing.store.part import Checkpoint, Part
from hf_safe_save.distributed.coordinator import Coordinator
from hf_safe_save.errors import fail
from hf_safe_save.findings import Code, sample, warning
from hf_safe_save.verification.status import CheckpointStatus

VERSION = 1
NAME = "loop"
_SHARED = "loop_state.pth"


def is_optimizer(thing: object) -> bool:
    """Also inside the wrappers of accelerate and DeepSpeed."""
    return isinstance(thing, torch.optim.Optimizer) or hasattr(thing, "param_groups")


def state_of(name: str, thing: Any) -> Any:
    """Raises, with the name, unless it can be stored and loaded safely."""
    try:
        if not all(callable(getattr(thing, method, None)) for method in ("state_dict", "load_state_dict")):
            raise TypeError("it has no state_dict and load_state_dict")
        if isinstance(thing, nn.Module) and find_backend(thing, Setup()).name != "single":
            raise TypeError("it is a second sharded model")
        return storable(thing.state_dict())
    except Exception as error:  # Its own code may raise anything.
        raise fail(Code.BAD_ARGUMENT, f"state[{name!r}] cannot be saved: {error}.") from error


class LoopObjects(Part):
    """Optimizers and modules are the same on every rank, and are stored once.

    Of the rest each has its own.
    """

    name = NAME

    def __init__(self, run: RunContext, objects: Mapping[str, Any]) -> None:
        self._run, self._objects = run, objects
        self._shared = {name for name, o in objects.items() if is_optimizer(o) or isinstance(o, nn.Module)}
        self.files = [_SHARED, *map(_own_file, range(run.world_size))]

    def write(self, checkpoint: Checkpoint) -> None:
        def write(file: str, is_shared: bool, **more: Any) -> None:
            wanted = {n: o for n, o in self._objects.items() if (n in self._shared) == is_shared}
            contents = {
                "format_version": VERSION,
                "objects": {n: state_of(n, o) for n, o in wanted.items()},
                **more,
            }
            stage_file(
                self._run,
                checkpoint.folder,
                checkpoint.staging,
                torch.save,
                contents,
                checkpoint.folder / file,
            )

        def write_both() -> None:
            device = torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None  # type: ignore[no-untyped-call]
            write(
                _own_file(checkpoint.coordinator.rank),
                False,
                random=storable(Generators({}).states()),
                cuda=device,
            )
            if checkpoint.writes:
                write(_SHARED, True)

        checkpoint.coordinator.agree(write_both)

    def restore(self, folder: Path, coordinator: Coordinator) -> None:
        run, seal = self._run, CheckpointStatus(folder).seal
        has_same_ranks = seal is not None and seal.world_size == run.world_size
        own = read_state(folder / _own_file(coordinator.rank if has_same_ranks else 0), VERSION)
        saved = read_state(folder / _SHARED, VERSION)["objects"] | own["objects"]
        if absent := sorted(self._objects.keys() - saved.keys()):
            message = (
                f"The checkpoint has no state for {sample(absent)}. It has {sample(sorted(saved)) or 'none'}."
            )
            raise fail(Code.CHECKPOINT_MISFIT, message, file=folder)
        for name, thing in self._objects.items():
            try:
                thing.load_state_dict(saved[name])
            except Exception as error:  # Its own code may raise anything.
                raise fail(
                    Code.CHECKPOINT_MISFIT, f"state[{name!r}] refuses its state: {error}", file=folder
                ) from error
        if has_same_ranks:
            _set_random(own)
        else:
            message = "On this number of ranks, each gets rank 0's state, and other random numbers."
            run.warn_once(warning(Code.RESUME_INEXACT, message, file=folder))


def _set_random(own: Mapping[str, Any]) -> None:
    Generators({}).load(own["random"])
    if own["cuda"] is not None and torch.cuda.is_available():
        torch.cuda.set_rng_state(own["cuda"])


def _own_file(rank: int) -> str:
    return f"loop_state_{rank}.pth"
