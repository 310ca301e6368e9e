"""A folder for PYTHONPATH. Any other module in it would hide one of the same name from the command."""
