"""What `hf-safe-save run` does inside a process: which Trainers get the callback, and what is said."""

import copy
import inspect
import logging.config

import pytest
import torch

from hf_safe_save import SafeAdapterSave, cli, verify
from hf_safe_save.integrations.injection import inject
from hf_safe_save.integrations.options import callback_options
from hf_safe_save.integrations.request import Request
from support import backends, oracle, ranks
from support.training import Trainer, build_trainer, lora, on, resized, train

STARTED = "hf_safe_save: This run is protected"


def injected(tmp_path, body, **options):
    def job():
        inject(Request(options, [str(tmp_path / "gone/receipt"), str(tmp_path / "receipt")]))
        return body()

    return job


def ours(trainer):
    return [c for c in trainer.callback_handler.callbacks if isinstance(c, SafeAdapterSave)]


def test_each_option_of_the_callback_is_a_flag_with_its_meaning(capsys):
    defaults = {name: p.default for name, p in inspect.signature(SafeAdapterSave).parameters.items()}
    assert {option.name: option.default for option in callback_options()} == defaults
    assert all(option.meaning.endswith(".") for option in callback_options())
    assert SafeAdapterSave()._options.as_arguments() == defaults
    with pytest.raises(SystemExit):
        cli.main(["run", "--help"])
    flags = capsys.readouterr().out.replace(",", " ").split()
    assert [name for name in defaults if f"--{name.replace('_', '-')}" not in flags] == []


@pytest.mark.parametrize("backend", backends.cases("single", "zero3", core=["single"], exhaustive=["fsdp2"]))
def test_a_plain_trainer_is_protected_and_says_so_once(base, tmp_path, backend):
    def body():
        return oracle.observe(train(backend, base, tmp_path / "run", adapt=resized))

    first, *others = ranks.run(backends.world_of(backend), injected(tmp_path, body, subdir="copy"))
    oracle.assert_holds(base, tmp_path / "run/copy", first.value, vocabulary=100)
    count = "1 rank" if backend == "single" else "2 ranks"
    setup = "one process" if backend == "single" else f"backend {backend}, {count}"
    assert first.logged(f"{STARTED}: {setup}, subdir='copy'.\n") == 1
    assert not any(other.logged(STARTED) for other in others)
    assert (tmp_path / "receipt").exists()


@pytest.mark.parametrize("way", ["argument", "add_callback", "class", "attach", "list"])
def test_the_scripts_own_callback_is_the_only_one(base, tmp_path, way):
    def body():
        own = SafeAdapterSave()
        trainer = build_trainer("single", base, tmp_path / "run", [own] * (way == "argument"), max_steps=2)
        if way == "attach":
            own.attach(trainer)
        elif way == "list":
            trainer.callback_handler.callbacks.append(own)
        elif way != "argument":
            trainer.add_callback(SafeAdapterSave if way == "class" else own)
        assert way == "list" or len(ours(trainer)) == 1
        trainer.train()
        assert len(ours(trainer)) == 1

    (outcome,) = ranks.run(1, injected(tmp_path, body, subdir="copy", portable=False))
    assert outcome.logged(f"{STARTED}: one process, the default options.") == 1
    assert outcome.logged("no effect: subdir.") == 1
    assert not outcome.logged("already one")
    assert verify(tmp_path / "run/final_adapter").proven
    assert not list(tmp_path.rglob("copy"))
    assert (tmp_path / "receipt").exists()


def test_a_model_without_adapters_is_protected_too(base, tmp_path):
    def body():
        return train(
            "single", base, tmp_path / "run", adapt=lambda model: model, max_steps=2
        ).state.global_step

    first, again = (ranks.run(1, injected(tmp_path, body, auto_resume=True))[0] for _ in range(2))
    assert (first.logged(STARTED), again.logged("Resuming from")) == (1, 1)
    assert verify(tmp_path / "run").proven and (tmp_path / "receipt").exists()


def test_every_trainer_is_protected_also_with_adapters_that_come_late(base, tmp_path):
    def body():
        train("single", base, tmp_path / "first", max_steps=2)
        trainer = build_trainer("single", base, tmp_path / "second", adapt=lambda model: model, max_steps=2)
        trainer.model = trainer.model_wrapped = lora(trainer.model)
        trainer.train()
        return oracle.observe(trainer)

    (outcome,) = ranks.run(1, injected(tmp_path, body))
    assert outcome.logged(STARTED) == 2
    assert verify(tmp_path / "first/checkpoint-2").proven
    oracle.assert_holds(base, tmp_path / "second/final_adapter", outcome.value)


def test_a_trainer_that_a_logger_builds_is_left_alone(base, tmp_path):
    """W&B's callback saves through one on rank 0 alone, where a guarded one would wait for the others."""

    def log_model(args, state, control, model):
        helper = Trainer(model=model, args=copy.deepcopy(args))
        assert not ours(helper)
        helper.save_model(tmp_path / "logged")

    def body():
        trainer = train("single", base, tmp_path / "run", [on("on_train_end", log_model)], max_steps=2)
        return oracle.live_parameters(trainer.model)

    (outcome,) = ranks.run(1, injected(tmp_path, body))
    oracle.assert_same_lora(tmp_path / "logged", outcome.value)


def test_a_wrong_value_stops_the_trainer_before_it_trains(base, tmp_path):
    job = injected(tmp_path, lambda: build_trainer("single", base, tmp_path / "run"), subdir="../up")
    assert "subdir" in ranks.refused(1, job, "bad-argument")[0].error


def test_training_is_unchanged(base, tmp_path):
    def body(name):
        return oracle.live_parameters(train("single", base, tmp_path / name).model)

    stock = ranks.run(1, lambda: body("stock"))[0].value
    protected = ranks.run(1, injected(tmp_path, lambda: body("run")))[0].value
    assert all(torch.equal(value, protected[name]) for name, value in stock.items())
    oracle.assert_has_all_of(tmp_path / "run", tmp_path / "stock")


def test_the_first_line_keeps_a_mirrors_password_to_itself(base, tmp_path):
    def body():
        train("single", base, tmp_path / "run", max_steps=2)

    (outcome,) = ranks.run(1, injected(tmp_path, body, mirror="memory://me:hunter2@bucket/run"))
    assert "bucket/run" in next(line for line in outcome.log.splitlines() if STARTED in line)
    assert not outcome.logged("hunter2")


def test_a_scripts_logging_config_does_not_hide_our_lines(base, tmp_path):
    def body():
        console = {"class": "logging.StreamHandler", "level": "ERROR"}
        logging.config.dictConfig({"version": 1, "handlers": {"c": console}, "root": {"handlers": ["c"]}})
        train("single", base, tmp_path / "run", max_steps=2)

    (outcome,) = ranks.run(1, injected(tmp_path, body))
    assert (outcome.logged("This run is protected"), outcome.logged("Saved and verified")) == (1, 2)
