"""A base that was changed before training is written once.

One that changes in training goes with the adapter.
"""

import contextlib
import errno
import shutil

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

from hf_safe_save import SafeAdapterSave, SafeSaveError, load, merge, verify
from hf_safe_save.formats import model_files
from hf_safe_save.storage import atomic
from support import oracle, ranks
from support.backends import cases, needs_newest, world_of
from support.merging import assert_computes
from support.models import save_tiny_llama
from support.protected import fine_tune
from support.training import build_trainer, lora, on, resized, train

exhaustive = pytest.mark.exhaustive


def off(folder, outcome):
    """On the base that the folder names, as a user would load it."""
    return oracle.distance(oracle.named_base(folder), folder, outcome.value["logits"])


def own_bases(folder):
    return sorted(folder.glob("base_model-*"))


def base_keys(folder):
    return {key for key in load_file(folder / "adapter_model.safetensors") if ".lora_" not in key}


def gathered(weights):
    stack = contextlib.ExitStack()
    for weight in (weight for weight in weights if hasattr(weight, "ds_id")):
        import deepspeed

        stack.enter_context(deepspeed.zero.GatheredParameters([weight], modifier_rank=0))
    return stack


def merged_first(model, **config):
    return lora(lora(model, init_lora_weights=False, target_modules=["up_proj"]).merge_and_unload(), **config)


def rescaled(model, factor=1.5):
    weight = model.model.layers[1].mlp.down_proj.weight
    with gathered([weight]):
        (weight.data.to_local() if hasattr(weight, "to_local") else weight.data).mul_(factor)
    return lora(model)


def shortened(model):
    del model.model.layers[1]
    model.config.num_hidden_layers = 1
    return lora(model)


def untied(model):
    model.lm_head.weight = torch.nn.Parameter(-model.lm_head.weight)
    model.config.tie_word_embeddings = False
    return lora(model)


def misleadingly_configured(model):
    """The norms were built with the stored epsilon, and keep it."""
    model.config.rms_norm_eps = 0.1
    return merged_first(model)


@pytest.mark.parametrize(
    ("backend", "adapt"),
    [
        pytest.param("single", merged_first, marks=pytest.mark.core),
        ("single", shortened),
        ("single", untied),
        ("single", misleadingly_configured),
        ("single", lambda model: resized(rescaled(model).unload())),
        ("single", lambda model: merged_first(model, init_lora_weights="pissa_niter_1")),
        pytest.param("zero3", rescaled, marks=pytest.mark.core),
        *(pytest.param(backend, rescaled, marks=needs_newest) for backend in ("fsdp1", "fsdp2", "tp")),
        *(pytest.param(backend, rescaled, marks=exhaustive) for backend in ("ddp", "zero2")),
    ],
)
def test_it_is_written_before_the_first_step_and_the_adapter_names_it(tmp_path, backend, adapt, monkeypatch):
    monkeypatch.setattr(model_files, "SHARD_BYTES", 30_000)
    base, run = save_tiny_llama(tmp_path / "base", tie_word_embeddings=adapt is untied), tmp_path / "run"
    stepping = on("on_step_begin", lambda *_: print(f"first step with {len(own_bases(run))}"), step=0)
    outcome = fine_tune(backend, base, run, adapt=adapt, others=[stepping])
    assert outcome.logged("first step with 1")
    assert (
        outcome.logged("hf_safe_save WARNING") == outcome.logged("[base-tensors-saved]") == (adapt is untied)
    )
    (own,) = own_bases(run)
    for folder in (run / "checkpoint-4", run / "final_adapter"):
        assert oracle.named_base(folder) == str(own)
        assert off(folder, outcome) < 1e-5
    assert all("embed_tokens" in key or "lm_head" in key for key in base_keys(run / "final_adapter"))
    assert len(transformers.AutoTokenizer.from_pretrained(own)) == 96
    assert not verify(run).findings
    torch.testing.assert_close(load(run)(**oracle.PROBE).logits, outcome.value["logits"])
    assert not list(run.glob("_safe_save_tmp*"))


def test_stock_loses_it_and_so_do_we_on_request(base, tmp_path):
    stock = fine_tune("single", base, tmp_path / "stock", safe=False, adapt=merged_first)
    assert off(tmp_path / "stock/checkpoint-4", stock) > 1e-3
    outcome = fine_tune(
        "single", base, tmp_path, safe={"save_trained_base_weights": False}, adapt=merged_first
    )
    assert not own_bases(tmp_path)
    assert outcome.logged("[base-differs]") == 1
    assert not outcome.logged("Saved and verified")
    with pytest.raises(SafeSaveError, match="base-differs"):
        load(tmp_path / "final_adapter")


def test_a_slight_change_to_a_base_that_is_stored_in_16_bits(base, tmp_path):
    transformers.AutoModelForCausalLM.from_pretrained(base).bfloat16().save_pretrained(tmp_path / "base")
    options = {"load": {"torch_dtype": torch.float32}, "tokenizer": False, "max_steps": 1}
    fine_tune("single", tmp_path / "base", tmp_path / "run", adapt=lambda m: rescaled(m, 1.001), **options)
    assert own_bases(tmp_path / "run")


@pytest.mark.parametrize("backend", cases("single", "zero3"))
def test_a_resume_keeps_it_and_refuses_the_unchanged_base(base, tmp_path, backend):
    unbroken = fine_tune(backend, base, tmp_path, adapt=rescaled)
    (own,) = own_bases(tmp_path)
    written = {path: path.stat().st_mtime_ns for path in own.iterdir()}
    resume = str(tmp_path / "checkpoint-2")
    resumed = fine_tune(backend, base, tmp_path, adapt=rescaled, resume=resume)
    assert torch.equal(resumed.value["logits"], unbroken.value["logits"])
    assert not resumed.logged("hf_safe_save WARNING") + resumed.logged("is saved once")
    ranks.refused(
        world_of(backend),
        lambda: train(backend, base, tmp_path, [SafeAdapterSave()], resume=resume),
        "model-changed",
    )
    assert own_bases(tmp_path) == [own]
    assert {path: path.stat().st_mtime_ns for path in own.iterdir()} == written


def test_a_resume_rewrites_it_as_the_first_run_did(base, tmp_path):
    def adapt(seed):
        def with_fast_pissa(model):
            model = rescaled(model).unload()
            torch.manual_seed(seed)
            return lora(model, init_lora_weights="pissa_niter_1")

        return with_fast_pissa

    first = fine_tune("single", base, tmp_path / "first", adapt=adapt(0))
    second = fine_tune(
        "single", base, tmp_path / "second", adapt=adapt(1), resume=str(tmp_path / "first/checkpoint-2")
    )
    assert torch.equal(second.value["logits"], first.value["logits"])
    shutil.rmtree(tmp_path / "first")
    assert off(tmp_path / "second/final_adapter", second) < 1e-5


@pytest.mark.parametrize("damage", [shutil.rmtree, lambda own: (own / "model.safetensors").write_bytes(b"")])
def test_a_resume_writes_it_again_if_it_is_lost(base, tmp_path, damage):
    fine_tune("single", base, tmp_path, adapt=rescaled, max_steps=2)
    (own,) = own_bases(tmp_path)
    damage(own)
    assert verify(tmp_path).findings
    with pytest.raises(SafeSaveError):
        load(tmp_path / "checkpoint-2")
    outcome = fine_tune("single", base, tmp_path, adapt=rescaled, resume=True)
    assert own_bases(tmp_path) == [own]
    assert off(tmp_path / "final_adapter", outcome) < 1e-5


def test_a_later_run_on_another_base_leaves_it(base, tmp_path):
    first = fine_tune("single", base, tmp_path, adapt=rescaled)
    for _ in range(2):
        second = fine_tune("single", base, tmp_path, adapt=lambda model: rescaled(model, 3), max_steps=2)
    assert len(own_bases(tmp_path)) == 2
    assert off(tmp_path / "_earlier/run-1/checkpoint-4", first) < 1e-5
    assert off(tmp_path / "final_adapter", second) < 1e-5


def test_it_is_found_after_a_move_and_in_the_mirror(base, tmp_path):
    safe = {"mirror": str(tmp_path / "mirror"), "auto_resume": True}
    first = fine_tune("single", base, tmp_path / "run", safe=safe, adapt=rescaled, max_steps=2)
    shutil.move(tmp_path / "run", tmp_path / "moved")
    for folder in ("moved", "mirror"):
        model = load(tmp_path / folder / "final_adapter")
        torch.testing.assert_close(model(**oracle.PROBE).logits, first.value["logits"])
    assert merge(tmp_path / "moved/checkpoint-2", tmp_path / "merged").proven
    assert_computes(tmp_path / "merged", first.value["logits"])
    with pytest.raises(SafeSaveError, match="base-mismatch"):
        load(tmp_path / "moved/final_adapter", base=base)

    second = fine_tune("single", base, tmp_path / "new machine", safe=safe, adapt=rescaled)
    assert second.logged("Resuming from") and not second.logged("is saved once")
    assert off(tmp_path / "new machine/final_adapter", second) < 1e-5


@pytest.mark.parametrize("backend", cases("single", "zero3", core=()))
@pytest.mark.parametrize("fault", ["known", "while writing"])
def test_without_room_it_refuses_before_the_first_step(base, tmp_path, backend, fault, monkeypatch):
    def write(file, chunks, stock=atomic.write_eagerly):
        if file.tell() > 20_000:
            raise OSError(errno.ENOSPC, "No space left on device")
        stock(file, chunks)

    usage = shutil.disk_usage(tmp_path)._replace(free=50_000)
    monkeypatch.setattr(
        *((shutil, "disk_usage", lambda _: usage) if fault == "known" else (atomic, "write_eagerly", write))
    )
    callbacks = [SafeAdapterSave(), on("on_step_begin", lambda *_: print("first step"))]
    outcome, *_ = ranks.refused(
        world_of(backend), lambda: train(backend, base, tmp_path, callbacks, adapt=rescaled), "write-failed"
    )
    assert "save_trained_base_weights=False" in outcome.error
    assert not outcome.logged("first step")
    assert not list(tmp_path.glob("**/*.safetensors"))


def test_a_change_that_no_config_describes_is_refused(base, tmp_path):
    def adapt(model):
        del model.model.layers[1]
        return lora(model)

    (outcome,) = ranks.refused(
        1, lambda: train("single", base, tmp_path, [SafeAdapterSave()], adapt=adapt), "base-differs"
    )
    assert "num_hidden_layers" in outcome.error
    assert not list(tmp_path.glob("checkpoint-*"))


def test_a_module_of_the_scripts_own_is_no_reason_to_refuse_and_loses_nothing(base, tmp_path):
    def with_head(model):
        model.lm_head = torch.nn.Sequential(torch.nn.Linear(32, 8), torch.nn.Linear(8, 96))
        return model

    outcome = fine_tune(
        "single", base, tmp_path, adapt=lambda m: merged_first(with_head(m), modules_to_save=["lm_head"])
    )
    model = peft.PeftModel.from_pretrained(
        with_head(transformers.AutoModelForCausalLM.from_pretrained(base)), tmp_path / "final_adapter"
    )
    torch.testing.assert_close(model(**oracle.PROBE).logits, outcome.value["logits"])
    with pytest.raises(SafeSaveError, match="base-differs"):
        load(tmp_path)


def folding(step, share=1):
    """ReLoRA."""

    def fold(args, state, control, model):
        for layer in (module for module in model.modules() if isinstance(module, peft.tuners.lora.Linear)):
            weights = [layer.base_layer.weight, layer.lora_A.default.weight, layer.lora_B.default.weight]
            with gathered(weights):
                weights[0].data += (share * 2 * weights[2].data @ weights[1].data).to(weights[0].dtype)

    return on("on_step_end", fold, step)


@pytest.mark.parametrize(
    "backend", cases("single", "ddp", "zero3", "fsdp2", core=("single",), exhaustive=["zero2"])
)
def test_a_change_during_training_is_saved_and_resumed(base, tmp_path, backend):
    options = {"others": [folding(3)], "max_steps": 6}
    first = fine_tune(backend, base, tmp_path / "first", **options)
    assert not first.logged("[base-differs]")
    assert not base_keys(tmp_path / "first/checkpoint-2")
    assert len(base_keys(tmp_path / "first/checkpoint-4")) == 4
    assert off(tmp_path / "first/checkpoint-6", first) < 1e-5
    assert not verify(tmp_path / "first", base=base).findings

    second = fine_tune(
        backend, base, tmp_path / "second", resume=str(tmp_path / "first/checkpoint-4"), **options
    )
    assert torch.equal(second.value["logits"], first.value["logits"])
    assert off(tmp_path / "second/final_adapter", second) < 1e-5


@pytest.mark.parametrize("init", ["pissa", "olora"])
def test_a_change_to_weights_that_the_initialization_rewrote(base, tmp_path, init):
    options = {"others": [folding(1)], "adapt": lambda model: lora(model, init_lora_weights=init)}
    first = fine_tune("single", base, tmp_path / "first", **options)
    second = fine_tune(
        "single", base, tmp_path / "second", resume=str(tmp_path / "first/checkpoint-2"), **options
    )
    assert torch.equal(second.value["logits"], first.value["logits"])
    assert off(tmp_path / "second/final_adapter", second) < 1e-5


def test_an_adapter_that_was_just_reset_is_not_called_untrained(base, tmp_path):
    def reset(args, state, control, model):
        for name, parameter in model.named_parameters():
            if "lora_B" in name:
                parameter.data.zero_()

    fine_tune("single", base, tmp_path, others=[folding(4), on("on_step_end", reset, 4)])
    assert not verify(tmp_path / "checkpoint-4").findings


def test_it_is_written_again_for_a_second_trainer_if_it_was_moved(base, tmp_path):
    def body():
        model = transformers.AutoModelForCausalLM.from_pretrained(base)
        model.model.norm.weight.data *= 2
        model = train("single", base, tmp_path / "run", [SafeAdapterSave()], model=lora(model)).model
        (tmp_path / "run").rename(tmp_path / "moved")
        return oracle.observe(train("single", base, tmp_path / "run", [SafeAdapterSave()], model=model))

    assert off(tmp_path / "run/final_adapter", ranks.run(1, body)[0]) < 1e-5


def test_a_small_change_in_16_bits_is_not_taken_for_rounding(base, tmp_path):
    fine_tune("single", base, tmp_path, others=[folding(3, share=0.05)], load={"torch_dtype": torch.bfloat16})
    assert len(base_keys(tmp_path / "final_adapter")) == 4


def test_a_best_checkpoint_from_before_the_change_gets_its_own_base_back(base, tmp_path):
    best = {
        "load_best_model_at_end": True,
        "eval_strategy": "steps",
        "eval_steps": 2,
        "label_names": ["labels"],
    }
    outcome = fine_tune(
        "single",
        base,
        tmp_path,
        others=[folding(3)],
        greater_is_better=True,
        metric_for_best_model="eval_loss",
        **best,
    )
    assert '"step": 2' in (tmp_path / "final_adapter/safe_save_final.json").read_text()
    assert off(tmp_path / "checkpoint-2", outcome) < 1e-5
    assert off(tmp_path / "final_adapter", outcome) < 1e-5


def test_a_rank_that_saved_alone_tells_the_others(base, tmp_path):
    def save_alone(args, state, control, model):
        if ranks.rank() == 0:
            model.save_pretrained(tmp_path / "alone")

    outcome = fine_tune("ddp", base, tmp_path, others=[folding(3), on("on_step_end", save_alone, 3)])
    assert len(base_keys(tmp_path / "alone")) == 4
    assert off(tmp_path / "checkpoint-4", outcome) < 1e-5


def test_the_final_adapter_looks_at_all_of_a_deep_base(tmp_path):
    deep = save_tiny_llama(
        tmp_path / "deep", num_hidden_layers=120, hidden_size=8, intermediate_size=8, num_attention_heads=2
    )

    def body():
        trainer = build_trainer(
            "single", deep, tmp_path / "run", [SafeAdapterSave()], max_steps=1, save_strategy="no"
        )
        layers = trainer.model.base_model.model.model.layers
        trainer.add_callback(on("on_step_end", lambda *_: layers[100].mlp.up_proj.weight.data.mul_(2)))
        trainer.train()

    ranks.run(1, body)
    assert base_keys(tmp_path / "run/final_adapter") == {
        "base_model.model.model.layers.100.mlp.up_proj.weight"
    }
