"""The guard's `model.save_pretrained`: the live model's own method becomes a safe save."""

from __future__ import annotations

import contextlib
import glob
import inspect
import os
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import huggingface_hub
from peft import PeftModel
from transformers import PreTrainedModel
from transformers.utils import GENERATION_CONFIG_NAME

from hf_safe_save.adapter.history import history_of
from hf_safe_save.adapter.peft_root import PeftRoot, is_peft_root
from hf_safe_save.adapter.plan import Contents
from hf_safe_save.adapter.save import Request, save, serve
from hf_safe_save.adapter.snapshot import Snapshot
from hf_safe_save.adapter.view import ModelView
from hf_safe_save.distributed.coordinator import global_rank
from hf_safe_save.integrations.transformers import patching
from hf_safe_save.integrations.transformers.run import TrainerRun
from hf_safe_save.storage import names


@dataclass
class _Protection:
    contents: Contents
    timeout: float
    each_node: bool
    interceptor: Callable[[Request], bool] | None = None


_PROTECTED: weakref.WeakKeyDictionary[Any, _Protection] = weakref.WeakKeyDictionary()


class _GuardedPeftModel(PeftModel):  # type: ignore[misc]
    def save_pretrained(self, *args: Any, **kwargs: Any) -> None:
        _save_pretrained(self, super().save_pretrained, args, kwargs)


class _GuardedPreTrainedModel(PreTrainedModel):  # type: ignore[misc]
    def save_pretrained(self, *args: Any, **kwargs: Any) -> None:
        _save_pretrained(self, super().save_pretrained, args, kwargs)


def guard_models(run: TrainerRun) -> None:
    """Changes only these instances, and may be called again. Local to this rank."""
    for root, _ in run.targets:
        model = root.model
        # Settles the vocabulary, and notes the wrappers that `save_pretrained` cannot see from inside.
        history_of(root)
        protection = _Protection(run.options.contents, run.options.call_timeout, run.args.save_on_each_node)
        _PROTECTED[model] = replace(protection, interceptor=_PROTECTED.get(model, protection).interceptor)
        layer = _GuardedPeftModel if isinstance(model, PeftModel) else _GuardedPreTrainedModel
        patching.wrap(model, back=layer, copied=False)


def has_own_save(model: Any) -> bool:
    """Whether a subclass, or a function set on the instance, comes before the guard."""
    guarded = (_GuardedPeftModel.save_pretrained, _GuardedPreTrainedModel.save_pretrained)
    return getattr(model.save_pretrained, "__func__", None) not in guarded


def release_models(run: TrainerRun) -> None:
    for root, _ in run.targets:
        if _PROTECTED.pop(root.model, None):
            patching.unwrap(root.model)


@contextlib.contextmanager
def intercepting(model: Any, interceptor: Callable[[Request], bool]) -> Iterator[None]:
    """While this lasts, `interceptor` gets each call of `save_pretrained`, and gives True to end it there."""
    if model not in _PROTECTED:
        yield
        return
    outer, _PROTECTED[model].interceptor = _PROTECTED[model].interceptor, interceptor
    try:
        yield
    finally:
        _PROTECTED[model].interceptor = outer


def serving(
    view: ModelView, snapshot: Snapshot, only_if: Callable[[], bool] = lambda: True
) -> contextlib.AbstractContextManager[None]:
    """While this lasts, `save_pretrained` writes from `snapshot`, and so needs no other rank."""

    def intercept(request: Request) -> bool:
        if is_served := only_if():
            serve(view, snapshot, request)
        return is_served

    return intercepting(view.model, intercept)


def _save_pretrained(
    model: Any, stock: Callable[..., None], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> None:
    protection = _PROTECTED.get(model)
    if protection is None or not is_peft_root(model):
        stock(*args, **kwargs)
        return
    given = inspect.signature(stock).bind(*args, **kwargs).arguments
    given.update(given.pop("kwargs", {}))
    selected, initial = given.get("selected_adapters"), given.get("path_initial_model_for_weight_conversion")
    if isinstance(model, PeftModel) and (
        os.path.isfile(given["save_directory"]) or not model.peft_config.keys() >= set(selected or ())
    ):
        # PEFT refuses these before it does anything, and scripts may count on its ValueError.
        stock(*args, **kwargs)
    request = Request(
        Path(given["save_directory"]),
        selected,
        given.get("state_dict"),
        "state_dict" in given,
        given.get("is_main_process", True),
        given.get("safe_serialization", True),
        None if initial is None else Path(initial),
        given.get("save_peft_format", True),
    )
    if protection.interceptor is not None and protection.interceptor(request):
        return
    embeddings = given.get("save_embedding_layers", protection.contents.save_embedding_layers)
    contents = replace(protection.contents, save_embedding_layers=embeddings)
    root = PeftRoot(model, "", ())
    save(root, request, contents, protection.timeout, each_node=protection.each_node)
    if given.get("push_to_hub") and not isinstance(model, PeftModel) and request.is_main_process:
        _push(request.directory, _files_of(ModelView(root, contents), request), given)


def _files_of(view: ModelView, request: Request) -> list[str]:
    """What the save wrote. Times cannot tell: a file that is already right is left alone."""
    weights = names.WEIGHTS if request.safe_serialization else names.PICKLED_WEIGHTS
    files = [
        Path(folder, name)
        for adapter, folder in view.folders(request.selected_adapters).items()
        for name in (names.CONFIG, weights, names.INITIAL_WEIGHTS, *view.plan.adapters[adapter].config_files)
    ]
    files += [Path(GENERATION_CONFIG_NAME)] if view.model.can_generate() else []
    return [file.as_posix() for file in files]


def _push(directory: Path, files: list[str], given: dict[str, Any]) -> None:
    """transformers' `save_pretrained(push_to_hub=True)`. Whatever else lies in the folder may be private."""
    if global_rank() == 0:
        api = huggingface_hub.HfApi(token=given.get("token"))
        repository = api.create_repo(
            given.get("repo_id", directory.name), private=given.get("private"), exist_ok=True
        )
        api.upload_folder(
            repo_id=repository.repo_id,
            folder_path=directory,
            commit_message=given.get("commit_message"),
            create_pr=given.get("create_pr"),
            allow_patterns=[glob.escape(file) for file in files],
        )
