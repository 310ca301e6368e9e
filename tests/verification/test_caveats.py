"""What a save recorded about the base is repeated, and outlives a repair."""

import shutil

import torch

from hf_safe_save import latest_checkpoint, repair, verify
from hf_safe_save.findings import Code, warning
from hf_safe_save.formats.digests import BaseRecord
from hf_safe_save.verification.adapter import examine
from support import damage
from support.damage import WEIGHTS, codes, told

CAVEAT = warning(Code.BASE_DIFFERS, "Another adapter was merged in.", tensors=["lm_head.weight"])


def test_verify_repeats_a_caveat_and_the_checkpoint_still_resumes(adapter, tmp_path):
    checkpoint = shutil.copytree(adapter, tmp_path / "run/checkpoint-2")
    damage.write_state(checkpoint, 2)
    torch.save({}, checkpoint / "optimizer.pt")
    damage.add_seal(checkpoint, damage.add_digests(checkpoint, caveats=(CAVEAT,)))
    (finding,) = verify(checkpoint).findings
    assert (finding.code, finding.message, finding.tensors) == (CAVEAT.code, CAVEAT.message, CAVEAT.tensors)
    assert latest_checkpoint(checkpoint.parent) == str(checkpoint)


def test_repair_keeps_the_base_and_the_caveats(adapter, tmp_path):
    base = BaseRecord(dtype="BF16", repeated_init="pissa")
    torch.save(damage.tensors_in(adapter), adapter / damage.PICKLED)
    damage.add_digests(adapter, base=base, caveats=(CAVEAT,))
    shutil.copy(adapter / WEIGHTS, adapter / "initial_adapter.safetensors")
    damage.flip_bit(adapter / WEIGHTS, -4)
    assert "initial_adapter" not in told(repair(adapter, tmp_path / "out"))
    assert examine(tmp_path / "out").record.base == base
    assert codes(verify(tmp_path / "out"), "warning") == {"base-differs"}
