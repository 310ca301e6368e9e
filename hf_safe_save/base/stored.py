"""A base model in a folder: the model that a saved adapter makes of it, and whether it is that adapter's.

The model is built without weights. Of those in the files, only samples are read.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.pytorch_utils import Conv1D

from hf_safe_save.base import building, settings
from hf_safe_save.base.keys import KeyMap, conversions_of
from hf_safe_save.checks import methods
from hf_safe_save.checks.against_base import BaseModel, Shape, adapted_modules
from hf_safe_save.checks.subject import BaseHint, Subject
from hf_safe_save.errors import fail
from hf_safe_save.findings import Code, Finding, error, note, sample, warning
from hf_safe_save.formats.bounded_json import read_object
from hf_safe_save.formats.fingerprint import FLOATS, Sample, mismatches, stored_sample
from hf_safe_save.formats.model_record import ModelRecord
from hf_safe_save.formats.tensors import StoredTensor
from hf_safe_save.formats.weights import model_weights_in
from hf_safe_save.storage import names

_AUTO_CLASSES = {
    "CAUSAL_LM": "AutoModelForCausalLM",
    "FEATURE_EXTRACTION": "AutoModel",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
    "SEQ_2_SEQ_LM": "AutoModelForSeq2SeqLM",
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
}
# LoRA has rules of its own.
_NOT_BUILT = methods.LORA_METHODS | methods.PROMPT_METHODS | building.NOT_BUILT
# What a script sets for a new head. People keep it by saving the model's config beside the adapter.
_OF_A_HEAD = ("id2label", "label2id", "problem_type", "pad_token_id")


class StoredBase:
    """`name` is what messages call it. Code in the folder is run only with `trust_remote_code`."""

    def __init__(self, folder: Path, name: str | None = None, *, trust_remote_code: bool = False) -> None:
        self.folder, self.name, self._trusts = folder, name or str(folder), trust_remote_code
        self._models: dict[str, Any] = {}
        # By the id of each of those: the config before building changed it, and the keys.
        self._configs: dict[int, Any] = {}
        self._keys: dict[int, KeyMap] = {}
        # Older releases of transformers guess a model from such a folder's name.
        if not (folder / names.MODEL_CONFIG).is_file():
            message = f"The base model's folder has no {names.MODEL_CONFIG}."
            raise fail(Code.CANNOT_CHECK, message, file=self.name)
        try:
            self._config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=self._trusts)
        # Each release of transformers raises other classes.
        except Exception as refusal:
            reason = str(refusal).strip().partition("\n")[0][:300]
            message = f"The base model's config cannot be loaded: {reason}"
            raise fail(Code.CANNOT_CHECK, message, file=self.name) from None

    @property
    def hint(self) -> BaseHint:
        return BaseHint(self._config.to_dict())

    @functools.cached_property
    def files(self) -> dict[str, StoredTensor]:
        """The tensors in its files. Empty if they cannot be read."""
        return model_weights_in(self.folder)

    def model_for(self, subject: Subject) -> Any:
        """The model as the adapter's script built it, but with the stored vocabulary. It is kept and shared.

        The adapter's record says how. Without one, its config and tensors tell the class and the labels.
        """
        record = subject.record.model if subject.record else None
        if record and (model := self._build(record.model_class, early_changes(record, self._config))):
            return model
        name, model = self._likeliest_class(subject)
        changes = early_changes(record, model.config) if record else _head_settings(subject, model)
        return self._build(name, changes) or model

    def config_for(self, subject: Subject) -> Any:
        """A new copy of the config from which `model_for` was built."""
        return copy.deepcopy(self._configs[id(self.model_for(subject))])

    def as_published(self) -> Any:
        """The model that its own config describes, without weights. None if that names no known class."""
        return next(filter(None, (self._build(name, {}) for name in self._config.architectures or ())), None)

    def config_as_stored(self, kind: Any) -> Any:
        """Its config, or the part of it that is of the class `kind`. Do not change it."""
        parts = (self._config, *vars(self._config).values())
        return next((part for part in parts if isinstance(part, kind)), self._config)

    def vocabulary_for(self, subject: Subject) -> int | None:
        """The size to which the adapter's script resized the embeddings. None if it did not."""
        model, record = self.model_for(subject), subject.record.model if subject.record else None
        weights = [getattr(end, "weight", None) for end in building.embedding_layers(model)]
        if record and record.vocab_size and weights[0] is not None:
            return record.vocab_size if record.vocab_size != len(weights[0]) else None
        state = model.state_dict(keep_vars=True)
        resized = (
            rows for name, rows, _ in _other_rows(subject, model) if any(state[name] is w for w in weights)
        )
        return next(resized, None)

    def keys_for(self, model: Any) -> KeyMap:
        """`model` is from `model_for`."""
        if id(model) not in self._keys:
            self._keys[id(model)] = KeyMap(self.files, model, model.state_dict())
        return self._keys[id(model)]

    def samples_for(self, subject: Subject) -> dict[str, Sample]:
        """Of those tensors in the adapter's fingerprint that the files hold as they are."""
        wanted = subject.record.base.fingerprint if subject.record else {}
        plain = self.keys_for(self.model_for(subject)).plain if wanted else {}
        found = {name: self.files[plain[name]] for name in wanted if name in plain}
        return {name: stored_sample(tensor) for name, tensor in found.items() if tensor.dtype in FLOATS}

    def compare(self, subject: Subject) -> Iterator[Finding]:
        """This base against what the adapter's save recorded of the one that it was trained on."""
        if subject.record is None or not subject.record.base.fingerprint:
            return
        recorded, samples = subject.record.base, self.samples_for(subject)
        changes = subject.record.model.config if subject.record.model else {}
        now = settings.computing_settings(read_object(self.folder / names.MODEL_CONFIG))
        now |= settings.computing_settings(changes)
        edited = [f"{k} is {now[k]} and was {v}" for k, v in recorded.settings.items() if now.get(k, v) != v]
        if not samples:
            message = (
                "The base model's weights are not on this machine under known names, so they were not "
                "compared."
            )
            yield note(Code.BASE_UNKNOWN, message, file=self.name)
        if changed := mismatches(recorded.fingerprint, samples):
            message = (
                f"The adapter was trained on another base than {self.name}: {len(changed)} of {len(samples)} "
                "sampled tensors have other values. Name the base, and the revision of it, that training "
                "loaded."
            )
            yield error(Code.BASE_MISMATCH, message, file=self.name, tensors=changed)
        elif edited:
            message = f"The config of {self.name} is not the one that training had: {sample(edited)}."
            yield warning(Code.BASE_DIFFERS, message, file=self.name)

    def describe_for(self, subject: Subject) -> BaseModel:
        model = self.model_for(subject)
        modules = dict(model.named_modules(remove_duplicate=False))
        ends = [end for end in building.embedding_layers(model) if end is not None]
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

    def _likeliest_class(self, subject: Subject) -> tuple[str, Any]:
        """One config serves several classes, whose module names differ. The adapter's own fit best."""
        config = subject.config
        classes = [
            str(config.mapping("auto_mapping").get("base_model_class")),
            _AUTO_CLASSES.get(config.text("task_type") or "", ""),
            *(self._config.architectures or ()),
        ]
        models = [(name, model) for name in classes if (model := self._build(name, {}))]
        models = models or [
            (n, m) for n in ("AutoModelForCausalLM", "AutoModel") if (m := self._build(n, {}))
        ]
        if not models:
            raise fail(
                Code.CANNOT_CHECK, "transformers cannot build a model from its config.", file=self.name
            )
        # An adapter from before the modules were renamed may have more names in common with another class.
        if models[0][0] == classes[0] and _renames_modules(models[0][1]):
            return models[0]
        adapted = adapted_modules(subject)
        return max(models, key=lambda entry: len(adapted & dict(entry[1].named_modules()).keys()))

    def _build(self, class_name: str, changes: dict[str, Any]) -> Any:
        """None if there is no such class, or if it does not take this config."""
        key = json.dumps([class_name, changes])
        if key not in self._models:
            self._models[key] = None
            with contextlib.suppress(Exception), building.without_weights():
                make, config = self._recipe(class_name)
                model = make(copy.deepcopy(settings.apply_changes(config, changes)))
                model._weight_conversions = conversions_of(model)
                self._models[key], self._configs[id(model)] = model, config
        return self._models[key]

    def _recipe(self, class_name: str) -> tuple[Callable[[Any], Any], Any]:
        """The function that builds such a model, and a copy of the stored config that it takes."""
        config = copy.deepcopy(self._config)
        remote = getattr(config, "auto_map", {}) if self._trusts else {}
        auto = next((name for name, target in remote.items() if str(target).endswith(f".{class_name}")), None)
        if auto := auto or (class_name if class_name in _AUTO_CLASSES.values() else None):
            return functools.partial(
                getattr(transformers, auto).from_config, trust_remote_code=self._trusts
            ), config
        kind = building.model_class(class_name)
        # One tower of a model, such as CLIPVisionModel, takes its own part of the config.
        own = next(part for part in (config, *vars(config).values()) if isinstance(part, kind.config_class))
        return kind, own


def early_changes(record: ModelRecord, config: Any) -> dict[str, Any]:
    """The recorded changes that are made to the stored `config` before the model is built and loaded."""
    rows = building.vocabulary_of(config)

    def is_late(path: str, value: Any) -> bool:
        # The stored embedding has no row for such a token.
        is_new_token = path.endswith("_token_id") and type(value) is int and rows and value >= rows
        return bool(path in record.set_late or settings.is_vocabulary(path) or is_new_token)

    return {path: value for path, value in record.config.items() if not is_late(path, value)}


def _other_rows(subject: Subject, model: Any) -> Iterator[tuple[str, int, int]]:
    """The model's tensors that the adapter has with another first length: name, that length, the model's."""
    state = model.state_dict()
    for key, tensor in subject.others.items():
        name, shape = next((n for n in building.names_in_model(key) if n in state), ""), tensor.info.shape
        if name in state and state[name].ndim == len(shape) > 0 and len(state[name]) != shape[0]:
            yield name, shape[0], len(state[name])


def _head_settings(subject: Subject, model: Any) -> dict[str, Any]:
    """For an adapter without a record: as many labels as its head has, and their names if those were kept."""
    count = getattr(model.config, "num_labels", None)
    labels = next((rows for _, rows, own in _other_rows(subject, model) if own == count), count)
    saved = read_object(Path(subject.file).with_name(names.MODEL_CONFIG))
    if isinstance(named := saved.get("id2label"), dict) and set(named) == set(map(str, range(labels or 0))):
        return {key: saved[key] for key in _OF_A_HEAD if saved.get(key) is not None}
    return {} if labels == count else {"num_labels": labels}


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
    # Some methods compute on the base's values, which this model lacks. They get the check of names.
    with contextlib.suppress(Exception), building.without_weights():
        built = building.put_weightless_adapter(copy.deepcopy(model), subject.config.fields)
        return building.saved_shapes(built)
    return {}
