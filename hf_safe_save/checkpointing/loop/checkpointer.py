"""`Checkpointer`: what `SafeAdapterSave` does for a Trainer, for a loop of your own."""

from __future__ import annotations

import contextlib
import operator
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import torch.distributed as dist
from torch import nn

from hf_safe_save.adapter.peft_root import find_roots, unwrap
from hf_safe_save.adapter.plan import Contents
from hf_safe_save.adapter.restore import accept_converted_files
from hf_safe_save.checkpointing import divergence, portable, restore
from hf_safe_save.checkpointing.context import (
    Options,
    checked_mirror,
    checked_subdir,
    require_count,
    targets_among,
)
from hf_safe_save.checkpointing.data.generators import keeping_global_state
from hf_safe_save.checkpointing.loop import state as loop_state
from hf_safe_save.checkpointing.loop.run import LoopRun, LoopState
from hf_safe_save.checkpointing.loop.scores import Scores, with_metric
from hf_safe_save.checkpointing.loop.weights import Weights
from hf_safe_save.checkpointing.manager import CheckpointManager, Finished
from hf_safe_save.checkpointing.parts import Adapters, PortableState
from hf_safe_save.checkpointing.resume import Start, require_same_configs, undoing_downloads
from hf_safe_save.checkpointing.store.alarm import Alarm, Reason
from hf_safe_save.checkpointing.store.disks import find_disk
from hf_safe_save.checkpointing.store.part import Part
from hf_safe_save.checkpointing.store.resuming import Search
from hf_safe_save.distributed.coordinator import Coordinator, global_rank, is_distributed
from hf_safe_save.errors import SafeSaveError, fail
from hf_safe_save.findings import Code
from hf_safe_save.formats.keep import Keep
from hf_safe_save.log import SeenWarnings
from hf_safe_save.optimizer.live import live_optimizer
from hf_safe_save.verification.final import find_final_record, is_intact
from hf_safe_save.verification.status import CheckpointStatus

_OF_THE_CALLBACK = {
    "auto_resume": "Call resume() instead.",
    "guard_trainer": "There is no Trainer to guard.",
}


class Checkpointer:
    """Saves and resumes a training loop. Every rank makes one, and calls each method at the same steps.

    Use it in a `with` block. Leaving that normally waits for all saves, and writes `final_adapter/`.

    Args:
        output_dir: Where the checkpoints go.
        model: With or without adapters, as DDP, DeepSpeed or FSDP has wrapped it.
        state: By name, any further objects with `state_dict` and `load_state_dict`, such as the optimizer.
        save_total_limit: How many checkpoints to keep. By default, all.
        metric_for_best_model: The key of `save`'s metrics that `keep_best` goes by, if there are several.
        greater_is_better: By default true, unless that key ends in "loss".

    The other arguments are those of `SafeAdapterSave`.
    """

    def __init__(
        self,
        output_dir: str | os.PathLike[str],
        model: nn.Module,
        state: Mapping[str, Any] | None = None,
        *,
        save_total_limit: int | None = None,
        save_minutes: float | None = None,
        keep_best: int | None = None,
        keep_every: int | None = None,
        metric_for_best_model: str | None = None,
        greater_is_better: bool | None = None,
        background: bool = False,
        mirror: str | os.PathLike[str] | None = None,
        portable: bool = False,
        subdir: str | os.PathLike[str] | None = None,
        save_embedding_layers: bool | Literal["auto"] = "auto",
        save_trained_base_weights: bool = True,
        on_checkpoint_failure: Literal["raise", "continue"] = "raise",
        on_changed_model: Literal["raise", "warn"] = "raise",
        timeout: float | None = None,
        **others: object,
    ) -> None:
        for name in others:
            raise fail(
                Code.BAD_ARGUMENT,
                f"Checkpointer has no option {name}. {_OF_THE_CALLBACK.get(name, '')}".strip(),
            )
        if not isinstance(model, nn.Module) or not isinstance(state or {}, Mapping):
            raise fail(
                Code.BAD_ARGUMENT, "Checkpointer takes a folder, a model, and a dict of objects by name."
            )
        require_count("save_total_limit", save_total_limit)
        options = Options(
            checked_subdir(subdir),
            Contents(save_embedding_layers, save_trained_base_weights),
            True,
            on_checkpoint_failure,
            timeout,
            portable,
            on_changed_model,
            background,
            True,
            checked_mirror(mirror),
            save_minutes,
            keep_best,
            keep_every,
        )
        # The model is saved anyway.
        self._objects = {
            name: o
            for name, o in (state or {}).items()
            if not (isinstance(o, nn.Module) and unwrap(o) is unwrap(model))
        }
        self._optimizers = [name for name, thing in self._objects.items() if loop_state.is_optimizer(thing)]
        is_first = global_rank() == 0
        self._state, self._greater_is_better = LoopState(), greater_is_better
        self._run = LoopRun(
            options=options,
            model=model,
            targets=targets_among(find_roots(model)),
            processing_class=None,
            state=self._state,
            warned=SeenWarnings(),
            world_size=dist.get_world_size() if is_distributed() else 1,
            writes=is_first,
            leads_node=is_first,
            collective_timeout=dist.constants.default_pg_timeout.total_seconds(),
            keep=Keep(save_total_limit, keep_every, keep_best, metric_for_best_model or ""),
            pickles=False,
            pushes_checkpoints=False,
            overwrites=False,
            loads_best=False,
            has_own_best_loading=False,
            output_dir=Path(output_dir).expanduser().absolute(),
            optimizer=next((self._objects[name] for name in self._optimizers), None),
        )
        self._run.backend.require_supported()
        if self._run.is_sharded or portable:
            self._use_portable_files()
        for name, thing in self._own_objects(self._run.options.portable).items():
            loop_state.state_of(name, thing)
        self._manager = CheckpointManager()
        self._is_listening = False
        # What `should_save` has answered, and for which step.
        self._due: tuple[int, Reason | None] = (0, None)
        # The norms of this rank's trained weights at the last checkpoint, by which a later change shows.
        self._norms: dict[str, float] | None = None

    def __enter__(self) -> Checkpointer:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        with contextlib.closing(self._manager):
            if kind is None:
                self._finish()
                self._manager.end_if_signalled()

    def resume(self) -> int:
        """Restores the newest sound checkpoint, from the mirror if need be, and gives its step, or else 0.

        Call it before the first step. Without this call, the run is a new one.
        """
        if self._manager.has_begun:
            raise fail(Code.BAD_ARGUMENT, "Call resume() once, before the first step.")
        run = self._run
        with run.coordinate("resume") as coordinator:
            search = Search(run.settings, coordinator, "auto", auto_resume=True)
            with undoing_downloads(search.downloaded):
                if found := search.find():
                    self._load(coordinator, found)
        self._begin(found, Start(search.run, None, None, search.downloaded))
        self._norms = divergence.norms_of(run) if found else None
        return self._state.global_step

    def should_save(self, step: int) -> bool:
        """Whether `save_minutes` or SIGTERM asks for a checkpoint now. Call it after every step.

        It waits for no other rank and no device. From the first call on, SIGTERM ends the process only after
        the next `save`.
        """
        self._begin()
        self._state.global_step = _whole(step)
        manager, run = self._manager, self._run
        if not self._is_listening:
            assert manager.alarm is not None
            manager.store.join()
            manager.alarm.close()
            with run.coordinate("alarm") as coordinator:
                manager.alarm = Alarm(replace(run.settings, saves_on_sigterm=True), coordinator)
            self._is_listening = True
        self._due = step, manager.alarm.due() if manager.alarm else None
        return self._due[1] is not None

    def save(self, step: int, metrics: Mapping[str, Any] | None = None) -> None:
        """Saves checkpoint-`step`, which a thread then seals.

        `metrics` are for `keep_best` and for `list`.
        """
        self._begin()
        scores = Scores(step := _whole(step), metrics)
        self._state.global_step = self._state.saved_step = step
        manager = self._manager
        if (keep := with_metric(self._run.keep, scores.values, self._greater_is_better)) != self._run.keep:
            self._run = replace(self._run, keep=keep)
        reason = self._due[1] if self._due[0] == step else None
        manager.store.settings = self._run.settings
        manager.store.save(step, [*self._parts(), scores], is_timed=reason == "clock")
        self._norms = divergence.norms_of(self._run)
        if manager.alarm:
            manager.alarm.restart_clock()
        if reason == "end":
            manager.end_by_signal(self._run)

    def _use_portable_files(self) -> None:
        """A sharded optimizer's `state_dict` is only this rank's part."""
        run, given = self._run, self._optimizers
        if given[1:]:
            message = f"state[{given[1]!r}] cannot be saved: portable files hold only one optimizer."
            raise fail(Code.BAD_ARGUMENT, message)
        has_optimizer = run.optimization().optimizer is not None
        self._run = replace(run, options=replace(run.options, portable=has_optimizer))
        try:
            if has_optimizer:
                live_optimizer(run.optimization())
        except SafeSaveError as error:
            name = f"state[{given[0]!r}]" if given else "DeepSpeed's optimizer"
            reason = error.findings[0].message
            message = f"{name} cannot be saved. Sharded state always takes portable files. {reason}"
            raise fail(Code.BAD_ARGUMENT, message) from None

    def _own_objects(self, is_portable: bool) -> dict[str, Any]:
        """Those that are stored by their `state_dict`."""
        return {
            name: o for name, o in self._objects.items() if not (is_portable and name in self._optimizers)
        }

    def _parts(self) -> list[Part]:
        run = self._run
        parts: list[Part] = [Adapters(run, self._manager.progress, writes_itself=True)] if run.targets else []
        parts += [Weights(run)] if run.has_extras() else []
        return [
            *parts,
            PortableState(run, None),
            loop_state.LoopObjects(run, self._own_objects(run.options.portable)),
        ]

    def _load(self, coordinator: Coordinator, found: CheckpointStatus) -> None:
        """Loads the adapters and the optimizer's portable files. The parts then restore the rest."""
        run, folder, has_portable = self._run, found.path, found.files.has_portable
        if found.seal is None or loop_state.NAME not in found.seal.parts:
            message = "No Checkpointer has sealed this checkpoint. Use a new output_dir."
            raise fail(Code.NOT_RESUMABLE, message, file=folder)
        if run.is_sharded and run.options.portable and not has_portable:
            message = "To resume sharded, a checkpoint must be saved sharded or with portable=True."
            raise fail(Code.BACKEND_CHANGED, message, file=folder)
        require_same_configs(run, coordinator, folder)
        self._state.global_step = self._state.saved_step = found.step
        for target in run.targets:
            accept_converted_files(target.root)
        if not run.is_sharded and [target.root.path for target in run.targets] == [""]:
            coordinator.agree(lambda: restore.load_adapters(run, folder))
        if has_portable and run.optimization().optimizer is not None:
            index = portable.read_fitting_index(run, coordinator, folder, is_needed=True)
            assert index is not None
            portable.PortableResume(folder, index, True).load(run, coordinator)
        restore.confirm_restored(run, coordinator, folder, trains_on=True, were_loaded=False)

    def _begin(self, resumed: CheckpointStatus | None = None, start: Start | None = None) -> None:
        run, manager = self._run, self._manager
        if manager.has_begun:
            return
        with run.coordinate("disks") as coordinator:
            if not find_disk(coordinator, run.directory, run.leads_node).is_the_only_one:
                raise fail(
                    Code.UNSUPPORTED_SETUP,
                    "A Checkpointer needs a folder that all ranks share.",
                    file=run.directory,
                )
        objects = self._own_objects(resumed is not None and resumed.files.has_portable)
        parts = [*[Weights(run)] * run.has_extras(), loop_state.LoopObjects(run, objects)]
        with (
            contextlib.ExitStack() as checks,
            manager.beginning(run, resumed.path if resumed else None, start, parts, None, None),
        ):
            # The checks that follow this block must not move the random state.
            checks.enter_context(keeping_global_state())

    def _finish(self) -> None:
        self._begin()
        run, manager, state = self._run, self._manager, self._state
        manager.store.wait(raises=False)
        has_failed = manager.store.last is not None and manager.store.last.outcome != "sealed"
        with run.coordinate("final") as coordinator:
            state.is_unsaved = coordinator.decide(
                lambda: has_failed or self._norms != divergence.norms_of(run), any
            )
            record = coordinator.from_leader(self._own_final_record)
        if record and not state.is_unsaved and record == [state.global_step, "last"]:
            # The run had finished before this job, which has changed nothing.
            manager.finished = Finished(run.final_folder, state.global_step, False)
        state.has_old_final = record is not None
        with manager.ending(run, "last_step", others_follow=False, keeps_only_best=False):
            pass

    def _own_final_record(self) -> list[object] | None:
        run = self._run
        record = find_final_record(run.final_folder, ".")
        if record is None or record.identity.id != self._manager.store.output_dir.identity.id:
            return None
        return [record.step, record.holds if is_intact(run.final_folder, record) else None]


def _whole(step: Any) -> int:
    with contextlib.suppress(TypeError):
        if operator.index(step) >= 0:
            return operator.index(step)
    raise fail(Code.BAD_ARGUMENT, f"step must be a whole number, not {step!r}.")
