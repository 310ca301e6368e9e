"""`hf-safe-save run` around commands that train nothing: what passes through, and what it adds."""

import contextlib
import json
import os
import pty
import select
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
RUN = [sys.executable, "-m", "hf_safe_save", "run"]
NOTICE = b"hf-safe-save: No Trainer was protected"
# Prints the number of each signal that it gets, and ends with its standard input.
LISTENER = """
import os, signal, sys
for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
    signal.signal(number, lambda number, _: os.write(1, b"%d\\n" % number))
print("listening", flush=True)
sys.stdin.readline()
sys.exit(7)
"""


def environment(*path):
    return {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, [*path, ROOT]))}


def run(*words, path=(), **options):
    return subprocess.run([*RUN, *words], env=environment(*path), capture_output=True, timeout=60, **options)


def python(code, *words):
    return ["--", sys.executable, "-c", code, *words]


@contextlib.contextmanager
def listening(prelude=""):
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    line = [*RUN, *python(prelude + LISTENER)]
    with subprocess.Popen(line, env=environment(), bufsize=0, start_new_session=True, **pipes) as process:
        process.stdout.readline()
        # Once this has come back, the supervisor is ready.
        process.send_signal(signal.SIGUSR2)
        assert int(process.stdout.readline()) == signal.SIGUSR2
        yield process


def test_arguments_streams_and_status_pass_through():
    words = ["--portable", "--", "", "a b", "$HOME", "-h", "é\udcff"]
    code = (
        "import os, sys; os.write(1, ascii(sys.argv[1:]).encode() + sys.stdin.buffer.read()); "
        "os.write(2, b'theirs\\n'); sys.exit(42)"
    )
    done = run("--background", *python(code, *words), input=b"\x00\xff\r\n")
    assert (done.returncode, done.stdout) == (42, ascii(words).encode() + b"\x00\xff\r\n")
    assert done.stderr.startswith(b"theirs\n" + NOTICE)
    assert done.stderr.count(b"\n") == 2


def test_open_files_and_the_state_of_signals_are_inherited(tmp_path):
    show = ["grep", "-E", "^Sig(Blk|Ign)", "/proc/self/status"]

    def as_nohup():
        signal.signal(signal.SIGHUP, signal.SIG_IGN)

    alone = subprocess.run(show, capture_output=True, preexec_fn=as_nohup)
    through = run(*show, preexec_fn=as_nohup)
    # The C library keeps two signals above 31 for itself.
    masks = [[int(mask, 16) % 2**31 for mask in done.stdout.split()[1::2]] for done in (alone, through)]
    assert masks[0] == masks[1] != [0, 0]
    with open(tmp_path / "third", "wb") as file:
        run(*python(f"import os; os.write({file.fileno()}, b'x')"), pass_fds=[file.fileno()])
    assert (tmp_path / "third").read_bytes() == b"x"


@pytest.mark.parametrize("own_group", [False, True])
@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_each_signal_arrives_once(send, own_group):
    with listening("import os; os.setpgid(0, 0)" * own_group) as process:
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
            send(process.pid, number)
            assert int(process.stdout.readline()) == number
            # A repetition would come before this one.
            os.kill(process.pid, signal.SIGHUP if number == signal.SIGTERM else signal.SIGUSR2)
            assert int(process.stdout.readline()) in (signal.SIGHUP, signal.SIGUSR2)
        assert process.communicate(b"\n")[0] == b""
    assert process.returncode == 7


def test_the_command_has_the_terminal_and_gets_one_ctrl_c():
    ours, theirs = pty.openpty()
    options = {"stdin": theirs, "stdout": subprocess.PIPE, "bufsize": 0, "env": environment()}
    with subprocess.Popen(["setsid", "--ctty", *RUN, *python(LISTENER)], **options) as process:
        process.stdout.readline()
        for signalling in (lambda: process.send_signal(signal.SIGUSR2), lambda: os.write(ours, b"\x03")) * 2:
            signalling()
            assert int(process.stdout.readline()) in (signal.SIGUSR2, signal.SIGINT)
        os.write(ours, b"\n")
        assert (process.stdout.read(), process.wait()) == (b"", 7)
    os.close(ours)
    os.close(theirs)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL, signal.SIGPIPE])
def test_it_dies_of_the_signal_that_ended_the_command(number):
    def as_in_the_foreground():
        # A shell's background job ignores SIGINT, and the command would inherit that.
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    done = run("sh", "-c", f"kill -{number} $$", preexec_fn=as_in_the_foreground)
    assert done.returncode == -number
    assert done.stderr.startswith(NOTICE)


def test_killing_it_kills_the_command():
    with listening() as process:
        process.kill()
        # The pipe ends when the command has.
        assert select.select([process.stdout], [], [], 10)[0]
        assert process.stdout.read() == b""


@contextlib.contextmanager
def launched(script, before=""):
    """`run` around a shell script, in which "$@" is the listener. A shell runs `before` ahead of it."""
    line = ["bash", "-c", f'{before}\nexec "$@"', "-", *RUN, "bash", "-c", script, "-", *python(LISTENER)[1:]]
    pipes = dict.fromkeys(["stdin", "stdout"], subprocess.PIPE)
    with subprocess.Popen(line, env=environment(), bufsize=0, start_new_session=True, **pipes) as process:
        try:
            assert said(process) == b"listening\n"
            yield process
        finally:
            process.kill()


def said(process, seconds=10):
    """Its next line, b"" once all that share its output have ended, or None."""
    return process.stdout.readline() if select.select([process.stdout], [], [], seconds)[0] else None


def assert_one_sigterm_and_a_wait(process, status=-signal.SIGTERM):
    assert said(process) == b"15\n"
    assert (said(process, 0.4), process.poll()) == (None, None)
    process.stdin.close()
    assert (process.wait(10), said(process)) == (status, b"")


# As torchrun: its worker has its own session, and it passes the signal on and waits.
LIKE_TORCHRUN = """
import os, signal, subprocess, sys
signal.signal(signal.SIGTERM, lambda *_: os.killpg(worker.pid, signal.SIGTERM))
worker = subprocess.Popen(sys.argv[1:], start_new_session=True)
worker.wait()
"""
LAUNCHERS = {
    "shell": '"$@"; echo',
    "two shells": """bash -c '"$@"; echo' - "$@"; echo""",
    "own group": 'set -m; "$@"; echo',
    "torchrun": f'"$1" -c {shlex.quote(LIKE_TORCHRUN)} "$@"; echo',
    "with a helper": 'sleep 30 & "$@"; echo',
}


@pytest.mark.parametrize("launcher", LAUNCHERS)
@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_sigterm_gets_through_a_launcher_once_and_the_trainer_is_waited_for(send, launcher):
    with launched(LAUNCHERS[launcher]) as process:
        send(process.pid, signal.SIGTERM)
        assert_one_sigterm_and_a_wait(process)


@pytest.mark.parametrize(
    "script",
    [
        """sleep 30 & trap 'kill $!; exit 3' TERM; "$@" <&0 & wait""",
        # What it tells is another launcher, which does not pass it on.
        """trap 'kill $!; wait; exit 3' TERM; bash -c '"$@"; echo' - "$@" <&0 & wait""",
    ],
)
def test_sigterm_is_not_repeated_after_a_launcher_that_passes_it_on(script):
    with launched(script) as process:
        process.terminate()
        assert_one_sigterm_and_a_wait(process, 3)


def test_later_signals_reach_a_trainer_whose_launcher_has_died():
    with launched(LAUNCHERS["shell"]) as process:
        for number in (signal.SIGTERM, signal.SIGTERM, signal.SIGUSR1):
            process.send_signal(number)
            assert said(process) == b"%d\n" % number
        process.kill()
        assert said(process) == b""


def test_sigterm_spares_the_log_of_the_shell_that_started_it():
    with launched(LAUNCHERS["shell"], before="exec > >(cat)") as process:
        process.terminate()
        assert_one_sigterm_and_a_wait(process)


@pytest.mark.parametrize(
    ("script", "status"), [('"$@" <&0 &', 0), ('setsid "$@" <&0 & wait', -signal.SIGTERM)]
)
def test_a_daemon_is_neither_signalled_nor_waited_for(script, status):
    with launched(script) as process:
        if status:
            process.terminate()
        assert process.wait(10) == status
        assert said(process, 0.2) is None


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        (["--", "no-such-command"], 127, "Cannot run no-such-command"),
        (["train.py"], 127, "Put `python` in front"),
        (["--", __file__], 126, "Permission denied"),
        (["--portable", "--"], 2, "no command"),
        (["--portabel", "--", "true"], 2, "--portabel"),
        (["--timeout", "soon", "--", "true"], 2, "'soon'"),
        (["--on-changed-model", "ignore", "--", "true"], 2, "not one of raise, warn"),
    ],
)
def test_a_wrong_command_line_is_named(words, status, message):
    done = run(*words)
    assert (done.returncode, done.stdout) == (status, b"")
    assert message in done.stderr.decode()
    assert NOTICE not in done.stderr


def test_a_process_without_the_trainer_imports_nothing_for_us(tmp_path):
    code = "import json, sys; print(json.dumps([sorted(sys.modules.keys() - {'sitecustomize'}), sys.path]))"
    alone = subprocess.run(python(code)[1:], env=environment(), capture_output=True)
    assert json.loads(run(*python(code)).stdout) == json.loads(alone.stdout)
    (tmp_path / "torch.py").write_text("raise SystemExit('The command itself imported torch.')")
    assert run("true", path=[tmp_path]).returncode == 0


def test_the_users_sitecustomize_runs_once_in_each_process(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import builtins\nbuiltins.runs = vars(builtins).get('runs', 0) + 1"
    )
    child = "import sitecustomize; print(runs, sitecustomize.__file__)"
    parent = f"{child}; import subprocess, sys; subprocess.run([sys.executable, '-c', {child!r}])"
    # Also under two of our commands.
    done = run("--", *RUN, *python(parent), path=[tmp_path])
    assert done.stdout.decode().splitlines() == [f"1 {tmp_path / 'sitecustomize.py'}"] * 2

    (tmp_path / "sitecustomize.py").write_text("import absent_module")
    assert run(*python("pass"), path=[tmp_path]).stderr.count(b"No module named 'absent_module'") == 2


def test_a_python_without_this_package_says_so_and_goes_on(tmp_path):
    # The hook outlives its module, whose place the user's takes.
    (tmp_path / "sitecustomize.py").touch()
    (tmp_path / "transformers").mkdir()
    (tmp_path / "transformers/__init__.py").touch()
    (tmp_path / "transformers/trainer_callback.py").write_text("class CallbackHandler: ...")
    code = "import sys; sys.modules['hf_safe_save'] = None; import transformers.trainer_callback; print('on')"
    done = run(*python(code), path=[tmp_path])
    assert (done.returncode, done.stdout) == (0, b"on\n")
    assert b"Install hf-safe-save in that environment" in done.stderr


def test_nothing_is_left_behind(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    assert run("sh", "-c", 'ls "$TMPDIR"', cwd=tmp_path).stdout.startswith(b"hf-safe-save-")
    assert list(tmp_path.iterdir()) == []


def test_flags_arrive_with_their_types_and_an_inner_command_adds_to_them():
    code = "from hf_safe_save.integrations.request import Request; print(Request.of_this_process().options)"
    outer = ["--no-guard-trainer", "--timeout", "5", "--subdir", "outer"]
    inner = ["--save-embedding-layers", "False", "--subdir=a 'b' $c"]
    options = {"guard_trainer": False, "timeout": 5.0, "subdir": "a 'b' $c", "save_embedding_layers": False}
    assert run(*outer, "--", *RUN, *inner, *python(code)).stdout.decode() == f"{options}\n"
