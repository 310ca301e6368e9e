"""Files and their formats. Nothing here imports torch."""
