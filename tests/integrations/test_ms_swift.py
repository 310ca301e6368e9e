"""ms-swift under `hf-safe-save run`. Skipped without that package."""

import functools
import json

import pytest

from hf_safe_save import verify
from support import launchers, oracle, ranks

pytest.importorskip("swift")
yaml = pytest.importorskip("yaml")
pipelines = pytest.importorskip("swift.pipelines")
# Loaded here, once, and not again in every forked rank.
sft_main, export_main = pipelines.sft_main, pipelines.export_main

EXAMPLE = yaml.safe_load((launchers.ROOT / "examples/ms_swift.yaml").read_text())


def train(base, folder, protected, backend="single", **changes):
    config = {
        **EXAMPLE,
        "model": base,
        "dataset": launchers.write_chats(folder.parent / f"data{ranks.rank()}"),
        "output_dir": folder,
        "learning_rate": 1e-2,
        "use_cpu": True,
        # This check reports to ModelScope.
        "check_model": False,
        "gradient_checkpointing": False,
        "dataloader_num_workers": 0,
        **changes,
    }
    if backend == "zero3":
        config.update(deepspeed=launchers.zero3_file(folder.parent), ddp_backend="gloo")
    if protected:
        launchers.as_under_run(auto_resume=True)
    sft_main([word for key, value in config.items() for word in (f"--{key}", str(value))])


def export(adapter, merged):
    words = ["--adapters", str(adapter), "--merge_lora", "true", "--output_dir", str(merged)]
    ranks.run(1, lambda: export_main(words))
    return merged


@pytest.mark.parametrize("backend", ["single", "zero3"])
def test_it_survives_a_kill_and_its_export_gives_the_live_model(base, tmp_path, backend):
    def start(folder, protected):
        train(base, folder, protected, backend, lorap_lr_ratio=2)

    folder, logits = launchers.train_kill_and_resume(backend, tmp_path, start)
    final = folder / "final_adapter"
    assert json.loads((final / "additional_config.json").read_text())["lorap_lr_ratio"] == 2
    launchers.assert_gives(base, final, export(final, tmp_path / "merged"), logits)


@pytest.mark.parametrize(
    "changes",
    [
        {"init_weights": "pissa"},
        {"use_dora": True, "modules_to_save": "lm_head"},
        {"tuner_type": "vera"},
        {"tuner_type": "adalora"},
    ],
    ids=str,
)
def test_other_kinds_of_adapter(base, tmp_path, changes):
    ranks.run(1, lambda: train(base, tmp_path / "stock", False, **changes))
    (outcome,) = ranks.run(
        1, launchers.spied("single", lambda: train(base, tmp_path / "run", True, **changes))
    )
    # PEFT's conversion of PiSSA rewrites this one with inference_mode=False, which loading ignores.
    (tmp_path / "stock/initial_model/adapter_config.json").unlink(missing_ok=True)
    oracle.assert_has_all_of(tmp_path / "run", tmp_path / "stock")
    final = tmp_path / "run/final_adapter"
    assert verify(final).proven
    launchers.assert_gives(base, final, export(final, tmp_path / "merged"), outcome.value["output"])


def test_a_tuner_of_its_own_is_saved_as_without_us_and_sealed(base, tmp_path):
    for name, protected in (("stock", False), ("run", True)):
        ranks.run(1, functools.partial(train, base, tmp_path / name, protected, tuner_type="adapter"))
    oracle.assert_has_all_of(tmp_path / "run", tmp_path / "stock")
    assert verify(tmp_path / "run/checkpoint-6").ok
    assert (tmp_path / "run/checkpoint-6/safe_save.json").exists()


def test_no_file_holds_the_hub_token(base, tmp_path):
    token = "ms-NotARealToken-0000"

    def job():
        from swift.hub import MSHub

        MSHub.try_login = lambda *_: False
        train(base, tmp_path / "run", True, hub_token=token)

    ranks.run(1, job)
    assert (tmp_path / "run/final_adapter/training_args.bin").exists()
    holders = [path for path in tmp_path.rglob("*") if path.is_file() and token.encode() in path.read_bytes()]
    assert holders == []


def test_the_example_through_its_own_command(base, tmp_path):
    (tmp_path / "examples").symlink_to(launchers.ROOT / "examples")
    changes = ["--model", base, "--use_cpu", "true", "--check_model", "false"]
    log = launchers.run(
        "--auto-resume", "--", "swift", "sft", "examples/ms_swift.yaml", *changes, cwd=tmp_path
    )
    assert log.count("Saved and verified") == 4
    assert verify(tmp_path / "outputs/ms-swift/final_adapter").proven
