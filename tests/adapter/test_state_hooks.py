"""A model whose `state_dict` hooks give the usual names for tensors that it keeps in its own way."""

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch import nn

from hf_safe_save import SafeAdapterSave, load, verify
from support import oracle, ranks
from support.backends import cases, world_of
from support.training import lora, train


class Boxed(nn.Module):
    """A wrapper that keeps its own name out of the state dict."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner
        self._register_state_dict_hook(
            lambda module, state, prefix, _: rename(state, f"{prefix}inner.", prefix)
        )
        self._register_load_state_dict_pre_hook(
            lambda state, prefix, *_: rename(state, prefix, f"{prefix}inner.")
        )

    def forward(self, hidden):
        return self.inner(hidden)


def rename(state, old, new):
    for key in [key for key in state if key.startswith(old)]:
        state[new + key.removeprefix(old)] = state.pop(key)


def boxed(model):
    model = lora(model, target_modules=["up_proj", "q_proj"])
    for layer in model.base_model.model.model.layers:
        layer.mlp = Boxed(layer.mlp)
    layer.mlp.inner.down_proj.weight.requires_grad_(True)
    return model


class Transposed(nn.Module):
    """Keeps a factor in another layout, and under another name."""

    def __init__(self, linear):
        super().__init__()
        self.flipped = nn.Parameter(linear.weight.detach().T.contiguous())
        self._register_state_dict_hook(Transposed.saved)
        self._register_load_state_dict_pre_hook(Transposed.loaded)

    weight = property(lambda self: self.flipped.T)

    def forward(self, hidden):
        return hidden @ self.flipped

    def saved(self, state, prefix, _):
        state[f"{prefix}weight"] = state.pop(f"{prefix}flipped").T.contiguous()

    @staticmethod
    def loaded(state, prefix, *_):
        if f"{prefix}weight" in state:
            state[f"{prefix}flipped"] = state.pop(f"{prefix}weight").T


def transposed(model):
    model = lora(model)
    for layer in model.base_model.model.model.layers:
        factors = layer.self_attn.q_proj.lora_A
        factors["default"] = Transposed(factors["default"])
    return model


def fine_tune(backend, base, folder, adapt, callbacks, **options):
    def body():
        # Built before ZeRO-3 can shard it.
        torch.manual_seed(0)
        model = adapt(transformers.AutoModelForCausalLM.from_pretrained(base))
        return oracle.observe(train(backend, base, folder, callbacks, model=model, **options))

    return ranks.run(world_of(backend), body)[0]


@pytest.mark.parametrize("adapt", [boxed, transposed])
@pytest.mark.parametrize("backend", cases("single", "zero3"))
def test_the_file_has_the_hooks_names_and_resumes(base, tmp_path, backend, adapt):
    first = fine_tune(backend, base, tmp_path, adapt, [SafeAdapterSave()])
    assert first.logged("hf_safe_save WARNING") == first.logged("[base-tensors-saved]") == (adapt is boxed)
    for folder in ("checkpoint-4", "final_adapter"):
        assert oracle.distance(base, tmp_path / folder, first.value["logits"]) < 1e-5
    assert not verify(tmp_path, base=base).findings
    torch.testing.assert_close(load(tmp_path)(**oracle.PROBE).logits, first.value["logits"])

    second = fine_tune(
        backend, base, tmp_path, adapt, [SafeAdapterSave()], resume=str(tmp_path / "checkpoint-2")
    )
    torch.testing.assert_close(second.value["parameters"], first.value["parameters"], atol=0, rtol=0)
    assert not second.logged("[resume-inexact]")


class Head(nn.Linear):
    """Its files have the weight under an older name."""

    def __init__(self):
        super().__init__(32, 96, bias=False)
        self._register_state_dict_hook(lambda _, state, at, __: rename(state, f"{at}weight", f"{at}kernel"))
        self._register_load_state_dict_pre_hook(
            lambda state, at, *_: rename(state, f"{at}kernel", f"{at}weight")
        )


@pytest.mark.core
@pytest.mark.parametrize("backend", ["single", "zero3"])
def test_a_saved_module_whose_hook_renames_its_tensors(base, tmp_path, backend):
    def with_head(model):
        model.lm_head = Head()
        return model

    def adapt(model):
        return lora(with_head(model), modules_to_save=["lm_head"])

    outcome = fine_tune(backend, base, tmp_path, adapt, [SafeAdapterSave()])
    assert "base_model.model.lm_head.kernel" in load_file(tmp_path / "checkpoint-4/adapter_model.safetensors")
    model = with_head(transformers.AutoModelForCausalLM.from_pretrained(base))
    model = peft.PeftModel.from_pretrained(model, tmp_path / "checkpoint-4")
    torch.testing.assert_close(model(**oracle.PROBE).logits, outcome.value["logits"])


def test_the_file_is_the_one_that_stock_saves(base, tmp_path):
    for name, callbacks in (("stock", []), ("ours", [SafeAdapterSave()])):
        fine_tune("single", base, tmp_path / name, transposed, callbacks)
    oracle.assert_same_files(tmp_path / "ours/checkpoint-4", tmp_path / "stock/checkpoint-4")


@pytest.mark.parametrize(
    "edit",
    [
        lambda state: {key: tensor for key, tensor in state.items() if "lora_B" not in key},
        lambda state: {key.removeprefix("base_model.model."): tensor for key, tensor in state.items()},
    ],
    ids=["drops", "strips the prefix"],
)
def test_a_hook_with_which_the_adapter_would_be_lost_is_left_out(base, tmp_path, edit):
    def adapt(model):
        model = lora(model)
        model._register_state_dict_hook(lambda _, state, *__: edit(state))
        return model

    outcome = fine_tune("single", base, tmp_path, adapt, [SafeAdapterSave()])
    oracle.assert_holds(base, tmp_path / "checkpoint-4", outcome.value)
