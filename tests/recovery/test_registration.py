"""A new check, or a new kind of source, needs nothing but its entry in one list."""

import pytest

from hf_safe_save import repair, verify
from hf_safe_save.checks import rules
from hf_safe_save.findings import Code, error
from hf_safe_save.formats.tensors import LazyTensor
from hf_safe_save.formats.weights import open_tensors
from hf_safe_save.recovery import search
from hf_safe_save.recovery.sources import Source, SourceKind
from support import damage
from support.damage import WEIGHTS, codes, told


@pytest.fixture
def adapter(base, tmp_path):
    return damage.save_lora(base, tmp_path / "adapter")


@pytest.mark.parametrize("has_digests", [False, True])
def test_verify_and_repair_apply_a_new_check(adapter, tmp_path, monkeypatch, has_digests):
    def check_nothing_is_good_enough(subject):
        yield error(Code.VALUES_DIFFER, "Not good enough.", file=subject.file)

    if has_digests:
        damage.add_digests(adapter)
    assert verify(adapter).ok
    monkeypatch.setattr(rules, "ALWAYS", (*rules.ALWAYS, check_nothing_is_good_enough))
    assert "values-differ" in codes(verify(adapter))
    assert not repair(adapter, tmp_path / "out").ok


def test_repair_rebuilds_from_a_new_kind_of_source(adapter, tmp_path, monkeypatch):
    def open_dump(path):
        stored = open_tensors(path, whatever_its_name=True).tensors
        return Source(path, "a dump", {name: LazyTensor.of(tensor) for name, tensor in stored.items()})

    expected = damage.tensors_in(adapter)
    (adapter / WEIGHTS).rename(adapter / "weights.dump")
    assert not repair(adapter, tmp_path / "out").ok
    dumps = SourceKind(lambda folder: folder.glob("*.dump"), open_dump)
    monkeypatch.setattr(search, "SOURCES", (*search.SOURCES, dumps))
    assert "came from a dump" in told(repair(adapter, tmp_path / "out"))
    damage.assert_same_tensors(tmp_path / "out", expected)
