"""trainer_state.json is read as `json` reads it, less what is not kept, and gives the last metrics."""

import json
import math
import random

import pytest

from hf_safe_save import SafeSaveError
from hf_safe_save.formats import trainer_state
from hf_safe_save.formats.metrics import metrics_by_step, metrics_of
from hf_safe_save.formats.trainer_state import load_trainer_state, parse_trainer_state

KEPT = ("step", "learning_rate", "grad_norm", "loss")
STYLES = [{"indent": 2, "sort_keys": True}, {}, {"separators": (",", ":"), "ensure_ascii": False}]


def random_state(generator):
    values = {"step": 10**9, "learning_rate": 1.25e-5, "grad_norm": math.inf, "loss": None, 'é]},"': [{}]}
    log = [dict(generator.sample(list(values.items()), 3)) for _ in range(generator.randrange(40))]
    fields = {"global_step": generator.randrange(10**9), "log_history": log, "best": {"log_history": [1]}}
    return dict(generator.sample(list(fields.items()), generator.randrange(4)))


def by_json(text):
    state = json.loads(text)
    if not isinstance(state, dict):
        raise ValueError
    log = state.get("log_history")
    entries = [e for e in log if isinstance(e, dict) and type(e.get("step")) is int] if log else []
    kept = [{key: entry[key] for key in KEPT if type(entry.get(key)) in (int, float)} for entry in entries]
    return {*state, "log_history"}, state.get("global_step"), kept


def test_agrees_with_json_on_sound_and_damaged_text(tmp_path):
    generator, path, refused = random.Random(0), tmp_path / "state.json", 0
    for trial in range(600):
        text = json.dumps(random_state(generator), **generator.choice(STYLES))
        if trial % 2:
            at = generator.randrange(len(text) + 1)
            text = (
                text[:at] + generator.choice(["", *',:[]{}"1 ']) + text[at + generator.choice([0, 1, 9999]) :]
            )
        path.write_text(text.replace("\n", generator.choice(["\n", "\r\n"])), encoding="utf-8")
        try:
            expected = by_json(text)
        except ValueError:
            refused += 1
            with pytest.raises(ValueError):
                load_trainer_state(path)
        else:
            state = load_trainer_state(path)
            assert (set(state), state.get("global_step"), state["log_history"]) == expected
    assert 100 < refused < 300


def test_limits(tmp_path, monkeypatch):
    log = [{"step": step, "learning_rate": 0.1} for step in range(9)]
    (path := tmp_path / "state.json").write_text(json.dumps({"log_history": log, "a": [[]]}))
    monkeypatch.setattr(trainer_state, "KEPT_ENTRIES", 3)
    assert load_trainer_state(path)["log_history"] == log[-3:]
    for limit, value in (("MAX_LISTS", 2), ("MAX_BYTES", 100)):
        with monkeypatch.context() as patch, pytest.raises(SafeSaveError, match="over-limit"):
            patch.setattr(trainer_state, limit, value)
            load_trainer_state(path)
    with pytest.raises(SafeSaveError, match="over-limit"):
        parse_trainer_state('[{"a":' * 500_000, path)


def entries_of(step, draw, rate):
    if draw.random() < 0.8:
        extra = draw.choice([{}, {"text": 'é, {"step": 1} [{'}, {"nested": {"step": 0, "loss": 9.0}}])
        yield {"loss": draw.random(), "step": step, **extra}
    if draw.random() < rate:
        for name in draw.sample(["eval_a", "eval_b"], draw.randint(1, 2)):
            yield {f"{name}_loss": draw.random(), f"{name}_runtime": 1.0, "step": step}


def last_metrics(log):
    losses = [entry["loss"] for entry in log if "loss" in entry]
    found = [(e["step"], k, v) for e in log for k, v in e.items() if k.endswith("_loss")]
    step = found[-1][0] if found else None
    return losses[-1] if losses else None, {k: v for at, k, v in found if at == step}, step


@pytest.mark.parametrize("seed", range(30))
def test_the_metrics_at_each_step(seed):
    draw = random.Random(seed)
    rate = draw.choice([0, 0.02, 0.3])
    log = [entry for step in range(draw.randint(0, 80)) for entry in entries_of(step, draw, rate)]
    state = {"log_history": log, "best_metric": 0.5, "best_model_checkpoint": "C:\\é\\checkpoint-3"}
    parsed = parse_trainer_state(json.dumps(state, **draw.choice(STYLES)), "file")
    assert metrics_of(parsed) == metrics_of(state) == (*last_metrics(log), "checkpoint-3", 0.5)
    for step, metrics in metrics_by_step(parsed["log_history"]).items():
        assert metrics[:3] == last_metrics([entry for entry in log if entry["step"] <= step])


def test_a_number_too_large_for_a_float_counts_as_absent():
    assert metrics_of({"log_history": [{"loss": 10**400, "step": 1}], "best_metric": "a"}).loss is None
