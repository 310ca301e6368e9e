"""Runs a command as a child, such that whoever started us can treat our process as the command's.

The child shares our process group, and so the terminal. A signal for the whole group or job, such as Ctrl-C
or a scheduler's SIGTERM, therefore reaches it by itself, and a second one would cut its shutdown short. Only
a signal for our process alone is passed on. A witness in the same group tells the two apart, and also kills
the command if we are killed.
"""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from types import FrameType

# Those that cannot be caught, that stop or continue a process, or that are about our own process.
_NOT_PASSED_ON = "KILL STOP TSTP TTIN TTOU CONT CHLD PIPE XFSZ SEGV BUS FPE ILL"
# A scheduler signals a job's processes one after another.
_SECONDS_TO_REACH_ALL = 0.05
# It inherits blocked signals, so any that it is sent stay pending until it is asked for them.
_WITNESS = """
import os, signal, sys
try:
    while asked := os.read(0, 1):
        is_pending = asked[0] in signal.sigpending() and signal.sigwait([asked[0]])
        os.write(1, b"y" if is_pending else b"n")
finally:
    os.kill(int(sys.argv[1]), signal.SIGKILL)
"""


def supervise(command: Sequence[str], environment: Mapping[str, str]) -> int:
    """Gives the exit status, or the negative of the signal that ended the command."""
    if sys.platform == "win32" or threading.current_thread() is not threading.main_thread():
        with subprocess.Popen(command, env=environment) as process:
            while process.returncode is None:
                # The console sends Ctrl-C to the command too.
                with contextlib.suppress(KeyboardInterrupt):
                    process.wait()
        return process.returncode

    passed_on = signal.valid_signals() - {getattr(signal, f"SIG{name}") for name in _NOT_PASSED_ON.split()}
    with contextlib.ExitStack() as stack:
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, passed_on)
        stack.callback(signal.pthread_sigmask, signal.SIG_SETMASK, mask)
        # If it were ignored, the system would discard the command's exit status.
        stack.callback(signal.signal, signal.SIGCHLD, signal.signal(signal.SIGCHLD, signal.SIG_DFL))
        # Python ignores these two for itself.
        defaults = [signal.SIGPIPE, signal.SIGXFSZ]
        child = os.posix_spawnp(command[0], list(command), environment, setsigmask=mask, setsigdef=defaults)
        witness = subprocess.Popen(
            [sys.executable, "-I", "-S", "-c", _WITNESS, str(child)],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        )
        stack.enter_context(witness)
        stack.callback(witness.kill)

        def pass_on(number: int, frame: FrameType | None) -> None:
            # One question at a time.
            before = signal.pthread_sigmask(signal.SIG_BLOCK, passed_on)
            with contextlib.suppress(ProcessLookupError):
                if not _was_sent(witness, number) or os.getpgid(child) != os.getpgrp():
                    os.kill(child, number)
            signal.pthread_sigmask(signal.SIG_SETMASK, before)

        for number in passed_on:
            stack.callback(signal.signal, number, signal.signal(number, pass_on) or signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def _was_sent(witness: subprocess.Popen[bytes], number: int) -> bool:
    assert witness.stdin is not None and witness.stdout is not None
    time.sleep(_SECONDS_TO_REACH_ALL)
    try:
        witness.stdin.write(bytes([number]))
        return witness.stdout.read(1) == b"y"
    except OSError:
        return False


def end_like(status: int) -> int:
    """Dies of the signal that ended the command, if one did. Otherwise gives the status to exit with."""
    if status >= 0 or sys.platform == "win32":
        return status
    import resource

    # Our core would replace the command's.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if status != -signal.SIGKILL:
        signal.signal(-status, signal.SIG_DFL)
    signal.raise_signal(-status)
    # The first process of a container is immune.
    return 128 - status
