"""`model.save_pretrained` and `save_adapter` on the live model, from every rank or from some."""

import contextlib
import time

import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from safetensors.torch import load_file

from hf_safe_save import SafeAdapterSave, SafeSaveError, save_adapter, verify
from support import oracle, ranks
from support.backends import cases, world_of
from support.training import build_trainer, lora, lora_config, on, train

WEIGHTS = "adapter_model.safetensors"


@pytest.fixture
def model(base):
    torch.manual_seed(0)
    return lora(transformers.AutoModelForCausalLM.from_pretrained(base), init_lora_weights=False)


def two_adapters(model):
    model = lora(model)
    model.add_adapter("other", lora_config(init_lora_weights=False))
    model.set_adapter("default")
    return model


@pytest.mark.parametrize("backend", cases("zero3", "fsdp1", "fsdp2"))
def test_on_every_rank_its_arguments_keep_their_meaning(base, tmp_path, backend):
    def job():
        trainer = train(
            backend, base, tmp_path / "run", [SafeAdapterSave()], adapt=two_adapters, save_strategy="no"
        )
        model = trainer.model
        model.save_pretrained(tmp_path / "all")
        # Every rank comes back only when the file is there.
        assert (tmp_path / "all" / WEIGHTS).exists()
        model.save_pretrained(str(tmp_path / "selected"), selected_adapters=["other"])
        model.save_pretrained(tmp_path / "pickled", False)
        model.save_pretrained(tmp_path / "embeddings", save_embedding_layers=True)
        model.save_pretrained(tmp_path / f"main{ranks.rank()}", is_main_process=ranks.rank() == 1)
        model.save_pretrained(tmp_path / f"own{ranks.rank()}", state_dict=None)
        assert save_adapter(trainer.model_wrapped, tmp_path / "function").ok
        return oracle.observe(trainer)

    live = ranks.run(2, job)[0].value
    for folder in ("all", "embeddings", "main1", "own0", "own1", "function"):
        oracle.assert_holds(base, tmp_path / folder, live)
    oracle.assert_same_lora(tmp_path / "selected/other", live["parameters"], "other")
    assert not (tmp_path / "selected" / WEIGHTS).exists()
    assert not (tmp_path / "main0").exists()
    assert not (tmp_path / "pickled" / WEIGHTS).exists()
    assert oracle.distance(base, tmp_path / "pickled", live["logits"]) < 1e-5
    assert "base_model.model.lm_head.weight" in load_file(tmp_path / "embeddings" / WEIGHTS)


@pytest.mark.core
@pytest.mark.parametrize("caller", [0, 1])
def test_on_one_rank_it_raises_overwrites_nothing_and_leaves_later_saves_working(base, tmp_path, caller):
    def job():
        trainer = train("zero3", base, tmp_path, [SafeAdapterSave(timeout=2)], save_strategy="no")
        before = (tmp_path / "final_adapter" / WEIGHTS).stat()
        if ranks.rank() == caller:
            with pytest.raises(
                SafeSaveError, match=rf"rank {1 - caller}.*every rank must call.*if rank == 0"
            ):
                trainer.model.save_pretrained(tmp_path / "final_adapter")
            with pytest.raises(SafeSaveError, match=r"every rank must call trainer\.save_model"):
                trainer.save_model(str(tmp_path / "final_adapter"))
        dist.barrier()
        assert (tmp_path / "final_adapter" / WEIGHTS).stat().st_mtime_ns == before.st_mtime_ns
        trainer.model.save_pretrained(tmp_path / "later")
        return oracle.observe(trainer)

    oracle.assert_holds(base, tmp_path / "later", ranks.run(2, job)[0].value)


@pytest.mark.parametrize("with_barrier", [False, True])
def test_on_rank_0_inside_a_callback_it_raises(base, tmp_path, with_barrier):
    def save(args, state, control, model):
        if state.is_world_process_zero:
            model.save_pretrained(tmp_path / "by_hand")
        if with_barrier:
            dist.barrier()

    callbacks = [SafeAdapterSave(timeout=2), on("on_save", save)]
    first, second = ranks.launch(2, lambda: train("zero3", base, tmp_path, callbacks), limit=60, grace=5)
    assert first.codes == ("ranks-missing",)
    assert with_barrier or second.error == first.error
    assert not (tmp_path / "by_hand").exists()


@pytest.mark.core
def test_what_the_user_gathered_needs_no_other_rank(base, tmp_path):
    def job():
        import deepspeed

        zero = {"stage3_gather_16bit_weights_on_model_save": True}
        trainer = train("zero3", base, tmp_path, [SafeAdapterSave(timeout=20)], zero=zero, save_strategy="no")
        model, is_first = trainer.model, ranks.rank() == 0
        state_dict = trainer.accelerator.get_state_dict(trainer.model_wrapped)
        # accelerate's own recipe: the other ranks pass None.
        model.save_pretrained(tmp_path / "recipe", state_dict=state_dict, is_main_process=is_first)
        if is_first:
            halved = {name: tensor / 2 for name, tensor in state_dict.items()}
            model.save_pretrained(tmp_path / "halved", state_dict=halved)
        with contextlib.ExitStack() as gathered:
            for parameter in (p for p in model.parameters() if p.requires_grad):
                gathered.enter_context(deepspeed.zero.GatheredParameters([parameter]))
            if is_first:
                model.save_pretrained(tmp_path / "inside")
        trainer.save_model(str(tmp_path / "between"))
        # Empty tensors on every rank are taken from the live model.
        model.save_pretrained(tmp_path / "ungathered", state_dict=model.state_dict())
        return oracle.observe(trainer)

    live = ranks.run(2, job)[0].value
    for folder in ("recipe", "inside", "ungathered"):
        oracle.assert_holds(base, tmp_path / folder, live)
    oracle.assert_same_lora(
        tmp_path / "halved", {name: value / 2 for name, value in live["parameters"].items()}
    )


@pytest.mark.parametrize("backend", cases("fsdp1"))
def test_inside_summon_full_params_rank_0_saves_alone(base, tmp_path, backend):
    def job():
        trainer = train(backend, base, tmp_path, [SafeAdapterSave(timeout=5)], save_strategy="no")
        with type(trainer.model).summon_full_params(trainer.model, rank0_only=True, writeback=False):
            if ranks.rank() == 0:
                trainer.model.save_pretrained(tmp_path / "inside")
        return oracle.observe(trainer)

    oracle.assert_holds(base, tmp_path / "inside", ranks.run(2, job)[0].value)


@pytest.mark.parametrize("backend", cases("ddp", "zero2", core=["ddp"]))
def test_an_unsharded_model_is_saved_by_one_rank_alone(base, tmp_path, backend):
    def job():
        trainer = train(backend, base, tmp_path, [SafeAdapterSave(timeout=2)], save_strategy="no")
        if ranks.rank() == 0:
            trainer.save_model(str(tmp_path / "trainer"))
        else:
            trainer.model.save_pretrained(tmp_path / "second")
        trainer.model.save_pretrained(tmp_path / "both")
        return oracle.observe(trainer)

    live = ranks.run(world_of(backend), job)[0].value
    for folder in ("trainer", "second", "both"):
        oracle.assert_holds(base, tmp_path / folder, live)
        assert not list((tmp_path / folder).glob("_*"))


def test_save_model_works_before_training(base, tmp_path):
    def job():
        trainer = build_trainer("zero3", base, tmp_path, [SafeAdapterSave()])
        trainer.save_model()
        return oracle.live_parameters(trainer.model)

    oracle.assert_same_lora(tmp_path, ranks.run(2, job)[0].value)


def test_a_logger_that_saves_through_a_trainer_of_its_own_on_rank_0(base, tmp_path):
    def log_model(args, state, control, model):
        if state.is_world_process_zero:
            other = object.__new__(transformers.Trainer)
            vars(other).update(model=model, args=args, processing_class=None, data_collator=None)
            other._save(str(tmp_path / "artifact"))

    callbacks = [on("on_train_end", log_model), SafeAdapterSave(timeout=3)]
    live = ranks.run(2, lambda: oracle.observe(train("zero3", base, tmp_path, callbacks)))[0].value
    oracle.assert_holds(base, tmp_path / "artifact", live)


@pytest.mark.parametrize("backend", cases("single", "zero3", core=[]))
def test_pissa_conversion_matches_peft_and_leaves_the_live_model_alone(base, tmp_path, backend):
    model = lora(transformers.AutoModelForCausalLM.from_pretrained(base), init_lora_weights="pissa")
    model.peft_config["default"].init_lora_weights = True
    model.save_pretrained(tmp_path / "initial")
    model.unload().save_pretrained(tmp_path / "residual")

    def job():
        def adapt(model):
            return peft.PeftModel.from_pretrained(model, tmp_path / "initial", is_trainable=True)

        options = {"adapt": adapt, "tokenizer": False}
        trainer = train(backend, tmp_path / "residual", tmp_path / "run", [SafeAdapterSave()], **options)
        initial = str(tmp_path / "initial")
        trainer.model.save_pretrained(
            tmp_path / "converted", path_initial_model_for_weight_conversion=initial
        )
        assert trainer.model.peft_config["default"].r == 4
        return oracle.live_logits(trainer)

    logits = ranks.run(world_of(backend), job)[0].value
    assert oracle.distance(base, tmp_path / "converted", logits) < 1e-4
    assert verify(tmp_path / "converted").ok


def test_the_same_weights_give_the_same_bytes(model, tmp_path):
    save_adapter(model, tmp_path / "first")
    time.sleep(0.01)
    ranks.run(1, lambda: save_adapter(model, tmp_path / "second"))
    assert (tmp_path / "first" / WEIGHTS).read_bytes() == (tmp_path / "second" / WEIGHTS).read_bytes()


def test_a_state_dict_is_checked(model, tmp_path):
    state = model.state_dict()
    name = next(key for key in state if "lora_A" in key)
    damaged = {
        "tensors-missing": {key: value for key, value in state.items() if key != name},
        "shape-mismatch": {**state, name: state[name].flatten()},
        "not-finite": {**state, name: state[name] * float("inf")},
    }
    for code, state_dict in damaged.items():
        with pytest.raises(SafeSaveError) as caught:
            save_adapter(model, tmp_path, state_dict=state_dict)
        assert [(f.code, f.tensors) for f in caught.value.findings] == [(code, (name,))]
    assert not (tmp_path / WEIGHTS).exists()


def test_a_state_dict_in_pefts_own_names_or_another_type_is_saved(model, tmp_path):
    cast = {key: value.bfloat16() for key, value in peft.get_peft_model_state_dict(model).items()}
    save_adapter(model, tmp_path, state_dict=cast)
    saved = load_file(tmp_path / WEIGHTS)
    assert saved.keys() == cast.keys()
    assert all(torch.equal(saved[key], cast[key]) for key in cast)


@pytest.mark.parametrize("kept", [0, 7])
def test_pefts_filter_is_not_the_only_witness(model, tmp_path, monkeypatch, kept):
    stock = peft.get_peft_model_state_dict
    monkeypatch.setattr(
        peft, "get_peft_model_state_dict", lambda *a, **k: dict([*stock(*a, **k).items()][:kept])
    )
    with pytest.raises(SafeSaveError, match=r"no-tensors|tensors-missing"):
        save_adapter(model, tmp_path)
    assert not list(tmp_path.iterdir())


def test_a_submodule_that_is_really_called_module(tmp_path):
    def make():
        torch.manual_seed(0)
        return torch.nn.ModuleDict({"module": torch.nn.Sequential(torch.nn.Linear(4, 4))})

    config = peft.LoraConfig(target_modules=["module.0"], init_lora_weights=False)
    model = peft.get_peft_model(make(), config)
    assert save_adapter(torch.nn.DataParallel(model), tmp_path).findings == ()
    again = peft.PeftModel.from_pretrained(make(), tmp_path)
    assert torch.equal(
        again.base_model.model["module"](torch.ones(4)), model.base_model.model["module"](torch.ones(4))
    )


def test_bad_arguments_are_named(model, base, tmp_path):
    (tmp_path / "file").write_text("mine")
    calls = {
        "selected_adapters": lambda: save_adapter(model, tmp_path, selected_adapters=["absent"]),
        "is a file": lambda: save_adapter(model, tmp_path / "file"),
        "no PEFT adapter": lambda: save_adapter(torch.nn.Linear(2, 2), tmp_path),
        "timeout": lambda: SafeAdapterSave(timeout=0),
        "subdir must": lambda: SafeAdapterSave(subdir="../elsewhere"),
        "checkpoints use": lambda: SafeAdapterSave(subdir="checkpoint-5"),
        "on_checkpoint_failure": lambda: SafeAdapterSave(on_checkpoint_failure="ignore"),
        "save_embedding_layers": lambda: SafeAdapterSave(save_embedding_layers="yes"),
        "attach": lambda: SafeAdapterSave().attach(model),
    }
    for words, call in calls.items():
        with pytest.raises(SafeSaveError, match=words):
            call()
    assert (tmp_path / "file").read_text() == "mine"


def test_a_gathered_adapter_without_the_unfrozen_base_is_saved_with_a_warning(base, tmp_path):
    def adapt(model):
        model = lora(model)
        model.base_model.model.model.norm.requires_grad_(True)
        return model

    def job():
        trainer = train(
            "zero3", base, tmp_path, [SafeAdapterSave(timeout=5)], adapt=adapt, save_strategy="no"
        )
        live = oracle.live_parameters(trainer.model)
        if ranks.rank() == 0:
            trainer.model.save_pretrained(
                tmp_path, state_dict={k: v for k, v in live.items() if "lora_" in k}
            )
        return live

    first = ranks.run(2, job)[0]
    oracle.assert_same_lora(tmp_path, first.value)
    assert first.logged("[trained-not-saved]") == 1
