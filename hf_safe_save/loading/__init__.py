"""From a saved folder back to a model: `adapters` opens the folder, and `load` builds the model."""
