"""The Hub's cache has only the files that somebody has asked for, and a merged model needs the others too."""

from __future__ import annotations

from pathlib import Path

import huggingface_hub

from hf_safe_save.base.building import reason_of
from hf_safe_save.base.finding import snapshot_of
from hf_safe_save.findings import Code, Finding, note
from hf_safe_save.formats.weights import LARGEST_HEAD_BYTES
from hf_safe_save.merging.companions import TRAINED_BASE_FILES, current_files, modules_in
from hf_safe_save.storage import layout, names


def complete_download(folder: Path, findings: list[Finding]) -> None:
    """If `folder` lies in the Hub's cache, fetches what would come along from a local copy of it."""
    if (snapshot := snapshot_of(folder)) is None or huggingface_hub.constants.HF_HUB_OFFLINE:
        return
    repository, commit, top = snapshot
    prefix = "".join(f"{part}/" for part in folder.relative_to(top).parts)

    def fetch(name: str) -> None:
        if not (folder / name).exists():
            huggingface_hub.hf_hub_download(
                repository, prefix + name, revision=commit, cache_dir=top.parents[2]
            )

    try:
        tree = huggingface_hub.list_repo_tree(repository, recursive=True, revision=commit)
        sizes = {
            f.path.removeprefix(prefix): f.size
            for f in tree
            if hasattr(f, "size") and f.path.startswith(prefix)
        }
        # TRL keeps a value head under the name of a full model's weights.
        heads = (name for name in layout.FULL_MODELS if sizes.get(name, 0) <= LARGEST_HEAD_BYTES)
        # The card has the licence, and the list of modules says which subfolders are needed.
        for name in sizes.keys() & {names.MODEL_CARD, "modules.json", *TRAINED_BASE_FILES, *heads}:
            fetch(name)
        for name in current_files(sizes, modules_in(folder / "modules.json")):
            fetch(name)
    except Exception as error:  # Its errors share no base class.
        message = f"The Hub did not answer, so only the files in its cache came along: {reason_of(error)}"
        findings.append(note(Code.STEP_FAILED, message, file=repository))
