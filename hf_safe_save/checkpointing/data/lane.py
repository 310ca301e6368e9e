"""A lane makes batches: a data loader's worker, or the main process if there are none.

Each batch leaves its lane with the lane's state, so that the main process knows it when a checkpoint comes.
To resume, a lane makes its first few batches of the pass again, and then jumps to the state that was saved.
"""

from __future__ import annotations

import contextlib
import copy
import itertools
import pickle
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from accelerate.data_loader import IterableDatasetShard
from torch.utils.data import IterableDataset, get_worker_info

from hf_safe_save.checkpointing.data.generators import Generators
from hf_safe_save.checkpointing.storable import storable

# In place of a dataset's state, once a stream has run out. Many then reset their state for the next pass.
_ENDED = "the stream has ended"

# The "random" state of a lane's generators, and that of its dataset under "data" if it has one.
State = dict[str, Any]


class Jump(NamedTuple):
    """How one lane gets back to where it was."""

    # It takes `state` once it has made this many batches.
    after: int
    state: State


class Lane:
    """Workers each get a copy. Its methods stand in for the loader's `worker_init_fn` and `collate_fn`."""

    def __init__(self, loader: Any, first: Mapping[int, State], jumps: Mapping[int, Jump]) -> None:
        """`first` has the states that persistent workers had when the pass began."""
        self._original, self._collate, self._begin = loader.dataset, loader.collate_fn, loader.worker_init_fn
        self._source = _source_of(loader.dataset)
        self.has_state = all(
            callable(getattr(self._source, n, None)) for n in ("state_dict", "load_state_dict")
        )
        self._first, self._jumps = first, jumps
        self._made, self._has_ended = 0, False
        # The state that the stream is to go on from at its next row.
        self._target: list[Any] = []
        # Workers search for themselves. The sampler stays in the main process.
        self._generators: Generators | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_generators": None}

    @property
    def roots(self) -> dict[str, object]:
        return {"dataset": self._source, "collator": self._collate}

    def dataset(self) -> Any:
        """What the loader is to read in place of its own dataset."""
        if not (self.has_state and isinstance(self._source, IterableDataset)):
            return self._original
        if self._source is self._original:
            return _Rows(self, self._source)
        shard = copy.copy(self._original)
        shard.dataset = _Rows(self, self._source)
        return shard

    def start_worker(self, worker: int) -> None:
        # The script's own code may set up the dataset that it finds there.
        object.__setattr__(get_worker_info(), "dataset", self._original)
        if self._begin is not None:
            self._begin(worker)
        if state := self._first.get(worker):
            Generators(self.roots).load(state["random"])
            if "epoch" in state:
                # `set_epoch` does not reach a persistent worker's copy of the dataset.
                vars(self._source)["epoch"] = state["epoch"]

    def collate_in_worker(self, rows: Any) -> tuple[Any, int, bytes]:
        batch, worker = self._collate(rows), getattr(get_worker_info(), "id", 0)
        self._made += 1
        if self._made == 1:
            self._generators = Generators(self.roots)
        assert self._generators is not None
        if (jump := self._jumps.get(worker)) and jump.after == self._made:
            self.load(jump.state, self._generators)
        return batch, worker, self.pack(self._generators)

    def pack(self, generators: Generators, *, is_between_passes: bool = False) -> bytes:
        """The state as it is now.

        As bytes it is a copy, and costs the main process nothing until it is needed.
        """
        state: State = {"random": generators.states()}
        if type(epoch := getattr(self._source, "__dict__", {}).get("epoch")) is int:
            state["epoch"] = epoch
        # A dataset may be anything. If it cannot give its state, its rows are read again on resuming.
        with contextlib.suppress(Exception):
            if self.has_state:
                has_ended = self._has_ended and not is_between_passes
                return pickle.dumps({**state, "data": _ENDED if has_ended else self._source.state_dict()})
        return pickle.dumps(state)

    def load(self, state: State, generators: Generators) -> None:
        generators.load(state["random"])
        if "data" in state and isinstance(self._source, IterableDataset):
            self._target = [state["data"]]
        elif "data" in state and self.has_state:
            self._source.load_state_dict(state["data"])

    def load_between_passes(self, state: State) -> None:
        """A dataset may count its passes. A stream from `datasets` is told the epoch, and needs no more."""
        if self.has_state and "data" in state and not _is_from_datasets(self._source):
            self._source.load_state_dict(state["data"])

    @property
    def can_jump(self) -> bool:
        """Whether a stream's state holds all of its position. That of `datasets` lacks the shuffle buffer."""
        waiting = [getattr(self._source, "_ex_iterable", None)]
        for step in waiting:
            if type(step).__name__ == "BufferShuffledExamplesIterable":
                return False
            waiting += filter(None, [getattr(step, "ex_iterable", None), *getattr(step, "ex_iterables", ())])
        return self.has_state

    def rows(self) -> Iterator[Any]:
        self._has_ended = False
        rows = iter(self._source)
        while True:
            if self._target:
                rows = self._rows_from(self._target.pop(), rows)
            try:
                row = next(rows)
            except StopIteration:
                self._has_ended = True
                return
            yield row

    def _rows_from(self, state: Any, abandoned: Iterator[Any]) -> Iterator[Any]:
        # Now, or its `finally` might change the state that is about to be loaded.
        getattr(abandoned, "close", lambda: None)()
        if isinstance(state, str) and state == _ENDED:
            return iter(())
        self._source.load_state_dict(state)
        rows = iter(self._source)
        first = list(itertools.islice(rows, 1))
        if _is_from_datasets(self._source):
            # It would begin each later pass at this state too.
            self._source.load_state_dict({})
        return itertools.chain(first, rows)


class _Rows(IterableDataset[Any]):
    """A stream, read through a lane."""

    def __init__(self, lane: Lane, source: Any) -> None:
        self._lane, self._source = lane, source

    def __iter__(self) -> Iterator[Any]:
        return self._lane.rows()

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_source"), name)


def unpack(packed: bytes | State) -> State:
    """The bytes are from `Lane.pack`, in this process or its workers.

    Leaves out what cannot be stored safely.
    """
    if not isinstance(packed, bytes):
        return packed
    state: State = pickle.loads(packed)
    try:
        storable(state.get("data"))
    except TypeError:
        del state["data"]
    return state


def _source_of(dataset: Any) -> Any:
    return dataset.dataset if isinstance(dataset, IterableDatasetShard) else dataset


def _is_from_datasets(dataset: Any) -> bool:
    return hasattr(dataset, "_ex_iterable")
