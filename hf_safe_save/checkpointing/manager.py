"""What a run does around its checkpoints, which it leaves to the store.

A training loop's integration calls `beginning` when training starts, `check_health` after each step that is
logged, `ending` when training ends, and `close` however it ends.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from hf_safe_save.adapter.history import history_of
from hf_safe_save.checkpointing import divergence, portable
from hf_safe_save.checkpointing.adapters import snapshot_of
from hf_safe_save.checkpointing.context import RunContext
from hf_safe_save.checkpointing.final import FinalSave
from hf_safe_save.checkpointing.progress import Progress
from hf_safe_save.checkpointing.restore import confirm_restored
from hf_safe_save.checkpointing.resume import Start, is_in_earlier, require_same_configs, undoing_downloads
from hf_safe_save.checkpointing.start import rehearse_save
from hf_safe_save.checkpointing.store.alarm import Alarm
from hf_safe_save.checkpointing.store.part import Part
from hf_safe_save.checkpointing.store.resuming import restore
from hf_safe_save.checkpointing.store.runs import identify, note_finished, require_same_result
from hf_safe_save.checkpointing.store.settings import Settings
from hf_safe_save.checkpointing.store.sigterm import end_process
from hf_safe_save.checkpointing.store.store import CheckpointStore
from hf_safe_save.distributed.coordinator import Coordinator, is_distributed
from hf_safe_save.distributed.gather import on_any_rank
from hf_safe_save.errors import SafeSaveError
from hf_safe_save.findings import Code, warning
from hf_safe_save.formats.final_record import Ended
from hf_safe_save.formats.identity import MODEL, Identity
from hf_safe_save.formats.metrics import name_of
from hf_safe_save.log import logger
from hf_safe_save.verification.final import find_final_record
from hf_safe_save.verification.status import CheckpointStatus


class Finished(NamedTuple):
    """The final adapter of a run that has nothing left to do."""

    folder: Path
    last_step: int
    # Whether the script changed the weights after training.
    is_modified: bool


class CheckpointManager:
    """Every rank has one for each `train()`, and calls every method.

    Once it is closed it holds no reference to the model, so a callback keeps no finished run in memory.
    """

    def __init__(self) -> None:
        # It is given the run's settings before each use.
        self.store = CheckpointStore(Settings(Path()))
        self.progress = Progress()
        self.has_begun = False
        # Set if the run had finished before this `train()`, which then takes no step and saves nothing.
        self.finished: Finished | None = None
        # The step at which SIGTERM last came.
        self.sigterm_step: int | None = None
        # Set from when training has begun. True once SIGTERM has come too late to stop it before its end.
        self.alarm: Alarm | None = None
        self._must_end = False
        # True once NaN was reported, in a run that is to train on regardless.
        self._has_diverged = False

    @contextlib.contextmanager
    def beginning(
        self,
        run: RunContext,
        resumed_from: Path | None,
        start: Start | None,
        parts: Sequence[Part],
        optimizer: Any,
        stops: Callable[[], bool] | None,
    ) -> Iterator[None]:
        """Has `parts` complete and prove a resume, and tries now what a save will need later.

        There is no `start` unless a guarded `train()` has looked for a checkpoint. `stops` is the `Alarm`'s.
        """
        with run.coordinate("begin") as coordinator, undoing_downloads(start.downloaded if start else []):
            which = start.run if start else identify(run.settings, coordinator, resumed_from or "new")
            # Before other callbacks, which may change the weights on purpose.
            coordinator.agree(lambda: divergence.note_extremes(run))
            if resumed_from:
                restore(coordinator, resumed_from, parts)
            if start and start.plan:
                vars(run.state).update(
                    {k: v for k, v in start.plan.best_changes.items() if hasattr(run.state, k)}
                )
            self.finished = _finished(run, coordinator, start.final) if start and start.final else None
            has_ended = run.options.auto_resume and run.state.global_step >= run.state.max_steps > 0
            if which.saved and (self.finished or has_ended):
                coordinator.from_leader(lambda: require_same_result(run.settings, which.saved))
            if resumed_from or self.finished:
                _warn_of_another_experiment(run, coordinator, resumed_from, which.saved)
            if (
                start
                and not resumed_from
                and not self.finished
                and coordinator.leads
                and run.options.auto_resume
            ):
                logger.info("No checkpoint was ever finished, so training starts from step 0.")
            yield
            coordinator.agree(run.backend.require_supported)
            self.progress.before_step(optimizer)
            saved = resumed_from or (self.finished and self.finished.folder)
            if saved:
                require_same_configs(run, coordinator, saved)
            for target in run.targets:
                self.progress.watch(rehearse_save(run, coordinator, target, saved))
            portable.rehearse(run, coordinator)
            self.store.settings = run.settings
            # After other callbacks, which may have installed a handler, and before any upload installs ours.
            self.alarm = Alarm(run.settings, coordinator, stops)
            self.store.open(coordinator, which, resumed_from, will_save=not self.finished)
            self.has_begun = True
            if resumed_from and is_in_earlier(resumed_from) and not self.finished:
                # The loop finds its best checkpoint by the step in its name, whichever run's that is.
                coordinator.in_turn(run.writes, self.store.output_dir.earlier.rescue_all)

    def has_saved(self, step: int) -> bool:
        """Whether the store was given this step. It may still be in flight, or have failed."""
        return self.store.last is not None and self.store.last.step == step

    def note_step(self, step: int) -> None:
        """When a step has ended, and when training has."""
        if self.alarm and self.alarm.sigterm.take_news():
            self.sigterm_step = step

    def end_by_signal(self, run: RunContext) -> NoReturn:
        """Ends the process, once the last checkpoint is sealed and uploaded."""
        store, step = self.store, run.state.global_step
        store.wait()
        # A launcher kills the other ranks when the first one ends.
        with run.coordinate("sigterm") as coordinator:
            try:
                if store.mirror:
                    store.mirror.finish(coordinator, name_of(run.state.best_model_checkpoint), None)
            except SafeSaveError as error:
                logger.error("%s", error)
            if coordinator.leads:
                saved = "which is saved" if self._has_sealed(step) else "with no new checkpoint"
                logger.info("SIGTERM ends the run at step %d, %s. The same command goes on.", step, saved)
            coordinator.agree(store.close)
        end_process()

    def end_if_signalled(self) -> None:
        """When `train()` returns. A SIGTERM that came in the last step has waited for the final adapter."""
        if self._must_end or (self.alarm and self.alarm.sigterm.has_come and self.alarm.sigterm.ends_process):
            end_process()

    def check_health(self, run: RunContext) -> None:
        """Between two steps. Raises if the adapters hold NaN, or a checkpoint has failed in the thread."""
        if not (self._has_diverged or self.has_saved(run.state.global_step)) and divergence.is_suspected(run):
            self._stop_for_nan(run)
        if on_any_rank(self.store.has_failed, ()) if run.world_size > 1 else self.store.has_failed:
            self.store.wait()

    @contextlib.contextmanager
    def ending(
        self, run: RunContext, ended: Ended, *, others_follow: bool, keeps_only_best: bool
    ) -> Iterator[FinalSave]:
        """Saves the final adapter before the block, and confirms it after if `others_follow` on any rank.

        Of a run that had finished before, it loads the final adapter instead.
        """
        store, step, finished = self.store, run.state.global_step, self.finished
        with contextlib.ExitStack() as stack:
            stack.callback(self.close)
            store.wait(raises=False)
            best = run.state.best_model_checkpoint
            coordinator = stack.enter_context(run.coordinate("end"))
            if run.loads_best and not run.has_own_best_loading and not finished:
                confirm_restored(run, coordinator, Path(best) if best else None, trains_on=False)
            confirms = coordinator.decide(lambda: others_follow, any)
            ended = coordinator.from_leader(lambda: ended)
            final = FinalSave(run, coordinator, store.output_dir, ended)
            self.note_step(step)
            is_cut_short = coordinator.decide(lambda: self._stopped_for_sigterm(run, ended), any)
            if finished:
                run.state.global_step = finished.last_step
                confirm_restored(run, coordinator, finished.folder, trains_on=False, were_loaded=False)
            elif not is_cut_short:
                self.progress.after_save(run, final.save(is_checkpointed=self._has_sealed(step)))
            elif coordinator.leads:
                logger.info("SIGTERM stopped the run at step %d, so there is no final adapter.", step)
            is_here = final.is_written or (finished and finished.folder == run.final_folder)
            saved = run.final_folder.absolute() if is_here else None
            if store.mirror:
                store.mirror.finish(coordinator, name_of(best), saved)
            # Only now, so that a failure in the thread does not cost the steps since.
            store.wait()
            # Without a final adapter, the last checkpoint is what shows a restart that the run has finished.
            may_delete = keeps_only_best and (run.targets or not run.options.auto_resume)
            if may_delete and not is_cut_short and (is_here or not finished):
                coordinator.in_turn(run.writes, lambda: self._delete_all_but(best))
            if finished or (ended != "interrupted" and not is_cut_short):
                note_finished(store.settings, store.output_dir.identity)
                for target in run.targets:
                    history_of(target.root).trained_steps += run.state.global_step
            if self.alarm and self.alarm.is_set:
                sigterm = self.alarm.sigterm
                self._must_end = coordinator.decide(lambda: sigterm.has_come and sigterm.ends_process, any)
            yield final
            # A callback may have ended the process group.
            if not confirms or not (coordinator.size == 1 or is_distributed()):
                return
            if not finished:
                final.confirm()
                if store.mirror and saved:
                    store.mirror.finish(coordinator, name_of(best), saved)
            elif finished.is_modified:
                # The callback that changed the weights the first time has just changed them again.
                confirm_restored(run, coordinator, finished.folder, trains_on=False, were_loaded=False)

    def close(self) -> None:
        """Gives back what the run holds while it trains. Local to this rank, and may be called again."""
        self.store.close()
        if self.alarm:
            self.alarm.close()

    def _stop_for_nan(self, run: RunContext) -> None:
        # The checkpoint in flight may turn out to be the last good one.
        self.store.wait(raises=False)
        with run.coordinate("divergence") as coordinator:
            try:
                for target in run.targets:
                    snapshot_of(run, coordinator, target)
                divergence.require_finite(run, coordinator)
            except SafeSaveError as error:
                self._has_diverged = any(finding.code is Code.NOT_FINITE for finding in error.findings)
                stops = self._has_diverged and run.options.on_checkpoint_failure == "raise"
                if stops or coordinator.broken:
                    raise
                # Anything else is for the next save to report, if it is still so by then.
                if self._has_diverged and coordinator.leads:
                    logger.error('Training goes on, as on_checkpoint_failure is "continue".\n%s', error)

    def _delete_all_but(self, best: str | None) -> None:
        if best and (self.store.output_dir.path / Path(best).name).is_dir():
            self.store.output_dir.delete_expired(self.store.settings.keep, Path(best).name, None)

    def _has_sealed(self, step: int) -> bool:
        last = self.store.last
        return last is not None and (last.step, last.outcome) == (step, "sealed")

    def _stopped_for_sigterm(self, run: RunContext, ended: Ended) -> bool:
        """A script that trains on after SIGTERM, and later stops without a checkpoint, had another reason."""
        step = run.state.global_step
        if self.sigterm_step is None or step >= run.state.max_steps:
            return False
        if self.alarm and self.alarm.sigterm.ends_process:
            # Then nothing but this manager has heard of the signal.
            return ended == "interrupted" and self._has_sealed(step)
        return step <= self.sigterm_step or self._has_sealed(step)


def _finished(run: RunContext, coordinator: Coordinator, final: Path) -> Finished | None:
    def look() -> tuple[int, bool] | None:
        record = find_final_record(final, ".")
        if record is None or not record.is_the_end_of(run.state.global_step, run.state.max_steps):
            return None
        logger.info(
            "This run has finished, at step %d. It takes no step, and loads %s", record.last_step, final
        )
        return record.last_step, record.holds == "modified"

    found = coordinator.from_leader(look)
    return found and Finished(final, *found)


def _warn_of_another_experiment(
    run: RunContext, coordinator: Coordinator, checkpoint: Path | None, saved: Identity | None
) -> None:
    def look() -> list[str]:
        seal = checkpoint and CheckpointStatus(checkpoint).seal
        differences = (seal.identity if seal else saved or Identity()).differences(run.experiment)
        # Closer checks of the model follow.
        return [clause for key, clause in differences.items() if key != MODEL]

    if differences := coordinator.from_leader(look):
        message = f"The run goes on as another experiment than it was: {'; '.join(differences)}."
        run.warn_once(warning(Code.RESUME_INEXACT, message, file=checkpoint))
