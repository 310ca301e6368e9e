"""Functions that a framework binds around `save_pretrained` and `train`, before the guard or after it."""

import functools
import hashlib
import json
import types
from pathlib import Path

import peft
import pytest
import torch
from safetensors.torch import load_file

from hf_safe_save import SafeAdapterSave, SafeSaveError, verify
from support import oracle, ranks
from support.backends import cases, world_of
from support.training import Trainer, build_trainer, lora, on, own_slice, train

WEIGHTS = "adapter_model.safetensors"


def sha256(folder):
    return hashlib.sha256(Path(folder, WEIGHTS).read_bytes()).hexdigest()


def hashing(save):
    @functools.wraps(save)
    def save_pretrained(*args, **kwargs):
        save(*args, **kwargs)
        if kwargs.get("is_main_process", True):
            folder = next(arg for arg in args if isinstance(arg, (str, Path)))
            Path(folder, "sha256.txt").write_text(sha256(folder))
        return "their result"

    return save_pretrained


def bound(model, **config):
    model = lora(model, **config)
    model.save_pretrained = hashing(model.save_pretrained)
    return model


def on_the_class(model):
    peft.PeftModel.save_pretrained = hashing(peft.PeftModel.save_pretrained)
    return lora(model)


@pytest.mark.parametrize(
    ("backend", "adapt"),
    [
        *(
            pytest.param(*case.values, bound, marks=case.marks)
            for case in cases("single", "zero3", "fsdp2", exhaustive=["ddp", "fsdp1"])
        ),
        pytest.param("single", functools.partial(bound, init_lora_weights="pissa_niter_1"), id="fast pissa"),
        pytest.param("single", on_the_class, marks=pytest.mark.core),
    ],
)
def test_a_hash_of_the_weights_stays_valid(base, tmp_path, backend, adapt):
    def body():
        trainer = train(backend, base, tmp_path, [SafeAdapterSave()], adapt=adapt)
        assert trainer.model.save_pretrained(str(tmp_path / "by hand")) == "their result"
        return oracle.observe(trainer)

    outcome = ranks.run(world_of(backend), body)[0]
    assert not outcome.logged("hf_safe_save WARNING")
    for folder in (tmp_path / name for name in ("checkpoint-4", "final_adapter", "by hand")):
        assert (folder / "sha256.txt").read_text() == sha256(folder)
        assert oracle.distance(base, folder, outcome.value["logits"]) < 1e-5
        assert verify(folder).proven


def test_it_stays_valid_without_the_guard(base, tmp_path):
    ranks.run(
        1,
        lambda: train("single", base, tmp_path, [SafeAdapterSave(guard_trainer=False)], adapt=bound) and None,
    )
    assert (tmp_path / "checkpoint-4/sha256.txt").read_text() == sha256(tmp_path / "checkpoint-4")


@pytest.mark.core
@pytest.mark.parametrize("when", ["before the guard", "after it"])
def test_nan_is_refused_before_anything_is_written(base, tmp_path, when):
    def body():
        trainer = train("single", base, tmp_path / "run", [SafeAdapterSave()], adapt=bound, max_steps=1)
        model = trainer.model
        if when == "after it":
            model.save_pretrained = types.MethodType(hashing(peft.PeftModel.save_pretrained), model)
        model.save_pretrained(str(tmp_path))
        good = sha256(tmp_path)
        own_slice(model)[0] = float("nan")
        with pytest.raises(SafeSaveError, match="not-finite"):
            model.save_pretrained(str(tmp_path))
        assert sha256(tmp_path) == good

    ranks.run(1, body)


def test_values_and_layer_names_of_their_own_are_kept(base, tmp_path):
    def adapt(model):
        model = lora(model)
        stock = model.save_pretrained

        def save_pretrained(folder, **kwargs):
            stock(folder, state_dict={key: tensor.half() for key, tensor in model.state_dict().items()})
            config = Path(folder, "adapter_config.json")
            config.write_text(
                json.dumps({**json.loads(config.read_text()), "target_modules": r".*\.[qv]_proj"})
            )

        model.save_pretrained = hashing(save_pretrained)
        return model

    def body():
        trainer = train("single", base, tmp_path, [SafeAdapterSave()], adapt=adapt)
        trainer.model.save_pretrained(str(tmp_path / "by hand"))

    ranks.run(1, body)
    for folder in (tmp_path / "checkpoint-4", tmp_path / "by hand"):
        assert {tensor.dtype for tensor in load_file(folder / WEIGHTS).values()} == {torch.float16}
        assert json.loads((folder / "adapter_config.json").read_text())["target_modules"] == r".*\.[qv]_proj"
        assert (folder / "sha256.txt").read_text() == sha256(folder)
    assert not verify(tmp_path).findings


def test_removing_the_callback_gives_their_function_back(base, tmp_path):
    def body():
        trainer = build_trainer("single", base, tmp_path, adapt=bound)
        theirs = trainer.model.save_pretrained
        (callback := SafeAdapterSave()).attach(trainer)
        assert trainer.model.save_pretrained is not theirs
        trainer.remove_callback(callback)
        assert trainer.model.save_pretrained is theirs

    ranks.run(1, body)


@pytest.mark.core
@pytest.mark.parametrize("when", ["before the guard", "after it"])
def test_a_bound_train_resumes_as_the_guarded_one_does(base, tmp_path, when):
    def body(*others):
        trainer = build_trainer("single", base, tmp_path, others, max_steps=6)
        callback = SafeAdapterSave(auto_resume=True)
        if when == "after it":
            callback.attach(trainer)
        trainer.train = functools.partial(Trainer.train, trainer)
        if when == "before the guard":
            callback.attach(trainer)
        trainer.train()
        return oracle.observe(trainer)

    (unbroken,) = ranks.run(1, body)
    (tmp_path / "checkpoint-6" / WEIGHTS).write_bytes(b"")
    begin = on("on_train_begin", lambda args, state, *_: print(f"begins at {state.global_step}"))
    (resumed,) = ranks.run(1, lambda: body(begin))
    assert resumed.logged("begins at 4") == resumed.logged("Resuming from") == 1
    assert torch.equal(resumed.value["logits"], unbroken.value["logits"])
