"""The `Backend` interface: all that differs between one process, DDP, DeepSpeed, FSDP and tensor parallelism.

To add a backend, subclass `Backend` in a new file and list it in `BACKENDS`. The defaults are those of a
model that is unsharded on every rank, so a subclass overrides only what differs.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch
from torch import nn

from hf_safe_save.distributed import gather
from hf_safe_save.distributed.shards import LocalShard
from hf_safe_save.errors import fail
from hf_safe_save.findings import Code


@dataclass(frozen=True)
class Setup:
    """How the job was configured. The Trainer's integration fills it in."""

    world_size: int = 1
    deepspeed_config: Mapping[str, Any] | None = None
    # accelerate's, where the Trainer applies FSDP. None where the script has wrapped the model itself.
    fsdp_plugin: Any | None = None
    # What `"auto"` stands for in DeepSpeed's `bf16.enabled`.
    bf16: bool = False
    device_type: str = "cpu"


class Ranks(NamedTuple):
    """Where this process stands in the job."""

    own: int
    # The global ranks of a process group. None stands for the default group.
    of_group: Callable[[Any], tuple[int, ...]]


class UnitParameter(NamedTuple):
    """A parameter that an FSDP unit has taken out of its module, or swapped for a copy."""

    module: nn.Module
    attribute: str
    # Tied parameters share it.
    identity: object
    local_shard: Callable[[], LocalShard]


class Share(NamedTuple):
    """One parameter's share of an `OptimizerShard` on this rank. It may be empty."""

    name: str
    # How the ranks divide the parameter's state. Its `local` is not used.
    division: LocalShard
    # Takes this rank's part from the optimizer's tensor, or from state that is laid out like it.
    cut: Callable[[torch.Tensor], torch.Tensor]

    def within(self, tensor: torch.Tensor) -> LocalShard:
        """This parameter's shard of `tensor`: the optimizer's own tensor, or one such as its `exp_avg`."""
        local = gather.runtime.live(self.cut(tensor.detach()))
        return self.division._replace(dtype=tensor.dtype, local=local, gathered=None, forget=None)


class OptimizerShard(NamedTuple):
    """A key of `optimizer.state`: a parameter, FSDP1's flat parameter, or one of DeepSpeed's fp32 copies."""

    tensor: torch.Tensor
    optimizer: Any
    group: int
    parts: list[Share]
    is_copy: bool = False


class NamedParameters(Protocol):
    """A model's parameters by name, in which `Backend.optimizer_shards` looks up the optimizer's tensors."""

    modules: list[nn.Module]

    def name_of(self, parameter: torch.Tensor, identity: object = None) -> str:
        """Raises if it is not the model's. `identity` is that of a `UnitParameter`."""

    def local_shard(self, name: str) -> LocalShard:
        """What this rank holds of the parameter."""


class Backend:
    """Says which part of a parameter, and of its optimizer state, this rank holds, and which files it writes.

    Any rank may call any method by itself: none but `load_optimizer` takes part in a collective.
    """

    # As the seal records it.
    name: str

    def __init__(self, name: str, setup: Setup) -> None:
        self.name, self.setup = name, setup

    @classmethod
    def detect(cls, model: nn.Module, setup: Setup) -> Backend | None:
        """An instance if this backend trains `model`, whether or not it has wrapped the model yet."""
        raise NotImplementedError

    def require_supported(self) -> None:
        """Raises if a setting is on under which saves cannot be proven."""
        if found := [name for name, is_on in self._unsupported().items() if is_on]:
            message = (
                f"Saves cannot be proven under {found[0]}. Turn it off, or train without SafeAdapterSave."
            )
            raise fail(Code.UNSUPPORTED_SETUP, message)

    def _unsupported(self) -> dict[str, object]:
        return {"XLA": self.setup.device_type == "xla"}

    # Parameters. These methods are static: one model may mix backends, and `save_adapter` has no `Setup`.

    @staticmethod
    def local_shard(tensor: Any, module: nn.Module, attribute: str, ranks: Ranks) -> LocalShard | None:
        """What this rank holds of a module's parameter or buffer. None if it is not this backend's."""
        return None

    @staticmethod
    def is_unit(kind: type) -> bool:
        """Whether modules of this class manage the parameters of the modules inside them."""
        return False

    @staticmethod
    def reshard(model: Any) -> None:
        """After a forward pass without gradients, which may have raised. Does nothing to another's model."""

    @staticmethod
    def unit_parameters(unit: Any, ranks: Ranks) -> Iterable[UnitParameter]:
        """The parameters of a unit that cannot be read from their own modules at the moment."""
        return ()

    # Optimizer state.

    # True if the optimizer's groups list the model's own parameters, and no tensors of the backend's making.
    steps_model_parameters = False
    # True if each step overwrites the model's weights from copies that the optimizer keeps.
    has_master_weights = False

    def inner_optimizer(self, optimizer: Any) -> Any:
        """The torch optimizer inside the backend's wrapper, or `optimizer` itself if there is none."""
        return optimizer

    def optimizer_shards(self, optimizer: Any, parameters: NamedParameters) -> list[OptimizerShard]:
        """The tensors that this rank's optimizer steps, and which part of which parameter lies in each."""
        parts_of = self._parts_finder(parameters)
        return [
            OptimizerShard(tensor, optimizer, place, parts_of(tensor))
            for place, group in enumerate(optimizer.param_groups)
            for tensor in group["params"]
        ]

    def _parts_finder(self, parameters: NamedParameters) -> Callable[[torch.Tensor], list[Share]]:
        """Gives the function from a tensor in the optimizer's groups to its parts."""
        return lambda tensor: [part_of(parameters, parameters.name_of(tensor))]

    def copy_masters_to_model(self, engine: Any) -> None:
        """After a resume, gives the model the optimizer's master weights if the backend has not."""

    # Saving.

    # True if the ranks are several and the Trainer's save has no collective, so that none can hang in it.
    saves_without_collectives = False
    # True if the Trainer hands `_save` a state dict even where nothing is sharded.
    always_passes_state_dict = False

    @property
    def saves_full_state_dict(self) -> bool:
        """Whether the Trainer, given a module around the PEFT model, writes all of that module's state."""
        return True

    @property
    def ordered_by(self) -> tuple[str, ...]:
        """The settings in use that reorder the backend's own files, which it would load in any order."""
        return ()

    # Resuming.

    # True if the Trainer goes on from the weights when a checkpoint has no optimizer state.
    resumes_without_optimizer_state = True
    # True if the backend is known to load wrong weights without raising.
    may_restore_wrongly = False
    # True if the backend's own files hold no weights but those that the model's `state_dict` gives.
    restores_from_state_dict_only = False

    @property
    def file_format(self) -> str:
        """The kind of files that it writes and loads: "zero", "fsdp", or the Trainer's own "replicated"."""
        return "replicated"

    @property
    def loads_own_files(self) -> bool:
        """Whether the weights are resumed from the backend's files, and not from the adapter's."""
        return self.file_format != "replicated"

    def finds_its_files(self, checkpoint: Path) -> bool:
        """Whether the files have the names that it will look for, which depend on its settings."""
        return True

    def can_load(self, saved_by: str, world_size: int | None) -> bool:
        """Whether it loads files of its `file_format` from that backend and world size. In doubt, True."""
        return True

    def load_optimizer(
        self, optimizer: Any, checkpoint: Path, stock_load: Callable[[], object]
    ) -> str | None:
        """Runs the Trainer's loading of the optimizer, on all ranks. Gives a warning if state was lost."""
        stock_load()
        return None


class FsdpBackend(Backend):
    """What FSDP1 and FSDP2 share: accelerate's plugin writes the files of both."""

    @staticmethod
    def plugin_version(setup: Setup) -> int | None:
        """The FSDP that the Trainer is set up to apply, if any."""
        return None if setup.fsdp_plugin is None else getattr(setup.fsdp_plugin, "fsdp_version", None) or 1

    @property
    def saves_full_state_dict(self) -> bool:
        plugin = self.setup.fsdp_plugin
        return plugin is None or "FULL_STATE_DICT" in str(plugin.state_dict_type)

    @property
    def file_format(self) -> str:
        # FSDP that the Trainer does not know of leaves the Trainer's plain files.
        return "replicated" if self.setup.fsdp_plugin is None else "fsdp"

    def finds_its_files(self, checkpoint: Path) -> bool:
        is_full = (checkpoint / "pytorch_model_fsdp.bin").exists()
        return not self.loads_own_files or self.saves_full_state_dict == is_full

    def can_load(self, saved_by: str, world_size: int | None) -> bool:
        # The two name an adapter's tensors differently.
        return {saved_by, self.name} != {"fsdp1", "fsdp2"}


def part_of(
    parameters: NamedParameters,
    name: str,
    cut: Callable[[torch.Tensor], torch.Tensor] = lambda tensor: tensor,
) -> Share:
    """The part of a parameter whose state the ranks divide as they divide the parameter."""
    return Share(name, parameters.local_shard(name), cut)


def span(start: int, count: int) -> Callable[[torch.Tensor], torch.Tensor]:
    """A `Share.cut` that takes `count` elements of a flat tensor."""
    return lambda tensor: tensor.view(-1)[start : start + count]
