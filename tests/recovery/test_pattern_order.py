"""PEFT takes the first pattern that matches a layer, so the order of a config's patterns is arithmetic."""

import json
import random
import re
import struct

import pytest
import torch

from hf_safe_save import repair, verify
from hf_safe_save.checks.adapter_config import fields_whose_order_matters, reordered_fields
from support import damage, oracle
from support.damage import CONFIG, WEIGHTS, codes, edit_config, told

pytestmark = pytest.mark.core

ALPHAS = {"q_proj": 8, "layers.0.self_attn.q_proj": 64}
SORTED = dict(sorted(ALPHAS.items()))
add_bom = damage.UNREADABLE_CONFIGS["BOM"]


def save(base, folder, **patterns):
    model = damage.lora_model(base, **patterns)
    model.save_pretrained(folder)
    # Older PEFT sorts them.
    edit_config(folder, **patterns)
    with torch.no_grad():
        return model(**oracle.PROBE).logits


def as_version_1(folder):
    data = (folder / WEIGHTS).read_bytes()
    end = 8 + struct.unpack("<Q", data[:8])[0]
    header = json.loads(data[8:end])
    record = json.loads(header["__metadata__"]["hf_safe_save"]) | {"version": 1}
    header["__metadata__"] = {"format": "pt", "hf_safe_save": json.dumps(record, sort_keys=True)}
    text = json.dumps(header).encode()
    (folder / WEIGHTS).write_bytes(struct.pack("<Q", len(text)) + text + data[end:])


def lose_config(folder):
    (folder / CONFIG).unlink()


@pytest.mark.parametrize(
    "steps",
    [
        [add_bom],
        [damage.add_digests, add_bom],
        [damage.add_digests, lose_config],
        [damage.add_digests, as_version_1, add_bom],
        [damage.add_digests, as_version_1, lambda folder: edit_config(folder, r=9)],
    ],
)
def test_repair_keeps_the_order(base, tmp_path, steps):
    logits = save(base, tmp_path / "saved", alpha_pattern=ALPHAS)
    for step in steps:
        step(tmp_path / "saved")
    assert repair(tmp_path / "saved", tmp_path / "out").ok
    assert oracle.distance(base, tmp_path / "out", logits) == 0
    assert verify(tmp_path / "out").findings == ()
    edit_config(tmp_path / "out", alpha_pattern=SORTED)
    assert oracle.distance(base, tmp_path / "out", logits) > 1e-3
    assert "alpha_pattern is in another order" in told(verify(tmp_path / "out"))


def test_an_order_that_changes_no_layer_is_no_edit(base, tmp_path):
    save(base, tmp_path, alpha_pattern={"v_proj": 4, "q_proj": 16, "layers.0.self_attn.q_proj": 16})
    damage.add_digests(tmp_path)
    edit_config(tmp_path, alpha_pattern={"layers.0.self_attn.q_proj": 16, "q_proj": 16, "v_proj": 4})
    assert verify(tmp_path).findings == ()


def test_reordered_ranks_do_not_load_and_are_restored(base, tmp_path):
    saved, ranks = tmp_path / "saved", {"q_proj": 2, "layers.0.self_attn.q_proj": 8}
    logits = save(base, saved, rank_pattern=ranks)
    edit_config(saved, rank_pattern=dict(sorted(ranks.items())))
    assert oracle.is_wrong(base, saved, {"logits": logits})
    assert codes(verify(saved)) == {"rank-mismatch"}
    edit_config(saved, rank_pattern=ranks)
    damage.add_digests(saved)
    edit_config(saved, rank_pattern=dict(sorted(ranks.items())))
    assert repair(saved, tmp_path / "out").ok
    assert oracle.distance(base, tmp_path / "out", logits) == 0


@pytest.mark.parametrize("edit", [{"alpha_pattern": SORTED}, {"lora_alpha": 99}])
def test_repair_does_not_hide_an_edit(base, tmp_path, edit):
    save(base, tmp_path / "saved", alpha_pattern=ALPHAS)
    damage.add_digests(tmp_path / "saved")
    edit_config(tmp_path / "saved", **edit)
    assert codes(repair(tmp_path / "saved", tmp_path / "out"), "warning") == {"config-edited"}
    assert codes(verify(tmp_path / "out"), "warning") == {"config-edited"}


@pytest.mark.parametrize(("alphas", "is_lost"), [(ALPHAS, True), ({"v_proj": 4, "q_proj": 16}, False)])
def test_version_1_has_lost_the_order(base, tmp_path, alphas, is_lost):
    saved = tmp_path / "saved"
    logits = save(base, saved, alpha_pattern=alphas)
    damage.add_digests(saved)
    as_version_1(saved)
    assert verify(saved).findings == ()
    kept = (saved / CONFIG).rename(tmp_path / "kept.json")
    assert ("--config" in told(verify(saved))) == is_lost
    report = repair(saved, tmp_path / "out")
    assert report.ok != is_lost
    if is_lost:
        assert "the order of alpha_pattern" in told(report)
        assert repair(saved, tmp_path / "out", config=kept).ok
    assert oracle.distance(base, tmp_path / "out", logits) == 0


def test_any_reordering_is_judged_as_trying_each_pattern_in_turn_would():
    generator = random.Random(0)
    entries = [
        "q_proj",
        "v_proj",
        r"layers\.[01]\..*",
        "0.attn.q_proj",
        "attn.v_proj",
        "^model.*",
        "experts.up",
    ]
    modules = [f"model.layers.{n}.{inner}" for n in range(3) for inner in ("attn.q_proj", "attn.v_proj")]
    keys = [f"{damage.PREFIX}{module}.lora_A.weight" for module in [*modules, "model.experts"]]

    def values(pattern):
        layers = [*modules, "model.experts", "model.experts.up"]
        return [next((v for k, v in pattern.items() if re.match(rf"(.*\.)?({k})$", m)), 0) for m in layers]

    changed = 0
    for _ in range(300):
        first = {entry: generator.choice([1, 2]) for entry in generator.sample(entries, 3)}
        second = dict(generator.sample(list(first.items()), 3))
        one, other = ({"alpha_pattern": p, "target_parameters": ["experts.up"]} for p in (first, second))
        differs = values(first) != values(second)
        assert reordered_fields(one, other, keys) == ["alpha_pattern"] * differs
        assert fields_whose_order_matters(one, keys) or not differs
        changed += differs
    assert 30 < changed < 270


@pytest.mark.parametrize("dropout", [float("nan"), "0.1", None])
def test_the_record_restores_a_config_whose_fault_it_has_no_field_for(base, tmp_path, dropout):
    logits = save(base, tmp_path / "saved", alpha_pattern=ALPHAS)
    damage.add_digests(tmp_path / "saved")
    edit_config(tmp_path / "saved", lora_dropout=dropout)
    assert "lora_dropout, which was left out" in told(repair(tmp_path / "saved", tmp_path / "out"))
    assert oracle.distance(base, tmp_path / "out", logits) == 0
