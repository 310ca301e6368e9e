"""Rebuilding an adapter from wherever its weights still are. Each kind of source has a file of its own."""

from hf_safe_save.recovery.rebuild import repair

__all__ = ["repair"]
