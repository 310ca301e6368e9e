"""Tries each source of one adapter, the most exact first."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from hf_safe_save.checks.adapter_config import WRONG_CONFIG, AdapterConfig, lost_orders, same_arithmetic
from hf_safe_save.checks.keys import parse_key
from hf_safe_save.errors import SafeSaveError, failure
from hf_safe_save.findings import Code, Finding, Severity, error, errors_in, warning
from hf_safe_save.formats.tensors import Advance, check_names
from hf_safe_save.formats.trainer_state import read_history
from hf_safe_save.recovery import configs
from hf_safe_save.recovery.configs import ChosenConfig
from hf_safe_save.recovery.extraction import Rebuilt, adapters_in, assemble, select
from hf_safe_save.recovery.fsdp import FSDP_SHARDS
from hf_safe_save.recovery.salvage import DEFAULT_ADAPTER, Goal, Salvage, salvage_from
from hf_safe_save.recovery.sources import (
    ADAPTER_FILE,
    FSDP_FULL_STATE,
    FULL_MODEL,
    Source,
    SourceKind,
    unusable,
)
from hf_safe_save.recovery.zero import ZERO_SHARDS
from hf_safe_save.storage import layout, names
from hf_safe_save.verification.adapter import Examined, reported
from hf_safe_save.verification.advice import Match, Place, places_near
from hf_safe_save.verification.surroundings import find_base_hint

Begin = Callable[[int], Advance | None]

# Every kind of source, the most exact first.
SOURCES = (ADAPTER_FILE, FULL_MODEL, ZERO_SHARDS, FSDP_SHARDS, FSDP_FULL_STATE)
_ONE_SAVE_SECONDS = 1800


@dataclass
class Found:
    """An adapter that is ready to be written."""

    rebuilt: Rebuilt
    config: ChosenConfig
    # Where the tokenizer and the model card may be.
    folders: tuple[Path, ...]


class Search:
    """One adapter's search: in its own folder, and in those nearby that may hold the same step."""

    def __init__(self, damaged: Examined, given: ChosenConfig | None, begin: Begin) -> None:
        self.damaged, self.begin, self.is_config_given = damaged, begin, given is not None
        self.config = given or configs.own_config(damaged)
        self.rejected: list[Finding] = []
        self.implied: str | None = None
        folder, above = damaged.folder, layout.folder_above(damaged.folder)
        is_inside = not layout.is_checkpoint(folder) and (
            layout.is_checkpoint(above) or layout.holds_adapter(above)
        )
        self.name = (
            layout.real(folder).name if is_inside and not layout.is_second_copy(folder) else DEFAULT_ADAPTER
        )
        # Of several adapters, any may be frozen at its start.
        others = folder.is_dir() and any(
            layout.holds_adapter(path) and not layout.is_second_copy(path)
            for path in layout.subfolders(folder)
        )
        history = read_history(above if is_inside else folder)
        self.is_surely_trained = history.is_surely_trained and self.name == DEFAULT_ADAPTER and not others
        config = AdapterConfig(self.config.fields if self.config else damaged.config.fields)
        self.salvage = salvage_from(damaged, self.name, config)
        self.can_identify = self.salvage.can_identify(config)

    def run(self) -> Found:
        """Raises with the reason why each source was of no use."""
        for place, path, kind in self._candidates():
            refusals: list[Finding] = []
            with reported(refusals, path):
                found = self._with_trained_base(self._try(kind.open(path), self._dated(place, path)))
                found.rebuilt.findings += [f for f in self.rejected if f.file != str(self.damaged.weights)]
                return found
            self.rejected += [
                replace(
                    f, code=Code.SOURCE_REJECTED, severity=Severity.INFO, message=f"Not used: {f.message}"
                )
                for f in refusals
            ]
        damage = errors_in(self.damaged.findings)
        told = {(finding.file, f"Not used: {finding.message}") for finding in damage}
        reasons = [f for f in dict.fromkeys(self.rejected) if (f.file, f.message) not in told]
        raise failure(*damage, *reasons, *self._ask_for_config())

    def _candidates(self) -> Iterator[tuple[Place, Path, SourceKind]]:
        damaged = self.damaged
        here = Place(damaged.folder, "", Match.CERTAIN)
        weights = damaged.weights
        own = [(here, weights, ADAPTER_FILE)] if weights else []
        # Where only the config is wrong, the weights at hand are the ones to keep.
        suspect = any(f.file == str(damaged.weights) and f.code not in WRONG_CONFIG for f in damaged.findings)
        suspect |= bool(self.salvage.staleness)
        yield from [] if suspect else own
        places = [here, *places_near(damaged.folder)]
        if weights and weights.name not in (names.WEIGHTS, names.PICKLED_WEIGHTS):
            # A file under a name of its own may be any step's.
            places = [place._replace(match=Match.DOUBTFUL) for place in places]
        for is_doubtful in (False, True):
            for kind in SOURCES:
                for place in places:
                    if (place.match is Match.DOUBTFUL) == is_doubtful and place.folder.is_dir():
                        found = kind.find(place.folder) if self._is_worth_opening(place) else ()
                        yield from ((place, path, kind) for path in found if path != weights)
            yield from own if suspect and not is_doubtful else []

    def _is_worth_opening(self, place: Place) -> bool:
        is_above = place.folder == layout.folder_above(self.damaged.folder)
        return place.match is not Match.DOUBTFUL or self.can_identify or is_above

    def _dated(self, place: Place, path: Path) -> Place:
        """A file that lay there long before the damaged one was written may be from an earlier save."""
        weights = self.damaged.weights
        if place.match is Match.CERTAIN and weights and weights.is_file() and path.parent == weights.parent:
            is_older = path.is_file() and weights.stat().st_mtime - path.stat().st_mtime > _ONE_SAVE_SECONDS
            return place._replace(match=Match.PRESUMED) if is_older else place
        return place

    def _with_trained_base(self, found: Found) -> Found:
        """PEFT leaves out base parameters that were unfrozen by hand. DeepSpeed lists what trained."""
        place = Place(self.damaged.folder, "", Match.CERTAIN)
        if self.salvage.has_digests or self.name != DEFAULT_ADAPTER or not layout.is_checkpoint(place.folder):
            return found
        config = AdapterConfig(found.config.fields)
        hint = find_base_hint(config)
        for path in ZERO_SHARDS.find(place.folder):
            with contextlib.suppress(SafeSaveError, OSError):
                shards = ZERO_SHARDS.open(path)
                keys = {key: parse_key(key, config, hint) for key in shards.trained}
                if any(not key.adapter and key.name not in found.rebuilt.data for key in keys.values()):
                    fuller = self._try(shards, place)
                    return fuller if fuller.rebuilt.data.keys() > found.rebuilt.data.keys() else found
        return found

    def _try(self, source: Source, place: Place) -> Found:
        check_names(source.tensors, source.path)
        if self.salvage.intruder and source.path == self.damaged.weights:
            raise unusable(
                f"Its keys name the adapter {self.salvage.intruder}, so these are that one's weights. Under "
                "ZeRO-3 the Trainer writes the trained adapter's weights for a frozen one too.",
                source.path,
            )
        beside = configs.config_beside(place.folder) if place.folder != self.damaged.folder else None
        chosen = self.config or beside
        if chosen is None:
            self.implied = self.implied or configs.implied_fields(source.tensors)
            raise unusable("There is no config to go with it.", source.path)
        config = AdapterConfig(chosen.fields)
        hint = find_base_hint(config)
        differs = beside and not same_arithmetic(beside.fields, chosen.fields, source.tensors)
        if differs and source.is_adapter_file and not self.is_config_given and not self.can_identify:
            raise unusable("It is another adapter: its config differs.", source.path)

        name, caveats = self.name, list(source.caveats)
        named = adapters_in(source, config, hint)
        is_above = place.folder == layout.folder_above(self.damaged.folder)
        if name in named - {DEFAULT_ADAPTER} and is_above and layout.is_checkpoint(place.folder):
            # The keys say whose tensors they are.
            place = place._replace(match=Match.CERTAIN)
        elif named and name not in named:
            name = self._stand_in(named, source, place)
        unsaved = sorted(other for other in named - {name} if not layout.holds_adapter(place.folder / other))
        if unsaved and name == DEFAULT_ADAPTER:
            message = f"It also has tensors of the adapters {unsaved[:10]}, which were left out."
            caveats.append(warning(Code.RECOVERED, message, file=source.path))
        goal = Goal(config, hint, self.salvage, self.is_surely_trained)
        tensors = select(source, name, goal)
        if source.path == self.damaged.weights and not self.salvage.has_digests:
            # A file cannot vouch for itself.
            goal = replace(goal, salvage=Salvage())
            caveats += self.salvage.staleness
        advance = self.begin(sum(tensor.size for tensor in tensors.values()))
        rebuilt = assemble(source._replace(caveats=tuple(caveats)), tensors, place, goal, advance)
        return Found(rebuilt, chosen, (self.damaged.folder, place.folder))

    def _stand_in(self, named: set[str], source: Source, place: Place) -> str:
        """The name under which a source may have this adapter, when it does not have it under ours."""
        if len(named) == 1:
            (only,) = named
            is_own_file = source.is_adapter_file and place.folder == self.damaged.folder
            # An adapter with a folder of its own is another one.
            if (
                is_own_file
                or not layout.holds_adapter(layout.home_of(only, place.folder))
                or (only == DEFAULT_ADAPTER and not self.salvage.intruder)
                or not layout.holds_adapter(self.damaged.folder)
            ):
                return only
        raise unusable(
            f"It has the adapters {sorted(named)[:10]}, and not {self.name}. DeepSpeed and FSDP leave a "
            "frozen adapter out of their files.",
            source.path,
        )

    def _ask_for_config(self) -> list[Finding]:
        if self.config is not None:
            return []
        known = self.implied or ""
        record = self.damaged.record
        if record and (lost := lost_orders(record, self.damaged.config.fields)):
            known = (
                f"The record in the weights file has all but the order of {' and '.join(lost)}, which an "
                "earlier release did not keep. Several entries match the same layer, and the first wins."
            )
        message = (
            f"The adapter needs the {names.CONFIG} that training used: pass --config. Another checkpoint "
            f"of the run may have it, or LoraConfig(...).save_pretrained(folder) writes one. {known}"
        )
        return [error(Code.CONFIG_MISSING, message.strip(), file=self.damaged.folder)]
