"""The piecewise reader of trainer_state.json agrees with `json`, wherever its window ends."""

import json
import random

import pytest

from hf_safe_save import SafeSaveError
from hf_safe_save.formats import trainer_state
from hf_safe_save.formats.trainer_state import load_trainer_state

KEPT = ("step", "learning_rate", "grad_norm")


def random_state(generator):
    values = {"step": 10**9, "learning_rate": 1.25e-5, "grad_norm": 3.5, "loss": None, 'é]},"': [{}]}
    log = [dict(generator.sample(list(values.items()), 3)) for _ in range(generator.randrange(40))]
    fields = {"global_step": generator.randrange(10**9), "log_history": log, "best": {"log_history": [1]}}
    return dict(generator.sample(list(fields.items()), generator.randrange(4)))


def by_json(text):
    state = json.loads(text)
    if not isinstance(state, dict):
        raise ValueError
    if isinstance(log := state.get("log_history"), list):
        state["log_history"] = [
            {key: entry[key] for key in KEPT if type(entry.get(key)) in (int, float)}
            for entry in log
            if isinstance(entry, dict) and "learning_rate" in entry
        ]
    return state


def test_agrees_with_json_on_sound_and_damaged_text(tmp_path, monkeypatch):
    generator, path, refused = random.Random(0), tmp_path / "state.json", 0
    for trial in range(600):
        monkeypatch.setattr(trainer_state, "MAX_PIECE", generator.randrange(200, 300))
        text = json.dumps(random_state(generator), indent=generator.choice([None, 2]), ensure_ascii=False)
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
            with pytest.raises((ValueError, SafeSaveError)):
                load_trainer_state(path)
        else:
            # Under another name, the log is a field like any other, and past this test's small limit.
            if len(json.dumps({**expected, "log_history": 0})) < 150:
                assert load_trainer_state(path) == expected
    assert 100 < refused < 300


def test_limits(tmp_path, monkeypatch):
    log = [{"step": step, "learning_rate": 0.1} for step in range(9)]
    (path := tmp_path / "state.json").write_text(
        json.dumps({"log_history": log, "a": "a" * 60, "b": "b" * 60})
    )
    monkeypatch.setattr(trainer_state, "KEPT_ENTRIES", 3)
    assert load_trainer_state(path)["log_history"] == log[-3:]
    for limit, value in (("MAX_ENTRIES", 8), ("MAX_PIECE", 100)):
        with monkeypatch.context() as patch, pytest.raises(SafeSaveError, match="over-limit"):
            patch.setattr(trainer_state, limit, value)
            load_trainer_state(path)
