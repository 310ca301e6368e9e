"""Pure rules, from descriptions of tensors and a config to findings."""
