"""The seal, and the checksums that stand in where it has no digest."""

import io
import json
import shutil
import zipfile
from pathlib import Path

import pytest
import torch
import xxhash
from hypothesis import given, settings
from hypothesis import strategies as st

from hf_safe_save import SafeSaveError, latest_checkpoint, verify
from hf_safe_save.formats.identity import Identity
from hf_safe_save.formats.keep import Keep
from hf_safe_save.formats.metrics import Metrics
from hf_safe_save.formats.seal import Seal, SealedAdapter, read_seal, write_seal
from hf_safe_save.formats.torch_archive import fails_checksums

CHECKPOINT = Path(__file__).parents[1] / "fixtures/checkpoint_v2/checkpoint-2"
QUICK = settings(max_examples=40, derandomize=True, database=None, deadline=None)

TEXT = st.text('ab é\n"', max_size=5)
PATHS = st.lists(st.text("ab é_", min_size=1, max_size=4), min_size=1, max_size=3).map("/".join)
COUNTS = st.integers(1, 2**63)
NUMBERS = st.floats(allow_nan=False)
SEALS = st.builds(
    Seal,
    st.sampled_from(["writing", "saved", "complete"]),
    *(COUNTS, TEXT, COUNTS, COUNTS, TEXT, st.dictionaries(TEXT, TEXT)),
    st.lists(st.builds(SealedAdapter, TEXT, PATHS, TEXT, TEXT, st.booleans())).map(tuple),
    st.dictionaries(PATHS, COUNTS),
    st.dictionaries(TEXT, TEXT),
    st.lists(TEXT).map(tuple),
    st.dictionaries(PATHS, TEXT),
    st.dictionaries(TEXT, st.lists(PATHS).map(tuple)),
    st.none()
    | st.builds(Metrics, NUMBERS, st.dictionaries(TEXT, NUMBERS), COUNTS, st.none() | TEXT, NUMBERS),
    st.builds(Identity, TEXT, st.none() | TEXT, st.dictionaries(TEXT, TEXT)),
    COUNTS,
    st.builds(Keep, *[st.none() | COUNTS] * 3, TEXT, st.booleans()),
    st.booleans(),
    st.lists(PATHS).map(tuple),
    *[st.booleans()] * 2,
)
JSON = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.sampled_from(["", "..", "/a", "optimizer.pt"]),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(
            st.sampled_from(["", "../a", "latest", "optimizer.pt", "x" * 300]), inner, max_size=2
        )
    ),
    max_leaves=4,
)


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("scratch")


def fresh_copy(scratch):
    shutil.rmtree(scratch / "run", ignore_errors=True)
    return shutil.copytree(CHECKPOINT, scratch / "run/checkpoint-2")


def test_the_fixture_has_the_digest_of_every_file():
    files = {path.name: path.read_bytes() for path in CHECKPOINT.iterdir()}
    fields = json.loads(files.pop("safe_save.json"))
    assert (fields["format_version"], "optimizer.pt" in files) == (2, True)
    assert read_seal(CHECKPOINT).digests == {name: xxhash.xxh3_64_hexdigest(b) for name, b in files.items()}
    report = verify(CHECKPOINT)
    assert (report.findings, report.proven, report.resumable) == ((), True, True)


@QUICK
@given(SEALS)
def test_a_seal_reads_back_as_it_was_written(scratch, seal):
    write_seal(scratch, seal)
    assert read_seal(scratch) == seal


@settings(QUICK, max_examples=150)
@given(
    st.sampled_from(
        [
            *sorted(json.loads((CHECKPOINT / "safe_save.json").read_text())),
            "parts",
            "metrics",
            "identity",
            "began",
        ]
    ),
    JSON,
)
def test_whatever_a_field_holds_verify_and_latest_agree(scratch, field, value):
    copy = fresh_copy(scratch)
    fields = json.loads((copy / "safe_save.json").read_text())
    (copy / "safe_save.json").write_text(json.dumps({**fields, field: value}))
    assert verify(copy).resumable == (latest_checkpoint(copy.parent) == str(copy))
    try:
        seal = read_seal(copy)
    except SafeSaveError:
        assert not verify(copy).ok
    else:
        assert not seal or not any(name.startswith(("/", "..")) for name in (*seal.files, *seal.digests))


@QUICK
@given(st.sampled_from(["optimizer.pt", "scheduler.pt"]), st.integers(0, 10**6))
def test_any_flipped_bit_in_what_resuming_reads_is_found(scratch, name, bit):
    copy = fresh_copy(scratch)
    data = bytearray((copy / name).read_bytes())
    data[bit // 8 % len(data)] ^= 1 << bit % 8
    (copy / name).write_bytes(data)
    report = verify(copy)
    assert (report.ok, report.resumable, latest_checkpoint(copy.parent)) == (True, False, None)


def archives(count):
    """As torch.distributed.checkpoint writes them, back to back, and where each tensor's bytes lie."""
    data, spans = b"", []
    for index in range(count):
        tensor, buffer = torch.arange(50) + 1000 * index, io.BytesIO()
        torch.save(tensor, buffer)
        start = len(data) + buffer.getvalue().index(tensor.numpy().tobytes())
        data, spans = data + buffer.getvalue(), [*spans, range(start, start + 400)]
    return bytearray(data), spans


@settings(QUICK, max_examples=200)
@given(st.integers(1, 3), st.integers(0, 10**6))
def test_checksums_find_a_flipped_bit_in_any_tensor_and_never_raise(scratch, count, bit):
    (data, spans), path = archives(count), scratch / "shard"
    path.write_bytes(data)
    assert not fails_checksums(path)
    position = bit // 8 % len(data)
    data[position] ^= 1 << bit % 8
    path.write_bytes(data)
    assert fails_checksums(path) or not any(position in span for span in spans)


@pytest.mark.skipif(
    not hasattr(torch.serialization, "set_crc32_options"), reason="torch always computes them"
)
def test_archives_without_checksums_or_recompressed_pass(tmp_path):
    torch.serialization.set_crc32_options(False)
    try:
        torch.save(torch.ones(9), tmp_path / "none.pt")
    finally:
        torch.serialization.set_crc32_options(True)
    with (
        zipfile.ZipFile(CHECKPOINT / "optimizer.pt") as old,
        zipfile.ZipFile(tmp_path / "deflated.pt", "w", zipfile.ZIP_DEFLATED) as new,
    ):
        for name in old.namelist():
            new.writestr(name, old.read(name))
    assert not any(map(fails_checksums, tmp_path.iterdir()))
