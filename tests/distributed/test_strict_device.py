"""The branches that only a GPU takes, on CPU ranks with a device as strict as one."""

import pytest
import torch
import torch.distributed as dist

from hf_safe_save import SafeAdapterSave
from hf_safe_save.distributed import gather, host_memory
from support import oracle, portable, ranks, strict_device
from support.backends import needs_newest, world_of
from support.training import p_tuning, train

OFFLOAD = {"zero": {"offload_param": {"device": "cpu"}}}
# What the backend is, how the device behaves, and the run's options.
SETUPS = {
    "single-mps": ("single", {"kind": "mps"}, {}),
    "ddp": ("ddp", {}, {}),
    "zero2-xpu": ("zero2", {"kind": "xpu", "backend": "xpu:xccl"}, {}),
    # As Ascend's `transfer_to_npu` has it: `is_cuda` is true, and the device's type is another.
    "zero3-npu": ("zero3", {"kind": "privateuseone", "is_cuda": True, "backend": "hccl"}, {}),
    "zero3-offload-mixed": ("zero3", {"offloaded": True, "backend": "cuda:nccl,cpu:gloo"}, OFFLOAD),
    "fsdp1": ("fsdp1", {}, {}),
    "fsdp2-mixed": ("fsdp2", {"backend": "cuda:nccl,cpu:gloo"}, {}),
    "fsdp2-offload": ("fsdp2", {"offloaded": True}, {}),
    "zero1": ("zero1", {}, {}),
}
MARKS = {"fsdp1": [needs_newest], "fsdp2-mixed": [needs_newest], "zero1": [pytest.mark.exhaustive]}
MARKS["fsdp2-offload"] = [needs_newest, pytest.mark.exhaustive]
SHORT = {"max_steps": 3, "save_steps": 1, "warmup_steps": 0}


@pytest.fixture(scope="module")
def on_the_host(base, tmp_path_factory):
    """DDP on three ranks, from which every setup has to resume by the portable files."""
    folder = tmp_path_factory.mktemp("on-the-host")
    return folder, portable.on_ranks("ddp", base, folder, world=3, **SHORT).value


@pytest.mark.parametrize("setup", [pytest.param(name, marks=MARKS.get(name, ())) for name in SETUPS])
def test_a_portable_resume_and_its_checkpoint(base, tmp_path, on_the_host, setup):
    (backend, device, options), (folder, unbroken) = SETUPS[setup], on_the_host

    def job():
        runtime = strict_device.install(**device)
        weights = portable.finish(backend, base, tmp_path, folder / "checkpoint-2", **SHORT, **options)
        return weights, runtime.counts

    first = ranks.run(world_of(backend), job)[0]
    weights, counts = first.value
    assert counts["to host"] and counts["to device"]
    assert bool(counts["reduce"]) == (backend not in ("single", "ddp"))
    assert portable.gap(weights, unbroken) < portable.TOLERANCE
    oracle.assert_same_lora(tmp_path / "checkpoint-3", weights)
    portable.assert_close(*(portable.stored(run / "checkpoint-3") for run in (tmp_path, folder)), 1e-3)


@pytest.mark.parametrize(
    ("backend", "options"),
    [
        pytest.param("tp", {"max_steps": 1}, marks=needs_newest),
        pytest.param("tp+fsdp2", {"max_steps": 2}, marks=[needs_newest, pytest.mark.exhaustive]),
        pytest.param("zero3", {"adapt": p_tuning}, marks=pytest.mark.exhaustive),
    ],
)
def test_training(base, tmp_path, backend, options):
    def job():
        runtime = strict_device.install()
        trainer = train(backend, base, tmp_path, [SafeAdapterSave()], **options)
        assert runtime.counts["reduce"]
        return oracle.observe(trainer)

    live = ranks.run(world_of(backend), job)[0].value
    assert oracle.distance(base, tmp_path / "final_adapter", live["logits"]) < 1e-5


def test_the_harness_catches_planted_faults():
    def job():
        dist.init_process_group("gloo")
        runtime = strict_device.install(kind="privateuseone", is_cuda=True)
        tensor = runtime.live(torch.ones(4, 4))
        # A copy that does not block, and a wait only on a device whose type is "cuda".
        for copy in (
            torch.empty(4, 4).copy_(tensor, non_blocking=tensor.is_cuda),
            tensor.to("cpu", non_blocking=True),
        ):
            assert copy.isnan().all()
        runtime.synchronize(tensor.device)
        assert copy.sum() == 16
        assert host_memory.as_tensor(host_memory.host_bytes(tensor), torch.float32, (16,)).sum() == 16

        in_the_product = {"__name__": "hf_safe_save.planted", "dist": dist}
        faults = {
            "No backend type": lambda: gather.runtime.reduce(torch.ones(4), 0),
            "NCCL refuses this torch.int16": lambda: runtime.broadcast(tensor.view(torch.int16), 0),
            "NCCL refuses this torch.float32": lambda: runtime.broadcast(tensor.t(), 0),
            "not on the host": tensor.numpy,
            "the same device": lambda: tensor + torch.ones(4),
            "pairs of ranks": lambda: eval("dist.all_to_all_single(None, None)", in_the_product),
        }
        for message, fault in faults.items():
            with pytest.raises((RuntimeError, TypeError), match=message):
                fault()

    ranks.run(2, job)
