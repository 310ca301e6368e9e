"""Files beside an adapter that change what loading its folder does."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path

from hf_safe_save.checks import methods
from hf_safe_save.checks.subject import Subject
from hf_safe_save.findings import Code, Finding, warning
from hf_safe_save.formats.adapter_config import read_object
from hf_safe_save.formats.weights import holds_only_a_head
from hf_safe_save.storage import layout
from hf_safe_save.verification.base_hint import hint_in, local_base

# The added tokens come first in tokenizer.json, before megabytes of vocabulary.
_ADDED_TOKENS_BYTES = 4_000_000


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
    base = local_base(base_name or subject.config.text("base_model_name_or_path"))
    vocabulary = hint_in(base).size("vocab_size")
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
