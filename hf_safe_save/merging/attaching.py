"""Has PEFT put the adapters on the base, and proves that each tensor has a place and each place a tensor."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import peft
import torch

from hf_safe_save.base.building import name_in_model, put_adapter, reason_of
from hf_safe_save.base.keys import read_stored
from hf_safe_save.checks import methods
from hf_safe_save.checks.against_base import check_against_base
from hf_safe_save.distributed.host_memory import HostTensor
from hf_safe_save.errors import SafeSaveError, fail, failure
from hf_safe_save.findings import Code, errors_in
from hf_safe_save.formats.tensors import LazyTensor
from hf_safe_save.loading.adapters import Adapter
from hf_safe_save.loading.experts import turn_factors
from hf_safe_save.merging.base import BaseWeights, CannotStream
from hf_safe_save.merging.placeholders import PlaceholderWatch
from hf_safe_save.merging.rounding import on_one_thread

_WRONG_BASE = (
    "Likely cause: the adapter was trained on another model, which you can name with --base, or with a "
    "release of transformers that names the modules otherwise."
)


class Attached:
    """`model` is the PeftModel that `adapters` make of the base's model, with all of them active."""

    def __init__(self, base: BaseWeights, adapters: Mapping[str, Adapter]) -> None:
        self._base, self.model = base, base.model
        self.watch = PlaceholderWatch(base.tensors.values())
        # Tensors of the base that the adapters' files bring with them.
        self.carried: dict[str, torch.Tensor] = {}
        # The ids of the tensors for which the files have values.
        self.loaded: set[int] = set()
        for name, adapter in adapters.items():
            self._build(name, adapter)
        for name, adapter in adapters.items():
            if len(adapters) > 1:
                self.model.set_adapter(name)
            self._load(name, adapter)
        if len(adapters) > 1:
            try:
                self.model.base_model.set_adapter(list(adapters))
            except (ValueError, TypeError) as error:
                message = (
                    f"PEFT cannot apply {' and '.join(map(repr, adapters))} together: {reason_of(error)}"
                )
                raise fail(Code.NOT_MERGEABLE, message) from None
        self.model.eval()

    def _build(self, name: str, adapter: Adapter) -> None:
        base = self._base
        try:
            with self.watch:
                self.model = put_adapter(self.model, adapter.fields, name)
        except MemoryError:
            raise
        except Exception as error:  # PEFT's methods raise all kinds.
            subject = adapter.subject
            misfits = errors_in(check_against_base(subject, base.stored.describe_for(subject), 0))
            if misfits := [finding for finding in misfits if finding.code is not Code.BASE_VOCABULARY]:
                raise failure(*misfits) from None
            if not base.is_whole:
                raise CannotStream("PEFT cannot build this adapter without the base's values") from None
            message = f"PEFT cannot build the adapter {name!r} on this base: {reason_of(error)}"
            raise fail(Code.NOT_MERGEABLE, message, file=adapter.folder) from None

    @on_one_thread()
    def _load(self, name: str, adapter: Adapter) -> None:
        model, tensors, file = self.model, adapter.tensors, adapter.subject.file
        own = {id(tensor) for tensor in self._base.tensors.values()}

        def before_loading(state: dict[str, Any], *_: Any) -> None:
            """Sees the keys as PEFT has renamed them. A placeholder cannot be written to."""
            turn_factors(model, name, adapter, state)
            live = model.state_dict(keep_vars=True)
            for key in [key for key in state if key in live]:
                self.loaded.add(id(live[key]))
                if id(live[key]) in own:
                    if state[key].shape != live[key].shape:
                        raise RuntimeError(f"size mismatch for {key}")
                    self.carried[name_in_model(key)] = state.pop(key)

        twice = {key for key in methods.inner_copies(tensors) if ".modules_to_save." in key}
        state = {key: _as_tensor(tensor) for key, tensor in tensors.items() if key not in twice}
        try:
            with model._register_load_state_dict_pre_hook(before_loading):
                unused = peft.set_peft_model_state_dict(model, state, name).unexpected_keys
        except SafeSaveError:
            raise
        except KeyError as error:
            message = f"The config selects a module whose tensors the file lacks. {_WRONG_BASE}"
            raise fail(Code.TENSORS_MISSING, message, file=file, tensors=map(str, error.args)) from None
        except (RuntimeError, ValueError, TypeError, IndexError) as error:
            message = f"The adapter does not fit the base. {reason_of(error)} {_WRONG_BASE}"
            raise fail(Code.BASE_SHAPE, message, file=file) from None
        live = model.state_dict()
        # Older PEFT saves some tensors that it does not load: a saved module's original, VeRA's projections.
        drawn = {key for key in unused if key in state and _are_equal(state[key], live.get(f"{key}.{name}"))}
        if unused := [key for key in unused if key not in drawn and not methods.is_redundant(key)]:
            message = f"{len(unused)} tensors of the adapter have no place in the base. {_WRONG_BASE}"
            raise fail(Code.BASE_LACKS_MODULE, message, file=file, tensors=unused)
        # Of a saved module's original, PEFT may leave a bias trainable that nothing uses.
        trained = {
            n: p for n, p in model.named_parameters() if p.requires_grad and ".original_module." not in n
        }
        others = model.peft_config.keys() - {name}
        # What is trainable for another adapter's sake is in that one's file.
        trained = {n: p for n, p in trained.items() if not others or name in n.split(".")}
        if missing := [key for key, parameter in trained.items() if id(parameter) not in self.loaded]:
            message = (
                f"The file lacks {len(missing)} tensors that its config trains on this base. Likely cause: "
                "only some were saved, or the adapter is for a smaller model."
            )
            raise fail(Code.TENSORS_MISSING, message, file=file, tensors=missing)


def _are_equal(saved: torch.Tensor, live: torch.Tensor | None) -> bool:
    return live is not None and torch.equal(saved, live.to(saved.dtype))


def _as_tensor(tensor: LazyTensor) -> torch.Tensor:
    """A view of the file where that is possible, which takes memory only once it is read."""
    if tensor.stored:
        return read_stored(tensor.stored[0])
    return HostTensor.read(tensor).tensor()
