"""fp16's dynamic loss scale, which torch and DeepSpeed keep in different terms."""

from __future__ import annotations

from typing import Any

from hf_safe_save.portable.index import LossScale


def describe_loss_scale(trainer: Any, wrapper: Any) -> LossScale | None:
    if scaler := _of_deepspeed(wrapper):
        stable = scaler.cur_iter - scaler.last_overflow_iter - 1
        return LossScale(float(scaler.cur_scale), stable, getattr(scaler, "cur_hysteresis", None))
    if scaler := _of_torch(trainer, wrapper):
        state = scaler.state_dict()
        return LossScale(float(state["scale"]), int(state["_growth_tracker"]), None)
    return None


def restore_loss_scale(trainer: Any, wrapper: Any, saved: LossScale) -> None:
    """A run that does not scale its loss dynamically has no use for it."""
    if scaler := _of_deepspeed(wrapper):
        scaler.cur_scale, scaler.cur_iter = saved.scale, saved.steps_without_overflow
        scaler.last_overflow_iter = -1
        if saved.hysteresis is not None:
            scaler.cur_hysteresis = saved.hysteresis
    elif scaler := _of_torch(trainer, wrapper):
        state = scaler.state_dict()
        # torch's count starts again at each growth, and DeepSpeed's does not.
        since_growth = saved.steps_without_overflow % state["growth_interval"]
        scaler.load_state_dict({**state, "scale": saved.scale, "_growth_tracker": since_growth})


def _of_deepspeed(wrapper: Any) -> Any:
    places = (getattr(wrapper, "loss_scaler", None), getattr(wrapper, "loss_scale_config", None), wrapper)
    return next((place for place in places if getattr(place, "last_overflow_iter", None) is not None), None)


def _of_torch(trainer: Any, wrapper: Any) -> Any:
    scaler = getattr(wrapper, "torch_autocast_gradscaler", None) or getattr(
        trainer.accelerator, "scaler", None
    )
    return scaler if scaler is not None and scaler.is_enabled() else None
