"""The frozen base is not what loading it gives: the save is exact all the same, or the user is told."""

import json

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

from hf_safe_save import SafeAdapterSave, save_adapter, verify
from support import oracle, ranks
from support.backends import TRANSFORMERS, cases, needs_add_adapter
from support.models import VOCABULARY, save_tiny_llama, token_rows
from support.protected import fine_tune
from support.training import lora, lora_config, on, train

CLASSIFIER = transformers.AutoModelForSequenceClassification
SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
LABELLED = [
    {"input_ids": row["input_ids"], "labels": torch.tensor(i % 2)} for i, row in enumerate(token_rows())
]
exhaustive = pytest.mark.exhaustive


def codes(path):
    return {finding.code for finding in verify(path).findings}


def base_keys(folder):
    return {key for key in load_file(folder / "adapter_model.safetensors") if ".lora_" not in key}


@pytest.fixture(scope="module")
def deberta(tmp_path_factory):
    """A masked-LM checkpoint, from which a classifier's pooler is drawn at random."""
    folder = tmp_path_factory.mktemp("deberta")
    config = transformers.DebertaV2Config(
        **SIZES, vocab_size=VOCABULARY, pooler_hidden_size=32, initializer_range=0.2
    )
    torch.manual_seed(0)
    transformers.DebertaV2ForMaskedLM(config).save_pretrained(folder)
    return folder


def classifying(**options):
    def adapt(model):
        return peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_CLS"))

    return {"adapt": adapt, "auto": CLASSIFIER, "rows": LABELLED, "tokenizer": False, **options}


@pytest.mark.core
def test_a_pooler_drawn_at_random_is_lost_without_us(deberta, tmp_path):
    stock = fine_tune("single", deberta, tmp_path, safe=False, **classifying())
    assert oracle.is_wrong(deberta, tmp_path / "checkpoint-4", stock.value, auto=CLASSIFIER)


@pytest.mark.parametrize("backend", [*cases("single", "zero3"), pytest.param("ddp", marks=exhaustive)])
def test_a_pooler_drawn_at_random_is_saved_and_comes_back_on_resume(deberta, tmp_path, backend):
    first = fine_tune(backend, deberta, tmp_path / "first", **classifying())
    oracle.assert_holds(deberta, tmp_path / "first/final_adapter", first.value, auto=CLASSIFIER)
    assert "pooler.dense.weight" in first.log
    assert not codes(tmp_path / "first")

    def other_pooler(model):
        torch.manual_seed(7)
        if backend != "zero3":
            torch.nn.init.normal_(model.pooler.dense.weight)
        else:
            model.pooler.dense.weight.ds_tensor.normal_()
        return classifying()["adapt"](model)

    options = classifying(adapt=other_pooler, resume=str(tmp_path / "first/checkpoint-2"))
    second = fine_tune(backend, deberta, tmp_path / "second", **options)
    assert torch.allclose(second.value["logits"], first.value["logits"], atol=1e-5)
    oracle.assert_holds(deberta, tmp_path / "second/final_adapter", second.value, auto=CLASSIFIER)


@pytest.mark.core
@pytest.mark.skipif(TRANSFORMERS.major > 4, reason="the Trainer no longer pickles weights")
def test_a_pickled_checkpoint_brings_the_pooler_back_too(deberta, tmp_path):
    fine_tune("single", deberta, tmp_path, **classifying(save_safetensors=False, max_steps=2))
    outcome = fine_tune("single", deberta, tmp_path, **classifying(save_safetensors=False, resume=True))
    assert not outcome.logged("[resume-inexact]")
    assert (
        oracle.distance(deberta, tmp_path / "final_adapter", outcome.value["logits"], auto=CLASSIFIER) < 1e-5
    )


def test_what_is_left_out_on_request_is_named(deberta, tmp_path):
    outcome = fine_tune(
        "single", deberta, tmp_path, safe={"save_trained_base_weights": False}, **classifying()
    )
    assert outcome.logged("[base-differs]") == 1
    assert "pooler.dense.weight" in outcome.log
    assert not outcome.logged("Saved and verified")
    assert not [key for key in base_keys(tmp_path / "final_adapter") if "pooler" in key]
    assert codes(tmp_path / "final_adapter") == {"base-differs"}


def added_by_transformers(model):
    model.add_adapter(lora_config(task_type="SEQ_CLS"))
    return model


@pytest.mark.parametrize(
    "adapt",
    [
        pytest.param(lambda model: lora(model, task_type=None), id="no task type"),
        pytest.param(added_by_transformers, marks=needs_add_adapter),
    ],
)
def test_a_fresh_head_that_is_frozen(base, tmp_path, adapt):
    outcome = fine_tune("single", base, tmp_path, **classifying(adapt=adapt, label_names=["labels"]))
    oracle.assert_holds(base, tmp_path / "final_adapter", outcome.value, auto=CLASSIFIER)
    assert not codes(tmp_path / "final_adapter")


def edit_one_row(model):
    weight = model.get_input_embeddings().weight
    if hasattr(weight, "ds_tensor"):
        import deepspeed

        with deepspeed.zero.GatheredParameters([weight], modifier_rank=0):
            weight.data[22] += 0.1
            weight.data[VOCABULARY - 10] += 0.1
    else:
        weight.data[22] += 0.1
    return lora(model)


@pytest.mark.parametrize(
    "backend",
    [*cases("single", "fsdp2"), *(pytest.param(b, marks=exhaustive) for b in ("zero3", "fsdp1", "zero2"))],
)
def test_one_edited_row_of_the_embedding(base, tmp_path, backend):
    outcome = fine_tune(backend, base, tmp_path, adapt=edit_one_row)
    oracle.assert_holds(base, tmp_path / "final_adapter", outcome.value)
    assert base_keys(tmp_path / "checkpoint-2") == {"base_model.model.model.embed_tokens.weight"}


@pytest.mark.parametrize("backend", cases("zero3", "fsdp1", "tp"))
def test_one_edited_element_on_the_last_rank(base, tmp_path, backend):
    def edit(args, state, control, model):
        weight = model.get_output_embeddings().weight
        if backend == "fsdp1":
            with type(trainers[0]).summon_full_params(trainers[0]):
                model.get_output_embeddings().weight.data[-3, 5] += 1
        elif ranks.rank() == 1:
            local = weight.ds_tensor if backend == "zero3" else weight.data.to_local()
            local.view(-1)[-75] += 1

    trainers = []

    def body():
        from support.training import build_trainer

        trainer = build_trainer(backend, base, tmp_path, [SafeAdapterSave()], max_steps=1)
        trainer.add_callback(
            on("on_train_begin", lambda *a: (trainers.append(trainer.model_wrapped), edit(*a)))
        )
        trainer.train()

    ranks.run(2, body)
    saved = load_file(tmp_path / "final_adapter/adapter_model.safetensors")["base_model.model.lm_head.weight"]
    assert (saved != load_file(base / "model.safetensors")["lm_head.weight"]).sum() == 1


def test_base_tensors_that_came_in_with_the_first_adapter_stay(base, tmp_path):
    def with_norms(model):
        model = lora(model)
        model.base_model.model.model.norm.weight.requires_grad_(True)
        return model

    def continuing(model):
        return peft.PeftModel.from_pretrained(model, tmp_path / "first/final_adapter", is_trainable=True)

    fine_tune("single", base, tmp_path / "first", adapt=with_norms)
    outcome = fine_tune("single", base, tmp_path / "second", adapt=continuing)
    oracle.assert_holds(base, tmp_path / "second/final_adapter", outcome.value)
    assert not codes(tmp_path / "second")


def rescaled(model):
    model.model.layers[1].mlp.down_proj.weight.data *= 1.1
    return lora(model)


def test_the_saves_of_a_deep_base_take_turns_over_its_tensors(tmp_path):
    deep = save_tiny_llama(
        tmp_path / "deep", num_hidden_layers=60, hidden_size=8, intermediate_size=8, num_attention_heads=2
    )

    def body():
        model = lora(transformers.AutoModelForCausalLM.from_pretrained(deep))
        save_adapter(model, tmp_path / "out")
        missed = 0
        for number, layer in enumerate(model.base_model.model.model.layers[:6], 1):
            layer.mlp.up_proj.weight.data *= 2
            save_adapter(model, tmp_path / "out")
            missed += len(base_keys(tmp_path / "out")) < number
            save_adapter(model, tmp_path / "out")
            assert len(base_keys(tmp_path / "out")) == number
        return missed

    assert ranks.run(1, body)[0].value


def test_save_adapter_checks_the_base_without_a_trainer(deberta, tmp_path):
    def body():
        model = classifying()["adapt"](CLASSIFIER.from_pretrained(deberta)).eval()
        save_adapter(model, tmp_path)
        return model(**oracle.PROBE).logits.detach()

    assert oracle.distance(deberta, tmp_path, ranks.run(1, body)[0].value, auto=CLASSIFIER) < 1e-6


def test_with_no_source_it_says_so_once_and_asks_no_server(base, tmp_path):
    def body():
        import socket

        model = transformers.AutoModelForCausalLM.from_pretrained(base)
        model.name_or_path = model.config._name_or_path = "nobody/no-such-model"
        calls = []
        socket.getaddrinfo = lambda *args, **kwargs: calls.append(args)
        train("single", base, tmp_path, [SafeAdapterSave(save_embedding_layers=False)], model=lora(model))
        return calls

    (outcome,) = ranks.run(1, body)
    assert not outcome.value
    assert outcome.logged("hf_safe_save: [base-unknown]") == 1
    assert not outcome.logged("hf_safe_save WARNING")
    assert not codes(tmp_path)


def test_a_base_in_the_hubs_cache_is_compared(base, tmp_path):
    import shutil

    repository = tmp_path / "cache/models--someone--tiny"
    shutil.copytree(base, repository / "snapshots" / ("a" * 40))
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("a" * 40)

    def body():
        import huggingface_hub.constants

        huggingface_hub.constants.HF_HUB_CACHE = str(tmp_path / "cache")
        model = transformers.AutoModelForCausalLM.from_pretrained(base)
        model.name_or_path = model.config._name_or_path = "someone/tiny"
        return [finding.code for finding in save_adapter(rescaled(model), tmp_path / "out").findings]

    assert ranks.run(1, body)[0].value == ["base-tensors-saved"]
    assert base_keys(tmp_path / "out") == {"base_model.model.model.layers.1.mlp.down_proj.weight"}
    assert (
        json.loads((tmp_path / "out/adapter_config.json").read_text())["base_model_name_or_path"]
        == "someone/tiny"
    )


def test_merging_and_unmerging_at_every_step_does_not_stop_a_resume(base, tmp_path):
    """As TRL does for vLLM. In bf16 the rounding errors add up."""

    def sync(args, state, control, model):
        factors = [p for name, p in model.named_parameters() if "lora_B" in name]
        for _ in range(40):
            for factor in factors:
                factor.data.normal_(std=0.02)
            model.merge_adapter()
            model.unmerge_adapter()

    options = {"others": [on("on_step_begin", sync)], "load": {"torch_dtype": torch.bfloat16}}
    fine_tune("single", base, tmp_path, **options)
    assert verify(tmp_path, base=base).ok
    assert not base_keys(tmp_path / "final_adapter")
    assert (
        fine_tune("single", base, tmp_path, resume=True, max_steps=5, **options).logged("the change is lost")
        == 1
    )


def test_a_save_by_rank_0_alone_before_training(base, tmp_path):
    def adapt(model):
        model = edit_one_row(model)
        if ranks.rank() == 0:
            save_adapter(model, tmp_path / "before")
        return model

    oracle.assert_holds(base, tmp_path / "final_adapter", fine_tune("ddp", base, tmp_path, adapt=adapt).value)


def test_a_slight_change_is_not_taken_for_an_initialization(base, tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    model.model.layers[0].self_attn.q_proj.weight.data *= 1.003
    save_adapter(lora(model), tmp_path)
    assert base_keys(tmp_path) == {"base_model.model.model.layers.0.self_attn.q_proj.base_layer.weight"}
