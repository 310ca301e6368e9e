"""The one exception that this package raises on purpose."""

from __future__ import annotations

from collections.abc import Iterable

from hf_safe_save.findings import Code, Finding, error


class SafeSaveError(RuntimeError):
    """A save, check or repair that could not keep its promise. `findings` says why."""

    def __init__(self, message: str, findings: Iterable[Finding] = ()) -> None:
        super().__init__(message)
        self.findings = tuple(findings)


def failure(*findings: Finding) -> SafeSaveError:
    """The error for these findings, one paragraph each."""
    return SafeSaveError("\n".join(str(finding) for finding in findings), findings)


def fail(code: Code, message: str, *, file: object = None, tensors: Iterable[str] = ()) -> SafeSaveError:
    """The error for a single finding."""
    return failure(error(code, message, file=file, tensors=tensors))
