"""Time the workloads and the equations on a CUDA device, beside PyTorch and JAX, and check that all agree.

The inputs are on the device before the clock starts, and it stops when the device has finished. Each contestant has
a process of its own. They take turns, and each is given the median of its best round. Products run in full float32,
without TF32. `sj-untiled` is `sj-whole` with STAGEJIT_CUDA_TILES=0, and `torch-graphs` is `torch.compile` with CUDA
graphs. A peer that is not installed, or that has no CUDA, is reported as failed.
"""

import os
import sys
from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple
from unittest import mock

import equations
import numpy as np
import workloads
from contestants import CONTESTANTS, GPU_CONTESTANTS
from measuring import Trial, parse_arguments, save, workload_parser
from racing import Entrant, exit_if_we_failed, race
from ratios import Comparison, Race
from scaled_workloads import with_more_rows

WORKLOADS = workloads.WORKLOADS | equations.WORKLOADS
USUAL_CONTESTANTS = ["sj-whole", "sj-untiled", "torch-graphs", "jax-jit"]
COMPARISONS = (
    Comparison("sj-whole against the faster of jax-jit and torch-graphs", "sj-whole", ("jax-jit", "torch-graphs")),
    Comparison("sj-whole against sj-untiled", "sj-whole", ("sj-untiled",)),
    Comparison("sj-staged against torch-eager", "sj-staged", ("torch-eager",)),
    Comparison("sj-torch against torch-eager", "sj-torch", ("torch-eager",)),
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


class DeviceTrial(Trial):
    def __init__(self, name: str, scale: int, contestant: str) -> None:
        access = (_torch if "torch" in contestant else _jax if "jax" in contestant else _stagejit)()
        os.environ["STAGEJIT_CUDA_TILES"] = "0" if contestant == "sj-untiled" else "1"
        super().__init__(with_more_rows(WORKLOADS[name], scale), contestant)
        self.params, *self.batches = [list(map(access.put, each)) for each in (self.params, *self.batches)]
        if contestant == "torch-graphs":  # which spares it a copy of each parameter in each call
            for parameter in self.params:
                import_module("torch._dynamo").mark_static_address(parameter)
        self.queue_step, self._access, self.step = self.step, access, self._finished_step
        self._counts_launches = contestant in ("sj-whole", "sj-untiled")
        access.wait()

    def _finished_step(self, params: list[Any], batch: list[Any]) -> Any:
        results = self.queue_step(params, batch)
        self._access.wait()
        return results

    def values(self) -> tuple[float, np.ndarray]:
        loss, gradients = self.step(self.params, self.batches[1])
        parts = [np.zeros(p.shape) if g is None else self._access.fetch(g) for p, g in zip(self.params, gradients)]
        return float(loss), np.concatenate([part.ravel() for part in parts])

    def plans(self) -> list[Any]:
        """Those of one step's stages, which are planned but not run."""
        with mock.patch("stagejit.backends.cupy.plan.Plan.run", autospec=True, return_value=False) as run:
            self.call_seconds()
        return [call.args[0] for call in run.call_args_list]

    def last_figures(self) -> dict[str, float]:
        return {"launches": sum(plan.launch_count for plan in self.plans())} if self._counts_launches else {}


def card() -> str:
    """Exits, saying what to install, if there is none."""
    try:
        cupy = _cupy()
    except (ImportError, RuntimeError) as error:
        sys.exit(str(error))
    name = cupy.cuda.runtime.getDeviceProperties(cupy.cuda.get_device_id())["name"].decode()
    return f"{name}, CuPy {cupy.__version__}"


def summary(results: Race) -> str:
    lines = ["Their time over ours: above 1, stagejit is ahead."]
    for comparison in COMPARISONS:
        ratios = {name: ratio for name, rows in results.items() if (ratio := comparison.ratio(rows)) is not None}
        if ratios:
            both = comparison.summary(results)
            verdict = f"geometric mean {both[0]:.2f}, worst {both[1]:.2f}" if both else "no mean: a figure is missing"
            lines += [f"{comparison.title}: {verdict}", *(f"  {name:14} {x:6.2f}" for name, x in ratios.items())]
    return "\n".join(lines)


def main() -> None:
    parser = workload_parser(__doc__, source="gpu")
    parser.add_argument("--contestants", nargs="+", choices=CONTESTANTS | GPU_CONTESTANTS, default=USUAL_CONTESTANTS)
    parser.add_argument("--scales", nargs="+", type=int, default=[1, 50], help="times the rows (default: 1 and 50)")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--jobs", type=int, default=1, help="how many workloads compile at the same time")
    parser.add_argument("--patience", type=float, help="seconds that a contestant may take to make its first call")
    parser.add_argument("--card", action="store_true", help="only name the device")
    args = parse_arguments(parser)
    if min(args.rounds, args.jobs, *args.scales) < 1:
        parser.error("--rounds, --jobs and --scales must be at least 1")
    if args.source != "gpu":
        parser.error("this benchmark has its own workloads, and takes no --source")
    print(device := card())
    if args.card:
        return
    print(f"{'workload':14} {'contestant':14} {'step ms':>9} {'first call s':>13} {'error':>8} {'launches':>9}")
    sizes, results = [(name, scale) for scale in args.scales for name in args.workloads], {}
    for first in range(0, len(sizes), args.jobs):
        entrants = [
            Entrant(
                name if scale == 1 else f"{name} x{scale}", contestant, partial(DeviceTrial, name, scale, contestant)
            )
            for name, scale in sizes[first : first + args.jobs]
            for contestant in args.contestants
        ]
        for name, rows in race(entrants, args.rounds, together=args.jobs > 1, patience=args.patience).items():
            results[name] = rows
            for contestant, row in rows.items():
                figures = row.get("failed") or (
                    f"{row['step_ms']:9.3f} {row['first_call_s']:13.2f} {row['error']:8.0e} {row.get('launches', ''):9}"
                )
                print(f"{name:14} {contestant:14} {figures}", flush=True)
        save({"card": device, "workloads": results}, args.json)
    print(summary(results))
    exit_if_we_failed(results)


if __name__ == "__main__":
    main()
