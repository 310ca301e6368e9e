"""A stand-in for the Hub's client, which filters the files with the client's own code."""

import concurrent.futures
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import transformers
from huggingface_hub.utils import filter_repo_objects

from support.training import Trainer


def record_uploads():
    """Call it inside a rank."""
    uploads = []

    def upload_folder(*_, folder_path, allow_patterns=None, ignore_patterns=None, **kwargs):
        files = [p.relative_to(folder_path).as_posix() for p in Path(folder_path).rglob("*") if p.is_file()]
        uploads.append(
            set(filter_repo_objects(files, allow_patterns=allow_patterns, ignore_patterns=ignore_patterns))
        )
        done = concurrent.futures.Future()
        done.set_result(None)
        return done

    for name, mock in (
        ("upload_folder", upload_folder),
        ("create_repo", lambda *_, **k: SimpleNamespace(repo_id="a/b")),
    ):
        setattr(huggingface_hub.HfApi, name, mock)
        if hasattr(transformers.trainer, name):
            setattr(transformers.trainer, name, mock)
    Trainer.create_model_card = lambda *args, **kwargs: None
    return uploads
