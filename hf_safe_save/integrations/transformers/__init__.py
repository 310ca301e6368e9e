"""The callback and its guard. This is the only part that imports the Trainer."""
