"""What is said at the start, what is said once, and what is never asked of the network."""

import shutil
import socket

import pytest
import torch
import transformers
from safetensors.torch import load_file

from hf_safe_save import SafeAdapterSave, save_adapter
from support import oracle, ranks
from support.backends import cases, world_of
from support.training import build_trainer, checkpoints, lora, on, resized, train

HEAD = "base_model.model.lm_head.weight"


def cut_the_network():
    def refuse(*args, **kwargs):
        raise SystemExit("the save asked the network")

    socket.socket.connect = socket.getaddrinfo = refuse


@pytest.mark.core
@pytest.mark.parametrize(("known", "grown"), [(True, False), (True, True), (False, False)])
def test_the_vocabulary_is_settled_from_the_cache_alone(base, tmp_path, known, grown):
    repository = tmp_path / "cache/models--someone--tiny"
    if known:
        shutil.copytree(base, repository / "snapshots/abc")
        (repository / "refs").mkdir()
        (repository / "refs/main").write_text("abc")

    def adapt(model):
        model.name_or_path = model.config._name_or_path = "someone/tiny"
        return resized(model) if grown else lora(model)

    def job():
        import huggingface_hub

        huggingface_hub.constants.HF_HUB_CACHE = str(tmp_path / "cache")
        cut_the_network()
        train("single", base, tmp_path / "run", [SafeAdapterSave()], adapt=adapt).save_model()

    (only,) = ranks.run(1, job)
    assert (HEAD in load_file(tmp_path / "run/adapter_model.safetensors")) == (grown or not known)
    assert only.logged("[vocabulary-unknown]") == only.logged("(24.6 kB)") == (not known)
    assert only.logged("save_embedding_layers=False") == (not known)


def test_the_embeddings_can_be_left_out(base, tmp_path):
    model = resized(transformers.AutoModelForCausalLM.from_pretrained(base))
    save_adapter(model, tmp_path, save_embedding_layers=False)
    assert HEAD not in load_file(tmp_path / "adapter_model.safetensors")


def rescale(model):
    for module in model.modules():
        if hasattr(module, "scaling") and isinstance(module.scaling, dict):
            module.scaling["default"] *= 2


@pytest.mark.core
@pytest.mark.parametrize(
    ("code", "change"),
    [("scaling-differs", rescale), ("adapter-merged", lambda model: model.merge_adapter())],
)
def test_a_right_file_that_means_something_else(base, tmp_path, code, change):
    config = {"use_rslora": True, "rank_pattern": {"v_proj": 2}, "alpha_pattern": {"q_proj": 3}}
    model = lora(transformers.AutoModelForCausalLM.from_pretrained(base), **config)
    assert save_adapter(model, tmp_path).findings == ()
    change(model)
    report = save_adapter(model, tmp_path)
    assert report.ok
    assert [finding.code for finding in report.findings] == [code]


def test_a_tokenizer_with_more_tokens_than_rows(base, tmp_path):
    def job():
        trainer = build_trainer("single", base, tmp_path, [SafeAdapterSave()])
        trainer.processing_class.add_tokens(["<new>"])
        trainer.train()

    assert ranks.run(1, job)[0].logged("has 97 tokens and the embedding has 96 rows") == 1


def test_a_head_attached_to_the_peft_model_is_named_and_kept(base, tmp_path):
    def adapt(model):
        model = lora(model)
        model.v_head = torch.nn.Linear(32, 1)
        return model

    (only,) = ranks.run(
        1, lambda: oracle.observe(train("single", base, tmp_path, [SafeAdapterSave()], adapt=adapt))
    )
    assert only.logged("[trained-not-saved]") == 1
    saved = load_file(tmp_path / "final_adapter/adapter_model.safetensors")
    assert torch.equal(saved["v_head.weight"], only.value["parameters"]["v_head.weight"])
    oracle.assert_holds(base, tmp_path / "final_adapter", only.value)


def test_parameters_that_only_the_optimizer_knows(base, tmp_path):
    def job():
        trainer = build_trainer("single", base, tmp_path, [SafeAdapterSave()])
        trained = [p for p in trainer.model.parameters() if p.requires_grad]
        trainer.optimizer = torch.optim.AdamW([*trained, torch.nn.Parameter(torch.ones(3, 5))])
        trainer.train()

    assert ranks.run(1, job)[0].logged("a parameter of shape [3, 5] in the optimizer") == 1


def test_nothing_trainable_in_the_adapter(base, tmp_path):
    def adapt(model):
        model = lora(model).requires_grad_(False)
        model.base_model.model.model.norm.requires_grad_(True)
        return model

    (only,) = ranks.run(1, lambda: bool(train("single", base, tmp_path, [SafeAdapterSave()], adapt=adapt)))
    assert (only.logged("[nothing-trainable]"), only.logged("[adapter-unchanged]")) == (1, 0)


@pytest.mark.core
@pytest.mark.parametrize(
    ("options", "drops_gradients", "warnings"),
    [({}, True, 1), ({"learning_rate": 0.0}, False, 0), ({"warmup_steps": 3, "save_steps": 1}, False, 0)],
)
def test_an_adapter_that_stands_still(base, tmp_path, options, drops_gradients, warnings):
    callbacks = [SafeAdapterSave()]
    if drops_gradients:
        callbacks.append(on("on_pre_optimizer_step", lambda args, state, control, model: model.zero_grad()))
    (only,) = ranks.run(1, lambda: bool(train("single", base, tmp_path, callbacks, **options)))
    assert only.logged("[adapter-unchanged]") == only.logged("hf_safe_save WARNING") == warnings


@pytest.mark.parametrize("backend", cases("single", "zero3"))
def test_an_unwritable_folder_fails_before_the_first_step(base, tmp_path, backend):
    def job():
        trainer = build_trainer(backend, base, tmp_path, [SafeAdapterSave(), on("on_step_end", pytest.fail)])
        # Permissions do not bind root, but nobody can write beneath a file.
        (tmp_path / "file").touch()
        trainer.args.output_dir = str(tmp_path / "file/run")
        trainer.train()

    ranks.refused(world_of(backend), job, "write-failed")


@pytest.mark.parametrize(
    ("words", "zero", "config"),
    [
        ("NVMe", {"offload_param": {"device": "nvme", "nvme_path": "/nowhere"}}, {}),
        ("zero_quantized_nontrainable_weights", {"zero_quantized_nontrainable_weights": True}, {}),
        ("autotp_size", {}, {"tensor_parallel": {"autotp_size": 2}}),
    ],
)
def test_unsupported_setups_are_refused_by_name(base, tmp_path, words, zero, config):
    def job():
        trainer = build_trainer("zero2", base, tmp_path, [SafeAdapterSave()])
        # Set late: without a GPU, DeepSpeed could not even load a model with these.
        live = trainer.accelerator.state.deepspeed_plugin.deepspeed_config
        live.update(config)
        live["zero_optimization"].update(zero)
        trainer.train()

    assert words in ranks.refused(2, job, "unsupported-setup")[0].error
    assert checkpoints(tmp_path) == []


def test_deepspeeds_pipeline_is_refused_by_name(base, tmp_path):
    def job():
        from deepspeed.pipe import PipelineModule

        def pipeline(model):
            return PipelineModule([lora(model), torch.nn.Identity()], num_stages=1)

        train("zero1", base, tmp_path, [SafeAdapterSave()], adapt=pipeline)

    assert "pipeline parallelism" in ranks.refused(2, job, "unsupported-setup")[0].error


def test_xla_is_refused_by_name(base, tmp_path):
    def job():
        trainer = build_trainer("single", base, tmp_path, [SafeAdapterSave()])
        # Set late, and only in name: torch_xla is not installed.
        type(trainer.args).device = torch.device("xla")
        trainer.train()

    assert "XLA" in ranks.refused(1, job, "unsupported-setup")[0].error
