"""Follows a data loader through its passes, and brings it back to a saved position.

The loader's own code makes every batch as ever, so a run that is never interrupted is not changed. `Feed`
sits between accelerate's loader, which reads one batch ahead, and torch's inside it.

To resume, the pass begins as it did, from the random state of that moment. Each lane makes a few batches
that are dropped, and jumps. The batches that had been read ahead are then made again, and compared with what
they were. If a stream's differ, the whole pass so far is made again, which is slow but needs no state.
"""

from __future__ import annotations

import contextlib
import copy
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from accelerate.data_loader import DataLoaderDispatcher, DataLoaderShard
from torch.utils.data import DataLoader, IterableDataset, IterDataPipe

from hf_safe_save.checkpointing.data.fingerprint import are_alike, fingerprint
from hf_safe_save.checkpointing.data.generators import Generators
from hf_safe_save.checkpointing.data.lane import Jump, Lane, State, unpack

Position = dict[str, Any]
Iterate = Callable[[Any], Iterator[Any]]


class _Made(NamedTuple):
    batch: Any
    lane: int
    # A worker's after the batch, and the main process's before it: there, training draws numbers in between.
    state: bytes


class _Reopened(NamedTuple):
    # What made up the first batch of the pass, what had been read ahead, and the iterator after that.
    first: list[Any]
    ahead: list[_Made]
    rest: Iterator[Any]


def can_follow(loader: Any) -> bool:
    """Other classes may read, skip and prefetch in any way."""
    base = (
        getattr(loader, "base_dataloader", None)
        if type(loader) in (DataLoaderShard, DataLoaderDispatcher)
        else loader
    )
    return (
        type(base) is DataLoader
        and getattr(base, "in_order", True)
        and not isinstance(base.dataset, IterDataPipe)
    )


class Feed:
    """Every rank has one for the loader that trains.

    `iterate` stands in for torch's `DataLoader.__iter__`.
    """

    def __init__(self, loader: Any, warn: Callable[[str], object]) -> None:
        self.loader, self._warn = loader, warn
        self._base = base = getattr(loader, "base_dataloader", loader)
        self._reads_ahead = loader is not base
        self._is_stream = isinstance(base.dataset, IterableDataset)
        self._is_persistent = bool(base.persistent_workers and base.num_workers)
        # How many of torch's batches this rank reads for each one that the loop gets.
        self._ratio = 1
        if type(loader) is DataLoaderDispatcher:
            is_split = loader.split_batches or getattr(loader, "submesh_tp", None)
            self._ratio = 0 if loader.state.process_index else 1 if is_split else loader.state.num_processes
        # torch's loader is not changed. A copy of it reads through the lane.
        self._lane = Lane(base, {}, {})
        self._copy: Any = None
        # What to go on from: the position, if one was saved, and how many batches the loop wants skipped.
        self.saved: Position | None = None
        self.skips = 0
        # True once a saved position has set the random state.
        self.has_restored = False
        # The pass under way, counted from the run's beginning. None while this rank does not read through
        # here.
        self._number: int | None = None
        self._is_expected = self._is_renumbered = False
        self._start = b""
        # For each worker, the state after the last batch that the loop has had, and how many that were.
        self._lanes: dict[int, tuple[bytes | State, int]] = {}
        # Their states when the pass began, if they are persistent.
        self._first: dict[int, bytes | State] = {}
        # How many of torch's batches the loop has had in this pass, and those that have been read since.
        self._used = 0
        self._ahead: list[_Made] = []

    @property
    def setup(self) -> list[Any]:
        """Under any other, a saved position does not apply."""
        base = self._base
        with contextlib.suppress(TypeError):
            return [self._ratio, base.batch_size, self._is_stream, len(self.loader)]
        return [self._ratio, base.batch_size, self._is_stream, None]

    def position(self) -> Position | None:
        """Between two steps."""
        if self._number is None:
            return self.saved
        has_ended = bool(getattr(self.loader, "end_of_dataloader", False))
        if has_ended:
            self._note_used()
        generators = self._generators()
        lanes = {lane: (unpack(state), count) for lane, (state, count) in self._lanes.items()}
        if not self._base.num_workers:
            state = self._ahead[0].state if self._ahead else self._lane.pack(generators)
            lanes = {0: (unpack(state), self._used)}
        return {
            "setup": self.setup,
            "workers": self._base.num_workers,
            "pass": self._number,
            "has_ended": has_ended,
            "used": self._used,
            "start": unpack(self._start)["random"],
            "first": {lane: unpack(state) for lane, state in self._first.items()},
            "lanes": lanes,
            "ahead": [fingerprint(made.batch) for made in self._ahead],
            "now": unpack(self._lane.pack(generators, is_between_passes=True)),
        }

    def expect_pass(self) -> None:
        """Just before the loop begins a pass. Any other reading of the loader is a callback's own."""
        self._is_expected = True

    def note_step(self) -> None:
        """If the loop has not read through here by its first step, it has resumed in its own way."""
        self.saved, self.skips, self._is_expected = None, 0, False

    def iterate(self, stock: Iterate, loader: Any) -> Iterator[Any]:
        if loader is not self._base or not self._is_expected:
            return stock(loader)
        saved, skips = self.saved, self.skips
        self.note_step()
        self._number = 0 if self._number is None else self._number + 1
        if saved:
            saved, skips = self._place(saved, skips)
        if self._is_renumbered and hasattr(self.loader, "set_epoch"):
            self.loader.set_epoch(self._number)
        if self._reads_ahead:
            # accelerate keeps a pass's first batch, to fill up the last. So it gets that again, and skips it.
            self.loader.skip_batches = int(bool(saved or skips))
        if not saved and not skips:
            return self._noting(self._open(stock), [])
        first, ahead, rest = self._resume(stock, saved, skips)
        return itertools.chain(first if self._reads_ahead else (), self._noting(rest, ahead))

    def _place(self, saved: Position, skips: int) -> tuple[Position | None, int]:
        """Gives `saved` and `skips` again if they lie inside a pass. Otherwise it prepares for the next."""
        is_sized, is_unread = self.setup[-1] is not None, bool(self._ratio) and not saved["used"]
        if not is_sized:
            # The loop takes data of unknown length to be in its first pass.
            self._number = saved["pass"] + saved["has_ended"]
            self._is_renumbered = bool(self._number)
        if is_sized and skips and saved["used"] != skips * self._ratio:
            self._warn("The Trainer goes on at another batch than the one that it had come to.")
            return None, skips
        if skips if is_sized else not (saved["has_ended"] or is_unread):
            return saved, skips
        self._generators().load(saved["start"] if is_unread else saved["now"]["random"])
        self._lane.load_between_passes(saved["now"])
        if self._is_persistent and saved["workers"] == self._base.num_workers:
            self._lanes = saved["lanes"]
        self.has_restored = True
        return None, 0

    def _resume(self, stock: Iterate, saved: Position | None, skips: int) -> _Reopened:
        if saved is None:
            return self._reopen(stock, None, skips * self._ratio, is_quick=not self._is_stream)
        ways = [True] if not self._is_stream else [True, False] if self._lane.can_jump else [False]
        for is_quick in ways:
            reopened = self._reopen(stock, saved, saved["used"], is_quick=is_quick)
            if are_alike(saved["ahead"], [fingerprint(made.batch) for made in reopened.ahead]):
                break
        else:
            self._warn(
                "The next batch is not the one that the interrupted run would have had. Either the data or "
                "its number of workers has changed, or it has state that is in no generator and no "
                "state_dict."
            )
        self._generators().load(saved["now"]["random"])
        self.has_restored = True
        return reopened

    def _reopen(self, stock: Iterate, saved: Position | None, used: int, *, is_quick: bool) -> _Reopened:
        """Begins the pass again, and reads up to where it was.

        Unless `is_quick`, every batch is made again.
        """
        workers = self._base.num_workers
        lanes = saved["lanes"] if saved and saved["workers"] == workers else {}
        if self._is_stream and not (
            lanes and all("data" in state for state, count in lanes.values() if count)
        ):
            is_quick = False
        # Workers take turns. Whole rounds are left out, so that afterwards it is the same worker's turn.
        rounds = max((count for _, count in lanes.values()), default=used // max(workers, 1)) - 1
        left_out = max(rounds - self._ratio, 0) if is_quick else 0
        jumps = {
            lane: Jump(
                max(count - left_out, min(count, self._ratio)),
                state if is_quick else {"random": state["random"]},
            )
            for lane, (state, count) in lanes.items()
        }
        again = sum(jump.after for jump in jumps.values()) if jumps else used - left_out * max(workers, 1)
        if saved:
            self._generators().load(saved["start"])
        self._lanes = {lane: (state, 0) for lane, state in saved["first"].items()} if saved and lanes else {}
        self._copy = None
        rest = self._open(stock, jumps, None if self._is_stream else (again, used - again))
        first: list[Any] = []
        for made in itertools.islice(self._made(rest, has_states=False), again):
            first += [made.batch] * (len(first) < self._ratio)
            self._ahead.append(made)
            self._note_used()
        if self._used < again:
            self._warn("The data ends before the batch at which the run was, so its next pass begins.")
        self._used, self._lanes = used, dict(lanes) or self._lanes
        if jumps and not workers:
            self._lane.load(jumps[0].state, self._generators())
        return _Reopened(
            first, list(itertools.islice(self._made(rest), len(saved["ahead"]) if saved else 0)), rest
        )

    def _open(
        self, stock: Iterate, jumps: Mapping[int, Jump] | None = None, cut: tuple[int, int] | None = None
    ) -> Iterator[Any]:
        """Begins a pass. With a `cut`, the sampler gives that many batches, and then skips that many."""
        base = self._base
        self._first = {worker: state for worker, (state, _) in self._lanes.items() if self._is_persistent}
        self._lanes = {worker: (state, 0) for worker, state in self._first.items()}
        self._ahead, self._used = [], 0
        if self._copy is None or not self._is_persistent:
            self._lane = lane = Lane(
                base, {w: unpack(state) for w, state in self._first.items()}, jumps or {}
            )
            own = {"dataset": lane.dataset(), "_iterator": None}
            if cut:
                name = "sampler" if base.batch_sampler is None else "batch_sampler"
                own[name] = _SkipsOnce(getattr(base, name), *cut)
            if base.num_workers:
                own.update(collate_fn=lane.collate_in_worker, worker_init_fn=lane.start_worker)
            if self._first:
                # The interrupted run's workers were running already, so it drew no seed for them.
                own["generator"] = torch.Generator()
            self._copy = copy.copy(base)
            vars(self._copy).update(own)
        self._start = self._lane.pack(self._generators())
        return stock(self._copy)

    def _made(self, batches: Iterator[Any], *, has_states: bool = True) -> Iterator[_Made]:
        if self._base.num_workers:
            yield from itertools.starmap(_Made, batches)
            return
        for count in itertools.count():
            if count < 2:
                # The first batch may have made a generator.
                generators = self._generators()
            state = self._lane.pack(generators) if has_states else b""
            try:
                batch = next(batches)
            except StopIteration:
                return
            yield _Made(batch, 0, state)

    def _noting(self, batches: Iterator[Any], ahead: list[_Made]) -> Iterator[Any]:
        for count, made in enumerate(itertools.chain(ahead, self._made(batches))):
            # Whenever accelerate has read a batch for itself, it hands the one before to the loop.
            if count % self._ratio == 0:
                self._note_used()
            self._ahead.append(made)
            if not self._reads_ahead:
                self._note_used()
            yield made.batch

    def _note_used(self) -> None:
        for made in self._ahead:
            self._lanes[made.lane] = made.state, self._lanes.get(made.lane, (b"", 0))[1] + 1
        self._ahead, self._used = [], self._used + len(self._ahead)

    def _generators(self) -> Generators:
        base = self._base
        return Generators({**self._lane.roots, "sampler": (base.batch_sampler, base.sampler, base.generator)})


class _SkipsOnce:
    """A sampler that skips batches after the first `kept`. Persistent workers keep it for later passes."""

    def __init__(self, sampler: Any, kept: int, skipped: int) -> None:
        self._sampler, self._kept, self._skipped = sampler, kept, skipped

    def __iter__(self) -> Iterator[Any]:
        batches, skipped, self._skipped = iter(self._sampler), self._skipped, 0
        first = list(itertools.islice(batches, self._kept))
        # At once, so that the sampler draws nothing for them later.
        next(itertools.islice(batches, skipped, skipped), None)
        yield from first
        yield from batches
