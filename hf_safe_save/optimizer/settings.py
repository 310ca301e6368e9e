"""What an optimizer has besides tensors: its groups' settings, the scheduler, the loss scale, step counts.

Groups are matched by the names of their parameters: DeepSpeed drops empty groups, an optimizer from its
config has only one, and tensor parallelism splits them.
"""

from __future__ import annotations

import re
import warnings
from typing import Any

import torch

from hf_safe_save.formats.optimizer_index import Index, LossScale, Schedule, decode, encode
from hf_safe_save.optimizer.live import LiveOptimizer

# These say how a step is computed, and not what it computes.
_IMPLEMENTATION = frozenset(
    {"params", "param_names", "name", "step", "foreach", "fused", "capturable", "differentiable"}
)
# What schedulers keep in the groups.
_SCHEDULED = re.compile(r"(.*_)?lr|(max|base)_momentum")
# A scheduler's lists with one entry for each group.
_PER_GROUP = re.compile(r".*_lrs?|lr_lambdas")
_ENGINE_COUNTERS = ("global_steps", "global_samples", "skipped_steps")


def describe_groups(live: LiveOptimizer) -> list[dict[str, Any]]:
    return [
        {key: encode(value) for key, value in group.items() if key not in _IMPLEMENTATION}
        for group in live.inner.param_groups
    ]


def describe_scheduler(live: LiveOptimizer) -> Schedule | None:
    scheduler = live.scheduler
    if scheduler is None:
        return None
    # torch counts from 0 and DeepSpeed from -1.
    steps = getattr(scheduler, "last_epoch", getattr(scheduler, "last_batch_iteration", -1) + 1)
    return Schedule(type(scheduler).__name__, int(steps), encode(dict(scheduler.state_dict())))


def describe_loss_scale(live: LiveOptimizer) -> LossScale | None:
    """fp16's dynamic loss scale, which torch and DeepSpeed keep in different terms."""
    if scaler := _deepspeed_scaler(live):
        stable = scaler.cur_iter - scaler.last_overflow_iter - 1
        return LossScale(float(scaler.cur_scale), stable, getattr(scaler, "cur_hysteresis", None))
    if scaler := _torch_scaler(live):
        state = scaler.state_dict()
        return LossScale(float(state["scale"]), int(state["_growth_tracker"]), None)
    return None


def describe_engine(live: LiveOptimizer) -> dict[str, int]:
    engine = live.loop.engine
    return {name: int(getattr(engine, name)) for name in _ENGINE_COUNTERS if hasattr(engine, name)}


def restore_settings(live: LiveOptimizer, index: Index) -> list[str]:
    """Gives a sentence for each thing that did not carry over. Each rank calls this by itself."""
    if index.loss_scale:
        _restore_loss_scale(live, index.loss_scale)
    if live.loop.engine is not None:
        # DeepSpeed names its folder in a checkpoint by its own count of steps.
        counted = {"global_steps": index.step, "global_samples": index.step * index.global_batch}
        for name in _ENGINE_COUNTERS:
            setattr(live.loop.engine, name, index.engine.get(name, counted.get(name, 0)))
    return _restore_schedule(live, index)


def _restore_schedule(live: LiveOptimizer, index: Index) -> list[str]:
    members: list[set[int]] = [set() for _ in live.inner.param_groups]
    for name, place in live.groups().items():
        members[place].add(index.parameters[name].group or 0)
    sources = [sorted(groups) or [0] for groups in members]
    scheduler, saved = live.scheduler, index.scheduler
    is_same = type(scheduler).__name__ == saved.kind if saved else scheduler is None
    lost = []
    if saved and is_same:
        state = _regroup(saved.state, [groups[0] for groups in sources], len(index.groups))
        scheduler.load_state_dict(decode(state, scheduler.state_dict()))
    elif scheduler is not None:
        _advance(scheduler, saved.steps if saved else index.step)
        lost.append(
            f"The scheduler was {saved.kind if saved else 'none'} and is now {type(scheduler).__name__}, so "
            "the learning rate follows the new one from this step on."
        )
    merged = set()
    # As in torch's own loading, AdamW stays decoupled, and Adam takes the checkpoint's kind of decay.
    own = {"decoupled_weight_decay"} if isinstance(live.inner, torch.optim.AdamW) else set()
    for group, places in zip(live.inner.param_groups, sources, strict=True):
        first, *others = (index.groups[place] for place in places)
        for key in first.keys() & group.keys() - _IMPLEMENTATION - own:
            if any(other.get(key) != first[key] for other in others):
                merged.add(key)
            if is_same or not _SCHEDULED.fullmatch(key):
                group[key] = decode(first[key], group[key])
    if merged:
        lost.append(
            f"Parameters that differed in {', '.join(sorted(merged))} now share a group, which has the "
            "settings of the first."
        )
    return lost


def _regroup(state: Any, sources: list[int], count: int) -> Any:
    """Also inside schedulers that are made of others."""
    if isinstance(state, list):
        return [_regroup(item, sources, count) for item in state]
    if not isinstance(state, dict):
        return state
    return {
        key: [value[place] for place in sources]
        if _PER_GROUP.fullmatch(key) and isinstance(value, list) and len(value) == count
        else _regroup(value, sources, count)
        for key, value in state.items()
    }


def _advance(scheduler: Any, steps: int) -> None:
    # One that steps on a metric has no position to go to.
    if hasattr(scheduler, "patience"):
        return
    with warnings.catch_warnings():
        # torch warns of a scheduler that steps before its optimizer has.
        warnings.simplefilter("ignore")
        for _ in range(steps):
            scheduler.step()


def _restore_loss_scale(live: LiveOptimizer, saved: LossScale) -> None:
    """A run that does not scale its loss dynamically has no use for it."""
    if scaler := _deepspeed_scaler(live):
        scaler.cur_scale, scaler.cur_iter = saved.scale, saved.steps_without_overflow
        scaler.last_overflow_iter = -1
        if saved.hysteresis is not None:
            scaler.cur_hysteresis = saved.hysteresis
    elif scaler := _torch_scaler(live):
        state = scaler.state_dict()
        # torch's count starts again at each growth, and DeepSpeed's does not.
        since_growth = saved.steps_without_overflow % state["growth_interval"]
        scaler.load_state_dict({**state, "scale": saved.scale, "_growth_tracker": since_growth})


def _deepspeed_scaler(live: LiveOptimizer) -> Any:
    wrapper = live.wrapper
    places = (getattr(wrapper, "loss_scaler", None), getattr(wrapper, "loss_scale_config", None), wrapper)
    return next((place for place in places if getattr(place, "last_overflow_iter", None) is not None), None)


def _torch_scaler(live: LiveOptimizer) -> Any:
    scaler = getattr(live.wrapper, "torch_autocast_gradscaler", None) or live.loop.grad_scaler
    return scaler if scaler is not None and scaler.is_enabled() else None
