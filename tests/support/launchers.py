"""Runs of other people's commands and training code, which know nothing of the callback."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import torch
import transformers
from transformers import trainer as trainer_module

from hf_safe_save import verify
from hf_safe_save.integrations.injection import inject
from hf_safe_save.integrations.request import Request
from support import backends, oracle, ranks

ROOT = Path(__file__).parents[2]
STARTED = "This run is protected:"


def command(*words, cwd, path=(), **variables):
    """A real command, which must succeed, with this environment's programs. Gives all that it printed."""
    variables["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    variables["PYTHONPATH"] = os.pathsep.join(map(str, [*path, ROOT]))
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    done = subprocess.run(
        list(map(str, words)), env={**os.environ, **variables}, cwd=cwd, timeout=900, **streams
    )
    assert done.returncode == 0, done.stdout[-6000:]
    return done.stdout


def run(*words, **options):
    """`hf-safe-save run`, around a command that must train under protection."""
    log = command("hf-safe-save", "run", *words, **options)
    assert STARTED in log, log[-6000:]
    assert "No Trainer was protected" not in log
    return log


def as_under_run(**options):
    """In a forked rank: what `hf-safe-save run` does to a new process."""
    inject(Request(options, []))


def write_chats(folder):
    """In the tiny model's words."""
    folder.mkdir(exist_ok=True)
    turns = [{"user": f"w{i} w{i + 1}", "assistant": f"w{2 * i} w3"} for i in range(32)]
    rows = [{"messages": [{"role": role, "content": text} for role, text in turn.items()]} for turn in turns]
    (folder / "train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder / "train.jsonl"


def zero3_file(folder):
    """In a rank, which then has DeepSpeed running. With the gathering that an unprotected save needs."""
    config = backends.start_zero(3, {"stage3_gather_16bit_weights_on_model_save": True})
    path = folder / f"zero3-{ranks.rank()}.json"
    path.write_text(json.dumps(config))
    return str(path)


def logits_of(model):
    with torch.no_grad():
        return model.eval()(**oracle.PROBE).logits.float()


def spied(backend, train, *, output=logits_of, dies_in_checkpoint=None):
    """A rank's job, which gives the step that `train` began at, and the live model's `output` at its end."""
    seen = {}

    class Spy(transformers.TrainerCallback):
        def on_train_begin(self, args, state, control, model=None, **kwargs):
            assert args.world_size == backends.world_of(backend)
            assert all(hasattr(p, "ds_tensor") == (backend == "zero3") for p in model.parameters())
            seen["began"] = state.global_step

        def on_train_end(self, args, state, control, model=None, **kwargs):
            seen["output"] = output(model)

    def save_or_die(trainer, *args, save=transformers.Trainer._save_rng_state):
        if trainer.state.global_step == dies_in_checkpoint:
            os.kill(os.getpid(), signal.SIGKILL)
        save(trainer, *args)

    def job():
        trainer_module.DEFAULT_CALLBACKS.append(Spy)
        transformers.Trainer._save_rng_state = save_or_die
        train()
        return seen

    return job


def train_kill_and_resume(backend, tmp_path, train, **options):
    """Gives the folder of the run, and its live output. `train(folder, protected)` saves at steps 2, 4, 6."""
    world, folder, stock = backends.world_of(backend), tmp_path / "run", tmp_path / "stock"
    ranks.run(world, spied(backend, lambda: train(stock, False), **options))
    assert not list(stock.rglob("safe_save*"))

    dying = spied(backend, lambda: train(folder, True), dies_in_checkpoint=4, **options)
    assert ranks.launch(world, dying, grace=5)[0].ending == "killed"
    assert (folder / "checkpoint-4/adapter_model.safetensors").exists()
    assert not (folder / "checkpoint-4/trainer_state.json").exists()

    first, *others = ranks.run(world, spied(backend, lambda: train(folder, True), **options))
    assert first.value["began"] == 2
    assert (
        first.logged(f"{STARTED} one process, " if backend == "single" else f"{STARTED} backend {backend}, ")
        == 1
    )
    assert not any(other.logged(STARTED) for other in others)
    assert first.logged("checkpoint-4: its save did not finish.") == 1
    oracle.assert_has_all_of(folder, stock)
    for saved in ("checkpoint-4", "checkpoint-6", "final_adapter"):
        assert verify(folder / saved).proven
    oracle.assert_has_all_of(folder / "final_adapter", stock / "checkpoint-6", resumable=False)
    return folder, first.value["output"]


def assert_gives(base, adapter, merged, logits):
    """The adapter on its base, and the framework's own merge of it, compute what the live model did."""
    load = transformers.AutoModelForCausalLM.from_pretrained
    assert (logits_of(load(base)) - logits).abs().max() > 1e-2
    assert oracle.distance(base, adapter, logits) <= 1e-5
    if merged is not None:
        torch.testing.assert_close(logits_of(load(merged)), logits, rtol=0, atol=1e-4)
