"""A Hamiltonian network learns a mass on a spring, and conserves its energy (Greydanus, Dzamba and Yosinski, 2019).

The true energy is q^2 + p^2. A plain network learns (dq/dt, dp/dt) directly. The Hamiltonian one learns a
scalar H and gives (dH/dp, -dH/dq), so that training differentiates a gradient. Data and training are the paper's.
"""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from tqdm import trange

import stagejit as sj
from stagejit import nn

NOISE, TIME_STEP = 0.1, 0.05
TIMES = np.linspace(0.0, 100.0, round(100 / TIME_STEP) + 1)

Field = Callable[[sj.Tensor], sj.Tensor]


def orbits(rng: np.random.Generator, count: int, times: np.ndarray) -> np.ndarray:
    """Exact states (q, p), by time and orbit."""
    radius, angle = rng.uniform(0.1, 1.0, count), rng.uniform(0.0, 2 * np.pi, count) - 2 * times[:, None]
    return np.stack([radius * np.cos(angle), radius * np.sin(angle)], axis=-1, dtype=np.float32)


def turned(slope: sj.Tensor) -> sj.Tensor:
    """Hamilton's equations: from the energy's gradient to the velocity."""
    return np.stack([slope[:, 1], -slope[:, 0]], axis=1)


def hamiltonian_field(net: nn.Module, states: sj.Tensor) -> sj.Tensor:
    with sj.enable_grad():
        states = sj.tensor(states, requires_grad=True)
        (slope,) = sj.grad(net(states).sum(), [states], create_graph=True)
    return turned(slope)


def network(rng: np.random.Generator, width: int, outputs: int) -> nn.Module:
    layers = [nn.Linear(2, width), nn.Linear(width, width), nn.Linear(width, outputs, bias=False)]
    for layer in layers:
        left, _, right = np.linalg.svd(rng.normal(size=layer.weight.shape), full_matrices=False)
        layer.weight.data = left @ right  # orthogonal
    return nn.Sequential(layers[0], nn.Tanh(), layers[1], nn.Tanh(), layers[2])


def train(name: str, net: nn.Module, field: Field, states: np.ndarray, velocities: np.ndarray, steps: int) -> None:
    optimizer = sj.optim.Adam(net.parameters(), lr=1e-3, weight_decay=1e-4)

    @sj.compile
    def step(states: sj.Tensor, velocities: sj.Tensor) -> sj.Tensor:
        optimizer.zero_grad()
        loss = ((field(states) - velocities) ** 2).mean()
        loss.backward()
        optimizer.step()
        return loss.detach()

    for _ in (progress := trange(steps, desc=f"{name:11}", mininterval=0.5)):
        progress.set_postfix_str(f"loss {step(states, velocities).item():.3e}", refresh=False)


def rollout(field: Field, start: np.ndarray) -> np.ndarray:
    @sj.compile
    def runge_kutta(y: sj.Tensor) -> sj.Tensor:
        k1 = field(y)
        k2 = field(y + TIME_STEP / 2 * k1)
        k3 = field(y + TIME_STEP / 2 * k2)
        return y + TIME_STEP / 6 * (k1 + 2 * k2 + 2 * k3 + field(y + TIME_STEP * k3))

    states = [start]
    with sj.no_grad():
        for _ in TIMES[1:]:
            states.append(runge_kutta(states[-1]).numpy())
    return np.stack(states)


def energy(states: np.ndarray) -> np.ndarray:
    return (states**2).sum(axis=-1)


def plot(paths: dict[str, np.ndarray], path: Path) -> None:
    figure = Figure(figsize=(10, 4), layout="constrained")
    phase, drift = figure.subplots(1, 2, width_ratios=[2, 3])
    for name, states in paths.items():
        phase.plot(*states.T, linewidth=0.7)
        drift.plot(TIMES, energy(states), linewidth=0.7, label=name)
    phase.set(title="One rollout", xlabel="q", ylabel="p", aspect="equal")
    drift.set(title="Its true energy", xlabel="t", ylabel="$q^2 + p^2$")
    drift.legend()
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seed", type=int, default=0, help="for the data and the initial weights")
    parser.add_argument("--output", type=Path, default=Path("hamiltonian.png"), help="where to save the plot")
    parser.add_argument("--quick", action="store_true", help="train narrow networks, briefly")
    args = parser.parse_args()
    if not args.output.parent.is_dir():
        parser.error(f"--output: there is no folder {args.output.parent}")
    width, steps = (32, 600) if args.quick else (200, 2000)
    rng = np.random.default_rng(args.seed)
    sj.random.seed(args.seed)

    clean = orbits(rng, 25, np.linspace(0.0, 3.0, 30)).reshape(-1, 2)
    noisy, velocities = clean + rng.normal(scale=NOISE, size=clean.shape).astype(np.float32), turned(2 * clean)
    paths, fits = {"exact": orbits(rng, 15, TIMES)}, []
    start = paths["exact"][0]
    plain, scalar = network(rng, width, 2), network(rng, width, 1)
    for name, net, field in [("plain", plain, plain), ("Hamiltonian", scalar, partial(hamiltonian_field, scalar))]:
        train(name, net, field, noisy, velocities, steps)
        paths[name] = rollout(field, start)
        fits.append(f"{name} {((field(sj.tensor(start)) - turned(2 * start)) ** 2).mean().item():.2e}")

    print("held-out velocity MSE:", ", ".join(fits))  # a network that stood still would conserve energy too
    for end in (20, 100):
        errors = {name: (energy(x) - energy(paths["exact"]))[end >= TIMES] ** 2 for name, x in paths.items()}
        ours, theirs = errors["Hamiltonian"].mean(), errors["plain"].mean()
        print(f"energy MSE to t = {end}: Hamiltonian {ours:.2e}, plain {theirs:.2e}, ratio {theirs / ours:.0f}")

    widest = energy(start).argmax()
    plot({name: states[:, widest] for name, states in paths.items()}, args.output)
    print(f"plot saved to {args.output}")


if __name__ == "__main__":
    main()
