"""The life of a run's checkpoints. A training loop's integration calls the manager in this order:

1. `beginning`, around the other callbacks' start of training.
2. For each checkpoint, `save`, which is given the loop's own code for writing the files...
3. ...and `sealing`, around the other callbacks' turn. A loop that cannot be guarded calls only this.
   Between checkpoints, `stop_if_diverged` after each step that is logged.
4. `ending`, around the other callbacks' end of training, and `close` however training ends.

With `background=True`, `save` returns once the checkpoint is staged, and a thread seals it. One checkpoint is
in flight at a time: the next `save` waits for it and raises its failure, and so does `ending`.

With a `mirror`, each checkpoint is handed to it once it is sealed. `ending` and `close` wait for the uploads.
"""

from __future__ import annotations

import contextlib
import signal
import threading
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

from hf_safe_save.checkpointing import divergence, portable
from hf_safe_save.checkpointing.adapters import snapshot_of
from hf_safe_save.checkpointing.background import BackgroundWork, between_steps
from hf_safe_save.checkpointing.context import RunContext, TrainingState
from hf_safe_save.checkpointing.final import FinalSave
from hf_safe_save.checkpointing.mirror import Mirror
from hf_safe_save.checkpointing.output_dir import OutputDir
from hf_safe_save.checkpointing.progress import Progress
from hf_safe_save.checkpointing.restore import complete_resume, confirm_restored, drop_stray_adapters
from hf_safe_save.checkpointing.resume import ResumePlan, require_same_configs
from hf_safe_save.checkpointing.start import rehearse_save
from hf_safe_save.checkpointing.transaction import CheckpointTransaction, State
from hf_safe_save.distributed.coordinator import PATIENCE_SECONDS, Coordinator, is_distributed
from hf_safe_save.distributed.staging import Staging
from hf_safe_save.errors import SafeSaveError
from hf_safe_save.findings import Code
from hf_safe_save.log import logger
from hf_safe_save.storage.names import step_of
from hf_safe_save.verification.status import CheckpointStatus

_BEST_FIELDS = ("best_metric", "best_global_step", "best_model_checkpoint")


class _InFlight(NamedTuple):
    checkpoint: CheckpointTransaction
    # The loop's own. The checkpoint has a copy from its step.
    live_state: TrainingState
    work: BackgroundWork


class CheckpointManager:
    """Every rank has one for each `train()`, and calls every method.

    Between checkpoints it holds no reference to the model, so a callback keeps no finished run in memory.
    """

    def __init__(self) -> None:
        # The checkpoint that is being saved.
        self.checkpoint: CheckpointTransaction | None = None
        # The step at which SIGTERM last came.
        self.sigterm_step: int | None = None
        # What is to be undone when training ends.
        self.until_end = contextlib.ExitStack()
        self.progress = Progress()
        self._output_dir: OutputDir | None = None
        self._mirror: Mirror | None = None
        # With `background=True`, while training lasts.
        self._staging: Staging | None = None
        self._in_flight: _InFlight | None = None
        # The step of the last checkpoint if a thread took it over, and what that raised.
        self._staged_step: int | None = None
        self._failure: BaseException | None = None
        # The steps of the last checkpoint that was sealed, and of the last one if it was abandoned.
        self._sealed_step: int | None = None
        self._abandoned_step: int | None = None
        # The loop's record of its best checkpoint, as of the last one that was sealed.
        self._best: dict[str, Any] = {}
        # On writers, whether the last checkpoint's weights have exploded.
        self.has_exploded = False
        # True once NaN was reported, in a run that is to train on regardless.
        self._has_diverged = False

    @contextlib.contextmanager
    def beginning(
        self, run: RunContext, resumed_from: Path | None, plan: ResumePlan | None, optimizer: Any
    ) -> Iterator[None]:
        """Proves what a resume has loaded, and tries now what a save will need later."""
        with run.coordinate("begin") as coordinator:
            # Before other callbacks, which may change the weights on purpose.
            if run.state.global_step > 0:
                coordinator.agree(lambda: drop_stray_adapters(run, resumed_from))
                confirm_restored(run, coordinator, resumed_from, trains_on=True)
            if plan and plan.best_changes:
                vars(run.state).update({k: v for k, v in plan.best_changes.items() if hasattr(run.state, k)})
            yield
            coordinator.agree(run.backend.require_supported)
            self._remember_best(run.state)
            self.progress.before_step(optimizer)
            if run.state.global_step > 0:
                require_same_configs(run, coordinator, resumed_from)
            for target in run.targets:
                self.progress.watch(rehearse_save(run, coordinator, target, resumed_from))
            output_dir = self._output_dir_of(run, coordinator, resumed_from)
            coordinator.in_turn(run.writes, output_dir.enter)
            coordinator.agree(lambda: output_dir.require_writable() if run.writes else None)
            complete_resume(run, coordinator, resumed_from, plan)
            portable.rehearse(run, coordinator)
            if run.options.mirror is not None:
                self._mirror = Mirror(run, coordinator, run.options.mirror)
                output_dir.last_sequence = max(output_dir.last_sequence, self._mirror.last_sequence)
            self._staging = Staging() if run.options.background else None
            # After other callbacks, which may have installed a handler, and before any upload installs ours.
            state = run.state
            self.until_end.enter_context(
                _on_sigterm(lambda: setattr(self, "sigterm_step", state.global_step))
            )
            if self._mirror:
                self._mirror.catch_up(run, coordinator, resumed_from)

    def save(
        self,
        run: RunContext,
        write: Callable[[CheckpointTransaction], bool],
        *,
        others_follow: bool,
        marks_new_folder: bool = True,
        may_stage: bool = False,
    ) -> None:
        """Saves this step's checkpoint: marks its folder, calls `write`, and agrees on how that went.

        `write` writes the loop's files, and gives True if the loop will call `sealing` next. Otherwise the
        checkpoint is sealed here. `others_follow` says that other callbacks of this rank may use the folder.
        `may_stage` says that nothing else does, so that files may be left with `checkpoint.staging`.
        """
        self.seal()
        self.wait()
        self.raise_failure()
        checkpoint = self._open(run, guarded=True)
        with _abandoning_on_error(checkpoint, self._close_checkpoint):
            staging = self._staging if may_stage and not others_follow else None
            checkpoint.begin(marks_new_folder=marks_new_folder, staging=staging)
            sealing_follows = write(checkpoint)
            if checkpoint.staging is not None:
                checkpoint.stage()
                self._hand_over(run, checkpoint)
                return
            # Some ranks may have callbacks that others lack.
            others_follow = checkpoint.coordinator.decide(lambda: others_follow, any)
            if sealing_follows and others_follow:
                checkpoint.release()
            elif not sealing_follows:
                self._seal_and_send(checkpoint)
                self._close_checkpoint()

    @contextlib.contextmanager
    def sealing(self, run: RunContext) -> Iterator[None]:
        """Seals the checkpoint after the block. Without a `save` before, it seals what the loop wrote."""
        if self._staged_step == run.state.global_step:
            yield
            return
        if self.checkpoint is None:
            run.warn_of_foreground("the Trainer's own save is not guarded")
        checkpoint = self.checkpoint or self._open(run, guarded=False)
        try:
            yield
        except BaseException as exception:
            if isinstance(exception, SystemExit):
                checkpoint.seal_before_exit()
                if self._mirror:
                    self._mirror.send_alone(run, checkpoint.folder.name)
            self._close_checkpoint(exception)
            raise
        self.seal()

    def seal(self) -> None:
        """Seals the checkpoint that is open, if there is one."""
        if checkpoint := self.checkpoint:
            with _abandoning_on_error(checkpoint, self._close_checkpoint):
                self._seal_and_send(checkpoint)
                self._close_checkpoint()

    def before_step(self, optimizer: Any) -> None:
        self.progress.before_step(optimizer)
        # No `sealing` may have followed the last checkpoint.
        self.seal()
        between_steps()

    def stop_if_diverged(self, run: RunContext) -> None:
        """Between two steps. Raises if the adapters hold NaN, unless the user asked to train on."""
        is_saved = run.state.global_step in (self._sealed_step, self._staged_step)
        if is_saved or self._has_diverged or not divergence.is_suspected(run):
            return
        # It may turn out to be the last good one.
        self.wait()
        with run.coordinate("divergence") as coordinator:
            try:
                for target in run.targets:
                    snapshot_of(run, coordinator, target)
            except SafeSaveError as error:
                self._has_diverged = any(finding.code is Code.NOT_FINITE for finding in error.findings)
                if coordinator.broken or (
                    self._has_diverged and run.options.on_checkpoint_failure == "raise"
                ):
                    raise
                # Anything else is for the next save to report, if it is still so by then.
                if self._has_diverged and coordinator.leads:
                    logger.error('Training goes on, as on_checkpoint_failure is "continue".\n%s', error)

    def join(self) -> None:
        """Waits until no checkpoint is in flight. Any rank may call it alone, as it changes nothing."""
        if self._in_flight:
            self._in_flight.work.join()

    def wait(self) -> None:
        """Waits for the checkpoint in flight, and notes how it ended. `raise_failure` is to follow."""
        if in_flight := self._in_flight:
            self._failure, self._in_flight = in_flight.work.join(), None
            self._note_ending(in_flight.checkpoint, in_flight.live_state)
            if in_flight.checkpoint.coordinator.broken:
                self.raise_failure()

    def raise_failure(self) -> None:
        failure, self._failure = self._failure, None
        if failure is not None:
            raise failure

    @contextlib.contextmanager
    def ending(self, run: RunContext, *, others_follow: bool) -> Iterator[FinalSave]:
        """Saves the final adapter before the block, and confirms it after if `others_follow` on any rank."""
        with contextlib.ExitStack() as stack:
            stack.callback(self.close)
            self.seal()
            self.wait()
            coordinator = stack.enter_context(run.coordinate("end"))
            if run.loads_best and not run.has_own_best_loading:
                best = run.state.best_model_checkpoint
                confirm_restored(run, coordinator, Path(best) if best else None, trains_on=False)
            confirms = coordinator.decide(lambda: others_follow, any)
            final, step = FinalSave(run, coordinator), run.state.global_step
            if not coordinator.decide(lambda: self._stopped_for_sigterm(run), any):
                self.progress.after_save(run, final.save(is_checkpointed=self.is_sealed(step)))
            elif coordinator.leads:
                logger.info("SIGTERM stopped the run at step %d, so there is no final adapter.", step)
            saved = run.final_folder if final.snapshots else None
            if self._mirror:
                self._mirror.finish(run, coordinator, saved)
            # Only now, so that a failure in the background does not cost the steps since.
            self.raise_failure()
            yield final
            # A callback may have ended the process group.
            if confirms and (coordinator.size == 1 or is_distributed()):
                final.confirm()
                if self._mirror and saved:
                    self._mirror.finish(run, coordinator, saved)

    def close(self, exception: BaseException | None = None) -> None:
        """Gives back what the run holds while it trains. Local to this rank, and may be called again."""
        if exception is not None:
            self._close_checkpoint(exception)
        self.join()
        if self._mirror:
            self._mirror.join()
        self._in_flight = self._staging = self._mirror = None
        self.until_end.close()
        if self._output_dir is not None:
            self._output_dir.leave()

    @property
    def has_begun(self) -> bool:
        return self._output_dir is not None

    @property
    def run_id(self) -> str:
        """What tells this `train()` from any other in the seals. Empty until it has begun."""
        return self._output_dir.run_id if self._output_dir else ""

    def is_sealed(self, step: int) -> bool:
        return self._sealed_step == step

    def is_abandoned(self, step: int) -> bool:
        return self._abandoned_step == step

    def _output_dir_of(
        self, run: RunContext, coordinator: Coordinator, resumed_from: Path | None = None
    ) -> OutputDir:
        """Lists the folder, unless it is the known one. The first time, it also names the run."""
        known = self._output_dir
        if known is None or known.path != run.directory:
            run_id = known.run_id if known else coordinator.from_leader(lambda: uuid.uuid4().hex)
            # The checkpoint that the run resumed from may lie in another folder than the new ones.
            seal = CheckpointStatus(resumed_from).seal if resumed_from else None
            sequence = known.last_sequence if known else seal.sequence if seal else 0
            known = self._output_dir = coordinator.agree(
                lambda: OutputDir(run.directory, run_id, writes=run.writes, last_sequence=sequence)
            )
        return known

    def _open(self, run: RunContext, *, guarded: bool) -> CheckpointTransaction:
        with contextlib.ExitStack() as stack:
            coordinator = stack.enter_context(run.coordinate("checkpoint"))
            output_dir = self._output_dir_of(run, coordinator)
            self.checkpoint = CheckpointTransaction(
                run, coordinator, output_dir, stack.pop_all(), guarded=guarded
            )
        self._abandoned_step = self._staged_step = None
        return self.checkpoint

    def _seal_and_send(self, checkpoint: CheckpointTransaction) -> None:
        checkpoint.seal()
        if checkpoint.state is State.SEALED and self._mirror:
            self._mirror.send(checkpoint.run, checkpoint.coordinator, checkpoint.folder.name)
        if checkpoint.state is State.SEALED and checkpoint.guarded and checkpoint.run.pushes_checkpoints:
            checkpoint.coordinator.agree(checkpoint.push)

    def _hand_over(self, run: RunContext, checkpoint: CheckpointTransaction) -> None:
        def finish() -> None:
            with _abandoning_on_error(checkpoint, checkpoint.close):
                self._seal_and_send(checkpoint)
                checkpoint.close()

        self._note_progress(checkpoint)
        self._in_flight = _InFlight(checkpoint, run.state, BackgroundWork(finish))
        self.checkpoint, self._staged_step = None, run.state.global_step

    def _close_checkpoint(self, exception: BaseException | None = None) -> None:
        """Ranks that wait for this one are told of `exception`."""
        checkpoint, self.checkpoint = self.checkpoint, None
        if checkpoint is not None:
            if checkpoint.state is State.SEALED:
                self._note_progress(checkpoint)
            self._note_ending(checkpoint, checkpoint.run.state)
            checkpoint.close(exception)

    def _note_progress(self, checkpoint: CheckpointTransaction) -> None:
        proofs = [(folder, p) for folder, proofs in checkpoint.proofs.items() for p in proofs.values()]
        self.has_exploded = any(proof.has_exploded for _, proof in proofs)
        self.progress.after_save(checkpoint.run, {(folder, p.adapter): p.record for folder, p in proofs})

    def _note_ending(self, checkpoint: CheckpointTransaction, live: TrainingState) -> None:
        """A checkpoint that was abandoned must not stay the loop's best."""
        step = checkpoint.run.state.global_step
        if checkpoint.state is State.SEALED:
            self._sealed_step = step
            self._remember_best(checkpoint.run.state)
        elif checkpoint.state in (State.SET_ASIDE, State.ANOTHER_JOBS):
            self._abandoned_step = step
            is_named = step_of(Path(live.best_model_checkpoint or "")) == step
            # Newer Trainers note the best step at each evaluation, and its folder only when they save.
            best_step = getattr(live, "best_global_step", None)
            if best_step == step or (is_named and best_step is None):
                vars(live).update(self._best)
            elif is_named:
                live.best_model_checkpoint = self._best["best_model_checkpoint"]

    def _remember_best(self, state: TrainingState) -> None:
        self._best = {name: getattr(state, name) for name in _BEST_FIELDS if hasattr(state, name)}

    def _stopped_for_sigterm(self, run: RunContext) -> bool:
        """A script that trains on after SIGTERM, and later stops without a checkpoint, had another reason."""
        step = run.state.global_step
        if self.sigterm_step is None or step >= run.state.max_steps:
            return False
        return step <= self.sigterm_step + 1 or self.is_sealed(step)


@contextlib.contextmanager
def _abandoning_on_error(checkpoint: CheckpointTransaction, close: Callable[..., None]) -> Iterator[None]:
    """Raises on every rank, unless the user asked to train on and all ranks know of the failure."""
    run, coordinator, is_in_background = (
        checkpoint.run,
        checkpoint.coordinator,
        checkpoint.state is State.STAGED,
    )
    try:
        yield
    except Exception as cause:
        trains_on = run.options.on_checkpoint_failure == "continue"
        # Without a backend's collectives, the peers come as soon as their disks let them.
        will_come = trains_on and run.backend.saves_without_collectives
        error = coordinator.share_failure(cause, run.timeout if will_come else PATIENCE_SECONDS)
        try:
            checkpoint.abandon(error)
        finally:
            close()
        trains_on = trains_on and not coordinator.broken
        if coordinator.leads and (trains_on or is_in_background):
            is_set_aside = checkpoint.state is State.SET_ASIDE
            outcome = "failed and was set aside" if is_set_aside else "met a failure and stays in place"
            sequel = "goes on" if trains_on else "stops at the next checkpoint"
            logger.error(
                "The checkpoint of step %d %s. Training %s.\n%s",
                run.state.global_step,
                outcome,
                sequel,
                error,
            )
        if not trains_on:
            raise error from (cause.__cause__ if error is cause else cause)
    except BaseException as interruption:
        close(interruption)
        raise


@contextlib.contextmanager
def _on_sigterm(note: Callable[[], object]) -> Iterator[None]:
    """Calls `note` ahead of the handler in place. Without one, the signal ends the process as ever."""
    theirs = signal.getsignal(signal.SIGTERM)
    if not callable(theirs) or threading.current_thread() is not threading.main_thread():
        yield
        return

    def ours(number: int, frame: FrameType | None) -> None:
        note()
        theirs(number, frame)

    signal.signal(signal.SIGTERM, ours)
    try:
        yield
    finally:
        if signal.getsignal(signal.SIGTERM) is ours:
            signal.signal(signal.SIGTERM, theirs)
