"""Loads an adapter or a full model here, with stock transformers and PEFT, and runs it on the fixed input."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from hf_safe_save.adapter.rewriting import rewrites_when_loaded
from hf_safe_save.base.building import dtype_field, model_class, reason_of
from hf_safe_save.errors import SafeSaveError, fail, failure
from hf_safe_save.findings import Code
from hf_safe_save.formats.bounded_json import read_object
from hf_safe_save.formats.outputs import Outputs
from hf_safe_save.loading.load import load
from hf_safe_save.probing.running import Runner, values_of, without_adapters
from hf_safe_save.storage import layout, names


def values_for(folder: Path, base: str | None, record: Outputs) -> tuple[list[float], str]:
    """What the model in `folder` gives in place of the record's values, and in which precision."""
    with _running(folder):
        is_full = layout.full_model_files(folder) and not layout.holds_adapter(folder)
        runner = Runner(_load_full_model(folder, record) if is_full else load(folder, base=base))
        return values_of(runner.output(record.rows), record.tokens), runner.precision


def record_now(folder: Path, base: str | None) -> Outputs:
    """The record that training would have left for the adapter in `folder`."""
    with _running(folder):
        model = load(folder, base=base)
        if any(rewrites_when_loaded(vars(config)) for config in model.peft_config.values()):
            message = (
                "Loading this adapter rewrites its base, so its effect cannot be measured. Name its export."
            )
            raise fail(Code.CANNOT_CHECK, message, file=folder)
        runner = Runner(model)
        rows = runner.input_for(None)
        trained = runner.output(rows)
        with without_adapters(model):
            return runner.record(rows, trained, runner.output(rows))


def _load_full_model(folder: Path, record: Outputs) -> Any:
    fields = read_object(folder / names.MODEL_CONFIG)
    kind = model_class(next(iter(fields.get("architectures") or ()), None))
    if kind is None:
        raise fail(Code.CANNOT_CHECK, "The model's config names no class of transformers.", file=folder)
    options = {dtype_field(kind.config_class.from_pretrained(folder)): "auto"}
    options.update({"attn_implementation": "eager"} if record.eager_attention else {})
    return kind.from_pretrained(folder, **options)


@contextlib.contextmanager
def _running(folder: Path) -> Iterator[None]:
    try:
        yield
    except SafeSaveError as error:
        # `load` names its own argument.
        reworded = (replace(f, message=f.message.replace("base=", "--base")) for f in error.findings)
        raise failure(*reworded) from None
    except MemoryError:
        raise
    except Exception as error:  # A model's own code may raise anything.
        raise fail(
            Code.CANNOT_CHECK, f"The model cannot be run here. {reason_of(error)}", file=folder
        ) from None
