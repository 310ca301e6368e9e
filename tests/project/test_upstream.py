"""The table of private upstream names: the installed libraries have them, and the package uses no others."""

import ast
import functools
import importlib.metadata
import inspect
import pkgutil
import re
import textwrap
from pathlib import Path

import pytest
from packaging.specifiers import SpecifierSet

import hf_safe_save
from hf_safe_save.upstream import RELIED_ON

pytestmark = pytest.mark.quick

# Not every stack has these.
FRAMEWORKS = ("trl", "llamafactory")
# The standard library's, and ends of names that are compared as text.
NOT_UPSTREAM = {
    "_asdict", "_codecs", "_fields", "_getframe", "_reconstructor", "_replace",
    "_failed", "_replaced", "_mp_rank_00_model_states",
    "_config", "_digest", "_token_id", "_only", "_pattern", "_rslora", "_v3", "_weights", "ds_config",
    "_per_second", "_preparation_time", "_runtime", "_exit", "_ids",
}  # fmt: skip


def is_constant(node):
    return isinstance(node, ast.Constant) and isinstance(node.value, str)


def assigned_in(scope):
    lines = (line for line in scope.body if isinstance(line, (ast.Assign, ast.AnnAssign)))
    names = (node for line in lines for node in ast.walk(line) if isinstance(node, ast.Name))
    return {name.id for name in names if isinstance(name.ctx, ast.Store)}


def defined_in(tree):
    """The names that code defines or sets. Reading a name, or mentioning it, does not count."""
    for node in ast.walk(tree):
        if isinstance(node, (ast.FunctionDef, ast.ClassDef)):
            yield node.name
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            yield node.attr
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith(("setattr", "__setattr__")):
            yield from (argument.value for argument in node.args[:-1] if is_constant(argument))
        if isinstance(node, (ast.Module, ast.ClassDef)):
            yield from assigned_in(node)
        if isinstance(node, ast.Module):
            # As in FLAT_PARAM = "_flat_param".
            values = (line.value for line in node.body if isinstance(line, ast.Assign))
            yield from (value.value for value in values if is_constant(value))


@functools.cache
def set_by(owner):
    try:
        return set(defined_in(ast.parse(textwrap.dedent(inspect.getsource(owner)))))
    except (OSError, TypeError):
        # Not written in Python.
        return set()


def has(owner, name):
    """Attributes of instances are looked for in the source, as most owners cannot be built in one process."""
    if hasattr(owner, name):
        return True
    if inspect.isfunction(owner) and name in inspect.unwrap(owner).__code__.co_varnames:
        return True
    return any(name in set_by(scope) for scope in getattr(owner, "__mro__", [owner]))


@pytest.mark.core
@pytest.mark.rlhf_core
@pytest.mark.parametrize("row", RELIED_ON, ids=lambda row: f"{row.owner}:{row.names.split()[0]}")
def test_the_installed_release_has_the_names(row):
    library = row.owner.partition(".")[0]
    try:
        release = importlib.metadata.version(library)
    except importlib.metadata.PackageNotFoundError:
        assert library in (*FRAMEWORKS, "datasets")
        pytest.skip(f"needs {library}")
    if not SpecifierSet(row.releases).contains(release, prereleases=True):
        pytest.skip(f"needs {library}{row.releases}")
    if library == "llamafactory":
        # It prepares the process for LLaMA-Factory's imports.
        importlib.import_module("support.factory")
    owner = pkgutil.resolve_name(row.owner)
    assert [name for name in row.names.split() if not has(owner, name)] == []


class Base:
    def __init__(self):
        self._inherited = 1


class Owner(Base):
    """It once had `_mentioned`."""

    _declared: int

    def method(self, _argument):
        self._assigned = self._only_read + getattr(self, "_only_asked_for", 0)


def test_a_name_that_nothing_sets_counts_as_gone():
    assert all(has(Owner, name) for name in ("method", "_inherited", "_declared", "_assigned"))
    assert not any(has(Owner, name) for name in ("_mentioned", "_only_read", "_only_asked_for", "_argument"))
    assert has(Owner.method, "_argument")


def words_of(node):
    """The names in an attribute, a keyword, an import, or a string such as `getattr` takes."""
    if isinstance(node, ast.Attribute):
        return [node.attr]
    if isinstance(node, ast.keyword):
        return [node.arg or ""]
    if isinstance(node, ast.alias):
        return node.name.split(".")
    if isinstance(node, ast.ImportFrom):
        return (node.module or "").split(".")
    if is_constant(node) and re.fullmatch(r"[\w.]+", node.value):
        return node.value.split(".")
    return []


def introduced_by(kind):
    """What a class defines or sets on `self`, less the methods that it extends."""
    attributes = [node for node in ast.walk(kind) if isinstance(node, ast.Attribute)]
    own = assigned_in(kind) | {line.name for line in kind.body if isinstance(line, ast.FunctionDef)}
    own |= {a.attr for a in attributes if ast.unparse(a.value) == "self" and isinstance(a.ctx, ast.Store)}
    return own - {a.attr for a in attributes if ast.unparse(a.value).startswith("super(")}


def foreign_private_names(texts):
    """The private names that these modules use, less those that their own classes introduce."""
    nodes = [node for text in texts for node in ast.walk(ast.parse(text))]
    words = {word for node in nodes for word in words_of(node) if "safe_save" not in word}
    private = {word for word in words if re.fullmatch(r"(_|ds_)[a-z]\w*", word)}
    return private.difference(*(introduced_by(node) for node in nodes if isinstance(node, ast.ClassDef)))


def sources():
    root = Path(hf_safe_save.__file__).parent
    return [path.read_text() for path in root.rglob("*.py") if path != root / "upstream.py"]


def test_the_table_has_every_private_name_that_the_package_uses():
    known = NOT_UPSTREAM.union(*(row.names.split() + row.owner.split(".") for row in RELIED_ON))
    unlisted = sorted(foreign_private_names(sources()) - known)
    assert not unlisted, f"Add these to hf_safe_save/upstream.py: {unlisted}"


def test_the_table_has_no_name_that_the_package_has_stopped_using():
    used = set(re.findall(r"\w+", "\n".join(sources())))
    unused = [name for row in RELIED_ON for name in row.names.split() if name not in used]
    assert not unused, f"Take these out of hf_safe_save/upstream.py: {unused}"


def test_the_scan_sees_each_way_to_use_a_private_name():
    source = """
        from torch._imported import thing

        class Ours:
            _declared: int

            def _overridden(self, model):
                self._set = model._read + getattr(model, "_asked_for") + model.ds_numel
                model._written = call(_keyword=self._declared, other=self._method(self._inherited))
                super()._overridden()

            def _method(self): ...
    """
    assert foreign_private_names([textwrap.dedent(source)]) == {
        "_imported", "_overridden", "_read", "_asked_for", "ds_numel", "_written", "_keyword", "_inherited",
    }  # fmt: skip
