"""Time the scientific programs in `science/` beside `jax.jit`, in float64, and check that the two agree."""

import argparse
from collections.abc import Callable
from functools import partial
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
from measuring import Trial, save
from racing import Entrant, exit_if_we_failed, race
from science import PROGRAMS

CONTESTANTS = ("sj-whole", "jax-jit")


def jax_root(function: Callable[[Any], Any], start: Any) -> SimpleNamespace:
    """JAX has no `root`. Its idiom is plain Newton steps, under `custom_root`."""
    import jax

    def solve(f, x):
        def step(state):
            change = jax.numpy.linalg.solve(jax.jacfwd(f)(state[0]), f(state[0]))
            return state[0] - change, jax.numpy.linalg.norm(change)

        return jax.lax.while_loop(lambda s: s[1] > 1.49e-8 * jax.numpy.linalg.norm(s[0]), step, (x, np.inf))[0]

    def tangent_solve(linear, y):
        return jax.numpy.linalg.solve(jax.jacfwd(linear)(y), y)

    return SimpleNamespace(x=jax.lax.custom_root(function, start, solve, tangent_solve))


def compiled(name: str, contestant: str) -> tuple[Callable[..., list[Any]], list[Any]]:
    """A function that gives the program's results as a flat list, and its arguments."""
    make = import_module(f"science.{name}").make
    if contestant == "sj-whole":
        import stagejit as sj
        import stagejit.numpy

        function, arguments = make(stagejit.numpy, sj.scipy, sj.func)
        return sj.compile(lambda *given: sj.func.tree_leaves(function(*given))), list(map(sj.tensor, arguments))
    import jax

    jax.config.update("jax_enable_x64", True)
    scipy = SimpleNamespace(linalg=jax.scipy.linalg, stats=jax.scipy.stats, optimize=SimpleNamespace(root=jax_root))
    transforms = {name: getattr(jax, name) for name in ("grad", "value_and_grad", "hessian")}
    function, arguments = make(
        jax.numpy, scipy, SimpleNamespace(scan=jax.lax.scan, fori_loop=jax.lax.fori_loop, **transforms)
    )
    jitted = jax.jit(lambda *given: jax.tree.leaves(function(*given)))
    return lambda *given: jax.block_until_ready(jitted(*given)), list(map(jax.numpy.asarray, arguments))


class ScienceTrial(Trial):
    tolerance = 1e-7

    def __init__(self, name: str, contestant: str) -> None:
        self._function, self._arguments = compiled(name, contestant)
        self.params, self.batches = [], [[]] * 3
        self.step = lambda _params, _batch: self._function(*self._arguments)

    def values(self) -> tuple[float, np.ndarray]:
        first, *others = self._function(*self._arguments)
        return float(first), np.concatenate([np.ravel(np.asarray(x)) for x in others])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--programs", nargs="+", choices=PROGRAMS, default=PROGRAMS)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--json", type=Path, help="file for the figures")
    args, results = parser.parse_args(), {}
    print(f"{'program':24} {'contestant':10} {'call ms':>9} {'first call s':>13} {'error':>8}")
    for name in args.programs:
        results |= race([Entrant(name, x, partial(ScienceTrial, name, x)) for x in CONTESTANTS], args.rounds)
        for contestant, row in results[name].items():
            figures = row.get("failed") or f"{row['step_ms']:9.3f} {row['first_call_s']:13.2f} {row['error']:8.0e}"
            print(f"{name:24} {contestant:10} {figures}", flush=True)
        if args.json:
            args.json.parent.mkdir(parents=True, exist_ok=True)
            save(results, args.json)
    exit_if_we_failed(results)


if __name__ == "__main__":
    main()
