"""Short LLaMA-Factory runs, and a spy that sees their live model. Importing it skips where that is absent."""

import importlib.util
import json
import os
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest
from packaging.version import Version

if importlib.util.find_spec("llamafactory") is None:
    pytest.skip("needs a LLaMA-Factory stack", allow_module_level=True)

ROOT = Path(__file__).parents[2]
PATHS = [ROOT] if importlib.util.find_spec("torchaudio") else [ROOT, Path(__file__).with_name("no_audio")]
sys.path += map(str, PATHS[1:])
# Its PPO needs an older TRL than its own check allows.
os.environ["DISABLE_VERSION_CHECK"] = "1"

import torch  # noqa: E402
import yaml  # noqa: E402
from llamafactory.train import tuner  # noqa: E402
from safetensors.torch import load_file  # noqa: E402

from hf_safe_save import cli, verify  # noqa: E402
from support import backends, oracle, ranks  # noqa: E402

# By its version: TRL must not be imported before LLaMA-Factory has patched transformers for it.
needs_ppo = pytest.mark.skipif(Version(version("trl")) > Version("0.9.6"), reason="needs the stack lf-ppo")


def write_data(folder):
    folder.mkdir(exist_ok=True)
    rows = [{"ask": f"w{i} w{i + 1}", "good": f"w{i + 2} w7", "bad": f"w{60 - i} w9 w9"} for i in range(32)]
    (folder / "rows.json").write_text(json.dumps(rows))
    pairs = {"prompt": "ask", "chosen": "good", "rejected": "bad"}
    info = {
        "answers": {"file_name": "rows.json", "columns": {"prompt": "ask", "response": "good"}},
        "pairs": {"file_name": "rows.json", "ranking": True, "columns": pairs},
    }
    (folder / "dataset_info.json").write_text(json.dumps(info))
    return folder


def settings(stage, base, output_dir, backend="single", **changes):
    config = {
        "stage": stage,
        "do_train": True,
        "model_name_or_path": str(base),
        "finetuning_type": "lora",
        "lora_rank": 4,
        "lora_target": "q_proj,v_proj",
        "dataset": "pairs" if stage in ("rm", "dpo") else "answers",
        "dataset_dir": str(write_data(output_dir.parent / "data")),
        "cache_dir": str(output_dir.parent / "cache"),
        "template": "default",
        "cutoff_len": 32,
        "output_dir": str(output_dir),
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 1,
        "learning_rate": 0.01,
        "lr_scheduler_type": "constant",
        "max_steps": 4,
        "save_steps": 2,
        "report_to": "none",
        "disable_tqdm": True,
        "use_cpu": True,
    }
    if stage == "ppo":
        config.update(max_new_tokens=4, ppo_epochs=1)
    if backend == "ddp":
        config["ddp_backend"] = "gloo"
    if backend.startswith("zero"):
        # Without stage3_gather_16bit_weights_on_model_save, on which LLaMA-Factory's own save depends.
        zero = {"stage": int(backend[-1]), "stage3_param_persistence_threshold": 0}
        zero.update(reduce_bucket_size=10**6, allgather_bucket_size=10**6)
        automatic = dict.fromkeys(["train_micro_batch_size_per_gpu", "gradient_accumulation_steps"], "auto")
        deepspeed = output_dir.parent / f"{backend}.json"
        deepspeed.write_text(json.dumps({**automatic, "zero_optimization": zero}))
        config["deepspeed"] = str(deepspeed)
    return {**config, **changes}


def config_file(config):
    path = Path(config["output_dir"] + ".yaml")
    path.write_text(yaml.safe_dump(config))
    return path


def job(config, *overrides, start=None, **hooks):
    """What one rank does: run our command, or `start`, and give what the spy saw by step and at the "end".

    `hooks` get (args, state, model) at the events that they are named for, after LLaMA-Factory's own.
    """
    path = config_file(config)

    def body():
        seen = {}
        if "deepspeed" in config:
            backends.start_deepspeed()
        _install_spy(seen, hooks, config)
        if start is not None:
            start(dict(config))
        else:
            seen["status"] = cli.main(["llamafactory", "train", str(path), *overrides])
        return seen

    return body


def train(config, *overrides, **options):
    """Each rank's Outcome, of a run that must succeed."""
    outcomes = ranks.run(world_of(config), job(config, *overrides, **options))
    for outcome in outcomes:
        assert outcome.value.get("status", 0) == 0, outcome.log.partition("hf-safe-save: ")[2]
    return outcomes


def world_of(config):
    return 2 if "deepspeed" in config or "ddp_backend" in config else 1


def export(base, adapter, folder):
    """`llamafactory-cli export`."""
    config = {"model_name_or_path": str(base), "adapter_name_or_path": str(adapter), "template": "default"}
    path = folder.with_suffix(".yaml")
    path.write_text(yaml.safe_dump({**config, "export_dir": str(folder), "infer_dtype": "float32"}))

    def body():
        from llamafactory.cli import main

        sys.argv = ["llamafactory-cli", "export", str(path)]
        main()

    ranks.run(1, body)
    return folder


def command(*words, launcher=(), program=("-m", "hf_safe_save"), cwd=None, **environment):
    """Our command as a process of its own."""
    variables = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, PATHS)), **environment}
    line = [sys.executable, *launcher, *program, "llamafactory", *map(str, words)]
    done = subprocess.run(line, env=variables, cwd=cwd, capture_output=True, text=True, timeout=600)
    print(done.stdout[-3000:], done.stderr[-6000:])
    return done


def assert_same_head(folder, parameters):
    saved = load_file(folder / "value_head.safetensors")
    assert saved.keys() == {"v_head.summary.weight", "v_head.summary.bias"}
    for name, value in saved.items():
        assert torch.equal(value, parameters[name]), name


def assert_sealed(folder, step):
    seal = json.loads((folder / "safe_save.json").read_text())
    assert (seal["state"], seal["step"]) == ("complete", step)
    for name in ("adapter_model.safetensors", "value_head.safetensors"):
        if (folder / name).exists():
            assert seal["files"][name] == (folder / name).stat().st_size
            assert b"hf_safe_save" in (folder / name).read_bytes(), f"{name} has no digests"
    assert not (folder / "model.safetensors").exists()
    report = verify(folder)
    assert report.proven
    assert not [str(finding) for finding in report.findings if finding.severity != "info"]


def _install_spy(seen, hooks, config):
    class Spy(tuner.ReporterCallback):
        def on_train_begin(self, args, state, control, model=None, **kwargs):
            handler = sys._getframe(1).f_locals["self"]
            # Last of all. The handler is going through the old list.
            handler.callbacks = [c for c in handler.callbacks if c is not self] + [self]
            assert args.world_size == world_of(config)
            if "zero3" in config.get("deepspeed", ""):
                assert all(hasattr(parameter, "ds_tensor") for parameter in model.parameters())
            seen["begin"] = {"step": state.global_step, "parameters": oracle.live_parameters(model)}

        def on_step_end(self, args, state, control, model=None, **kwargs):
            hooks.get("on_step_end", lambda *_: None)(args, state, model)

        def on_save(self, args, state, control, model=None, **kwargs):
            seen[state.global_step] = {"parameters": oracle.live_parameters(model)}
            hooks.get("on_save", lambda *_: None)(args, state, model)

        def on_train_end(self, args, state, control, model=None, **kwargs):
            parameters = oracle.live_parameters(model)
            with torch.no_grad():
                logits = model.eval()(**oracle.PROBE)[0].float()
            seen["end"] = {"parameters": parameters, "logits": logits}

    tuner.ReporterCallback = Spy
    if backends.TRANSFORMERS.major < 5 and "deepspeed" in config and config["stage"] != "ppo":
        # Older DeepSpeed refuses the empty no-decay group that the Trainer makes for a LoRA model.
        from transformers import Trainer

        create = Trainer.create_optimizer

        def create_optimizer(self):
            optimizer = create(self)
            optimizer.param_groups[:] = [group for group in optimizer.param_groups if group["params"]]
            return optimizer

        Trainer.create_optimizer = create_optimizer
