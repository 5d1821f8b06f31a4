"""Count the kernel launches and the calls of cuBLAS in each workload's step on CUDA, with tiles and without.

It also assembles the tiled kernels for an A100 and an H100, and reports the most shared memory that a block takes and
the bytes of spilled registers. It needs no GPU: where CuPy isn't installed, the tests' stand-in takes its place.
"""

import sys
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

from gpu import DeviceTrial
from measuring import parse_arguments, save, workload_parser

from stagejit.backends.cupy.tiling import Card

CARDS = {"sm_80": Card(108, 163 << 10), "sm_90": Card(132, 227 << 10)}


class Schedule(NamedTuple):
    launches: int
    shared_bytes: int
    kernels: list[Any]


def plan_step(name: str, contestant: str, architecture: str) -> Schedule:
    """What one step would launch. Nothing is compiled or run."""
    kernels: dict[Any, None] = {}

    def note_kernels(needed: Any) -> dict[Any, None]:
        kernels.update(dict.fromkeys(needed))
        return kernels

    with (
        mock.patch("stagejit.backends.cupy.executable.card_of", return_value=CARDS[architecture]),
        mock.patch("stagejit.backends.cupy.plan.load_kernels", note_kernels),
    ):
        plans = DeviceTrial(name, 1, contestant).plans()
    shared_bytes = max(getattr(part, "shared_bytes", 0) for plan in plans for part in plan.parts)
    return Schedule(sum(plan.launch_count for plan in plans), shared_bytes, list(kernels))


def spilled_bytes(schedule: Schedule, architecture: str) -> int:
    from stagejit.backends.cupy.runtime import OPTIONS, module_source

    return import_module("toolchain").spilled_bytes(module_source(schedule.kernels), OPTIONS, architecture)


def main() -> None:
    args = parse_arguments(workload_parser(__doc__, source="gpu"))
    sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests" / "backends" / "cuda"))
    if reason := import_module("fake_cupy").install():
        sys.exit(reason)
    print(f"{'workload':10} {'card':6} {'no tiles':>9} {'tiles':>6} {'shared KiB':>11} {'spilled B':>10}")
    results: dict[str, dict[str, Any]] = {name: {} for name in args.workloads}
    for name, rows in results.items():
        for architecture in CARDS:
            untiled, tiled = (plan_step(name, contestant, architecture) for contestant in ("sj-untiled", "sj-whole"))
            row = rows[architecture] = {
                "untiled_launches": untiled.launches,
                "launches": tiled.launches,
                "shared_kib": tiled.shared_bytes >> 10,
                "spilled_bytes": spilled_bytes(tiled, architecture),
            }
            print("{:10} {:6} {:9} {:6} {:11} {:10}".format(name, architecture, *row.values()), flush=True)
    save(results, args.json)


if __name__ == "__main__":
    main()
