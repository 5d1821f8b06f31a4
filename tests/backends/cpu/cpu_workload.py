"""A training step that reaches every kind of kernel, with its gradients worked out by hand.

As a script, it checks the step in a fresh process and prints how many kernels LLVM compiled.
"""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np

import stagejit as sj


def arrays(dtype="float64", rows=1003, seed=0):
    rng = np.random.default_rng(seed)
    shapes = [(11, 70), (70, 100), (100,), (100, 1)]
    weights = [(rng.normal(size=shape) / np.sqrt(shape[0])).astype(dtype) for shape in shapes]
    return [rng.integers(11, size=rows), *weights]


def step(index, *weights):
    table, hidden, bias, last = weights = [x.detach().requires_grad_() for x in weights]
    loss = ((np.tanh(table[index] @ hidden + bias) @ last) ** 2).mean()
    return [loss.detach(), *sj.grad(loss, weights)]


def by_hand(index, *weights):
    table, hidden, bias, last = (x.astype(np.float64) for x in weights)
    x = table[index]
    h = np.tanh(x @ hidden + bias)
    y = h @ last
    by_y = 2 * y / y.size
    by_sum = by_y @ last.T * (1 - h * h)
    by_table = np.zeros_like(table)
    np.add.at(by_table, index, by_sum @ hidden.T)
    return [(y**2).mean(), by_table, x.T @ by_sum, by_sum.sum(0), h.T @ by_y]


def check(compiled, given):
    """Gives the bytes of the results, once they have proved right."""
    before = sj.counters().native_calls
    results = [x.numpy() for x in compiled(*map(sj.tensor, given))]
    assert sj.counters().native_calls > before
    for actual, expected in zip(results, by_hand(*given), strict=True):
        tolerance = 200 * np.finfo(given[1].dtype).eps * np.abs(expected).max()
        np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance)
    return b"".join(x.tobytes() for x in results)


def start(code=None, **environment):
    """Runs this script in a new process, or else `code` with this module's names."""
    here = Path(__file__)
    command = [str(here)] if code is None else ["-c", f"from {here.stem} import *\n{code}"]
    paths = os.pathsep.join(filter(None, [str(here.parent), os.environ.get("PYTHONPATH")]))
    environment = {**os.environ, "PYTHONPATH": paths, **{name: str(value) for name, value in environment.items()}}
    return subprocess.Popen(
        [sys.executable, *command], env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    )


def output_of(process):
    try:
        output, errors = process.communicate(timeout=120)
    finally:
        process.kill()
    assert process.returncode == 0, errors
    return output.strip()


if __name__ == "__main__":
    sj.set_num_threads(2)
    for dtype in ("float32", "float64"):
        check(sj.compile(step), arrays(dtype))
    print(sj.counters().kernels_compiled)
