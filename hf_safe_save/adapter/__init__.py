"""What a live adapter needs besides its own tensors: its base model, and a config that rebuilds it."""
