"""Times the comparison of the live base with the stored one, beside the loading of that base."""

import contextlib
import functools
import io
import os
import statistics
import tempfile
import time
from pathlib import Path

import peft
import torch
import transformers

from benchmarks.saving import SMOL, peak_memory
from hf_safe_save import save_adapter
from hf_safe_save.adapter import live_base
from hf_safe_save.adapter.base_check import check_base
from hf_safe_save.adapter.description import describe_model
from hf_safe_save.adapter.plan import Contents
from hf_safe_save.adapter.save import only_root
from hf_safe_save.adapter.snapshot import take_snapshot
from hf_safe_save.adapter.view import ModelView
from hf_safe_save.adapter.warnings import base_record, caveats_of
from hf_safe_save.distributed.coordinator import Coordinator
from support import ranks

BASES = {
    "standard": {},
    "ten times as deep": {"num_hidden_layers": 300},
    "ten times as large, by width": {
        "hidden_size": 2048,
        "intermediate_size": 5632,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
    },
}


def measure(sizes):
    """Medians in seconds, and sizes in bytes."""
    with (
        tempfile.TemporaryDirectory(dir=os.environ.get("BENCH_DIR")) as folder,
        contextlib.redirect_stdout(io.StringIO()),
    ):
        ranks.run(1, functools.partial(_store, sizes, Path(folder)), limit=1800)
        trials = [
            ranks.run(1, functools.partial(_trial, Path(folder)), limit=1800)[0].value for _ in range(3)
        ]
    return {key: statistics.median(trial[key] for trial in trials) for key in trials[0]}


def _store(sizes, folder):
    config = transformers.LlamaConfig(**{**SMOL, **sizes})
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(
        folder / "base"
    )


def _timed(action):
    start = time.perf_counter()
    result = action()
    return time.perf_counter() - start, result


def _trial(folder):
    def load():
        # A cast reads every weight, as a move to a GPU does. Without either, loading only maps the file.
        return transformers.AutoModelForCausalLM.from_pretrained(folder / "base", dtype=torch.float32)

    loading, model = _timed(load)
    linear = [f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")]
    model = peft.get_peft_model(
        model, peft.LoraConfig(r=64, target_modules=linear, layers_to_transform=list(range(30)))
    )

    def view():
        return ModelView(only_root(model), Contents())

    first = view()
    snapshot = take_snapshot(Coordinator(), first, ["default"], True)
    # This process ends with the trial, so PEFT stays wrapped.
    in_peft, build = [], peft.get_peft_model

    def timed_build(*args, **kwargs):
        seconds, built = _timed(lambda: build(*args, **kwargs))
        in_peft.append(seconds)
        return built

    peft.get_peft_model = timed_build
    start, notices = _timed(lambda: check_base(Coordinator(), first, snapshot))
    assert not notices and not first.history.base.differences
    peak = peak_memory(lambda: check_base(Coordinator(), first, snapshot))

    def at_a_save(now):
        live_base.watch_base(now), base_record(now), describe_model(now, "default", ["default"])
        # For the file, and for the warnings.
        caveats_of(now, "default", []), caveats_of(now, "default", [])

    return {
        "size": sum(path.stat().st_size for path in (folder / "base").glob("*.safetensors")),
        "loading": loading,
        "start": start - in_peft[0],
        "config": in_peft[0],
        "peak": peak,
        "save": statistics.median(
            _timed(functools.partial(save_adapter, model, folder / f"save{i}"))[0] for i in range(5)
        ),
        "watch": statistics.median(_timed(functools.partial(at_a_save, view()))[0] for _ in range(5)),
    }
