"""Fine-tunes a real model without and with the callback, and reloads both results with stock PEFT."""

import argparse
import importlib.util
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import peft
import torch
import transformers

NEW_TOKENS = ["<ticket>", "</ticket>", "<urgent>", "<routine>"]
TEXTS = [
    f"<ticket> The {thing} is {state}. </ticket> {'<urgent>' if state != 'slow' else '<routine>'}"
    for thing in ("server", "printer", "network", "laptop")
    for state in ("down", "slow", "burning")
]
# bf16 has 8 bits of precision, and a GPU's kernels need not round alike from one process to the next.
TOLERANCE = 0.25


def load(options: argparse.Namespace, seed: int):
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    transformers.set_seed(seed)
    dtype = torch.bfloat16 if options.bf16 else torch.float32
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=dtype)
    if options.zero3:
        tokenizer.add_tokens(NEW_TOKENS)
        model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    return model, tokenizer


def logits_of(model, tokenizer, device):
    with torch.no_grad():
        ids = tokenizer(TEXTS[0], return_tensors="pt").input_ids.to(device)
        model.eval()
        return model(input_ids=ids).logits.float().cpu()


def zero3_config(on_gpus: bool) -> dict:
    if not on_gpus:
        import deepspeed

        # gloo does what DeepSpeed's shared-memory collective would, without a minute of compiling.
        operations = deepspeed.ops.__compatible_ops__
        operations.update({name: False for name in operations if "comm" in name})
        os.environ["LOCAL_SIZE"] = os.environ["LOCAL_WORLD_SIZE"]
        deepspeed.init_distributed("gloo")
    return {
        "train_micro_batch_size_per_gpu": "auto",
        "gradient_clipping": "auto",
        "bf16": {"enabled": "auto"},
        "zero_optimization": {
            "stage": 3,
            "stage3_gather_16bit_weights_on_model_save": True,
            "reduce_bucket_size": 5_000_000,
        },
    }


def train(options: argparse.Namespace) -> None:
    from hf_safe_save import SafeAdapterSave

    args = transformers.TrainingArguments(
        options.train,
        max_steps=options.steps,
        per_device_train_batch_size=1,
        learning_rate=1e-3,
        bf16=options.bf16,
        use_cpu=not options.on_gpus,
        deepspeed=zero3_config(options.on_gpus) if options.zero3 else None,
        save_strategy="no",
        report_to=[],
    )
    model, tokenizer = load(options, 0)
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=8, target_modules=["q_proj", "v_proj"])
    model = peft.get_peft_model(model, config, autocast_adapter_dtype=False)
    if not options.zero3:
        for name, parameter in model.named_parameters():
            if "layernorm" in name:
                parameter.requires_grad_(True)
    rows = [{"input_ids": ids, "labels": ids} for ids in tokenizer(TEXTS).input_ids]
    callbacks = [SafeAdapterSave()] if options.protected else []
    trainer = transformers.Trainer(
        model, args, transformers.default_data_collator, rows, processing_class=tokenizer, callbacks=callbacks
    )
    trainer.train()
    trainer.save_model()
    assert any(hasattr(p, "ds_tensor") for p in model.parameters()) == options.zero3
    logits = logits_of(trainer.model_wrapped, tokenizer, args.device)
    if args.should_save:
        torch.save(logits, Path(options.train, "logits.pt"))
    trainer.accelerator.end_training()


def run(options: argparse.Namespace, folder: Path, protected: bool) -> tuple[float, str]:
    """Trains in other processes, and gives how far the reloaded adapter is from the trained model."""
    launcher = ["-m", "torch.distributed.run", "--standalone", "--nproc_per_node=2"] if options.zero3 else []
    script = [__file__, *sys.argv[1:], "--train", str(folder), *(["--protected"] if protected else [])]
    on_cpu = {"DS_ACCELERATOR": "cpu", "ACCELERATE_TORCH_DEVICE": "cpu", "CUDA_VISIBLE_DEVICES": ""}
    threads = {"OMP_NUM_THREADS": str(max((os.cpu_count() or 2) // 2, 1))}
    environment = {**threads, **os.environ, **({} if options.on_gpus else on_cpu)}
    done = subprocess.run(
        [sys.executable, *launcher, *script], env=environment, capture_output=True, text=True
    )
    if done.returncode:
        sys.exit(f"{done.stdout}\n{done.stderr}\nTraining failed with exit status {done.returncode}.")

    device = "cuda" if options.on_gpus else "cpu"
    base, tokenizer = load(options, 1)
    model = peft.PeftModel.from_pretrained(base, folder, autocast_adapter_dtype=False).to(device)
    error = (logits_of(model, tokenizer, device) - torch.load(folder / "logits.pt")).abs().max().item()
    return error, f"{(folder / 'adapter_model.safetensors').stat().st_size / 1e6:.1f} MB"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=16)
    parser.add_argument("--without-deepspeed", action="store_true")
    parser.add_argument("--train", help=argparse.SUPPRESS)
    parser.add_argument("--protected", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    options.zero3 = not options.without_deepspeed and importlib.util.find_spec("deepspeed") is not None
    options.on_gpus = options.zero3 and torch.cuda.device_count() >= 2
    # On a processor without bf16 instructions, a step in bf16 takes many times as long.
    options.bf16 = options.on_gpus or (
        torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    )
    if options.train:
        train(options)
        return 0

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    print(f"{options.model}, LoRA, {'bf16' if options.bf16 else 'fp32'}, {options.steps} steps")
    if options.zero3:
        where = "GPUs" if options.on_gpus else "CPU ranks"
        print(f"ZeRO-3 on 2 {where}, {len(NEW_TOKENS)} added tokens (mean_resizing=False)")
    else:
        print("Without DeepSpeed: one process, layer norms unfrozen by hand")
    print("Each adapter is reloaded by stock PEFT, under another seed.\n")
    print(f"{'':22}{'exit':>5}{'adapter':>11}{'largest logit error':>22}", flush=True)
    errors = {}
    with tempfile.TemporaryDirectory() as scratch:
        for label, protected in (("stock Trainer", False), ("with SafeAdapterSave", True)):
            errors[protected], size = run(options, Path(scratch, str(protected)), protected)
            verdict = "right" if errors[protected] <= TOLERANCE else "WRONG"
            print(f"{label:22}{0:>5}{size:>11}{errors[protected]:>22.3f}   {verdict}", flush=True)
    if errors[False] <= TOLERANCE:
        print("\nThe stock save was right too on this stack.")
    return 0 if errors[True] <= TOLERANCE else 1


if __name__ == "__main__":
    sys.exit(main())
