"""Real DDP, DeepSpeed ZeRO, FSDP and tensor parallelism on CPU ranks, through the stock Trainer."""

import contextlib
import importlib.util
import os

import peft
import pytest
import transformers
from packaging.version import Version
from transformers.integrations.peft import MIN_PEFT_VERSION

if importlib.util.find_spec("deepspeed"):
    import deepspeed

TRANSFORMERS = Version(transformers.__version__)
# Before this release the Trainer refuses FSDP on a CPU, and PEFT has no tensor parallelism on DTensors.
NEWEST = Version("5.27") <= TRANSFORMERS
needs_newest = pytest.mark.skipif(not NEWEST, reason="needs the newest stack")
needs_add_adapter = pytest.mark.skipif(
    Version(peft.__version__) < Version(MIN_PEFT_VERSION), reason="transformers refuses this release of PEFT"
)

if TRANSFORMERS.major < 5:
    # These releases unpickle their own random state and shards without an allow-list.
    os.environ.setdefault("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")


def world_of(backend):
    return {"single": 1, "tp+fsdp2": 4}.get(backend, 2)


def cases(*backends, core=("single", "ddp", "zero3"), exhaustive=()):
    """Parameters for `backends`, marked by the stacks that they run on. Those in `exhaustive` are added
    for `make test-exhaustive` alone, as they take the same path through our code as one of the others.
    """

    def marks(backend):
        if backend.startswith(("fsdp", "tp")):
            return [needs_newest]
        return [pytest.mark.core] if backend in core else []

    rest = [pytest.param(backend, marks=[*marks(backend), pytest.mark.exhaustive]) for backend in exhaustive]
    return [pytest.param(backend, marks=marks(backend)) for backend in backends] + rest


def training_arguments(
    backend, output_dir, *, zero=None, deepspeed_config=None, fsdp=None, cls=None, **options
):
    """Call it before the model is loaded: ZeRO-3 shards at load."""
    if backend.startswith("zero"):
        options["deepspeed"] = {**start_zero(int(backend[-1]), zero or {}), **(deepspeed_config or {})}
    elif backend.startswith("fsdp"):
        options.update(fsdp=True, fsdp_config=_fsdp_config(int(backend[-1]), fsdp or {}))
    elif backend.startswith("tp"):
        options.setdefault("save_only_model", True)
    if backend != "single" and not backend.startswith("zero"):
        options["ddp_backend"] = "gloo"
    # Without use_cpu, transformers 5 tells every rank that it is rank 0.
    args = (cls or transformers.TrainingArguments)(output_dir=str(output_dir), use_cpu=True, **options)
    if backend.startswith(("fsdp", "tp")):
        from accelerate import DistributedType, PartialState

        # accelerate shards only what it takes for a GPU job.
        PartialState().distributed_type = DistributedType.MULTI_GPU
    return args


def load_options(backend):
    """Extra keyword arguments for `from_pretrained`."""
    if not backend.startswith("tp"):
        return {}
    from transformers.distributed import DistributedConfig

    world = int(os.environ["WORLD_SIZE"])
    sizes = {"tp_size": world} if backend == "tp" else {"tp_size": 2, "fsdp_size": world // 2}
    return {"distributed_config": DistributedConfig(**sizes)}


def drop_empty_groups(trainer):
    """Older DeepSpeed refuses the empty no-decay group that the Trainer makes for a LoRA model."""
    if trainer.is_deepspeed_enabled and TRANSFORMERS.major < 5:
        create = trainer.create_optimizer

        def create_optimizer():
            optimizer = create()
            optimizer.param_groups[:] = [group for group in optimizer.param_groups if group["params"]]
            return optimizer

        trainer.create_optimizer = create_optimizer


def keep_both_moments(trainer):
    """FSDP1 counts on a move to the CPU being a copy. On CPU ranks it saves one of Adam's moments as both."""
    plugin = getattr(trainer.accelerator.state, "fsdp_plugin", None)
    if plugin is not None and getattr(plugin, "fsdp_version", 1) == 1:
        plugin.optim_state_dict_config.offload_to_cpu = False


def assert_really_running(trainer, backend):
    """Several backends fall back to plain DDP on a CPU without a word."""
    parameters = list(trainer.model.parameters())
    modules = {type(module).__name__ for module in trainer.model_wrapped.modules()}
    meshes = {p.device_mesh.ndim for p in parameters if type(p).__name__ == "DTensor"}
    if backend.startswith("zero"):
        assert trainer.model_wrapped.zero_optimization_stage() == int(backend[-1])
    running = {
        "single": trainer.args.world_size == 1,
        "ddp": trainer.args.world_size > 1 and not trainer.is_deepspeed_enabled,
        "zero1": trainer.is_deepspeed_enabled,
        "zero2": trainer.is_deepspeed_enabled,
        "zero3": any(hasattr(p, "ds_tensor") for p in parameters),
        "fsdp1": "FullyShardedDataParallel" in modules,
        "fsdp2": trainer.is_fsdp_enabled and meshes,
        "tp": meshes,
        "tp+fsdp2": 2 in meshes,
    }
    assert running[backend], f"{backend} fell back to something else"


def start_deepspeed():
    # The shared-memory collective is a minute of C++ to build, and gloo does the same job.
    for op in deepspeed.ops.__compatible_ops__:
        if "comm" in op.lower():
            deepspeed.ops.__compatible_ops__[op] = False
    os.environ.setdefault("LOCAL_SIZE", os.environ.get("LOCAL_WORLD_SIZE", "1"))
    deepspeed.init_distributed("gloo")
    if Version(deepspeed.__version__) < Version("0.16"):
        _gather_one_at_a_time()


def _gather_one_at_a_time():
    """DeepSpeed 0.15 waits only for the last of several gathers. NCCL keeps their order, and gloo does not.

    Training then now and again reads weights that have not arrived, and diverges.
    """
    gather = deepspeed.zero.Init._allgather_params_coalesced

    def gather_each(self, parameters, *args, **kwargs):
        for parameter in parameters:
            gather(self, [parameter], *args, **kwargs)

    deepspeed.zero.Init._allgather_params_coalesced = gather_each


def start_zero(stage, zero):
    start_deepspeed()
    # Tensors under the threshold stay whole on every rank, which in a tiny model is all of them.
    defaults = {"stage3_param_persistence_threshold": 0} if stage == 3 else {}
    buckets = {"reduce_bucket_size": 1_000_000, "allgather_bucket_size": 1_000_000}
    return {
        "train_micro_batch_size_per_gpu": "auto",
        "gradient_accumulation_steps": "auto",
        "gradient_clipping": "auto",
        "bf16": {"enabled": "auto"},
        "zero_optimization": {"stage": stage, **buckets, **defaults, **zero},
    }


def _fsdp_config(version, fsdp):
    config = {"version": version, "auto_wrap_policy": "TRANSFORMER_BASED_WRAP"}
    if version == 1:
        from torch.distributed.fsdp._flat_param import FlatParamHandle

        # FSDP1 asserts that a move to the CPU changes the device, and syncs only on a GPU.
        FlatParamHandle.to_cpu = lambda self: contextlib.nullcontext()
        config.update(sync_module_states=False, use_orig_params=True)
    return {**config, **fsdp}
