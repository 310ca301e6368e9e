"""LLaMA-Factory's own workflow under `run_exp`: what is known from being called by it, and its final folder.

It leaves the final adapter in output_dir itself, which therefore gets a seal.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hf_safe_save.adapter.save import every_rank_advice
from hf_safe_save.checkpointing.adapters import adapter_home
from hf_safe_save.checkpointing.store.steps import library_versions
from hf_safe_save.distributed.coordinator import Coordinator, coordinate
from hf_safe_save.errors import failure
from hf_safe_save.findings import errors_in
from hf_safe_save.formats.seal import COMPLETE, OF_A_RUN, Seal, SealedAdapter, trained_digests, write_seal
from hf_safe_save.integrations.transformers.callers import callers_with, calling_trainers
from hf_safe_save.integrations.transformers.hooks import protected_run
from hf_safe_save.integrations.transformers.run import TrainerRun
from hf_safe_save.storage import atomic, names
from hf_safe_save.verification.adapter import examine


def calling_run(args: Any) -> TrainerRun | None:
    """For one of its callbacks. None if the trainer that calls it is not guarded."""
    return next((protected_run(trainer) for trainer in calling_trainers() if trainer.args is args), None)


def chose_checkpoint_itself() -> bool:
    """Its parser takes the highest number in output_dir, and passes that on as if the user had named it."""
    config = running_config()
    if isinstance(config, dict):
        return config.get("resume_from_checkpoint") is None
    return config is not None and not any(word.replace("-", "_").startswith("__resume") for word in config)


def coordinate_save(
    run: TrainerRun, *, is_sharded: bool = False
) -> contextlib.AbstractContextManager[Coordinator]:
    """The workflow saves on every rank. A script that drives a trainer itself may save on one."""
    if running_config() is not None:
        return run.coordinate("llamafactory")
    advice = every_rank_advice("trainer.save_model()")
    return coordinate("llamafactory", run.options.call_timeout, advice, together=is_sharded)


def running_config() -> Any:
    """The arguments that the workflow was started with. None if a script drives the trainer itself."""
    workflows = callers_with("config", "llamafactory.train.tuner")
    return next((variables["args"] for variables in workflows if "args" in variables), None)


@contextlib.contextmanager
def resealing_output(run: TrainerRun, coordinator: Coordinator, folder: Path) -> Iterator[None]:
    """All ranks call this around a save to `folder`. It does nothing unless that is output_dir."""
    seals = run.writes and folder == Path(run.args.output_dir)
    coordinator.agree(lambda: unseal_output(run) if seals else None)
    yield
    coordinator.agree(lambda: seal_output(run) if seals else None)


def unseal_output(run: TrainerRun) -> None:
    """On a writer. Until the new seal, the folder is judged by its contents, which may still be sound."""
    Path(run.args.output_dir, names.SEAL).unlink(missing_ok=True)


def seal_output(run: TrainerRun) -> None:
    """On a writer. The adapters were proven when written, and are now read against their own digests."""
    directory, adapters = Path(run.args.output_dir), []
    files = {path for path in directory.iterdir() if path.is_file()}
    for name, relative in run.view(run.targets[0]).folders().items():
        folder = adapter_home(directory) / relative
        examined = examine(folder)
        weights, digest = examined.weights, examined.digest
        if not examined.ok or weights is None or digest is None:
            raise failure(*errors_in(examined.findings))
        adapters.append(SealedAdapter(name, folder.relative_to(directory).as_posix(), digest, digest))
        files |= {weights, folder / names.CONFIG}
    sizes = {
        path.relative_to(directory).as_posix(): atomic.sync_path(path)
        for path in sorted(files)
        if path.name != names.SEAL and not path.name.startswith(names.TEMPORARY_PREFIX)
    }
    origin = (
        run.state.global_step,
        run.manager.store.output_dir.run_id,
        OF_A_RUN,
        run.world_size,
        run.backend.name,
    )
    contents = library_versions(), tuple(adapters), sizes
    write_seal(directory, Seal(COMPLETE, *origin, *contents, digests=trained_digests(directory)))
