"""Judging files on disk. It never writes, and imports torch only to compare with a base model."""

from hf_safe_save.verification.adapter import verify_adapter
from hf_safe_save.verification.tree import verify

__all__ = ["verify", "verify_adapter"]
