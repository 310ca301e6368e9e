"""Support for frameworks built on the Trainer. None of them is a dependency."""
