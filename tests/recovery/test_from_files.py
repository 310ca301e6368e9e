import errno
import json
import os
import shutil

import pytest
import torch
import transformers
from safetensors.torch import save_file

from hf_safe_save import SafeSaveError, repair, verify
from hf_safe_save.formats.tensors import cast
from hf_safe_save.storage import atomic
from support import damage, oracle
from support.damage import CONFIG, PICKLED, Q0, WEIGHTS, codes, told
from support.stock_methods import METHODS, method_model
from support.training import lora_config

empty_all = damage.each_tensor(lambda name, tensor: tensor.new_empty(0))


@pytest.fixture(scope="module")
def model(base):
    return damage.lora_model(base)


@pytest.fixture
def checkpoint(model, tmp_path):
    """Step 4 of a run whose step 2 is sound and has other weights."""
    for step in (2, 4):
        model.save_pretrained(tmp_path / f"run/checkpoint-{step}")
        damage.write_state(tmp_path / f"run/checkpoint-{step}", step, 1e-3)
    damage.each_tensor(lambda name, tensor: tensor * 0.5)(tmp_path / "run/checkpoint-2")
    return tmp_path / "run/checkpoint-4"


def logits_of(model):
    with torch.no_grad():
        return model.eval()(**oracle.PROBE).logits


@pytest.fixture
def assert_repairs(base, model, tmp_path):
    def check(path, **options):
        before = damage.snapshot(tmp_path / "run")
        report = repair(path, tmp_path / "out", **options)
        assert report.ok, told(report)
        assert damage.snapshot(tmp_path / "run") == before
        oracle.assert_holds(
            base, tmp_path / "out", {"parameters": model.state_dict(), "logits": logits_of(model)}
        )
        assert verify(tmp_path / "out").proven or codes(report, "warning")
        return told(report)

    return check


@pytest.fixture
def assert_refuses(tmp_path):
    def check(path):
        before = set(tmp_path.rglob("*"))
        report = repair(path, tmp_path / "new/out")
        assert "not-repairable" in codes(report)
        assert set(tmp_path.rglob("*")) == before
        return told(report)

    return check


@pytest.mark.parametrize("form", damage.WRONG_KEYS)
def test_puts_keys_right(checkpoint, assert_repairs, form):
    damage.WRONG_KEYS[form](checkpoint)
    assert_repairs(checkpoint)


def test_two_keys_with_different_values(checkpoint, assert_refuses):
    damage.rewrite(checkpoint, lambda tensors: tensors | {"module." + k: v * 2 for k, v in tensors.items()})
    assert "two keys" in assert_refuses(checkpoint)


@pytest.mark.parametrize("cause", damage.UNREADABLE_CONFIGS)
def test_mends_a_config(checkpoint, assert_repairs, tmp_path, cause):
    damage.edit_config(checkpoint, revision='a ", } // True')
    fields = json.loads((checkpoint / CONFIG).read_text())
    damage.UNREADABLE_CONFIGS[cause](checkpoint)
    assert_repairs(checkpoint)
    assert json.loads((tmp_path / "out" / CONFIG).read_text()) == fields


def test_a_pickle_under_the_wrong_name(checkpoint, assert_repairs):
    damage.as_pickle(checkpoint)
    (checkpoint / PICKLED).rename(checkpoint / WEIGHTS)
    assert_repairs(checkpoint)


def test_a_shadowed_pickle(checkpoint, assert_repairs):
    torch.save(damage.tensors_in(checkpoint), checkpoint / PICKLED)
    damage.without("")(checkpoint)
    assert PICKLED in assert_repairs(checkpoint)


def test_a_shadowed_pickle_mends_a_file_whose_end_is_zeros(checkpoint, assert_repairs):
    torch.save(damage.tensors_in(checkpoint), checkpoint / PICKLED)
    damage.zero_the_end(checkpoint)
    assert PICKLED in assert_repairs(checkpoint)


def test_a_shadowed_pickle_from_long_before_is_taken_with_a_warning(checkpoint, tmp_path):
    torch.save(damage.tensors_in(checkpoint), checkpoint / PICKLED)
    (checkpoint / WEIGHTS).write_bytes(b"")
    damage.assert_clean(repair(checkpoint, tmp_path / "fresh"))
    os.utime(checkpoint / PICKLED, (1e9, 1e9))
    assert codes(repair(checkpoint, tmp_path / "old"), "warning") == {"recovered"}


def test_a_shadowed_pickle_of_another_step(checkpoint, assert_refuses):
    torch.save(damage.tensors_in(checkpoint.with_name("checkpoint-2")), checkpoint / PICKLED)
    damage.in_bytes(lambda data: data[:-600])(checkpoint)
    assert "another step" in assert_refuses(checkpoint)


@pytest.mark.parametrize(
    "harm", [empty_all, lambda f: (f / CONFIG).unlink(), lambda f: damage.edit_config(f, r=9)]
)
def test_a_copy_in_a_subfolder(model, checkpoint, assert_repairs, harm):
    model.save_pretrained(checkpoint / "mine")
    harm(checkpoint)
    assert "subfolder mine" in assert_repairs(checkpoint)


def test_an_adapter_of_another_name_is_no_copy(checkpoint, assert_refuses):
    (checkpoint / "ref").mkdir()
    for name in (WEIGHTS, CONFIG):
        shutil.copy(checkpoint.with_name("checkpoint-2") / name, checkpoint / "ref")
    good = (checkpoint / WEIGHTS).read_bytes()
    empty_all(checkpoint)
    assert "can be repaired alone" in assert_refuses(checkpoint)
    (checkpoint / WEIGHTS).write_bytes(good)
    empty_all(checkpoint / "ref")
    assert "good copy" not in told(verify(checkpoint))
    assert_refuses(checkpoint / "ref")


@pytest.mark.parametrize("form", ["model.safetensors", "pytorch_model.bin", "split"])
def test_a_full_state_dict(model, checkpoint, assert_repairs, tmp_path, form):
    state, expected = model.state_dict(), damage.tensors_in(checkpoint)
    if form == "split":
        placed = {name: f"model-{index % 2}.safetensors" for index, name in enumerate(state)}
        for file in set(placed.values()):
            save_file({k: v for k, v in state.items() if placed[k] == file}, checkpoint / file)
        (checkpoint / "model.safetensors.index.json").write_text(json.dumps({"weight_map": placed}))
    else:
        (torch.save if form.endswith("bin") else save_file)(state, checkpoint / form)
    (checkpoint / WEIGHTS).unlink()
    assert_repairs(checkpoint)
    damage.assert_same_tensors(tmp_path / "out", expected)


# These save something that they compute from their parameters, or keep it outside their state_dict.
NOT_IN_THE_STATE = {"CARTRIDGE", "CPT", "P_TUNING", "SHIRA", "XLORA"}
LORA_OPTIONS = {
    "DoRA": {"use_dora": True},
    "saved modules": {"modules_to_save": ["lm_head"]},
    "resized": {"vocabulary": 100},
    "embeddings": {"target_modules": ["embed_tokens", "q_proj"]},
}


@pytest.mark.core
@pytest.mark.parametrize("name", [*METHODS, *LORA_OPTIONS])
def test_every_method_from_a_state_dict_is_the_stock_save_or_refused(base, tmp_path, name):
    try:
        options = LORA_OPTIONS.get(name)
        model = damage.lora_model(base, **options) if options else method_model(name, base, tmp_path)
    except ImportError as error:
        pytest.skip(str(error))
    folder = tmp_path / "saved"
    model.eval().save_pretrained(folder)
    expected = damage.tensors_in(folder)
    # PEFT 0.18 saves RandLoRA's shared projections once more for each module, and loads them from either.
    for key in [key for key in expected if key.endswith(("_proj.randlora_A", "_proj.randlora_B"))]:
        assert torch.equal(expected.pop(key), expected[f"base_model.{key.rpartition('.')[2]}"])
    (folder / WEIGHTS).unlink()
    torch.save(model.state_dict(), folder / "pytorch_model.bin")
    report = repair(folder, tmp_path / "out")
    assert report.ok or name in NOT_IN_THE_STATE, told(report)
    if report.ok:
        damage.assert_same_tensors(tmp_path / "out", expected)


def test_adaloras_pruned_ranks(base, tmp_path):
    model = method_model("ADALORA", base, tmp_path)
    names = [name for name, _ in model.base_model.model.named_parameters() if ".lora_E." in name]
    model.peft_config["default"].rank_pattern = {
        n: [i % 4 < k for i in range(12)] for k, n in enumerate(names)
    }
    model.save_pretrained(tmp_path / "saved")
    expected = damage.tensors_in(tmp_path / "saved")
    (tmp_path / "saved" / WEIGHTS).unlink()
    torch.save(model.state_dict(), tmp_path / "saved/pytorch_model.bin")
    assert repair(tmp_path / "saved", tmp_path / "out").ok
    damage.assert_same_tensors(tmp_path / "out", expected)


def test_a_merged_model_has_no_adapter(base, checkpoint, assert_refuses):
    transformers.AutoModelForCausalLM.from_pretrained(base).save_pretrained(checkpoint)
    empty_all(checkpoint)
    assert "no tensors of this adapter" in assert_refuses(checkpoint)


NOTHING_TO_REBUILD_FROM = {
    "NaN": lambda f: damage.rewrite(f, lambda t: t[f"{Q0}.lora_A.weight"][0, 0].fill_(torch.nan)),
    "empty": empty_all,
    "A without B": damage.without(f"{Q0}.lora_B"),
    "the last layer": damage.without(".layers.1."),
    "cut short": damage.in_bytes(lambda data: data[:-8]),
    "every B zero": damage.each_tensor(lambda name, tensor: tensor * ("lora_A" in name)),
    "lora_alpha 0": lambda f: damage.edit_config(f, lora_alpha=0),
    "r": lambda f: damage.edit_config(f, r=8),
    "no config": lambda f: (f / CONFIG).unlink(),
}


@pytest.mark.parametrize("form", NOTHING_TO_REBUILD_FROM)
def test_invents_nothing_and_takes_no_other_step(checkpoint, assert_refuses, form):
    NOTHING_TO_REBUILD_FROM[form](checkpoint)
    assert f"newest sound checkpoint is {checkpoint.with_name('checkpoint-2')}" in assert_refuses(checkpoint)


def test_a_file_under_another_name_is_not_replaced_by_its_neighbour(checkpoint, assert_refuses):
    (checkpoint / "epoch1.safetensors").write_bytes(b"")
    assert_refuses(checkpoint / "epoch1.safetensors")


def test_a_state_dict_that_is_named(model, checkpoint, assert_repairs, tmp_path):
    expected = damage.tensors_in(checkpoint)
    (checkpoint / WEIGHTS).unlink()
    torch.save(model.state_dict(), checkpoint / "pytorch_model.bin")
    assert_repairs(checkpoint / "pytorch_model.bin")
    damage.assert_same_tensors(tmp_path / "out", expected)


def test_a_stale_copy_gives_way_to_this_steps_weights(model, checkpoint, assert_repairs, tmp_path):
    shutil.copy(checkpoint.with_name("checkpoint-2") / WEIGHTS, checkpoint)
    assert codes(repair(checkpoint, tmp_path / "as-it-is"), "warning") == {"adapter-unchanged"}
    torch.save(model.state_dict(), checkpoint / "pytorch_model.bin")
    assert_repairs(checkpoint)


def test_a_config_that_is_given(checkpoint, assert_repairs):
    damage.edit_config(checkpoint, lora_alpha=0)
    assert_repairs(checkpoint, config=checkpoint.with_name("checkpoint-2") / CONFIG)


def test_a_config_that_would_leave_tensors_out_is_refused(checkpoint, tmp_path):
    damage.edit_config(checkpoint.with_name("checkpoint-2"), target_modules=["q_proj"])
    report = repair(checkpoint, tmp_path / "out", config=checkpoint.with_name("checkpoint-2"))
    assert not report.ok
    assert "no place for 4 of 8 tensors" in told(report)


def test_the_record_restores_a_config(checkpoint, assert_repairs):
    damage.add_digests(checkpoint)
    damage.edit_config(checkpoint, r=8, lora_alpha=1)
    assert "restored from the record" in assert_repairs(checkpoint)


def test_a_final_adapter_comes_from_a_checkpoint_only_with_evidence(
    checkpoint, assert_refuses, assert_repairs
):
    run = checkpoint.parent
    for name in (WEIGHTS, CONFIG):
        shutil.copy(checkpoint / name, run)
    empty_all(run)
    assert f"newest sound checkpoint is {checkpoint}" in assert_refuses(run)
    damage.write_state(run, 4)
    assert "checkpoint-4" in assert_repairs(run)


def test_digests_find_the_same_weights_anywhere_in_the_run(checkpoint, assert_repairs):
    final = shutil.copytree(checkpoint, checkpoint.with_name("final_adapter"))
    damage.add_digests(final)
    damage.flip_bit(final / WEIGHTS, -4)
    assert "checkpoint-4" in assert_repairs(final)


def test_the_seal_tells_a_swapped_file_from_the_right_one(model, checkpoint, assert_repairs):
    model.save_pretrained(checkpoint / "mine")
    damage.add_seal(checkpoint, damage.add_digests(checkpoint))
    shutil.copy(checkpoint.with_name("checkpoint-2") / WEIGHTS, checkpoint)
    assert "subfolder mine" in assert_repairs(checkpoint)


def test_named_adapters_keep_their_subfolders(base, tmp_path):
    model = damage.lora_model(base)
    model.add_adapter(
        "other", type(model.peft_config["default"])(target_modules=["k_proj"], init_lora_weights=False)
    )
    model.save_pretrained(tmp_path / "checkpoint-2")
    expected = {inside: damage.tensors_in(tmp_path / "checkpoint-2" / inside) for inside in (".", "other")}
    torch.save(model.state_dict(), tmp_path / "checkpoint-2/pytorch_model.bin")
    for inside in expected:
        empty_all(tmp_path / "checkpoint-2" / inside)
    assert repair(tmp_path / "checkpoint-2", tmp_path / "out").ok
    for inside, tensors in expected.items():
        damage.assert_same_tensors(tmp_path / "out" / inside, tensors)


def test_named_adapters_whose_names_sound_like_copies(base, checkpoint, assert_refuses, tmp_path):
    model, folder = damage.lora_model(base), checkpoint.with_name("checkpoint-6")
    for name in ("sft_adapter", "dpo_adapter"):
        model.add_adapter(name, lora_config(init_lora_weights=False))
    model.save_pretrained(folder, selected_adapters=["sft_adapter", "dpo_adapter"])
    assert repair(folder, tmp_path / "out").ok
    for name in ("sft_adapter", "dpo_adapter"):
        damage.assert_same_tensors(tmp_path / "out" / name, damage.tensors_in(folder / name))
    (folder / "dpo_adapter" / WEIGHTS).write_bytes(b"")
    assert "good copy" not in told(verify(folder))
    assert_refuses(folder / "dpo_adapter")


def test_what_belongs_with_the_adapter_goes_along_and_the_rest_is_named(checkpoint, assert_repairs, tmp_path):
    (checkpoint / "additional_chat_templates").mkdir()
    texts = ["additional_chat_templates/tools.jinja", "source.spm", "qwen.tiktoken", "tokenization_qwen.py"]
    for name in [*texts, "notes.pdf"]:
        (checkpoint / name).write_text(name)
    torch.save({"v_head.summary.bias": torch.ones(1)}, checkpoint / "pytorch_model.bin")
    torch.save({"projector.weight": torch.ones(2, 2)}, checkpoint / "non_lora_trainables.bin")
    assert "Not copied: notes.pdf." in assert_repairs(checkpoint)
    for name in [*texts, "pytorch_model.bin", "non_lora_trainables.bin"]:
        assert (tmp_path / "out" / name).read_bytes() == (checkpoint / name).read_bytes()


def test_a_doubt_is_not_hidden_behind_digests(checkpoint, tmp_path):
    damage.edit_config(checkpoint, modules_to_save=["projector"])
    assert codes(repair(checkpoint, tmp_path / "out"), "warning") == {"tensors-missing"}
    assert codes(verify(tmp_path / "out"), "warning") == {"tensors-missing"}


def test_the_output_must_be_new_or_empty_and_outside(checkpoint, tmp_path, assert_repairs):
    before = damage.snapshot(tmp_path)
    for output in (
        checkpoint,
        checkpoint / "fixed",
        checkpoint.with_name("checkpoint-2"),
        checkpoint / CONFIG,
    ):
        with pytest.raises(SafeSaveError, match="bad-argument"):
            repair(checkpoint, output)
    assert damage.snapshot(tmp_path) == before
    (tmp_path / "out").mkdir()
    assert_repairs(checkpoint)
    assert {path.name for path in (tmp_path / "out").iterdir()} == {WEIGHTS, CONFIG, "README.md"}


def test_a_full_disk_leaves_nothing(checkpoint, tmp_path, monkeypatch):
    def no_space(*args):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(atomic, "copy_file", no_space)
    with pytest.raises(SafeSaveError, match="No space left"):
        repair(checkpoint, tmp_path / "new/out")
    assert [path.name for path in tmp_path.iterdir()] == ["run"]


@pytest.mark.parametrize(("name", "dtype"), [("BF16", torch.bfloat16), ("F16", torch.float16)])
def test_masters_are_rounded_as_torch_rounds(name, dtype):
    bits = torch.randint(-(2**31), 2**31, (100_000,), generator=torch.Generator().manual_seed(0)).int()
    ties = [(bits & ~mask) | (mask + 1) >> 1 for mask in (0xFFFF, 0x1FFF)]
    values = torch.cat([bits, *ties]).view(torch.float32)
    found = torch.frombuffer(bytearray(cast(values.numpy().data.cast("B"), "F32", name)), dtype=dtype)
    torch.testing.assert_close(found, values.to(dtype), rtol=0, atol=0, equal_nan=True)
