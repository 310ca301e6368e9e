"""Asks a running vLLM or llama.cpp server for log-probabilities.

It uses http.client, which follows no redirect and knows no proxy, so the key goes to the given URL alone.
"""

from __future__ import annotations

import contextlib
import http.client
import json
import os
import re
import time
from typing import Any
from urllib.parse import urlsplit

from hf_safe_save.errors import SafeSaveError, fail
from hf_safe_save.findings import Code, sample
from hf_safe_save.formats import bounded_json

# The first that is set counts. The servers read the last two themselves.
KEY_VARIABLES = ("HF_SAFE_SAVE_API_KEY", "VLLM_API_KEY", "LLAMA_API_KEY")
# Seconds for each request.
TIMEOUT = 60.0
# The most that vLLM lists by default.
_LISTED = 20
_MAX_REPLY_BYTES = 4_000_000


class Server:
    """The server at `url`. It is not contacted before `choose`."""

    def __init__(self, url: str) -> None:
        try:
            parts = urlsplit(url)
            is_usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            is_usable = False
        if not is_usable or "@" in url or parts.query or not re.fullmatch("[!-~]+", url):
            # The URL is not repeated, as it may hold a password.
            message = (
                "--url must be the server's address, such as http://localhost:8000, without a login or a "
                f"query. A key goes into the environment variable {KEY_VARIABLES[0]}."
            )
            raise fail(Code.BAD_ARGUMENT, message)
        self.url, self._parts = url, parts
        self._prefix = parts.path.rstrip("/").removesuffix("/v1")
        self._key = next(filter(None, (os.environ.get(name, "").strip() for name in KEY_VARIABLES)), "")
        if not re.fullmatch("[ -~]*", self._key):
            raise fail(Code.BAD_ARGUMENT, "The key in the environment has characters that HTTP cannot send.")
        self._model, self._is_llama_cpp = "", False

    def choose(self, name: str | None) -> str:
        """Settles which model is asked: `name`, or else the only adapter, or else the only model."""
        reply = self._request("/v1/models")
        try:
            models = {str(entry["id"]): entry for entry in reply["data"]}
            adapters = [model for model, entry in models.items() if entry.get("parent")]
        except (KeyError, TypeError, AttributeError):
            raise self._failure("Its list of models is not that of vLLM or llama.cpp.") from None
        candidates = [name] if name is not None else adapters or list(models)
        aliases = {str(a): model for model, entry in models.items() for a in _listed(entry.get("aliases"))}
        if len(candidates) != 1 or candidates[0] not in {*models, *aliases}:
            raise self._failure(f"Name one of its models with --model: {sample(list(models), 8)}.")
        self._model = aliases.get(candidates[0], candidates[0])
        self._is_llama_cpp = models[self._model].get("owned_by") == "llamacpp"
        return self._redacted(self._model)[:200]

    def likeliest(self, prompt: list[int]) -> dict[int, float]:
        """The likeliest tokens after `prompt`, with their log-probabilities."""
        common = {"model": self._model, "prompt": prompt, "temperature": 0}
        try:
            if self._is_llama_cpp:
                # It reports nothing after a token that is half a character, so a known one is forced.
                options = {"n_probs": _LISTED, "cache_prompt": False, "logit_bias": [[prompt[-1], 1000]]}
                reply = self._request("/completion", {**common, "n_predict": 1, **options})
                found = {e["id"]: e["logprob"] for e in reply["completion_probabilities"][0]["top_logprobs"]}
            else:
                options = {"logprobs": _LISTED, "return_tokens_as_token_ids": True}
                reply = self._request("/v1/completions", {**common, "max_tokens": 1, **options})
                listed = reply["choices"][0]["logprobs"]["top_logprobs"][0]
                found = {int(token.removeprefix("token_id:")): value for token, value in listed.items()}
            if len(found) < 2 or not all(map(bounded_json.is_number, found.values())):
                raise ValueError
            return {int(token): float(value) for token, value in found.items()}
        except (LookupError, TypeError, ValueError, AttributeError, OverflowError):
            raise self._failure("Its reply has no log-probabilities by token id.") from None

    def _request(self, path: str, body: dict[str, Any] | None = None) -> Any:
        kind = http.client.HTTPSConnection if self._parts.scheme == "https" else http.client.HTTPConnection
        headers = {"Content-Type": "application/json"}
        headers.update({"Authorization": f"Bearer {self._key}"} if self._key else {})
        deadline, data = time.monotonic() + TIMEOUT, b""
        try:
            with contextlib.closing(kind(self._parts.netloc, timeout=TIMEOUT)) as connection:
                method, text = ("GET", None) if body is None else ("POST", json.dumps(body))
                connection.request(method, self._prefix + path, text, headers)
                response = connection.getresponse()
                while block := response.read1(65536):
                    data += block
                    if time.monotonic() > deadline:
                        raise TimeoutError("timed out")
                    if len(data) > _MAX_REPLY_BYTES:
                        raise self._failure("Its reply is far too long.")
        except (OSError, http.client.HTTPException, UnicodeError) as error:
            raise self._failure(f"It does not answer ({type(error).__name__}: {error}).") from None
        if response.status in (401, 403):
            raise self._failure(
                f"It refuses with HTTP {response.status}. Put its key into {KEY_VARIABLES[0]}."
            )
        if response.status != 200:
            text = " ".join(data.decode(errors="replace").split())
            raise self._failure(f"It answers {path} with HTTP {response.status}: {text}")
        try:
            return bounded_json.parse(data, self.url)
        except ValueError:
            raise self._failure(f"Its reply to {path} is not JSON.") from None

    def _failure(self, reason: str) -> SafeSaveError:
        message = f"The server cannot be asked. {self._redacted(reason)[:500]}"
        return fail(Code.CANNOT_CHECK, message, file=self.url)

    def _redacted(self, text: str) -> str:
        """A server may quote the request, key and all."""
        for form in (self._key, json.dumps(self._key)[1:-1]) if self._key else ():
            text = text.replace(form, "***")
        return text


def _listed(value: object) -> list[object]:
    return value if isinstance(value, list) else []
