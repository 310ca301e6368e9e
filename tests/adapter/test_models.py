"""Kinds of model, and adapters that change while the run goes on."""

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

from hf_safe_save import SafeAdapterSave, save_adapter, verify
from support import oracle, ranks
from support.backends import cases, needs_newest, world_of
from support.models import save_tiny_llama, token_rows
from support.training import lora, lora_config, on, resized, train

IDS = oracle.PROBE["input_ids"]
LAYERS = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 4}


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def t5():
    config = transformers.T5Config(
        vocab_size=96, d_model=32, d_ff=64, d_kv=8, num_layers=1, num_heads=4, decoder_start_token_id=0
    )
    adapter = peft.LoraConfig(task_type="SEQ_2_SEQ_LM", r=4)
    return (
        transformers.AutoModelForSeq2SeqLM,
        config,
        adapter,
        token_rows(),
        {"input_ids": IDS, "decoder_input_ids": IDS},
    )


def vit():
    config = transformers.ViTConfig(image_size=16, patch_size=8, **LAYERS)
    adapter = peft.LoraConfig(r=4, target_modules=r".*\.(query|q_proj)", modules_to_save=["classifier"])
    rows = [{"pixel_values": image, "labels": index % 2} for index, image in enumerate(noise(16, 3, 16, 16))]
    return (
        transformers.AutoModelForImageClassification,
        config,
        adapter,
        rows,
        {"pixel_values": noise(2, 3, 16, 16)},
    )


def resnet():
    auto, _, _, rows, inputs = vit()
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1])
    return (
        auto,
        config,
        peft.LoraConfig(r=2, target_modules=["convolution"], modules_to_save=["classifier"]),
        rows,
        inputs,
    )


def whisper():
    sides = {
        f"{side}_{name}": n
        for side in ("encoder", "decoder")
        for name, n in (("layers", 1), ("attention_heads", 4), ("ffn_dim", 64))
    }
    tokens = {
        "pad_token_id": 0,
        "bos_token_id": 1,
        "eos_token_id": 2,
        "decoder_start_token_id": 1,
        "begin_suppress_tokens": None,
    }
    config = transformers.WhisperConfig(
        vocab_size=96, d_model=32, num_mel_bins=8, max_source_positions=8, **sides, **tokens
    )
    rows = [{"input_features": sound, "labels": IDS[0]} for sound in noise(16, 8, 16)]
    inputs = {"input_features": noise(2, 8, 16), "decoder_input_ids": IDS}
    return (
        transformers.AutoModelForSpeechSeq2Seq,
        config,
        peft.LoraConfig(r=4, target_modules=["q_proj"]),
        rows,
        inputs,
    )


def mixture_of_experts():
    config = transformers.Qwen3MoeConfig(
        vocab_size=96,
        num_experts=3,
        num_experts_per_tok=2,
        moe_intermediate_size=16,
        num_key_value_heads=4,
        **LAYERS,
    )
    adapter = peft.LoraConfig(r=2, target_modules=["q_proj"], target_parameters=["experts.down_proj"])
    return transformers.AutoModelForCausalLM, config, adapter, token_rows(), oracle.PROBE


@pytest.mark.parametrize("backend", ["single", "zero3"])
@pytest.mark.parametrize(
    "kind", [t5, vit, resnet, whisper, pytest.param(mixture_of_experts, marks=needs_newest)]
)
def test_kinds_of_model(tmp_path, kind, backend):
    auto, config, adapter, rows, inputs = kind()
    base = tmp_path / "base"
    auto.from_config(config).save_pretrained(base)

    def job(folder, callbacks):
        model = peft.get_peft_model(auto.from_pretrained(base), adapter)
        options = {"model": model, "rows": rows, "tokenizer": False, "remove_unused_columns": False}
        trainer = train(backend, base, tmp_path / folder, callbacks, auto=auto, **options)
        return {"logits": oracle.live_logits(trainer, inputs)}

    first = ranks.run(world_of(backend), lambda: job("ours", [SafeAdapterSave()]))[0]
    assert (
        oracle.distance(base, tmp_path / "ours/checkpoint-4", first.value["logits"], inputs, auto=auto) < 1e-5
    )
    assert verify(tmp_path / "ours").ok
    # BatchNorm's statistics are trained, and stock PEFT drops them.
    assert first.logged("[base-tensors-saved]") == first.logged("hf_safe_save WARNING") == (kind is resnet)
    if kind is resnet and backend == "single":
        stock = ranks.run(1, lambda: job("stock", []))[0].value
        assert oracle.is_wrong(base, tmp_path / "stock/checkpoint-4", stock, inputs=inputs, auto=auto)


def test_batch_norm_that_stays_in_eval_mode_is_not_saved(tmp_path):
    auto, config, adapter, rows, _ = resnet()
    auto.from_config(config).save_pretrained(tmp_path / "base")

    def adapt(model):
        for module in model.modules():
            if isinstance(module, torch.nn.BatchNorm2d):
                module.eval().train = lambda mode: None
        return peft.get_peft_model(model, adapter)

    options = {"adapt": adapt, "auto": auto, "rows": rows, "tokenizer": False, "remove_unused_columns": False}
    ranks.run(1, lambda: bool(train("single", tmp_path / "base", tmp_path, [SafeAdapterSave()], **options)))
    assert not [
        key for key in load_file(tmp_path / "final_adapter/adapter_model.safetensors") if "running" in key
    ]


@pytest.mark.parametrize("backend", cases("single", "zero3", "fsdp1", "fsdp2"))
def test_tied_embeddings_that_were_resized(tmp_path, backend):
    base = save_tiny_llama(tmp_path / "base", tie_word_embeddings=True)
    job = lambda: oracle.observe(train(backend, base, tmp_path, [SafeAdapterSave()], adapt=resized))  # noqa: E731
    oracle.assert_holds(
        base, tmp_path / "checkpoint-4", ranks.run(world_of(backend), job)[0].value, vocabulary=100
    )


@needs_newest
@pytest.mark.parametrize("backend", ["single", "ddp"])
def test_a_4_bit_base(tmp_path, backend):
    base = save_tiny_llama(tmp_path / "base", hidden_size=64, intermediate_size=128)
    load = {
        "quantization_config": transformers.BitsAndBytesConfig(load_in_4bit=True),
        "device_map": {"": "cpu"},
    }

    def job():
        trainer = train(backend, base, tmp_path, [SafeAdapterSave()], load=load)
        assert any(type(p).__name__ == "Params4bit" for p in trainer.model.parameters())
        return oracle.distance(base, tmp_path / "checkpoint-4", oracle.live_logits(trainer), load=load)

    first = ranks.run(world_of(backend), job)[0]
    assert first.value < 1e-5
    assert all("lora_" in key for key in load_file(tmp_path / "checkpoint-4/adapter_model.safetensors"))


@pytest.mark.core
@pytest.mark.parametrize("backend", ["single", "zero3"])
def test_adalora_after_pruning_to_rank_0(base, tmp_path, backend):
    def adapt(model):
        config = peft.AdaLoraConfig(
            task_type="CAUSAL_LM",
            target_modules=["q_proj"],
            init_r=4,
            target_r=2,
            total_step=4,
            orth_reg_weight=1e-9,
        )
        return peft.get_peft_model(model, config)

    def job():
        model = adapt(transformers.AutoModelForCausalLM.from_pretrained(base))
        pattern = {}
        for name, parameter in model.base_model.model.named_parameters():
            if "lora_E" in name:
                pattern[name] = [False] * 4 if pattern else [True, False, True, False]
                parameter.data = torch.tensor(pattern[name]).float().view(4, 1) * 50
        trainer = train(backend, base, tmp_path, [SafeAdapterSave()], model=model, learning_rate=0.0)
        model.peft_config["default"].rank_pattern = pattern
        trainer.save_model()
        return oracle.live_logits(trainer)

    logits = ranks.run(world_of(backend), job)[0].value
    shapes = {
        tuple(t.shape)
        for key, t in load_file(tmp_path / "adapter_model.safetensors").items()
        if "lora_A" in key
    }
    assert shapes == {(2, 32), (0, 32)}
    assert oracle.distance(base, tmp_path, logits) < 1e-5
    assert verify(tmp_path / "adapter_model.safetensors").ok


@needs_newest
def test_a_loaded_vblora_has_infinite_logits_and_is_fine(base, tmp_path):
    config = peft.VBLoRAConfig(
        target_modules=["q_proj"], num_vectors=8, vector_length=8, save_only_topk_weights=True
    )
    peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(base), config).save_pretrained(
        tmp_path
    )
    model = oracle.reload(base, tmp_path)
    model.peft_config["default"].save_only_topk_weights = False
    assert save_adapter(model, tmp_path / "again").ok
    assert any(t.isinf().any() for t in load_file(tmp_path / "again/adapter_model.safetensors").values())
    assert verify(tmp_path / "again").ok


@pytest.mark.parametrize("backend", cases("single", "zero3", "fsdp2"))
def test_an_adapter_with_another_name(base, tmp_path, backend):
    def job(**options):
        def adapt(model):
            return peft.get_peft_model(model, lora_config(), adapter_name="policy")

        return oracle.observe(train(backend, base, tmp_path, [SafeAdapterSave()], adapt=adapt, **options))

    live = ranks.run(world_of(backend), job)[0].value
    assert not (tmp_path / "checkpoint-4/adapter_model.safetensors").exists()
    oracle.assert_same_lora(tmp_path / "checkpoint-4/policy", live["parameters"], "policy")
    assert oracle.distance(base, tmp_path / "final_adapter/policy", live["logits"]) < 1e-5
    resumed = ranks.run(world_of(backend), lambda: job(resume=tmp_path / "checkpoint-2"))[0].value
    assert torch.equal(resumed["logits"], live["logits"])


@pytest.mark.parametrize("backend", cases("single", "zero3", core=["single"], exhaustive=["ddp"]))
def test_an_adapter_added_between_saves(base, tmp_path, backend):
    def add(args, state, control, model):
        model.add_adapter("late", lora_config(init_lora_weights=False))
        model.set_adapter("default")

    callbacks = [SafeAdapterSave(), on("on_step_end", add, step=4)]
    # DeepSpeed's own checkpoint fails on parameters that it has never seen.
    options = {"save_only_model": backend == "zero3"}
    live = ranks.run(
        world_of(backend),
        lambda: oracle.live_parameters(train(backend, base, tmp_path, callbacks, **options).model),
    )
    assert not (tmp_path / "checkpoint-2/late").exists()
    oracle.assert_same_lora(tmp_path / "checkpoint-4/late", live[0].value, "late")


@pytest.mark.core
def test_a_vocabulary_resized_between_saves(base, tmp_path):
    grow = on(
        "on_step_end", lambda a, s, c, model: model.resize_token_embeddings(100, mean_resizing=False), step=3
    )
    live = ranks.run(1, lambda: oracle.observe(train("single", base, tmp_path, [SafeAdapterSave(), grow])))[
        0
    ].value
    assert len(load_file(tmp_path / "checkpoint-2/adapter_model.safetensors")) == 8
    oracle.assert_holds(base, tmp_path / "checkpoint-4", live, vocabulary=100)


def test_weights_that_accelerate_has_offloaded(base, tmp_path):
    import accelerate

    model = lora(transformers.AutoModelForCausalLM.from_pretrained(base), init_lora_weights=False)
    live = oracle.live_parameters(model)
    accelerate.disk_offload(model, str(tmp_path / "offload"), execution_device=torch.device("cpu"))
    assert all(parameter.is_meta for parameter in model.parameters())
    save_adapter(model, tmp_path)
    oracle.assert_same_lora(tmp_path, live)
