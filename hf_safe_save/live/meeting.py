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

import torch.distributed as dist

from hf_safe_save.errors import SafeSaveError, failure
from hf_safe_save.findings import Code, Finding, Severity, error, name_ranks
from hf_safe_save.live import pulse

T = TypeVar("T")

# For each rank, how many of the notes in gathered_elsewhere.py it is past.
NOTES_READ = "notes/count"
_FAREWELL_SECONDS = 5.0


def findings_of(exception: BaseException) -> list[Finding]:
    if isinstance(exception, SafeSaveError) and exception.findings:
        return list(exception.findings)
    if isinstance(exception, OSError):
        advice = "Check the folder's permissions and free space. What was saved before is untouched."
        return [error(Code.WRITE_FAILED, f"{type(exception).__name__}: {exception}. {advice}")]
    return [error(Code.STEP_FAILED, f"{type(exception).__name__}: {exception}")]


class Meeting:
    """The ranks that take part in one save. This base class is a rank on its own."""

    size = 1
    # True once the ranks are out of step, after which they can agree on nothing.
    broken = False

    def __init__(self) -> None:
        self.rank = pulse.global_rank()
        self.leader = self.rank

    @property
    def leads(self) -> bool:
        return self.rank == self.leader

    def decide(self, step: Callable[[], Any], verdict: Callable[[list[Any]], T]) -> T:
        """Every rank runs `step`; the leader passes all results to `verdict`; every rank gets its answer.

        Both are JSON. If either raises anywhere, every rank raises the same SafeSaveError.
        """
        try:
            with pulse.working():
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


class _StoreMeeting(Meeting):
    def __init__(self, store: Any, name: str, timeout: float) -> None:
        self.rank, self.size, self.leader = dist.get_rank(), dist.get_world_size(), 0
        self._store, self._name, self._timeout = store, name, timeout
        self._round = 0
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
        with contextlib.suppress(RuntimeError):
            if exception is not None and exception is not self._agreed_error:
                self._break([_on(finding, self.rank) for finding in findings_of(exception)])
            self._store.add(f"{self._name}/left", 1)
            # The store may live in this process: let the others read the outcome before it can end.
            for waited in pulse.waiting_turns() if self.leads else ():
                limit = 0.5 if self.broken else _FAREWELL_SECONDS
                if self._store.add(f"{self._name}/left", 0) == self.size or waited > limit:
                    break

    def _exchange(
        self,
        message: str,
        cause: Exception | None,
        verdict: Callable[[list[Any]], Any],
        patience: float | None,
    ) -> Any:
        self._round += 1
        key = f"{self._name}/{self._round}"
        try:
            if self.leads:
                results = [message, *self._collect(key, message, patience)]
                outcome, verdict_cause = _judge([json.loads(result) for result in results], verdict)
                cause = cause or verdict_cause
                self._store.set(f"{key}/outcome", outcome)
            else:
                self._store.set(f"{key}/{self.rank}", message)
                self._wait({0: f"{key}/outcome"}, message, patience)
                outcome = self._store.get(f"{key}/outcome")
        except SafeSaveError as lost:
            self._agreed_error = lost
            raise lost from cause
        except RuntimeError as lost:
            self.broken = True
            raise _store_is_gone(lost) from (cause or lost)
        fields = json.loads(outcome)
        if "findings" in fields:
            self._agreed_error = failure(*map(Finding.from_dict, fields["findings"]))
            raise self._agreed_error from cause
        return fields["value"]

    def _collect(self, key: str, own_message: str, patience: float | None) -> list[Any]:
        keys = {rank: f"{key}/{rank}" for rank in range(1, self.size)}
        self._wait(keys, own_message, patience)
        messages = [self._store.get(name) for name in keys.values()]
        # Whoever has answered this round has read the last one's outcome.
        for name in (*keys.values(), f"{self._name}/{self._round - 1}/outcome"):
            self._store.delete_key(name)
        return messages

    def _wait(self, keys: dict[int, str], own_message: str, patience: float | None) -> None:
        listener = pulse.Listener(self._store, "alive", self._timeout)
        # A peer that is in a step of ours, such as keeping refused weights, will come.
        workers = pulse.Listener(self._store, "working", patience or self._timeout)
        for _ in pulse.waiting_turns():
            # In this order: a rank may answer, and then leave for what all will find in that answer.
            is_broken = self._store.check([f"{self._name}/broken"])
            if self._store.check(list(keys.values())):
                return
            if is_broken:
                raise self._break([])
            if patience is not None and workers.is_due() and workers.silent(keys) == list(keys):
                own = map(Finding.from_dict, json.loads(own_message)["findings"])
                raise self._break([_on(finding, self.rank) for finding in own])
            if listener.is_due():
                silent = listener.silent(rank for rank, name in keys.items() if not self._store.check([name]))
                if silent:
                    advice = (
                        f"No sign of life for {self._timeout:g} s in the middle of a save. See their logs."
                    )
                    raise self._break(
                        [Finding(Code.RANKS_MISSING, Severity.ERROR, advice, ranks=tuple(silent))]
                    )

    def _break(self, findings: list[Finding]) -> SafeSaveError:
        """The first rank to give up says why, for all."""
        self.broken = True
        text = json.dumps([finding.to_dict() for finding in findings])
        first = self._store.compare_set(f"{self._name}/broken", "", text)
        return failure(*map(Finding.from_dict, json.loads(first)))


@contextlib.contextmanager
def meet(purpose: str, timeout: float, advice: str, *, together: bool = True) -> Iterator[Meeting]:
    """Called by every rank. Raises, with `advice`, if some have not come within `timeout` seconds."""
    if not (together and pulse.is_distributed()):
        yield Meeting()
        return
    with pulse.beating(timeout):
        store = pulse.open_store()
        try:
            name = _roll_call(store, purpose, timeout, advice)
        except SafeSaveError:
            raise
        except RuntimeError as lost:
            raise _store_is_gone(lost, advice) from lost
        # Notes that rank 0 left before this meeting were not meant for any later save.
        store.set(f"{NOTES_READ}/{dist.get_rank()}", str(store.add(f"{NOTES_READ}/0", 0)))
        meeting = _StoreMeeting(store, name, timeout)
        try:
            yield meeting
        except BaseException as exception:
            meeting.leave(exception)
            raise
        meeting.leave(None)


def leader_has_come(store: Any, purpose: str) -> bool:
    return bool(store.check([f"{purpose}/{store.add(f'{purpose}/next', 0)}/here/0"]))


def _roll_call(store: Any, purpose: str, timeout: float, advice: str) -> str:
    # The number comes from the store, so a call that only some ranks made leaves none out of step.
    number = store.add(f"{purpose}/next", 0)
    name, size = f"{purpose}/{number}", dist.get_world_size()

    def close(missing: list[int]) -> None:
        store.compare_set(f"{purpose}/next", str(number), str(number + 1))
        store.compare_set(f"{name}/missing", "", json.dumps(missing))

    store.set(f"{name}/here/{dist.get_rank()}", "1")
    if store.add(f"{name}/count", 1) == size:
        close([])
    # A rank that is still writing another save is on its way.
    listener = pulse.Listener(store, "working", timeout)
    for _ in pulse.waiting_turns():
        if store.check([f"{name}/missing"]):
            break
        if listener.is_due():
            absent = [rank for rank in range(size) if not store.check([f"{name}/here/{rank}"])]
            if absent and listener.silent(absent) == absent:
                close(absent)
    if missing := json.loads(store.get(f"{name}/missing")):
        raise missing_ranks(missing, timeout, advice)
    store.delete_key(f"{name}/here/{dist.get_rank()}")
    return name


def missing_ranks(missing: list[int], timeout: float, advice: str) -> SafeSaveError:
    message = f"Waited {timeout:g} s for {name_ranks(missing)}, and wrote nothing. {advice}"
    return failure(Finding(Code.RANKS_MISSING, Severity.ERROR, message, ranks=tuple(missing)))


def _attempt(step: Callable[[], Any], *, rank: int | None = None) -> tuple[str, Exception | None]:
    try:
        with pulse.working():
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
