"""Each architecture is trained with the callback, loaded again and merged, and nothing warns."""

import peft
import pytest
import torch

import hf_safe_save
from support import ranks, training
from support.architectures import ARCHITECTURES, save_tiny
from support.backends import needs_newest
from support.merging import codes, load, tensors_in

pytestmark = [pytest.mark.exhaustive, needs_newest]
# Stock PEFT cannot train all the linear layers of these.
LINEAR = {"mamba": ["in_proj", "x_proj"], "llama4_text": ["q_proj", "up_proj"]}


def config_for(model):
    """LoRA on every linear layer and every stack of experts. A classifier's head is trained in full."""
    stacks = {
        ".".join(n.split(".")[-2:]) for n, p in model.named_parameters() if p.ndim == 3 and "experts" in n
    }
    task = "SEQ_CLS" if type(model).__name__.endswith("SequenceClassification") else None
    return peft.LoraConfig(
        r=2,
        task_type=task,
        target_modules=LINEAR.get(model.config.model_type, "all-linear"),
        target_parameters=sorted(stacks) or None,
    )


def results(model, batch):
    """The logits, and what it generates from a padded batch."""
    with torch.no_grad():
        found = {"logits": model.eval()(**batch).logits}
    if model.can_generate():
        prompt = {key: value.clone() for key, value in batch.items() if key != "labels"}
        if "input_ids" in prompt:
            prompt["attention_mask"] = torch.ones_like(prompt["input_ids"])
            prompt["attention_mask"][0, :2] = "pixel_values" in prompt
        found["generated"] = model.generate(**prompt, max_new_tokens=4)
    return found


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_architecture(tmp_path, kind):
    auto, batch = save_tiny(kind, base := tmp_path / "base"), ARCHITECTURES[kind][1]
    rows = [{key: value[row] for key, value in batch.items()} for row in range(2)]

    def train():
        trainer = training.train(
            "single", base, tmp_path / "run", [hf_safe_save.SafeAdapterSave()], auto=auto, rows=rows,
            adapt=lambda model: peft.get_peft_model(model, config_for(model)),
            tokenizer=False, remove_unused_columns=False,
        )  # fmt: skip
        return results(trainer.model, batch)

    (live,) = ranks.run(1, train)
    assert not live.logged("hf_safe_save WARNING")
    assert not torch.allclose(results(load(base, auto), batch)["logits"], live.value["logits"], atol=1e-3)
    torch.testing.assert_close(results(hf_safe_save.load(tmp_path / "run"), batch), live.value)

    report = hf_safe_save.merge(tmp_path / "run", tmp_path / "merged")
    assert (report.proven, codes(report, "warning")) == (True, []), report.findings
    assert "loaded-whole" not in codes(report)
    torch.testing.assert_close(
        results(load(tmp_path / "merged", auto), batch), live.value, atol=1e-4, rtol=1e-4
    )
    shapes = [
        {key: t.shape for key, t in tensors_in(folder).items()} for folder in (tmp_path / "merged", base)
    ]
    assert shapes[0] == shapes[1]
