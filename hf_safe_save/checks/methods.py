"""How PEFT's methods name their tensors. A method that is not here gets the general checks alone."""

from __future__ import annotations

import re
from collections.abc import Collection
from typing import NamedTuple

PROMPT = "prompt_embeddings"
PROMPT_METHODS = frozenset(
    {"CARTRIDGE", "CPT", "MULTITASK_PROMPT_TUNING", "PREFIX_TUNING", "PROMPT_TUNING", "P_TUNING"}
)
LORA_METHODS = frozenset({"LORA", "LORAPLUS", "ADALORA"})
# These do not leave tensors in exactly the modules that they target.
PLACES_ITS_OWN_TENSORS = frozenset({None, "ADAPTION_PROMPT", "LILY", "SHADOW", "UNILORA", "XLORA"})

# Most methods start the names of their tensors with their own name.
_BY_OWN_NAME = (
    "ADAMSS BEFT BOFT BONE C3A DEFT DELORA FOURIERFT FROD GLORA GRALORA HIRA HRA IA3 LILY LN_TUNING LOKR "
    "LORA MISS OFT OSF PACA PEANUT POLY PSOFT PVERA RANDLORA ROAD SHADOW SHIRA SUPERTUNING TINYLORA "
    "TRAINABLE_TOKENS UNILORA VBLORA VERA WAVEFT"
)
PREFIXES = {method: f"{method.lower()}_" for method in _BY_OWN_NAME.split()} | {
    "ADALORA": "lora_",
    "ADAPTION_PROMPT": "adaption_",
    "LOHA": "hada_",
    "LORAPLUS": "lora_",
    "XLORA": "internal_xlora_",
}

# Tensors of one module that are of no use without each other.
PARTNERS = (
    ("lora_A.weight", "lora_B.weight"),
    ("lora_embedding_A", "lora_embedding_B"),
    ("lora_A", "lora_B", "lora_E"),
    ("adaption_prompt", "adaption_gate"),
    ("boft_R", "boft_s"),
    ("delora_A", "delora_B", "delora_lambda"),
    ("gralora_A", "gralora_B"),
    ("hada_w1_a", "hada_w1_b", "hada_w2_a", "hada_w2_b"),
    ("hira_A", "hira_B"),
    ("lokr_w1_a", "lokr_w1_b"),
    ("lokr_w2_a", "lokr_w2_b"),
    ("paca_indices", "paca_delta"),
    ("peanut_A.weight", "peanut_B.weight"),
    ("poly_lora_A", "poly_lora_B"),
    ("pvera_lambda_b", "pvera_lambda_d"),
    ("randlora_gamma", "randlora_lambda"),
    ("road_alpha", "road_theta"),
    ("shira_weight", "shira_indices"),
    ("vblora_logits_A", "vblora_logits_B"),
    ("vera_lambda_b", "vera_lambda_d"),
)

# What a method keeps once for all modules, by the config field that says whether it is saved.
SHARED = {
    "VERA": ("save_projection", ("vera_A", "vera_B")),
    "PVERA": ("save_projection", ("pvera_A", "pvera_B")),
    "RANDLORA": ("save_projection", ("randlora_A", "randlora_B")),
    "VBLORA": (None, ("vblora_vector_bank",)),
    "UNILORA": (None, ("unilora_theta_d",)),
}

# The axis whose length is the config's `r`.
RANK_AXES = {
    "lora_A.weight": 0, "lora_B.weight": 1, "lora_embedding_A": 0, "lora_embedding_B": 1,
    "delora_A": 0, "delora_B": 1, "hira_A": 0, "hira_B": 1, "hada_w1_b": 0, "hada_w2_b": 0,
    "hra_u": 1, "vera_lambda_d": 0,
}  # fmt: skip

# The factors that start at zero, so that a new adapter changes nothing.
STARTS_AT_ZERO = frozenset({"lora_B.weight", "lora_embedding_A", "lora_E", "vera_lambda_b"})

# PEFT lists all of a task's heads in modules_to_save, whichever of them the model has.
HEADS = frozenset({"classifier", "pre_classifier", "qa_outputs", "score"})

EMBEDDINGS = frozenset(
    {"embed_tokens", "lm_head", "wte", "word_embeddings", "embed_in", "embed_out", "shared", "tok_embeddings"}
)


_INSIDE_A_SAVED_MODULE = re.compile(r"\.(?:original_module|modules_to_save)\.")


class KeyParts(NamedTuple):
    """`base_model.model.layers.0.q_proj.lora_A.weight` is the part `lora_A.weight` of a module."""

    module: str
    part: str


def split(name: str, prefix: str | None) -> KeyParts | None:
    """None for a tensor that is not the method's own, such as a saved head."""
    if prefix is None:
        return None
    module, found, rest = f".{name}".rpartition(f".{prefix}")
    return KeyParts(module[1:], prefix + rest) if found else None


def in_base(name: str) -> str:
    """The name that a module or tensor has in the base model."""
    return name.removeprefix("base_model.").removeprefix("model.") if name.startswith("base_model.") else name


def is_redundant(name: str) -> bool:
    """With a resized vocabulary, PEFT also writes a saved module's inner keys, and loads without them."""
    return ".original_module." in name or name.endswith((".modules_to_save.weight", ".modules_to_save.bias"))


def inner_copies(keys: Collection[str]) -> dict[str, str]:
    """The keys that reach inside a module of `modules_to_save`, each with the plain key that PEFT loads.

    PEFT writes them too for all biases under `bias="all"`, and for resized embeddings.
    """
    copies = {}
    for key in keys:
        if match := _INSIDE_A_SAVED_MODULE.search(key):
            module, rest = key[: match.start()], key[match.end() :]
            # Newer releases leave the adapter's name in.
            plain = (f"{module}.{rest}", f"{module}.{rest.partition('.')[2]}")
            if found := next((name for name in plain if name in keys), None):
                copies[key] = found
    return copies


def is_embedding(name: str) -> bool:
    module, _, leaf = name.replace(".base_layer.", ".").replace(".token_adapter.", ".").rpartition(".")
    return leaf == "weight" and module.rpartition(".")[2] in EMBEDDINGS
