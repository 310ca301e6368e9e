"""Real unprotected runs make the damage. The repaired adapter must be the live model's."""

import io
import os
import random
import shutil
import subprocess
import sys
import tracemalloc
import zipfile
from pathlib import Path

import peft
import pytest
import torch

from hf_safe_save import latest_checkpoint, repair, verify
from support import damage, oracle, ranks, training
from support.backends import needs_add_adapter, needs_newest
from support.damage import CONFIG, WEIGHTS, codes, told
from support.models import save_tiny_llama
from support.stock_methods import method_config

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]


def unprotected_run(backend, base, run, *, world=2, callbacks=(), observe=oracle.observe, **options):
    """What the live model held and computed at step 4."""

    def body():
        return observe(training.train(backend, base, run, callbacks, **options))

    return ranks.run(world, body)[0].value


def parameters_only(trainer):
    return {"parameters": oracle.live_parameters(trainer.model)}


def save_by_hand(name):
    def save(args, state, control, model):
        folder = Path(args.output_dir, f"checkpoint-{state.global_step}", name)
        model.save_pretrained(folder, is_main_process=state.is_world_process_zero)

    return training.on("on_save", save)


def repaired(path, output, **options):
    before = damage.snapshot(path)
    report = repair(path, output, **options)
    assert report.ok, told(report)
    assert damage.snapshot(path) == before
    assert verify(output).ok
    return told(report)


def refused(path, output):
    report = repair(path, output)
    assert "not-repairable" in codes(report)
    assert not output.exists()
    return told(report)


@pytest.fixture(scope="module")
def case_b(base, tmp_path_factory):
    """ZeRO-3 on three ranks, a resized vocabulary, and a callback that calls save_pretrained."""

    def adapt(model):
        model.resize_token_embeddings(101, mean_resizing=False)
        return training.lora(model, r=5, modules_to_save=["embed_tokens", "lm_head"])

    run = tmp_path_factory.mktemp("b")
    options = {"zero": {"stage3_gather_16bit_weights_on_model_save": True, "sub_group_size": 500}}
    return run, unprotected_run(
        "zero3", base, run, world=3, callbacks=[save_by_hand("pt_lora_model")], adapt=adapt, **options
    )


@pytest.fixture
def checkpoint(case_b, tmp_path):
    return shutil.copytree(case_b[0], tmp_path / "run") / "checkpoint-4"


@pytest.mark.core
def test_case_b_from_the_folder_above(base, case_b, checkpoint, tmp_path):
    report = verify(checkpoint / "pt_lora_model")
    assert codes(report) == {"tensors-empty"}
    for words in (
        "tensors are empty",
        "ZeRO-3 without gathering",
        "good copy is in the folder above",
        "repair",
    ):
        assert words in told(report)
    assert "in the folder above" in repaired(checkpoint / "pt_lora_model", tmp_path / "out")
    oracle.assert_holds(base, tmp_path / "out", case_b[1], vocabulary=101)
    assert (tmp_path / "out/tokenizer.json").exists()


@pytest.mark.core
@pytest.mark.parametrize("path", [".", "pt_lora_model", "global_step4"])
def test_case_b_from_three_ranks_shards(base, case_b, checkpoint, tmp_path, path):
    (checkpoint / WEIGHTS).unlink()
    assert "ZeRO-3 shards of 3 ranks" in repaired(checkpoint / path, tmp_path / "out")
    oracle.assert_holds(base, tmp_path / "out", case_b[1], vocabulary=101)


def test_needs_neither_torch_nor_deepspeed(base, case_b, checkpoint, tmp_path):
    (checkpoint / WEIGHTS).unlink()
    script = (
        "import sys; sys.modules.update(torch=None, deepspeed=None, peft=None, transformers=None);"
        "from hf_safe_save.cli import main; sys.exit(main())"
    )
    subprocess.run(
        [sys.executable, "-c", script, "repair", checkpoint, "-o", tmp_path / "out"], cwd=ROOT, check=True
    )
    oracle.assert_holds(base, tmp_path / "out", case_b[1], vocabulary=101)


def shard(checkpoint, rank):
    return next(checkpoint.glob(f"global_step4/*rank_{rank}_*optim_states.pt"))


@pytest.mark.parametrize("harm", ["missing", "cut short", "flipped", "foreign object", "another step"])
def test_damaged_shards_are_refused(case_b, checkpoint, tmp_path, harm):
    (checkpoint / WEIGHTS).unlink()
    path = shard(checkpoint, 1)
    if harm == "missing":
        path.unlink()
    elif harm == "cut short":
        os.truncate(path, 5000)
    elif harm == "flipped":
        values = torch.load(path, weights_only=False)["optimizer_state_dict"]["fp32_flat_groups"][0]
        damage.flip_bit(path, path.read_bytes().index(values.detach().numpy().tobytes()) + 40)
    elif harm == "foreign object":
        torch.save({**torch.load(path, weights_only=False), "hook": os.getcwd}, path)
    else:
        shutil.rmtree(checkpoint / "global_step4")
        shutil.copytree(checkpoint.with_name("checkpoint-2"), tmp_path / "earlier")
        for name in ("global_step2", "latest"):
            (tmp_path / "earlier" / name).rename(checkpoint / name)
    shutil.rmtree(checkpoint.with_name("checkpoint-2") / "pt_lora_model")
    said = refused(checkpoint, tmp_path / "out")
    reasons = {
        "missing": "rank 1 of 3",
        "flipped": "checksums",
        "foreign object": "allow-list",
        "another step": "not of this one",
    }
    assert reasons.get(harm, harm) in said
    assert f"newest sound checkpoint is {checkpoint.with_name('checkpoint-2')}" in said


def test_mutated_shards_give_a_report(checkpoint, tmp_path):
    (checkpoint / WEIGHTS).unlink()
    shutil.rmtree(checkpoint.with_name("checkpoint-2"))
    generator, outcomes = random.Random(0), set()
    files = {path: path.read_bytes() for path in sorted(checkpoint.glob("global_step4/*rank_0_*"))}
    for trial in range(int(os.environ.get("MUTATIONS", 60))):
        path = generator.choice(list(files))
        # With the archive's checksums right, so that the pickle itself is read.
        with zipfile.ZipFile(io.BytesIO(files[path])) as old, zipfile.ZipFile(path, "w") as new:
            for member in old.namelist():
                data = bytearray(old.read(member))
                if member.endswith(".pkl"):
                    data[generator.randrange(len(data))] ^= 1 << generator.randrange(8)
                new.writestr(member, data)
        report = repair(checkpoint, tmp_path / f"out{trial}")
        assert report.ok == (tmp_path / f"out{trial}").exists()
        outcomes.add(report.ok)
        path.write_bytes(files[path])
    assert outcomes == {True, False}


@pytest.mark.core
def test_case_c_keeps_what_survived_and_checks_it(base, tmp_path):
    zero = {"stage3_param_persistence_threshold": 200, "offload_param": {"device": "cpu"}}
    live = unprotected_run(
        "zero3",
        base,
        tmp_path / "run",
        callbacks=[save_by_hand("by_hand")],
        adapt=lambda model: training.lora(model, target_modules=["up_proj"]),
        zero=zero,
    )
    checkpoint = tmp_path / "run/checkpoint-4"
    (checkpoint / WEIGHTS).unlink(missing_ok=True)
    sizes = {tensor.numel() for tensor in damage.tensors_in(checkpoint / "by_hand").values()}
    assert sizes == {0, 128}
    repaired(checkpoint / "by_hand", tmp_path / "out")
    oracle.assert_holds(base, tmp_path / "out", live)
    shutil.copy(tmp_path / "run/checkpoint-2/by_hand" / WEIGHTS, checkpoint / "by_hand")
    assert "another step" in refused(checkpoint / "by_hand", tmp_path / "out2")


@pytest.mark.core
@pytest.mark.parametrize(
    ("backend", "world", "options"),
    [
        ("zero1", 2, {}),
        ("zero2", 3, {"bf16": True}),
        ("zero3", 2, {"bf16": True, "load": {"torch_dtype": torch.bfloat16}}),
    ],
)
def test_every_stage_gives_the_live_bits(base, tmp_path, backend, world, options):
    def adapt(model):
        config = training.lora_config(r=3)
        return peft.get_peft_model(model, config, autocast_adapter_dtype=False)

    live = unprotected_run(backend, base, tmp_path / "run", world=world, adapt=adapt, **options)
    assert all(p.dtype == (torch.bfloat16 if options else torch.float32) for p in live["parameters"].values())
    checkpoint = tmp_path / "run/checkpoint-4"
    (checkpoint / WEIGHTS).write_bytes(b"")
    repaired(checkpoint, tmp_path / "out")
    oracle.assert_same_lora(tmp_path / "out", live["parameters"])
    if not options:
        oracle.assert_holds(base, tmp_path / "out", live)
    if backend != "zero3":
        # As after a script that overrides the model's state_dict: only the masters are left.
        path = checkpoint / "global_step4/mp_rank_00_model_states.pt"
        torch.save({**torch.load(path, weights_only=False), "module": {}}, path)
        assert f"ZeRO-{backend[-1]} shards" in repaired(checkpoint, tmp_path / "from-masters")
        oracle.assert_same_lora(tmp_path / "from-masters", live["parameters"])


@pytest.mark.parametrize("method", ["PROMPT_TUNING", pytest.param("VERA", marks=needs_newest), "IA3"])
def test_other_methods_from_zero(base, tmp_path, method):
    def adapt(model):
        return peft.get_peft_model(model, method_config(method))

    backend = "zero2" if method == "PROMPT_TUNING" else "zero3"
    live = unprotected_run(backend, base, tmp_path / "run", adapt=adapt)
    (tmp_path / "run/checkpoint-4" / WEIGHTS).write_bytes(b"")
    repaired(tmp_path / "run/checkpoint-4", tmp_path / "out")
    assert oracle.distance(base, tmp_path / "out", live["logits"]) < 1e-5


def test_frozen_tensors_are_not_in_the_shards(base, tmp_path):
    def adapt(model):
        model.resize_token_embeddings(100, mean_resizing=False)
        model = training.lora(model)
        model.add_adapter("frozen", training.lora_config(init_lora_weights=False))
        model.set_adapter("default")
        return model

    def save(args, state, control, model):
        folder = Path(args.output_dir, f"checkpoint-{state.global_step}")
        model.save_pretrained(folder, save_embedding_layers=True, is_main_process=state.is_world_process_zero)

    callbacks = [training.on("on_save", save)]
    unprotected_run(
        "zero3", base, tmp_path / "run", adapt=adapt, callbacks=callbacks, observe=parameters_only
    )
    checkpoint = tmp_path / "run/checkpoint-4"
    assert "resized embeddings" in refused(checkpoint / WEIGHTS, tmp_path / "out")
    refused(checkpoint / "frozen", tmp_path / "out")


@needs_newest
def test_a_frozen_adapter_is_not_rebuilt_from_the_trained_ones_weights(base, tmp_path):
    def adapt(model):
        model = training.lora(model)
        model.add_adapter("frozen", training.lora_config(init_lora_weights=False))
        model.set_adapter("default")
        return model

    unprotected_run("zero3", base, tmp_path / "run", adapt=adapt, observe=parameters_only)
    checkpoint = tmp_path / "run/checkpoint-4"
    assert codes(verify(checkpoint), "warning") == {"adapters-identical"}
    assert "keys name the adapter default" in refused(checkpoint / "frozen", tmp_path / "out")
    refused(checkpoint, tmp_path / "out")


@pytest.mark.core
@needs_add_adapter
def test_an_adapter_added_by_transformers_comes_back_with_its_resized_embeddings(base, tmp_path):
    def adapt(model):
        model.resize_token_embeddings(101, mean_resizing=False)
        model.add_adapter(training.lora_config())
        return model

    live = unprotected_run("zero3", base, tmp_path / "run", world=3, adapt=adapt)
    assert not verify(tmp_path / "run/checkpoint-4").ok
    repaired(tmp_path / "run/checkpoint-4", tmp_path / "out")
    assert oracle.distance(base, tmp_path / "out", live["logits"], vocabulary=101) < 1e-5


@pytest.mark.parametrize("vocabulary", [96, 100])
def test_adapted_embeddings_do_without_their_frozen_weights_unless_resized(base, tmp_path, vocabulary):
    def adapt(model):
        return training.resized(model, vocabulary, target_modules=["embed_tokens", "lm_head", "q_proj"])

    live = unprotected_run("zero3", base, tmp_path / "run", adapt=adapt, callbacks=[save_by_hand(".")])
    checkpoint = tmp_path / "run/checkpoint-4"
    if vocabulary == 100:
        assert "resized embeddings" in refused(checkpoint, tmp_path / "out")
    else:
        repaired(checkpoint, tmp_path / "out")
        assert oracle.distance(base, tmp_path / "out", live["logits"]) < 1e-5


def test_base_parameters_unfrozen_by_hand_come_back_although_the_file_looks_sound(base, tmp_path):
    def adapt(model):
        model = training.lora(model)
        model.base_model.model.model.norm.requires_grad_(True)
        return model

    live = unprotected_run("zero2", base, tmp_path / "run", adapt=adapt)
    assert oracle.distance(base, tmp_path / "run/checkpoint-4", live["logits"]) > 1e-3
    repaired(tmp_path / "run/checkpoint-4", tmp_path / "out")
    oracle.assert_holds(base, tmp_path / "out", live)


def test_memory_follows_the_adapter_and_not_the_shards(tmp_path):
    base = save_tiny_llama(tmp_path / "base", hidden_size=256, intermediate_size=512)
    adapt = lambda model: training.lora(model, r=128, target_modules="all-linear")  # noqa: E731
    unprotected_run("zero3", base, tmp_path / "run", adapt=adapt, max_steps=2, observe=lambda trainer: None)
    (tmp_path / "run/checkpoint-2" / WEIGHTS).unlink(missing_ok=True)
    repair(tmp_path / "run/checkpoint-2", tmp_path / "imports-done")
    tracemalloc.start()
    try:
        assert repair(tmp_path / "run/checkpoint-2", tmp_path / "out").ok
        assert tracemalloc.get_traced_memory()[1] < 1.5 * (tmp_path / "out" / WEIGHTS).stat().st_size
    finally:
        tracemalloc.stop()


@needs_newest
@pytest.mark.parametrize(("backend", "world"), [("fsdp1", 2), ("fsdp2", 3)])
def test_fsdp_sharded_state_asks_for_the_config(base, tmp_path, backend, world):
    options = {"r": 2, "lora_alpha": 12, "modules_to_save": ["lm_head"]}
    live = unprotected_run(
        backend,
        base,
        tmp_path / "run",
        world=world,
        adapt=lambda model: training.lora(model, **options),
        fsdp={"state_dict_type": "SHARDED_STATE_DICT"},
    )
    checkpoint = tmp_path / "run/checkpoint-4"
    assert "weights-missing" in codes(verify(checkpoint))
    said = refused(checkpoint, tmp_path / "out")
    for words in (
        "--config",
        "r=2",
        "['q_proj', 'v_proj']",
        "modules_to_save=['lm_head']",
        "cannot tell lora_alpha",
    ):
        assert words in said
    training.lora_config(**options).save_pretrained(tmp_path / "config")
    assert "FSDP's sharded state" in repaired(
        checkpoint, tmp_path / "out", config=tmp_path / "config" / CONFIG
    )
    oracle.assert_holds(base, tmp_path / "out", live)

    index, generator = checkpoint / "pytorch_model_fsdp_0/.metadata", random.Random(0)
    good = index.read_bytes()
    for trial in range(60):
        index.write_bytes(good)
        damage.flip_bit(index, generator.randrange(len(good)))
        output = tmp_path / f"mutated{trial}"
        assert repair(checkpoint, output, config=tmp_path / "config").ok == output.exists()
    index.write_bytes(good)
    assert latest_checkpoint(tmp_path / "run") == str(checkpoint)
    (checkpoint / "pytorch_model_fsdp_0/__1_0.distcp").unlink()
    assert latest_checkpoint(tmp_path / "run") == str(tmp_path / "run/checkpoint-2")
    assert not repair(checkpoint, tmp_path / "out2", config=tmp_path / "config").ok


@needs_newest
def test_fsdp_full_state(base, tmp_path):
    live = unprotected_run("fsdp2", base, tmp_path / "run", fsdp={"state_dict_type": "FULL_STATE_DICT"})
    damage.without("")(tmp_path / "run/checkpoint-4")
    assert "FSDP's full state" in repaired(tmp_path / "run/checkpoint-4", tmp_path / "out")
    oracle.assert_holds(base, tmp_path / "out", live)
