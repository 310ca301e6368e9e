"""Which files and tensors come along with the merged weights, and the card that describes them."""

import json
import shutil
from types import SimpleNamespace

import huggingface_hub
import peft
import pytest
import torch
import transformers
from markdown_it import MarkdownIt
from safetensors.torch import save_file

from hf_safe_save import SafeAdapterSave, merge, save_adapter, verify
from support import ranks, training
from support.backends import needs_newest
from support.merging import (
    CAUSAL,
    assert_computes,
    codes,
    edit_json,
    edit_tensors,
    lora,
    outputs,
    tensors_in,
    trained,
)
from support.models import save_tiny_llama

OURS = {"README.md", "config.json", "model.safetensors", "safe_save_merged.json"}
HEAD = {"v_head.summary.weight": torch.ones(1, 32), "v_head.summary.bias": torch.ones(1)}


@pytest.fixture
def pair(base, tmp_path):
    """A base and an adapter that the test may change."""
    base = shutil.copytree(base, tmp_path / "base")
    save_adapter(lora(base), tmp_path / "adapter")
    return base, tmp_path / "adapter"


def put(folder, *files):
    for name in files:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(json.dumps({"from": folder.name}))


def merged(adapter):
    report = merge(adapter, output := adapter.parent / "merged")
    assert report.ok, report.findings
    assert verify(output).proven
    return output


def files_in(folder):
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}


def test_each_file_comes_along_unless_the_merge_outdates_it(pair):
    base, adapter = pair
    own = files_in(base)
    both = ["preprocessor_config.json", "prompts/system.txt"]
    only_base = ["LICENSE", "processor_config.json", "sparse_linear.pt", "prompts/other.txt"]
    put(base, *both, *only_base)
    put(base, "tf_model.h5", "pytorch_model.bin", "q4.gguf", "onnx/model.onnx", "onnx/config.json")
    put(base, "original/consolidated.00.pth", "original/params.json", ".gitattributes", ".cache/a.lock")
    put(adapter, *both, "args.json", "training_args.bin", "runs/a/events.out.tfevents.1", "all_results.json")
    shutil.copytree(adapter, adapter / "checkpoint-2")
    output = merged(adapter)
    assert files_in(output) == {*OURS, *own, *both, *only_base, "args.json"}
    sources = {name: json.loads((output / name).read_text())["from"] for name in (*both, *only_base)}
    assert sources == dict.fromkeys(both, "adapter") | dict.fromkeys(only_base, "base")


def test_nothing_comes_from_outside_the_saved_folder(base, tmp_path):
    model = peft.get_peft_model(CAUSAL.from_pretrained(base), peft.LoraConfig(), "style")
    save_adapter(model, tmp_path / "saved")
    put(tmp_path, "private.txt", "README.md")
    adapter = (tmp_path / "saved/style").rename(tmp_path / "style")
    (adapter / "notes.txt").symlink_to(tmp_path / "private.txt")
    assert files_in(merged(adapter)) == OURS | files_in(base)


def test_files_that_the_hubs_cache_lacks_are_fetched(base, tmp_path, monkeypatch):
    remote = shutil.copytree(base, tmp_path / "remote")
    put(remote, "LICENSE", "1_Pooling/config.json", "onnx/model.onnx", "onnx/config.json")
    cached = shutil.copytree(base, tmp_path / "cache/models--someone--base/snapshots" / ("a" * 40))
    tree = [SimpleNamespace(path=name, size=1) for name in files_in(remote)]
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(huggingface_hub, "list_repo_tree", lambda *_, **__: tree)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda _, name, **__: put(cached, name))
    lora(cached).save_pretrained(tmp_path / "adapter")
    assert files_in(merged(tmp_path / "adapter")) - OURS - files_in(base) == {
        "LICENSE",
        "1_Pooling/config.json",
    }
    assert not (cached / "onnx").exists()


@pytest.mark.core
def test_no_file_of_the_base_overrules_the_adapters_tokenizer(pair):
    base, adapter = pair
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    tokenizer.eos_token = "w7"
    tokenizer.save_pretrained(adapter)
    (base / "chat_template.jinja").write_text("the base's")
    (base / "special_tokens_map.json").write_text('{"eos_token": "</s>"}')
    for name in ("chat_template.jinja", "special_tokens_map.json"):
        (adapter / name).unlink(missing_ok=True)
    # Older releases keep the template in the tokenizer's config.
    edit_json(adapter / "tokenizer_config.json", chat_template="the adapter's")
    loaded = transformers.AutoTokenizer.from_pretrained(merged(adapter))
    assert (loaded.eos_token, loaded.chat_template) == ("w7", "the adapter's")


@needs_newest
def test_a_processor_of_which_the_trainer_had_only_one_part(pair):
    base, adapter = pair
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    transformers.LlavaProcessor(transformers.CLIPImageProcessor(), tokenizer, patch_size=8).save_pretrained(
        base
    )
    transformers.CLIPImageProcessor(crop_size=16).save_pretrained(adapter)
    processor = transformers.AutoProcessor.from_pretrained(merged(adapter))
    assert (processor.patch_size, processor.image_processor.crop_size["height"]) == (8, 16)


@pytest.mark.parametrize("has_own", [False, True])
def test_the_modules_of_sentence_transformers(pair, has_own):
    base, adapter = pair
    put(base, "1_Pooling/config.json", "2_Dense/config.json", "2_Dense/model.safetensors")
    for folder in (base, adapter)[: 1 + has_own]:
        (folder / "modules.json").write_text(json.dumps([{"path": p} for p in ("", "1_Pooling", "2_Dense")]))
    if has_own:
        put(adapter, "1_Pooling/config.json", "2_Dense/config.json", "2_Dense/pytorch_model.bin")
    output, source = merged(adapter), adapter if has_own else base
    for module in ("1_Pooling", "2_Dense"):
        expected = {path.name: path.read_bytes() for path in (source / module).iterdir()}
        assert {path.name: path.read_bytes() for path in (output / module).iterdir()} == expected


@pytest.mark.parametrize("task", ["CAUSAL_LM", "SEQ_CLS"])
def test_tensors_that_the_class_has_no_place_for(tmp_path, task):
    base = save_tiny_llama(tmp_path / "base")
    extra = {"mtp.fc.weight": torch.randn(32, 64), "model.layers.2.eh_proj.weight": torch.randn(3).half()}
    edit_tensors(base / "model.safetensors", lambda tensors: tensors | extra)
    auto = CAUSAL if task == "CAUSAL_LM" else transformers.AutoModelForSequenceClassification
    model = trained(auto.from_pretrained(base), peft.LoraConfig(task_type=task))
    save_adapter(model, tmp_path / "adapter")
    stored = tensors_in(output := merged(tmp_path / "adapter"))
    torch.testing.assert_close({key: stored[key] for key in extra}, extra, atol=0, rtol=0)
    assert ("lm_head.weight" in stored) == (task == "CAUSAL_LM")
    torch.testing.assert_close(outputs(auto.from_pretrained(output)), outputs(model))


def test_a_value_head_lies_where_its_framework_reads_it(pair):
    _, adapter = pair
    save_file(HEAD, adapter / "value_head.safetensors")
    torch.save(HEAD, adapter / "pytorch_model.bin")
    output = merged(adapter)
    assert (output / "value_head.safetensors").read_bytes() == (
        adapter / "value_head.safetensors"
    ).read_bytes()
    torch.testing.assert_close({key: tensors_in(output)[key] for key in HEAD}, HEAD, atol=0, rtol=0)
    assert not (output / "pytorch_model.bin").exists()

    (adapter / "value_head.safetensors").write_bytes(b"")
    assert codes(merge(adapter, output.with_name("second")), "error") == ["file-empty"]


def test_weights_that_llavas_scripts_keep_beside_the_adapter(base, tmp_path):
    model, key = lora(base), "base_model.model.model.norm.weight"
    model.save_pretrained(tmp_path / "adapter")
    torch.save({key: model.get_parameter(key).data.mul_(2)}, tmp_path / "adapter/non_lora_trainables.bin")
    assert_computes(merged(tmp_path / "adapter"), outputs(model))


def test_the_card_of_a_run(base, tmp_path):
    base = shutil.copytree(base, tmp_path / "a `base` [link](x) <b>")
    (base / "README.md").write_text('---\nlicense: "mit\\nevil: 1"\n---\n# The base\n')
    ranks.run(1, lambda: training.train("single", base, tmp_path / "run", [SafeAdapterSave()]) and None)
    for source, step in (("run", 4), ("run/checkpoint-2", 2)):
        report = merge(tmp_path / source, output := tmp_path / f"merged-{step}")
        assert (report.proven, report.findings) == (True, ())
        card = huggingface_hub.ModelCard.load(output / "README.md")
        assert card.data.to_dict() == {"library_name": "transformers", "license": "mit\nevil: 1"}
        spans = [span for block in MarkdownIt().parse(card.text) for span in block.children or ()]
        assert {span.type for span in spans} == {"text", "code_inline"}
        adapter = tmp_path / ("run/final_adapter" if step == 4 else source)
        assert {str(base), str(adapter), f"Training step: {step}"} <= {span.content for span in spans}
        assert not {"training_args.bin", "optimizer.pt", "trainer_state.json"} & files_in(output)

    shutil.copytree(tmp_path / "run/final_adapter", tmp_path / "run", dirs_exist_ok=True)
    (tmp_path / "run/safe_save_final.json").unlink()
    assert "Training step: 4" in (merged(tmp_path / "run") / "README.md").read_text()
