"""What must be remembered about a model between saves. It lives beside the model, and goes with it."""

from __future__ import annotations

import weakref
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import torch
from torch import nn

from hf_safe_save.adapter.base_model import base_vocabulary
from hf_safe_save.adapter.peft_root import PeftRoot
from hf_safe_save.base.building import vocabulary_of
from hf_safe_save.base.finding import BaseName
from hf_safe_save.distributed.coordinator import global_rank
from hf_safe_save.findings import Finding
from hf_safe_save.formats.digests import BaseRecord
from hf_safe_save.formats.fingerprint import Floats
from hf_safe_save.formats.tensors import LazyTensor, StoredTensor
from hf_safe_save.log import SeenWarnings, logger


@dataclass
class History:
    """Each rank keeps one for each PEFT model. `history_of` finds it."""

    # None when the base model's config could not be found.
    base_vocabulary: int | None
    # The rows of the input embedding when the model was first seen.
    first_rows: int | None = None
    # Tensors of the base model that were ever trainable or changed. Freezing one again does not undo that.
    trained: set[str] = field(default_factory=set)
    # How the base compares with the one that the adapter names; None until that has been established.
    base: KnownBase | None = None
    # The folder to which the run wrote its base, if that had been changed before training.
    own_base: Path | None = None
    # The adapters whose initialization rewrote weights that are saved, so that it must not run again.
    rewriting_saved: set[str] = field(default_factory=set)
    # Whether the model has the hook by which it loads its own converted files.
    accepts_converted: bool = False
    # By adapter, the fields of its config that the model's own `save_pretrained` writes otherwise.
    config_edits: dict[str, dict[str, Any]] = field(default_factory=dict)
    # The base model's buffers when training began; None if we were not there.
    first_buffers: dict[str, torch.Tensor] | None = None
    # An FSDP unit around the model may hold some of its parameters, and cannot be found from inside.
    ancestors: list[weakref.ref[nn.Module]] = field(default_factory=list)
    # The digests of the adapters that `save_pretrained` wrote, whatever its arguments made of them.
    saved_on_request: set[str] = field(default_factory=set)
    # Set where a known fault of the stack lets each rank train its own copy. It says what to change.
    drift_cause: str | None = None
    # The steps of the runs that this model has finished. The next run starts from their result.
    trained_steps: int = 0
    stored_configs: dict[object, StoredConfig | None] = field(default_factory=dict)
    plans: dict[object, Any] = field(default_factory=dict)
    model_cards: dict[object, bytes] = field(default_factory=dict)
    _warned: SeenWarnings = field(default_factory=SeenWarnings)

    def initial_factors(self, adapter: str) -> dict[str, LazyTensor]:
        """Those that its initialization took out of the base, if its files must be converted with them."""
        return self.base.initial if self.base and self.base.rewritten_by == adapter else {}

    def warn_once(self, finding: Finding) -> None:
        """Call it on every rank or on the first."""
        if self._warned.is_new(finding) and global_rank() == 0:
            logger.warning("%s", finding)


_HISTORIES: weakref.WeakKeyDictionary[nn.Module, History] = weakref.WeakKeyDictionary()


def history_of(root: PeftRoot) -> History:
    """The model's history, which begins with the first call. Any rank may call this."""
    model = root.model
    if model not in _HISTORIES:
        config = getattr(model, "config", None)
        loaded, commit = getattr(config, "_name_or_path", None), getattr(config, "_commit_hash", None)
        named = [BaseName(c.base_model_name_or_path, c.revision) for c in model.peft_config.values()]
        # A revision that the adapter pins comes before the cache's main branch.
        pinned = [base for base in named if base.name == loaded and base.revision]
        known = [base for base in (*pinned, BaseName(loaded or "", commit), *named) if base.name]
        _HISTORIES[model] = History(base_vocabulary(config, known) if vocabulary_of(config) else None)
    history = _HISTORIES[model]
    known_ancestors = {id(reference()) for reference in history.ancestors}
    history.ancestors += [
        weakref.ref(module) for module in root.ancestors if id(module) not in known_ancestors
    ]
    return history


@dataclass
class StoredConfig:
    """The config in the folder of the base that an adapter names."""

    folder: Path
    config: Any
    # Its settings by their paths, and the file's own fields.
    fields: dict[str, Any]
    in_file: dict[str, Any]
    # For each set of the script's changes, as JSON, those that it made after the model was built.
    set_late: dict[str, list[str]] = field(default_factory=dict)


class SamplePart(NamedTuple):
    """The elements of a tensor's sample that lie on this rank."""

    # Their places in the sample, and in the flattened local tensor.
    places: npt.NDArray[np.intp]
    offsets: npt.NDArray[np.int64]
    # The size of that local tensor.
    local_count: int


@dataclass
class BaseWatch:
    """This rank's samples of the frozen base, which each save reads again to see whether it has changed."""

    # As they were when the base was checked, by the names of its tensors.
    first: dict[str, tuple[SamplePart, Floats]] = field(default_factory=dict)
    # Where in `first` the next save begins to look.
    start: int = 0
    # The tensors that have changed in training, and those of which the other ranks have not heard.
    changed: set[str] = field(default_factory=set)
    unshared: set[str] = field(default_factory=set)
    # Whether rounding errors have added up, as when an adapter is merged and unmerged at every step.
    has_drifted: bool = False


@dataclass
class KnownBase:
    """What `check_base` found out about the base model. Tensors go by their names in the base.

    It is the same on every rank, but for the fields from `watch` on.
    """

    # What each adapter's file says about the base.
    record: BaseRecord
    # Tensors that loading the base does not give, and that go into the adapter's file.
    carried: list[str]
    # Why loading the base does not give the live one, whatever the adapter's file holds.
    differences: list[Finding]
    # The weights that an adapter's initialization rewrote, and that adapter.
    rewritten: list[str]
    rewritten_by: str | None
    # Those of `carried` that a training run would write into a base of its own, and whether it is to do so.
    in_lieu: list[str]
    needs_own_base: bool
    rounded_to: torch.dtype | None
    # Its factors as they were then, by their keys in the file. Empty if loading repeats the rewriting.
    initial: dict[str, LazyTensor] = field(default_factory=dict)
    watch: BaseWatch = field(default_factory=BaseWatch)
    # On the leader, where the base's files have each tensor that loading takes as it is.
    in_files: dict[str, StoredTensor] = field(default_factory=dict)
    # What a new process builds from each config that was saved, which takes too long for every save.
    rebuilt: dict[str, Any] = field(default_factory=dict)
    config_caveats: dict[tuple[str, str], list[Finding]] = field(default_factory=dict)
