"""Which files a resume must use: the backend's own, the portable ones, or none that there are."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any, NamedTuple

from hf_safe_save.checkpointing.context import RunContext
from hf_safe_save.checkpointing.reading import read_together
from hf_safe_save.distributed.coordinator import Coordinator
from hf_safe_save.errors import SafeSaveError, fail
from hf_safe_save.findings import Code, sample
from hf_safe_save.storage import layout
from hf_safe_save.verification.latest import list_checkpoints
from hf_safe_save.verification.resume_files import Origin, SavedFiles, apparent_origin
from hf_safe_save.verification.status import CheckpointStatus

_NAMES = {"single": "", "replicated": "", "zero": "ZeRO", "zero0": "DeepSpeed"}


class Route(NamedTuple):
    is_portable: bool
    has_random_state: bool


class _Seen(NamedTuple):
    """What one node sees of a checkpoint. Nodes may have disks of their own."""

    backend: str
    world_size: int | None
    is_whole: bool
    has_state: bool
    files: str
    suits_settings: bool
    # Settings that were on then or are on now, but not both.
    reordered_by: list[str]
    was_portable: bool
    random_states: list[str]
    changed: list[str]


def choose_route(run: RunContext, coordinator: Coordinator, checkpoint: Path) -> Route:
    """Every rank calls this. Raises if neither kind of files will do."""
    setup = setup_of(run)
    files = read_together(run, coordinator, checkpoint).files
    answers: list[Any] = coordinator.decide(
        lambda: _look(run, checkpoint, files) if run.leads_node else None, list
    )
    nodes = [_Seen(*answer) for answer in answers if answer] or [_look(run, checkpoint, files)]
    origin = Origin(nodes[0].backend, max(node.world_size or 0 for node in nodes) or None)
    is_whole, has_state = all(node.is_whole for node in nodes), nodes[0].has_state
    reordered_by = nodes[0].reordered_by
    if origin == setup and is_whole and has_state and nodes[0].suits_settings and not reordered_by:
        return Route(False, True)
    stock_can = _stock_can_resume(run, origin, setup, nodes[0])
    if not all(node.was_portable for node in nodes):
        if changed := sorted({name for node in nodes for name in node.changed}):
            # Only without the guard, which would have passed this checkpoint over.
            message = (
                f"{sample(changed)} changed after it was saved. `hf-safe-save latest` names one to take."
            )
            raise fail(Code.NOT_RESUMABLE, f"The checkpoint cannot be resumed: {message}", file=checkpoint)
        if stock_can and reordered_by:
            raise _reordered(checkpoint, reordered_by)
        if stock_can:
            return Route(False, True)
        raise _needs_the_option(checkpoint, origin, setup)
    try:
        coordinator.agree(lambda: _require_whole(checkpoint, origin, setup) if run.leads_node else None)
    except SafeSaveError:
        if stock_can and is_whole and has_state and not reordered_by and not coordinator.broken:
            return Route(False, True)
        raise
    ranks = {f"rng_state_{rank}.pth" for rank in range(run.args.world_size)}
    present = {name for node in nodes for name in node.random_states}
    return Route(True, is_whole and present == (ranks if len(ranks) > 1 else {"rng_state.pth"}))


def best_is_foreign(run: RunContext, best: Path) -> bool:
    """Whether the Trainer cannot load `best`, or might miss weights that only its portable files hold."""
    files = CheckpointStatus(best).files
    if files.has_portable and files.origin != setup_of(run):
        return True
    return best_needs_adapter_file(run, best)


def best_needs_adapter_file(run: RunContext, best: Path) -> bool:
    """Whether DeepSpeed or FSDP would find no files of their own to load `best` from."""
    if _files_wanted(run) == "replicated" or not best.is_dir():
        return False
    seen = _look(run, best)
    is_own = (seen.backend, seen.world_size) == setup_of(run) and seen.is_whole and seen.suits_settings
    # Saved without us, the adapter beside a backend's own files may be empty.
    return not layout.holds_backend_files(best) or (not is_own and CheckpointStatus(best).seal is not None)


def setup_of(run: RunContext) -> Origin:
    """This run's backend and world size, also before the Trainer has wrapped the model."""
    return Origin(run.backend.name, run.world_size)


def describe_setup(backend: str, world_size: int | None) -> str:
    name = _NAMES.get(backend, re.sub("ZERO", "ZeRO-", backend.upper()))
    where = "in one process" if world_size == 1 else f"on {world_size} ranks" if world_size else ""
    return " ".join(filter(None, [name and f"under {name}", where])) or "without sharding"


def _look(run: RunContext, checkpoint: Path, files: SavedFiles | None = None) -> _Seen:
    """Without `files`, the backend's own are not read in full."""
    changed = files.changed_for_resuming() if files else []
    files = files or CheckpointStatus(checkpoint).files
    seal = files.seal
    return _Seen(
        *files.origin,
        is_whole=not changed and not files.backend_obstacles(),
        has_state=files.has_optimizer_state,
        files=_files_in(checkpoint),
        suits_settings=_suits_settings(run, checkpoint),
        reordered_by=sorted(set(seal.ordered_by) ^ set(run.backend.ordered_by)) if seal else [],
        was_portable=files.was_portable,
        random_states=[path.name for path in checkpoint.glob("rng_state*.pth")],
        changed=changed,
    )


def _suits_settings(run: RunContext, checkpoint: Path) -> bool:
    """A backend looks for its files under names that depend on these settings."""
    trainer: Any = run.trainer
    if (config := run.backend.setup.deepspeed_config) is not None:
        shards = [path.name for path in checkpoint.glob("global_step*/*optim_states.pt")]
        enabled = config.get("bf16", config.get("bfloat16", {})).get("enabled", False)
        is_bf16 = bool(run.args.bf16 if enabled == "auto" else enabled)
        return all(name.startswith("bf16_") == is_bf16 for name in shards)
    if getattr(trainer, "is_fsdp_enabled", False):
        is_full = "FULL_STATE_DICT" in str(trainer.accelerator.state.fsdp_plugin.state_dict_type)
        return is_full == (checkpoint / "pytorch_model_fsdp.bin").exists()
    return True


def _files_in(checkpoint: Path) -> str:
    """The kind of files goes by who saved them. FSDP that the Trainer does not know of leaves plain ones."""
    backend = apparent_origin(checkpoint).backend
    return "zero" if backend.startswith("zero") else backend


def _files_wanted(run: RunContext) -> str:
    if run.backend.setup.deepspeed_config is not None:
        return "zero"
    return "fsdp" if getattr(run.trainer, "is_fsdp_enabled", False) else "replicated"


def _stock_can_resume(run: RunContext, origin: Origin, setup: Origin, seen: _Seen) -> bool:
    """In doubt it can: the stack's own error is better than a false alarm."""
    now = _files_wanted(run)
    if not seen.has_state and now != "zero":
        # save_only_model: the Trainer resumes from the weights alone.
        return True
    if seen.files != now or not seen.has_state:
        return False
    if {origin.backend, setup.backend} == {"fsdp1", "fsdp2"}:
        # They name an adapter's tensors differently.
        return False
    if now != "zero" or (run.backend.setup.deepspeed_config or {}).get("checkpoint", {}).get(
        "load_universal"
    ):
        return True
    # ZeRO-1 and -2 write the same files. Stage 0 shards nothing.
    stages = {backend.rstrip("12") for backend in (origin.backend, setup.backend)}
    return len(stages) == 1 and (stages == {"zero0"} or origin.world_size in (None, setup.world_size))


def _needs_the_option(checkpoint: Path, origin: Origin, setup: Origin) -> SafeSaveError:
    message = (
        f"The checkpoint was saved {describe_setup(*origin)}, and its optimizer state cannot be loaded "
        f"{describe_setup(*setup)}. Only checkpoints saved with SafeAdapterSave(portable=True) resume on "
        "another backend or world size. Resume once as it was saved, with portable=True, and go on from the "
        "next checkpoint; or load the adapter with is_trainable=True and start a new run."
    )
    return fail(Code.BACKEND_CHANGED, message, file=checkpoint)


def _reordered(checkpoint: Path, settings: list[str]) -> SafeSaveError:
    message = (
        f"The checkpoint was saved with another {', '.join(settings)}, so DeepSpeed would load its weights "
        "and optimizer state into the wrong parameters. Set it back. Checkpoints saved with "
        "SafeAdapterSave(portable=True) resume with either."
    )
    return fail(Code.BACKEND_CHANGED, message, file=checkpoint)


def _require_whole(checkpoint: Path, origin: Origin, setup: Origin) -> None:
    if obstacles := CheckpointStatus(checkpoint).files.portable_obstacles():
        others = (c for c in list_checkpoints(checkpoint.parent)[::-1] if c.path != checkpoint and c.finished)
        whole = next((c for c in others if c.files.has_undamaged_portable), None)
        message = (
            f"The checkpoint was saved {describe_setup(*origin)}. Resuming {describe_setup(*setup)} needs "
            f"its portable files, but {'; '.join(obstacles)}. Nothing was loaded."
        )
        advice = f" Those of {whole.path} are whole: resume from there." if whole else ""
        raise fail(Code.PORTABLE_DAMAGED, message + advice, file=checkpoint)
