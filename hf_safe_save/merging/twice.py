"""Refuses a base that already holds the adapter, which a merge would apply a second time."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import numpy
import torch

from hf_safe_save.base.finding import base_of
from hf_safe_save.base.keys import KeyMap, read_stored
from hf_safe_save.errors import SafeSaveError, fail
from hf_safe_save.findings import Code
from hf_safe_save.formats import fingerprint
from hf_safe_save.formats.fingerprint import Floats
from hf_safe_save.formats.merge_record import read_merge_record
from hf_safe_save.formats.weights import model_weights_in
from hf_safe_save.merging.inputs import Inputs
from hf_safe_save.merging.layers import MergedWeights
from hf_safe_save.storage import layout, names

_ADVICE = "Merging would apply it twice. Use that model as it is, or name the original base with --base."
# So many adapted tensors are compared with the original base's, in about so many values each.
_TENSORS, _VALUES = 8, 16384
# Fewer values might all have moved the adapter's way by chance.
_FEWEST = 16

# The same values of the original base, of the base to merge into, and of the merged original.
Witness = tuple[Floats, Floats, Floats]


def held_by_record(base: Path, inputs: Inputs) -> tuple[str, ...]:
    """The digests of the adapters that earlier merges put into `base`. Raises if one is among the inputs."""
    try:
        record = read_merge_record(base) if (base / names.MERGE_RECORD).is_file() else None
    except SafeSaveError:
        record = None  # The values may still tell.
    held = tuple(filter(None, (record.adapter, *record.other_adapters))) if record else ()
    for name, adapter in inputs.adapters.items():
        if adapter.digest in held:
            message = f"This base already holds the adapter {name!r}, as its {names.MERGE_RECORD} says."
            raise fail(Code.ADAPTER_MERGED, f"{message} {_ADVICE}", file=base)
    return held


def refuse_by_values(weights: MergedWeights) -> None:
    """For a base that another tool merged: its weights are the original ones with the adapter's update."""
    for find in (_from_named_base, _from_fingerprint):
        if (witnesses := list(find(weights))) and _shows_update(witnesses):
            message = f"This base already holds the adapter: its weights have that very update. {_ADVICE}"
            raise fail(Code.ADAPTER_MERGED, message, file=weights.base.folder)


def _shows_update(witnesses: list[Witness]) -> bool:
    """Whether the base's values have moved as merging and rounding would move them."""
    step = max(fingerprint.rounding_of(given) for _, given, _ in witnesses)
    original, given, merged = (numpy.concatenate(c).astype(float) for c in zip(*witnesses, strict=True))
    agreement = (given - original) * (merged - original)
    # Rounding may undo a move, but never reverses it. A similar adapter moves some the other way.
    is_along = numpy.count_nonzero(agreement) >= _FEWEST and agreement.sum() >= 0.99 * abs(agreement).sum()
    allowed = numpy.linalg.norm(merged - original) / 4 + step * numpy.linalg.norm(given) / 2
    return bool(is_along and numpy.linalg.norm(given - merged) <= allowed)


def _from_named_base(weights: MergedWeights) -> Iterator[Witness]:
    """From the base that the adapter names, if that is another folder on this machine."""
    base, adapter = weights.base, next(iter(weights.adapters.values()))
    named = base_of(adapter.subject.config.fields, adapter.subject.record, adapter.folder)
    folder = named.find(weights=True) if named else None
    if folder is None or layout.real(folder) == layout.real(base.folder):
        return
    files = model_weights_in(folder)
    keys = KeyMap(files, base.outline, base.tensors)
    for name in islice(filter(keys.keys_of, _updated(weights)), _TENSORS):
        try:
            original = (
                keys.conversions[name].run(files, base.outline)[name]
                if name in keys.conversions
                else read_stored(files[keys.plain[name]])
            )
        except Exception:  # It is another kind of model, and tells nothing.
            return
        given = base.read_unquantized(name)
        original = original.to(given.dtype)
        if original.shape == given.shape and not torch.equal(original, given):
            chosen = torch.arange(0, given.numel(), given.numel() // _VALUES | 1)
            yield _at(chosen, original), _at(chosen, given), _at(chosen, weights.merged_into(name, original))


def _from_fingerprint(weights: MergedWeights) -> Iterator[Witness]:
    """A small update passes for rounding when the base is compared with the fingerprint."""
    record = next(iter(weights.adapters.values())).subject.record
    recorded = record.base.fingerprint if record else {}
    for name in (name for name in _updated(weights) if name in recorded):
        (shape, original), given = fingerprint.from_text(recorded[name]), weights.base.read_unquantized(name)
        if shape != given.shape:
            continue
        places = fingerprint.positions(given.numel())
        chosen = torch.from_numpy(places[numpy.arange(len(original)) * len(places) // len(original)])
        values = _at(chosen, given)
        # Training may have loaded the base in a narrower type.
        casts = (
            torch.from_numpy(values).to(t).float() for t in (torch.float32, torch.bfloat16, torch.float16)
        )
        if not any(numpy.array_equal(cast, original) for cast in casts):
            yield original, values, original + _at(chosen, weights.merged_into(name, given)) - values


def _updated(weights: MergedWeights) -> list[str]:
    """The matrices that the adapter adds to. One that it replaces can be merged any number of times."""
    return fingerprint.in_fixed_shuffle(
        name
        for name in weights.names
        if weights.is_updated(name) and weights.base.tensors[name].ndim > 1 and weights.base.source_of(name)
    )


def _at(chosen: torch.Tensor, tensor: torch.Tensor) -> Floats:
    values: Floats = tensor.reshape(-1)[chosen].float().numpy()
    return values
