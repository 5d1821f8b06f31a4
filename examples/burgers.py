"""A physics-informed network learns Burgers' equation (Raissi, Perdikaris and Karniadakis, 2019).

    u_t + u u_x = (0.01 / pi) u_xx,    u(x, 0) = -sin(pi x),    u(-1, t) = u(1, t) = 0

The loss holds u_xx, so its gradient by the weights is a third derivative of the network.
"""

import argparse
import time
import timeit
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
import scipy.io
from matplotlib.figure import Figure
from scipy.stats.qmc import LatinHypercube
from threadpoolctl import threadpool_limits
from tqdm import tqdm

import stagejit as sj
from stagejit import nn

VISCOSITY = 0.01 / np.pi
GRID = np.meshgrid(np.linspace(-1.0, 1.0, 256), np.linspace(0.0, 0.99, 100), indexing="ij")
LOSS_SCALE = 1e4  # L-BFGS's thresholds are absolute, and would stop it early on a loss of 1e-6


class Settings(NamedTuple):
    layers: int  # of 20 units
    data_points: int  # on the edges; with none, the network's form meets the conditions instead
    collocation_points: int
    near_shock: int  # how many of those are moved close to x = 0, which a small uniform sample misses
    adam_steps: int
    lbfgs_steps: int
    float64_steps: int  # of L-BFGS, whose line search can't see through float32's rounding near the end


PAPER = Settings(8, 100, 10_000, near_shock=0, adam_steps=0, lbfgs_steps=2000, float64_steps=3000)
DEMO = Settings(4, 0, 3000, near_shock=200, adam_steps=500, lbfgs_steps=3000, float64_steps=0)
QUICK = Settings(3, 0, 600, near_shock=40, adam_steps=100, lbfgs_steps=300, float64_steps=0)


def network(rng: np.random.Generator, depth: int) -> nn.Module:
    layers = []
    for fan_in, fan_out in pairwise([2, *[20] * depth, 1]):
        linear = nn.Linear(fan_in, fan_out)
        linear.weight.data = rng.normal(scale=np.sqrt(2 / (fan_in + fan_out)), size=(fan_in, fan_out)).T
        linear.bias.data = 0
        layers += [linear, nn.Tanh()]
    return nn.Sequential(*layers[:-1])


def solution(net: nn.Module, x: sj.Tensor, t: sj.Tensor, constrained: bool) -> sj.Tensor:
    """u(x, t). If `constrained`, it meets the initial and boundary conditions whatever the weights."""
    u = net(np.stack([x, 2.0 * t - 1.0], axis=1))[:, 0]
    return t * (1.0 - x * x) * u - np.sin(np.pi * x) if constrained else u


def loss_and_gradient(net: nn.Module, data: sj.Tensor, points: sj.Tensor) -> sj.Tensor:
    """The mean squared misfit at `data` plus the mean squared residual at `points`. It fills each `.grad`."""
    x, t = (sj.tensor(coordinate, requires_grad=True) for coordinate in points)
    u = solution(net, x, t, constrained=not data.size)
    u_x, u_t = sj.grad(u.sum(), [x, t], create_graph=True)
    (u_xx,) = sj.grad(u_x.sum(), [x], create_graph=True)
    loss = LOSS_SCALE * ((u_t + u * u_x - VISCOSITY * u_xx) ** 2).mean()
    if data.size:
        loss = loss + LOSS_SCALE * ((solution(net, data[0], data[1], constrained=False) - data[2]) ** 2).mean()
    net.zero_grad()
    loss.backward()
    return loss.detach()


def training_points(rng: np.random.Generator, settings: Settings) -> tuple[np.ndarray, np.ndarray]:
    """Rows x, t and u on the grid's initial and side edges; and rows x and t where the equation is imposed."""
    edges = np.stack(GRID)[:, (GRID[1] == 0) | (abs(GRID[0]) == 1)]
    x, t = rng.choice(edges, settings.data_points, replace=False, axis=1)
    inside = LatinHypercube(2, seed=rng).random(settings.collocation_points).T * [[2.0], [1.0]] - [[1.0], [0.0]]
    inside[0, : settings.near_shock] = rng.normal(scale=0.03, size=settings.near_shock)
    return np.stack([x, t, -np.sin(np.pi * x)]), inside


def train(name: str, optimizer: sj.optim.Optimizer, closure: Callable[[], sj.Tensor], steps: int) -> None:
    iterations = optimizer.defaults.get("max_iter", 1)
    with tqdm(total=steps, desc=name, mininterval=0.5, disable=not steps) as progress:
        for _ in range(steps // iterations):
            progress.set_postfix_str(f"loss {optimizer.step(closure).item() / LOSS_SCALE:.2e}", refresh=False)
            progress.update(iterations)


def exact_solution(x: np.ndarray, t: np.ndarray) -> np.ndarray:
    """The Cole-Hopf solution, a ratio of two Gaussian integrals, by Gauss-Hermite quadrature."""
    nodes, quadrature_weights = np.polynomial.hermite.hermgauss(100)
    angle = np.pi * (x[..., None] - np.sqrt(4.0 * VISCOSITY * t)[..., None] * nodes)
    density = quadrature_weights * np.exp(-np.cos(angle) / (2.0 * np.pi * VISCOSITY))
    return -(np.sin(angle) * density).sum(-1) / density.sum(-1)


def best_seconds(closure: Callable[[], sj.Tensor]) -> float:
    """With and without BLAS's threads: on a busy machine they slow eager code badly."""
    times = []
    for blas_threads in (None, 1):
        with threadpool_limits(blas_threads, user_api="blas"):
            times += timeit.repeat(closure, number=1, repeat=10)
    return min(times)


def plot(x: np.ndarray, t: np.ndarray, learned: np.ndarray, exact: np.ndarray, path: Path) -> None:
    figure = Figure(figsize=(10, 6), layout="constrained")
    top, bottom = figure.subfigures(2)
    axes = top.subplot_mosaic("ue") | bottom.subplot_mosaic("abc")
    fields = [("u", learned, "RdBu_r", "Learned u(x, t)"), ("e", abs(learned - exact), "magma_r", "Absolute error")]
    for key, field, colours, title in fields:
        top.colorbar(axes[key].pcolormesh(t, x, field, cmap=colours))
        axes[key].set(title=title, xlabel="t", ylabel="x")
    for key, column in zip("abc", (25, 50, 75)):
        axes[key].plot(x[:, column], exact[:, column], color="0.75", linewidth=4, label="exact")
        axes[key].plot(x[:, column], learned[:, column], "--", color="C3", label="network")
        axes[key].set(title=f"t = {t[0, column]:.2f}", xlabel="x", ylabel="u", ylim=(-1.1, 1.1))
    axes["a"].legend(loc="upper right")
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    size = parser.add_mutually_exclusive_group()
    size.add_argument("--paper", action="store_true", help="8 layers of 20, 100 data and 10,000 collocation points")
    size.add_argument("--quick", action="store_true", help="train briefly, to a rough answer")
    parser.add_argument("--data", type=Path, help="the paper's burgers_shock.mat, to score on instead of Cole-Hopf")
    parser.add_argument("--seed", type=int, default=0, help="for the initial weights and the points")
    parser.add_argument("--output", type=Path, default=Path("burgers.png"), help="where to save the plot")
    args = parser.parse_args()
    if not args.output.parent.is_dir():
        parser.error(f"--output: there is no folder {args.output.parent}")
    if args.data and not args.data.is_file():
        parser.error(f"--data: there is no file {args.data}")
    exact = scipy.io.loadmat(args.data)["usol"] if args.data else exact_solution(*GRID)
    settings, rng = PAPER if args.paper else QUICK if args.quick else DEMO, np.random.default_rng(args.seed)
    net, arrays = network(rng, settings.layers), training_points(rng, settings)
    data, points = (sj.tensor(array, np.float32) for array in arrays)

    sample = [sj.tensor(coordinate[-64:], requires_grad=True) for coordinate in points]
    print(sj.verify(sj.compile(solution, nderivs=3), (net, *sample, not data.size)), flush=True)

    compiled = sj.compile(loss_and_gradient)
    adam = sj.optim.Adam(net.parameters(), lr=5e-3)
    lbfgs = sj.optim.LBFGS(net.parameters(), max_iter=50, max_eval=200, history_size=300, line_search_fn="strong_wolfe")
    start = time.perf_counter()
    train("Adam", adam, partial(compiled, net, data, points), settings.adam_steps)
    train("L-BFGS", lbfgs, partial(compiled, net, data, points), settings.lbfgs_steps)
    if settings.float64_steps:
        net, data, points = net.astype(np.float64), *map(sj.tensor, arrays)
        train("L-BFGS in float64", lbfgs, partial(compiled, net, data, points), settings.float64_steps)
    print(f"trained in {time.perf_counter() - start:.1f} s")

    with sj.no_grad():
        x, t = (sj.tensor(coordinate.ravel()) for coordinate in GRID)
        learned = solution(net, x, t, constrained=not data.size).numpy().reshape(exact.shape)
    print(f"relative L2 error: {np.linalg.norm(learned - exact) / np.linalg.norm(exact):.2e}")

    fast, eager = (best_seconds(partial(step, net, data, points)) for step in (compiled, loss_and_gradient))
    print(f"speed-up over eager: {eager / fast:.1f}x ({1e3 * fast:.1f} ms a step against {1e3 * eager:.1f} ms)")

    plot(*GRID, learned, exact, args.output)
    print(f"plot saved to {args.output}")


if __name__ == "__main__":
    main()
