"""Runs a model on rows of token ids, and keeps the few numbers by which it can be told from another."""

from __future__ import annotations

import contextlib
import inspect
import sys
from collections.abc import Iterator
from typing import Any

import peft
import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import nn

from hf_safe_save.adapter.peft_root import unwrap
from hf_safe_save.base.building import undisturbed
from hf_safe_save.formats.outputs import PRECISIONS, SHORTEST_PROMPT, Outputs
from hf_safe_save.probing.text import fixed_rows

# After each prompt, so many of the likeliest tokens are kept: the trained model's, and the base's.
_LIKELIEST = 4
# Of any other kind of output, about so many values are kept.
_SAMPLED = 1024
# Some models mask tokens with minus infinity, which JSON cannot hold.
_LOWEST = -1e4


class Runner:
    """Runs `model`, a PeftModel or one of transformers. `outer` is the wrapper to call it through, if any."""

    def __init__(self, model: Any, outer: nn.Module | None = None) -> None:
        self._model, self._outer = model, model if outer is None else outer
        self._inner = unwrap(model.get_base_model()) if isinstance(model, peft.PeftModel) else model
        self._config = self._inner.config
        # The coarsest arithmetic that the passes so far have used.
        self.precision = "quantized" if getattr(self._inner, "is_quantized", False) else "float32"

    def input_for(self, processor: Any) -> list[list[int]]:
        """The rows to run it on. Raises ValueError if it takes no text."""
        if self._inner.main_input_name != "input_ids" and not hasattr(self._inner, "get_text_features"):
            raise ValueError("it takes no text")
        rows = fixed_rows(self._config, processor)
        has_padding = getattr(self._config, "pad_token_id", None) is not None
        # A decoder that classifies refuses a batch unless it has a token for padding.
        return rows if has_padding or not hasattr(self._inner, "score") else rows[:1]

    def output(self, rows: list[list[int]]) -> torch.Tensor:
        """One forward pass: the logits, or whatever else the model gives first, in fp32 on the host."""
        device = _device_of(self._outer)
        ids = torch.tensor(rows, device=device)
        inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        if "decoder_input_ids" in inspect.signature(type(self._inner).forward).parameters:
            inputs["decoder_input_ids"] = ids
        # CLIP and its like compare a text with an image, and have a method for the text alone.
        is_dual = hasattr(self._inner, "get_text_features") and self._outer is self._model
        with _evaluating(self._outer, device), self._noting_precision():
            result = self._inner.get_text_features(**inputs) if is_dual else self._outer(**inputs)
        tensor = _first_tensor(result)
        tensor = tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
        # A learnt prompt comes before the text.
        tensor = tensor[:, -ids.shape[1] :] if tensor.ndim == 3 else tensor
        on_host: torch.Tensor = tensor.cpu().float()
        return on_host

    def record(self, rows: list[list[int]], trained: torch.Tensor, base: torch.Tensor) -> Outputs:
        """`trained` and `base` are what `output` gave with the adapter and without it."""
        tokens: list[list[int]] = []
        if is_causal(self._inner) and trained.ndim == 3:
            likeliest = [_after_prompts(logits).topk(_LIKELIEST).indices for logits in (trained, base)]
            tokens = [sorted(set(both)) for both in torch.cat(likeliest, 1).tolist()]
        values = values_of(trained, tokens), values_of(base, tokens)
        is_eager = self._config._attn_implementation == "eager"
        routes = any(name.endswith((".experts", ".router")) for name, _ in self._inner.named_modules())
        return Outputs(rows, tokens, *values, self.precision, eager_attention=is_eager, has_experts=routes)

    @contextlib.contextmanager
    def _noting_precision(self) -> Iterator[None]:
        """The weights do not tell it: autocast and FSDP narrow them only while the model runs."""

        def note(module: nn.Module, given: Any, result: Any) -> None:
            name = str(getattr(result, "dtype", "")).removeprefix("torch.")
            if name == "float32" and result.is_cuda and torch.get_float32_matmul_precision() != "highest":
                name = "float16"  # TF32 has as many digits.
            if name in PRECISIONS:
                self.precision = max(self.precision, name, key=PRECISIONS.index)

        with contextlib.ExitStack() as hooks:
            for module in self._outer.modules():
                if not module._modules:
                    hooks.enter_context(module.register_forward_hook(note))
            yield


def is_causal(model: Any) -> bool:
    """Whether this model of transformers predicts the next token of its input."""
    return bool(model.can_generate()) and not getattr(model.config, "is_encoder_decoder", False)


def values_of(output: torch.Tensor, tokens: list[list[int]]) -> list[float]:
    """What a record holds of a model's output. Empty if the output has no place for these `tokens`."""
    if not tokens:
        flat = output.reshape(-1)
        # An odd step does not keep to a few columns.
        values = flat[:: len(flat) // _SAMPLED + 1 | 1]
    elif output.ndim == 3 and max(map(max, tokens)) < output.shape[-1]:
        pairs = zip(_after_prompts(output), tokens, strict=True)
        values = torch.cat([logits[chosen] - logits.logsumexp(0) for logits, chosen in pairs])
    else:
        return []
    return values.clamp(min=_LOWEST).tolist()


@contextlib.contextmanager
def without_adapters(model: Any) -> Iterator[None]:
    """Modules that are trained whole stay on. A head's change would dwarf a LoRA's, and hide its absence.

    PEFT's `disable_adapter` would also set which parameters train, and unmerge what is merged.
    """
    # PEFT's wrappers of such modules have a switch too, and may hold a layer.
    wrappers = (
        m for m in model.modules() if "_disable_adapters" in vars(m) and not isinstance(m, BaseTunerLayer)
    )
    whole = {part for wrapper in wrappers for part in wrapper.modules()}
    switches = [m for m in model.modules() if isinstance(m, BaseTunerLayer) and m not in whole]
    if any(getattr(module, "merged", False) for module in switches):
        raise ValueError("its adapter is merged")
    with contextlib.ExitStack() as changes:
        for module in switches:
            changes.enter_context(_setting(module, "_disable_adapters", True))
        if isinstance(model, peft.PeftModel) and model.active_peft_config.is_prompt_learning:
            changes.enter_context(_setting(model, "forward", model.base_model))
        elif not switches:
            raise ValueError("its adapter cannot be turned off")
        yield


@contextlib.contextmanager
def _setting(module: nn.Module, name: str, value: object) -> Iterator[None]:
    own = vars(module)
    before = {name: own[name]} if name in own else {}
    own[name] = value
    try:
        yield
    finally:
        del own[name]
        own.update(before)


@contextlib.contextmanager
def _evaluating(model: nn.Module, device: torch.device) -> Iterator[None]:
    """Eval mode without gradients. Each module's own mode, and the random state, are put back."""
    with contextlib.ExitStack() as changes:
        changes.enter_context(undisturbed())
        if device.type != "cpu":
            changes.enter_context(torch.random.fork_rng([device], device_type=device.type))
        changes.enter_context(torch.no_grad())
        if "torch._dynamo" in sys.modules and hasattr(torch.compiler, "set_stance"):
            # Compiling for a new shape can take minutes.
            changes.enter_context(torch.compiler.set_stance("force_eager"))
        for module in model.modules():
            changes.enter_context(_setting(module, "training", False))
            if "support_avx512bf16_for_cpu" in vars(module):
                # bitsandbytes would repack its weights for good, into a form that cannot be trained.
                changes.enter_context(_setting(module, "support_avx512bf16_for_cpu", False))
            if "delta_embedding" in module._modules:
                # Each pass of CPT replaces this weight with its projection.
                weight = module.get_parameter("delta_embedding.weight")
                changes.callback(setattr, weight, "data", weight.data)
        yield


def _device_of(model: nn.Module) -> torch.device:
    """Where the input goes. Weights may be offloaded to the host, while buffers stay where the model runs."""
    devices = (tensor.device for tensor in (*model.parameters(), *model.buffers()))
    return next((device for device in devices if device.type not in ("cpu", "meta")), torch.device("cpu"))


def _first_tensor(result: Any) -> Any:
    if isinstance(result, dict):
        # Some models put an auxiliary loss first.
        result = result["logits"] if "logits" in result else list(result.values())
    if isinstance(result, torch.Tensor):
        return result
    return next(part for part in result if isinstance(part, torch.Tensor) and part.ndim)


def _after_prompts(logits: torch.Tensor) -> torch.Tensor:
    return logits[:, SHORTEST_PROMPT - 1 :].flatten(0, 1)
