"""The `forces` step with a new edge count at each call, beside the same step at a fixed count.

The counts are spread evenly around the fixed one, and rounds of the two take turns.
"""

import argparse
import statistics
import time
from typing import Any

import numpy as np
from contestants import CONTESTANTS
from workloads import WORKLOADS, atoms

COUNTS = 200


def seconds_per_step(step: Any, params: list[Any], batches: list[list[Any]]) -> float:
    start = time.perf_counter()
    for batch in batches:
        step(params, batch)
    return (time.perf_counter() - start) / len(batches)


def measure(contestant: str, edges: int, rounds: int) -> dict[str, float]:
    workload, rng = WORKLOADS["forces"], np.random.default_rng(0)
    (fixed, convert, _), (changing, _, _) = (CONTESTANTS[contestant](workload) for _ in range(2))
    params = [convert(x.astype(workload.dtype)) for x in workload.params(rng)]
    positions, first, second, *others = (x.astype(workload.dtype) if x.dtype.kind == "f" else x for x in atoms(rng))

    def batch(count: int) -> list[Any]:
        return [convert(x) for x in (positions, first[:count], second[:count], *others)]

    same = [batch(edges) for _ in range(COUNTS)]
    different = [batch(edges + offset) for offset in rng.permutation(COUNTS) - COUNTS // 2]
    times = [
        [seconds_per_step(fixed, params, same), seconds_per_step(changing, params, different)]
        for _ in range(rounds + 1)
    ]
    fixed_ms, changing_ms = (1e3 * statistics.median(column) for column in zip(*times[1:]))
    return {"fixed_ms": fixed_ms, "changing_ms": changing_ms, "ratio": changing_ms / fixed_ms}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--edges", nargs="+", type=int, default=[8000, 800])
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    for edges in args.edges:
        for contestant in ("sj-whole", "sj-staged"):
            row = measure(contestant, edges, args.rounds)
            print(f"{contestant:10} {edges:6} edges:", *(f"{name} {value:.3f}" for name, value in row.items()))


if __name__ == "__main__":
    main()
