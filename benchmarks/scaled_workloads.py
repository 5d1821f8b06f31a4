"""Workloads that can grow along one axis. Each entry maps a scale to a workload; scale 1 is the original."""

from dataclasses import replace
from functools import partial

import workloads
from workloads import Workload, layers, normals


def pinn_rows(scale: int) -> Workload:
    return replace(workloads.WORKLOADS["pinn"], batch=lambda rng: [rng.uniform(-1.0, 1.0, (10_000 * scale, 2))])


def lstm_batch(scale: int, axis: str) -> Workload:
    rows, steps = (32 * scale, 16) if axis == "rows" else (32, 16 * scale)
    return replace(workloads.WORKLOADS["lstm"], batch=normals((rows, 64), (rows, 64), *[(rows, 32)] * steps))


def pinn_depth(scale: int) -> Workload:
    return replace(workloads.WORKLOADS["pinn"], params=lambda rng: layers(rng, 2, *[20] * (8 * scale), 1))


WORKLOADS = {
    "pinn_rows": pinn_rows,
    "lstm_rows": partial(lstm_batch, axis="rows"),
    "pinn_depth": pinn_depth,
    "lstm_steps": partial(lstm_batch, axis="steps"),
}
