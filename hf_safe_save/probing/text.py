"""The fixed input. It is the same for every run, so that a record holds nothing of the user's data."""

from __future__ import annotations

import contextlib
import random
from typing import Any

import transformers

from hf_safe_save.base.building import vocabulary_of

_TEXTS = (
    "The harbour was quiet when the last ferry came in, and nobody on the pier could say why it had taken so "
    "long to cross the bay.",
    "Question: A train travels 120 miles in 3 hours. How fast does it go? Answer: It goes 40 miles an hour, "
    "as 120 divided by 3 is 40.",
    "def mean(values):\n    if not values:\n        return None\n    return sum(values) / len(values)\n\n"
    "print(mean([1, 2, 3]))",
    "I really wanted to like this film, but the story was dull, the jokes fell flat, and I left the cinema "
    "well before the end of it.",
    "User: Could you please explain how plants make their food?\nAssistant: Of course! They use the energy "
    "of sunlight to turn water and air into sugar.",
)
_LENGTH = 20


def fixed_rows(config: Any, processor: Any) -> list[list[int]]:
    """Token ids for a model with this config. Without a tokenizer or a `processor`, the base's is used."""
    vocabulary = vocabulary_of(config)
    if vocabulary is None:
        raise ValueError("it takes no text")
    # Half of the positions are left for a learnt prompt.
    length = min(_LENGTH, max(4, (getattr(config, "max_position_embeddings", None) or 2 * _LENGTH) // 2))
    rows: list[list[int]] = []
    with contextlib.suppress(Exception):  # There is no tokenizer, or it is of an unknown kind.
        if processor is None:
            # On real text, rounding moves a model's outputs less than on arbitrary tokens.
            options = {"local_files_only": True, "trust_remote_code": False}
            processor = transformers.AutoTokenizer.from_pretrained(config.name_or_path, **options)
        rows = [_encoded(getattr(processor, "tokenizer", processor), text) for text in _TEXTS]
    # A tokenizer for DNA, say, knows none of the words.
    if rows and all(len(set(row)) > length // 2 and max(row) < vocabulary for row in rows):
        length = min(length, *map(len, rows))
        # Some classifiers read their result at the token that ends the text.
        rows = [row[: length - 1] + row[-1:] for row in rows]
    else:
        # Special tokens and single bytes lie at both ends of a vocabulary.
        draw, ordinary = random.Random(0), range(vocabulary // 8, max(1, 3 * vocabulary // 4))
        rows = [draw.choices(ordinary, k=length) for _ in _TEXTS]
        if getattr(config, "is_encoder_decoder", False) and type(config.eos_token_id) is int:
            rows = [[*row[:-1], config.eos_token_id] for row in rows]
    return rows


def _encoded(tokenizer: Any, text: str) -> list[int]:
    if not hasattr(tokenizer, "backend_tokenizer"):
        return list(tokenizer.encode(text))
    # Calling the tokenizer itself would reset its padding and truncation, which are saved with it.
    encoding = tokenizer.backend_tokenizer.encode(text)
    return [token for token, is_text in zip(encoding.ids, encoding.attention_mask, strict=True) if is_text]
