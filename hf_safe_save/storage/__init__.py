"""Atomic files and folders, listing and locks."""
