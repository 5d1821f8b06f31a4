"""Time the workloads on a CUDA device, beside PyTorch and JAX, and check each result against NumPy's.

The inputs are on the device before the clock starts, and it stops when the device has finished. The contestants
take turns, and each is given the median of its best round. Products run in full float32, without TF32.
A peer that is not installed, or that has no CUDA, is skipped.
"""

import os
import sys
from collections.abc import Callable
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np
from measuring import Trial, load_workload, parse_arguments, save, workload_parser
from ratios import Comparison, Race, Rows
from run import TOLERANCE
from workloads import Workload

TORCH = ("torch-eager", "torch-script", "torch-compile")
CONTESTANTS = ("sj-eager", "sj-staged", "sj-whole", *TORCH, "jax-jit")
COMPARISONS = (
    Comparison("sj-whole against jax-jit", "sj-whole", ("jax-jit",)),
    Comparison("sj-whole against the fastest PyTorch", "sj-whole", TORCH),
    Comparison("sj-staged against torch-eager", "sj-staged", ("torch-eager",)),
    Comparison("sj-eager against torch-eager", "sj-eager", ("torch-eager",)),
)


class Access(NamedTuple):
    """How one library reaches the device."""

    put: Callable[[Any], Any]
    fetch: Callable[[Any], np.ndarray]
    wait: Callable[[], Any]


def _cupy() -> Any:
    return import_module("stagejit.backends.cupy.runtime").cupy


def _stagejit() -> Access:
    return Access(lambda x: x.to("cuda"), lambda x: x.numpy(), _cupy().cuda.Device().synchronize)


def _torch() -> Access:
    import torch

    if not torch.cuda.is_available():
        raise RuntimeError("this PyTorch has no CUDA device")
    torch.set_float32_matmul_precision("highest")
    return Access(lambda x: x.cuda(), lambda x: x.detach().cpu().numpy(), torch.cuda.synchronize)


def _jax() -> Access:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # or it leaves the others little memory
    import jax

    if jax.default_backend() != "gpu":
        raise RuntimeError("this JAX has no CUDA device")
    jax.config.update("jax_default_matmul_precision", "highest")
    return Access(lambda x: x, np.asarray, lambda: None)  # its arrays start on the device, and its step waits


_LIBRARIES = {"sj": _stagejit, "torch": _torch, "jax": _jax}


class DeviceTrial(Trial):
    def __init__(self, workload: Workload, contestant: str, access: Access) -> None:
        super().__init__(workload, contestant)
        self.params, *self.batches = [list(map(access.put, each)) for each in (self.params, *self.batches)]
        self._queue, self._access, self.step = self.step, access, self._finished_step
        access.wait()

    def _finished_step(self, params: list[Any], batch: list[Any]) -> Any:
        results = self._queue(params, batch)
        self._access.wait()
        return results

    def values(self) -> tuple[float, np.ndarray]:
        loss, gradients = self.step(self.params, self.batches[1])
        parts = [np.zeros(p.shape) if g is None else self._access.fetch(g) for p, g in zip(self.params, gradients)]
        return float(loss), np.concatenate([part.ravel() for part in parts])


def card() -> str:
    """Exits, saying what to install, if there is none."""
    try:
        cupy = _cupy()
    except (ImportError, RuntimeError) as error:
        sys.exit(str(error))
    name = cupy.cuda.runtime.getDeviceProperties(cupy.cuda.get_device_id())["name"].decode()
    return f"{name}, CuPy {cupy.__version__}"


def available(contestants: list[str]) -> dict[str, Access]:
    found = {}
    for contestant in contestants:
        try:
            found[contestant] = _LIBRARIES[contestant.partition("-")[0]]()
        except (ImportError, RuntimeError) as error:
            print(f"skipping {contestant}: {error}")
    return found


def race(workload: Workload, contestants: dict[str, Access], rounds: int) -> Rows:
    expected = Trial(workload, "sj-eager").values()
    rows: Rows = {}
    trials = {}
    for contestant, access in contestants.items():
        try:
            trial = DeviceTrial(workload, contestant, access)
            first, values = trial.call_seconds(), trial.values()
        except Exception as error:
            rows[contestant] = {"failed": f"{type(error).__name__}: {str(error)[:200]}"}
            continue
        miss = float(np.max([np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in zip(values, expected)]))
        if miss <= TOLERANCE[workload.dtype]:
            rows[contestant], trials[contestant] = {"first_call_s": first, "error": miss}, trial
        else:
            rows[contestant] = {"failed": f"differs from NumPy by {miss:.1e}"}
    times = [[trial.round_seconds() for trial in trials.values()] for _ in range(rounds)]
    for contestant, seconds in zip(trials, np.min(times, axis=0)):
        rows[contestant]["step_ms"] = 1e3 * float(seconds)
    return rows


def summary(results: Race) -> str:
    lines = ["Their time over ours: above 1, stagejit is ahead."]
    for comparison in COMPARISONS:
        ratios = {name: comparison.ratio(rows) for name, rows in results.items()}
        both = comparison.summary(results)
        verdict = f"geometric mean {both[0]:.2f}, worst {both[1]:.2f}" if both else "no mean, since a figure is missing"
        lines.append(f"{comparison.title}: {verdict}")
        lines += [f"  {name:10} {ratio:6.2f}" for name, ratio in ratios.items() if ratio is not None]
    return "\n".join(lines)


def main() -> None:
    parser = workload_parser(__doc__)
    parser.add_argument("--contestants", nargs="+", choices=CONTESTANTS, default=list(CONTESTANTS))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--card", action="store_true", help="only name the device")
    args = parse_arguments(parser)
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    print(name := card())
    if args.card:
        return
    contestants, results = available(args.contestants), {}
    print(f"{'workload':10} {'contestant':14} {'step ms':>9} {'first call s':>13} {'error':>8}")
    for workload in args.workloads:
        results[workload] = race(load_workload(args.source, workload), contestants, args.rounds)
        for contestant, row in results[workload].items():
            figures = row.get("failed") or f"{row['step_ms']:9.3f} {row['first_call_s']:13.2f} {row['error']:8.0e}"
            print(f"{workload:10} {contestant:14} {figures}", flush=True)
        save({"card": name, "workloads": results}, args.json)
    print(summary(results))
    if any("failed" in row for rows in results.values() for x, row in rows.items() if x.startswith("sj-")):
        sys.exit("stagejit failed on a workload")


if __name__ == "__main__":
    main()
