"""The Trainer-based PPOTrainer, with the callback as the only change."""

import json

import pytest
import torch

from hf_safe_save import SafeAdapterSave, verify
from support import launchers, oracle, ranks, reinforcement
from support.backends import world_of
from support.reinforcement import build_ppo
from support.training import lora, on

pytestmark = pytest.mark.skipif(not reinforcement.HAS_TRAINER_PPO, reason="needs TRL 0.13 to 1.12")


def observe(trainer):
    parameters = oracle.live_parameters(trainer.policy_model)
    with torch.no_grad():
        return {"parameters": parameters, "logits": trainer.policy_model.eval()(**oracle.PROBE).logits}


def train_and_save(backend, base, run, callbacks, **options):
    trainer = build_ppo(backend, base, run, callbacks, **options)
    trainer.train()
    trainer.save_model()
    return observe(trainer)


@pytest.mark.parametrize(
    ("backend", "with_reference"),
    [
        ("single", False),
        ("ddp", False),
        ("ddp", True),
        ("zero2", False),
        pytest.param("zero3", False, marks=pytest.mark.rlhf_core),
    ],
)
def test_checkpoints_and_save_model_hold_the_policys_adapter(base, tmp_path, backend, with_reference):
    run = tmp_path / "run"
    outcomes = ranks.run(
        world_of(backend),
        lambda: train_and_save(backend, base, run, [SafeAdapterSave()], with_reference=with_reference),
    )
    live = outcomes[0].value
    for folder in (run, run / "checkpoint-3", run / "final_adapter"):
        oracle.assert_holds(base, folder, live)
        assert {"README.md", "tokenizer_config.json", "training_args.bin"} <= {
            p.name for p in folder.iterdir()
        }
        assert not (folder / "model.safetensors").exists()
    assert oracle.distance(base, run / "checkpoint-2", live["logits"]) > 1e-4
    for step in (2, 3):
        seal = json.loads((run / f"checkpoint-{step}/safe_save.json").read_text())
        assert (seal["state"], seal["backend"]) == ("complete", backend)
    assert verify(run).proven
    assert verify(run / "checkpoint-3").resumable is False
    assert outcomes[0].logged("hf_safe_save: Saved and verified") == 4
    assert not any(rank.logged("hf_safe_save WARNING") for rank in outcomes)


def test_it_trains_and_saves_what_stock_does_in_one_process(base, tmp_path):
    (ours,) = ranks.run(1, lambda: train_and_save("single", base, tmp_path / "ours", [SafeAdapterSave()]))
    ranks.run(1, lambda: train_and_save("single", base, tmp_path / "stock", []))
    oracle.assert_holds(base, tmp_path / "stock", ours.value)
    for file in (tmp_path / "stock").rglob("*"):
        assert (tmp_path / "ours" / file.relative_to(tmp_path / "stock")).exists()


@pytest.mark.parametrize("backend", ["ddp", "zero3"])
def test_stock_crashes_on_several_ranks(base, tmp_path, backend):
    outcomes = ranks.launch(2, lambda: train_and_save(backend, base, tmp_path / "run", []), grace=5)
    assert outcomes[0].error_type == "AttributeError"


def test_a_value_model_with_an_adapter_does_not_take_the_policys_place(base, tmp_path):
    def job():
        options = {"adapt_value": lambda model: lora(model, task_type="SEQ_CLS")}
        return train_and_save("single", base, tmp_path / "run", [SafeAdapterSave()], **options)

    (outcome,) = ranks.run(1, job)
    for folder in (".", "checkpoint-3", "final_adapter"):
        oracle.assert_holds(base, tmp_path / "run" / folder, outcome.value)
    assert not outcome.logged("hf_safe_save WARNING")


def test_training_goes_on_after_a_failed_checkpoint(base, tmp_path):
    kept = []

    def spoil(args, state, control, model):
        weight = next(p for name, p in model.policy.named_parameters() if "lora_B" in name).ds_tensor
        kept.append((weight, weight.clone()))
        weight.fill_(float("nan"))

    def job():
        callbacks = [SafeAdapterSave(on_checkpoint_failure="continue"), on("on_step_end", spoil, step=2)]
        trainer = build_ppo("zero3", base, tmp_path / "run", callbacks, save_steps=1, save_total_limit=1)

        def save_and_heal(*args, **kwargs):
            type(trainer)._save_checkpoint(trainer, *args, **kwargs)
            while kept:
                weight, sound = kept.pop()
                weight.copy_(sound)

        trainer._save_checkpoint = save_and_heal
        trainer.train()
        return observe(trainer)

    outcomes = ranks.run(2, job)
    assert outcomes[0].logged("step 2 failed and was set aside") == 1
    assert [path.name for path in (tmp_path / "run").glob("checkpoint-*")] == ["checkpoint-3"]
    oracle.assert_holds(base, tmp_path / "run/checkpoint-3", outcomes[0].value)


def test_attach_protects_a_save_before_training(base, tmp_path):
    def job():
        trainer = build_ppo("zero3", base, tmp_path / "run", [])
        SafeAdapterSave().attach(trainer)
        trainer.save_model()
        return observe(trainer)

    oracle.assert_holds(base, tmp_path / "run", ranks.run(2, job)[0].value)


def test_portable_is_refused_when_training_begins(base, tmp_path):
    callbacks = [SafeAdapterSave(portable=True)]
    (outcome,) = ranks.refused(
        1, lambda: build_ppo("single", base, tmp_path, callbacks).train(), "unsupported-setup"
    )
    assert "cannot resume" in outcome.error


def test_our_command_reaches_it_although_it_builds_its_own_handler(base, tmp_path):
    def job():
        launchers.as_under_run()
        return train_and_save("ddp", base, tmp_path / "run", [])

    first, _ = ranks.run(2, job)
    assert first.logged(launchers.STARTED) == 1
    oracle.assert_holds(base, tmp_path / "run/final_adapter", first.value)
