"""The `hf-safe-save` command: arguments and rendering."""

from hf_safe_save.cli.commands import main

__all__ = ["main"]
