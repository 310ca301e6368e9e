"""Checks whether the live frozen base is what a new process gets from the base that the adapter names.

1. Every rank samples its own part of the base (`live_base`).
2. The leader compares the samples with what loading would give (`stored_base`, `base_comparison`).
3. Every rank compares its own part of the embeddings in full.
4. The leader decides about each difference: the adapter's initialization explains it (`rewriting`), the
   tensor is carried in the adapter's file, or the run must write a base of its own.
5. Every rank keeps the outcome as the `KnownBase` in the model's history.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict
from itertools import chain
from typing import Any, TypedDict

import torch

from hf_safe_save.adapter.base_comparison import Comparison, is_embedding_edited
from hf_safe_save.adapter.description import config_changes, stored_config
from hf_safe_save.adapter.history import BaseWatch, History, KnownBase
from hf_safe_save.adapter.live_base import join_parts, sample_base
from hf_safe_save.adapter.model_changes import Resumed, base_changes
from hf_safe_save.adapter.restore import put_right
from hf_safe_save.adapter.rewriting import (
    AdapterAge,
    Rewriting,
    find_rewriting,
    lora_layers,
    rewrites_when_loaded,
)
from hf_safe_save.adapter.snapshot import Snapshot, take_snapshot
from hf_safe_save.adapter.stored_base import heads_that_loading_needs, is_reshaped_by_config, rebuild_key
from hf_safe_save.adapter.view import ModelView
from hf_safe_save.base.keys import read_stored
from hf_safe_save.base.settings import computing_settings
from hf_safe_save.distributed.coordinator import Coordinator
from hf_safe_save.distributed.host_memory import TORCH_TYPES, HostTensor, dtype_name
from hf_safe_save.errors import fail
from hf_safe_save.findings import Code, Finding, note, warning
from hf_safe_save.formats.digests import BaseRecord
from hf_safe_save.formats.fingerprint import Sample, fingerprint_of, in_fixed_shuffle
from hf_safe_save.formats.tensors import LazyTensor

# More than this did not come in with an adapter.
_CARRIED_BYTES = 256 << 20


def forget_unless_shared(coordinator: Coordinator, history: History) -> None:
    """Drops the outcome of an earlier check unless all ranks have one, as a rank that saved alone may.

    Every rank calls this before it makes the view for `check_base`.
    """
    if not coordinator.decide(lambda: history.base is not None, all) and history.base is not None:
        history.base, history.rewriting_saved = None, set()
        history.plans.clear()


def check_base(
    coordinator: Coordinator,
    view: ModelView,
    snapshot: Snapshot,
    resumed: Resumed | None = None,
    *,
    is_before_training: bool = False,
    may_write_base: bool = False,
    first_factors: Mapping[str, LazyTensor] | None = None,
) -> list[Finding]:
    """Checks the base and keeps the outcome. Every rank calls this, and makes a new view afterwards.

    The leader's `snapshot` must hold the adapters. `first_factors` are a LoRA's initial ones, if the caller
    has them. `may_write_base` says that the caller will write the base if the outcome asks for that.
    Returns what no file records: that nothing was compared, or how a resumed run's base changed.
    """
    earlier = view.history.base
    initial = dict(resumed.initial if resumed else earlier.initial if earlier else first_factors or {})
    age = AdapterAge.NEW if is_before_training and earlier is None else AdapterAge.UNKNOWN
    own_parts: dict[str, str]
    watch: BaseWatch
    judge: _Judge

    def sample() -> dict[str, str]:
        nonlocal own_parts, watch
        own_parts, watch = sample_base(view, coordinator)
        # An unsharded base's samples may be more than the store takes in one message.
        return {} if coordinator.leads else own_parts

    def compare(parts: list[dict[str, str]]) -> dict[str, list[Any]]:
        nonlocal judge
        judge = _Judge(view, snapshot, [own_parts, *parts], resumed, initial)
        return judge.comparison.embeddings()

    embeddings = coordinator.decide(sample, compare)
    verdict = coordinator.decide(
        lambda: [name for name, at in embeddings.items() if is_embedding_edited(view, coordinator, name, at)],
        lambda edited: judge.verdict(chain(*edited), AdapterAge.RESUMED if resumed else age, may_write_base),
    )
    known = KnownBase(
        BaseRecord(**verdict["record"]),
        verdict["carried"],
        [Finding.from_dict(fields) for fields in verdict["differences"]],
        verdict["rewritten"],
        verdict["rewritten_by"],
        verdict["in_lieu"],
        verdict["needs_own_base"],
        TORCH_TYPES.get(verdict["rounded_to"] or ""),
        watch=watch,
    )
    if known.rewritten_by is not None and known.record.repeated_init is None:
        # Where a node cannot see the checkpoint, it has none, and does not write.
        known.initial = initial if verdict["knew_initial"] else _initial_factors(coordinator, view, known)
    for name in verdict["outdated"]:
        # One at a time: together they are as large as the base.
        live = view.plan.base[name].live
        put_right(coordinator, view, [live], {live: judge.rewritten_again(name)} if coordinator.leads else {})
    if verdict["outdated"]:
        known.watch = coordinator.agree(lambda: sample_base(view, coordinator)[1])
    if coordinator.leads:
        known.rebuilt[rebuild_key(view, judge.adapter)] = judge.comparison.rebuilt
        known.in_files = judge.comparison.in_files
    if known.carried != (earlier.carried if earlier else []):
        view.history.plans.clear()
    for name in known.carried:
        known.watch.first.pop(name, None)
    known.watch.changed = earlier.watch.changed if earlier else set()
    view.history.base, view.history.rewriting_saved = known, set(verdict["rewriting_saved"])
    return [Finding.from_dict(fields) for fields in verdict["notices"]]


def _initial_factors(coordinator: Coordinator, view: ModelView, known: KnownBase) -> dict[str, LazyTensor]:
    """The live factors of the rewritten layers. Every rank keeps a copy, as any may be asked to write."""
    assert known.rewritten_by is not None
    state = take_snapshot(coordinator, view, [known.rewritten_by], True).states[known.rewritten_by]
    values, layers = (state.unconverted or state).tensors, lora_layers(view, known.rewritten_by)
    keys = (key for name in known.rewritten for key in (layers[name].a, layers[name].b))
    return {key: values[key].copy().lazy() for key in keys}


class _Verdict(TypedDict):
    """What the leader sends to every rank: the shared fields of `KnownBase` as JSON, and four more."""

    record: dict[str, Any]
    carried: list[str]
    differences: list[dict[str, Any]]
    rewritten: list[str]
    rewritten_by: str | None
    in_lieu: list[str]
    needs_own_base: bool
    rounded_to: str | None
    knew_initial: bool
    # The weights that a resume must rewrite as the interrupted run did.
    outdated: list[str]
    rewriting_saved: list[str]
    notices: list[dict[str, Any]]


class _Judge:
    """The leader's side of the check.

    `parts` has each rank's encoded samples, and `initial` the adapter's first factors, if they are known.
    """

    def __init__(
        self,
        view: ModelView,
        snapshot: Snapshot,
        parts: list[dict[str, str]],
        resumed: Resumed | None,
        initial: dict[str, LazyTensor],
    ) -> None:
        self._view, self._snapshot, self._resumed = view, snapshot, resumed
        self._rewriting: Rewriting | None = None
        self._earlier = earlier = view.history.base
        self._carried_before = set(earlier.carried).difference(earlier.in_lieu) if earlier else set()
        self._initial = {key: HostTensor.read(piece).tensor() for key, piece in initial.items()}
        samples = {
            name: join_parts(view.plan.kinds[tensor.live][0], found)
            for name, tensor in view.plan.base.items()
            if (found := [part[name] for part in parts if name in part])
        }
        # The adapter whose config names the base.
        self.adapter = next(
            name for name in (*view.active_adapters(), *snapshot.adapters) if name in snapshot.adapters
        )
        self.comparison = Comparison(view, self.adapter, samples)

    def verdict(self, edited: Iterable[str], age: AdapterAge, may_write_base: bool) -> _Verdict:
        """`edited` are the embeddings in which some rank found another value."""
        view, comparison = self._view, self.comparison
        comparison.finish(edited)
        if may_write_base:
            self._require_describable()
        rewriters = [a for a in self._snapshot.adapters if rewrites_when_loaded(view.plan.adapters[a].config)]
        outdated = self._explain(age, rewriters)
        rewriting, carried = self._rewriting, self._carried()
        differing = comparison.differing - comparison.misfits - carried
        needs_own_base = may_write_base and self._needs_own_base(differing)
        in_lieu = set() if needs_own_base else self._in_lieu_of_a_base(differing)
        samples = self._as_loaded(carried | in_lieu)
        record = self._record(samples, sorted(differing))
        notices = list(self._notices(record, samples, carried, sorted(differing)))
        # Another base is left as it is.
        is_same_base = all(notice.code is not Code.MODEL_CHANGED for notice in notices)
        is_explained = rewriting is not None and bool(rewriting.explained)
        rounded_to = comparison.rounded_to()
        return _Verdict(
            record=asdict(record),
            carried=sorted(carried | in_lieu),
            differences=[finding.to_dict() for finding in self._differences(sorted(differing - in_lieu))],
            rewritten=rewriting.explained if rewriting else [],
            rewritten_by=rewriting.adapter if rewriting and is_explained else None,
            in_lieu=sorted(in_lieu),
            needs_own_base=needs_own_base,
            rounded_to=dtype_name(rounded_to) if rounded_to else None,
            knew_initial=bool(self._initial),
            outdated=outdated if is_same_base else [],
            rewriting_saved=[a for a in rewriters if self._has_rewritten_saved(a, carried | in_lieu)],
            notices=[finding.to_dict() for finding in notices],
        )

    def rewritten_again(self, name: str) -> torch.Tensor:
        """An outdated weight as the interrupted run's initialization left it."""
        weight = read_stored(self.comparison.in_files[name])
        if self._rewriting is None:
            return weight
        plan, moved = self._view.plan, self._rewriting.layers[name].product(self._initial)
        return weight.to(plan.kinds[plan.base[name].live][1]).float() - moved.reshape(weight.shape)

    def _require_describable(self) -> None:
        if misfits := self.comparison.silent_misfits():
            message = (
                f"{len(misfits)} tensors of the base were removed, reshaped or untied, and its config does "
                "not say so. No saved folder could give this model back. Make model.config describe the "
                "change, as with num_hidden_layers or tie_word_embeddings. If you will make it again "
                "wherever you load the adapter, pass save_trained_base_weights=False."
            )
            raise fail(Code.BASE_DIFFERS, message, tensors=misfits[:256])

    def _explain(self, age: AdapterAge, rewriters: list[str]) -> list[str]:
        """Takes out of the differing tensors what an initialization explains. Gives the outdated ones."""
        view, comparison = self._view, self.comparison
        rewritable = {n for a in rewriters for n in lora_layers(view, a) if comparison.is_frozen(n)}
        if view.history.own_base:
            # It has the weights as they were rewritten, which a resumed script may have done otherwise.
            outdated = (
                rewritable & comparison.differing & comparison.in_files.keys() if self._resumed else set()
            )
            comparison.differing -= outdated
            comparison.live.update({name: comparison.stored[name] for name in outdated})
            return sorted(outdated)
        found = next(
            filter(None, (self._rewriting_by(adapter, age) for adapter in self._snapshot.adapters)), None
        )
        if found is None:
            return []
        # Each adapter must load by itself, and one's file cannot make up for another's initialization.
        is_shared = len(view.plan.adapters) > 1 and not self._resumed and not comparison.obstacle
        if is_shared and view.contents.save_trained_base_weights and not comparison.is_quantized:
            comparison.differing |= rewritable | set(found.explained)
            return []
        self._rewriting = found
        comparison.differing = (comparison.differing | found.affected) - set(found.explained)
        return found.outdated

    def _has_rewritten_saved(self, adapter: str, carried: set[str]) -> bool:
        """Whether all weights that the adapter's initialization rewrote are saved as they now are."""
        layers = lora_layers(self._view, adapter)
        is_in_file = bool(layers) and all(n in carried or not self.comparison.is_frozen(n) for n in layers)
        return bool(self._view.history.own_base) or (
            is_in_file and self._view.contents.save_trained_base_weights
        )

    def _rewriting_by(self, adapter: str, age: AdapterAge) -> Rewriting | None:
        state = self._snapshot.states[adapter]
        values = (state.unconverted or state).tensors
        return find_rewriting(self.comparison, adapter, age, self._initial, lambda key: values[key].tensor())

    def _carried(self) -> set[str]:
        """The tensors that go into the adapter's file because loading the base does not give them."""
        view, comparison, tensors = self._view, self.comparison, self._view.plan.base
        differing = comparison.differing - comparison.misfits
        carried = {
            n
            for n in differing
            if tensors[n].is_embedding or not view.plan.slots[tensors[n].live].is_parameter
        }
        carried |= comparison.drawn | heads_that_loading_needs(view, self.adapter, comparison.rebuilt)
        carried |= tensors.keys() & self._carried_before
        others = differing - carried
        is_first_look = self._resumed is None and (self._earlier is None or bool(self._earlier.in_lieu))
        is_small = sum(view.plan.size_of(tensors[name].live) for name in others) <= _CARRIED_BYTES
        # PEFT keeps no record of what an adapter's file brought with it, so that is inferred.
        if others and is_first_look and is_small and self._has_trained():
            carried |= others
        return carried

    def _has_trained(self) -> bool:
        """A new layer changes nothing, so one of its tensors is all zeros or all ones."""
        if self._rewriting:
            return self._rewriting.has_trained
        view, is_new = self._view, dict[str, bool]()
        plan = view.plan.adapters[self.adapter]
        inits = plan.config.get("init_lora_weights"), plan.config.get("init_weights")
        if False in inits or rewrites_when_loaded(plan.config):
            return False
        for name in plan.needs:
            if view.plan.adapter_of.get(name) == self.adapter and ".modules_to_save." not in name:
                layer = name.rpartition(f".{self.adapter}")[0].rpartition(".")[0]
                values = self._snapshot.tensors[name].tensor().reshape(-1)
                is_new[layer] = is_new.get(layer, False) or bool((values == values[:1]).all())
        return not all(is_new.values())

    def _needs_own_base(self, differing: set[str]) -> bool:
        """Whether the base was changed, and can be written as an ordinary model."""
        view, comparison = self._view, self.comparison
        if comparison.rebuilt is None or comparison.obstacle or view.merged_adapters():
            return False
        if comparison.is_quantized or comparison.misfits or view.plan.made_by_hooks:
            return False
        return bool(differing) or is_reshaped_by_config(view, self.adapter, comparison.rebuilt)

    def _in_lieu_of_a_base(self, differing: set[str]) -> set[str]:
        """Where no base is written, the adapter's file takes the tensors that differ, or that well may."""
        if not self._view.contents.save_trained_base_weights:
            return set()
        savable = {name for name in differing if not self._view.plan.base[name].is_quantized}
        return savable | self.comparison.uncompared_like(savable)

    def _as_loaded(self, carried: set[str]) -> dict[str, Sample]:
        """The frozen base before any quantizing or rewriting, for the fingerprint."""
        view, comparison, rewriting = self._view, self.comparison, self._rewriting
        rewritten = set(rewriting.explained if rewriting else ())
        if rewriting and not rewriting.repeated_init:
            # Without the stored weight it cannot be rewritten again, so a resume must find the same one.
            rewritten &= comparison.stored.keys()
        saved = {name for adapter in view.plan.adapters.values() for name in adapter.sources.values()}
        samples, origins = {}, comparison.rebuilt.origins if comparison.rebuilt else {}
        for name, tensor in view.plan.base.items():
            source = comparison.stored if tensor.is_quantized or name in rewritten else comparison.live
            is_own = tensor.live in saved or name in carried or not comparison.is_frozen(name)
            # `verify` could not find in the file what transformers converts, or PEFT moves to another layer.
            is_converted = name in comparison.stored and name not in comparison.in_files
            is_elsewhere = is_converted or name not in origins.get(name, [name])
            if name in source and view.plan.slots[tensor.live].is_parameter and not (is_own or is_elsewhere):
                samples[name] = source[name]
        return samples

    def _record(self, samples: dict[str, Sample], differing: list[str]) -> BaseRecord:
        view, own = self._view, self._view.history.own_base
        # What sets this base apart from the one that was loaded is what a resume must find again.
        records = (self._earlier and self._earlier.record, self._resumed and self._resumed.base)
        telling = [
            *differing[:16],
            *(name for known in records if own and known for name in known.fingerprint),
        ]
        fingerprint = fingerprint_of(samples)
        others = [name for name in dict.fromkeys(telling) if name in samples and name not in fingerprint]
        # By these, a base that another tool has merged this adapter into is told from the original.
        adapted = in_fixed_shuffle(name for name in view.plan.adapted_weights if name in samples)[:4]
        settings = {}
        if self.comparison.rebuilt:
            stored = stored_config(view, self.adapter)
            changes = computing_settings(config_changes(view, self.adapter)[0])
            settings = computing_settings(stored.in_file if stored else {}) | changes
        return BaseRecord(
            fingerprint | fingerprint_of({name: samples[name] for name in (*others[:16], *adapted)}),
            self.comparison.dtype(),
            self._rewriting.repeated_init if self._rewriting else None,
            settings=settings,
            own_folder=own.name if own else None,
        )

    def _differences(self, differing: list[str]) -> Iterator[Finding]:
        misfits, name = sorted(self.comparison.misfits), self.comparison.base_name or "it"
        counted = {"have other values": differing, "were added, removed, reshaped or untied": misfits}
        if causes := [f"{len(names)} tensors {text}" for text, names in counted.items() if names]:
            message = (
                f"The live base model is not what loading {name} gives: "
                f"{'; '.join(causes)}. On that base the adapter is another model. Save the changed base with "
                "its save_pretrained() before adding the adapter and load it from there, or make the same "
                "change wherever the adapter is loaded."
            )
            yield warning(Code.BASE_DIFFERS, message, tensors=[*differing, *misfits][:256])

    def _notices(
        self, record: BaseRecord, samples: dict[str, Sample], carried: set[str], differing: list[str]
    ) -> Iterator[Finding]:
        view = self._view
        if self.comparison.obstacle and view.history.base is None:
            message = (
                "The live base model was not compared with the one that the adapter names, as "
                f"{self.comparison.obstacle}."
            )
            yield note(Code.BASE_UNKNOWN, message)
        if self._resumed is not None:
            aliases = {alias: samples[name] for name in samples for alias in view.plan.base[name].names}
            lost = [
                n
                for n in self.comparison.drawn & carried
                if n not in self._carried_before and not view.plan.base[n].is_embedding
            ]
            name = view.plan.adapters[self.adapter].config.get("base_model_name_or_path")
            # Without the stored config, every field is in the difference.
            is_known = self.comparison.rebuilt and stored_config(view, self.adapter)
            edited = config_changes(view, self.adapter)[0] if is_known else self._resumed.edited or ()
            yield from base_changes(self._resumed, name, record, aliases, sorted(lost), differing, edited)
