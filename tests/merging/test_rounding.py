"""Rounding to 16 bits keeps the update on average, leaves the rest alone, and can be repeated."""

import re

import pytest
import torch

from hf_safe_save import merge, save_adapter
from support.merging import CAUSAL, codes, lora, tensors_in
from support.models import save_tiny_llama


def prepared(tmp_path, dtype, size, spread=0.02, **settings):
    """The base's tensors, and PEFT's merge in fp32. Each matrix is more than one block of rows."""
    wide = save_tiny_llama(tmp_path / "wide", hidden_size=528, initializer_range=spread)
    CAUSAL.from_pretrained(wide).to(dtype).save_pretrained(tmp_path / "base")
    model = lora(tmp_path / "base", size, load={"torch_dtype": torch.float32}, lora_alpha=5, **settings)
    model.save_pretrained(tmp_path / "adapter")
    return tensors_in(tmp_path / "base"), dict(model.merge_and_unload().state_dict())


def share_kept(stored, before, exact):
    moved, update = (
        torch.cat([(t[k].double() - before[k]).flatten() for k in exact]) for t in (stored, exact)
    )
    return float(moved @ update / (update @ update)), float((moved - update).norm() / update.norm())


@pytest.mark.parametrize(
    ("dtype", "size", "spread", "settings"),
    [
        pytest.param(torch.bfloat16, 1e-4, 0.02, {}, marks=pytest.mark.core),
        (torch.bfloat16, 1e-4, 0.02, {"use_dora": True, "modules_to_save": ["lm_head"]}),
        (torch.float16, 1e-5, 0.02, {}),
        # Most of these weights are subnormal.
        (torch.float16, 1e-7, 2e-5, {}),
    ],
    ids=str,
)
def test_an_update_below_the_types_step_is_kept(tmp_path, dtype, size, spread, settings):
    before, exact = prepared(tmp_path, dtype, size, spread, **settings)
    assert share_kept({key: value.to(dtype) for key, value in exact.items()}, before, exact)[0] < 0.92

    report = merge(tmp_path / "adapter", tmp_path / "merged")
    stored = tensors_in(tmp_path / "merged")
    kept, noise = share_kept(stored, before, exact)
    assert kept == pytest.approx(1, abs=0.03)
    for key, value in exact.items():
        assert stored[key].dtype == dtype
        # No value of the type lies between the stored one and the exact one.
        beyond = torch.nextafter(
            stored[key], torch.where(value > stored[key], torch.inf, -torch.inf).to(dtype)
        )
        assert ((value - stored[key].float()).abs() < (beyond.float() - stored[key].float()).abs()).all()
    (finding,) = (finding for finding in report.findings if finding.code.value == "rounding")
    said = [float(number) / 100 for number in re.findall(r"([\d.]+)%", finding.message)]
    assert said == pytest.approx([kept, noise], rel=0.1)
    assert not codes(report, "warning")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_unchanged_values_stay_and_the_bytes_repeat(tmp_path, dtype):
    CAUSAL.from_pretrained(save_tiny_llama(tmp_path / "wide")).to(dtype).save_pretrained(tmp_path / "base")
    model = lora(tmp_path / "base", load={"torch_dtype": torch.float32}, modules_to_save=["embed_tokens"])
    before = tensors_in(tmp_path / "base")
    for name, parameter in model.named_parameters():
        if "lora_B" in name or "modules_to_save" in name:
            parameter.data[8:] = 0 if "lora_B" in name else before["model.embed_tokens.weight"][8:]
    save_adapter(model, tmp_path / "adapter")
    for seed in (1, 2):
        torch.manual_seed(seed)
        assert merge(tmp_path / "adapter", tmp_path / str(seed)).ok
    first, second = ({path.name: path.read_bytes() for path in (tmp_path / n).iterdir()} for n in "12")
    assert first == second
    stored = tensors_in(tmp_path / "1")
    assert sum(not torch.equal(stored[key], before[key]) for key in before) == 5
    assert all(torch.equal(stored[k][8:].view(torch.int16), before[k][8:].view(torch.int16)) for k in before)


def test_float32_is_pefts_own_result_and_needs_no_line(tmp_path):
    _, exact = prepared(tmp_path, torch.bfloat16, 0.05)
    assert codes(merge(tmp_path / "adapter", tmp_path / "merged", dtype=torch.float32)) == ["unproven"]
    assert CAUSAL.from_pretrained(tmp_path / "merged", torch_dtype="auto").dtype == torch.float32
    torch.testing.assert_close(tensors_in(tmp_path / "merged"), exact, atol=1e-7, rtol=0)
