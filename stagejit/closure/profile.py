"""`fn.profile`: the time, arithmetic and memory traffic of each kernel, by stage."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from stagejit.backends import build
from stagejit.backends.interface import KernelCost
from stagejit.ir.graph import with_sizes
from stagejit.ir.sizes import substitute
from stagejit.stages.stage import Stage


class KernelRow(NamedTuple):
    """The totals of all the launches in one stage that have the same name."""

    stage: int
    name: str
    launches: int
    seconds: float
    flops: int
    bytes: int
    is_product: bool


@dataclass(frozen=True)
class Profile:
    """A function such as tanh counts as one FLOP. Bytes are those read and written, in cache or not."""

    kernels: tuple[KernelRow, ...]

    @property
    def seconds(self) -> float:
        return sum(row.seconds for row in self.kernels)

    @property
    def flops(self) -> int:
        return sum(row.flops for row in self.kernels)

    @property
    def bytes(self) -> int:
        return sum(row.bytes for row in self.kernels)

    def __repr__(self) -> str:
        width = max([len(row.name) for row in self.kernels], default=0) + 8
        lines = [f"{'kernel':{width}} {'launches':>8} {'time ms':>9} {'FLOPs':>14} {'bytes':>14} {'GFLOP/s':>8}"]
        for stage in dict.fromkeys(row.stage for row in self.kernels):
            rows = [row for row in self.kernels if row.stage == stage]
            for row in [_total(stage, f"stage {stage}", rows), *(row._replace(name=f"  {row.name}") for row in rows)]:
                figures = f"{row.launches:8} {1e3 * row.seconds:9.3f} {row.flops:14,} {row.bytes:14,}"
                lines.append(f"{row.name:{width}} {figures} {row.flops / (row.seconds or np.inf) / 1e9:8.1f}")
        return "\n".join(lines)


def _total(stage: int, name: str, costs: Sequence[Any]) -> KernelRow:
    launches = sum(getattr(cost, "launches", 1) for cost in costs)
    seconds, flops, moved = (sum(getattr(cost, field) for cost in costs) for field in ("seconds", "flops", "bytes"))
    return KernelRow(stage, name, launches, seconds, flops, moved, costs[0].is_product)


def _rows(stage: int, costs: Sequence[KernelCost]) -> Iterator[KernelRow]:
    by_name: dict[str, list[KernelCost]] = {}
    for cost in costs:
        by_name.setdefault(cost.name, []).append(cost)
    yield from sorted((_total(stage, name, group) for name, group in by_name.items()), key=lambda row: -row.seconds)


def profile_stages(stage: Stage, arrays: Sequence[Any], sizes: tuple[int, ...]) -> Profile:
    """Runs and times each stage in its full variant, with all cotangents present and filled with ones."""
    rows: list[KernelRow] = []
    for each, variant in stage.full_stages():
        executable = build(
            each.options.backend, with_sizes(each.graph, sizes), each.result_count, each.options.optimize
        )
        slots = [*arrays, *executable.run(*arrays)]
        rows += _rows(each.number, executable.profile(*arrays))
        if variant is not None:
            saved = [slots[slot] for slot in each.saved]
            inputs = zip(variant.takes, variant.stage.graph.inputs)
            arrays = [
                saved[at] if at < len(saved) else np.ones(substitute(x.shape, sizes), x.dtype) for at, x in inputs
            ]
    return Profile(tuple(rows))
