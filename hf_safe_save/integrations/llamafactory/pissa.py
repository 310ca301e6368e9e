"""`pissa_convert`. LLaMA-Factory's callback saves and reloads on rank 0 alone, which sharding forbids."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from peft import PeftModel
from transformers import TrainerCallback

from hf_safe_save.adapter.save import Request, save
from hf_safe_save.errors import fail
from hf_safe_save.findings import Code
from hf_safe_save.integrations.llamafactory.workflow import calling_run
from hf_safe_save.integrations.transformers.run import TrainerRun
from hf_safe_save.storage import atomic, layout, names
from hf_safe_save.storage.layout import weights_in

_INITIAL, _BACKUP, _CONVERTED = "pissa_init", "pissa_backup", "pissa_converted"


class PissaOnEveryRank(TrainerCallback):  # type: ignore[misc]
    """In front of PissaConvertCallback. It leaves the same three folders, and does not touch the weights."""

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> Any:
        if (run := _pissa_run(args, kwargs)) is None:
            return super().on_train_begin(args, state, control, **kwargs)
        if state.global_step == 0:
            _save_as_plain(run, _INITIAL)
            return None
        checkpoint = run.resumed_from
        with run.coordinate("pissa") as coordinator:
            coordinator.in_turn(
                run.writes, lambda: _keep_initial(Path(args.output_dir, _INITIAL), checkpoint)
            )
        return None

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> Any:
        if (run := _pissa_run(args, kwargs)) is None:
            return super().on_train_end(args, state, control, **kwargs)
        _save_as_plain(run, _BACKUP)
        _save(run, _CONVERTED, initial=Path(args.output_dir, _INITIAL))
        return None


def _pissa_run(args: Any, kwargs: dict[str, Any]) -> TrainerRun | None:
    return calling_run(args) if isinstance(kwargs.get("model"), PeftModel) else None


def _keep_initial(folder: Path, checkpoint: Path | None) -> None:
    """A resumed adapter is no longer the one that was taken out of the base, so the first run's is needed."""
    first = layout.folder_above(checkpoint) / _INITIAL if checkpoint else folder
    if (weights := weights_in(first)) and layout.real(first) != layout.real(folder):
        for file in (first / names.CONFIG, weights):
            atomic.copy_file(file, folder / file.name)
        if weights.name != names.WEIGHTS:
            # PEFT would load it in place of the file that was copied.
            atomic.remove_quietly(folder / names.WEIGHTS)
    elif weights_in(folder) is None:
        message = (
            "pissa_convert needs the adapter from before the first step, which is neither here nor beside "
            f"the checkpoint. Copy the first run's {_INITIAL} here, or turn pissa_convert off."
        )
        raise fail(Code.WEIGHTS_MISSING, message, file=folder)


def _save_as_plain(run: TrainerRun, name: str) -> None:
    """With a config that does not decompose the base again when it is loaded."""
    config = run.targets[0].root.model.peft_config["default"]
    method, config.init_lora_weights = config.init_lora_weights, True
    try:
        _save(run, name)
    finally:
        config.init_lora_weights = method


def _save(run: TrainerRun, name: str, initial: Path | None = None) -> None:
    request = Request(
        Path(run.args.output_dir, name),
        is_main_process=run.writes,
        safe_serialization=not run.pickles,
        initial_adapter=initial,
        checks_base=False,
    )
    root, contents, each_node = run.targets[0].root, run.options.contents, run.args.save_on_each_node
    with run.coordinate("pissa") as coordinator:
        coordinator.agree(lambda: save(root, request, contents, run.timeout, each_node=each_node))
