"""Every method in the installed PEFT, in one process and under ZeRO-3."""

import dataclasses

import peft
import pytest
import torch
import transformers

from hf_safe_save import SafeAdapterSave, verify
from support import oracle, ranks
from support.backends import NEWEST, world_of
from support.models import token_rows
from support.training import lora, train

SMALL = {"r": 4, "target_modules": ["q_proj", "v_proj"], "num_virtual_tokens": 4, "n_frequency": 50}
SETTINGS = {
    "ADALORA": {"r": 8, "init_r": 6, "target_r": 3, "total_step": 3},
    "ADAMSS": {"num_subspaces": 2},
    "ADAPTION_PROMPT": {"adapter_len": 4, "adapter_layers": 2, "target_modules": None},
    "C3A": {"block_size": 8},
    "CPT": {"cpt_token_ids": [4, 5, 6, 7], "cpt_mask": [1] * 4, "cpt_tokens_type_mask": [1, 2, 3, 4]},
    "FROD": {"progressbar": False, "sparse_rate": 0.1},
    "IA3": {"feedforward_modules": []},
    "LN_TUNING": {"target_modules": ["input_layernorm"]},
    "OFT": {"oft_block_size": 0},
    "P_TUNING": {"encoder_hidden_size": 16},
    "POLY": {"n_tasks": 2},
    "ROAD": {"group_size": 8},
    "SHADOW": {"target_modules": None},
    "TRAINABLE_TOKENS": {"target_modules": ["embed_tokens"], "token_indices": [5, 6, 7]},
    "VBLORA": {"num_vectors": 8, "vector_length": 8},
    "XLORA": {"hidden_size": 32, "xlora_size": 8},
}
VARIANTS = {
    "dora": ("LORA", {"use_dora": True}),
    "lora-with-tokens": ("LORA", {"trainable_token_indices": [5, 6]}),
    "lora-on-embeddings": ("LORA", {"target_modules": ["embed_tokens", "lm_head"]}),
    "lora-on-parameters": ("LORA", {"target_modules": [], "target_parameters": ["mlp.up_proj.weight"]}),
    "prefix-projection": ("PREFIX_TUNING", {"prefix_projection": True, "encoder_hidden_size": 16}),
    "p-tuning-lstm": ("P_TUNING", {"encoder_reparameterization_type": "LSTM", "encoder_num_layers": 1}),
    "vblora-top-k": ("VBLORA", {"save_only_topk_weights": True}),
    "vera-without-projections": ("VERA", {"save_projection": False}),
}
CONFIGS = {getattr(kind, "value", kind): config for kind, config in peft.PEFT_TYPE_TO_CONFIG_MAPPING.items()}
CASES = {**{method: (method, {}) for method in CONFIGS}, **VARIANTS}
CORE = ("LORA", "ADALORA", "IA3", "PROMPT_TUNING", "PREFIX_TUNING", "P_TUNING", "VERA", "dora")


def make_config(method, settings, base, folder):
    fields = {field.name for field in dataclasses.fields(CONFIGS[method])}
    if not settings.keys() <= fields:
        pytest.skip("not in this release of PEFT")
    chosen = {name: value for name, value in {**SMALL, **SETTINGS.get(method, {})}.items() if name in fields}
    if method == "XLORA":
        chosen["adapters"] = {}
        for name in ("0", "1"):
            expert = lora(transformers.AutoModelForCausalLM.from_pretrained(base), init_lora_weights=False)
            expert.save_pretrained(folder / name)
            chosen["adapters"][name] = str(folder / name)
    return CONFIGS[method](task_type="CAUSAL_LM", **{**chosen, **settings})


def marks_of(case, backend):
    is_repetition = backend == "zero3" and case not in (*CORE, *VARIANTS, "TRAINABLE_TOKENS")
    return [pytest.mark.core] * (case in CORE) + [pytest.mark.exhaustive] * is_repetition


@pytest.mark.parametrize(
    ("case", "backend"),
    [pytest.param(c, b, marks=marks_of(c, b)) for c in CASES for b in ("single", "zero3")],
)
def test_round_trip(base, tmp_path, case, backend):
    method, settings = CASES[case]
    config = make_config(method, settings, base, tmp_path)
    by_task = method in ("POLY", "MULTITASK_PROMPT_TUNING")
    rows = [{**row, **({"task_ids": 0} if by_task else {})} for row in token_rows()]
    inputs = {**oracle.PROBE, **({"task_ids": torch.zeros(2, dtype=torch.long)} if by_task else {})}
    if method == "CPT":
        rows = [{**row, "input_type_mask": torch.full((12,), 4)} for row in rows]
    load = {"use_cache": False} if method == "XLORA" else {}

    def job(folder, callbacks, **options):
        # Built before ZeRO-3 can shard it: many methods start from the base model's weights.
        torch.manual_seed(0)
        model = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(base, **load), config)
        options.update(model=model, rows=rows, tokenizer=False, max_steps=3, remove_unused_columns=False)
        return oracle.live_logits(train(backend, base, tmp_path / folder, callbacks, **options), inputs)

    ours = ranks.launch(world_of(backend), lambda: job("ours", [SafeAdapterSave()], save_steps=3), grace=5)[0]
    if ours.ending != "returned":
        assert ours.error_type != "SafeSaveError", ours.error
        assert backend == "zero3" or not NEWEST, ours.error
        stock = ranks.launch(world_of(backend), lambda: job("stock", [], save_strategy="no"), grace=5)[0]
        assert (stock.ending, stock.error_type) == (ours.ending, ours.error_type), ours.error
        pytest.skip(f"does not train here without the callback either: {stock.error[:100]}")

    assert not ours.logged("hf_safe_save WARNING")
    report = verify(tmp_path / "ours")
    assert report.ok, report.findings
    for folder in ("checkpoint-3", "final_adapter"):
        assert oracle.distance(base, tmp_path / "ours" / folder, ours.value, inputs, load=load) < 1e-5
    if backend == "single":
        ranks.run(1, lambda: job("stock", [], save_steps=3))
        oracle.assert_same_files(tmp_path / "ours/checkpoint-3", tmp_path / "stock/checkpoint-3")
