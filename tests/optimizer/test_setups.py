"""Optimizers, schedulers, precisions, models and layouts other than the plain ones."""

import copy
import json
import shutil

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

from support import backends, oracle, portable, ranks
from support.backends import cases, needs_newest, world_of
from support.models import save_tiny_llama, token_rows
from support.portable import BREAK, FIRST_IS_BEST, TOLERANCE, assert_carries_over, change, gap, on_ranks
from support.training import lora, on, p_tuning

exhaustive = pytest.mark.exhaustive
HALFWAY = f"checkpoint-{BREAK}"
BF16 = {
    "bf16": True,
    # ZeRO's stages round gradients differently. At 1e-2, even their unbroken runs end 7e-4 apart.
    "learning_rate": 1e-3,
    "load": {"dtype" if backends.TRANSFORMERS.major >= 5 else "torch_dtype": torch.bfloat16},
    # PEFT makes adapters in fp32, and newer DeepSpeed leaves them so.
    "adapt": lambda model: portable.adapt(model).to(torch.bfloat16),
}


def index_of(checkpoint):
    return json.loads((checkpoint / "portable/index.json").read_text())


def using(kind, **settings):
    class WithOptimizer(transformers.Trainer):
        @staticmethod
        def get_optimizer_cls_and_kwargs(args, model=None):
            return kind, {"lr": args.learning_rate, **settings}

    return WithOptimizer


@pytest.mark.parametrize(
    ("kind", "settings", "source", "target"),
    [
        pytest.param(
            torch.optim.SGD, {"momentum": 0.9, "lr": 0.5}, "zero3", "single", marks=pytest.mark.core
        ),
        (torch.optim.SGD, {"momentum": 0.9, "lr": 0.5}, "single", "zero2"),
        pytest.param(torch.optim.SGD, {"lr": 0.5}, "single", "zero2", marks=exhaustive),
        pytest.param(torch.optim.AdamW, {"amsgrad": True}, "zero2", "single", marks=exhaustive),
        *(
            pytest.param(getattr(torch.optim, name), {}, "single", "zero2", marks=exhaustive)
            for name in ("Adam", "Adadelta", "Adagrad", "Adamax", "NAdam", "RAdam", "RMSprop")
        ),
    ],
)
def test_other_optimizers(base, tmp_path, kind, settings, source, target):
    assert_carries_over(base, tmp_path, source, target, trainer_class=using(kind, **settings))


def from_config(**parameters):
    auto = dict.fromkeys(("lr", "betas", "eps", "weight_decay"), "auto")
    return {"optimizer": {"type": "AdamW", "params": {**auto, **parameters}}}


def test_the_one_group_of_an_optimizer_from_deepspeeds_config_becomes_two(base, tmp_path):
    config = from_config(torch_adam=True)
    assert_carries_over(base, tmp_path, "zero2", "single", first={"deepspeed_config": config})


def test_groups_that_must_be_merged_are_named(base, tmp_path, unbroken):
    config = from_config(torch_adam=True)
    half = on_ranks("zero2", base, tmp_path, unbroken("single").halfway, deepspeed_config=config)
    assert half.logged("Parameters that differed in weight_decay now share a group") == 1


@exhaustive
@pytest.mark.parametrize("offload", [False, True], ids=["FusedAdam", "DeepSpeedCPUAdam"])
@pytest.mark.parametrize("stage", ["zero2", "zero3"])
def test_deepspeeds_own_adam_in_both_directions(base, tmp_path, stage, offload):
    """Compiles DeepSpeed's kernels, and so needs a C++ compiler and ninja."""
    builders = backends.deepspeed.ops.op_builder
    ranks.run(
        1,
        lambda: bool((builders.CPUAdamBuilder if offload else builders.FusedAdamBuilder)().load()),
        limit=900,
    )
    zero = {"offload_optimizer": {"device": "cpu"}} if offload else {}
    theirs = {"deepspeed_config": from_config(), "zero": zero}
    assert_carries_over(base, tmp_path / "out", stage, "single", first=theirs)
    assert_carries_over(base, tmp_path / "in", "single", stage, then=theirs, weight_decay=0.0)


WARM_UP = {"scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": 6, "warmup_max_lr": "auto"}}}


def test_a_scheduler_from_deepspeeds_config_goes_on(base, tmp_path):
    config = {**from_config(torch_adam=True), **WARM_UP}
    half = assert_carries_over(base, tmp_path, "zero3", "zero2", deepspeed_config=config, warmup_steps=6)
    assert not half.logged("The scheduler was")

    def job():
        rates = []
        watch = on("on_step_begin", lambda *_: rates.append(trainer.optimizer.param_groups[0]["lr"]))
        trainer = portable.build("single", base, tmp_path / "one", others=[watch], warmup_steps=0)
        trainer.train(resume_from_checkpoint=str(tmp_path / "whole" / HALFWAY))
        return rates

    (one,) = ranks.run(1, job)
    assert one.value == pytest.approx([0.005, 0.00375, 0.0025, 0.00125])
    assert one.logged("The scheduler was WarmupLR and is now LambdaLR") == 1


def test_a_scheduler_that_steps_on_a_metric_keeps_its_memory(base, tmp_path):
    plateau = {
        "lr_scheduler_type": "reduce_lr_on_plateau",
        "lr_scheduler_kwargs": {"mode": "max", "patience": 2, "factor": 0.5},
        "eval_strategy": "steps",
        "eval_steps": 1,
        "adapt": lora,
    }
    assert_carries_over(base, tmp_path, "single", "zero2", **plateau)
    assert index_of(tmp_path / "half/checkpoint-8")["groups"][0]["lr"] < 0.01


@pytest.fixture(scope="module")
def in_bf16(base, tmp_path_factory):
    folder = tmp_path_factory.mktemp("bf16")
    return folder, on_ranks("zero3", base, folder, **BF16).value


def masters_in(checkpoint):
    masters = {key: value for key, value in portable.stored(checkpoint).items() if key.endswith("/master")}
    assert [value.dtype for value in masters.values()] == [torch.float32] * 9
    return masters


@pytest.mark.parametrize("target", cases("zero2", "zero3", core=("zero2",), exhaustive=["zero1"]))
def test_bf16_goes_on_from_the_masters_under_zero(base, tmp_path, in_bf16, target):
    checkpoint = portable.copy_of(in_bf16[0] / HALFWAY, tmp_path)
    shutil.rmtree(checkpoint / "global_step4")
    on_ranks(target, base, tmp_path, checkpoint, **BF16)
    ours, unbroken = (masters_in(run / "checkpoint-8") for run in (tmp_path, in_bf16[0]))
    assert gap(ours, unbroken) <= (0 if target == "zero3" else TOLERANCE)
    # The control: without masters, the run would start this far off.
    assert (
        gap(masters_in(checkpoint), {k: v.bfloat16() for k, v in masters_in(checkpoint).items()}) > TOLERANCE
    )


def test_the_masters_are_deepspeeds_and_become_the_weights_of_an_fp32_run(base, tmp_path, in_bf16):
    from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

    def job():
        seen = {}
        watch = on("on_epoch_begin", lambda *_: seen.update(portable.trained(trainer)), BREAK)
        trainer = portable.build("single", base, tmp_path, others=[watch])
        trainer.train(resume_from_checkpoint=str(checkpoint))
        return seen, get_fp32_state_dict_from_zero_checkpoint(checkpoint, exclude_frozen_parameters=True)

    checkpoint = in_bf16[0] / HALFWAY
    (outcome,) = ranks.run(1, job)
    weights, masters = outcome.value
    assert outcome.logged("[backend-changed]") == outcome.logged("dtype was bfloat16 and is now float32") == 1
    assert outcome.logged("learning_rate=0.01 has no effect") == 1
    assert outcome.logged("hf_safe_save WARNING") == 3
    for name in index_of(checkpoint)["parameters"]:
        assert torch.equal(weights[name], masters[name])
        assert not torch.equal(weights[name], weights[name].bfloat16().float())


def test_fp32_weights_become_the_masters_of_a_bf16_run(base, tmp_path, unbroken):
    def job():
        from deepspeed.utils import safe_get_full_fp32_param

        def look(args, state, control, model):
            seen.update({n: safe_get_full_fp32_param(p) for n, p in model.named_parameters() if "lora_" in n})

        seen = {}
        portable.finish("zero3", base, tmp_path, halfway, others=[on("on_epoch_begin", look, BREAK)], **BF16)
        return seen

    halfway = unbroken("single").halfway
    oracle.assert_same_lora(halfway, ranks.run(2, job)[0].value)


class Overflowing(transformers.Trainer):
    def compute_loss(self, *args, **kwargs):
        overflows = self.state.global_step in (0, 1, 5, 9)
        return super().compute_loss(*args, **kwargs) * (float("inf") if overflows else 1)


def loss_scales(backend, base, folder, resume=None):
    """The scale after each step. It starts at 64, and may grow after three steps without overflow."""

    def job():
        options = {"max_steps": 14, "save_steps": 8, "trainer_class": Overflowing}
        if backend.startswith("zero"):
            # DeepSpeed asks whether the CPU is fast in fp16. It only has to be right.
            accelerator = type(backends.deepspeed.get_accelerator())
            accelerator.is_fp16_supported = lambda self: True
            accelerator.supported_dtypes = lambda self: [torch.float, torch.half]
            fp16 = {"enabled": True, "initial_scale_power": 6, "hysteresis": 2, "loss_scale_window": 3}
            options.update(deepspeed_config={"fp16": fp16}, fp16=True)
        trainer, scales = portable.build(backend, base, folder, **options), []
        if not backend.startswith("zero"):
            # accelerate makes one only for a GPU.
            trainer.accelerator.scaler = torch.amp.GradScaler("cpu", 64.0, growth_interval=3)

        def watch(*_):
            scaler = trainer.accelerator.scaler
            scales.append(scaler.get_scale() if scaler else trainer.deepspeed.optimizer.cur_scale)

        trainer.add_callback(on("on_step_end", watch))
        trainer.train(resume_from_checkpoint=resume and str(resume))
        return scales

    return ranks.run(world_of(backend), job)[0].value


@needs_newest
def test_deepspeeds_loss_scale_goes_on(base, tmp_path):
    whole, halfway = loss_scales("zero3", base, tmp_path / "zero3"), tmp_path / "zero3/checkpoint-8"
    assert index_of(halfway)["loss_scale"] == {"scale": 16, "steps_without_overflow": 2, "hysteresis": 1}
    assert loss_scales("zero2", base, tmp_path / "zero2", halfway) == whole[8:]
    assert index_of(tmp_path / "zero2/checkpoint-14")["engine"]["skipped_steps"] == 4
    assert loss_scales("single", base, tmp_path / "single", halfway) == [32, 16, 16, 16, 32, 32]


@needs_newest
def test_torchs_loss_scale_goes_on(base, tmp_path):
    whole, halfway = loss_scales("single", base, tmp_path / "single"), tmp_path / "single/checkpoint-8"
    assert loss_scales("ddp", base, tmp_path / "ddp", halfway) == whole[8:]
    assert loss_scales("zero2", base, tmp_path / "zero2", halfway)[0] == whole[7] == 16


def by_hand(model):
    model = lora(model, r=3)
    for name, parameter in model.named_parameters():
        parameter.requires_grad |= "embed_tokens" in name or "input_layernorm" in name
    return model


@pytest.mark.parametrize(
    ("source", "target"), [("zero3", "single"), pytest.param("single", "zero3", marks=exhaustive)]
)
def test_tied_and_hand_unfrozen_parameters(tmp_path, source, target):
    tied = save_tiny_llama(tmp_path / "base", tie_word_embeddings=True)
    assert_carries_over(tied, tmp_path, source, target, adapt=by_hand)
    names = index_of(tmp_path / "whole" / HALFWAY)["parameters"]
    assert sum("embed_tokens" in name or "lm_head" in name for name in names) == 1


def test_trained_weights_that_the_adapters_file_leaves_out_are_carried(base, tmp_path):
    options = {"save_trained_base_weights": False, "save_embedding_layers": False}
    assert_carries_over(base, tmp_path, "single", "zero2", adapt=by_hand, callback=options)
    assert not any(
        "norm" in key for key in load_file(tmp_path / "whole" / HALFWAY / "adapter_model.safetensors")
    )


@pytest.mark.parametrize(
    ("source", "target"), [("zero2", "single"), pytest.param("single", "zero3", marks=exhaustive)]
)
def test_p_tuning_whose_file_holds_no_weights_resumes_exactly(base, tmp_path, source, target):
    half = assert_carries_over(base, tmp_path, source, target, adapt=p_tuning)
    assert not half.logged("resume-inexact")


def test_a_frozen_adapter_and_a_resized_vocabulary_come_from_the_adapter_files(base, tmp_path):
    def adapt(seed):
        def with_more(model):
            torch.manual_seed(seed)
            model.resize_token_embeddings(100, mean_resizing=False)
            model = lora(model)
            model.add_adapter(
                "other", peft.LoraConfig(r=2, target_modules=["k_proj"], init_lora_weights=False)
            )
            return model

        return {"adapt": with_more}

    assert_carries_over(base, tmp_path, "single", "zero3", first=adapt(1), then=adapt(2))


def test_an_optimizer_that_was_given_the_frozen_base_too_stores_none_of_it(base, tmp_path, unbroken):
    class Everything(transformers.Trainer):
        def create_optimizer(self, *args):
            self.optimizer = self.optimizer or torch.optim.AdamW(self.model.parameters(), lr=1e-2)
            return self.optimizer

    assert_carries_over(base, tmp_path, "single", "zero2", trainer_class=Everything)
    assert (
        portable.stored(tmp_path / "whole" / HALFWAY).keys()
        == portable.stored(unbroken("single").halfway).keys()
    )
    on_ranks(
        "single",
        base,
        tmp_path / "back",
        tmp_path / "half/checkpoint-8",
        trainer_class=Everything,
        max_steps=9,
    )


class WithHead(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.body, self.head, self.config = lora(model), torch.nn.Linear(96, 1), model.config

    def forward(self, input_ids, labels):
        return {"loss": (self.head(self.body(input_ids=input_ids).logits) - 1).square().mean()}


@pytest.mark.parametrize(
    ("source", "target"), [("zero2", "single"), pytest.param("single", "zero3", marks=exhaustive)]
)
def test_a_head_outside_the_peft_model_is_carried(base, tmp_path, source, target):
    assert_carries_over(base, tmp_path, source, target, adapt=WithHead)


@exhaustive
def test_a_compiled_model_has_the_same_names(base, tmp_path):
    compiled = {"adapt": lambda model: torch.compile(portable.adapt(model), backend="eager")}
    assert_carries_over(base, tmp_path, "single", "zero2", first=compiled, remove_unused_columns=False)


ROUND_ROBIN = {"zero": {"round_robin_gradients": True}}
OFFLOADED = {
    "zero": {
        "offload_optimizer": {"device": "cpu"},
        "offload_param": {"device": "cpu"},
        "sub_group_size": 300,
    },
    "deepspeed_config": {"zero_force_ds_cpu_optimizer": False},
}


@pytest.mark.parametrize(
    ("backend", "options"),
    [
        pytest.param("zero2", ROUND_ROBIN, marks=exhaustive),
        ("zero3", OFFLOADED),
        pytest.param("zero3", {"zero": {"stage3_param_persistence_threshold": 200}}, marks=exhaustive),
        pytest.param("zero3", {"zero": {"zero_hpz_partition_size": 2}, "world": 4}, marks=exhaustive),
        pytest.param("zero0", {}, marks=exhaustive),
        pytest.param("fsdp1", {}, marks=[needs_newest, exhaustive]),
        pytest.param("fsdp1", {"fsdp": {"use_orig_params": False}, "adapt": lora}, marks=needs_newest),
        pytest.param(
            "fsdp2", {"fsdp": {"state_dict_type": "SHARDED_STATE_DICT"}}, marks=[needs_newest, exhaustive]
        ),
        pytest.param(
            "tp", {"per_device_train_batch_size": 12, "adapt": lora}, marks=[needs_newest, exhaustive]
        ),
    ],
)
def test_other_layouts_in_both_directions(base, tmp_path, backend, options):
    both = {"adapt": options.get("adapt", portable.adapt), "save_steps": 2}
    options = {key: value for key, value in options.items() if key != "adapt"}
    whole, _ = change(base, tmp_path, "single", backend, then=options, **both)
    back = on_ranks("single", base, tmp_path / "back", tmp_path / "half/checkpoint-6", **both)
    assert gap(whole.value, back.value) < TOLERANCE


@exhaustive
@pytest.mark.parametrize(
    ("backend", "config"), [("zero0", {}), ("zero1", {"data_types": {"grad_accum_dtype": "fp32"}})]
)
def test_deepspeeds_other_bf16_optimizers_keep_what_they_are_given(base, tmp_path, in_bf16, backend, config):
    folder, _ = in_bf16
    on_ranks(backend, base, tmp_path, folder / HALFWAY, deepspeed_config=config, **BF16)
    portable.assert_close(
        portable.stored(tmp_path / "checkpoint-8"), portable.stored(folder / "checkpoint-8"), 0.05
    )


@pytest.mark.parametrize("target", cases("zero3", "fsdp2"))
def test_the_best_checkpoint_may_be_the_other_backends(base, tmp_path, target):
    _, half = change(base, tmp_path, "single", target, **FIRST_IS_BEST)
    oracle.assert_same_lora(tmp_path / "whole" / HALFWAY, half.value)
    assert half.logged("hf_safe_save WARNING") == 1
    # Also after a second resume, from the backend's own files.
    shutil.rmtree(tmp_path / "half/checkpoint-8/portable")
    again = on_ranks(target, base, tmp_path / "half", True, **{**FIRST_IS_BEST, "max_steps": 9})
    oracle.assert_same_lora(tmp_path / "whole" / HALFWAY, again.value)


def test_nodes_with_disks_of_their_own(base, tmp_path, unbroken):
    def job(backend, resume):
        folder = tmp_path / f"node{ranks.rank()}"
        return portable.finish(backend, base, folder, resume, save_on_each_node=True)

    node_local = {"checkpoint": {"use_node_local_storage": True}}

    def first():
        folder = tmp_path / f"node{ranks.rank()}"
        portable.finish("zero3", base, folder, save_on_each_node=True, deepspeed_config=node_local)

    ranks.run(2, first, ranks_per_node=1)
    for node in ("node0", "node1"):
        shutil.rmtree(tmp_path / node / "checkpoint-8")
    outcome = ranks.run(2, lambda: job("ddp", True), ranks_per_node=1)[0]
    assert gap(outcome.value, unbroken("zero3").weights) < TOLERANCE
    # One node is enough, though it has only its own shard of DeepSpeed's.
    alone = on_ranks("single", base, tmp_path / "alone", tmp_path / "node1" / HALFWAY)
    assert gap(alone.value, unbroken("zero3").weights) < TOLERANCE


def test_the_hooks_alone_save_it_and_load_it_where_the_trainer_gets_that_far(base, tmp_path):
    assert_carries_over(base, tmp_path, "zero2", "single", callback={"guard_trainer": False})


@exhaustive
def test_save_only_model_leaves_the_portable_files_as_the_only_state(base, tmp_path):
    half = assert_carries_over(base, tmp_path, "zero2", "zero2", save_only_model=True)
    assert half.logged("random state cannot carry over")
    assert not list((tmp_path / "whole" / HALFWAY).glob("global_step*"))


def test_the_trainer_keeps_its_overrides_its_class_and_its_copies(base, tmp_path, unbroken):
    class Mine(transformers.Trainer):
        def _load_optimizer_and_scheduler(self, checkpoint):
            super()._load_optimizer_and_scheduler(checkpoint)
            self.moments_after_loading = len(self.optimizer.state)

    def job():
        trainer = portable.build("single", base, tmp_path, trainer_class=Mine)
        before, copies = type(trainer), []
        trainer.add_callback(on("on_step_end", lambda *_: copies.append(copy.copy(trainer))))
        trainer.train(resume_from_checkpoint=str(halfway))
        assert {type(trainer), *map(type, copies)} == {before}
        return trainer.moments_after_loading

    halfway = unbroken("zero2").halfway
    assert ranks.run(1, job)[0].value == 9


@needs_newest
def test_adam_goes_on_with_adamws_decoupled_decay_as_it_does_from_its_own_files(base, tmp_path):
    assert_carries_over(base, tmp_path, "single", "ddp", then={"trainer_class": using(torch.optim.Adam)})


def test_epochs_of_another_length_are_said_although_the_global_batch_is_the_same(base, tmp_path):
    data = {"rows": token_rows(44), "dataloader_drop_last": True}
    _, half = change(base, tmp_path, "single", "ddp", then={"accumulate": 2}, **data)
    assert half.logged("An epoch had 3 steps and now has 4")


def test_round_robin_gradients_reorders_deepspeeds_files_so_they_are_not_used(base, tmp_path):
    reordered = {"zero": {"round_robin_gradients": True}}
    assert_carries_over(base, tmp_path, "zero2", "zero2", first=reordered)
    (tmp_path / "whole" / HALFWAY / "portable/index.json").unlink()
    portable.refusal("portable-damaged", "zero2", base, tmp_path / "no", tmp_path / "whole" / HALFWAY)

    whole = on_ranks("zero2", base, tmp_path / "plain", portable=False, **reordered)
    resuming = ("zero2", base, tmp_path / "again", tmp_path / "plain" / HALFWAY)
    assert "round_robin_gradients" in portable.refusal("backend-changed", *resuming, portable=False)
    assert gap(whole.value, on_ranks(*resuming, portable=False, **reordered).value) == 0
