import json
import runpy
import sys
from pathlib import Path

from safetensors.torch import load_file

from support import ranks
from support.backends import needs_newest
from support.portable import TOLERANCE, gap

EXAMPLE = Path(__file__).parents[2] / "examples/portable_resume.py"


@needs_newest
def test_two_zero3_ranks_then_one_process(base, tmp_path):
    def run(world, folder):
        def job():
            sys.argv = [str(word) for word in (EXAMPLE, base, tmp_path / "text.txt", tmp_path / folder)]
            runpy.run_path(str(EXAMPLE))

        return ranks.run(world, job)[0]

    (tmp_path / "text.txt").write_text("\n".join(f"w{i} w{i + 1} w{2 * i}" for i in range(24)))
    run(2, "out")
    seal = json.loads((tmp_path / "out/checkpoint-4/safe_save.json").read_text())
    assert (seal["backend"], seal["world_size"]) == ("zero3", 2)
    assert not (tmp_path / "out/checkpoint-8").exists()
    assert run(1, "out").logged("saved under ZeRO-3 on 2 ranks, and going on in one process") == 1

    # ZeRO-3 may draw other initial weights, so the unbroken run is on its two ranks.
    def unbroken():
        sys.argv = [str(word) for word in (EXAMPLE, base, tmp_path / "text.txt", tmp_path / "whole")]
        source = EXAMPLE.read_text()
        assert ", StopHalfway()]" in source
        exec(source.replace(", StopHalfway()]", "]"), {})

    ranks.run(2, unbroken)
    ours, whole = (
        load_file(tmp_path / f / "final_adapter/adapter_model.safetensors") for f in ("out", "whole")
    )
    assert gap(ours, whole) < TOLERANCE
