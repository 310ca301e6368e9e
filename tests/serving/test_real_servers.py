"""vLLM and llama.cpp themselves, started by the commands that `export` prints. Run `make test-serving`."""

import contextlib
import http.client
import os
import shlex
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest
import torch
import transformers
from huggingface_hub import snapshot_download

from hf_safe_save import SafeAdapterSave, export, merge
from support import ranks, training
from support.merging import CAUSAL, edit_tensors
from support.serving import command

SERVERS = Path(os.environ.get("SERVERS", "")).absolute()
pytestmark = [
    pytest.mark.exhaustive,
    pytest.mark.skipif("SERVERS" not in os.environ, reason="`make test-serving` installs the servers"),
]
ENVIRONMENT = {
    "HOME": os.path.expanduser("~"),
    "PATH": os.pathsep.join([str(SERVERS / "bin"), str(SERVERS / "llama/bin"), os.defpath]),
    **dict.fromkeys(
        ["VLLM_NO_USAGE_STATS", "DO_NOT_TRACK", "HF_HUB_OFFLINE", "HF_HUB_DISABLE_TELEMETRY"], "1"
    ),
    **dict.fromkeys(["VLLM_CPU_KVCACHE_SPACE", "OMP_NUM_THREADS", "TORCHDYNAMO_DISABLE"], "1"),
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
}
# What a small machine without a GPU needs, beside the printed flags.
SMALL = {
    "vllm": ["--enforce-eager", "--max-model-len", "128", "--max-num-seqs", "4"],
    "llama-server": ["--offline", "--threads", "1", "--ctx-size", "256", "--parallel", "1"],
}
# The converter knows only real tokenizers, and vLLM on a CPU only heads of some sizes.
SIZES = {"vocab_size": 49152, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
SIZES.update(num_attention_heads=2, num_key_value_heads=2, pad_token_id=0, max_position_embeddings=256)
LINEAR = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
STACKS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
# Each adapter's settings, and whether llama.cpp is known to load it as it is and compute another model.
ROWS = {
    "rslora": ({"use_rslora": True}, True),
    "alpha_pattern": ({"alpha_pattern": {"v_proj": 64, "down_proj": 32}}, True),
    "rank_pattern": ({"rank_pattern": {"v_proj": 20, "down_proj": 2}}, False),
    "pissa": ({"init_lora_weights": "pissa"}, True),
    "prefix": ({"target_modules": r".*language_model.*_proj"}, False),
    "dora": ({"use_dora": True}, False),
    "norms": ({"modules_to_save": ["input_layernorm", "norm"]}, False),
    "resized": ({}, False),
    "experts": ({"target_modules": ["q_proj"], "target_parameters": STACKS}, False),
}


@pytest.fixture(scope="module")
def smol():
    patterns = ["*.json", "*.txt", "model.safetensors"]
    return Path(snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=patterns))


@pytest.fixture(scope="module")
def trained(smol, tmp_path_factory):
    """Gives the final adapter of a row, and the base to serve it on."""
    home = tmp_path_factory.mktemp("rows")
    torch.manual_seed(0)
    llama = CAUSAL.from_config(transformers.LlamaConfig(**SIZES))
    tower = transformers.CLIPVisionConfig(hidden_size=16, num_hidden_layers=1, num_attention_heads=2)
    llava = transformers.LlavaForConditionalGeneration(
        transformers.LlavaConfig(vision_config=tower, text_config=llama.config)
    )
    llava.model.language_model.load_state_dict(llama.model.state_dict())
    llava.lm_head.load_state_dict(llama.lm_head.state_dict())
    mixtral = CAUSAL.from_config(transformers.MixtralConfig(**SIZES, num_local_experts=4))
    for name, model in (("llama", llama), ("prefix", llava), ("experts", mixtral)):
        model.save_pretrained(home / name)
        transformers.AutoTokenizer.from_pretrained(smol).save_pretrained(home / name)

    def train(row):
        def adapt(model):
            if row == "resized":
                model.resize_token_embeddings(SIZES["vocab_size"] + 64, mean_resizing=False)
            return training.lora(model, **{"target_modules": LINEAR, **ROWS[row][0]})

        base = home / (row if row in ("prefix", "experts") else "llama")
        options = {"auto": type(llava) if row == "prefix" else CAUSAL, "adapt": adapt, "save_strategy": "no"}
        run = home / f"run-{row}"
        if not run.exists():
            ranks.run(1, lambda: training.train("single", base, run, [SafeAdapterSave()], **options) and None)
        return run / "final_adapter", home / ("experts" if row == "experts" else "llama")

    return train


def commands_of(adapter, output, server, base=None):
    report = export(adapter, output, server=server, base=base)
    assert report.ok, report.findings
    return [shlex.split(finding.message) for finding in report.findings if finding.code == "serve-with"]


def convert(words):
    done = subprocess.run(words, cwd=SERVERS / "converters", env=ENVIRONMENT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]


@contextlib.contextmanager
def serving(words, folder):
    """Gives the URL. The port is a free one, in place of the printed one."""
    port, log = ranks.free_port(), folder / "server.log"
    words = [*map(str, words[: words.index("--port")]), "--port", str(port), *SMALL[words[0]]]
    with log.open("w") as file:
        server = subprocess.Popen(words, env=ENVIRONMENT, stdout=file, stderr=file, start_new_session=True)
    try:
        deadline = time.monotonic() + 600
        while not is_up(port):
            assert server.poll() is None and time.monotonic() < deadline, log.read_text()[-3000:]
            time.sleep(0.2)
        yield f"http://127.0.0.1:{port}"
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()


def is_up(port):
    with (
        contextlib.suppress(OSError),
        contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as link,
    ):
        link.request("GET", "/health")
        return link.getresponse().status == 200


def assert_verdict(capsys, words, url, code, model=None):
    """`words` is a printed `verify`. The verdict is shown, as it has the measured distances."""
    words = [*words[1:], "--url", url, *(["--model", model] if model else [])]
    status, text = command(capsys, *words)
    with capsys.disabled():
        print("", Path(words[1]).name, *(line.partition("/127.0.0.1")[2] for line in text.splitlines()))
    assert (status, f"[{code}]" in text) == (code != "outputs-match", True), text


@pytest.mark.parametrize("row", ROWS)
def test_llama_cpp(trained, tmp_path, capsys, row):
    adapter, base = trained(row)
    to_base, to_lora, serve, prove = commands_of(adapter, tmp_path / row, "llama.cpp", base)
    convert(to_base)
    convert(to_lora)
    with serving(serve, tmp_path) as url:
        assert_verdict(capsys, prove, url, "outputs-match")
    if ROWS[row][1]:
        convert([*to_lora[:2], adapter, *to_lora[3:]])
        with serving(serve, tmp_path) as url:
            assert_verdict(capsys, prove, url, "outputs-differ")


def test_vllm_on_the_original_base(trained, tmp_path, capsys):
    """One server for all, as it takes a minute to start. It cannot start on a CPU with LoRA on experts."""
    rows = ("rank_pattern", "rslora", "alpha_pattern", "pissa", "prefix")
    printed = {row: commands_of(trained(row)[0], tmp_path / row, "vllm", trained(row)[1]) for row in rows}
    serve = printed[rows[0]][0]
    at = serve.index("--lora-modules") + 1
    serve[at : at + 1] = [*(printed[row][0][at] for row in rows), f"as-trained={trained('prefix')[0]}"]
    with serving(serve, tmp_path) as url:
        for row in rows:
            assert_verdict(capsys, printed[row][1], url, "outputs-match")
        assert_verdict(capsys, printed["prefix"][1], url, "outputs-of-base", "as-trained")


@pytest.mark.parametrize("row", ["dora", "norms", "resized"])
def test_vllm_on_a_new_base(trained, tmp_path, capsys, row):
    serve, prove = commands_of(trained(row)[0], tmp_path / row, "vllm")
    with serving(serve, tmp_path) as url:
        assert_verdict(capsys, prove, url, "outputs-match")


@pytest.fixture(scope="module")
def smol_adapters(smol, tmp_path_factory):
    """A short fine-tune of a real model, and a copy of it at half the scale."""
    home, tokenizer = tmp_path_factory.mktemp("smol"), transformers.AutoTokenizer.from_pretrained(smol)
    texts = [
        f"Arr, matey! {a} and {b} doubloons make {a + b}, by me beard." for a in range(4) for b in range(4)
    ]
    rows = [{"input_ids": ids, "labels": ids} for ids in tokenizer(texts)["input_ids"]]
    options = {"adapt": lambda model: training.lora(model, r=8, target_modules=LINEAR), "rows": rows}
    options.update(max_steps=20, learning_rate=5e-4, save_strategy="no", load={"dtype": torch.float32})
    ranks.run(
        1, lambda: training.train("single", smol, home, [SafeAdapterSave()], **options) and None, limit=900
    )
    half = shutil.copytree(home / "final_adapter", home / "half")
    edit_tensors(
        half / "adapter_model.safetensors", lambda t: {k: v / (1 + ("lora_B" in k)) for k, v in t.items()}
    )
    return home / "final_adapter", half


def test_smollm2_here_in_bf16(smol_adapters, tmp_path, capsys):
    assert merge(smol_adapters[0], tmp_path, dtype="bfloat16").ok
    for folder, status in ((smol_adapters[0], 0), (tmp_path, 0), (smol_adapters[1], 1)):
        found, text = command(capsys, "verify", folder, "--run")
        with capsys.disabled():
            print("", *(line for line in text.splitlines() if "[outputs" in line))
        assert found == status, text


def test_smollm2_in_8_bits(smol_adapters, tmp_path, capsys):
    to_base, to_lora, serve, prove = commands_of(smol_adapters[0], tmp_path / "smol", "llama.cpp")
    convert([*to_base, "--outtype", "q8_0"])
    convert(to_lora)
    at = serve.index("--lora")
    for flags, code in (
        (serve[at : at + 2], "outputs-match"),
        ([], "outputs-of-base"),
        (["--lora-scaled", f"{serve[at + 1]}:0.5"], "outputs-differ"),
    ):
        with serving([*serve[:at], *flags, *serve[at + 2 :]], tmp_path) as url:
            assert_verdict(capsys, prove, url, code)


def test_smollm2_in_vllm_in_bf16(smol, smol_adapters, tmp_path, capsys):
    serve, prove = commands_of(smol_adapters[0], tmp_path / "smol", "vllm")
    serve.insert(serve.index("--lora-modules") + 1, f"half={smol_adapters[1]}")
    with serving(serve, tmp_path) as url:
        for model, code in (
            ("smol", "outputs-match"),
            (str(smol), "outputs-of-base"),
            ("half", "outputs-differ"),
        ):
            assert_verdict(capsys, prove, url, code, model)
