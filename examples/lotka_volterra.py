"""Fits the Lotka-Volterra equations to noisy counts of prey and predators, by Newton steps through the solver.

The solver is a Runge-Kutta loop, which is compiled once, whatever its length. The Hessian of the negative log
likelihood gives each Newton step and, at the optimum, the standard errors.
"""

import argparse
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import stagejit as sj
from stagejit.func import fori_loop, hessian, scan, value_and_grad

NAMES = ("prey growth", "predation", "predator death", "conversion", "first prey", "first predators")
TRUTH = np.array([1.1, 0.4, 0.8, 0.1, 10.0, 4.0])
GUESS = np.array([1.0, 0.3, 0.9, 0.13, 8.0, 5.0])
INTERVAL, STEPS_PER_INTERVAL, NOISE = 0.25, 10, 0.15  # the noise is the standard deviation of a count's logarithm
MOST_NEWTON_STEPS = 100


def log_counts(logs: sj.Tensor, observations: int) -> sj.Tensor:
    """The logarithms of both populations at each observation, from those of the parameters."""
    growth, predation, death, conversion = np.exp(logs[:4])
    dt = INTERVAL / STEPS_PER_INTERVAL

    def slope(state: sj.Tensor) -> sj.Tensor:
        prey, predators = np.exp(state)
        return np.stack([growth - predation * predators, conversion * prey - death])

    def runge_kutta(_index: sj.Tensor, state: sj.Tensor) -> sj.Tensor:
        k1 = slope(state)
        k2 = slope(state + dt / 2 * k1)
        k3 = slope(state + dt / 2 * k2)
        k4 = slope(state + dt * k3)
        return state + dt / 6 * (k1 + 2 * k2 + 2 * k3 + k4)

    def interval(state: sj.Tensor, _row: None) -> tuple[sj.Tensor, sj.Tensor]:
        return fori_loop(0, STEPS_PER_INTERVAL, runge_kutta, state), state

    return scan(interval, logs[4:], length=observations)[1]


def misfit(logs: sj.Tensor, data: sj.Tensor) -> sj.Tensor:
    """The negative log likelihood, up to a constant."""
    return (((log_counts(logs, data.shape[0]) - data) / NOISE) ** 2).sum() / 2


def fit(data: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The logarithms of the best parameters, and the Hessian there."""
    value_and_slope = sj.compile(value_and_grad(misfit), ndarrays=True)
    curvature = sj.compile(hessian(misfit), ndarrays=True)
    logs = np.log(GUESS)
    for number in range(MOST_NEWTON_STEPS):
        (value, slope), matrix = value_and_slope(logs, data), curvature(logs, data)
        # Far from the optimum the Hessian may be indefinite. Taking its eigenvalues' sizes keeps the step downhill.
        values, vectors = np.linalg.eigh(matrix)
        step = vectors @ (vectors.T @ slope / abs(values))
        print(f"Newton step {number:2}: misfit {value:10.4f}, gradient {np.linalg.norm(slope):.1e}")
        if slope @ step < 1e-10:
            return logs, matrix
        while not value_and_slope(logs - step, data)[0] <= value:
            step /= 2
        logs = logs - step
    raise SystemExit("Newton's method didn't converge")


def plot(data: np.ndarray, fitted: np.ndarray, path: Path) -> None:
    figure = Figure(figsize=(8, 4), layout="constrained")
    axes, times = figure.subplots(), INTERVAL * np.arange(len(data))
    for column, name in enumerate(("prey", "predators")):
        axes.plot(times, np.exp(data[:, column]), ".", color=f"C{column}", label=f"{name}, observed")
        axes.plot(times, np.exp(fitted[:, column]), color=f"C{column}", label=f"{name}, fitted")
    axes.set(xlabel="Time", ylabel="Population")
    figure.legend(ncols=4, loc="outside upper center")
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seed", type=int, default=0, help="of the noise")
    parser.add_argument("--output", type=Path, default=Path("lotka_volterra.png"), help="where to save the plot")
    parser.add_argument("--quick", action="store_true", help="fit half as many observations")
    args = parser.parse_args()
    if not args.output.parent.is_dir():
        parser.error(f"--output: there is no folder {args.output.parent}")

    observations, solve = 40 if args.quick else 80, sj.compile(log_counts, ndarrays=True)
    data = solve(np.log(TRUTH), observations) + np.random.default_rng(args.seed).normal(0, NOISE, (observations, 2))
    logs, matrix = fit(data)
    estimates = np.exp(logs)
    errors = estimates * np.sqrt(np.linalg.inv(matrix).diagonal())  # a logarithm's error is a relative one
    print(f"{'parameter':16}{'truth':>8}{'estimate':>10}   standard error")
    for name, truth, estimate, error in zip(NAMES, TRUTH, estimates, errors):
        print(f"{name:16}{truth:8.3f}{estimate:10.4f} +/- {error:.4f}")
    print(f"largest deviation from the truth: {np.max(abs(estimates - TRUTH) / errors):.2f} standard errors")

    plot(data, solve(logs, observations), args.output)
    print(f"plot saved to {args.output}")


if __name__ == "__main__":
    main()
