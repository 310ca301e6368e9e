"""What a release stored opens in every later one. The fixtures are never regenerated."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import xxhash
from safetensors import safe_open

from hf_safe_save import SafeSaveError, latest_checkpoint, verify
from hf_safe_save.distributed import host_memory
from hf_safe_save.formats.digests import read_record
from hf_safe_save.formats.seal import read_seal

RUN = Path(__file__).parents[1] / "fixtures/checkpoint_v1"
CHECKPOINT = RUN / "checkpoint-2"


def test_version_1_of_the_digests():
    with safe_open(CHECKPOINT / "adapter_model.safetensors", "np") as file:
        record = read_record(file.metadata(), None)
        assert file.metadata()["format"] == "pt"
        digests = {key: xxhash.xxh3_64_hexdigest(file.get_tensor(key).tobytes()) for key in file.keys()}  # noqa: SIM118
    assert {tensor.name: tensor.digest for tensor in record.tensors} == digests
    assert (record.config["r"], record.config["lora_alpha"], record.base_vocabulary) == (1, 8, 96)
    assert record.base_tensors == ("base_model.model.model.norm.weight",)


def test_version_1_of_the_seal():
    seal = read_seal(CHECKPOINT)
    assert (seal.state, seal.step, seal.sequence, seal.world_size, seal.backend) == (
        "complete",
        2,
        1,
        1,
        "single",
    )
    assert seal.files == {
        p.name: p.stat().st_size for p in CHECKPOINT.iterdir() if p.name != "safe_save.json"
    }
    assert verify(CHECKPOINT).ok
    assert latest_checkpoint(RUN) == str(CHECKPOINT)


def test_a_later_format_is_refused_by_name(tmp_path):
    copy = shutil.copytree(CHECKPOINT, tmp_path / "checkpoint-2")
    (copy / "safe_save.json").write_text(json.dumps({"format_version": 4}))
    with pytest.raises(SafeSaveError, match="format-too-new"):
        read_seal(copy)
    with pytest.raises(SafeSaveError, match="format-too-new"):
        read_record({"hf_safe_save": '{"version": 4}'}, None)


@pytest.mark.parametrize(
    "dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.float8_e5m2]
)
def test_the_quick_look_at_values_agrees_with_isfinite(dtype):
    limits = torch.finfo(dtype)
    for number in (
        0.0,
        -0.0,
        limits.max,
        limits.min,
        limits.tiny,
        *map(float, ("inf", "-inf", "nan", "-nan")),
    ):
        tensor = torch.tensor([1.0, number, -1.0], dtype=torch.float64).to(dtype)
        data, wide = host_memory.host_bytes(tensor), tensor.double()
        assert host_memory.is_sound(data, dtype) == bool(wide.isfinite().all()), number
        assert host_memory.is_sound(data, dtype, may_be_infinite=True) == (not wide.isnan().any()), number
