"""Time the first call of the k-th derivative of exp(sin(x)), taken by nested `sj.grad` in one compiled function.

Each order runs in a new process with an empty disk cache. The time includes tracing, and the value is checked.
"""

import argparse
import math
import tempfile
import time
from pathlib import Path

import numpy as np
from measuring import in_new_process, save, set_environment

POINTS = np.linspace(-1.0, 1.0, 64)


def exact(order: int, x: np.ndarray) -> np.ndarray:
    """Leibniz's rule on f' = f cos(x) gives each derivative from those before it."""
    found = [np.exp(np.sin(x))]
    for n in range(order):
        found.append(sum(math.comb(n, k) * np.cos(x + k * np.pi / 2) * found[n - k] for k in range(n + 1)))
    return found[-1]


def measure(order: int) -> dict[str, float]:
    import stagejit as sj

    @sj.compile(nderivs=0)
    def derivative(x):
        x = x.detach().requires_grad_()
        y = np.exp(np.sin(x))
        for _ in range(order):
            (y,) = sj.grad(y.sum(), [x], create_graph=True)
        return y.detach()

    x, expected = sj.tensor(POINTS), exact(order, POINTS)
    start = time.perf_counter()
    derivative(x)
    first_call = time.perf_counter() - start
    error = np.linalg.norm(derivative(x).numpy() - expected) / np.linalg.norm(expected)
    if not (derivative.hits and error < 1e-9):
        raise AssertionError(f"order {order} had {derivative.hits} cache hits, and a relative error of {error:.1e}")
    return {"first_call_s": first_call, "error": float(error)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--orders", nargs="+", type=int, default=range(1, 13), help="default: 1 to 12")
    parser.add_argument("--json", type=Path, help="file for the figures")
    args = parser.parse_args()
    if min(args.orders) < 0:
        parser.error("--orders can't be negative")
    if args.json:
        args.json.parent.mkdir(parents=True, exist_ok=True)
    results = {}
    print(f"{'order':>5} {'first call s':>13} {'error':>8}")
    for order in args.orders:
        with tempfile.TemporaryDirectory() as cache:
            set_environment("sj-whole", cache)
            row = results[str(order)] = in_new_process(measure, order)
        print(f"{order:5} {row['first_call_s']:13.2f} {row['error']:8.0e}", flush=True)
        save(results, args.json)


if __name__ == "__main__":
    main()
