"""Every method in the installed PEFT, in one process and under ZeRO-3."""

import peft
import pytest
import torch
import transformers

import hf_safe_save
from hf_safe_save import SafeAdapterSave, verify
from support import oracle, ranks
from support.backends import NEWEST, world_of
from support.models import token_rows
from support.peft_methods import CASES, VARIANTS, make_config
from support.training import train

CORE = ("LORA", "ADALORA", "IA3", "PROMPT_TUNING", "PREFIX_TUNING", "P_TUNING", "VERA", "dora")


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
    loaded = hf_safe_save.load(tmp_path / "ours", **load)
    assert (loaded(**inputs).logits - ours.value).abs().max() < 1e-5
    if backend == "single":
        ranks.run(1, lambda: job("stock", [], save_steps=3))
        oracle.assert_same_files(tmp_path / "ours/checkpoint-3", tmp_path / "stock/checkpoint-3")
