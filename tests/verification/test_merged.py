"""`verify` on a folder that `merge` wrote, and the record by which it does so."""

import json
import os
import random
import shutil
from pathlib import Path

import pytest

from hf_safe_save import SafeSaveError, verify
from hf_safe_save.findings import Code, Finding, Severity
from hf_safe_save.formats.merge_record import MergeRecord, read_merge_record, write_merge_record

FIXTURE = Path(__file__).parents[1] / "fixtures/merged_v1"
RECORD, WEIGHTS = "safe_save_merged.json", "model.safetensors"


@pytest.fixture
def merged(tmp_path):
    return shutil.copytree(FIXTURE, tmp_path / "merged")


def said(folder):
    return [(f.code.value, f.severity.value) for f in verify(folder).findings if f.code is not Code.UNPROVEN]


@pytest.mark.parametrize(("version", "others"), [(1, 0), (2, 1)])
def test_each_version_is_read_and_written_as_it_was(tmp_path, version, others):
    fixture = FIXTURE.with_name(f"merged_v{version}")
    assert len(read_merge_record(fixture).other_adapters) == others
    report = verify(fixture)
    assert (report.ok, report.proven, [f.code.value for f in report.findings]) == (True, True, ["unproven"])
    write_merge_record(tmp_path, read_merge_record(fixture))
    assert (tmp_path / RECORD).read_bytes() == (fixture / RECORD).read_bytes()


def test_it_is_found_below_a_folder(merged):
    assert [(part.path, part.proven) for part in verify(merged.parent).parts] == [(str(merged), True)]


@pytest.mark.parametrize("name", [WEIGHTS, RECORD])
def test_any_flipped_bit_is_an_error(merged, name):
    original, draw = (merged / name).read_bytes(), random.Random(0)
    for _ in range(100):
        data = bytearray(original)
        data[draw.randrange(len(data))] ^= 1 << draw.randrange(8)
        (merged / name).write_bytes(data)
        report = verify(merged)
        assert (report.ok, report.proven) == (False, False)


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda folder: os.truncate(folder / WEIGHTS, 1500), [("file-truncated", "error")]),
        (lambda folder: (folder / WEIGHTS).unlink(), [("weights-missing", "error")]),
        (lambda folder: (folder / "config.json").unlink(), [("config-missing", "error")]),
        (lambda folder: (folder / "config.json").write_text("{}"), [("file-changed", "warning")]),
        (lambda folder: (folder / "generation_config.json").unlink(), [("file-changed", "warning")]),
        (lambda folder: (folder / "README.md").write_text("A model card."), []),
        (lambda folder: (folder / RECORD).unlink(), [("not-an-adapter", "error")]),
        (lambda folder: (folder / RECORD).write_text('{"format_version": 3}'), [("format-too-new", "error")]),
    ],
)
def test_changes(merged, change, expected):
    change(merged)
    assert said(merged) == expected


def test_a_record_saved_on_windows(merged):
    text = json.dumps(json.loads((merged / RECORD).read_text()), indent=4)
    (merged / RECORD).write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert verify(merged).proven


def test_weights_that_transformers_would_load_instead(merged):
    write_merge_record(merged, MergeRecord({}, "0" * 16))
    assert said(merged) == [("digest-mismatch", "error")]


def test_records_come_back_as_they_were_written(tmp_path):
    draw = random.Random(0)

    def text():
        return "f" + "".join(draw.choices('aZ9 ."é字', k=draw.randrange(9)))

    for _ in range(20):
        files = {f"{text()}/{text()}": (draw.randrange(2**40), text()) for _ in range(draw.randrange(4))}
        others = tuple(text() for _ in range(draw.randrange(3)))
        caveat = Finding(draw.choice(list(Code)), Severity.WARNING, text(), str(tmp_path))
        write_merge_record(tmp_path, record := MergeRecord(files, text(), (caveat,), others))
        assert read_merge_record(tmp_path) == record


@pytest.mark.parametrize("name", ["../other", "/other", "a/../../other"])
def test_a_path_that_leads_outside_is_refused(tmp_path, name):
    write_merge_record(tmp_path, MergeRecord({name: (1, "0" * 16)}, "0" * 16))
    with pytest.raises(SafeSaveError, match="digests-unreadable"):
        read_merge_record(tmp_path)
