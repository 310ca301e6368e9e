"""What a Trainer's own `save_model` puts beside the final adapter: pooling modules, heads, configs."""

from __future__ import annotations

import contextlib
import errno
import inspect
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NoReturn

from torch import nn

from hf_safe_save.checkpointing.context import RunContext
from hf_safe_save.distributed.coordinator import Coordinator
from hf_safe_save.errors import SafeSaveError
from hf_safe_save.findings import Code, errors_in, warning
from hf_safe_save.integrations.transformers import patching
from hf_safe_save.integrations.transformers.patching import has_own_save_pretrained, overrides

# How long a rank that failed in the script's code waits to see whether its peers can still agree.
_PATIENCE_SECONDS = 30.0
_DISK_ERRORS = tuple(f"[Errno {number}]" for number in (errno.ENOSPC, errno.EIO, errno.EROFS))


def has_extras(run: RunContext) -> bool:
    """Whether `save_model` may write more than the adapters, the tokenizer and the arguments."""
    if run.trainer is None:
        return False
    in_model = any(target.root.path or has_own_save_pretrained(target.root.model) for target in run.targets)
    return in_model or overrides(run.trainer, "save_model") or overrides(run.trainer, "_save")


def save_extras(run: RunContext, coordinator: Coordinator, folder: Path) -> bool:
    """Every rank calls this. False, with a warning, if `save_model` cannot do it.

    The script did not ask for this call, so only a failure of the disk or of the ranks ends its run.
    """
    try:
        try:
            _call_save_model(run, folder)
        except Exception as cause:
            error = coordinator.report(cause, _PATIENCE_SECONDS)
            raise error from (cause.__cause__ if error is cause else cause)
        coordinator.agree(lambda: None)
    except SafeSaveError as error:
        if coordinator.broken or any(_is_the_disks(f.code, f.message) for f in error.findings):
            raise
        reason = " ".join(finding.message for finding in errors_in(error.findings))
        message = (
            "The final adapter lacks whatever the Trainer's save_model() would put beside it, because that "
            f"failed: {reason}"
        )
        run.warn_once(warning(Code.STEP_FAILED, message, file=run.final_folder()))
        return False
    return True


def _is_the_disks(code: Code, message: str) -> bool:
    """Other OSErrors are the script's own: an upload that failed, or a folder that it did not expect."""
    return code is Code.READ_BACK_DIFFERS or any(error in message for error in _DISK_ERRORS)


class _KeepsItsAdapters(nn.Module):
    def unload(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise RuntimeError("it would take the adapter out of the live model, which the script may still need")

    merge_and_unload = unload


@contextlib.contextmanager
def _keeping_adapters(run: RunContext) -> Iterator[None]:
    """A PeftModel passes both calls on to its tuner. A copy of the model may still be merged."""
    tuners = (target.root.model._modules.get("base_model") for target in run.targets)
    with contextlib.ExitStack() as stack:
        for tuner in (tuner for tuner in tuners if hasattr(type(tuner), "unload")):
            patching.wrap(tuner, front=_KeepsItsAdapters, copied=False)
            stack.callback(patching.unwrap, tuner)
        yield


def _call_save_model(run: RunContext, folder: Path) -> None:
    """As for a checkpoint, and without a push, also where a subclass drops `_internal_call`."""
    assert run.trainer is not None
    save, options = run.trainer.save_model, {"_internal_call": True}
    try:
        inspect.signature(save).bind(str(folder), **options)
    except TypeError:
        options = {}
    pushes, run.args.push_to_hub = run.args.push_to_hub, False
    try:
        with _keeping_adapters(run):
            save(str(folder), **options)
    finally:
        run.args.push_to_hub = pushes
    if pushes and run.writes:
        run.save_arguments(folder)
