"""From a trained adapter to a served one. Start in export.py, or in proving.py for `verify --url`."""
