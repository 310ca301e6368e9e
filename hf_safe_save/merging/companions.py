"""The files that go with a merged model: its tokenizer, chat template, processor and generation config."""

from __future__ import annotations

from pathlib import Path

from hf_safe_save.formats.bounded_json import read_object
from hf_safe_save.recovery.repair import COMPANIONS
from hf_safe_save.storage import layout, names

_TEMPLATE, _TOKENIZER = "chat_template", "tokenizer"
# A file is of the first kind that its name contains, and otherwise the tokenizer's.
_KINDS = (_TEMPLATE, "generation_config", "process")


def find_companions(adapter: Path, base: Path) -> dict[str, Path]:
    """By their names in the output. All files of one kind come from one folder, the adapter's if it has any.

    Mixed, the base's tokenizer.json or chat_template.jinja would overrule the adapter's other files.
    """
    above = layout.folder_above(adapter)
    # A named adapter, or a second copy, lies one level below what was saved with it.
    is_below = layout.is_checkpoint(above) or above.name == names.FINAL_ADAPTER
    found: dict[str, Path] = {}
    taken: set[str] = set()
    for folder in (adapter, *([above] if is_below else []), base):
        paths = sorted([*folder.iterdir(), *folder.glob("additional_chat_templates/*")])
        files = {path.relative_to(folder).as_posix(): path for path in paths if path.is_file()}
        kinds = {n: _kind_of(n) for n in files if COMPANIONS.fullmatch(n) and n != names.MODEL_CARD}
        found |= {name: files[name] for name, kind in kinds.items() if kind not in taken}
        taken |= set(kinds.values())
        if read_object(folder / "tokenizer_config.json").get(_TEMPLATE):
            taken.add(_TEMPLATE)
    return found


def _kind_of(name: str) -> str:
    return next((kind for kind in _KINDS if kind in name), _TOKENIZER)
