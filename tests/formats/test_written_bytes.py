"""Each writer gives exactly the bytes in tests/fixtures/written, which are never regenerated."""

import dataclasses
import json
import os
import shutil
import socket
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import xxhash

from hf_safe_save import Finding
from hf_safe_save.findings import Code, Severity
from hf_safe_save.formats.adapter_config import config_text
from hf_safe_save.formats.digests import BaseRecord, DigestRecord, read_record
from hf_safe_save.formats.final_record import FinalRecord, parse_final_record, write_final_record
from hf_safe_save.formats.identity import Identity
from hf_safe_save.formats.metrics import Metrics
from hf_safe_save.formats.model_record import ModelRecord
from hf_safe_save.formats.optimizer_index import (
    File,
    Index,
    LossScale,
    Parameter,
    Schedule,
    encode,
    read_index,
    write_index,
)
from hf_safe_save.formats.safetensors import stage_weights, write_tensors
from hf_safe_save.formats.seal import (
    Seal,
    SealedAdapter,
    read_seal,
    write_seal,
)
from hf_safe_save.formats.tensors import TensorInfo
from hf_safe_save.formats.weights import open_tensors
from hf_safe_save.storage import locks
from hf_safe_save.storage.atomic import Transaction

ROOT = Path(__file__).parents[2]
WRITTEN = ROOT / "tests/fixtures/written"

# Nothing below is in sorted order, so that a writer which starts or stops sorting shows.
DATA = {"b.é": bytes(range(4)), "c": bytes(range(8)), "a": bytes(range(4, 10)), "empty": b""}
TENSORS = tuple(
    TensorInfo(name, dtype, shape, xxhash.xxh3_64_hexdigest(DATA[name]))
    for name, dtype, shape in [
        ("b.é", "BF16", (2,)),
        ("c", "F32", (1, 2)),
        ("a", "F16", (3,)),
        ("empty", "U8", (0,)),
    ]
)
CONFIG = {"r": 2, "rank_pattern": {"v": 4, "q": 8}, "peft_type": "LORA", "target_modules": ["é", "q"]}
FINDING = Finding(Code.BASE_DIFFERS, Severity.WARNING, 'A "changed" base, é.', "a/b", ("y", "x"), (3, 1))
RECORD = DigestRecord(
    TENSORS,
    CONFIG,
    "main",
    96,
    ("c", "a"),
    ("empty", "b.é"),
    BaseRecord(
        {"w": "1x1:AACAPw==", "n": "1:AAAAQA=="}, "BF16", "pissa", "0" * 16, {"theta": "1", "act": "silu"}
    ),
    (replace(FINDING, file=None, ranks=()),),
)
RECORD_V3 = replace(
    RECORD,
    base=replace(
        RECORD.base, initial_adapter=None, converted_from={"r": 1}, own_folder="base_model-0123abcd"
    ),
    model=ModelRecord(
        "LlamaForCausalLM",
        {"z": {"1": "é", "0": None}, "text_config.a": 0.5},
        ["z"],
        {"eos_token_id": [7, 2]},
        100,
        "bfloat16",
        "float32",
        "float16",
        {"quant_method": "bitsandbytes"},
        True,
        "style",
        ["style", "default"],
        ["style"],
    ),
)
SEAL = Seal(
    "complete",
    20,
    "run",
    3,
    2,
    "zero3",
    {"torch": "2.5.0", "peft": "0.14.0"},
    (SealedAdapter("default", ".", "1" * 16, "2" * 16), SealedAdapter("é", "é", "3" * 16, "3" * 16, True)),
    {"z.pt": 7, "a/b.pt": 0},
    {"checkpoint-40": "4" * 16},
    ("round_robin_gradients",),
    {"z.pt": "5" * 16, "a/b.pt": "6" * 16},
)
SEAL_V3 = dataclasses.replace(
    SEAL,
    parts={"trainer": (), "counter": ("a/b.pt",)},
    metrics=Metrics(float("inf"), {"eval_loss": 1.5}, 10, "checkpoint-10", 1.5),
    identity=Identity("second", "first", {"seed": "42"}),
    began=1_700_000_000_000,
)
FINAL = FinalRecord(10, "best", 20, True, {"é": "2" * 16, ".": "1" * 16})
FINAL_V2 = dataclasses.replace(
    FINAL, identity=SEAL_V3.identity, began=7, ended="early", max_steps=30, files=("é/a",)
)
INDEX = Index(
    20,
    "run",
    "fsdp2",
    2,
    16,
    "adam",
    [encode({"lr": 1e-4, "betas": (0.9, 0.999), "hook": print})],
    Schedule("LambdaLR", 20, encode({"last_epoch": 20, "best": float("inf")})),
    LossScale(65536.0, 7, 2),
    {"skipped_steps": 1, "global_steps": 20},
    [File("state-00001.safetensors", 100, "7" * 16)],
    {
        "q.é": Parameter((2, 3), 0, {"step": 20.0}, {"master": 0, "exp_avg": 0}, (".", "key")),
        "frozen": Parameter((), None, {}, {}, None),
    },
    5,
)
PLAIN_INDEX = replace(INDEX, scheduler=None, loss_scale=None, engine={}, steps_per_epoch=None)


def assert_written(name, data):
    assert data == (WRITTEN / name).read_bytes()


@pytest.mark.parametrize(
    ("name", "record"), [("digests", RECORD_V3), ("plain_digests", DigestRecord(TENSORS))]
)
def test_weights_with_their_digests(tmp_path, name, record):
    path = tmp_path / "weights.safetensors"
    with Transaction() as transaction:
        stage_weights(transaction, path, record, DATA)
        transaction.commit()
    assert_written(f"{name}_v3.safetensors", path.read_bytes())
    assert read_record(open_tensors(path).metadata, path).to_metadata() == record.to_metadata()


@pytest.mark.parametrize(("name", "record"), [("digests", RECORD), ("plain_digests", DigestRecord(TENSORS))])
def test_digests_of_version_2_read_as_they_were_written(name, record):
    path = WRITTEN / f"{name}.safetensors"
    assert read_record(open_tensors(path).metadata, path).to_metadata() == record.to_metadata()


def test_tensors_without_digests(tmp_path):
    path = tmp_path / "state.safetensors"
    size, digest = write_tensors(path, [tensor._replace(digest=None) for tensor in TENSORS], DATA)
    assert_written("optimizer_state.safetensors", path.read_bytes())
    assert (size, digest) == (path.stat().st_size, xxhash.xxh3_64_hexdigest(path.read_bytes()))


def test_an_adapters_config():
    assert_written("config.json", config_text(CONFIG))


def test_the_seal(tmp_path):
    write_seal(tmp_path, SEAL_V3)
    assert_written("seal_v3.json", (tmp_path / "safe_save.json").read_bytes())
    assert read_seal(tmp_path) == SEAL_V3
    (tmp_path / "safe_save.json").write_bytes((WRITTEN / "seal.json").read_bytes())
    assert read_seal(tmp_path) == SEAL


def test_the_final_record(tmp_path):
    write_final_record(tmp_path, FINAL_V2)
    assert_written("final_record_v2.json", (tmp_path / "safe_save_final.json").read_bytes())
    for name, record in (("final_record.json", FINAL), ("final_record_v2.json", FINAL_V2)):
        assert parse_final_record((WRITTEN / name).read_bytes(), name) == record


@pytest.mark.parametrize(("name", "index"), [("index", INDEX), ("plain_index", PLAIN_INDEX)])
def test_the_optimizer_index(tmp_path, name, index):
    write_index(tmp_path, index)
    assert_written(f"{name}.json", (tmp_path / "portable/index.json").read_bytes())
    assert read_index(tmp_path) == index


def test_the_lock_of_a_job(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "getpid", lambda: 1234)
    monkeypatch.setattr(socket, "gethostname", lambda: "node-7")
    locks.announce(tmp_path, "run")
    text = (tmp_path / "_safe_save_job.run").read_bytes()
    locks.withdraw("run")
    assert_written("lock.txt", text)


def test_a_finding():
    assert_written("finding.json", json.dumps(FINDING.to_dict()).encode())
    assert Finding.from_dict(json.loads((WRITTEN / "finding.json").read_text())) == FINDING


def test_the_report_of_the_command_line(tmp_path):
    shutil.copytree(ROOT / "tests/fixtures/checkpoint_v2", tmp_path / "run")
    (tmp_path / "run/checkpoint-2/optimizer.pt").write_bytes(b"damaged")
    command = [sys.executable, "-m", "hf_safe_save", "verify", "--json", "run"]
    done = subprocess.run(
        command, cwd=tmp_path, env={**os.environ, "PYTHONPATH": str(ROOT)}, capture_output=True
    )
    assert_written("report.json", done.stdout)
