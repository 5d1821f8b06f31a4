"""Turn the benchmarks' JSON files into Markdown tables, on standard output, and a chart."""

import argparse
import json
import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from chart import draw
from ratios import COMPARISONS, Race, Rows, figure

TIMES = "\N{MULTIPLICATION SIGN}"
ABSENT = "\N{EN DASH}"


def number(value: float | None, unit: str = "") -> str:
    """Three significant digits, and no exponent."""
    if value is None or not math.isfinite(value):
        return ABSENT
    decimals = max(2 - math.floor(math.log10(abs(value))), 0) if value else 0
    return f"{value:,.{decimals}f}{unit}"


def table(title: str, header: list[str], rows: Iterable[list[str]]) -> str:
    lines = [header, ["---", *["---:"] * (len(header) - 1)], *rows]
    return f"### {title}\n\n" + "\n".join(f"| {' | '.join(line)} |" for line in lines)


def figures_table(title: str, race: Race, key: str, mark_best: bool = False) -> str:
    contestants = sorted(
        {x for rows in race.values() for x in rows if "failed" not in rows[x]},
        key=lambda x: (not x.startswith("sj-"), x),
    )

    def cells(rows: Rows) -> Iterator[str]:
        values = [figure(rows, contestant, key) for contestant in contestants]
        best = min((x for x in values if x is not None), default=None)
        for contestant, value in zip(contestants, values):
            if value is None:
                yield "failed" if contestant in rows else ABSENT
            else:
                yield f"**{number(value)}**" if mark_best and value == best else number(value)

    header = ["Workload", *(f"`{contestant}`" for contestant in contestants)]
    return table(title, header, ([f"`{name}`", *cells(rows)] for name, rows in race.items()))


def ratios_table(race: Race) -> str:
    lines = []
    for comparison in COMPARISONS:
        ratios = [comparison.ratio(rows) for rows in race.values()]
        if any(ratio is not None for ratio in ratios):
            summary = comparison.summary(race) or (None, None)
            lines.append([comparison.title, *(number(x, TIMES) for x in (*summary, *ratios))])
    header = ["Comparison", "Geometric mean", "Worst", *(f"`{name}`" for name in race)]
    return table("Ratios (above 1, stagejit is ahead)", header, lines)


def race_tables(race: Race) -> Iterator[str]:
    yield ratios_table(race)
    yield figures_table("Step, in milliseconds", race, "step_ms", mark_best=True)
    yield figures_table("First call, in seconds", race, "first_call_s")
    yield figures_table("Peak memory of the process, in MB", race, "peak_mb")
    failures = [
        f"- `{contestant}` failed on `{name}`: {' '.join(row['failed'].split())}"
        for name, rows in race.items()
        for contestant, row in rows.items()
        if "failed" in row
    ]
    if failures:
        yield "\n".join(failures)


def first_calls_table(results: dict[str, Any]) -> str:
    def cells(rows: Rows) -> Iterator[str]:
        for label in ("cold", "warm"):
            yield from (number(rows[label]["seconds"]), str(rows[label]["kernels_compiled"]))
        yield number(rows["jax-jit"]["seconds"])
        yield number(rows["jax-jit"]["seconds"] / rows["cold"]["seconds"], TIMES)

    header = ["Workload", "Empty cache, s", "Kernels compiled", "Warm cache, s", "Kernels compiled"]
    header += ["`jax-jit`, s", "`jax-jit` / empty cache"]
    lines = ([f"`{name}`", *cells(rows)] for name, rows in results.items())
    return table("First call of `sj-whole` in a new process", header, lines)


def scaling_table(results: dict[str, Any]) -> str:
    def growth(small: float, large: float) -> str:
        return f"{number(small)} → {number(large)} ({number(large / small if small > 0 else None, TIMES)})"

    columns = {"step_ms": "Step, ms", "compile_s": "Compile, s", "added_mb": "Added MB", "peak_mb": "Peak MB"}
    lines = (
        [f"`{name}`", f"`{contestant}`", *(growth(small[key], large[key]) for key in columns)]
        for name, rows in results.items()
        for contestant, (small, large) in rows.items()
    )
    return table("At ten times the size", ["What grows", "Contestant", *columns.values()], lines)


def floor_table(results: dict[str, Any]) -> str:
    def cells(row: dict[str, float]) -> Iterator[str]:
        yield from map(number, (row["flops"] / 1e6, row["flops_per_s"] / 1e9, row["bytes"] / 1e3))
        yield from map(number, (row["bytes_per_s"] / 1e9, 1e3 * row["floor_ms"], 1e3 * row["step_ms"]))
        yield number(row["step_ms"] / row["floor_ms"], TIMES)

    header = ["Workload", "Products, MFLOP", "Peak, GFLOP/s", "In and out, kB", "Copy, GB/s"]
    header += ["Floor, µs", "`sj-whole`, µs", "Step / floor"]
    return table("Distance from the floor", header, ([f"`{name}`", *cells(row)] for name, row in results.items()))


def read(paths: list[Path]) -> dict[str, Any]:
    return {name: rows for path in paths for name, rows in json.loads(path.read_text()).items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("races", nargs="*", type=Path, help="from run.py; each file gets its own means")
    for option in ("first-calls", "scaling", "floor"):
        script = option.replace("-", "_")
        parser.add_argument(f"--{option}", nargs="+", type=Path, default=[], help=f"from {script}.py")
    parser.add_argument("--chart", type=Path, help="a .png or .svg file for the chart of the races")
    args = parser.parse_args()
    if args.chart and not args.races:
        parser.error("--chart needs a file from run.py")
    parts = []
    for path in args.races:
        parts += [f"## {path.stem}", *race_tables(read([path]))]
    studies = [(args.first_calls, first_calls_table), (args.scaling, scaling_table), (args.floor, floor_table)]
    if tables := [make_table(read(paths)) for paths, make_table in studies if paths]:
        parts += ["## Compilation, scaling and floors", *tables]
    print("\n\n".join(parts))
    if args.chart:
        draw(read(args.races), args.chart)


if __name__ == "__main__":
    main()
