"""Fine-tunes a real model without and with the callback, and reloads the results with stock PEFT.

It shows two ways to lose a run: tensors that the save leaves out, and a base that loading does not rebuild.
"""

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
    init = "pissa_niter_4" if options.pissa else True
    config = peft.LoraConfig(
        task_type="CAUSAL_LM", r=8, target_modules=["q_proj", "v_proj"], init_lora_weights=init
    )
    model = peft.get_peft_model(model, config, autocast_adapter_dtype=False)
    if not (options.zero3 or options.pissa):
        for name, parameter in model.named_parameters():
            if "layernorm" in name:
                parameter.requires_grad_(True)
    rows = [{"input_ids": ids, "labels": ids} for ids in tokenizer(TEXTS).input_ids]
    callbacks = [SafeAdapterSave()] if options.protected else []
    trainer = transformers.Trainer(
        model, args, transformers.default_data_collator, rows, processing_class=tokenizer, callbacks=callbacks
    )
    trainer.train()
    if not options.protected:
        trainer.save_model(os.path.join(options.train, "final_adapter"))
    assert any(hasattr(p, "ds_tensor") for p in model.parameters()) == options.zero3
    logits = logits_of(trainer.model_wrapped, tokenizer, args.device)
    if args.should_save:
        torch.save(logits, Path(options.train, "logits.pt"))
    trainer.accelerator.end_training()


def run(options: argparse.Namespace, folder: Path, protected: bool) -> tuple[float, str]:
    """Trains in other processes, and gives how far the reloaded adapter is from the trained model."""
    launcher = ["-m", "torch.distributed.run", "--standalone", "--nproc_per_node=2"] if options.zero3 else []
    script = [__file__, *sys.argv[1:], "--train", str(folder), *(["--protected"] if protected else [])]
    script += ["--pissa"] if options.pissa else []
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
    adapter = folder / "final_adapter"
    model = peft.PeftModel.from_pretrained(base, adapter, autocast_adapter_dtype=False).to(device)
    error = (logits_of(model, tokenizer, device) - torch.load(folder / "logits.pt")).abs().max().item()
    return error, f"{(adapter / 'adapter_model.safetensors').stat().st_size / 1e6:.1f} MB"


def choose_setup(options: argparse.Namespace) -> None:
    has_deepspeed = not options.without_deepspeed and importlib.util.find_spec("deepspeed") is not None
    options.zero3 = has_deepspeed and not options.pissa
    options.on_gpus = options.zero3 and torch.cuda.device_count() >= 2
    # On a processor without bf16 instructions, a step in bf16 takes many times as long.
    is_quick = torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    # In bf16 a rewritten base is rounded, and small steps do not move a layer norm.
    options.bf16 = options.zero3 and (options.on_gpus or is_quick)


def compare(options: argparse.Namespace) -> bool:
    """Prints one table. True if the protected run was right."""
    if options.pissa:
        setup = 'One process, init_lora_weights="pissa_niter_4"'
    elif options.zero3:
        where = "GPUs" if options.on_gpus else "CPU ranks"
        setup = f"ZeRO-3 on 2 {where}, {len(NEW_TOKENS)} added tokens (mean_resizing=False)"
    else:
        setup = "Without DeepSpeed: one process, layer norms unfrozen by hand"
    print(f"\n{setup}, {'bf16' if options.bf16 else 'fp32'}")
    print(f"{'':22}{'exit':>5}{'adapter':>11}{'largest logit error':>22}", flush=True)
    errors = {}
    with tempfile.TemporaryDirectory() as scratch:
        for label, protected in (("stock Trainer", False), ("with SafeAdapterSave", True)):
            errors[protected], size = run(options, Path(scratch, str(protected)), protected)
            verdict = "right" if errors[protected] <= TOLERANCE else "WRONG"
            print(f"{label:22}{0:>5}{size:>11}{errors[protected]:>22.3f}   {verdict}", flush=True)
    if errors[False] <= TOLERANCE:
        print("The stock save was right too on this stack.")
    return errors[True] <= TOLERANCE


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=16)
    parser.add_argument("--without-deepspeed", action="store_true")
    parser.add_argument("--train", help=argparse.SUPPRESS)
    parser.add_argument("--protected", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument("--pissa", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.train:
        choose_setup(options)
        train(options)
        return 0

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    print(f"{options.model}, LoRA, {options.steps} steps")
    print("Each adapter is reloaded by stock PEFT, under another seed.")
    were_right = []
    for pissa in (False, True):
        options.pissa = pissa
        choose_setup(options)
        were_right.append(compare(options))
    return 0 if all(were_right) else 1


if __name__ == "__main__":
    sys.exit(main())
