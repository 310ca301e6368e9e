import json
import shutil

import pytest
import torch
from safetensors.torch import save_file

from hf_safe_save import repair, verify
from support import damage
from support.damage import Q0, WEIGHTS, add_digests, add_seal, codes, edit_config, told


@pytest.fixture
def checkpoint(adapter, tmp_path):
    folder = shutil.copytree(adapter, tmp_path / "run/checkpoint-2")
    damage.write_state(folder, 2)
    torch.save({}, folder / "optimizer.pt")
    add_seal(folder, add_digests(folder))
    return folder


def test_says_what_it_could_not_prove(adapter):
    report = verify(adapter)
    assert (report.ok, report.proven, codes(report, "info")) == (True, False, {"unproven"})
    add_digests(adapter)
    report = verify(adapter)
    assert (report.proven, report.findings) == (True, ())


def test_one_flipped_bit_names_its_tensor(adapter):
    add_digests(adapter)
    good = (adapter / WEIGHTS).read_bytes()
    for name, tensor in damage.tensors_in(adapter).items():
        (adapter / WEIGHTS).write_bytes(good)
        damage.flip_bit(adapter / WEIGHTS, good.index(tensor.numpy().tobytes()) + 4)
        (finding,) = verify(adapter).findings
        assert (finding.code, finding.tensors) == ("digest-mismatch", (name,))


@pytest.mark.parametrize("change", [damage.without(".layers.1."), damage.WRONG_KEYS["prefix missing"]])
def test_inference_never_overrules_digests(adapter, change):
    change(adapter)
    edit_config(adapter, modules_to_save=["lm_head"])
    add_digests(adapter)
    assert verify(adapter).findings == ()


@pytest.mark.parametrize(
    ("value", "allowed", "ok"), [("inf", True, True), ("inf", False, False), ("nan", True, False)]
)
def test_the_record_says_where_infinity_is_right(adapter, value, allowed, ok):
    name = f"{Q0}.lora_A.weight"
    damage.rewrite(adapter, lambda tensors: tensors[name][0, 0].fill_(float(value)))
    add_digests(adapter, may_be_infinite=(name,) * allowed)
    assert codes(verify(adapter)) == (set() if ok else {"not-finite"})


def test_an_edited_config_is_a_warning_unless_it_cannot_load(adapter):
    add_digests(adapter)
    edit_config(adapter, lora_alpha=99, a_later_field=True)
    report = verify(adapter)
    assert (report.ok, codes(report, "warning")) == (True, {"config-edited"})
    assert "lora_alpha was 8 and is 99" in told(report)
    assert "a_later_field" not in told(report)
    edit_config(adapter, r=8)
    assert codes(verify(adapter)) == {"rank-mismatch"}


def test_sound_and_resumable_are_separate(checkpoint):
    (checkpoint / "notes.txt").write_text("mine")
    report = verify(checkpoint)
    assert (report.findings, report.proven, report.resumable) == ((), True, True)
    (checkpoint / "optimizer.pt").unlink()
    report = verify(checkpoint)
    damage.assert_clean(report)
    assert report.resumable is False
    assert "optimizer.pt" in told(report)


@pytest.mark.parametrize(("state", "severity"), [("writing", "error"), ("saved", "info")])
def test_unfinished_seals(checkpoint, state, severity):
    add_seal(checkpoint, add_digests(checkpoint), state)
    assert codes(verify(checkpoint), severity) == {"checkpoint-incomplete"}


def test_the_seal_proves_a_pickle_and_exposes_a_swap(checkpoint):
    damage.as_pickle(checkpoint)
    assert verify(checkpoint).proven
    tensors = torch.load(checkpoint / damage.PICKLED, weights_only=True)
    save_file({name: tensor * 2 for name, tensor in tensors.items()}, checkpoint / WEIGHTS)
    add_digests(checkpoint)
    assert codes(verify(checkpoint)) == {"digest-mismatch"}


def test_a_sealed_adapter_that_is_gone(checkpoint):
    add_seal(checkpoint, "0", inside="ref")
    assert "weights-missing" in codes(verify(checkpoint))


@pytest.mark.parametrize("inside", ["../../saved", "ABSOLUTE", "link"])
def test_a_seal_cannot_lead_outside(checkpoint, adapter, inside):
    if inside == "link":
        (checkpoint / "link").symlink_to(adapter)
    fields = json.loads((checkpoint / "safe_save.json").read_text())
    fields["adapters"][0]["folder"] = inside.replace("ABSOLUTE", str(adapter))
    (checkpoint / "safe_save.json").write_text(json.dumps(fields))
    (adapter / WEIGHTS).write_bytes(b"")
    assert codes(verify(checkpoint)) == {"seal-unreadable"}


def test_a_seal_that_names_a_circular_link(checkpoint, tmp_path):
    (checkpoint / "loop").symlink_to("loop")
    add_seal(checkpoint, "0", inside="loop")
    assert "weights-missing" in codes(verify(checkpoint))
    assert not repair(checkpoint / "loop", tmp_path / "out").ok


def test_a_value_head_is_checked(checkpoint):
    save_file({"v_head.summary.weight": torch.ones(1, 4)}, checkpoint / "value_head.safetensors")
    assert verify(checkpoint).ok
    save_file({"v_head.summary.weight": torch.ones(0)}, checkpoint / "value_head.safetensors")
    assert codes(verify(checkpoint)) == {"tensors-empty"}


def test_a_run_has_one_row_for_each_checkpoint(checkpoint, adapter):
    run = checkpoint.parent
    shutil.copytree(adapter, run / "final_adapter")
    shutil.copytree(adapter, run / "checkpoint-10")
    damage.without("")(shutil.copytree(adapter, run / "checkpoint-10/ref"))
    (run / "checkpoint-11").mkdir()
    (run / "loop").symlink_to(run)
    for hidden in (
        "_failed/checkpoint-3",
        "_replaced/checkpoint-4",
        "_safe_save_tmp.1",
        "checkpoint-2/portable",
    ):
        (run / hidden).mkdir(parents=True)
        (run / hidden / WEIGHTS).write_bytes(b"")
    rows = [(part.path.removeprefix(f"{run}/"), part.ok) for part in verify(run).parts]
    assert rows == [
        ("checkpoint-2", True),
        ("checkpoint-10", False),
        ("checkpoint-11", False),
        ("final_adapter", True),
    ]
