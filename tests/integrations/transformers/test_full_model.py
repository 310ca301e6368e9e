"""A model without adapters is protected as an adapter is."""

import json
import os
import signal
import threading
from pathlib import Path

import psutil
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from hf_safe_save import SafeAdapterSave, latest_checkpoint, verify
from hf_safe_save import backends as backends_of_ours
from hf_safe_save.verification.listing import list_run
from support import damage, oracle, ranks
from support.backends import needs_newest, world_of
from support.models import VOCABULARY, save_tiny_llama
from support.stores import join_uploads
from support.training import FIRST_IS_BEST, Trainer, build_trainer, checkpoints, on, own_slice, train

exhaustive = pytest.mark.exhaustive
GATHERED = {
    "zero": {"stage3_gather_16bit_weights_on_model_save": True},
    "fsdp": {"state_dict_type": "FULL_STATE_DICT"},
}
SHARDED = {"zero": {}, "fsdp": {"state_dict_type": "SHARDED_STATE_DICT"}}


def partly_frozen(model):
    model.get_input_embeddings().weight.requires_grad_(False)
    return model


def job(base, folder, *callbacks, backend="single", ours=(), saves=False, **options):
    steps = []
    everyone = [on("on_step_end", lambda _, state, *__: steps.append(state.global_step)), *callbacks]
    everyone += [] if ours is None else [SafeAdapterSave(**dict(ours))]
    trainer = train(
        backend, base, folder, everyone, **{"adapt": partly_frozen, "max_steps": 6, **GATHERED, **options}
    )
    if saves:
        trainer.save_model()
    return {**oracle.observe(trainer), "steps": steps}


def die_at(step):
    return on("on_step_end", lambda *_: (join_uploads(), os.kill(os.getpid(), signal.SIGKILL)), step)


def assert_loads(folder, live):
    torch.manual_seed(99)
    with torch.no_grad():
        logits = transformers.AutoModelForCausalLM.from_pretrained(folder)(**oracle.PROBE).logits
    assert (logits - live["logits"]).abs().max() < 1e-5


def is_same(one, other):
    return all(torch.equal(one["parameters"][name], value) for name, value in other["parameters"].items())


def case(backend, *marks, background=False):
    marks = [*marks, *[needs_newest] * backend.startswith("fsdp")]
    return pytest.param(backend, background, marks=marks, id=backend + "-background" * background)


@pytest.mark.parametrize(
    ("backend", "background"),
    [
        case("single"),
        case("single", pytest.mark.core, background=True),
        case("ddp", exhaustive),
        case("zero2", exhaustive),
        case("zero3"),
        case("zero3", exhaustive, background=True),
        case("fsdp1", exhaustive),
        case("fsdp2", background=True),
    ],
)
def test_a_killed_run_goes_on_from_the_mirror_to_stocks_weights(base, tmp_path, backend, background):
    world = world_of(backend)
    options = {"backend": backend, "save_total_limit": 1}
    stock = ranks.run(world, lambda: job(base, tmp_path / "stock", ours=None, **options))[0].value
    options["ours"] = {"auto_resume": True, "mirror": tmp_path / "mirror", "background": background}
    ranks.launch(world, lambda: job(base, tmp_path / "old", die_at(5), **options))
    resumed = ranks.run(world, lambda: job(base, tmp_path / "new", saves=True, **options))[0]
    assert resumed.value["steps"] == [5, 6] and is_same(resumed.value, stock)
    assert resumed.logged("a full model") == 1 and not resumed.logged("hf_safe_save WARNING")
    for folder in ("new", "new/checkpoint-6", "mirror/checkpoint-6"):
        assert_loads(tmp_path / folder, stock)
    assert (
        os.listdir(tmp_path / "mirror") == ["checkpoint-6"] and not (tmp_path / "new/final_adapter").exists()
    )
    for run in (str(tmp_path / "new"), f"file://{tmp_path}/mirror"):
        assert verify(run).proven and latest_checkpoint(run).endswith("checkpoint-6")
        assert [row.verdict.state for row in list_run(run).rows] == ["sealed"]


@pytest.mark.parametrize("backend", ["zero3", pytest.param("fsdp2", marks=[needs_newest, exhaustive])])
def test_backend_files_without_a_model_are_said_to_be_so_and_keep_their_weights(base, tmp_path, backend):
    options = {
        "backend": backend,
        "save_total_limit": 1,
        "ours": {"keep_every": 2, "auto_resume": True},
        **SHARDED,
    }
    first = ranks.run(2, lambda: job(base, tmp_path, max_steps=4, **options))[0]
    assert first.logged("[not-loadable]") == 1
    report = verify(tmp_path / "checkpoint-2")
    assert report.proven and "not-loadable" in [finding.code for finding in report.findings]
    (weights, *_) = (tmp_path / "checkpoint-2").glob(
        "global_step2/*optim*" if backend == "zero3" else "*fsdp_0/*.distcp"
    )
    damage.flip_bit(weights, 500)
    assert not verify(tmp_path / "checkpoint-2").ok
    assert ranks.run(2, lambda: job(base, tmp_path, saves=True, **options))[0].value["steps"] == [5, 6]


def rewriting(change, step=4):
    class Rewrites(Trainer):
        def _save(self, output_dir=None, state_dict=None):
            super()._save(output_dir, state_dict)
            if self.args.should_save and self.state.global_step == step:
                tensors = load_file(path := Path(output_dir, "model.safetensors"))
                change(tensors)
                save_file(tensors, path, {"format": "pt"})

    return Rewrites


KEY = "model.layers.1.mlp.up_proj.weight"
FAULTS = {
    "empty": (lambda tensors: tensors.update({KEY: torch.empty(0)}), "not-gathered"),
    "missing": (lambda tensors: tensors.pop(KEY), "tensors-missing"),
    "flat": (lambda tensors: tensors.update({KEY: tensors[KEY].flatten()}), "shape-mismatch"),
    "prefixed": (
        lambda tensors: tensors.update({f"module.{k}": tensors.pop(k) for k in list(tensors)}),
        "tensors-missing",
    ),
}


@pytest.mark.parametrize(("fault", "backend"), [*((fault, "single") for fault in FAULTS), ("empty", "zero3")])
def test_a_bad_checkpoint_raises_on_every_rank_and_the_last_good_one_stays(base, tmp_path, fault, backend):
    options = {"backend": backend, "trainer_class": rewriting(FAULTS[fault][0]), "save_total_limit": 1}
    ranks.refused(world_of(backend), lambda: job(base, tmp_path, **options), FAULTS[fault][1])
    assert checkpoints(tmp_path) == ["checkpoint-2"] and verify(tmp_path / "checkpoint-2").proven


def test_a_bad_save_model_raises_on_every_rank_and_rank_0_may_call_it_alone(base, tmp_path):
    def run():
        options = {
            "adapt": partly_frozen,
            "save_strategy": "no",
            "trainer_class": rewriting(FAULTS["missing"][0]),
        }
        trainer = build_trainer("ddp", base, tmp_path, [SafeAdapterSave()], **options)
        trainer.train()
        try:
            trainer.save_model()
        finally:
            trainer.state.global_step = 0
            if ranks.rank() == 0:
                trainer.save_model(tmp_path / "alone")

    assert KEY in ranks.refused(2, run, "tensors-missing")[1].error
    assert (tmp_path / "alone/model.safetensors").exists()


def test_a_script_may_leave_frozen_tensors_out(base, tmp_path):
    leaves_out = rewriting(lambda tensors: tensors.pop("model.embed_tokens.weight"))
    (outcome,) = ranks.run(1, lambda: job(base, tmp_path, trainer_class=leaves_out))
    assert outcome.logged("leaves out frozen tensors") == 1


def mixtral(folder):
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "vocab_size": VOCABULARY}
    config = transformers.MixtralConfig(
        **sizes, num_attention_heads=2, num_key_value_heads=2, num_local_experts=3
    )
    transformers.MixtralForCausalLM(config).save_pretrained(folder)
    return folder


class InShards(Trainer):
    def _save(self, output_dir=None, state_dict=None):
        self.model.save_pretrained(output_dir, max_shard_size="20KB")


@pytest.mark.parametrize(
    ("make", "options"),
    [
        pytest.param(mixtral, {}, marks=needs_newest, id="converted keys"),
        pytest.param(mixtral, FIRST_IS_BEST, marks=needs_newest, id="converted keys and the best"),
        pytest.param(
            lambda f: save_tiny_llama(f, tie_word_embeddings=True),
            {"trainer_class": InShards},
            marks=pytest.mark.core,
            id="tied, in shards",
        ),
    ],
)
def test_tied_weights_shards_and_converted_keys_are_understood(tmp_path, make, options):
    base, options = make(tmp_path / "base"), {"tokenizer": False, "adapt": lambda model: model, **options}
    (unbroken,) = ranks.run(1, lambda: job(base, tmp_path / "run", **options))
    assert not unbroken.logged("hf_safe_save WARNING")
    state = json.loads((tmp_path / "run/checkpoint-6/trainer_state.json").read_text())
    assert_loads(state["best_model_checkpoint"] or tmp_path / "run/checkpoint-6", unbroken.value)
    options["resume"] = str(tmp_path / "run/checkpoint-2")
    assert is_same(ranks.run(1, lambda: job(base, tmp_path / "again", **options))[0].value, unbroken.value)
    if make is mixtral:
        assert not is_same(
            ranks.run(1, lambda: job(base, tmp_path / "stock", ours=None, **options))[0].value, unbroken.value
        )


@needs_newest
def test_one_missing_expert_is_seen(tmp_path):
    base = mixtral(tmp_path / "base")
    loses = rewriting(lambda tensors: [tensors.pop(key) for key in list(tensors) if ".experts.2." in key])
    ranks.refused(
        1, lambda: job(base, tmp_path / "run", tokenizer=False, trainer_class=loses), "shape-mismatch"
    )


@pytest.mark.parametrize(
    ("backend", "options"), [("single", {}), ("zero3", {"logging_strategy": "steps", "logging_steps": 1})]
)
def test_nan_stops_the_run_before_it_costs_the_last_good_checkpoint(base, tmp_path, backend, options):
    def poison(_, __, ___, model):
        own_slice(model, "up_proj")[:1] = float("nan")

    def run():
        job(base, tmp_path, on("on_step_end", poison, 3), backend=backend, save_total_limit=1, **options)

    refused = ranks.refused(world_of(backend), run, "not-finite")[0]
    assert f"step {3 if options else 4}. The last good checkpoint is {tmp_path}/checkpoint-2" in refused.error
    assert checkpoints(tmp_path) == ["checkpoint-2"]


def test_damaged_weights_are_found_and_passed_over(base, tmp_path):
    live = ranks.run(1, lambda: job(base, tmp_path))[0].value
    damage.flip_bit(tmp_path / "checkpoint-6/model.safetensors", -1)
    assert not verify(tmp_path).ok and latest_checkpoint(tmp_path).endswith("checkpoint-4")
    again = ranks.run(1, lambda: job(base, tmp_path, resume=True))[0].value
    assert again["steps"] == [5, 6] and is_same(again, live)


@pytest.mark.parametrize(
    ("options", "stops"),
    [
        ({"save_strategy": "no"}, False),
        ({**FIRST_IS_BEST, "save_total_limit": 1}, False),
        (FIRST_IS_BEST, True),
    ],
)
def test_a_finished_run_stays_finished_and_its_result_is_mirrored(base, tmp_path, options, stops):
    def run(folder):
        callbacks = [transformers.EarlyStoppingCallback(1)] * stops
        return job(
            base,
            tmp_path / folder,
            *callbacks,
            ours={"auto_resume": True, "mirror": tmp_path / "mirror"},
            **options,
        )

    first = ranks.run(1, lambda: run("old"))[0].value
    assert_loads(tmp_path / f"mirror/checkpoint-{2 if 'eval_steps' in options else 6}", first)
    before = [damage.snapshot(folder) for folder in sorted(tmp_path.glob("mirror/*"))]
    for folder in ("old", "new"):
        again = ranks.run(1, lambda: run(folder))[0].value  # noqa: B023
        assert again["steps"] == [] and is_same(again, first)
    assert [damage.snapshot(folder) for folder in sorted(tmp_path.glob("mirror/*"))] == before


def test_another_base_of_the_same_shape_is_another_experiment(base, tmp_path):
    other = save_tiny_llama(tmp_path / "other", initializer_range=0.1)
    ranks.run(1, lambda: job(base, tmp_path / "run", ours={"auto_resume": True}))
    refused = ranks.refused(
        1, lambda: job(other, tmp_path / "run", ours={"auto_resume": True}), "model-changed"
    )
    assert "the base model was" in refused[0].error
    options = {"ours": {"auto_resume": True}, "max_steps": 8}
    assert ranks.run(1, lambda: job(tmp_path / "run/checkpoint-6", tmp_path / "run", **options))[0].value[
        "steps"
    ] == [7, 8]


@pytest.mark.parametrize("shard_size", ["1GB", "20KB"])
def test_an_earlier_result_that_no_checkpoint_holds_is_kept_once(base, tmp_path, shard_size):
    def stock():
        trainer = train("single", base, tmp_path, adapt=partly_frozen, save_strategy="no")
        trainer.model.save_pretrained(tmp_path, max_shard_size=shard_size)
        transformers.AutoTokenizer.from_pretrained(base).save_pretrained(tmp_path)
        return oracle.observe(trainer)

    earlier = ranks.run(1, stock)[0].value
    options = {"ours": {"auto_resume": True}, "saves": True, "learning_rate": 0.1}
    for callbacks in ([die_at(1)], [die_at(3)], [], []):
        ranks.launch(1, lambda: job(base, tmp_path, *callbacks, **options))  # noqa: B023
    assert os.listdir(tmp_path / "_earlier") == ["run-1"]
    assert_loads(tmp_path / "_earlier/run-1", earlier)
    assert len(transformers.AutoTokenizer.from_pretrained(tmp_path / "_earlier/run-1")) == VOCABULARY


def test_an_earlier_result_that_its_checkpoint_holds_is_not_copied(base, tmp_path):
    earlier = ranks.run(1, lambda: job(base, tmp_path, ours=None, saves=True))[0].value
    ranks.run(1, lambda: job(base, tmp_path, saves=True, learning_rate=0.1))
    kept = list((tmp_path / "_earlier").rglob("model.safetensors"))
    assert kept == [tmp_path / "_earlier/run-1/checkpoint-6/model.safetensors"]
    assert_loads(kept[0].parent, earlier)


def test_sigterm_saves_the_step(base, tmp_path):
    terminate = on("on_step_begin", lambda *_: os.kill(os.getpid(), signal.SIGTERM), 2)
    (ended,) = ranks.launch(1, lambda: job(base, tmp_path, terminate, ours={"auto_resume": True}))
    assert (ended.status, checkpoints(tmp_path)) == (-signal.SIGTERM, ["checkpoint-2", "checkpoint-3"])


@pytest.mark.parametrize("has_room", [True, False])
def test_background_stages_only_what_fits_and_says_so(base, tmp_path, has_room):
    def run():
        if not has_room:
            usage = psutil.virtual_memory()._replace(available=50_000)
            psutil.virtual_memory = lambda: usage
        writers, save = [], transformers.modeling_utils.safe_save_file
        transformers.modeling_utils.safe_save_file = lambda *a, **k: (
            writers.append(threading.current_thread().name),
            save(*a, **k),
        )
        return job(base, tmp_path, ours={"background": True}), set(writers)

    (outcome,) = ranks.run(1, run)
    assert outcome.value[1] == {"hf_safe_save checkpoint" if has_room else "MainThread"}
    assert outcome.logged("too little free memory") == (not has_room)
    assert_loads(tmp_path / "checkpoint-6", outcome.value[0])


@exhaustive
def test_portable_files_take_it_to_another_backend(base, tmp_path):
    sharded = ranks.run(
        2, lambda: job(base, tmp_path, backend="zero3", max_steps=4, ours={"portable": True})
    )[0].value
    start = {}

    def run():
        note = on(
            "on_train_begin", lambda _, __, ___, model: start.update(parameters=oracle.live_parameters(model))
        )
        job(base, tmp_path, note, resume=True, gradient_accumulation_steps=2)
        return start

    assert is_same(ranks.run(1, run)[0].value, sharded)


def test_under_a_backend_that_is_not_supported_it_trains_as_before(base, tmp_path):
    def run():
        backends_of_ours.ReplicatedBackend._unsupported = lambda self: {"a new backend": True}
        job(base, tmp_path)

    assert ranks.run(1, run)[0].logged("[no-adapter]") == 1
    assert not list(tmp_path.rglob("safe_save.json"))


def test_a_compiled_model_resumes_and_its_result_loads(base, tmp_path):
    options = {"adapt": lambda model: torch.compile(model, backend="eager"), "remove_unused_columns": False}

    def run(**more):
        torch._dynamo.config.disable = True
        return job(base, tmp_path, saves=True, **options, **more)

    first, again = ranks.run(1, run)[0], ranks.run(1, lambda: run(resume=str(tmp_path / "checkpoint-4")))[0]
    assert is_same(first.value, again.value) and first.logged("[not-loadable]") == 1
    assert_loads(tmp_path, first.value)
