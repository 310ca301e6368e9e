"""The guard has the last word, and nothing that works without it breaks."""

import copy
import gc
import inspect
import io
import json
import pickle
import shutil
import sys
import types
import weakref
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from hf_safe_save import SafeAdapterSave, latest_checkpoint, verify
from hf_safe_save.upstream import GUARD_NEEDS
from support import oracle, ranks
from support.backends import cases, world_of
from support.models import token_rows
from support.training import Trainer, build_trainer, checkpoints, lora, on, resized, train

WEIGHTS = "adapter_model.safetensors"


def meddler(change):
    def act(args, state, control, model):
        if state.is_world_process_zero:
            change(Path(args.output_dir, f"checkpoint-{state.global_step}"))

    return on("on_save", act, step=4)


def rewriting(change):
    def rewrite(folder):
        tensors = {key: change(value.clone()) for key, value in load_file(folder / WEIGHTS).items()}
        save_file(tensors, folder / "new", metadata={"format": "pt"})
        (folder / "new").replace(folder / WEIGHTS)

    return rewrite


def flip_a_bit(folder):
    data = bytearray((folder / WEIGHTS).read_bytes())
    data[-4] ^= 1
    (folder / WEIGHTS).write_bytes(data)


DAMAGE = {
    "are empty": rewriting(lambda tensor: tensor[:0, 0]),
    "NaN": rewriting(lambda tensor: tensor * float("nan")),
    "other values": rewriting(torch.zeros_like),
    "digest": flip_a_bit,
    "no weights file": lambda folder: (folder / WEIGHTS).unlink(),
    "cut short": lambda folder: (folder / WEIGHTS).write_bytes((folder / WEIGHTS).read_bytes()[:-9]),
    "not JSON": lambda folder: (folder / "adapter_config.json").write_text("{"),
}


@pytest.mark.parametrize(
    ("backend", "words"), [*(("single", words) for words in DAMAGE), ("zero3", "are empty")]
)
def test_an_adapter_that_a_later_callback_damaged_is_saved_again(base, tmp_path, backend, words):
    callbacks = [SafeAdapterSave(), meddler(DAMAGE[words])]
    first = ranks.run(world_of(backend), lambda: oracle.observe(train(backend, base, tmp_path, callbacks)))[0]
    oracle.assert_holds(base, tmp_path / "checkpoint-4", first.value)
    (warning,) = [line for line in first.log.splitlines() if "hf_safe_save WARNING" in line]
    assert "[adapter-resaved]" in warning
    assert words in warning


@pytest.mark.parametrize("backend", cases("single", "zero3"))
def test_a_sound_replacement_is_kept_and_the_run_resumes(base, tmp_path, backend):
    callbacks = [SafeAdapterSave(), meddler(rewriting(lambda tensor: (tensor * 0.9).bfloat16()))]
    first = ranks.run(world_of(backend), lambda: bool(train(backend, base, tmp_path, callbacks)))[0]
    assert {t.dtype for t in load_file(tmp_path / "checkpoint-4" / WEIGHTS).values()} == {torch.bfloat16}
    assert first.logged("[adapter-replaced]") == first.logged("hf_safe_save WARNING") == 1
    assert verify(tmp_path / "checkpoint-4").ok
    options = {"resume": True, "max_steps": 5}
    again = ranks.run(
        world_of(backend), lambda: bool(train(backend, base, tmp_path, [SafeAdapterSave()], **options))
    )
    assert again[0].logged(f"Resuming from {tmp_path}/checkpoint-4")


def test_a_copy_made_by_another_callback_resumes(base, tmp_path):
    upload = meddler(lambda folder: shutil.copytree(folder, tmp_path / "bucket" / folder.name))
    ranks.run(1, lambda: bool(train("single", base, tmp_path / "run", [upload, SafeAdapterSave()])))
    assert latest_checkpoint(tmp_path / "bucket") == str(tmp_path / "bucket/checkpoint-4")
    options = {"resume": tmp_path / "bucket/checkpoint-4", "max_steps": 6}
    ranks.run(1, lambda: bool(train("single", base, tmp_path / "again", [SafeAdapterSave()], **options)))
    assert checkpoints(tmp_path / "again") == ["checkpoint-6"]


def test_the_final_adapter_follows_what_later_callbacks_do(base, tmp_path):
    def average(args, state, control, model):
        for name, parameter in model.named_parameters():
            if "lora_" in name:
                parameter.data.mul_(0.5)

    def job(name, action):
        callbacks = [SafeAdapterSave(), on("on_train_end", action)]
        return oracle.observe(train("single", base, tmp_path / name, callbacks, adapt=resized))

    actions = {
        "averaged": average,
        "damaged": lambda args, *_: flip_a_bit(Path(args.output_dir, "final_adapter")),
        "merged": lambda args, state, control, model: model.merge_and_unload(),
    }
    for name, action in actions.items():
        live = ranks.run(1, lambda: job(name, action))[0].value  # noqa: B023
        assert (
            oracle.distance(base, tmp_path / name / "final_adapter", live["logits"], vocabulary=100) < 1e-5
        ), name
        assert verify(tmp_path / name / "final_adapter").ok


class AddsFiles(Trainer):
    def save_model(self, output_dir=None, _internal_call=False):
        super().save_model(output_dir, _internal_call)
        if self.args.should_save:
            Path(output_dir, "from_save_model").touch()

    def _save(self, output_dir=None, state_dict=None):
        super()._save(output_dir, state_dict)
        if self.args.should_save:
            Path(output_dir, "from_save").touch()

    def _save_checkpoint(self, *args, **kwargs):
        super()._save_checkpoint(*args, **kwargs)
        if self.args.should_save:
            Path(self.args.output_dir, f"checkpoint-{self.state.global_step}", "from_save_checkpoint").touch()


class ReplacesSaveModel(Trainer):
    def save_model(self, output_dir=None, _internal_call=False):
        self.model.save_pretrained(output_dir)


class ReplacesSave(Trainer):
    def _save(self, output_dir=None, state_dict=None):
        if self.args.should_save:
            self.model.save_pretrained(output_dir)


class SavesOnRankZero(Trainer):
    def save_model(self, output_dir=None, _internal_call=False):
        if self.is_world_process_zero():
            super().save_model(output_dir, _internal_call)


@pytest.mark.core
@pytest.mark.parametrize(
    ("backend", "kind"),
    [
        ("single", AddsFiles),
        ("zero3", AddsFiles),
        ("zero3", ReplacesSaveModel),
        ("zero3", ReplacesSave),
        ("ddp", SavesOnRankZero),
    ],
)
def test_subclasses_that_override_the_save(base, tmp_path, backend, kind):
    def job():
        trainer = train(backend, base, tmp_path, [SafeAdapterSave(timeout=20)], trainer_class=kind)
        assert isinstance(trainer, kind)
        assert type(trainer).__name__ == kind.__name__
        trainer.save_model(str(tmp_path / "saved"))
        return oracle.observe(trainer)

    first = ranks.run(world_of(backend), job)[0]
    for folder in ("checkpoint-4", "saved"):
        oracle.assert_holds(base, tmp_path / folder, first.value)
    assert not first.logged("hf_safe_save WARNING")
    if kind is AddsFiles:
        sealed = json.loads((tmp_path / "checkpoint-4/safe_save.json").read_text())["files"]
        assert {"from_save_model", "from_save", "from_save_checkpoint"} <= sealed.keys()


class WithHead(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.policy, self.head = lora(model), torch.nn.Linear(96, 96)

    def forward(self, input_ids, labels=None):
        logits = self.head(self.policy(input_ids).logits)
        return {"loss": logits.square().mean(), "logits": logits}


@pytest.mark.parametrize("backend", cases("single", "zero3", core=[]))
def test_a_wrapper_keeps_its_own_file_and_gets_the_adapter_beside_it(base, tmp_path, backend):
    def job(**options):
        return oracle.live_parameters(
            train(backend, base, tmp_path, [SafeAdapterSave()], adapt=WithHead, **options).model
        )

    first = ranks.run(world_of(backend), job)[0]
    oracle.assert_same_lora(tmp_path / "checkpoint-4", first.value)
    if backend == "single":
        assert torch.equal(
            load_file(tmp_path / "checkpoint-4/model.safetensors")["head.bias"], first.value["head.bias"]
        )
    # Without 16-bit gathering, the Trainer writes no model file under ZeRO-3.
    assert (
        first.logged("[trained-not-saved]") == first.logged("head.weight, head.bias") == (backend == "zero3")
    )
    again = ranks.run(world_of(backend), lambda: job(resume=tmp_path / "checkpoint-2"))[0]
    assert all(torch.equal(value, again.value[name]) for name, value in first.value.items())


@pytest.mark.core
def test_copies_and_pickles_are_independent(base, tmp_path):
    def job():
        trainer = build_trainer("single", base, tmp_path, [SafeAdapterSave()])
        original = oracle.live_parameters(trainer.model)
        buffer = io.BytesIO()
        torch.save(trainer.model, buffer)
        assert b"hf_safe_save" not in buffer.getvalue()
        assert type(copy.deepcopy(trainer.model)) is peft.PeftModelForCausalLM
        for name, twin in {
            "copied": copy.deepcopy(trainer),
            "pickled": pickle.loads(pickle.dumps(trainer)),
        }.items():
            twin.args.output_dir = str(tmp_path / name)
            twin.train()
            oracle.assert_holds(base, tmp_path / name / "checkpoint-4", oracle.observe(twin))
            assert (tmp_path / name / "checkpoint-4/safe_save.json").exists()
        assert all(
            torch.equal(v, original[name]) for name, v in oracle.live_parameters(trainer.model).items()
        )
        trainer.train()
        pickle.dumps(trainer.model), pickle.dumps(trainer.callback_handler.callbacks)

    ranks.run(1, job)


@pytest.mark.core
def test_merge_and_unload(base, tmp_path):
    def job():
        trainer = train("single", base, tmp_path, [SafeAdapterSave()])
        logits = oracle.live_logits(trainer)
        trainer.model = trainer.model.merge_and_unload()
        assert type(trainer.model) is transformers.LlamaForCausalLM
        trainer.save_model()
        return logits

    logits = ranks.run(1, job)[0].value
    merged = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert torch.allclose(merged(**oracle.PROBE).logits, logits, atol=1e-5)


@pytest.mark.core
def test_ways_to_add_and_remove_the_callback(base, tmp_path):
    def job():
        def sealed(name):
            return (tmp_path / name / "checkpoint-4/safe_save.json").exists()

        train("single", base, tmp_path / "class", [SafeAdapterSave])
        shared = SafeAdapterSave()
        pair = [build_trainer("single", base, tmp_path / name, [shared]) for name in ("first", "second")]
        added, attached = (build_trainer("single", base, tmp_path / name) for name in ("added", "attached"))
        added.add_callback(SafeAdapterSave())
        shared.attach(attached)
        shared.attach(attached)
        assert attached.callback_handler.callbacks.count(shared) == 1
        twice = build_trainer("single", base, tmp_path / "twice", [SafeAdapterSave(), SafeAdapterSave()])
        for trainer in (*pair, added, attached, twice):
            trainer.train()
        assert all(map(sealed, ("class", "first", "second", "added", "attached", "twice")))

        removed = build_trainer("single", base, tmp_path / "removed", [shared])
        removed.remove_callback(SafeAdapterSave)
        assert (type(removed), type(removed.model)) == (Trainer, peft.PeftModelForCausalLM)
        removed.train()
        assert not sealed("removed")
        assert not (tmp_path / "removed/final_adapter").exists()

    assert not ranks.run(1, job)[0].logged("hf_safe_save WARNING")


def test_hyperparameter_search(base, tmp_path):
    pytest.importorskip("optuna")

    def job():
        models, last = [], {}
        watch = on("on_train_end", lambda a, s, c, model: last.update(oracle.live_parameters(model)))

        def model_init():
            model = lora(transformers.AutoModelForCausalLM.from_pretrained(base))
            models.append(weakref.ref(model))
            return model

        args = transformers.TrainingArguments(
            str(tmp_path),
            max_steps=2,
            save_steps=1,
            save_total_limit=1,
            use_cpu=True,
            report_to=[],
            label_names=["labels"],
        )
        rows = token_rows()
        trainer = Trainer(
            model_init=model_init,
            args=args,
            train_dataset=rows,
            eval_dataset=rows[:2],
            callbacks=[SafeAdapterSave(), watch],
        )
        trainer.hyperparameter_search(
            lambda trial: {"learning_rate": trial.suggest_float("rate", 1e-3, 1e-2)}, n_trials=2
        )
        gc.collect()
        assert models[1]() is None, "the first trial's model is still in memory"
        return last

    live = ranks.run(1, job)[0].value
    assert sorted(path.name for path in tmp_path.iterdir()) == ["run-0", "run-1"]
    assert checkpoints(tmp_path / "run-0") == ["checkpoint-2"]
    oracle.assert_same_lora(tmp_path / "run-1/checkpoint-2", live)
    oracle.assert_same_lora(tmp_path / "run-1/final_adapter", live)


def test_a_trainer_that_lacks_a_method_gets_the_hooks(base, tmp_path):
    def job():
        del Trainer._push_from_checkpoint
        trainer = train("single", base, tmp_path, [SafeAdapterSave()])
        assert type(trainer) is Trainer
        return oracle.observe(trainer)

    (only,) = ranks.run(1, job)
    assert only.logged("no method _push_from_checkpoint") == only.logged("hf_safe_save WARNING") == 1
    oracle.assert_holds(base, tmp_path / "final_adapter", only.value)


def shared_attributes():
    """Every attribute of the libraries' loaded modules, and of the classes in those."""
    libraries = ("accelerate", "peft", "shutil", "torch.nn", "torch.optim", "transformers")
    modules = {name: module for name, module in sys.modules.items() if name.startswith(libraries)}
    found = {(name, key): value for name, module in modules.items() for key, value in vars(module).items()}
    classes = {kind for kind in found.values() if issubclass(type(kind), type)}
    return found | {(kind, key): value for kind in classes for key, value in vars(kind).items()}


def test_no_shared_class_is_changed(base, tmp_path):
    def run(folder, callbacks):
        train("single", base, folder, callbacks, max_steps=2)
        train("single", base, folder, callbacks, resume=True).save_model()

    def job():
        # What the libraries change by themselves on first use, they change here.
        run(tmp_path / "stock", [])
        before = shared_attributes()
        run(tmp_path / "protected", [SafeAdapterSave()])
        after, owners = shared_attributes(), {owner for owner, _ in before}
        gone = object()
        changed = [key for key in before | after if before.get(key, gone) is not after.get(key, gone)]
        # Copying an object makes Python cache `__slotnames__` on its class, and torch counts its hooks.
        incidental = ("__slotnames__", "next_id")
        assert not [(owner, name) for owner, name in changed if owner in owners and name not in incidental]
        # Nor was anything put there earlier, when the package was imported.
        functions = {key: value for key, value in after.items() if type(value) is types.FunctionType}
        assert not [key for key, f in functions.items() if "hf_safe_save" in f.__globals__["__name__"]]

    ranks.run(1, job)


@pytest.mark.core
def test_the_private_names_that_the_guard_relies_on():
    assert all(callable(getattr(Trainer, name)) for name in GUARD_NEEDS)
    checkpoint = inspect.getsource(Trainer._save_checkpoint)
    calls = [
        "self._get_output_dir(",
        "self.save_model(",
        "self._push_from_checkpoint(",
        "rotate_checkpoints(",
    ]
    assert sorted(calls, key=checkpoint.index) == calls
    assert "shutil.copy(" in inspect.getsource(Trainer._push_from_checkpoint)
    assert "self._load_from_checkpoint(" in inspect.getsource(Trainer.train)
    assert "resume_from_checkpoint" in inspect.signature(Trainer._inner_training_loop).parameters
    assert "self._trial = " in inspect.getsource(Trainer._hp_search_setup)
    assert "self.call_event(" in inspect.getsource(transformers.trainer_callback.CallbackHandler.on_save)
    assert callable(torch.distributed.distributed_c10d._get_default_store)


def test_callbacks_that_only_one_rank_has(base, tmp_path):
    def job():
        extra = [on(event, lambda *_: None) for event in ("on_save", "on_train_end") if ranks.rank() == 0]
        return oracle.observe(train("ddp", base, tmp_path, [SafeAdapterSave(timeout=10), *extra]))

    oracle.assert_holds(base, tmp_path / "final_adapter", ranks.run(2, job)[0].value)


@pytest.mark.parametrize("backend", ["single", "zero3"])
def test_a_save_pretrained_that_was_wrapped_on_the_instance(base, tmp_path, backend):
    def adapt(model):
        model = lora(model)
        stock = model.save_pretrained
        model.save_pretrained = lambda *args, **kwargs: stock(*args, **kwargs)
        return model

    def job():
        trainer = train(backend, base, tmp_path, [SafeAdapterSave()], adapt=adapt)
        trainer.save_model()
        return oracle.observe(trainer)

    first = ranks.run(world_of(backend), job)[0]
    oracle.assert_holds(base, tmp_path, first.value)
    assert not first.logged("hf_safe_save WARNING")


def test_a_subclass_that_chooses_the_checkpoints_folder(base, tmp_path):
    class Elsewhere(Trainer):
        def _get_output_dir(self, trial):
            return str(tmp_path / "elsewhere")

    ranks.run(1, lambda: bool(train("single", base, tmp_path, [SafeAdapterSave()], trainer_class=Elsewhere)))
    assert (tmp_path / "elsewhere/checkpoint-4/safe_save.json").exists()
