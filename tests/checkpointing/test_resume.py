"""A run that is resumed ends as one that was not, or says why it cannot."""

import functools
import json
import os
import shutil

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

from hf_safe_save import SafeAdapterSave, latest_checkpoint
from hf_safe_save.cli import main
from support import oracle, ranks
from support.backends import TRANSFORMERS, cases, needs_add_adapter, needs_newest, world_of
from support.training import (
    build_trainer,
    checkpoints,
    lora,
    lora_config,
    on,
    p_tuning,
    projected_prefix,
    train,
)

WEIGHTS = "adapter_model.safetensors"
ONE_ROW = [{"input_ids": oracle.PROBE["input_ids"][0], "labels": oracle.PROBE["input_ids"][0]}] * 16
# The loss falls, so with these the first checkpoint is the best.
FIRST_IS_BEST = {
    "eval_strategy": "steps",
    "eval_steps": 2,
    "load_best_model_at_end": True,
    "metric_for_best_model": "loss",
    "greater_is_better": True,
    "label_names": ["labels"],
    "rows": ONE_ROW,
}


def awkward(seed):
    """Dropout, and frozen tensors that differ from one start of the script to the next."""

    def adapt(model):
        torch.manual_seed(seed)
        model.resize_token_embeddings(100, mean_resizing=False)
        model = lora(model, lora_dropout=0.2)
        model.add_adapter("ref", lora_config(init_lora_weights=False))
        model.set_adapter("default")
        return model

    return adapt


def assert_equal(first, second):
    assert first.keys() == second.keys()
    for name, value in first.items():
        assert value.dtype == second[name].dtype, name
        assert torch.equal(value, second[name]), name


@pytest.mark.parametrize("backend", cases("single", "ddp", "zero2", "zero3", "fsdp1", "fsdp2"))
def test_a_killed_run_ends_as_an_unbroken_one(base, tmp_path, backend):
    def job(folder, seed, extra=(), **options):
        callbacks = [SafeAdapterSave(subdir="pt_lora_model"), *extra]
        trainer = train(backend, base, tmp_path / folder, callbacks, adapt=awkward(seed), **options)
        assert list(trainer.model.peft_config) == ["default", "ref"]
        return oracle.live_parameters(trainer.model)

    world = world_of(backend)
    unbroken = ranks.run(world, lambda: job("unbroken", 0))[0].value
    ranks.launch(world, lambda: job("killed", 0, [on("on_step_end", lambda *_: os._exit(9), step=3)]))
    for resumed in ranks.run(world, lambda: job("killed", 1, resume=True)):
        assert_equal(unbroken, resumed.value)


@needs_newest
@pytest.mark.parametrize("backend", ["fsdp1", "fsdp2"])
def test_resuming_from_sharded_state_dicts(base, tmp_path, backend):
    def job(**options):
        fsdp = {"state_dict_type": "SHARDED_STATE_DICT"}
        return oracle.live_parameters(
            train(backend, base, tmp_path, [SafeAdapterSave()], fsdp=fsdp, **options).model
        )

    unbroken = ranks.run(2, job)[0].value
    assert_equal(unbroken, ranks.run(2, lambda: job(resume=tmp_path / "checkpoint-2"))[0].value)


def bf16_adapter(model):
    return peft.get_peft_model(model.bfloat16(), lora_config(), autocast_adapter_dtype=False)


def by_transformers(model):
    model.add_adapter(lora_config())
    return model


def prompt(model):
    return peft.get_peft_model(model, peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3))


def unfrozen(model):
    model = lora(model, modules_to_save=["lm_head"])
    model.base_model.model.model.norm.requires_grad_(True)
    return model


@pytest.mark.core
@pytest.mark.parametrize(
    ("backend", "adapt"),
    [
        *(("single", a) for a in (bf16_adapter, prompt, unfrozen)),
        pytest.param("single", by_transformers, marks=needs_add_adapter),
        ("zero3", p_tuning),
    ],
)
def test_kinds_of_adapter_resume_exactly(base, tmp_path, backend, adapt):
    def job(**options):
        return oracle.live_parameters(
            train(backend, base, tmp_path, [SafeAdapterSave()], adapt=adapt, **options).model
        )

    unbroken = ranks.run(world_of(backend), job)[0].value
    resumed = ranks.run(world_of(backend), lambda: job(resume=tmp_path / "checkpoint-2"))[0]
    assert_equal(unbroken, resumed.value)
    assert not resumed.logged("[resume-inexact]")


@pytest.mark.core
@pytest.mark.skipif(TRANSFORMERS.major > 4, reason="transformers 5 always saves safetensors")
def test_pickled_adapters_resume_and_one_that_was_swapped_is_skipped(base, tmp_path):
    def job(**options):
        callbacks = [SafeAdapterSave()]
        trainer = train(
            "single", base, tmp_path, callbacks, adapt=bf16_adapter, save_safetensors=False, **options
        )
        return oracle.live_parameters(trainer.model)

    unbroken = ranks.run(1, job)[0].value
    shutil.copy(tmp_path / "checkpoint-2/adapter_model.bin", tmp_path / "checkpoint-4")
    (resumed,) = ranks.run(1, lambda: job(resume=True))
    assert resumed.logged("is not the adapter that was sealed") == 1
    assert_equal(unbroken, resumed.value)


@pytest.mark.core
def test_p_tuning_says_that_it_cannot(base, tmp_path):
    def job(**options):
        train("single", base, tmp_path, [SafeAdapterSave()], adapt=p_tuning, **options)

    ranks.run(1, job)
    assert (
        ranks.run(1, lambda: job(resume=True, max_steps=5))[0].logged(
            "cannot resume exactly: the file of a P-tuning"
        )
        == 1
    )


def test_a_run_whose_task_type_names_a_head_that_its_model_lacks_resumes(tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    transformers.BertForMaskedLM(transformers.BertConfig(vocab_size=96, **sizes)).save_pretrained(
        tmp_path / "base"
    )

    def job(*callbacks, **options):
        adapt = functools.partial(lora, task_type="TOKEN_CLS", target_modules=["query"])
        options.update(adapt=adapt, auto=transformers.AutoModelForMaskedLM, tokenizer=False)
        return oracle.live_parameters(
            train("single", tmp_path / "base", tmp_path / "run", callbacks, **options).model
        )

    unbroken = ranks.run(1, job)[0].value
    shutil.rmtree(tmp_path / "run/checkpoint-4")
    assert_equal(unbroken, ranks.run(1, lambda: job(SafeAdapterSave(), resume=True))[0].value)


def adalora(model):
    schedule = {"init_r": 6, "target_r": 2, "tinit": 0, "tfinal": 3, "deltaT": 1, "total_step": 4}
    config = peft.AdaLoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj", "v_proj"], **schedule)
    return peft.get_peft_model(model, config)


@pytest.mark.parametrize("adapt", [projected_prefix, adalora])
def test_what_peft_cannot_load_for_training_stops_the_resume_as_it_does_stocks(base, tmp_path, adapt):
    def prune(args, state, control, model):
        if adapt is adalora:
            model.base_model.update_and_allocate(state.global_step)

    def job(*callbacks, resume=None):
        pruning = on("on_pre_optimizer_step", prune)
        train("single", base, tmp_path, [*callbacks, pruning], adapt=adapt, resume=resume)

    ranks.run(1, lambda: job(SafeAdapterSave()))
    assert "size mismatch" in ranks.launch(1, lambda: job(resume=True))[0].error
    ranks.refused(1, lambda: job(SafeAdapterSave(), resume=True), "restored-wrongly")


@pytest.mark.parametrize(
    ("backend", "adapt"),
    [
        *((case.values[0], awkward(0)) for case in cases("single", "ddp", "zero3")),
        *(pytest.param(backend, lora, marks=needs_newest) for backend in ("fsdp1", "fsdp2", "tp")),
        pytest.param("single", by_transformers, marks=needs_add_adapter),
        ("single", p_tuning),
    ],
)
def test_load_best_model_at_end(base, tmp_path, backend, adapt):
    def job():
        trainer = train(backend, base, tmp_path, [SafeAdapterSave()], adapt=adapt, **FIRST_IS_BEST)
        assert trainer.state.best_model_checkpoint.endswith("checkpoint-2")
        return oracle.live_logits(trainer)

    grown = {"vocabulary": 100} if adapt.__name__ == "adapt" else {}
    for outcome in ranks.run(world_of(backend), job):
        assert oracle.distance(base, tmp_path / "checkpoint-2", outcome.value, **grown) < 1e-5
    best, final = (load_file(tmp_path / folder / WEIGHTS) for folder in ("checkpoint-2", "final_adapter"))
    assert_equal(best, final)


@pytest.mark.parametrize("way", ["add_callback", "hooks"])
def test_a_callback_that_hears_of_the_resume_late_still_checks_it(base, tmp_path, way):
    def job(**options):
        trainer = build_trainer("single", base, tmp_path)
        trainer.add_callback(SafeAdapterSave(guard_trainer=way != "hooks", subdir="copy"))
        trainer._load_from_checkpoint = lambda *args: None
        trainer.train(**options)
        return oracle.live_parameters(trainer.model)

    unbroken = ranks.run(1, job)[0].value
    (resumed,) = ranks.run(1, lambda: job(resume_from_checkpoint=str(tmp_path / "checkpoint-2")))
    assert (
        resumed.logged("4 tensors were restored wrongly") + resumed.logged("8 tensors were restored wrongly")
        == 1
    )
    assert_equal(unbroken, resumed.value)


@pytest.mark.parametrize("way", ["add_callback", "hooks"])
def test_the_second_copy_does_not_become_an_adapter(base, tmp_path, way):
    def job(**options):
        trainer = build_trainer("single", base, tmp_path)
        trainer.add_callback(SafeAdapterSave(guard_trainer=way != "hooks", subdir="copy"))
        trainer.train(**options)
        assert list(trainer.model.peft_config) == ["default"]
        return oracle.live_parameters(trainer.model)

    unbroken = ranks.run(1, job)[0].value
    assert_equal(
        unbroken, ranks.run(1, lambda: job(resume_from_checkpoint=str(tmp_path / "checkpoint-2")))[0].value
    )


def test_deepspeed_files_of_another_step_stop_the_run(base, tmp_path):
    ranks.run(2, lambda: bool(train("zero3", base, tmp_path, [SafeAdapterSave()])))
    for shard in (tmp_path / "checkpoint-2/global_step2").iterdir():
        shutil.copy(shard, tmp_path / "checkpoint-4/global_step4")
    # Version 1 of the seal knows only their sizes, which may happen to fit.
    seal = json.loads((tmp_path / "checkpoint-4/safe_save.json").read_text())
    seal.update(format_version=1, digests={})
    seal["files"] = {name: (tmp_path / "checkpoint-4" / name).stat().st_size for name in seal["files"]}
    (tmp_path / "checkpoint-4/safe_save.json").write_text(json.dumps(seal))
    ranks.refused(
        2,
        lambda: train("zero3", base, tmp_path, [SafeAdapterSave()], resume=True, max_steps=6),
        "restored-wrongly",
    )


def cut(path):
    os.truncate(path, path.stat().st_size // 2)


def flip(path):
    data = bytearray(path.read_bytes())
    data[-8] ^= 1
    path.write_bytes(data)


DAMAGE = {
    "adapter cut": lambda folder: cut(folder / WEIGHTS),
    "adapter gone": lambda folder: (folder / WEIGHTS).unlink(),
    "optimizer cut": lambda folder: cut(folder / "optimizer.pt"),
    "optimizer gone": lambda folder: (folder / "optimizer.pt").unlink(),
    "state cut": lambda folder: cut(folder / "trainer_state.json"),
    "state gone": lambda folder: (folder / "trainer_state.json").unlink(),
    "random state cut": lambda folder: cut(folder / "rng_state.pth"),
}
SEEN_WITH_A_SEAL = {
    "bit flipped": lambda folder: flip(folder / WEIGHTS),
    "another step's adapter": lambda folder: shutil.copy(folder.parent / "checkpoint-2" / WEIGHTS, folder),
    "seal cut": lambda folder: cut(folder / "safe_save.json"),
}
HARMLESS = {
    "a file added": lambda folder: (folder / "notes.txt").write_text("mine"),
    "card edited": lambda folder: (folder / "README.md").write_text("mine"),
    "broken subfolder": lambda folder: ((folder / "old").mkdir(), (folder / "old" / WEIGHTS).touch()),
}


@pytest.mark.core
@pytest.mark.parametrize("sealed", [True, False])
def test_which_checkpoint_is_the_latest(base, tmp_path, capsys, sealed):
    ranks.run(1, lambda: bool(train("single", base, tmp_path / "run", [SafeAdapterSave()] * sealed)))
    for name, change in {**DAMAGE, **(SEEN_WITH_A_SEAL if sealed else {}), **HARMLESS}.items():
        run = shutil.copytree(tmp_path / "run", tmp_path / name)
        change(run / "checkpoint-4")
        expected = str(run / f"checkpoint-{4 if name in HARMLESS else 2}")
        assert latest_checkpoint(run) == expected, name
        capsys.readouterr()
        assert main(["latest", str(run)]) == 0
        assert capsys.readouterr().out == expected + "\n"
    assert latest_checkpoint(tmp_path / "nowhere") is None


@pytest.mark.core
@pytest.mark.parametrize(("backend", "sealed"), [("ddp", True), ("zero3", False)])
def test_a_damaged_checkpoint_is_skipped_or_refused(base, tmp_path, backend, sealed):
    def job(callbacks=None, **options):
        callbacks = [SafeAdapterSave()] if callbacks is None else callbacks
        return oracle.live_parameters(train(backend, base, tmp_path, callbacks, **options).model)

    def damage(step):
        cut(sorted((tmp_path / f"checkpoint-{step}").rglob("*optim*.pt"))[-1])

    unbroken = ranks.run(2, lambda: job(None if sealed else []))[0].value
    damage(4)
    by_path = ranks.refused(2, lambda: job(resume=tmp_path / "checkpoint-4"), "not-resumable")
    assert f"The newest one that can is {tmp_path}/checkpoint-2" in by_path[0].error
    first, second = ranks.run(2, lambda: job(resume=True))
    assert first.logged(f"Skipped {tmp_path}/checkpoint-4: ") == 1
    assert_equal(unbroken, second.value)
    damage(2), damage(4)
    assert "None of the checkpoints" in ranks.refused(2, lambda: job(resume=True), "not-resumable")[0].error
    assert checkpoints(tmp_path) == ["checkpoint-2", "checkpoint-4"]


def test_no_checkpoint_at_all_is_the_trainers_own_error(base, tmp_path):
    (only,) = ranks.launch(1, lambda: train("single", base, tmp_path, [SafeAdapterSave()], resume=True))
    assert (only.error_type, "No valid checkpoint" in only.error) == ("ValueError", True)


def test_save_only_model_resumes_as_it_does_without_the_callback(base, tmp_path):
    def job(**options):
        train("single", base, tmp_path, [SafeAdapterSave()], save_only_model=True, **options)

    ranks.run(1, job)
    ranks.run(1, lambda: job(resume=True, max_steps=6))
    assert checkpoints(tmp_path) == ["checkpoint-2", "checkpoint-4", "checkpoint-6"]
