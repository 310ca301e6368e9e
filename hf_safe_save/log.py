"""The package's logger. It prints to standard error until the program sets up logging of its own.

Only this logger's level silences it. Frameworks filter the console for their own lines, and a user who did
not write that set-up would never learn that a run is protected, or that a save is in doubt.
"""

from __future__ import annotations

import contextlib
import logging
import os
import re
import sys

from hf_safe_save.findings import Finding

logger = logging.getLogger("hf_safe_save")

# Counts, sizes and steps, but not the digits in a name.
_NUMBER = re.compile(r"(?<![^\s(])\d[\d.e+-]*( bytes| [kMG]B)?")
# The folder of one save. What lies below it is the same in the next.
_SAVE = re.compile(r".*(checkpoint-\d+|final_adapter|_safe_save_tmp\.[^/\\]*)")


class SeenWarnings:
    """Tells a new warning from one that only comes back with each save."""

    def __init__(self) -> None:
        self._tensors: dict[object, set[str]] = {}

    def is_new(self, finding: Finding) -> bool:
        """True once for each cause, adapter and file, and again if it names tensors that it did not."""
        key = finding.code, _NUMBER.sub("", finding.message), _SAVE.sub("", finding.file or "")
        is_new = key not in self._tensors or not self._tensors[key].issuperset(finding.tensors)
        self._tensors.setdefault(key, set()).update(finding.tensors)
        return is_new


class _Fallback(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if len(logger.handlers) == 1 and not logging.getLogger().handlers:
            level = "" if record.levelno <= logging.INFO else f" {record.levelname}"
            try:
                print(f"hf_safe_save{level}: {record.getMessage()}", file=sys.stderr, flush=True)
            except OSError:
                self.handleError(record)


def _is_console(handler: logging.Handler) -> bool:
    with contextlib.suppress(AttributeError, OSError, ValueError):
        stream = handler.stream  # type: ignore[attr-defined]
        return stream in (sys.stdout, sys.stderr) or any(
            os.path.sameopenfile(stream.fileno(), n) for n in (1, 2)
        )
    return False


def _call_handlers(record: logging.LogRecord) -> None:
    """Takes progress bars off their line and draws them again below, for the program's handlers too."""
    redraw = contextlib.ExitStack()
    # Where tqdm was never imported there is no bar. A bar that cannot be drawn must not fail a save.
    with contextlib.suppress(Exception):
        if "tqdm" in sys.modules:
            # Its lock is not taken: another thread may hold a handler's, and be waiting for this one.
            redraw.enter_context(sys.modules["tqdm"].tqdm.external_write_mode(sys.stderr, nolock=True))
    logging.Logger.callHandlers(logger, record)
    handlers = logger.handlers + (logging.getLogger().handlers if logger.propagate else [])
    consoles = [handler for handler in handlers if _is_console(handler)]
    if consoles and not any(record.levelno >= one.level and one.filter(record) for one in consoles):
        consoles[0].emit(record)
    with contextlib.suppress(Exception):
        redraw.close()


if type(logger) is not logging.Logger:
    # axolotl's class for new loggers gives them a filter that drops all but warnings.
    logger.filters.clear()
logger.addHandler(_Fallback())
logger.callHandlers = _call_handlers  # type: ignore[method-assign]
if logger.level == logging.NOTSET:
    logger.setLevel(logging.INFO)
