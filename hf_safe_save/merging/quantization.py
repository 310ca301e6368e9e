"""The values that a base had in training, if bitsandbytes had quantized it: in its files, or as it loaded."""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from transformers.pytorch_utils import Conv1D

from hf_safe_save.adapter.rewriting import rewrites_when_loaded
from hf_safe_save.base.building import reason_of
from hf_safe_save.base.keys import read_stored
from hf_safe_save.base.settings import plain_fields
from hf_safe_save.distributed.host_memory import dtype_name
from hf_safe_save.errors import SafeSaveError, fail
from hf_safe_save.findings import Code, Finding, note, warning
from hf_safe_save.formats.bounded_json import read_object
from hf_safe_save.formats.tensors import StoredTensor
from hf_safe_save.loading.adapters import Adapter
from hf_safe_save.storage import names

# The settings that decide which values a weight gets.
_DECIDING = ("load_in_4bit", "bnb_4bit_quant_type", "bnb_4bit_use_double_quant")
_ANOTHER_MODEL = "another model than was trained"


class Quantization(NamedTuple):
    """How training quantized a base that is stored unquantized."""

    settings: Mapping[str, Any]
    # The type to which the weights were cast first.
    dtype: torch.dtype | None

    def round_trips(self, outline: Any) -> dict[str, Callable[[torch.Tensor], torch.Tensor]]:
        """For each weight that transformers quantizes, a function that does so and dequantizes it again.

        `outline` is the model without weights.
        """
        with _repeating():
            from bitsandbytes.nn import Linear4bit, Linear8bitLt
            from transformers.quantizers import AutoHfQuantizer

            config = transformers.BitsAndBytesConfig.from_dict(plain_fields(self.settings))
            model = copy.deepcopy(outline)
            AutoHfQuantizer.from_config(config, pre_quantized=False).preprocess_model(
                model, device_map=None, keep_in_fp32_modules=list(model._keep_in_fp32_modules or ())
            )
        return {
            f"{path}.weight": functools.partial(
                self._round_trip,
                module.weight if isinstance(module, Linear4bit) else None,
                isinstance(outline.get_submodule(path), Conv1D),
            )
            for path, module in model.named_modules()
            if isinstance(module, (Linear4bit, Linear8bitLt))
        }

    def _round_trip(self, in_4_bits: Any, is_transposed: bool, weight: torch.Tensor) -> torch.Tensor:
        weight = (weight.T if is_transposed else weight).to(self.dtype or weight.dtype).contiguous()
        with _repeating():
            from bitsandbytes import functional

            if in_4_bits is None:
                weight = functional.int8_vectorwise_dequant(
                    *functional.int8_vectorwise_quant(weight.half())[:2]
                )
            else:
                options = {
                    k: getattr(in_4_bits, k) for k in ("blocksize", "compress_statistics", "quant_type")
                }
                weight = functional.dequantize_4bit(*functional.quantize_4bit(weight, **options)).view_as(
                    weight
                )
        return weight.T if is_transposed else weight


def quantization_to_repeat(
    adapter: Adapter, base: Path, original_base: bool, findings: list[Finding]
) -> Quantization | None:
    """None if the base's files have the values to merge into. Raises if those cannot be had."""
    record = adapter.subject.record
    settings = (record.model.quantization if record and record.model else None) or {}
    was_quantized = bool(settings or (record and record.base.dtype == "quantized"))
    if stored := read_object(base / names.MODEL_CONFIG).get("quantization_config"):
        is_known = record is not None and record.base.dtype is not None
        if not _is_bitsandbytes(stored) or original_base:
            raise stored_quantized(base)
        is_other = any(settings[k] != stored[k] for k in _DECIDING if k in settings and k in stored)
        if is_other or (is_known and not was_quantized):
            message = "The base is stored quantized, and not as training had it. Name that base with --base."
            raise fail(Code.BASE_MISMATCH, message, file=base)
    elif not was_quantized:
        return None
    elif original_base:
        message = (
            f"Training saw the base quantized, so with --original-base this is {_ANOTHER_MODEL}. Evaluate it."
        )
        findings.append(warning(Code.TRAINED_QUANTIZED, message))
        return None
    elif not settings:
        raise _cannot_repeat("the save did not record how it was done.")
    elif not _is_bitsandbytes(settings):
        raise _cannot_repeat(f"it was done by {settings.get('quant_method')!r:.60}, not by bitsandbytes.")
    if rewrites_when_loaded(adapter.fields) or (record and record.base.converted_from):
        raise _cannot_repeat("the adapter's initialization then rewrote the quantized weights.")
    how = "--original-base, with the unquantized model as --base," if stored else "--original-base"
    message = (
        f"Merged into the quantized base that training saw, dequantized. {how} gives {_ANOTHER_MODEL}, "
        "which may score better."
    )
    findings.append(note(Code.TRAINED_QUANTIZED, message))
    dtype = record.model.dtype if record and record.model else None
    return None if stored else Quantization(settings, getattr(torch, dtype) if dtype else None)


def stored_quantized(base: Path) -> SafeSaveError:
    message = (
        "The base is stored quantized. Only bitsandbytes' formats can be read, and they do not have the "
        "original weights. Name the unquantized model with --base, and pass --original-base."
    )
    return fail(Code.NOT_MERGEABLE, message, file=base)


def unpacked(
    files: Mapping[str, StoredTensor], dtype: str
) -> tuple[dict[str, StoredTensor], dict[str, Callable[[], torch.Tensor]]]:
    """The files' tensors as if none were quantized, and for each that is, the function that alone reads it.

    `dtype` is for 8-bit weights, which do not say what type they had.
    """
    tensors, readers = dict(files), dict[str, Callable[[], torch.Tensor]]()
    for marker in files:
        key, _, kind = marker.partition(".quant_state.bitsandbytes__")
        if kind and key in files:
            parts = ("absmax", "quant_map", "nested_absmax", "nested_quant_map", marker[len(key) + 1 :])
            state = {part: tensors.pop(f"{key}.{part}") for part in parts if f"{key}.{part}" in tensors}
            known = _state_of(state)
            tensors[key] = files[key]._replace(dtype=dtype_name(known.dtype), shape=tuple(known.shape))
            readers[key] = functools.partial(_from_4_bits, files[key], state)
        elif marker.endswith(".SCB") and (key := f"{marker[:-3]}weight") in files:
            tensors.pop(f"{marker[:-3]}weight_format", None)
            tensors[key] = files[key]._replace(dtype=dtype)
            readers[key] = functools.partial(_from_8_bits, files[key], tensors.pop(marker))
    return tensors, readers


def _state_of(parts: Mapping[str, StoredTensor]) -> Any:
    with _reading(next(iter(parts.values())).path):
        from bitsandbytes.functional import QuantState

        return QuantState.from_dict({name: read_stored(part) for name, part in parts.items()}, "cpu")


def _from_4_bits(codes: StoredTensor, parts: Mapping[str, StoredTensor]) -> torch.Tensor:
    state = _state_of(parts)
    with _reading(codes.path):
        from bitsandbytes.functional import dequantize_4bit

        # Its native code trusts these sizes, and would read past the end of a tensor.
        count = state.shape.numel()
        is_nested_sound = not state.nested or (
            state.state2.absmax.numel() == -(-state.absmax.numel() // state.state2.blocksize)
            and state.state2.code.numel() == 256
        )
        if (codes.size, state.absmax.numel()) != (
            -(-count // 2),
            -(-count // state.blocksize),
        ) or not is_nested_sound:
            raise ValueError("the codes and their scales do not fit the weight's shape")
        weight: torch.Tensor = dequantize_4bit(read_stored(codes).view(-1, 1), state)
        return weight.view(state.shape)


def _from_8_bits(codes: StoredTensor, scales: StoredTensor) -> torch.Tensor:
    with _reading(codes.path):
        return read_stored(codes) * (read_stored(scales).view(-1, 1) / 127)


def _is_bitsandbytes(settings: Any) -> bool:
    # Early releases of transformers name no method.
    return isinstance(settings, dict) and (
        settings.get("quant_method") == "bitsandbytes"
        or any(settings.get(f"load_in_{bits}bit") for bits in (4, 8))
    )


def _cannot_repeat(reason: str) -> SafeSaveError:
    message = (
        f"Training saw the base quantized, and that cannot be repeated here: {reason} Pass --original-base "
        f"to merge into the unquantized base, which gives {_ANOTHER_MODEL}."
    )
    return fail(Code.NOT_MERGEABLE, message)


@contextlib.contextmanager
def _repeating() -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:  # bitsandbytes is not installed, or does not take these settings on a CPU.
        raise _cannot_repeat(reason_of(error)) from None


@contextlib.contextmanager
def _reading(file: Path) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:  # bitsandbytes is not installed, or the file is damaged.
        message = (
            f"bitsandbytes is needed to read this base, and did not: {reason_of(error)} To do without it, "
            "name the unquantized model with --base, and pass --original-base."
        )
        raise fail(Code.NOT_MERGEABLE, message, file=file) from None
