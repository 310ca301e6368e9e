"""What `list` shows. Its columns are padded by hand, as `rich` takes seconds for thousands of rows."""

from __future__ import annotations

import json
from datetime import datetime, timezone
from typing import Any

from hf_safe_save.cli.render import SCHEMA_VERSION
from hf_safe_save.findings import printable, size_text
from hf_safe_save.formats.metrics import for_json
from hf_safe_save.verification.listing import Final, Listing, Row

_HOLDS = {"last": "the last", "best": "the best", "modified": "which the script then changed"}


def print_table(listing: Listing) -> None:
    _print_run(listing)
    for other in listing.others:
        print(f"\nAnother run, in {printable(other.path)}:")
        _print_run(other)
    is_read = any(run.tensors_read for run in (listing, *listing.others))
    read = "Only the tensors of suspect files were read" if is_read else "No tensors were read"
    print(f"{read}. `hf-safe-save verify` checks them all.")


def print_json(listing: Listing) -> None:
    document = {"schema_version": SCHEMA_VERSION, "command": "list", **_run_as_dict(listing)}
    print(json.dumps(document | {"other_runs": list(map(_run_as_dict, listing.others))}, indent=2))


def _print_run(listing: Listing) -> None:
    if listing.rows:
        metric = listing.metric
        head = ["checkpoint", "step", "state", "size", "time", "loss", printable(metric or "evaluation"), ""]
        table = [head, *(_cells(row, metric) for row in listing.rows)]
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        print("\n".join("  ".join(map(str.ljust, cells, widths)).rstrip() for cells in table), end="\n\n")
        if not any(row.is_resumed for row in listing.rows):
            has_others = any(row.verdict.state == "accelerate" for row in listing.rows)
            print(f"No checkpoint can be resumed{' by a Trainer' if has_others else ''}.")
    else:
        print(f"{printable(listing.path)} has no checkpoints.")
    if listing.final:
        print(printable(_sentence(listing.final)))


def _run_as_dict(listing: Listing) -> dict[str, Any]:
    final, record = listing.final, listing.final.record if listing.final else None
    return {
        "path": listing.path,
        "tensors_read": listing.tensors_read,
        "metric": listing.metric,
        "checkpoints": [_as_dict(row) for row in listing.rows],
        "final_adapter": final
        and {
            "folder": final.folder,
            "step": record and record.step,
            "holds": record and record.holds,
            "reason": final.reason or None,
        },
    }


def _cells(row: Row, metric: str | None) -> list[str]:
    value = row.metrics.evaluation.get(metric or "")
    when = (
        ""
        if value is None or row.metrics.evaluated_step == row.step
        else f" (step {row.metrics.evaluated_step})"
    )
    marks = [mark for mark, is_set in (("best", row.is_best), ("resume", row.is_resumed)) if is_set]
    if kept_by := [why for why in row.kept_by if why != "best"]:
        marks.append(f"kept by {' and '.join(kept_by)}")
    reason = row.verdict.obstacle or row.verdict.doubt
    time = _time(row)
    return [
        printable(row.folder),
        str(row.step),
        row.verdict.state,
        size_text(row.size),
        time.astimezone().strftime("%Y-%m-%d %H:%M") if time else "-",
        "-" if row.metrics.loss is None else f"{row.metrics.loss:.4g}",
        "-" if value is None else f"{value:.4g}{when}",
        ", ".join(marks + ([printable(reason)] if reason else [])),
    ]


def _sentence(final: Final) -> str:
    if final.record is None:
        return f"{final.folder}/ is of an unknown step: {final.reason}."
    return f"{final.folder}/ holds step {final.record.step}, {_HOLDS[final.record.holds]}."


def _as_dict(row: Row) -> dict[str, Any]:
    time = _time(row)
    return {
        "folder": row.folder,
        "step": row.step,
        "state": row.verdict.state,
        "reason": row.verdict.obstacle or row.verdict.doubt or None,
        "size": row.size,
        "time": time and time.isoformat(timespec="seconds"),
        "loss": for_json(row.metrics.loss),
        "evaluation": {name: for_json(value) for name, value in row.metrics.evaluation.items()},
        "evaluated_step": row.metrics.evaluated_step,
        "best": row.is_best,
        "resume": row.is_resumed,
        "kept_by": list(row.kept_by),
    }


def _time(row: Row) -> datetime | None:
    return None if row.time is None else datetime.fromtimestamp(row.time, timezone.utc)
