"""The package's logger. It prints to standard error until the program sets up logging of its own."""

from __future__ import annotations

import logging
import sys

logger = logging.getLogger("hf_safe_save")


class _Fallback(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if len(logger.handlers) == 1 and not logging.getLogger().handlers:
            level = "" if record.levelno <= logging.INFO else f" {record.levelname}"
            try:
                print(f"hf_safe_save{level}: {record.getMessage()}", file=sys.stderr, flush=True)
            except OSError:
                self.handleError(record)


logger.addHandler(_Fallback())
if logger.level == logging.NOTSET:
    logger.setLevel(logging.INFO)
