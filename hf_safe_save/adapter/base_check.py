"""Establishes whether the live frozen base is what a new process gets from the base that the adapter names.

Each rank samples its own part, the leader compares the samples with the stored weights, and each rank
compares its own part of the embeddings in full. All ranks keep the outcome as a `KnownBase`.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from hf_safe_save.adapter import live_base
from hf_safe_save.adapter.base_rewriting import (
    Loading,
    LoraLayer,
    effect_of_loading,
    is_moved,
    loading_gives,
    lora_layers,
)
from hf_safe_save.adapter.history import History, KnownBase, Watch
from hf_safe_save.adapter.live_base import differs_beyond_casts
from hf_safe_save.adapter.model_changes import Resumed, base_changes
from hf_safe_save.adapter.rebuilt_model import heads_that_loading_needs, key_of
from hf_safe_save.adapter.restore import put_right
from hf_safe_save.adapter.snapshot import Snapshot, take_snapshot
from hf_safe_save.adapter.state import piece_of, value_in
from hf_safe_save.adapter.stored_base import Comparison, as_tensor
from hf_safe_save.adapter.view import ModelView
from hf_safe_save.distributed.coordinator import Coordinator
from hf_safe_save.findings import Code, Finding, note, warning
from hf_safe_save.formats.digests import BaseRecord
from hf_safe_save.formats.fingerprint import Sample, fingerprint_of, in_fixed_shuffle
from hf_safe_save.formats.tensors import StoredTensor, adapter_digest
from hf_safe_save.recovery.conversion import described
from hf_safe_save.recovery.lazy_tensor import LazyTensor

# Of a base with more tensors, the others are compared by name and shape alone.
_SAMPLED = 4096
_BLOCK_ELEMENTS = 1 << 22


def forget_unless_shared(coordinator: Coordinator, history: History) -> None:
    """Every rank calls this before its View. One that saved alone may know what the others do not."""
    if not coordinator.decide(lambda: history.base is not None, all) and history.base is not None:
        history.base = None
        history.plans.clear()


def check_base(
    coordinator: Coordinator,
    snapshot: Snapshot,
    resumed: Resumed | None = None,
    *,
    is_before_training: bool = False,
    first_factors: Mapping[str, LazyTensor] | None = None,
) -> list[Finding]:
    """Every rank of the meeting calls this, and makes a new View afterwards. The leader must be a writer.

    Gives what the user should hear now and no file records: on a resume, how the base has changed.
    """
    view, watch = snapshot.view, Watch()
    earlier = view.history.base
    initial = dict(resumed.initial if resumed else earlier.initial if earlier else first_factors or {})
    judges: list[Judge] = []

    own: dict[str, str] = {}

    def sample() -> dict[str, str]:
        own.update(_own_samples(view, coordinator, watch))
        # A whole replica's may be more than the store takes in one message.
        return {} if coordinator.leads else own

    def compare(parts: list[dict[str, str]]) -> dict[str, Any]:
        judges.append(
            Judge(snapshot, [own, *parts], resumed, initial, is_before_training and earlier is None)
        )
        return judges[0].embeddings()

    embeddings = coordinator.decide(sample, compare)
    verdict = coordinator.decide(
        lambda: [name for name, where in embeddings.items() if _was_edited(view, coordinator, name, where)],
        lambda edited: judges[0].verdict({name for names in edited for name in names}),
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
        live, values = view.plan.base[name].live, {}
        if coordinator.leads:
            values[live] = judges[0].rewritten_again(name)
        put_right(coordinator, view, [live], values)
    if verdict["outdated"]:
        coordinator.agree(lambda: _own_samples(view, coordinator, watch))
    if judges:
        known.rebuilt[key_of(view, judges[0].adapter)] = judges[0].comparison.rebuilt
    if known.carried != (earlier.carried if earlier else []):
        view.history.plans.clear()
    for name in known.carried:
        watch.first.pop(name, None)
    view.history.base = known
    return [Finding.from_dict(fields) for fields in verdict["notices"]]


def _own_samples(view: ModelView, coordinator: Coordinator, watch: Watch) -> dict[str, str]:
    """Of replicas, only the leader's is read. The watch is left with the parameters that are in memory."""
    watch.first.clear()
    names, encoded = in_fixed_shuffle(view.plan.base)[:_SAMPLED], {}
    in_memory, buffers = {}, set(view.plan.watched_buffers)
    for name in names:
        tensor = view.plan.base[name]
        slot = view.plan.slots[tensor.live]
        if tensor.is_quantized or not (slot.is_parameter or slot.name in buffers):
            continue
        module, held = view.modules[slot.module], view.hold(slot.name)
        share = live_base.share_of(held, coordinator.rank) if coordinator.leader in held.peers else None
        if share is None or held.dtype.is_complex:
            continue
        is_offloaded = getattr(module._parameters.get(slot.attribute), "is_meta", False)
        if slot.is_parameter and not is_offloaded:
            in_memory[name] = held, share
        else:
            encoded[name] = live_base.encode(share, live_base.read_shares({name: (held, share)})[name])
    for name, values in live_base.read_shares(in_memory).items():
        encoded[name] = live_base.encode(in_memory[name][1], values)
        if not view.plan.base[name].is_replaced:
            watch.first[name] = in_memory[name][1], values
    return encoded


def _was_edited(view: ModelView, coordinator: Coordinator, name: str, where: list[Any]) -> bool:
    """Whether this rank's part of an embedding differs from the stored one in any element."""
    held = view.held(view.plan.base[name].live)
    path, start, dtype, strides = where
    stored = StoredTensor(Path(path), start, dtype, held.shape, strides and tuple(strides))
    if (
        coordinator.leader not in held.peers
        or held.strides
        or held.local.is_meta
        or not stored.path.is_file()
    ):
        return False
    region = held.region(held.peers.index(coordinator.rank))
    local = held.local.detach().reshape(region.shape)
    step = max(_BLOCK_ELEMENTS // max(math.prod(region.shape[1:]), 1), 1)
    blocks = (slice(row, min(row + step, len(local))) for row in range(0, len(local), step))
    return any(
        differs_beyond_casts(as_tensor(stored, region.rows(rows).index, region.frame), local[rows])
        for rows in blocks
    )


def _initial_factors(coordinator: Coordinator, view: ModelView, known: KnownBase) -> dict[str, LazyTensor]:
    """Every rank keeps a copy, as any may be asked to write."""
    assert known.rewritten_by is not None
    values = take_snapshot(coordinator, view, [known.rewritten_by], True).images[known.rewritten_by].values
    layers = lora_layers(view, known.rewritten_by)
    keys = (key for name in known.rewritten for key in layers[name][:2])
    return {key: piece_of(values[key]._replace(data=values[key].data.copy())) for key in keys}


# MERGED: Decides, on the leader, what to do about each difference between the live base and the stored one.
# More than this did not come in with an adapter.
_CARRIED_BYTES = 256 << 20


@dataclass
class _Rewriting:
    adapter: str
    layers: dict[str, LoraLayer]
    # The weights that its initialization rewrote, and those of them that a resume must rewrite again.
    weights: list[str]
    outdated: list[str] = field(default_factory=list)
    repeated_init: str | None = None
    has_trained: bool = False


class Judge:
    """`parts` has each rank's encoded samples, and `initial` the adapter's first factors, if known."""

    def __init__(
        self,
        snapshot: Snapshot,
        parts: list[dict[str, str]],
        resumed: Resumed | None,
        initial: dict[str, LazyTensor],
        is_before_training: bool,
    ) -> None:
        view = self._view = snapshot.view
        self._snapshot, self._resumed, self._is_before_training = snapshot, resumed, is_before_training
        self._rewriting: _Rewriting | None = None
        self._carried_before = view.history.base.carried if view.history.base else []
        self._initial = {key: value_in(piece).tensor() for key, piece in initial.items()}
        samples = {
            name: live_base.joined(view.plan.kinds[tensor.live][0], found)
            for name, tensor in view.plan.base.items()
            if (found := [part[name] for part in parts if name in part])
        }
        self.adapter = next(
            name for name in (*view.active_adapters(), *snapshot.adapters) if name in snapshot.adapters
        )
        self.comparison = Comparison(view, self.adapter, samples)

    def embeddings(self) -> dict[str, Any]:
        """Where those lie that must be compared in full."""
        comparison = self.comparison
        return {
            name: [str(stored.path), stored.start, stored.dtype, stored.strides]
            for name, stored in comparison.files.items()
            if (tensor := self._view.plan.base[name]).is_embedding and not tensor.is_quantized
            if comparison.is_frozen(name) and name not in comparison.differing
        }

    def verdict(self, edited: set[str]) -> dict[str, Any]:
        """`edited` are the embeddings in which some rank found another value."""
        view, comparison = self._view, self.comparison
        comparison.differing |= edited
        if view.merged_adapters():
            # This has a warning of its own, and is undone before training goes on.
            comparison.differing.clear()
        # In the file, such a tensor would overwrite the one that loading ties it to.
        comparison.misfits |= {
            n for n in comparison.untied if n in comparison.differing or not comparison.is_frozen(n)
        }
        rewriting = self._rewriting = next(
            filter(None, map(self._rewriting_by, self._snapshot.adapters)), None
        )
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
        return {
            "record": asdict(record),
            "carried": sorted(carried),
            "differences": [finding.to_dict() for finding in self._differences(differing)],
            "rewritten": rewriting.weights if rewriting else [],
            "rewritten_by": rewriting.adapter if rewriting and (rewriting.weights or init) else None,
            "knew_initial": bool(self._initial),
            "outdated": rewriting.outdated if rewriting and is_same_base else [],
            "notices": [finding.to_dict() for finding in notices],
        }

    def rewritten_again(self, name: str) -> torch.Tensor:
        """An outdated weight as the interrupted run's initialization left it."""
        assert self._rewriting is not None
        weight = as_tensor(self.comparison.files[name]).float()
        return weight - self._rewriting.layers[name].product(self._initial).reshape(weight.shape)

    def _rewriting_by(self, adapter: str) -> _Rewriting | None:
        """What the adapter's initialization did to the base. Weights that it explains no longer differ."""
        comparison, fields = self.comparison, self._view.plan.adapters[adapter].config
        layers = {
            n: layer for n, layer in lora_layers(self._view, adapter).items() if comparison.is_frozen(n)
        }
        if not layers:
            return None
        loading = effect_of_loading(fields, next(iter(layers.values())))
        if loading is Loading.KEEPS and not layers.keys() & comparison.differing:
            return None
        values = self._snapshot.images[adapter].values
        factors = self._initial or {
            key: values[key].tensor() for layer in layers.values() for key in layer[:2]
        }
        compared = {name for name in layers if name in comparison.stored and name in comparison.live}
        moved = {
            name
            for name in compared
            if layers[name].a in factors
            if is_moved(comparison.live[name], comparison.stored[name], layers[name].sampled_product(factors))
        }
        if loading is Loading.REPEATS:
            found = _Rewriting(adapter, layers, list(layers), repeated_init=fields["init_lora_weights"])
            # An adapter that has trained no longer adds up. Building it again is slow, so one layer must do.
            if others := (compared - moved) & comparison.files.keys():
                name = min(sorted(others), key=lambda name: comparison.files[name].size)
                found.has_trained = loading_gives(
                    fields, layers[name], as_tensor(comparison.files[name]), comparison.live[name]
                )
                found.weights = found.weights if found.has_trained else sorted(layers.keys() - others)
        else:
            # A resumed script has run the initialization anew, perhaps with other random numbers.
            known = {name for name, layer in layers.items() if layer.a in self._initial}
            outdated = (known - moved) & comparison.files.keys() if self._resumed else set()
            # A small change passes for a move of nothing, and a plain LoRA starts at nothing.
            is_shown = any(factors[layers[name].b].any() for name in moved & comparison.differing)
            if loading is Loading.KEEPS and not is_shown and not outdated:
                return None
            # Where nothing can be compared, a new adapter is trusted to add up, as each is made to.
            if known or moved or (self._is_before_training and self._resumed is None):
                moved |= (known or layers.keys()) - compared
            # Two factors of twice the rank cannot stand in for these.
            is_convertible = not (fields.get("target_parameters") or fields.get("alora_invocation_tokens"))
            found = _Rewriting(
                adapter, layers, sorted(moved | outdated) if is_convertible else [], sorted(outdated)
            )
        if loading is not Loading.KEEPS:
            comparison.differing |= layers.keys()
        comparison.differing -= set(found.weights)
        return found

    def _carried(self) -> set[str]:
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
                values = self._snapshot.live[name].tensor().reshape(-1)
                is_new[layer] = is_new.get(layer, False) or bool((values == values[:1]).all())
        return not all(is_new.values())

    def _as_loaded(self, carried: set[str]) -> dict[str, Sample]:
        """The frozen base before any quantizing or rewriting, for the fingerprint."""
        view, comparison, rewriting = self._view, self.comparison, self._rewriting
        rewritten = set(rewriting.weights if rewriting else ())
        if rewriting and not rewriting.repeated_init:
            # Without the stored weight it cannot be rewritten again, so a resume must find the same one.
            rewritten &= comparison.stored.keys()
        saved = {name for adapter in view.plan.adapters.values() for name in adapter.sources.values()}
        samples, origins = {}, comparison.rebuilt.origins if comparison.rebuilt else {}
        for name, tensor in view.plan.base.items():
            source = comparison.stored if tensor.is_quantized or name in rewritten else comparison.live
            is_own = tensor.live in saved or name in carried or not comparison.is_frozen(name)
            # `verify` could not find in the file what transformers converts, or PEFT moves to another layer.
            is_converted = name in comparison.stored and name not in comparison.files
            is_elsewhere = is_converted or name not in origins.get(name, [name])
            if name in source and view.plan.slots[tensor.live].is_parameter and not (is_own or is_elsewhere):
                samples[name] = source[name]
        return samples

    def _differences(self, differing: list[str]) -> Iterator[Finding]:
        misfits, location = sorted(self.comparison.misfits), self.comparison.location
        counted = {"have other values": differing, "were added, removed, reshaped or untied": misfits}
        causes = [f"{len(names)} tensors {text}" for text, names in counted.items() if names]
        if causes := causes + self.comparison.settings:
            message = (
                f"The live base model is not what loading {location.name if location else 'it'} gives: "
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
