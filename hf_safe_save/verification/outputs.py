"""Finds the outputs that were recorded for an adapter, and judges other outputs by them."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from pathlib import Path

import numpy
import numpy.typing

from hf_safe_save.findings import Code, Finding, error, note
from hf_safe_save.formats.outputs import PRECISIONS, Outputs, read_outputs
from hf_safe_save.storage import layout, names

# How far rounding may move a model's outputs, as a share of their spread. These are generous bounds.
_ROUNDING = {"float32": 1e-4, "float16": 0.02, "bfloat16": 0.12, "quantized": 0.15}
# An effect below this share of that bound is itself no more than rounding.
_SMALLEST_EFFECT = 0.25
# As shares of the adapter's effect: a distance that always passes, and one that never does.
_CLOSE, _FAR = 0.02, 0.8
# What may be left unexplained, likewise, if the outputs are to show another share of the effect.
_CLEAR = 0.6
# How far the share of the effect that the outputs show may lie from all of it, or from none.
_SHARE = 0.15
# Rounding sends a few tokens to other experts, which moves their outputs far. This share is left out.
_REROUTED = 0.1


def outputs_for(folder: Path, digests: Collection[str]) -> Outputs | None:
    """The record of just these adapters, of which one lies in `folder`. Raises if it is damaged.

    A run's last checkpoint, and the script's own save, usually hold the final adapter again.
    """
    above = layout.folder_above(folder)
    for place in (folder, above, folder / names.FINAL_ADAPTER, above / names.FINAL_ADAPTER):
        if (place / names.OUTPUTS).is_file() and set(digests) == set(
            (outputs := read_outputs(place)).adapters
        ):
            return outputs
    return None


def judge(record: Outputs, found: Sequence[float], precision: str, subject: str, file: object) -> Finding:
    """Which model gave the values `found`, in that `precision`. `subject` begins the message.

    Distances are root mean squares. The adapter's effect is the distance between the two recorded passes.
    """
    if len(found) != len(record.trained) or not numpy.isfinite(found).all():
        message = f"{subject} computes another model: its outputs have another shape, or hold NaN."
        return error(Code.OUTPUTS_DIFFER, message, file=file)
    got, trained, base = (numpy.array(values, float) for values in (found, record.trained, record.base))
    coarsest = max(precision, record.precision, key=PRECISIONS.index)
    if record.has_experts and coarsest != "float32":
        strays = numpy.minimum(abs(got - trained), abs(got - base))
        kept = strays.argsort()[: len(got) - int(_REROUTED * len(got))]
        got, trained, base = got[kept], trained[kept], base[kept]
    change, effect = trained - base, _size(trained - base)
    # A model with one output, run on one row, has no spread.
    spread = float(trained.std()) if len(trained) > 16 else _size(trained)
    # Numbers far from zero are rounded in large steps, however close together they lie.
    spread += 0.02 * _size(trained)
    rounding = spread * _ROUNDING[coarsest]
    from_trained, from_base = _size(got - trained), _size(got - base)
    distances = (
        f"It is {from_trained:.2g} from the recorded outputs, and the adapter's effect is {effect:.2g}."
    )
    is_other = from_trained > rounding
    if effect > _SMALLEST_EFFECT * spread * _ROUNDING[record.precision]:
        # Rounding moves the outputs in no particular direction, so it hardly changes this share.
        share = float((got - base) @ change / (change @ change))
        near = min(_FAR * effect, max(_CLOSE * effect, rounding))
        if from_trained <= near and abs(share - 1) <= _SHARE:
            return note(Code.OUTPUTS_MATCH, f"{subject} computes the trained model. {distances}", file=file)
        if from_base <= near and abs(share) <= _SHARE:
            message = f"{subject} computes the bare base, without the adapter. {distances}"
            return error(Code.OUTPUTS_OF_BASE, message, file=file)
        distances += f" It shows {share:.0%} of that effect."
        # Plainly a part of the effect, or a multiple of it, even if rounding could move outputs as far.
        is_other |= abs(share - 1) > 2 * _SHARE and _size(got - base - share * change) <= _CLEAR * effect
    if is_other:
        message = f"{subject} computes another model, neither the trained one nor the bare base. {distances}"
        return error(Code.OUTPUTS_DIFFER, message, file=file)
    message = (
        "The adapter's effect is too small to tell from rounding, which can move the outputs by "
        f"{rounding:.2g} in this arithmetic. {distances}"
    )
    return error(Code.EFFECT_TOO_SMALL, message, file=file)


def _size(values: numpy.typing.NDArray[numpy.float64]) -> float:
    return float(numpy.sqrt(numpy.square(values).mean()))
