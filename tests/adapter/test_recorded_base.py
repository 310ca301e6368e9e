"""What the digests record of the base and the model. The fixture of version 2 is never regenerated."""

import base64
import json
import math
from pathlib import Path

import hypothesis
import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.torch import load_file

from hf_safe_save import SafeSaveError, load, repair, verify
from hf_safe_save.adapter import live_base
from hf_safe_save.base import settings
from hf_safe_save.distributed.shards import LocalShard, Region, flat_region
from hf_safe_save.findings import Code, Finding, Severity
from hf_safe_save.formats.digests import BaseRecord, DigestRecord, read_record
from hf_safe_save.formats.fingerprint import fingerprint_of, mismatches
from hf_safe_save.formats.model_record import ModelRecord
from support import oracle

FIXTURE = Path(__file__).parents[1] / "fixtures/digests_v2"
quick = hypothesis.settings(max_examples=60, derandomize=True, deadline=None, database=None)
shapes = st.lists(st.integers(1, 70), min_size=1, max_size=2).map(tuple)


def stored_fields():
    with safe_open(FIXTURE / "adapter/adapter_model.safetensors", "np") as file:
        return json.loads(file.metadata()["hf_safe_save"])


def test_the_fixture_opens_and_converts(tmp_path):
    report = verify(FIXTURE / "adapter", base=FIXTURE / "base")
    assert report.proven
    assert [finding.code for finding in report.findings] == ["needs-conversion"]
    assert list(stored_fields()["config"]["alpha_pattern"]) == ["v_proj", "q_proj"]
    probe, expected = torch.arange(4, 8)[None], [-0.0652884, 0.0822451, 0.0054597, -0.0335604]
    loaded = load(FIXTURE / "adapter", base=FIXTURE / "base")
    assert loaded(probe).logits[0, -1, :4].tolist() == pytest.approx(expected, abs=1e-6)
    assert repair(FIXTURE / "adapter", tmp_path / "out").ok
    logits = oracle.reload(FIXTURE / "base", tmp_path / "out")(probe).logits[0, -1, :4]
    assert logits.tolist() == pytest.approx(expected, abs=1e-6)


def test_the_fingerprint_is_as_the_docs_describe_it():
    shape, values = stored_fields()["base"]["fingerprint"]["model.embed_tokens.weight"].split(":")
    weight = load_file(FIXTURE / "base/model.safetensors")["model.embed_tokens.weight"].flatten()
    sample = torch.cat([weight[run * (1280 - 32) // 7 :][:32] for run in range(8)])
    assert shape == "160x8"
    assert np.frombuffer(base64.b64decode(values), "<f4").tolist() == sample[::16].tolist()


def random_weight(shape, seed, scale=1.0):
    return scale * torch.randn(shape, generator=torch.Generator().manual_seed(seed))


@quick
@given(
    shapes,
    st.integers(0, 99),
    st.sampled_from([1e-5, 0.02, 50]),
    st.lists(st.sampled_from([torch.bfloat16, torch.float16, torch.float32]), max_size=3),
)
def test_a_fingerprint_survives_casts_and_nothing_else(shape, seed, scale, casts):
    weight = cast = random_weight(shape, seed, scale)
    for dtype in casts:
        cast = cast.to(dtype)
    fingerprint = fingerprint_of({"w": live_base.sample_of(weight)})
    assert not mismatches(fingerprint, {"w": live_base.sample_of(cast)})
    assert mismatches(fingerprint, {"w": live_base.sample_of(cast + scale)}) == ["w"]


@quick
@given(shapes, st.integers(1, 5), st.sampled_from(["flat", "last axis", "strided"]))
def test_the_ranks_shares_make_up_the_sample(shape, world, layout):
    weight, count = random_weight(shape, 0), math.prod(shape)
    each = -(-count // world)

    def region(rank):
        if layout == "flat":
            return flat_region(count, rank * each, (rank + 1) * each)
        axes = [np.arange(length) for length in shape]
        axes[-1] = axes[-1][rank::world] if layout == "strided" else np.array_split(axes[-1], world)[rank]
        slices = tuple(slice(a[0], a[-1] + 1) if a.size else slice(0) for a in axes)
        return Region(shape, np.ix_(*axes) if layout == "strided" else slices, tuple(map(len, axes)))

    parts = []
    for rank in range(world):
        local = torch.from_numpy(weight.numpy().reshape(region(rank).frame)[region(rank).index])
        held = LocalShard(shape, weight.dtype, False, local, tuple(range(world)), region)
        if share := live_base.sample_part(held, rank):
            parts.append(live_base.encode_part(share, live_base.read_parts({"w": (held, share)})["w"]))
    assert np.array_equal(live_base.join_parts(shape, parts).values, live_base.sample_of(weight).values)


@quick
@given(
    st.dictionaries(st.text(), shapes, max_size=3),
    st.lists(st.none() | st.text(), min_size=3, max_size=3),
    st.lists(
        st.tuples(st.sampled_from(Code), st.sampled_from(Severity), st.text(), st.tuples(st.text())),
        max_size=2,
    ),
)
def test_a_record_reads_back_as_it_was_written(tensors, texts, caveats):
    fingerprint = fingerprint_of({n: live_base.sample_of(random_weight(s, 0)) for n, s in tensors.items()})
    findings = tuple(Finding(code, severity, text, "file", names) for code, severity, text, names in caveats)
    record = DigestRecord((), base=BaseRecord(fingerprint, *texts), caveats=findings)
    assert read_record(record.to_metadata(), "file") == record


@quick
@given(
    st.sampled_from(["base", "caveats", "fingerprint", "dtype"]),
    st.recursive(
        st.none() | st.integers() | st.text("0x:A="),
        lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
        max_leaves=6,
    ),
)
def test_a_damaged_record_is_read_or_refused_by_name(field, value):
    fields = stored_fields()
    (fields if field in fields else fields["base"])[field] = value
    try:
        record = read_record({"hf_safe_save": json.dumps(fields)}, "file")
    except SafeSaveError as refusal:
        assert refusal.findings[0].code == "digests-unreadable"
    else:
        assert not mismatches(record.base.fingerprint, {})


json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=6,
)
field_names = st.text("abcxyz", min_size=1, max_size=3)


@quick
@given(st.dictionaries(st.text(), json_values, max_size=3), st.lists(field_names), st.none() | st.integers(1))
def test_a_models_record_reads_back_as_it_was_written(config, names, rows):
    model = ModelRecord(
        "Model", config, list(config), config, rows, "bfloat16", saved=names, active=names[:1]
    )
    record = DigestRecord(
        (), base=BaseRecord(converted_from=config, own_folder="base_model-0000000f"), model=model
    )
    assert read_record(record.to_metadata(), "file") == record


@quick
@given(st.sampled_from([*vars(ModelRecord("")), "other"]), json_values)
def test_a_damaged_record_of_a_model_is_refused_by_name_or_is_usable(field, value):
    fields = json.loads(DigestRecord((), model=ModelRecord("LlamaModel")).to_metadata()["hf_safe_save"])
    fields["model"][field] = value
    try:
        model = read_record({"hf_safe_save": json.dumps(fields)}, "file").model
    except SafeSaveError as refusal:
        assert refusal.findings[0].code == "digests-unreadable"
    else:
        assert getattr(model, field) == value
        assert all(isinstance(name, str) and ".." not in name for name in model.saved)


@quick
@given(*[st.dictionaries(field_names, json_values, max_size=4)] * 3)
def test_the_difference_of_two_configs_makes_the_one_from_the_other(stored, changed, changed_inside):
    def config(outer, inner):
        made, part = transformers.PretrainedConfig(), transformers.PretrainedConfig()
        vars(made).update(stored | outer, part=part)
        vars(part).update(stored | inner)
        return made

    live = settings.fields_of(config(changed, changed_inside))
    changes = json.loads(json.dumps(settings.changes_between(settings.fields_of(config({}, {})), live)))
    assert changes.keys() <= {*changed, *(f"part.{key}" for key in changed_inside)}
    assert settings.fields_of(settings.apply_changes(config({}, {}), changes)) == live
