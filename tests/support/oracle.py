"""Judges a save without any of our code: stock PEFT reloads it and computes what the live model did."""

import contextlib
import json
import re
from pathlib import Path

import peft
import torch
import transformers
from safetensors.torch import load_file

PROBE = {"input_ids": torch.arange(4, 28).view(2, 12)}
_FOR_RESUMING = re.compile(r"optimizer|scheduler|\w+_state\b|rng_state|global_step|latest|zero_to_")
_WRAPPERS = re.compile(r"_(orig_mod|fsdp_wrapped_module|checkpoint_wrapped_module)\.")


def live_logits(trainer, inputs=PROBE):
    """On every rank, and after the save: a forward pass leaves ZeRO-3's parameters gathered."""
    trainer.model_wrapped.eval()
    with torch.no_grad():
        logits = trainer.model_wrapped(**inputs).logits
    return (logits.full_tensor() if hasattr(logits, "full_tensor") else logits).float()


def live_parameters(model):
    """Every parameter, whole, through the backend's own public means. Call it on every rank."""
    from torch.distributed.fsdp import FullyShardedDataParallel

    gathered = contextlib.nullcontext()
    if isinstance(model, FullyShardedDataParallel):
        gathered = FullyShardedDataParallel.summon_full_params(model, writeback=False)
    elif any(hasattr(p, "ds_id") for p in model.parameters()):
        import deepspeed

        # One at a time: of several, older DeepSpeed waits only for the last, and gloo keeps no order.
        gathered = contextlib.ExitStack()
        for parameter in model.parameters():
            gathered.enter_context(deepspeed.zero.GatheredParameters([parameter]))
    for module in model.modules():
        # FSDP2, whose class is in another module in torch 2.4.
        if hasattr(module, "reshard"):
            module.reshard()
    with gathered:
        return {
            _WRAPPERS.sub("", name): (p.full_tensor() if hasattr(p, "full_tensor") else p).detach().clone()
            for name, p in model.named_parameters()
        }


def observe(trainer, inputs=PROBE):
    return {"parameters": live_parameters(trainer.model), "logits": live_logits(trainer, inputs)}


def reload(base, folder, *, auto=transformers.AutoModelForCausalLM, vocabulary=None, load=None):
    # Another seed: whatever the file lacks must come out differently.
    torch.manual_seed(1234)
    model = auto.from_pretrained(base, **(load or {}))
    if vocabulary:
        model.resize_token_embeddings(vocabulary, mean_resizing=False)
    return peft.PeftModel.from_pretrained(model, str(folder)).eval()


def named_base(folder):
    return json.loads(Path(folder, "adapter_config.json").read_text())["base_model_name_or_path"]


def distance(base, folder, logits, inputs=PROBE, **options):
    with torch.no_grad():
        return (reload(base, folder, **options)(**inputs).logits.float() - logits).abs().max().item()


def assert_same_lora(folder, parameters, adapter="default"):
    """The LoRA tensors in the file are the live ones, bit for bit."""
    saved = {k: v for k, v in load_file(Path(folder, "adapter_model.safetensors")).items() if ".lora_" in k}
    live = {
        "base_model.model." + name.replace(f".{adapter}.", ".").split("base_model.model.")[-1]: value
        for name, value in parameters.items()
        if ".lora_" in name and f".{adapter}." in name
    }
    assert live
    assert saved.keys() == live.keys()
    for name, value in live.items():
        assert saved[name].dtype == value.dtype, name
        assert torch.equal(saved[name], value), name


def assert_holds(base, folder, observed, *, tolerance=1e-5, **options):
    assert_same_lora(folder, observed["parameters"])
    assert distance(base, folder, observed["logits"], **options) <= tolerance


def assert_same_files(ours, theirs):
    """Two folders have the same tensors and the same config."""
    mine, other = (load_file(Path(folder, "adapter_model.safetensors")) for folder in (ours, theirs))
    assert mine.keys() == other.keys()
    for name, value in other.items():
        assert mine[name].dtype == value.dtype, name
        assert torch.equal(mine[name], value), name
    assert _config(Path(ours, "adapter_config.json")) == _config(Path(theirs, "adapter_config.json"))


def is_wrong(base, folder, observed, **options):
    """For the control: the same script without the callback."""
    try:
        return distance(base, folder, observed["logits"], **options) > 1e-3
    except (RuntimeError, ValueError, KeyError, OSError):
        return True


def assert_has_all_of(ours, theirs, *, resumable=True):
    """A protected folder has every file that the unprotected one has, and the same adapter configs."""
    files = [path.relative_to(theirs) for path in sorted(Path(theirs).rglob("*")) if path.is_file()]
    files = [file for file in files if resumable or not _FOR_RESUMING.match(file.parts[0])]
    assert [file for file in files if not (ours / file).is_file()] == []
    configs = [file for file in files if file.name in ("adapter_config.json", "additional_config.json")]
    assert configs
    for file in configs:
        assert _config(ours / file) == _config(theirs / file), file


def _config(path):
    """PEFT writes its sets in any order."""
    fields = json.loads(path.read_text())
    return {key: sorted(v, key=str) if isinstance(v, list) else v for key, v in fields.items()}
