"""The description of the training data tells other data from the same, and disturbs nothing."""

import collections
import dataclasses
import random

import numpy as np
import pytest
import torch
from torch.utils import data

from hf_safe_save.integrations.transformers.data import describe_data

datasets = pytest.importorskip("datasets")
pytestmark = pytest.mark.quick


def rows(seed, count=300):
    draw = random.Random(seed)
    return [
        {"input_ids": [draw.randrange(999) for _ in range(9)], "text": f"secret {draw.random()}"}
        for _ in range(count)
    ]


class Augmenting(data.Dataset):
    def __init__(self, **stored):
        vars(self).update(stored, generator=np.random.default_rng(), started=random.random(), cache={})

    def __len__(self):
        return 300

    def __getitem__(self, index):
        raise AssertionError("a row was asked for")


@dataclasses.dataclass
class Features:
    input_ids: list


def ids(seed):
    return torch.tensor([row["input_ids"] for row in rows(seed)])


def fold(seed):
    return range(300 * seed, 300 * seed + 300)


KINDS = {
    "list": rows,
    "tensors in a list": lambda seed: [{"input_ids": row} for row in ids(seed)],
    "datasets": lambda seed: datasets.Dataset.from_list(rows(seed)),
    "a fold of one": lambda seed: datasets.Dataset.from_list(rows(0, 600)).select(fold(seed)),
    "with a transform": lambda seed: datasets.Dataset.from_list(rows(seed)).with_transform(lambda _: 1 / 0),
    "subset": lambda seed: data.Subset(rows(0, 600), fold(seed)),
    "tensors": lambda seed: data.TensorDataset(ids(seed), ids(0)),
    "floats alone": lambda seed: data.TensorDataset(ids(seed).float()),
    "concatenation": lambda seed: data.ConcatDataset([rows(0, 100), Augmenting(rows=rows(seed))]),
    "own class": lambda seed: Augmenting(rows=rows(seed)),
    "own class with columns": lambda seed: Augmenting(encodings={"input_ids": ids(seed).numpy()}),
    "own class with a frame": lambda seed: Augmenting(
        frame=datasets.Dataset.from_list(rows(seed)).to_pandas()[["text"]]
    ),
    "own class with blocks": lambda seed: Augmenting(tokens=ids(seed).flatten()),
    "own class with a formula": lambda seed: Augmenting(offset=seed),
    "dataclasses": lambda seed: Augmenting(features=[Features(row["input_ids"]) for row in rows(seed)]),
    "by index": lambda seed: Augmenting(rows=dict(enumerate(rows(seed)))),
    "deque": lambda seed: Augmenting(rows=collections.deque(rows(seed))),
    "many parts": lambda seed: data.ConcatDataset([rows(30 * seed + n, 10) for n in range(30)]),
    "padded on the left": lambda seed: [[0] * 3000 + row["input_ids"] for row in rows(seed)],
    "with seeds": lambda seed: Augmenting(
        rows=rows(seed), seeds=np.random.default_rng().integers(99, size=300)
    ),
    "files": lambda seed: Augmenting(paths=[f"/mnt/{random.random()}/{seed}-{n}.png" for n in range(300)]),
}


@pytest.mark.parametrize("kind", KINDS)
def test_the_same_data_is_alike_and_other_data_is_not(kind):
    first, again, other = (KINDS[kind](seed) for seed in (0, 0, 1))
    states = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
    assert describe_data(first) == describe_data(again) != describe_data(other)
    assert "rows with the digest" in describe_data(first) and "secret" not in describe_data(first)
    assert (random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()) == states


def test_the_format_of_a_dataset_stays():
    dataset = datasets.Dataset.from_list(rows(0)).with_format("torch")
    describe_data(dataset)
    assert torch.is_tensor(dataset[0]["input_ids"])


def test_todays_date_in_a_chat_template_and_scores_that_a_model_computed_make_no_difference():
    def prepared(day):
        return [
            {
                "input_ids": [1, 2, 3, 4, 5, 6, 7, day, *row["input_ids"]],
                "text": f"Today is {day}. {row['text']}",
                "score": 1 / day,
            }
            for row in rows(0)
        ]

    assert describe_data(prepared(30)) == describe_data(prepared(31))


def test_a_stream_is_not_read():
    assert describe_data(datasets.IterableDataset.from_generator(lambda: iter([1 / 0]))) == "a stream"
