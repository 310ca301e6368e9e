"""What scripts do in their subclasses and callbacks, all of which works with the stock Trainer."""

import os
import shutil
import sys
from pathlib import Path

import peft
import pytest
import torch
from safetensors.torch import load_file

from hf_safe_save import SafeAdapterSave, latest_checkpoint, verify
from support import oracle, ranks
from support.backends import world_of
from support.damage import WEIGHTS, codes
from support.training import Trainer, build_trainer, checkpoints, lora, lora_config, on, own_slice, train


def run(base, folder, *callbacks, backend="single", **options):
    def job():
        return oracle.observe(train(backend, base, folder, [*callbacks, SafeAdapterSave()], **options))

    return ranks.run(world_of(backend), job)[0]


def folder_of(trainer):
    return Path(trainer.args.output_dir, f"checkpoint-{trainer.state.global_step}")


class SavesOnce(Trainer):
    def _save_checkpoint(self, *args, **kwargs):
        if not folder_of(self).exists():
            super()._save_checkpoint(*args, **kwargs)


class SavesTheAdapterAlone(Trainer):
    def _save_checkpoint(self, *args, **kwargs):
        os.makedirs(folder_of(self))
        self.save_model(str(folder_of(self)), _internal_call=True)
        for older in sorted(Path(self.args.output_dir).glob("checkpoint-*"))[: -self.args.save_total_limit]:
            shutil.rmtree(older)


@pytest.mark.core
@pytest.mark.parametrize("kind", [SavesOnce, SavesTheAdapterAlone])
def test_a_subclass_finds_no_folder_before_it_saves(base, tmp_path, kind):
    live = run(base, tmp_path, trainer_class=kind, save_total_limit=1).value
    assert checkpoints(tmp_path) == ["checkpoint-4"]
    assert (tmp_path / "checkpoint-4/safe_save.json").exists()
    oracle.assert_holds(base, tmp_path / "checkpoint-4", live)


def test_a_refused_checkpoint_that_a_subclass_wrote_by_itself_is_set_aside(base, tmp_path):
    class WritesItself(Trainer):
        def _save_checkpoint(self, *args, **kwargs):
            folder_of(self).mkdir()
            self.state.save_to_json(str(folder_of(self) / "trainer_state.json"))

    poison = on("on_step_end", lambda a, s, c, model: own_slice(model).fill_(float("nan")), step=4)
    callbacks = [poison, SafeAdapterSave()]
    ranks.refused(
        1, lambda: train("single", base, tmp_path, callbacks, trainer_class=WritesItself), "not-finite"
    )
    assert checkpoints(tmp_path) == ["checkpoint-2"]


@pytest.mark.parametrize("backend", ["single", "zero3"])
def test_a_copy_that_a_subclass_makes_resumes(base, tmp_path, backend):
    class KeepsACopy(Trainer):
        def _save_checkpoint(self, *args, **kwargs):
            super()._save_checkpoint(*args, **kwargs)
            if self.args.should_save and self.state.global_step == 2:
                shutil.copytree(folder_of(self), tmp_path / "kept")

    live = run(base, tmp_path / "first", backend=backend, trainer_class=KeepsACopy).value
    run(base, tmp_path / "second", backend=backend, resume=tmp_path / "kept")
    oracle.assert_holds(base, tmp_path / "second/final_adapter", live)


def test_a_callback_that_exits_from_on_save_loses_no_checkpoint(base, tmp_path):
    time_limit = on("on_save", lambda *_: sys.exit(0), step=4)
    (ended,) = ranks.launch(1, lambda: train("single", base, tmp_path, [time_limit, SafeAdapterSave()]))
    assert ended.error_type == "SystemExit"
    assert latest_checkpoint(tmp_path) == str(tmp_path / "checkpoint-4")


def with_rows_set_by_hand(model):
    model.get_input_embeddings().weight.data[4:28] = torch.randn(24, 32)
    return lora(model)


class SavesEmbeddings(Trainer):
    def _save(self, output_dir=None, state_dict=None):
        self.model.save_pretrained(output_dir, save_embedding_layers=True)


@pytest.mark.parametrize("by", ["subclass", "callback"])
def test_a_fuller_file_that_the_script_asked_for_is_kept(base, tmp_path, by):
    def save(args, state, control, model):
        if by == "callback":
            model.save_pretrained(tmp_path / f"checkpoint-{state.global_step}", save_embedding_layers=True)

    kind = SavesEmbeddings if by == "subclass" else Trainer
    outcome = run(base, tmp_path, on("on_save", save), adapt=with_rows_set_by_hand, trainer_class=kind)
    oracle.assert_holds(base, tmp_path / "checkpoint-4", outcome.value)
    assert outcome.logged("[adapter-replaced]") == outcome.logged("[base-tensors-saved]") == 1
    assert outcome.logged("hf_safe_save WARNING") == 2


def test_a_subclass_that_averages_checkpoints_in_place_of_the_best(base, tmp_path):
    def average():
        first, second = (load_file(tmp_path / f"checkpoint-{step}" / WEIGHTS) for step in (2, 4))
        return {key: (first[key] + second[key]) / 2 for key in first}

    class Averages(Trainer):
        def _load_best_model(self):
            super()._load_best_model()
            peft.set_peft_model_state_dict(self.model, average())

    best = {
        "eval_strategy": "steps",
        "eval_steps": 2,
        "load_best_model_at_end": True,
        "label_names": ["labels"],
    }
    run(base, tmp_path, trainer_class=Averages, **best)
    torch.testing.assert_close(load_file(tmp_path / "final_adapter" / WEIGHTS), average(), rtol=0, atol=0)


EXPORTS = {
    "cast": lambda model, run: model.to(torch.bfloat16),
    "reloaded": lambda model, run: model.load_adapter(
        str(run / "checkpoint-2"), "default", is_trainable=True
    ),
    "deleted": lambda model, run: model.delete_adapter("default"),
}


@pytest.mark.parametrize("export", EXPORTS)
def test_rank_0_takes_the_model_apart_for_an_export_at_the_end(base, tmp_path, export):
    def act(args, state, control, model):
        if state.is_world_process_zero:
            EXPORTS[export](model, tmp_path)

    ranks.run(2, lambda: bool(train("ddp", base, tmp_path, [on("on_train_end", act), SafeAdapterSave()])))
    final, last = (load_file(tmp_path / folder / WEIGHTS) for folder in ("final_adapter", "checkpoint-4"))
    torch.testing.assert_close(final, last, rtol=0, atol=0)


def test_merging_in_the_last_on_save_ends_well_and_in_an_earlier_one_does_not(base, tmp_path):
    def job(step):
        merge = on("on_save", lambda a, s, c, model: model.merge_and_unload(), step=4)
        keep_training = on("on_save", lambda a, s, c, model: model.requires_grad_(True), step=4)
        train("single", base, tmp_path / str(step), [merge, keep_training, SafeAdapterSave()], max_steps=step)

    assert ranks.run(1, lambda: job(4))[0].logged("unloaded after the last checkpoint") == 1
    ranks.refused(1, lambda: job(5), "no-tensors")


def test_a_subclass_that_saves_the_merged_model(base, tmp_path):
    class Merges(Trainer):
        def _save(self, output_dir=None, state_dict=None):
            self.model.merge_and_unload().save_pretrained(output_dir)

    def job():
        trainer = train(
            "single", base, tmp_path, [SafeAdapterSave()], trainer_class=Merges, save_strategy="no"
        )
        trainer.save_model(str(tmp_path / "merged"))

    ranks.run(1, job)
    assert (tmp_path / "merged/model.safetensors").exists()
    assert not list((tmp_path / "merged").rglob("adapter_*"))


def test_a_run_that_never_saves_may_have_what_the_trainer_could_not_save(base, tmp_path):
    def job():
        trainer = build_trainer(
            "single", base, tmp_path, [SafeAdapterSave()], tokenizer=False, save_strategy="no"
        )
        trainer.data_collator.tokenizer, trainer.args.weigh = object(), lambda loss: loss
        trainer.train()
        return oracle.observe(trainer)

    (outcome,) = ranks.run(1, job)
    oracle.assert_holds(base, tmp_path / "final_adapter", outcome.value)
    assert outcome.logged("training_args.bin is left out") == 1


def test_buffers_that_are_sparse_or_always_nan(base, tmp_path):
    def adapt(model):
        model.register_buffer("unset", torch.full((2,), float("nan")))
        model.register_buffer("graph", torch.eye(3).to_sparse())
        return lora(model)

    outcome = run(base, tmp_path, adapt=adapt)
    oracle.assert_holds(base, tmp_path / "checkpoint-4", outcome.value)
    assert not outcome.logged("hf_safe_save WARNING")


def test_an_earlier_runs_final_adapter_of_another_name_is_moved_and_not_left_beside_it(base, tmp_path):
    first = run(base, tmp_path)
    second = run(
        base, tmp_path, adapt=lambda model: peft.get_peft_model(model, lora_config(), adapter_name="task")
    )
    oracle.assert_holds(base, tmp_path / "_earlier/run-1/final_adapter", first.value)
    assert not (tmp_path / "final_adapter/adapter_config.json").exists()
    assert not second.logged("[stale-adapter]")


def test_a_model_that_was_wrapped_twice_is_pointed_out(base, tmp_path):
    outcome = run(base, tmp_path, adapt=lambda model: lora(lora(model)))
    assert oracle.distance(base, tmp_path / "final_adapter", outcome.value["logits"]) > 1e-3
    assert outcome.logged("[keys-malformed]") == 1
    assert codes(verify(tmp_path / "final_adapter"), "warning") == {"keys-malformed"}
