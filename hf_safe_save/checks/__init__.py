"""Pure checks, from descriptions of tensors and a config to findings. They open no file.

subject.py declares what a check is, and rules.py lists the checks.
"""
