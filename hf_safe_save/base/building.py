"""Builds a base model without its weights, and has PEFT put an adapter on it."""

from __future__ import annotations

import contextlib
import copy
import random
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import peft
import torch
import transformers
from torch.overrides import TorchFunctionMode
from transformers.integrations import deepspeed

from hf_safe_save.checks import methods

# These methods load other files when they are built.
NOT_BUILT = frozenset({"SHADOW", "XLORA"})


@contextlib.contextmanager
def undisturbed(seed: int = 0) -> Iterator[None]:
    """For building a model as a new process would, on one rank alone, without a trace in this one.

    Training depends on the host's random state. Under ZeRO-3, building a layer may start a collective.
    """
    states = random.getstate(), np.random.get_state(), deepspeed._hf_deepspeed_config_weak_ref
    deepspeed.unset_hf_deepspeed_config()
    try:
        with torch.random.fork_rng(devices=[]), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            torch.default_generator.manual_seed(seed)
            yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        deepspeed._hf_deepspeed_config_weak_ref = states[2]


@contextlib.contextmanager
def without_weights() -> Iterator[None]:
    """Tensors that are made inside take no memory, and have no values."""
    with undisturbed(), torch.device("meta"), _NoInitialization():
        yield


class _NoInitialization(TorchFunctionMode):
    """Drawing values for a tensor that has none takes a third of the time of building a model."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "__module__", None) == "torch.nn.init":
            tensor = args[0] if args else kwargs["tensor"]
            if tensor.is_meta:
                return tensor
        return func(*args, **kwargs)


def build(kind: Any, config: Any) -> Any:
    """A model of the class `kind` without weights. It has a copy of `config`, which building may change."""
    with without_weights():
        return kind(copy.deepcopy(config))


def model_class(name: object) -> Any:
    """transformers' own model of that name, or None. A name from a file can lead to no other code."""
    try:
        kind = getattr(transformers, name) if isinstance(name, str) and name.isidentifier() else None
    except (AttributeError, ImportError, RuntimeError):
        return None
    return kind if isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel) else None


def adapter_config(fields: Mapping[str, Any]) -> Any:
    """An adapter's config object, as PEFT makes it from the fields of adapter_config.json."""
    config = peft.PeftConfig.from_peft_type(**copy.deepcopy(dict(fields)))
    # By this PEFT knows the adapters of its early releases, some of which it converts.
    config._peft_version_missing = "peft_version" not in fields
    return config


def put_adapter(
    model: Any, fields: Mapping[str, Any], name: str = "default", *, custom_modules: Any = None
) -> Any:
    """The PeftModel that this config makes of `model`, which is changed. It raises whatever PEFT raises.

    A model that is a PeftModel already gets one more adapter.
    """
    config = adapter_config({**fields, "inference_mode": False, "base_model_name_or_path": None})
    if custom_modules:
        config._custom_modules = custom_modules
    if isinstance(model, peft.PeftModel):
        model.add_adapter(name, config)
        return model
    return peft.get_peft_model(model, config, name)


def put_weightless_adapter(
    model: Any, fields: Mapping[str, Any], name: str = "default", **options: Any
) -> Any:
    """The same, on a model from `build`."""
    # These initializations need values, and change no shape.
    plain = {"init_lora_weights": True} if isinstance(fields.get("init_lora_weights"), str) else {}
    with without_weights():
        return put_adapter(model, {**fields, **plain}, name, **options)


def saved_shapes(model: Any, name: str = "default") -> dict[str, tuple[int, ...]]:
    """The tensors that PEFT would save of a weightless model's adapter, and so looks for in a file."""
    with without_weights():
        saved = peft.get_peft_model_state_dict(model, None, name, save_embedding_layers=False)
    return {key: tuple(tensor.shape) for key, tensor in saved.items()}


def name_in_model(key: str) -> str:
    """The name in the base model of a tensor that PEFT has wrapped, or has saved."""
    name = methods.in_base(key)
    for wrapper in (".token_adapter.", ".base_layer.", ".original_module."):
        while wrapper in name:
            name = name.replace(wrapper, ".")
    return name


def names_in_model(key: str) -> tuple[str, str]:
    """Both names that it may be: prompt learning has one wrapper less, so "model." may be the base's."""
    return name_in_model(key), f"model.{name_in_model(key)}"


def embedding_layers(model: Any) -> list[Any]:
    """The input embedding and the output layer, with None for one that the model lacks."""
    layers = []
    for getter in ("get_input_embeddings", "get_output_embeddings"):
        try:
            layers.append(getattr(model, getter)())
        except (AttributeError, NotImplementedError):
            layers.append(None)
    return layers


def vocabulary_of(config: Any) -> int | None:
    """The vocabulary size in a model's config, or in that of its text model."""
    size = getattr(config, "vocab_size", None)
    if size is None and hasattr(config, "get_text_config"):
        try:
            size = getattr(config.get_text_config(), "vocab_size", None)
        except ValueError:
            # The model has several text configs, and so no one vocabulary.
            return None
    return size if isinstance(size, int) else None


def dtype_field(config: Any) -> str:
    """What this release of transformers calls a model's type, in its config and in `from_pretrained`."""
    # By the class, where the old name has become a property: a file may have either field.
    return "dtype" if hasattr(type(config), "torch_dtype") else "torch_dtype"


def reason_of(error: BaseException) -> str:
    """Another library's exception, as a sentence of bounded length."""
    return f"{type(error).__name__}: {' '.join(str(error).split())[:400].rstrip('.')}."
