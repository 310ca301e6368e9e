"""One word and one exit code for a report."""

from __future__ import annotations

from hf_safe_save.findings import Code, Report, Severity, errors_in

SOUND, DAMAGED, COULD_NOT_CHECK = 0, 1, 2

# These say nothing about whether the adapter is sound.
_NO_VERDICT = frozenset({Code.CANNOT_CHECK, Code.FORMAT_TOO_NEW, Code.OVER_LIMIT, Code.NOT_AN_ADAPTER})


def status_of(report: Report) -> str:
    if report.ok:
        return "sound"
    return "unchecked" if all(f.code in _NO_VERDICT for f in errors_in(report.findings)) else "damaged"


def count_warnings(report: Report) -> int:
    return sum(finding.severity is Severity.WARNING for finding in report.findings)


def exit_code(report: Report, *, strict: bool) -> int:
    if report.ok:
        return DAMAGED if strict and count_warnings(report) else SOUND
    return DAMAGED if status_of(report) == "damaged" else COULD_NOT_CHECK
