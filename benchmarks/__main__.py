"""`python -m benchmarks [PART ...]` makes the figures and chart of docs/reference/performance.md."""

import argparse
import importlib
import itertools
import os
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT / "tests"))
# It sets the libraries up for CPU ranks, which must happen before they are imported.
importlib.import_module("conftest")

from benchmarks import base, divergence, exporting, listing, merging, mirror, pauses, rescue, resuming  # noqa: E402
from benchmarks.saving import SCALED, STANDARD, measure  # noqa: E402

SETUPS = {
    "single": "One process",
    "ddp": "DDP, 2 ranks",
    "zero3": "ZeRO-3, 2 ranks",
    "fsdp2": "FSDP2, 2 ranks",
}
FULL = {"single": "one process", "zero3": "ZeRO-3", "fsdp2": "FSDP2"}


def table(header, rows):
    print()
    for row in (header, ["---"] * len(header)):
        print("| " + " | ".join(row) + " |")
    for row in rows:
        print("| " + " | ".join(row) + " |", flush=True)


def ms(seconds):
    return f"{seconds * 1000:,.0f} ms"


def times(ratio):
    return f"{ratio:.2f}x"


def memory(results):
    writer, *others = results
    return [times(writer["peak"] / writer["size"]), f"{others[0]['peak'] / 1e6:.0f} MB" if others else "-"]


def standard():
    results = {backend: measure(backend, STANDARD) for backend in SETUPS}
    first = {SETUPS[backend]: ranks[0] for backend, ranks in results.items()}
    table(
        [
            "`save_model`",
            "Ours",
            "Stock",
            "Stock + fsync",
            "Floor",
            "To stock",
            "To stock + fsync",
            "To floor",
        ],
        (
            [name, *(ms(r[k]) for k in ("ours", "stock", "stock synced", "floor"))]
            + [times(r["ours"] / r[k]) for k in ("stock", "stock synced", "floor")]
            for name, r in first.items()
        ),
    )
    table(
        ["Peak extra memory", "Writer, to the adapter", "Other rank"],
        ([SETUPS[b], *memory(r)] for b, r in results.items()),
    )
    chart(first)


def pause_table():
    def row(label, backend, work):
        stock, default, staged = (pauses.measure(backend, work, mode) for mode in pauses.MODES)
        return [
            label,
            ms(stock["pause"]),
            *(f"{ms(r['pause'])}, {times(r['pause'] / stock['pause'])}" for r in (default, staged)),
            *(ms(staged[kind]) if kind in staged else "" for kind in ("copy", "thread", "process")),
            ", ".join(f"{r['run']:.1f} s" for r in (stock, default, staged)),
            ", ".join(f"{r['memory'] / 1e6:.0f} MB" for r in (stock, default, staged)),
        ]

    cases = [(label, backend, pauses.STANDARD) for backend, label in SETUPS.items()]
    cases += [
        ("FSDP2, sharded files", "fsdp2", pauses.SHARDED),
        ("One process, ten times the bytes", "single", pauses.LARGE),
        *((f"Full model, {name}", backend, pauses.FULL) for backend, name in FULL.items()),
    ]
    header = [
        "Pause",
        "Stock",
        "Default",
        "Background",
        "The copy",
        "`async_save`, thread",
        "`async_save`, process",
    ]
    header += ["Whole run", "Memory"]
    table(
        header, (row(*case) for case in cases if case[0] in os.environ.get("BENCH_ROWS", case[0]).split(";"))
    )


def slow_disk():
    def row(backend):
        runs = itertools.product(pauses.MODES[1:], (0, 0.5))
        return [SETUPS[backend], *(ms(pauses.measure(backend, pauses.TINY, *run)["pause"]) for run in runs)]

    table(
        ["Pause, tiny model", "Default", "0.5 s per fsync", "Background", "0.5 s per fsync"], map(row, SETUPS)
    )


def mirror_pauses():
    def row(background):
        without, with_it = mirror.pauses(background)
        return [f"`background={background}`", ms(without), ms(with_it), times(with_it / without)]

    table(["Pause, one process", "No mirror", "Mirror", "Ratio"], map(row, (False, True)))


def mirror_uploads():
    def row(store, megabytes):
        results = mirror.upload(store, megabytes)
        cells = (results.get(name) for name in ("mirror", "put", "put + fsync"))
        return [
            f"{store}, {megabytes} MB",
            *(f"{ms(c[0])}, {c[1] / 1e6:.0f} MB" if c else "-" for c in cells),
        ]

    cases = itertools.product(["file", "s3"] if mirror.HAS_S3 else ["file"], (240, 960))
    table(["Upload: time, memory", "Mirror", "`put`", "`put` + fsync"], itertools.starmap(row, cases))


def scaling():
    def row(work):
        results = measure("zero3", work, stock=False)
        r = results[0]
        return [work.label, f"{r['size'] / 1e6:,.0f} MB", ms(r["ours"]), ms(r["floor"]), *memory(results)]

    table(
        ["ZeRO-3, 2 ranks", "Adapter", "Ours", "Floor", "Writer's memory", "Other rank's"],
        map(row, [STANDARD, *SCALED]),
    )


def base_check():
    results = {label: base.measure(sizes) for label, sizes in base.BASES.items()}
    table(
        [
            "At the start",
            "On disk",
            "Loading",
            "The base's check",
            "To loading",
            "With the config's",
            "Memory",
        ],
        (
            [label, f"{r['size'] / 1e6:,.0f} MB", ms(r["loading"]), ms(r["start"])]
            + [times(seconds / r["loading"]) for seconds in (r["start"], r["start"] + r["config"])]
            + [f"{r['peak'] / 1e6:.0f} MB"]
            for label, r in results.items()
        ),
    )
    table(
        ["At each save", "`save_adapter`", "Of that, the checks", "Share"],
        (
            [label, ms(r["save"]), f"{r['watch'] * 1000:.1f} ms", f"{r['watch'] / r['save']:.1%}"]
            for label, r in results.items()
        ),
    )


def portable():
    def row(backend):
        both = [pauses.measure(backend, pauses.STANDARD, mode)["pause"] for mode in ("default", "portable")]
        return [SETUPS[backend], *map(ms, both), times(both[1] / both[0])]

    table(["Checkpoint pause", "Plain", "`portable=True`", "Ratio"], map(row, ["single", "zero3"]))


def chart(results):
    import matplotlib

    matplotlib.use("svg")
    from matplotlib import pyplot

    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "chart"})
    figure, axes = pyplot.subplots(figsize=(7, 3.6), layout="constrained")
    bars = [
        ("stock synced", "stock, then fsync", "#9aa0a6"),
        ("ours", "SafeAdapterSave", "#1a73e8"),
        ("floor", "bare write and fsync", "#34a853"),
    ]
    for index, (key, label, colour) in enumerate(bars):
        places = [row + (index - 1) * 0.27 for row in range(len(results))]
        drawn = axes.barh(places, [r[key] * 1000 for r in results.values()], 0.25, label=label, color=colour)
        axes.bar_label(drawn, fmt="%.0f", padding=3, fontsize=8)
    axes.set_yticks(range(len(results)), list(results))
    axes.invert_yaxis()
    axes.set_xlabel("trainer.save_model() of a 78 MB adapter, in ms")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(ROOT / "docs/reference/performance.svg", metadata={"Date": None, "Creator": None})


PARTS = {
    "standard": standard,
    "pauses": pause_table,
    "slow-disk": slow_disk,
    "mirror-pauses": mirror_pauses,
    "mirror-uploads": mirror_uploads,
    "base": base_check,
    "scaling": scaling,
    "portable": portable,
    "rescue": rescue.main,
    "resuming": resuming.main,
    "list": listing.main,
    "divergence": divergence.main,
    "merge": merging.main,
    "export": exporting.main,
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("parts", nargs="*", help=f"of {', '.join(PARTS)}; all by default")
for part in parser.parse_args().parts or PARTS:
    if part not in PARTS:
        parser.error(f"there is no part {part!r}")
    PARTS[part]()
