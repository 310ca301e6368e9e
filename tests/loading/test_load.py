"""`load`, and the card's lines with stock libraries alone, each give the live model in a new process."""

import json
import os
import re
import shutil
from pathlib import Path

import huggingface_hub.constants
import peft
import pytest
import torch
import transformers
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from hf_safe_save import SafeAdapterSave, SafeSaveError, load, merge, save_adapter, verify
from support import oracle, ranks
from support.backends import cases, needs_add_adapter, needs_newest, world_of
from support.merging import trained
from support.models import save_tiny_llama, token_rows
from support.training import lora, lora_config, resized, train

CAUSAL, CLASSIFIER = transformers.AutoModelForCausalLM, transformers.AutoModelForSequenceClassification
WEIGHTS = "adapter_model.safetensors"
# The second row is padded with token 5, by which a classifier finds its end.
PADDED = {"input_ids": torch.tensor([[*range(10, 22)], [*range(30, 38), 5, 5, 5, 5]])}
LABELLED = [
    {"input_ids": row["input_ids"], "labels": torch.tensor(i % 3)} for i, row in enumerate(token_rows())
]
ROPE = {"rope_type": "linear", "factor": 4.0}
ROPE = (
    {"rope_parameters": {**ROPE, "rope_theta": 10.0}}
    if hasattr(transformers.LlamaConfig(), "rope_parameters")
    else {"rope_scaling": ROPE, "rope_theta": 10.0}
)


def behaviour(model):
    """What a user sees of a model."""
    inner = model.get_base_model() if isinstance(model, peft.PeftModel) else model
    with torch.no_grad():
        seen = {"logits": model(**PADDED).logits}
        if inner.can_generate():
            seen["tokens"] = model.generate(input_ids=PADDED["input_ids"][:1], do_sample=False)
    return seen, (inner.config.id2label, inner.config.problem_type, type(inner).__name__)


def card_code(folder):
    (code,) = (
        b
        for b in re.findall(r"```python\n(.*?)\n```", (folder / "README.md").read_text(), re.S)
        if "Peft" in b
    )
    assert "hf_safe_save" not in code
    return code


def by_the_card(folder):
    scope = {}
    exec(card_code(folder), scope)
    return scope["model"]


def assert_gives(open_model, folder, live):
    def body():
        torch.manual_seed(1234)
        model = open_model(folder)
        assert not model.training
        return behaviour(model)

    seen, settings = ranks.run(1, body)[0].value
    assert settings == live[1]
    torch.testing.assert_close(seen, live[0], atol=1e-5, rtol=0)


def setting(**fields):
    def adapt(model):
        model.config.update(fields)
        return lora(model, task_type=None)

    return adapt


def with_new_padding(model):
    model = resized(model)
    model.config.pad_token_id = 99
    return model


def generating(model):
    model.generation_config.update(max_new_tokens=3, suppress_tokens=list(range(2, 90)), eos_token_id=[95, 2])
    return lora(model)


def generating_outside(model):
    model = lora(model)
    model.generation_config = transformers.GenerationConfig(max_new_tokens=2)
    return model


def with_a_short_name(model):
    model = lora(model)
    model.add_adapter("de", lora_config(target_modules=["up_proj"]))
    return model


def lokr_in_16_bits(model):
    config = peft.LoKrConfig(r=4, target_modules=["q_proj"])
    return peft.get_peft_model(model, config, autocast_adapter_dtype=False)


def two_active(model):
    model = lora(model)
    for name in ("style", "unused"):
        model.add_adapter(name, lora_config(init_lora_weights=False, target_modules=["up_proj"]))
    model.base_model.set_adapter(["style", "default"])
    return model


def named(model):
    return peft.get_peft_model(model, lora_config(), "style")


def added_by_transformers(model):
    model.add_adapter(lora_config())
    return model


def in_16_bits(model):
    return peft.get_peft_model(model, lora_config(), autocast_adapter_dtype=False)


def classifier(adapt=lambda model: lora(model, task_type="SEQ_CLS"), **load):
    labels = {"id2label": {0: "no", 1: "```\n# é'\"", 2: "2"}, "pad_token_id": 5}
    return {
        "auto": CLASSIFIER,
        "load": {**labels, **load},
        "rows": LABELLED,
        "adapt": adapt,
        "label_names": ["labels"],
    }


def multi_label():
    rows = [{**row, "labels": torch.eye(3)[row["labels"]]} for row in LABELLED]
    return {**classifier(problem_type="multi_label_classification"), "rows": rows}


def four_bits(model):
    return lora(peft.prepare_model_for_kbit_training(model, use_gradient_checkpointing=False))


core = pytest.mark.core
SCRIPTS = [
    pytest.param({}, id="plain", marks=core),
    pytest.param(classifier(), id="three labels", marks=core),
    pytest.param(multi_label(), id="multi-label"),
    pytest.param(
        classifier(setting(pad_token_id=5), pad_token_id=None), id="a frozen head, padding set late"
    ),
    pytest.param({"load": {"rms_norm_eps": 0.01, **ROPE}}, id="epsilon and rope", marks=core),
    pytest.param(
        {"adapt": setting(rms_norm_eps=0.01, **ROPE)}, id="the same, set too late to count", marks=core
    ),
    pytest.param({"adapt": setting(hidden_act="relu")}, id="an activation, set too late", marks=core),
    pytest.param({"adapt": setting(attention_bias=True)}, id="biases, set too late"),
    pytest.param(
        {"adapt": setting(tie_word_embeddings=False), "load": "tied"}, id="untied too late", marks=core
    ),
    pytest.param({"adapt": generating_outside}, id="the PeftModel's generation config"),
    pytest.param({"adapt": with_a_short_name}, id="a name that is part of any key"),
    pytest.param({"adapt": lambda model: lora(model.to(torch.bfloat16))}, id="cast down, with rope's table"),
    pytest.param({"load": {"torch_dtype": torch.bfloat16}, "adapt": lokr_in_16_bits}, id="bf16 LoKr"),
    pytest.param({"adapt": setting(is_causal=False)}, id="not causal", marks=needs_newest),
    pytest.param({"adapt": with_new_padding}, id="resized, with a new padding token", marks=core),
    pytest.param({"adapt": lambda model: resized(model, 80), "rows": token_rows(vocabulary=80)}, id="shrunk"),
    pytest.param({"adapt": generating}, id="generation config", marks=core),
    pytest.param({"adapt": two_active}, id="two of three active", marks=core),
    pytest.param({"adapt": named}, id="named"),
    pytest.param({"adapt": added_by_transformers}, id="added by transformers", marks=needs_add_adapter),
    pytest.param({"load": {"torch_dtype": torch.bfloat16}}, id="bf16 base", marks=core),
    pytest.param({"load": {"torch_dtype": torch.bfloat16}, "adapt": in_16_bits}, id="bf16 adapter"),
    pytest.param({"load": {"torch_dtype": torch.bfloat16}, "adapt": lambda m: lora(m.float())}, id="cast up"),
    pytest.param({"load": {"attn_implementation": "eager"}}, id="eager"),
    pytest.param({"adapt": lambda m: lora(m, init_lora_weights="pissa_niter_1")}, id="fast pissa"),
    pytest.param({"adapt": four_bits, "load": "4 bits"}, id="qlora", marks=needs_newest),
]


@pytest.mark.parametrize("script", SCRIPTS)
def test_the_model_as_it_was_trained(base, tmp_path, script):
    def body():
        options, folder = dict(script), base
        if options.get("load") == "4 bits":
            # On a CPU, bitsandbytes evaluates only layers that are as wide as its blocks.
            folder = save_tiny_llama(tmp_path.with_name("wide"), hidden_size=64)
            quantized = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
            options["load"] = {"quantization_config": quantized, "device_map": "cpu", "dtype": torch.bfloat16}
        elif options.get("load") == "tied":
            folder, options["load"] = (
                save_tiny_llama(tmp_path.with_name("tied"), tie_word_embeddings=True),
                {},
            )
        trainer = train("single", folder, tmp_path, [SafeAdapterSave()], tokenizer=False, **options)
        return behaviour(trainer.model.eval())

    (outcome,) = ranks.run(1, body)
    assert outcome.logged("hf_safe_save WARNING") == outcome.logged("[base-tensors-saved]")
    assert not list(tmp_path.glob("**/config.json"))
    assert_gives(load, tmp_path / "checkpoint-4", outcome.value)
    assert_gives(load, tmp_path, outcome.value)
    assert_gives(by_the_card, tmp_path / "final_adapter", outcome.value)


@pytest.mark.parametrize("backend", cases("zero3", "fsdp2", exhaustive=["fsdp1", "tp"]))
def test_a_sharded_run_records_the_same(base, tmp_path, backend):
    def body():
        return oracle.observe(
            train(backend, base, tmp_path, [SafeAdapterSave()], load={"rms_norm_eps": 0.01})
        )

    logits = ranks.run(world_of(backend), body)[0].value["logits"]
    assert oracle.distance(base, tmp_path / "final_adapter", logits) > 1e-3
    for model in (load(tmp_path), by_the_card(tmp_path / "final_adapter")):
        torch.testing.assert_close(model(**oracle.PROBE).logits, logits)


@needs_newest
def test_a_setting_of_one_part_of_the_model(tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4}
    text, vision = (
        {**sizes, "model_type": "llama", "vocab_size": 96},
        {**sizes, "model_type": "clip_vision_model"},
    )
    kind = transformers.LlavaForConditionalGeneration
    config = kind.config_class(text_config=text, vision_config={**vision, "image_size": 16, "patch_size": 8})
    kind(config).save_pretrained(tmp_path / "base")
    config.text_config.rms_norm_eps = 0.01
    model = trained(kind.from_pretrained(tmp_path / "base", config=config), lora_config(task_type=None))
    assert not save_adapter(model, tmp_path / "out").findings
    torch.testing.assert_close(load(tmp_path / "out")(**PADDED).logits, model(**PADDED).logits)


@core
def test_a_pickled_adapter_has_the_record_too(base, tmp_path):
    model = trained(CAUSAL.from_pretrained(base, rms_norm_eps=0.01), lora_config())
    save_adapter(model, tmp_path, safe_serialization=False)
    assert_gives(load, tmp_path, behaviour(model))
    tensors = torch.load(tmp_path / "adapter_model.bin", weights_only=True)
    next(iter(tensors.values())).mul_(2)
    torch.save(tensors, tmp_path / "adapter_model.bin")
    assert [finding.code for finding in verify(tmp_path).findings] == ["unproven"]


def test_a_runs_folder_stands_for_what_was_saved_last(base, tmp_path):
    def body():
        model = train("single", base, tmp_path, [SafeAdapterSave()]).model.eval()
        final = behaviour(model)
        for name, parameter in model.named_parameters():
            parameter.data *= 3 if "lora_B" in name else 1
        model.save_pretrained(tmp_path)
        return final, behaviour(model)

    final, later = ranks.run(1, body)[0].value
    assert_gives(load, tmp_path, later)
    # As the copy is that a push makes of a checkpoint.
    os.utime(tmp_path / WEIGHTS, (0, 0))
    assert_gives(load, tmp_path, final)


def test_options_win_over_the_record(base, tmp_path):
    save_adapter(trained(CAUSAL.from_pretrained(base, rms_norm_eps=0.01), lora_config()), tmp_path)
    model = load(tmp_path, torch_dtype=torch.bfloat16, rms_norm_eps=0.5).get_base_model()
    assert (model.lm_head.weight.dtype, model.model.norm.variance_epsilon) == (torch.bfloat16, 0.5)


@core
@pytest.mark.parametrize(
    "kind", ["three labels", "one label", "resized", pytest.param("prompt", marks=needs_newest)]
)
def test_a_folder_that_stock_wrote(base, tmp_path, kind):
    if kind == "resized":
        (model := CAUSAL.from_pretrained(base)).resize_token_embeddings(100, mean_resizing=False)
        config = lora_config()
    else:
        model = CLASSIFIER.from_pretrained(base, num_labels=1 if kind == "one label" else 3)
        prompt = peft.PromptTuningConfig(task_type="SEQ_CLS", num_virtual_tokens=2)
        config = prompt if kind == "prompt" else lora_config(task_type="SEQ_CLS")
    (model := trained(model, config)).save_pretrained(tmp_path)
    assert_gives(load, tmp_path, behaviour(model))


@pytest.fixture
def saved(base, tmp_path):
    model = trained(CAUSAL.from_pretrained(base, rms_norm_eps=0.01), lora_config())
    save_adapter(model, tmp_path / "adapter")
    return tmp_path / "adapter", model


def edit_json(path, **fields):
    path.write_text(json.dumps({**json.loads(path.read_text()), **fields}))


def edit_bytes(path, old, new):
    assert old in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(old, new))


def flip_last_byte(folder):
    data = (folder / WEIGHTS).read_bytes()
    (folder / WEIGHTS).write_bytes(data[:-2] + bytes([data[-2] ^ 1]) + data[-1:])


def without_digests(edit):
    return lambda folder: save_file(edit(load_file(folder / WEIGHTS)), folder / WEIGHTS)


@pytest.mark.parametrize(
    ("damage", "code"),
    [
        (flip_last_byte, "digest-mismatch"),
        (lambda folder: edit_bytes(folder / WEIGHTS, b"0.01", b"0.03"), "digests-unreadable"),
        (lambda folder: os.truncate(folder / WEIGHTS, 9000), "file-truncated"),
        (lambda folder: (folder / WEIGHTS).unlink(), "weights-missing"),
        (lambda folder: (folder / "adapter_config.json").unlink(), "config-missing"),
        (lambda folder: edit_json(folder / "adapter_config.json", lora_alpha=64), "config-edited"),
        (without_digests(lambda t: {k: v for k, v in t.items() if "layers.1" not in k}), "tensors-missing"),
        (without_digests(lambda t: {f"_orig_mod.{k}": v for k, v in t.items()}), "keys-malformed"),
        (shutil.rmtree, "cannot-check"),
    ],
)
def test_a_damaged_folder_raises_with_the_cause(saved, damage, code):
    damage(saved[0])
    with pytest.raises(SafeSaveError, match=code):
        load(saved[0])


def test_another_base_raises_with_the_cause(base, saved, tmp_path):
    other = shutil.copytree(base, tmp_path / "other")
    assert_gives(lambda folder: load(folder, base=other), saved[0], behaviour(saved[1]))
    edit_json(other / "config.json", hidden_act="gelu")
    with pytest.raises(SafeSaveError, match=r"base-differs.*hidden_act is 'gelu' and was 'silu'"):
        load(saved[0], base=other)
    with pytest.raises(SafeSaveError, match="base-mismatch"):
        load(saved[0], base=save_tiny_llama(other, initializer_range=0.1))


def test_what_would_be_random_is_refused(base, tmp_path):
    config = lora_config(task_type=None)
    trained(CLASSIFIER.from_pretrained(base), config).save_pretrained(tmp_path / "stock")
    with pytest.raises(SafeSaveError, match=r"tensors-missing.*score\.weight"):
        load(tmp_path / "stock")
    save_adapter(resized(CAUSAL.from_pretrained(base)), tmp_path / "ours", save_embedding_layers=False)
    with pytest.raises(SafeSaveError, match="embed_tokens"):
        load(tmp_path / "ours")


def test_an_active_adapter_that_is_gone(base, tmp_path):
    save_adapter(two_active(CAUSAL.from_pretrained(base)), tmp_path)
    assert list(load(tmp_path / "unused").peft_config) == ["unused"]
    shutil.rmtree(tmp_path / "unused")
    assert load(tmp_path).active_adapters == ["style", "default"]
    shutil.rmtree(tmp_path / "style")
    with pytest.raises(SafeSaveError, match="'style' was active"):
        load(tmp_path)


def rewrite_record(folder, **fields):
    """As anybody could who publishes an adapter."""
    with safe_open(folder / WEIGHTS, "pt") as file:
        record = json.loads(file.metadata()["hf_safe_save"])
    record["model"].update(fields)
    save_file(load_file(folder / WEIGHTS), folder / WEIGHTS, {"hf_safe_save": json.dumps(record)})


def with_own_code(base, folder, witness):
    """A base whose class is in a file beside it."""
    shutil.copytree(base, folder)
    (folder / "mine.py").write_text(
        f"import transformers\nopen({str(witness)!r}, 'w')\nclass Mine(transformers.LlamaForCausalLM): pass\n"
    )
    edit_json(folder / "config.json", auto_map={"AutoModelForCausalLM": "mine.Mine"})
    return folder


def test_a_record_runs_no_code(base, saved, tmp_path):
    folder, witness = saved[0], tmp_path / "ran"
    other = with_own_code(base, tmp_path / "other", witness)
    code = {"auto_map": {"AutoModelForCausalLM": "mine.Mine"}, "trust_remote_code": True, "to_dict": 1}
    code.update(
        dict.fromkeys(["_attn_implementation", "attn_implementation", "__class__.x"], "nobody/kernel")
    )
    generation = {"custom_generate": str(other), "trust_remote_code": True}
    rewrite_record(folder, config={**code, "rms_norm_eps": 0.01}, generation_config=generation)
    model = load(folder, base=other)
    torch.testing.assert_close(model(**PADDED).logits, saved[1](**PADDED).logits)
    assert not {*code, *generation}.difference(["auto_map"]) & {
        *vars(model.config),
        *vars(model.generation_config),
    }
    for fields in (
        {"model_class": "Mine"},
        {"model_class": "pipeline"},
        {"quantization": {"quant_method": "fp8"}},
    ):
        rewrite_record(folder, **{"model_class": "LlamaForCausalLM", **fields})
        with pytest.raises(SafeSaveError, match="unsupported-setup"):
            load(folder, base=other)
    assert not witness.exists()


def test_the_bases_own_code_runs_when_the_user_trusts_it(base, tmp_path):
    other = with_own_code(base, tmp_path / "other", tmp_path / "ran")

    def body():
        transformers.dynamic_module_utils.HF_MODULES_CACHE = str(tmp_path / "modules")
        model = trained(CAUSAL.from_pretrained(other, trust_remote_code=True), lora_config())
        save_adapter(model, tmp_path / "out")
        return behaviour(model), behaviour(load(tmp_path / "out", trust_remote_code=True))

    live, loaded = ranks.run(1, body)[0].value
    torch.testing.assert_close(loaded[0], live[0])
    assert loaded[1][2] == "Mine"
    with pytest.raises(SafeSaveError, match="trust_remote_code=True"):
        load(tmp_path / "out")


@pytest.fixture
def cache(monkeypatch, tmp_path):
    """Puts a folder into the Hub's cache, which is all that can be reached."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))

    def put(name, folder, commit, ref="main"):
        repository = tmp_path / f"cache/models--{name.replace('/', '--')}"
        shutil.copytree(folder, repository / "snapshots" / (commit * 40), dirs_exist_ok=True)
        (repository / "refs").mkdir(exist_ok=True)
        (repository / "refs" / ref).write_text(commit * 40)

    return put


@pytest.mark.parametrize("revision", ["v1", None], ids=["pinned", "main moves on"])
def test_every_command_takes_the_revision_that_was_trained_on(base, tmp_path, cache, revision):
    cache("someone/base", base, "a", revision or "main")
    model = CAUSAL.from_pretrained(base)
    model.name_or_path = model.config._name_or_path = "someone/base"
    model = trained(model, lora_config(revision=revision))
    assert not save_adapter(model, tmp_path / "adapter").findings
    cache("someone/base", save_tiny_llama(tmp_path / "newer", initializer_range=0.1), "b")
    cache("someone/adapter", tmp_path / "adapter", "c")

    assert not verify(tmp_path / "adapter", base="someone/base").findings
    assert merge(tmp_path / "adapter", tmp_path / "merged", base="someone/base").proven
    assert_gives(load, "someone/adapter", behaviour(model))
    assert not verify(tmp_path / "adapter", base=tmp_path / "newer").ok


def test_a_pushed_run_loads_with_its_own_base(base, tmp_path, cache):
    def adapt(model):
        model.model.norm.weight.data *= 2
        return lora(model)

    def body():
        trainer = train(
            "single", base, tmp_path / "run", [SafeAdapterSave()], adapt=adapt, save_strategy="no"
        )
        trainer.save_model()
        return behaviour(trainer.model.eval())

    live = ranks.run(1, body)[0].value
    cache("someone/adapter", shutil.move(tmp_path / "run", tmp_path / "gone"), "c")
    assert_gives(load, "someone/adapter", live)


@needs_newest
def test_the_fixture_of_version_3_gives_its_model():
    """Three labels, a changed epsilon and a converted PiSSA. It is never regenerated."""
    fixture = Path(__file__).parents[1] / "fixtures"
    assert verify(fixture / "digests_v3", base=fixture / "digests_v2/base").proven
    model = load(fixture / "digests_v3", base=fixture / "digests_v2/base")
    assert model.config.id2label == {0: "a", 1: "b", 2: "c"}
    assert model(torch.arange(4, 8)[None]).logits[0].tolist() == pytest.approx(
        [-0.0284331, 0.0153362, -0.0367048], abs=1e-6
    )
