"""Taking adapters from a live model, however it is sharded. Nothing here knows the Trainer."""
