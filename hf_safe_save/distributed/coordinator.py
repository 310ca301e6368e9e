"""Runs a local step on every rank, and has the ranks agree on its outcome.

They agree through the c10d store and not through collectives: a wait there can end in an exception,
where NCCL's watchdog would abort the process, and it can last as long as the disk needs.
"""

from __future__ import annotations

import contextlib
import dataclasses
import json
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch.distributed as dist

from hf_safe_save.distributed import heartbeat
from hf_safe_save.distributed.store import Link, Round, default_link, waiting_turns
from hf_safe_save.errors import SafeSaveError, fail, failure
from hf_safe_save.findings import Code, Finding, Severity, error

T = TypeVar("T")

DEFAULT_TIMEOUT = 300.0
# How long a rank that failed in somebody else's code waits to see whether its peers can still agree.
PATIENCE_SECONDS = 2.0
_FAREWELL_SECONDS = 5.0


class Coordinator:
    """The ranks that take part in one save. `coordinate` gives one; `Coordinator()` is a rank on its own.

    Every rank that takes part calls the same methods in the same order. In `decide`, `agree` and
    `from_leader`, each one round through the store, what any rank raises becomes the same SafeSaveError on
    all, and they can go on together. So between two calls a rank must do nothing that can fail on it alone.
    """

    def __init__(self) -> None:
        # Ranks are global ones, so a rank on its own is the leader whatever its number.
        self.rank = self.leader = global_rank()
        self.size = 1
        # True once the ranks are out of step, after which they can agree on nothing.
        self.broken = False

    @property
    def leads(self) -> bool:
        return self.rank == self.leader

    @property
    def ranks(self) -> range:
        """Those that take part, in the order in which a verdict gets their results."""
        return range(self.leader, self.leader + self.size)

    def decide(self, step: Callable[[], object], verdict: Callable[[list[Any]], T]) -> T:
        """Every rank runs `step`; the leader passes all results to `verdict`; every rank gets its answer.

        The results and the answer travel as JSON, so tuples may arrive as lists.
        """
        try:
            with heartbeat.working():
                return verdict([step()])
        except SafeSaveError:
            raise
        except Exception as exception:
            raise failure(*findings_of(exception)) from exception

    def agree(self, step: Callable[[], T]) -> T:
        """Every rank runs `step` and keeps its own result, which may be anything."""
        results: list[T] = []
        self.decide(lambda: results.append(step()), lambda _: None)
        return results[0]

    def from_leader(self, step: Callable[[], T]) -> T:
        """The leader runs `step`, and every rank gets its result."""
        return self.decide(lambda: None, lambda _: step())

    def in_turn(self, takes_part: bool, step: Callable[[], object]) -> None:
        """Runs `step` on the leader, then on the others: they find it done if they share its file system."""

        def lead(taking_part: list[bool]) -> bool:
            if taking_part[0]:
                step()
            return any(taking_part[1:])

        if self.decide(lambda: takes_part, lead):
            self.agree(step if takes_part and not self.leads else lambda: None)

    def outside(self, code: Callable[[], T], patience: float = PATIENCE_SECONDS) -> T:
        """Runs code that cannot be a step, as it has collectives.

        Peers raise its failure from their next call.
        """
        try:
            return code()
        except Exception as cause:
            error = self.share_failure(cause, patience)
            raise error from (cause.__cause__ if error is cause else cause)

    def share_failure(self, exception: Exception, patience: float = PATIENCE_SECONDS) -> SafeSaveError:
        """Only a rank that failed outside a step calls this, and gets the error to raise.

        Its peers raise it from their next call. They may be stuck in a collective of somebody else's: if
        they do not come within `patience` seconds, the coordinator is broken.
        """
        return exception if isinstance(exception, SafeSaveError) else failure(*findings_of(exception))


@contextlib.contextmanager
def coordinate(
    purpose: str, timeout: float, advice: str, *, together: bool = True, link: Link | None = None
) -> Iterator[Coordinator]:
    """Every rank calls this with one `purpose`. Raises with `advice` if some are `timeout` seconds late.

    The ranks are those of the default process group, unless simulated ones each bring their `link`.
    Unless `together`, this rank goes on alone, and ranks that wait for it elsewhere see that it is busy.
    """
    with contextlib.ExitStack() as stack:
        coordinator = Coordinator()
        try:
            if link or is_distributed():
                link = link or default_link()
                stack.enter_context(heartbeat.beating(link, timeout))
                if together:
                    name = heartbeat.roll_call(link, purpose, timeout, advice)
                    coordinator = _StoreCoordinator(link, name, timeout)
                    stack.push(coordinator.leave)
        except SafeSaveError:
            raise
        except RuntimeError as lost:
            if together:
                raise _store_is_gone(lost, advice) from lost
        yield coordinator


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def global_rank() -> int:
    return dist.get_rank() if is_distributed() else 0


def checked_timeout(timeout: object) -> float:
    """The user's `timeout` argument in seconds, or the default for None."""
    if timeout is None:
        return DEFAULT_TIMEOUT
    if isinstance(timeout, bool) or not isinstance(timeout, (int, float)) or not timeout > 0:
        raise fail(Code.BAD_ARGUMENT, f"timeout must be a number of seconds above zero, not {timeout!r}.")
    return float(timeout)


def findings_of(exception: BaseException) -> list[Finding]:
    """Any exception as findings, the form in which it passes to other ranks."""
    if isinstance(exception, SafeSaveError) and exception.findings:
        return list(exception.findings)
    text = " ".join(f"{type(exception).__name__}: {exception}".split())
    if isinstance(exception, OSError):
        advice = "Check the folder's permissions and free space. What was saved before is untouched."
        return [error(Code.WRITE_FAILED, f"{text}. {advice}")]
    return [error(Code.STEP_FAILED, text)]


def announce_solo_save(exception: Exception | None = None) -> None:
    """Each rank calls this when it has finished, alone, a save to which a state dict was passed.

    `accelerator.get_state_dict` gives rank 0 everything and the others nothing, so rank 0 saves alone. The
    others cannot tell that from a save that needs them, so it publishes a count of such saves, and errors.
    """
    if not is_distributed():
        return
    link = default_link()
    link.solo_saves += 1
    if link.rank == 0:
        if exception:
            link.store.set(f"solo/{link.attempt}/{link.solo_saves}", _failed(findings_of(exception)))
        link.store.set(f"solo/{link.attempt}", str(link.solo_saves))


def await_solo_save(purpose: str, timeout: float, advice: str) -> bool:
    """A rank that was passed no tensors calls this. True once rank 0 has saved alone; raises if that failed.

    False once rank 0 waits in `coordinate(purpose)`, where this rank must then join it.
    """
    if global_rank() == 0:
        return False
    link = default_link()
    listener, listened = heartbeat.Listener(link, "working", timeout), 0.0
    calls = link.counts(heartbeat.calling(purpose), [0])
    for waited in waiting_turns():
        # In this order: rank 0 may announce its save, and then call the roll for its next.
        is_called = link.counts(heartbeat.calling(purpose), [0]) != calls
        if _follow_attempt(link) and int(link.peek(f"solo/{link.attempt}") or 0) > link.solo_saves:
            break
        if is_called:
            return False
        if waited - listened >= heartbeat.beat_interval(timeout):
            listened = waited
            if listener.silent([0]):
                raise heartbeat.missing_ranks([0], timeout, advice)
    link.solo_saves += 1
    if outcome := link.peek(f"solo/{link.attempt}/{link.solo_saves}"):
        raise failure(*_findings_in(json.loads(outcome)))
    return True


def _follow_attempt(link: Link) -> bool:
    """False while rank 0's count is from before a restart, as an earlier process of this rank saw it."""
    attempt, seen = link.store.add("attempt", 0), f"solo/seen/{link.rank}"
    if attempt != link.attempt and attempt > link.store.add(seen, 0):
        link.attempt = attempt
        link.store.set(seen, str(attempt))
    return attempt == link.attempt


class _StoreCoordinator(Coordinator):
    """Several ranks. A message or an outcome is a JSON object with a "value", or else with "findings"."""

    def __init__(self, link: Link, name: str, timeout: float) -> None:
        self.rank, self.leader, self.size, self.broken = link.rank, 0, link.size, False
        self._link, self._store, self._name, self._timeout = link, link.store, name, timeout
        self._rounds = 0
        self._agreed_error: SafeSaveError | None = None

    def decide(self, step: Callable[[], object], verdict: Callable[[list[Any]], T]) -> T:
        message, cause = _attempt(step)
        answer: T = self._exchange(message, cause, verdict, None)
        return answer

    def share_failure(self, exception: Exception, patience: float = PATIENCE_SECONDS) -> SafeSaveError:
        if isinstance(exception, SafeSaveError) and (exception is self._agreed_error or self.broken):
            return exception
        try:
            self._exchange(_failed(findings_of(exception)), exception, lambda _: None, patience)
        except SafeSaveError as agreed:
            return agreed
        raise AssertionError("a shared failure always ends in an error")

    def leave(self, kind: object, exception: BaseException | None, traceback: object) -> None:
        """Tells waiting ranks of an exception that they do not know. The last to leave clears the keys."""
        left = f"{self._name}/left"
        with contextlib.suppress(RuntimeError):
            if exception is not None and exception is not self._agreed_error and not self.broken:
                self.broken = True
                outcome = _failed(findings_of(exception), self.rank, broken=True)
                # Interrupted within a round, this rank may have been counted in it.
                if not json.loads(self._round(1).cut_short(outcome)).get("broken"):
                    self._round(2).cut_short(outcome)
            if self._store.add(left, 1) == self.size:
                for last in (self._round(0), self._round(1)):
                    last.forget_messages()
                    last.forget_outcome()
                self._store.delete_key(left)
            # The store may live in this process: let the others read the outcome before it can end.
            for waited in waiting_turns() if self.leads else ():
                if not self._store.check([left]) or waited > (0.5 if self.broken else _FAREWELL_SECONDS):
                    break

    def _round(self, ahead: int) -> Round:
        """Counted from the last one whose outcome this rank has read. The roll call is the first."""
        return Round(self._link, f"{self._name}/{self._rounds + ahead}")

    def _exchange(
        self,
        message: str,
        cause: Exception | None,
        verdict: Callable[[list[Any]], Any],
        patience: float | None,
    ) -> Any:
        if self.broken and self._agreed_error is not None:
            raise self._agreed_error from cause
        current, interval = self._round(1), heartbeat.beat_interval(self._timeout)
        watch = self._watch(current, message, patience)
        try:
            current.post(message)
            if self.leads and (messages := current.collect(interval, watch)) is not None:
                judged, verdict_cause = _judge([json.loads(text) for text in messages], verdict)
                outcome, cause = current.settle(judged), cause or verdict_cause
                current.forget_messages()
                # Whoever has answered this round has read the last one's outcome.
                self._round(0).forget_outcome()
            else:
                outcome = current.outcome(interval, watch)
        except RuntimeError as lost:
            self.broken, self._agreed_error = True, _store_is_gone(lost)
            raise self._agreed_error from (cause or lost)
        self._rounds += 1
        fields = json.loads(outcome)
        if "findings" in fields:
            self.broken = fields["broken"]
            self._agreed_error = failure(*_findings_in(fields))
            raise self._agreed_error from cause
        return fields["value"]

    def _watch(self, current: Round, own_message: str, patience: float | None) -> Callable[[], None]:
        """What this rank does now and then while it waits. The first to give up says why, for all."""
        alive = heartbeat.Listener(self._link, "alive", self._timeout)
        # A peer that is in a step of ours, such as keeping refused weights, will come.
        workers = heartbeat.Listener(self._link, "working", patience or self._timeout)

        def watch() -> None:
            awaited = current.absent() if self.leads else [self.leader]
            if patience is not None and awaited and workers.silent(awaited) == awaited:
                current.cut_short(_failed(_findings_in(json.loads(own_message)), self.rank, broken=True))
            elif silent := alive.silent(awaited):
                advice = f"No sign of life for {self._timeout:g} s in the middle of a save. See their logs."
                current.cut_short(_failed([error(Code.RANKS_MISSING, advice)], *silent, broken=True))

        return watch


def _attempt(step: Callable[[], object], *blamed: int) -> tuple[str, Exception | None]:
    """The message for what `step` gives or raises, and the exception."""
    try:
        with heartbeat.working():
            return json.dumps({"value": step()}), None
    except Exception as exception:
        return _failed(findings_of(exception), *blamed), exception


def _judge(
    messages: list[dict[str, Any]], verdict: Callable[[list[Any]], object]
) -> tuple[str, Exception | None]:
    """The outcome: the ranks' findings, each with the ranks that had it, or else that of `verdict`."""
    ranks_of: dict[Finding, list[int]] = {}
    for rank, message in enumerate(messages):
        for finding in _findings_in(message):
            ranks_of.setdefault(finding, []).append(rank)
    if ranks_of:
        return _failed([_on(finding, *ranks) for finding, ranks in ranks_of.items()]), None
    return _attempt(lambda: verdict([message["value"] for message in messages]), 0)


def _failed(findings: list[Finding], *blamed: int, broken: bool = False) -> str:
    """The message or outcome for a failure. A `broken` one leaves the ranks out of step."""
    return json.dumps({"broken": broken, "findings": [_on(f, *blamed).to_dict() for f in findings]})


def _findings_in(message: dict[str, Any]) -> list[Finding]:
    return [Finding.from_dict(fields) for fields in message.get("findings", ())]


def _on(finding: Finding, *ranks: int) -> Finding:
    return finding if finding.ranks else dataclasses.replace(finding, ranks=ranks)


def _store_is_gone(cause: Exception, advice: str = "") -> SafeSaveError:
    reason = str(cause).partition("\n")[0]
    message = f"The process that links the ranks has ended ({reason}). {advice}".strip()
    return failure(Finding(Code.RANKS_MISSING, Severity.ERROR, message, ranks=(0,)))
