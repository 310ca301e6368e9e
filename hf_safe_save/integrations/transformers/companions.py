"""What the Trainer puts beside an adapter.

Its companions, the tokenizer and the arguments, go with any. Extras are whatever a script's or a framework's
own `save_model` adds, such as pooling modules, heads and configs, and go with the final adapter.
"""

from __future__ import annotations

import contextlib
import errno
import functools
import inspect
import io
import pickle
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import nn
from transformers import Trainer

from hf_safe_save.checkpointing.context import RunContext
from hf_safe_save.distributed.coordinator import Coordinator
from hf_safe_save.errors import SafeSaveError
from hf_safe_save.findings import Code, errors_in, warning
from hf_safe_save.integrations.transformers import patching
from hf_safe_save.integrations.transformers.hub_token import without_tokens
from hf_safe_save.integrations.transformers.patching import has_own_save_pretrained, overrides
from hf_safe_save.log import logger
from hf_safe_save.storage import atomic, names

# How long a rank that failed in the script's code waits to see whether its peers can still agree.
_PATIENCE_SECONDS = 30.0
_NO_LICENCE = "not-looked-up"
_DISK_ERRORS = tuple(f"[Errno {number}]" for number in (errno.ENOSPC, errno.EIO, errno.EROFS))


def save_companions(run: RunContext, trainer: Any, args: Any, folder: Path) -> None:
    """A writer calls this. `trainer` is None in a loop that is no Trainer."""
    processor: Any = run.processing_class
    if processor is None:
        processor = getattr(getattr(trainer, "data_collator", None), "tokenizer", None)
    # A script that never has the Trainer save may have given it things that cannot be saved.
    if hasattr(processor, "save_pretrained"):
        processor.save_pretrained(str(folder))
    _save_arguments(run, args, folder)


def save_model_card(trainer: Any, folder: Path, name: str) -> None:
    """The Trainer's own, which it writes into output_dir alone. Without it, PEFT writes a blank one."""
    # Without a licence, transformers asks the Hub for the base's, and may wait long for an answer.
    wanted = {"model_name": name, "license": _NO_LICENCE}
    create = trainer.create_model_card
    # Only the writer is here. Other code may need all ranks, as sentence-transformers does to run the model.
    if trainer.args.world_size > 1 and not getattr(create, "__module__", "").startswith("trl."):
        create = functools.partial(Trainer.create_model_card, trainer)
    output_dir, trainer.args.output_dir = trainer.args.output_dir, str(folder)
    try:
        known = inspect.signature(create).parameters
        create(**{key: value for key, value in wanted.items() if key in known})
        card = folder / names.MODEL_CARD
        card.write_bytes(card.read_bytes().replace(f"license: {_NO_LICENCE}\n".encode(), b""))
    except Exception as error:  # It reads the model, the data and the logs, and no run must end over a card.
        logger.debug("The Trainer wrote no model card: %r", error)
    finally:
        trainer.args.output_dir = output_dir


def _save_arguments(run: RunContext, args: Any, folder: Path) -> None:
    pickled = io.BytesIO()
    try:
        torch.save(without_tokens(args), pickled)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        reason = " ".join(str(error).split())
        message = f"{names.TRAINING_ARGUMENTS} is left out, as the arguments cannot be pickled: {reason}"
        run.warn_once(warning(Code.STEP_FAILED, message, file=folder))
    else:
        atomic.write_bytes(folder / names.TRAINING_ARGUMENTS, pickled.getvalue())


def has_extras(run: RunContext, trainer: Any) -> bool:
    """Whether `save_model` may write more than the adapters, the tokenizer and the arguments."""
    in_model = any(target.root.path or has_own_save_pretrained(target.root.model) for target in run.targets)
    return in_model or overrides(trainer, "save_model") or overrides(trainer, "_save")


def save_extras(run: RunContext, trainer: Any, coordinator: Coordinator, folder: Path) -> bool:
    """Every rank calls this. False, with a warning, if `save_model` cannot do it.

    The script did not ask for this call, so only a failure of the disk or of the ranks ends its run.
    """
    try:
        coordinator.outside(lambda: _call_save_model(run, trainer, folder), _PATIENCE_SECONDS)
        coordinator.agree(lambda: None)
    except SafeSaveError as error:
        if coordinator.broken or any(_is_the_disks(f.code, f.message) for f in error.findings):
            raise
        reason = " ".join(finding.message for finding in errors_in(error.findings))
        message = (
            "The final adapter lacks whatever the Trainer's save_model() would put beside it, because that "
            f"failed: {reason}"
        )
        run.warn_once(warning(Code.STEP_FAILED, message, file=run.final_folder))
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


def _call_save_model(run: RunContext, trainer: Any, folder: Path) -> None:
    """As for a checkpoint, and without a push, also where a subclass drops `_internal_call`."""
    save, options = trainer.save_model, {"_internal_call": True}
    try:
        inspect.signature(save).bind(str(folder), **options)
    except TypeError:
        options = {}
    pushes, trainer.args.push_to_hub = trainer.args.push_to_hub, False
    try:
        with _keeping_adapters(run):
            save(str(folder), **options)
    finally:
        trainer.args.push_to_hub = pushes
    if pushes and run.writes:
        _save_arguments(run, trainer.args, folder)
