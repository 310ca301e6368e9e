"""The closed list of things that can be wrong, and the report that carries them."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any


class _Text(str, Enum):
    def __str__(self) -> str:
        return str(self.value)


class Severity(_Text):
    ERROR = "error"
    WARNING = "warning"
    INFO = "info"


class Code(_Text):
    """Stable names for findings. docs/reference/findings.md explains each."""

    # During training
    BAD_ARGUMENT = "bad-argument"
    UNSUPPORTED_SETUP = "unsupported-setup"
    RANKS_MISSING = "ranks-missing"
    RANKS_DISAGREE = "ranks-disagree"
    REPLICAS_DIFFER = "replicas-differ"
    WRITE_FAILED = "write-failed"
    READ_BACK_DIFFERS = "read-back-differs"
    STEP_FAILED = "step-failed"
    SCALING_DIFFERS = "scaling-differs"
    ADAPTER_MERGED = "adapter-merged"
    TOKENIZER_TOO_LARGE = "tokenizer-too-large"
    VOCABULARY_UNKNOWN = "vocabulary-unknown"
    BASE_TENSORS_SAVED = "base-tensors-saved"
    TRAINED_NOT_SAVED = "trained-not-saved"
    NOTHING_TRAINABLE = "nothing-trainable"
    ADAPTER_UNCHANGED = "adapter-unchanged"
    ADAPTER_RESAVED = "adapter-resaved"
    ADAPTER_REPLACED = "adapter-replaced"
    STALE_ADAPTER = "stale-adapter"
    GUARD_UNAVAILABLE = "guard-unavailable"
    SAVED_IN_FOREGROUND = "saved-in-foreground"
    NO_ADAPTER = "no-adapter"
    NOT_LOADABLE = "not-loadable"
    FOLDER_IN_USE = "folder-in-use"
    STORAGE_FAILED = "storage-failed"
    MIRROR_BEHIND = "mirror-behind"

    # The model that a save gives back
    BASE_UNKNOWN = "base-unknown"
    BASE_DIFFERS = "base-differs"
    NEEDS_CONVERSION = "needs-conversion"
    CONFIG_DIFFERS = "config-differs"
    CANNOT_LOAD = "cannot-load"

    # Checkpoints and resuming
    MODEL_CHANGED = "model-changed"
    SEAL_UNREADABLE = "seal-unreadable"
    CHECKPOINT_INCOMPLETE = "checkpoint-incomplete"
    NOT_RESUMABLE = "not-resumable"
    RESTORED_WRONGLY = "restored-wrongly"
    RESUME_INEXACT = "resume-inexact"
    BACKEND_CHANGED = "backend-changed"
    CHECKPOINT_MISFIT = "checkpoint-misfit"
    PORTABLE_DAMAGED = "portable-damaged"
    FILE_CHANGED = "file-changed"

    # Files
    FORMAT_TOO_NEW = "format-too-new"
    OVER_LIMIT = "over-limit"
    FILE_EMPTY = "file-empty"
    FILE_TRUNCATED = "file-truncated"
    HEADER_INVALID = "header-invalid"
    DIGESTS_UNREADABLE = "digests-unreadable"
    DIGEST_MISMATCH = "digest-mismatch"
    CANNOT_CHECK = "cannot-check"
    WEIGHTS_MISSING = "weights-missing"
    WRONG_FORMAT = "wrong-format"
    LFS_POINTER = "lfs-pointer"
    PICKLE_REFUSED = "pickle-refused"
    CHECKSUM_MISMATCH = "checksum-mismatch"
    UNPROVEN = "unproven"
    BESIDE_FULL_MODEL = "beside-full-model"
    NOT_AN_ADAPTER = "not-an-adapter"

    # The config
    CONFIG_MISSING = "config-missing"
    CONFIG_UNREADABLE = "config-unreadable"
    CONFIG_INVALID = "config-invalid"
    CONFIG_EDITED = "config-edited"
    RANK_MISMATCH = "rank-mismatch"
    ALPHA_ZERO = "alpha-zero"

    # Tensors
    NO_TENSORS = "no-tensors"
    TENSORS_EMPTY = "tensors-empty"
    TENSORS_MISSING = "tensors-missing"
    TENSORS_UNEXPECTED = "tensors-unexpected"
    SHAPE_MISMATCH = "shape-mismatch"
    DTYPE_MISMATCH = "dtype-mismatch"
    VALUES_DIFFER = "values-differ"
    NOT_FINITE = "not-finite"
    WEIGHTS_EXPLODED = "weights-exploded"
    TENSORS_ZEROED = "tensors-zeroed"
    NOT_GATHERED = "not-gathered"
    KEYS_MALFORMED = "keys-malformed"
    UNTRAINED = "untrained"
    ADAPTERS_IDENTICAL = "adapters-identical"
    OLD_LAYOUT = "old-layout"

    # Against a base model or a server
    BASE_VOCABULARY = "base-vocabulary"
    BASE_SHAPE = "base-shape"
    BASE_MISMATCH = "base-mismatch"
    BASE_LACKS_MODULE = "base-lacks-module"
    SERVER_REFUSES = "server-refuses"
    SERVER_IGNORES = "server-ignores"

    # Against the recorded outputs
    OUTPUTS_MATCH = "outputs-match"
    OUTPUTS_OF_BASE = "outputs-of-base"
    OUTPUTS_DIFFER = "outputs-differ"
    EFFECT_TOO_SMALL = "effect-too-small"

    # Repair
    RECOVERED = "recovered"
    SOURCE_REJECTED = "source-rejected"
    NOT_REPAIRABLE = "not-repairable"

    # Merging
    NOT_MERGEABLE = "not-mergeable"
    LOADED_WHOLE = "loaded-whole"
    UNTIED = "untied"
    ROUNDING = "rounding"
    TRAINED_QUANTIZED = "trained-quantized"

    # Exporting
    NOT_EXPORTABLE = "not-exportable"
    SERVE_WITH = "serve-with"


@dataclass(frozen=True)
class Finding:
    """One thing that is wrong or worth knowing. `message` gives the likely cause and what to do."""

    code: Code
    severity: Severity
    message: str
    file: str | None = None
    tensors: tuple[str, ...] = ()
    ranks: tuple[int, ...] = ()

    def __str__(self) -> str:
        where = f" on {name_ranks(self.ranks)}" if self.ranks else ""
        file = f" {printable(self.file)}:" if self.file else ""
        tensors = f" Tensors: {sample(self.tensors)}." if self.tensors else ""
        return f"[{self.code}{where}]{file} {printable(self.message)}{tensors}"

    def to_dict(self) -> dict[str, Any]:
        return {
            "code": self.code.value,
            "severity": self.severity.value,
            "message": self.message,
            "file": self.file,
            "tensors": list(self.tensors),
            "ranks": list(self.ranks),
        }

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> Finding:
        return cls(
            Code(fields["code"]),
            Severity(fields["severity"]),
            fields["message"],
            fields["file"],
            tuple(fields["tensors"]),
            tuple(fields["ranks"]),
        )


@dataclass(frozen=True)
class Report:
    """The outcome of a save, check or repair of `path`."""

    path: str
    findings: tuple[Finding, ...] = ()
    # From `verify`: one report for each checkpoint or adapter under `path`. `findings` has theirs too.
    parts: tuple[Report, ...] = ()
    # From `verify`: whether digests prove every tensor, and for a checkpoint whether it can be resumed.
    proven: bool = False
    resumable: bool | None = None

    @property
    def ok(self) -> bool:
        """True when no finding is an error."""
        return not errors_in(self.findings)


def error(code: Code, message: str, *, file: object = None, tensors: Iterable[str] = ()) -> Finding:
    return Finding(code, Severity.ERROR, message, None if file is None else str(file), tuple(tensors))


def warning(code: Code, message: str, *, file: object = None, tensors: Iterable[str] = ()) -> Finding:
    return Finding(code, Severity.WARNING, message, None if file is None else str(file), tuple(tensors))


def note(code: Code, message: str, *, file: object = None, tensors: Iterable[str] = ()) -> Finding:
    return Finding(code, Severity.INFO, message, None if file is None else str(file), tuple(tensors))


def errors_in(findings: Iterable[Finding]) -> list[Finding]:
    return [finding for finding in findings if finding.severity is Severity.ERROR]


def printable(text: str) -> str:
    """`text` with control characters spelled out, so that a name from a file cannot drive a terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def as_code(text: str) -> str:
    """Markdown that shows `text` as it is, whatever it holds."""
    text = printable(text).replace("<!--", "<! --")
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence}{text}{fence}" if len(fence) == 1 else f"{fence} {text} {fence}"


def sample(names: Sequence[str], shown: int = 4) -> str:
    more = f" and {len(names) - shown} more" if len(names) > shown else ""
    return ", ".join(printable(name) for name in names[:shown]) + more


def name_ranks(ranks: Sequence[int]) -> str:
    return f"rank{'s' if len(ranks) > 1 else ''} {sample([str(rank) for rank in ranks], 16)}"


def size_text(size: float) -> str:
    for unit, factor in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if size >= factor:
            return f"{size / factor:.1f} {unit}"
    return f"{size:.0f} bytes"
