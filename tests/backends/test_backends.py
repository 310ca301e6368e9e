"""The callback as the only change to a script, on every backend."""

import functools
import json

import peft
import pytest
import torch
import transformers
from safetensors import safe_open

from hf_safe_save import SafeAdapterSave, latest_checkpoint, verify
from support import oracle, ranks
from support.backends import cases, needs_newest, world_of
from support.models import CHAT_TEMPLATE
from support.training import lora, resized, train

deepspeed = pytest.importorskip("deepspeed")

EVERY = ("single", "ddp", "zero1", "zero2", "zero3", "fsdp1", "fsdp2", "tp", "tp+fsdp2")


@pytest.mark.parametrize("backend", cases(*EVERY))
def test_every_folder_holds_the_live_adapter_and_training_is_undisturbed(base, tmp_path, backend):
    def with_dropout(model):
        return lora(
            model, lora_dropout=0.0 if "tp" in backend else 0.3, target_modules=["q_proj", "down_proj"]
        )

    def job(folder, callbacks):
        trainer = train(backend, base, tmp_path / folder, callbacks, adapt=with_dropout)
        trainer.save_model(str(tmp_path / folder / "saved"))
        return oracle.observe(trainer)

    ours = ranks.run(world_of(backend), lambda: job("ours", [SafeAdapterSave(subdir="copy")]))
    stock = ranks.run(world_of(backend), lambda: job("stock", []))

    live, run = ours[0].value, tmp_path / "ours"
    for name, value in stock[0].value["parameters"].items():
        assert torch.equal(value, live["parameters"][name]), name
    for folder in ("checkpoint-4", "checkpoint-4/copy", "copy", "saved"):
        oracle.assert_holds(base, run / folder, live)
        assert {"README.md", "tokenizer_config.json", "training_args.bin"} <= {
            p.name for p in (run / folder).iterdir()
        }
        assert transformers.AutoTokenizer.from_pretrained(run / folder).chat_template == CHAT_TEMPLATE
    assert not (run / "adapter_model.safetensors").exists()
    assert verify(run).ok
    assert latest_checkpoint(run) == str(run / "checkpoint-4")
    seal = json.loads((run / "checkpoint-4/safe_save.json").read_text())
    assert (seal["state"], seal["backend"], seal["world_size"]) == ("complete", backend, world_of(backend))

    stock_files = {
        p.relative_to(tmp_path / "stock/checkpoint-4") for p in (tmp_path / "stock/checkpoint-4").rglob("*")
    }
    assert stock_files <= {p.relative_to(run / "checkpoint-4") for p in (run / "checkpoint-4").rglob("*")}
    assert ours[0].logged("Saved and verified 8 tensors") == 4
    # transformers does not average a tensor-parallel adapter's gradients over its data-parallel ranks.
    expected = int(backend == "tp+fsdp2")
    assert sum(rank.logged("hf_safe_save WARNING") for rank in ours) == expected
    assert ours[0].logged("training its own copy") == expected
    assert not any(rank.logged("Saved and verified") for rank in ours[1:])


@pytest.mark.parametrize("backend", cases("single", "zero3", "fsdp2", exhaustive=["zero2"]))
def test_a_right_stock_save_has_the_same_tensors_and_config(base, tmp_path, backend):
    def job(folder, callbacks):
        zero = {"stage3_gather_16bit_weights_on_model_save": True}
        adapt = functools.partial(lora, task_type=None, modules_to_save=["norm"], rank_pattern={"v_proj": 2})
        train(backend, base, tmp_path / folder, callbacks, adapt=adapt, zero=zero, label_names=["labels"])

    ranks.run(world_of(backend), lambda: job("ours", [SafeAdapterSave()]))
    ranks.run(world_of(backend), lambda: job("stock", []))

    ours, stock = tmp_path / "ours/checkpoint-4", tmp_path / "stock/checkpoint-4"
    oracle.assert_same_files(ours, stock)
    assert (ours / "README.md").read_text() == (stock / "README.md").read_text()
    assert isinstance(peft.AutoPeftModel.from_pretrained(ours), peft.PeftModel)


@pytest.mark.parametrize(
    "backend", cases("ddp", "zero2", "zero3", "fsdp2", core=["zero3"], exhaustive=["zero1"])
)
def test_bf16(base, tmp_path, backend):
    def job():
        trainer = train(backend, base, tmp_path, [SafeAdapterSave()], bf16=True)
        return oracle.live_parameters(trainer.model)

    live = ranks.run(2, job)[0].value
    oracle.assert_same_lora(tmp_path / "final_adapter", live)


@needs_newest
@pytest.mark.parametrize("backend", ["zero2", "zero3"])
def test_fp16_with_skipped_steps_is_no_alarm(base, tmp_path, backend):
    def job():
        # DeepSpeed asks whether the CPU is fast in fp16. It only has to be right.
        type(deepspeed.get_accelerator()).is_fp16_supported = lambda self: True
        type(deepspeed.get_accelerator()).supported_dtypes = lambda self: [torch.float, torch.half]
        config = {"fp16": {"enabled": True, "initial_scale_power": 24, "hysteresis": 1}}
        options = {"deepspeed_config": config, "fp16": True, "max_steps": 14}
        trainer = train(backend, base, tmp_path, [SafeAdapterSave()], **options)
        assert 2 <= trainer.model_wrapped.skipped_steps < 14
        return oracle.live_parameters(trainer.model)

    first, _ = ranks.run(2, job)
    oracle.assert_same_lora(tmp_path / "final_adapter", first.value)
    assert not first.logged("hf_safe_save WARNING")


@pytest.mark.quick
@pytest.mark.parametrize("backend", cases("single", "zero3", "fsdp1"))
def test_the_hooks_alone_change_no_class_and_mend_the_stock_save(base, tmp_path, backend):
    def job():
        callback = SafeAdapterSave(guard_trainer=False)
        trainer = train(backend, base, tmp_path, [callback], adapt=resized)
        assert type(trainer) is transformers.Trainer
        assert type(getattr(trainer.model, "module", trainer.model)) is peft.PeftModelForCausalLM
        return oracle.observe(trainer)

    first = ranks.run(world_of(backend), job)[0]
    for folder in ("checkpoint-4", "final_adapter"):
        oracle.assert_holds(base, tmp_path / folder, first.value, vocabulary=100)
    assert first.logged("[adapter-resaved]") == (2 if backend == "zero3" else 0)
    assert "hf_safe_save" in safe_open(tmp_path / "checkpoint-4/adapter_model.safetensors", "pt").metadata()
    assert latest_checkpoint(tmp_path) == str(tmp_path / "checkpoint-4")


def test_the_hooks_work_in_a_loop_without_a_trainer(base, tmp_path):
    def job():
        model = lora(transformers.AutoModelForCausalLM.from_pretrained(base), init_lora_weights=False)
        args = transformers.TrainingArguments(str(tmp_path), use_cpu=True, report_to=[])
        callback, state, control = (
            SafeAdapterSave(),
            transformers.TrainerState(),
            transformers.TrainerControl(),
        )
        callback.on_train_begin(args, state, control, model=model)
        state.global_step = 7
        callback.on_save(args, state, control, model=model)
        callback.on_train_end(args, state, control, model=model)
        assert type(model) is peft.PeftModelForCausalLM
        return oracle.live_parameters(model)

    (only,) = ranks.run(1, job)
    oracle.assert_same_lora(tmp_path / "checkpoint-7", only.value)
    oracle.assert_same_lora(tmp_path / "final_adapter", only.value)
    assert only.logged("[guard-unavailable]") == 1
