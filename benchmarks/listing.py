"""Times `hf-safe-save list` on a long run, whose log grows from each checkpoint to the next."""

import json
import os
import shutil
import tempfile
from pathlib import Path

from benchmarks.rescue import ROOT, measure, medians

CHECKPOINTS, LOGS_EACH = 2000, 2
FIXTURE = ROOT / "tests/fixtures/checkpoint_v2/checkpoint-2"


def make_run(run):
    seal, state = (json.loads((FIXTURE / n).read_text()) for n in ("safe_save.json", "trainer_state.json"))
    before, _, after = json.dumps(state, indent=2).partition("[]")
    entries = []
    for number in range(1, CHECKPOINTS + 1):
        step = number * LOGS_EACH
        for logged in range(step - LOGS_EACH + 1, step + 1):
            entry = {
                "epoch": 0.5,
                "grad_norm": 0.25,
                "learning_rate": 1e-4,
                "loss": 1 / logged,
                "step": logged,
            }
            entries.append(json.dumps(entry, indent=6))
        folder = shutil.copytree(FIXTURE, run / f"checkpoint-{step}")
        text = f"{before}[{', '.join(entries)}]{after}".replace('"global_step": 2', f'"global_step": {step}')
        seal["files"]["trainer_state.json"] = (folder / "trainer_state.json").write_text(text)
        (folder / "safe_save.json").write_text(json.dumps({**seal, "step": step, "sequence": number}))


def main():
    with tempfile.TemporaryDirectory(dir=os.environ.get("BENCH_DIR")) as run:
        make_run(Path(run))
        logs = sum(path.stat().st_size for path in Path(run).glob("*/trainer_state.json")) / 1e6
        seconds, memory = medians([measure("-m", "hf_safe_save", "list", run) for _ in range(5)])
    print(
        f"\nlist of {CHECKPOINTS:,} checkpoints with {logs:.0f} MB of logs: {seconds:.2f} s, {memory:.0f} MB"
    )


if __name__ == "__main__":
    main()
