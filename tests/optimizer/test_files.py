"""The format, and what verify says of it."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import xxhash

from hf_safe_save import latest_checkpoint, verify
from support import portable, ranks
from support.portable import TOLERANCE, copy_of, flip_last_byte, gap, on_ranks
from support.training import lora, on

ROOT = Path(__file__).parents[2]
FIXTURE = ROOT / "tests/fixtures/portable_v1"
STATE, INDEX = "portable/state-00001.safetensors", "portable/index.json"


def test_it_is_safetensors_and_json_under_the_seal_and_no_larger_than_the_state(unbroken):
    checkpoint = unbroken("zero3").halfway
    sizes = {f"portable/{path.name}": path.stat().st_size for path in (checkpoint / "portable").iterdir()}
    assert sizes.keys() == {STATE, INDEX}
    assert sizes.items() <= json.loads((checkpoint / "safe_save.json").read_text())["files"].items()
    index, weights = json.loads((checkpoint / INDEX).read_text()), unbroken("single").weights
    assert (index["format_version"], index["step"], index["global_batch"]) == (1, 4, 12)
    assert index["files"][0]["digest"] == xxhash.xxh3_64_hexdigest((checkpoint / STATE).read_bytes())
    assert all(entry["counters"] == {"step": 4} for entry in index["parameters"].values())
    header = 8 + int.from_bytes((checkpoint / STATE).read_bytes()[:8], "little")
    assert sizes[STATE] - header == sum(2 * weights[name].nbytes for name in index["parameters"])
    report = verify(checkpoint)
    assert (report.findings, report.resumable) == ((), True)


def test_above_the_limit_it_is_split_into_files(base, tmp_path, unbroken):
    def job():
        from hf_safe_save.optimizer import save

        save.MAX_FILE_BYTES = 3000
        return portable.finish("zero2", base, tmp_path)

    ranks.run(2, job)
    files = sorted((tmp_path / "checkpoint-4/portable").glob("*.safetensors"))
    assert len(files) > 3
    for file in files:
        assert file.stat().st_size - 8 - int.from_bytes(file.read_bytes()[:8], "little") <= 3000
    assert gap(portable.stored(tmp_path / "checkpoint-4"), portable.stored(unbroken("zero2").halfway)) == 0
    outcome = on_ranks("single", base, tmp_path / "on", tmp_path / "checkpoint-4")
    assert gap(outcome.value, unbroken("zero2").weights) < TOLERANCE
    files[2].unlink()
    assert [f.file for f in verify(tmp_path / "checkpoint-4").findings] == [str(files[2])]


def edit_index(checkpoint, change, *, digest=False):
    fields = json.loads((checkpoint / INDEX).read_text())
    change(fields)
    if digest:
        del fields["digest"]
        text = json.dumps(fields, sort_keys=True, separators=(",", ":"))
        fields["digest"] = xxhash.xxh3_64_hexdigest(text.encode())
    (checkpoint / INDEX).write_text(json.dumps(fields))


def first_parameter(fields):
    return next(iter(fields["parameters"].values()))


def well_formed(change):
    return lambda checkpoint: edit_index(checkpoint, change, digest=True)


DAMAGE = {
    "a flipped bit": lambda c: flip_last_byte(c / STATE),
    "cut short": lambda c: (c / STATE).write_bytes((c / STATE).read_bytes()[:-5]),
    "a file lost": lambda c: (c / STATE).unlink(),
    "an LFS pointer": lambda c: (c / STATE).write_text("version https://git-lfs.github.com/spec/v1\n"),
    "the index lost": lambda c: (c / INDEX).unlink(),
    "the index empty": lambda c: (c / INDEX).write_text(""),
    "the index a list": lambda c: (c / INDEX).write_text("[]"),
    "a rate changed": lambda c: edit_index(c, lambda fields: fields["groups"][0].update(lr=1)),
    "another step": well_formed(lambda fields: fields.update(step=8)),
    "another run": well_formed(lambda fields: fields.update(run_id="other")),
    "a file outside": well_formed(lambda fields: fields["files"][0].update(name="../optimizer.pt")),
    "an adapter outside": well_formed(lambda fields: first_parameter(fields).update(adapter=["..", "key"])),
    "another shape": well_formed(lambda fields: first_parameter(fields).update(shape=[1])),
    "no such group": well_formed(lambda fields: first_parameter(fields).update(group=9)),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_verify_finds_damage_and_says_whether_it_stops_a_resume(tmp_path, unbroken, damage):
    checkpoint = copy_of(unbroken("single").halfway, tmp_path)
    DAMAGE[damage](checkpoint)
    report = verify(checkpoint)
    assert [finding.code for finding in report.findings] == ["portable-damaged"]
    assert (report.ok, report.resumable, latest_checkpoint(tmp_path)) == (False, True, str(checkpoint))
    (checkpoint / "optimizer.pt").unlink()
    assert (verify(checkpoint).resumable, latest_checkpoint(tmp_path)) == (False, None)


def test_deleting_them_or_reformatting_the_index_is_no_damage(tmp_path, unbroken):
    checkpoint = copy_of(unbroken("single").halfway, tmp_path)
    edit_index(checkpoint, lambda fields: None)
    assert not verify(checkpoint).findings
    shutil.rmtree(checkpoint / "portable")
    report = verify(checkpoint)
    assert (report.ok, report.resumable) == (True, True)


def test_a_newer_format_asks_for_an_upgrade(tmp_path, unbroken):
    checkpoint = copy_of(unbroken("single").halfway, tmp_path)
    edit_index(checkpoint, lambda fields: fields.update(format_version=2))
    assert [finding.code for finding in verify(checkpoint).findings] == ["format-too-new"]


@pytest.mark.core
def test_the_fixture_of_version_1_verifies_and_resumes(base, tmp_path):
    """Written on two ZeRO-3 ranks in bf16, with save_only_model."""

    def job():
        trainer = portable.build(
            "single",
            base,
            tmp_path,
            adapt=lambda model: lora(model, r=1, target_modules=["q_proj"]),
            max_steps=5,
        )
        trainer.add_callback(on("on_epoch_begin", lambda *_: seen.update(state_of(trainer))))
        trainer.train(resume_from_checkpoint=str(FIXTURE / "checkpoint-4"))
        return seen

    def state_of(trainer):
        return {
            f"{name}/{key}": value.detach().clone()
            for name, p in trainer.model.named_parameters()
            if p.requires_grad
            for key, value in {"master": p, **trainer.optimizer.state[p]}.items()
            if key != "step"
        }

    seen, report = {}, verify(FIXTURE / "checkpoint-4")
    assert (report.ok, report.resumable) == (True, True)
    assert gap(ranks.run(1, job)[0].value, portable.stored(FIXTURE / "checkpoint-4")) == 0


def test_checking_them_imports_no_torch(unbroken):
    code = (
        "import os, sys, hf_safe_save; assert hf_safe_save.verify(sys.argv[1]).ok;"
        "assert os.path.isdir(sys.argv[1] + '/portable') and 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code, unbroken("single").halfway], cwd=ROOT, check=True)


def test_saving_and_resuming_without_the_option_imports_none_of_it(base, tmp_path):
    def job():
        def imported():
            return [name for name in sys.modules if name.startswith("hf_safe_save.optimizer")]

        # Other tests may have imported it into the process that this one is forked from.
        for name in imported():
            del sys.modules[name]
        portable.finish("single", base, tmp_path, portable=False)
        portable.finish("single", base, tmp_path, tmp_path / "checkpoint-4", portable=False)
        assert verify(tmp_path).ok
        return imported()

    assert ranks.run(1, job)[0].value == []
    assert not list(tmp_path.rglob("portable"))
    code = (
        "import sys; from hf_safe_save import SafeAdapterSave;"
        "assert not any(name.startswith('hf_safe_save.optimizer') for name in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)


def test_the_hooks_alone_drop_the_files_of_a_checkpoint_that_the_trainer_wrote_over(base, tmp_path):
    for option in (True, False):
        portable.on_ranks("single", base, tmp_path, portable=option, callback={"guard_trainer": False})
    assert not (tmp_path / "checkpoint-4/portable").exists()
    assert verify(tmp_path).ok
