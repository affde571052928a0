"""Turns the lines that `benchmarks.grid` prints into Markdown tables and a plot."""

import argparse
import json
import statistics
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from benchmarks.grid import FIRST_EPOCH
from benchmarks.harness.contenders import LIMIT
from benchmarks.harness.race import LOOKUP

Row = dict[str, Any]
PEERS = ("fbgemm", "torch", "sparse-jax")
COLUMNS: dict[str, tuple[tuple[str, ...], tuple[str, ...]]] = {
    "Lookup: fastest peer": ((LOOKUP,), PEERS),
    "Lookup: FBGEMM": ((LOOKUP,), ("fbgemm",)),
    "Lookup: limit": ((LOOKUP,), (LIMIT,)),
    "SGD: FBGEMM": (("sgd",), ("fbgemm",)),
    "Adagrad: FBGEMM": (("rowwise_adagrad",), ("fbgemm",)),
    "Steps: sparse JAX": (("sgd", "rowwise_adagrad", "adam"), ("sparse-jax",)),
    "Steps: limit": (("sgd", "rowwise_adagrad", "adam"), (LIMIT,)),
}
"""Each column's operations, and the contenders of which the fastest is compared."""


def ratios(rows: Sequence[Row], column: str) -> Iterator[tuple[Row, float]]:
    """How many times as fast jembed is."""
    operations, others = COLUMNS[column]
    for row in rows:
        times = [row["ms"][name] for name in others if name in row["ms"]]
        if row["operation"] in operations and times:
            yield row, min(times) / row["ms"]["jembed"]


def _is_one_table(row: Row) -> bool:
    return "float" in row["tables"]


def subsets(rows: Sequence[Row]) -> dict[str, list[Row]]:
    def of_one_table(key: str, test: Callable[[str], bool]) -> list[Row]:
        return [row for row in rows if _is_one_table(row) and test(row[key])]

    def holding(key: str, text: str) -> list[Row]:
        return of_one_table(key, lambda value: text in f" {value} ")

    named = {"**all**": list(rows)}
    named |= {f"batch of {n:,}": holding("stream", f" {n} ×") for n in (4096, 128)}
    named |= {f"bags of {n}": holding("stream", f"× {n},") for n in (1, 20, 100, "skewed")}
    named |= {f"{ids} ids": holding("stream", ids) for ids in ("uniform", "zipf")}
    named |= {f"width {n}": holding("tables", f" {n} ") for n in (16, 64, 100, 128)}
    named |= {dtype: holding("tables", dtype) for dtype in ("float32", "float16")}
    for row in rows:
        if not _is_one_table(row):
            named.setdefault(row["tables"], []).append(row)
    return {name: own for name, own in named.items() if own}


def print_table(rows: Sequence[Row]) -> None:
    print("| |", " | ".join(COLUMNS), "|\n|" + " --- |" * (1 + len(COLUMNS)))
    for name, own in subsets(rows).items():
        columns = [[ratio for _, ratio in ratios(own, column)] for column in COLUMNS]
        cells = (f"{statistics.geometric_mean(each):.2f}" if each else "" for each in columns)
        print(f"| {name} |", " | ".join(cells), "|")
    for column in ("Lookup: fastest peer", "SGD: FBGEMM", "Adagrad: FBGEMM"):
        found = sorted(ratios(rows, column), key=lambda pair: pair[1])
        losses = [f"{r['tables']}, {r['stream']}: {ratio:.2f}" for r, ratio in found if ratio < 1]
        print(f"\n{column} is faster in {len(losses)} of {len(found)} rows.", *losses, sep="\n- ")


def print_first_epoch(row: Row) -> None:
    print("\n| First epoch | Step | Of resident speed |\n| --- | --- | --- |")
    for name, ms in row["ms"].items():
        print(f"| {name} | {ms:.1f} ms | {row['ms']['resident'] / ms:.0%} |")


def plot(by_hardware: dict[str, list[Row]], path: Path) -> None:
    from matplotlib import pyplot, ticker

    panels = {
        "Lookup, against the fastest peer": ["Lookup: fastest peer"],
        "Step, against FBGEMM": ["SGD: FBGEMM", "Adagrad: FBGEMM"],
    }
    figure, all_axes = pyplot.subplots(1, 2, figsize=(9, 3.4), sharey=True, layout="constrained")
    for axes, (title, columns) in zip(all_axes, panels.items(), strict=True):
        for hardware, rows in by_hardware.items():
            pairs = [pair for column in columns for pair in ratios(rows, column)]
            times, speeds = zip(
                *((row["ms"]["jembed"], ratio) for row, ratio in pairs), strict=True
            )
            axes.scatter(times, speeds, s=9, alpha=0.6, label=hardware)
        axes.axhline(1, color="black", linewidth=0.8)
        axes.set(title=title, xscale="log", yscale="log", xlabel="jembed's time, in ms")
        axes.set_yticks([0.25, 0.5, 1, 2, 4, 8, 16])
        axes.yaxis.set_minor_locator(ticker.NullLocator())
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_formatter(ticker.FormatStrFormatter("%g"))
    all_axes[0].set_ylabel("times as fast")
    all_axes[0].legend()
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.report", description=__doc__)
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--plot", type=Path, help="an image to write; needs matplotlib")
    options = parser.parse_args()
    by_hardware: dict[str, list[Row]] = {}
    for file in options.files:
        for row in map(json.loads, file.read_text().splitlines()):
            by_hardware.setdefault(row["hardware"], []).append(row)
    for hardware, rows in by_hardware.items():
        print(f"\n## {hardware}\n")
        print_table([row for row in rows if row["operation"] != FIRST_EPOCH])
        for row in rows:
            if row["operation"] == FIRST_EPOCH:
                print_first_epoch(row)
    if options.plot:
        plot(by_hardware, options.plot)


if __name__ == "__main__":
    main()
