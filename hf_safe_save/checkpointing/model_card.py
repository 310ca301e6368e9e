"""The final adapter's README.md: the training loop's own card, and the lines that load the model."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path

from huggingface_hub import ModelCard, ModelCardData

from hf_safe_save.adapter.snapshot import Snapshot
from hf_safe_save.findings import as_code
from hf_safe_save.loading.lines import loading_lines
from hf_safe_save.storage import atomic, names

_START, _END = "<!-- hf_safe_save: begin -->", "<!-- hf_safe_save: end, {} -->"
# The end has the digest of the card without this section, which tells whether anybody has edited it.
_SECTION = re.compile(rf"\n*{_START}.*?{_END.format('(?P<digest>[0-9a-f]+)')}\n?", re.DOTALL)


def edited_card(folder: Path) -> str | None:
    """The card in `folder` if a person has written in it, less our section. A later run keeps that."""
    text = _read(folder)
    section, theirs = _SECTION.search(text), _SECTION.sub("\n", text)
    is_untouched = section is not None and section["digest"] == _digest(theirs)
    return None if is_untouched or not text.strip() or _is_blank(text) else theirs


def add_loading_section(folder: Path, final: Path, snapshot: Snapshot, step: int, *, is_edited: bool) -> None:
    """`folder` has the adapters and their card, and will be called `final`."""
    theirs = _SECTION.sub("\n", _read(folder))
    digest = "0" if is_edited else _digest(theirs)
    section = "\n".join([_START, *_section(final, snapshot, step), _END.format(digest)])
    # Right under the title, where a reader sees it first.
    title = re.search(r"^# .*\n", theirs, re.MULTILINE)
    at = title.end() if title else len(theirs)
    text = f"{theirs[:at].rstrip()}\n\n{section}\n{theirs[at:]}"
    atomic.write_bytes(folder / names.MODEL_CARD, text.encode(errors="surrogateescape"))


def _section(final: Path, snapshot: Snapshot, step: int) -> Iterator[str]:
    states = snapshot.states
    first = states.get("default") or next(iter(states.values()))
    base = first.config.get("base_model_name_or_path")
    on_base = f" on the base model {as_code(str(base))}" if base else ""
    yield from ("## Load this adapter", "", f"These are the weights of step {step}, trained{on_base}.", "")
    paths = {name: (final / snapshot.folders[name]).as_posix() for name in states}
    lines = loading_lines(first.config, first.record, paths)
    yield from ("```python", *lines, "```", "")
    yield "With `hf_safe_save` installed, `hf_safe_save.load(folder)` checks the files and does the same."
    for caveat in dict.fromkeys(caveat for state in states.values() for caveat in state.record.caveats):
        yield from ("", f"**Warning:** {as_code(caveat.message)}")


def _read(folder: Path) -> str:
    path = folder / names.MODEL_CARD
    return path.read_text(encoding="utf-8-sig", errors="surrogateescape") if path.is_file() else ""


def _is_blank(text: str) -> bool:
    """Whether it is the Hub's template, which PEFT writes, and nobody has filled any of it in."""
    return "".join(ModelCard.from_template(ModelCardData()).text.split()) in "".join(text.split())


def _digest(text: str) -> str:
    return atomic.digest_of("".join(text.split()).encode(errors="surrogateescape"))
