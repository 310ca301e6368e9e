"""What training records of the model's outputs, on real ranks, and what `verify --run` makes of it."""

import json
import random
import shutil

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

from hf_safe_save import Checkpointer, SafeAdapterSave, export, merge, save_adapter
from hf_safe_save.formats.outputs import Outputs
from hf_safe_save.verification.outputs import judge
from support import oracle, peft_methods, ranks, training
from support.architectures import ARCHITECTURES, save_tiny
from support.backends import cases, needs_newest, world_of
from support.merging import CAUSAL, edit_json, edit_tensors, lora, move
from support.models import save_tiny_llama, token_rows
from support.protected import fine_tune
from support.serving import PREFIX, command, served, stand_in

FILE = "safe_save_outputs.json"
NOT_RECORDED = "No outputs were recorded"


def record_in(folder):
    return json.loads((folder / FILE).read_text())


def log_probabilities(model, record):
    with torch.no_grad():
        after = model.eval()(torch.tensor(record["rows"])).logits[:, 2:].flatten(0, 1).log_softmax(1)
    return torch.cat([row[tokens] for row, tokens in zip(after, record["tokens"], strict=True)])


def assert_is_of(folder, base):
    record, without_lora = record_in(folder), CAUSAL.from_pretrained(base)
    saved = load_file(folder / "adapter_model.safetensors")
    without_lora.load_state_dict({k.removeprefix(PREFIX): t for k, t in saved.items()}, strict=False)
    for key, model in (("base", without_lora), ("trained", oracle.reload(base, folder))):
        torch.testing.assert_close(
            torch.tensor(record[key]), log_probabilities(model, record), atol=1e-4, rtol=0
        )


def verdict(capsys, *words):
    status, text = command(capsys, "verify", *words, "--json")
    findings = json.loads(text[text.index("{") : text.rindex("}") + 1])["reports"][0]["findings"]
    return status, [f["code"] for f in findings if f["severity"] == "error" or f["code"] == "outputs-match"]


MATCH = (0, ["outputs-match"])
UNDECIDED = {
    # It has no switch.
    "ADAPTION_PROMPT": "cannot-check",
    # They need `task_ids`.
    "MULTITASK_PROMPT_TUNING": "cannot-check",
    "POLY": "cannot-check",
    # The input lacks those tokens.
    "TRAINABLE_TOKENS": "effect-too-small",
    # It ignores the switch.
    "XLORA": "effect-too-small",
}


@pytest.fixture(scope="module")
def original(base, tmp_path_factory):
    fine_tune("single", base, folder := tmp_path_factory.mktemp("run"))
    return folder


@pytest.fixture
def final(original, tmp_path):
    return shutil.copytree(original / "final_adapter", tmp_path / "final")


@pytest.mark.parametrize(
    "backend", cases("single", "zero3", "fsdp1", exhaustive=("ddp", "fsdp2", "zero2", "tp", "tp+fsdp2"))
)
def test_on_each_backend(base, tmp_path, backend):
    fine_tune(backend, base, tmp_path, save_strategy="no")
    assert_is_of(final := tmp_path / "final_adapter", base)
    assert (final / FILE).stat().st_size < 100_000
    assert FILE in json.loads((final / "safe_save_final.json").read_text())["files"]


@pytest.mark.parametrize("backend", cases("fsdp2", exhaustive=("single", "zero3", "ddp", "fsdp1", "tp")))
def test_a_pass_that_raises_on_one_rank_costs_only_the_record(base, tmp_path, backend):
    def body():
        def refuse(module, given):
            if not module.training and ranks.rank() == world_of(backend) - 1:
                raise MemoryError("no room")

        trainer = training.build_trainer(backend, base, tmp_path, [SafeAdapterSave()], save_strategy="no")
        with trainer.model.get_base_model().model.layers[1].mlp.register_forward_pre_hook(refuse):
            trainer.train()
        trainer.save_model(tmp_path / "after")
        return oracle.observe(trainer)

    first = ranks.run(world_of(backend), body, limit=60)[0]
    assert (first.logged(NOT_RECORDED), first.logged("no room")) == (1, 1)
    assert not (tmp_path / "final_adapter" / FILE).exists()
    for name in ("final_adapter", "after"):
        oracle.assert_holds(base, tmp_path / name, first.value)


@pytest.mark.core
def test_the_model_and_the_random_state_stay_as_they_are(base, tmp_path):
    def state_after(callbacks):
        def adapt(model):
            model = training.lora(model, lora_dropout=0.1, modules_to_save=["norm"])
            next(p for name, p in model.named_parameters() if "lora_A" in name).requires_grad_(False)
            model.get_base_model().model.register_forward_hook(
                lambda *_: passes.append(torch.rand(1) + random.random())
            )
            return model

        passes = []
        trainer = training.train("single", base, tmp_path / str(len(callbacks)), callbacks, adapt=adapt)
        modes = [
            (m.training, vars(m).get("_disable_adapters"), len(m._forward_hooks))
            for m in trainer.model.modules()
        ]
        trains = [p.requires_grad for p in trainer.model.parameters()]
        return len(passes), modes, trains, torch.rand(1).item(), random.random()

    stock, ours = (ranks.run(1, lambda c=c: state_after(c))[0].value for c in ([], [SafeAdapterSave()]))
    assert (ours[0] - stock[0], ours[1:]) == (2, stock[1:])


def test_a_callback_that_changes_the_adapter_at_the_end(base, tmp_path):
    fine_tune("single", base, tmp_path, others=[training.on("on_train_end", lambda *given: move(given[-1]))])
    assert_is_of(tmp_path / "final_adapter", base)


@pytest.mark.parametrize("start", ["pissa", "pissa_niter_2"])
def test_the_base_of_a_pissa_is_the_stored_one(base, tmp_path, capsys, start):
    fine_tune("single", base, tmp_path, adapt=lambda model: training.lora(model, init_lora_weights=start))
    assert_is_of(tmp_path / "final_adapter", base)
    assert verdict(capsys, tmp_path, "--run") == MATCH


def test_a_loop_without_a_trainer(base, tmp_path):
    def body():
        with Checkpointer(tmp_path, model := lora(base)):
            move(model)

    ranks.run(1, body)
    assert_is_of(tmp_path / "final_adapter", base)


def test_a_new_base_in_16_bits_is_no_other_model(base, tmp_path, capsys):
    CAUSAL.from_pretrained(base).bfloat16().save_pretrained(narrow := tmp_path / "narrow")
    options = {"adapt": lambda model: training.lora(model, use_dora=True), "tokenizer": False}
    fine_tune("single", narrow, tmp_path / "run", load={"torch_dtype": torch.float32}, **options)
    assert export(tmp_path / "run", tmp_path / "export", server="vllm").ok
    assert record_in(tmp_path / "export")["precision"] == "bfloat16"
    assert verdict(capsys, tmp_path / "export", "--run") == MATCH


def test_it_is_carried_along(original, tmp_path, capsys):
    assert merge(original, tmp_path / "merged").ok
    assert export(original / "checkpoint-4", tmp_path / "export", server="vllm").ok
    for folder in (original, original / "checkpoint-4", tmp_path / "merged", tmp_path / "export"):
        assert verdict(capsys, folder, "--run") == MATCH
    assert verdict(capsys, original / "checkpoint-2", "--run") == (2, ["cannot-check"])


def scale(folder, share):
    scaled = lambda tensors: {k: share * t if "lora_B" in k else t for k, t in tensors.items()}  # noqa: E731
    edit_tensors(folder / "adapter_model.safetensors", scaled)


@pytest.mark.parametrize(
    ("share", "code"), [(0, "outputs-of-base"), (0.5, "outputs-differ"), (1.1, "outputs-differ")]
)
def test_another_scale_fails(final, capsys, share, code):
    scale(final, share)
    assert verdict(capsys, final, "--run") == (1, [code])


def test_a_trained_head_does_not_hide_a_missing_lora(base, tmp_path, capsys):
    def body():
        with Checkpointer(tmp_path, model := lora(base, modules_to_save=["lm_head"])):
            for name, weight in model.named_parameters():
                weight.data += torch.randn_like(weight) * ("modules_to_save" in name)
                weight.data *= 0.1 if "lora_B" in name else 1

    ranks.run(1, body)
    assert_is_of(final := tmp_path / "final_adapter", base)
    assert verdict(capsys, final, "--run") == MATCH
    out = tmp_path / "export"
    assert export(final, out, server="vllm").ok
    with stand_in("vllm", {"base": served(out / "base")}) as url:
        assert verdict(capsys, out, "--url", url) == (1, ["outputs-of-base"])
    scale(final, 0)
    assert verdict(capsys, final, "--run") == (1, ["outputs-of-base"])


def test_it_runs_the_weights_that_were_named(original, tmp_path, capsys):
    run = shutil.copytree(original, tmp_path / "run")
    for name in ("adapter_config.json", "adapter_model.safetensors"):
        shutil.copy(run / "final_adapter" / name, run)
    assert verdict(capsys, run, "--run") == MATCH
    scale(run, 0.5)
    for path in (run, run / "adapter_model.safetensors"):
        assert verdict(capsys, path, "--run") == (2, ["cannot-check"])


def test_a_base_that_has_moved_is_asked_for_by_the_commands_option(final, capsys):
    edit_json(final / "adapter_config.json", base_model_name_or_path="/no/such/base")
    text = command(capsys, "verify", final, "--run")[1]
    assert "--base" in text and "base=" not in text


@pytest.mark.parametrize(
    ("share", "has_experts", "code"),
    [
        (1, True, "outputs-match"),
        (1, False, "outputs-differ"),
        (0.5, True, "outputs-differ"),
        (0, True, "outputs-of-base"),
    ],
)
def test_a_few_rerouted_tokens_decide_nothing(share, has_experts, code):
    base, change = torch.randn(2, 400, generator=torch.Generator().manual_seed(0))
    found = base + share * change
    found[:16] += 3
    record = Outputs([], [], (base + change).tolist(), base.tolist(), "float32", has_experts=has_experts)
    assert judge(record, found.tolist(), "bfloat16", "It", "file").code == code
    assert judge(record, found.tolist(), "float32", "It", "file").code == "outputs-differ"


@needs_newest
def test_a_4_bit_model_goes_on_training(tmp_path):
    pytest.importorskip("bitsandbytes")
    base = save_tiny_llama(tmp_path / "base", hidden_size=64, intermediate_size=128)

    def body():
        quantization = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
        model = training.lora(
            CAUSAL.from_pretrained(base, quantization_config=quantization, device_map="cpu")
        )
        for module in model.modules():
            if hasattr(module, "support_avx512bf16_for_cpu"):
                module.support_avx512bf16_for_cpu = True
        before = {name: weight.data.clone() for name, weight in model.named_parameters()}
        with Checkpointer(tmp_path / "run", model.train()):
            pass
        assert all(torch.equal(weight, before[name]) for name, weight in model.named_parameters())

    ranks.run(1, body)
    assert record_in(tmp_path / "run/final_adapter")["precision"] == "quantized"


@needs_newest
@pytest.mark.parametrize(
    "case",
    [
        pytest.param(case, marks=[] if case in ("CPT", "LN_TUNING", "XLORA") else pytest.mark.exhaustive)
        for case in peft_methods.CASES
    ],
)
def test_each_method_is_recorded_and_left_as_it_was(base, tmp_path, capsys, case):
    def body():
        config = peft_methods.make_config(*peft_methods.CASES[case], base, tmp_path)
        model = peft.get_peft_model(CAUSAL.from_pretrained(base, use_cache=False), config).train()
        with Checkpointer(tmp_path / "run", model):
            move(model, 0.1)
            before = {name: weight.data.clone() for name, weight in model.named_parameters()}
        assert all(torch.equal(weight, before[name]) for name, weight in model.named_parameters())

    ranks.run(1, body)
    expected = (2, [UNDECIDED[case]]) if case in UNDECIDED else MATCH
    assert verdict(capsys, tmp_path / "run", "--run") == expected


def test_a_patched_forward_is_found(base, tmp_path, capsys):
    def adapt(model):
        mlp = model.model.layers[0].mlp
        mlp.forward = lambda hidden, forward=mlp.forward: 1.5 * forward(hidden)
        return training.lora(model)

    fine_tune("single", base, tmp_path, adapt=adapt)
    assert verdict(capsys, tmp_path) == (0, [])
    assert verdict(capsys, tmp_path, "--run") == (1, ["outputs-differ"])


def test_an_effect_within_rounding_gives_no_verdict(base, tmp_path, capsys):
    fine_tune("single", base, tmp_path, learning_rate=1e-9)
    assert verdict(capsys, tmp_path / "final_adapter", "--run") == (2, ["effect-too-small"])


def test_a_later_save_is_not_held_to_the_record(base, final, tmp_path, capsys):
    save_adapter(lora(base), final)
    assert verdict(capsys, final, "--run") == (2, ["cannot-check"])
    assert merge(final, tmp_path / "merged").ok
    assert not (tmp_path / "merged" / FILE).exists()


def test_the_record_is_of_the_active_adapter(base, tmp_path, capsys):
    def adapt(model):
        model = training.lora(model)
        model.add_adapter("second", training.lora_config())
        model.set_adapter("second")
        model.add_adapter("idle", training.lora_config())
        return model

    fine_tune("single", base, tmp_path, adapt=adapt)
    final = tmp_path / "final_adapter"
    assert verdict(capsys, final, "--run") == verdict(capsys, final / "second", "--run") == MATCH
    assert verdict(capsys, final / "idle", "--run") == (2, ["cannot-check"])


def test_a_damaged_record_stops_no_merge(final, tmp_path, capsys):
    edit_json(final / FILE, precision="bfloat16")
    assert verdict(capsys, final, "--run") == (2, ["cannot-check"])
    assert merge(final, tmp_path / "merged").ok


def test_a_run_that_records_nothing_removes_the_old_record(base, original, tmp_path):
    def adapt(model):
        model.model.register_forward_hook(lambda module, *_: None if module.training else 1 / 0)
        return training.lora(model)

    def body():
        training.train("single", base, run, [SafeAdapterSave(), training.overwriting()], adapt=adapt)

    run = shutil.copytree(original, tmp_path / "run")
    # As if the first run had been killed before it could list the file.
    edit_json(run / "final_adapter/safe_save_final.json", files=[])
    assert ranks.run(1, body)[0].logged(NOT_RECORDED) == 1
    assert not (run / "final_adapter" / FILE).exists()


@pytest.mark.parametrize(
    "options",
    [
        pytest.param({"adapt": training.p_tuning}, id="p-tuning"),
        pytest.param({"adapt": training.projected_prefix}, id="prefix", marks=pytest.mark.exhaustive),
        pytest.param(
            {
                "adapt": lambda m: torch.compile(training.lora(m), backend="eager"),
                "remove_unused_columns": False,
            },
            id="compiled",
            marks=pytest.mark.exhaustive,
        ),
        pytest.param({"adapt": training.resized}, id="resized", marks=pytest.mark.exhaustive),
        pytest.param({"bf16": True, "learning_rate": 0.05}, id="autocast"),
        pytest.param(
            {"tokenizer": False, "gradient_checkpointing": True},
            id="no-tokenizer",
            marks=pytest.mark.exhaustive,
        ),
    ],
)
def test_other_runs(base, tmp_path, capsys, options):
    fine_tune("single", base, tmp_path, **options)
    assert verdict(capsys, tmp_path / "final_adapter", "--run") == MATCH
    assert record_in(tmp_path / "final_adapter")["precision"] == (
        "bfloat16" if "bf16" in options else "float32"
    )


class Embedding(training.Trainer):
    def compute_loss(self, model, inputs, **_):
        return model(input_ids=inputs["input_ids"])[0][:, :, 0].mean()


IN_CI = ("t5", "bert", "vit")
KINDS = [
    pytest.param(kind, False, marks=[] if kind in IN_CI else pytest.mark.exhaustive) for kind in ARCHITECTURES
]


@needs_newest
@pytest.mark.parametrize(("kind", "embeds"), [*KINDS, ("bert", True)])
def test_other_models(tmp_path, capsys, kind, embeds):
    auto, batch = save_tiny(kind, base := tmp_path / "base"), ARCHITECTURES[kind][1]
    rows = (
        token_rows()
        if "input_ids" in batch and "pixel_values" in batch
        else [{k: v[n] for k, v in batch.items()} for n in (0, 1)]
    )
    targets = {"mamba": ["in_proj"], "llama4_text": ["q_proj"]}.get(kind, "all-linear")

    def body():
        options = {"auto": transformers.AutoModel, "trainer_class": Embedding} if embeds else {"auto": auto}
        options["adapt"] = lambda model: peft.get_peft_model(model, peft.LoraConfig(target_modules=targets))
        options.update(rows=rows, tokenizer=False, remove_unused_columns=False, save_strategy="no")
        training.train("single", base, tmp_path / "run", [SafeAdapterSave()], **options)

    (outcome,) = ranks.run(1, body)
    assert outcome.logged(NOT_RECORDED) == ("input_ids" not in batch)
    if "input_ids" in batch:
        assert merge(tmp_path / "run", tmp_path / "merged").ok
        assert (
            verdict(capsys, tmp_path / "run", "--run")
            == verdict(capsys, tmp_path / "merged", "--run")
            == MATCH
        )


@pytest.mark.exhaustive
@pytest.mark.parametrize("backend", cases("zero3", "fsdp1", "fsdp2"))
@pytest.mark.parametrize("kind", ["bf16", "saved-head", "pissa"])
def test_sharded_runs_of_other_kinds(base, tmp_path, capsys, backend, kind):
    settings = {"saved-head": {"modules_to_save": ["lm_head"]}, "pissa": {"init_lora_weights": "pissa"}}.get(
        kind, {}
    )
    # PiSSA needs whole weights, so the adapter is added before ZeRO-3 begins.
    model = training.lora(CAUSAL.from_pretrained(base), **settings)
    fine_tune(backend, base, tmp_path, model=model, bf16=kind == "bf16", save_strategy="no")
    assert verdict(capsys, tmp_path, "--run") == MATCH
    if kind != "bf16":
        assert_is_of(tmp_path / "final_adapter", base)
