"""Runs a GPU's branches on CPU ranks, with real data. Call `install()` in each rank.

Training stays on the CPU over gloo. Through `gather.runtime`, each tensor that the product takes from a
model or an optimizer becomes an `OnDevice` view, which is as strict as an accelerator and NCCL are:

- it has no `numpy()` or `data_ptr()`, and no operation mixes it with host tensors;
- a copy to the host that does not block leaves 0xFF there until the device is synchronized;
- collectives refuse host tensors, strided ones and the types that NCCL lacks, and none may be pairwise.

It does not model streams, buffers that are not persistent, or what DeepSpeed and FSDP themselves do on a GPU.
"""

import collections
import os
import sys
import weakref

import torch
import torch.distributed as dist
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

from hf_safe_save.distributed import gather

NCCL_TYPES = {torch.uint8, torch.int8, torch.int32, torch.int64}
NCCL_TYPES |= {torch.float16, torch.bfloat16, torch.float32, torch.float64}
PAIRWISE = ("all_to_all", "all_to_all_single", "gather", "gather_object", "scatter", "scatter_object_list")
PAIRWISE += ("send", "recv", "isend", "irecv", "batch_isend_irecv", "send_object_list", "recv_object_list")
Tensor = torch.Tensor


class OnDevice(Tensor):
    kind, is_cpu, is_cuda = "cuda", False, True
    __torch_function__ = torch._C._disabled_torch_function_impl

    @property
    def device(self):
        return torch.device(self.kind, int(os.environ.get("LOCAL_RANK", 0)))


def on_device(value):
    """A view: writing to it changes the model."""
    is_plain = type(value) in (Tensor, torch.nn.Parameter) and not value.is_meta
    return Tensor._make_subclass(OnDevice, value.detach()) if is_plain else value


def _plain(value):
    if not isinstance(value, OnDevice):
        return value
    with torch._C.DisableTorchFunction():
        return Tensor._make_subclass(Tensor, value)


def _names_device(value):
    return isinstance(value, (str, torch.device)) and str(value).partition(":")[0] == OnDevice.kind


class StrictRuntime(gather.Runtime):
    def __init__(self, backend, offloaded):
        self._backend, self._offloaded = backend, offloaded
        # What ran, so that a test can assert that it was not idle.
        self.counts = collections.Counter()
        self.late_copies = []
        # The bytes that the product has allocated on the device: now, and at most.
        self.memory = self.peak_memory = 0

    def live(self, tensor):
        return tensor if self._offloaded else on_device(tensor)

    def backend(self):
        return self._backend

    def current_device(self, kind):
        assert kind == OnDevice.kind
        return on_device(torch.empty(0)).device

    def synchronize(self, device):
        assert device.type == OnDevice.kind
        self.counts["synchronize"] += 1
        while self.late_copies:
            target, source = self.late_copies.pop(0)
            target.copy_(source)

    def reduce(self, tensor, receiver):
        super().reduce(self._sendable(tensor, "reduce"), receiver)

    def broadcast(self, tensor, sender):
        super().broadcast(self._sendable(tensor, "broadcast"), sender)

    def note_allocation(self, tensor):
        def change(size):
            self.memory += size
            self.peak_memory = max(self.peak_memory, self.memory)

        storage = tensor.untyped_storage()
        change(storage.nbytes())
        weakref.finalize(storage, change, -storage.nbytes())

    def _sendable(self, tensor, name):
        self.counts[name] += 1
        if not isinstance(tensor, OnDevice):
            raise RuntimeError("strict_device: No backend type associated with device type cpu")
        if tensor.dtype not in NCCL_TYPES or not tensor.is_contiguous():
            raise TypeError(f"strict_device: NCCL refuses this {tensor.dtype} tensor")
        return _plain(tensor)


class _Strict(TorchFunctionMode):
    def __init__(self, runtime):
        super().__init__()
        self._runtime = runtime

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        name, leaves = getattr(func, "__name__", ""), tree_leaves((args, kwargs))
        asks_device = _names_device(kwargs.get("device")) or (name == "to" and any(map(_names_device, args)))
        if name == "__set__" or not (asks_device or any(isinstance(leaf, OnDevice) for leaf in leaves)):
            return func(*args, **kwargs)
        if name in ("numpy", "data_ptr", "__array__"):
            raise TypeError(f"strict_device: {name}() of a tensor that is not on the host")
        plain, options = tree_map(lambda x: "cpu" if _names_device(x) else _plain(x), (args, kwargs))
        lags = kwargs.get("non_blocking") or (name == "copy_" and any(args[2:]))
        if name == "copy_":
            self._copy(plain[0], plain[1], to_host=not isinstance(args[0], OnDevice), lags=lags)
            return args[0]
        if name in ("to", "cpu"):
            to_host = name == "cpu" or any(str(x) == "cpu" for x in leaves if not isinstance(x, Tensor))
            to_host |= any(type(x) is Tensor for x in args[1:])
            result = func(*plain, **options)
            if to_host == isinstance(args[0], OnDevice):
                result = self._copy(torch.empty_like(result), result, to_host=to_host, lags=lags)
            return result if to_host else self._placed(result, plain)
        # Indices may be on the host, and so may scalars.
        operands = [args[0], *args[2:]] if name in ("__getitem__", "__setitem__") else leaves
        if not asks_device and any(type(x) is Tensor and x.ndim for x in operands):
            raise RuntimeError(f"strict_device: {name}: expected all tensors to be on the same device")
        result = func(*plain, **options)
        if isinstance(result, (tuple, list)) and any(isinstance(item, Tensor) for item in result):
            return tuple(self._placed(item, plain) for item in result)
        return self._placed(result, plain)

    def _copy(self, target, source, *, to_host, lags):
        self._runtime.counts["to host" if to_host else "to device"] += 1
        if lags and to_host:
            self._runtime.late_copies.append((target, source.clone()))
            target.view(torch.uint8).fill_(0xFF)
            return target
        return target.copy_(source)

    def _placed(self, result, inputs):
        if type(result) is Tensor:
            known = {x.untyped_storage().data_ptr() for x in tree_leaves(inputs) if type(x) is Tensor}
            if result.untyped_storage().data_ptr() not in known:
                self._runtime.note_allocation(result)
        return on_device(result)


def _refuse_pairwise(name):
    real = getattr(dist, name)

    def checked(*args, **kwargs):
        if sys._getframe(1).f_globals["__name__"].startswith("hf_safe_save."):
            raise RuntimeError(f"strict_device: {name} would make NCCL connect pairs of ranks")
        return real(*args, **kwargs)

    setattr(dist, name, checked)


def install(*, offloaded=False, backend="nccl", kind="cuda", is_cuda=None):
    """`offloaded`: the tensors stay on the host, and the group still wants its own on the device."""
    OnDevice.kind, OnDevice.is_cuda = kind, kind == "cuda" if is_cuda is None else is_cuda
    gather.runtime = StrictRuntime(backend, offloaded)
    for name in PAIRWISE:
        _refuse_pairwise(name)
    _Strict(gather.runtime).__enter__()
    return gather.runtime
