"""Time whole PyTorch training steps, Adam included, eagerly and under `stagejit.torch.compile`.

Each program has a process of its own. The sides start each checked step from the same weights, and their losses and
gradients must agree. They then take turns, and each is given its median.

With --inductor, a third side runs the graph that `make_fx` records of the loss and its gradients, compiled by
Inductor, and then PyTorch's fused Adam. That graph has fixed sizes, so it is compared with eager on the first batch.
"""

import argparse
import importlib
import os
import statistics
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import torch
from measuring import in_new_process, save
from torch.fx.experimental.proxy_tensor import make_fx

import stagejit.torch

SECONDS = 3.0
TOLERANCE = 2e-3


class Side:
    """One copy of a program."""

    def __init__(self, build, fused=None):
        torch.manual_seed(0)
        np.random.seed(0)
        model, self.loss, self.batches = build()
        self.params = [p for p in model.parameters() if p.requires_grad]
        self.optimiser = torch.optim.Adam(self.params, lr=1e-4, eps=1e-4, fused=fused)
        self.step = training_step(self.loss, self.optimiser)

    def timed(self, count):
        start = time.perf_counter()
        value = self.step(self.batches[count % len(self.batches)])
        return value, time.perf_counter() - start

    def gradient(self):
        return torch.cat([(torch.zeros_like(p) if p.grad is None else p.grad).reshape(-1) for p in self.params])


def training_step(loss, optimiser):
    def step(batch):
        optimiser.zero_grad()
        value = loss(batch)
        value.backward()
        optimiser.step()
        return value.detach()

    return step


def inductor_step(side):
    def loss_and_gradients():
        value = side.loss(side.batches[0])
        return value, torch.autograd.grad(value, side.params, allow_unused=True)

    graph = None

    def step(_batch):
        nonlocal graph
        if graph is None:
            graph = torch.compile(make_fx(loss_and_gradients, _error_on_data_dependent_ops=False)())
        with torch.no_grad():
            value, gradients = graph()
        for parameter, gradient in zip(side.params, gradients):
            parameter.grad = None if gradient is None else gradient.contiguous()
        side.optimiser.step()
        return value

    return step


def race(eager, other, batches):
    """The figures of `other` on the first so many batches. Its warm-up is the time of its checked steps."""
    warm_up = 0.0
    for count in range(2 * batches + 2):
        with torch.no_grad():
            for own, right in zip(other.params, eager.params):
                own.copy_(right)
        (expected, _), (found, seconds) = eager.timed(count % batches), other.timed(count % batches)
        warm_up += seconds
        for ours, theirs in ((found, expected), (other.gradient(), eager.gradient())):
            if not (error := float((ours - theirs).norm() / theirs.norm())) <= TOLERANCE:
                raise AssertionError(f"step {count} differs from eager's by {error:.1e}")
    times, deadline = [], time.perf_counter() + SECONDS
    while time.perf_counter() < deadline or len(times) % batches:
        times.append([side.timed(len(times) % batches)[1] for side in (eager, other)])
    eager_s, other_s = np.median(times, axis=0)
    return {"speed_up": eager_s / other_s, "eager_ms": 1e3 * eager_s, "ms": 1e3 * other_s, "warm_up_s": warm_up}


def measure(source, name, contestant):
    warnings.simplefilter("ignore")
    build = importlib.import_module(source).PROGRAMS[name]
    eager, other = Side(build), Side(build, fused=contestant == "inductor" or None)
    if contestant == "inductor":
        other.step = inductor_step(other)
        return race(eager, other, 1)
    other.step = stagejit.torch.compile(other.step)
    return race(eager, other, len(other.batches)) | {"traces": other.step.misses}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--source", default="programs", help="module that defines PROGRAMS (default: %(default)s)")
    parser.add_argument("--programs", nargs="+", help="default: all of them")
    parser.add_argument("--inductor", action="store_true", help="also time Inductor, which compiles for minutes")
    parser.add_argument("--json", type=Path, help="file for the figures")
    args = parser.parse_args()
    results = {}
    for contestant in ["stagejit", *["inductor"] * args.inductor]:
        rows = results[contestant] = {}
        for name in args.programs or importlib.import_module(args.source).PROGRAMS:
            with tempfile.TemporaryDirectory() as cache:
                os.environ["STAGEJIT_CACHE_DIR"] = os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache
                try:
                    rows[name] = in_new_process(measure, args.source, name, contestant)
                    text = "  ".join(f"{key} {value:.3g}" for key, value in rows[name].items())
                except Exception as error:
                    text = f"failed: {type(error).__name__}: {str(error)[:200]}"
            print(f"{contestant:9}{name:20}{text}", flush=True)
        if rows:
            mean = statistics.geometric_mean(row["speed_up"] for row in rows.values())
            print(f"{contestant}: geometric mean {mean:.2f}x, of the {len(rows)} that ran")
    if args.json:
        args.json.parent.mkdir(parents=True, exist_ok=True)
    save(results, args.json)


if __name__ == "__main__":
    main()
