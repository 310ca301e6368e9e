"""What loading an adapter depends on outside its own two files, as far as this machine has it.

That is the base model which it names, and a tokenizer, a full model or an initial adapter beside it.
Nothing is downloaded.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from hf_safe_save.checks import methods
from hf_safe_save.checks.adapter_config import AdapterConfig, same_arithmetic
from hf_safe_save.checks.subject import BaseHint, Subject
from hf_safe_save.errors import SafeSaveError
from hf_safe_save.findings import Code, Finding, error, note, warning
from hf_safe_save.formats import bounded_json
from hf_safe_save.formats.bounded_json import read_object
from hf_safe_save.formats.digests import BaseRecord, DigestRecord
from hf_safe_save.formats.fingerprint import FLOATS, mismatches, stored_sample
from hf_safe_save.formats.safetensors import read_digests
from hf_safe_save.formats.tensors import StoredTensor, adapter_digest
from hf_safe_save.formats.weights import holds_only_a_head, model_weights_in
from hf_safe_save.storage import layout, names

# The added tokens come first in tokenizer.json, before megabytes of vocabulary.
_ADDED_TOKENS_BYTES = 4_000_000


def find_base_hint(config: AdapterConfig) -> BaseHint:
    """The config of the base that an adapter names, which sharpens what the rules can infer."""
    return _hint_in(_local_base(config.text("base_model_name_or_path")))


def _hint_in(folder: Path | None) -> BaseHint:
    return BaseHint(read_object(folder / names.MODEL_CONFIG) if folder else {})


def _local_base(name: str | None) -> Path | None:
    if name is None:
        return None
    if os.path.isdir(name):
        return Path(name)
    if not re.fullmatch(r"[\w.-]{1,96}(/[\w.-]{1,96})?", name, re.ASCII):
        return None
    # Importing huggingface_hub to ask would take longer than checking a small adapter.
    home = os.environ.get("HF_HOME") or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "huggingface")
    cache = Path(os.path.expanduser(os.environ.get("HF_HUB_CACHE") or Path(home, "hub")))
    repository = cache / f"models--{name.replace('/', '--')}"
    try:
        revision = bounded_json.read_bytes(repository / "refs" / "main", 100).decode().strip()
    except (OSError, ValueError, SafeSaveError):
        return None
    return repository / "snapshots" / revision if revision.isalnum() else None


def standing_caveats(record: DigestRecord, config: Mapping[str, Any]) -> list[Finding]:
    """What the save recorded, less what it said of a config that has been edited since."""
    keys = [tensor.name for tensor in record.tensors]
    is_edited = record.caveats and not same_arithmetic(record.config, config, keys)
    outdated = (Code.CONFIG_DIFFERS, Code.SCALING_DIFFERS) if is_edited else ()
    return [caveat for caveat in record.caveats if caveat.code not in outdated]


def check_recorded_base(recorded: BaseRecord, folder: Path, base: str | None) -> Iterator[Finding]:
    """`folder` is the adapter's, and `base` the folder or Hub id that the user gave."""
    if (
        recorded.initial_adapter
        and _digest_of(path := folder / names.INITIAL_WEIGHTS) != recorded.initial_adapter
    ):
        message = (
            "This file is gone or damaged, and the adapter can be neither converted nor resumed without it. "
            "Copy it from another checkpoint of the same run."
        )
        yield error(Code.WEIGHTS_MISSING, message, file=path)
    if base is None or not recorded.fingerprint:
        return
    home = _local_base(base)
    stored = model_weights_in(home) if home else {}
    # A model with a head, or with a second tower, has one more level in its names than a model without.
    candidates: dict[str, list[StoredTensor]] = {}
    for name, tensor in stored.items():
        for known_as in (name, name.partition(".")[2]) if tensor.dtype in FLOATS else ():
            candidates.setdefault(known_as, []).append(tensor)
    samples = {
        name: [stored_sample(tensor) for tensor in tensors]
        for name in recorded.fingerprint
        if (tensors := candidates.get(name) or _exactly(stored, name.partition(".")[2]))
    }
    changed = [
        n for n, found in samples.items() if all(mismatches(recorded.fingerprint, {n: s}) for s in found)
    ]
    if not samples:
        message = (
            "The base model's weights are not on this machine under known names, so they were not compared."
        )
        yield note(Code.BASE_UNKNOWN, message, file=base)
    elif changed:
        message = (
            f"The adapter was trained on another base than {base}: {len(changed)} of {len(samples)} sampled "
            "tensors have other values. Name the base, and the revision of it, that training loaded."
        )
        yield error(Code.BASE_MISMATCH, message, file=folder, tensors=changed)


def _exactly(stored: Mapping[str, StoredTensor], name: str) -> list[StoredTensor]:
    return [stored[name]] if name in stored and stored[name].dtype in FLOATS else []


def _digest_of(path: Path) -> str | None:
    try:
        return adapter_digest(read_digests(path).tensors)
    except (OSError, SafeSaveError):
        return None


def check_surroundings(folder: Path, subject: Subject, base_name: str | None = None) -> Iterator[Finding]:
    """`base_name` takes the place of the one in the adapter's config."""
    for path in layout.full_model_files(folder):
        if path.suffix == ".json" or not holds_only_a_head(path):
            message = (
                f"The adapter lies beside {path.name}. from_pretrained on this folder applies the adapter on "
                "top, which is a second time if those weights are merged. Move one to a folder of its own."
            )
            yield warning(Code.BESIDE_FULL_MODEL, message, file=folder)
            break
    base = _local_base(base_name or subject.config.text("base_model_name_or_path"))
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
