"""What checkpointing is told about a run: the user's options, and the training loop's settings and state."""

from __future__ import annotations

import abc
import contextlib
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol, get_args

from torch import nn

from hf_safe_save.adapter.history import history_of
from hf_safe_save.adapter.peft_root import PeftRoot, unwrap
from hf_safe_save.adapter.plan import Contents, require_flag
from hf_safe_save.adapter.view import ModelView
from hf_safe_save.backends import Backend
from hf_safe_save.checkpointing.full_model import describe_origin
from hf_safe_save.checkpointing.store.settings import Settings
from hf_safe_save.distributed.coordinator import Coordinator, checked_timeout, global_rank
from hf_safe_save.errors import fail
from hf_safe_save.findings import Code, Finding, warning
from hf_safe_save.formats.identity import MODEL
from hf_safe_save.formats.keep import Keep
from hf_safe_save.log import SeenWarnings, logger
from hf_safe_save.storage import names
from hf_safe_save.verification.resume_files import is_for_resuming

if TYPE_CHECKING:
    from hf_safe_save.optimizer.live import Optimization

OnFailure = Literal["raise", "continue"]
OnChangedModel = Literal["raise", "warn"]


@dataclass(frozen=True)
class Options:
    """The arguments of `SafeAdapterSave`, checked."""

    subdir: str | None
    contents: Contents
    guard_trainer: bool
    on_checkpoint_failure: OnFailure
    timeout: float | None
    portable: bool
    on_changed_model: OnChangedModel
    background: bool = False
    auto_resume: bool = False
    # A URL may hold a password.
    mirror: str | None = field(default=None, repr=False)
    save_minutes: float | None = None
    keep_best: int | None = None
    keep_every: int | None = None

    def __post_init__(self) -> None:
        require_count("save_minutes", self.save_minutes, is_whole=False)
        require_count("keep_best", self.keep_best)
        require_count("keep_every", self.keep_every)
        require_flag("guard_trainer", self.guard_trainer)
        require_flag("portable", self.portable)
        require_flag("background", self.background)
        require_flag("auto_resume", self.auto_resume)
        if self.needing_the_guard and not self.guard_trainer:
            message = f"{self.needing_the_guard[0]} needs the guard. Drop guard_trainer=False."
            raise fail(Code.BAD_ARGUMENT, message)
        checked_timeout(self.timeout)
        for name, choices in (("on_checkpoint_failure", OnFailure), ("on_changed_model", OnChangedModel)):
            if (value := getattr(self, name)) not in get_args(choices):
                allowed = " or ".join(f'"{choice}"' for choice in get_args(choices))
                raise fail(Code.BAD_ARGUMENT, f"{name} must be {allowed}, not {value!r}.")

    @property
    def needing_the_guard(self) -> list[str]:
        """Those that are set, as the user wrote them."""
        needy = ("auto_resume", "save_minutes", "keep_best", "keep_every")
        return [f"{name}={getattr(self, name)}" for name in needy if getattr(self, name)]

    def as_arguments(self) -> dict[str, object]:
        """By the names that the callback gives them."""
        fields = {**vars(self), **vars(self.contents)}
        del fields["contents"]
        return fields

    @property
    def call_timeout(self) -> float:
        """For a save that the script asks for, where a missing rank is most likely a mistake."""
        return checked_timeout(self.timeout)


def require_count(name: str, value: Any, *, is_whole: bool = True) -> None:
    """For an option that is None or a number above zero."""
    is_number = isinstance(value, int if is_whole else (int, float)) and not isinstance(value, bool)
    if value is not None and not (is_number and value > 0):
        raise fail(
            Code.BAD_ARGUMENT, f"{name} must be a {'whole ' * is_whole}number above zero, not {value!r}."
        )


def checked_subdir(subdir: object) -> str | None:
    """`subdir` as a relative POSIX path. Raises if it leaves output_dir or takes a checkpoint's names."""
    if subdir is None:
        return None
    path = Path(subdir) if isinstance(subdir, (str, os.PathLike)) else None
    if path is None or not path.parts or path.is_absolute() or ".." in path.parts:
        raise fail(
            Code.BAD_ARGUMENT, f"subdir must be the name of a folder inside output_dir, not {subdir!r}."
        )
    if names.step_of(Path(path.parts[0])) is not None or is_for_resuming(path.parts[0]):
        raise fail(Code.BAD_ARGUMENT, f"subdir={subdir!r} is a name that checkpoints use. Choose another.")
    return path.as_posix()


def checked_mirror(mirror: object) -> str | None:
    """`mirror` as text. Raises unless it is a path, or a URL that can serve."""
    if mirror is None:
        return None
    # A path object of a cloud library may give a local cache as its __fspath__.
    if not isinstance(mirror, (str, os.PathLike)) or not str(mirror).strip():
        raise fail(Code.BAD_ARGUMENT, 'mirror must be a URL such as "s3://bucket/run", or a path.')
    # A scheme has two letters or more, unlike a drive. What follows it may be a secret.
    if damaged := re.match(r"(?:\w+::)*([a-z][\w+.-]+):[/\\](?!/)", str(mirror), re.I):
        message = (
            f'mirror has one slash after "{damaged[1]}:", so it would be a local folder. Likely cause: '
            f'the URL went through pathlib.Path. Pass it as a string, such as "{damaged[1]}://...".'
        )
        raise fail(Code.BAD_ARGUMENT, message)
    if re.match(r"(\w+::)*hf://(?!buckets/)", str(mirror)):
        message = (
            "A Hub repository cannot be a mirror: each file would be a commit, the Hub limits their rate, "
            'and deleted checkpoints would stay in its history. Use a bucket: "hf://buckets/OWNER/NAME/run".'
        )
        raise fail(Code.BAD_ARGUMENT, message)
    return str(mirror)


class Target(NamedTuple):
    """A model with adapters that the run saves."""

    root: PeftRoot
    # Relative to the folder that is saved to. Not "." only when several models have adapters that train.
    folder: str


def targets_among(roots: list[PeftRoot]) -> list[Target]:
    """Of several models with adapters, those that train."""
    if len(roots) > 1:
        roots = [root for root in roots if any(p.requires_grad for p in root.model.parameters())] or roots
    return [Target(root, root.path if len(roots) > 1 else ".") for root in roots]


class TrainingState(Protocol):
    """The loop's own, changing record of its progress, such as transformers' TrainerState."""

    global_step: int
    max_steps: int
    train_batch_size: int | None
    best_model_checkpoint: str | None


@dataclass(frozen=True)
class RunContext(abc.ABC):
    """A run as one rank sees it. An integration subclasses it, and fills a new one for each event."""

    options: Options
    model: nn.Module
    # Empty if the model has no adapters.
    targets: list[Target]
    # The tokenizer or processor, if there is one.
    processing_class: object
    state: TrainingState
    warned: SeenWarnings
    world_size: int
    # True on the ranks that write checkpoints: rank 0, or the first of each node.
    writes: bool
    leads_node: bool
    # Seconds that the run's own collectives wait for a late rank.
    collective_timeout: float
    keep: Keep
    # Whether weights are saved with torch.save, in place of safetensors.
    pickles: bool
    pushes_checkpoints: bool
    # Whether the user lets go of what earlier runs have left in the directory.
    overwrites: bool
    loads_best: bool
    # True if the script loads the best checkpoint in its own way, which may average several.
    has_own_best_loading: bool

    @property
    @abc.abstractmethod
    def directory(self) -> Path:
        """Where the checkpoints go."""

    @property
    @abc.abstractmethod
    def backend(self) -> Backend:
        """How the model and its optimizer are spread over the ranks."""

    @property
    @abc.abstractmethod
    def drift_cause(self) -> str | None:
        """Why the loop itself will let the ranks' copies of the adapter differ, if it is known to."""

    @property
    @abc.abstractmethod
    def experiment(self) -> Mapping[str, str]:
        """What tells this experiment from another, as text. Only rank 0's counts."""

    @property
    @abc.abstractmethod
    def shared_folder(self) -> Path | None:
        """One that all processes of the command on this machine see, if there is such a command."""

    @abc.abstractmethod
    def optimization(self) -> Optimization:
        """The loop's optimizer as it is now, for portable files. Raises if the loop cannot use them."""

    @abc.abstractmethod
    def save_companions(self, folder: Path) -> None:
        """Writes what the loop puts beside any model, such as the tokenizer. A writer calls this."""

    @abc.abstractmethod
    def save_model_card(self, folder: Path) -> None:
        """Writes the loop's own README.md on the run, if it has one. A writer calls this."""

    @abc.abstractmethod
    def saves_own_way(self, target: Target) -> bool:
        """Whether other code than PEFT's takes part in the model's `save_pretrained`."""

    @abc.abstractmethod
    def has_extras(self) -> bool:
        """Whether the loop's own save of the model may write more than adapters and companions."""

    @abc.abstractmethod
    def save_extras(self, coordinator: Coordinator, folder: Path) -> bool:
        """Runs that save. False, with a warning, if it could not be done. All ranks call this."""

    @property
    def timeout(self) -> float:
        """Unless told otherwise, a late rank gets as long as the run's own collectives would give it."""
        return self.options.timeout or max(self.options.call_timeout, self.collective_timeout)

    @property
    def checkpoint_folder(self) -> Path:
        return self.directory / f"checkpoint-{self.state.global_step}"

    @property
    def final_name(self) -> str:
        return self.options.subdir or names.FINAL_ADAPTER

    @property
    def final_folder(self) -> Path:
        return self.directory / self.final_name

    @property
    def is_past_step(self) -> bool:
        """Whether the weights have changed since the last step that the loop has told of."""
        return False

    @property
    def saves_final_model(self) -> bool:
        """Whether a model without adapters gets a final folder, from `save_extras`."""
        return False

    def describe_model(self) -> dict[str, str]:
        """The entries of `experiment` that are about the model."""
        trained = (history_of(target.root).trained_steps for target in self.targets)
        kind = getattr(getattr(unwrap(self.model), "config", None), "model_type", None) or "a model"
        found = {
            MODEL: ", ".join(_kind_of(target.root.model) for target in self.targets) or f"all of {kind}",
            "training before this run": " and ".join(f"{steps} steps" for steps in trained if steps),
            # With adapters, closer checks of the base follow.
            "base model": None if self.targets else describe_origin(self.model, self.directory),
        }
        return {key: text for key, text in found.items() if text}

    @property
    def failed_folder(self) -> Path:
        """Where failed checkpoints and refused weights are kept."""
        return self.directory / names.FAILED

    @property
    def settings(self) -> Settings:
        """What the store needs to know of this run."""
        options, backend = self.options, self.backend
        return Settings(
            # The thread must not follow a script that changes its working directory.
            self.directory.absolute(),
            self.keep,
            save_minutes=options.save_minutes,
            saves_on_sigterm=options.auto_resume,
            background=options.background,
            trains_on=options.on_checkpoint_failure == "continue",
            mirror=options.mirror,
            final=self.final_name,
            results=(".", *(name for target in self.targets for name in target.root.model.peft_config)),
            result_weights=(names.WEIGHTS, names.PICKLED_WEIGHTS) if self.targets else names.MODEL_WEIGHTS,
            experiment=self.experiment,
            resumes_other_experiments=options.on_changed_model == "warn",
            overwrites=self.overwrites,
            shared=self.shared_folder,
            bases=tuple(own for target in self.targets if (own := history_of(target.root).own_base)),
            world_size=self.world_size,
            writes=self.writes,
            leads_node=self.leads_node,
            timeout=self.timeout,
            has_collectives=not backend.saves_without_collectives,
            backend=backend.name,
            ordered_by=backend.ordered_by,
        )

    def coordinate(self, purpose: str) -> contextlib.AbstractContextManager[Coordinator]:
        """All ranks call this with the same `purpose`."""
        return Settings(Path(), world_size=self.world_size, timeout=self.timeout).coordinate(purpose)

    def view(self, target: Target) -> ModelView:
        return ModelView(target.root, self.options.contents)

    def warn_once(self, finding: Finding) -> None:
        """Logs on rank 0, unless the run has warned of the same before."""
        if self.warned.is_new(finding) and global_rank() == 0:
            logger.warning("%s", finding)

    def warn_of_foreground(self, reason: str, what: str = "Checkpoints are") -> None:
        """Says once why `background=True` does not apply to `what`."""
        if self.options.background:
            message = f"{what} written while training waits, because {reason}."
            self.warn_once(warning(Code.SAVED_IN_FOREGROUND, message))


def _kind_of(model: Any) -> str:
    """Such as "LORA of rank 8 on llama", by the first adapter: a run may add others."""
    config = next(iter(model.peft_config.values()))
    rank = f" of rank {config.r}" if getattr(config, "r", None) else ""
    base = getattr(getattr(model, "config", None), "model_type", "a model")
    return f"{config.peft_type.value}{rank} on {base}"
