"""Replicas that differ as a GPU's arithmetic makes them differ end no run. Real drift does."""

import pytest
import torch
import torch.distributed as dist

from hf_safe_save import SafeAdapterSave
from hf_safe_save.distributed import gather, replicas
from hf_safe_save.distributed.coordinator import coordinate
from hf_safe_save.distributed.shards import unsharded
from support import oracle, ranks, strict_device
from support.training import checkpoints, on, own_slice, train

INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def ulps(tensor, count):
    tensor.view(INTEGERS[tensor.element_size()]).add_(count)


@pytest.mark.parametrize("guard", [True, pytest.param(False, marks=pytest.mark.exhaustive)])
def test_one_ulp_warns_once_and_saves_rank_0s_copy(base, tmp_path, guard):
    def nudge(args, state, control, model):
        # Another tensor at each save.
        if ranks.rank() == 1 and state.global_step % 2 == 0:
            ulps(own_slice(model, "lora_B" if state.global_step == 2 else "lora_A"), 1)

    def job():
        callbacks = [SafeAdapterSave(guard_trainer=guard), on("on_step_end", nudge)]
        return oracle.live_parameters(train("ddp", base, tmp_path, callbacks).model)

    first, second = ranks.run(2, job)
    assert any(not torch.equal(value, second.value[name]) for name, value in first.value.items())
    assert first.logged("hf_safe_save WARNING") == first.logged("no more than rounding") == 1
    assert checkpoints(tmp_path) == ["checkpoint-2", "checkpoint-4"]
    for folder in ("checkpoint-4", "final_adapter"):
        oracle.assert_same_lora(tmp_path / folder, first.value)


CHANGES = {
    "same": (None, lambda t: None),
    "one ulp up everywhere, from zero too": ("rounding", lambda t: ulps(t, 1)),
    "one ulp down": ("rounding", lambda t: ulps(t[3:], -1)),
    "the sign of zero": ("rounding", lambda t: t[0].neg_()),
    "a sum that cancels": ("rounding", lambda t: t[0].add_(min(torch.finfo(t.dtype).eps, 1e-7) * 2)),
    "the last element by a tenth": ("drift", lambda t: t[-1].mul_(1.1)),
    "a small step from zero": ("drift", lambda t: t[0].add_(1e-4)),
    "all zeroed": ("drift", lambda t: t.zero_()),
    "NaN": ("drift", lambda t: t[7].fill_(torch.nan)),
    "infinity": ("drift", lambda t: t[7].fill_(torch.inf)),
}


def test_what_counts_as_rounding():
    types = (torch.float16, torch.bfloat16, torch.float32, torch.float64)

    def job():
        dist.init_process_group("gloo")
        strict_device.install()
        gather.LARGEST_BUCKET = 256
        torch.manual_seed(0)
        values, tensors = torch.randn(100).index_fill(0, torch.tensor(0), 0), {}
        for dtype in types:
            for name, (_, change) in CHANGES.items():
                tensors[f"{name}, {dtype}"] = tensor = values.to(dtype, copy=True)
                change(tensor) if ranks.rank() == 2 else None
        tensors["integers"] = torch.tensor([2**40 + (ranks.rank() == 2)])
        tensors["masked"] = torch.tensor([-torch.inf, 1.0 + (ranks.rank() == 2)])
        parts = {n: unsharded(strict_device.on_device(t), True, ranks.rank()) for n, t in tensors.items()}
        with coordinate("test", 30, "") as coordinator:
            return replicas.compare(coordinator, parts)

    expected = {f"{name}, {dtype}": kind for dtype in types for name, (kind, _) in CHANGES.items() if kind}
    expected.update(integers="drift", masked="drift")
    for found in (outcome.value for outcome in ranks.run(3, job)):
        assert {name: "rounding" if name in found.rounded else "drift" for name in found.ranks} == expected
        assert all(differing == [2] for differing in found.ranks.values())
