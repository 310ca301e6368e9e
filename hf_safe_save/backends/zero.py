"""DeepSpeed. From stage 1 the optimizer's state is sharded, and at stage 3 the parameters are too.

ZeRO-3 flattens and pads each parameter, and cuts it into equal slices. They are read where they lie:
`GatheredParameters` would cost a collective for each, and would evict the small parameters that DeepSpeed
keeps unsharded.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch import nn

from hf_safe_save.backends.base import (
    Backend,
    NamedParameters,
    OptimizerShard,
    Ranks,
    Setup,
    Share,
    part_of,
    span,
)
from hf_safe_save.distributed.shards import LocalShard, Region, flat_region
from hf_safe_save.errors import SafeSaveError, fail
from hf_safe_save.findings import Code

# The attributes that hold, for each group: its parameters, their flat buffer, and this rank's fp32 slice.
_FLAT_LAYOUTS = (
    # ZeRO-1 and -2.
    ("bit16_groups", "bit16_groups_flat", "single_partition_of_fp32_groups"),
    # ZeRO-1 in bf16 with fp32 gradients.
    ("bf16_groups", "bf16_groups_flat", "fp32_groups_flat_partition"),
    # Stage 0 in 16 bits, where the slice is unsharded.
    ("fp16_groups", "fp16_groups_flat", "fp32_groups_flat"),
)


class ZeroBackend(Backend):
    """All of DeepSpeed's stages, from 0 to 3."""

    has_master_weights = True
    always_passes_state_dict = True
    resumes_without_optimizer_state = False

    def __init__(self, stage: int, model: nn.Module, setup: Setup) -> None:
        super().__init__(f"zero{stage}", setup)
        self._is_pipeline = "PipelineModule" in (type(m).__name__ for m in (model, *model.children()))
        self._config = setup.deepspeed_config or {}
        self._zero = self._config.get("zero_optimization", {})
        self.restores_from_state_dict_only = self.name == "zero0"

    @classmethod
    def detect(cls, model: nn.Module, setup: Setup) -> Backend | None:
        if setup.deepspeed_config is not None:
            return cls(setup.deepspeed_config.get("zero_optimization", {}).get("stage", 0), model, setup)
        return cls(3, model, setup) if any(map(_is_partitioned, model.parameters())) else None

    def _unsupported(self) -> dict[str, object]:
        offload, tensor_parallel = (
            self._zero.get("offload_param") or {},
            self._config.get("tensor_parallel", {}),
        )
        quantized = ("zero_quantized_weights", "zero_quantized_nontrainable_weights")
        writer = (self._config.get("checkpoint") or {}).get("writer") or {}
        return {
            # These finish a checkpoint's files only during a later step, after it would have been sealed.
            "DeepSpeed's decoupled writer (checkpoint.writer.decoupled)": writer.get("decoupled"),
            "DeepSpeed's DataStates engine (datastates_ckpt)": self._config.get("datastates_ckpt", False)
            is not False,
            "DeepSpeed's Nebula engine (nebula)": (self._config.get("nebula") or {}).get("enabled"),
            "NVMe offload of parameters (offload_param)": offload.get("device") == "nvme",
            **{f"ZeRO's quantized weights ({setting})": self._zero.get(setting) for setting in quantized},
            "DeepSpeed's tensor parallelism (autotp_size)": tensor_parallel.get("autotp_size", 0) > 1,
            "DeepSpeed's pipeline parallelism": self._is_pipeline,
            **super()._unsupported(),
        }

    @staticmethod
    def reshard(model: Any) -> None:
        for module in model.modules():
            prefetches = vars(module).get("ds_inflight_param_registry", {})
            while prefetches:
                prefetches.popitem()[1].wait()
        for parameter in model.parameters():
            if hasattr(parameter, "ds_active_sub_modules"):
                parameter.ds_active_sub_modules.clear()
                if not parameter.ds_persist:
                    parameter.partition()

    @staticmethod
    def local_shard(tensor: Any, module: nn.Module, attribute: str, ranks: Ranks) -> LocalShard | None:
        return _local_shard(tensor, ranks) if _is_partitioned(tensor) else None

    def inner_optimizer(self, optimizer: Any) -> Any:
        is_wrapper = any(kind.__module__.startswith("deepspeed.runtime.") for kind in type(optimizer).__mro__)
        return getattr(optimizer, "optimizer", optimizer) if is_wrapper else optimizer

    def optimizer_shards(self, optimizer: Any, parameters: NamedParameters) -> list[OptimizerShard]:
        # Stage 0 in fp32 has no wrapper, and steps the parameters themselves.
        if self.inner_optimizer(optimizer) is optimizer:
            return super().optimizer_shards(optimizer, parameters)
        return _master_copies(optimizer, parameters)

    def copy_masters_to_model(self, engine: Any) -> None:
        # ZeRO-3 does so by itself, and stage 0 restores none.
        if self.name in ("zero1", "zero2"):
            engine.optimizer.update_lp_params()

    @property
    def saves_full_state_dict(self) -> bool:
        return self.name != "zero3" or bool(self._zero.get("stage3_gather_16bit_weights_on_model_save"))

    @property
    def ordered_by(self) -> tuple[str, ...]:
        setting = "round_robin_gradients"
        reorders = self._zero.get(setting) and self._zero.get("stage") in (1, 2) and self.setup.world_size > 1
        return (setting,) if reorders else ()

    @property
    def file_format(self) -> str:
        return "replicated" if self.setup.deepspeed_config is None else "zero"

    def finds_its_files(self, checkpoint: Path) -> bool:
        enabled = self._config.get("bf16", self._config.get("bfloat16", {})).get("enabled", False)
        is_bf16 = bool(self.setup.bf16 if enabled == "auto" else enabled)
        shards = checkpoint.glob("global_step*/*optim_states.pt")
        return all(path.name.startswith("bf16_") == is_bf16 for path in shards)

    def can_load(self, saved_by: str, world_size: int | None) -> bool:
        if not self.loads_own_files or self._config.get("checkpoint", {}).get("load_universal"):
            return True
        # ZeRO-1 and -2 write the same files. Stage 0 shards nothing.
        is_same_stage = saved_by.rstrip("12") == self.name.rstrip("12")
        return is_same_stage and (self.name == "zero0" or world_size in (None, self.setup.world_size))


def _is_partitioned(tensor: object) -> bool:
    return getattr(tensor, "ds_tensor", None) is not None


def _local_shard(parameter: Any, ranks: Ranks) -> LocalShard:
    piece, count, shape = parameter.ds_tensor, parameter.ds_numel, tuple(parameter.ds_shape)
    if getattr(piece, "final_location", None) == "nvme":
        raise fail(Code.UNSUPPORTED_SETUP, "NVMe offload of parameters is not supported. Offload to the CPU.")
    if hasattr(piece, "ds_quant_scale"):
        raise fail(Code.UNSUPPORTED_SETUP, "ZeRO's quantized weights are not supported.")
    # Never ds_zero_param_process_group: that is the group of hpZ's secondary copies. MiCS has its own.
    group = getattr(getattr(parameter, "comm", None), "param_shard_group", parameter.ds_process_group)
    peers = ranks.of_group(group)
    region = functools.partial(_slice, count, -(-count // len(peers)))
    local = piece[: region(peers.index(ranks.own)).shape[0]]
    is_gathered = parameter.ds_status.name == "AVAILABLE" and parameter.shape == shape
    return LocalShard(
        shape,
        piece.dtype,
        parameter.requires_grad,
        local,
        peers,
        region,
        gathered=parameter.data if is_gathered else None,
        forget=functools.partial(setattr, parameter, "ds_secondary_tensor", None),
    )


@functools.lru_cache(maxsize=65536)
def _slice(count: int, each: int, place: int) -> Region:
    return flat_region(count, place * each, (place + 1) * each)


def _master_copies(wrapper: Any, parameters: NamedParameters) -> list[OptimizerShard]:
    """Where DeepSpeed keeps each parameter's fp32 copy. The optimizer's state is laid out like the copies."""
    if getattr(wrapper, "swap_optimizer", False):
        raise _not_portable("NVMe offload of the optimizer (offload_optimizer)")
    # These keep state in a second optimizer or another process, or still update it when the step is over.
    if getattr(wrapper, "zenflow", False):
        raise _not_portable("DeepSpeed's ZenFlow (zenflow)")
    if type(wrapper).__module__.startswith(("deepspeed.runtime.superoffload", "deepspeed.runtime.reflow")):
        raise _not_portable(f"DeepSpeed's {type(wrapper).__name__}")
    if hasattr(wrapper, "fp32_partitioned_groups_flat"):
        return list(_sliced_by_parameter(wrapper, parameters))
    for layout in _FLAT_LAYOUTS:
        if all(hasattr(wrapper, attribute) for attribute in layout):
            return list(_sliced_by_group(wrapper, layout, parameters))
    if hasattr(wrapper, "fp16_groups") and hasattr(wrapper, "fp32_groups"):
        return list(_unsliced(wrapper, parameters))
    raise _not_portable(f"DeepSpeed's {type(wrapper).__name__}")


def _sliced_by_parameter(wrapper: Any, parameters: NamedParameters) -> Iterator[OptimizerShard]:
    """ZeRO-3 joins the slices that this rank has of several parameters, each with its padding."""
    for place, copy in enumerate(wrapper.fp32_partitioned_groups_flat):
        parts, start = [], 0
        for parameter in wrapper.fp16_groups[place]:
            name = parameters.name_of(parameter)
            shard = parameters.local_shard(name)
            parts.append(Share(name, shard, span(start, shard.local.numel())))
            start += parameter.partition_numel()
        # With a `ratio` of offload below 1, a second optimizer steps what stays on the device.
        stays = wrapper.offload_optimizer and wrapper.subgroup_to_device[place] != "cpu"
        optimizer = wrapper.backup_optimizer if stays else wrapper.optimizer
        yield OptimizerShard(copy, optimizer, wrapper.sub_group_to_group_id[place], parts, is_copy=True)


def _sliced_by_group(
    wrapper: Any, layout: tuple[str, ...], parameters: NamedParameters
) -> Iterator[OptimizerShard]:
    """A group's parameters are views of one buffer, in an order of DeepSpeed's, which is cut evenly."""
    rank = dist.get_rank()
    process_groups = getattr(wrapper, "real_dp_process_group", None)
    groups = zip(*(getattr(wrapper, attribute) for attribute in layout), strict=True)
    for place, (members, flat, copy) in enumerate(groups):
        peers: tuple[int, ...] = (rank,)
        if process_groups:
            peers = tuple(dist.get_process_group_ranks(process_groups[place] or dist.group.WORLD))
        parts, each, own = [], copy.numel(), peers.index(rank)
        for parameter in members:
            name = parameters.name_of(parameter)
            if parameter.untyped_storage().data_ptr() != flat.untyped_storage().data_ptr():
                raise _not_portable(f"a parameter that was moved out of DeepSpeed's buffer ({name})")
            offset = parameter.storage_offset() - flat.storage_offset()
            region = functools.partial(_overlap, parameter.numel(), offset, each)
            division = parameters.local_shard(name)._replace(peers=peers, region=region)
            parts.append(Share(name, division, span(max(offset - own * each, 0), region(own).count)))
        yield OptimizerShard(copy, wrapper.optimizer, place, parts, is_copy=True)


def _unsliced(wrapper: Any, parameters: NamedParameters) -> Iterator[OptimizerShard]:
    for place, (members, copies) in enumerate(zip(wrapper.fp16_groups, wrapper.fp32_groups, strict=True)):
        for parameter, copy in zip(members, copies, strict=True):
            part = part_of(parameters, parameters.name_of(parameter))
            yield OptimizerShard(copy, wrapper.optimizer, place, [part], is_copy=True)


def _overlap(count: int, offset: int, each: int, place: int) -> Region:
    return flat_region(count, place * each - offset, (place + 1) * each - offset)


def _not_portable(what: str) -> SafeSaveError:
    return fail(Code.UNSUPPORTED_SETUP, f"portable=True does not support {what}.")
