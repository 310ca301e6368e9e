"""What `torch.save` writes of a staged copy is what it would have written of the original."""

import collections
import io

import pytest
import torch

from hf_safe_save.distributed.staging import Staging

pytestmark = [pytest.mark.core, pytest.mark.quick]


def state():
    flat = torch.arange(24.0)
    flat.note = {"offset": torch.tensor(3)}
    named = collections.OrderedDict(rows=flat[4:16].view(3, 4).t(), again=flat, half=flat.bfloat16())
    named._metadata = {"": {"version": 1}}
    others = (torch.nn.Parameter(torch.ones(2)), torch.empty(0), torch.tensor(True), torch.eye(2).to_sparse())
    return {"flat": flat, "named": named, "others": others, "groups": [{"lr": 0.1}]}


def through_a_file(value):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False), file.tell()


def test_a_copy_outlasts_the_original_and_keeps_its_views():
    live = state()
    copy = Staging().copy_of(live)
    live["flat"].zero_()
    live["named"]["half"].zero_()
    live["groups"][0]["lr"] = 0
    (loaded, size), (expected, expected_size) = through_a_file(copy), through_a_file(state())
    assert (repr(loaded), size) == (repr(expected), expected_size)
    assert loaded["named"]._metadata == expected["named"]._metadata
    assert loaded["flat"].note == {"offset": 3}
    loaded["flat"].fill_(7)
    assert loaded["named"]["rows"].eq(7).all()


def test_the_next_checkpoint_gets_the_same_memory_and_one_checkpoint_never_does():
    staging = Staging()
    first, second = (staging.copy_of(torch.ones(9)) for _ in range(2))
    assert first.data_ptr() != second.data_ptr()
    assert staging.copy_of(first) is first
    staging.cleared()
    assert staging.copy_of(torch.zeros(9)).data_ptr() == first.data_ptr()
    assert staging.copy_of(torch.zeros(90)).tolist() == [0] * 90
