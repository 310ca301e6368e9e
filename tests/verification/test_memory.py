"""The costliest input of each kind fits in 1 GB: in a process that may not have more, it gets its verdict."""

import json
import os
import struct
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from hf_safe_save.formats import bounded_json, inert_pickle, tensors, trainer_state
from support import damage
from support.damage import CONFIG, PICKLED, WEIGHTS

VALUES, OPERATIONS = bounded_json.MAX_VALUES - 1000, inert_pickle.MAX_OPERATIONS - 1000
WIDE = "\N{GRINNING FACE}"
# Peak resident memory would count the parent's, from before the fork.
CHILD = """
import resource, sys
resource.setrlimit(resource.RLIMIT_DATA, (10**9, 10**9))
from hf_safe_save.cli import main
code = main(sys.argv[1:])
print(*(line for line in open("/proc/self/status") if line.startswith("VmHWM")), file=sys.stderr)
sys.exit(code)
"""


def header(make):
    def write(folder):
        text = make().encode()
        (folder / WEIGHTS).write_bytes(struct.pack("<Q", len(text)) + text)

    return write


def file(name, make):
    return lambda folder: (folder / name).write_text(make(), encoding="utf-8")


def archive(make, members=0):
    def write(folder):
        (folder / WEIGHTS).unlink()
        with zipfile.ZipFile(folder / PICKLED, "w") as output:
            output.writestr("archive/data.pkl", b"\x80\x02" + make() + b".")
            for number in range(members):
                output.writestr(f"a/{number}", b"")

    return write


def listed(item, count):
    return "[" + ",".join([item] * count) + "]"


def many_tensors(count, length):
    entry = {"dtype": "F32", "shape": [0], "data_offsets": [0, 0]}
    stem = "module.base_model.model." + "x." * (length // 2 - 28)
    return json.dumps(
        {f"{stem}layers.{n}.q.lora_A.weight": entry for n in range(count)}, separators=(",", ":")
    )


def long_text(size):
    text = (WIDE + "a" * size).encode()
    return b"X" + struct.pack("<I", len(text)) + text


def config(**fields):
    return lambda folder: damage.edit_config(folder, **fields)


def state(log):
    return file("trainer_state.json", lambda: f'{{"global_step": 2, "log_history": {log()}}}')


NESTED = '{"a":' * 20 + "1" + "}" * 20
ENTRY = json.dumps({"step": 2, "learning_rate": 0.1, "grad_norm": 1.5, "loss": 2.5, "epoch": 0.5}, indent=6)
PAST_A_LIMIT = {
    "header of empty lists": header(lambda: f'{{"a":{listed("[]", 30_000_000)}}}'),
    "header of wide text": header(lambda: f'{{"__metadata__":{{"a":"{WIDE}{"a" * 99_000_000}"}}}}'),
    "record of empty lists": header(
        lambda: f'{{"__metadata__":{{"hf_safe_save":"{listed("[]", 30_000_000)}"}}}}'
    ),
    "one long name": header(lambda: many_tensors(1, 99_000_000)),
    "too many tensors": header(lambda: many_tensors(tensors.MAX_TENSORS + 1, 60)),
    "config of empty lists": file(CONFIG, lambda: f'{{"a":{listed("[]", 5_000_000)}}}'),
    "config with a pattern that unrolls": config(target_modules="((a{1000}){1000}){1000}"),
    "pickle of empty dicts": archive(lambda: b"}" * 19_000_000),
    "archive of empty members": archive(lambda: b"}", members=1_000_000),
}
WITHIN_THE_LIMITS = {
    "header of nested objects": header(
        lambda: f'{{"a":{listed(NESTED, VALUES // 41)},"b":"{"a" * 85_000_000}"}}'
    ),
    "most tensors": header(
        lambda: many_tensors(tensors.MAX_TENSORS, tensors.MAX_ALL_NAMES // tensors.MAX_TENSORS - 4)
    ),
    "config of nested objects": file(CONFIG, lambda: f'{{"a":{listed(NESTED, VALUES // 41)}}}'),
    "config of one open string": file(CONFIG, lambda: '{"a":"' + "a" * 15_000_000),
    "tokenizer of empty lists": file("tokenizer_config.json", lambda: listed("[]", 5_000_000)),
    "seal of nested objects": file("safe_save.json", lambda: listed(NESTED, VALUES // 41)),
    "pickle of dicts and text": archive(lambda: long_text(34_000_000) + b"(" + b"}" * OPERATIONS + b"l"),
    "pickle of tuples": archive(
        lambda: long_text(34_000_000) + b"(" + (b"N" + b"\x85" * 49) * (OPERATIONS // 50) + b"l"
    ),
    "pickle of memos": archive(lambda: long_text(34_000_000) + b"\x94" * OPERATIONS),
    "archive of many members": archive(lambda: b"}", members=700_000),
    "state of a long run": state(lambda: listed(ENTRY, 3_000_000)),
    "state of empty lists": state(lambda: listed("[]", trainer_state.MAX_LISTS - 1)),
    "state of nested objects": state(lambda: listed(listed(NESTED, 64_000), 3)),
}
CASES = [
    pytest.param(name, marks=() if name == "header of empty lists" else pytest.mark.exhaustive)
    for name in {**PAST_A_LIMIT, **WITHIN_THE_LIMITS}
]


@pytest.mark.parametrize("name", CASES)
def test_fits_in_1_gb(adapter, tmp_path, name):
    folder = adapter.rename(tmp_path / "checkpoint-2")
    (PAST_A_LIMIT.get(name) or WITHIN_THE_LIMITS[name])(folder)
    environment = {**os.environ, "PYTHONPATH": str(Path(bounded_json.__file__).parents[2])}
    for words in (["verify", folder], ["repair", folder, "-o", tmp_path / "out"]):
        line = [sys.executable, "-c", CHILD, *map(str, words)]
        done = subprocess.run(line, capture_output=True, text=True, env=environment)
        told = (done.stdout + done.stderr)[-2000:]
        print(words[0], done.returncode, done.stderr[-30:].strip())
        assert "Traceback" not in done.stderr, told
        assert "not enough memory" not in done.stdout + done.stderr
        if name in PAST_A_LIMIT:
            assert done.returncode == 2, told
            assert "[over-limit]" in done.stdout + done.stderr, told
        else:
            assert "[over-limit]" not in done.stdout, told
    for path in folder.iterdir():
        path.unlink()
