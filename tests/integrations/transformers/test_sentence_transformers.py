"""sentence-transformers keeps pooling and dense modules beside the adapter. Skipped without that package."""

import runpy
import sys

import peft
import pytest
import torch
import transformers

from hf_safe_save import SafeAdapterSave, verify
from support import launchers, ranks

st = pytest.importorskip("sentence_transformers")
datasets = pytest.importorskip("datasets")

TEXTS = [f"w{i} w{i + 1} w{2 * i}" for i in range(16)]


@pytest.fixture
def bert(base, tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    transformers.BertModel(transformers.BertConfig(vocab_size=96, **sizes)).save_pretrained(tmp_path / "bert")
    transformers.AutoTokenizer.from_pretrained(base).save_pretrained(tmp_path / "bert")
    return tmp_path / "bert"


@pytest.mark.parametrize(("world", "best"), [(1, False), (1, True), (2, False)])
def test_the_final_adapter_gives_the_live_embeddings(bert, tmp_path, world, best):
    from sentence_transformers.sentence_transformer import losses, modules

    def job():
        torch.manual_seed(0)
        parts = [modules.Transformer(str(bert)), modules.Pooling(32, "cls")]
        model = st.SentenceTransformer(
            modules=[*parts, modules.Dense(32, 16), modules.Normalize()], device="cpu"
        )
        model.add_adapter(
            peft.LoraConfig(task_type="FEATURE_EXTRACTION", r=4, target_modules=["query", "value"])
        )
        choice = {"eval_strategy": "steps", "eval_steps": 2, "load_best_model_at_end": True} if best else {}
        args = st.SentenceTransformerTrainingArguments(
            str(tmp_path / "run"),
            max_steps=4,
            save_steps=2,
            learning_rate=1e-2,
            per_device_train_batch_size=4,
            use_cpu=True,
            report_to=[],
            **choice,
        )
        pairs = datasets.Dataset.from_dict({"anchor": TEXTS, "positive": TEXTS[::-1]})
        loss = losses.MultipleNegativesRankingLoss(model)
        trainer = st.SentenceTransformerTrainer(
            model, args, pairs, pairs, loss, callbacks=[SafeAdapterSave()]
        )
        trainer.train()
        assert args.world_size == world
        return model.encode(TEXTS, convert_to_tensor=True)

    def reload():
        torch.manual_seed(1234)
        model = st.SentenceTransformer(str(tmp_path / "run/final_adapter"), device="cpu")
        return model.encode(TEXTS, convert_to_tensor=True)

    first = ranks.run(world, job)[0]
    torch.testing.assert_close(ranks.run(1, reload)[0].value, first.value, rtol=0, atol=1e-6)
    assert verify(tmp_path / "run/final_adapter").proven
    assert not first.logged("hf_safe_save WARNING")


@pytest.mark.parametrize("backend", ["single", "zero3"])
def test_the_example_survives_a_kill_under_our_command(bert, tmp_path, backend):
    def train(folder, protected):
        words = [bert, "--output_dir", folder, "--max_steps", 6, "--save_steps", 2, "--learning_rate", 1e-2]
        words += ["--per_device_train_batch_size", 4, "--use_cpu", "--report_to", "none"]
        if backend == "zero3":
            words += ["--deepspeed", launchers.zero3_file(tmp_path)]
        if protected:
            launchers.as_under_run(auto_resume=True)
        sys.argv = ["embeddings.py", *map(str, words)]
        runpy.run_path(str(launchers.ROOT / "examples/embeddings.py"))

    def encode(model):
        with torch.no_grad():
            return model.eval()(model.preprocess(TEXTS))["sentence_embedding"]

    def reloaded(folder):
        return ranks.run(1, lambda: encode(st.SentenceTransformer(str(folder), device="cpu")))[0].value

    folder, live = launchers.train_kill_and_resume(backend, tmp_path, train, output=encode)
    assert (reloaded(bert) - live).abs().max() > 1e-3
    for saved in ("checkpoint-6", "final_adapter"):
        torch.testing.assert_close(reloaded(folder / saved), live, rtol=0, atol=1e-6)
