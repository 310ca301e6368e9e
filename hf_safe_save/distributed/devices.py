"""All that a save asks of an accelerator and its collectives, alike for CUDA, XPU, NPU and MPS.

Copies need no entry here, as every one of them blocks: no kind of device can then hand over bytes that
have not arrived.
"""

from __future__ import annotations

from collections.abc import Iterable

import torch
import torch.distributed as dist

_HOST = torch.device("cpu")
_HOST_BACKENDS = ("gloo", "mpi", "ccl")


class Runtime:
    """The tests put a stricter one into `runtime`, which runs a GPU's branches on CPU ranks.

    Every rank calls the collectives, on the default group. NCCL runs both round its ring, which training
    has connected. There must be no pairwise one, such as `gather`, `all_to_all` or `send`: NCCL would
    connect the pairs, and keep device memory for each until the job ends.
    """

    def live(self, tensor: torch.Tensor) -> torch.Tensor:
        """Each tensor that is taken from a model or an optimizer passes through here."""
        return tensor

    def backend(self) -> str:
        """The default group's, such as "nccl" or "cpu:gloo,cuda:nccl"."""
        backend = str(dist.get_backend()).lower()
        if backend != "undefined":
            return backend
        # Left to itself, torch may also list backends for devices that the machine lacks.
        pairs = dist.get_backend_config().split(",")
        return ",".join(pair for pair in pairs if torch.get_device_module(pair.split(":")[0]).is_available())

    def current_device(self, kind: str) -> torch.device:
        return torch.device(kind, torch.get_device_module(kind).current_device())

    def synchronize(self, device: torch.device) -> None:
        """Waits for every stream of a device that has collectives."""
        torch.get_device_module(device.type).synchronize(device)

    def reduce(self, tensor: torch.Tensor, receiver: int) -> None:
        dist.reduce(tensor, receiver)

    def broadcast(self, tensor: torch.Tensor, sender: int) -> None:
        dist.broadcast(tensor, sender)


runtime = Runtime()


def collective_device(holders: Iterable[torch.device]) -> torch.device:
    """Where the default group wants its tensors. NCCL cannot send a slice that was offloaded to the CPU."""
    entries = [entry.rpartition(":") for entry in runtime.backend().split(",")]
    for kind, _, backend in entries:
        if backend not in _HOST_BACKENDS:
            if holder := next((device for device in holders if device.type != "cpu"), None):
                return holder
            kind = kind or dist.Backend.backend_capability.get(backend, ["cpu"])[0]
            if kind != "cpu":
                return runtime.current_device(kind)
    return _HOST
