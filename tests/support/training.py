"""A short LoRA run on any backend. Call these inside a rank."""

import peft
import torch
import transformers

from support import backends
from support.models import token_rows

# Loaded here, once, and not again in every forked rank.
Trainer = transformers.Trainer

ARGUMENTS = {
    "max_steps": 4,
    "save_steps": 2,
    "learning_rate": 1e-2,
    "per_device_train_batch_size": 2,
    "report_to": [],
    "disable_tqdm": True,
    "logging_strategy": "no",
}
# The loss falls, so with this the first checkpoint stays the best.
FIRST_IS_BEST = {
    "eval_strategy": "steps",
    "eval_steps": 2,
    "metric_for_best_model": "loss",
    "greater_is_better": True,
    "load_best_model_at_end": True,
}


def lora_config(**config):
    return peft.LoraConfig(
        **{"task_type": "CAUSAL_LM", "r": 4, "target_modules": ["q_proj", "v_proj"], **config}
    )


def lora(model, **config):
    return peft.get_peft_model(model, lora_config(**config))


def build_trainer(
    backend,
    base,
    output_dir,
    callbacks=(),
    *,
    adapt=lora,
    model=None,
    auto=transformers.AutoModelForCausalLM,
    load=None,
    rows=None,
    tokenizer=True,
    trainer_class=Trainer,
    **arguments,
):
    """`adapt` turns the base model into the one to train, unless a `model` was built before ZeRO-3 began.

    `arguments` go to `training_arguments`.
    """
    args = backends.training_arguments(backend, output_dir, **{**ARGUMENTS, **arguments})
    torch.manual_seed(0)
    if model is None:
        model = adapt(auto.from_pretrained(base, **backends.load_options(backend), **(load or {})))
    rows = rows or token_rows()
    trainer = trainer_class(
        model=model,
        args=args,
        train_dataset=rows,
        eval_dataset=rows[:4],
        data_collator=transformers.default_data_collator,
        processing_class=transformers.AutoTokenizer.from_pretrained(base) if tokenizer else None,
        callbacks=list(callbacks),
    )
    backends.drop_empty_groups(trainer)
    backends.keep_both_moments(trainer)
    return trainer


def train(backend, *args, resume=None, **options):
    trainer = build_trainer(backend, *args, **options)
    trainer.train(resume_from_checkpoint=resume)
    backends.assert_really_running(trainer, backend)
    return trainer


def on(event, action, step=None):
    """A user's callback that calls `action(args, state, control, model)` at `event`."""

    def hook(self, args, state, control, model=None, **kwargs):
        if step is None or state.global_step == step:
            action(args, state, control, model)

    return type(f"UserCallback_{event}", (transformers.TrainerCallback,), {event: hook})()


def overwriting():
    """Sets `overwrite_output_dir`, which transformers 5 leaves to the frameworks."""
    return on("on_init_end", lambda args, *_: setattr(args, "overwrite_output_dir", True))


def resized(model, tokens=100, **config):
    # The default puts new rows at the mean, where losing them changes too little to see.
    model.resize_token_embeddings(tokens, mean_resizing=False)
    return lora(model, **config)


def p_tuning(model):
    config = peft.PromptEncoderConfig(task_type="CAUSAL_LM", num_virtual_tokens=3, encoder_hidden_size=8)
    return peft.get_peft_model(model, config)


def projected_prefix(model):
    options = {"num_virtual_tokens": 3, "prefix_projection": True, "encoder_hidden_size": 8}
    return peft.get_peft_model(model, peft.PrefixTuningConfig(task_type="CAUSAL_LM", **options))


def checkpoints(folder):
    return sorted(path.name for path in folder.glob("checkpoint-*"))


def own_slice(model, fragment="lora_B"):
    """What this rank holds of the first parameter with `fragment` in its name, to damage in place."""
    parameter = next(p for name, p in model.named_parameters() if fragment in name and p.requires_grad)
    if hasattr(parameter, "ds_tensor"):
        return parameter.ds_tensor
    return getattr(parameter, "_local_tensor", parameter).detach().view(-1)


class WithHead(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.policy, self.head = lora(model), torch.nn.Linear(96, 1)

    def forward(self, input_ids, labels=None):
        return {"loss": self.head(self.policy(input_ids).logits).square().mean()}
