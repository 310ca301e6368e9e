"""Run a local step on every rank, then agree on the outcome.

Ranks meet through the c10d store and not through collectives: a wait there can end in an exception,
where NCCL's watchdog would abort the process, and it can last as long as the disk needs.
"""

from __future__ import annotations

import contextlib
import dataclasses
import json
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from hf_safe_save.distributed import heartbeat
from hf_safe_save.distributed.roll_call import roll_call
from hf_safe_save.distributed.store import Link, Round, default_link, waiting_turns
from hf_safe_save.errors import SafeSaveError, failure
from hf_safe_save.findings import Code, Finding, Severity, error

T = TypeVar("T")

_FAREWELL_SECONDS = 5.0


def findings_of(exception: BaseException) -> list[Finding]:
    if isinstance(exception, SafeSaveError) and exception.findings:
        return list(exception.findings)
    text = " ".join(f"{type(exception).__name__}: {exception}".split())
    if isinstance(exception, OSError):
        advice = "Check the folder's permissions and free space. What was saved before is untouched."
        return [error(Code.WRITE_FAILED, f"{text}. {advice}")]
    return [error(Code.STEP_FAILED, text)]


class Coordinator:
    """The ranks that take part in one save. This base class is a rank on its own."""

    size = 1
    # True once the ranks are out of step, after which they can agree on nothing.
    broken = False
    # How many times the ranks have agreed on something through the store.
    rounds = 0

    def __init__(self) -> None:
        self.rank = heartbeat.global_rank()
        self.leader = self.rank

    @property
    def leads(self) -> bool:
        return self.rank == self.leader

    def decide(self, step: Callable[[], Any], verdict: Callable[[list[Any]], T]) -> T:
        """Every rank runs `step`; the leader passes all results to `verdict`; every rank gets its answer.

        Both are JSON. If either raises anywhere, every rank raises the same SafeSaveError.
        """
        try:
            with heartbeat.working():
                return verdict([step()])
        except SafeSaveError:
            raise
        except Exception as exception:
            raise failure(*findings_of(exception)) from exception

    def agree(self, step: Callable[[], T]) -> T:
        """Every rank runs `step` and keeps its own result, or every rank raises."""
        results: list[T] = []
        self.decide(lambda: results.append(step()), lambda _: None)
        return results[0]

    def from_leader(self, step: Callable[[], T]) -> T:
        return self.decide(lambda: None, lambda _: step())

    def in_turn(self, takes_part: bool, step: Callable[[], object]) -> None:
        """The leader first, then the others: they find the work done if they share its file system."""
        if self.decide(lambda: takes_part, lambda taking_part: _lead(taking_part, step)):
            self.agree(step if takes_part and not self.leads else lambda: None)

    def report(self, exception: Exception, patience: float) -> SafeSaveError:
        """For a rank that failed in somebody else's code, where its peers may be stuck in a collective.

        It counts as the step that they agree on next. If they do not come in time, the meeting is broken.
        """
        return exception if isinstance(exception, SafeSaveError) else failure(*findings_of(exception))


def _lead(taking_part: list[bool], step: Callable[[], object]) -> bool:
    if taking_part[0]:
        step()
    return any(taking_part[1:])


class _StoreCoordinator(Coordinator):
    def __init__(self, link: Link, name: str, timeout: float) -> None:
        self.rank, self.size, self.leader = link.rank, link.size, 0
        self._link, self._store, self._name, self._timeout = link, link.store, name, timeout
        self._agreed_error: SafeSaveError | None = None

    def decide(self, step: Callable[[], Any], verdict: Callable[[list[Any]], T]) -> T:
        message, cause = _attempt(step)
        answer: T = self._exchange(message, cause, verdict, None)
        return answer

    def report(self, exception: Exception, patience: float) -> SafeSaveError:
        if isinstance(exception, SafeSaveError) and (exception is self._agreed_error or self.broken):
            return exception
        message = json.dumps({"findings": [finding.to_dict() for finding in findings_of(exception)]})
        try:
            self._exchange(message, exception, lambda _: None, patience)
        except SafeSaveError as agreed:
            return agreed
        raise AssertionError("a reported failure always ends in an error")

    def leave(self, exception: BaseException | None) -> None:
        left = f"{self._name}/left"
        with contextlib.suppress(RuntimeError):
            if exception is not None and exception is not self._agreed_error and not self.broken:
                self.broken = True
                outcome = _break([_on(finding, self.rank) for finding in findings_of(exception)])
                # Interrupted within a round, this rank may have been counted in it.
                if "broken" not in json.loads(self._round(1).cut_short(outcome)):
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
        return Round(self._link, f"{self._name}/{self.rounds + ahead}")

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
        self.rounds += 1
        fields = json.loads(outcome)
        if "findings" in fields:
            self.broken = "broken" in fields
            self._agreed_error = failure(*map(Finding.from_dict, fields["findings"]))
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
                own = map(Finding.from_dict, json.loads(own_message)["findings"])
                current.cut_short(_break([_on(finding, self.rank) for finding in own]))
            elif silent := tuple(alive.silent(awaited)):
                advice = f"No sign of life for {self._timeout:g} s in the middle of a save. See their logs."
                current.cut_short(_break([Finding(Code.RANKS_MISSING, Severity.ERROR, advice, ranks=silent)]))

        return watch


@contextlib.contextmanager
def coordinate(
    purpose: str, timeout: float, advice: str, *, together: bool = True, link: Link | None = None
) -> Iterator[Coordinator]:
    """Called by every rank. Raises, with `advice`, if some have not come within `timeout` seconds.

    The ranks are those of the default process group, unless simulated ones each bring their `link`.
    """
    if link is None and not (together and heartbeat.is_distributed()):
        yield Coordinator()
        return
    with contextlib.ExitStack() as stack:
        try:
            link = link or default_link()
            stack.enter_context(heartbeat.beating(timeout, link))
            coordinator = _StoreCoordinator(link, roll_call(link, purpose, timeout, advice), timeout)
        except SafeSaveError:
            raise
        except RuntimeError as lost:
            raise _store_is_gone(lost, advice) from lost
        try:
            yield coordinator
        except BaseException as exception:
            coordinator.leave(exception)
            raise
        coordinator.leave(None)


def _break(findings: list[Finding]) -> str:
    """The outcome of a round that leaves the ranks out of step."""
    return json.dumps({"broken": True, "findings": [finding.to_dict() for finding in findings]})


def _attempt(step: Callable[[], Any], *, rank: int | None = None) -> tuple[str, Exception | None]:
    try:
        with heartbeat.working():
            return json.dumps({"value": step()}), None
    except Exception as exception:
        findings = [finding if rank is None else _on(finding, rank) for finding in findings_of(exception)]
        return json.dumps({"findings": [finding.to_dict() for finding in findings]}), exception


def _judge(
    results: list[dict[str, Any]], verdict: Callable[[list[Any]], Any]
) -> tuple[str, Exception | None]:
    ranks_of: dict[Finding, list[int]] = {}
    for rank, result in enumerate(results):
        for fields in result.get("findings", ()):
            ranks_of.setdefault(Finding.from_dict(fields), []).append(rank)
    if ranks_of:
        return json.dumps({"findings": [_on(f, *ranks).to_dict() for f, ranks in ranks_of.items()]}), None
    return _attempt(lambda: verdict([result["value"] for result in results]), rank=0)


def _on(finding: Finding, *ranks: int) -> Finding:
    return finding if finding.ranks else dataclasses.replace(finding, ranks=ranks)


def _store_is_gone(cause: Exception, advice: str = "") -> SafeSaveError:
    reason = str(cause).partition("\n")[0]
    message = f"The process that links the ranks has ended ({reason}). {advice}".strip()
    return failure(Finding(Code.RANKS_MISSING, Severity.ERROR, message, ranks=(0,)))
