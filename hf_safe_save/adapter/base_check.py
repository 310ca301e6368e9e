"""Checks whether the live frozen base is what a new process gets from the base that the adapter names.

1. Every rank samples its own part of the base (`live_base`).
2. The leader compares the samples with what loading would give (`stored_base`, `base_comparison`).
3. Every rank compares its own part of the embeddings in full.
4. The leader decides about each difference: the adapter's initialization explains it, the tensor is carried
   in the adapter's file, or the user is warned.
5. Every rank keeps the outcome as the `KnownBase` in the model's history.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, replace
from itertools import chain
from typing import Any, TypedDict

import torch

from hf_safe_save.adapter.base_comparison import (
    AdapterAge,
    Comparison,
    Rewriting,
    find_rewriting,
    is_embedding_edited,
    lora_layers,
)
from hf_safe_save.adapter.history import BaseWatch, History, KnownBase
from hf_safe_save.adapter.live_base import join_parts, sample_base
from hf_safe_save.adapter.model_changes import Resumed, base_changes
from hf_safe_save.adapter.restore import put_right
from hf_safe_save.adapter.snapshot import Snapshot, take_snapshot
from hf_safe_save.adapter.stored_base import heads_that_loading_needs, read_stored, rebuild_key
from hf_safe_save.adapter.view import ModelView
from hf_safe_save.distributed.coordinator import Coordinator
from hf_safe_save.distributed.host_memory import HostTensor
from hf_safe_save.findings import Code, Finding, note, warning
from hf_safe_save.formats.digests import BaseRecord
from hf_safe_save.formats.fingerprint import Sample, fingerprint_of
from hf_safe_save.formats.tensors import LazyTensor, adapter_digest, described

# More than this did not come in with an adapter.
_CARRIED_BYTES = 256 << 20


def forget_unless_shared(coordinator: Coordinator, history: History) -> None:
    """Drops the outcome of an earlier check unless all ranks have one, as a rank that saved alone may.

    Every rank calls this before it makes the view for `check_base`.
    """
    if not coordinator.decide(lambda: history.base is not None, all) and history.base is not None:
        history.base = None
        history.plans.clear()


def check_base(
    coordinator: Coordinator,
    view: ModelView,
    snapshot: Snapshot,
    resumed: Resumed | None = None,
    *,
    is_before_training: bool = False,
    first_factors: Mapping[str, LazyTensor] | None = None,
) -> list[Finding]:
    """Checks the base and keeps the outcome. Every rank calls this, and makes a new view afterwards.

    The leader's `snapshot` must hold the adapters. `first_factors` are a LoRA's initial ones, if the caller
    has them. Returns what no file records: that nothing was compared, or how a resumed run's base changed.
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
        lambda edited: judge.verdict(chain(*edited), AdapterAge.RESUMED if resumed else age),
    )
    known = KnownBase(
        BaseRecord(**verdict["record"]),
        verdict["carried"],
        [Finding.from_dict(fields) for fields in verdict["differences"]],
        verdict["rewritten"],
        verdict["rewritten_by"],
        watch=watch,
    )
    if known.rewritten_by is not None and known.record.repeated_init is None:
        # Where a node cannot see the checkpoint, it has none, and does not write.
        known.initial = initial if verdict["knew_initial"] else _initial_factors(coordinator, view, known)
        known.record = replace(known.record, initial_adapter=adapter_digest(described(known.initial)))
    for name in verdict["outdated"]:
        # One at a time: together they are as large as the base.
        live = view.plan.base[name].live
        put_right(coordinator, view, [live], {live: judge.rewritten_again(name)} if coordinator.leads else {})
    if verdict["outdated"]:
        known.watch = coordinator.agree(lambda: sample_base(view, coordinator)[1])
    if coordinator.leads:
        known.rebuilt[rebuild_key(view, judge.adapter)] = judge.comparison.rebuilt
    if known.carried != (earlier.carried if earlier else []):
        view.history.plans.clear()
    for name in known.carried:
        known.watch.first.pop(name, None)
    view.history.base = known
    return [Finding.from_dict(fields) for fields in verdict["notices"]]


def _initial_factors(coordinator: Coordinator, view: ModelView, known: KnownBase) -> dict[str, LazyTensor]:
    """The live factors of the rewritten layers. Every rank keeps a copy, as any may be asked to write."""
    assert known.rewritten_by is not None
    values = take_snapshot(coordinator, view, [known.rewritten_by], True).states[known.rewritten_by].tensors
    layers = lora_layers(view, known.rewritten_by)
    keys = (key for name in known.rewritten for key in (layers[name].a, layers[name].b))
    return {key: values[key].copy().lazy() for key in keys}


class _Verdict(TypedDict):
    """What the leader sends to every rank: the shared fields of `KnownBase` as JSON, and three more."""

    record: dict[str, Any]
    carried: list[str]
    differences: list[dict[str, Any]]
    rewritten: list[str]
    rewritten_by: str | None
    knew_initial: bool
    # The weights that a resume must rewrite as the interrupted run did.
    outdated: list[str]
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
        self._carried_before = view.history.base.carried if view.history.base else []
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

    def verdict(self, edited: Iterable[str], age: AdapterAge) -> _Verdict:
        """`edited` are the embeddings in which some rank found another value."""
        comparison = self.comparison
        comparison.finish(edited)
        rewritings = (self._rewriting_by(adapter, age) for adapter in self._snapshot.adapters)
        rewriting = self._rewriting = next(filter(None, rewritings), None)
        if rewriting:
            comparison.differing = (comparison.differing | rewriting.affected) - set(rewriting.explained)
        carried = self._carried()
        differing = sorted(comparison.differing - comparison.misfits - carried)
        samples = self._as_loaded(carried)
        # What sets this base apart from the stored one is what a resume must find again.
        telling = fingerprint_of({name: samples[name] for name in differing[:16] if name in samples})
        init = rewriting.repeated_init if rewriting else None
        record = BaseRecord(
            fingerprint_of(samples) | telling, comparison.dtype(), init, settings=comparison.live_settings
        )
        notices = list(self._notices(record, samples, carried))
        # Another base is left as it is.
        is_same_base = all(notice.code is not Code.MODEL_CHANGED for notice in notices)
        return _Verdict(
            record=asdict(record),
            carried=sorted(carried),
            differences=[finding.to_dict() for finding in self._differences(differing)],
            rewritten=rewriting.explained if rewriting else [],
            rewritten_by=rewriting.adapter if rewriting and (rewriting.explained or init) else None,
            knew_initial=bool(self._initial),
            outdated=rewriting.outdated if rewriting and is_same_base else [],
            notices=[finding.to_dict() for finding in notices],
        )

    def rewritten_again(self, name: str) -> torch.Tensor:
        """An outdated weight as the interrupted run's initialization left it."""
        assert self._rewriting is not None
        weight = read_stored(self.comparison.in_files[name]).float()
        return weight - self._rewriting.layers[name].product(self._initial).reshape(weight.shape)

    def _rewriting_by(self, adapter: str, age: AdapterAge) -> Rewriting | None:
        values = self._snapshot.states[adapter].tensors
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
        is_first_look = view.history.base is None and self._resumed is None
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
        if False in (plan.config.get("init_lora_weights"), plan.config.get("init_weights")):
            return False
        for name in plan.needs:
            if view.plan.adapter_of.get(name) == self.adapter and ".modules_to_save." not in name:
                layer = name.rpartition(f".{self.adapter}")[0].rpartition(".")[0]
                values = self._snapshot.tensors[name].tensor().reshape(-1)
                is_new[layer] = is_new.get(layer, False) or bool((values == values[:1]).all())
        return not all(is_new.values())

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

    def _differences(self, differing: list[str]) -> Iterator[Finding]:
        misfits, name = sorted(self.comparison.misfits), self.comparison.base_name or "it"
        counted = {"have other values": differing, "were added, removed, reshaped or untied": misfits}
        causes = [f"{len(names)} tensors {text}" for text, names in counted.items() if names]
        if causes := causes + self.comparison.other_settings:
            message = (
                f"The live base model is not what loading {name} gives: "
                f"{'; '.join(causes)}. On that base the adapter is another model. Save the changed base with "
                "its save_pretrained() before adding the adapter and load it from there, or make the same "
                "change wherever the adapter is loaded."
            )
            yield warning(Code.BASE_DIFFERS, message, tensors=[*differing, *misfits][:256])

    def _notices(
        self, record: BaseRecord, samples: dict[str, Sample], carried: set[str]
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
            yield from base_changes(self._resumed, name, record, aliases, sorted(lost))
