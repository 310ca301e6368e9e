"""The names of files and folders: PEFT's, the Trainer's and ours."""

import re
from pathlib import Path

WEIGHTS = "adapter_model.safetensors"
PICKLED_WEIGHTS = "adapter_model.bin"
CONFIG = "adapter_config.json"
MODEL_CARD = "README.md"
VALUE_HEAD = "value_head.safetensors"
# Patterns for a full model's only file, or its shards.
MODEL_WEIGHTS = ("model.safetensors", "model-*.safetensors", "pytorch_model.bin", "pytorch_model-*.bin")
MODEL_CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"

TRAINER_STATE = "trainer_state.json"
TRAINING_ARGUMENTS = "training_args.bin"
SIGTERM_MARKER = "checkpoint-is-incomplete.txt"

SEAL = "safe_save.json"
FINAL_ADAPTER = "final_adapter"
# What a Checkpointer leaves of a model without adapters, if that has changed since its last checkpoint.
FINAL_MODEL = "final_model"
FINAL_RECORD = "safe_save_final.json"
MERGE_RECORD = "safe_save_merged.json"
OUTPUTS = "safe_save_outputs.json"
PORTABLE = "portable"
PORTABLE_INDEX = f"{PORTABLE}/index.json"
# Where the adapter goes when the folder holds a full model, to which transformers would apply it.
BESIDE_FULL_MODEL = "adapter"
REFUSED_WEIGHTS = "refused_weights.safetensors"
# A base that was changed before training, under a name that ends in its digest.
OWN_BASE_PREFIX = "base_model-"
OWN_BASE = re.compile(rf"{OWN_BASE_PREFIX}[0-9a-f]{{8}}")
# Inside an export, the base that it needs, if that is not the one that training loaded.
EXPORTED_BASE = "base"
# Beside digests of version 2: the adapter as it was before training, if its initialization rewrote the base.
INITIAL_WEIGHTS = "initial_adapter.safetensors"

# The Trainer pushes nothing to the Hub whose name starts with an underscore.
FAILED = "_failed"
REPLACED = "_replaced"
EARLIER = "_earlier"
TEMPORARY_PREFIX = "_safe_save_tmp."
# In a mirror, a copy of the final record that lies in the final adapter's folder while that is uploaded.
UPLOADING = f"{TEMPORARY_PREFIX}uploading.json"
# Ends the temporary name of a folder that is on its way to or from the mirror.
IN_TRANSIT = ".mirror"
BACKUP_PREFIX = "_safe_save_previous."

# What Finder and Explorer drop into any folder that they show, and change at will.
OF_A_FILE_MANAGER = re.compile(r"\.DS_Store|\._.*|Thumbs\.db|desktop\.ini")
_CHECKPOINT = re.compile(r"checkpoint-([0-9]+)")


def step_of(folder: Path) -> int | None:
    match = _CHECKPOINT.fullmatch(folder.name)
    return int(match[1]) if match else None
