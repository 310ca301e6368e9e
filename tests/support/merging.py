"""Adapters to merge, and the judge of a merged model: stock transformers, with none of our code."""

import json

import peft
import torch
import transformers
from safetensors.torch import load_file, save_file

from support.oracle import PROBE

CAUSAL = transformers.AutoModelForCausalLM


def trained(model, config, size=0.05):
    """The model with an adapter whose parameters have all moved, as after training."""
    torch.manual_seed(0)
    adapted = peft.get_peft_model(model, config)
    move(adapted, size)
    return adapted.eval()


def move(model, size=0.05):
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.add_(size * torch.randn_like(parameter))


def lora(base, size=0.05, load=None, **settings):
    config = peft.LoraConfig(**{"task_type": "CAUSAL_LM", "r": 4, **settings})
    return trained(CAUSAL.from_pretrained(base, **(load or {})), config, size)


def outputs(model, inputs=PROBE):
    with torch.no_grad():
        return model.eval()(**inputs)[0].float()


def load(folder, auto=CAUSAL):
    """Under another seed, and only if the files have every tensor of the model and no other."""
    torch.manual_seed(1234)
    model, outcome = auto.from_pretrained(folder, output_loading_info=True)
    assert not any(outcome.values()), outcome
    assert not any(type(module).__module__.startswith("peft") for module in model.modules())
    return model


def assert_computes(folder, expected, auto=CAUSAL, inputs=PROBE):
    torch.testing.assert_close(outputs(load(folder, auto), inputs), expected, atol=5e-5, rtol=1e-4)


def edit_json(path, **fields):
    path.write_text(json.dumps({**json.loads(path.read_text()), **fields}))


def edit_tensors(path, edit):
    save_file(edit(load_file(path)), path, {"format": "pt"})


def tensors_in(folder):
    return {key: t for file in folder.glob("model*.safetensors") for key, t in load_file(file).items()}


def codes(report, severity=None):
    return [f.code.value for f in report.findings if severity in (None, f.severity.value)]
