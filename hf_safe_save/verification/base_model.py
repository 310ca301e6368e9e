"""The modules and shapes of a base model, built from its config on the meta device. No weights are read."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import os
import warnings
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from transformers.pytorch_utils import Conv1D

from hf_safe_save.checks import methods
from hf_safe_save.checks.against_base import BaseModel, Shape, adapted_modules
from hf_safe_save.checks.subject import BaseHint, Subject
from hf_safe_save.errors import fail
from hf_safe_save.findings import Code
from hf_safe_save.storage import names

_AUTO_CLASSES = {
    "CAUSAL_LM": "AutoModelForCausalLM",
    "FEATURE_EXTRACTION": "AutoModel",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
    "SEQ_2_SEQ_LM": "AutoModelForSeq2SeqLM",
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
}
# LoRA has rules of its own. The others would load files that the config names.
_NOT_BUILT = methods.LORA_METHODS | methods.PROMPT_METHODS | {"SHADOW", "XLORA"}


class Base:
    def __init__(self, name: str) -> None:
        self.name = name
        self._models: dict[str, Any] = {}
        # Older releases of transformers guess a model from such a folder's name.
        if os.path.isdir(name) and not os.path.isfile(os.path.join(name, names.MODEL_CONFIG)):
            raise fail(Code.CANNOT_CHECK, f"The base model's folder has no {names.MODEL_CONFIG}.", file=name)
        try:
            self._config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        # Each release of transformers and of the Hub's client raises other classes.
        except Exception as refusal:
            reason = str(refusal).strip().partition("\n")[0][:300]
            raise fail(
                Code.CANNOT_CHECK, f"The base model's config cannot be loaded: {reason}", file=name
            ) from None

    @property
    def hint(self) -> BaseHint:
        return BaseHint(self._config.to_dict())

    def model_for(self, subject: Subject) -> Any:
        """One config serves several classes, whose module names differ. The adapter's own fit best."""
        config = subject.config
        classes = [
            str(config.mapping("auto_mapping").get("base_model_class")),
            _AUTO_CLASSES.get(config.text("task_type") or "", ""),
            *(self._config.architectures or ()),
        ]
        models = [model for name in classes if (model := self._build(name)) is not None]
        if not models:
            models = [model for name in ("AutoModelForCausalLM", "AutoModel") if (model := self._build(name))]
        if not models:
            raise fail(
                Code.CANNOT_CHECK, "transformers cannot build a model from its config.", file=self.name
            )
        # An adapter from before the modules were renamed may have more names in common with another class.
        if models[0] is self._models[classes[0]] and _renames_modules(models[0]):
            return models[0]
        adapted = adapted_modules(subject)
        return max(models, key=lambda model: len(adapted & dict(model.named_modules()).keys()))

    def describe_for(self, subject: Subject) -> BaseModel:
        model = self.model_for(subject)
        modules = dict(model.named_modules(remove_duplicate=False))
        ends = []
        for getter in ("get_input_embeddings", "get_output_embeddings"):
            with contextlib.suppress(NotImplementedError, AttributeError):
                ends.append(getattr(model, getter)())
        hidden = getattr(self._config, "hidden_size", None)
        first = {id(tensor): name for name, tensor in model.named_parameters()}
        return BaseModel(
            self.name,
            frozenset(modules),
            {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()},
            dict(_widths(model)),
            frozenset(
                name
                for name, module in modules.items()
                if any(module is end for end in ends) or methods.is_embedding(f"{name}.weight")
            ),
            hidden if ends and getattr(ends[0], "embedding_dim", None) == hidden else None,
            _renames_modules(model),
            _shapes_that_peft_builds(model, subject),
            {name: first[id(tensor)] for name, tensor in model.named_parameters(remove_duplicate=False)},
        )

    def _build(self, class_name: str) -> Any:
        if class_name not in self._models:
            self._models[class_name] = None
            # A class that does not take this config is not the adapter's.
            with contextlib.suppress(Exception), torch.device("meta"), warnings.catch_warnings():
                warnings.simplefilter("ignore")
                kind, config = getattr(transformers, class_name), copy.deepcopy(self._config)
                if class_name in _AUTO_CLASSES.values():
                    self._models[class_name] = kind.from_config(config, trust_remote_code=False)
                elif issubclass(kind, transformers.PreTrainedModel):
                    # One tower of a model, such as CLIPVisionModel, takes its own part of the config.
                    parts = (config, *vars(config).values())
                    self._models[class_name] = kind(
                        next(c for c in parts if isinstance(c, kind.config_class))
                    )
        return self._models[class_name]


def _widths(model: Any) -> Iterator[tuple[str, tuple[int, int]]]:
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Linear):
            yield name, (module.in_features, module.out_features)
        elif isinstance(module, (torch.nn.Embedding, Conv1D)):
            yield name, (module.weight.shape[0], module.weight.shape[1])


def _renames_modules(model: Any) -> bool:
    try:
        from transformers.conversion_mapping import get_checkpoint_conversion_mapping
    except ImportError:
        return bool(getattr(model, "_checkpoint_conversion_mapping", None))
    return any(map(get_checkpoint_conversion_mapping, (model.config.model_type, type(model).__name__)))


def _shapes_that_peft_builds(model: Any, subject: Subject) -> dict[str, Shape]:
    method = subject.config.method
    if method in _NOT_BUILT or method not in methods.PREFIXES:
        return {}
    import peft

    # Some methods compute on the base's values, which the meta device lacks. They get the check of names.
    with contextlib.suppress(Exception), torch.device("meta"), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        kind = peft.PEFT_TYPE_TO_CONFIG_MAPPING[method]
        known = {field.name for field in dataclasses.fields(kind) if field.init}
        config = kind(**{key: value for key, value in subject.config.fields.items() if key in known})
        built = peft.get_peft_model(copy.deepcopy(model), config)
        tensors = peft.get_peft_model_state_dict(built, save_embedding_layers=False)
        return {name: tuple(tensor.shape) for name, tensor in tensors.items()}
    return {}
