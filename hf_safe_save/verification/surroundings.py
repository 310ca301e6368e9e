"""What loading an adapter depends on outside its own two files, as far as this machine has it.

That is the base model which it names, and a tokenizer, a full model or an initial adapter beside it.
Nothing is downloaded.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from hf_safe_save.base.finding import base_of
from hf_safe_save.checks import methods
from hf_safe_save.checks.adapter_config import AdapterConfig, same_arithmetic
from hf_safe_save.checks.subject import BaseHint, Subject
from hf_safe_save.errors import SafeSaveError
from hf_safe_save.findings import Code, Finding, error, warning
from hf_safe_save.formats.bounded_json import read_object
from hf_safe_save.formats.digests import DigestRecord
from hf_safe_save.formats.safetensors import read_digests
from hf_safe_save.formats.tensors import adapter_digest
from hf_safe_save.formats.weights import holds_only_a_head
from hf_safe_save.storage import layout, names

# The added tokens come first in tokenizer.json, before megabytes of vocabulary.
_ADDED_TOKENS_BYTES = 4_000_000


def find_base_hint(
    config: AdapterConfig, record: DigestRecord | None = None, folder: Path | None = None
) -> BaseHint:
    """The config of the base that an adapter names, which sharpens what the rules can infer."""
    base = base_of(config.fields, record, folder)
    return _hint_in(base.find() if base else None)


def _hint_in(folder: Path | None) -> BaseHint:
    return BaseHint(read_object(folder / names.MODEL_CONFIG) if folder else {})


def standing_caveats(record: DigestRecord, config: Mapping[str, Any]) -> list[Finding]:
    """What the save recorded, less what it said of a config that has been edited since."""
    keys = [tensor.name for tensor in record.tensors]
    is_edited = record.caveats and not same_arithmetic(record.config, config, keys)
    outdated = (Code.CONFIG_DIFFERS, Code.SCALING_DIFFERS) if is_edited else ()
    return [caveat for caveat in record.caveats if caveat.code not in outdated]


def check_recorded_files(record: DigestRecord, folder: Path) -> Iterator[Finding]:
    """The initial adapter, if the record of the adapter in `folder` needs one beside it."""
    digest = record.base.initial_adapter
    if digest and _digest_of(path := folder / names.INITIAL_WEIGHTS) != digest:
        message = (
            "This file is gone or damaged, and the adapter can be neither converted nor resumed without it. "
            "Copy it from another checkpoint of the same run."
        )
        yield error(Code.WEIGHTS_MISSING, message, file=path)


def _digest_of(path: Path) -> str | None:
    try:
        return adapter_digest(read_digests(path).tensors)
    except (OSError, SafeSaveError):
        return None


def check_surroundings(folder: Path, subject: Subject, base: Path | None = None) -> Iterator[Finding]:
    """`base` is a folder that takes the place of the one in the adapter's config."""
    for path in layout.full_model_files(folder):
        if path.suffix == ".json" or not holds_only_a_head(path):
            message = (
                f"The adapter lies beside {path.name}. from_pretrained on this folder applies the adapter on "
                "top, which is a second time if those weights are merged. Move one to a folder of its own."
            )
            yield warning(Code.BESIDE_FULL_MODEL, message, file=folder)
            break
    if base is None and (named := base_of(subject.config.fields, subject.record, folder)):
        base = named.find()
        if subject.record and subject.record.base.own_folder and base is None:
            message = (
                f"The adapter belongs on {subject.record.base.own_folder}/, the changed base that its run "
                "wrote, which is neither there nor above this folder. Copy it along."
            )
            yield warning(Code.BASE_UNKNOWN, message, file=folder)
    vocabulary = _hint_in(base).size("vocab_size")
    if vocabulary and not any(map(methods.is_embedding, subject.tensors)):
        tokens = tokenizer_size(folder)
        # Some bases have such a tokenizer from the start.
        if base and tokens > vocabulary and tokens > tokenizer_size(base):
            message = (
                f"The tokenizer here has {tokens:,} tokens, the base has {vocabulary:,} embeddings, and the "
                "adapter has none. If the vocabulary was resized, the new rows were not saved, as happens "
                "under ZeRO-3, and will be random when it is loaded."
            )
            yield warning(Code.TOKENIZER_TOO_LARGE, message, file=folder)


def has_new_tokens(folder: Path, base: Path | None) -> bool:
    """Whether the tokenizer in `folder` has more tokens than the base's, as far as that is known."""
    return base is not None and tokenizer_size(folder) > tokenizer_size(base) > 0


def tokenizer_size(folder: Path) -> int:
    """One more than the highest id of an added token, or 0."""
    added = read_object(folder / "tokenizer_config.json").get("added_tokens_decoder")
    ids = [int(key) for key in (added if isinstance(added, dict) else ()) if re.fullmatch("[0-9]{1,9}", key)]
    ids += [n for n in read_object(folder / "added_tokens.json").values() if type(n) is int]
    if (path := folder / "tokenizer.json").is_file():
        with open(path, "rb") as file:
            start = file.read(min(_ADDED_TOKENS_BYTES, path.stat().st_size)).partition(b'"normalizer":')[0]
        ids += map(int, re.findall(rb'"id": ?([0-9]{1,9}),\s*"content"', start))
    return max(ids, default=-1) + 1
