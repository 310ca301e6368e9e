"""The saved config must build the live adapter's layers again."""

import dataclasses
import json
from pathlib import Path

import peft
import pytest
import torch
import transformers

from hf_safe_save import SafeAdapterSave, SafeSaveError, latest_checkpoint, repair, save_adapter, verify
from support import oracle, ranks
from support.models import VOCABULARY, token_rows
from support.training import lora, lora_config, on, train


def twice(model):
    lora(model, init_lora_weights=False, target_modules=["up_proj"])
    return lora(model)


def edited(**changes):
    def adapt(model):
        model = lora(model, alpha_pattern={"q_proj": 3})
        vars(model.peft_config["default"]).update(changes)
        return model

    return adapt


def rescale(model, factor, part=""):
    for name, module in model.named_modules():
        if isinstance(getattr(module, "scaling", None), dict) and part in name:
            module.scaling["default"] *= factor
    return model


def rescaled(factor, part="", **config):
    return lambda model: rescale(lora(model, **config), factor, part)


@pytest.mark.core
@pytest.mark.parametrize(
    "adapt",
    [
        pytest.param(edited(lora_alpha=64), id="edited alpha"),
        pytest.param(rescaled(0, init_lora_weights=False), id="zero"),
        pytest.param(rescaled(3, use_rslora=True), id="rslora"),
        pytest.param(rescaled(2.5, "layers.1.", rank_pattern={"v_proj": 2}, use_dora=True), id="one block"),
        pytest.param(
            lambda m: rescale(peft.get_peft_model(m, peft.LoHaConfig(r=4, target_modules=["q_proj"])), 9),
            id="loha",
        ),
    ],
)
@pytest.mark.parametrize("guard", [True, False])
def test_the_saved_config_gives_the_live_scaling(base, tmp_path, adapt, guard):
    def job(**options):
        callbacks = [SafeAdapterSave(guard_trainer=guard)]
        return oracle.observe(train("single", base, tmp_path, callbacks, adapt=adapt, **options))

    (outcome,) = ranks.run(1, job)
    for folder in ("checkpoint-4", "final_adapter"):
        assert not oracle.is_wrong(base, tmp_path / folder, outcome.value)
        assert not verify(tmp_path / folder).findings
    assert outcome.logged("saved with the alpha that gives the live one") == 1
    (resumed,) = ranks.run(1, lambda: job(resume=str(tmp_path / "checkpoint-2")))
    assert torch.equal(resumed.value["logits"], outcome.value["logits"])


def test_a_scaling_that_follows_a_schedule(base, tmp_path):
    def job(**options):
        doubling = on("on_step_begin", lambda args, state, control, model: rescale(model, 2), step=1)
        return oracle.observe(train("single", base, tmp_path, [SafeAdapterSave(), doubling], **options))

    assert not oracle.is_wrong(base, tmp_path / "final_adapter", ranks.run(1, job)[0].value)
    # Neither the script's first config nor the saved one is taken for another model.
    loaded = lambda model: peft.PeftModel.from_pretrained(model, tmp_path / "checkpoint-2", is_trainable=True)  # noqa: E731
    for adapt in (lora, loaded):
        (outcome,) = ranks.run(1, lambda adapt=adapt: job(adapt=adapt, resume=str(tmp_path / "checkpoint-2")))
        assert not oracle.is_wrong(base, tmp_path / "final_adapter", outcome.value)


@pytest.mark.core
@pytest.mark.parametrize(
    ("adapt", "code", "severity"),
    [
        (twice, "config-differs", "warning"),
        pytest.param(rescaled(2, init_lora_weights="olora"), "scaling-differs", "warning", id="olora"),
        pytest.param(
            edited(r=8, lora_alpha=16, alpha_pattern={"q_proj": 6}), "config-differs", "error", id="r"
        ),
    ],
)
def test_a_config_that_builds_other_layers_is_refused_before_training(base, tmp_path, adapt, code, severity):
    def body(**options):
        stepping = on("on_step_begin", lambda *_: print("first step"), step=0)
        return oracle.observe(
            train("single", base, tmp_path, [SafeAdapterSave(**options), stepping], adapt=adapt)
        )

    def refused():
        with pytest.raises(SafeSaveError, match=rf'\[{code}\].*on_changed_model="warn"'):
            body()

    assert not ranks.run(1, refused)[0].logged("first step")
    (outcome,) = ranks.run(1, lambda: body(on_changed_model="warn"))
    assert oracle.is_wrong(base, tmp_path / "final_adapter", outcome.value)
    assert f"[{code}]" in outcome.log.partition("first step")[0]
    assert not outcome.logged("Saved and verified")
    assert (code, severity) in {(f.code, f.severity) for f in verify(tmp_path / "final_adapter").findings}
    repaired = repair(tmp_path / "final_adapter", tmp_path / "repaired")
    assert code in {finding.code for finding in repaired.findings} or not repaired.ok
    assert repaired.ok == (severity == "warning")
    assert str(latest_checkpoint(tmp_path)) == str(tmp_path / "checkpoint-4")


@pytest.mark.core
def test_a_file_is_called_verified_exactly_when_peft_loads_it(tmp_path):
    """PEFT 0.13 cannot load its own save of this."""
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 4}
    transformers.RobertaForMaskedLM(
        transformers.RobertaConfig(**sizes, vocab_size=VOCABULARY)
    ).save_pretrained(tmp_path / "base")
    auto = transformers.AutoModelForSequenceClassification
    options = {
        "adapt": lambda model: peft.get_peft_model(
            model, peft.LoraConfig(task_type="SEQ_CLS", target_modules="all-linear")
        ),
        "rows": [{"input_ids": row["input_ids"], "labels": torch.tensor(1)} for row in token_rows()],
    }

    def body():
        trainer = train(
            "single",
            tmp_path / "base",
            tmp_path / "run",
            [SafeAdapterSave(on_changed_model="warn")],
            auto=auto,
            tokenizer=False,
            **options,
        )
        return oracle.observe(trainer)

    (outcome,) = ranks.run(1, body)
    try:
        is_right = not oracle.is_wrong(
            tmp_path / "base", tmp_path / "run/final_adapter", outcome.value, auto=auto
        )
    except AttributeError:
        is_right = False
    assert is_right == (peft.__version__ >= "0.15")
    assert bool(outcome.logged("Saved and verified")) == is_right
    assert verify(tmp_path / "run/final_adapter").ok == is_right


@pytest.mark.core
def test_a_trained_base_weight_under_another_adapters_wrapper_is_told(base, tmp_path):
    def body():
        model = lora(transformers.AutoModelForCausalLM.from_pretrained(base))
        model.add_adapter("other", lora_config(target_modules=["o_proj"]))
        weight = model.base_model.model.model.layers[0].self_attn.o_proj.base_layer.weight
        weight.requires_grad_(True).data *= 3
        findings = save_adapter(model, tmp_path).findings
        return {"logits": model(**oracle.PROBE).logits.detach()}, findings

    live, findings = ranks.run(1, body)[0].value
    assert oracle.is_wrong(base, tmp_path, live)
    (finding,) = [finding for finding in findings if finding.code == "config-differs"]
    assert "'default'" in finding.message
    assert finding.tensors == ("model.layers.0.self_attn.o_proj.weight",)


@dataclasses.dataclass
class FrameworkConfig(peft.LoraConfig):
    """Keeps a field of its own out of PEFT's file, as ms-swift's config does."""

    lr_ratio: float = 2.0

    def save_pretrained(self, save_directory, **options):
        fields = dataclasses.asdict(self)
        own = {"lr_ratio": fields.pop("lr_ratio")}
        peft.LoraConfig(**fields).save_pretrained(save_directory, **options)
        Path(save_directory, "additional_config.json").write_text(json.dumps(own))


def test_a_subclass_of_the_config_keeps_its_own_files_and_fields(base, tmp_path):
    def job(name, *callbacks):
        config = FrameworkConfig(r=4, target_modules=["q_proj"], rank_pattern={"1.*q_proj": 2, ".*q_proj": 3})
        train("single", base, tmp_path / name, callbacks, adapt=lambda m: peft.get_peft_model(m, config))

    ranks.run(1, lambda: job("stock"))
    ranks.run(1, lambda: job("run", SafeAdapterSave()))
    oracle.assert_has_all_of(tmp_path / "run", tmp_path / "stock")
    oracle.assert_has_all_of(tmp_path / "run/final_adapter", tmp_path / "stock/checkpoint-4", resumable=False)
    saved = json.loads((tmp_path / "run/final_adapter/adapter_config.json").read_text())
    assert "lr_ratio" not in saved
    assert list(saved["rank_pattern"]) == ["1.*q_proj", ".*q_proj"]
