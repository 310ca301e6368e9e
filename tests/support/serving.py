"""A server's arithmetic with none of our code, and a stand-in that answers as vLLM or llama.cpp."""

import contextlib
import http.server
import json
import threading

import torch
import transformers
from safetensors.torch import load_file
from transformers.pytorch_utils import Conv1D

from hf_safe_save.cli import main

PREFIX = "base_model.model."


def served(base, adapter=None, *, share=1.0, auto=transformers.AutoModelForCausalLM):
    """As the simplest server does it: alpha / r times B A, on the modules whose names it finds."""
    model = auto.from_pretrained(base).float().eval()
    if adapter is None:
        return model
    config = json.loads((adapter / "adapter_config.json").read_text())
    tensors, modules = load_file(adapter / "adapter_model.safetensors"), dict(model.named_modules())
    for key in (key for key in tensors if key.endswith(".lora_A.weight")):
        if module := modules.get(key.removeprefix(PREFIX).removesuffix(".lora_A.weight")):
            update = tensors[key.replace("lora_A", "lora_B")] @ tensors[key]
            update = update.T if isinstance(module, Conv1D) else update
            # A new parameter, as the old one may be tied to another.
            scale = share * config["lora_alpha"] / config["r"]
            module.weight = torch.nn.Parameter(module.weight + scale * update)
    return model


def command(capsys, *words):
    """The exit status, and all that was printed."""
    capsys.readouterr()
    status = main([str(word) for word in words])
    return status, "".join(capsys.readouterr())


@contextlib.contextmanager
def stand_in(kind, models, *, key=None, reply=None):
    """Gives its URL. `models` has the base first. `reply` may answer any POST with a status and a text."""

    def likeliest(request, count):
        model = models[request["model"]] if kind == "vllm" else next(iter(models.values()))
        with torch.no_grad():
            top = model(torch.tensor([request["prompt"]])).logits[0, -1].float().log_softmax(0).topk(count)
        return list(zip(top.indices.tolist(), top.values.tolist(), strict=True))

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            first = next(iter(models))
            if kind == "vllm":
                data = [
                    {"id": n, "owned_by": "vllm", "parent": None if n == first else first} for n in models
                ]
            else:
                data = [{"id": first, "owned_by": "llamacpp", "aliases": []}]
            self.answer(*((200, {"data": data}) if self.path == "/v1/models" else (404, {})))

        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            if reply:
                self.answer(*reply(self))
            elif (kind, self.path) == ("vllm", "/v1/completions") and request["logprobs"] <= 20:
                name = "token_id:{}" if request.get("return_tokens_as_token_ids") else "w{}"
                listed = {
                    name.format(token): value for token, value in likeliest(request, request["logprobs"])
                }
                self.answer(200, {"choices": [{"logprobs": {"top_logprobs": [listed]}}]})
            elif (kind, self.path) == ("llama.cpp", "/completion"):
                listed = [
                    {"id": token, "logprob": value} for token, value in likeliest(request, request["n_probs"])
                ]
                self.answer(200, {"completion_probabilities": [{"top_logprobs": listed}]})
            else:
                self.answer(400, {})

        def answer(self, status, body, headers=()):
            if key and self.headers["Authorization"] != f"Bearer {key}":
                status, body = 401, {"error": "Unauthorized"}
            self.send_response(status)
            for header in headers:
                self.send_header(*header)
            self.end_headers()
            self.wfile.write((body if isinstance(body, str) else json.dumps(body)).encode())

        def log_message(self, *_):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        thread = threading.Thread(target=server.serve_forever, args=[0.01])
        thread.start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
            thread.join()
