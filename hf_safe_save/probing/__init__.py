"""Runs a model on a small fixed input: for the record that training leaves, and for `verify --run`."""
