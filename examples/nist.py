"""NIST's 27 nonlinear regression problems, fitted from both of their starting points.

SciPy's trust-region least squares gets near on compiled Jacobians. Newton steps on compiled Hessians then finish,
since they follow the gradient to zero, after the sum of squares has stopped changing in float64.
"""

import argparse
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import scipy.optimize
from matplotlib.figure import Figure
from numpy import arctan, cos, exp, pi, sin
from tqdm import tqdm

import stagejit as sj

CERTIFIED_DIGITS, NEWTON_STEPS = 11, 6
QUICK = ("Misra1a", "MGH09", "Nelson", "Thurber")

Model = Callable[[sj.Tensor, sj.Tensor], sj.Tensor]


def rational(b: sj.Tensor, x: sj.Tensor) -> sj.Tensor:
    degree = len(b) // 2
    return sum(b[k] * x**k for k in range(degree + 1)) / (1 + sum(b[degree + k] * x**k for k in range(1, degree + 1)))


def enso(b: sj.Tensor, x: sj.Tensor) -> sj.Tensor:
    cycles = [(12, b[1], b[2]), b[3:6], b[6:9]]
    return b[0] + sum(u * cos(2 * pi * x / period) + v * sin(2 * pi * x / period) for period, u, v in cycles)


FAMILIES: dict[str, Model] = {
    "Bennett5": lambda b, x: b[0] * (b[1] + x) ** (-1 / b[2]),
    "BoxBOD Misra1a": lambda b, x: b[0] * (1 - exp(-b[1] * x)),
    "Chwirut1 Chwirut2": lambda b, x: exp(-b[0] * x) / (b[1] + b[2] * x),
    "DanWood": lambda b, x: b[0] * x ** b[1],
    "ENSO": enso,
    "Eckerle4": lambda b, x: b[0] / b[1] * exp(-0.5 * ((x - b[2]) / b[1]) ** 2),
    "Gauss1 Gauss2 Gauss3": lambda b, x: (
        b[0] * exp(-b[1] * x) + sum(b[k] * exp(-(((x - b[k + 1]) / b[k + 2]) ** 2)) for k in (2, 5))
    ),
    "Hahn1 Kirby2 Thurber": rational,
    "Lanczos1 Lanczos2 Lanczos3": lambda b, x: sum(b[k] * exp(-b[k + 1] * x) for k in (0, 2, 4)),
    "MGH09": lambda b, x: b[0] * (x**2 + x * b[1]) / (x**2 + x * b[2] + b[3]),
    "MGH10": lambda b, x: b[0] * exp(b[1] / (x + b[2])),
    "MGH17": lambda b, x: b[0] + b[1] * exp(-x * b[3]) + b[2] * exp(-x * b[4]),
    "Misra1b": lambda b, x: b[0] * (1 - (1 + b[1] * x / 2) ** -2),
    "Misra1c": lambda b, x: b[0] * (1 - (1 + 2 * b[1] * x) ** -0.5),
    "Misra1d": lambda b, x: b[0] * b[1] * x / (1 + b[1] * x),
    "Nelson": lambda b, x: b[0] - b[1] * x[0] * exp(-b[2] * x[1]),
    "Rat42": lambda b, x: b[0] / (1 + exp(b[1] - b[2] * x)),
    "Rat43": lambda b, x: b[0] / (1 + exp(b[1] - b[2] * x)) ** (1 / b[3]),
    "Roszman1": lambda b, x: b[0] - b[1] * x - arctan(b[2] / (x - b[3])) / pi,
}
MODELS = {name: model for names, model in FAMILIES.items() for name in names.split()}


class Problem(NamedTuple):
    x: np.ndarray
    y: np.ndarray
    starts: np.ndarray
    certified: np.ndarray


def read(path: Path) -> Problem:
    text = path.read_text()
    table = np.loadtxt(re.findall(r"^ *b\d+ *=(.*)", text, re.MULTILINE)).T
    columns = np.loadtxt(text.rpartition("Data:")[2].splitlines()[1:]).T
    return Problem(columns[1:].squeeze(), np.log(columns[0]) if "log[y]" in text else columns[0], table[:2], table[2])


def fit(model: Model, x: np.ndarray, y: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """For each start, the parameters before and after the Newton steps."""

    def misfit(b: sj.Tensor) -> sj.Tensor:
        return model(b, x) - y

    residuals, jacobian = sj.compile(misfit), sj.compile(sj.func.jacobian(misfit))
    squares, fits = sj.optim.Objective(lambda b: (misfit(b) ** 2).sum(), starts[0]), []
    least_squares = partial(scipy.optimize.least_squares, max_nfev=5000, ftol=1e-12, xtol=1e-12, gtol=None)
    for start in starts:
        with np.errstate(over="ignore"):  # in a trial step that is then turned down
            b = near = least_squares(lambda b: np.array(residuals(b)), start, lambda b: np.array(jacobian(b))).x
        for _ in range(NEWTON_STEPS):
            hessian = squares.hess(b)
            scale = np.sqrt(abs(hessian.diagonal()))  # the parameters differ by up to nine orders of magnitude
            b = b - np.linalg.solve(hessian / np.outer(scale, scale), squares.jac(b) / scale) / scale
        fits.append([near, b])
    return np.array(fits)


def digits(found: np.ndarray, certified: np.ndarray) -> np.ndarray:
    """NIST's log relative error, of the worst parameter."""
    return -np.log10(np.maximum(abs(found / certified - 1).max(axis=-1), 10.0**-CERTIFIED_DIGITS))


def plot(scores: dict[str, np.ndarray], path: Path) -> None:
    figure = Figure(figsize=(10, 4), layout="constrained")
    axes, (before, after) = figure.subplots(), np.array(list(scores.values())).min(axis=1).T
    axes.bar(list(scores), after, label="after Newton's steps")
    axes.plot(before, "o", color="C1", label="before")
    axes.set(ylabel="Certified digits, from the worse start", ylim=(0, 12.5))
    axes.tick_params("x", labelrotation=90)
    axes.legend(ncols=2, loc="upper right")
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="that holds NIST's files, Bennett5.dat to Thurber.dat")
    parser.add_argument("--output", type=Path, default=Path("nist.png"), help="where to save the plot")
    parser.add_argument("--quick", action="store_true", help="fit only four of the problems")
    args = parser.parse_args()
    if not args.output.parent.is_dir():
        parser.error(f"--output: there is no folder {args.output.parent}")
    files = {name: args.folder / f"{name}.dat" for name in (QUICK if args.quick else sorted(MODELS))}
    if missing := [path.name for path in files.values() if not path.is_file()]:
        parser.error(f"{args.folder} lacks {', '.join(missing)}")

    scores = {}
    print("digits from   start 1   start 2   (before Newton's steps)")
    for name, path in tqdm(files.items(), mininterval=0.5, leave=False):
        x, y, starts, certified = read(path)
        scores[name] = digits(fit(MODELS[name], x, y, starts), certified)
        before, after = scores[name].T
        tqdm.write(f"{name:11}{after[0]:10.1f}{after[1]:10.1f}   ({before[0]:.1f}, {before[1]:.1f})")
    worst = np.array([score[:, 1].min() for score in scores.values()])
    print(f"fewest certified digits: {worst.min():.1f}; {(worst >= 9).sum()} of {len(worst)} have 9 from both starts")

    plot(scores, args.output)
    print(f"plot saved to {args.output}")


if __name__ == "__main__":
    main()
