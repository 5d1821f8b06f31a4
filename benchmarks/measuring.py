"""What the benchmarks share: a contestant's inputs and clock, a process of its own, and the command line."""

import argparse
import importlib
import json
import multiprocessing
import os
import resource
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from contestants import CONTESTANTS, GPU_CONTESTANTS
from workloads import Arrays, Workload

TOLERANCE = {"float32": 1e-3, "float64": 1e-9}
BATCHES = 3
ROUND_SECONDS = 0.25
KEEP_PAGES = "glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold=17179869184:glibc.malloc.arena_max=1"
SPAWN = multiprocessing.get_context("spawn")


class Trial:
    """One contestant's step on one workload, with inputs that are the same for every contestant."""

    def __init__(self, workload: Workload, contestant: str) -> None:
        self.tolerance = TOLERANCE[workload.dtype]
        self.step, convert, arrange = (CONTESTANTS | GPU_CONTESTANTS)[contestant](workload)

        def prepare(arrays: Arrays) -> list[Any]:
            return [convert(a.astype(workload.dtype) if a.dtype.kind == "f" else a) for a in arrays]

        rng = np.random.default_rng(0)
        self.params = prepare(workload.params(rng))
        self.batches = [arrange(prepare(workload.batch(rng))) for _ in range(BATCHES)]

    def call_seconds(self, index: int = 0) -> float:
        start = time.perf_counter()
        self.step(self.params, self.batches[index % BATCHES])
        return time.perf_counter() - start

    def round_seconds(self) -> float:
        """The median call of one round."""
        times, deadline = [], time.perf_counter() + ROUND_SECONDS
        while len(times) < BATCHES or time.perf_counter() < deadline:
            times.append(self.call_seconds(len(times)))
        return statistics.median(times)

    def values(self) -> tuple[float, np.ndarray]:
        """The loss and all the gradients, on a batch that the first call did not see."""
        loss, gradients = self.step(self.params, self.batches[1])
        parts = [np.zeros(p.shape) if g is None else np.asarray(g) for p, g in zip(self.params, gradients)]
        return float(loss), np.concatenate([part.ravel() for part in parts])

    def last_figures(self) -> dict[str, float]:
        """What is measured once the timing is over."""
        return {"peak_mb": peak_mb()}


def peak_mb() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def set_environment(contestant: str, cache: str) -> None:
    """For the next process. The peers get an allocator that keeps its pages, which spares them page faults."""
    os.environ["GLIBC_TUNABLES"] = "" if contestant.startswith("sj-") else KEEP_PAGES
    os.environ["STAGEJIT_CACHE_DIR"] = cache


def in_new_process(measure: Callable[..., Any], *args: Any) -> Any:
    with ProcessPoolExecutor(1, SPAWN) as pool:
        return pool.submit(measure, *args).result()


def load_workload(source: str, name: str) -> Workload:
    return importlib.import_module(source).WORKLOADS[name]


def workload_parser(description: str | None, source: str = "workloads") -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--source", default=source, help="module that defines WORKLOADS (default: %(default)s)")
    parser.add_argument("--workloads", nargs="+", help="default: all of them")
    parser.add_argument("--json", type=Path, help="file for the figures")
    return parser


def parse_arguments(parser: argparse.ArgumentParser) -> argparse.Namespace:
    """Checks the names and the output folder now, since a run takes minutes."""
    args = parser.parse_args()
    known = list(importlib.import_module(args.source).WORKLOADS)
    args.workloads = args.workloads or known
    if unknown := [name for name in args.workloads if name not in known]:
        parser.error(f"{args.source} has no workload {unknown[0]}; it has {', '.join(known)}")
    if args.json:
        args.json.parent.mkdir(parents=True, exist_ok=True)
    return args


def save(results: dict[str, Any], path: Path | None) -> None:
    if path:
        path.write_text(json.dumps(results, indent=1) + "\n")
