"""Runs first in every Python process under `hf-safe-save run`, which puts this folder on PYTHONPATH.

It waits for transformers to define its callback handler, and until then imports nothing that Python has not
loaded already. The process may be any program under any Python 3, with or without this package.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_AWAITED = "transformers.trainer_callback"


def _protect() -> None:
    try:
        from hf_safe_save.integrations.injection import inject
        from hf_safe_save.integrations.request import Request
    except ImportError as error:
        sys.stderr.write(
            "hf-safe-save: No Trainer is protected in " + sys.executable + ": " + str(error) + ". "
            "Install hf-safe-save in that environment.\n"
        )
    else:
        inject(Request.of_this_process())


class _Loader:
    def __init__(self, loader: "Any") -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> "Any":
        return getattr(self._loader, name)

    def exec_module(self, module: "Any") -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        _protect()


class _Finder:
    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "Any":
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :] if name == _AWAITED else ():
            spec: Any = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None:
                spec.loader = _Loader(spec.loader)
                return spec
        return None


def _run_the_hidden_sitecustomize() -> None:
    """The user's or the system's own, which Python would have run in place of this one."""
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]
    ours = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        # The import that is running this file expects to find a module under its name.
        sys.modules.setdefault(__name__, ours)


if __name__ == "sitecustomize":
    if _AWAITED in sys.modules:
        _protect()
    else:
        sys.meta_path.insert(0, _Finder())
    _run_the_hidden_sitecustomize()
