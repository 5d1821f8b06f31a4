"""Train DeepXDE's Burgers problem eagerly and through the back end, from the same weights and points.

DeepXDE is unmodified, and the only difference between the two runs is `net.compile(backend="stagejit")`.
They take turns, and each is given its best round.
"""

import argparse
import contextlib
import copy
import io
import json
import logging.handlers
import os
import time
from pathlib import Path

import numpy as np
import torch

import stagejit as sj

os.environ["DDE_BACKEND"] = "pytorch"

import deepxde as dde


def residual(x, u):
    u_x, u_t = (dde.grad.jacobian(u, x, i=0, j=j) for j in (0, 1))
    return u_t + u * u_x - 0.01 / np.pi * dde.grad.hessian(u, x, i=0, j=0)


def problem():
    domain = dde.geometry.GeometryXTime(dde.geometry.Interval(-1, 1), dde.geometry.TimeDomain(0, 0.99))
    walls = dde.icbc.DirichletBC(domain, lambda x: 0, lambda _, on_boundary: on_boundary)
    start = dde.icbc.IC(domain, lambda x: -np.sin(np.pi * x[:, :1]), lambda _, on_initial: on_initial)
    return dde.data.TimePDE(domain, residual, [walls, start], num_domain=2540, num_boundary=80, num_initial=160)


def train(model, iterations):
    """Seconds for each iteration."""
    start = time.perf_counter()
    with contextlib.redirect_stdout(io.StringIO()):
        model.train(iterations=iterations, display_every=iterations)
    return (time.perf_counter() - start) / iterations


def weights(model):
    return torch.nn.utils.parameters_to_vector(model.net.parameters()).detach()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--iterations", type=int, default=200, help="of Adam, in each round")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--json", type=Path)
    args = parser.parse_args()
    log = logging.handlers.BufferingHandler(1000)
    logging.getLogger("stagejit.torch").addHandler(log)
    dde.config.set_random_seed(0)
    data, net = problem(), dde.nn.FNN([2, 20, 20, 20, 1], "tanh", "Glorot normal")
    models = {"eager": dde.Model(data, copy.deepcopy(net)), "stagejit": dde.Model(data, net)}
    net.compile(backend="stagejit")
    for model in models.values():
        with contextlib.redirect_stdout(io.StringIO()):
            model.compile("adam", lr=1e-3)
    figures = {f"{name}_first_s": train(model, 1) for name, model in models.items()}
    rounds = [{name: train(model, args.iterations) for name, model in models.items()} for _ in range(args.rounds)]
    figures |= {f"{name}_step_ms": 1e3 * min(each[name] for each in rounds) for name in models}
    figures |= {f"{name}_loss": float(sum(model.train_state.loss_train)) for name, model in models.items()}
    ours, theirs = weights(models["stagejit"]), weights(models["eager"])
    figures |= {
        "speed_up": figures["eager_step_ms"] / figures["stagejit_step_ms"],
        "weights_error": float((ours - theirs).norm() / theirs.norm()),
        "native_calls": sj.counters().native_calls,
        "left_to_pytorch": [record.getMessage() for record in log.buffer],
    }
    print(text := json.dumps(figures, indent=1))
    if args.json:
        args.json.write_text(text)


if __name__ == "__main__":
    main()
