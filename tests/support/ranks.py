"""Runs a function on real ranks, forked from the test process so that nothing is imported twice."""

import contextlib
import faulthandler
import functools
import gc
import importlib
import logging
import os
import signal
import socket
import sys
import tempfile
import time
import traceback
from dataclasses import dataclass
from pathlib import Path

import torch

torch.set_num_threads(1)

# Tests take rename away from the code under test.
_RENAME = os.rename
_LAZY = (
    "bitsandbytes",
    "peft.tuners.lora.bnb",
    "torch.distributed.checkpoint",
    "torch.utils.cpp_extension",
    "transformers.models.llama.modeling_llama",
    "hf_safe_save.integrations.callback",
)


@dataclass
class Outcome:
    """How one rank ended: "returned", "raised", "killed" or "hung"."""

    ending: str
    log: str
    value: object = None
    error: str = ""
    error_type: str = ""
    codes: tuple = ()
    # As `subprocess` gives it: negative for a signal.
    status: int | None = None

    def logged(self, text):
        return self.log.count(text)


def rank():
    return int(os.environ.get("RANK", 0))


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def launch(world, body, *, limit=180, ranks_per_node=None, grace=None):
    """Each rank's Outcome. Once a rank has failed, the others get `grace` seconds, as from a launcher."""
    _import_once()
    port, per_node = free_port(), ranks_per_node or world
    with tempfile.TemporaryDirectory() as scratch:
        folder, processes = Path(scratch), []
        sys.stdout.flush()
        sys.stderr.flush()
        for index in range(world):
            process = os.fork()
            if process == 0:
                _be_rank(index, world, per_node, port, body, folder)
            processes.append(process)
        waiting, deadline, statuses = set(processes), time.monotonic() + limit, {}
        while waiting and time.monotonic() < deadline:
            time.sleep(0.02)
            for process in list(waiting):
                ended, status = os.waitpid(process, os.WNOHANG)
                if ended:
                    waiting.remove(process)
                    statuses[process] = os.waitstatus_to_exitcode(status)
                    if status and grace is not None:
                        deadline = min(deadline, time.monotonic() + grace)
        for process in waiting:
            os.kill(process, signal.SIGUSR1)
        time.sleep(0.1 if waiting else 0)
        for process in waiting:
            os.kill(process, signal.SIGKILL)
            os.waitpid(process, 0)
        return [_outcome(folder, index, statuses.get(process)) for index, process in enumerate(processes)]


def run(world, body, **options):
    """Each rank's Outcome, all of which must have returned."""
    outcomes = launch(world, body, grace=options.pop("grace", 20), **options)
    # All of them, as the first may only have lost the one that failed.
    failures = [f"rank {i} {o.ending}: {o.error}" for i, o in enumerate(outcomes) if o.ending != "returned"]
    assert not failures, "\n".join(failures)
    return outcomes


def refused(world, body, code, **options):
    """Each rank's Outcome, all of which must have raised the same SafeSaveError, with `code` in it."""
    outcomes = launch(world, body, grace=options.pop("grace", 30), **options)
    for index, outcome in enumerate(outcomes):
        assert outcome.error_type == "SafeSaveError", f"rank {index} {outcome.ending}: {outcome.error}"
        assert code in outcome.codes, outcome.error
        assert outcome.error == outcomes[0].error
    return outcomes


@functools.cache
def _import_once():
    """What the libraries import on first use, which would take seconds in every rank."""
    for name in _LAZY:
        with contextlib.suppress(ImportError):
            importlib.import_module(name)
    with contextlib.suppress(ImportError):
        import cpuinfo

        # DeepSpeed asks in every rank, and each answer takes a second.
        cpuinfo.get_cpu_info = functools.cache(cpuinfo.get_cpu_info)
        cpuinfo.get_cpu_info()


def _be_rank(index, world, per_node, port, body, folder):
    status = 1
    # DeepSpeed and accelerate collect garbage often, and would walk all that was imported.
    gc.freeze()
    # torch asks the name server about each local connection, and waits 5 s whenever an answer is lost.
    os.environ["RES_OPTIONS"] = "attempts:0"
    # torch rebuilds its thread pool on first use after a fork, and fails if two of gloo's threads do at once.
    torch.set_num_threads(1)
    try:
        log = os.open(folder / f"log{index}", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        os.dup2(log, 1)
        os.dup2(log, 2)
        sys.stdout = sys.stderr = open(log, "w", buffering=1)  # noqa: SIM115
        # pytest's handlers would swallow what a user sees on standard error.
        logging.getLogger().handlers.clear()
        faulthandler.register(signal.SIGUSR1, file=log)
        if world > 1:
            os.environ.update(
                RANK=str(index),
                WORLD_SIZE=str(world),
                LOCAL_RANK=str(index % per_node),
                LOCAL_WORLD_SIZE=str(per_node),
                MASTER_ADDR="127.0.0.1",
                MASTER_PORT=str(port),
            )
        try:
            result = {"ending": "returned", "value": body()}
        except BaseException as error:
            traceback.print_exc()
            codes = tuple(str(finding.code) for finding in getattr(error, "findings", ()))
            result = {
                "ending": "raised",
                "error": str(error),
                "error_type": type(error).__name__,
                "codes": codes,
            }
        torch.save(result, folder / f"partial{index}")
        _RENAME(folder / f"partial{index}", folder / f"result{index}")
        status = int(result["ending"] != "returned")
        # Lets the peers finish their last collective.
        deadline = time.monotonic() + (0.5 if status else 5)
        while len(list(folder.glob("result*"))) < world and time.monotonic() < deadline:
            time.sleep(0.01)
    except BaseException:
        with contextlib.suppress(Exception):
            traceback.print_exc()
    finally:
        os._exit(status)


def _outcome(folder, index, status):
    log = (folder / f"log{index}").read_text(errors="replace")
    print(f"----- rank {index} -----\n{log[-6000:]}")
    result = folder / f"result{index}"
    if result.exists():
        return Outcome(log=log, **torch.load(result, weights_only=False))
    return Outcome("hung" if status is None else "killed", log, status=status)


def become_a_world_of_one():
    """As `torchrun --nproc_per_node 1` would."""
    os.environ.update(
        RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", MASTER_ADDR="127.0.0.1", MASTER_PORT=str(free_port())
    )
