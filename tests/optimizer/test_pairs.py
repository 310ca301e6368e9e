"""A run that changes backend halfway ends where an unbroken one does."""

import functools

import pytest
import torch

from support import portable, ranks
from support.backends import NEWEST, cases, world_of
from support.portable import TOLERANCE, gap, on_ranks
from support.training import on

TARGETS = ("single", "ddp", "zero1", "zero2", "zero3", "fsdp2")
SOURCES = (*TARGETS, "fsdp1")


@pytest.fixture(scope="module")
def resumed(base, unbroken, tmp_path_factory):
    """One launch of each target resumes from every source in turn."""

    @functools.cache
    def run(target):
        sources = {name: unbroken(name).halfway for name in SOURCES if NEWEST or "fsdp" not in name}
        folder = tmp_path_factory.mktemp(f"resumed-{target}")

        def job():
            # The option is not needed to resume.
            options = {"portable": False, "save_strategy": "no"}
            return {n: portable.finish(target, base, folder / n, c, **options) for n, c in sources.items()}

        return ranks.run(world_of(target), job)

    return run


@pytest.mark.parametrize("source", cases(*SOURCES, core=()))
@pytest.mark.parametrize("target", cases(*TARGETS, core=()))
def test_every_pair_ends_where_the_unbroken_run_does(unbroken, resumed, source, target):
    assert gap(resumed(target)[0].value[source], unbroken(source).weights) < TOLERANCE


@pytest.mark.parametrize("target", cases(*TARGETS, core=()))
def test_it_says_once_what_cannot_carry_over_and_nothing_when_the_backend_is_the_same(resumed, target):
    first, *others = resumed(target)
    changes = len(first.value) - 1
    assert first.logged("hf_safe_save WARNING") == first.logged("Resumed from the portable files") == changes
    assert first.logged("Per-rank random state") == changes
    assert not first.logged("data order")
    assert not any(rank.logged("hf_safe_save") for rank in others)


@pytest.mark.parametrize("source", cases(*SOURCES, core=("zero3",)))
def test_every_backend_stores_the_state_that_one_process_has(unbroken, source):
    """Against the stock Trainer's optimizer.pt, whose parameters are in the order of the groups."""
    stock = torch.load(unbroken("single").halfway / "optimizer.pt", weights_only=True)["state"]
    names = [name for name in unbroken("single").weights if "lora_" in name or "modules_to_save" in name]
    expected = {
        f"{name}/{moment}": stock[place][moment]
        for place, name in enumerate(sorted(names, key=lambda name: "norm" in name))
        for moment in ("exp_avg", "exp_avg_sq")
    }
    portable.assert_close(portable.stored(unbroken(source).halfway), expected, 1e-3)


@pytest.mark.parametrize("target", cases("single", "zero3"))
def test_the_control_without_the_optimizer_state_ends_elsewhere(base, tmp_path, unbroken, target):
    def forget_the_moments(args, state, control, model):
        optimizer = trainers[0].optimizer
        while hasattr(optimizer, "optimizer"):
            optimizer = optimizer.optimizer
        assert optimizer.state
        optimizer.state.clear()

    def job():
        trainers.append(
            portable.build(target, base, tmp_path, others=[on("on_epoch_begin", forget_the_moments, 4)])
        )
        trainers[0].train(resume_from_checkpoint=str(source.halfway))
        return portable.trained(trainers[0])

    trainers, source = [], unbroken("zero2")
    assert gap(ranks.run(world_of(target), job)[0].value, source.weights) > 20 * TOLERANCE


@pytest.mark.parametrize(
    "target", [pytest.param("zero2", marks=pytest.mark.exhaustive), *cases("zero3", "fsdp2")]
)
def test_three_ranks_take_over_from_two_and_hand_on_to_one(base, tmp_path, unbroken, target):
    source = unbroken("zero3")
    three = on_ranks(target, base, tmp_path, source.halfway, world=3, save_strategy="epoch")
    assert gap(three.value, source.weights) < TOLERANCE
    assert three.logged("Per-rank random state cannot carry over") == 1
    # At the end of an epoch, with accumulation in place of the ranks.
    one = on_ranks("single", base, tmp_path / "one", tmp_path / "checkpoint-6", accumulate=3)
    assert gap(one.value, source.weights) < TOLERANCE


@pytest.mark.parametrize("backend", cases("single", "zero3", "fsdp2"))
def test_an_unchanged_backend_uses_its_own_files(base, tmp_path, unbroken, backend):
    checkpoint = portable.copy_of(unbroken(backend).halfway, tmp_path)
    portable.flip_last_byte(checkpoint / "portable/state-00001.safetensors")
    outcome = on_ranks(backend, base, tmp_path, True)
    assert gap(outcome.value, unbroken(backend).weights) == 0
    assert outcome.logged(f"Resuming from {checkpoint}")
    assert not outcome.logged("hf_safe_save WARNING")


@pytest.mark.core
def test_later_checkpoints_resume_as_the_new_backends_own(base, tmp_path, unbroken):
    source = unbroken("single")
    changed = on_ranks("zero2", base, tmp_path, source.halfway, portable=False, save_strategy="epoch")
    assert (tmp_path / "checkpoint-6/global_step6").is_dir()
    stock = on_ranks("zero2", base, tmp_path / "stock", tmp_path / "checkpoint-6", portable=None)
    assert gap(changed.value, source.weights) < TOLERANCE
    assert gap(stock.value, source.weights) < TOLERANCE


def test_another_global_batch_is_said_once(base, tmp_path, unbroken):
    outcome = on_ranks("single", base, tmp_path, unbroken("ddp").halfway, per_device_train_batch_size=6)
    assert outcome.logged("The global batch was 12 and is now 6, so the data order cannot carry over") == 1


def test_the_option_does_not_disturb_training(base, tmp_path, unbroken):
    assert gap(on_ranks("zero3", base, tmp_path, portable=None).value, unbroken("zero3").weights) == 0
    assert not unbroken("zero3").log.count("hf_safe_save WARNING")
