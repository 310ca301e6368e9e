"""Tells whether a batch is one that was seen before, without keeping any of its data."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import torch
import xxhash

# A digest of all that is exact, and the sum of the floats, which another machine may round otherwise.
Fingerprint = tuple[str, float]


def fingerprint(batch: Any) -> Fingerprint:
    digest, total, waiting = xxhash.xxh3_64(), 0.0, [batch]
    for value in waiting:
        is_plain = type(value) is torch.Tensor and value.layout == torch.strided and not value.is_nested
        if is_plain and value.is_floating_point():
            total += value.detach().float().nan_to_num(0, 0, 0).abs().sum().item()
        elif is_plain:
            digest.update(value.cpu().numpy().tobytes())
        elif isinstance(value, (str, int)):
            digest.update(ascii(value).encode())
        elif isinstance(value, Mapping):
            waiting += [value[key] for key in sorted(value, key=str)]
        elif isinstance(value, (list, tuple)):
            waiting += value
    return digest.hexdigest(), total


def are_alike(then: list[Fingerprint], now: list[Fingerprint]) -> bool:
    return len(then) == len(now) and all(
        old[0] == new[0] and math.isclose(old[1], new[1], rel_tol=1e-4)
        for old, new in zip(then, now, strict=True)
    )
