"""What `hf-safe-save run` tells the processes of its command, through their environment."""

from __future__ import annotations

import json
import os
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

# DeepSpeed's launcher passes variables whose names begin with PYTHON to other nodes, as it does PYTHONPATH.
VARIABLE = "PYTHON_HF_SAFE_SAVE"


class Request(NamedTuple):
    """What a command asks of the processes that it starts."""

    # Arguments of `SafeAdapterSave`.
    options: dict[str, Any]
    # Files to create once a protected Trainer has begun to train.
    receipts: list[str]

    def adding(self, options: dict[str, Any], *receipts: str) -> Request:
        """For a command that runs under another, as inside a job's script."""
        return Request({**self.options, **options}, [*self.receipts, *receipts])

    def encode(self) -> str:
        """In characters that pass through a launcher's shell without quotes."""
        return quote(json.dumps(self), safe="")

    @classmethod
    def of_this_process(cls) -> Request:
        text = os.environ.get(VARIABLE)
        return cls(*json.loads(unquote(text))) if text else cls({}, [])
