"""What `merge` refuses, what it says, and what it leaves on the disk."""

import errno
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import huggingface_hub.constants
import peft
import pytest
import torch

from hf_safe_save import SafeSaveError, merge, save_adapter, verify
from hf_safe_save.cli import main
from hf_safe_save.formats import model_files
from hf_safe_save.merging import merge as merging
from hf_safe_save.merging.layers import MergedWeights
from hf_safe_save.storage import atomic
from support.merging import CAUSAL, assert_computes, codes, edit_json, edit_tensors, load, lora, outputs
from support.models import save_tiny_llama

WEIGHTS = "adapter_model.safetensors"


@pytest.fixture(scope="module")
def saved(base, tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("saved"), lora(base)
    save_adapter(model, folder / "ours")
    model.save_pretrained(folder / "stock")
    return folder, outputs(model)


@pytest.fixture
def adapter(saved, tmp_path):
    return shutil.copytree(saved[0] / "ours", tmp_path / "adapter")


@pytest.fixture
def stock(saved, tmp_path):
    return shutil.copytree(saved[0] / "stock", tmp_path / "stock")


@pytest.fixture
def offline(monkeypatch, tmp_path):
    """The Hub's cache, which is empty."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))


def contents(*folders):
    paths = (path for folder in folders for path in [folder, *folder.rglob("*")])
    return {path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in paths}


def refusal(adapter, **options):
    """The report of a merge that must leave nothing behind."""
    before = contents(adapter.parent).keys()
    report = merge(adapter, adapter.parent / "new/merged", **options)
    assert not report.ok
    assert contents(adapter.parent).keys() == before
    return report


def test_the_command(base, saved, adapter, stock, tmp_path, capsys):
    before = contents(base, adapter), torch.get_rng_state()
    assert main(["merge", str(adapter), "--output", str(tmp_path / "merged")]) == 0
    assert capsys.readouterr().out.splitlines() == [
        "The adapter matches its digests, and samples of the base match the one that it was trained on.",
        f"Merged: {tmp_path / 'merged'}",
    ]
    assert contents(base, adapter) == before[0]
    assert torch.equal(torch.get_rng_state(), before[1])
    assert_computes(tmp_path / "merged", saved[1])
    assert main(["verify", "--strict", str(tmp_path / "merged")]) == 0
    assert "sound, proven by digests" in capsys.readouterr().out

    assert main(["merge", str(stock), "-o", str(tmp_path / "second"), "--json"]) == 0
    document = json.loads(capsys.readouterr().out)
    assert (document["command"], document["reports"][0]["proven"]) == ("merge", False)
    assert codes(verify(tmp_path / "second")) == ["unproven"]

    assert main(["merge", str(adapter), "-o", str(tmp_path / "merged")]) == 2
    assert main(["merge", str(tmp_path / "merged"), "-o", str(tmp_path / "third")]) == 2
    assert main(["merge", str(tmp_path / "gone"), "-o", str(tmp_path / "third")]) == 2
    os.truncate(adapter / WEIGHTS, 9000)
    assert main(["merge", str(adapter), "-o", str(tmp_path / "third")]) == 1
    assert "file-truncated" in capsys.readouterr().out
    assert not (tmp_path / "third").exists()


def test_a_runs_folder_stands_for_its_final_adapter(saved, adapter, tmp_path):
    shutil.copytree(adapter, tmp_path / "run/checkpoint-2")
    report = merge(tmp_path / "run", tmp_path / "unfinished")
    assert codes(report) == ["not-an-adapter"]
    assert "checkpoint-2" in report.findings[0].message

    adapter.rename(tmp_path / "run/final_adapter")
    assert merge(tmp_path / "run", tmp_path / "run/merged").proven
    assert_computes(tmp_path / "run/merged", saved[1])


def test_a_flipped_bit_in_the_adapter(adapter):
    data = bytearray((adapter / WEIGHTS).read_bytes())
    data[-4] ^= 1
    (adapter / WEIGHTS).write_bytes(data)
    assert "digest-mismatch" in codes(refusal(adapter), "error")


def test_another_base_of_the_same_shapes(base, adapter, tmp_path):
    other = shutil.copytree(base, tmp_path / "other")
    edit_tensors(other / "model.safetensors", lambda tensors: {k: v * 1.1 for k, v in tensors.items()})
    assert codes(refusal(adapter, base=other), "error") == ["base-mismatch"]


@pytest.mark.parametrize(
    ("config", "code"),
    [
        ({"num_hidden_layers": 1}, "base-lacks-module"),
        ({"num_hidden_layers": 3}, "tensors-missing"),
        ({"hidden_size": 16}, "base-shape"),
    ],
)
def test_every_tensor_has_a_place_and_every_place_a_tensor(stock, tmp_path, config, code):
    other = save_tiny_llama(tmp_path / "other", **config)
    assert codes(refusal(stock, base=other), "error") == [code]


def test_a_stray_tensor_in_the_adapter(stock):
    edit_tensors(stock / WEIGHTS, lambda tensors: {**tensors, "base_model.model.extra.weight": torch.ones(3)})
    assert "base_model.model.extra.weight" in refusal(stock).findings[-1].tensors


@pytest.mark.parametrize("change", ["weights", "config"])
def test_a_base_that_was_changed_in_memory(base, tmp_path, change):
    model = CAUSAL.from_pretrained(base, **({"rms_norm_eps": 0.01} if change == "config" else {}))
    if change == "weights":
        model.model.layers[0].mlp.up_proj.weight.data.mul_(3)
    model.save_pretrained(tmp_path / "changed")
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False))
    save_adapter(model, tmp_path / "adapter")
    assert merge(tmp_path / "adapter", tmp_path / "as named").proven
    assert_computes(tmp_path / "as named", outputs(model))

    model = peft.get_peft_model(
        model.unload(), peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)
    )
    save_adapter(model, tmp_path / "adapter", save_trained_base_weights=False)
    if change == "weights":
        assert "base-differs" in codes(refusal(tmp_path / "adapter"), "error")
    report = merge(tmp_path / "adapter", tmp_path / "merged", base=tmp_path / "changed")
    assert report.proven, report.findings
    assert_computes(tmp_path / "merged", outputs(model))


@pytest.mark.parametrize(
    ("damage", "code"),
    [
        (lambda base: edit_json(base / "config.json", quantization_config={"bits": 4}), "not-mergeable"),
        (lambda base: os.truncate(base / "model.safetensors", 50_000), "file-truncated"),
        (lambda base: (base / "model.safetensors").unlink(), "cannot-check"),
        (lambda base: (base / "config.json").write_text("{"), "cannot-check"),
        (lambda base: edit_json(base / "config.json", intermediate_size=48), "tensors-missing"),
        (
            lambda base: edit_tensors(base / "model.safetensors", lambda t: dict(list(t.items())[:-1])),
            "tensors-missing",
        ),
    ],
)
def test_a_base_that_cannot_be_used(base, stock, tmp_path, damage, code):
    damage(other := shutil.copytree(base, tmp_path / "other"))
    assert codes(refusal(stock, base=other), "error") == [code]


def test_a_base_whose_config_has_changed_since(base, adapter, tmp_path):
    edit_json((other := shutil.copytree(base, tmp_path / "other")) / "config.json", rms_norm_eps=0.1)
    assert codes(refusal(adapter, base=other), "error") == ["base-differs"]


def test_a_merge_that_is_not_what_the_layer_computed(adapter, monkeypatch):
    monkeypatch.setattr(peft.tuners.lora.Linear, "get_delta_weight", lambda layer, name: 0)
    assert codes(refusal(adapter), "error") == ["not-mergeable"]


def test_values_that_float16_cannot_hold(base, tmp_path):
    lora(base, size=500).save_pretrained(tmp_path / "adapter")
    assert codes(refusal(tmp_path / "adapter", dtype="float16"), "error") == ["not-finite"]


def test_shards(saved, adapter, tmp_path, monkeypatch):
    monkeypatch.setattr(model_files, "SHARD_BYTES", 30_000)
    counts = []
    merging.merge_with_progress(
        adapter, tmp_path / "out", None, None, lambda n: counts.append(-n) or counts.append
    )
    assert counts[0] < 0 == sum(counts)
    shards = sorted(tmp_path.glob("out/model-*.safetensors"))
    assert len(shards) > 3
    assert_computes(tmp_path / "out", saved[1])
    assert verify(tmp_path / "out").proven
    shards[1].unlink()
    assert codes(verify(tmp_path / "out"), "error") == ["weights-missing"]


def test_wrong_arguments(base, adapter, tmp_path):
    (tmp_path / "full").mkdir()
    (tmp_path / "full/mine").write_text("kept")
    before = contents(tmp_path, base)
    for output, options in [
        (tmp_path / "full", {}),
        (adapter / "merged", {}),
        (base / "merged", {}),
        (tmp_path / "new", {"dtype": "int8"}),
        (tmp_path / "new", {"original_base": "no"}),
        (None, {}),
    ]:
        with pytest.raises(SafeSaveError, match="bad-argument"):
            merge(adapter, output, **options)
    assert contents(tmp_path, base) == before


def test_too_little_disk_is_found_before_the_work(adapter, tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=50_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    monkeypatch.setattr(MergedWeights, "get", None)
    with pytest.raises(SafeSaveError, match=r"write-failed.*the disk has 50\.0 kB free"):
        merge(adapter, tmp_path / "merged")
    assert os.listdir(tmp_path) == ["adapter"]


@pytest.mark.parametrize("code", ["write-failed", "read-back-differs"])
def test_faulty_storage(adapter, tmp_path, monkeypatch, code):
    def write(file, chunks):
        file.write(b"".join(chunks)[::-1])
        if code == "write-failed":
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(atomic, "write_eagerly", write)
    with pytest.raises(SafeSaveError, match=code):
        merge(adapter, tmp_path / "merged")
    assert os.listdir(tmp_path) == ["adapter"]


@pytest.mark.parametrize("exists", [False, True])
def test_a_kill_leaves_nothing_that_loads(saved, adapter, tmp_path, exists):
    output = tmp_path / "models/merged"
    (output if exists else output.parent).mkdir(parents=True)
    if not (child := os.fork()):
        try:
            # The weights are written by then, and the tokenizer is next.
            atomic.copy_file = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
            merge(adapter, output)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == signal.SIGKILL
    (left,) = tmp_path.glob("models/**/model.safetensors")
    assert left.parent != output
    assert not list(tmp_path.glob("models/**/config.json"))
    assert merge(adapter, output).ok
    assert not left.parent.exists()
    assert_computes(output, saved[1])


def cached(cache, name, folder, commit="a" * 40, ref="main"):
    repository = cache / f"models--{name.replace('/', '--')}"
    shutil.copytree(folder, repository / "snapshots" / commit)
    (repository / "refs").mkdir(exist_ok=True)
    (repository / "refs" / ref).write_text(commit)


@pytest.mark.usefixtures("offline")
def test_hub_ids(base, saved, stock, tmp_path):
    edit_json(stock / "adapter_config.json", base_model_name_or_path="someone/base")
    report = refusal(stock)
    assert codes(report) == ["cannot-check"]
    assert "--base" in report.findings[0].message

    cached(tmp_path / "cache", "someone/adapter", stock)
    cached(tmp_path / "cache", "someone/base", base)
    assert merge("someone/adapter", tmp_path / "merged").ok
    assert_computes(tmp_path / "merged", saved[1])

    edit_json(stock / "adapter_config.json", revision="v1")
    assert "--revision v1" in refusal(stock).findings[0].message
    other = save_tiny_llama(tmp_path / "other", initializer_range=0.05)
    cached(tmp_path / "cache", "someone/base", other, "b" * 40, "v1")
    assert merge(stock, tmp_path / "pinned").ok
    assert_computes(tmp_path / "pinned", outputs(peft.PeftModel.from_pretrained(load(other), stock)))
    card = huggingface_hub.ModelCard.load(tmp_path / "pinned/README.md")
    assert (card.data.base_model, "b" * 40 in card.text) == ("someone/base", True)


@pytest.mark.exhaustive
def test_the_command_in_a_new_process(saved, adapter, tmp_path):
    command = [sys.executable, "-m", "hf_safe_save", "merge", adapter, "-o", tmp_path / "merged", "--json"]
    done = subprocess.run(command, capture_output=True, cwd=Path(__file__).parents[2])
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["reports"][0]["proven"]
    assert_computes(tmp_path / "merged", saved[1])
