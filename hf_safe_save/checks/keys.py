"""Keys that PEFT would skip with no more than a warning, and what each should have been."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

from hf_safe_save.checks import methods
from hf_safe_save.checks.adapter_config import AdapterConfig
from hf_safe_save.checks.subject import BaseHint, Subject
from hf_safe_save.findings import Code, Finding, error, warning

PREFIX = "base_model.model."

WRAPPERS = {
    "_orig_mod": "torch.compile",
    "_fsdp_wrapped_module": "FSDP",
    "_checkpoint_wrapped_module": "activation checkpointing",
}
# A user's own module may have these names.
_AMBIGUOUS = {"module": "DDP or DeepSpeed", "pretrained_model": "a value-head model"}
# What wrappers call the model that they hold. TRL's PPO has `policy`.
_OUTER_NAMES = {*WRAPPERS, *_AMBIGUOUS, "model", "policy"}
_CONVENTIONAL_ROOT = re.compile(
    r"(model|transformer|bert|roberta|deberta|distilbert|vit|gpt_neox|encoder|decoder|language_model)\."
    r"|(lm_head|score|classifier)\."
)
_CONVENTIONAL_PATH = re.compile(r"base_model\.model\.model\.layers\.\d+\.(self_attn|mlp)\.\w+_proj\.")
# With a head, these are under `model`.
_UNDER_MODEL = ("layers.", "embed_tokens.", "norm.", "decoder.layers.", "decoder.embed_tokens.")
_OFTEN_UNDER_MODEL = (*_UNDER_MODEL, "encoder.", "decoder.", "language_model.", "vision_tower.", "visual.")
_HEADED_TASKS = ("CAUSAL_LM", "SEQ_CLS", "TOKEN_CLS")
_NAMED_LORA = re.compile(
    r"\.lora_(?:[AB]|magnitude_vector)\.([^.]+)\.(?:weight|bias)$"
    r"|\.lora_(?:[ABE]|embedding_[AB]|magnitude_vector)\.(?!weight$|bias$)([^.]+)$"
)
_SAVED_MODULE = re.compile(r"\.modules_to_save\.(?!weight$|bias$)([^.]+)\.")
_ROOT_LEVEL = ("prompt_encoder.", "word_embeddings.", "prefix_task_", methods.PROMPT)


class Key(NamedTuple):
    """`name` is the key that PEFT looks for. `adapter` is the adapter's name, if the key had it."""

    name: str
    faults: tuple[str, ...]
    adapter: str | None
    # The path in front of PEFT's prefix, if it may be a submodule of the base. `name` is then only a guess.
    submodule: str | None = None


def parse_key(
    key: str, config: AdapterConfig, hint: BaseHint, adapters: Collection[str] = ("default",)
) -> Key:
    """`adapters` are the names to look for where a key's form does not give the name away."""
    faults: list[str] = []
    owners, words = _split_owners(key.split("."))
    faults += [f"have {'.'.join(owners)[:80]}. in front"] if owners else []
    faults += [f"have {word}. from {WRAPPERS[word]} in them" for word in WRAPPERS if word in words]
    name = _without_ambiguous([word for word in words if word not in WRAPPERS], config, hint, faults)
    name, adapter = _without_adapter_name(name, config, adapters)
    if adapter is not None:
        faults.append("have the adapter's name left in")
    if config.method not in methods.PROMPT_METHODS and not name.startswith(_ROOT_LEVEL):
        name = _with_one_prefix(name, config, faults)
    is_outer = set(owners) <= _OUTER_NAMES
    if key.startswith("model.base_model.") and methods.in_base(name).startswith(_OFTEN_UNDER_MODEL):
        owners, is_outer = ["model"], False
    is_placed = is_outer or _is_path_in_base(name, hint)
    return Key(name, tuple(faults), adapter, None if is_placed else ".".join(owners))


def with_right_keys(subject: Subject) -> tuple[Subject, list[Finding]]:
    """The subject under the keys that PEFT looks for, and what was wrong with its own."""
    config, file = subject.config, subject.file
    keys, foreign = _parse_all(subject.tensors, config, subject.hint)
    findings = []
    if wrong := [key for key, parsed in keys.items() if parsed.faults]:
        faults = dict.fromkeys(fault for key in wrong for fault in keys[key].faults)
        mixed = " The file mixes two conventions." if len({p.faults for p in keys.values()}) > 1 else ""
        message = (
            f"{len(wrong)} of {len(keys)} keys {', and '.join(faults)}.{mixed} PEFT will warn of missing "
            "adapter keys and load none of these. Likely cause: a wrapped model's state_dict was saved."
        )
        findings.append(error(Code.KEYS_MALFORMED, message, file=file, tensors=wrong))
    elif doubtful := [key for key in keys if _may_be_wrapped(key, config)]:
        message = (
            f"{len(doubtful)} keys have module. or pretrained_model. inside an otherwise usual path. Unless "
            "the model has a module of that name, PEFT will not load them. `--base MODEL` settles it."
        )
        findings.append(warning(Code.KEYS_MALFORMED, message, file=file, tensors=doubtful))
    if foreign and len(foreign) < len(keys):
        message = (
            f"{len(foreign)} tensors are outside the PEFT model, and PEFT will ignore them. If they were "
            "trained, load them yourself."
        )
        findings.append(warning(Code.TENSORS_UNEXPECTED, message, file=file, tensors=foreign))
    renamed = {}
    for key, parsed in keys.items():
        tensor = subject.tensors[key]
        if parsed.name not in renamed or parsed.name == key:
            renamed[parsed.name] = tensor._replace(info=tensor.info._replace(name=parsed.name))
    return replace(subject, tensors=renamed), findings


def check_wrapped_twice(keys: Iterable[str], file: object) -> Iterator[Finding]:
    """For keys that are known to be the live model's."""
    if doubled := [key for key in keys if key.startswith(PREFIX * 2)]:
        message = (
            "get_peft_model() was called on a model that had an adapter already, so the keys have "
            f"{PREFIX} twice. PEFT loads them only into a model that is wrapped twice as well, and into "
            "the plain base it loads nothing. Wrap the model once: TRL does so itself when given peft_config."
        )
        yield warning(Code.KEYS_MALFORMED, message, file=file, tensors=doubled)


def right_names(keys: Iterable[str], config: AdapterConfig, hint: BaseHint) -> dict[str, str]:
    """Only of the keys whose place is certain."""
    return {key: p.name for key, p in _parse_all(keys, config, hint)[0].items() if p.submodule is None}


def _parse_all(
    names: Iterable[str], config: AdapterConfig, hint: BaseHint
) -> tuple[dict[str, Key], list[str]]:
    """Also gives the keys that are outside the PEFT model, which stay as they are."""
    keys = {key: parse_key(key, config, hint) for key in names}
    # A tensor without any prefix that is not the method's own may be a value head that was saved along.
    saved = config.names("modules_to_save")
    foreign = [
        key
        for key, parsed in keys.items()
        if parsed.name == PREFIX + key
        and not methods.split(key, config.prefix)
        and not methods.is_embedding(key)
        and not any(f".{name}." in f".{key}" for name in saved)
    ]
    for key in [*foreign, *methods.inner_copies(keys)]:
        keys[key] = Key(key, (), None)
    return keys, foreign


def _split_owners(words: list[str]) -> tuple[list[str], list[str]]:
    """The path from a user's own model down to the PEFT model, whatever it is called, and the rest."""
    start = words.index("base_model") if "base_model" in words else 0
    # Other code has modules called base_model too. In PEFT's, `model` or a method's tensor comes next.
    is_pefts = words[start + 1 : start + 2] == ["model"] or len(words) - start <= 3
    if not is_pefts or all(word in (*WRAPPERS, *_AMBIGUOUS, "model") for word in words[:start]):
        return [], words
    return words[:start], words[start:]


def _is_path_in_base(name: str, hint: BaseHint) -> bool:
    """Whether the key's path begins at the top of the base, so that what preceded it is no part of that."""
    path = methods.in_base(name)
    if path.startswith(("encoder.", "decoder.")):
        # Most models have these one level down.
        return "t5" in str(hint.fields.get("model_type")) and hint.is_one_model
    return hint.is_one_model and _CONVENTIONAL_ROOT.match(path) is not None


def _without_ambiguous(words: list[str], config: AdapterConfig, hint: BaseHint, faults: list[str]) -> str:
    name = ".".join(words)
    if not any(word in _AMBIGUOUS for word in words):
        return name
    # Up to the end of PEFT's own prefix, nothing is the user's.
    head = next((i for i, word in enumerate(words) if word not in (*_AMBIGUOUS, "base_model", "model")), 0)
    own = words.index("base_model") if "base_model" in words[:head] else None
    if own is None:
        certain = head if ".".join(words[head:]).startswith(_ROOT_LEVEL) else 0
    else:
        certain = words.index("model", own) if "model" in words[own:head] else own
    bare = ".".join(word for word in words if word not in _AMBIGUOUS)
    # A user's own wrapper may be given a task type too, but it has no name_or_path.
    is_stock = config.text("base_model_name_or_path") or config.mapping("auto_mapping")
    if is_stock and config.names_transformers_model and not any(map(config.mentions, _AMBIGUOUS)):
        if hint.is_uniform and _CONVENTIONAL_PATH.match(bare):
            certain = len(words)
        elif _CONVENTIONAL_ROOT.match(methods.in_base(bare)):
            certain = max(certain, head)
    faults += [f"have {w}. from {_AMBIGUOUS[w]} in them" for w in _AMBIGUOUS if w in words[:certain]]
    return ".".join([word for word in words[:certain] if word not in _AMBIGUOUS] + words[certain:])


def _may_be_wrapped(key: str, config: AdapterConfig) -> bool:
    if not config.names_transformers_model or any(config.mentions(word) for word in _AMBIGUOUS):
        return False
    bare = ".".join(word for word in key.split(".") if word not in _AMBIGUOUS)
    return bare != key and _CONVENTIONAL_PATH.match(bare) is not None


def _without_adapter_name(
    name: str, config: AdapterConfig, adapters: Collection[str]
) -> tuple[str, str | None]:
    if match := _SAVED_MODULE.search(name):
        return f"{name[: match.start()]}.{name[match.end() :]}", match[1]
    if config.prefix == "lora_" and (match := _NAMED_LORA.search(name)):
        group = 1 if match[1] else 2
        bare = name[: match.start(group) - 1] + name[match.end(group) :]
        return bare.replace(".lora_magnitude_vector.weight", ".lora_magnitude_vector"), match[group]
    if name.startswith("prompt_encoder."):
        adapter, _, rest = name.removeprefix("prompt_encoder.").partition(".")
        return f"prompt_encoder.{rest}", adapter
    found = methods.split(name, config.prefix) or methods.split(name, "trainable_tokens_")
    # PEFT itself leaves the name in the keys of this one method.
    if found and config.method != "SHADOW":
        first, *rest_words = found.part.split(".")
        for index, word in enumerate(rest_words):
            if word in adapters and index in (0, len(rest_words) - 1):
                del rest_words[index]
                return ".".join(filter(None, [found.module, first, *rest_words])), word
    return name, None


def _with_one_prefix(name: str, config: AdapterConfig, faults: list[str]) -> str:
    words = name.split(".")
    head = next((i for i, word in enumerate(words) if word not in ("base_model", "model")), 0)
    owners = [i for i in range(head) if words[i] == "base_model"]
    if not owners:
        faults.append(f"lack the prefix {PREFIX}")
        return PREFIX + name
    after = words[owners[-1] + 1 :]
    rest = ".".join(after[1:] if after[0] == "model" else after)
    needs_model = rest.startswith(_UNDER_MODEL) and config.text("task_type") in _HEADED_TASKS
    # What a method keeps once for all modules sits directly under base_model.
    if after[0].startswith(config.prefix or "") and after[0] != "model":
        right = f"base_model.{rest}"
    else:
        right = PREFIX + ("model." if needs_model else "") + rest
    if name.startswith(PREFIX):
        # A user's own model may call its backbone base_model.
        is_backbone = owners == [0, 2] and (after[0] != "model" or needs_model)
        is_custom = bool(config.mapping("auto_mapping")) and not config.names_transformers_model
        if len(owners) == 1 or is_backbone or is_custom:
            return name
    if right != name:
        faults.append(f"have {PREFIX} {'doubled' if name.count(PREFIX) > 1 else 'out of order'}")
    return right
