"""The thread that finishes checkpoints behind training."""

import threading


def join_writer():
    """Waits for the checkpoint that is being finished, if there is one."""
    for thread in threading.enumerate():
        if thread.name == "hf_safe_save checkpoint":
            thread.join()
