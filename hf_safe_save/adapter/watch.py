"""Finds at each save whether the frozen base has changed since training began, as under ReLoRA.

Each rank calls `look_at_base`. One passes what all have found to `join_reports`, and each passes the
result to `note_changes`.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from hf_safe_save.adapter.known_base import Watch
from hf_safe_save.adapter.sampling import encode, joined, read_shares
from hf_safe_save.adapter.view import ModelView
from hf_safe_save.formats.fingerprint import agree, roundings_apart, thinned, to_text

Report = dict[str, str | None]

# A save looks at this many tensors, and the next at the next, so its cost does not grow with the base.
_WINDOW = 320
# Of the tensors that changed: how many are named, and how many of those enter the fingerprint.
_NAMED, _FINGERPRINTED = 256, 16
# A change of fewer rounding steps is told, and does not stop a resume onto the first base.
_SURELY_OTHER = 8


def look_at_base(view: ModelView) -> Report:
    """The tensors whose sample on this rank has changed, some with their new values."""
    if view.history.base is None:
        return {}
    watch = view.history.base.watch
    # A merged adapter is taken out again later, and has a warning of its own.
    if watch.first and not view.merged_adapters():
        names = list(watch.first)
        window = (names[watch.start :] + names[: watch.start])[:_WINDOW]
        watch.start = (watch.start + len(window)) % len(names)
        is_suspect = watch.report or _changed(view, watch, window)
        watch.report = _changed(view, watch, names) if is_suspect else {}
    return watch.report


def join_reports(view: ModelView, reports: list[Report]) -> Report:
    """Each changed tensor, some with their entry for the fingerprint."""
    names = list(dict.fromkeys(name for report in reports for name in report if name in view.plan.base))
    changed: Report = dict.fromkeys(names[:_NAMED])
    sampled = [name for name in names if any(report.get(name) for report in reports)]
    for name in sampled[:_FINGERPRINTED]:
        shape = view.plan.kinds[view.plan.base[name].live][0]
        parts = [part for report in reports if (part := report.get(name))]
        changed[name] = to_text(thinned(joined(shape, parts)))
    return changed


def note_changes(view: ModelView, changed: Mapping[str, str | None]) -> None:
    if view.history.base is not None:
        view.history.base.watch.changed = dict(changed)


def _changed(view: ModelView, watch: Watch, names: Iterable[str]) -> Report:
    shares = {}
    for name in names:
        tensor, share = view.plan.base.get(name), watch.first[name][0]
        if tensor is not None and not tensor.is_quantized and tensor.live not in view.history.trained:
            held = view.held(tensor.live)
            # Otherwise it was resized or sharded anew, and the same offsets are other elements.
            if held.local.numel() == share.local_count and not held.local.is_meta:
                shares[name] = held, share
    report: Report = {}
    for name, values in read_shares(shares).items():
        share, first = watch.first[name]
        if values.tobytes() == first.tobytes() or agree(first, values) or len(report) == _NAMED:
            continue
        # Merging and unmerging at every step, as for vLLM, lets rounding errors add up.
        steps = roundings_apart(first, values)
        if steps > 1:
            is_fingerprinted = steps > _SURELY_OTHER and len(report) < _FINGERPRINTED
            report[name] = encode(share, values) if is_fingerprinted else None
    return report
