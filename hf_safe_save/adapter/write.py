"""Step 4 of a save, on a writer: put adapters into their folders, proven, with PEFT's model card."""

from __future__ import annotations

import shutil
from collections.abc import Mapping
from pathlib import Path

import peft
import torch

from hf_safe_save.adapter.shadow_model import config_text
from hf_safe_save.adapter.state import AdapterState, value_from
from hf_safe_save.adapter.view import ModelView
from hf_safe_save.checks.proof import compare
from hf_safe_save.distributed.host_memory import describe
from hf_safe_save.errors import fail
from hf_safe_save.findings import Code
from hf_safe_save.formats.digests import DigestRecord
from hf_safe_save.formats.safetensors import read_digests, stage_weights
from hf_safe_save.formats.tensors import TensorInfo
from hf_safe_save.recovery.conversion import described
from hf_safe_save.storage import atomic, names
from hf_safe_save.storage.atomic import Transaction


def write_adapters(
    view: ModelView, directory: Path, images: Mapping[str, AdapterState], *, pickled: bool = False
) -> None:
    """`images` is by folder, relative to `directory`. No final name changes until every file is proven."""
    if directory.is_file():
        raise fail(Code.BAD_ARGUMENT, "An adapter is saved to a folder, and this is a file.", file=directory)
    directory.mkdir(parents=True, exist_ok=True)
    with Transaction() as transaction:
        if isinstance(view.model, peft.PeftModel):
            transaction.stage_bytes(directory / names.MODEL_CARD, _model_card(view, directory))
        for relative, image in images.items():
            folder = directory / relative
            atomic.clear_temporaries(folder)
            transaction.stage_bytes(folder / names.CONFIG, config_text(image.config))
            if image.initial:
                first = DigestRecord(described(image.initial), image.record.config)
                factors = {key: piece.read() for key, piece in image.initial.items()}
                stage_weights(transaction, folder / names.INITIAL_WEIGHTS, first, factors)
            if pickled:
                stage_pickle(transaction, folder / names.PICKLED_WEIGHTS, image)
            else:
                data = {key: value.data.data for key, value in image.values.items()}
                stage_weights(transaction, folder / names.WEIGHTS, image.record, data)
        transaction.commit()
    for relative in (relative for relative, image in images.items() if not image.initial):
        (directory / relative / names.INITIAL_WEIGHTS).unlink(missing_ok=True)
    if not isinstance(view.model, peft.PeftModel) and view.model.can_generate():
        view.model.generation_config.save_pretrained(directory)
    for relative in images if pickled else ():
        # PEFT would load an older safetensors file in place of this one.
        (directory / relative / names.WEIGHTS).unlink(missing_ok=True)


def load_tensors(path: Path) -> dict[str, torch.Tensor]:
    if path.suffix == ".safetensors":
        from safetensors.torch import load_file

        return load_file(path)
    tensors: dict[str, torch.Tensor] = torch.load(path, map_location="cpu", weights_only=True)
    return tensors


def describe_file(path: Path) -> list[TensorInfo]:
    """With digests computed from the bytes on disk."""
    if path.suffix == ".safetensors":
        return read_digests(path).tensors
    return [describe(key, tensor, value_from(tensor).digest) for key, tensor in load_tensors(path).items()]


def stage_pickle(transaction: Transaction, path: Path, image: AdapterState) -> None:
    def prove(temporary: Path) -> None:
        if compare(image.record.tensors, describe_file(temporary)):
            raise fail(Code.READ_BACK_DIFFERS, "The tensors read back are not those written.", file=path)

    tensors = {key: value.tensor() for key, value in image.values.items()}
    transaction.stage(path, lambda file: torch.save(tensors, file), prove)


def _model_card(view: ModelView, directory: Path) -> bytes:
    """PEFT's, rendered once: the template takes longer than writing a small adapter does."""
    path = directory / names.MODEL_CARD
    present = path.read_bytes() if path.is_file() else None
    cards = view.history.model_cards
    subject = repr((getattr(view.model, "model_tags", None), [a.config for a in view.plan.adapters.values()]))
    if (present, subject) not in cards:
        scratch = atomic.temporary_name(directory)
        scratch.mkdir()
        try:
            if present is not None:
                (scratch / names.MODEL_CARD).write_bytes(present)
            view.model.create_or_update_model_card(str(scratch))
            card = (scratch / names.MODEL_CARD).read_bytes()
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
        if len(cards) > 8:
            cards.clear()
        cards[present, subject] = cards[card, subject] = card
    return cards[present, subject]
