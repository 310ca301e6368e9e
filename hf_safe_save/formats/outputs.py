"""safe_save_outputs.json: what the trained model computed on a fixed input, with its adapter and without it.

docs/reference/formats.md describes it.
"""

from __future__ import annotations

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hf_safe_save.errors import fail
from hf_safe_save.findings import Code
from hf_safe_save.formats import bounded_json
from hf_safe_save.storage import atomic, names

VERSION = 1
MAX_BYTES = 100_000
# From the finest arithmetic to the coarsest.
PRECISIONS = ("float32", "float16", "bfloat16", "quantized")
# The first tokens of a row draw most of the attention, so what is predicted after them is the least stable.
SHORTEST_PROMPT = 3
# A record decides how much is computed, and how many requests are sent.
_MAX_TOKENS, _MAX_ID = 512, 2**31


@dataclass(frozen=True)
class Outputs:
    # The input: rows of token ids, all of one length.
    rows: list[list[int]]
    # For a causal language model, the next tokens that were looked at after each of `prompts`. Else empty.
    tokens: list[list[int]]
    # Those tokens' log-probabilities, one prompt after another. For any other model, a sample of its output.
    trained: list[float]
    base: list[float]
    # One of PRECISIONS.
    precision: str
    # The digests of the adapters that were active. Empty in a merged model.
    adapters: tuple[str, ...] = ()
    # Whether attention ran in transformers' own plain code, which for some models computes otherwise.
    eager_attention: bool = False
    # Whether the model routes each token to a few of its experts.
    has_experts: bool = False

    @property
    def prompts(self) -> list[list[int]]:
        return [row[:end] for row in self.rows for end in range(SHORTEST_PROMPT, len(row) + 1)]


def write_outputs(folder: Path, outputs: Outputs, temporaries: Path | None = None) -> None:
    fields = {"format_version": VERSION, **vars(outputs)}
    for key in ("trained", "base"):
        # As many digits as fp32 has.
        fields[key] = [float(f"{value:.8g}") for value in fields[key]]
    text = json.dumps({**fields, "digest": _digest(fields)}, allow_nan=False, separators=(",", ":"))
    atomic.write_bytes(folder / names.OUTPUTS, f"{text}\n".encode(), temporaries)


def read_outputs(folder: Path) -> Outputs:
    path = folder / names.OUTPUTS
    # An editor may have indented it.
    return parse_outputs(bounded_json.read_bytes(path, 10 * MAX_BYTES), path)


def parse_outputs(data: bytes, file: object) -> Outputs:
    """`file` is named in errors."""
    try:
        fields = bounded_json.parse(data.removeprefix(b"\xef\xbb\xbf"), file)
        if fields["format_version"] > VERSION:
            message = "The recorded outputs are in a newer format. Upgrade hf_safe_save to read them."
            raise fail(Code.FORMAT_TOO_NEW, message, file=file)
        if fields.pop("digest") != _digest(fields):
            raise ValueError("they do not match their digest")
        values = ([_number(value) for value in fields[key]] for key in ("trained", "base"))
        adapters = tuple(map(str, fields["adapters"]))
        outputs = Outputs(
            _ids(fields["rows"]),
            _ids(fields["tokens"]),
            next(values),
            next(values),
            fields["precision"],
            adapters,
            fields["eager_attention"] is True,
            fields["has_experts"] is True,
        )
        _require_consistent(outputs)
        return outputs
    except (ValueError, TypeError, KeyError, AttributeError, OverflowError) as error:
        message = (
            f"The recorded outputs are damaged ({type(error).__name__}: {str(error)[:100]}), so nothing can "
            "be compared with them. Copy the file again."
        )
        raise fail(Code.CANNOT_CHECK, message, file=file) from None


def _require_consistent(outputs: Outputs) -> None:
    rows, tokens = outputs.rows, outputs.tokens
    if len(set(map(len, rows))) != 1 or sum(map(len, rows)) > _MAX_TOKENS:
        raise ValueError("the input is empty, ragged or too long")
    if not outputs.trained or len(outputs.trained) != len(outputs.base):
        raise ValueError("values are missing")
    if tokens and (len(tokens), sum(map(len, tokens))) != (len(outputs.prompts), len(outputs.base)):
        raise ValueError("the tokens do not fit the values")
    if outputs.precision not in PRECISIONS:
        raise ValueError("the precision is unknown")


def _ids(rows: Any) -> list[list[int]]:
    if not all(row and all(type(n) is int and 0 <= n < _MAX_ID for n in row) for row in rows):
        raise ValueError("a token is no id")
    return [list(row) for row in rows]


def _number(value: Any) -> float:
    if not bounded_json.is_number(value):
        raise ValueError("a value is no number")
    return float(value)


def _digest(fields: dict[str, Any]) -> str:
    return atomic.digest_of(json.dumps(fields, sort_keys=True).encode())
