"""Count the kernel launches and the calls of cuBLAS in each workload's step on CUDA, with tiles and without.

It needs no GPU: where CuPy isn't installed, the tests' stand-in takes its place.
"""

import sys
from importlib import import_module
from pathlib import Path

from gpu import DeviceTrial
from measuring import parse_arguments, save, workload_parser


def main() -> None:
    args = parse_arguments(workload_parser(__doc__, source="gpu"))
    sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests" / "cuda"))
    if reason := import_module("fake_cupy").install():
        sys.exit(reason)
    print(f"{'workload':10} {'tiles':>8} {'no tiles':>9}")
    results = {}
    for name in args.workloads:
        counts = results[name] = {x: DeviceTrial(name, 1, x).launches() for x in ("sj-whole", "sj-untiled")}
        print(f"{name:10} {counts['sj-whole']:8} {counts['sj-untiled']:9}", flush=True)
    save(results, args.json)


if __name__ == "__main__":
    main()
