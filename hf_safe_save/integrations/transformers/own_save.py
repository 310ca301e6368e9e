"""A `save_pretrained` that other code has put around PEFT's own, on the model or on PEFT's class.

Such a function holds on to the stock method, so no subclass is asked. It may go on to describe the files, as
Unsloth does with their SHA-256, so they cannot be replaced afterwards either. The stock method ends by saving
the adapter's config, and that is the moment at which our files take the place of its own.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from hf_safe_save.adapter.save import Request
from hf_safe_save.adapter.state import describe_file, load_tensors, record_of
from hf_safe_save.adapter.view import ModelView
from hf_safe_save.formats.adapter_config import config_text
from hf_safe_save.formats.bounded_json import read_object
from hf_safe_save.formats.digests import SELECTING, arithmetic_fields
from hf_safe_save.formats.tensors import adapter_digest
from hf_safe_save.integrations.transformers import patching
from hf_safe_save.storage import atomic, names


def run_their_save(
    view: ModelView, request: Request, theirs: Callable[[], Any], ours: Callable[[Request], object]
) -> Any:
    """Calls `theirs`, and has `ours` write the adapters again whenever the stock method has written one."""
    # By adapter: the folder and the config that we wrote.
    written: dict[str, tuple[Path, dict[str, Any]]] = {}
    values: dict[str, torch.Tensor] = {}
    folders: dict[str, Path] = {}

    def replace_files(adapter: str, folder: Path) -> None:
        if not _take_values(view, adapter, folder, request, values):
            return
        folders[adapter] = folder
        top = folder if view.folders()[adapter] == "." else folder.parent
        state_dict = values or request.state_dict
        ours(replace(request, directory=top, selected_adapters=list(folders), state_dict=state_dict))
        written.update({name: (path, read_object(path / names.CONFIG)) for name, path in folders.items()})

    with _after_each_config(view.model, replace_files):
        result = theirs()
    if any([_settle_config(view, name, *saved) for name, saved in written.items()]):  # noqa: C419
        view.history.plans.clear()
        return run_their_save(view, request, theirs, ours)
    return result


def _take_values(
    view: ModelView, adapter: str, folder: Path, request: Request, values: dict[str, torch.Tensor]
) -> bool:
    """Their function may have passed on other values, such as a cast.

    False if its file is to stay as it is.
    """
    plan = view.plan.adapters[adapter]
    weights = folder / (names.WEIGHTS if request.safe_serialization else names.PICKLED_WEIGHTS)
    if not weights.is_file():
        return False
    # What stock writes of a sharded adapter cannot be trusted.
    if view.is_sharded([adapter]) or plan.is_computed:
        return True
    theirs = load_tensors(weights)
    if all(
        key in plan.expected and tensor.shape == plan.expected[key].shape for key, tensor in theirs.items()
    ):
        own = {key for key, name in plan.sources.items() if name in view.plan.adapter_of}
        values.update({plan.sources[key]: tensor for key, tensor in theirs.items() if own <= theirs.keys()})
        return True
    if (
        view.history.initial_factors(adapter)
        or not plan.expected.keys() - set(plan.base_keys) <= theirs.keys()
    ):
        return True
    # It has more tensors, or other ranks, because their function asked for that.
    view.history.saved_on_request.add(adapter_digest(describe_file(weights)))
    return False


def _settle_config(view: ModelView, adapter: str, folder: Path, ours: dict[str, Any]) -> bool:
    """Their function may have edited the config that we wrote. True if it must run again to take that in."""
    theirs = read_object(folder / names.CONFIG)
    before, after = arithmetic_fields(ours), arithmetic_fields(theirs)
    edited = {key for key in after if after[key] != before.get(key)}
    if edited and edited <= SELECTING:
        # It names the same layers in words that stock PEFT understands, and the digests must say so too.
        known = view.history.config_edits.setdefault(adapter, {})
        is_new = not edited <= known.keys()
        known.update({key: theirs[key] for key in edited})
        return is_new
    record = record_of(folder / names.WEIGHTS) if edited and (folder / names.WEIGHTS).is_file() else None
    if record and record.base.converted_from:
        # It has converted the config a second time.
        atomic.write_bytes(folder / names.CONFIG, config_text(ours))
    return False


@contextlib.contextmanager
def _after_each_config(model: Any, then: Callable[[str, Path], None]) -> Iterator[None]:
    """While this lasts, `then` is given an adapter's name and folder whenever its config has been saved."""
    live = {id(config): name for name, config in model.peft_config.items()}

    def save_pretrained(config: Any, save_directory: Any, **options: Any) -> None:
        patching.original_class(config).save_pretrained(config, save_directory, **options)  # type: ignore[attr-defined]
        # Our own save works on copies of the configs.
        if id(config) in live:
            then(live[id(config)], Path(save_directory))

    with contextlib.ExitStack() as stack:
        for config in model.peft_config.values():
            stack.enter_context(patching.overriding(config, save_pretrained=save_pretrained))
        yield
