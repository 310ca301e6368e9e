"""Unsloth's own patches, on a CPU. Skipped without that package.

Its loader for GPUs needs a device, so `build` calls what that loader would, in the same order. Its loader for
CPUs runs as it is. Importing Unsloth changes transformers, PEFT and TRL, so the test process never does: the
ranks are forked from a second process that has, and the oracle from this one.
"""

import contextlib
import functools
import hashlib
import importlib.util
import json
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file
from transformers.models.llama.modeling_llama import LlamaMLP

from hf_safe_save import SafeAdapterSave, verify
from support import launchers, oracle, ranks, training
from support.models import save_tiny_llama, token_rows

if importlib.util.find_spec("unsloth") is None:
    pytest.skip("Unsloth is not installed", allow_module_level=True)

WEIGHTS, SIDECAR = "adapter_model.safetensors", "unsloth_lora_init.json"
PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
# What `train` leaves, and the step whose model each folder holds.
STOCK_FOLDERS = {"checkpoint-2": 2, "checkpoint-4": 4, "saved": 4}
FOLDERS = {**STOCK_FOLDERS, "final_adapter": 4}
KINDS = ["lora", "pissa", "experts"]


class Experts(torch.nn.Module):
    def __init__(self, config):
        super().__init__()
        self.router = torch.nn.Linear(config.hidden_size, 3, bias=False)
        self.experts = torch.nn.ModuleList(LlamaMLP(config) for _ in range(3))

    def forward(self, hidden):
        shares = self.router(hidden).softmax(-1).split(1, -1)
        return sum(share * expert(hidden) for share, expert in zip(shares, self.experts, strict=True))


class ListedExpertsConfig(transformers.LlamaConfig):
    model_type = "listed_experts"


class ListedExpertsForCausalLM(transformers.LlamaForCausalLM):
    """Unsloth stacks experts that are modules in a list. transformers 5 has fused those of its own models."""

    config_class = ListedExpertsConfig

    def __init__(self, config):
        super().__init__(config)
        for layer in self.model.layers:
            layer.mlp = Experts(config)
        self.post_init()


transformers.AutoConfig.register(ListedExpertsConfig.model_type, ListedExpertsConfig)
transformers.AutoModelForCausalLM.register(ListedExpertsConfig, ListedExpertsForCausalLM)


@pytest.fixture(scope="module")
def bases(base, tmp_path_factory):
    # In a narrow layer, a randomized SVD is all but exact.
    wide = save_tiny_llama(tmp_path_factory.mktemp("wide"), hidden_size=128)
    experts = save_tiny_llama(tmp_path_factory.mktemp("experts"))
    fields = json.loads((experts / "config.json").read_text())
    del fields["model_type"]
    ListedExpertsForCausalLM(ListedExpertsConfig(**fields)).save_pretrained(experts)
    return {"lora": base, "pissa": wide, "experts": experts}


def import_for_a_gpu():
    import unsloth
    from unsloth.context_parallel import patch_sft_trainer
    from unsloth.models import rl

    assert unsloth.DEVICE_TYPE == "cuda"
    # UNSLOTH_ALLOW_CPU leaves these out of the import.
    rl._patch_trl_rl_trainers("sft_trainer")
    unsloth.trainer._patch_trl_trainer()
    patch_sft_trainer()


def import_for_a_cpu():
    del os.environ["UNSLOTH_ALLOW_CPU"]
    os.environ["UNSLOTH_FORCE_CPU"] = "1"
    import unsloth

    assert unsloth.DEVICE_TYPE == "cpu"


class Launcher:
    """Runs a function of this module in a rank, forked from a process that has imported Unsloth once."""

    def __init__(self, pool):
        self.pool = pool

    def launch(self, function, *args, **options):
        (outcome,) = self.pool.submit(ranks.launch, 1, functools.partial(function, *args, **options)).result()
        print(outcome.log[-6000:])
        return outcome

    def run(self, function, *args, **options):
        outcome = self.launch(function, *args, **options)
        assert outcome.ending == "returned", f"{outcome.ending}: {outcome.error}"
        return outcome


@contextlib.contextmanager
def launcher(prepare, folder):
    # Unsloth writes the code that it compiles below the working directory.
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork"), os.chdir, (folder,)) as pool:
        pool.submit(prepare).result()
        yield Launcher(pool)


@pytest.fixture(scope="module")
def patched(tmp_path_factory):
    with launcher(import_for_a_gpu, tmp_path_factory.mktemp("unsloth")) as started:
        yield started


@pytest.fixture(scope="module")
def cpu_backend(tmp_path_factory):
    with launcher(import_for_a_cpu, tmp_path_factory.mktemp("unsloth")) as started:
        yield started


def code_of(function):
    """The file that a function is from. Unsloth's wrappers take the name and module of what they wrap."""
    return function.__code__.co_filename


def bind_savers(model):
    from unsloth.save import patch_saving_functions

    patch_saving_functions(model)
    assert vars(model)["save_pretrained"].__name__ == "unsloth_model_save_pretrained"


def stack_experts(model):
    from unsloth_zoo.temporary_patches.moe_grouped_modulelist import _stack_projs_lora

    keys = set(model.state_dict())
    for layer in model.get_base_model().model.layers:
        for name in PROJECTIONS:
            _stack_projs_lora([getattr(expert, name) for expert in layer.mlp.experts], "default")
    trained = [name for name, p in model.named_parameters() if p.requires_grad and ".experts." in name]
    assert len(trained) == 12
    assert all(".experts.0." in name and name.endswith(".weight_stack") for name in trained)
    assert set(model.state_dict()) == keys


def build(kind, base, bound=True):
    from unsloth.models._utils import snapshot_residual_lora_init
    from unsloth.models.lora_init import fast_lora_init, record_fast_pissa
    from unsloth.save import patch_saving_functions

    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    if bound:
        patch_saving_functions(tokenizer)
        bind_savers(model)
    init = "pissa" if kind == "pissa" else True
    targets = ["q_proj", "v_proj", *(PROJECTIONS if kind == "experts" else ())]
    with fast_lora_init() as fast:
        model = training.lora(model, init_lora_weights=init, target_modules=targets)
    assert fast["pissa"] == (kind == "pissa")
    if fast["pissa"]:
        record_fast_pissa(model)
    snapshot_residual_lora_init(model, init)
    if bound:
        bind_savers(model)
    if kind == "experts":
        stack_experts(model)
    return model, tokenizer


def sft_trainer(model, tokenizer, folder, callbacks):
    import datasets
    import trl

    rows = datasets.Dataset.from_list([{"input_ids": row["input_ids"].tolist()} for row in token_rows()])
    plain = {"use_cpu": True, "bf16": False, "optim": "adamw_torch", "gradient_checkpointing": False}
    plain.update(gradient_accumulation_steps=1, warmup_steps=0, padding_free=False, dataset_num_proc=None)
    args = trl.SFTConfig(output_dir=str(folder), **training.ARGUMENTS, **plain)
    return trl.SFTTrainer(
        model=model, args=args, train_dataset=rows, processing_class=tokenizer, callbacks=callbacks
    )


def compiled_trainer(*args):
    trainer = sft_trainer(*args)
    assert type(trainer).__name__ == "UnslothSFTTrainer"
    assert trainer._unsloth_train_reset_wrapped
    assert "train" in vars(trainer)
    return trainer


def train(kind, base, folder, options=None, *, resume=None, stop=None, seed=0, then=None):
    """A script, with the callback if it has `options`. Gives what the live model was at each save."""
    import unsloth

    seen = {"logits": {}}

    def note_start(args, state, control, model):
        seen["began"] = state.global_step

    def note_save(args, state, control, model):
        seen["logits"][state.global_step] = launchers.logits_of(model)
        model.train()

    def interrupt(*_):
        raise KeyboardInterrupt

    callbacks = [] if options is None else [SafeAdapterSave(**options)]
    callbacks += [training.on("on_train_begin", note_start), training.on("on_save", note_save)]
    if stop is not None:
        callbacks.append(training.on("on_step_begin", interrupt, stop))
    torch.manual_seed(seed)
    if unsloth.DEVICE_TYPE == "cpu":
        model, tokenizer = load_on_a_cpu(base)
        init = "pissa" if kind == "pissa" else True
        model = unsloth.FastLanguageModel.get_peft_model(model, r=4, init_lora_weights=init)
        trainer = sft_trainer(model, tokenizer, folder, callbacks)
    else:
        model, tokenizer = build(kind, base)
        trainer = compiled_trainer(model, tokenizer, folder, callbacks)
    trainer.train(resume_from_checkpoint=resume)
    if unsloth.DEVICE_TYPE != "cpu":
        # Its wrapper around `train` sets this on return.
        assert trainer._unsloth_training_completed
    model.save_pretrained(str(folder / "saved"))
    if then is not None:
        then(model, tokenizer, folder)
    return {**seen, "parameters": oracle.live_parameters(model)}


def load_on_a_cpu(folder):
    import unsloth

    return unsloth.FastLanguageModel.from_pretrained(
        str(folder), max_seq_length=32, dtype=torch.float32, load_in_4bit=False
    )


def stock_distances(base, folder, logits, names):
    """For each saved folder, how far stock PEFT's logits are from the live model's at that step."""

    def reload():
        assert not [name for name in sys.modules if name.startswith("unsloth")]
        return {name: oracle.distance(base, folder / name, logits[step]) for name, step in names.items()}

    return ranks.run(1, reload)[0].value


def unsloth_distances(base, folder, logits, names):
    """The same by Unsloth's loader for GPUs, which repeats its own PiSSA where the sidecar asks for it."""
    from unsloth.models.lora_init import adapter_used_fast_pissa, fast_lora_init

    distances = {}
    for name, step in names.items():
        is_fast = adapter_used_fast_pissa(str(folder / name))
        with fast_lora_init(force=True) if is_fast else contextlib.nullcontext():
            distances[name] = oracle.distance(base, folder / name, logits[step])
    return distances


def assert_exact(distances):
    assert max(distances.values()) <= 1e-5, distances


def assert_protected_in_silence(outcome):
    assert outcome.logged(launchers.STARTED) == 1
    assert [line for line in outcome.log.splitlines() if "hf_safe_save WARNING" in line] == []


def assert_same_weights(ours, theirs):
    assert ours.keys() == theirs.keys()
    assert [name for name in theirs if not torch.equal(ours[name], theirs[name])] == []


def files_in(folder):
    return {path.relative_to(folder) for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def trained(patched, bases, tmp_path_factory):
    """The folder and the Outcome of an unbroken run. Tests share it, and only read it."""

    @functools.cache
    def get(kind, protected):
        folder = tmp_path_factory.mktemp(kind)
        outcome = patched.run(train, kind, bases[kind], folder, {} if protected else None)
        logits = outcome.value["logits"]
        assert (logits[4] - logits[2]).abs().max() > 1e-2
        return folder, outcome

    return get


@pytest.mark.parametrize("kind", KINDS)
def test_control_without_the_callback(patched, bases, trained, kind):
    folder, outcome = trained(kind, False)
    saves = bases[kind], folder, outcome.value["logits"], STOCK_FOLDERS
    assert not list(folder.rglob("safe_save*"))
    assert_exact(patched.run(unsloth_distances, *saves).value)
    if kind == "pissa":
        assert all((folder / name / SIDECAR).exists() for name in STOCK_FOLDERS)
        assert min(stock_distances(*saves).values()) > 1e-3
    else:
        assert_exact(stock_distances(*saves))


@pytest.mark.parametrize("kind", KINDS)
def test_every_folder_gives_the_live_model_in_stock_peft(bases, trained, kind):
    folder, outcome = trained(kind, True)
    assert_exact(stock_distances(bases[kind], folder, outcome.value["logits"], FOLDERS))


@pytest.mark.parametrize("kind", KINDS)
def test_every_folder_is_proven(trained, kind):
    folder, _ = trained(kind, True)
    assert [name for name in FOLDERS if not verify(folder / name).proven] == []


@pytest.mark.parametrize("kind", KINDS)
def test_every_folder_gives_the_live_model_in_unsloth(patched, bases, trained, kind):
    folder, outcome = trained(kind, True)
    assert_exact(patched.run(unsloth_distances, bases[kind], folder, outcome.value["logits"], FOLDERS).value)


@pytest.mark.parametrize("kind", KINDS)
def test_the_run_is_the_same_and_gets_no_warning(trained, kind):
    (folder, outcome), (stock, control) = trained(kind, True), trained(kind, False)
    assert_same_weights(outcome.value["parameters"], control.value["parameters"])
    assert files_in(stock) - files_in(folder) == set()
    assert_protected_in_silence(outcome)


@pytest.mark.parametrize("kind", ["lora", "experts"])
def test_the_adapter_is_the_one_that_unsloth_saves(trained, kind):
    (folder, _), (stock, _) = trained(kind, True), trained(kind, False)
    for name, step in FOLDERS.items():
        oracle.assert_same_files(folder / name, stock / f"checkpoint-{step}")
    oracle.assert_has_all_of(folder, stock)
    oracle.assert_has_all_of(folder / "final_adapter", stock / "checkpoint-4", resumable=False)


def test_its_pissa_is_saved_as_a_plain_lora_of_twice_the_rank(trained):
    folder, _ = trained("pissa", True)
    for name in FOLDERS:
        config = json.loads((folder / name / "adapter_config.json").read_text())
        assert (config["init_lora_weights"], config["r"]) == (True, 8), name


@pytest.mark.parametrize("background", [False, True], ids=["at-once", "background"])
def test_its_sidecar_holds_the_hash_of_the_weights_beside_it(patched, bases, tmp_path, background):
    patched.run(train, "pissa", bases["pissa"], tmp_path, {"background": background})
    sidecars = sorted(tmp_path.rglob(SIDECAR))
    assert tmp_path / "saved" / SIDECAR in sidecars
    for sidecar in sidecars:
        digest = hashlib.sha256(sidecar.with_name(WEIGHTS).read_bytes()).hexdigest()
        assert json.loads(sidecar.read_text())["sha256"] == digest, sidecar


def break_and_resume(launcher, kind, base, folder, options, resume):
    """The second start has another seed, so that whatever is not restored comes out differently."""
    assert launcher.launch(train, kind, base, folder, options, stop=2).error_type == "KeyboardInterrupt"
    assert training.checkpoints(folder) == ["checkpoint-2"]
    outcome = launcher.run(train, kind, base, folder, options, resume=resume, seed=1)
    assert outcome.value["began"] == 2
    return outcome


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("options", "resume"),
    [(None, True), ({}, True), ({"auto_resume": True}, None)],
    ids=["control", "resume_from_checkpoint", "auto_resume"],
)
def test_a_resume_ends_as_an_unbroken_run(patched, bases, trained, tmp_path, kind, options, resume):
    outcome = break_and_resume(patched, kind, bases[kind], tmp_path, options, resume)
    assert_same_weights(outcome.value["parameters"], trained(kind, False)[1].value["parameters"])
    if options is not None:
        names = {name: step for name, step in FOLDERS.items() if step == 4}
        assert_exact(stock_distances(bases[kind], tmp_path, outcome.value["logits"], names))
        assert_protected_in_silence(outcome)


@pytest.mark.parametrize("kind", KINDS)
def test_a_checkpoint_from_before_the_callback_resumes(patched, bases, trained, tmp_path, kind):
    assert patched.launch(train, kind, bases[kind], tmp_path, stop=2).error_type == "KeyboardInterrupt"
    outcome = patched.run(train, kind, bases[kind], tmp_path, {}, resume=True, seed=1)
    assert outcome.value["began"] == 2
    assert_same_weights(outcome.value["parameters"], trained(kind, False)[1].value["parameters"])


def train_lora_ga(base, folder, callbacks):
    from unsloth.models._utils import snapshot_residual_lora_init

    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    config = training.lora_config(init_lora_weights="lora_ga", lora_ga_config=peft.LoraGAConfig())
    ids = oracle.PROBE["input_ids"]
    peft.preprocess_loraga(model, config, lambda: model(input_ids=ids, labels=ids).loss.backward())
    model = peft.get_peft_model(model, config)
    snapshot_residual_lora_init(model, "lora_ga")
    assert model._unsloth_residual_save
    bind_savers(model)
    compiled_trainer(model, transformers.AutoTokenizer.from_pretrained(base), folder, callbacks()).train()
    model.save_pretrained(str(folder / "saved"))
    return {4: launchers.logits_of(model)}


def the_callback():
    return [SafeAdapterSave()]


@pytest.mark.parametrize("callbacks", [list, the_callback], ids=["control", "protected"])
def test_its_lora_ga_stays_exact_on_the_original_base(patched, base, tmp_path, callbacks):
    """Unsloth itself converts each save of this initialization to a LoRA of twice the rank."""
    logits = patched.run(train_lora_ga, base, tmp_path, callbacks).value
    assert_exact(stock_distances(base, tmp_path, logits, {"checkpoint-4": 4, "saved": 4}))


def save_nan(kind, base, folder, callbacks, when):
    model, tokenizer = build(kind, base, bound=when == "before")
    trainer = compiled_trainer(model, tokenizer, folder, callbacks())
    if when == "after":
        bind_savers(model)
    trainer.train()
    training.own_slice(model, "experts" if kind == "experts" else "lora_B")[-1] = torch.nan
    model.save_pretrained(str(folder / "nan"))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("when", ["before", "after"])
def test_its_save_pretrained_refuses_nan(patched, bases, tmp_path, kind, when):
    """`when` Unsloth binds that method: before the Trainer is built, or after."""
    outcome = patched.launch(save_nan, kind, bases[kind], tmp_path, the_callback, when)
    assert (tmp_path / "final_adapter").exists(), outcome.error
    assert outcome.error_type == "SafeSaveError", f"{outcome.ending}: {outcome.error}"
    assert "not-finite" in outcome.codes
    assert not list(tmp_path.glob("nan/adapter_model.*"))


def test_control_its_save_pretrained_writes_nan(patched, base, tmp_path):
    patched.run(save_nan, "lora", base, tmp_path, list, "before")
    assert any(tensor.isnan().any() for tensor in load_file(tmp_path / "nan" / WEIGHTS).values())


def export(method, model, tokenizer, folder):
    model.save_pretrained_merged(str(folder / "export"), tokenizer, save_method=method)


def assert_exports_alike(launcher, kind, base, folder, method):
    then = functools.partial(export, method)
    launcher.run(train, kind, base, folder / "stock", then=then)
    outcome = launcher.run(train, kind, base, folder / "run", {}, then=then)
    ours, theirs = folder / "run/export", folder / "stock/export"
    assert files_in(theirs) - files_in(ours) == set()
    if method == "lora":
        if kind != "pissa":
            oracle.assert_same_files(ours, theirs)
        assert_exact(stock_distances(base, folder / "run", outcome.value["logits"], {"export": 4}))
    else:
        assert (theirs / "model.safetensors").exists()
        assert files_in(ours) == files_in(theirs)
        assert [f for f in files_in(theirs) if (ours / f).read_bytes() != (theirs / f).read_bytes()] == []


@pytest.mark.parametrize("kind", KINDS)
def test_its_export_of_the_adapter_is_as_without_the_callback(patched, bases, tmp_path, kind):
    """The other methods of its `save_pretrained_merged` for GPUs need a device."""
    assert_exports_alike(patched, kind, bases[kind], tmp_path, "lora")


def logits_on_a_cpu(folder):
    return launchers.logits_of(load_on_a_cpu(folder)[0])


@pytest.mark.parametrize("kind", ["lora", "pissa"])
def test_its_cpu_backend_from_loading_to_loading(cpu_backend, bases, tmp_path, kind):
    base, folder = bases[kind], tmp_path / "run"
    control = cpu_backend.run(train, kind, base, tmp_path / "stock")
    outcome = break_and_resume(cpu_backend, kind, base, folder, {"auto_resume": True}, None)
    assert_same_weights(outcome.value["parameters"], control.value["parameters"])
    assert_exact(stock_distances(base, folder, control.value["logits"], FOLDERS))
    reloaded = cpu_backend.run(logits_on_a_cpu, folder / "final_adapter").value
    torch.testing.assert_close(reloaded, control.value["logits"][4], rtol=0, atol=1e-5)
    assert files_in(tmp_path / "stock") - files_in(folder) == set()
    assert_protected_in_silence(outcome)


@pytest.mark.parametrize("kind", ["lora", "pissa"])
@pytest.mark.parametrize("method", ["merged_16bit", "lora"])
def test_its_cpu_backend_exports_as_without_the_callback(cpu_backend, bases, tmp_path, kind, method):
    assert_exports_alike(cpu_backend, kind, bases[kind], tmp_path, method)
