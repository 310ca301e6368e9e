"""Runs a command as a child, such that whoever started us can treat our process as the command's.

The child shares our process group, and so the terminal. A signal for the whole group or job, such as Ctrl-C
or a scheduler's SIGTERM, therefore reaches it by itself, and a second one would cut its shutdown short. Only
a signal for our process alone is passed on. A witness in the same group tells the two apart, and also kills
the command if we are killed.

Many launchers die of SIGTERM and leave their trainer running. On Linux such orphans become our children. They
then take the command's place: they get the signal, and we wait for them.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import re
import select
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

# Those that cannot be caught, that stop or continue a process, or that are about our own process.
_NOT_PASSED_ON = "KILL STOP TSTP TTIN TTOU CONT CHLD PIPE XFSZ SEGV BUS FPE ILL"
# A scheduler signals a job's processes one after another.
_SECONDS_TO_REACH_ALL = 0.05
_PR_SET_CHILD_SUBREAPER = 36
# It inherits blocked signals, so any that it is sent stay pending until it is asked for them.
# Each line names the signal that is asked for, and then the processes to kill if we are killed.
_WITNESS = """
import os, signal, sys
victims = [int(sys.argv[1])]
try:
    for line in sys.stdin:
        asked, *victims = map(int, line.split())
        is_pending = asked in signal.sigpending() and signal.sigwait([asked])
        os.write(1, b"y" if is_pending else b"n")
finally:
    for victim in victims:
        try:
            os.kill(victim, signal.SIGKILL)
        except OSError:
            pass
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
        if sys.platform == "linux":
            prctl = ctypes.CDLL(None).prctl
            prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1))
            stack.callback(prctl, _PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(0))
        # A shell that started us by `exec` has left us its own, such as a `tee` for the job's log.
        bystanders = _children(os.getpid())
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

        # Python writes each signal's number into this pipe, so that they are dealt with one at a time.
        arrivals, wakeup = os.pipe()
        stack.callback(os.close, arrivals)
        stack.callback(os.close, wakeup)
        os.set_blocking(wakeup, False)
        stack.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(wakeup))
        for number in {*passed_on, signal.SIGCHLD}:
            stack.callback(signal.signal, number, signal.signal(number, lambda *_: None) or signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask - {signal.SIGCHLD})
        return _Job(child, witness, bystanders).follow(arrivals)


class _Job:
    """The processes that we signal and wait for: the command, and after SIGTERM what it leaves running."""

    def __init__(self, command: int, witness: subprocess.Popen[bytes], bystanders: set[int]) -> None:
        self._command = command
        self._witness = witness
        self._bystanders = {*bystanders, witness.pid}
        self._running = {command}
        self._status = 0
        self._is_terminating = False
        self._group_had_sigterm = False
        # For each running process that had SIGTERM, its children that had a handler for it then.
        self._listeners: dict[int, set[int]] = {}
        # Orphans whose launcher is taken to have passed SIGTERM on.
        self._told: set[int] = set()

    def follow(self, arrivals: int) -> int:
        """Until all have ended. Gives the command's status."""
        while True:
            self._reap()
            # A SIGTERM for the whole job may end the command before we have heard of it.
            patience = _SECONDS_TO_REACH_ALL if self._status == -signal.SIGTERM else 0
            if not select.select([arrivals], [], [], None if self._running else patience)[0]:
                return self._status
            if (number := os.read(arrivals, 1)[0]) != signal.SIGCHLD:
                self._pass_on(number)

    def _pass_on(self, number: int) -> None:
        time.sleep(_SECONDS_TO_REACH_ALL)
        group_had_it = self._ask_witness(number)
        if number == signal.SIGTERM:
            self._is_terminating = True
            self._group_had_sigterm |= group_had_it
        for process in self._running:
            self._send(process, number, group_had_it)

    def _send(self, process: int, number: int, group_had_it: bool) -> None:
        if number == signal.SIGTERM:
            self._listeners[process] = set(filter(_handles_sigterm, _children(process)))
        with contextlib.suppress(OSError):
            if not group_had_it or os.getpgid(process) != os.getpgrp():
                os.kill(process, number)

    def _reap(self) -> None:
        with contextlib.suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                process, status = ended[0], os.waitstatus_to_exitcode(ended[1])
                if process == self._command:
                    self._status = status
                self._running.discard(process)
                listeners = self._listeners.pop(process, set())
                # It handled the signal, as a script with `trap 'kill $!' TERM` does, so they may have had it.
                # Its other children would have died of it.
                if status >= 0:
                    self._told |= listeners
        # While the command runs, ending its processes is up to it.
        if self._is_terminating and self._command not in self._running:
            self._adopt_orphans()

    def _adopt_orphans(self) -> None:
        # A launcher that has only just ended must be reaped first, to learn whether it told its listeners.
        known = self._running.union(self._bystanders, *self._listeners.values())
        for orphan in _children(os.getpid()) - known:
            # One that has left the command's session is a daemon, and means to outlive it.
            if os.getsid(orphan) in (os.getsid(0), self._command):
                self._running.add(orphan)
                if orphan not in self._told:
                    self._send(orphan, signal.SIGTERM, self._group_had_sigterm)
        self._ask_witness(0)

    def _ask_witness(self, number: int) -> bool:
        """Whether it was sent that signal. It also learns which processes are running."""
        assert self._witness.stdin is not None and self._witness.stdout is not None
        try:
            self._witness.stdin.write(" ".join(map(str, [number, *self._running])).encode() + b"\n")
            return self._witness.stdout.read(1) == b"y"
        except OSError:
            return False


def _children(process: int) -> set[int]:
    """Empty except on Linux."""
    children: set[int] = set()
    with contextlib.suppress(OSError):
        for thread in os.listdir(f"/proc/{process}/task"):
            children.update(map(int, _about(process, f"task/{thread}/children").split()))
    return children


def _handles_sigterm(process: int) -> bool:
    caught = re.search(rb"^SigCgt:\s*(\w+)", _about(process, "status"), re.M)
    return caught is not None and bool(int(caught[1], 16) & 1 << (signal.SIGTERM - 1))


def _about(process: int, name: str) -> bytes:
    """Empty if it has ended."""
    try:
        return Path(f"/proc/{process}/{name}").read_bytes()
    except OSError:
        return b""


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
