"""Ways to cut a tensor that a two-rank run with default settings does not show."""

import functools

import numpy as np
import pytest
import torch
import torch.distributed as dist
import transformers

from hf_safe_save import SafeAdapterSave, SafeSaveError, save_adapter
from hf_safe_save.distributed import gather
from hf_safe_save.distributed.gather import collective_device
from support import oracle, ranks
from support.backends import cases, needs_newest, world_of
from support.models import save_tiny_llama
from support.training import build_trainer, lora, resized, train

COLLECTIVES = (
    "all_to_all_single",
    "all_gather",
    "all_gather_into_tensor",
    "all_reduce",
    "broadcast",
    "barrier",
    "gather",
    "reduce",
)
uneven = functools.partial(
    resized, tokens=97, r=1, target_modules=["q_proj", "down_proj"], modules_to_save=["norm"]
)

LAYOUTS = {
    "zero3-on-3": ("zero3", 3, {}),
    "zero3-on-1": ("zero3", 1, {}),
    "zero3-hpz": ("zero3", 4, {"zero": {"zero_hpz_partition_size": 2}}),
    "fsdp1-on-3": ("fsdp1", 3, {}),
    "fsdp1-flat": ("fsdp1", 2, {"fsdp": {"use_orig_params": False}}),
    "fsdp1-checkpointing": ("fsdp1", 2, {"fsdp": {"activation_checkpointing": True}}),
    "fsdp1-no-shard": ("fsdp1", 2, {"fsdp": {"reshard_after_forward": "no_shard"}}),
    "fsdp2-on-3": ("fsdp2", 3, {}),
    "fsdp2-checkpointing": ("fsdp2", 2, {"fsdp": {"activation_checkpointing": True}}),
    "fsdp2-evaluated": ("fsdp2", 2, {"eval_strategy": "steps", "eval_steps": 2, "label_names": ["labels"]}),
    "zero3-evaluated": ("zero3", 2, {"eval_strategy": "steps", "eval_steps": 2, "label_names": ["labels"]}),
}


@pytest.mark.parametrize(
    "layout",
    [
        pytest.param(name, marks=needs_newest if "fsdp" in name else [pytest.mark.core] * ("on-3" in name))
        for name in LAYOUTS
    ],
)
def test_layout(base, tmp_path, layout):
    backend, world, options = LAYOUTS[layout]

    def job():
        if world == 1:
            ranks.become_a_world_of_one()
        load = {"use_cache": False}
        trainer = train(backend, base, tmp_path, [SafeAdapterSave()], adapt=uneven, load=load, **options)
        gather.LARGEST_BUCKET = 5000
        trainer.save_model(tmp_path / "in-pieces")
        return oracle.observe(trainer)

    first = ranks.run(world, job)[0]
    for folder in ("checkpoint-4", "in-pieces"):
        oracle.assert_holds(base, tmp_path / folder, first.value, vocabulary=97)
    assert not first.logged("hf_safe_save WARNING")


def shard_by_hand(base, layout):
    """On four ranks: layouts that the Trainer does not make on a CPU."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import (
        FullyShardedDataParallel,
        MixedPrecisionPolicy,
        ShardingStrategy,
        fully_shard,
    )
    from torch.distributed.tensor import Shard, distribute_tensor

    dist.init_process_group("gloo")
    torch.manual_seed(0)
    model = lora(transformers.AutoModelForCausalLM.from_pretrained(base), r=3, init_lora_weights=False)
    whole = oracle.live_parameters(model)
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("outer", "inner"))
    if layout == "fsdp1-hybrid":
        groups = (mesh.get_group("inner"), mesh.get_group("outer"))
        options = {"sharding_strategy": ShardingStrategy.HYBRID_SHARD, "use_orig_params": True}
        return FullyShardedDataParallel(model, groups, device_id=torch.device("cpu"), **options), whole
    if layout == "fsdp2-hybrid":
        return fully_shard(model, mesh=mesh), whole
    if layout == "fsdp2-left-in-bf16":
        fully_shard(model, mesh=mesh, mp_policy=MixedPrecisionPolicy(param_dtype=torch.bfloat16))
        model.unshard()
        return model, whole
    for name, module in model.named_modules():
        if ".lora_" in name and isinstance(module, torch.nn.Linear):
            placement = Shard(0 if "lora_B" in name else 1)
            module.weight = torch.nn.Parameter(
                distribute_tensor(module.weight.data, mesh["inner"], [placement])
            )
    fully_shard(model, mesh=mesh["outer"])
    assert any("StridedShard" in repr(p.placements) for p in model.parameters())
    return model, whole


@needs_newest
@pytest.mark.parametrize("layout", ["fsdp1-hybrid", "fsdp2-hybrid", "fsdp2-left-in-bf16", "tp-under-fsdp2"])
def test_layouts_on_a_mesh(base, tmp_path, layout):
    def job():
        model, whole = shard_by_hand(base, layout)
        # Ranks 0 and 3 are in different replicas, so each collects from its own.
        save_adapter(model, tmp_path / str(ranks.rank()), is_main_process=ranks.rank() in (0, 3))
        # Smaller than any of the tensors.
        gather.LARGEST_BUCKET = 150
        save_adapter(model, tmp_path / "in-pieces")
        if layout == "fsdp2-hybrid":
            if ranks.rank() == 2:
                next(p for p in model.parameters() if p.requires_grad).to_local().data[0, 0] += 1
            with pytest.raises(SafeSaveError, match="replicas-differ on rank 2"):
                save_adapter(model, tmp_path / "drifted")
        return whole

    whole = ranks.run(4, job)[0].value
    for folder in ("0", "3", "in-pieces"):
        oracle.assert_same_lora(tmp_path / folder, whole)


def record_collectives():
    calls = []
    for name in COLLECTIVES:

        def spy(*args, real=getattr(dist, name), **kwargs):  # noqa: B008
            calls.append(sum(arg.nbytes for arg in args if isinstance(arg, torch.Tensor)))
            return real(*args, **kwargs)

        setattr(dist, name, spy)
    return calls


@pytest.mark.parametrize("backend", cases("zero3", "fsdp1", "fsdp2", core=["zero3"]))
def test_collectives_do_not_grow_with_the_layers_and_carry_the_adapter_alone(tmp_path, backend):
    def job(base):
        trainer = train(backend, base, tmp_path / "run", [SafeAdapterSave()], max_steps=1, save_strategy="no")
        calls = record_collectives()
        with torch.profiler.profile() as profile:
            trainer.save_model()
        # The profiler also sees collectives that go round torch.distributed's functions.
        return sum(event.name.startswith("gloo:") for event in profile.events()), sum(calls)

    for layers in (2, 8):
        base = save_tiny_llama(tmp_path / f"base{layers}", num_hidden_layers=layers)
        for outcome in ranks.run(world_of(backend), functools.partial(job, base)):
            # 4 factors a layer, each of 128 floats.
            assert outcome.value == (1, layers * 4 * 128 * 4)


@pytest.mark.parametrize("bucket", [1024, 256], ids=["two-tensors", "half-a-tensor"])
def test_no_collective_moves_more_than_a_bucket_and_only_the_writer_holds_the_adapter(base, tmp_path, bucket):
    def job():
        gather.LARGEST_BUCKET = bucket
        trainer = build_trainer(
            "zero3", base, tmp_path, [SafeAdapterSave()], adapt=lambda m: lora(m, init_lora_weights=False)
        )
        trainer.train()
        calls, allocate, allocated = record_collectives(), np.empty, []
        np.empty = lambda size, **options: allocated.append(size) or allocate(size, **options)
        trainer.save_model()
        return list(calls), sum(allocated), oracle.live_parameters(trainer.model)

    first, second = (outcome.value for outcome in ranks.run(2, job))
    assert first[:2] == ([bucket] * (4096 // bucket), 4096)
    assert second[:2] == (first[0], 0)
    oracle.assert_same_lora(tmp_path, first[2])


@pytest.mark.parametrize(
    ("backend", "held", "expected"),
    [
        ("nccl", "cpu", "cuda:3"),
        ("nccl", "cuda:1", "cuda:1"),
        ("cpu:gloo,cuda:nccl", "cpu", "cuda:3"),
        ("cuda:nccl,cpu:gloo", "cuda:1", "cuda:1"),
        ("xpu:xccl", "cpu", "xpu:2"),
        ("hccl", "privateuseone:1", "privateuseone:1"),
        ("cpu:gloo", "cuda:1", "cpu"),
        ("gloo", "cuda:1", "cpu"),
    ],
)
def test_the_device_for_collectives(monkeypatch, backend, held, expected):
    monkeypatch.setattr(dist, "get_backend", lambda: backend)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 3)
    monkeypatch.setattr(torch.xpu, "current_device", lambda: 2)
    assert collective_device([torch.device(held)]) == torch.device(expected)
