"""What was learned by comparing a live base model with the one that its adapter names."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from hf_safe_save.adapter.sampling import Share
from hf_safe_save.findings import Finding
from hf_safe_save.formats.digests import BaseRecord
from hf_safe_save.formats.fingerprint import Floats
from hf_safe_save.recovery.pieces import Piece


@dataclass
class Watch:
    """This rank's samples of the frozen base, by the names of the base's tensors."""

    first: dict[str, tuple[Share, Floats]] = field(default_factory=dict)
    # Where in `first` the next save begins to look.
    start: int = 0
    # What this rank found at the last save.
    report: dict[str, str | None] = field(default_factory=dict)
    # What all ranks found: each changed tensor, some with their entry for the fingerprint.
    changed: dict[str, str | None] = field(default_factory=dict)


@dataclass
class KnownBase:
    """The same on every rank, but for the last three fields. Tensors go by their names in the base."""

    record: BaseRecord
    # Tensors that loading the base does not give, and that go into the adapter's file.
    carried: list[str]
    # Why loading the base does not give the live one, whatever the adapter's file holds.
    differences: list[Finding]
    # The weights that an adapter's initialization rewrote, and that adapter.
    rewritten: list[str]
    rewritten_by: str | None
    # Its factors as they were then, by their keys in the file. Empty if loading repeats the rewriting.
    initial: dict[str, Piece] = field(default_factory=dict)
    watch: Watch = field(default_factory=Watch)
    # What a new process builds from each config that was saved, which takes too long for every save.
    rebuilt: dict[str, Any] = field(default_factory=dict)
    config_caveats: dict[tuple[str, str], list[Finding]] = field(default_factory=dict)
