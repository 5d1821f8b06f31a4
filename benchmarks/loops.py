"""Training steps that differentiate twice through a long loop.

`lib.repeat(step, state, count)` applies `step` to a tuple of arrays `count` times: by `scan` in JAX and in stagejit's
whole step, and otherwise by a Python loop. A workload whose name ends in `_x10` is ten times as long.
"""

from functools import partial

from workloads import Workload, layers, mlp, normals


def runge_kutta(slope, dt):
    def step(state):
        def shifted(by, rates):
            return [y + by * rate for y, rate in zip(state, rates)]

        k1 = slope(*state)
        k2 = slope(*shifted(dt / 2, k1))
        k3 = slope(*shifted(dt / 2, k2))
        k4 = slope(*shifted(dt, k3))
        return tuple(shifted(dt / 6, [a + 2.0 * (b + c) + d for a, b, c, d in zip(k1, k2, k3, k4)]))

    return step


def sensitivity_loss(lib, step, state, count):
    """The last state's size, and a penalty on how it depends on the first."""

    def final(*state):
        return (sum((y * y).mean() for y in lib.repeat(step, state, count)),)

    slopes, (size,) = lib.grad(final, list(state))
    return size + sum((slope * slope).mean() for slope in slopes)


def pendulum(lib, params, angle, speed):
    return speed, -(params[0] * lib.sin(angle)) - 0.1 * params[1] * speed


def pendulum_loss(scale, lib, slope, params, angle, speed):
    return sensitivity_loss(lib, runge_kutta(partial(slope, params), 0.005 / scale), (angle, speed), 500 * scale)


def vector_field(lib, params, z):
    return (mlp(lib.tanh, params, z),)


def neural_ode_loss(scale, lib, slope, params, z):
    return sensitivity_loss(lib, runge_kutta(partial(slope, params), 0.02 / scale), (z,), 50 * scale)


def soft_spheres(lib, params, positions):
    offset = positions[:, None, :] - positions[None, :, :]
    return (params[0] * lib.exp(-params[1] * (offset * offset).sum(2))).sum()


def dynamics_loss(scale, lib, energy, params, positions, speeds):
    """Molecular dynamics, whose forces are a gradient taken inside the loop."""

    def step(state):
        positions, speeds = state
        (slope,), _ = lib.grad(lambda p: (energy(params, p),), [positions])
        speeds = speeds - 0.005 / scale * slope
        return positions + 0.005 / scale * speeds, speeds

    positions, _ = lib.repeat(step, (positions, speeds), 300 * scale)
    return (positions * positions).mean()


def recurrent_cell(lib, params, h, rate):
    return lib.tanh(h @ params[0] + params[1]) * rate + (1 - rate) * h


def recurrent_loss(scale, lib, cell, params, h):
    return sensitivity_loss(lib, lambda state: (cell(params, *state, 0.1 / scale),), (h,), 200 * scale)


def positive(*sizes):
    return lambda rng: [rng.uniform(0.8, 1.2, size=size) for size in sizes]


def workloads(scale):
    """A longer loop takes shorter steps over the same time, so that its gradients stay of the same size."""
    parts = {
        "pendulum": (positive(4, 4), normals(4, 4), pendulum, pendulum_loss, "float64"),
        "neural_ode": (
            lambda rng: layers(rng, 4, 32, 32, 4),
            normals((128, 4)),
            vector_field,
            neural_ode_loss,
            "float32",
        ),
        "dynamics": (positive(1, 1), normals((32, 3), (32, 3)), soft_spheres, dynamics_loss, "float64"),
        "recurrent": (lambda rng: layers(rng, 64, 64), normals((32, 64)), recurrent_cell, recurrent_loss, "float32"),
    }
    suffix = "" if scale == 1 else f"_x{scale}"
    return {
        name + suffix: Workload(2, params, batch, unit, partial(loss, scale), dtype)
        for name, (params, batch, unit, loss, dtype) in parts.items()
    }


WORKLOADS = workloads(1) | workloads(10)
