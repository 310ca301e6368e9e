"""The position in the training data, as a part of a checkpoint. Start in `feed.py`."""
