"""`verify --url`, against a stand-in for each server. test_real_servers.py has the servers themselves."""

import socket
import subprocess
import sys

import pytest
import torch

from hf_safe_save.serving import client
from support.merging import lora
from support.models import save_tiny_llama
from support.protected import fine_tune
from support.ranks import free_port
from support.serving import command, served, stand_in

KEY = "sk-very-secret"


@pytest.fixture(scope="module")
def final(base, tmp_path_factory):
    fine_tune("single", base, folder := tmp_path_factory.mktemp("run"), save_strategy="no")
    return folder / "final_adapter"


@pytest.fixture(autouse=True)
def no_key(monkeypatch):
    for name in client.KEY_VARIABLES:
        monkeypatch.delenv(name, raising=False)


@pytest.mark.parametrize("kind", ["vllm", "llama.cpp"])
@pytest.mark.parametrize(
    ("share", "status", "words"),
    [(1, 0, "the trained model"), (0, 1, "computes the bare base"), (0.5, 1, "another model")],
)
def test_verdicts(base, final, capsys, kind, share, status, words):
    with stand_in(kind, {"only": served(base, final, share=share).to(torch.bfloat16)}) as url:
        found, text = command(capsys, "verify", final, "--url", url)
    assert (found, words in text) == (status, True), text


def test_a_wholly_different_model(final, tmp_path, capsys):
    other = served(save_tiny_llama(tmp_path, initializer_range=0.3))
    with stand_in("vllm", {"other": other}) as url:
        status, text = command(capsys, "verify", final, "--url", url)
    assert (status, "outputs-differ" in text) == (1, True)


def test_which_model_is_asked(base, final, capsys):
    models = {"base": served(base), "mine": served(base, final)}
    with stand_in("vllm", models) as url:
        assert command(capsys, "verify", final, "--url", f"{url}/v1/")[0] == 0
        assert command(capsys, "verify", final, "--url", url, "--model", "base")[0] == 1
        models["second"] = models["mine"]
        for chosen in ([], ["--model", "typo"]):
            status, text = command(capsys, "verify", final, "--url", url, *chosen)
            assert (status, "base, mine, second" in text) == (2, True)
    assert command(capsys, "verify", final, "--model", "mine")[0] == 2


def test_without_a_record_the_adapter_is_loaded_here(base, tmp_path, capsys):
    lora(base).save_pretrained(tmp_path)
    with stand_in("vllm", {"base": served(base), "mine": served(base, tmp_path)}) as url:
        assert command(capsys, "verify", tmp_path, "--url", url)[0] == 2
        assert command(capsys, "verify", tmp_path, "--run", "--url", url)[0] == 0
        assert command(capsys, "verify", tmp_path, "--run", "--url", url, "--model", "base")[0] == 1


def test_it_needs_no_torch_and_uses_no_proxy(base, final):
    code = "import sys; from hf_safe_save.cli import main; assert main() == 0 and 'torch' not in sys.modules"
    with stand_in("llama.cpp", {"only": served(base, final)}, key=KEY) as url:
        environment = {
            "HF_SAFE_SAVE_API_KEY": KEY,
            "http_proxy": f"http://127.0.0.1:{free_port()}",
            "PYTHONPATH": ":".join(sys.path),
        }
        subprocess.run(
            [sys.executable, "-c", code, "verify", final, "--url", url], env=environment, check=True
        )


@pytest.mark.parametrize(
    ("reply", "words"),
    [
        (lambda handler: (500, f"\x1b[2Jyou sent {handler.headers['Authorization']}"), "HTTP 500"),
        (lambda handler: (307, "", [("Location", "/elsewhere")]), "HTTP 307"),
        (lambda handler: (200, "<html>"), "not JSON"),
        (lambda handler: (200, {"choices": [{"logprobs": None}]}), "no log-probabilities"),
    ],
)
def test_bad_replies(final, capsys, monkeypatch, reply, words):
    monkeypatch.setenv("VLLM_API_KEY", KEY)
    with stand_in("vllm", {"only": None}, key=KEY, reply=reply) as url:
        status, text = command(capsys, "verify", final, "--url", url)
    assert (status, words in text, KEY in text, "\x1b" in text) == (2, True, False, False)


def test_a_missing_key_or_one_in_the_url(final, capsys):
    with stand_in("vllm", {"only": None}, key=KEY) as url:
        for given in (
            url,
            url.replace("//", f"//me:{KEY}@"),
            f"{url}?key={KEY}",
            url.removeprefix("http://"),
        ):
            status, text = command(capsys, "verify", final, "--url", given)
            assert (status, "HF_SAFE_SAVE_API_KEY" in text, KEY in text) == (2, True, False)


def test_a_server_that_never_answers(final, capsys, monkeypatch):
    monkeypatch.setattr(client, "TIMEOUT", 0.05)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        status, text = command(
            capsys, "verify", final, "--url", f"http://127.0.0.1:{silent.getsockname()[1]}"
        )
    assert (status, "timed out" in text) == (2, True)
