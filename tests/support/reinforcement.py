"""Short runs of TRL's trainers. Call these inside a rank. Importing it skips where TRL is absent."""

import json
import os

import pytest
import torch
import transformers

from support import backends
from support.training import lora_config

datasets = pytest.importorskip("datasets")
trl = pytest.importorskip("trl")
os.environ["TRL_EXPERIMENTAL_SILENCE"] = "1"

try:
    from trl.experimental.ppo import PPOConfig, PPOTrainer
except ImportError:
    PPOConfig, PPOTrainer = getattr(trl, "PPOConfig", None), getattr(trl, "PPOTrainer", None)

HAS_STEP_PPO = hasattr(PPOTrainer, "step")
HAS_TRAINER_PPO = PPOTrainer is not None and not HAS_STEP_PPO


def configure_accelerate(backend, folder):
    """As `accelerate launch` does. TRL's PPO takes DeepSpeed from there alone."""
    if backend.startswith("zero"):
        backends.start_deepspeed()
        zero = {"stage": int(backend[-1]), "stage3_param_persistence_threshold": 0}
        zero.update(reduce_bucket_size=10**6, allgather_bucket_size=10**6)
        config = {"train_micro_batch_size_per_gpu": 2, "gradient_accumulation_steps": 1}
        path = folder / f"deepspeed-{os.environ['RANK']}.json"
        path.write_text(
            json.dumps({**config, "zero_allow_untested_optimizer": True, "zero_optimization": zero})
        )
        os.environ.update(ACCELERATE_USE_DEEPSPEED="true", ACCELERATE_DEEPSPEED_CONFIG_FILE=str(path))


def assert_really_running(model, backend):
    if backend.startswith("zero"):
        assert model.zero_optimization_stage() == int(backend[-1])
    assert isinstance(model, torch.nn.parallel.DistributedDataParallel) == (backend == "ddp")


def build_ppo(backend, base, output_dir, callbacks, *, with_reference=False, adapt_value=None, **options):
    configure_accelerate(backend, output_dir.parent)
    args = PPOConfig(
        output_dir=str(output_dir),
        use_cpu=True,
        bf16=False,
        ddp_backend="gloo" if backend == "ddp" else None,
        report_to="none",
        disable_tqdm=True,
        gradient_checkpointing=False,
        per_device_train_batch_size=2,
        total_episodes=6 * backends.world_of(backend),
        num_ppo_epochs=1,
        response_length=4,
        num_sample_generations=0,
        learning_rate=1e-2,
        **{"save_steps": 2, **options},
    )
    torch.manual_seed(0)
    causal, scoring = transformers.AutoModelForCausalLM, transformers.AutoModelForSequenceClassification
    reward, value = (scoring.from_pretrained(base, num_labels=1) for _ in range(2))
    prompts = datasets.Dataset.from_dict({"input_ids": [[4 + i, 5 + i, 6] for i in range(32)]})
    trainer = PPOTrainer(
        args=args,
        processing_class=transformers.AutoTokenizer.from_pretrained(base, padding_side="left"),
        model=causal.from_pretrained(base),
        ref_model=causal.from_pretrained(base) if with_reference else None,
        reward_model=reward,
        value_model=adapt_value(value) if adapt_value else value,
        train_dataset=prompts,
        eval_dataset=prompts,
        callbacks=list(callbacks),
        peft_config=lora_config(),
    )
    assert_really_running(trainer.model, backend)
    return trainer
