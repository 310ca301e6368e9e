"""`Checkpointer`, the store's client for a training loop without a Trainer."""
