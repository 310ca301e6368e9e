"""What the commands show: a report as a table on a terminal, as plain lines in a pipe, or as JSON.

`rich` is imported only for a terminal, because a script's call should not wait for it.
"""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import takewhile
from typing import Any

from hf_safe_save.findings import Code, Finding, Report, Severity, errors_in, printable, sample

SCHEMA_VERSION = 1
# Less is read too quickly for a progress bar to be of use.
SMALLEST_BYTES = 200_000_000

# These say nothing about whether the adapter is sound.
_NO_VERDICT = frozenset(
    {Code.CANNOT_CHECK, Code.FORMAT_TOO_NEW, Code.OVER_LIMIT, Code.NOT_AN_ADAPTER, Code.STORAGE_FAILED}
    | {Code.EFFECT_TOO_SMALL}
)
_STYLES = {
    "sound": "green", "damaged": "bold red", "unchecked": "yellow",
    Severity.ERROR.value: "bold red", Severity.WARNING.value: "yellow", Severity.INFO.value: "dim",
}  # fmt: skip


def status_of(report: Report) -> str:
    if report.ok:
        return "sound"
    return "unchecked" if all(f.code in _NO_VERDICT for f in errors_in(report.findings)) else "damaged"


def count_warnings(report: Report) -> int:
    return sum(finding.severity is Severity.WARNING for finding in report.findings)


def print_json(command: str, reports: Sequence[Report], exit_code: int) -> None:
    document = {
        "schema_version": SCHEMA_VERSION,
        "command": command,
        "exit_code": exit_code,
        "ok": all(report.ok for report in reports),
        "reports": [_as_dict(report) for report in reports],
    }
    print(json.dumps(document, indent=2))


def print_verified(reports: Sequence[Report]) -> None:
    for report in reports:
        rows = report.parts or (report,)
        if sys.stdout.isatty():
            _print_table(report, rows)
        else:
            for row in rows:
                facts = [status_of(row), *_facts(row)]
                print(f"{printable(row.path)}: {', '.join(facts)}")
        _print_findings(report.findings)


def print_repaired(report: Report) -> None:
    _print_findings(report.findings)
    path = printable(report.path)
    print(f"Rebuilt and verified: {path}" if report.ok else f"Not repaired, and nothing was written: {path}")


def print_merged(report: Report) -> None:
    _print_findings(report.findings)
    if report.proven:
        print(
            "The adapter matches its digests, and samples of the base match the one that it was trained on."
        )
    done = "Merged" if report.proven else "Merged, but unproven"
    print(f"{done if report.ok else 'Not merged, and nothing was written'}: {printable(report.path)}")


def print_exported(report: Report) -> None:
    commands = [finding for finding in report.findings if finding.code is Code.SERVE_WITH]
    _print_findings(finding for finding in report.findings if finding not in commands)
    done = "Exported" if report.proven else "Exported, but unproven"
    print(f"{done if report.ok else 'Not exported, and nothing was written'}: {printable(report.path)}")
    if commands:
        print("To serve it, run these. `verify --url` needs the server to be up.")
    for command in commands:
        print(f"  {printable(command.message)}")


def _as_dict(report: Report) -> dict[str, Any]:
    return {
        "path": report.path,
        "ok": report.ok,
        "status": status_of(report),
        "proven": report.proven,
        "resumable": report.resumable,
        "findings": [finding.to_dict() for finding in report.findings],
        "parts": [_as_dict(part) for part in report.parts],
    }


def _facts(row: Report) -> Iterable[str]:
    if row.ok:
        yield "proven by digests" if row.proven else "no digests"
    if row.resumable is not None:
        yield "resumable" if row.resumable else "not resumable"
    if count := count_warnings(row):
        yield f"{count} warning{'s' if count > 1 else ''}"


def _print_table(report: Report, rows: Sequence[Report]) -> None:
    from rich.box import SIMPLE_HEAD
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table("Path", "Adapter", "Digests", "Resumable", "Findings", box=SIMPLE_HEAD)
    for column in table.columns:
        column.overflow = "fold"
    for row in rows:
        inside = os.path.relpath(row.path, os.path.expanduser(report.path))
        codes = dict.fromkeys(f.code.value for f in row.findings if f.severity is not Severity.INFO)
        # As Text, so that brackets in a name are not read as markup.
        table.add_row(
            Text(printable(row.path if inside == "." else inside)),
            Text(status_of(row), _STYLES[status_of(row)]),
            "match" if row.proven else "none" if row.ok else "",
            {True: "yes", False: "no", None: ""}[row.resumable],
            Text(", ".join(codes)),
        )
    Console().print(table)


def _once_each(findings: Iterable[Finding]) -> Iterator[Finding]:
    """Those that differ only in their file become one, about a path such as `run/{a,b}/file`."""
    alike: dict[Finding, dict[str, None]] = {}
    for finding in findings:
        # One without a file stays apart, or nothing would show that it is there.
        alike.setdefault(replace(finding, file=finding.file and "*"), {})[finding.file or ""] = None
    for finding, files in alike.items():
        yield replace(finding, file=_in_braces(list(files)) or None)


def _in_braces(files: list[str]) -> str:
    if len(files) == 1:
        return files[0]
    # Not with Path, which would take a slash out of a URL.
    paths = [file.split(os.sep) for file in files]
    start = _common_start(paths)
    rests = [path[len(start) :] for path in paths]
    end = _common_start([rest[::-1] for rest in rests])[::-1]
    middles = ",".join(os.sep.join(rest[: len(rest) - len(end)]) or "." for rest in rests)
    return os.sep.join([*start, f"{{{middles}}}", *end])


def _common_start(paths: list[list[str]]) -> list[str]:
    return [names[0] for names in takewhile(lambda names: len(set(names)) == 1, zip(*paths, strict=False))]


def _print_findings(findings: Iterable[Finding]) -> None:
    findings = _once_each(findings)
    if not sys.stdout.isatty():
        for finding in findings:
            print(f"{finding.severity} {finding}")
        return
    from rich.console import Console
    from rich.padding import Padding
    from rich.text import Text

    console = Console()
    for finding in findings:
        label = Text(f"{finding.severity} {finding.code}", _STYLES[finding.severity.value])
        console.print(Text.assemble(label, "  ", printable(finding.file or "")), soft_wrap=True)
        message, found, command = printable(finding.message).rpartition(" hf-safe-save ")
        console.print(Padding(Text(message if found else command), (0, 0, 0, 2), expand=False))
        if found:
            # On one line, so that it can be copied.
            console.print(Text(f"    hf-safe-save {command}", "bold"), soft_wrap=True)
        if finding.tensors:
            console.print(Text(f"  Tensors: {sample(finding.tensors, 2)}", "dim"), soft_wrap=True)
        console.print()


@contextmanager
def progress_bar(description: str) -> Iterator[Callable[[int], Callable[[int], object] | None]]:
    """Gives a function that starts a bar for so many bytes, in place of the last."""
    with ExitStack() as shown:

        def begin(total: int) -> Callable[[int], object] | None:
            shown.close()
            if total < SMALLEST_BYTES or not sys.stderr.isatty():
                return None
            from rich.console import Console
            from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn

            columns = (description, BarColumn(), DownloadColumn(), TimeRemainingColumn())
            bar = Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False)
            task = bar.add_task(description, total=total)
            shown.enter_context(bar)
            return lambda count: bar.advance(task, count)

        yield begin
