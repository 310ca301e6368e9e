"""Refusing a checkpoint that is not of this model or this optimizer, before anything is loaded."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

from hf_safe_save.errors import failure
from hf_safe_save.findings import Code, error
from hf_safe_save.portable.index import Index
from hf_safe_save.portable.optimizers import LiveOptimizer
from hf_safe_save.portable.stepped import Parameters

_ADVICE = (
    "Nothing was loaded. Build the model as the saved run did: base model, adapter config and vocabulary."
)


def require_model_fits(checkpoint: Path, index: Index, parameters: Parameters) -> None:
    """Needs no optimizer, and works before and after the model is sharded."""
    live = {name: parameters.held(name) for name in parameters.names}
    trained = index.stepped()
    misfits = {
        "were trained, and the model does not have them": [name for name in trained if name not in live],
        "are trainable now, and were not then": [
            name for name, held in live.items() if held.trainable and name not in index.parameters
        ],
        "have another shape than they had": [
            f"{name} {list(saved.shape)} -> {list(live[name].shape)}"
            for name, saved in trained.items()
            if name in live and live[name].shape != saved.shape
        ],
    }
    _refuse(checkpoint, "model", misfits, _ADVICE)


def require_optimizer_fits(checkpoint: Path, index: Index, live: LiveOptimizer) -> None:
    advice = "Its state was not loaded. Set the optimizer up as the saved run did."
    if live.family != index.optimizer:
        message = (
            f"The checkpoint has the state of {index.optimizer}, and this run's optimizer is "
            f"{type(live.inner).__name__} ({live.family}). {advice}"
        )
        raise failure(error(Code.CHECKPOINT_MISFIT, message, file=checkpoint))
    stepped, saved = live.groups(), index.stepped()
    # DeepSpeed leaves frozen parameters out of the optimizer, and torch does not.
    trainable = {name for name in {*stepped, *saved} if live.parameters.held(name).trainable}
    misfits = {
        "were in the optimizer, and are not now": [
            name for name in saved if name not in stepped and (name in trainable or saved[name].tensors)
        ],
        "are in the optimizer now, and were not then": [
            name for name in stepped if name not in saved and name in trainable
        ],
    }
    _refuse(checkpoint, "optimizer", misfits, advice)


def _refuse(checkpoint: Path, subject: str, misfits: Mapping[str, list[str]], advice: str) -> None:
    findings = [
        error(
            Code.CHECKPOINT_MISFIT,
            f"The checkpoint does not fit the {subject}: {len(names)} parameters {reason}. {advice}",
            file=checkpoint,
            tensors=names,
        )
        for reason, names in misfits.items()
        if names
    ]
    if findings:
        raise failure(*findings)
