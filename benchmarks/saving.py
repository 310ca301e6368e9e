"""Times the protected save against the stock one, interleaved in one run on real ranks."""

import contextlib
import ctypes
import functools
import io
import os
import shutil
import statistics
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path

import peft
import torch
import torch.distributed as dist
import transformers

from hf_safe_save import SafeAdapterSave
from support import backends, ranks
from support.models import token_rows

# The layers of SmolLM2-135M.
SMOL = {
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "vocab_size": 49152,
    "tie_word_embeddings": True,
}


@dataclass(frozen=True)
class Work:
    label: str
    model: dict = field(default_factory=dict)
    lora: dict = field(default_factory=dict)
    options: dict = field(default_factory=dict)
    repeats: int = 3
    fsdp_files: str = "FULL_STATE_DICT"
    has_adapter: bool = True


STANDARD = Work("standard", repeats=5)
SCALED = [
    Work("base ten times as deep", {"num_hidden_layers": 300}, {"layers_to_transform": list(range(30))}),
    Work("ten times the bytes", lora={"r": 640}),
    Work(
        "ten times the tensors",
        {"num_hidden_layers": 300, "hidden_size": 72, "intermediate_size": 192},
        {"r": 51},
    ),
    Work(
        "with embeddings",
        {"vocab_size": 700_000, "tie_word_embeddings": False},
        options={"save_embedding_layers": True},
    ),
]


def measure(backend, work, *, stock=True, **options):
    """Each rank's results: medians in seconds, and sizes in bytes."""
    with tempfile.TemporaryDirectory(dir=os.environ.get("BENCH_DIR")) as folder:
        job = functools.partial(_on_rank, backend, work, Path(folder), stock, options)
        with contextlib.redirect_stdout(io.StringIO()):
            return [outcome.value for outcome in ranks.run(backends.world_of(backend), job, limit=1800)]


def _on_rank(backend, work, folder, with_stock, options):
    callback = SafeAdapterSave(**work.options, **options)
    trainer = _trained(backend, work, folder, callback)
    trainer.save_model(str(folder / "first"))
    weights = folder / "first/adapter_model.safetensors"
    results = {"peak": peak_memory(lambda: trainer.save_model(str(folder / "peak")))}
    _wait_for_all()
    size = weights.stat().st_size

    def save(target):
        trainer.save_model(str(target))

    def synced(action, target):
        action(target)
        _wait_for_all()
        for path in [target, *target.rglob("*")] if ranks.rank() == 0 else ():
            descriptor = os.open(path, os.O_RDONLY)
            os.fsync(descriptor)
            os.close(descriptor)

    payload = os.urandom(size) if ranks.rank() == 0 and size < 2e9 else bytes(size * (ranks.rank() == 0))

    def floor(target):
        if ranks.rank() == 0:
            target.mkdir()
            with open(target / "bytes", "wb") as file:
                file.write(payload)
                os.fsync(file.fileno())

    contenders = {"ours": (True, save), "floor": (False, floor)}
    if with_stock:
        contenders |= {"stock": (False, save), "stock synced": (False, functools.partial(synced, save))}
    times = {name: [] for name in contenders}
    for _ in range(work.repeats + 1):
        for name, (is_protected, action) in contenders.items():
            callback.attach(trainer) if is_protected else trainer.pop_callback(SafeAdapterSave)
            times[name].append(_time(action, folder / "target"))
    # The first round warms up.
    return {
        **results,
        "size": size,
        **{name: statistics.median(values[1:]) for name, values in times.items()},
    }


def build(backend, work, folder, callbacks, **arguments):
    args = backends.training_arguments(
        backend,
        folder / "run",
        zero={"stage3_gather_16bit_weights_on_model_save": True},
        fsdp={"state_dict_type": work.fsdp_files},
        per_device_train_batch_size=1,
        report_to=[],
        disable_tqdm=True,
        **arguments,
    )
    config = transformers.LlamaConfig(**{**SMOL, **work.model})
    # With a config on the disk, neither save asks the Hub about the vocabulary.
    config._name_or_path = str(folder / f"base{ranks.rank()}")
    config.save_pretrained(config._name_or_path)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    linear = [f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")]
    lora = peft.LoraConfig(**{"task_type": "CAUSAL_LM", "r": 64, "target_modules": linear, **work.lora})
    model = peft.get_peft_model(model, lora) if work.has_adapter else model
    return transformers.Trainer(model, args, train_dataset=token_rows(64), callbacks=callbacks)


def _trained(backend, work, folder, callback):
    trainer = build(backend, work, folder, [callback], max_steps=1, save_strategy="no")
    trainer.train()
    backends.assert_really_running(trainer, backend)
    return trainer


def _time(action, target):
    """Until the last rank is done. Each contender starts with a new folder and an idle disk."""
    if ranks.rank() == 0:
        shutil.rmtree(target, ignore_errors=True)
        os.sync()
    _wait_for_all()
    start = time.perf_counter()
    action(target)
    _wait_for_all()
    return time.perf_counter() - start


def _wait_for_all():
    if dist.is_initialized():
        dist.barrier()


def peak_memory(action):
    with memory_rise() as rise:
        action()
    return rise[0]


@contextlib.contextmanager
def memory_rise():
    """Gives a list that ends up with how far the resident set rose, with free memory given back first."""

    def status(name):
        (line,) = [
            line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith(name)
        ]
        return int(line.split()[1]) * 1024

    ctypes.CDLL("libc.so.6").malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before, rise = status("VmRSS"), []
    yield rise
    rise.append(status("VmHWM") - before)
