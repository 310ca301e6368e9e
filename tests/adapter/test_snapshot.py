"""A snapshot stands on its own: it can be written after the model has changed or gone, by any thread."""

import dataclasses
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM

from hf_safe_save import save_adapter, verify
from hf_safe_save.adapter.plan import Contents
from hf_safe_save.adapter.save import only_root
from hf_safe_save.adapter.snapshot import take_sound_snapshot
from hf_safe_save.adapter.view import ModelView
from hf_safe_save.distributed.coordinator import Coordinator
from hf_safe_save.distributed.staging import Staging
from support import ranks

LORA = {"r": 4, "target_modules": ["q_proj", "v_proj"]}
CONFIGS = {
    "lora": lambda: peft.LoraConfig(**LORA, init_lora_weights=False, modules_to_save=["lm_head"]),
    # This one is converted with its initial factors, and PEFT computes the next one's file.
    "pissa": lambda: peft.LoraConfig(**LORA, init_lora_weights="pissa_niter_2"),
    "prompt encoder": lambda: peft.PromptEncoderConfig(task_type="CAUSAL_LM", num_virtual_tokens=2),
}


def files_in(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.name != "README.md"}


@pytest.mark.core
@pytest.mark.parametrize("method", CONFIGS)
def test_a_thread_writes_a_snapshot_after_the_model_was_trained_on_and_collected(base, tmp_path, method):
    def snapshot_and_train_on():
        model = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(base), CONFIGS[method]())
        save_adapter(model, tmp_path / "at once")
        view = ModelView(only_root(model), Contents())
        snapshot = take_sound_snapshot(
            Coordinator(), view, ["default"], True, tmp_path / "aside", staging=Staging()
        )
        with torch.no_grad():
            for parameter in model.parameters():
                parameter.add_(1)
        return snapshot, [weakref.ref(part) for part in (*model.modules(), *model.parameters())]

    def job():
        snapshot, parts = snapshot_and_train_on()
        gc.collect()
        assert not [type(part()) for part in parts if part() is not None]
        with pytest.raises(dataclasses.FrozenInstanceError):
            snapshot.states = {}
        with ThreadPoolExecutor(1) as thread:
            thread.submit(snapshot.write, tmp_path / "later").result()

    ranks.run(1, job)
    assert files_in(tmp_path / "later") == files_in(tmp_path / "at once")
    assert ('"r": 8' in (tmp_path / "later/adapter_config.json").read_text()) == (method == "pissa")
    assert verify(tmp_path / "later").proven
