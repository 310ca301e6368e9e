"""The merged model's config and generation config: those of the model that was trained."""

from __future__ import annotations

import copy
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import transformers

from hf_safe_save.base import settings
from hf_safe_save.base.building import reason_of, vocabulary_of
from hf_safe_save.errors import fail
from hf_safe_save.findings import Code
from hf_safe_save.formats.bounded_json import read_object
from hf_safe_save.merging.base import BaseWeights
from hf_safe_save.merging.inputs import Inputs
from hf_safe_save.storage import atomic, names

# Models read these as they run, so they counted in training even if the script set them after loading.
_READ_WHEN_RUN = re.compile(r"(.*\.)?(\w+_token_id|sliding_window)")
# These describe the base's files.
_OF_THE_FILES = ("quantization_config", "_pre_quantization_dtype", "transformers_weights")


def configs_in(config: Any) -> Iterator[Any]:
    """A model's config, and those of its parts."""
    yield config
    for value in vars(config).values():
        if isinstance(value, transformers.PretrainedConfig):
            yield from configs_in(value)


def trained_config(base: BaseWeights, inputs: Inputs) -> Any:
    """The config from which transformers builds a model that computes what the live one did."""
    config, record = copy.deepcopy(base.model.config), inputs.first.subject.record
    changes = record.model.config if record and record.model else {}
    late = {path: value for path, value in changes.items() if _READ_WHEN_RUN.fullmatch(path)}
    for _, part, key, value in settings.places_of(config, late):
        if key != "pad_token_id" or _has_row(config, value):
            setattr(part, key, value)
    # Training turns the cache off for its own sake, and a base that the run wrote has it so too.
    is_own = bool(record and record.base.own_folder)
    stored = {} if is_own else settings.fields_of(base.stored.config_as_stored(type(config)))
    caches = (path for path in settings.fields_of(config) if path.rpartition(".")[2] == "use_cache")
    settings.apply_changes(config, {path: stored.get(path, True) for path in caches})
    for part in configs_in(config):
        for key in _OF_THE_FILES:
            vars(part).pop(key, None)
    config.architectures = [type(base.model).__name__]
    return config


def write_configs(folder: Path, config: Any, inputs: Inputs) -> None:
    """`folder` has the tokenizer by now, and the adapter's generation config or else the base's."""
    record = inputs.first.subject.record.model if inputs.first.subject.record else None
    path = folder / names.GENERATION_CONFIG
    generation = copy.deepcopy(copied := read_object(path))
    if record and record.generation_config is not None:
        # A file that somebody has put beside the adapter is the later word.
        is_own = any((home / path.name).is_file() for home in inputs.folders)
        recorded = settings.plain_fields(record.generation_config)
        if recorded.get("use_cache") is False:
            del recorded["use_cache"]
        is_same = recorded == settings.plain_fields(copied)
        generation = copied if is_same else recorded | (copied if is_own else {})
    elif not record and any((home / "tokenizer_config.json").is_file() for home in inputs.folders):
        _agree_with_tokenizer(folder, config, generation, inputs)
    if generation != copied:
        # With this mark, transformers may take the values from the model's config again.
        generation.pop("_from_model_config", None)
        atomic.write_bytes(path, f"{json.dumps(generation, indent=2, sort_keys=True)}\n".encode())
    atomic.write_bytes(folder / names.MODEL_CONFIG, config.to_json_string().encode())


def _agree_with_tokenizer(folder: Path, config: Any, generation: dict[str, Any], inputs: Inputs) -> None:
    """Without a record, the tokenizer is all that tells how training ended and padded its sequences."""
    tokenizer = _load_tokenizer(folder, config, inputs)
    # People keep a classifier's settings by saving its config beside the adapter.
    pad = read_object(inputs.first.folder / names.MODEL_CONFIG).get("pad_token_id")
    eos, pad = tokenizer.eos_token_id, pad if type(pad) is int else tokenizer.pad_token_id
    parts = [part for part in configs_in(config) if part is config or hasattr(part, "vocab_size")]
    text = [part for part in parts if part is config or part.vocab_size == vocabulary_of(config)]
    if pad is not None and _has_row(config, pad):
        for part in text:
            part.pad_token_id = pad
        generation.update({"pad_token_id": pad} if generation else {})
    if eos is not None and _has_row(config, eos):
        for part in text:
            if eos not in _listed(getattr(part, "eos_token_id", None)):
                part.eos_token_id = eos
        # As the Trainer does: the model may still end with a token that it knew before.
        if generation and eos not in (known := _listed(generation.get("eos_token_id"))):
            generation["eos_token_id"] = [eos, *known] if known else eos


def _load_tokenizer(folder: Path, config: Any, inputs: Inputs) -> Any:
    # The second reads the files of a tokenizer whose own class is remote code.
    for kind, options in (
        (transformers.AutoTokenizer, {"config": config, "trust_remote_code": False}),
        (transformers.PreTrainedTokenizerFast, {}),
    ):
        try:
            return kind.from_pretrained(folder, **options)
        except Exception as error:  # Each tokenizer raises other classes.
            reason = reason_of(error)
    message = (
        "The adapter's tokenizer cannot be loaded, so the ids that end and pad a sequence are unknown: "
        f"{reason} Mend it, or move its files out of the folder to merge with the base's tokenizer."
    )
    raise fail(Code.CANNOT_LOAD, message, file=inputs.first.folder)


def _has_row(config: Any, token: object) -> bool:
    """transformers cannot build an embedding whose padding token lies beyond it."""
    rows = vocabulary_of(config)
    return not (isinstance(token, int) and rows is not None and token >= rows)


def _listed(ids: Any) -> list[Any]:
    return ids if isinstance(ids, list) else [] if ids is None else [ids]
