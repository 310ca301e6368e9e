"""Records what the live model computes, beside the final adapter. A failure here costs only the record."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from hf_safe_save.adapter.history import history_of
from hf_safe_save.adapter.peft_root import PeftRoot, modules_of, names_of
from hf_safe_save.adapter.snapshot import Snapshot
from hf_safe_save.backends import is_unit, reshard
from hf_safe_save.base.building import name_in_model, reason_of
from hf_safe_save.base.keys import read_stored
from hf_safe_save.checkpointing.context import RunContext
from hf_safe_save.distributed.coordinator import Coordinator
from hf_safe_save.distributed.lockstep import PeerFailed, in_lockstep
from hf_safe_save.errors import SafeSaveError, fail
from hf_safe_save.findings import Code, printable
from hf_safe_save.formats.final_record import write_final_record
from hf_safe_save.formats.outputs import Outputs, write_outputs
from hf_safe_save.formats.tensors import StoredTensor
from hf_safe_save.log import logger
from hf_safe_save.probing.running import Runner, without_adapters
from hf_safe_save.storage import names
from hf_safe_save.verification.final import read_final_record


def record_outputs(
    run: RunContext, coordinator: Coordinator, root: PeftRoot, snapshot: Snapshot, home: Path
) -> None:
    """All ranks call this once the final folder is in place. Writers give the adapter's `home` in it."""
    try:
        outputs = _run(run, coordinator, root)
        coordinator.in_turn(run.writes, lambda: _write(run.final_folder, home, snapshot, outputs))
    except SafeSaveError as error:
        if coordinator.broken:
            raise
        if coordinator.leads:
            reason = error.findings[0].message if error.findings else str(error)
            logger.info("No outputs were recorded for `verify --run`: %s", printable(reason))


def _run(run: RunContext, coordinator: Coordinator, root: PeftRoot) -> Outputs:
    """Every rank gets the leader's record."""
    unit = next((module for module in root.ancestors if is_unit(type(module))), None)
    outer = root.model if unit is None else unit

    @_explained()
    def choose_input() -> list[list[int]]:
        if unit is not None and root.path:
            raise ValueError("it is sharded together with a module around it")
        return Runner(root.model).input_for(run.processing_class)

    @_explained()
    def both_passes() -> dict[str, Any] | None:
        try:
            with in_lockstep(outer, coordinator.size, by_module=_is_sharded(outer)):
                runner = Runner(root.model, outer)
                trained = runner.output(rows)
                reshard(outer)
                with without_adapters(root.model), _on_stored_base(root, coordinator.leads):
                    base = runner.output(rows)
        except PeerFailed:
            return None
        finally:
            reshard(outer)
        if trained.isnan().any() or base.isnan().any():
            raise ValueError("its outputs hold NaN")
        return vars(runner.record(rows, trained, base)) if coordinator.leads else None

    rows = coordinator.from_leader(choose_input)
    return Outputs(**coordinator.decide(both_passes, lambda found: found[0]))


def _is_sharded(model: nn.Module) -> bool:
    """Whether its forward pass has collectives."""
    return any(is_unit(type(module)) for module in model.modules()) or any(
        hasattr(parameter, "ds_tensor") or hasattr(parameter, "device_mesh")
        for parameter in model.parameters()
    )


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # A model's own code may raise anything.
        raise fail(Code.STEP_FAILED, f"the model cannot be run on a short text. {reason_of(error)}") from None


@contextlib.contextmanager
def _on_stored_base(root: PeftRoot, leads: bool) -> Iterator[None]:
    """PiSSA and its like take a part out of the base's weights. Here those layers use the stored ones.

    Otherwise the adapter would seem to have a far larger effect than it has on the base that is served.
    """
    known = history_of(root).base
    with contextlib.ExitStack() as hooks:
        # Only the leader knows the files, and only its outputs are recorded.
        if leads and known and known.rewritten:
            modules = modules_of(root.model)
            by_name = {
                name_in_model(f"{n}.weight"): m for n, m in zip(names_of(modules), modules, strict=True)
            }
            for name in known.rewritten:
                hook = functools.partial(_with_weight, known.in_files[name])
                hooks.enter_context(by_name[name].register_forward_hook(hook, prepend=True))
        yield


def _with_weight(
    stored: StoredTensor, layer: Any, given: tuple[torch.Tensor, ...], result: Any
) -> torch.Tensor:
    weight = read_stored(stored).to(result.device, result.dtype)
    # GPT-2's Conv1D keeps its weight transposed.
    weight = weight if isinstance(layer, nn.Linear) else weight.T
    return nn.functional.linear(given[0].to(weight.dtype), weight, layer.bias).view_as(result)


def _write(folder: Path, home: Path, snapshot: Snapshot, outputs: Outputs) -> None:
    """The final record then lists the file, so that the mirror uploads it."""
    record = read_final_record(folder, ".")
    models = {name: state.record.model for name, state in snapshot.states.items()}
    active = (name for name, model in models.items() if model is None or name in model.active)
    digests = (record.adapters[(home / snapshot.folders[name]).as_posix()] for name in active)
    # A push that is under way would list a temporary file inside the folder, and then fail to find it.
    temporaries = folder.parent
    write_outputs(folder / home, replace(outputs, adapters=tuple(digests)), temporaries)
    files = sorted({*record.files, (home / names.OUTPUTS).as_posix()})
    write_final_record(folder, replace(record, files=tuple(files)), temporaries)
