"""What the log looks like on a terminal, and which warnings it repeats."""

import logging
import subprocess
import sys
from pathlib import Path

import peft
import pytest

from hf_safe_save import SafeAdapterSave
from hf_safe_save.findings import Code, warning
from hf_safe_save.log import SeenWarnings
from support import ranks
from support.training import lora, p_tuning, train


@pytest.mark.parametrize("own_logging", [False, True])
def test_our_lines_do_not_share_a_line_with_the_progress_bar(base, tmp_path, own_logging):
    def job():
        if own_logging:
            logging.basicConfig(format="hf_safe_save: %(message)s")
        train("single", base, tmp_path, [SafeAdapterSave()], disable_tqdm=False)

    log = ranks.run(1, job)[0].log
    lines = [line for line in log.splitlines() if "Saved and verified" in line]
    assert "4/4" in log
    assert len(lines) == 3
    assert all(line.startswith("hf_safe_save: Saved") for line in lines)


def test_each_adapter_that_resumes_inexactly_is_named(base, tmp_path):
    def adapt(model):
        model = p_tuning(model)
        config = peft.PromptEncoderConfig(task_type="CAUSAL_LM", num_virtual_tokens=3, encoder_hidden_size=8)
        model.add_adapter("second", config)
        return model

    def job(**options):
        train("single", base, tmp_path, [SafeAdapterSave()], adapt=adapt, **options)

    ranks.run(1, job)
    (resumed,) = ranks.run(1, lambda: job(resume=tmp_path / "checkpoint-2"))
    assert resumed.logged("'default' cannot resume") == resumed.logged("'second' cannot resume") == 1


def test_an_error_of_several_lines_is_quoted_without_escapes(base, tmp_path):
    def job(rank, **options):
        callback = SafeAdapterSave(on_changed_model="warn")
        train("single", base, tmp_path, [callback], adapt=lambda model: lora(model, r=rank), **options)

    ranks.run(1, lambda: job(4, max_steps=2))
    (outcome,) = ranks.refused(1, lambda: job(8, resume=True), "restored-wrongly")
    assert "size mismatch" in outcome.error
    assert "\\n" not in outcome.error


def test_a_warning_is_new_for_another_subject_and_not_for_another_save():
    seen = SeenWarnings()

    def is_new(message, **where):
        return seen.is_new(warning(Code.ADAPTER_REPLACED, message, **where))

    assert is_new("It is kept.", file="out/checkpoint-2")
    assert not is_new("It is kept.", file="out/checkpoint-4")
    assert not is_new("It is kept.", file="out/final_adapter")
    assert is_new("It is kept.", file="out/checkpoint-4/second")
    assert is_new("The adapter 'task-1' is kept.")
    assert is_new("The adapter 'task-2' is kept.")
    assert is_new("2 tensors (1.5 kB) changed.", tensors=["a", "b"])
    assert not is_new("1 tensors (750 bytes) changed.", tensors=["a"])
    assert is_new("1 tensors (750 bytes) changed.", tensors=["c"])


@pytest.mark.quick
@pytest.mark.parametrize(
    ("set_up", "shown"),
    [
        ("logging.basicConfig()", 1),
        ("logging.basicConfig(); logging.root.handlers[0].setLevel('ERROR')", 1),
        ("logging.basicConfig(stream=sys.stdout); logging.root.handlers[0].addFilter(lambda _: False)", 1),
        ("logging.setLoggerClass(Filtering)", 1),
        ("logging.basicConfig(filename=os.devnull)", 0),
        ("logging.basicConfig(); logging.getLogger('hf_safe_save').setLevel('WARNING')", 0),
    ],
)
def test_only_the_loggers_own_level_or_a_log_file_keeps_a_line_from_the_console(set_up, shown):
    code = f"""
import logging, os, sys
class Filtering(logging.Logger):
    def __init__(self, name):
        super().__init__(name)
        self.addFilter(lambda record: record.levelno >= logging.WARNING)
{set_up}
from hf_safe_save.log import logger
logger.info("a line")
"""
    root = Path(__file__).parents[2]
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, cwd=root, check=True)
    assert (done.stdout + done.stderr).count("a line") == shown
