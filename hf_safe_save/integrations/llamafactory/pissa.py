"""`pissa_convert`. LLaMA-Factory's callback saves and reloads on rank 0 alone, which sharding forbids."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from peft import PeftModel
from transformers import TrainerCallback

from hf_safe_save.disk.weights import weights_in
from hf_safe_save.integrations.llamafactory.workflow import calling_run
from hf_safe_save.live.save import Request, save
from hf_safe_save.trainer.run import Run

_INITIAL, _BACKUP, _CONVERTED = "pissa_init", "pissa_backup", "pissa_converted"


class PissaOnEveryRank(TrainerCallback):  # type: ignore[misc]
    """In front of PissaConvertCallback. It leaves the same three folders, and does not touch the weights."""

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> Any:
        if (run := _pissa_run(args, kwargs)) is None:
            return super().on_train_begin(args, state, control, **kwargs)
        with run.meet("pissa") as meeting:
            # A resumed adapter is no longer the one that was taken out of the base.
            is_there = meeting.from_leader(lambda: weights_in(Path(args.output_dir, _INITIAL)) is not None)
        if state.global_step == 0 or not is_there:
            _save_as_plain(run, _INITIAL)
        return None

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> Any:
        if (run := _pissa_run(args, kwargs)) is None:
            return super().on_train_end(args, state, control, **kwargs)
        _save_as_plain(run, _BACKUP)
        _save(run, _CONVERTED, initial=Path(args.output_dir, _INITIAL))
        return None


def _pissa_run(args: Any, kwargs: dict[str, Any]) -> Run | None:
    return calling_run(args) if isinstance(kwargs.get("model"), PeftModel) else None


def _save_as_plain(run: Run, name: str) -> None:
    """With a config that does not decompose the base again when it is loaded."""
    config = run.targets[0].host.model.peft_config["default"]
    method, config.init_lora_weights = config.init_lora_weights, True
    try:
        _save(run, name)
    finally:
        config.init_lora_weights = method


def _save(run: Run, name: str, initial: Path | None = None) -> None:
    request = Request(
        Path(run.args.output_dir, name),
        is_main_process=run.writes,
        safe_serialization=getattr(run.args, "save_safetensors", True),
        initial_adapter=initial,
    )
    host, contents, each_node = run.targets[0].host, run.options.contents, run.args.save_on_each_node
    with run.meet("pissa") as meeting:
        meeting.agree(lambda: save(host, request, contents, run.timeout, each_node=each_node))
