"""`save_rollouts`: every rank's rows in one Parquet file."""

import errno
import math
import os

import numpy as np
import pytest
import torch
import torch.distributed as dist

from hf_safe_save import SafeSaveError
from hf_safe_save.distributed import gather
from hf_safe_save.integrations.trl import save_rollouts
from support import ranks

datasets = pytest.importorskip("datasets")


def together(body):
    def job():
        dist.init_process_group("gloo")
        return body(ranks.rank())

    return job


def load(path):
    """The second stage's way. In a process of its own: Arrow starts threads, which a fork would lose."""
    options = {"data_files": str(path), "split": "train", "cache_dir": str(path.parent / "cache")}
    return ranks.run(1, lambda: datasets.load_dataset("parquet", **options).to_dict())[0].value


def rows_of(rank, count):
    return {
        "prompt_ids": [torch.arange(rank + row) for row in range(count)],
        "reward": torch.full((count,), rank + 0.5, dtype=torch.bfloat16),
        "text": [f"{rank}/{row} é" for row in range(count)],
    }


def test_ranks_with_any_number_of_rows_of_any_length(tmp_path, monkeypatch):
    counts = [0, 5, 1, 40]
    # So that it takes several collectives.
    monkeypatch.setattr(gather, "LARGEST_BUCKET", 4000)

    def save(rank):
        columns = rows_of(rank, counts[rank])
        save_rollouts(dict(reversed(columns.items())) if rank == 2 else columns, tmp_path / "new/all.parquet")
        return (tmp_path / "new/all.parquet").exists()

    assert all(outcome.value for outcome in ranks.run(4, together(save)))
    assert os.listdir(tmp_path / "new") == ["all.parquet"]
    every = [(rank, row) for rank, count in enumerate(counts) for row in range(count)]
    assert load(tmp_path / "new/all.parquet") == {
        "prompt_ids": [list(range(rank + row)) for rank, row in every],
        "reward": [rank + 0.5 for rank, _ in every],
        "text": [f"{rank}/{row} é" for rank, row in every],
    }


def test_every_kind_of_entry_comes_back(tmp_path):
    columns = {
        "padded": torch.arange(4).view(2, 2),
        "matrices": [torch.ones(1, 2, requires_grad=True), torch.ones(2, 1, dtype=torch.float16)],
        "mixed_widths": [np.array([1], dtype=np.int32), torch.tensor([2**40])],
        "not_rounded": [torch.tensor([0.5]), [0.1, 3]],
        "with_empty": [torch.tensor([]), torch.tensor([7])],
        "scalars": [torch.tensor(1.5), 2],
        "mask": [torch.tensor([True]), [False, True]],
        "messages": ([{"role": "user"}], None),
        "words": np.array(["a", "b"]),
        "index": range(2),
        "logprobs": [[float("nan")], [-math.inf]],
    }
    ranks.run(1, lambda: save_rollouts(columns, tmp_path / "all.parquet"))
    found = load(tmp_path / "all.parquet")
    assert repr(found.pop("logprobs")) == "[[nan], [-inf]]"
    assert repr(found.pop("with_empty")) == "[[], [7]]"
    assert found == {
        "padded": [[0, 1], [2, 3]],
        "matrices": [[[1.0, 1.0]], [[1.0], [1.0]]],
        "mixed_widths": [[1], [2**40]],
        "not_rounded": [[0.5], [0.1, 3.0]],
        "scalars": [1.5, 2.0],
        "mask": [[True], [False, True]],
        "messages": [[{"role": "user"}], None],
        "words": ["a", "b"],
        "index": [0, 1],
    }


def test_types_that_fit_each_other_are_joined(tmp_path):
    rows = [{"ids": [[]], "reward": [1]}, {"ids": [torch.tensor([3], dtype=torch.int32)], "reward": [0.5]}]
    ranks.run(2, together(lambda rank: save_rollouts(rows[rank], tmp_path / "all.parquet")))
    assert load(tmp_path / "all.parquet") == {"ids": [[], [3]], "reward": [1.0, 0.5]}


@pytest.mark.parametrize(
    ("change", "code", "words"),
    [
        ({"prompt_ids": None}, "ranks-disagree", ["on rank 1]", "'prompt_ids' is missing"]),
        ({"extra": [1, 2]}, "ranks-disagree", ["on ranks 0, 2]", "'extra' is missing, which rank 1 has"]),
        ({"prompt_ids": [[1]]}, "bad-argument", ["on rank 1]", "'prompt_ids' has 1"]),
        ({"text": "ab"}, "bad-argument", ["on rank 1]", "'text' must have one entry a row"]),
        ({"text": ["a", object()]}, "bad-argument", ["on rank 1]", "'text'"]),
        ({"text": ["a", "\ud800"]}, "bad-argument", ["on rank 1]", "'text'"]),
        ({"text": [{}, {}]}, "bad-argument", ["on rank 1]", "'text'"]),
        ({"reward": ["good", "bad"]}, "ranks-disagree", ["on rank 1]", "'reward' holds string"]),
    ],
)
def test_every_rank_raises_naming_the_rank_and_the_column(tmp_path, change, code, words):
    (tmp_path / "all.parquet").write_text("the last stage's")

    def save(rank):
        columns = {**rows_of(rank, 2), **(change if rank == 1 else {})}
        save_rollouts(
            {name: rows for name, rows in columns.items() if rows is not None}, tmp_path / "all.parquet"
        )

    error = ranks.refused(3, together(save), code)[0].error
    assert all(word in error for word in words), error
    assert (tmp_path / "all.parquet").read_text() == "the last stage's"


@pytest.mark.parametrize("code", ["write-failed", "read-back-differs"])
def test_a_faulty_disk_stops_every_rank_and_keeps_the_old_file(tmp_path, code):
    (tmp_path / "all.parquet").write_text("the last stage's")

    def faulty_sync(descriptor):
        if code == "write-failed":
            raise OSError(errno.ENOSPC, "No space left on device")
        os.pwrite(descriptor, b"rot", 10)

    def save(rank):
        os.fsync = faulty_sync
        save_rollouts(rows_of(rank, 2), tmp_path / "all.parquet")

    ranks.refused(2, together(save), code)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["the last stage's"]


def test_a_call_on_one_rank_only_says_what_to_change(tmp_path):
    def save(rank):
        return save_rollouts(rows_of(0, 2), tmp_path / "all.parquet", timeout=1) if rank == 0 else None

    first, _ = ranks.launch(2, together(save))
    assert first.codes == ("ranks-missing",)
    assert "Every rank must call save_rollouts()" in first.error
    assert not list(tmp_path.iterdir())


def test_processes_without_a_group_do_not_write_over_each_other(tmp_path):
    ranks.refused(2, lambda: save_rollouts(rows_of(0, 2), tmp_path / "all.parquet"), "unsupported-setup")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("columns", "name", "words"),
    [
        ({}, "all.parquet", "no columns"),
        ({"ids": []}, "all.parquet", "No rank has any rows"),
        ([{"ids": 1}], "all.parquet", "must map names"),
        ({"ids": [1]}, ".", "name of a file"),
    ],
)
def test_bad_arguments(tmp_path, columns, name, words):
    with pytest.raises(SafeSaveError, match=words):
        save_rollouts(columns, tmp_path / name)
    assert not list(tmp_path.iterdir())
