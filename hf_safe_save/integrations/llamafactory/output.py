"""The seal on output_dir, where LLaMA-Factory leaves the final adapter. Writers call these."""

from __future__ import annotations

from pathlib import Path

from hf_safe_save.checkpointing.checkpoint import library_versions
from hf_safe_save.checkpointing.confirm import adapter_home
from hf_safe_save.checkpointing.context import RunContext
from hf_safe_save.errors import failure
from hf_safe_save.findings import errors_in
from hf_safe_save.formats.seal import COMPLETE, OF_A_RUN, Seal, SealedAdapter, trained_digests, write_seal
from hf_safe_save.storage import atomic, names
from hf_safe_save.verification.adapter import examine


def unseal_output(run: RunContext) -> None:
    """Until the new seal, the folder is judged by its contents: an earlier adapter may still be sound."""
    Path(run.args.output_dir, names.SEAL).unlink(missing_ok=True)


def seal_output(run: RunContext) -> None:
    """The adapters were proven when they were written, and are now read against their own digests."""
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
    origin = run.state.global_step, run.memory.run_id, OF_A_RUN, run.args.world_size, run.backend()
    contents = library_versions(), tuple(adapters), sizes
    write_seal(directory, Seal(COMPLETE, *origin, *contents, digests=trained_digests(directory)))
