"""Healthy files that are not a current PEFT's are named for what they are, and are not called damaged."""

import fractions
import json
import shutil

import peft
import pytest
import torch
import transformers
from safetensors.torch import save_file

from hf_safe_save import SafeSaveError, cli, repair, verify
from support import damage, ranks
from support.damage import CONFIG, WEIGHTS, codes, edit_config, told

pytestmark = pytest.mark.core


def tensors(name, *keys):
    return lambda folder, base: save_file({key: torch.ones(2, 2) for key in keys}, folder / name)


def mlx(folder, base):
    tensors("adapters.safetensors", "model.layers.0.self_attn.q_proj.lora_a")(folder, base)
    (folder / CONFIG).write_text(json.dumps({"fine_tune_type": "lora", "lora_parameters": {"rank": 8}}))


def merged(folder, base, **options):
    damage.lora_model(base).merge_and_unload().save_pretrained(folder, **options)


def axolotl(folder, base):
    peft.LoraConfig(target_modules=["q_proj"]).save_pretrained(folder)
    for name in ("config.json", "tokenizer.json"):
        shutil.copy(base / name, folder)


def full_checkpoint(folder, base):
    merged(folder / "checkpoint-2", base)
    damage.write_state(folder / "checkpoint-2", 2)


FOLDERS = {
    "merged": ("a full model", merged),
    "merged, split": ("a full model", lambda folder, base: merged(folder, base, max_shard_size="20kB")),
    "a run without PEFT": ("a full model", full_checkpoint),
    "GGUF": ("GGUF", lambda folder, base: (folder / "lora-F16.gguf").write_bytes(b"GGUF\3" + bytes(99))),
    "mlx-lm": ("mlx-lm", mlx),
    "diffusers": ("diffusers", tensors("pytorch_lora_weights.safetensors", "unet.to_q.lora_A.weight")),
    "kohya": ("style.safetensors", tensors("style.safetensors", "lora_unet_to_q.lora_down.weight")),
    "axolotl": ("axolotl", axolotl),
    "anything": ("notes.txt", lambda folder, base: (folder / "notes.txt").write_text("mine")),
}


def assert_named(path, words):
    report = verify(path)
    assert codes(report) == {"not-an-adapter"}, told(report)
    assert words in told(report)
    assert cli.main(["verify", str(path)]) == 2


@pytest.mark.parametrize("name", FOLDERS)
def test_alone_it_is_named_and_beside_an_adapter_it_is_no_fault(base, adapter, tmp_path, name):
    words, build = FOLDERS[name]
    (folder := tmp_path / "other").mkdir()
    build(folder, base)
    assert_named(folder, words)
    with pytest.raises(SafeSaveError, match="not-an-adapter"):
        repair(folder, tmp_path / "out")
    for file in (*folder.glob("*.safetensors"), *folder.glob("*.gguf")):
        assert_named(file, "This is ")
    assert cli.main(["verify", "--strict", str(tmp_path)]) == 0
    assert [part.path for part in verify(tmp_path).parts] == [str(adapter)]
    folder.rename(adapter / "other")
    assert repair(adapter, tmp_path / "out").ok


@pytest.mark.parametrize("has_lora", [False, True])
def test_accelerates_state(base, tmp_path, has_lora):
    model, folder = damage.lora_model(base), tmp_path / "checkpoint-2"
    model.save_pretrained(tmp_path / "stock")

    def body():
        from accelerate import Accelerator

        accelerator = Accelerator(cpu=True)
        accelerator.prepare(model if has_lora else model.merge_and_unload())
        accelerator.save_state(folder)

    ranks.run(1, body)
    assert_named(folder, "accelerate's save_state")
    assert ("--config" in told(verify(folder))) == has_lora
    if has_lora:
        assert repair(folder, tmp_path / "out", config=tmp_path / "stock").ok
        damage.assert_same_tensors(tmp_path / "out", damage.tensors_in(tmp_path / "stock"))


def lightning(model, **hyper_parameters):
    """The keys of Lightning 2.6, in its order."""
    return {
        "epoch": 0,
        "global_step": 2,
        "pytorch-lightning_version": "2.6.6",
        "state_dict": {f"model.{key}": value for key, value in model.state_dict().items()},
        "loops": {"fit_loop": {"state_dict": {}}},
        "optimizer_states": [torch.optim.AdamW(model.parameters()).state_dict()],
        "hyper_parameters": hyper_parameters,
    }


def own_state(model, **more):
    optimizer = torch.optim.AdamW(model.parameters())
    return {"model": model.state_dict(), "optimizer": optimizer.state_dict(), **more}


UNLISTED = fractions.Fraction(1, 3)
STATES = {
    "lora.ckpt": ("PyTorch Lightning", lightning),
    "full.ckpt": ("PyTorch Lightning", lambda model: lightning(model.merge_and_unload())),
    "classes.ckpt": ("PyTorch Lightning", lambda model: lightning(model, rate=UNLISTED)),
    "state.pt": ("a training state", lambda model: own_state(model, base_model="some/name")),
    "classes.pt": ("fractions.Fraction, which is not on the", lambda model: own_state(model, rate=UNLISTED)),
    "optimizer.pt": ("an optimizer's state", lambda model: own_state(model)["optimizer"]),
    "rng_state_1.pth": ("random generators", lambda _: {"python": (3, ()), "cpu": torch.get_rng_state()}),
    "training_args.bin": ("arguments", lambda _: transformers.TrainingArguments("out", use_cpu=True)),
}


@pytest.mark.parametrize("is_archive", [True, False])
@pytest.mark.parametrize("name", STATES)
def test_a_training_state_is_named_wherever_it_lies(base, adapter, tmp_path, name, is_archive):
    words, build = STATES[name]
    (folder := tmp_path / "checkpoint-2").mkdir()
    torch.save(build(damage.lora_model(base)), folder / name, _use_new_zipfile_serialization=is_archive)
    for path in (folder / name, (folder / name).as_uri(), shutil.copy(folder / name, adapter)):
        assert_named(path, words)
    damage.assert_clean(verify(adapter))
    if name.startswith(("optimizer", "rng_state", "training_args")):
        # This is what is left of a Trainer's checkpoint.
        assert "weights-missing" in codes(verify(folder))
    else:
        assert_named(folder, words)
        damage.write_state(folder, 2)
        assert "weights-missing" in codes(verify(folder))


@pytest.mark.parametrize(
    ("name", "code"), [("lora.ckpt", "wrong-format"), ("classes.ckpt", "pickle-refused")]
)
def test_a_training_state_under_pefts_name_is_damage(base, adapter, name, code):
    damage.as_pickle(adapter, STATES[name][1](damage.lora_model(base)))
    assert codes(verify(adapter)) == codes(verify(adapter / damage.PICKLED)) == {code}


def test_a_state_that_is_cut_short_and_an_adapter_without_data_are_damage(base, adapter):
    torch.save(lightning(damage.lora_model(base)), adapter / "last.ckpt")
    damage.in_bytes(lambda data: data[:-100], "last.ckpt")(adapter)
    assert codes(verify(adapter / "last.ckpt")) == {"file-truncated"}
    torch.save(damage.tensors_in(adapter), adapter / "lora.pt")
    damage.assert_clean(verify(adapter / "lora.pt"))
    torch.save(
        {key: value.to("meta") for key, value in damage.tensors_in(adapter).items()}, adapter / "lora.pt"
    )
    assert codes(verify(adapter / "lora.pt")) == {"wrong-format"}


def test_a_config_above_checkpoints_is_a_run_in_progress(adapter, tmp_path):
    run = shutil.copytree(adapter, tmp_path / "run/checkpoint-2").parent
    shutil.copy(adapter / CONFIG, run)
    report = verify(run)
    damage.assert_clean(report)
    assert "a run in progress" in told(report)
    # A model card shows that the final save had begun.
    shutil.copy(adapter / "README.md", run)
    assert codes(verify(run)) == {"weights-missing"}


@pytest.mark.parametrize("keys", ["PEFT's", "a value head's", "none"])
def test_a_full_model_in_an_adapters_place_is_still_damage(base, tmp_path, keys):
    states = {
        "PEFT's": damage.lora_model(base).state_dict(),
        "a value head's": {"v_head.bias": torch.ones(1)},
    }
    save_file(states.get(keys, {}), tmp_path / "model.safetensors")
    assert "weights-missing" in codes(verify(tmp_path))


@pytest.mark.parametrize("thirds", [[True, False, True], [True]])
@pytest.mark.parametrize("rank", [4, 8])
def test_the_layout_of_2023_is_named_under_any_config(adapter, tmp_path, thirds, rank):
    module, count = f"{damage.PREFIX}transformer.h.0.attn.c_attn", sum(thirds)
    shapes = {"lora_A": (4 * count, 32), "lora_B": (32 * count, 4, 1)}
    save_file(
        {f"{module}.{part}.weight": torch.ones(size) for part, size in shapes.items()}, adapter / WEIGHTS
    )
    edit_config(
        adapter, enable_lora=thirds, target_modules=["c_attn"], r=rank, base_model_name_or_path="no/such"
    )
    report = verify(adapter)
    assert codes(report) == {"old-layout"}
    assert "enable_lora" in told(report)
    assert "edited" not in told(report)
    assert "--config" not in told(report)
    repaired = repair(adapter, tmp_path / "out")
    assert "old-layout" in codes(repaired)
    assert "--config" not in told(repaired)
