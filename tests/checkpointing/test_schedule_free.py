"""A schedule-free optimizer is saved at the weights that are evaluated, and trains on from its others."""

import pytest
import torch

from hf_safe_save import SafeAdapterSave
from support import oracle, ranks
from support.backends import cases, world_of
from support.training import on, train

pytest.importorskip("schedulefree")

OPTIONS = {"optim": "schedule_free_adamw", "lr_scheduler_type": "constant", "max_steps": 6, "save_steps": 3}
OPTIONS.update(learning_rate=0.05, label_names=["labels"])


def evaluated(backend, base, folder, callbacks=(), **options):
    """The model as `evaluate()` scores it after training."""

    def body():
        trainer = train(backend, base, folder, callbacks, **{**OPTIONS, **options})
        trainer.evaluate()
        return oracle.observe(trainer)

    return ranks.run(world_of(backend), body)[0]


def assert_same(ours, theirs):
    torch.testing.assert_close(ours.value["parameters"], theirs.value["parameters"], atol=0, rtol=0)
    # FSDP1 restores no adapter by itself.
    assert ours.logged("hf_safe_save WARNING") == ours.logged("have been put right")


@pytest.mark.parametrize(
    ("backend", "safe"),
    [
        *(
            pytest.param(*case.values, {}, marks=case.marks)
            for case in cases("single", "fsdp2", core=(), exhaustive=["ddp", "fsdp1"])
        ),
        ("single", {"background": True}),
        ("single", {"guard_trainer": False}),
    ],
    ids=str,
)
def test_the_save_is_what_is_evaluated_and_the_run_is_the_same(base, tmp_path, backend, safe):
    stock = evaluated(backend, base, tmp_path / "stock")
    assert oracle.is_wrong(base, tmp_path / "stock/checkpoint-6", stock.value)
    ours = evaluated(backend, base, tmp_path, [SafeAdapterSave(**safe)])
    assert_same(ours, stock)
    for folder in ("checkpoint-6", "final_adapter"):
        oracle.assert_holds(base, tmp_path / folder, stock.value)
    resumed = evaluated(
        backend, base, tmp_path, [SafeAdapterSave(**safe)], resume=str(tmp_path / "checkpoint-3")
    )
    assert_same(resumed, stock)


def test_under_deepspeed_evaluate_scores_the_weights_as_they_are(base, tmp_path):
    allowed = {"deepspeed_config": {"zero_allow_untested_optimizer": True}}
    ours = evaluated("zero2", base, tmp_path, [SafeAdapterSave()], **allowed)
    oracle.assert_holds(base, tmp_path / "final_adapter", ours.value)


@pytest.mark.parametrize(
    "strategy", [{"eval_strategy": "steps", "eval_steps": 2}, {"eval_strategy": "epoch"}], ids=str
)
def test_evaluations_in_between_leave_the_run_the_same(base, tmp_path, strategy):
    options = {**strategy, "per_device_train_batch_size": 16, "save_steps": 5}
    stock = evaluated("single", base, tmp_path / "stock", **options)
    assert_same(evaluated("single", base, tmp_path, [SafeAdapterSave()], **options), stock)


def test_the_best_checkpoint_is_not_moved_after_it_is_loaded(base, tmp_path):
    best = {"load_best_model_at_end": True, "eval_strategy": "steps", "eval_steps": 3, "max_steps": 7}
    ours = evaluated("single", base, tmp_path, [SafeAdapterSave()], **best, greater_is_better=True)
    for folder in ("checkpoint-3", "final_adapter"):
        oracle.assert_holds(base, tmp_path / folder, ours.value)


@pytest.mark.parametrize("event", ["on_step_end", "on_pre_optimizer_step"])
def test_a_save_by_hand_during_training(base, tmp_path, event):
    saving = on(
        event, lambda args, state, control, model: model.save_pretrained(tmp_path / "by hand"), step=4
    )
    assert_same(
        evaluated("single", base, tmp_path, [SafeAdapterSave(), saving]),
        evaluated("single", base, tmp_path / "stock"),
    )
    oracle.assert_holds(
        base, tmp_path / "by hand", evaluated("single", base, tmp_path / "stock", max_steps=4).value
    )
