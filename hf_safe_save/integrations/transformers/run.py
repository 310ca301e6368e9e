"""Translates a Trainer, or any loop that drives its callbacks, into what checkpointing needs to know."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import transformers
from torch import nn
from transformers import PreTrainedModel
from transformers.trainer_utils import has_length

from hf_safe_save.adapter.peft_root import PeftRoot, find_roots, unwrap
from hf_safe_save.backends import Backend, Setup, find_backend
from hf_safe_save.backends.replicated import ReplicatedBackend
from hf_safe_save.checkpointing.context import Options, RunContext, Target, targets_among
from hf_safe_save.checkpointing.data.feed import Feed
from hf_safe_save.checkpointing.manager import CheckpointManager
from hf_safe_save.checkpointing.parts import Adapters
from hf_safe_save.checkpointing.resume import ResumePlan, Start
from hf_safe_save.checkpointing.store.part import Checkpoint, Part
from hf_safe_save.distributed.coordinator import Coordinator, global_rank
from hf_safe_save.errors import SafeSaveError, fail
from hf_safe_save.findings import Code, warning
from hf_safe_save.formats.identity import LEARNING_RATE
from hf_safe_save.formats.keep import Keep
from hf_safe_save.integrations.options import callback_options
from hf_safe_save.integrations.request import Request
from hf_safe_save.integrations.transformers import companions
from hf_safe_save.integrations.transformers.callers import checkpoint_given_to
from hf_safe_save.integrations.transformers.data import describe_data
from hf_safe_save.integrations.transformers.limit import limit_of
from hf_safe_save.integrations.transformers.patching import has_own_save_pretrained, overrides
from hf_safe_save.log import SeenWarnings, logger
from hf_safe_save.storage.remote import without_secrets

if TYPE_CHECKING:
    from hf_safe_save.optimizer.live import Optimization


class Framework:
    """What a framework's Trainers need beyond the guard. By itself, this class stands for any other Trainer.

    To add a framework, subclass it in a new file and list it in `integrations.callback.FRAMEWORKS`. Tell its
    Trainers by `patching.derives_from`, so that it is never imported for users who do not have it.
    """

    def matches(self, trainer: Any) -> bool:
        return False

    def saved_roots(self, trainer: Any, roots: list[PeftRoot]) -> list[PeftRoot]:
        """Of the models with adapters inside `trainer.model`, those that it saves."""
        return roots

    def accounts_for_wrapper(self, run: TrainerRun) -> bool:
        """Whether what trains outside the PEFT model is saved, or left out on purpose."""
        return False

    def is_ppo(self, trainer: Any) -> bool:
        """PPO has a training loop of its own, which cannot resume."""
        return False

    def parts(self, run: TrainerRun) -> list[Part]:
        """What its checkpoints hold beside the Trainer's files and the adapters."""
        return []

    def before_resume(self, run: TrainerRun, checkpoint: Path) -> None:
        """Called on every rank once the checkpoint is chosen, before the Trainer builds anything."""

    def guard(self, run: TrainerRun) -> None:
        """Called on every rank just before the guard is installed, perhaps more than once.

        To override methods, call `patching.wrap(run.trainer, front=..., back=guard.Back)`, with a class that
        derives from `guard.Front` and then from a Trainer subclass of your own.
        """


@dataclass
class TrainerSave:
    """One call of the Trainer's `_save_checkpoint`, or of what replaces it."""

    # None for a model without any.
    adapters: Adapters | None
    is_model_saved: bool = False
    # Whether the call has come as far as the Trainer's own method.
    has_reached_stock: bool = False
    # What went wrong inside a function of the script's that is still running.
    failure: SafeSaveError | None = None
    # The calls that the guard has held back until the seal: the push, and the script's own rotation.
    push: Callable[[], object] | None = None
    rotate: Callable[[], object] | None = None


@dataclass
class RunMemory:
    """What lasts from one of a Trainer's events to the next. Between saves it does not hold the model."""

    manager: CheckpointManager = field(default_factory=CheckpointManager)
    warned: SeenWarnings = field(default_factory=SeenWarnings)
    backend: Backend | None = None
    # True from the start of a checkpoint until its `on_save` is over. Closing the stack hands it to the
    # thread.
    is_saving: bool = False
    until_on_save: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)
    # Set while the Trainer's own code writes the checkpoint.
    saving: TrainerSave | None = None
    # The Trainer's record of its best checkpoint, as of the last one that was sealed.
    sealed_best: dict[str, Any] = field(default_factory=dict)
    # Keeps `save_total_limit` hidden from the end of an epoch until the next begins or training ends.
    between_epochs: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)
    # Set for the length of a guarded `train()` that has looked for a checkpoint, even in vain.
    start: Start | None = None
    # As it was when `train()` was called. The Trainer may lower its batch size later.
    experiment: dict[str, str] | None = None
    # True once a callback has stopped training at an evaluation.
    has_stopped_early: bool = False
    # True once training is to end without another step.
    takes_no_step: bool = False
    # The Trainer's data loader, and whether a step has been taken since the epoch began.
    loader: Any = None
    is_epoch_under_way: bool = False
    # None if the position in the data cannot be followed. Closing the stack gives torch its functions back.
    feed: Feed | None = None
    while_training: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)
    # Says whether the Trainer's own handler has had SIGTERM, if there is one.
    stops: Callable[[], bool] | None = None
    # The last step after which the alarm was asked, and whether the checkpoint under way is the clock's.
    polled_step: int = -1
    is_timed: bool = False
    # How many evaluations there have been. The step and that count, when the run was last saved or began.
    evaluations: int = 0
    saved_as_of: tuple[int, int] = (0, 0)
    # True from the end of a step that the Trainer logs until the next begins.
    was_logged: bool = False
    # True if a schedule-free optimizer may have to be brought back to training before the next step.
    is_evaluated: bool = False

    @property
    def resume_plan(self) -> ResumePlan | None:
        return self.start and self.start.plan

    def restart(self) -> None:
        """For each `train()`. What the user was warned of is not said again."""
        self.close()
        self.manager, self.backend, self.was_logged = CheckpointManager(), None, False
        self.has_stopped_early = False
        self.polled_step = -1
        self.experiment = self.experiment if self.start else None

    def close(self, exception: BaseException | None = None) -> None:
        """However training ends. Ranks that wait for this one in a checkpoint are told of `exception`."""
        try:
            self.until_on_save.__exit__(type(exception) if exception else None, exception, None)
        finally:
            self.between_epochs.close()
            self.while_training.close()
            self.loader, self.feed, self.takes_no_step = None, None, False
            self.manager.close()


@dataclass(frozen=True)
class TrainerRun(RunContext):
    # None in a loop that is no Trainer.
    trainer: Any
    args: Any
    memory: RunMemory
    framework: Framework

    @classmethod
    def of(
        cls,
        options: Options,
        frameworks: Sequence[Framework],
        memory: RunMemory,
        *,
        trainer: Any,
        args: Any,
        state: Any,
        model: Any,
        processing_class: Any,
    ) -> TrainerRun:
        framework = next((framework for framework in frameworks if framework.matches(trainer)), Framework())
        roots = framework.saved_roots(trainer, find_roots(model) if isinstance(model, nn.Module) else [])
        is_guarded = options.guard_trainer and trainer is not None
        return cls(
            options=options,
            model=model,
            targets=targets_among(roots),
            processing_class=processing_class,
            state=state,
            warned=memory.warned,
            world_size=args.world_size,
            writes=bool(args.should_save),
            leads_node=bool(args.should_save) or args.local_process_index == 0,
            collective_timeout=getattr(args, "ddp_timeout", 0),
            keep=Keep(limit_of(args), options.keep_every, options.keep_best, *_metric_of(args)),
            pickles=not getattr(args, "save_safetensors", True),
            pushes_checkpoints=getattr(args, "push_to_hub", False),
            overwrites=bool(getattr(args, "overwrite_output_dir", False)),
            loads_best=getattr(args, "load_best_model_at_end", False),
            has_own_best_loading=is_guarded and overrides(trainer, "_load_best_model"),
            trainer=trainer,
            args=args,
            memory=memory,
            framework=framework,
        )

    @property
    def why_left_alone(self) -> str | None:
        """Why the saves of a model without adapters cannot be protected. None if they can."""
        if self.targets:
            return None
        if not isinstance(self.model, nn.Module):
            return "The callback is given no model."
        if self.framework.is_ppo(self.trainer):
            return "The model has no PEFT adapter, and PPO saves a full model in a way of its own."
        try:
            self.backend.require_supported()
        except SafeSaveError as refusal:
            return f"The model has no PEFT adapter. {refusal.findings[0].message.partition('. ')[0]}."
        return None

    @property
    def manager(self) -> CheckpointManager:
        return self.memory.manager

    @property
    def checkpoint(self) -> Checkpoint:
        """The one that is being saved."""
        assert self.manager.store.last is not None
        return self.manager.store.last

    @property
    def awaiting_model(self) -> TrainerSave | None:
        """The save that the Trainer is in, until its `save_model` for the checkpoint has returned."""
        saving = self.memory.saving
        return saving if saving and not saving.is_model_saved else None

    @property
    def resumed_from(self) -> Path | None:
        """The checkpoint that the Trainer's running `train()` has loaded."""
        if self.state.global_step == 0:
            return None
        plan = self.memory.resume_plan
        return plan.checkpoint if plan else checkpoint_given_to(self.trainer)

    @functools.cached_property
    def directory(self) -> Path:
        """output_dir, or a trial's folder in a hyperparameter search."""
        if hasattr(self.trainer, "hp_search_backend") and hasattr(self.trainer, "_get_output_dir"):
            return Path(self.trainer._get_output_dir(trial=getattr(self.trainer, "_trial", None)))
        return Path(self.args.output_dir)

    @property
    def backend(self) -> Backend:
        if self.memory.backend is None:
            state = getattr(getattr(self.trainer, "accelerator", None), "state", None)
            deepspeed = getattr(state, "deepspeed_plugin", None) or getattr(
                self.args, "deepspeed_plugin", None
            )
            setup = Setup(
                self.world_size,
                None if deepspeed is None else deepspeed.deepspeed_config,
                getattr(state, "fsdp_plugin", None),
                bool(self.args.bf16),
                self.args.device.type,
            )
            self.memory.backend = find_backend(self.model, setup)
        return self.memory.backend

    @property
    def batches_per_epoch(self) -> int | None:
        """On this rank, once training has begun. None for data of unknown length."""
        loader = getattr(getattr(self.trainer, "callback_handler", None), "train_dataloader", None)
        return len(loader) if loader is not None and has_length(loader) else None

    @property
    def drift_cause(self) -> str | None:
        """4.46 steps by its count of batches in the run, and averages gradients by its count in the epoch."""
        is_ddp = isinstance(self.backend, ReplicatedBackend) and self.world_size > 1
        if not (is_ddp and transformers.__version__.startswith("4.46.")):
            return None
        batches, accumulated = self.batches_per_epoch, self.args.gradient_accumulation_steps
        if accumulated == 1 or (batches is not None and batches % accumulated == 0):
            return None
        return (
            "Each rank is training its own copy: after an epoch whose batches gradient_accumulation_steps "
            "does not divide, transformers 4.46 steps on gradients that it has not averaged. Upgrade "
            "transformers."
        )

    @property
    def experiment(self) -> Mapping[str, str]:
        if self.memory.experiment is None:
            args, data_seed = self.args, getattr(self.args, "data_seed", None)
            found = {
                **self.describe_model(),
                "seed": f"{args.seed}"
                if data_seed in (None, args.seed)
                else f"{args.seed} (data_seed {data_seed})",
                "global batch": str(self.global_batch)
                if hasattr(self.trainer, "_train_batch_size")
                else None,
                "training data": describe_data(getattr(self.trainer, "train_dataset", None))
                if global_rank() == 0
                else None,
                LEARNING_RATE: f"{args.learning_rate:g}",
            }
            self.memory.experiment = {key: text for key, text in found.items() if text}
        return self.memory.experiment

    @property
    def shared_folder(self) -> Path | None:
        return next((Path(receipt).parent for receipt in Request.of_this_process().receipts), None)

    @property
    def global_batch(self) -> int:
        if hasattr(self.trainer, "get_total_train_batch_size"):
            return int(self.trainer.get_total_train_batch_size(self.args))
        return int(self.trainer._train_batch_size * self.args.gradient_accumulation_steps * self.world_size)

    def optimization(self) -> Optimization:
        from hf_safe_save.optimizer.live import Optimization

        trainer, args = self.trainer, self.args
        if trainer is None:
            message = "portable=True needs the Trainer's optimizer and scheduler, and no Trainer is calling."
            raise fail(Code.UNSUPPORTED_SETUP, message)
        if self.framework.is_ppo(trainer):
            message = "portable=True is of no use to a PPOTrainer, which cannot resume. Drop the option."
            raise fail(Code.UNSUPPORTED_SETUP, message)
        batches, accumulated = self.batches_per_epoch, args.gradient_accumulation_steps
        is_grouped = getattr(args, "train_sampling_strategy", None) in ("group_by_length", "batch_rebalance")
        return Optimization(
            model=self.model,
            # While it resumes, the known one dates from before the Trainer wrapped the model.
            backend=find_backend(self.model, self.backend.setup),
            optimizer=trainer.optimizer,
            scheduler=trainer.lr_scheduler,
            grad_scaler=getattr(trainer.accelerator, "scaler", None),
            engine=trainer.model_wrapped if trainer.is_deepspeed_enabled else None,
            optimizer_option=getattr(args.optim, "value", args.optim),
            batch_size=trainer._train_batch_size,
            global_batch=self.global_batch,
            steps_per_epoch=None if batches is None else math.ceil(batches / accumulated),
            groups_by_length=is_grouped or bool(getattr(args, "group_by_length", False)),
        )

    def save_companions(self, folder: Path) -> None:
        companions.save_companions(self, self.trainer, self.args, folder)

    def save_model_card(self, folder: Path) -> None:
        if self.trainer is not None:
            companions.save_model_card(self.trainer, folder, self.directory.absolute().name)

    def saves_own_way(self, target: Target) -> bool:
        return has_own_save_pretrained(target.root.model)

    def has_extras(self) -> bool:
        return self.trainer is not None and companions.has_extras(self, self.trainer)

    def save_extras(self, coordinator: Coordinator, folder: Path) -> bool:
        return companions.save_extras(self, self.trainer, coordinator, folder)

    def announce(self, unprotected: Sequence[str]) -> None:
        """When training begins. Without this line, a user cannot tell a protected run from any other."""
        if global_rank() == 0:
            given = self.options.as_arguments()
            given["mirror"] = self.options.mirror and without_secrets(self.options.mirror)
            chosen = [f"{o.name}={given[o.name]!r}" for o in callback_options() if given[o.name] != o.default]
            backend, ranks = self.backend.name, f"{self.world_size} rank{'s' * (self.world_size > 1)}"
            logger.info(
                "This run is %sprotected: %s, %s.%s",
                "only partly " if unprotected else "",
                ("one process" if backend == "single" else f"backend {backend}, {ranks}")
                + ", a full model" * (not self.targets),
                ", ".join(chosen) or "the default options",
                f" Not protected: {'; '.join(unprotected)}." if unprotected else "",
            )

    def require_unattended_support(self) -> None:
        """When training begins. Nobody would notice that one of these options does nothing."""
        options = self.options
        if options.keep_best and (not self.keep.metric or self.args.eval_strategy == "no"):
            message = "keep_best needs evaluations to go by. Set metric_for_best_model and eval_strategy."
            raise fail(Code.BAD_ARGUMENT, message)
        if options.save_minutes and (self.trainer is None or self.framework.is_ppo(self.trainer)):
            message = "save_minutes needs the Trainer's own loop, and this one is another, such as PPO's."
            raise fail(Code.UNSUPPORTED_SETUP, message)
        if not options.auto_resume and options.mirror is None:
            return
        if self.why_left_alone:
            message = f"auto_resume and mirror do not work here. {self.why_left_alone}"
        elif self.directory != Path(self.args.output_dir):
            message = "auto_resume and mirror are for one run, and not for a hyperparameter search."
        elif options.auto_resume and self.memory.start is None:
            message = (
                "auto_resume=True had no chance to look for a checkpoint. Give the callback to the Trainer's "
                "constructor or use attach(), and not add_callback(). A train() that does not call the "
                "Trainer's own, such as PPO's, cannot resume."
            )
        else:
            return
        raise fail(Code.UNSUPPORTED_SETUP, message)

    def warn_of_ignored_learning_rate(self, optimizer: Any) -> None:
        """When training begins. After a resume, the scheduler's state has the rate of the first run."""
        scheduler = getattr(self.trainer, "lr_scheduler", None) if self.state.global_step > 0 else None
        rates = getattr(getattr(scheduler, "scheduler", scheduler), "base_lrs", None)
        while (inner := getattr(optimizer, "optimizer", None)) is not None and inner is not optimizer:
            optimizer = inner
        wanted = getattr(self.args, "learning_rate", None)
        # A script's own optimizer never took its rate from the arguments.
        if not rates or wanted is None or getattr(optimizer, "defaults", {}).get("lr") != wanted:
            return
        if not any(math.isclose(rate, wanted) for rate in rates):
            message = (
                f"learning_rate={wanted:g} has no effect: the run goes on with the checkpoint's, "
                f"{rates[0]:g}. To change it, load the checkpoint's adapter with is_trainable=True and start "
                "a new run."
            )
            self.warn_once(warning(Code.RESUME_INEXACT, message))

    def warn_of_unsaved_parameters(self, optimizer: Any) -> None:
        """When training begins. A head beside the PEFT model may train and be in no file."""
        if not self.targets or self.framework.accounts_for_wrapper(self):
            return
        inside = {id(p) for target in self.targets for p in target.root.model.parameters()}
        outer = unwrap(self.model)
        trained = [name for name, p in outer.named_parameters() if p.requires_grad and id(p) not in inside]
        saves_own_way = (
            isinstance(outer, PreTrainedModel)
            and type(outer).save_pretrained is not PreTrainedModel.save_pretrained
        )
        is_state_saved = trained and not saves_own_way and self.backend.saves_full_state_dict
        saved = set(outer.state_dict()) if is_state_saved else set()
        unsaved = [name for name in trained if name not in saved]
        if self.backend.steps_model_parameters:
            known = {id(p) for p in self.model.parameters()}
            unsaved += [
                f"a parameter of shape {list(p.shape)} in the optimizer"
                for group in getattr(optimizer, "param_groups", ())
                for p in group["params"]
                if p.requires_grad and id(p) not in known
            ]
        if unsaved:
            message = (
                f"{len(unsaved)} trained parameters lie outside the PEFT model, and the Trainer does not "
                "save them. Save them yourself, or move them into the base model and list them in "
                "modules_to_save."
            )
            self.warn_once(warning(Code.TRAINED_NOT_SAVED, message, tensors=unsaved))


def _metric_of(args: Any) -> tuple[str, bool]:
    """The logged name of the metric that chooses the best checkpoint, and whether greater is better."""
    metric = getattr(args, "metric_for_best_model", None)
    return (f"eval_{metric.removeprefix('eval_')}", bool(args.greater_is_better)) if metric else ("", False)
