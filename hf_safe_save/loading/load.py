"""`load`: the model as it was trained, from stock transformers and PEFT. `lines` prints the same steps."""

from __future__ import annotations

import contextlib
import functools
import re
import tempfile
import warnings
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from torch import nn

from hf_safe_save.base import building, settings
from hf_safe_save.base.stored import StoredBase, early_changes
from hf_safe_save.checks.against_base import check_against_base
from hf_safe_save.errors import SafeSaveError, fail, failure
from hf_safe_save.findings import Code, Finding, Severity, errors_in
from hf_safe_save.formats.adapter_config import config_text
from hf_safe_save.formats.bounded_json import read_object
from hf_safe_save.formats.model_record import ModelRecord
from hf_safe_save.formats.safetensors import write_tensors
from hf_safe_save.formats.tensors import described
from hf_safe_save.loading.adapters import ANOTHER_MODEL, Adapter, compare_base, download, find_base, open_all
from hf_safe_save.loading.experts import turn_factors
from hf_safe_save.loading.lines import is_in_16_bits
from hf_safe_save.log import logger
from hf_safe_save.storage import names
from hf_safe_save.verification.adapter import reported
from hf_safe_save.verification.verify import PathLike, as_path

_DTYPES = ("dtype", "torch_dtype")
_HUB_OPTIONS = ("token", "cache_dir", "local_files_only", "force_download")


def load(folder: PathLike, *, base: PathLike | None = None, **from_pretrained_options: Any) -> Any:
    """The PeftModel that was saved in `folder`, as it was trained, in eval mode.

    `folder` and `base` are folders or Hub ids, and `base` defaults to the one that the adapter names.
    The options go to the base's `from_pretrained`, and win over what the save recorded. As in AutoPeftModel,
    `subfolder` is the adapter's, and so is `revision` if the adapter comes from the Hub.
    Raises SafeSaveError with the cause if the folder is damaged, or if the base is another.
    """
    options, findings = dict(from_pretrained_options), list[Finding]()
    is_local = as_path(folder, "folder").exists()
    hub = {key: options[key] for key in _HUB_OPTIONS if options.get(key) is not None}
    revision, is_trusted = options.pop("revision", None), options.get("trust_remote_code") is True
    if base is not None:
        as_path(base, "base")
    with reported(findings, str(folder)):
        home = download(folder, options.pop("subfolder", ""), revision=None if is_local else revision, **hub)
        adapters, active = open_all(home, findings)
        first = next(iter(adapters.values()))
        found = find_base(
            first,
            base,
            "base=",
            source=folder,
            revision=revision if is_local else None,
            code=is_trusted,
            **hub,
        )
        stored = StoredBase(found, trust_remote_code=is_trusted)
        findings += [finding for adapter in adapters.values() for finding in _misfits(adapter, stored)]
    _raise_or_log(findings)
    model = _load_base(stored, list(adapters.values()), options)
    return _add_adapters(model, adapters, active).eval()


def _misfits(adapter: Adapter, base: StoredBase) -> Iterator[Finding]:
    subject = adapter.subject
    yield from compare_base(adapter, base, "base=")
    if not base.samples_for(subject) and not subject.is_xlora_expert:
        found = check_against_base(subject, base.describe_for(subject), 0)
        yield from (finding for finding in found if finding.code is not Code.BASE_VOCABULARY)


def _raise_or_log(findings: list[Finding]) -> None:
    findings = [replace(f, severity=Severity.ERROR) if f.code in ANOTHER_MODEL else f for f in findings]
    if errors := errors_in(dict.fromkeys(findings)):
        raise failure(*errors)
    for finding in dict.fromkeys(findings):
        if finding.severity is Severity.WARNING:
            logger.warning("%s", finding)


def _load_base(stored: StoredBase, adapters: list[Adapter], options: dict[str, Any]) -> Any:
    subject = adapters[0].subject
    record = subject.record.model if subject.record else None
    outline = stored.model_for(subject)
    if record and record.model_class not in ("", type(outline).__name__):
        message = (
            f"The adapter was trained in a {record.model_class:.100}, which is no class of transformers. If "
            "its code lies beside the base and you trust it, pass trust_remote_code=True. If it is your own, "
            "build that model and give it to PeftModel.from_pretrained."
        )
        raise fail(Code.UNSUPPORTED_SETUP, message, file=adapters[0].folder)
    config, field = stored.config_for(subject), building.dtype_field(outline.config)
    if subject.config.method == "XLORA":
        # PEFT refuses it on a model that keeps a cache.
        config.use_cache = False
    # Given a config, transformers would pass its fields on to the model's constructor.
    config.update(
        {
            key: options.pop(key)
            for key in list(options)
            if key not in _DTYPES and hasattr(config, key) and key != "quantization_config"
        }
    )
    recorded = _recorded_options(record, stored, options, field) if record else {}
    with _as_refusal("transformers cannot load the base", stored.folder):
        model, outcome = type(outline).from_pretrained(
            stored.folder,
            **{
                "config": config,
                "ignore_mismatched_sizes": True,
                **recorded,
                **options,
                "output_loading_info": True,
            },
        )
    _require_nothing_random(model, outcome, adapters, stored.folder)
    if record and record.cast_to and field in recorded:
        for parameter in model.parameters():
            if type(parameter) is nn.Parameter and parameter.is_floating_point():
                parameter.data = parameter.data.to(getattr(torch, record.cast_to))
    if record and record.tables_dtype and field in recorded:
        in_files = model.state_dict().keys()
        for name, table in model.named_buffers():
            if table.is_floating_point() and name not in in_files:
                table.data = table.data.to(getattr(torch, record.tables_dtype))
    if rows := stored.vocabulary_for(subject):
        _require_embeddings(model, adapters)
        model.resize_token_embeddings(rows, mean_resizing=False)
    if record:
        early = early_changes(record, outline.config)
        settings.apply_changes(model.config, {p: v for p, v in record.config.items() if p not in early})
    generation = (
        record.generation_config if record else read_object(adapters[0].folder / names.GENERATION_CONFIG)
    )
    if (record or generation) and generation is not None and "generation_config" not in options:
        model.generation_config = transformers.GenerationConfig()
        vars(model.generation_config).update(settings.plain_fields(generation))
    return model


def _recorded_options(
    record: ModelRecord, base: StoredBase, given: dict[str, Any], field: str
) -> dict[str, Any]:
    """The arguments that the script gave to `from_pretrained`, less those that the user gives now."""
    options: dict[str, Any] = {"attn_implementation": "eager"} if record.eager_attention else {}
    if record.dtype and given.keys().isdisjoint(_DTYPES):
        options[field] = getattr(torch, record.dtype)
    is_stored_so = read_object(base.folder / names.MODEL_CONFIG).get("quantization_config")
    if record.quantization and not is_stored_so and "quantization_config" not in given:
        if record.quantization.get("quant_method") != "bitsandbytes":
            # Other quantizers may fetch their code from the Hub, which no record is to cause.
            message = (
                f"The base was quantized by {record.quantization.get('quant_method')!r:.60} for training. "
                "Pass the same quantization_config, or quantization_config=None for the base as it is stored."
            )
            raise fail(Code.UNSUPPORTED_SETUP, message, file=base.folder)
        with _as_refusal("The recorded quantization cannot be repeated", base.folder):
            arguments = settings.plain_fields(record.quantization)
            options["quantization_config"] = transformers.BitsAndBytesConfig.from_dict(arguments)
    return options


def _require_nothing_random(model: Any, outcome: dict[str, Any], adapters: list[Adapter], base: Path) -> None:
    """transformers has drawn what the base's files lack, and the adapter's file must replace it."""
    drawn = {
        *outcome["missing_keys"],
        *(key if isinstance(key, str) else key[0] for key in outcome["mismatched_keys"]),
    }
    parameters = dict(model.named_parameters(remove_duplicate=False))
    saved = {id(parameters[name]) for name in _saved_names(adapters) if name in parameters}
    lacking = sorted(name for name in drawn if name in parameters and id(parameters[name]) not in saved)
    # An encoder that was pretrained without a pooler gets a random one, which few of its users call.
    if not all(name.startswith("pooler.") for name in lacking):
        message = (
            f"Neither the base's files nor the adapter has {len(lacking)} tensors in the shape that the "
            "model needs, so they would be random. Likely cause: this is another base, or a new head was not "
            "saved."
        )
        raise fail(Code.TENSORS_MISSING, message, file=base, tensors=lacking)


def _require_embeddings(model: Any, adapters: list[Adapter]) -> None:
    weight = model.get_input_embeddings().weight
    own = {name for name, parameter in model.named_parameters(remove_duplicate=False) if parameter is weight}
    if own.isdisjoint(_saved_names(adapters)):
        message = (
            "The vocabulary was resized and the adapter has no embeddings, so the new rows would be random."
        )
        raise fail(Code.TENSORS_MISSING, message, file=adapters[0].folder, tensors=sorted(own))


def _saved_names(adapters: list[Adapter]) -> set[str]:
    return {name for adapter in adapters for key in adapter.tensors for name in building.names_in_model(key)}


def _add_adapters(model: Any, adapters: dict[str, Adapter], active: list[str]) -> Any:
    base = model
    for name, adapter in adapters.items():
        turning = functools.partial(_before_loading, base, name, adapter)
        tensors = (tensor.info for tensor in adapter.subject.tensors.values())
        options = {"adapter_name": name, "autocast_adapter_dtype": not is_in_16_bits(adapter.fields, tensors)}
        with (
            _for_peft(adapter) as folder,
            _as_refusal("PEFT cannot load the adapter on this base", adapter.folder),
            warnings.catch_warnings(),
            base._register_load_state_dict_pre_hook(turning),
        ):
            # PEFT also lists another adapter's keys, if this one's name is any part of them.
            warnings.filterwarnings("ignore", "Found missing adapter keys")
            warnings.filterwarnings("error", rf"Found missing adapter keys.*\.{re.escape(name)}[.']")
            if isinstance(model, peft.PeftModel):
                model.load_adapter(str(folder), **options)
            else:
                model = peft.PeftModel.from_pretrained(model, str(folder), **options)
    if len(active) > 1:
        model.base_model.set_adapter(active)
    return model.requires_grad_(False)


def _before_loading(base: Any, name: str, adapter: Adapter, state: Any, prefix: str, *_: object) -> None:
    turn_factors(base, name, adapter, state, prefix)


@contextlib.contextmanager
def _for_peft(adapter: Adapter) -> Iterator[Path]:
    """Its folder, or a converted copy if it was saved with its initial adapter beside it."""
    if adapter.fields == adapter.subject.config.fields:
        yield adapter.folder
        return
    with tempfile.TemporaryDirectory(prefix="hf_safe_save.") as scratch:
        data = {key: tensor.read() for key, tensor in adapter.tensors.items()}
        write_tensors(Path(scratch, names.WEIGHTS), described(adapter.tensors), data)
        Path(scratch, names.CONFIG).write_bytes(config_text(adapter.fields))
        yield Path(scratch)


@contextlib.contextmanager
def _as_refusal(what: str, file: Path) -> Iterator[None]:
    try:
        yield
    except (SafeSaveError, MemoryError, torch.cuda.OutOfMemoryError):
        raise
    except Exception as error:  # Each release of these libraries raises other classes.
        raise fail(Code.CANNOT_LOAD, f"{what}: {building.reason_of(error)}", file=file) from error
