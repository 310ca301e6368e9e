"""Decides, on the leader, what to do about each difference between the live base and the stored one."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

import torch

from hf_safe_save.adapter import sampling
from hf_safe_save.adapter.comparison import Comparison
from hf_safe_save.adapter.config_check import heads_that_loading_needs
from hf_safe_save.adapter.rewriting import lora_layers
from hf_safe_save.adapter.same_run import Resumed, base_changes
from hf_safe_save.adapter.source import as_tensor
from hf_safe_save.disk.digests import BaseRecord
from hf_safe_save.findings import Code, Finding, note, warning
from hf_safe_save.formats.fingerprint import Sample, fingerprint_of
from hf_safe_save.live.image import value_in
from hf_safe_save.live.snapshot import Snapshot
from hf_safe_save.recovery.pieces import Piece

# More than this did not come in with an adapter.
_CARRIED_BYTES = 256 << 20


class Judge:
    """`parts` has each rank's encoded samples, and `initial` the adapter's first factors, if known."""

    def __init__(
        self,
        snapshot: Snapshot,
        parts: list[dict[str, str]],
        resumed: Resumed | None,
        initial: dict[str, Piece],
    ) -> None:
        view = self._view = snapshot.view
        self._snapshot, self._resumed = snapshot, resumed
        self._carried_before = view.history.base.carried if view.history.base else []
        self._initial = {key: value_in(piece).tensor() for key, piece in initial.items()}
        samples = {
            name: sampling.joined(view.plan.kinds[tensor.live][0], found)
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
        view, comparison = self._view, self.comparison
        comparison.differing |= edited
        if view.merged_adapters():
            # This has a warning of its own, and is undone before training goes on.
            comparison.differing.clear()
        adapter, rewritten, repeats, outdated = self._rewriting()
        carried = self._carried(comparison.has_trained if adapter else self._has_learned())
        differing = sorted(comparison.differing - carried)
        init = view.plan.adapters[adapter].config["init_lora_weights"] if adapter and repeats else None
        samples = self._as_loaded(rewritten, carried)
        # What sets this base apart from the stored one is what a resume must find again.
        telling = fingerprint_of({name: samples[name] for name in differing[:16] if name in samples})
        record = BaseRecord(fingerprint_of(samples) | telling, comparison.dtype(), init)
        notices = list(self._notices(record, samples, carried))
        return {
            "record": asdict(record),
            "carried": sorted(carried),
            "differences": [finding.to_dict() for finding in self._differences(differing)],
            "rewritten": rewritten,
            "rewritten_by": adapter,
            "knew_initial": bool(self._initial),
            # Another base is left as it is.
            "outdated": [] if any(n.code is Code.MODEL_CHANGED for n in notices) else outdated,
            "notices": [finding.to_dict() for finding in notices],
        }

    def rewritten_again(self, name: str) -> torch.Tensor:
        """The weight as the interrupted run's initialization left it."""
        weight = as_tensor(self.comparison.files[name]).float()
        return weight - self._layers[name].product(self._initial).reshape(weight.shape)

    def _rewriting(self) -> tuple[str | None, list[str], bool, list[str]]:
        """The adapter that rewrote the base, the weights, whether loading repeats it, and those to redo."""
        comparison = self.comparison
        for adapter in self._snapshot.adapters:
            self._layers = lora_layers(self._view, adapter)
            values = self._snapshot.images[adapter].values
            factors = self._initial or {
                key: value.tensor() for key, value in values.items() if ".lora_" in key
            }
            rewritten, repeats = comparison.rewritten_by(adapter, factors)
            # A resumed script has run the initialization anew, perhaps with other random numbers.
            outdated = [
                name
                for name, layer in self._layers.items()
                if self._resumed and layer.a in self._initial and name not in rewritten
                if name in comparison.files and comparison.is_frozen(name)
            ]
            comparison.differing -= set(outdated)
            if rewritten or outdated or repeats:
                return adapter, rewritten + outdated, repeats, outdated
        return None, [], False, []

    def _carried(self, was_loaded: bool) -> set[str]:
        view, comparison, tensors = self._view, self.comparison, self._view.plan.base
        small = {
            n
            for n in comparison.differing
            if tensors[n].is_embedding or not view.plan.slots[tensors[n].live].is_parameter
        }
        carried = comparison.drawn | small | heads_that_loading_needs(view, self.adapter, comparison.rebuilt)
        carried |= tensors.keys() & self._carried_before
        others = comparison.differing - carried
        # PEFT keeps no record of what an adapter's file brought with it, so this is inferred.
        may_have_come_along = view.history.base is None and self._resumed is None and was_loaded
        if may_have_come_along and sum(view.plan.size_of(tensors[n].live) for n in others) <= _CARRIED_BYTES:
            carried |= others
        return carried

    def _has_learned(self) -> bool:
        """A new layer changes nothing, so one of its tensors is all zeros or all ones."""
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

    def _as_loaded(self, rewritten: list[str], carried: set[str]) -> dict[str, Sample]:
        """The frozen base before any quantizing or rewriting, which casts do not change."""
        view, comparison = self._view, self.comparison
        saved = {name for adapter in view.plan.adapters.values() for name in adapter.sources.values()}
        samples = {}
        for name, tensor in view.plan.base.items():
            sample = (comparison.stored if tensor.is_quantized or name in rewritten else comparison.live).get(
                name
            )
            is_own = tensor.live in saved or name in carried or not comparison.is_frozen(name)
            # `verify` could not find in the file what transformers converts.
            is_converted = name in comparison.stored and name not in comparison.files
            if (
                sample is not None
                and view.plan.slots[tensor.live].is_parameter
                and not (is_own or is_converted)
            ):
                samples[name] = sample
        return samples

    def _differences(self, differing: list[str]) -> Iterator[Finding]:
        comparison = self.comparison
        if comparison.location is None or not (differing or comparison.misfits or comparison.settings):
            return
        causes = [f"{len(differing)} tensors have other values"] if differing else []
        causes += (
            [f"{len(comparison.misfits)} tensors were added, removed or reshaped"]
            if comparison.misfits
            else []
        )
        message = (
            f"The live base model is not what loading {comparison.location.name} gives: "
            f"{'; '.join(causes + comparison.settings)}. On that base the adapter is another model. Save the "
            "changed base with its save_pretrained() before adding the adapter, and load it from there."
        )
        yield warning(Code.BASE_DIFFERS, message, tensors=[*differing, *sorted(comparison.misfits)][:256])

    def _notices(
        self, record: BaseRecord, samples: dict[str, Sample], carried: set[str]
    ) -> Iterator[Finding]:
        view = self._view
        if not self.comparison.is_compared and view.history.base is None:
            yield note(
                Code.BASE_UNKNOWN,
                "The base model that the adapter names is not in a folder or the Hub's cache in a form that "
                "can be compared, so nothing shows that loading it gives the live one.",
            )
        if self._resumed is not None:
            aliases = {alias: samples[name] for name in samples for alias in view.plan.base[name].names}
            lost = [
                n
                for n in self.comparison.drawn & carried
                if n not in self._carried_before and not view.plan.base[n].is_embedding
            ]
            name = view.plan.adapters[self.adapter].config.get("base_model_name_or_path")
            yield from base_changes(self._resumed, name, record, aliases, sorted(lost))
