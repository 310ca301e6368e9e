"""safe_save_outputs.json."""

import json
from pathlib import Path

import pytest
import xxhash
from hypothesis import given, settings
from hypothesis import strategies as st

from hf_safe_save import SafeSaveError
from hf_safe_save.formats.outputs import PRECISIONS, Outputs, parse_outputs, read_outputs, write_outputs

FIXTURE = Path(__file__).parents[1] / "fixtures/outputs_v1"
WRITTEN = (FIXTURE / "safe_save_outputs.json").read_bytes()
RECORD = Outputs([[5, 6, 7, 8]], [[1, 2], [9]], [-0.5, -1.25, -3.0], [-0.75, -1.0, -4.5], "bfloat16", ("0f",))
QUICK = settings(max_examples=60, derandomize=True, database=None, deadline=None)
VALUES = st.lists(st.integers(-(10**6), 10**6).map(lambda n: n / 100), min_size=3, max_size=3)
JSON = st.recursive(
    st.none() | st.integers() | st.floats() | st.text(max_size=3), lambda inner: st.lists(inner, max_size=3)
)


def test_version_1(tmp_path):
    assert read_outputs(FIXTURE) == RECORD
    write_outputs(tmp_path, RECORD)
    assert (tmp_path / "safe_save_outputs.json").read_bytes() == WRITTEN


def test_a_copy_that_an_editor_has_saved():
    text = json.dumps(json.loads(WRITTEN), indent=4).replace("\n", "\r\n")
    assert parse_outputs(text.encode("utf-8-sig"), "file") == RECORD


def test_a_newer_version():
    with pytest.raises(SafeSaveError, match="format-too-new"):
        parse_outputs(b'{"format_version": 2}', "file")


@QUICK
@given(VALUES, VALUES, st.sampled_from(PRECISIONS), st.lists(st.text()).map(tuple))
def test_what_is_written_is_read(tmp_path_factory, trained, base, precision, adapters):
    record = Outputs(RECORD.rows, RECORD.tokens, trained, base, precision, adapters)
    write_outputs(folder := tmp_path_factory.getbasetemp(), record)
    assert read_outputs(folder) == record
    (folder / "safe_save_outputs.json").unlink()


@QUICK
@given(st.integers(0, len(WRITTEN) - 1), st.binary(max_size=2))
def test_damage_never_gives_another_record(at, other):
    try:
        assert parse_outputs(WRITTEN[:at] + other + WRITTEN[at + 1 :], "file") == RECORD
    except SafeSaveError as error:
        assert error.findings[0].code in ("cannot-check", "format-too-new")


@QUICK
@given(st.sampled_from(sorted(vars(RECORD))), JSON)
def test_any_field_under_a_right_digest_is_usable_or_refused(key, value):
    fields = {"format_version": 1, **vars(RECORD), key: value}
    fields["digest"] = xxhash.xxh3_64_hexdigest(json.dumps(fields, sort_keys=True).encode())
    try:
        record = parse_outputs(json.dumps(fields).encode(), "file")
    except SafeSaveError as error:
        assert "digest" not in str(error)
    else:
        assert len(record.trained) == len(record.base) > 0
        assert len(record.tokens) in (0, len(record.prompts))
