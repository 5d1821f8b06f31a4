"""Workloads that can grow along one axis. Each entry maps a scale to a workload; scale 1 is the original."""

from dataclasses import replace
from functools import partial

import numpy as np
import workloads
from workloads import Arrays, Workload, layers, normals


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


def with_more_rows(workload: Workload, scale: int) -> Workload:
    """Any of the workloads or the equations, with its batch `scale` times as tall."""

    def batch(rng: np.random.Generator) -> Arrays:
        draws = [workload.batch(rng) for _ in range(scale)]
        if workload.batch is not workloads.atoms:
            return [np.concatenate(arrays) for arrays in zip(*draws)]
        # Several clusters of atoms, each of whose pairs name its own.
        positions, first, second, centres, forces = map(np.array, zip(*draws))
        starts = positions.shape[1] * np.arange(scale)[:, None]
        return [
            np.vstack(positions),
            (first + starts).ravel(),
            (second + starts).ravel(),
            centres[0],
            np.vstack(forces),
        ]

    def params(rng: np.random.Generator) -> Arrays:
        """The chain has one parameter for each row."""
        return [np.tile(x, scale) if workload.unit is workloads.chain else x for x in workload.params(rng)]

    return replace(workload, params=params, batch=batch)
