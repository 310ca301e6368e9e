"""Reads an adapter out of one source, and refuses it unless it is complete, sound and the right one."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from pathlib import Path

from hf_safe_save.checks import methods, proof, rules
from hf_safe_save.checks.subject import Subject
from hf_safe_save.errors import failure
from hf_safe_save.findings import Code, Finding, errors_in, note, sample, warning
from hf_safe_save.formats.digests import DigestRecord, arithmetic_fields
from hf_safe_save.formats.tensors import BITS, Advance, Scanned, TensorInfo, failing_checksums, scan
from hf_safe_save.recovery.lazy_tensor import LazyTensor, can_cast, cast
from hf_safe_save.recovery.salvage import Goal, Salvage, changes_with_every_step
from hf_safe_save.recovery.sources import Source, unusable
from hf_safe_save.storage.atomic import READ_BLOCK
from hf_safe_save.verification.advice import Match, Place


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
