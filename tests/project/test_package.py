"""The package as a user installs and imports it."""

import ast
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import hf_safe_save
from support.backends import needs_newest

ROOT = Path(__file__).parents[2]
FIXTURE = ROOT / "tests/fixtures/checkpoint_v1/checkpoint-2"


@pytest.mark.quick
def test_the_public_names():
    names = [
        "Checkpointer",
        "Finding",
        "Report",
        "SafeAdapterSave",
        "SafeSaveError",
        "export",
        "latest_checkpoint",
        "load",
        "merge",
        "repair",
        "save_adapter",
        "verify",
    ]
    assert hf_safe_save.__all__ == names
    assert all(callable(getattr(hf_safe_save, name)) for name in names)


@pytest.mark.quick
def test_our_modules_never_import_deepspeed_at_the_top():
    for path in (ROOT / "hf_safe_save").rglob("*.py"):
        imports = [
            node
            for node in ast.parse(path.read_text()).body
            if isinstance(node, (ast.Import, ast.ImportFrom))
        ]
        assert not [node for node in imports if ast.unparse(node).split()[1].startswith("deepspeed")], path


def trainer_names_in(source):
    """What the code takes from transformers' Trainer and the classes and modules around it."""
    paths = set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            paths |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            paths |= {f"{node.module}.{alias.name}" for alias in node.names}
        elif isinstance(node, ast.Attribute):
            paths.add(ast.unparse(node))
    return {path for path in paths if re.fullmatch(r"transformers\.[\w.]*[Tt]rain(er|ing)[\w.]*", path)}


@pytest.mark.quick
def test_only_the_integrations_import_the_trainer():
    ways = (
        "import transformers.trainer\nfrom transformers import TrainerState\ntransformers.TrainingArguments"
    )
    assert len(trainer_names_in(ways)) == 3
    package = ROOT / "hf_safe_save"
    below = set(package.rglob("*.py")) - set(package.glob("integrations/**/*.py"))
    assert {str(path): found for path in below if (found := trainer_names_in(path.read_text()))} == {}


@needs_newest
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_installs_and_runs_outside_the_checkout(tmp_path, source):
    def call(*command, **options):
        done = subprocess.run(command, capture_output=True, text=True, **options)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    copy, site = tmp_path / "copy", tmp_path / "site"
    shutil.copytree(
        ROOT / "hf_safe_save", copy / "hf_safe_save", ignore=shutil.ignore_patterns("__pycache__")
    )
    for name in ("setup.cfg", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, copy)
    if source == "wheel":
        call(sys.executable, "-m", "build", "--wheel", copy)
        (requirement,) = (copy / "dist").glob("*.whl")
    else:
        for command in ("init", "add .", "-c user.name=test -c user.email=test@example.org commit -m test"):
            call("git", *command.split(), cwd=copy)
        requirement = f"git+{copy.as_uri()}"
    call(sys.executable, "-m", "pip", "install", "--no-deps", "--target", site, requirement)

    outside = {"cwd": tmp_path, "env": {**os.environ, "PYTHONPATH": str(site)}}
    assert (site / "hf_safe_save/py.typed").exists()
    shipped = {path.relative_to(site) for path in site.glob("hf_safe_save/**/*.py")}
    assert shipped == {path.relative_to(copy) for path in copy.glob("hf_safe_save/**/*.py")}
    assert str(site) in call(
        sys.executable, "-c", "import hf_safe_save; print(hf_safe_save.__file__)", **outside
    )
    call(sys.executable, site / "bin/hf-safe-save", "verify", FIXTURE, **outside)
