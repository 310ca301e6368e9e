"""Host memory that a checkpoint is copied into, so that a thread can write it while training goes on."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from hf_safe_save.distributed.free_memory import free_memory
from hf_safe_save.distributed.host_memory import Bytes

_ALIGNMENT = 64


class Block(NamedTuple):
    """One allocation, cut into pieces. Each piece is there as an array and as a tensor of bytes."""

    sizes: tuple[int, ...]
    addresses: range
    arrays: list[Bytes]
    tensors: list[torch.Tensor]


class Staging:
    """Each rank has one for a run. The training loop fills it, and then one thread calls `write`.

    Every checkpoint asks for the same blocks in the same order, and gets those of the one before: fresh
    memory would cost a page fault for every page.
    """

    def __init__(self) -> None:
        self._blocks: list[Block] = []
        self._taken = 0
        self._writes: list[Callable[[], object]] = []

    def cleared(self) -> Staging:
        """Before each checkpoint. What the last one was given is written over from here on."""
        self._taken, self._writes = 0, []
        return self

    def take(self, sizes: Iterable[int], sources: Iterable[torch.Tensor]) -> Block:
        """Memory for pieces of these sizes in bytes. It is pinned if any of `sources` is on a CUDA device."""
        sizes, place = tuple(sizes), self._taken
        if place >= len(self._blocks) or self._blocks[place].sizes != sizes:
            del self._blocks[place:]
            self._blocks.append(_allocate(sizes, pinned=any(source.is_cuda for source in sources)))
        self._taken += 1
        return self._blocks[place]

    def has_room(self, size: int) -> bool:
        """Whether the next `take` of so many bytes fits into the host's memory, with a margin."""
        reusable = sum(len(block.addresses) for block in self._blocks[self._taken :])
        # Pinned memory is rounded up to a power of two.
        return (
            size <= reusable
            or (size - reusable) * (2 if torch.cuda.is_available() else 1.25) <= free_memory()
        )

    def can_copy(self, value: Any) -> bool:
        """False if `value` has a tensor that would have to copy itself on its device, or cannot at all."""
        tensors = (leaf for leaf in _leaves(value) if isinstance(leaf, torch.Tensor))
        return all(_is_plain_tensor(t) or (type(t) is torch.Tensor and t.is_cpu) for t in tensors)

    def copy_of(self, value: Any) -> Any:
        """A deep copy with its tensors in this memory. Those that share a storage still do."""
        leaves = {id(leaf): leaf for leaf in _leaves(value)}
        tensors = {key: leaf for key, leaf in leaves.items() if _is_plain_tensor(leaf)}
        taken = [block.addresses for block in self._blocks[: self._taken]]
        # DeepSpeed lists every parameter's shape, and `deepcopy` does not know that they cannot change.
        memo: dict[int, Any] = {key: leaf for key, leaf in leaves.items() if isinstance(leaf, torch.Size)}
        storages: dict[tuple[torch.device, int], tuple[torch.UntypedStorage, list[torch.Tensor]]] = {}
        for key, tensor in tensors.items():
            storage = tensor.untyped_storage()
            if any(storage.data_ptr() in addresses for addresses in taken) and tensor.is_cpu:
                memo[key] = tensor
            elif not storage.nbytes() and not tensor.numel():
                # ZeRO-3 leaves one of these for each parameter, and their own `deepcopy` is slow.
                memo[key] = _view_like(tensor, torch.empty(0, device="cpu").untyped_storage())
            elif storage.nbytes():
                storages.setdefault((tensor.device, storage.data_ptr()), (storage, []))[1].append(tensor)
        block = self.take((storage.nbytes() for storage, _ in storages.values()), tensors.values())
        for piece, (storage, views) in zip(block.tensors, storages.values(), strict=True):
            target = piece.untyped_storage().copy_(storage)
            memo.update({id(view): _view_like(view, target) for view in views})
        for key, tensor in tensors.items():
            if key in memo and memo[key] is not tensor and vars(tensor):
                vars(memo[key]).update(copy.deepcopy(vars(tensor), memo))
        return copy.deepcopy(value, memo)

    def later(self, write: Callable[[], object]) -> None:
        """`write` must need nothing that training changes, and no other rank."""
        self._writes.append(write)

    def write(self) -> None:
        """Runs the writes in their order."""
        writes, self._writes = self._writes, []
        for write in writes:
            write()


def now_or_later(staging: Staging | None, write: Callable[[], object]) -> None:
    """Runs `write` at once, unless there is a `staging` to leave it with."""
    write() if staging is None else staging.later(write)


def _allocate(sizes: Sequence[int], *, pinned: bool) -> Block:
    starts = list(itertools.accumulate((size + -size % _ALIGNMENT for size in sizes), initial=0))
    if pinned:
        memory = torch.empty(starts[-1], dtype=torch.uint8, device="cpu", pin_memory=True).numpy()
    else:
        # numpy asks for huge pages.
        memory = np.empty(starts[-1], dtype=np.uint8)
    arrays = [memory[start : start + size] for start, size in zip(starts, sizes, strict=False)]
    # Each tensor gets a storage of its own, as torch.save writes all of a tensor's storage.
    return Block(
        tuple(sizes),
        range(memory.ctypes.data, memory.ctypes.data + memory.size),
        arrays,
        list(map(torch.from_numpy, arrays)),
    )


def _leaves(value: Any) -> Iterator[Any]:
    if not isinstance(value, (torch.Tensor, torch.Size)) and isinstance(value, (list, tuple, Mapping)):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _leaves(item)
    else:
        yield value


def _is_plain_tensor(value: Any) -> bool:
    """Others are sparse, quantized, or of a subclass, as the state of 8-bit optimizers is."""
    is_plain = type(value) in (torch.Tensor, torch.nn.Parameter)
    return is_plain and value.layout is torch.strided and not (value.is_quantized or value.is_meta)


def _view_like(tensor: torch.Tensor, storage: torch.UntypedStorage) -> torch.Tensor:
    view = torch.empty(0, dtype=tensor.dtype, device="cpu")
    view.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
    if isinstance(tensor, torch.nn.Parameter):
        return torch.nn.Parameter(view, tensor.requires_grad)
    return view.requires_grad_() if tensor.requires_grad else view


def size_of(value: Any) -> int:
    """The bytes that `Staging.copy_of` takes for it."""
    storages = (leaf.untyped_storage() for leaf in _leaves(value) if _is_plain_tensor(leaf))
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())
