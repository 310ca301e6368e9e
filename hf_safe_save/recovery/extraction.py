"""Takes one adapter out of one source, of whatever kind.

`select` picks its tensors by their keys, and gives them the keys that PEFT saves. `assemble` reads them, and
refuses them unless they are complete, sound and of the right adapter and step.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from hf_safe_save.checks import methods, proof, rules
from hf_safe_save.checks.adapter_config import AdapterConfig
from hf_safe_save.checks.keys import PREFIX, Key, parse_key
from hf_safe_save.checks.subject import BaseHint, Subject
from hf_safe_save.errors import failure
from hf_safe_save.findings import Code, Finding, errors_in, note, sample, warning
from hf_safe_save.formats.digests import DigestRecord, arithmetic_fields
from hf_safe_save.formats.tensors import (
    BITS,
    Advance,
    LazyTensor,
    Scanned,
    TensorInfo,
    as_array,
    as_bytes,
    can_cast,
    cast,
    failing_checksums,
    scan,
)
from hf_safe_save.formats.weights import are_of_a_head
from hf_safe_save.recovery.salvage import DEFAULT_ADAPTER, Goal, Salvage, changes_with_every_step
from hf_safe_save.recovery.sources import Source, unusable
from hf_safe_save.storage.atomic import READ_BLOCK
from hf_safe_save.verification.advice import Match, Place

# What a live model calls the tensors of prompt learning. The other methods save their encoder's output.
_PROMPT_KEYS = {
    "prompt_encoder.embedding.weight": methods.PROMPT,
    "prompt_encoder.prefix_task_cols": "prefix_task_cols",
    "prompt_encoder.prefix_task_rows": "prefix_task_rows",
}
_SAVES_ITS_EMBEDDING = ("PROMPT_TUNING", "PREFIX_TUNING", "MULTITASK_PROMPT_TUNING")
_NEVER_SAVED = re.compile(r"\.ranknum(\.|$)|^word_embeddings\.|\.token_adapter\.base_layer\.")


def adapters_in(source: Source, config: AdapterConfig, hint: BaseHint) -> set[str]:
    """The names that the source's keys give away."""
    keys = source.tensors.keys() - methods.inner_copies(source.tensors)
    return {name for key in keys if (name := parse_key(key, config, hint).adapter)}


def _check_place(source: Source, goal: Goal) -> None:
    """Refuses keys that fit the base either with the path in front of them or without it."""
    config, expected = goal.config, goal.salvage.names
    for key in source.tensors:
        parsed = parse_key(key, config, goal.hint)
        if parsed.submodule and parsed.name not in expected and methods.split(parsed.name, config.prefix):
            path = parsed.submodule[:80]
            raise unusable(
                f"Its keys have {path}. in front of PEFT's prefix, which may be a part of the base or a "
                f"wrapper around it. If it is a part, remove it from the keys and load the adapter into that "
                "part alone. If it is a wrapper, remove it too, or pass --config with a "
                "base_model_name_or_path that names the wrapped model's folder on this machine.",
                source.path,
            )


def select(source: Source, adapter: str, goal: Goal) -> dict[str, LazyTensor]:
    """The tensors that PEFT would have saved for the adapter that the source calls `adapter`."""
    if source.record:
        return dict(source.tensors)
    if not goal.salvage.has_digests:
        _check_place(source, goal)
    config, hint, expected = goal.config, goal.hint, goal.salvage.names
    if config.method == "XLORA" and not source.is_adapter_file:
        raise unusable("An X-LoRA adapter cannot be picked out of a model's state.", source.path)
    copies = methods.inner_copies(source.tensors)
    keys = {
        k: parse_key(k, config, hint, (adapter, DEFAULT_ADAPTER)) for k in source.tensors if k not in copies
    }
    has_base = not source.is_adapter_file and _holds_the_base(keys, source, config)
    is_named = any(parsed.adapter for parsed in keys.values()) and not source.is_adapter_file
    chosen: dict[str, LazyTensor] = {}
    for key, parsed in keys.items():
        name, tensor = _saved_name(parsed.name, config), source.tensors[key]
        if parsed.adapter not in (None, adapter) or (_NEVER_SAVED.search(name) and name not in expected):
            continue
        if (
            methods.is_redundant(name)
            and name not in expected
            and not (source.is_adapter_file and tensor.size)
        ):
            continue
        # Among live keys, a saved module without an adapter's name is the base's own.
        is_saved = not (is_named and has_base) and _is_saved_module(name, config)
        is_own = parsed.adapter or is_saved or key in source.trained or methods.split(name, config.prefix)
        is_outside = name == PREFIX + key and not methods.is_embedding(key)
        if is_outside and not (parsed.adapter or is_saved or methods.split(name, config.prefix)):
            # Outside the PEFT model, as a value head is.
            if source.is_adapter_file:
                chosen[key] = tensor
            continue
        if not is_own and has_base and name not in expected and not _peft_saves(name, tensor, goal):
            continue
        chosen[name] = _reconcile(name, chosen[name], tensor, source) if name in chosen else tensor
    # Beside keys that were right as they stood, PEFT's spare copies stay too.
    chosen |= {
        k: source.tensors[k] for k, plain in copies.items() if plain in chosen and source.tensors[k].size
    }
    for name, plain in methods.inner_copies(expected).items():
        if name not in chosen and plain in chosen and ".modules_to_save." in name:
            chosen[name] = chosen[plain]
    if encoder := [name for name in chosen if name.startswith("prompt_encoder.")]:
        if methods.PROMPT not in chosen or config.fields.get("prefix_projection"):
            reason = (
                f"{config.method} saves the output of its encoder, and this has only the encoder's weights."
            )
            raise unusable(reason, source.path)
        chosen = {name: tensor for name, tensor in chosen.items() if name not in encoder}
    return _without_pruned_ranks(chosen, config) if is_named and config.method == "ADALORA" else chosen


def _saved_name(name: str, config: AdapterConfig) -> str:
    if config.method in _SAVES_ITS_EMBEDDING and not config.fields.get("prefix_projection"):
        return _PROMPT_KEYS.get(name, name)
    # Each module refers to what the method keeps once.
    found = methods.split(name, config.prefix)
    shared = methods.SHARED.get(config.method or "", (None, ()))[1]
    if found and (found.part in shared or found.part.startswith("tinylora_v.")):
        return f"base_model.{found.part}"
    return name


def _is_saved_module(name: str, config: AdapterConfig) -> bool:
    return any(f"{listed}." in name for listed in config.names("modules_to_save"))


def _holds_the_base(keys: Mapping[str, Key], source: Source, config: AdapterConfig) -> bool:
    """Otherwise the source has only what was trained or what PEFT chose, and all of it is wanted."""
    return any(
        key not in source.trained
        and not parsed.adapter
        and not are_of_a_head([key])
        and key.endswith(".weight")
        and (len(source.tensors[key].shape) > 1 or source.tensors[key].shape == (0,))
        and not (methods.split(parsed.name, config.prefix) or methods.is_embedding(parsed.name))
        and not _is_saved_module(parsed.name, config)
        for key, parsed in keys.items()
    )


def _peft_saves(name: str, tensor: LazyTensor, goal: Goal) -> bool:
    """Whether PEFT puts this tensor of the base into an adapter's file."""
    config, expected = goal.config, goal.salvage.names
    if name.endswith(".bias"):
        bias = config.text("bias") or "none"
        return bias == "all" or (bias.endswith("_only") and name.endswith(".base_layer.bias"))
    if not methods.is_embedding(name):
        return False
    if vocabulary := goal.hint.size("vocab_size"):
        is_resized = tensor.shape[:1] != (vocabulary,) and tensor.shape != (0,)
        is_targeted = ".base_layer." in name and config.method != "TRAINABLE_TOKENS"
        return is_resized or (is_targeted and not expected)
    # Nothing says whether the vocabulary was resized, and leaving resized embeddings out would lose them.
    return not expected and tensor.shape != (0,)


def _reconcile(name: str, first: LazyTensor, second: LazyTensor, source: Source) -> LazyTensor:
    """Two keys for one tensor, as in a file that mixes conventions."""
    if not first.size or not second.size:
        return first if first.size else second
    if first[:2] != second[:2] or first.read() != second.read():
        raise unusable(
            f"It has two keys for {name}, with different values, and nothing says which is right.",
            source.path,
        )
    return first


def _without_pruned_ranks(tensors: dict[str, LazyTensor], config: AdapterConfig) -> dict[str, LazyTensor]:
    """AdaLoRA keeps every rank in the live model, and saves those that its masks keep."""
    for pattern, mask in config.mapping("rank_pattern").items():
        module = PREFIX + pattern.partition(".lora_E")[0]
        for part, axis in (("lora_A", 0), ("lora_B", 1), ("lora_E", 0)):
            tensor = tensors.get(f"{module}.{part}")
            if (
                tensor
                and isinstance(mask, list)
                and len(tensor.shape) == 2
                and tensor.shape[axis] == len(mask)
            ):
                kept = [index for index, keep in enumerate(mask) if keep]
                shape = (len(kept), tensor.shape[1]) if axis == 0 else (tensor.shape[0], len(kept))
                tensors[f"{module}.{part}"] = tensor._replace(
                    shape=shape, read=partial(_take, tensor, kept, axis)
                )
    return tensors


def _take(tensor: LazyTensor, indices: list[int], axis: int) -> memoryview:
    return as_bytes(as_array(tensor.read(), tensor.dtype, tensor.shape).take(indices, axis))


@dataclass
class Rebuilt:
    """An adapter's tensors in memory, with the record to write them under."""

    data: dict[str, memoryview]
    record: DigestRecord
    findings: list[Finding] = field(default_factory=list)


class _Unrecorded(DigestRecord):
    """Digests silence `verify`'s doubts, so a file with open doubts is written without them."""

    def to_metadata(self) -> dict[str, str]:
        return {"format": "pt"}


def assemble(
    source: Source, tensors: dict[str, LazyTensor], place: Place, goal: Goal, advance: Advance | None
) -> Rebuilt:
    """Reads `tensors`, which were selected from `source`. Raises with the reason if they will not do."""
    salvage, path = goal.salvage, source.path
    has_own = any(methods.split(name, goal.config.prefix) or name == methods.PROMPT for name in tensors)
    if not has_own and not (source.is_adapter_file and tensors):
        raise unusable("It has no tensors of this adapter.", path)
    if salvage.record:
        # A model's state may have more than was saved.
        tensors = {name: tensor for name, tensor in tensors.items() if name in salvage.names}
    spare, caveats = _spare_copies(tensors, goal, path)
    kept = _fill_in(tensors, salvage, spare, path)
    if failing := failing_checksums(stored for tensor in tensors.values() for stored in tensor.stored):
        raise unusable("Its bytes differ from the checksums that torch.save recorded.", min(failing)[0])
    data, scanned = {}, {}
    for name, tensor in (tensors | kept).items():
        content = data[name] = tensor.read()
        blocks = (content[at : at + READ_BLOCK] for at in range(0, len(content), READ_BLOCK))
        scanned[name] = scan(TensorInfo(name, tensor.dtype, tensor.shape), blocks, advance)

    findings = [*source.caveats, *caveats, *_check_identity(data, scanned, set(kept), place, goal, path)]
    known = salvage.record or source.record
    subject = Subject(str(path), scanned, goal.config, goal.hint, known)
    judged = rules.judge(subject)
    if errors := errors_in(judged):
        raise failure(*errors)
    if goal.is_surely_trained and not known and subject.is_untrained:
        raise unusable("Every B matrix in it is zero, although the run had been training.", path)
    findings += judged

    taken = [name for name in data if name not in kept]
    where = f" in {place.description}" if place.description else ""
    renamed = (
        ", with its keys put right" if source.is_adapter_file and set(taken) - set(source.tensors) else ""
    )
    message = f"{len(taken)} tensors came from {source.description}{where}{renamed}."
    findings.insert(0, note(Code.RECOVERED, message, file=path, tensors=taken))
    if kept:
        message = f"{len(kept)} tensors that it lacks came from the damaged file, where they are sound."
        findings.insert(
            1, note(Code.RECOVERED, message, file=next(iter(kept.values())).stored[0].path, tensors=kept)
        )
    record = _record(subject)
    is_doubted = not known and (bool(judged) or subject.is_untrained)
    return Rebuilt(data, _Unrecorded(record.tensors) if is_doubted else record, findings)


def _spare_copies(tensors: dict[str, LazyTensor], goal: Goal, path: Path) -> tuple[set[str], list[Finding]]:
    """PEFT saves an adapted embedding's frozen weights too. They matter only if it was resized."""
    salvage, vocabulary, spare = goal.salvage, goal.hint.size("vocab_size"), set()
    for name in () if salvage.has_digests else salvage.names - tensors.keys() - salvage.sound.keys():
        module = name.removesuffix(".base_layer.weight")
        rows = {
            tensor.shape[axis]
            for part, axis in (("lora_embedding_A", 1), ("lora_B.weight", 0))
            if (tensor := tensors.get(f"{module}.{part}")) and len(tensor.shape) == 2
        }
        if methods.is_embedding(name) and rows and (not vocabulary or rows == {vocabulary}):
            spare.add(name)
    if not spare:
        return spare, []
    message = "It lacks the frozen weights of the adapted embeddings, so the base's own will be used. "
    message += "They are of the same size." if vocabulary else "That is wrong if the vocabulary was resized."
    return spare, [
        (note if vocabulary else warning)(Code.RECOVERED, message, file=path, tensors=sorted(spare))
    ]


def _fill_in(
    tensors: dict[str, LazyTensor], salvage: Salvage, spare: set[str], path: Path
) -> dict[str, LazyTensor]:
    lacking = sorted(
        name for name in salvage.names - spare if name not in tensors or tensors[name].shape == (0,)
    )
    usable = salvage.sound if salvage.can_fill_in else {}
    if missing := [name for name in lacking if name not in usable and name not in tensors]:
        raise unusable(
            f"It lacks {len(missing)} tensors that the adapter had: {sample(missing, 2)}. DeepSpeed and FSDP "
            "leave frozen tensors, such as resized embeddings, out of a PEFT run's files.",
            path,
        )
    return {name: LazyTensor.of(usable[name][0]) for name in lacking if name in usable}


def _check_identity(
    data: dict[str, memoryview],
    scanned: dict[str, Scanned],
    kept: set[str],
    place: Place,
    goal: Goal,
    path: Path,
) -> list[Finding]:
    salvage = goal.salvage
    if salvage.has_digests:
        if not salvage.are_digests_of(scanned):
            raise unusable("Its tensors do not match the digests that the adapter was saved with.", path)
        return []
    agreeing = []
    for name, (stored, survivor) in salvage.sound.items():
        found = scanned.get(name)
        if found is None or name in kept or found.info.shape != stored.shape or not survivor.filled_rows:
            continue
        types = (found.info.dtype, stored.dtype)
        if types[0] == types[1]:
            agrees = found.info.digest == survivor.info.digest
        else:
            narrow = min(types, key=BITS.__getitem__)
            agrees = can_cast(*types) and cast(data[name], types[0], narrow) == cast(
                stored.read(), types[1], narrow
            )
        if not agrees:
            raise unusable(
                f"It is another step or adapter: {name} differs from the damaged file's, which is sound.",
                path,
            )
        agreeing.append(name)
    if place.match is Match.CERTAIN or any(changes_with_every_step(name, goal.config) for name in agreeing):
        return []
    if place.match is Match.DOUBTFUL:
        raise unusable(
            "Nothing shows that it is this adapter at this step. If you know that it is, repair that.",
            path,
        )
    message = "Nothing records its step. It was taken for a second copy of the same save, and may be older."
    return [warning(Code.RECOVERED, message, file=path)]


def _record(subject: Subject) -> DigestRecord:
    """What an earlier record says of the base, and its caveats, still hold: the tensors have matched it."""
    return replace(
        subject.record or DigestRecord(()),
        tensors=tuple(tensor.info for tensor in subject.tensors.values()),
        # An edit that repair did not undo stays on record, so that `verify` goes on telling of it.
        config=arithmetic_fields(subject.config.fields) | proof.edited_fields(subject),
        may_be_infinite=tuple(name for name, tensor in subject.tensors.items() if not tensor.is_finite),
    )
