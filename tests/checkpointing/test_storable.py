"""State goes through a file that is loaded without trust, and comes back as it was."""

import collections
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from hf_safe_save import SafeSaveError
from hf_safe_save.checkpointing.storable import read_state, storable

pytestmark = pytest.mark.quick
NUMBERS = st.lists(st.integers(0, 99), max_size=4)
LEAVES = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(-(2**130), 2**130),
    st.floats(),
    st.text(max_size=4),
    st.binary(max_size=4),
    st.floats().map(np.float64),
    st.builds(np.array, NUMBERS, st.sampled_from(["uint32", "float16", ">i8"])),
    NUMBERS.map(torch.tensor),
    NUMBERS.map(collections.Counter),
    st.builds(collections.deque, NUMBERS, st.sampled_from([None, 3])),
    st.sets(st.integers(0, 7)).map(lambda items: set(sorted(items))),  # noqa: C414
)
VALUES = st.recursive(
    LEAVES,
    lambda inner: st.one_of(
        st.lists(inner, max_size=3),
        st.tuples(inner, inner),
        st.dictionaries(st.integers() | st.text(max_size=3), inner, max_size=3),
        st.dictionaries(st.text(max_size=3), inner, max_size=3).map(collections.OrderedDict),
    ),
    max_leaves=8,
)


@settings(derandomize=True, deadline=None, database=None)
@given(VALUES)
def test_it_comes_back_as_it_was(value):
    with tempfile.TemporaryDirectory() as folder:
        torch.save(storable({"format_version": 1, "value": value}), path := Path(folder, "state.pth"))
        assert repr(read_state(path, 1)) == repr({"value": value})


def test_a_newer_version_is_refused(tmp_path):
    torch.save({"format_version": 2}, tmp_path / "state.pth")
    with pytest.raises(SafeSaveError, match="format-too-new"):
        read_state(tmp_path / "state.pth", 1)
