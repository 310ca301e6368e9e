"""What a mirror adds to a checkpoint's pause, and its speed and memory beside fsspec's own `put`."""

import contextlib
import importlib.util
import io
import os
import statistics
import tempfile
import time
from pathlib import Path

import fsspec
import transformers

from benchmarks.saving import Work, build, memory_rise
from hf_safe_save import SafeAdapterSave
from hf_safe_save.checkpointing.store.mirror import Mirror
from hf_safe_save.checkpointing.store.output_dir import OutputDir
from hf_safe_save.checkpointing.store.uploads import Uploads, pin
from hf_safe_save.distributed.coordinator import Coordinator
from hf_safe_save.formats.seal import COMPLETE, Seal, write_seal
from hf_safe_save.storage import atomic
from hf_safe_save.storage.remote import Storage
from support import ranks
from support.stores import join_uploads, s3_server
from support.writer import join_writer

HAS_S3 = all(map(importlib.util.find_spec, ("s3fs", "moto")))
_MB = 10**6


def _in_a_rank(body, *args):
    with (
        tempfile.TemporaryDirectory(dir=os.environ.get("BENCH_DIR")) as folder,
        contextlib.redirect_stdout(io.StringIO()),
    ):
        return ranks.run(1, lambda: body(Path(folder), *args), limit=1800)[0].value


def pauses(background):
    """Median seconds without and with the mirror, which gets every other checkpoint of one run."""
    return _in_a_rank(_pauses, background)


def _pauses(folder, background):
    send, taken = Mirror.send, ([], [])
    Mirror.send = lambda self, ranks, name, best: send(self, ranks, name, best) if int(name[-1]) % 2 else None

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            join_writer()
            join_uploads()
            self.stopped = time.perf_counter()

        def on_step_begin(self, args, state, control, **kwargs):
            if state.global_step > 2:
                taken[state.global_step % 2].append(time.perf_counter() - self.stopped)

    ours = SafeAdapterSave(background=background, mirror=f"file://{folder}/mirror")
    arguments = {"max_steps": 21, "save_steps": 1, "save_total_limit": 1}
    build("single", Work("standard"), folder, [ours, Clock()], **arguments).train()
    return [statistics.median(seconds) for seconds in taken]


def upload(store, megabytes):
    """For `put` and for the mirror: median seconds, and the largest rise of memory in bytes."""
    with s3_server() if store == "s3" else contextlib.nullcontext():
        return _in_a_rank(_upload, store, megabytes)


def _upload(folder, store, megabytes):
    checkpoint = folder / "checkpoint-1"
    checkpoint.mkdir()
    # As in a real one: the adapter, Adam's two moments, and a few small files.
    sizes = {"adapter": megabytes // 3 * _MB, "optimizer": megabytes // 3 * 2 * _MB}
    sizes |= dict.fromkeys("abcdef", 5000)
    for name, size in sizes.items():
        (checkpoint / name).write_bytes(os.urandom(min(size, _MB)) * max(size // _MB, 1))
    digests = {name: atomic.file_digest(checkpoint / name) for name in sizes}
    write_seal(checkpoint, Seal(COMPLETE, 1, "run", 1, 1, "replicated", files=sizes, digests=digests))
    os.sync()
    url = "s3://bucket" if store == "s3" else f"file://{folder}/mirror"
    fs, root = fsspec.core.url_to_fs(url)
    fs.mkdir(root)

    def put():
        fs.put(str(checkpoint), f"{root}/run", recursive=True)

    def put_and_sync():
        put()
        atomic.sync_paths(Path(root, "run").iterdir())

    def mirror():
        part = pin(checkpoint, folder / "pins", is_sealed_here=True)
        Uploads(Storage(f"{url}/run"), OutputDir()).send_checkpoint(Coordinator(), checkpoint.name, part)

    actions = {"put": put, "mirror": mirror} | ({} if store == "s3" else {"put + fsync": put_and_sync})
    results = {name: [] for name in actions}
    for _ in range(3):
        for name, action in actions.items():
            with memory_rise() as rise:
                start = time.perf_counter()
                action()
                seconds = time.perf_counter() - start
            results[name].append((seconds, rise[0]))
            fs.invalidate_cache()
            fs.rm(f"{root}/run", recursive=True)
            atomic.remove_folder(folder / "pins")
    return {
        name: (statistics.median(seconds for seconds, _ in runs), max(rise for _, rise in runs))
        for name, runs in results.items()
    }
