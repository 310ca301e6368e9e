"""Notices an adapter that stands still while the optimizer steps. Costs no tensor operation per step."""

from __future__ import annotations

from typing import Any

from hf_safe_save.checkpointing.context import RunContext
from hf_safe_save.findings import Code, warning
from hf_safe_save.formats.digests import DigestRecord

# By a target's folder and an adapter's name.
Records = dict[tuple[str, str], DigestRecord]


class Progress:
    """Every rank tells it of each step. Only writers have the records that it compares."""

    def __init__(self) -> None:
        # By folder and name, the adapters that should be learning, each as it was at the last save.
        self._watched: dict[tuple[str, str], int] = {}
        self._has_stepped = self._rate_is_positive = False

    def watch(self, records: Records) -> None:
        self._watched.update({adapter: _fingerprint(record) for adapter, record in records.items()})

    def before_step(self, optimizer: Any) -> None:
        groups = getattr(optimizer, "param_groups", None) or ()
        self._rate_is_positive = any(group.get("lr") is None or group["lr"] > 0 for group in groups)

    def after_step(self, optimizer: Any, *, is_saved: bool) -> None:
        if not self._has_stepped and not is_saved:
            self._has_stepped = self._rate_is_positive and not _was_skipped(optimizer)
        self.before_step(optimizer)

    def after_save(self, run: RunContext, records: Records) -> None:
        """Warns of each adapter that is as it was at the last save, although the optimizer has stepped."""
        for adapter in sorted(records.keys() & self._watched.keys()):
            before, self._watched[adapter] = self._watched[adapter], _fingerprint(records[adapter])
            if self._has_stepped and before == self._watched[adapter]:
                message = (
                    f"The adapter {adapter[1]!r} has not changed although the optimizer stepped with a "
                    "learning rate above zero. Likely cause: it gets no gradient, or the optimizer does not "
                    "hold its parameters."
                )
                run.warn_once(warning(Code.ADAPTER_UNCHANGED, message))
        self._has_stepped = False


def _was_skipped(optimizer: Any) -> bool:
    """fp16 skips a step whose gradients overflowed. Of a fused optimizer's, only the loss scaler knows."""
    scaler = getattr(optimizer, "scaler", None)
    # The count of steps since the last overflow. It is read from the device only until one step was taken.
    has_overflowed = scaler is not None and scaler.state_dict().get("_growth_tracker") == 0
    return has_overflowed or bool(getattr(optimizer, "step_was_skipped", False))


def _fingerprint(record: DigestRecord) -> int:
    base = set(record.base_tensors)
    return hash(frozenset(tensor for tensor in record.tensors if tensor.name not in base))
