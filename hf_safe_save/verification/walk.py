"""Divides a tree of folders into units, each of which gets a row in the report."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from pathlib import Path

from hf_safe_save.findings import Code, Finding, Severity, warning
from hf_safe_save.storage import layout
from hf_safe_save.verification.foreign import not_an_adapter


@dataclass
class Unit:
    """A checkpoint with all the adapters in it, or one adapter outside any checkpoint."""

    folder: Path
    is_checkpoint: bool
    adapters: list[Path] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)


def find_units(root: Path, findings: list[Finding]) -> list[Unit]:
    """`findings` gets a warning for each folder that could not be searched.

    It also gets a note for each that only looks like a unit, or an error if there is nothing else.
    """
    units: list[Unit] = []
    seen: set[Path] = set()
    foreign: dict[Path, Finding] = {}

    def is_foreign(folder: Path) -> bool:
        if finding := not_an_adapter(folder):
            foreign[folder] = finding
        return finding is not None

    def visit(folder: Path, checkpoint: Unit | None, depth: int) -> None:
        # Links may lead in a circle.
        if (real := layout.real(folder)) in seen:
            return
        seen.add(real)
        try:
            children = layout.subfolders(folder)
        except OSError as refusal:
            if folder == root:
                raise
            findings.append(
                warning(Code.CANNOT_CHECK, f"It was not searched: {refusal.strerror}.", file=folder)
            )
            return
        if layout.is_checkpoint(folder if depth else real) or layout.is_checkpoint(folder):
            units.append(checkpoint := Unit(folder, True))
        if layout.holds_adapter(folder) and not is_foreign(folder):
            if checkpoint:
                checkpoint.adapters.append(folder)
            else:
                units.append(Unit(folder, False, [folder]))
        elif not checkpoint and layout.holds_backend_files(folder) and not is_foreign(folder):
            units.append(Unit(folder, False))
        if children and depth == layout.MAX_DEPTH:
            message = f"Its subfolders were not searched: they are over {layout.MAX_DEPTH} levels down."
            findings.append(warning(Code.OVER_LIMIT, message, file=folder))
            return
        # A link such as `best` or `last` does not take the row of the checkpoint that it points to.
        for child in sorted(children, key=Path.is_symlink):
            visit(child, checkpoint, depth + 1)

    visit(root, None, 0)
    units = [unit for unit in units if unit.adapters or not is_foreign(unit.folder)]
    if not units and not foreign and not is_foreign(root):
        units = [Unit(root, is_checkpoint=False)]
    findings += [replace(f, severity=Severity.INFO) if units else f for f in foreign.values()]
    return units
