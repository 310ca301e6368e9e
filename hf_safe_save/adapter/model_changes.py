"""Whether the model that resumes a run is the one that the checkpoint was saved from.

The checkpoint's digests record its base and its adapters' configs. Nothing here involves other ranks.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from hf_safe_save.adapter.state import initial_factors_in, record_of
from hf_safe_save.adapter.view import ModelView
from hf_safe_save.adapter.warnings import CHANGED_IN_TRAINING
from hf_safe_save.base.finding import own_base_near
from hf_safe_save.checks import methods
from hf_safe_save.checks.adapter_config import AdapterConfig, reordered_fields
from hf_safe_save.findings import Code, Finding, error, warning
from hf_safe_save.formats.bounded_json import read_object
from hf_safe_save.formats.digests import SELECTING, BaseRecord, DigestRecord, arithmetic_fields
from hf_safe_save.formats.fingerprint import Sample, mismatches
from hf_safe_save.formats.tensors import TO_TORCH, LazyTensor
from hf_safe_save.recovery.conversion import rank_axis
from hf_safe_save.storage import names
from hf_safe_save.storage.layout import weights_in

# Fields that begin so say how an adapter starts or trains, and not what given weights compute.
_NOT_COMPUTING = (
    *("init_lora", "init_weights", "init_ia3", "prompt_tuning_init", "tokenizer_", "megatron_"),
    *("loftq_config", "eva_config", "corda_config", "lora_ga_config"),
)
_ADALORA_SCHEDULE = frozenset(
    {"beta1", "beta2", "deltaT", "orth_reg_weight", "rank_pattern", "tfinal", "tinit", "total_step"}
)
_NO_WAY_ON = (
    "The checkpoint does not fit it. Restore the old setting, or start a new run in another output_dir."
)
_ADVICE = (
    "This would not be the run that was interrupted. Restore the old setting, use a new output_dir, or pass "
    'on_changed_model="warn" to SafeAdapterSave.'
)


class Resumed(NamedTuple):
    """What a checkpoint knows about the base that it was trained on."""

    folder: Path | None = None
    base: BaseRecord | None = None
    # The adapter's first factors, if its initialization rewrote the base in a way that loading does not.
    initial: Mapping[str, LazyTensor] = {}
    # Frozen tensors that had changed in training and were not saved, and whether rounding had changed any.
    changed: tuple[str, ...] = ()
    has_drifted: bool = False
    # The paths of the fields that the script had changed in the base's config. None if that is not recorded.
    edited: frozenset[str] | None = None
    # The base that the run wrote for itself, if there is one and it is still there.
    own_base: Path | None = None


def _record_in(folder: Path) -> DigestRecord | None:
    """None for an adapter that was saved without us, or before the base and the config's order were kept."""
    record = record_of(weights) if (weights := weights_in(folder)) else None
    return record if record and record.version > 1 else None


def resumed_in(folders: list[Path]) -> Resumed:
    """Reads what `check_base` needs for a resume. `folders` are those of one model's saved adapters."""
    found = [(folder, record) for folder in folders if (record := _record_in(folder))]
    if not found:
        return Resumed()
    folder, record = max(found, key=lambda e: bool(e[1].base.initial_adapter or e[1].base.converted_from))
    named = read_object(folder / names.CONFIG).get("base_model_name_or_path")
    elsewhere = Path(str(named)) if record.base.own_folder else None
    return Resumed(
        folder,
        record.base,
        initial_factors_in(weights_in(folder) or folder, record),
        next((caveat.tensors for caveat in record.caveats if caveat.message == CHANGED_IN_TRAINING), ()),
        any(caveat.code is Code.ROUNDING for caveat in record.caveats),
        frozenset(record.model.config) if record.model else None,
        own_base_near(folder, record) or (elsewhere and own_base_near(elsewhere.parent, record)),
    )


def config_changes(view: ModelView, adapter: str, folder: Path) -> Iterator[Finding]:
    """An error if the live adapter computes something else, or has other layers, than the one in `folder`."""
    record, plan = _record_in(folder), view.plan.adapters[adapter]
    if record is None:
        return
    old, new = record.config | (record.base.converted_from or {}), arithmetic_fields(plan.config)
    # The script may build the adapter as it first did, or load it with the alphas that were saved.
    if record.rescaled_from.items() <= new.items():
        old |= record.rescaled_from
    prefix = AdapterConfig(new).prefix
    saved = {
        t.name: t.shape for t in record.tensors if t.name in plan.sources or methods.split(t.name, prefix)
    }
    if record.base.converted_from:
        if new.get("r") == record.config["r"]:
            message = (
                f"The adapter {adapter!r} has the rank of the checkpoint's file, which is converted for the "
                f"original base. Training had r={old['r']}, and the optimizer's state is for that. To "
                "resume, build the adapter as the first run did, and do not load it from the checkpoint "
                "yourself."
            )
            yield error(Code.MODEL_CHANGED, message, file=folder)
            return
        saved = {
            k: tuple(n // 2 if i == rank_axis(k) else n for i, n in enumerate(s)) for k, s in saved.items()
        }
    own = {
        key: plan.expected[key].shape for key, name in plan.sources.items() if name in view.plan.adapter_of
    }
    others = [key for key in own if saved.get(key) != own[key]] + [
        key for key in saved if key not in plan.expected
    ]
    dropped = {t.name for t in record.tensors}.difference(plan.expected, record.base_tensors)
    reordered = reordered_fields(old, new, own)
    changes = [
        f"{key} was {old[key]!r:.200} and is now {new[key]!r:.200}"
        for key in new
        # A field that only one side has came or went with a release of PEFT.
        if key in old and _computes(key, new) and (others or dropped or key not in SELECTING)
        if old[key] != new[key] or key in reordered
    ]
    if changes:
        message = f"The adapter {adapter!r} has another config than the checkpoint's: {'; '.join(changes)}."
        yield error(
            Code.MODEL_CHANGED, f"{message} {_NO_WAY_ON if others or dropped else _ADVICE}", file=folder
        )
    elif others and not plan.is_computed and new["peft_type"] != "ADALORA":
        message = (
            f"The base model {_old_and_new(folder, plan.config.get('base_model_name_or_path'))}, and the "
            f"same config builds other layers on it than the checkpoint has. {_NO_WAY_ON}"
        )
        yield error(Code.MODEL_CHANGED, message, file=folder, tensors=others)


def base_changes(
    resumed: Resumed,
    name: object,
    now: BaseRecord,
    samples: Mapping[str, Sample],
    drawn: list[str],
    differing: list[str],
    edited: Collection[str],
) -> Iterator[Finding]:
    """How the live base, with its `name`, record and `samples`, differs from the checkpoint's.

    `drawn` are the tensors that loading drew at random and the checkpoint lacks, and `differing` those that
    are not the stored base's. `edited` are the paths of the fields that the script has changed in its config.
    """
    if drawn:
        message = (
            f"Loading the base drew {len(drawn)} frozen tensors at random, and the checkpoint lacks them. "
            "They are the interrupted run's only if the seed was the same then."
        )
        yield warning(Code.RESUME_INEXACT, message, tensors=drawn)
    if resumed.folder is None or resumed.base is None:
        return
    old = resumed.base
    if changed := mismatches(old.fingerprint, samples):
        which = _old_and_new(resumed.folder, name)
        message = (
            f"The base model {which}, and {len(changed)} of {len(old.fingerprint)} sampled tensors have "
            f"other values than when the checkpoint was saved. {_ADVICE}"
        )
        yield error(Code.MODEL_CHANGED, message, file=resumed.folder, tensors=changed)
    elif differing and resumed.own_base:
        message = f"{len(differing)} tensors of the base are not those in {resumed.own_base}. {_ADVICE}"
        yield error(Code.MODEL_CHANGED, message, file=resumed.folder, tensors=differing)
    elif resumed.changed or resumed.has_drifted:
        message = "The base had changed in training, and unless the script restores that, the change is lost."
        yield warning(Code.RESUME_INEXACT, message, file=resumed.folder, tensors=resumed.changed)
    # A field that only one side has counts if a script added it, and not if a base was saved in other words.
    added = resumed.edited.symmetric_difference(edited) if resumed.edited is not None and old.settings else ()
    keys = old.settings.keys() & now.settings.keys()
    keys |= {key for key in old.settings.keys() ^ now.settings.keys() if key.startswith(tuple(added))}
    if others := sorted(key for key in keys if old.settings.get(key) != now.settings.get(key)):
        was, is_now = (defaultdict(lambda: "not set", settings) for settings in (old.settings, now.settings))
        told = "; ".join(f"{key} was {was[key]} and is now {is_now[key]}" for key in others)
        message = (
            f"The base model {_old_and_new(resumed.folder, name)}, with another config: {told}. {_ADVICE}"
        )
        yield error(Code.MODEL_CHANGED, message, file=resumed.folder)
    if old.dtype and old.repeated_init != now.repeated_init and not old.own_folder:
        message = (
            f"The init_lora_weights that rewrites the base was {old.repeated_init!r} and is now "
            f"{now.repeated_init!r}. {_ADVICE}"
        )
        yield error(Code.MODEL_CHANGED, message, file=resumed.folder)
    if old.dtype and old.dtype != now.dtype:
        message = (
            f"The base model's dtype was {_spelled(old.dtype)} and is now {_spelled(now.dtype)}, so the run "
            "goes on with other rounding."
        )
        yield warning(Code.RESUME_INEXACT, message, file=resumed.folder)


def _old_and_new(folder: Path, name: object) -> str:
    was = read_object(folder / names.CONFIG).get("base_model_name_or_path")
    return f"was {was} and is now {name}" if was != name else f"is still called {name}"


def _spelled(dtype: str | None) -> str | None:
    return TO_TORCH.get(dtype or "", dtype)


def _computes(key: str, config: Mapping[str, Any]) -> bool:
    is_schedule = config.get("peft_type") == "ADALORA" and key in _ADALORA_SCHEDULE
    return not (is_schedule or key.startswith(_NOT_COMPUTING))
