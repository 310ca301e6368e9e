"""Tries each source of one adapter, the most exact first."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from hf_safe_save.checks.adapter_config import WRONG_CONFIG, AdapterConfig, lost_orders, same_arithmetic
from hf_safe_save.checks.keys import parse_key
from hf_safe_save.errors import SafeSaveError, failure
from hf_safe_save.findings import Code, Finding, Severity, error, errors_in, warning
from hf_safe_save.formats.tensors import Advance, check_names
from hf_safe_save.formats.trainer_state import read_history
from hf_safe_save.recovery import configs, files
from hf_safe_save.recovery.assembly import Goal, Rebuilt, assemble
from hf_safe_save.recovery.configs import ChosenConfig
from hf_safe_save.recovery.fsdp import fsdp_shards
from hf_safe_save.recovery.lazy_tensor import Source, unusable
from hf_safe_save.recovery.salvage import Remains, changes_with_every_step, find_remains
from hf_safe_save.recovery.selection import adapters_in, check_place, select
from hf_safe_save.recovery.zero import zero_shards
from hf_safe_save.storage import layout, names
from hf_safe_save.storage.names import step_of
from hf_safe_save.verification.adapter import Examined, examine, reported
from hf_safe_save.verification.advice import Match, Place, places_near
from hf_safe_save.verification.surroundings import find_base_hint

Begin = Callable[[int], Advance | None]

# Each is given a folder, and yields the path of every source in it with a function that opens it.
SOURCES = (files.adapter_files, files.full_models, zero_shards, fsdp_shards, files.fsdp_full_state)
_DEFAULT = "default"
_ONE_SAVE_SECONDS = 1800


@dataclass
class Found:
    rebuilt: Rebuilt
    config: ChosenConfig
    # Where the tokenizer and the model card may be.
    folders: tuple[Path, ...]


class Search:
    def __init__(self, damaged: Examined, given: ChosenConfig | None, begin: Begin) -> None:
        self.damaged, self.begin, self.is_config_given = damaged, begin, given is not None
        self.config = given or configs.own_config(damaged)
        self.rejected: list[Finding] = []
        self.implied: str | None = None
        folder, above = damaged.folder, layout.folder_above(damaged.folder)
        is_inside = not layout.is_checkpoint(folder) and (
            layout.is_checkpoint(above) or layout.holds_adapter(above)
        )
        self.name = layout.real(folder).name if is_inside and not layout.is_second_copy(folder) else _DEFAULT
        # Of several adapters, any may be frozen at its start.
        others = folder.is_dir() and any(
            layout.holds_adapter(path) and not layout.is_second_copy(path)
            for path in layout.subfolders(folder)
        )
        history = read_history(above if is_inside else folder)
        self.is_surely_trained = history.is_surely_trained and self.name == _DEFAULT and not others
        config = AdapterConfig(self.config.fields if self.config else damaged.config.fields)
        self.intruder = _other_adapter_in(damaged, self.name, config)
        self.remains = Remains() if self.intruder else find_remains(damaged, config, find_base_hint(config))
        self.staleness = [] if self.remains.has_digests else _signs_of_staleness(damaged)
        if self.staleness:
            # A stale copy's values say nothing about this step's.
            self.remains.sound.clear()
        # Only digests or trained values can tell a doubtful source from the right one.
        self.can_tell = self.remains.has_digests or any(
            changes_with_every_step(name, config) and found.filled_rows
            for name, (_, found) in self.remains.sound.items()
        )

    def run(self) -> Found:
        """Raises with the reason why each source was of no use."""
        for place, path, open_source in self._candidates():
            refusals: list[Finding] = []
            with reported(refusals, path):
                found = self._with_trained_base(self._try(open_source(), self._dated(place, path)))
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

    def _candidates(self) -> Iterator[tuple[Place, Path, files.Opener]]:
        damaged = self.damaged
        here = Place(damaged.folder, "", Match.CERTAIN)
        weights = damaged.weights
        own = [(here, weights, partial(files.open_adapter_file, weights))] if weights else []
        # Where only the config is wrong, the weights at hand are the ones to keep.
        suspect = any(f.file == str(damaged.weights) and f.code not in WRONG_CONFIG for f in damaged.findings)
        suspect |= bool(self.staleness)
        yield from [] if suspect else own
        places = [here, *places_near(damaged.folder)]
        if weights and weights.name not in (names.WEIGHTS, names.PICKLED_WEIGHTS):
            # A file under a name of its own may be any step's.
            places = [place._replace(match=Match.DOUBTFUL) for place in places]
        for is_doubtful in (False, True):
            for finder in SOURCES:
                for place in places:
                    if (place.match is Match.DOUBTFUL) == is_doubtful and place.folder.is_dir():
                        found = finder(place.folder) if self._is_worth_opening(place) else ()
                        yield from ((place, *entry) for entry in found if entry[0] != damaged.weights)
            yield from own if suspect and not is_doubtful else []

    def _is_worth_opening(self, place: Place) -> bool:
        is_above = place.folder == layout.folder_above(self.damaged.folder)
        return place.match is not Match.DOUBTFUL or self.can_tell or is_above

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
        if self.remains.has_digests or self.name != _DEFAULT or not layout.is_checkpoint(place.folder):
            return found
        config = AdapterConfig(found.config.fields)
        hint = find_base_hint(config)
        for _, open_shards in zero_shards(place.folder):
            with contextlib.suppress(SafeSaveError, OSError):
                shards = open_shards()
                keys = {key: parse_key(key, config, hint) for key in shards.trained}
                if any(not key.adapter and key.name not in found.rebuilt.data for key in keys.values()):
                    fuller = self._try(shards, place)
                    return fuller if fuller.rebuilt.data.keys() > found.rebuilt.data.keys() else found
        return found

    def _try(self, source: Source, place: Place) -> Found:
        check_names(source.pieces, source.path)
        if self.intruder and source.path == self.damaged.weights:
            raise unusable(
                f"Its keys name the adapter {self.intruder}, so these are that one's weights. Under "
                "ZeRO-3 the Trainer writes the trained adapter's weights for a frozen one too.",
                source.path,
            )
        beside = configs.config_beside(place.folder) if place.folder != self.damaged.folder else None
        chosen = self.config or beside
        if chosen is None:
            self.implied = self.implied or configs.implied_fields(source.pieces)
            raise unusable("There is no config to go with it.", source.path)
        config = AdapterConfig(chosen.fields)
        hint = find_base_hint(config)
        remains = self.remains
        differs = beside and not same_arithmetic(beside.fields, chosen.fields, source.pieces)
        if differs and source.is_adapter_file and not self.is_config_given and not self.can_tell:
            raise unusable("It is another adapter: its config differs.", source.path)

        name, caveats = self.name, list(source.caveats)
        named = adapters_in(source, config, hint)
        is_above = place.folder == layout.folder_above(self.damaged.folder)
        if name in named - {_DEFAULT} and is_above and layout.is_checkpoint(place.folder):
            # The keys say whose tensors they are.
            place = place._replace(match=Match.CERTAIN)
        elif named and name not in named:
            name = self._stand_in(named, source, place)
        unsaved = sorted(other for other in named - {name} if not layout.holds_adapter(place.folder / other))
        if unsaved and name == _DEFAULT:
            message = f"It also has tensors of the adapters {unsaved[:10]}, which were left out."
            caveats.append(warning(Code.RECOVERED, message, file=source.path))
        if not remains.has_digests:
            check_place(source, config, hint, remains.names)
        pieces = select(source, name, config, hint, remains.names)
        if source.path == self.damaged.weights and not remains.has_digests:
            remains = Remains()
            caveats += self.staleness
        goal = Goal(config, hint, remains, self.is_surely_trained)
        advance = self.begin(sum(piece.size for piece in pieces.values()))
        rebuilt = assemble(source._replace(caveats=tuple(caveats)), pieces, place, goal, advance)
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
                or (only == _DEFAULT and not self.intruder)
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


def _other_adapter_in(damaged: Examined, name: str, config: AdapterConfig) -> str | None:
    """The adapter beside this one that the file's keys name. A save of its own would have a model card."""
    if name == _DEFAULT or damaged.subject is None or (damaged.folder / names.MODEL_CARD).exists():
        return None
    hint, above = damaged.subject.hint, layout.folder_above(damaged.folder)
    named = {parse_key(key, config, hint).adapter for key in damaged.subject.tensors}
    others = sorted(other for other in named if other and layout.holds_adapter(layout.home_of(other, above)))
    return others[0] if others and name not in named else None


def _signs_of_staleness(damaged: Examined) -> list[Finding]:
    """Weights that look sound, but are the initial ones or the previous checkpoint's."""
    if damaged.subject is None:
        return []
    if damaged.subject.is_untrained:
        message = "Every B matrix is zero, so the adapter changes nothing. No source had other values."
        return [warning(Code.UNTRAINED, message, file=damaged.weights)]
    step = step_of(damaged.folder)
    if step is None or not damaged.ok:
        return []
    earlier = [
        path
        for path in layout.subfolders(layout.folder_above(damaged.folder))
        if (other := step_of(path)) is not None and other < step
    ]
    if earlier and examine(earlier[-1]).digest == damaged.digest:
        message = f"The adapter is bit for bit that of {earlier[-1].name}. No source had other values."
        return [warning(Code.ADAPTER_UNCHANGED, message, file=damaged.weights)]
    return []
