"""Reading the ends of trainer_state.json gives what parsing all of it gives."""

import json
import random

import pytest

from hf_safe_save.formats.trainer_log import LogEnd, read_best, read_log_end

STYLES = [{"indent": 2, "sort_keys": True}, {}, {"separators": (",", ":"), "ensure_ascii": False}]


def entries_of(step, draw, rate):
    if draw.random() < 0.8:
        extra = draw.choice([{}, {"text": 'é, {"step": 1} [{'}, {"nested": {"step": 0, "loss": 9.0}}])
        yield {"loss": draw.random(), "step": step, **extra}
    if draw.random() < rate:
        for name in draw.sample(["eval_a", "eval_b"], draw.randint(1, 2)):
            yield {f"{name}_loss": draw.random(), f"{name}_runtime": 1.0, "step": step}


def expected(log):
    losses = [entry["loss"] for entry in log if "loss" in entry]
    found = [(e["step"], k, v) for e in log for k, v in e.items() if k.endswith("_loss")]
    step = found[-1][0] if found else None
    return losses[-1] if losses else None, {k: v for at, k, v in found if at == step} or None, step


def reader(data, counts=None):
    def read(start, end):
        assert 0 <= start <= end <= len(data)
        if counts is not None:
            counts.append(end - start)
        return data[start:end]

    return read, len(data)


@pytest.mark.parametrize("seed", range(30))
def test_against_the_whole_log(seed):
    draw, log, before = random.Random(seed), [], LogEnd()
    style, rate = draw.choice(STYLES), draw.choice([0, 0.005, 0.3])
    for _ in range(6):
        # Now and then the checkpoint is another run's.
        log = [] if draw.random() < 0.2 else log
        start = log[-1]["step"] + 1 if log else 1
        log += [e for step in range(start, start + draw.randint(0, 80)) for e in entries_of(step, draw, rate)]
        state = {"log_history": log, "best_metric": 0.5, "best_model_checkpoint": "é/checkpoint-3"}
        data = json.dumps(state, **style).encode()
        before = read_log_end(*reader(data), before)
        assert before[:3] == expected(log)
        assert read_best(*reader(data)) == ("é/checkpoint-3", 0.5)


def test_it_stops_where_the_log_joins_the_last():
    log = [{"eval_loss": 2.0, "step": 1}, *({"loss": 1 / step, "step": step} for step in range(1, 5000))]
    first, second = (json.dumps({"log_history": part}, indent=2).encode() for part in (log[:-5], log))
    counts = []
    end = read_log_end(*reader(second, counts), read_log_end(*reader(first), LogEnd()))
    assert end[:3] == (1 / 4999, {"eval_loss": 2.0}, 1)
    assert sum(counts) < len(second) / 50


@pytest.mark.parametrize("seed", range(10))
def test_damage_never_raises(seed):
    draw = random.Random(seed)
    log = [e for step in range(20) for e in entries_of(step, draw, 0.3)] + [{"loss": 10**400, "step": 21}]
    data = bytearray(json.dumps({"best_metric": 1, "log_history": log}).encode())
    for _ in range(20):
        data[draw.randrange(len(data))] = draw.choice(b'{}[]",:\xff\0')
        cut = bytes(data[: draw.randrange(len(data) + 1)])
        loss = read_log_end(*reader(cut), LogEnd()).loss
        assert loss is None or float(loss) == loss
        assert read_best(*reader(cut))[0] is None


def test_deep_nesting_is_given_up_on():
    assert read_log_end(*reader(b'[{"a":' * 500_000), LogEnd()) == LogEnd()
