"""`save_adapter`, which is also what a guarded model's `save_pretrained` does.

Every save, a checkpoint's too, is `take_sound_snapshot` on the ranks that take part, then `write_snapshot` on
those that write. The rest of this file finds out which ranks those are, and follows PEFT's arguments.
"""

from __future__ import annotations

import contextlib
import functools
import os
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from types import EllipsisType
from typing import Any, Literal

import torch
from peft import PeftModel
from torch import nn
from transformers import PreTrainedModel

from hf_safe_save.adapter.base_check import check_base, forget_unless_shared
from hf_safe_save.adapter.history import history_of
from hf_safe_save.adapter.peft_root import PeftRoot, find_roots
from hf_safe_save.adapter.plan import Contents
from hf_safe_save.adapter.snapshot import (
    Overrides,
    Snapshot,
    overridden,
    take_snapshot,
    take_sound_snapshot,
    warnings_of,
)
from hf_safe_save.adapter.state import convert, factors_in
from hf_safe_save.adapter.value_head import ValueHead, trl_head_file, writing_head
from hf_safe_save.adapter.view import ModelView
from hf_safe_save.distributed.coordinator import (
    Coordinator,
    announce_solo_save,
    await_solo_save,
    checked_timeout,
    coordinate,
    global_rank,
)
from hf_safe_save.distributed.staging import Staging, now_or_later
from hf_safe_save.errors import SafeSaveError, fail
from hf_safe_save.findings import Code, Report, size_text, warning
from hf_safe_save.formats.tensors import LazyTensor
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
    # Whether to compare the base with the stored one first, if no Trainer has done so.
    checks_base: bool = True
    # Called on every rank that takes part, in place of the writing. It is told whether this rank would write.
    write_with: Callable[[ModelView, Snapshot, bool], object] | None = None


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

    Call it on every rank if the adapter is sharded. If it is not, no other rank is needed. The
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
    """Serves one request, alone if this rank has all that it needs, and otherwise with all ranks."""
    announce = announce_solo_save if request.passes_state_dict else lambda exception=None: None
    try:
        saving = Coordinator().agree(lambda: _Save(ModelView(root, contents), request))
        if saving.can_go_alone and (saving.overrides or not saving.out_of_reach):
            report = saving.run_alone(timeout)
            announce()
            return report
    except Exception as exception:
        announce(exception)
        raise

    advice = every_rank_advice("save_pretrained() or save_adapter()")
    got_nothing = request.passes_state_dict and not (request.state_dict and request.is_main_process)
    if got_nothing and await_solo_save(_PURPOSE, timeout, advice):
        return Report(str(request.directory))
    with contextlib.ExitStack() as stack:
        try:
            coordinator = stack.enter_context(coordinate(_PURPOSE, timeout, advice))
        except SafeSaveError:
            if not saving.can_go_alone:
                raise
            return saving.run_alone(timeout)
        node = int(os.environ.get("LOCAL_RANK", 0)) - coordinator.rank if each_node else 0
        return saving.run(coordinator, node)


def serve(view: ModelView, snapshot: Snapshot, request: Request) -> None:
    """Serves a request on one rank, from a sound snapshot that all ranks have taken just before."""
    if snapshot.states and request.is_main_process:
        snapshot = replace(snapshot, started=time.perf_counter())
        if overrides := view.overrides_in(request.state_dict, snapshot.adapters):
            snapshot = overridden(view, snapshot, overrides)
        _write_as_requested(view, snapshot, request)


def every_rank_advice(call: str) -> str:
    return (
        f"The adapter is sharded, so every rank must call {call}. Remove the `if rank == 0` or "
        "`if is_main_process` around the call; only one rank writes."
    )


class _Save:
    """One rank's part in a request. Making one needs no other rank."""

    def __init__(self, view: ModelView, request: Request) -> None:
        self._view, self._request = view, request
        self._adapters = list(view.folders(request.selected_adapters))
        self.overrides = view.overrides_in(request.state_dict, self._adapters)
        self._head = ValueHead(view.root, request.state_dict)
        self.out_of_reach = view.out_of_reach(self._adapters) - self.overrides.keys()
        # What stock PEFT would not have saved either is not worth failing for.
        self.can_go_alone = not self._head.is_out_of_reach and self.out_of_reach <= view.plan.additions()

    def run(self, coordinator: Coordinator, node: int = 0) -> Report:
        """All ranks of `coordinator` call this. The first of each `node` that names a folder writes it."""
        request = self._request
        folder = [os.path.abspath(request.directory), node] if request.is_main_process else None

        def assign(answers: list[Any]) -> tuple[list[int], bool]:
            folders, unchecked = zip(*answers, strict=True)
            return [coordinator.ranks[folders.index(f)] for f in folders if f], any(unchecked)

        writers, checks_base = coordinator.decide(
            lambda: [
                folder,
                request.checks_base and can_check_base(coordinator, self._view, request.is_main_process),
            ],
            assign,
        )
        if checks_base:
            factors = coordinator.agree(lambda: factors_in(request.initial_adapter))
            self._view = check_before_saving(coordinator, self._view, self._adapters, self.overrides, factors)
        view, writes, aside = self._view, coordinator.rank in writers, request.directory / names.FAILED
        snapshot = take_sound_snapshot(coordinator, view, self._adapters, writes, aside, self.overrides)
        head = self._head.gather(coordinator, writes)

        def write() -> None:
            with writing_head(trl_head_file(request.directory), head) if head else contextlib.nullcontext():
                _write_as_requested(view, snapshot, request)

        if request.write_with is not None:
            # It may have collectives of its own, so it runs outside a round.
            theirs = functools.partial(request.write_with, view, snapshot, writes)
            if coordinator.size > 1:
                coordinator.outside(theirs)
            else:
                theirs()
        coordinator.agree(write if writes and request.write_with is None else lambda: None)
        findings = warnings_of(view, snapshot)
        for finding in findings:
            view.history.warn_once(finding)
        return Report(str(request.directory), tuple(findings))

    def run_alone(self, timeout: float) -> Report:
        """Leaves out what is out of this rank's reach, none of which is part of the adapter."""
        view, directory = self._view, self._request.directory
        with coordinate(_PURPOSE, timeout, "", together=False) as alone:
            if not self.out_of_reach:
                return self.run(alone)
            message = (
                "Tensors of the base model that were trained, or may have been resized, are sharded and were "
                "not gathered, so the file holds the adapter without them. To include them, call the save on "
                "every rank and pass no state_dict."
            )
            absent = self.out_of_reach
            left_out = warning(Code.TRAINED_NOT_SAVED, message, file=directory, tensors=sorted(absent))
            logger.warning("%s", left_out)
            embeddings = absent.isdisjoint(view.plan.saved_in_doubt) and view.contents.save_embedding_layers
            lesser = ModelView(view.root, Contents(embeddings, save_trained_base_weights=False))
            report = _Save(lesser, self._request).run(alone)
        return Report(report.path, (left_out, *report.findings))


def can_check_base(coordinator: Coordinator, view: ModelView, writes: bool) -> bool:
    """Whether the base is still unchecked, and the ranks that take part can check it."""
    if view.history.base is not None:
        return False
    # Of a sharded base, a rank alone could not save what it finds.
    shards = (view.read_shard(tensor.live) for tensor in view.plan.base.values())
    return coordinator.size > 1 or (writes and all(len(shard.peers) == 1 for shard in shards))


def check_before_saving(
    coordinator: Coordinator,
    view: ModelView,
    adapters: list[str],
    overrides: Overrides | None = None,
    first_factors: Mapping[str, LazyTensor] | None = None,
) -> ModelView:
    """For a save outside training.

    What the check finds may add tensors to the file, so it gives a new view.
    """
    root, contents = view.root, view.contents
    forget_unless_shared(coordinator, view.history)
    view = coordinator.agree(lambda: ModelView(root, contents))
    snapshot = take_snapshot(coordinator, view, adapters, coordinator.leads, overrides)
    for notice in check_base(coordinator, view, snapshot, first_factors=first_factors):
        if global_rank() == 0:
            logger.info("%s", notice)
    return coordinator.agree(lambda: ModelView(root, contents))


def _write_as_requested(view: ModelView, snapshot: Snapshot, request: Request) -> None:
    states = {name: snapshot.states[name] for name in view.folders(request.selected_adapters)}
    if request.initial_adapter is not None:
        states = {name: convert(state, request.initial_adapter) for name, state in states.items()}
    if not request.peft_prefix:
        states = {name: state.without_prefix() for name, state in states.items()}
    snapshot = replace(snapshot, states=states)
    write_snapshot(view.root, snapshot, request.directory, pickled=not request.safe_serialization)
    view.history.saved_on_request.update(state.digest for state in states.values())


def write_snapshot(
    root: PeftRoot, snapshot: Snapshot, directory: Path, *, pickled: bool, staging: Staging | None = None
) -> None:
    """The second half of every save, on a writer: the adapters, proven, and what stock puts beside them."""
    if directory.is_file():
        raise fail(Code.BAD_ARGUMENT, "An adapter is saved to a folder, and this is a file.", file=directory)
    directory.mkdir(parents=True, exist_ok=True)
    is_pefts = isinstance(root.model, PeftModel)
    model_card = _model_card(root, directory) if is_pefts else None
    now_or_later(staging, lambda: snapshot.write(directory, pickled=pickled, model_card=model_card))
    if not is_pefts and can_generate(root.model):
        root.model.generation_config.save_pretrained(directory)
    now_or_later(staging, lambda: log_saved(directory, snapshot))


def can_generate(model: Any) -> bool:
    """diffusers' models hold adapters as transformers' do, and have no such method."""
    return isinstance(model, PreTrainedModel) and bool(model.can_generate())


def log_saved(directory: Path, snapshot: Snapshot) -> None:
    tensors = [tensor for state in snapshot.states.values() for tensor in state.tensors.values()]
    caveats = sorted({str(c.code) for state in snapshot.states.values() for c in state.record.caveats})
    logger.info(
        "%s %d tensors (%s) from %d rank%s in %.2f s%s: %s",
        "Saved" if caveats else "Saved and verified",
        len(tensors),
        size_text(sum(tensor.data.size for tensor in tensors)),
        snapshot.ranks,
        "s" if snapshot.ranks > 1 else "",
        time.perf_counter() - snapshot.started,
        f", which as they are do not give back the live model ({', '.join(caveats)})" if caveats else "",
        directory,
    )


def _model_card(root: PeftRoot, directory: Path) -> bytes:
    """PEFT's update of the folder's card, rendered once: that takes longer than writing a small adapter."""
    model, cards, path = root.model, history_of(root).model_cards, directory / names.MODEL_CARD
    present = path.read_bytes() if path.is_file() else None
    subject = repr((getattr(model, "model_tags", None), list(map(vars, model.peft_config.values()))))
    if (present, subject) not in cards:
        with tempfile.TemporaryDirectory(prefix="hf_safe_save.") as scratch:
            if present is not None:
                Path(scratch, names.MODEL_CARD).write_bytes(present)
            model.create_or_update_model_card(scratch)
            card = Path(scratch, names.MODEL_CARD).read_bytes()
        if len(cards) > 8:
            cards.clear()
        cards[present, subject] = cards[card, subject] = card
    return cards[present, subject]
