"""For LLaMA-Factory: the command that starts it with the callback, and the guard of its trainers."""

from hf_safe_save.integrations.llamafactory.command import main

__all__ = ["main"]
