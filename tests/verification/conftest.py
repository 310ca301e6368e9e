import shutil

import pytest

from support.damage import save_lora
from support.models import save_tiny_llama


@pytest.fixture(scope="session")
def deep_base(tmp_path_factory):
    return save_tiny_llama(tmp_path_factory.mktemp("deep"), num_hidden_layers=4)


@pytest.fixture(scope="session")
def original(deep_base, tmp_path_factory):
    return save_lora(deep_base, tmp_path_factory.mktemp("original") / "saved")


@pytest.fixture
def adapter(original, tmp_path):
    """A sound LoRA adapter for four layers, saved by stock PEFT."""
    return shutil.copytree(original, tmp_path / "saved")
