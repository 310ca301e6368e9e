import functools
from types import SimpleNamespace

import pytest

from support import portable


@pytest.fixture(scope="session")
def unbroken(base, tmp_path_factory):
    """A backend's whole run with portable=True: its folder, the checkpoint halfway, the final weights."""

    @functools.cache
    def run(backend):
        folder = tmp_path_factory.mktemp(f"unbroken-{backend}")
        outcome = portable.on_ranks(backend, base, folder)
        halfway = folder / f"checkpoint-{portable.BREAK}"
        return SimpleNamespace(folder=folder, halfway=halfway, weights=outcome.value, log=outcome.log)

    return run
