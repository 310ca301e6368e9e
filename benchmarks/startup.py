"""What `hf-safe-save run` adds to the start of a Python process that never imports the Trainer."""

import statistics
import subprocess
import sys
import time

ROUNDS = 50
SHOW_ENVIRONMENT = "import os; print(os.environ['PYTHONPATH'])"


def main():
    run = [sys.executable, "-m", "hf_safe_save", "run", "--"]
    path = subprocess.run(
        [*run, sys.executable, "-c", SHOW_ENVIRONMENT], capture_output=True, text=True
    ).stdout
    python = [sys.executable, "-c", "pass"]
    lines = {
        "alone": ["env", *python],
        "inside the command": ["env", f"PYTHONPATH={path.strip()}", *python],
        "with the command's own start": ["env", *run, *python],
    }
    seconds = {name: [] for name in lines}
    for _ in range(ROUNDS):
        for name, line in lines.items():
            began = time.perf_counter()
            subprocess.run(line, check=True, capture_output=True)
            seconds[name].append(time.perf_counter() - began)
    for name, times in seconds.items():
        print(f"{name:30} {1000 * statistics.median(times):6.1f} ms")


if __name__ == "__main__":
    main()
