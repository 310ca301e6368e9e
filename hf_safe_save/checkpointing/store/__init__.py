"""A run's checkpoints as folders: seals, retention, the mirror and resuming. Start in `store.py`.

Nothing here knows an adapter or a Trainer. What a checkpoint holds is a list of parts (`part.py`).
"""
