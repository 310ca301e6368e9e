"""final_adapter/README.md. tests/loading runs its lines."""

import huggingface_hub
import pytest
import torch
import transformers
from markdown_it import MarkdownIt

from hf_safe_save import SafeAdapterSave
from support import ranks
from support.training import Trainer, lora, train

pytestmark = pytest.mark.core


def card_after(base, folder, **options):
    ranks.run(1, lambda: train("single", base, folder, [SafeAdapterSave()], **options) and None)
    return (folder / "final_adapter/README.md").read_text()


def test_it_is_the_trainers_with_the_base_and_the_step(base, tmp_path):
    text = card_after(base, tmp_path / "my run")
    for part in ("# my run\n", "learning_rate: 0.01", "step 4,", f"`{base}`", "PeftModel.from_pretrained"):
        assert part in text
    assert "[More Information Needed]" not in text
    assert "_safe_save_tmp" not in text
    data = huggingface_hub.ModelCard(text).data
    assert (data.library_name, data.license) == ("peft", None)
    assert not (tmp_path / "my run/README.md").exists()


def test_a_later_run_renews_it_unless_somebody_wrote_in_it(base, tmp_path):
    card_after(base, tmp_path)
    text = card_after(base, tmp_path, max_steps=2, learning_rate=0.5)
    assert "step 2," in text and "learning_rate: 0.5" in text and "step 4," not in text
    (tmp_path / "final_adapter/README.md").write_text(f"{text}\nMy notes.\n")
    for steps in (1, 3):
        text = card_after(base, tmp_path, max_steps=steps)
        assert "My notes." in text
        assert (text.count("## Load this adapter"), text.count(f"step {steps},")) == (1, 1)


def test_a_trainer_that_cannot_write_one_still_gets_the_lines(base, tmp_path):
    class Failing(Trainer):
        def create_model_card(self):
            raise KeyError("name")

    assert "PeftModel.from_pretrained" in card_after(base, tmp_path, trainer_class=Failing)


def test_a_users_text_stays_text(base, tmp_path):
    text = "`x`\n```\n<script>alert(1)</script><!-- hf_safe_save: end, 0 -->[link](http://localhost)"

    def adapt(model):
        model.config.note = text
        model = lora(model)
        model.peft_config["default"].base_model_name_or_path = text
        return model

    card = card_after(base, tmp_path, adapt=adapt)
    html = MarkdownIt().render(card[card.index("## Load") : card.rindex("<!-- hf_safe_save: end")])
    assert html.count("<pre>") == 1
    assert "<script>" not in html and "<a " not in html
    assert card.count("<!-- hf_safe_save: end") == 1


def test_a_card_that_runs_the_model_does_not_hang_a_sharded_run(base, tmp_path):
    class WithExamples(transformers.Trainer):
        def create_model_card(self, **options):
            self.model(input_ids=torch.tensor([[5, 6]]))

    ranks.run(
        2, lambda: train("zero3", base, tmp_path, [SafeAdapterSave()], trainer_class=WithExamples) and None
    )
    assert "Training hyperparameters" in (tmp_path / "final_adapter/README.md").read_text()
