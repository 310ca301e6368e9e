"""Hands tensors from the leader's host memory to every rank's, through one bucket of device memory."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import numpy as np
import torch

from hf_safe_save.distributed import devices
from hf_safe_save.live import buckets, raw
from hf_safe_save.live.backends.held import Held
from hf_safe_save.live.meeting import Meeting


def from_leader(
    meeting: Meeting, held: Mapping[str, Held], values: Mapping[str, torch.Tensor]
) -> Iterator[tuple[str, torch.Tensor]]:
    """Every rank runs through this, and gets the leader's `values` in the types and shapes of `held`.

    Each is on the host, and good until the next.
    """
    largest = max((tensor.size for tensor in held.values()), default=0)
    limit = max(min(largest, buckets.LARGEST_BUCKET), 1)

    def allocate() -> tuple[raw.Bytes, torch.Tensor]:
        holders = [tensor.local.device for tensor in held.values()]
        device = devices.collective_device(holders) if meeting.size > 1 else "cpu"
        return np.empty(largest, dtype=np.uint8), torch.empty(limit, dtype=torch.uint8, device=device)

    memory, bucket = meeting.agree(allocate)
    for name, tensor in held.items():
        data = memory[: tensor.size]
        if meeting.leads:
            data[:] = raw.host_bytes(values[name].to(tensor.dtype))
        for start in range(0, tensor.size, limit) if meeting.size > 1 else ():
            part = torch.from_numpy(data[start : start + limit])
            in_bucket = bucket[: len(part)].copy_(part)
            devices.runtime.broadcast(in_bucket, meeting.leader)
            part.copy_(in_bucket)
        yield name, raw.as_tensor(data, tensor.dtype, tensor.shape)
