"""Where DeepSpeed keeps each parameter's fp32 copy. The optimizer's state is laid out like those copies."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist

from hf_safe_save.distributed.shards import Region, flat_region
from hf_safe_save.errors import SafeSaveError, fail
from hf_safe_save.findings import Code
from hf_safe_save.optimizer.shards import OptimizerShard, Parameters, Part, span

# The attributes that hold, for each group: its parameters, their flat buffer, and this rank's fp32 slice.
_FLAT_LAYOUTS = (
    # ZeRO-1 and -2.
    ("bit16_groups", "bit16_groups_flat", "single_partition_of_fp32_groups"),
    # ZeRO-1 in bf16 with fp32 gradients.
    ("bf16_groups", "bf16_groups_flat", "fp32_groups_flat_partition"),
    # Stage 0 in 16 bits, where the slice is the whole.
    ("fp16_groups", "fp16_groups_flat", "fp32_groups_flat"),
)


def is_wrapper(optimizer: object) -> bool:
    from_deepspeed = any(kind.__module__.startswith("deepspeed.runtime.") for kind in type(optimizer).__mro__)
    return from_deepspeed and hasattr(optimizer, "optimizer")


def stepped_copies(wrapper: Any, parameters: Parameters) -> list[OptimizerShard]:
    if getattr(wrapper, "swap_optimizer", False):
        raise _unsupported("NVMe offload of the optimizer (offload_optimizer)")
    # These keep state in a second optimizer or another process, or still update it when the step is over.
    if getattr(wrapper, "zenflow", False):
        raise _unsupported("DeepSpeed's ZenFlow (zenflow)")
    if type(wrapper).__module__.startswith(("deepspeed.runtime.superoffload", "deepspeed.runtime.reflow")):
        raise _unsupported(f"DeepSpeed's {type(wrapper).__name__}")
    if hasattr(wrapper, "fp32_partitioned_groups_flat"):
        return list(_sliced_by_parameter(wrapper, parameters))
    for layout in _FLAT_LAYOUTS:
        if all(hasattr(wrapper, attribute) for attribute in layout):
            return list(_sliced_by_group(wrapper, layout, parameters))
    if hasattr(wrapper, "fp16_groups") and hasattr(wrapper, "fp32_groups"):
        return list(_unsliced(wrapper, parameters))
    raise _unsupported(f"DeepSpeed's {type(wrapper).__name__}")


def _sliced_by_parameter(wrapper: Any, parameters: Parameters) -> Iterator[OptimizerShard]:
    """ZeRO-3 joins the slices that this rank has of several parameters, each with its padding."""
    for place, copy in enumerate(wrapper.fp32_partitioned_groups_flat):
        parts, start = [], 0
        for parameter in wrapper.fp16_groups[place]:
            name = parameters.name_of(parameter)
            held = parameters.held(name)
            parts.append(Part(name, held, span(start, held.local.numel())))
            start += parameter.partition_numel()
        # With a `ratio` of offload below 1, a second optimizer steps what stays on the device.
        stays = wrapper.offload_optimizer and wrapper.subgroup_to_device[place] != "cpu"
        optimizer = wrapper.backup_optimizer if stays else wrapper.optimizer
        yield OptimizerShard(copy, optimizer, wrapper.sub_group_to_group_id[place], parts, is_copy=True)


def _sliced_by_group(
    wrapper: Any, layout: tuple[str, ...], parameters: Parameters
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
                raise _unsupported(f"a parameter that was moved out of DeepSpeed's buffer ({name})")
            offset = parameter.storage_offset() - flat.storage_offset()
            region = functools.partial(_overlap, parameter.numel(), offset, each)
            division = parameters.held(name)._replace(peers=peers, region=region)
            parts.append(Part(name, division, span(max(offset - own * each, 0), region(own).count)))
        yield OptimizerShard(copy, wrapper.optimizer, place, parts, is_copy=True)


def _unsliced(wrapper: Any, parameters: Parameters) -> Iterator[OptimizerShard]:
    for place, (members, copies) in enumerate(zip(wrapper.fp16_groups, wrapper.fp32_groups, strict=True)):
        for parameter, copy in zip(members, copies, strict=True):
            name = parameters.name_of(parameter)
            part = Part(name, parameters.held(name), lambda tensor: tensor)
            yield OptimizerShard(copy, wrapper.optimizer, place, [part], is_copy=True)


def _overlap(count: int, offset: int, each: int, place: int) -> Region:
    return flat_region(count, place * each - offset, (place + 1) * each - offset)


def _unsupported(what: str) -> SafeSaveError:
    return fail(Code.UNSUPPORTED_SETUP, f"portable=True does not support {what}.")
