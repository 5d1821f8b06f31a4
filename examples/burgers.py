"""A physics-informed network learns Burgers' equation, through stages that stagejit compiles.

    u_t + u u_x = (0.01 / pi) u_xx,    u(x, 0) = -sin(pi x),    u(-1, t) = u(1, t) = 0

The loss holds u_xx, so its gradient by the weights is a third derivative of the network.
"""

import argparse
import time
import timeit
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np
import scipy.optimize
from matplotlib.figure import Figure
from threadpoolctl import threadpool_limits
from tqdm import tqdm

import stagejit as sj

VISCOSITY = 0.01 / np.pi
LAYERS = list(pairwise([2, 20, 20, 20, 20, 1]))

Network = Callable[[list[sj.Tensor], sj.Tensor, sj.Tensor], sj.Tensor]
Objective = Callable[[np.ndarray], tuple[float, np.ndarray]]


@dataclass(frozen=True)
class Budget:
    points: int
    adam_steps: int
    lbfgs_steps: int


FULL = Budget(points=3000, adam_steps=500, lbfgs_steps=3000)
QUICK = Budget(points=600, adam_steps=100, lbfgs_steps=400)


@sj.compile(nderivs=3)
def network(params: list[sj.Tensor], x: sj.Tensor, t: sj.Tensor) -> sj.Tensor:
    """u(x, t), in a form that meets the initial and boundary conditions whatever the weights."""
    h = np.stack([x, 2.0 * t - 1.0], axis=1)
    for w, b in zip(params[:-2:2], params[1:-2:2]):
        h = np.tanh(h @ w + b)
    correction = (h @ params[-2] + params[-1])[:, 0]
    return t * (1.0 - x * x) * correction - np.sin(np.pi * x)


def loss_and_gradient(net: Network, points: np.ndarray, weights: np.ndarray) -> tuple[float, np.ndarray]:
    """The mean squared residual at `points`, and its gradient by the flat vector of `weights`."""
    params = as_params(weights)
    x, t = (sj.tensor(coordinate, requires_grad=True) for coordinate in points)
    u = net(params, x, t)  # stage 0
    u_x, u_t = sj.grad(u.sum(), [x, t], create_graph=True)  # stage 1
    (u_xx,) = sj.grad(u_x.sum(), [x], create_graph=True)  # stage 2
    loss = ((u_t + u * u_x - VISCOSITY * u_xx) ** 2).mean()
    gradients = sj.grad(loss, params)  # stage 3
    return loss.item(), np.concatenate([gradient.numpy().ravel() for gradient in gradients])


def initial_weights(rng: np.random.Generator) -> np.ndarray:
    parts = []
    for fan_in, fan_out in LAYERS:
        parts += [rng.normal(scale=np.sqrt(2 / (fan_in + fan_out)), size=fan_in * fan_out), np.zeros(fan_out)]
    return np.concatenate(parts)


def as_params(weights: np.ndarray) -> list[sj.Tensor]:
    """Cuts the flat vector that the optimisers see into each layer's matrix and bias."""
    shapes = [shape for fan_in, fan_out in LAYERS for shape in [(fan_in, fan_out), (fan_out,)]]
    parts = np.split(weights, np.cumsum([np.prod(shape) for shape in shapes[:-1]]))
    return [sj.tensor(part.reshape(shape), requires_grad=True) for part, shape in zip(parts, shapes)]


def collocation_points(rng: np.random.Generator, count: int) -> np.ndarray:
    """A row of x and a row of t. A quarter lie near x = 0, since uniform points miss the shock there."""
    x = rng.uniform(-1.0, 1.0, count)
    x[: count // 4] = rng.normal(scale=0.03, size=count // 4)
    return np.stack([x, rng.uniform(0.0, 1.0, count)])


def adam(objective: Objective, weights: np.ndarray, steps: int, rate: float = 5e-3) -> np.ndarray:
    mean = square = np.zeros_like(weights)
    for step in (progress := tqdm(range(1, steps + 1), desc="Adam  ", mininterval=0.5)):
        loss, gradient = objective(weights)
        mean = 0.9 * mean + 0.1 * gradient
        square = 0.999 * square + 0.001 * gradient**2
        weights = weights - rate * mean / (1 - 0.9**step) / (np.sqrt(square / (1 - 0.999**step)) + 1e-8)
        progress.set_postfix_str(f"loss {loss:.2e}", refresh=False)
    return weights


def lbfgs(objective: Objective, weights: np.ndarray, steps: int) -> np.ndarray:
    progress = tqdm(total=steps, desc="L-BFGS", mininterval=0.5)

    def advance(intermediate_result: scipy.optimize.OptimizeResult) -> None:
        progress.set_postfix_str(f"loss {intermediate_result.fun:.2e}", refresh=False)
        progress.update()

    options = {"maxiter": steps, "maxcor": 50, "ftol": 0.0, "gtol": 0.0}
    # L-BFGS calls BLAS, whose idle threads would spin on the cores that the stages need.
    with progress, threadpool_limits(1, user_api="blas"):
        return scipy.optimize.minimize(
            objective, weights, jac=True, method="L-BFGS-B", callback=advance, options=options
        ).x


def exact_solution(x: np.ndarray, t: np.ndarray) -> np.ndarray:
    """The Cole-Hopf solution, a ratio of two Gaussian integrals, by Gauss-Hermite quadrature."""
    nodes, quadrature_weights = np.polynomial.hermite.hermgauss(100)
    angle = np.pi * (x[..., None] - np.sqrt(4.0 * VISCOSITY * t)[..., None] * nodes)
    density = quadrature_weights * np.exp(-np.cos(angle) / (2.0 * np.pi * VISCOSITY))
    return -(np.sin(angle) * density).sum(-1) / density.sum(-1)


def step_seconds(net: Network, points: np.ndarray, weights: np.ndarray) -> float:
    """The best step, with and without BLAS's threads: on a busy machine they slow eager code badly."""
    times = []
    for blas_threads in (None, 1):
        with threadpool_limits(blas_threads, user_api="blas"):
            times += timeit.repeat(lambda: loss_and_gradient(net, points, weights), number=1, repeat=15)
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
        axes[key].plot(x[:, column], exact[:, column], color="0.75", linewidth=4, label="Cole-Hopf")
        axes[key].plot(x[:, column], learned[:, column], "--", color="C3", label="network")
        axes[key].set(title=f"t = {t[0, column]:.2f}", xlabel="x", ylabel="u", ylim=(-1.1, 1.1))
    axes["a"].legend(loc="upper right")
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seed", type=int, default=0, help="for the initial weights and the points")
    parser.add_argument("--output", type=Path, default=Path("burgers.png"), help="where to save the plot")
    parser.add_argument("--quick", action="store_true", help="train briefly, to a rough answer")
    args = parser.parse_args()
    if not args.output.parent.is_dir():
        parser.error(f"--output: there is no folder {args.output.parent}")
    budget = QUICK if args.quick else FULL
    rng = np.random.default_rng(args.seed)
    weights, points = initial_weights(rng), collocation_points(rng, budget.points)

    sample = [sj.tensor(coordinate[-64:], requires_grad=True) for coordinate in points]
    print(sj.verify(network, (as_params(weights), *sample)), flush=True)

    objective = partial(loss_and_gradient, network, points)
    start = time.perf_counter()
    weights = lbfgs(objective, adam(objective, weights, budget.adam_steps), budget.lbfgs_steps)
    print(f"trained in {time.perf_counter() - start:.1f} s")

    x, t = np.meshgrid(np.linspace(-1.0, 1.0, 256), np.linspace(0.0, 0.99, 100), indexing="ij")
    with sj.no_grad():
        learned = network(as_params(weights), sj.tensor(x.ravel()), sj.tensor(t.ravel())).numpy().reshape(x.shape)
    exact = exact_solution(x, t)
    print(f"relative L2 error: {np.linalg.norm(learned - exact) / np.linalg.norm(exact):.2e}")

    compiled, eager = (step_seconds(net, points, weights) for net in (network, network.__wrapped__))
    print(f"speed-up over eager: {eager / compiled:.1f}x ({1e3 * compiled:.1f} ms a step against {1e3 * eager:.1f} ms)")

    plot(x, t, learned, exact, args.output)
    print(f"plot saved to {args.output}")


if __name__ == "__main__":
    main()
