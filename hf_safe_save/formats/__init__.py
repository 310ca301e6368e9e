"""Stored formats. Nothing here imports torch."""
