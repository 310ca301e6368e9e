"""Runs that exit 0 and lose weights without the callback. Each is also run without it, as the control."""

import functools

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

from hf_safe_save import SafeAdapterSave
from support import oracle, ranks
from support.backends import NEWEST, cases, needs_add_adapter, needs_newest, world_of
from support.models import token_rows
from support.training import lora, lora_config, on, resized, train


def with_and_without(backend, base, tmp_path, extra=(), **options):
    """Rank 0's outcome with the callback, and what it observed without."""

    def job(name, callbacks):
        return oracle.observe(train(backend, base, tmp_path / name, [*callbacks, *extra], **options))

    ours = ranks.run(world_of(backend), lambda: job("ours", [SafeAdapterSave()]))[0]
    return ours, ranks.run(world_of(backend), lambda: job("stock", []))[0].value


def save_by_hand():
    def save(args, state, control, model):
        model.save_pretrained(f"{args.output_dir}/checkpoint-{state.global_step}/pt_lora_model")

    return on("on_save", save)


@pytest.mark.core
def test_a_callback_that_calls_save_pretrained_under_zero3(base, tmp_path):
    adapt = functools.partial(resized, modules_to_save=["embed_tokens", "lm_head"])
    zero = {"stage3_gather_16bit_weights_on_model_save": True}
    options = {"adapt": adapt, "rows": token_rows(vocabulary=100), "zero": zero}
    ours, stock = with_and_without("zero3", base, tmp_path, [save_by_hand()], **options)
    for folder in ("checkpoint-4", "checkpoint-4/pt_lora_model"):
        oracle.assert_holds(base, tmp_path / "ours" / folder, ours.value, vocabulary=100)
    assert oracle.is_wrong(base, tmp_path / "stock/checkpoint-4/pt_lora_model", stock, vocabulary=100)


@pytest.mark.core
def test_only_some_tensors_are_empty_with_offloaded_parameters(base, tmp_path):
    zero = {"stage3_param_persistence_threshold": 200, "offload_param": {"device": "cpu"}}
    adapt = functools.partial(lora, target_modules=["q_proj", "up_proj"])
    ours, _ = with_and_without("zero3", base, tmp_path, [save_by_hand()], adapt=adapt, zero=zero)
    oracle.assert_holds(base, tmp_path / "ours/checkpoint-4/pt_lora_model", ours.value)
    stock = load_file(tmp_path / "stock/checkpoint-4/pt_lora_model/adapter_model.safetensors")
    assert {tensor.numel() == 0 for tensor in stock.values()} == {True, False}


@pytest.mark.core
def test_a_resized_vocabulary_under_zero3(base, tmp_path):
    ours, stock = with_and_without("zero3", base, tmp_path, adapt=resized)
    oracle.assert_holds(base, tmp_path / "ours/checkpoint-4", ours.value, vocabulary=100)
    assert oracle.is_wrong(base, tmp_path / "stock/checkpoint-4", stock, vocabulary=100)


@needs_newest
def test_a_resized_output_layer_beside_a_targeted_embedding(base, tmp_path):
    adapt = functools.partial(resized, target_modules=["q_proj", "embed_tokens"])
    ours, stock = with_and_without("single", base, tmp_path, adapt=adapt)
    assert oracle.distance(base, tmp_path / "ours/checkpoint-4", ours.value["logits"], vocabulary=100) < 1e-5
    assert oracle.is_wrong(base, tmp_path / "stock/checkpoint-4", stock, vocabulary=100)


@pytest.mark.core
def test_a_second_frozen_adapter_under_zero3(base, tmp_path):
    def adapt(model):
        model = lora(model)
        model.add_adapter("default_ref", lora_config(r=2, init_lora_weights=False))
        model.set_adapter("default")
        return model

    ours, stock = with_and_without("zero3", base, tmp_path, adapt=adapt)
    oracle.assert_holds(base, tmp_path / "ours/checkpoint-4", ours.value)
    oracle.assert_same_lora(
        tmp_path / "ours/checkpoint-4/default_ref", ours.value["parameters"], "default_ref"
    )
    with pytest.raises(AssertionError):
        oracle.assert_same_lora(
            tmp_path / "stock/checkpoint-4/default_ref", stock["parameters"], "default_ref"
        )


@needs_add_adapter
@pytest.mark.parametrize("backend", cases("single", "zero3", "fsdp2"))
def test_adapters_added_by_transformers(base, tmp_path, backend):
    def adapt(model):
        model.add_adapter(lora_config(), adapter_name="default")
        return model

    ours, stock = with_and_without(backend, base, tmp_path, adapt=adapt)
    for folder in ("checkpoint-4", "final_adapter"):
        oracle.assert_holds(base, tmp_path / "ours" / folder, ours.value)
    if backend == "single":
        oracle.assert_same_files(tmp_path / "ours/checkpoint-4", tmp_path / "stock/checkpoint-4")
        assert (tmp_path / "ours/checkpoint-4/generation_config.json").exists()
    if backend == "zero3":
        assert oracle.is_wrong(base, tmp_path / "stock/checkpoint-4", stock)


@pytest.mark.core
def test_a_compiled_model(base, tmp_path):
    def adapt(model):
        return torch.compile(lora(model), backend="eager", disable=False)

    def job(name, callbacks):
        # The wrapper is what breaks the save. Tracing it would only take time.
        torch._dynamo.config.disable = True
        trainer = train("single", base, tmp_path / name, callbacks, adapt=adapt, remove_unused_columns=False)
        assert type(trainer.model).__name__ == "OptimizedModule"
        return oracle.observe(trainer)

    ours = ranks.run(1, lambda: job("ours", [SafeAdapterSave()]))[0].value
    stock = ranks.run(1, lambda: job("stock", []))[0].value
    oracle.assert_holds(base, tmp_path / "ours/checkpoint-4", ours)
    assert oracle.is_wrong(base, tmp_path / "stock/checkpoint-4", stock)


@pytest.mark.parametrize("backend", cases("single", "zero3", "fsdp1", "fsdp2"))
def test_base_parameters_unfrozen_by_hand(base, tmp_path, backend):
    def adapt(model):
        model = lora(model)
        for name, parameter in model.named_parameters():
            if name.endswith(("model.norm.weight", "0.self_attn.q_proj.base_layer.weight")):
                parameter.requires_grad_(True)
        return model

    ours, stock = with_and_without(backend, base, tmp_path, adapt=adapt)
    oracle.assert_holds(base, tmp_path / "ours/checkpoint-4", ours.value)
    assert oracle.is_wrong(base, tmp_path / "stock/checkpoint-4", stock)
    assert ours.logged("[base-tensors-saved]") == 1
    assert all(ours.logged(words) for words in ("4.2 kB", "vLLM", "save_trained_base_weights=False"))


def test_the_option_leaves_trained_base_weights_out(base, tmp_path):
    def adapt(model):
        model = lora(model)
        model.base_model.model.model.norm.weight.requires_grad_(True)
        return model

    callback = SafeAdapterSave(save_trained_base_weights=False)
    (only,) = ranks.run(1, lambda: bool(train("single", base, tmp_path, [callback], adapt=adapt)))
    assert all("lora_" in key for key in load_file(tmp_path / "final_adapter/adapter_model.safetensors"))
    assert not only.logged("hf_safe_save WARNING")


def test_a_parameter_that_trained_for_a_while_stays_in_the_file(base, tmp_path):
    def adapt(model):
        model = lora(model)
        model.base_model.model.model.norm.weight.requires_grad_(True)
        return model

    freeze = on(
        "on_step_end", lambda a, s, c, model: model.base_model.model.model.norm.requires_grad_(False), step=1
    )
    ours, _ = with_and_without("single", base, tmp_path, [freeze], adapt=adapt)
    oracle.assert_holds(base, tmp_path / "ours/checkpoint-4", ours.value)


@needs_newest
@pytest.mark.parametrize("backend", ["fsdp1", "fsdp2"])
def test_fsdp_with_sharded_state_dicts(base, tmp_path, backend):
    fsdp = {"state_dict_type": "SHARDED_STATE_DICT"}
    ours, _ = with_and_without(backend, base, tmp_path, fsdp=fsdp)
    oracle.assert_holds(base, tmp_path / "ours/checkpoint-4", ours.value)
    assert not (tmp_path / "stock/checkpoint-4/adapter_model.safetensors").exists()
    for path in (tmp_path / "stock/checkpoint-4").rglob("*.distcp"):
        assert path.read_bytes() == (tmp_path / "ours" / path.relative_to(tmp_path / "stock")).read_bytes()


@pytest.mark.parametrize("backend", cases("single", "zero3", "fsdp1"))
def test_task_heads_and_biases(tmp_path, backend):
    if backend == "zero3" and not NEWEST:
        pytest.skip("older ZeRO-3 cannot train the bias of a frozen layer")
    config = transformers.BertConfig(
        vocab_size=96, hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=4
    )
    transformers.BertModel(config).save_pretrained(tmp_path / "base")
    auto = transformers.AutoModelForSequenceClassification
    rows = [{"input_ids": row["input_ids"], "labels": index % 2} for index, row in enumerate(token_rows())]

    def job():
        def adapt(model):
            return peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_CLS", r=4, bias="all"))

        options = {"adapt": adapt, "auto": auto, "rows": rows, "tokenizer": False}
        return oracle.observe(
            train(backend, tmp_path / "base", tmp_path / "run", [SafeAdapterSave()], **options)
        )

    first = ranks.run(world_of(backend), job)[0]
    oracle.assert_holds(tmp_path / "base", tmp_path / "run/checkpoint-4", first.value, auto=auto)
    assert not (NEWEST and first.logged("hf_safe_save WARNING"))
