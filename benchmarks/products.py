"""The rate of one compiled matrix product beside that of NumPy's BLAS, which picks its own kernel and threads."""

import argparse
import time
from collections.abc import Callable
from functools import partial

import numpy as np

import stagejit as sj

SHAPES = [*((size, size, size) for size in (128, 256, 512, 1024, 2048)), (128, 784, 512)]  # rows, inner, columns
_ROUND_SECONDS = 0.15
_PAUSE_SECONDS = 0.2  # each library's idle threads spin for a while, and would slow the other's


def round_seconds(multiply: Callable[[], object]) -> float:
    """The median time of the calls in one round."""
    time.sleep(_PAUSE_SECONDS)
    marks = [time.perf_counter()]
    while len(marks) < 4 or marks[-1] - marks[0] < _ROUND_SECONDS:
        multiply()
        marks.append(time.perf_counter())
    return float(np.median(np.diff(marks)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds, rng = parser.parse_args().rounds, np.random.default_rng(0)
    print(f"{'dtype':8} {'shape':>16} {'GFLOP/s':>8} {'BLAS':>6} {'ratio':>6}")
    for dtype in ("float32", "float64"):
        for rows, inner, columns in SHAPES:
            a, b = (rng.normal(size=shape).astype(dtype) for shape in ((rows, inner), (inner, columns)))
            ours = partial(sj.compile(lambda a, b: a @ b), sj.tensor(a), sj.tensor(b))
            theirs = partial(np.matmul, a, b, out=np.empty((rows, columns), dtype))
            np.testing.assert_allclose(ours().numpy(), theirs(), atol=10 * inner * np.finfo(dtype).eps)
            best = np.min([[round_seconds(ours), round_seconds(theirs)] for _ in range(rounds)], axis=0)
            rate, blas = 2e-9 * rows * inner * columns / best
            print(f"{dtype:8} {f'{rows}x{inner}x{columns}':>16} {rate:8.1f} {blas:6.1f} {rate / blas:6.2f}", flush=True)


if __name__ == "__main__":
    main()
