"""TRL's trainers that compare the model with a reference, such as DPO, KTO, GRPO and RLOO.

They take the adapter that they are given for the reference. A script that resumes may have loaded that from
the checkpoint, and then the reference would be the half-trained model.
"""

from __future__ import annotations

import math
import re
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from safetensors.numpy import load_file, save

from hf_safe_save.checkpointing.store.part import Checkpoint, Part
from hf_safe_save.findings import Code, warning
from hf_safe_save.formats.trainer_state import read_trainer_state
from hf_safe_save.integrations.transformers import patching
from hf_safe_save.integrations.transformers.run import Framework, TrainerRun
from hf_safe_save.storage import layout

_ADAPTER, _FILE = "ref", "reference_scores.safetensors"
_SCORES = re.compile(r"ref(erence)?_(\w+_)?logps")
# By dataset, the digest of its tokens.
_DIGESTS: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()


class TrlWithReference(Framework):
    def matches(self, trainer: Any) -> bool:
        return hasattr(trainer, "ref_model") and patching.derives_from(trainer, "trl")

    def parts(self, run: TrainerRun) -> list[Part]:
        return [_ReferenceScores(run.trainer)] if any(_scored(run.trainer)) else []

    def before_resume(self, run: TrainerRun, checkpoint: Path) -> None:
        trainer, model = run.trainer, run.targets[0].root.model if run.targets else None
        has_adapter = _ADAPTER in getattr(model, "peft_config", ())
        if (
            model is not None
            and has_adapter
            and layout.weights_in(checkpoint)
            and not (checkpoint / _ADAPTER).exists()
        ):
            # The interrupted run compared with the base model.
            model.delete_adapter(_ADAPTER)
        lost = []
        if not _restore_scores(trainer, checkpoint) and has_adapter:
            lost.append(
                "The checkpoint lacks the reference's scores for this data, so they are those of the adapter "
                "that the script loaded"
            )
        batches = math.prod(
            getattr(run.args, n, None) or 1 for n in ("steps_per_generation", "num_iterations")
        )
        step = read_trainer_state(checkpoint).get("global_step", 0)
        if step * run.args.gradient_accumulation_steps % batches:
            lost.append("The rollouts that this step was using are not saved, so new ones are generated")
        if getattr(run.args, "use_vllm", False):
            lost.append("vLLM's random state is not saved, so it generates other rollouts")
        if getattr(run.args, "sync_ref_model", False):
            lost.append("The reference model that follows the trained one is not saved, so it begins again")
        if lost:
            run.warn_once(warning(Code.RESUME_INEXACT, f"{'. '.join(lost)}.", file=checkpoint))


class _ReferenceScores(Part):
    """The columns that `precompute_ref_log_probs` has added to the data. `before_resume` puts them back."""

    name, files = "reference", (_FILE,)

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer

    def write(self, checkpoint: Checkpoint) -> None:
        if checkpoint.writes:
            scores = {
                f"{_digest(dataset)}/{column}": np.ascontiguousarray(dataset.with_format("numpy")[column][:])
                for _, dataset, columns in _scored(self._trainer)
                for column in columns
            }
            (checkpoint.folder / _FILE).write_bytes(save(scores, {"format_version": "1"}))


def _scored(trainer: Any) -> Iterator[tuple[tuple[Any, str], Any, list[str]]]:
    """Each dataset that has such columns: the mapping and key that hold it, itself, and their names."""
    places = [(vars(trainer), "train_dataset"), (vars(trainer), "eval_dataset")]
    if isinstance(several := getattr(trainer, "eval_dataset", None), dict):
        places += [(several, name) for name in several]
    for holder, key in places if getattr(trainer.args, "precompute_ref_log_probs", False) else ():
        is_table = patching.derives_from(dataset := holder.get(key), "datasets", "Dataset")
        if columns := list(filter(_SCORES.fullmatch, dataset.column_names)) if is_table else []:
            yield (holder, key), dataset, columns


def _restore_scores(trainer: Any, checkpoint: Path) -> bool:
    """False if any dataset's are not in the checkpoint."""
    saved = load_file(checkpoint / _FILE) if (checkpoint / _FILE).is_file() else {}
    is_complete = True
    for (holder, key), dataset, columns in list(_scored(trainer)):
        scores = {column: saved.get(f"{_digest(dataset)}/{column}") for column in columns}
        is_complete &= all(values is not None for values in scores.values())
        for column, values in scores.items():
            if values is not None:
                dataset = holder[key] = dataset.remove_columns(column).add_column(column, values)
    return is_complete


def _digest(dataset: Any) -> str:
    """Of all its columns of tokens, so that scores never go with other rows."""
    if dataset not in _DIGESTS:
        digests = {name: xxhash.xxh3_64() for name in sorted(dataset.column_names) if name.endswith("_ids")}
        for table in dataset.select_columns(list(digests)).with_format("arrow").iter(1000):
            for name, digest in digests.items():
                rows = table[name].combine_chunks()
                for numbers in (rows.value_lengths(), rows.flatten()):
                    digest.update(numbers.to_numpy(zero_copy_only=False).astype(np.int64).tobytes())
        _DIGESTS[dataset] = "-".join(digest.hexdigest() for digest in digests.values())
    return _DIGESTS[dataset]
