"""Rebuilding an adapter from wherever its weights still are.

repair.py runs a search (search.py) for each adapter, and writes the results. A search opens each source
(sources.py, zero.py, fsdp.py), takes the adapter out of it (extraction.py), and holds that against what the
damaged file still tells (salvage.py).
"""
