import io
import json
import os
import pty
import re
import shlex
import shutil
import subprocess
import sys
import types
from pathlib import Path

import pytest

from hf_safe_save.cli import main, render
from hf_safe_save.errors import fail
from hf_safe_save.findings import Code
from support import damage

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def original(base, tmp_path_factory):
    return damage.save_lora(base, tmp_path_factory.mktemp("original"))


@pytest.fixture
def sound(original, tmp_path):
    return shutil.copytree(original, tmp_path / "sound")


@pytest.fixture
def damaged(original, tmp_path):
    folder = shutil.copytree(original, tmp_path / "it's [red]damaged")
    damage.each_key(lambda key: "_orig_mod." + key)(folder)
    return folder


@pytest.fixture
def command(capsys):
    def run(*words):
        code = main([str(word) for word in words])
        return code, *capsys.readouterr()

    return run


def test_exit_codes(command, sound, damaged, tmp_path):
    assert command("verify", sound, sound / damage.WEIGHTS, sound / damage.CONFIG)[0] == 0
    assert command("verify", sound, damaged)[0] == 1
    assert command("verify", tmp_path / "nowhere")[0] == 2
    assert command("verify", tmp_path / ("x" * 300))[0] == 2
    assert command("verify", "")[0] == 2
    assert command("verify", sound, "--base", tmp_path)[0] == 2


def test_strict_fails_on_warnings(command, sound):
    assert command("verify", sound, "--strict", "--for", "vllm")[0] == 0
    damage.edit_config(sound, modules_to_save=["projector"])
    assert (command("verify", sound)[0], command("verify", sound, "--strict")[0]) == (0, 1)


def test_the_suggested_command_repairs(command, damaged):
    _, out, _ = command("verify", damaged, "--json")
    message = json.loads(out)["reports"][0]["findings"][0]["message"]
    words = shlex.split(message.partition("hf-safe-save ")[2])
    code, out, _ = command(*words)
    assert code == 0
    assert "keys put right" in out
    assert command("verify", words[-1], "--strict")[0] == 0


def test_repair_exit_codes(command, sound, tmp_path):
    damage.without("")(sound)
    code, out, _ = command("repair", sound, "--output", tmp_path / "out", "--json")
    assert (code, json.loads(out)["ok"]) == (1, False)
    code, _, err = command("repair", sound, "--output", tmp_path / "out", "--config", tmp_path / "none.json")
    assert code == 2
    assert "no such file" in err
    assert not (tmp_path / "out").exists()


def test_json_has_the_documented_fields(command, sound, damaged):
    code, out, _ = command("verify", sound, damaged, "--json")
    document = json.loads(out)
    assert (document["exit_code"], [r["status"] for r in document["reports"]]) == (code, ["sound", "damaged"])
    report = document["reports"][1]
    section = (ROOT / "docs/reference/cli.md").read_text().partition("## JSON")[2].partition("\n## ")[0]
    documented = {line.split("`")[1] for line in section.splitlines() if line.startswith("| `")}
    assert documented == {*document, *report, *report["parts"][0], *report["findings"][0]}


def test_a_pipe_gets_plain_text_whatever_the_names(command, sound):
    damage.each_key(lambda key: "\x1b[31m\n_orig_mod." + key)(sound)
    code, out, err = command("verify", sound)
    assert (code, err) == (1, "")
    assert out.startswith(f"{sound}: damaged\n")
    assert "\x1b" not in out
    assert "\\x1b[31m\\n" in out


def test_a_terminal_gets_a_table(damaged, sound):
    reader, writer = pty.openpty()
    environment = {**os.environ, "COLUMNS": "120", "TERM": "xterm", "PYTHONIOENCODING": "utf-8"}
    words = [sys.executable, "-m", "hf_safe_save", "verify", sound.parent]
    process = subprocess.Popen(words, stdout=writer, cwd=ROOT, env=environment)
    os.close(writer)
    shown = b""
    with pytest.raises(OSError):
        while True:
            shown += os.read(reader, 65536)
    os.close(reader)
    assert process.wait() == 1
    for text in ("Resumable", "───", "[red]damaged", "keys-malformed", "hf-safe-save repair"):
        assert text in shown.decode()


@pytest.mark.parametrize("is_terminal", [False, True])
def test_a_finding_of_several_folders_is_printed_once(command, sound, tmp_path, monkeypatch, is_terminal):
    run, folders = tmp_path / "run", ["checkpoint-2", "checkpoint-4", "checkpoint-10", "final_adapter"]
    for name in [*folders, "other"]:
        shutil.copytree(sound, run / name)
        damage.edit_config(run / name, modules_to_save=["gate" if name == "other" else "projector"])
    monkeypatch.setattr(sys.stdout, "isatty", lambda: is_terminal)
    for path in (run, run.as_uri()):
        out = command("verify", path)[1]
        assert f"{path}/{{{','.join(folders)}}}/{damage.WEIGHTS}" in out
        assert f"{path}/other/{damage.WEIGHTS}" in out
        assert len(re.findall(r"warning \[?tensors-missing", out)) == 2
    report = json.loads(command("verify", run, "--json")[1])["reports"][0]
    files = [finding["file"] for finding in report["findings"] if finding["code"] == "tensors-missing"]
    assert files == [str(run / name / damage.WEIGHTS) for name in [*folders, "other"]]


def test_a_finding_of_a_run_and_its_checkpoint_names_both(command, sound):
    damage.edit_config(sound, modules_to_save=["projector"])
    shutil.copytree(sound, sound / "checkpoint-2")
    assert f"{sound}/{{.,checkpoint-2}}/{damage.WEIGHTS}: " in command("verify", sound)[1]


def test_long_work_shows_progress_on_a_terminal(sound, monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stderr", Terminal())
    main(["verify", str(sound)])
    assert sys.stderr.getvalue() == ""
    monkeypatch.setattr(render, "SMALLEST_BYTES", 1)
    main(["verify", str(sound)])
    assert "Checking" in sys.stderr.getvalue()


@pytest.mark.parametrize("pickled", [False, True])
def test_verify_imports_no_torch(sound, pickled):
    if pickled:
        damage.as_pickle(sound)
    script = (
        "import sys; from hf_safe_save.cli import main; assert main() == 0;"
        "assert not {'torch', 'transformers', 'peft', 'rich'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, "verify", sound], cwd=ROOT, check=True)


def test_latest_prints_the_path_and_nothing_else(command, sound, tmp_path):
    run = tmp_path / "run"
    run.mkdir()
    assert command("latest", run)[:2] == (1, "")
    for step in (2, 4):
        damage.write_state(shutil.copytree(sound, run / f"checkpoint-{step}"), step)
    damage.without("")(run / "checkpoint-4")
    assert command("latest", run)[:2] == (0, f"{run / 'checkpoint-2'}\n")


def test_llamafactory_gets_its_arguments_untouched(command, monkeypatch):
    def pretend(argv):
        if argv == ["refuse"]:
            raise fail(Code.UNSUPPORTED_SETUP, "Not this way.")
        print(argv)
        return 7

    monkeypatch.setitem(sys.modules, "hf_safe_save.cli.llamafactory", types.SimpleNamespace(main=pretend))
    assert command("llamafactory", "train", "--help", "a=b") == (7, "['train', '--help', 'a=b']\n", "")
    assert command("llamafactory", "refuse") == (1, "", "hf-safe-save: [unsupported-setup] Not this way.\n")
