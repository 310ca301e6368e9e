"""What is trained or kept outside the adapter's file, at a resume and in the best checkpoint."""

import peft
import pytest
import torch

from support.backends import cases
from support.portable import BREAK, FIRST_IS_BEST, TOLERANCE, assert_carries_over, change, gap, on_ranks
from support.training import lora, on, p_tuning, projected_prefix


def wrapper(seed=0):
    """A trained head, a frozen one that depends on `seed`, and a buffer that training moves."""

    class Wrapper(torch.nn.Module):
        def __init__(self, model):
            super().__init__()
            self.body, self.config, self.head = lora(model), model.config, torch.nn.Linear(8, 1)
            torch.manual_seed(seed)
            self.frozen = torch.nn.Linear(96, 8).requires_grad_(False)
            self.register_buffer("target", torch.ones(()))

        def forward(self, input_ids, labels):
            loss = (self.head(self.frozen(self.body(input_ids=input_ids).logits)) - self.target).square()
            if self.training:
                self.target.mul_(0.9)
            return {"loss": loss.mean()}

    return Wrapper


@pytest.mark.parametrize("target", cases("ddp", "zero3", core=()))
def test_a_wrappers_buffers_and_frozen_weights_come_from_the_trainers_file(base, tmp_path, target):
    half = assert_carries_over(
        base, tmp_path, "single", target, first={"adapt": wrapper(1)}, then={"adapt": wrapper(2)}
    )
    assert not half.logged("no whole copy")


def test_they_are_named_where_the_trainer_saved_none(base, tmp_path):
    _, half = change(base, tmp_path, "zero3", "single", adapt=wrapper())
    assert half.logged("no whole copy of frozen.bias, frozen.weight, target")


def unfrozen_norms(model):
    model = lora(model)
    for name, parameter in model.named_parameters():
        parameter.requires_grad |= "input_layernorm" in name
    return model


@pytest.mark.parametrize(
    ("source", "target", "options"),
    [
        ("single", "zero2", {"adapt": wrapper()}),
        ("single", "zero2", {"adapt": p_tuning}),
        ("zero2", "single", {"adapt": unfrozen_norms, "callback": {"save_trained_base_weights": False}}),
    ],
    ids=["head", "p-tuning", "left out"],
)
def test_all_of_the_best_checkpoint_is_loaded(base, tmp_path, source, target, options):
    best = on_ranks(source, base, tmp_path / "best", others=[stop_at(BREAK)], **options)
    _, half = change(base, tmp_path, source, target, **options, **FIRST_IS_BEST)
    assert gap(best.value, half.value) < TOLERANCE


def stop_at(step):
    return on("on_step_end", lambda a, s, control, m: setattr(control, "should_training_stop", True), step)


def test_prefix_tuning_with_a_projection_whose_file_peft_cannot_load_for_training(base, tmp_path):
    assert_carries_over(base, tmp_path, "zero2", "single", adapt=projected_prefix)


def test_an_adapter_that_the_run_added_comes_back(base, tmp_path):
    def add(args, state, control, model):
        model.add_adapter("added", peft.LoraConfig(r=2, target_modules=["k_proj"], init_lora_weights=False))
        model.set_adapter("default")

    whole = on_ranks("single", base, tmp_path, adapt=lora, others=[on("on_step_end", add, 2)])
    halfway = tmp_path / f"checkpoint-{BREAK}"
    half = on_ranks("ddp", base, tmp_path / "half", halfway, adapt=lora)
    assert any(".added." in name for name in whole.value)
    assert gap(whole.value, half.value) < TOLERANCE
