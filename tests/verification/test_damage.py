"""Each way in which people have lost an adapter gets its own code."""

import pickle
import shutil
import struct
import zipfile

import peft
import pytest
import torch
import transformers

from hf_safe_save import verify
from hf_safe_save.verification.adapter import verify_adapter
from support import damage, ranks
from support.damage import (
    CONFIG,
    PICKLED,
    Q0,
    WEIGHTS,
    codes,
    each_tensor,
    edit_config,
    in_bytes,
    told,
    without,
)
from support.stock_methods import method_model

OLD_EMPTY_HEADER = b'{},"__metadata__":{"format":"pt"}}'.ljust(40)
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 1000\n"


def keep_only(*names):
    return lambda folder: [path.unlink() for path in folder.iterdir() if path.name not in names]


def set_one(value):
    return lambda folder: damage.rewrite(folder, lambda t: t[f"{Q0}.lora_B.weight"][3, 1].fill_(value))


def zero_rows(rows):
    return each_tensor(lambda k, v: v.index_fill(0, torch.tensor(rows), 0) if "lora_B" in k else v)


def then(*steps):
    return lambda folder: [step(folder) for step in steps]


def no_base(folder):
    edit_config(folder, base_model_name_or_path="nobody/no-such-model")


FORMS = {
    "40 bytes": ("no-tensors", without("")),
    "no tensors, invalid header": (
        "no-tensors",
        in_bytes(lambda data: struct.pack("<Q", 40) + OLD_EMPTY_HEADER),
    ),
    "pickled empty dict": ("no-tensors", lambda folder: damage.as_pickle(folder, {})),
    "legacy empty dict": (
        "no-tensors",
        lambda f: damage.as_pickle(f, {}, _use_new_zipfile_serialization=False),
    ),
    "0 bytes": ("file-empty", in_bytes(lambda data: b"")),
    "0-byte pickle": ("file-empty", then(damage.as_pickle, in_bytes(lambda data: b"", PICKLED))),
    "config alone": ("weights-missing", keep_only(CONFIG)),
    "README alone": ("weights-missing", keep_only("README.md")),
    "dangling link": ("weights-missing", then(keep_only(CONFIG), lambda f: (f / WEIGHTS).symlink_to("gone"))),
    "all shape [0]": ("tensors-empty", each_tensor(lambda k, v: v.new_empty(0))),
    "some shape [0]": ("tensors-empty", each_tensor(lambda k, v: v.new_empty(0) if "lora_B" in k else v)),
    "shape [0], pickled": ("tensors-empty", then(each_tensor(lambda k, v: v.new_empty(0)), damage.as_pickle)),
    "flattened": ("not-gathered", each_tensor(lambda k, v: v.flatten())),
    "FSDP's slice": ("not-gathered", then(no_base, each_tensor(lambda k, v: v.chunk(2)[0]))),
    "TP's slice": ("not-gathered", each_tensor(lambda k, v: v.chunk(2)[0] if "lora_B" in k else v)),
    "first rank's rows": ("not-gathered", zero_rows(range(8, 32))),
    "second rank's rows": ("not-gathered", zero_rows(range(16))),
    "cut in the data": ("file-truncated", in_bytes(lambda data: data[:-1])),
    "cut in the header": ("file-truncated", in_bytes(lambda data: data[:100])),
    "cut pickle": ("file-truncated", then(damage.as_pickle, in_bytes(lambda data: data[:-300], PICKLED))),
    "end zeroed": ("tensors-zeroed", damage.zero_the_end),
    "all zeroed": ("tensors-zeroed", each_tensor(lambda k, v: v * 0)),
    "header zeroed": ("header-invalid", in_bytes(lambda data: bytes(512) + data[512:])),
    "header too large": ("header-invalid", in_bytes(lambda data: struct.pack("<Q", 2**40) + data[8:])),
    "LFS pointer": ("lfs-pointer", in_bytes(lambda data: LFS_POINTER)),
    "LFS pointer as .bin": (
        "lfs-pointer",
        then(damage.as_pickle, in_bytes(lambda data: LFS_POINTER, PICKLED)),
    ),
    "HTML": ("wrong-format", in_bytes(lambda data: b"\n<!DOCTYPE html><html>404</html>")),
    "GGUF": ("wrong-format", in_bytes(lambda data: b"GGUF\3\0\0\0" + bytes(100))),
    "pickle as safetensors": (
        "wrong-format",
        then(damage.as_pickle, lambda f: (f / PICKLED).rename(f / WEIGHTS)),
    ),
    "safetensors as pickle": ("wrong-format", lambda f: (f / WEIGHTS).rename(f / PICKLED)),
    "plain pickle": (
        "wrong-format",
        then(damage.as_pickle, in_bytes(lambda data: pickle.dumps({}), PICKLED)),
    ),
    "a training state": ("wrong-format", lambda f: damage.as_pickle(f, {"model": damage.tensors_in(f)})),
    **{name: ("keys-malformed", change) for name, change in damage.WRONG_KEYS.items()},
    "A without B": ("tensors-missing", without(f"{Q0}.lora_B")),
    "no B at all": ("tensors-missing", without("lora_B")),
    "a layer": ("tensors-missing", without(".layers.1.")),
    "the last layer": ("tensors-missing", without(".layers.3.")),
    "the first layer": ("tensors-missing", without(".layers.0.")),
    "a layer, base unknown": ("tensors-missing", then(no_base, without(".layers.2."))),
    "one module": ("tensors-missing", without(".layers.3.self_attn.v_proj")),
    "one kind of module": ("tensors-missing", without("v_proj")),
    "modules_to_save": (
        "tensors-missing",
        then(no_base, lambda f: edit_config(f, modules_to_save=["lm_head"])),
    ),
    "DoRA's magnitudes": ("tensors-missing", lambda f: edit_config(f, use_dora=True)),
    "another method's config": ("tensors-missing", lambda f: edit_config(f, peft_type="IA3")),
    "fewer targets": ("tensors-unexpected", lambda f: edit_config(f, target_modules=["q_proj"])),
    "other targets": (
        "tensors-unexpected",
        then(no_base, lambda f: edit_config(f, target_modules=["k_proj"])),
    ),
    "targets in one string": ("tensors-unexpected", lambda f: edit_config(f, target_modules="q_proj,v_proj")),
    "fewer layers": ("tensors-unexpected", lambda f: edit_config(f, layers_to_transform=[0, 1])),
    "DoRA turned off": (
        "tensors-unexpected",
        lambda f: damage.rewrite(f, lambda t: t | {f"{Q0}.lora_magnitude_vector": torch.ones(32)}),
    ),
    "NaN": ("not-finite", set_one(float("nan"))),
    "infinity": ("not-finite", set_one(float("inf"))),
    "minus infinity, pickled": ("not-finite", then(set_one(-float("inf")), damage.as_pickle)),
    "r": ("rank-mismatch", lambda f: edit_config(f, r=8)),
    "r halved": ("rank-mismatch", lambda f: edit_config(f, r=2)),
    "rank_pattern": ("rank-mismatch", lambda f: edit_config(f, rank_pattern={r"layers\.[01].*v_proj": 2})),
    "r as text": ("config-invalid", lambda f: edit_config(f, r="4")),
    "peft_type in lower case": ("config-invalid", lambda f: edit_config(f, peft_type="lora")),
    "no dropout": ("config-invalid", lambda f: edit_config(f, lora_dropout=None)),
    "bias": ("config-invalid", lambda f: edit_config(f, bias="None")),
    "no rank_pattern": ("config-invalid", lambda f: edit_config(f, rank_pattern=None)),
    "lora_alpha NaN": ("config-invalid", lambda f: edit_config(f, lora_alpha=float("nan"))),
    "no peft_type": ("config-invalid", lambda f: (f / CONFIG).write_text("{}")),
    "lora_alpha 0": ("alpha-zero", lambda f: edit_config(f, lora_alpha=0)),
    "no config": ("config-missing", keep_only(WEIGHTS)),
    "config cut short": ("config-unreadable", in_bytes(lambda data: data[:50], CONFIG)),
    "config empty": ("config-unreadable", in_bytes(lambda data: b"", CONFIG)),
}


@pytest.mark.core
@pytest.mark.parametrize("form", FORMS)
def test_finds(adapter, form):
    code, change = FORMS[form]
    change(adapter)
    before = damage.snapshot(adapter.parent)
    report = verify(adapter)
    assert not report.ok
    assert codes(report) - {"config-missing"} == {code} - {"config-missing"}, told(report)
    assert code in codes(verify_adapter(adapter))
    grouped = [finding for finding in report.findings if finding.code == code]
    assert len(grouped) == 1
    assert "hf-safe-save repair" in grouped[0].message or "git lfs pull" in grouped[0].message
    assert damage.snapshot(adapter.parent) == before


@pytest.mark.parametrize("cause", damage.UNREADABLE_CONFIGS)
def test_names_why_peft_cannot_read_a_config(adapter, cause):
    damage.UNREADABLE_CONFIGS[cause](adapter)
    with pytest.raises(ValueError):
        peft.PeftConfig.from_pretrained(str(adapter))
    report = verify(adapter)
    assert codes(report) == {"config-unreadable"}
    assert cause in told(report)


def test_judges_the_file_that_peft_would_load(adapter):
    torch.save(damage.tensors_in(adapter), adapter / PICKLED)
    good = (adapter / WEIGHTS).read_bytes()
    without("")(adapter)
    assert codes(verify(adapter)) == {"no-tensors"}
    assert f"A good copy is in {PICKLED}" in told(verify(adapter))
    assert verify(adapter / PICKLED).ok
    (adapter / WEIGHTS).write_bytes(good)
    (adapter / PICKLED).write_bytes(b"")
    assert verify(adapter).ok
    assert not verify(adapter / PICKLED).ok


def test_finds_a_flipped_bit_in_a_pickle_by_its_checksum(adapter):
    name = f"{Q0}.lora_A.weight"
    values = damage.tensors_in(adapter)[name].numpy().tobytes()
    damage.as_pickle(adapter)
    damage.flip_bit(adapter / PICKLED, (adapter / PICKLED).read_bytes().index(values))
    assert zipfile.ZipFile(adapter / PICKLED).testzip()
    (finding,) = verify(adapter).findings
    assert (finding.code, finding.tensors) == ("checksum-mismatch", (name,))


def test_finds_pickled_dtensors(adapter):
    def body():
        from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

        torch.distributed.init_process_group("gloo")
        mesh = init_device_mesh("cpu", (2,))
        sharded = {k: distribute_tensor(v, mesh, [Shard(0)]) for k, v in damage.tensors_in(adapter).items()}
        torch.distributed.barrier()
        if ranks.rank() == 0:
            damage.as_pickle(adapter, sharded)

    ranks.run(2, body)
    assert codes(verify(adapter)) == {"not-gathered"}
    assert "DTensors" in told(verify(adapter))


@pytest.mark.parametrize("method", ["LOHA", "IA3", "VERA", "PROMPT_TUNING", "ADALORA"])
@pytest.mark.parametrize("form", ["all shape [0]", "_orig_mod in front", "default left in"])
def test_finds_damage_in_other_methods(base, tmp_path, method, form):
    model = method_model(method, base, tmp_path)
    model.save_pretrained(tmp_path)
    if form == "default left in":
        damage.rewrite(tmp_path, lambda _: {k: v for k, v in model.state_dict().items() if ".default" in k})
        assert not verify(tmp_path).ok
    else:
        if form.startswith("_orig_mod"):
            damage.each_key(lambda key: "_orig_mod." + key)(tmp_path)
        else:
            FORMS[form][1](tmp_path)
        assert codes(verify(tmp_path)) == {FORMS[form][0]}


@pytest.mark.parametrize(
    ("method", "part"),
    [("LOHA", "hada_w2_b"), ("VERA", "vera_A"), ("ADALORA", "lora_E"), ("IA3", "layers.0.")],
)
def test_finds_what_other_methods_lack(base, tmp_path, method, part):
    method_model(method, base, tmp_path).save_pretrained(tmp_path)
    without(part)(tmp_path)
    assert codes(verify(tmp_path)) == {"tensors-missing"}


def test_a_missing_task_head_is_an_error(base, tmp_path):
    damage.save_lora(
        base, tmp_path, auto=transformers.AutoModelForSequenceClassification, task_type="SEQ_CLS"
    )
    damage.assert_clean(verify(tmp_path))
    each_tensor(lambda k, v: v.flatten() if "score" in k else v)(tmp_path)
    assert codes(verify(tmp_path)) == {"not-gathered"}
    without("score")(tmp_path)
    assert codes(verify(tmp_path)) == {"tensors-missing"}


def test_a_layer_missing_in_an_encoder_decoder(tmp_path):
    config = transformers.T5Config(d_model=16, d_ff=16, d_kv=8, num_layers=4, num_heads=2, vocab_size=8)
    transformers.T5ForConditionalGeneration(config).save_pretrained(tmp_path / "base")
    options = {"auto": transformers.AutoModelForSeq2SeqLM, "task_type": "SEQ_2_SEQ_LM"}
    without("decoder.block.2.")(
        damage.save_lora(tmp_path / "base", tmp_path / "saved", target_modules=None, **options)
    )
    assert codes(verify(tmp_path / "saved")) == {"tensors-missing"}


def test_one_sliced_tensor(adapter):
    each_tensor(lambda k, v: v.chunk(2)[0] if k.startswith(f"{Q0}.lora_B") else v)(adapter)
    assert codes(verify(adapter)) == {"not-gathered"}
    no_base(adapter)
    assert codes(verify(adapter), "warning") == {"shape-mismatch"}


def test_two_named_adapters_with_the_same_weights(adapter, tmp_path):
    checkpoint = shutil.copytree(adapter, tmp_path / "checkpoint-2")
    shutil.copytree(adapter, checkpoint / "frozen", ignore=shutil.ignore_patterns("README.md"))
    assert codes(verify(checkpoint), "warning") == {"adapters-identical"}


def test_what_is_only_likely_is_a_warning(adapter):
    then(without(".layers.2."), without(".layers.3."))(adapter)
    edit_config(adapter, modules_to_save=["projector"])
    report = verify(adapter)
    assert report.ok
    assert [f.code for f in report.findings if f.severity == "warning"] == ["tensors-missing"] * 2


@pytest.mark.parametrize(
    ("code", "change"),
    [
        ("config-invalid", lambda f: edit_config(f, task_type="CASUAL_LM")),
        ("config-invalid", lambda f: edit_config(f, peft_type="QLORA")),
        ("tensors-zeroed", each_tensor(lambda k, v: v * ("v_proj" not in k))),
        ("tensors-unexpected", lambda f: edit_config(f, target_modules=r"language_model\..*_proj")),
    ],
)
def test_what_may_be_meant_or_may_load_elsewhere_is_a_warning(adapter, code, change):
    change(adapter)
    report = verify(adapter)
    assert (codes(report), codes(report, "warning")) == (set(), {code})


def test_a_file_that_is_no_weights_file_is_not_called_damaged(adapter):
    assert codes(verify(adapter / "README.md")) == {"cannot-check"}


@pytest.mark.parametrize(
    ("step", "rate", "severity"),
    [(50, 1e-4, "error"), (500, None, "error"), (5, None, "warning"), (None, None, "warning")],
)
def test_every_b_zero_after_training(base, tmp_path, step, rate, severity):
    damage.save_lora(base, tmp_path, trained=False)
    if step:
        damage.write_state(tmp_path, step, rate)
    assert codes(verify(tmp_path), severity) == {"untrained"}


def test_successive_checkpoints_identical(adapter, tmp_path):
    for step in (2, 4):
        damage.write_state(shutil.copytree(adapter, tmp_path / f"run/checkpoint-{step}"), step)
    first, second = verify(tmp_path / "run").parts
    assert (codes(first, "warning"), codes(second, "warning")) == (set(), {"adapter-unchanged"})
    damage.write_state(tmp_path / "run/checkpoint-4", 4, rate=0.0)
    damage.assert_clean(verify(tmp_path / "run"))


def test_warns_of_a_full_model_beside_the_adapter(adapter, deep_base):
    shutil.copytree(deep_base, adapter, dirs_exist_ok=True)
    assert codes(verify(adapter), "warning") == {"beside-full-model"}


def test_warns_of_a_resized_vocabulary_without_embeddings(adapter, deep_base):
    tokenizer = transformers.AutoTokenizer.from_pretrained(deep_base)
    tokenizer.save_pretrained(adapter)
    damage.assert_clean(verify(adapter))
    tokenizer.add_tokens(["<new>"])
    tokenizer.save_pretrained(adapter)
    assert codes(verify(adapter), "warning") == {"tokenizer-too-large"}
    no_base(adapter)
    assert codes(verify(adapter, base=deep_base), "warning") == {"tokenizer-too-large"}
