"""`save_adapter` on the value-head wrapper of the PPOTrainer that is driven by `step()`."""

import accelerate
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from hf_safe_save import SafeSaveError, save_adapter, verify
from support import oracle, ranks, reinforcement
from support.backends import world_of
from support.reinforcement import trl
from support.training import lora_config

pytestmark = pytest.mark.skipif(not reinforcement.HAS_STEP_PPO, reason="needs TRL up to 0.11")


def trained(backend, base, scratch):
    reinforcement.configure_accelerate(backend, scratch)
    if backend == "ddp":
        # Loading the model would otherwise settle accelerate on one process.
        accelerate.PartialState(cpu=True)
    model = trl.AutoModelForCausalLMWithValueHead.from_pretrained(str(base), peft_config=lora_config())
    options = {} if backend.startswith("zero") else {"accelerator_kwargs": {"cpu": True}}
    config = trl.PPOConfig(batch_size=2, mini_batch_size=2, ppo_epochs=1, learning_rate=1e-2, **options)
    trainer = trl.PPOTrainer(config, model, None, transformers.AutoTokenizer.from_pretrained(base))
    reinforcement.assert_really_running(trainer.model, backend)
    for _ in range(2):
        asked, answered = ([torch.randint(4, 90, (4,)) for _ in range(2)] for _ in range(2))
        trainer.step(asked, answered, [torch.tensor(1.0), torch.tensor(-1.0)])
    return trainer


def outputs(model):
    model.eval()
    with torch.no_grad():
        logits, _, values = model(**oracle.PROBE)
    return logits, values


def distances(source, live):
    """Of the logits and of the values. In a process of its own, as loading settles accelerate's state."""

    def job():
        torch.manual_seed(1234)
        return outputs(trl.AutoModelForCausalLMWithValueHead.from_pretrained(source))

    reloaded = ranks.run(1, job)[0].value
    return [(ours - theirs).abs().max().item() for ours, theirs in zip(reloaded, live, strict=True)]


@pytest.mark.parametrize("backend", ["single", "ddp", "zero3"])
def test_from_pretrained_loads_the_adapter_and_the_head(base, tmp_path, backend):
    def job():
        trainer = trained(backend, base, tmp_path)
        report = save_adapter(trainer.model, tmp_path / "saved")
        assert not report.findings
        return outputs(trainer.model)

    live = ranks.run(world_of(backend), job)[0].value
    assert max(distances(str(tmp_path / "saved"), live)) < 1e-5
    assert min(distances(transformers.AutoModelForCausalLM.from_pretrained(base), live)) > 1e-3
    report = verify(tmp_path / "saved")
    assert report.proven
    assert not report.findings


def test_what_the_script_has_gathered_is_saved_by_one_rank(base, tmp_path):
    def job():
        trainer = trained("zero3", base, tmp_path)
        whole = oracle.live_parameters(trainer.model)
        if ranks.rank() == 0:
            save_adapter(trainer.model, tmp_path / "saved", state_dict=whole, timeout=5)
        return outputs(trainer.model)

    assert max(distances(str(tmp_path / "saved"), ranks.run(2, job)[0].value)) < 1e-5


def test_nan_in_one_ranks_slice_of_the_head_keeps_the_last_save(base, tmp_path):
    def job():
        trainer = trained("zero3", base, tmp_path)
        save_adapter(trainer.model, tmp_path / "saved")
        if ranks.rank() == 0:
            torch.save(
                {file.name: file.read_bytes() for file in (tmp_path / "saved").iterdir()}, tmp_path / "old"
            )
        for parameter in trainer.model.parameters():
            parameter.ds_tensor.add_(1)
        if ranks.rank() == 1:
            trainer.model.v_head.summary.weight.ds_tensor.fill_(float("nan"))
        save_adapter(trainer.model, tmp_path / "saved")

    error = ranks.refused(2, job, "not-finite")[0].error
    assert "rank 1" in error
    assert "v_head.summary.weight" in error
    assert {file.name: file.read_bytes() for file in (tmp_path / "saved").iterdir()} == torch.load(
        tmp_path / "old", weights_only=True
    )


def test_an_older_head_is_replaced_and_a_full_model_is_not(base, tmp_path):
    def job():
        trainer = trained("single", base, tmp_path)
        # As the Trainer leaves it. TRL would load this file in place of the one that it writes itself.
        (tmp_path / "older").mkdir()
        save_file({"v_head.summary.bias": torch.ones(1)}, tmp_path / "older/model.safetensors")
        save_adapter(trainer.model, tmp_path / "older")

        transformers.AutoModelForCausalLM.from_pretrained(base).save_pretrained(tmp_path / "full")
        with pytest.raises(SafeSaveError, match="another folder"):
            save_adapter(trainer.model, tmp_path / "full")
        return outputs(trainer.model)

    assert max(distances(str(tmp_path / "older"), ranks.run(1, job)[0].value)) < 1e-5
    assert (tmp_path / "full/model.safetensors").read_bytes() == (base / "model.safetensors").read_bytes()


def test_a_head_is_told_from_a_full_model_by_its_tensors_and_not_by_a_config_beside_it(base, tmp_path):
    def job():
        trainer = trained("single", base, tmp_path)
        trainer.save_pretrained(str(tmp_path / "stock"))
        assert (tmp_path / "stock/config.json").exists()
        assert [finding.code for finding in verify(tmp_path / "stock").findings] == ["unproven"]
        assert not save_adapter(trainer.model, tmp_path / "stock").findings

        (tmp_path / "full").mkdir()
        torch.save(load_file(base / "model.safetensors"), tmp_path / "full/pytorch_model.bin")
        with pytest.raises(SafeSaveError, match="another folder"):
            save_adapter(trainer.model, tmp_path / "full")
        return outputs(trainer.model)

    assert max(distances(str(tmp_path / "stock"), ranks.run(1, job)[0].value)) < 1e-5


def test_a_head_of_megabytes_is_saved_over_its_own_file(base, tmp_path):
    def job():
        config = lora_config(init_lora_weights=False)
        model = trl.AutoModelForCausalLMWithValueHead.from_pretrained(str(base), peft_config=config)
        model.v_head.summary = torch.nn.Sequential(torch.nn.Linear(32, 16_000), torch.nn.Linear(16_000, 1))
        for _ in range(2):
            save_adapter(model, tmp_path)

    ranks.run(1, job)
    assert (tmp_path / "pytorch_model.bin").stat().st_size > 2_000_000
    assert not verify(tmp_path).findings
