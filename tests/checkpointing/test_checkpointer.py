"""`Checkpointer` in plain loops. Stock libraries load what it saves, and a resume gives the unbroken run."""

import collections
import contextlib
import itertools
import os
import random
import shutil
import signal
from pathlib import Path

import deepspeed
import numpy as np
import pytest
import torch
import torch.distributed as dist
import transformers
from safetensors.torch import load_file

from hf_safe_save import Checkpointer, SafeAdapterSave, SafeSaveError, latest_checkpoint, verify
from hf_safe_save.checkpointing.loop import weights
from hf_safe_save.verification.listing import list_run
from support import backends, damage, oracle, ranks
from support.backends import world_of
from support.faults import FileOperations
from support.models import token_rows
from support.stores import join_uploads
from support.training import lora, train
from support.writer import join_writer

exhaustive = pytest.mark.exhaustive
IDS = torch.stack([row["input_ids"] for row in token_rows()])


class WithHead(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner, self.head = lora(inner), torch.nn.Linear(1, 1)

    def forward(self, **inputs):
        outputs = self.inner(**inputs)
        outputs.loss = self.head(outputs.loss[None]).square().sum()
        return outputs


KINDS = {
    "lora": lambda model: lora(model, lora_dropout=0.2),
    "full": lambda model: model,
    "head": WithHead,
    "pissa": lambda model: lora(model, init_lora_weights="pissa_niter_2"),
}


class Sampler:
    """Each rank has its own."""

    def __init__(self):
        self.seen = np.zeros(1, dtype=np.int64)

    def draw(self):
        self.seen += ranks.rank() + 1
        return IDS[(int(self.seen[0]) + random.randrange(9) + np.random.randint(9)) % len(IDS)][None]

    def state_dict(self):
        return {"seen": self.seen}

    def load_state_dict(self, state):
        self.seen = state["seen"]


def build(backend, base, kind, optimizer_class=torch.optim.AdamW):
    if backend.startswith("zero"):
        config = backends.start_zero(int(backend[-1]), {})
        config.update(train_micro_batch_size_per_gpu=1, gradient_accumulation_steps=1, gradient_clipping=0)
        config.update(bf16={"enabled": False}, zero_allow_untested_optimizer=True)
    elif backend != "single":
        dist.init_process_group("gloo")
    torch.manual_seed(0)
    model = KINDS[kind](transformers.AutoModelForCausalLM.from_pretrained(base)).train()
    if backend == "fsdp2":
        mesh = dist.device_mesh.init_device_mesh("cpu", (dist.get_world_size(),))
        for unit in [*(m for m in model.modules() if type(m).__name__ == "LlamaDecoderLayer"), model]:
            torch.distributed.fsdp.fully_shard(unit, mesh=mesh)
    optimizer = optimizer_class([p for p in model.parameters() if p.requires_grad], lr=0.01)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: np.cos(step / 9))
    if backend.startswith("zero"):
        model, optimizer, _, _ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
        assert model.zero_optimization_stage() == int(backend[-1])
    elif backend == "ddp":
        model = torch.nn.parallel.DistributedDataParallel(model)
    transformers.set_seed(ranks.rank())
    return model, {"scheduler": scheduler, "optimizer": optimizer, "sampler": Sampler()}


def take_step(model, state):
    ids = state["sampler"].draw()
    loss = model(input_ids=ids, labels=ids).loss
    if hasattr(model, "backward"):
        model.backward(loss)
        model.step()
    else:
        loss.backward()
        state["optimizer"].step()
        state["optimizer"].zero_grad()
    state["scheduler"].step()
    return loss


def loop(
    base,
    folder,
    backend="single",
    kind="lora",
    *,
    steps=6,
    after=lambda step, model: None,
    resumes=True,
    **options,
):
    """Without a `folder`, nothing of ours runs. Gives the step that it resumed from, and the weights."""
    model, state = build(backend, base, kind)
    with (
        Checkpointer(folder, model, state, **options) if folder else contextlib.nullcontext() as checkpointer
    ):
        start = checkpointer.resume() if folder and resumes else 0
        for step in range(start + 1, steps + 1):
            loss = take_step(model, state)
            after(step, model)
            if folder and (step % 2 == 0 or checkpointer.should_save(step)):
                checkpointer.save(step, metrics={"loss": loss})
    inner = getattr(model, "module", model)
    model.eval()
    with torch.no_grad():
        logits = None if kind == "head" else model(**oracle.PROBE).logits
    return {"start": start, "parameters": oracle.live_parameters(inner), "logits": logits}


def uploaded(mirror):
    return [damage.snapshot(folder) for folder in sorted(mirror.iterdir())]


def at(when, action):
    return lambda step, model: step == when and action(model)


def die(_):
    join_uploads()
    os.kill(os.getpid(), signal.SIGKILL)


def assert_same(one, other):
    assert all(torch.equal(one["parameters"][name], value) for name, value in other["parameters"].items())


def assert_loads(base, folder, kind, live):
    if kind == "full":
        with torch.no_grad():
            logits = transformers.AutoModelForCausalLM.from_pretrained(folder)(**oracle.PROBE).logits
        assert (logits - live["logits"]).abs().max() < 1e-5
    elif kind == "head":
        assert torch.equal(
            load_file(folder / "other_weights/model.safetensors")["head.weight"],
            live["parameters"]["head.weight"],
        )
    else:
        assert oracle.distance(base, folder, live["logits"]) < 1e-4


def case(backend, kind, *marks, **options):
    marks = [*marks, *[backends.needs_newest] * backend.startswith("fsdp")]
    return pytest.param(backend, kind, options, marks=marks, id="-".join([backend, kind, *options]))


@pytest.mark.parametrize(
    ("backend", "kind", "options"),
    [
        case("single", "lora", pytest.mark.core),
        case("single", "full", pytest.mark.core, background=True),
        case("single", "head"),
        case("single", "pissa", exhaustive),
        case("ddp", "lora", background=True),
        case("ddp", "full", exhaustive, portable=True),
        case("zero3", "lora"),
        case("zero3", "full", exhaustive, background=True),
        case("zero2", "lora", exhaustive),
        case("zero3", "head", exhaustive),
        case("fsdp2", "lora", exhaustive, background=True),
        case("fsdp2", "full"),
    ],
)
def test_a_killed_loop_goes_on_from_the_mirror_to_the_weights_of_a_plain_one(
    base, tmp_path, backend, kind, options
):
    world, options = world_of(backend), {**options, "mirror": tmp_path / "mirror", "save_total_limit": 2}
    plain = ranks.run(world, lambda: loop(base, None, backend, kind))[0].value
    ranks.launch(world, lambda: loop(base, tmp_path / "old", backend, kind, after=at(5, die), **options))
    resumed = ranks.run(world, lambda: loop(base, tmp_path / "new", backend, kind, **options))[0]
    assert resumed.value["start"] == 4 and not resumed.logged("hf_safe_save WARNING")
    assert_same(resumed.value, plain)
    for run in (tmp_path / "new", tmp_path / "mirror"):
        expected = ["checkpoint-4", "checkpoint-6", *["final_adapter"] * (kind != "full")]
        assert sorted(os.listdir(run)) == expected
        for name in expected[1:]:
            assert_loads(base, run / name, kind, plain)
        assert verify(run).proven and not [f for f in verify(run).findings if f.severity != "info"]
        assert latest_checkpoint(run) == str(run / "checkpoint-6")
    assert [(row.step, row.verdict.state, row.metrics.loss > 0) for row in list_run(str(run)).rows] == [
        (step, "sealed", True) for step in (4, 6)
    ]


@pytest.mark.parametrize("kind", ["lora", "full"])
def test_a_finished_loop_stays_finished_and_a_loop_that_does_not_resume_keeps_it(base, tmp_path, kind):
    options = {"kind": kind, "mirror": tmp_path / "mirror"}
    first = ranks.run(1, lambda: loop(base, tmp_path / "run", **options))[0].value
    before = uploaded(tmp_path / "mirror")
    again = ranks.run(1, lambda: loop(base, tmp_path / "run", **options))[0].value
    assert again["start"] == 6 and uploaded(tmp_path / "mirror") == before
    assert_same(again, first)
    ranks.run(1, lambda: loop(base, tmp_path / "run", kind=kind, steps=2, resumes=False, save_total_limit=1))
    assert_loads(base, tmp_path / "run/_earlier/run-1/checkpoint-6", kind, first)


@pytest.mark.parametrize("backend", ["single", pytest.param("zero3", marks=exhaustive)])
def test_a_full_models_last_steps_are_not_lost_and_it_may_take_several_files(base, tmp_path, backend):
    def run(steps):
        weights.MAX_FILE_BYTES = 30_000
        return loop(base, tmp_path, backend, "full", steps=steps)

    for steps in (3, 6):
        live = ranks.run(world_of(backend), lambda: run(steps))[0].value  # noqa: B023
        assert_loads(base, tmp_path / "final_model", "full", live)
    assert (tmp_path / "checkpoint-6/model.safetensors.index.json").exists() and verify(tmp_path).ok


def poison(model):
    next(p for p in model.parameters() if p.requires_grad).data.fill_(float("nan"))


@pytest.mark.parametrize(("kind", "fault"), [("lora", lambda _: 1 / 0), ("lora", poison), ("full", poison)])
def test_an_exception_leaves_the_last_good_checkpoint_and_no_final_adapter(base, tmp_path, kind, fault):
    (failed,) = ranks.launch(
        1, lambda: loop(base, tmp_path, kind=kind, after=at(4, fault), save_total_limit=1)
    )
    assert failed.codes == ("not-finite",) if fault is poison else failed.error_type == "ZeroDivisionError"
    assert [name for name in os.listdir(tmp_path) if name != "_failed"] == ["checkpoint-2"]
    assert verify(tmp_path / "checkpoint-2").resumable


@pytest.mark.parametrize("backend", ["single", "ddp"])
def test_sigterm_is_answered_by_the_next_save(base, tmp_path, backend):
    def terminate(_):
        os.kill(os.getpid(), signal.SIGTERM)

    outcomes = ranks.launch(world_of(backend), lambda: loop(base, tmp_path, backend, after=at(3, terminate)))
    assert {outcome.status for outcome in outcomes} == {-signal.SIGTERM}
    assert sorted(os.listdir(tmp_path)) == ["checkpoint-2", "checkpoint-3"]


def test_the_clock_and_the_metrics_decide_what_stays(base, tmp_path):
    def run():
        model, state = build("single", base, "lora")
        with Checkpointer(
            tmp_path, model, state, save_total_limit=1, keep_best=2, save_minutes=1e-9
        ) as checkpointer:
            for step, score in enumerate([None, 0.9, None, 0.1, None, 0.8, None, 0.2], 1):
                take_step(model, state)
                if score or checkpointer.should_save(step):
                    checkpointer.save(step, score and {"accuracy": score})

    ranks.run(1, run)
    listing = list_run(str(tmp_path))
    assert listing.metric == "accuracy"
    assert [(row.step, row.verdict.state, *row.kept_by) for row in listing.rows] == [
        (2, "weights-only", "keep_best"),
        (6, "weights-only", "keep_best"),
        (7, "sealed", "save_minutes"),
        (8, "sealed", "save_total_limit"),
    ]


class Holder:
    def __init__(self, value):
        self.state_dict, self.load_state_dict = lambda: {"value": value}, lambda state: None


@pytest.mark.quick
@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"state": {"odd": Holder(os.path.join)}}, r"state\['odd'\].*function"),
        ({"state": {"odd": Holder([{"deep": collections.abc}])}}, r"state\['odd'\].*module"),
        ({"state": {"rng": random.Random()}}, r"state\['rng'\].*state_dict"),
        ({"auto_resume": True}, "auto_resume"),
        ({"guard_trainer": False}, "guard_trainer"),
        ({"keep_bets": 1}, "keep_bets"),
        ({"save_total_limit": 0}, "save_total_limit"),
    ],
)
def test_what_cannot_work_is_refused_by_name_when_it_is_made(tmp_path, arguments, words):
    with pytest.raises(SafeSaveError, match=words):
        Checkpointer(tmp_path / "run", torch.nn.Linear(1, 1), **arguments)
    assert not (tmp_path / "run").exists()


@backends.needs_newest
def test_so_is_a_sharded_optimizer_that_portable_files_cannot_hold(base, tmp_path):
    def run():
        Checkpointer(tmp_path, *build("fsdp2", base, "lora", torch.optim.Rprop))

    assert "state['optimizer']" in ranks.refused(2, run, "bad-argument")[0].error


def test_another_model_and_a_trainers_checkpoint_are_refused_and_the_other_way_round(base, tmp_path):
    ranks.run(1, lambda: loop(base, tmp_path / "loop", steps=2))
    ranks.run(1, lambda: train("single", base, tmp_path / "trainer", [SafeAdapterSave()]).state.global_step)
    before = damage.snapshot(tmp_path)
    ranks.refused(1, lambda: loop(base, tmp_path / "loop", kind="full"), "model-changed")
    ranks.refused(1, lambda: loop(base, tmp_path / "trainer"), "not-resumable")
    ranks.refused(
        1, lambda: train("single", base, tmp_path / "loop", [SafeAdapterSave()], resume=True), "not-resumable"
    )
    assert damage.snapshot(tmp_path) == before


@exhaustive
def test_a_sharded_loop_goes_on_in_one_process(base, tmp_path):
    sharded = ranks.run(2, lambda: loop(base, tmp_path, "zero3", steps=4))[0].value
    (alone,) = ranks.run(1, lambda: loop(base, tmp_path, steps=4))
    assert_same(alone.value, sharded)
    assert alone.logged("resume-inexact") == 1


def test_a_plain_module_needs_neither_transformers_files_nor_state(tmp_path):
    def run(steps):
        model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
        with Checkpointer(tmp_path, model) as checkpointer:
            for step in range(checkpointer.resume() + 1, steps + 1):
                model(torch.randn(4, 2))
                checkpointer.save(step)
        return model.state_dict()

    first, again = (ranks.run(1, lambda: run(2))[0].value for _ in range(2))
    for other in (again, load_file(tmp_path / "checkpoint-2/model.safetensors")):
        assert other.keys() == first.keys() and all(torch.equal(other[name], first[name]) for name in first)


@pytest.mark.parametrize(
    ("kind", "fault", "background", "stride"),
    [("lora", "kill", False, 23)]
    + [
        pytest.param(*case, 1, marks=exhaustive)
        for case in [
            ("lora", "kill", False),
            ("lora", "ENOSPC", True),
            ("full", "kill", True),
            ("full", "EIO", False),
        ]
    ],
)
def test_a_fault_at_any_operation_leaves_a_checkpoint_that_resumes_to_the_same_weights(
    base, tmp_path, kind, fault, background, stride
):
    options = {"kind": kind, "steps": 4, "save_total_limit": 1, "background": background}
    plain, starts = ranks.run(1, lambda: loop(base, None, kind=kind, steps=4))[0].value, set()
    for place in itertools.count(0, stride):

        def struck(place=place):
            operations = FileOperations(tmp_path, place, fault)
            loop(
                base,
                tmp_path,
                after=at(4, lambda _: (join_writer(), setattr(operations, "armed", True))),
                **options,
            )
            return len(operations.seen)

        (outcome,) = ranks.launch(1, struck)
        assert verify(latest_checkpoint(tmp_path)).proven, place
        resumed = ranks.run(1, lambda: loop(base, tmp_path, **options))[0].value
        assert_same(resumed, plain)
        assert_loads(base, tmp_path / ("checkpoint-4" if kind == "full" else "final_adapter"), kind, plain)
        starts.add(resumed["start"])
        shutil.rmtree(tmp_path)
        if outcome.ending == "returned" and outcome.value <= place:
            break
    assert starts == {2, 4}


def stored_loop(folder):
    """What wrote fixtures/loop_v1, up to step 2."""
    torch.manual_seed(0)
    random.seed(0)
    model = torch.nn.Linear(2, 1)
    state = {"optimizer": torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9), "sampler": Sampler()}
    with Checkpointer(folder, model, state) as checkpointer:
        for step in range((start := checkpointer.resume()) + 1, 5):
            model(torch.tensor([random.random(), 1.0])).sum().backward()
            state["optimizer"].step()
            model.zero_grad()
            state["sampler"].seen += step
            checkpointer.save(step)
    return start, model.weight.tolist(), state["sampler"].seen.tolist()


@pytest.mark.core
def test_version_1_of_the_loops_state_resumes(tmp_path):
    shutil.copytree(Path(__file__).parents[1] / "fixtures/loop_v1", tmp_path / "run/checkpoint-2")
    resumed, unbroken = (
        ranks.run(1, lambda: stored_loop(tmp_path / name))[0].value for name in ("run", "new")
    )
    assert resumed == (2, *unbroken[1:])
