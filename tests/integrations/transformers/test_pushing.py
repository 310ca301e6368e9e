"""Which files reach the Hub. Its client is replaced, and filters them with its own code."""

import os
import threading

import huggingface_hub
import pytest
import transformers

from hf_safe_save import SafeAdapterSave, latest_checkpoint
from support import ranks
from support.backends import needs_add_adapter
from support.faults import FileOperations
from support.hub import record_uploads
from support.training import Trainer, build_trainer, lora, lora_config, on, train

pytestmark = pytest.mark.core


@needs_add_adapter
def test_save_pretrained_uploads_only_what_it_wrote(base, tmp_path):
    def adapt(model):
        model.add_adapter(lora_config())
        return model

    def job():
        uploads = record_uploads()
        model = train("single", base, tmp_path, [SafeAdapterSave()], adapt=adapt, max_steps=2).model
        # The second save finds its config in place already.
        for _ in range(2):
            model.save_pretrained(tmp_path, push_to_hub=True)
        return uploads

    (tmp_path / "patients.csv").write_text("private")
    written = {"adapter_config.json", "adapter_model.safetensors", "generation_config.json"}
    assert ranks.run(1, job)[0].value == [written, written]


def test_the_trainer_pushes_no_working_file_from_any_folder(base, tmp_path):
    def job():
        uploads = record_uploads()
        trainer = build_trainer("single", base, tmp_path, [SafeAdapterSave()], push_to_hub=True, max_steps=2)
        trainer.train()
        trainer.push_to_hub()
        return uploads

    for name in (
        "_safe_save_tmp.host.1.a",
        "_safe_save_previous.README.md",
        "_failed/weights",
        "__init__.py",
    ):
        (tmp_path / "export" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "export" / name).touch()
    during, at_the_end = ranks.run(1, job)[0].value
    for files in (during, at_the_end):
        assert {file for file in files if file.startswith("export/")} == {"export/__init__.py"}
    assert "final_adapter/adapter_model.safetensors" in at_the_end


def test_a_pushed_checkpoint_is_converted(base, tmp_path):
    def job():
        uploads = record_uploads()
        options = {"adapt": lambda m: lora(m, init_lora_weights="pissa_niter_4"), "max_steps": 2}
        train("single", base, tmp_path, [SafeAdapterSave()], push_to_hub=True, **options)
        return uploads

    assert {"adapter_model.safetensors", "adapter_config.json"} <= ranks.run(1, job)[0].value[0]
    assert '"r": 8' in (tmp_path / "adapter_config.json").read_text()


def test_the_final_adapter_is_written_where_no_push_looks(base, tmp_path):
    def job():
        operations = FileOperations(tmp_path)
        arm = on("on_epoch_end", lambda *_: setattr(operations, "armed", True))
        train("single", base, tmp_path, [SafeAdapterSave(guard_trainer=False), arm], save_strategy="no")
        return [operation for operation in operations.seen if operation.startswith("write")]

    writes = ranks.run(1, job)[0].value
    assert writes
    assert all(write.startswith("write /_") for write in writes)


def test_a_push_from_the_background_follows_the_seal_and_names_its_own_step(base, tmp_path):
    def job():
        record_uploads()
        pushes, later = [], threading.Event()
        upload, fsync = huggingface_hub.HfApi.upload_folder, os.fsync

        def note(*args, commit_message, **kwargs):
            pushes.append((commit_message, latest_checkpoint(tmp_path)))
            return upload(*args, **kwargs)

        def hold(*_):
            os.fsync = lambda descriptor: (later.wait(30), fsync(descriptor))

        huggingface_hub.HfApi.upload_folder = note
        if hasattr(transformers.trainer, "upload_folder"):
            transformers.trainer.upload_folder = note
        gate = [on("on_step_end", hold, step=2), on("on_step_end", lambda *_: later.set(), step=4)]
        train("single", base, tmp_path, [SafeAdapterSave(background=True), *gate], push_to_hub=True)
        return pushes

    expected = [(f"Training in progress, step {n}", str(tmp_path / f"checkpoint-{n}")) for n in (2, 4)]
    assert ranks.run(1, job)[0].value == expected


def test_a_base_that_the_run_wrote_is_pushed_and_the_card_names_no_folder(base, tmp_path):
    def adapt(model):
        model.model.norm.weight.data *= 2
        return lora(model)

    def job():
        create_model_card, uploads = Trainer.create_model_card, record_uploads()
        Trainer.create_model_card = create_model_card
        train("single", base, tmp_path, [SafeAdapterSave()], adapt=adapt, push_to_hub=True).push_to_hub()
        return uploads

    uploads = ranks.run(1, job)[0].value
    (own,) = tmp_path.glob("base_model-*")
    assert all({f"{own.name}/model.safetensors", "adapter_model.safetensors"} <= files for files in uploads)
    # The Hub refuses a card whose base_model is not the name of a repository.
    assert own.name not in str(huggingface_hub.ModelCard.load(tmp_path / "README.md").data)
