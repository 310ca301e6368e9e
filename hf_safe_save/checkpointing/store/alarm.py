"""Tells all ranks, after the same step, that SIGTERM or the clock asks for a checkpoint."""

from __future__ import annotations

import contextlib
import time
import uuid
from collections.abc import Callable
from typing import Literal

from hf_safe_save.checkpointing.store.settings import Settings
from hf_safe_save.checkpointing.store.sigterm import Sigterm
from hf_safe_save.distributed.appointment import Appointment
from hf_safe_save.distributed.coordinator import Coordinator
from hf_safe_save.distributed.store import default_link

# In the order in which they overrule each other. "signal": the script has a handler of its own, which decides
# what follows the checkpoint. "stop": the loop ends, and the script goes on. "end": the process ends.
Reason = Literal["clock", "signal", "stop", "end"]
_REASONS: tuple[Reason, ...] = ("clock", "signal", "stop", "end")


class Alarm:
    """Every rank makes one when training begins, calls `due` between each two steps, and then `close`."""

    def __init__(
        self, settings: Settings, coordinator: Coordinator, stops: Callable[[], bool] | None = None
    ) -> None:
        """`stops` is for a loop that handles SIGTERM itself, and says whether it has come to this rank."""
        self._settings, self._stops, self._leads = settings, stops, coordinator.leads
        # An unattended run saves on SIGTERM, and ends by it unless the script has other plans.
        self.sigterm = Sigterm(self._on_signal, saves=settings.saves_on_sigterm, overrules=stops is not None)
        self._since, self._is_answered = time.monotonic(), False
        self.is_set = coordinator.decide(
            lambda: self.sigterm.saves or stops is not None or settings.save_minutes is not None, any
        )
        self._appointment = None
        if self.is_set and coordinator.size > 1:
            key = coordinator.from_leader(lambda: f"alarm/{uuid.uuid4().hex}")
            self._appointment = coordinator.agree(lambda: Appointment(default_link(), key))
        self.sigterm.install()

    def due(self) -> Reason | None:
        """The same on all ranks. Unless something is due, it waits for no other rank and no device."""
        appointment = self._appointment
        if appointment is None:
            return self._take_wish() if self.is_set else None
        if self._wish():
            appointment.ask()
        if not appointment.arrive():
            return None

        def conclude(wishes: list[Reason | None]) -> Reason | None:
            appointment.clear()
            return max(filter(None, wishes), key=_REASONS.index, default=None)

        with self._settings.coordinate("alarm") as coordinator:
            return coordinator.decide(self._take_wish, conclude)

    def restart_clock(self) -> None:
        self._since = time.monotonic()

    def close(self) -> None:
        self.sigterm.remove()

    def _wish(self) -> Reason | None:
        sigterm, minutes = self.sigterm, self._settings.save_minutes
        if sigterm.must_end:
            return "end"
        if self._stops and (sigterm.has_come or self._stops()):
            return "stop"
        if sigterm.has_come and sigterm.saves and not self._is_answered:
            return "signal"
        # Only one clock counts.
        is_late = self._leads and minutes is not None and time.monotonic() - self._since >= 60 * minutes
        return "clock" if is_late else None

    def _take_wish(self) -> Reason | None:
        wish = self._wish()
        self._is_answered |= wish == "signal"
        return wish

    def _on_signal(self) -> None:
        self._is_answered = False
        # At once, or another rank may get to the end of this step first, and begin the next.
        if self._appointment and self._wish():
            with contextlib.suppress(RuntimeError):
                self._appointment.ask()
