"""What passes between ranks, and between a device and the host. Nothing here knows of a model."""
