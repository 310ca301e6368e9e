"""Optimizer state by parameter name, which any backend and world size can resume. See docs/resume.md.

`index` and `check` read files only, and import no torch. A save without `portable=True` imports none of it.
"""
