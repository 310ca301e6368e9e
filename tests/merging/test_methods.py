"""Every method in the installed PEFT is merged as PEFT merges it, or is refused."""

import peft
import pytest
import torch

from hf_safe_save import merge
from support.merging import CAUSAL, assert_computes, codes, load, outputs, trained
from support.peft_methods import CASES, make_config

MERGED = {
    **CASES,
    "rslora-with-patterns": (
        "LORA",
        {"use_rslora": True, "rank_pattern": {"v_proj": 2}, "alpha_pattern": {"q_proj": 32}},
    ),
    "dora-on-embeddings": ("LORA", {"use_dora": True, "target_modules": ["embed_tokens", "o_proj"]}),
    "pissa": ("LORA", {"init_lora_weights": "pissa"}),
    "olora": ("LORA", {"init_lora_weights": "olora"}),
    "activated-lora": ("LORA", {"alora_invocation_tokens": [5, 6]}),
    "lora-with-a-bias-that-the-base-lacks": ("LORA", {"lora_bias": True}),
    "lora-on-all-linear-layers": ("LORA", {"target_modules": "all-linear", "lora_alpha": 5}),
    "saved-modules": ("LORA", {"modules_to_save": ["norm", "lm_head"]}),
}
# PEFT computes a part of these from the base's values each time that it builds them.
NEED_THE_BASE = ("ADAMSS", "FROD", "OSF", "PSOFT", "TINYLORA", "pissa", "olora")


@pytest.mark.parametrize(
    "case", [pytest.param(c, marks=[pytest.mark.core] * (c in ("dora", "IA3"))) for c in MERGED]
)
def test_method(base, tmp_path, case):
    config = make_config(*MERGED[case], base, tmp_path)
    model = trained(CAUSAL.from_pretrained(base, use_cache=False), config)
    model.save_pretrained(tmp_path / "adapter")
    report = merge(tmp_path / "adapter", tmp_path / "merged")
    try:
        reloaded = peft.PeftModel.from_pretrained(CAUSAL.from_pretrained(base), str(tmp_path / "adapter"))
        reloaded = reloaded.merge_and_unload()
        # PEFT 0.13 merges DoRA on embeddings wrongly.
        stock = reloaded.state_dict() if torch.allclose(outputs(reloaded), outputs(model), atol=1e-3) else {}
    except Exception:
        stock = {}
    if stock.keys() != load(base).state_dict().keys():
        assert codes(report, "error") == ["not-mergeable"], report.findings
        assert not (tmp_path / "merged").exists()
        return

    assert report.ok, report.findings
    assert ("loaded-whole" in codes(report)) == (case in NEED_THE_BASE)
    torch.testing.assert_close(load(tmp_path / "merged").state_dict(), stock, atol=1e-6, rtol=1e-5)
    assert not torch.allclose(outputs(model), outputs(load(base)), atol=2e-4)
    assert_computes(tmp_path / "merged", outputs(model))
