"""A run that changes backend halfway ends where an unbroken one does."""

import functools

import pytest
from support import portable, ranks
from support.backends import NEWEST, cases, world_of
from support.portable import TOLERANCE, gap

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
    import torch

    stock = torch.load(unbroken("single").halfway / "optimizer.pt", weights_only=True)["state"]
    names = [name for name in unbroken("single").weights if "lora_" in name or "modules_to_save" in name]
    expected = {
        f"{name}/{moment}": stock[place][moment]
        for place, name in enumerate(sorted(names, key=lambda name: "norm" in name))
        for moment in ("exp_avg", "exp_avg_sq")
    }
    portable.assert_close(portable.stored(unbroken(source).halfway), expected, 1e-3)
