"""Which checkpoints stay, and what reaches the Hub."""

import concurrent.futures
import json
import os
import shutil
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import pytest
import torch
import transformers

from hf_safe_save import SafeAdapterSave, latest_checkpoint, verify
from support import oracle, ranks
from support.faults import FileOperations
from support.training import Trainer, build_trainer, checkpoints, on, overwriting, own_slice, train
from support.writer import join_writer

pytestmark = pytest.mark.core


def run(base, folder, callbacks=None, **options):
    callbacks = [SafeAdapterSave()] if callbacks is None else callbacks
    return ranks.run(1, lambda: oracle.observe(train("single", base, folder, callbacks, **options)))[0]


@pytest.mark.parametrize("protected_before", [True, False])
def test_higher_numbers_from_an_earlier_run_do_not_win(base, tmp_path, protected_before):
    run(base, tmp_path, None if protected_before else [], max_steps=9, save_steps=3)
    live = run(base, tmp_path, [SafeAdapterSave(), overwriting()], max_steps=2, save_total_limit=2).value
    assert checkpoints(tmp_path) == ["checkpoint-2", "checkpoint-9"]
    oracle.assert_holds(base, tmp_path / "checkpoint-2", live)
    # A copy has other times, and the same order.
    shutil.copytree(
        tmp_path, tmp_path / "copy", ignore=shutil.ignore_patterns("copy"), copy_function=shutil.copy
    )
    assert latest_checkpoint(tmp_path / "copy") == str(tmp_path / "copy/checkpoint-2")


def test_a_later_run_without_the_callback_is_newer(base, tmp_path):
    run(base, tmp_path)
    run(base, tmp_path, [], resume=True, max_steps=6)
    assert latest_checkpoint(tmp_path) == str(tmp_path / "checkpoint-6")


def test_the_limit_is_kept_and_recorded_and_other_folders_are_left(base, tmp_path):
    (tmp_path / "checkpoint-1-merged").mkdir()
    run(base, tmp_path, save_steps=1, save_total_limit=2)
    assert checkpoints(tmp_path) == ["checkpoint-1-merged", "checkpoint-3", "checkpoint-4"]
    assert torch.load(tmp_path / "checkpoint-4/training_args.bin", weights_only=False).save_total_limit == 2


def test_checkpoints_that_come_back_from_a_scratch_folder_are_the_newest(base, tmp_path):
    run(base, tmp_path / "store", max_steps=6)
    run(base, tmp_path / "scratch", max_steps=8, resume=tmp_path / "store/checkpoint-6")
    shutil.copytree(tmp_path / "scratch/checkpoint-8", tmp_path / "store/checkpoint-8")
    assert latest_checkpoint(tmp_path / "store") == str(tmp_path / "store/checkpoint-8")


@pytest.mark.parametrize(("limit", "kept"), [(9, [1, 2, 3, 4]), (3, [2, 3, 4]), (2, [2, 4])])
def test_the_scripts_own_snapshots_stay_while_there_is_room(base, tmp_path, limit, kept):
    def snapshot(args, state, control, model):
        if state.global_step % 2:
            model.save_pretrained(tmp_path / f"checkpoint-{state.global_step}")

    run(base, tmp_path, [SafeAdapterSave(), on("on_step_end", snapshot)], save_total_limit=limit)
    assert checkpoints(tmp_path) == [f"checkpoint-{step}" for step in kept]


def test_a_link_to_another_runs_checkpoint_goes_and_that_checkpoint_stays(base, tmp_path):
    run(base, tmp_path / "first")
    (tmp_path / "second").mkdir()
    (tmp_path / "second/checkpoint-4").symlink_to(tmp_path / "first/checkpoint-4")
    run(base, tmp_path / "second", resume=True, max_steps=6, save_total_limit=1)
    assert checkpoints(tmp_path / "second") == ["checkpoint-6"]
    assert latest_checkpoint(tmp_path / "first") == str(tmp_path / "first/checkpoint-4")


def test_the_best_checkpoint_is_kept(base, tmp_path):
    best = {
        "eval_strategy": "steps",
        "eval_steps": 1,
        "metric_for_best_model": "loss",
        "label_names": ["labels"],
    }
    rows = [{"input_ids": oracle.PROBE["input_ids"][0], "labels": oracle.PROBE["input_ids"][0]}] * 16
    # At the end, all but the best are deleted, as by the Trainer.
    look = on("on_epoch_end", lambda *_: (join_writer(), print("PRESENT", *checkpoints(tmp_path), ".")))
    options = {"save_steps": 1, "save_total_limit": 1, "greater_is_better": True, "rows": rows}
    outcome = run(base, tmp_path, [SafeAdapterSave(), look], **options, **best)
    assert outcome.logged("PRESENT checkpoint-1 checkpoint-4 .") == 1


@pytest.mark.parametrize("fault", ["kill", "ENOSPC", None])
def test_the_only_checkpoint_survives_a_failed_save_of_the_same_name(base, tmp_path, fault):
    earlier = run(base, tmp_path, max_steps=2).value
    (tmp_path / "checkpoint-2/model-notes.txt").write_text("mine")

    def job():
        operations = FileOperations(tmp_path, 12 if fault else None, fault)
        arm = on("on_step_end", lambda *_: setattr(operations, "armed", True), step=2)
        return oracle.observe(
            train(
                "single",
                base,
                tmp_path,
                [SafeAdapterSave(), arm, overwriting()],
                max_steps=2,
                learning_rate=0.5,
            )
        )

    (later,) = ranks.launch(1, job)
    assert later.logged("STRUCK") == bool(fault)
    oracle.assert_holds(base, latest_checkpoint(tmp_path), earlier if fault else later.value)
    run(base, tmp_path, resume=True, max_steps=3)
    assert (tmp_path / "checkpoint-2/model-notes.txt").read_text() == "mine"
    assert not (tmp_path / "_replaced").exists()


def mock_hub():
    """Each upload, as the verdict on the folder at that moment and the state of its seal."""
    uploads = []

    def upload_folder(*_, folder_path, run_as_future=False, **kwargs):
        seal = Path(folder_path, "safe_save.json")
        state = json.loads(seal.read_text())["state"] if seal.exists() else None
        uploads.append(
            (Path(folder_path).name, verify(Path(folder_path, "adapter_model.safetensors")).ok, state)
        )
        done = concurrent.futures.Future()
        done.set_result(None)
        return done

    def create_repo(*_, **kwargs):
        return SimpleNamespace(repo_id="someone/adapter")

    huggingface_hub.HfApi.upload_folder, huggingface_hub.HfApi.create_repo = upload_folder, create_repo
    for name, mock in (("upload_folder", upload_folder), ("create_repo", create_repo)):
        if hasattr(transformers.trainer, name):
            setattr(transformers.trainer, name, mock)
    Trainer.create_model_card = lambda *args, **kwargs: None
    return uploads


def test_only_sealed_checkpoints_are_pushed_and_the_copy_is_atomic(base, tmp_path):
    def job():
        uploads, operations = mock_hub(), FileOperations(tmp_path)
        operations.armed = True
        damage = on(
            "on_save",
            lambda *_: os.truncate(tmp_path / "run/checkpoint-2/adapter_model.safetensors", 9),
            step=2,
        )
        poison = on("on_step_end", lambda a, s, c, model: own_slice(model).fill_(float("nan")), step=4)
        options = {"push_to_hub": True, "hub_strategy": "checkpoint"}
        trainer = build_trainer(
            "single", base, tmp_path / "run", [SafeAdapterSave(), damage, poison], **options
        )
        with pytest.raises(RuntimeError, match="not-finite"):
            trainer.train()
        with pytest.raises(RuntimeError, match="not-finite"):
            trainer.push_to_hub()
        assert "open /run/adapter_model.safetensors" not in operations.seen
        return uploads

    assert ranks.run(1, job)[0].value == [("run", True, None), ("checkpoint-2", True, "complete")]


def test_pushing_on_rank_0_alone(base, tmp_path):
    def job():
        uploads = mock_hub()
        trainer = train(
            "ddp", base, tmp_path / "run", [SafeAdapterSave(timeout=5)], push_to_hub=True, hub_strategy="end"
        )
        if ranks.rank() == 0:
            trainer.push_to_hub()
            trainer.save_model()
        return uploads

    assert ranks.run(2, job)[0].value == [("run", True, None)] * 2


class SkipsTheLast(Trainer):
    def _save_checkpoint(self, *args, **kwargs):
        if self.state.global_step < 4:
            super()._save_checkpoint(*args, **kwargs)


@pytest.mark.parametrize("by", ["subclass", "callback"])
def test_a_checkpoint_that_is_skipped_or_taken_away_is_not_made_up(base, tmp_path, by):
    take = on(
        "on_save", lambda *_: shutil.rmtree(tmp_path / "checkpoint-4"), step=4 if by == "callback" else -1
    )
    kind = SkipsTheLast if by == "subclass" else Trainer
    outcome = run(base, tmp_path, [SafeAdapterSave(), take], trainer_class=kind, save_total_limit=1)
    assert checkpoints(tmp_path) == ["checkpoint-2"]
    assert not outcome.logged("hf_safe_save WARNING")
