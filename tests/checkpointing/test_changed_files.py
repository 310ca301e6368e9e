"""A file that changed after its save never gives a wrong run, and verify, latest and train() agree on it."""

import json
import os
import shutil
import time
import zipfile
from pathlib import Path

import pytest
import torch
import xxhash
from safetensors.torch import save_file

from hf_safe_save import SafeAdapterSave, SafeSaveError, latest_checkpoint, verify
from hf_safe_save.formats.seal import read_seal
from hf_safe_save.storage import atomic
from hf_safe_save.verification import resume_files
from support import oracle, ranks
from support.backends import needs_newest, world_of
from support.damage import codes, flip_bit, told
from support.training import lora, on, train

STATE, SEAL = "trainer_state.json", "safe_save.json"
exhaustive = pytest.mark.exhaustive


def job(backend, base, folder, *callbacks, guard=True, **options):
    callbacks = [SafeAdapterSave(guard_trainer=guard), *callbacks]
    return oracle.live_parameters(train(backend, base, folder, callbacks, **options).model)


def same(first, second):
    return all(torch.equal(value, second[name]) for name, value in first.items())


def flip_a_value(path):
    """In the middle of the largest tensor, where torch.load notices nothing."""
    with zipfile.ZipFile(path) as archive:
        entry = max((e for e in archive.infolist() if "/data/" in e.filename), key=lambda e: e.file_size)
        flip_bit(
            path, path.read_bytes().index(archive.read(entry), entry.header_offset) + entry.file_size // 2
        )


def edit_json(path, **fields):
    path.write_text(json.dumps({**json.loads(path.read_text()), **fields}, indent=2))


def make_older(checkpoint, kind):
    if kind == "version 1":
        edit_json(checkpoint / SEAL, format_version=1, digests={})
    elif kind == "unsealed":
        (checkpoint / SEAL).unlink()


def assert_every_file_is_sealed(checkpoint):
    files = [path for path in checkpoint.rglob("*") if path.is_file() and path.name != SEAL]
    digests = {p.relative_to(checkpoint).as_posix(): xxhash.xxh3_64_hexdigest(p.read_bytes()) for p in files}
    assert read_seal(checkpoint).digests == digests


@pytest.fixture(scope="module")
def finished(base, tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    return folder, ranks.run(1, lambda: job("single", base, folder))[0].value


@pytest.fixture
def newest(finished, tmp_path):
    return shutil.copytree(finished[0], tmp_path / "run") / "checkpoint-4"


def assert_passed_over(checkpoint, reason):
    report = verify(checkpoint)
    assert (report.resumable, reason in told(report)) == (False, True)
    assert latest_checkpoint(checkpoint.parent) == str(checkpoint.with_name("checkpoint-2"))


@pytest.mark.core
@pytest.mark.parametrize("kind", ["sealed", "version 1", "unsealed"])
@pytest.mark.parametrize("name", ["optimizer.pt", "rng_state.pth"])
def test_a_flipped_bit(newest, kind, name):
    make_older(newest, kind)
    assert verify(newest).resumable
    flip_a_value(newest / name)
    assert_passed_over(newest, f"{name} changed after it was saved")
    assert (verify(newest).ok, codes(verify(newest), "warning")) == (True, {"file-changed"})


def test_the_whole_optimizer_of_another_step(newest):
    shutil.copy(newest.with_name("checkpoint-2") / "optimizer.pt", newest)
    assert_passed_over(newest, "optimizer.pt changed")


@pytest.mark.parametrize("step", [5, "4", 4.5])
def test_another_global_step(newest, step):
    edit_json(newest / STATE, global_step=step)
    assert_passed_over(newest, STATE)


@pytest.mark.core
def test_training_falls_back_and_without_the_guard_raises(base, finished, newest):
    flip_a_value(newest / "optimizer.pt")
    ranks.refused(
        1, lambda: job("single", base, newest.parent, guard=False, resume=True, max_steps=5), "not-resumable"
    )
    (resumed,) = ranks.run(1, lambda: job("single", base, newest.parent, resume=True))
    assert resumed.logged(f"Skipped {newest}: optimizer.pt changed") == 1
    assert same(finished[1], resumed.value)


@pytest.mark.core
def test_an_edited_state_is_a_warning_even_with_a_key_that_the_trainer_lacks(base, finished, newest):
    shutil.rmtree(newest)
    first = newest.with_name("checkpoint-2")
    edit_json(first / STATE, logging_steps=7, my_note="kept")
    report = verify(first)
    assert (report.resumable, codes(report, "warning")) == (True, {"file-changed"})
    (resumed,) = ranks.run(1, lambda: job("single", base, first.parent, resume=True))
    assert resumed.logged("[file-changed]") == resumed.logged("does not know my_note") == 1
    assert same(finished[1], resumed.value)


def append(path):
    path.write_bytes(path.read_bytes() + b"\n")


@pytest.mark.parametrize(
    ("name", "change", "warns", "resumable"),
    [
        ("tokenizer.json", Path.unlink, True, True),
        ("tokenizer.json", lambda path: os.truncate(path, 10), True, True),
        ("tokenizer.json", lambda path: flip_bit(path, 10), True, True),
        ("tokenizer.json", append, False, True),
        ("README.md", lambda path: path.write_text("mine"), False, True),
        ("optimizer.pt", Path.unlink, False, False),
        ("optimizer.pt", lambda path: os.truncate(path, 10), True, False),
    ],
)
def test_what_verify_says_of_a_sealed_file(newest, name, change, warns, resumable):
    change(newest / name)
    report = verify(newest)
    assert (report.ok, report.resumable, name in told(report)) == (True, resumable, True)
    assert codes(report, "warning") == ({"file-changed"} if warns else set())


def test_other_weights_that_are_not_the_sealed_ones(base, tmp_path):
    def add(args, state, control, model):
        (tmp_path / f"checkpoint-{state.global_step}/.DS_Store").touch()
        for name in ("value_head", "model", "initial_adapter"):
            weights = {"v_head.summary.weight": torch.ones(1, 4)}
            save_file(weights, tmp_path / f"checkpoint-{state.global_step}/{name}.safetensors")

    ranks.run(1, lambda: job("single", base, tmp_path, on("on_save", add)))
    newest = tmp_path / "checkpoint-4"
    (newest / ".DS_Store").unlink()
    assert (verify(newest).resumable, ".DS_Store" in told(verify(newest))) == (True, False)
    for name in ("model.safetensors", "initial_adapter.safetensors"):
        flip_bit(newest / name, -3)
        assert_passed_over(newest, f"{name} changed")
    (newest / "initial_adapter.safetensors").unlink()
    assert_passed_over(newest, "lost initial_adapter")
    (newest / "value_head.safetensors").unlink()
    assert_passed_over(newest, "lost its value head")


def test_accelerates_own_folder_is_called_that(newest):
    for name in (STATE, SEAL):
        (newest / name).unlink()
    (newest / "rng_state.pth").rename(newest / "random_states_0.pkl")
    assert_passed_over(newest, "accelerate's save_state")
    assert "no random state" not in told(verify(newest))


def counting_reads():
    """The names of the files that this rank hashes or checks from now on."""
    read = []
    for module, name in (
        (atomic, "file_digest"),
        (resume_files, "file_digest"),
        (resume_files, "fails_checksums"),
    ):
        real = getattr(module, name)
        setattr(module, name, lambda path, real=real: (read.append(path), real(path))[1])
    return read


def test_a_refused_checkpoint_is_not_read_again_to_name_another(base, newest):
    flip_a_value(newest / "optimizer.pt")

    def refused():
        read = counting_reads()
        with pytest.raises(SafeSaveError, match=r"The newest one that can is .*checkpoint-2"):
            job("single", base, newest.parent, resume=newest)
        return read.count(newest / "optimizer.pt")

    assert ranks.run(1, refused)[0].value == 1


@pytest.mark.parametrize(
    ("backend", "kind"),
    [
        ("zero3", "sealed"),
        pytest.param("fsdp2", "unsealed", marks=needs_newest),
        pytest.param("zero3", "unsealed", marks=exhaustive),
        pytest.param("zero2", "version 1", marks=exhaustive),
        pytest.param("fsdp2", "sealed", marks=[needs_newest, exhaustive]),
        pytest.param("fsdp1", "version 1", marks=[needs_newest, exhaustive]),
    ],
)
def test_each_rank_reads_its_own_shards_once_and_damage_to_one_sends_all_back(base, tmp_path, backend, kind):
    pattern = "*pp_rank_{}_*optim_states.pt" if backend.startswith("zero") else "optimizer_0/__{}_0.distcp"

    def counted(**options):
        read = counting_reads()
        return job(backend, base, tmp_path, fsdp={"state_dict_type": "SHARDED_STATE_DICT"}, **options), read

    def readers(outcomes, step):
        shards = [next((tmp_path / f"checkpoint-{step}").rglob(pattern.format(rank))) for rank in (0, 1)]
        return [[outcome.value[1].count(shard) for shard in shards] for outcome in outcomes]

    unbroken, newest = ranks.run(2, counted), tmp_path / "checkpoint-4"
    assert readers(unbroken, 4) == [[1, 0], [0, 1]]
    assert_every_file_is_sealed(newest)
    for step in (2, 4):
        make_older(tmp_path / f"checkpoint-{step}", kind)
    assert verify(newest).resumable
    if backend.startswith("zero"):
        flip_bit(newest / "latest", -1)
        assert not verify(newest).resumable
        flip_bit(newest / "latest", -1)
    flip_a_value(next(newest.rglob(pattern.format(1))))
    assert_passed_over(newest, "changed after it was saved")
    resumed = ranks.run(2, lambda: counted(resume=True))
    assert resumed[0].logged(f"Skipped {newest}") == 1
    assert readers(resumed, 2) == [[1, 0], [0, 1]]
    assert same(unbroken[0].value[0], resumed[0].value[0])


@pytest.mark.parametrize("backend", ["ddp", pytest.param("zero3", marks=exhaustive)])
def test_nodes_with_disks_of_their_own(base, tmp_path, backend):
    def on_node(**options):
        options.update(
            save_on_each_node=True, deepspeed_config={"checkpoint": {"use_node_local_storage": True}}
        )
        return job(backend, base, tmp_path / f"node{ranks.rank()}", **options)

    unbroken = ranks.run(2, on_node, ranks_per_node=1)[0].value
    for node in (0, 1):
        assert_every_file_is_sealed(tmp_path / f"node{node}/checkpoint-4")
    flip_a_value(next((tmp_path / "node1/checkpoint-4").rglob("*optim*.pt")))
    # DeepSpeed resumes only where it sees the files of all nodes.
    for path in [path for path in tmp_path.glob("node?/checkpoint-*/**/*") if path.is_file()]:
        node, *inside = path.relative_to(tmp_path).parts
        if not (copy := tmp_path.joinpath("node1" if node == "node0" else "node0", *inside)).exists():
            shutil.copy(path, copy)
    assert verify(tmp_path / "node0/checkpoint-4").resumable == (backend == "ddp")
    first, _ = ranks.run(2, lambda: on_node(resume=True), ranks_per_node=1)
    assert first.logged("changed after it was saved") == 1
    assert same(unbroken, first.value)


@pytest.mark.parametrize("backend", ["ddp", pytest.param("single", marks=exhaustive)])
def test_what_a_callback_rewrites_is_sealed_as_it_leaves_it(base, tmp_path, backend):
    def rewrite(args, state, control, model):
        """Also a file that the other rank has hashed by now, and without changing its size."""
        if ranks.rank() == 0:
            time.sleep(0.1)
            for path in (tmp_path / f"checkpoint-{state.global_step}").glob("rng_state*"):
                flip_a_value(path)
            edit_json(path.with_name(STATE), logging_steps=7)

    ranks.run(world_of(backend), lambda: job(backend, base, tmp_path, on("on_save", rewrite), max_steps=2))
    assert_every_file_is_sealed(tmp_path / "checkpoint-2")
    assert verify(tmp_path).findings == ()


def test_a_config_whose_patterns_a_callback_reordered_is_saved_again(base, tmp_path):
    pattern = {"q_proj": 8, "layers.0.self_attn.q_proj": 64}
    config = tmp_path / "checkpoint-2/adapter_config.json"
    sort = on(
        "on_save", lambda *_: config.write_text(json.dumps(json.loads(config.read_text()), sort_keys=True))
    )
    options = {"max_steps": 2, "adapt": lambda model: lora(model, alpha_pattern=pattern)}
    (outcome,) = ranks.run(1, lambda: job("single", base, tmp_path, sort, **options))
    assert outcome.logged("[adapter-resaved]") == 1
    assert list(json.loads(config.read_text())["alpha_pattern"]) == list(pattern)


@pytest.mark.parametrize(("successor", "named"), [("unfinished", True), ("damaged", False)])
def test_a_checkpoint_that_waits_aside_resumes_as_latest_says(base, finished, newest, successor, named):
    run = newest.parent
    shutil.rmtree(newest)
    waiting = shutil.copytree(run / "checkpoint-2", run / "_replaced/checkpoint-2")
    edit_json(
        run / "checkpoint-2" / SEAL, sequence=9, state="writing" if successor == "unfinished" else "complete"
    )
    flip_a_value(run / "checkpoint-2/optimizer.pt")
    assert latest_checkpoint(run) == str(waiting)
    (resumed,) = ranks.run(1, lambda: job("single", base, run, resume=str(waiting) if named else True))
    assert same(finished[1], resumed.value)
    assert not waiting.exists()


def test_portable_files_stand_in_for_an_optimizer_state_that_changed(base, finished, tmp_path):
    def portable(**options):
        trainer = train("single", base, tmp_path, [SafeAdapterSave(portable=True)], **options)
        return oracle.live_parameters(trainer.model)

    ranks.run(1, portable)
    first = tmp_path / "checkpoint-2"
    state = torch.load(first / "optimizer.pt")
    state["state"][1]["exp_avg"] += 1
    sealed_size = (first / "optimizer.pt").stat().st_size
    torch.save(state, first / "optimizer.pt")
    assert ((first / "optimizer.pt").stat().st_size, verify(first).resumable) == (sealed_size, True)
    assert same(finished[1], ranks.run(1, lambda: portable(resume=first))[0].value)
