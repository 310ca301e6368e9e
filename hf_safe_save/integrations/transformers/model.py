"""The guard's `model.save_pretrained`: the live model's own method becomes a safe save."""

from __future__ import annotations

import contextlib
import functools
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

from hf_safe_save.adapter.history import history_of
from hf_safe_save.adapter.peft_root import PeftRoot, is_peft_root
from hf_safe_save.adapter.plan import Contents
from hf_safe_save.adapter.save import Request, can_generate, save, serve
from hf_safe_save.adapter.snapshot import Snapshot
from hf_safe_save.adapter.view import ModelView
from hf_safe_save.checkpointing import schedule_free
from hf_safe_save.distributed.coordinator import global_rank
from hf_safe_save.integrations.transformers import patching
from hf_safe_save.integrations.transformers.own_save import run_their_save
from hf_safe_save.integrations.transformers.run import TrainerRun
from hf_safe_save.storage import names


@dataclass
class _Protection:
    contents: Contents
    timeout: float
    each_node: bool
    # The Trainer's optimizer, which may keep the model at other weights than it is evaluated with.
    optimizer: Callable[[], Any]
    interceptor: Callable[[Request], bool] | None = None
    # True while a function runs that other code has put around the stock method.
    is_in_theirs: bool = False


_PROTECTED: weakref.WeakKeyDictionary[Any, _Protection] = weakref.WeakKeyDictionary()


class _GuardedPeftModel(PeftModel):  # type: ignore[misc]
    def save_pretrained(self, *args: Any, **kwargs: Any) -> Any:
        return _save_pretrained(self, super().save_pretrained, *args, **kwargs)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        patching.wrap_own(self, "save_pretrained", _around_theirs)


class _GuardedPreTrainedModel(PreTrainedModel):  # type: ignore[misc]
    def save_pretrained(self, *args: Any, **kwargs: Any) -> Any:
        return _save_pretrained(self, super().save_pretrained, *args, **kwargs)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        patching.wrap_own(self, "save_pretrained", _around_theirs)


def guard_models(run: TrainerRun) -> None:
    """Changes only these instances, and may be called again. Local to this rank."""
    # The Trainer holds the model, which must not be kept alive from here.
    optimizer = functools.partial(_optimizer_of, weakref.ref(run.trainer))
    for root, _ in run.targets:
        model = root.model
        # Settles the vocabulary, and notes the wrappers that `save_pretrained` cannot see from inside.
        history_of(root)
        settings = run.options.contents, run.options.call_timeout, run.args.save_on_each_node, optimizer
        protection = _PROTECTED.setdefault(model, _Protection(*settings))
        protection.contents, protection.timeout, protection.each_node, protection.optimizer = settings
        layer = _GuardedPeftModel if isinstance(model, PeftModel) else _GuardedPreTrainedModel
        patching.wrap(model, back=layer, copied=False)
        patching.wrap_own(model, "save_pretrained", _around_theirs)


def _optimizer_of(trainer: Callable[[], Any]) -> Any:
    return getattr(trainer(), "optimizer", None)


def release_models(run: TrainerRun) -> None:
    for root, _ in run.targets:
        if _PROTECTED.pop(root.model, None):
            patching.unwrap(root.model)
            patching.unwrap_replaced(root.model)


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


def _save_pretrained(model: Any, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    protection = _PROTECTED.get(model)
    if protection is None or not is_peft_root(model):
        return stock(*args, **kwargs)
    if not patching.is_a_librarys(stock):
        return _around_theirs(model, stock, *args, **kwargs)
    given = _arguments(model, args, kwargs)
    selected = given.get("selected_adapters")
    if isinstance(model, PeftModel) and (
        os.path.isfile(given["save_directory"]) or not model.peft_config.keys() >= set(selected or ())
    ):
        # PEFT refuses these before it does anything, and scripts may count on its ValueError.
        stock(*args, **kwargs)
    request, contents = _request(given), _contents(protection, given)
    pushes = given.get("push_to_hub") and not isinstance(model, PeftModel) and request.is_main_process
    if _save(model, protection, contents, request) and pushes:
        _push(request.directory, _files_of(ModelView(PeftRoot(model, "", ()), contents), request), given)
    return None


def _around_theirs(model: Any, theirs: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """`theirs` is a function that other code has put in the place of `save_pretrained`."""
    protection = _PROTECTED.get(model)
    if protection is None or protection.is_in_theirs or not is_peft_root(model):
        return theirs(*args, **kwargs)
    try:
        given = _arguments(model, args, kwargs)
    except TypeError:  # Its arguments are its own. The folder is learnt when the stock method has written.
        given = {**kwargs, "save_directory": next(iter((*args, *kwargs.values())), ".")}
    request, contents, results = _request(given), _contents(protection, given), [None]

    def write(view: ModelView, snapshot: Snapshot | None, writes: bool) -> None:
        with contextlib.ExitStack() as stack:
            options = kwargs
            if snapshot is not None and snapshot.ranks > 1:
                # Every rank calls their function, for the sake of its collectives, and the writers write.
                stack.enter_context(serving(view, snapshot))
                options = kwargs if writes else {**kwargs, "is_main_process": False}
            protection.is_in_theirs = True
            stack.callback(setattr, protection, "is_in_theirs", False)
            ours, call = (
                functools.partial(_save, model, protection, contents),
                functools.partial(theirs, *args, **options),
            )
            results[0] = run_their_save(view, replace(request, passes_state_dict=False), call, ours)

    if protection.interceptor is not None:
        # The ranks have gathered and checked the adapter already.
        write(ModelView(PeftRoot(model, "", ()), contents), None, True)
    else:
        # An adapter with NaN is refused here, before anything is written over a good one.
        _save(model, protection, contents, replace(request, write_with=write))
    return results[0]


def _save(model: Any, protection: _Protection, contents: Contents, request: Request) -> bool:
    """False if the request was intercepted."""
    if protection.interceptor is not None and protection.interceptor(request):
        return False
    with schedule_free.as_evaluated(protection.optimizer()):
        save(PeftRoot(model, "", ()), request, contents, protection.timeout, each_node=protection.each_node)
    return True


def _arguments(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """By the names that the stock method gives them."""
    stock = PeftModel.save_pretrained if isinstance(model, PeftModel) else PreTrainedModel.save_pretrained
    given = inspect.signature(stock).bind(model, *args, **kwargs).arguments
    return {**given, **given.get("kwargs", {})}


def _request(given: dict[str, Any]) -> Request:
    initial = given.get("path_initial_model_for_weight_conversion")
    return Request(
        Path(given["save_directory"]),
        given.get("selected_adapters"),
        given.get("state_dict"),
        "state_dict" in given,
        given.get("is_main_process", True),
        given.get("safe_serialization", True),
        None if initial is None else Path(initial),
        given.get("save_peft_format", True),
    )


def _contents(protection: _Protection, given: dict[str, Any]) -> Contents:
    embeddings = given.get("save_embedding_layers", protection.contents.save_embedding_layers)
    return replace(protection.contents, save_embedding_layers=embeddings)


def _files_of(view: ModelView, request: Request) -> list[str]:
    """What the save wrote. Times cannot tell: a file that is already right is left alone."""
    weights = names.WEIGHTS if request.safe_serialization else names.PICKLED_WEIGHTS
    files = [
        Path(folder, name)
        for adapter, folder in view.folders(request.selected_adapters).items()
        for name in (names.CONFIG, weights, *view.plan.adapters[adapter].config_files)
    ]
    files += [Path(names.GENERATION_CONFIG)] if can_generate(view.model) else []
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
