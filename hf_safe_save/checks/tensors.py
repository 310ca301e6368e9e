"""Tensors that the file has, and that training cannot have left so.

By their shapes: empty, flattened or sliced for want of a gather, or of another rank than the config's.
By their values: NaN, infinity, exploded weights, and zeros where other ranks' rows belong.
"""

from __future__ import annotations

import re
from collections.abc import Iterator

from hf_safe_save.checks import methods
from hf_safe_save.checks.subject import BaseHint, Subject
from hf_safe_save.findings import Code, Finding, error, warning
from hf_safe_save.formats.tensors import Scanned

_FACTORS = (
    ("lora_A.weight", "lora_B.weight"),
    ("lora_embedding_A", "lora_embedding_B"),
    ("lora_A", "lora_B"),
)
_EXPERT_STACKS = (".experts", ".experts.base_layer")
_MATRICES = frozenset(methods.RANK_AXES).union(*_FACTORS, ["ia3_l"]) - {"vera_lambda_d"}
# Fused projections, heads and routers may have a block of outputs that no gradient reaches.
_PLAIN_PROJECTION = re.compile(
    r"([qkvo]|gate|up|down|out|c)_proj|query|key|value|dense|fc\d|c_fc|[qkvo]|w[io]"
)
_MIN_ROWS = 16


def check_old_layout(subject: Subject) -> Iterator[Finding]:
    """Early PEFT adapted chosen thirds of a fused qkv with one A, and with a grouped convolution as B."""
    merged = [
        b.name
        for parts in subject.modules.values()
        if "lora_A.weight" in parts and "lora_B.weight" in parts
        for a, b in [(parts["lora_A.weight"].info, parts["lora_B.weight"].info)]
        if len(a.shape) == 2 and b.shape[2:] == (1,)
    ]
    if merged:
        message = (
            f"{len(merged)} modules are in the layout of PEFT's MergedLinear (`enable_lora` in the config), "
            "where B is a grouped convolution. PEFT 0.3 removed it in 2023. Nothing was lost, but no later "
            "release loads the file, under any config: load it with peft==0.2.0 and the config that it has."
        )
        yield error(Code.OLD_LAYOUT, message, file=subject.file, tensors=merged)


def check_empty(subject: Subject) -> Iterator[Finding]:
    empty = [name for name, tensor in subject.tensors.items() if tensor.info.shape == (0,)]
    if not empty:
        return
    count, file = f"{len(empty)} of {len(subject.tensors)} tensors are empty (shape [0])", subject.file
    parameters = ("weight", "bias", methods.PROMPT)
    if all(name in subject.others and not name.endswith(parameters) for name in empty):
        message = f"{count}. That is right for a buffer that was never filled, and wrong for a parameter."
        yield warning(Code.TENSORS_EMPTY, message, file=file, tensors=empty)
        return
    cause = "They were saved under DeepSpeed ZeRO-3 without gathering"
    if len(empty) < len(subject.tensors):
        cause += "; the others are whole because ZeRO-3 keeps small or recently used tensors on every rank"
    yield error(Code.TENSORS_EMPTY, f"{count}. {cause}.", file=file, tensors=empty)


def check_gathered(subject: Subject) -> Iterator[Finding]:
    matrices = [t for parts in subject.modules.values() for part, t in parts.items() if part in _MATRICES]
    heads = tuple(f".{head}.weight" for head in methods.HEADS)
    matrices += [
        tensor
        for name, tensor in subject.others.items()
        if methods.is_embedding(name) or name == methods.PROMPT or name.endswith(heads)
    ]
    flat = [t.info.name for t in matrices if len(t.info.shape) < 2 and t.info.shape != (0,)]
    if flat := flat + [name for name in subject.tensors if name.endswith("_flat_param")]:
        message = (
            f"{len(flat)} matrices are flattened to one dimension. They are FSDP's or ZeRO-3's flat slices, "
            "saved without gathering."
        )
        yield error(Code.NOT_GATHERED, message, file=subject.file, tensors=flat)
    if sliced := list(dict.fromkeys([*unequal_factors(subject), *_fractions_of_the_base(subject)])):
        message = (
            f"{len(sliced)} tensors are too small for their partner or for the base model, such as "
            f"{list(subject.tensors[sliced[0]].info.shape)}. Likely cause: one rank's slice was saved under "
            "FSDP or tensor parallelism without gathering."
        )
        yield error(Code.NOT_GATHERED, message, file=subject.file, tensors=sliced)


def check_ranks(subject: Subject) -> Iterator[Finding]:
    config = subject.config
    wrong, example = [], ""
    if config.method in methods.PROMPT_METHODS:
        prompt, tokens = subject.tensors.get(methods.PROMPT), config.number("num_virtual_tokens")
        if (
            prompt
            and tokens
            and len(shape := prompt.info.shape) == 2
            and shape[0] not in (tokens, 2 * tokens)
        ):
            wrong, example = [methods.PROMPT], f"{shape[0]} virtual tokens where the config says {tokens}"
    elif config.method and not config.fields.get("use_bdlora"):
        sliced = {methods.split(name, config.prefix) for name in unequal_factors(subject)}
        skipped = {methods.in_base(found.module) for found in sliced if found}
        for module, parts in subject.modules.items():
            on_experts = bool(config.fields.get("target_parameters")) or module.endswith(_EXPERT_STACKS)
            for part, tensor in parts.items():
                axis, shape = _rank_axis(part, config.method), tensor.info.shape
                if axis is None or module in skipped or len(shape) < 1 + (part in _MATRICES) or shape == (0,):
                    continue
                ranks = _expected_ranks(subject, module)
                if ranks and not _fits(shape[axis], ranks, len(shape), on_experts):
                    wrong.append(tensor.info.name)
                    example = f"rank {shape[axis]} where the config says {min(ranks)}"
    if wrong:
        message = (
            f"{len(wrong)} tensors disagree with the config: {example}. PEFT will fail with a size mismatch. "
            "Likely cause: the config was edited, or is another run's."
        )
        yield error(Code.RANK_MISMATCH, message, file=subject.file, tensors=wrong)


def unequal_factors(subject: Subject) -> Iterator[str]:
    """The smaller of each A and B that cannot be multiplied."""
    if subject.config.fields.get("use_bdlora"):
        return
    for parts in subject.modules.values():
        for first, second in _FACTORS:
            if first in parts and second in parts:
                a, b = parts[first].info, parts[second].info
                if min(len(a.shape), len(b.shape)) < 2 or a.shape[0] == b.shape[1]:
                    continue
                # In a grouped convolution, B sees one group's share of the rank.
                if not (len(b.shape) > 2 and b.shape[1] and a.shape[0] % b.shape[1] == 0):
                    yield a.name if a.shape[0] < b.shape[1] else b.name


def _rank_axis(part: str, method: str) -> int | None:
    return {"lora_A": 0, "lora_B": 1}.get(part) if method == "ADALORA" else methods.RANK_AXES.get(part)


def _expected_ranks(subject: Subject, module: str) -> set[int]:
    config = subject.config
    if config.method == "ADALORA":
        # Once the budget is allocated, the pattern holds a mask for each module.
        rank = config.number("init_r")
        return {rank} if rank and not config.mapping("rank_pattern") else set()
    # A pattern may name a parameter, whose name is not in the key.
    parameters = config.names("target_parameters") and config.mapping("rank_pattern").values()
    return config.ranks_of(module) | {rank for rank in parameters if type(rank) is int}


def _fits(found: int, ranks: set[int], dimensions: int, on_experts: bool) -> bool:
    if found in ranks:
        return True
    if dimensions > 2:
        return found > 0 and any(rank % found == 0 for rank in ranks)
    # On a stack of experts, the rank axis has r entries for each.
    return on_experts and found > 0 and any(rank > 0 and found % rank == 0 for rank in ranks)


def _widths(hint: BaseHint) -> dict[str, tuple[int, int]]:
    hidden, inner, heads = (hint.size(k) for k in ("hidden_size", "intermediate_size", "num_attention_heads"))
    head = hint.size("head_dim") or hidden // max(heads, 1)
    query, key = heads * head, (hint.size("num_key_value_heads") or heads) * head
    return {
        "q_proj": (hidden, query), "k_proj": (hidden, key), "v_proj": (hidden, key),
        "o_proj": (query, hidden), "gate_proj": (hidden, inner), "up_proj": (hidden, inner),
        "down_proj": (inner, hidden),
    }  # fmt: skip


def _fractions_of_the_base(subject: Subject) -> Iterator[str]:
    """Tensor parallelism cuts one side of a pair and leaves the other, so that the two still multiply."""
    fields = subject.config.fields
    if not subject.hint.is_llama_like or fields.get("use_bdlora") or fields.get("use_qalora"):
        return
    widths = _widths(subject.hint)
    fractions: dict[str, str] = {}
    fitting = set()
    for module, parts in subject.modules.items():
        kind = module.rpartition(".")[2]
        pair = [
            parts[part].info for part in _FACTORS[0] if part in parts and len(parts[part].info.shape) == 2
        ]
        if kind not in widths or not module.startswith("model.layers.") or len(pair) < 2:
            continue
        found, expected = (pair[0].shape[1], pair[1].shape[0]), widths[kind]
        side = int(found[0] == expected[0])
        if found == expected:
            fitting.add(kind)
        elif found[1 - side] == expected[1 - side] and found[side] and expected[side] % found[side] == 0:
            fractions[pair[side].name] = kind
        else:
            # The adapter is for another model than the one that it names.
            return
    # So it is when one kind of module fits and another never does, as with fewer key heads.
    if not fitting or fitting.intersection(fractions.values()):
        yield from fractions


def check_odd_ones_out(subject: Subject) -> Iterator[Finding]:
    """Where no base is at hand: one factor that is a fraction of its like in all the other layers."""
    if subject.hint.fields:
        return
    alike: dict[tuple[str, str], dict[str, int]] = {}
    for module, parts in subject.modules.items():
        for part, axis in (("lora_A.weight", 1), ("lora_B.weight", 0)):
            kind, indices = re.subn(r"\.\d+\.", ".*.", module)
            if part in parts and indices == 1 and len((info := parts[part].info).shape) == 2:
                alike.setdefault((kind, part), {})[info.name] = info.shape[axis]
    odd = []
    for widths in alike.values():
        narrowest, *others = sorted(widths, key=widths.__getitem__)
        width, usual = widths[narrowest], {widths[name] for name in others}
        if len(others) >= 3 and len(usual) == 1 and 0 < width < min(usual) and min(usual) % width == 0:
            odd.append(narrowest)
    if odd:
        message = (
            f"{len(odd)} tensors are a fraction of the width that they have in all other layers. Unless the "
            "model is built so, they are one rank's slice: `--base MODEL` settles it."
        )
        yield warning(Code.SHAPE_MISMATCH, message, file=subject.file, tensors=odd)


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
        elif _may_be_a_buffer(subject, name):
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


def check_exploded(subject: Subject) -> Iterator[Finding]:
    record = subject.record
    if huge := [
        name
        for name, tensor in subject.tensors.items()
        if tensor.is_huge
        if not (name in record.may_be_infinite if record else _may_be_a_buffer(subject, name))
    ]:
        yield exploded(huge, subject.file)


def exploded(tensors: list[str], file: object = None) -> Finding:
    """The warning for these tensors, live or in a file."""
    message = (
        f"{len(tensors)} tensors hold weights of over a million. Likely cause: training diverged. Go back to "
        "a checkpoint from before that."
    )
    return warning(Code.WEIGHTS_EXPLODED, message, file=file, tensors=tensors)


def _may_be_a_buffer(subject: Subject, name: str) -> bool:
    return name in subject.others and not name.endswith(("weight", "bias", methods.PROMPT))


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
