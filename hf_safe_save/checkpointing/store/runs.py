"""Which run a job is: a new one, or one that output_dir or the mirror has. Nothing here changes either.

A script may train several times. Each `train()` that follows a finished one is a run of its own, which names
the one before it, and has its own place in the mirror. So after a restart each of them finds itself again.
"""

from __future__ import annotations

import contextlib
import itertools
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, NamedTuple

from hf_safe_save.checkpointing.store.settings import Settings
from hf_safe_save.distributed.coordinator import Coordinator
from hf_safe_save.errors import fail
from hf_safe_save.findings import Code
from hf_safe_save.formats.identity import MODEL, Identity
from hf_safe_save.storage import atomic, layout, names
from hf_safe_save.storage.remote import Storage
from hf_safe_save.verification.final import find_final_record
from hf_safe_save.verification.latest import identities, list_checkpoints, list_earlier
from hf_safe_save.verification.status import CheckpointStatus

# What the user asked for: a new run, `auto_resume`, the newest checkpoint whatever it is, or a named one.
Wish = Literal["new", "auto", "newest"] | Path

# By output_dir, the ids of the runs that this process has finished there.
_FINISHED: dict[Path, list[str]] = {}
# By its URL, the output_dir for which this process has used a place in a mirror.
_TAKEN: dict[str, str] = {}
# Stands for a run that somebody else has uploaded. Without seals, it cannot be resumed from there.
_UNSEALED = Identity()


class Run(NamedTuple):
    # With the experiment as it is now.
    identity: Identity
    # The run as it was last saved. None for a new one.
    saved: Identity | None = None
    # Its folder in the mirror. Empty for the first Trainer of a command.
    place: str = ""

    def storage(self, settings: Settings) -> Storage | None:
        return None if settings.mirror is None else Storage(settings.mirror).inside(self.place)


def identify(settings: Settings, coordinator: Coordinator, wish: Wish) -> Run:
    """All ranks call this.

    Raises if the mirror is another run's, or `auto_resume` finds another experiment.
    """

    def on_leader() -> list[Any]:
        before = _FINISHED.get(layout.real(settings.directory), [])
        saved = _saved_on_the_disk(settings, wish, before)
        place, saved = (
            ("", saved) if settings.mirror is None else _place_in_mirror(settings, wish, saved, before)
        )
        if saved and wish == "auto":
            _require_same_experiment(settings, saved, settings.directory)
        identity = saved or Identity(uuid.uuid4().hex, before[-1] if before else None)
        return [identity._replace(experiment=settings.experiment), saved, place]

    identity, saved, place = coordinator.from_leader(on_leader)
    return Run(Identity(*identity), saved and Identity(*saved), place)


def require_same_result(settings: Settings, finished: Identity | None) -> None:
    """Raises before the result of a finished run is taken for that of another experiment."""
    if finished:
        _require_same_experiment(settings, finished, settings.directory, of_a_result=True)


def note_finished(settings: Settings, identity: Identity) -> None:
    _FINISHED.setdefault(layout.real(settings.directory), []).append(identity.id)


def list_mirror(storage: Storage) -> list[CheckpointStatus]:
    """A job that is still running may replace its only checkpoint between the listing and the reading."""
    found = list_checkpoints(storage)
    return found if not found or any(checkpoint.sealed for checkpoint in found) else list_checkpoints(storage)


def owner_of(run: Path | Storage, final: str) -> Identity | None:
    """The run that saved here last. None if none has finished a save."""
    listed = list_mirror(run) if isinstance(run, Storage) else list_checkpoints(run)
    owners = {c: identity for c, identity in identities(listed).items() if c.finished}
    record = find_final_record(run, final) or find_final_record(run, f"{names.REPLACED}/{final}")
    if record and all(record.began > (c.seal.began if c.seal else 0) for c in owners):
        return record.identity
    return next(reversed(owners.values()), None)


def _saved_on_the_disk(settings: Settings, wish: Wish, before: list[str]) -> Identity | None:
    directory = settings.directory
    if isinstance(wish, Path) and wish.is_dir():
        beside = {c.path.name: i for c, i in identities(list_checkpoints(layout.folder_above(wish))).items()}
        seal = CheckpointStatus(wish).seal
        saved = seal.identity if seal else beside.get(wish.name, Identity())
        above = layout.real(layout.folder_above(wish))
        if above == layout.real(directory):
            return saved
        # From elsewhere, it must be known to be the same experiment, and not a second branch of it.
        has_room = above.parent == layout.real(directory / names.EARLIER) or not owner_of(
            directory, settings.final
        )
        return saved if has_room and saved.id and not saved.differences(settings.experiment) else None
    last = None if wish == "new" else owner_of(directory, settings.final)
    if wish == "newest":
        # Whichever run the final adapter is of.
        owners = identities(list_checkpoints(directory))
        return next((owners[c] for c in reversed(owners) if c.finished), last)
    if wish != "auto" or last is None:
        return last
    # The last run may be a later `train()` of this script. Then the earlier ones are found through it.
    others = [
        *identities(list_checkpoints(directory)).values(),
        *(owner_of(p, settings.final) for p in list_earlier(directory)),
    ]
    known, chain = {identity.id: identity for identity in others if identity}, [last]
    while chain[0].follows in known:
        chain.insert(0, known.pop(chain[0].follows))
    if not before:
        return chain[0]
    return next((run for run in chain if run.follows == before[-1] and run.id not in before), None)


def _place_in_mirror(
    settings: Settings, wish: Wish, saved: Identity | None, before: list[str]
) -> tuple[str, Identity | None]:
    """The run's folder in the mirror, and the run as it was last saved, here or there."""
    assert settings.mirror is not None
    storage, directory = Storage(settings.mirror), str(layout.real(settings.directory))
    folders, owners = storage.folders(), dict[str, Identity | None]()
    for place in _places():
        owner = owners[place] = _owner_in_mirror(storage.inside(place), settings.final)
        is_taken = _taken_by(settings, storage.url_of(place)) not in (None, directory)
        is_own = saved and owner and owner.id == saved.id and (saved.id or not is_taken)
        if not is_own and (is_taken or (owner and owner.id in before)):
            del owners[place]
        elif is_own:
            owners = {place: owner}
            break
        elif place and place not in folders:
            break
    # Without a run on the disk, a resume takes the first of the same experiment.
    may_adopt = saved is None and wish in ("auto", "newest")
    alike = (
        p
        for p, o in owners.items()
        if may_adopt and o and not o.differences(settings.experiment, of_a_result=True)
    )
    place = next(alike, next(iter(owners)))
    owner, url = owners[place], storage.url_of(place)
    if owner and may_adopt and owner is not _UNSEALED:
        _require_same_experiment(settings, owner, url)
    elif owner and not (saved and saved.id == owner.id):
        go_on = (
            " To go on with that run, pass auto_resume=True."
            if wish == "new" and owner is not _UNSEALED
            else ""
        )
        message = f"The mirror holds another run. Nothing was changed. Give each run its own mirror.{go_on}"
        raise fail(Code.FOLDER_IN_USE, message, file=url)
    _TAKEN[url] = directory
    if settings.shared is not None:
        with contextlib.suppress(OSError):
            (settings.shared / atomic.digest_of(url.encode())).write_text(directory, encoding="utf-8")
    return place, saved or owner


def _places() -> Iterator[str]:
    yield ""
    yield from (f"trainer-{number}" for number in itertools.count(2))


def _taken_by(settings: Settings, url: str) -> str | None:
    """The output_dir for which this command has used that place, in this process or another."""
    with contextlib.suppress(OSError):
        if settings.shared is not None:
            return (settings.shared / atomic.digest_of(url.encode())).read_text(encoding="utf-8")
    return _TAKEN.get(url)


def _owner_in_mirror(storage: Storage, final: str) -> Identity | None:
    """A run that somebody else has uploaded, without seals, has a place of its own too."""
    if owner := owner_of(storage, final):
        return owner
    unsealed = (c for c in list_checkpoints(storage) if c.seal is None and names.TRAINER_STATE in c.sizes)
    files = storage.files(final)
    return _UNSEALED if any(unsealed) or (files and names.UPLOADING not in files) else None


def _require_same_experiment(
    settings: Settings, saved: Identity, where: object, *, of_a_result: bool = False
) -> None:
    differences = saved.differences(settings.experiment, of_a_result=of_a_result)
    if not differences or (MODEL not in differences and settings.resumes_other_experiments):
        return
    what = "mirror" if isinstance(where, str) else "output_dir"
    message = (
        f"This {what} holds another experiment: {'; '.join(differences.values())}. Nothing was changed. To "
        f"start a new run, use a new {what}."
    )
    if MODEL not in differences:
        message += ' To go on with the old one all the same, pass on_changed_model="warn" to SafeAdapterSave.'
    if "training data" in differences:
        message += " If the script shuffles or splits its data without a seed, give it one."
    raise fail(Code.MODEL_CHANGED, message, file=where)
