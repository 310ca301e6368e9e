"""An adapter against the modules and shapes of a base model."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from hf_safe_save.checks import methods
from hf_safe_save.checks.subject import Subject
from hf_safe_save.findings import Code, Finding, error, warning

Shape = tuple[int, ...]
_LAYER_INDEX = re.compile(r"\.\d+\.")
_WRONG_BASE = "Likely cause: the adapter was trained on another model."
# These end in one output for each label, and the number of labels is for the adapter's user to choose.
_HEADS = methods.HEADS | {
    "class_embed", "class_labels_classifier", "class_predictor", "classification_head", "logits_proj",
}  # fmt: skip


@dataclass(frozen=True)
class BaseModel:
    """The names and shapes of a base model, without its weights."""

    name: str
    modules: frozenset[str]
    shapes: Mapping[str, Shape]
    # The inputs and outputs of each module that LoRA can adapt.
    widths: Mapping[str, tuple[int, int]]
    embeddings: frozenset[str]
    hidden_size: int | None
    # Whether PEFT may translate an adapter's keys from an earlier layout of this architecture.
    renames_modules: bool
    # What PEFT itself builds on this base, for methods whose shapes no rule here describes.
    adapter_shapes: Mapping[str, Shape] = field(default_factory=dict)
    # For each parameter, one name that it has in common with all that are tied to it.
    ties: Mapping[str, str] = field(default_factory=dict)


def adapted_modules(subject: Subject) -> set[str]:
    """Under `target_parameters`, each further parameter of a module adds a base_layer to its name."""
    return {
        module.replace(".base_layer", "").removesuffix(".token_adapter") for module in subject.modules
    } - {"base_model"}


def check_against_base(subject: Subject, base: BaseModel, tokens: int) -> Iterator[Finding]:
    """`tokens` is the size of the tokenizer beside the adapter, or 0."""
    config, file = subject.config, subject.file
    copies = methods.inner_copies(subject.others)
    others = {
        key: _name_in_base(copies.get(key, key)) for key in subject.others if key.startswith("base_model.")
    }
    # A replicated layer has no counterpart in the base.
    has_own_layout = config.fields.get("layer_replication") or config.method in ("SHADOW", "XLORA")
    unknown = [] if has_own_layout else sorted(adapted_modules(subject) - base.modules)
    if unknown:
        message = f"{len(unknown)} adapted modules are not in {base.name}. "
        if base.renames_modules:
            message += "This architecture's layout has changed, so PEFT may translate the keys."
            yield warning(Code.BASE_LACKS_MODULE, message, file=file, tensors=unknown)
        else:
            message += f"PEFT will not load their tensors. {_WRONG_BASE}"
            yield error(Code.BASE_LACKS_MODULE, message, file=file, tensors=unknown)
    elif not has_own_layout:
        yield from _check_complete(subject, base)
        yield from _check_biases(subject, base, set(others.values()))
        if stray := [
            key for key, name in others.items() if name not in base.shapes and ".token_adapter." not in name
        ]:
            message = f"{len(stray)} saved tensors are not in {base.name}, so PEFT will skip them."
            yield warning(Code.BASE_LACKS_MODULE, message, file=file, tensors=stray)

    wrong: dict[str, str] = {}
    rows: dict[str, tuple[int, int]] = {}
    for key, found, expected, vocabulary_axis in _comparisons(subject, base, others):
        if found == expected or found == (0,):
            continue
        differing = [
            axis for axis, pair in enumerate(zip(found, expected, strict=False)) if pair[0] != pair[1]
        ]
        if len(found) == len(expected) and differing == [vocabulary_axis]:
            rows[key] = found[differing[0]], expected[differing[0]]
        else:
            wrong[key] = f"{list(found)} where it needs {list(expected)}"
    if wrong:
        message = (
            f"{len(wrong)} tensors do not fit {base.name}, such as {next(iter(wrong.values()))}. PEFT will "
            f"fail with a size mismatch. {_WRONG_BASE}"
        )
        yield error(Code.BASE_SHAPE, message, file=file, tensors=wrong)
    if rows:
        saved, vocabulary = next(iter(rows.values()))
        message = (
            f"The adapter has {saved:,} rows for tokens and {base.name} has {vocabulary:,}. If the "
            f"vocabulary was resized, call resize_token_embeddings({saved}) on the base before loading."
        )
        # AutoPeftModel resizes the base to the tokenizer that it finds beside the adapter.
        report = warning if vocabulary < tokens <= saved else error
        yield report(Code.BASE_VOCABULARY, message, file=file, tensors=rows)


def _name_in_base(key: str) -> str:
    return methods.in_base(key).replace(".base_layer.", ".")


def _check_complete(subject: Subject, base: BaseModel) -> Iterator[Finding]:
    config, adapted = subject.config, adapted_modules(subject)
    missing = []
    if config.method == "LORA" and adapted:
        # What "all-linear" leaves out depends on the release of PEFT.
        kinds = {module.rpartition(".")[2] for module in adapted}
        is_listed = config.text("target_modules") != "all-linear"
        missing = [
            module
            for module in base.widths
            if module not in adapted
            and (is_listed or module.rpartition(".")[2] in kinds)
            and config.targets(module)
        ]
    if base.adapter_shapes and config.method != "VBLORA":
        own = (name for name in base.adapter_shapes if methods.split(name, config.prefix))
        built = {methods.in_base(name.rpartition(f".{config.prefix}")[0]) for name in own}
        missing += sorted((built & base.modules) - adapted)
    saved = {_name_in_base(key) for key in subject.others}
    is_tied = config.fields.get("ensure_weight_tying")
    for listed in config.names("modules_to_save"):
        owners = [f"{module}." for module in base.modules if f".{module}".endswith(f".{listed}")]
        for owner in owners:
            has_tensors = any(name.startswith(owner) for name in base.shapes)
            is_saved = any(name.startswith(owner) for name in saved)
            if has_tensors and not is_saved and not (is_tied and owner[:-1] in base.embeddings):
                missing.append(owner[:-1])
    if missing:
        message = (
            f"{len(missing)} modules of {base.name} that the config selects have no tensors. PEFT will leave "
            "them untrained. Likely cause: only some were saved, or the adapter is for a smaller model."
        )
        yield error(Code.TENSORS_MISSING, message, file=subject.file, tensors=missing)


def _check_biases(subject: Subject, base: BaseModel, saved: set[str]) -> Iterator[Finding]:
    """`saved` has the base's names of the file's tensors that are not the method's own."""
    setting = subject.config.text("bias") or ""
    biases = {name for name in base.shapes if name.endswith(".bias")}
    trained = biases & {f"{module}.bias" for module in adapted_modules(subject)}
    if setting == "all":
        # The base may have been built with another head, so a kind of bias that no layer has is no loss.
        kinds = {_LAYER_INDEX.sub(".", name) for name in saved & biases}
        has_any = any(name.endswith(".bias") and not methods.HEADS & {*name.split(".")} for name in saved)
        trained |= {name for name in biases if not has_any or _LAYER_INDEX.sub(".", name) in kinds}
    elif not setting.endswith("_only"):
        return
    covered = {base.ties.get(name, name) for name in saved}
    if missing := sorted(name for name in trained if base.ties.get(name, name) not in covered):
        cause = (
            "PEFT 0.13 and others of its time leave them out" if setting != "all" else "only some were saved"
        )
        message = (
            f"The config has bias={setting!r:.40}, and the file lacks {len(missing)} biases of "
            f"{base.name} that this trains. What training did to them is not here. Likely cause: {cause}."
        )
        yield error(Code.TENSORS_MISSING, message, file=subject.file, tensors=missing)


def _label_layers(base: BaseModel) -> set[str]:
    """A head may have other layers before its last, as RoBERTa's does."""
    heads = [module for module in base.widths if _HEADS.intersection(module.split("."))]
    return {module for module in heads if base.widths[module][1] == base.widths[heads[-1]][1]}


def _comparisons(
    subject: Subject, base: BaseModel, others: Mapping[str, str]
) -> Iterator[tuple[str, Shape, Shape, int | None]]:
    """Each tensor's key, its shape, the shape that the base calls for, and its axis of tokens if any."""
    label_layers = _label_layers(base) & adapted_modules(subject)
    saved_rows: dict[str, int] = {}
    for key, name in others.items():
        found, expected = subject.tensors[key].info.shape, base.shapes.get(name)
        if expected is not None:
            if expected and found and _HEADS.intersection(name.split(".")):
                expected = found[:1] + expected[1:]
                saved_rows[name.rpartition(".")[0]] = found[0]
            yield key, found, expected, 0 if name.rpartition(".")[0] in base.embeddings else None
    for key, expected in base.adapter_shapes.items():
        if key not in subject.tensors or key in others:
            continue
        found = subject.tensors[key].info.shape
        module = methods.in_base(key.rpartition(f".{subject.config.prefix}")[0])
        if label_layers and key.endswith("_B") and f"base_model.{key.split('.')[-1]}" in base.adapter_shapes:
            # A projection that all layers share, as VeRA's, has rows for the widest, which may be the head.
            # Older PEFT repeats it in each layer.
            expected = found[:1] + expected[1:]
        elif module in label_layers and len(found) == len(expected):
            # Methods split the outputs into factors, or cap a rank at them: no such size is over the labels.
            inputs, labels = base.widths[module]
            sizes = zip(found, expected, strict=True)
            expected = tuple(own if size <= labels and size != inputs else size for own, size in sizes)
        yield key, found, expected, None
    width = subject.config.number("token_dim")
    if subject.config.method in ("PROMPT_TUNING", "P_TUNING") and width and base.hidden_size:
        yield methods.PROMPT, (width,), (base.hidden_size,), None
    fields = subject.config.fields
    if subject.config.prefix != "lora_" or fields.get("use_bdlora") or fields.get("use_qalora"):
        return
    for module, parts in subject.modules.items():
        for part, tensor in parts.items():
            found, factor = tensor.info.shape, part.removesuffix(".weight").replace("embedding_", "")
            if module not in base.widths or len(found) != 2 or factor not in ("lora_A", "lora_B"):
                continue
            inputs, outputs = base.widths[module]
            if module in label_layers:
                outputs = saved_rows.get(module, found[0])
            expected = (found[0], inputs) if factor == "lora_A" else (outputs, found[1])
            axis = (
                {"lora_embedding_A": 1, "lora_B.weight": 0}.get(part) if module in base.embeddings else None
            )
            yield tensor.info.name, found, expected, axis
