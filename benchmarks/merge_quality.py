"""Trains LoRAs on a real model, and compares each way of merging them with the live model.

python -m benchmarks.merge_quality [--model ID] [--steps 30]
"""

import argparse
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import peft
import torch
import transformers

from hf_safe_save import merge, save_adapter

CAUSAL = transformers.AutoModelForCausalLM
LENGTH, HELD_OUT = 64, 16


def text_rows(name):
    """Python's own reference, in shuffled rows of tokens."""
    ids = transformers.AutoTokenizer.from_pretrained(name)(
        " ".join(" ".join(topics.values()).split())[:80_000]
    )
    rows = torch.tensor(ids.input_ids).unfold(0, LENGTH, LENGTH)
    return rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]


def predictions(model, rows):
    with torch.no_grad():
        return model(input_ids=rows).logits[:, :-1].log_softmax(-1)


def trained(name, rows, rate, steps, **options):
    """It stays in training mode: in eval mode, bitsandbytes may compute in bf16 on a CPU."""
    torch.manual_seed(0)
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=16, lora_alpha=32, target_modules="all-linear")
    model = peft.get_peft_model(CAUSAL.from_pretrained(name, dtype=torch.float32, **options), config).train()
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], rate)
    for batch in rows.split(2)[:steps]:
        model(input_ids=batch, labels=batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


def compare(title, model, rows, folder, ways):
    """Every merged model is run in fp32, so that only its stored weights make the difference."""
    live = predictions(model, rows)
    with model.disable_adapter():
        before = predictions(model, rows)

    def loss(predicted):
        return -float(predicted.gather(2, rows[:, 1:, None]).mean())

    def line(way, predicted):
        gain = (loss(before) - loss(predicted)) / (loss(before) - loss(live))
        divergence = float((live.exp() * (live - predicted)).sum(-1).mean())
        same = float((live.argmax(-1) == predicted.argmax(-1)).float().mean())
        print(
            f"| {title}: {way} | {loss(predicted):.4f} | {gain:.0%} | {divergence:.1e} | {same:.1%} |",
            flush=True,
        )

    line("before training", before)
    line("live", live)
    save_adapter(model, folder / "adapter")
    for way, options in ways.items():
        report = merge(folder / "adapter", folder / way, **options)
        assert report.ok, report.findings
        merged = CAUSAL.from_pretrained(folder / way, dtype=torch.float32)
        if options.get("dtype") == "float32":
            for parameter in merged.parameters():
                parameter.data = parameter.data.bfloat16().float()
        said = "".join(
            f" ({finding.message})" for finding in report.findings if finding.code.value == "rounding"
        )
        line(way + said, predictions(merged, rows))


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a base in bf16")
    parser.add_argument("--steps", type=int, default=30)
    arguments = parser.parse_args()
    rows = text_rows(arguments.model)
    roundings = {"rounded to the nearest bf16": {"dtype": "float32"}, "merge": {}}
    nf4 = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    print("| | Loss | Of training's gain | KL to the live model | Same top token |\n" + "|---" * 5 + "|")
    for title, rate, options, ways in (
        ("2e-4", 2e-4, {}, roundings),
        ("5e-6", 5e-6, {}, roundings),
        (
            "NF4",
            2e-4,
            {"quantization_config": nf4, "device_map": "cpu"},
            {"merge": {}, "--original-base": {"original_base": True}},
        ),
    ):
        model = trained(arguments.model, rows[HELD_OUT:], rate, arguments.steps, **options)
        with tempfile.TemporaryDirectory() as scratch:
            compare(title, model, rows[:HELD_OUT], Path(scratch), ways)


if __name__ == "__main__":
    main()
