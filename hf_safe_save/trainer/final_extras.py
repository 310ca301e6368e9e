"""What a Trainer's own `save_model` puts beside the final adapter: pooling modules, heads, configs."""

from __future__ import annotations

import inspect
from pathlib import Path

from hf_safe_save.errors import SafeSaveError
from hf_safe_save.findings import Code, errors_in, warning
from hf_safe_save.live.meeting import Meeting
from hf_safe_save.trainer.replaced import has_own_save_pretrained, overrides
from hf_safe_save.trainer.run import Run

# How long a rank that failed in the script's code waits to see whether its peers can still agree.
_PATIENCE_SECONDS = 5.0


def has_extras(run: Run) -> bool:
    """Whether `save_model` may write more than the adapters, the tokenizer and the arguments."""
    if run.trainer is None:
        return False
    in_model = any(target.host.path or has_own_save_pretrained(target.host.model) for target in run.targets)
    return in_model or overrides(run.trainer, "save_model") or overrides(run.trainer, "_save")


def save_extras(run: Run, meeting: Meeting, folder: Path) -> bool:
    """Every rank calls this. False, with a warning, if `save_model` cannot do it.

    The script did not ask for this call, so only a failure of the disk or of the ranks ends its run.
    """
    try:
        try:
            _call_save_model(run, folder)
        except Exception as cause:
            error = meeting.report(cause, _PATIENCE_SECONDS)
            raise error from (cause.__cause__ if error is cause else cause)
        meeting.agree(lambda: None)
    except SafeSaveError as error:
        if meeting.broken or any(_is_the_disks(f.code, f.message) for f in error.findings):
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
    """A file that is missing, or is there already, is the script's surprise at a folder it did not choose."""
    is_surprise = message.startswith((FileNotFoundError.__name__, FileExistsError.__name__))
    return code in (Code.WRITE_FAILED, Code.READ_BACK_DIFFERS) and not is_surprise


def _call_save_model(run: Run, folder: Path) -> None:
    """As for a checkpoint, and without a push, also where a subclass drops `_internal_call`."""
    assert run.trainer is not None
    save, options = run.trainer.save_model, {"_internal_call": True}
    try:
        inspect.signature(save).bind(str(folder), **options)
    except TypeError:
        options = {}
    pushes, run.args.push_to_hub = run.args.push_to_hub, False
    run.memory.in_final_save = True
    try:
        save(str(folder), **options)
    finally:
        run.args.push_to_hub, run.memory.in_final_save = pushes, False
    if pushes and run.writes:
        run.save_arguments(folder)
