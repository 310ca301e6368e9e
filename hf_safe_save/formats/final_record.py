"""The final adapter's record, safe_save_final.json: which run and step it holds, and how training ended."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, get_args

from hf_safe_save.errors import fail
from hf_safe_save.findings import Code
from hf_safe_save.formats import bounded_json
from hf_safe_save.formats.identity import Identity
from hf_safe_save.formats.seal import as_json_file, checked_inside
from hf_safe_save.storage import atomic, names

VERSION = 2

# "early": a callback stopped it at an evaluation, as early stopping does. "interrupted": one stopped it at
# another moment, as a time limit does, or it is not known why it ended.
Ended = Literal["last_step", "early", "interrupted"]
# "modified": the script changed the weights of that step, by averaging or casting them for instance.
Holds = Literal["last", "best", "modified"]


@dataclass(frozen=True)
class FinalRecord:
    step: int
    holds: Holds
    last_step: int
    # False if the Trainer's `save_model` failed, and what it would have added is missing.
    complete: bool
    # The digest of each adapter, by its folder. A later save into the same folder shows as a mismatch.
    adapters: dict[str, str]
    # The rest is from version 2. `identity` and `began` are as in the seal.
    identity: Identity = field(default_factory=Identity)
    began: int = 0
    ended: Ended = "interrupted"
    max_steps: int = 0
    # Those that the save wrote, beside this record.
    files: tuple[str, ...] = ()

    def is_the_end_of(self, step: int, max_steps: int) -> bool:
        """Whether a job that is at `step`, and is to train for `max_steps`, has nothing left to do."""
        has_come_far_enough = self.ended == "last_step" and max_steps <= self.max_steps
        return step <= self.last_step and (self.ended == "early" or has_come_far_enough)


def parse_final_record(data: bytes, file: object) -> FinalRecord:
    """`file` is named in errors."""
    try:
        fields = bounded_json.parse(data.removeprefix(b"\xef\xbb\xbf"), file)
        if (version := fields["format_version"]) > VERSION:
            message = f"The record has format version {version}. Upgrade hf_safe_save to read it."
            raise fail(Code.FORMAT_TOO_NEW, message, file=file)
        if fields["holds"] not in get_args(Holds):
            raise ValueError("unknown value of `holds`")
        if (ended := fields.get("ended", "interrupted")) not in get_args(Ended):
            raise ValueError("unknown value of `ended`")
        return FinalRecord(
            step=int(fields["step"]),
            holds=fields["holds"],
            last_step=int(fields["last_step"]),
            complete=bool(fields["complete"]),
            adapters={checked_inside(folder): str(digest) for folder, digest in fields["adapters"].items()},
            identity=Identity.from_fields(fields.get("identity")),
            began=int(fields.get("began", 0)),
            ended=ended,
            max_steps=int(fields.get("max_steps", 0)),
            files=tuple(map(checked_inside, fields.get("files", ()))),
        )
    except (ValueError, TypeError, KeyError, AttributeError, OverflowError) as error:
        message = f"The record is unreadable ({type(error).__name__}: {str(error)[:200]})."
        raise fail(Code.SEAL_UNREADABLE, message, file=file) from None


def write_final_record(folder: Path, record: FinalRecord, temporaries: Path | None = None) -> None:
    fields = {
        "format_version": VERSION,
        "step": record.step,
        "holds": record.holds,
        "last_step": record.last_step,
        "complete": record.complete,
        "adapters": record.adapters,
        "identity": record.identity.to_fields(),
        "began": record.began,
        "ended": record.ended,
        "max_steps": record.max_steps,
        "files": record.files,
    }
    atomic.write_bytes(folder / names.FINAL_RECORD, as_json_file(fields), temporaries)
