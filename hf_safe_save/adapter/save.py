"""`save_pretrained`, made safe."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import EllipsisType
from typing import Any, Literal

import torch
from torch import nn

from hf_safe_save.adapter.base_check import check_base, forget_unless_shared
from hf_safe_save.adapter.conversion import convert, factors_in
from hf_safe_save.adapter.peft_root import PeftRoot, find_roots
from hf_safe_save.adapter.plan import Contents
from hf_safe_save.adapter.shadow_model import PEFT_PREFIX
from hf_safe_save.adapter.snapshot import Snapshot, require_sound, take_snapshot
from hf_safe_save.adapter.state import AdapterState
from hf_safe_save.adapter.state_dict_override import given_tensors
from hf_safe_save.adapter.value_head import ValueHead, trl_head_file, writing_head
from hf_safe_save.adapter.view import ModelView
from hf_safe_save.adapter.write import write_adapters
from hf_safe_save.distributed.coordinator import (
    Coordinator,
    announce_solo_save,
    await_solo_save,
    checked_timeout,
    coordinate,
    global_rank,
)
from hf_safe_save.errors import SafeSaveError, fail
from hf_safe_save.findings import Code, Report, size_text, warning
from hf_safe_save.log import logger
from hf_safe_save.storage import names

_PURPOSE = "save"


@dataclass(frozen=True)
class Request:
    """The arguments of one `save_pretrained`."""

    directory: Path
    selected_adapters: Sequence[str] | None = None
    state_dict: Mapping[str, Any] | None = None
    # True also for `state_dict=None`, which is what accelerate gives all ranks but the first.
    passes_state_dict: bool = False
    is_main_process: bool = True
    safe_serialization: bool = True
    initial_adapter: Path | None = None
    peft_prefix: bool = True
    # Where weights that are refused for their values go.
    aside: Path | None = None
    # Whether to compare the base with the stored one first, if no Trainer has done so.
    checks_base: bool = False


def save_adapter(
    model: nn.Module,
    directory: str | os.PathLike[str],
    *,
    selected_adapters: Sequence[str] | None = None,
    save_embedding_layers: bool | Literal["auto"] = "auto",
    save_trained_base_weights: bool = True,
    is_main_process: bool = True,
    safe_serialization: bool = True,
    path_initial_model_for_weight_conversion: str | os.PathLike[str] | None = None,
    timeout: float | None = None,
    state_dict: Mapping[str, torch.Tensor] | EllipsisType | None = ...,
) -> Report:
    """Saves the adapters of `model`, which may be wrapped or sharded, or raises SafeSaveError.

    Call it on every rank if the adapter is sharded. If it is whole, no other rank is needed. The
    arguments that `PeftModel.save_pretrained` has mean the same here. The report holds the warnings.
    Given TRL's value-head wrapper, it saves the head too, where that wrapper's `from_pretrained` looks.
    """
    initial = path_initial_model_for_weight_conversion
    request = Request(
        Path(directory),
        selected_adapters,
        None if state_dict is ... else state_dict,
        state_dict is not ...,
        is_main_process,
        safe_serialization,
        None if initial is None else Path(initial),
        checks_base=True,
    )
    contents = Contents(save_embedding_layers, save_trained_base_weights)
    return save(only_root(model), request, contents, checked_timeout(timeout))


def only_root(model: object) -> PeftRoot:
    roots = find_roots(model) if isinstance(model, nn.Module) else []
    if not roots:
        message = f"The {type(model).__name__} has no PEFT adapter. Save it with its own save_pretrained()."
        raise fail(Code.NO_ADAPTER, message)
    if len(roots) > 1:
        paths = ", ".join(root.path for root in roots)
        raise fail(
            Code.BAD_ARGUMENT, f"The model holds several models with adapters ({paths}). Pass one of them."
        )
    return roots[0]


def save(
    root: PeftRoot, request: Request, contents: Contents, timeout: float, *, each_node: bool = False
) -> Report:
    started = time.perf_counter()
    alone = Coordinator()
    with _noting(request):
        view = alone.agree(lambda: ModelView(root, contents))
        adapters = list(view.folders(request.selected_adapters))
        given = alone.agree(lambda: given_tensors(view, adapters, request.state_dict))
        head = alone.agree(lambda: ValueHead(root, request.state_dict))
        absent = {name for name in view.needs(adapters) if name not in given and not view.is_whole(name)}
        # What stock PEFT would not have saved either is not worth failing for.
        can_do_without = head.is_whole and absent <= view.plan.additions()
        if can_do_without and (given or not absent):
            report = _save_alone(root, view, head, request, absent, timeout, started)
            _note(request)
            return report

    advice = every_rank_advice("save_pretrained() or save_adapter()")
    got_nothing = request.passes_state_dict and not (request.state_dict and request.is_main_process)
    if got_nothing and await_solo_save(_PURPOSE, timeout, advice):
        return Report(str(request.directory))
    with contextlib.ExitStack() as stack:
        try:
            coordinator = stack.enter_context(coordinate(_PURPOSE, timeout, advice))
        except SafeSaveError:
            if not can_do_without:
                raise
            return _save_alone(root, view, head, request, absent, timeout, started)
        node = int(os.environ.get("LOCAL_RANK", 0)) - coordinator.rank if each_node else 0
        wish = [os.path.abspath(request.directory), node] if request.is_main_process else None
        is_unchecked = request.checks_base and view.history.base is None
        writers, checks_base = coordinator.decide(lambda: [wish, is_unchecked], _first_wishes)
        if checks_base:
            view = _with_known_base(coordinator, root, view, adapters, given, request)
        snapshot = take_snapshot(coordinator, view, adapters, coordinator.rank in writers, given)
        return _finish(coordinator, snapshot, head, request, coordinator.rank in writers, started)


def _first_wishes(answers: list[Any]) -> tuple[list[int], bool]:
    """The first of the ranks that name the same folder writes it."""
    wishes = [wish for wish, _ in answers]
    return [wishes.index(wish) for wish in wishes if wish], any(is_unchecked for _, is_unchecked in answers)


def _with_known_base(
    coordinator: Coordinator,
    root: PeftRoot,
    view: ModelView,
    adapters: list[str],
    given: Mapping[str, torch.Tensor],
    request: Request,
) -> ModelView:
    forget_unless_shared(coordinator, view.history)
    view, factors = coordinator.agree(
        lambda: (ModelView(root, view.contents), factors_in(request.initial_adapter))
    )
    snapshot = take_snapshot(coordinator, view, adapters, coordinator.leads, given)
    for notice in check_base(coordinator, snapshot, first_factors=factors):
        if global_rank() == 0:
            logger.info("%s", notice)
    return coordinator.agree(lambda: ModelView(root, view.contents))


def _save_alone(
    root: PeftRoot,
    view: ModelView,
    head: ValueHead,
    request: Request,
    absent: set[str],
    timeout: float,
    started: float,
) -> Report:
    """`absent` are sharded tensors that are no part of the adapter, and are left out."""
    alone, left_out = Coordinator(), []
    if absent:
        embeddings = False if absent & set(view.plan.saved_in_doubt) else view.contents.save_embedding_layers
        view = ModelView(root, Contents(embeddings, save_trained_base_weights=False))
        message = (
            "Tensors of the base model that were trained, or may have been resized, are sharded and were not "
            "gathered, so the file holds the adapter without them. To include them, call the save on every "
            "rank and pass no state_dict."
        )
        left_out = [warning(Code.TRAINED_NOT_SAVED, message, file=request.directory, tensors=sorted(absent))]
        logger.warning("%s", *left_out)
    adapters = list(view.folders(request.selected_adapters))
    with coordinate(_PURPOSE, timeout, "", together=False):
        given = given_tensors(view, adapters, request.state_dict)
        is_unchecked = request.checks_base and request.is_main_process and view.history.base is None
        # Of a sharded base, a rank alone could not save what it finds.
        if is_unchecked and all(len(view.hold(t.live).peers) == 1 for t in view.plan.base.values()):
            view = _with_known_base(alone, root, view, adapters, given, request)
        snapshot = take_snapshot(alone, view, adapters, request.is_main_process, given)
        report = _finish(alone, snapshot, head, request, request.is_main_process, started)
    return Report(report.path, (*left_out, *report.findings))


def every_rank_advice(call: str) -> str:
    return (
        f"The adapter is sharded, so every rank must call {call}. Remove the `if rank == 0` or "
        "`if is_main_process` around the call; only one rank writes."
    )


def write_snapshot(snapshot: Snapshot, request: Request) -> dict[str, AdapterState]:
    """On a writer. Gives what was written, by folder."""
    view = snapshot.view
    images = {
        folder: snapshot.images[name] for name, folder in view.folders(request.selected_adapters).items()
    }
    for folder, image in images.items():
        if request.initial_adapter is not None:
            image = convert(image, request.initial_adapter)
        if not request.peft_prefix:
            image = image.changed(
                {k.removeprefix(PEFT_PREFIX): v for k, v in image.values.items()}, image.config
            )
        images[folder] = image
    write_adapters(view, request.directory, images, pickled=not request.safe_serialization)
    view.history.saved_on_request.update(image.digest for image in images.values())
    return images


def log_saved(directory: Path, images: Iterable[AdapterState], ranks: int, started: float) -> None:
    images = list(images)
    caveats = sorted({str(caveat.code) for image in images for caveat in image.record.caveats})
    logger.info(
        "%s %d tensors (%s) from %d rank%s in %.2f s%s: %s",
        "Saved" if caveats else "Saved and verified",
        sum(len(image.values) for image in images),
        size_text(sum(image.size for image in images)),
        ranks,
        "s" if ranks > 1 else "",
        time.perf_counter() - started,
        f", which as they are do not give back the live model ({', '.join(caveats)})" if caveats else "",
        directory,
    )


def _finish(
    coordinator: Coordinator,
    snapshot: Snapshot,
    head: ValueHead,
    request: Request,
    writes: bool,
    started: float,
) -> Report:
    require_sound(coordinator, snapshot, request.aside or request.directory / names.FAILED)
    head_values = head.gather(coordinator, writes)

    def write() -> dict[str, AdapterState]:
        if not head_values:
            return write_snapshot(snapshot, request)
        with writing_head(trl_head_file(request.directory), head_values):
            return write_snapshot(snapshot, request)

    written = coordinator.agree(lambda: write() if writes else {})
    is_converted = request.initial_adapter is not None
    findings = [f for f in snapshot.warnings() if not (is_converted and f.code is Code.NEEDS_CONVERSION)]
    for finding in findings:
        snapshot.view.history.warn_once(finding)
    if written:
        log_saved(request.directory, written.values(), coordinator.size, started)
    return Report(str(request.directory), tuple(findings))


@contextlib.contextmanager
def _noting(request: Request) -> Iterator[None]:
    """Lets ranks that wait for this one raise its error too."""
    try:
        yield
    except Exception as error:
        _note(request, error)
        raise


def _note(request: Request, error: Exception | None = None) -> None:
    if request.passes_state_dict:
        announce_solo_save(error)
