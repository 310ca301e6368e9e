"""The cases of `make test-gpu`. Each saves as stock does and then as we do, in both modes.

All three run in the same processes. Stock goes first, so whatever NCCL connects later is charged to us.
Run as a module, this is one rank.
"""

import importlib.util
import os
import sys
from pathlib import Path
from typing import NamedTuple

import accelerate
import peft
import torch
import torch.distributed as dist
import transformers
from accelerate.utils.modeling import get_state_dict_offloaded_model
from packaging.version import Version

from hf_safe_save import SafeAdapterSave, save_adapter, verify
from on_gpu.meter import Meter
from support import oracle
from support.models import token_rows

STEPS = 5
SIDES = ("stock", "default", "background")
ZERO3 = {
    "train_micro_batch_size_per_gpu": "auto",
    "gradient_accumulation_steps": "auto",
    "gradient_clipping": "auto",
    "zero_optimization": {
        "stage": 3,
        "stage3_param_persistence_threshold": 0,
        "stage3_gather_16bit_weights_on_model_save": True,
        "reduce_bucket_size": 1_000_000,
    },
}
FSDP2 = {"version": 2, "auto_wrap_policy": "TRANSFORMER_BASED_WRAP", "state_dict_type": "FULL_STATE_DICT"}


class Case(NamedTuple):
    world: int
    arguments: dict
    # The name of a class among the wrapped model's modules and parameters, without which the case is void.
    shows: str
    package: str = "torch"


CASES = {
    "bf16": Case(1, {"bf16": True}, "LoraModel"),
    "fp16": Case(1, {"fp16": True, "optim": "adamw_torch_fused"}, "LoraModel"),
    "qlora": Case(1, {}, "Params4bit", "bitsandbytes"),
    "device-map": Case(1, {}, "LoraModel"),
    "ddp": Case(2, {}, "DistributedDataParallel"),
    "zero3": Case(2, {"deepspeed": ZERO3}, "DeepSpeedEngine", "deepspeed"),
    "fsdp2": Case(2, {"fsdp": True, "fsdp_config": FSDP2}, "DTensor"),
}


def what_is_missing(name, device):
    case, release = CASES[name], Version(transformers.__version__)
    # On CPU ranks, support.backends makes the backends run.
    for package in (case.package, *["pytest"] * (device == "cpu" and case.world > 1)):
        if not importlib.util.find_spec(package):
            return f"{package} is not installed"
    if name == "fsdp2" and release < Version("5.27"):
        return f"the case is written for transformers 5.27, and this is {release}"
    if device == "cuda" and name == "bf16" and not torch.cuda.is_bf16_supported():
        return "the device has no bf16"
    if device == "cuda" and case.world > 1 and not dist.is_nccl_available():
        return "this torch has no NCCL"
    return None


def run(name, device, base, folder):
    """On every rank."""
    save, results = _save_offloaded if name == "device-map" else _train, {}
    # `save_adapter` has no background mode.
    for side in SIDES[:2] if name == "device-map" else SIDES:
        print(f"--- {name}: {side} ---", flush=True)
        meter = Meter(device)
        live = save(name, device, base, folder / side, meter)
        live = {key: value.cpu() for key, value in live.items() if ".lora_" in key}
        results[side] = {"cost": meter.cost(), "live": live}
    if os.environ.get("RANK", "0") == "0":
        torch.save(results, folder / "result.pt")


def judge(folder):
    """Raises unless what we saved is the live adapter. Gives the costs of each side."""
    results = torch.load(folder / "result.pt", weights_only=True)
    for side in results.keys() - {"stock"}:
        live = results[side]["live"]
        assert all(value.any() for value in live.values()), "the adapter has not learnt"
        oracle.assert_same_lora(folder / side / f"checkpoint-{STEPS}", live)
        report = verify(folder / side)
        assert report.ok, report.findings
    return {side: result["cost"] for side, result in results.items()}


def _model(base, config=None, **load):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(base, **load)
    linear = [f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")]
    options = {
        "task_type": "CAUSAL_LM",
        "r": min(64, model.config.hidden_size // 3),
        "target_modules": linear,
    }
    return peft.get_peft_model(model, peft.LoraConfig(**options, **(config or {})))


def _train(name, device, base, folder, meter):
    case, load = CASES[name], {}
    args = _arguments(name, device, folder)
    if name == "qlora":
        quantized = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
        load = {"quantization_config": quantized, "device_map": {"": 0 if device == "cuda" else "cpu"}}
    protection = [] if folder.name == "stock" else [SafeAdapterSave(background=folder.name == "background")]
    model = _model(base, **load)
    trainer = transformers.Trainer(model, args, train_dataset=token_rows(), callbacks=[*protection, meter])
    if device == "cpu" and name == "fp16":
        # accelerate makes one only for a GPU.
        trainer.accelerator.scaler = torch.amp.GradScaler("cpu")
    # We gather once when training begins.
    handler = trainer.callback_handler
    handler.on_train_begin = meter.around(handler.on_train_begin, is_pause=False)
    trainer.train()

    wrapped = trainer.model_wrapped
    assert case.shows in {type(part).__name__ for part in (*wrapped.modules(), *wrapped.parameters())}
    assert {parameter.device.type for parameter in wrapped.parameters()} == {device}
    assert case.world == 1 or ("nccl" if device == "cuda" else "gloo") in dist.get_backend()
    assert name != "zero3" or all(hasattr(parameter, "ds_tensor") for parameter in wrapped.parameters())
    assert name != "fp16" or trainer.accelerator.scaler.is_enabled()
    return oracle.live_parameters(trainer.model)


def _arguments(name, device, folder):
    options = {
        "max_steps": STEPS,
        "save_steps": 1,
        "save_total_limit": 1,
        "learning_rate": 1e-3,
        "per_device_train_batch_size": 2,
    }
    options.update(report_to=[], disable_tqdm=True, logging_steps=1, **CASES[name].arguments)
    if device == "cpu":
        options["use_cpu"] = True
    if device == "cpu" and CASES[name].world > 1:
        from support import backends

        backends.start_deepspeed() if name == "zero3" else options.update(ddp_backend="gloo")
    args = transformers.TrainingArguments(str(folder), **options)
    if device == "cpu" and name == "fsdp2":
        # accelerate shards only what it takes for a GPU job.
        accelerate.PartialState().distributed_type = accelerate.DistributedType.MULTI_GPU
    return args


def _save_offloaded(name, device, base, folder, meter):
    """The Trainer refuses a model with offloaded layers, so this saves one by hand."""
    model = _model(base, {"init_lora_weights": False})
    live = oracle.live_parameters(model)
    near, far = (0, "cpu") if device == "cuda" else ("cpu", "disk")
    inner = "base_model.model.model"
    modules = [f"{inner}.{child}" for child, _ in model.get_submodule(inner).named_children()]
    modules += [f"{inner}.layers.{index}" for index in range(model.config.num_hidden_layers)]
    places = {module: near for module in modules if module != f"{inner}.layers"}
    places.update({"base_model.model.lm_head": near, f"{inner}.layers.1": far})
    accelerate.dispatch_model(model, places, offload_dir=str(folder.with_name(f"{folder.name}-offload")))
    assert {p.device.type for key, p in model.named_parameters() if ".lora_" in key} == {device, "meta"}

    def stock(model, directory):
        # Left to itself it fails on the placeholders.
        model.save_pretrained(directory, state_dict=get_state_dict_offloaded_model(model))

    save = stock if folder.name == "stock" else save_adapter
    for step in range(1, STEPS + 1):
        meter.around(save)(model, str(folder / f"checkpoint-{step}"))
    return live


if __name__ == "__main__":
    run(sys.argv[1], sys.argv[2], Path(sys.argv[3]), Path(sys.argv[4]))
    if dist.is_initialized():
        dist.barrier()
        dist.destroy_process_group()
