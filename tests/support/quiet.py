"""TRL reports each trainer, and `datasets` each load, to Hugging Face. Importing this stops both."""

import os

import huggingface_hub.constants
import pytest

datasets = pytest.importorskip("datasets")

# The variables are for subprocesses. In this one, the libraries may have read them already.
os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", HF_UPDATE_DOWNLOAD_COUNTS="0")
huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY = True
datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
