"""Notices an adapter that stands still while the optimizer steps. Costs no tensor operation per step."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from hf_safe_save.formats.digests import DigestRecord


@dataclass
class Progress:
    # The adapters that should be learning, each as it was at the last save.
    watched: dict[tuple[str, str], int] = field(default_factory=dict)
    has_stepped: bool = False
    _rate_is_positive: bool = False

    def before_step(self, optimizer: Any) -> None:
        groups = getattr(optimizer, "param_groups", None) or ()
        self._rate_is_positive = any(group.get("lr") is None or group["lr"] > 0 for group in groups)

    def after_step(self, optimizer: Any, *, is_saved: bool) -> None:
        if not self.has_stepped and not is_saved:
            self.has_stepped = self._rate_is_positive and not _was_skipped(optimizer)
        self.before_step(optimizer)

    def watch(self, adapter: tuple[str, str], record: DigestRecord) -> None:
        self.watched[adapter] = _fingerprint(record)

    def stood_still(self, adapter: tuple[str, str], record: DigestRecord) -> bool:
        if adapter not in self.watched:
            return False
        before, self.watched[adapter] = self.watched[adapter], _fingerprint(record)
        return self.has_stepped and before == self.watched[adapter]


def _was_skipped(optimizer: Any) -> bool:
    """fp16 skips a step whose gradients overflowed. Of a fused optimizer's, only the loss scaler knows."""
    scaler = getattr(optimizer, "scaler", None)
    # The count of steps since the last overflow. It is read from the device only until one step was taken.
    has_overflowed = scaler is not None and scaler.state_dict().get("_growth_tracker") == 0
    return has_overflowed or bool(getattr(optimizer, "step_was_skipped", False))


def _fingerprint(record: DigestRecord) -> int:
    base = set(record.base_tensors)
    return hash(frozenset(tensor for tensor in record.tensors if tensor.name not in base))
