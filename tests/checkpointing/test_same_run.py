"""A resumed run gets the batches of an unbroken one, and so ends with its weights."""

import itertools
import json
import os
import random
import signal
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
import transformers
from torch.utils import data

from hf_safe_save import SafeAdapterSave, verify
from hf_safe_save.checkpointing.data.feed import Feed
from hf_safe_save.checkpointing.data.part import read_position
from support import backends, oracle, ranks
from support.backends import world_of
from support.models import VOCABULARY, token_rows
from support.training import Trainer, build_trainer, checkpoints, lora, on, projected_prefix, train
from support.writer import join_writer

try:
    import datasets
except ImportError:
    datasets = None

exhaustive = pytest.mark.exhaustive
ROWS = [row["input_ids"].tolist() for row in token_rows(23)]
INEXACT = "resume-inexact"


def row(ids, noise=0):
    ids = torch.tensor([4 + (noise + ids[0]) % (VOCABULARY - 4), *ids[1:]])
    return {"input_ids": ids, "labels": ids}


def drawn():
    return random.randrange(99) + np.random.randint(99) + int(torch.randint(99, ()))


class Augmenting(data.Dataset):
    def __init__(self):
        self.own = np.random.default_rng(5)

    def __len__(self):
        return len(ROWS)

    def __getitem__(self, index):
        return row(ROWS[index], drawn() + int(self.own.integers(99)))


class Stream(data.IterableDataset):
    """The first of two workers gets two thirds of the rows."""

    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def share(self):
        worker = data.get_worker_info()
        return ROWS if worker is None else [ids for n, ids in enumerate(ROWS) if (n % 3 == 0) == worker.id]

    def __iter__(self):
        return (row(ids, self.epoch + random.randrange(99)) for ids in self.share())


class Stateful(Stream):
    place = 0

    def __iter__(self):
        for ids in self.share()[self.place :]:
            self.place += 1
            yield row(ids, self.epoch + drawn())
        self.place = 0

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


class UnsafeState(Stateful):
    def state_dict(self):
        return {"place": self.place, "where": os.sep.join}


def streamed(shards=3):
    table = datasets.Dataset.from_dict({"input_ids": ROWS, "labels": ROWS})
    return table.to_iterable_dataset(num_shards=shards)


def masking(base, **options):
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    tokenizer.mask_token = tokenizer.pad_token = tokenizer.convert_ids_to_tokens(3)
    return transformers.DataCollatorForLanguageModeling(tokenizer, mlm_probability=0.5, **options)


class OwnLoader(Trainer):
    def get_train_dataloader(self):
        return data.DataLoader(
            self.train_dataset, 2, shuffle=True, generator=torch.Generator().manual_seed(1)
        )


# What each sets on the Trainer.
KINDS = {
    "augmenting": lambda base: {"train_dataset": Augmenting()},
    "masking": lambda base: {"train_dataset": list(map(row, ROWS)), "data_collator": masking(base)},
    "seeded masking": lambda base: {
        "train_dataset": list(map(row, ROWS)),
        "data_collator": masking(base, seed=7),
    },
    "stream": lambda base: {"train_dataset": Stream()},
    "stateful": lambda base: {"train_dataset": Stateful()},
    "unsafe state": lambda base: {"train_dataset": UnsafeState()},
    "datasets": lambda base: {"train_dataset": streamed(), "data_collator": masking(base)},
    "one shard": lambda base: {
        "train_dataset": streamed(1).map(lambda rows: rows, batched=True, batch_size=5)
    },
    "shuffled": lambda base: {"train_dataset": streamed().shuffle(seed=1, buffer_size=6)},
}
WORKERS = {"dataloader_num_workers": 2}
PERSISTENT = {**WORKERS, "dataloader_persistent_workers": True}
EACH_READS = {"accelerator_config": {"dispatch_batches": False}}
EVALUATED = {"eval_strategy": "steps", "eval_steps": 2}


def job(base, folder, kind, *callbacks, backend="single", protected=True, resume=None, **options):
    """Gives the batches that the model saw, and its weights."""
    options = {"max_steps": 26, "save_steps": 1, "adapt": lambda m: lora(m, lora_dropout=0.2), **options}
    everyone = [SafeAdapterSave()] * protected + list(callbacks)
    trainer, seen = build_trainer(backend, base, folder, everyone, tokenizer=False, **options), []
    vars(trainer).update(KINDS[kind](base) if isinstance(kind, str) else kind)
    trainer.model.register_forward_pre_hook(
        lambda model, _, given: seen.append(given["input_ids"].tolist()) if model.training else None,
        with_kwargs=True,
    )
    trainer.train(resume_from_checkpoint=resume)
    backends.assert_really_running(trainer, backend)
    return seen, oracle.live_parameters(trainer.model)


def same(one, other):
    return all(torch.equal(one[name], other[name]) for name in other)


def case(kind, backend="single", *marks, **options):
    marks = [*marks, pytest.mark.skipif(datasets is None and kind in list(KINDS)[-3:], reason="no datasets")]
    marks += [pytest.mark.skipif(kind == "seeded masking" and not backends.NEWEST, reason="no such option")]
    return pytest.param(kind, backend, options, marks=marks, id="-".join([kind, backend, *options]))


@pytest.mark.parametrize(
    ("kind", "backend", "options"),
    [
        case("augmenting", "single", pytest.mark.core, **EVALUATED),
        case("augmenting", **WORKERS),
        case("augmenting", "single", exhaustive, **PERSISTENT),
        case("augmenting", "single", exhaustive, gradient_accumulation_steps=2),
        case("augmenting", "single", exhaustive, trainer_class=OwnLoader),
        case("augmenting", "zero3", exhaustive),
        case("masking", "ddp", exhaustive),
        case("seeded masking", **EVALUATED),
        case("seeded masking", "single", exhaustive, **PERSISTENT),
        case("stream"),
        case("stream", "ddp", exhaustive, **WORKERS),
        case("stateful", "single", exhaustive, gradient_accumulation_steps=2),
        case("stateful", "ddp", pytest.mark.core),
        case("stateful", "single", exhaustive, **PERSISTENT),
        case("stateful", "ddp", exhaustive, **WORKERS),
        case("stateful", "ddp", exhaustive, **EACH_READS),
        case("unsafe state", "single", exhaustive),
        case("datasets"),
        case("datasets", "ddp", exhaustive, **WORKERS),
        case("one shard", "ddp", exhaustive, **EACH_READS),
        case("shuffled"),
        case("shuffled", "single", exhaustive, **WORKERS),
    ],
)
def test_a_resume_goes_on_as_stock_does_unbroken(base, tmp_path, kind, backend, options, pytestconfig):
    world = world_of(backend)
    # A pass has this many steps, give or take a worker's half-filled batch.
    length = 12 // world // options.get("gradient_accumulation_steps", 1)
    options = {**options, "backend": backend, "max_steps": 2 * length + 2}

    steps = (1, length - 1, length, 2 * length - 1)[0 if pytestconfig.getoption("--exhaustive") else 2 :]

    def ask(args, state, control, model):
        control.should_save = state.global_step in steps

    def run(folder, **more):
        return ranks.run(
            world, lambda: job(base, tmp_path / folder, kind, on("on_step_end", ask), **options, **more)
        )

    stock, ours = run("stock", protected=False), run("ours")
    assert same(ours[0].value[1], stock[0].value[1])
    start = tmp_path / "ours"
    # Each resumes from a checkpoint of the run that was resumed before it.
    for step in steps:
        resumed = run(str(step), resume=str(start / f"checkpoint-{step}"))
        for again, unbroken in zip(resumed, stock, strict=True):
            assert again.value[0] == unbroken.value[0][-len(again.value[0]) :], step
            assert not again.logged(INEXACT), step
        assert same(resumed[0].value[1], stock[0].value[1]), step
        start = tmp_path / str(step)


def test_stock_resumes_these_to_another_result(base, tmp_path):
    def run(kind, **options):
        options.update(protected=False, max_steps=16, save_steps=14)
        return ranks.run(1, lambda: job(base, tmp_path / kind, kind, **options))[0].value[1]

    for kind in ("augmenting", "stream"):
        assert not same(run(kind), run(kind, resume=str(tmp_path / kind / "checkpoint-14")))


@pytest.mark.skipif(datasets is None, reason="no datasets")
@pytest.mark.parametrize(
    ("backend", "options"),
    [("single", {}), ("ddp", WORKERS), pytest.param("ddp", EACH_READS, marks=exhaustive)],
)
def test_a_resume_does_not_prepare_again_the_rows_that_it_has_passed(base, tmp_path, backend, options):
    def prepare(rows):
        with open(tmp_path / "prepared", "a") as file:
            file.write(f"{rows.pop('number')}\n")
        return rows

    def run(**more):
        table = datasets.Dataset.from_dict(
            {"input_ids": ROWS * 20, "labels": ROWS * 20, "number": range(460)}
        )
        stream = table.to_iterable_dataset(num_shards=1 if options is EACH_READS else 2).map(prepare)
        more.update(options, backend=backend, max_steps=42, save_steps=40)
        outcomes = ranks.run(
            world_of(backend), lambda: job(base, tmp_path, {"train_dataset": stream}, **more)
        )
        prepared = set(map(int, (tmp_path / "prepared").read_text().split()))
        (tmp_path / "prepared").unlink()
        return outcomes[0].value[1], prepared

    unbroken, again = run(), run(resume=str(tmp_path / "checkpoint-40"))
    assert same(unbroken[0], again[0])
    assert set(range(10, 70)) <= unbroken[1] - again[1]


def test_state_that_cannot_be_had_is_one_warning(base, tmp_path):
    def counting():
        calls = itertools.count()
        return {"data_collator": lambda rows: data.default_collate([row(ROWS[0], next(calls)) for _ in rows])}

    ranks.run(1, lambda: job(base, tmp_path, counting(), max_steps=9, save_steps=8))
    (resumed,) = ranks.run(
        1, lambda: job(base, tmp_path, counting(), max_steps=9, resume=str(tmp_path / "checkpoint-8"))
    )
    assert resumed.logged(INEXACT) == resumed.logged("The next batch is not the one") == 1


def test_a_changed_global_batch_is_one_warning(base, tmp_path):
    ranks.run(1, lambda: job(base, tmp_path, "augmenting", max_steps=2))
    options = {"max_steps": 4, "resume": True, "gradient_accumulation_steps": 2}
    (resumed,) = ranks.run(1, lambda: job(base, tmp_path, "augmenting", **options))
    assert resumed.logged(INEXACT) == resumed.logged("the global batch was 2 and is now 4") == 1


def test_callbacks_may_read_the_loader_and_draw_numbers(base, tmp_path):
    class Peeks(transformers.TrainerCallback):
        def on_save(self, args, state, control, train_dataloader=None, **kwargs):
            next(iter(train_dataloader))

    def run(**options):
        return ranks.run(
            1, lambda: job(base, tmp_path, "augmenting", Peeks(), max_steps=6, save_steps=3, **options)
        )[0]

    unbroken, resumed = run(), run(resume=str(tmp_path / "checkpoint-3"))
    assert same(unbroken.value[1], resumed.value[1]) and not resumed.logged(INEXACT)


def test_a_damaged_position_is_passed_over_and_a_hostile_one_is_not_run(base, tmp_path):
    class Hostile:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    ranks.run(1, lambda: job(base, tmp_path, "augmenting", max_steps=2))
    torch.save(Hostile(), tmp_path / "checkpoint-2/data_state_0.pth")
    assert not verify(tmp_path / "checkpoint-2").resumable
    (tmp_path / "checkpoint-2/safe_save.json").unlink()
    (refused,) = ranks.launch(1, lambda: job(base, tmp_path, "augmenting", max_steps=3, resume=True))
    assert refused.error_type == "SafeSaveError" and not (tmp_path / "ran").exists()


# The loss falls, so with this it never improves on the first evaluation.
NEVER_BETTER = {
    **EVALUATED,
    "metric_for_best_model": "loss",
    "greater_is_better": True,
    "load_best_model_at_end": True,
}


def stopping(base, folder, patience, *callbacks, **options):
    everyone = [SafeAdapterSave(auto_resume=True), transformers.EarlyStoppingCallback(patience), *callbacks]
    return train("single", base, folder, everyone, max_steps=20, **NEVER_BETTER, **options).state.global_step


def die_at(event, step):
    return on(event, lambda *_: (join_writer(), os.kill(os.getpid(), signal.SIGKILL)), step)


@pytest.mark.core
@pytest.mark.parametrize(
    ("patience", "options", "end"), [(3, {}, 8), (4, {}, 10), (3, {"eval_on_start": True}, 8)]
)
def test_early_stopping_keeps_its_count_and_takes_the_scripts_patience(
    base, tmp_path, patience, options, end
):
    ranks.launch(1, lambda: stopping(base, tmp_path, 3, die_at("on_step_end", 7), **options))
    assert ranks.run(1, lambda: stopping(base, tmp_path, patience, **options))[0].value == end


def test_a_run_that_was_killed_after_stopping_early_takes_no_step(base, tmp_path):
    ranks.launch(1, lambda: stopping(base, tmp_path, 1, die_at("on_epoch_end", 4)))
    assert checkpoints(tmp_path) == ["checkpoint-2", "checkpoint-4"]
    assert ranks.run(1, lambda: stopping(base, tmp_path, 1))[0].value == 4
    assert json.loads((tmp_path / "final_adapter/safe_save_final.json").read_text())["ended"] == "early"


@pytest.mark.core
@pytest.mark.parametrize("has_head", [False, True])
def test_an_adapter_that_was_loaded_frozen_is_named_as_the_cause(base, tmp_path, has_head):
    def with_head(model):
        model.get_output_embeddings().weight.requires_grad_(has_head)
        return model

    def loaded(model):
        return with_head(peft.PeftModel.from_pretrained(model, tmp_path / "checkpoint-2"))

    def run(adapt, **options):
        train("single", base, tmp_path, [SafeAdapterSave()], adapt=adapt, **options)

    ranks.run(1, lambda: run(lambda model: with_head(lora(model)), max_steps=2))
    assert (
        "is_trainable=True"
        in ranks.refused(1, lambda: run(loaded, resume=True), "nothing-trainable")[0].error
    )


def test_a_projected_prefix_with_the_best_at_the_end_is_refused_before_training(base, tmp_path):
    def run():
        train("single", base, tmp_path, [SafeAdapterSave()], adapt=projected_prefix, **NEVER_BETTER)

    assert "PeftModel.from_pretrained" in ranks.refused(1, run, "unsupported-setup")[0].error
    assert not checkpoints(tmp_path)


def stored_stream(folder=None):
    """What wrote fixtures/data_state_v1 after three batches, which it then goes on from."""
    transformers.set_seed(0)
    loader = data.DataLoader(Stateful(), 2)
    feed = Feed(loader, pytest.fail)
    feed.saved = folder and read_position(folder, 0)
    feed.expect_pass()
    return feed, feed.iterate(iter, loader)


@pytest.mark.core
def test_version_1_of_the_position_resumes():
    resumed = list(stored_stream(Path(__file__).parents[1] / "fixtures/data_state_v1")[1])
    transformers.set_seed(0)
    unbroken = list(data.DataLoader(Stateful(), 2))
    assert [batch["input_ids"].tolist() for batch in resumed] == [
        b["input_ids"].tolist() for b in unbroken[3:]
    ]
