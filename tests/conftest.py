"""The test process imports the stack once and forks the ranks. It never builds a Trainer itself."""

import os

# Before torch is imported: a forked child cannot use its parent's thread pool.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
os.environ["TOKENIZERS_PARALLELISM"] = "false"
os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
# TRL reports each trainer, and `datasets` each load, to Hugging Face.
os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", HF_UPDATE_DOWNLOAD_COUNTS="0")
# axolotl reports each run, and ms-swift would look its models up at ModelScope.
os.environ.update(AXOLOTL_DO_NOT_TRACK="1", DO_NOT_TRACK="1", GRADIO_ANALYTICS_ENABLED="False", USE_HF="1")
# Unsloth reports each model that it loads, and installs what it misses. The last lets its GPU code import.
os.environ.update(UNSLOTH_DISABLE_STATISTICS="1", UNSLOTH_AUTO_INSTALL="0", UNSLOTH_ALLOW_CPU="1")
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
os.environ.setdefault("DS_ACCELERATOR", "cpu")
os.environ.setdefault("ACCELERATE_TORCH_DEVICE", "cpu")

import pytest

pytest.register_assert_rewrite("support")

# The layers that work on files alone. Their tests are quick, unless they are marked as slow.
FILE_LAYERS = ("storage", "formats", "checks", "verification", "recovery", "cli")


def pytest_addoption(parser):
    parser.addoption("--exhaustive", action="store_true", help="also run the tests that are too long for CI")


def pytest_itemcollected(item):
    if item.path.parent.name in FILE_LAYERS and not item.get_closest_marker("slow"):
        item.add_marker("quick")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--exhaustive"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("exhaustive")])
        items[:] = [item for item in items if not item.get_closest_marker("exhaustive")]


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    """The folder of a random two-layer Llama with its tokenizer."""
    from support.models import save_tiny_llama

    return save_tiny_llama(tmp_path_factory.mktemp("base"))
