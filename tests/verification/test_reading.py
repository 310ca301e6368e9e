"""The readers agree with torch, keep to their limits, and give a report for any bytes."""

import io
import json
import os
import pickle
import random
import struct
import tracemalloc
import zipfile
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from hf_safe_save import SafeSaveError, repair, verify
from hf_safe_save.checks import adapter_config
from hf_safe_save.findings import Code
from hf_safe_save.formats import inert_pickle
from hf_safe_save.formats.tensors import FROM_TORCH, TensorInfo, scan
from hf_safe_save.formats.weights import open_tensors
from support import damage
from support.damage import CONFIG, PICKLED, Q0, WEIGHTS, codes

FLOATS = [name for name in FROM_TORCH if "float" in name and hasattr(torch, name)]


def raw(tensor):
    return tensor.detach().contiguous().reshape(-1).view(torch.uint8).numpy().tobytes()


@pytest.mark.parametrize("name", FLOATS)
def test_the_scan_agrees_with_torch_on_every_leading_pattern(name):
    dtype = getattr(torch, name)
    width = dtype.itemsize
    leads = range(256) if width == 1 else [*range(0x7B00, 0x8100, 4), *range(0xFB00, 0x10000, 4), 0, 1]
    for lead in leads:
        for low in (0, 1) if width > 2 else (0,):
            data = ((lead << max(0, 8 * width - 16)) | low).to_bytes(width, "little")
            value = torch.frombuffer(bytearray(data), dtype=dtype).double().item()
            found = scan(
                TensorInfo("t", FROM_TORCH[name], (3,)), [memoryview(bytes(width) + data + bytes(width))]
            )
            seen = (found.has_nan, found.has_positive_infinity, found.has_negative_infinity)
            assert seen == (value != value, value == torch.inf, value == -torch.inf), data
            if name != "float8_e8m0fnu":
                assert found.filled_rows == (range(0) if value == 0 else range(1, 2)), data


def test_a_large_tensor_is_scanned_to_its_end_in_little_memory(adapter):
    large = torch.zeros(4096, 4096, dtype=torch.bfloat16)
    large[-1, -1] = torch.nan
    save_file(damage.tensors_in(adapter) | {"base_model.model.lm_head.weight": large}, adapter / WEIGHTS)
    tracemalloc.start()
    try:
        assert codes(verify(adapter)) == {"not-finite"}
        assert tracemalloc.get_traced_memory()[1] < large.nbytes / 8
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("options", [{}, {"_use_new_zipfile_serialization": False}, {"pickle_protocol": 4}])
def test_pickles_are_read_as_torch_reads_them(tmp_path, options):
    whole = torch.randn(6, 8)
    marked = torch.nn.Parameter(whole.half())
    marked.ds_id = 3
    tensors = {
        "whole": whole, "transposed": whole.T, "window": whole[1:4, 2:7:2], "scalar": torch.tensor(3),
        "empty": torch.empty(0), "bf16": whole.bfloat16(), "expanded": whole[0].expand(3, 8),
        "flags": whole > 0, "parameter": torch.nn.Parameter(whole[2]), "with attributes": marked,
    }  # fmt: skip
    torch.save(tensors, tmp_path / PICKLED, **options)
    stored = open_tensors(tmp_path / PICKLED).tensors
    assert {k: (v.shape, bytes(v.read())) for k, v in stored.items()} == {
        k: (tuple(v.shape), raw(v) if v.numel() else b"") for k, v in tensors.items()
    }


class MakesAFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_nothing_in_a_pickle_is_run(adapter, tmp_path):
    damage.as_pickle(adapter, {"x": MakesAFolder(tmp_path / "ran")})
    assert codes(verify(adapter)) == {"pickle-refused"}
    assert not repair(adapter, tmp_path / "out").ok
    assert not (tmp_path / "ran").exists()


def write_archive(folder, data):
    (folder / WEIGHTS).unlink()
    with zipfile.ZipFile(folder / PICKLED, "w") as archive:
        archive.writestr("archive/data.pkl", data)


def write_header(folder, text):
    (folder / WEIGHTS).write_bytes(struct.pack("<Q", len(text)) + text)


PAST_A_LIMIT = {
    "deep header": lambda f: write_header(f, b'{"a":' + b"[" * 100_000 + b"]" * 100_000 + b"}"),
    "deep config": lambda f: (f / CONFIG).write_text('{"a":' * 40 + "1" + "}" * 40),
    "large config": lambda f: os.truncate(f / CONFIG, 20_000_000),
    "deep pickle": lambda f: write_archive(f, b"\x80\x02}N" + b"\x85" * 200_000 + b"Ns."),
    "expanded view": lambda f: damage.as_pickle(f, {"x": torch.zeros(1).expand(2**20, 2**20)}),
    "slow pattern": lambda f: damage.edit_config(f, rank_pattern={r"(.|.|..)*(.|.)*(.|..)*\1\2\3!": 2}),
}


@pytest.mark.parametrize("name", PAST_A_LIMIT)
def test_limits(adapter, name, monkeypatch):
    monkeypatch.setattr(adapter_config, "MAX_PATTERN_SECONDS", 0 if name == "slow pattern" else 5)
    PAST_A_LIMIT[name](adapter)
    assert codes(verify(adapter)) == {"over-limit"}


@pytest.mark.parametrize("limit", ["MAX_BYTES", "MAX_OPERATIONS"])
def test_limits_of_a_pickles_size(adapter, limit, monkeypatch):
    damage.as_pickle(adapter)
    monkeypatch.setattr(inert_pickle, limit, 100)
    assert codes(verify(adapter)) == {"over-limit"}


def test_a_pipe_is_not_opened(adapter):
    for name in (WEIGHTS, CONFIG):
        (adapter / name).unlink()
        os.mkfifo(adapter / name)
    assert codes(verify(adapter)) == {"weights-missing", "config-missing"}


def mutate(data, generator, reach):
    data = bytearray(data)
    for _ in range(generator.choice([1, 1, 2, 8])):
        at = generator.randrange(min(len(data), reach) or 1)
        kind = generator.randrange(5)
        if kind < 3:
            data[at : at + 1] = bytes([generator.choice([generator.randrange(256), *b'0179.-"e'])])
        elif kind == 3:
            data[at : at + generator.randrange(9)] = generator.randbytes(generator.randrange(9))
        else:
            del data[at:]
    return bytes(data)


def check_both_commands(folder, output):
    report = verify(folder, server="vllm")
    json.dumps([finding.to_dict() for finding in report.findings])
    repaired = repair(folder, output)
    assert output.exists() == repaired.ok
    assert not repaired.ok or verify(output).ok
    return report


@pytest.mark.parametrize("kind", ["stock", "digests", "archive", "pickle", "legacy", "config", "seal"])
def test_mutated_files_give_a_report(adapter, tmp_path, kind):
    values = {name: raw(tensor) for name, tensor in damage.tensors_in(adapter).items()}
    if kind in ("digests", "seal"):
        damage.add_seal(adapter, damage.add_digests(adapter))
    if kind in ("archive", "pickle", "legacy"):
        damage.as_pickle(adapter, _use_new_zipfile_serialization=kind != "legacy")
    name = {"stock": WEIGHTS, "digests": WEIGHTS, "config": CONFIG, "seal": "safe_save.json"}.get(
        kind, PICKLED
    )
    good, generator, damaged = (adapter / name).read_bytes(), random.Random(kind), 0
    for trial in range(int(os.environ.get("MUTATIONS", 100))):
        if kind == "pickle":
            # With the archive's checksums right, so that the pickle itself is read.
            with zipfile.ZipFile(io.BytesIO(good)) as old, zipfile.ZipFile(adapter / name, "w") as new:
                for member in old.namelist():
                    data = old.read(member)
                    new.writestr(member, mutate(data, generator, len(data)) if "pkl" in member else data)
        else:
            reach = len(good) if kind == "archive" or trial % 4 == 0 else 2500
            (adapter / name).write_bytes(mutate(good, generator, reach))
        report = check_both_commands(adapter, tmp_path / f"out{trial}")
        damaged += not report.ok
        if report.proven and kind == "digests":
            assert {k: bytes(v.read()) for k, v in open_tensors(adapter / name).tensors.items()} == values
    assert damaged > 20


ODD_VALUES = [
    None,
    True,
    -1,
    0,
    1.5,
    10**30,
    "",
    "(",
    "x",
    [],
    [None, 1],
    [[]],
    {},
    {"(": "x"},
    {"q_proj": 0},
]


def test_fields_of_any_type_give_a_report(adapter, tmp_path):
    good, generator = json.loads((adapter / CONFIG).read_text()), random.Random(0)
    methods = ["LORA", "LORA", "ADALORA", "PROMPT_TUNING", "VERA", "IA3"]
    for trial in range(int(os.environ.get("MUTATIONS", 150))):
        changed = {key: generator.choice(ODD_VALUES) for key in generator.sample(sorted(good), 5)}
        (adapter / CONFIG).write_text(json.dumps({**good, "peft_type": generator.choice(methods), **changed}))
        check_both_commands(adapter, tmp_path / f"out{trial}")


def test_any_names_and_shapes_give_a_report(adapter, tmp_path):
    words = [
        *f"{Q0}.lora_A.lora_B.weight.default.module.modules_to_save.prompt_encoder".split("."),
        "",
        "\x1b",
    ]
    shapes, generator = [(), (0,), (4,), (0, 4), (4, 0), (4, 32), (32, 4), (4, 2, 1, 1)], random.Random(0)
    good = damage.tensors_in(adapter)
    for trial in range(int(os.environ.get("MUTATIONS", 150))):
        names = [".".join(generator.choices(words, k=generator.randrange(1, 6))) for _ in range(2)]
        names += generator.sample(sorted(good), 2)
        save_file(good | {name: torch.ones(generator.choice(shapes)) for name in names}, adapter / WEIGHTS)
        check_both_commands(adapter, tmp_path / f"out{trial}")


def test_the_pickle_reader_returns_plain_data():
    value = {"a": [1, 2.5, None, (True, b"x")], 3: {"b": 10**30}}
    for protocol in (3, 4, 5):
        assert inert_pickle.load(io.BytesIO(pickle.dumps(value, protocol)), None) == value


@pytest.mark.parametrize("path", [None, "", 3, "a\0b"])
def test_a_wrong_argument_raises(path):
    with pytest.raises(SafeSaveError, match="must be a path"):
        verify(path)


def test_every_code_is_documented():
    docs = Path(__file__).parents[2] / "docs/reference"
    rows = [
        line.split("`")[1]
        for line in (docs / "findings.md").read_text().splitlines()
        if line.startswith("| `")
    ]
    assert sorted(rows) == sorted(code.value for code in Code)
