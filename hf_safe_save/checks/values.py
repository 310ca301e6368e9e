"""Values that training cannot have left: NaN, infinity, and zeros where other ranks' rows belong."""

from __future__ import annotations

import re
from collections.abc import Iterator

from hf_safe_save.checks import methods
from hf_safe_save.checks.subject import Subject
from hf_safe_save.findings import Code, Finding, error, warning
from hf_safe_save.formats.tensors import Scanned

# Fused projections, heads and routers may have a block of outputs that no gradient reaches.
_PLAIN_PROJECTION = re.compile(
    r"([qkvo]|gate|up|down|out|c)_proj|query|key|value|dense|fc\d|c_fc|[qkvo]|w[io]"
)
_MIN_ROWS = 16


def check_finite(subject: Subject) -> Iterator[Finding]:
    may_be_infinite = set(subject.record.may_be_infinite) if subject.record else None
    broken, doubtful = [], []
    for name, tensor in subject.tensors.items():
        if tensor.is_finite:
            continue
        if tensor.has_nan:
            broken.append(name)
        elif may_be_infinite is not None:
            broken += [] if name in may_be_infinite else [name]
        elif ".vblora_logits" in name:
            broken += [name] if tensor.has_positive_infinity else []
        elif name in subject.others and not name.endswith(("weight", "bias", methods.PROMPT)):
            doubtful.append(name)
        else:
            broken.append(name)
    if broken:
        message = (
            f"{len(broken)} of {len(subject.tensors)} tensors hold NaN or infinity. Likely cause: training "
            "diverged, often in fp16 or at a high learning rate."
        )
        yield error(Code.NOT_FINITE, message, file=subject.file, tensors=broken)
    if doubtful:
        message = (
            f"{len(doubtful)} tensors hold infinity. That is right for a mask, and wrong for a parameter."
        )
        yield warning(Code.NOT_FINITE, message, file=subject.file, tensors=doubtful)


def check_zero_blocks(subject: Subject) -> Iterator[Finding]:
    factors = {m: parts["lora_B.weight"] for m, parts in subject.modules.items() if "lora_B.weight" in parts}
    if partial := {module: b.info.name for module, b in factors.items() if is_mostly_zero_block(b)}:
        certain = any(_PLAIN_PROJECTION.fullmatch(module.rpartition(".")[2]) for module in partial)
        message = (
            f"In {len(partial)} B matrices, one block of rows is trained and the other half or more is zero. "
            "Likely cause: one rank's slice was saved into a tensor of full size."
        )
        message += "" if certain else " It is right only if no gradient reaches those outputs."
        report = error if certain else warning
        yield report(Code.NOT_GATHERED, message, file=subject.file, tensors=partial.values())


def check_zeroed(subject: Subject) -> Iterator[Finding]:
    """LoRA's A starts at random values, so training does not leave it all zero."""
    start = subject.config.fields.get("init_lora_weights")
    factors = {
        parts["lora_A.weight"].info.name: re.sub(r"\.\d+\.", ".*.", module)
        for module, parts in subject.modules.items()
        if "lora_A.weight" in parts and parts["lora_A.weight"].info.size
    }
    zero = [name for name in factors if not subject.tensors[name].filled_rows]
    if not zero:
        return
    in_order = list(subject.tensors)
    last = max((at for at, name in enumerate(in_order) if subject.tensors[name].filled_rows), default=-1)
    # An adapter that was extracted from two models is zero in a whole tower that is the same in both.
    filled_kinds = {kind for name, kind in factors.items() if subject.tensors[name].filled_rows}
    if last < 0 or any(factors.get(name) in filled_kinds for name in in_order[last + 1 :]):
        message = (
            f"The last {len(in_order) - last - 1} tensors are all zero, A matrices among them. Likely cause: "
            "a crash or a broken download left a file of full size whose end was never written."
        )
        # The zeros may begin inside the tensor before them.
        yield error(Code.TENSORS_ZEROED, message, file=subject.file, tensors=in_order[max(last, 0) :])
    elif not isinstance(start, str) or start == "gaussian":
        message = (
            f"{len(zero)} A matrices are all zero, so their modules change nothing. Unless they were made "
            "so on purpose, part of the file was never written."
        )
        yield warning(Code.TENSORS_ZEROED, message, file=subject.file, tensors=zero)


def is_mostly_zero_block(tensor: Scanned) -> bool:
    shape = tensor.info.shape
    return len(shape) >= 2 and shape[0] >= _MIN_ROWS and 0 < 2 * len(tensor.filled_rows) <= shape[0]
