"""Judging files on disk. It never writes, and imports torch only to compare with a base model."""
