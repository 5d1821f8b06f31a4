"""The ground state of the helium atom, by variational Monte Carlo with a small neural wave function.

The energy of a wave function psi is the mean of its local energy, (H psi) / psi, over electron positions drawn from
psi^2. It is never below the exact energy, so training lowers it. The kinetic part needs the Laplacian of the network at
every position. Units are atomic: bohr and hartree. A position is a row of six numbers, three for each electron.
"""

import argparse
from collections.abc import Callable
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from tqdm import trange

import stagejit as sj
from stagejit import func, nn

EXACT, HARTREE_FOCK = -2.90372, -2.86168
CHARGE = 2.0
MOVES, MOVE_SIZE = 8, 0.35  # Metropolis moves in one call of the sampler, and the standard deviation of each
BURN_IN = 100  # calls of the sampler before its walkers are used

LogPsi = Callable[[sj.Tensor], sj.Tensor]


def distances(positions: sj.Tensor) -> sj.Tensor:
    """Along the last axis: from each electron to the nucleus, and between the two electrons."""
    first, second = positions[..., :3], positions[..., 3:]
    return np.stack([np.sqrt((x * x).sum(-1)) for x in (first, second, first - second)], axis=-1)


class WaveFunction(nn.Module):
    """log psi, which is symmetric in the two electrons because their spins are opposite.

    The explicit terms have the exact slopes where two particles meet (Kato's cusp conditions), which keeps the local
    energy finite there. The network's inputs have no slope at zero, so training can't spoil that.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        hidden = [nn.Linear(3, width), nn.Tanh(), nn.Linear(width, width), nn.Tanh()]
        self.net = nn.Sequential(*hidden, nn.Linear(width, 1, bias=False))

    def forward(self, positions: sj.Tensor) -> sj.Tensor:
        r = distances(positions)
        cusps = -CHARGE * (r[..., 0] + r[..., 1]) + r[..., 2] / (2 + r[..., 2])
        features = r * r / (1 + r)
        exchanged = np.stack([features[..., 1], features[..., 0], features[..., 2]], axis=-1)
        return cusps + (self.net(features) + self.net(exchanged))[..., 0]


def local_energy(log_psi: LogPsi, positions: sj.Tensor) -> sj.Tensor:
    """The kinetic part uses (laplacian psi) / psi = laplacian(log psi) + |grad log psi|^2."""
    slope = func.vmap(func.grad(log_psi))(positions)
    kinetic = -0.5 * (func.vmap(func.laplacian(log_psi))(positions) + (slope * slope).sum(1))
    inverse = 1 / distances(positions)
    return kinetic - CHARGE * (inverse[:, 0] + inverse[:, 1]) + inverse[:, 2]


def surrogate_loss(log_psi: LogPsi, positions: sj.Tensor, energies: sj.Tensor) -> sj.Tensor:
    """Its gradient is that of the energy. The local energies' own gradient averages to zero, since H is Hermitian."""
    return 2 * ((energies - energies.mean()).detach() * log_psi(positions)).mean()


class Walkers:
    """Independent Metropolis chains, whose positions are distributed as psi^2."""

    def __init__(self, log_psi: LogPsi, count: int, rng: sj.random.Generator) -> None:
        self.log_psi, self.rng = log_psi, rng
        self.positions = 0.6 * rng.standard_normal((count, 6), np.float32)
        for _ in range(BURN_IN):
            self.advance()

    def advance(self) -> sj.Tensor:
        self.positions = metropolis(self.log_psi, self.positions, self.rng)
        return self.positions


@sj.compile(nderivs=0)
def metropolis(log_psi: LogPsi, positions: sj.Tensor, rng: sj.random.Generator) -> sj.Tensor:
    with sj.no_grad():
        current = log_psi(positions)
        for _ in range(MOVES):
            moved = positions + MOVE_SIZE * rng.standard_normal(positions.shape, np.float32)
            proposed = log_psi(moved)
            is_accepted = rng.random(len(positions), np.float32) < np.exp(2 * (proposed - current))
            positions = np.where(is_accepted[:, None], moved, positions)
            current = np.where(is_accepted, proposed, current)
    return positions


def train(log_psi: WaveFunction, walkers: Walkers, steps: int) -> np.ndarray:
    """Gives the walkers' mean local energy at each step."""
    optimizer = sj.optim.Adam(log_psi.parameters())

    @sj.compile(nderivs=0)
    def step(positions: sj.Tensor) -> sj.Tensor:
        with sj.no_grad():
            energies = local_energy(log_psi, positions)
        optimizer.zero_grad()
        surrogate_loss(log_psi, positions, energies).backward()
        optimizer.step()
        return energies.mean()

    history = []
    for done in (progress := trange(steps, desc="training  ", mininterval=0.5)):
        optimizer.param_groups[0]["lr"] = 1e-2 * (1 - done / steps)
        history.append(step(walkers.advance()).item())
        progress.set_postfix_str(f"energy {np.mean(history[-50:]):.4f}", refresh=False)
    return np.array(history)


def evaluate(log_psi: LogPsi, walkers: Walkers, rounds: int) -> tuple[float, float]:
    """The energy and its standard error.

    One walker's successive positions are correlated, but different walkers are independent. So the error comes from
    the spread of the walkers' own averages, which is right however long the correlation lasts.
    """
    measure = sj.compile(lambda positions: local_energy(log_psi, positions), nderivs=0)
    averages = np.zeros(len(walkers.positions))
    with sj.no_grad():
        for _ in trange(rounds, desc="evaluation", mininterval=0.5):
            averages += measure(walkers.advance()).numpy().astype(float) / rounds
    return averages.mean(), averages.std(ddof=1) / np.sqrt(len(averages))


def plot(history: np.ndarray, energy: float, log_psi: LogPsi, path: Path) -> None:
    figure = Figure(figsize=(10, 4), layout="constrained")
    training, hole = figure.subplots(1, 2, width_ratios=[3, 2])
    training.plot(history, linewidth=0.5, label="mean over the walkers")
    training.plot(len(history), energy, "o", label=f"evaluation, {energy:.5f}")
    training.axhline(HARTREE_FOCK, color="0.5", linestyle=":", label="Hartree-Fock")
    training.axhline(EXACT, color="black", linewidth=1, linestyle="--", label=f"exact, {EXACT}")
    training.set(title="Energy", xlabel="step", ylabel="hartree", ylim=(EXACT - 0.02, HARTREE_FOCK + 0.01))
    training.legend()

    angles = np.linspace(-np.pi, np.pi, 201)
    positions = np.zeros((len(angles), 6), np.float32)
    positions[:, 0], positions[:, 3], positions[:, 4] = 0.5, 0.5 * np.cos(angles), 0.5 * np.sin(angles)
    psi = np.exp(log_psi(sj.tensor(positions)).detach().numpy())
    hole.plot(np.degrees(angles), psi / psi.max())
    hole.set(title="The electrons avoid each other", xlabel="angle between them, both at 0.5 bohr", ylabel=r"$\psi$")
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seed", type=int, default=0, help="for the initial weights and the walkers")
    parser.add_argument("--output", type=Path, default=Path("helium.png"), help="where to save the plot")
    parser.add_argument("--quick", action="store_true", help="use fewer walkers, and train briefly")
    args = parser.parse_args()
    if not args.output.parent.is_dir():
        parser.error(f"--output: there is no folder {args.output.parent}")
    count, steps, rounds = (512, 300, 100) if args.quick else (2048, 1500, 500)
    rng = sj.random.seed(args.seed)

    log_psi = WaveFunction(width=16)
    history = train(log_psi, Walkers(log_psi, count, rng), steps)
    # Fresh walkers, since the weights were fitted to the positions that the old ones visited.
    energy, error = evaluate(log_psi, Walkers(log_psi, count, rng), rounds)
    print(f"energy {energy:.5f} +- {error:.5f} hartree, from {count * rounds:,} positions")
    print(f"difference from the exact {EXACT}: {1e3 * (energy - EXACT):+.2f} millihartree")

    plot(history, energy, log_psi, args.output)
    print(f"plot saved to {args.output}")


if __name__ == "__main__":
    main()
