"""A message-passing network learns the forces on molecules, from an extended XYZ file in eV and Å.

It predicts an energy that no rotation, translation or renumbering of the atoms changes. Forces are minus its
gradient, so training on them differentiates a gradient. Molecules of mixed sizes are padded, and share one trace.
"""

import argparse
from pathlib import Path

import ase.io
import numpy as np
from matplotlib.figure import Figure
from tqdm import trange

import stagejit as sj
from stagejit import nn

CUTOFF, WAVES, BATCH = 5.0, 8, 10
# Which of the 13 products of a direction's components (1; x, y, z; xx, xy, ..., zz) are of degree 0, 1 and 2.
DEGREES = np.repeat(np.eye(3, dtype=np.float32), [1, 3, 9], axis=1)


def read(path: Path) -> np.ndarray:
    """By molecule and atom: the atomic number, the position and the force. Padding is zero."""
    molecules = ase.io.read(path, ":", format="extxyz")
    if not molecules or any(
        atoms.pbc.any() or "forces" not in getattr(atoms.calc, "results", ()) for atoms in molecules
    ):
        raise ValueError(f"{path} must hold molecules with forces and without periodic boundaries")
    table = np.zeros((len(molecules), max(map(len, molecules)), 7), np.float32)
    for rows, atoms in zip(table, molecules):
        rows[: len(atoms)] = np.column_stack([atoms.numbers, atoms.positions, atoms.get_forces()])
    return table


class Interaction(nn.Module):
    """Each atom sums its neighbours' messages, weighted by direction. The sums' lengths update its state."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.radial, self.sender = nn.Linear(WAVES, width, bias=False), nn.Linear(width, width)
        self.mix = nn.Linear(width, width, bias=False)
        self.update = nn.Sequential(nn.Linear(5 * width, width), nn.SiLU(), nn.Linear(width, width))

    def forward(self, state: sj.Tensor, waves: sj.Tensor, angular: sj.Tensor) -> sj.Tensor:
        messages = self.radial(waves) * self.sender(state)[:, None]
        moments = self.mix(np.einsum("bijm,bijc->bimc", angular, messages))
        lengths = (DEGREES @ moments**2).reshape(*state.shape[:2], -1)
        return state + self.update(np.concatenate([state, moments[:, :, 0], lengths], axis=-1))


class ForceField(nn.Module):
    def __init__(self, elements: np.ndarray, width: int, depth: int) -> None:
        super().__init__()
        self.elements = elements
        self.embedding = nn.Parameter(sj.random.default_generator.normal(size=(len(elements), width)).astype("f"))
        self.interactions = nn.ModuleList(Interaction(width) for _ in range(depth))
        self.readout = nn.Sequential(nn.Linear(width, width), nn.SiLU(), nn.Linear(width, 1, bias=False))

    def energy(self, numbers: sj.Tensor, positions: sj.Tensor) -> sj.Tensor:
        present, offsets = numbers > 0, positions[:, None] - positions[:, :, None]
        pairs = present[:, None] & present[:, :, None] & ~np.eye(numbers.shape[1], dtype=bool)
        distance = np.sqrt(np.where(pairs, (offsets**2).sum(-1), CUTOFF**2))[..., None]
        envelope = np.maximum(1 - (distance / CUTOFF) ** 2, 0) ** 2  # zero for what isn't a pair
        waves = 2 * envelope * np.sin(distance * np.arange(1, WAVES + 1, dtype="f") * (np.pi / CUTOFF)) / distance
        unit = offsets / distance
        products = (unit[..., None] * unit[..., None, :]).reshape(*pairs.shape, 9)
        angular = np.concatenate([np.ones_like(distance), unit, products], axis=-1)
        state = (numbers[..., None] == self.elements) @ self.embedding
        for interaction in self.interactions:
            state = interaction(state, waves, angular)
        return (self.readout(state)[..., 0] * present).sum(axis=1)

    def forward(self, table: sj.Tensor) -> sj.Tensor:
        positions = sj.tensor(table[..., 1:4], requires_grad=True)
        return -sj.grad(self.energy(table[..., 0], positions).sum(), [positions], create_graph=True)[0]


def train(model: ForceField, table: np.ndarray, rng: np.random.Generator, epochs: int) -> None:
    optimizer = sj.optim.Adam(model.parameters(), betas=(0.9, 0.99))

    @sj.compile
    def step(batch: sj.Tensor) -> sj.Tensor:
        optimizer.zero_grad()
        squares = ((model(batch) - batch[..., 4:]) ** 2).sum(axis=-1)
        loss = np.sqrt(squares + 1e-6).sum() / (batch[..., 0] > 0).sum(dtype=np.float32)
        loss.backward()
        optimizer.step()
        return loss.detach()

    for epoch in (progress := trange(epochs, desc="epoch", mininterval=0.5)):
        optimizer.param_groups[0]["lr"] = 5e-3 * (1 - epoch / epochs)
        batches = np.resize(rng.permutation(len(table)), (-(-len(table) // BATCH), BATCH))  # the last wraps around
        loss = np.mean([step(table[batch]).item() for batch in batches])
        progress.set_postfix_str(f"mean error of a force {loss:.4f} eV/Å", refresh=False)


def force_components(model: ForceField, table: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The file's and the model's, without the padding."""
    predicted = np.concatenate([model(table[at : at + 100]).detach().numpy() for at in range(0, len(table), 100)])
    present = table[..., 0] > 0
    return table[present, 4:].ravel(), predicted[present].ravel()


def plot(true: np.ndarray, predicted: np.ndarray, path: Path) -> None:
    figure = Figure(figsize=(10, 4), layout="constrained")
    parity, errors = figure.subplots(1, 2)
    parity.axline((0, 0), slope=1, color="0.75")
    parity.plot(true, predicted, ".", markersize=2)
    parity.set(title="Force components", xlabel="reference (eV/Å)", ylabel="predicted (eV/Å)")
    errors.hist(predicted - true, bins=60, log=True)
    errors.set(title="Their errors", xlabel="eV/Å", ylabel="count")
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("train", type=Path, help="the molecules to train on; one in 20 is held out")
    parser.add_argument("--test", type=Path, help="more molecules, which are only scored")
    parser.add_argument("--seed", type=int, default=0, help="for the split, the batches and the initial weights")
    parser.add_argument("--output", type=Path, default=Path("force_field.png"), help="where to save the plot")
    parser.add_argument("--quick", action="store_true", help="train a small network, briefly")
    args = parser.parse_args()
    if not args.output.parent.is_dir():
        parser.error(f"--output: there is no folder {args.output.parent}")
    rng = np.random.default_rng(args.seed)
    sj.random.seed(args.seed)
    try:
        table, scored = rng.permutation(read(args.train)), {"test": read(args.test)} if args.test else {}
    except (OSError, ValueError) as error:
        parser.error(str(error))
    if len(table) < 20:
        parser.error(f"{args.train} has {len(table)} molecules, and training needs at least 20")
    held_out, table = np.split(table, [len(table) // 20])
    elements, scored = np.setdiff1d(table[..., 0], [0]), {"held-out": held_out} | scored
    for name, molecules in scored.items():
        if unseen := np.setdiff1d(molecules[..., 0], [0, *elements]).astype(int).tolist():
            parser.error(f"the {name} molecules have atomic numbers that training doesn't see: {unseen}")

    width, depth, epochs = (16, 1, 10) if args.quick else (32, 2, 100)
    model = ForceField(elements, width, depth)
    train(model, table, rng, epochs)
    for name, molecules in scored.items():
        true, predicted = force_components(model, molecules)
        print(f"{name} force MAE: {abs(predicted - true).mean():.4f} eV/Å (predicting zero: {abs(true).mean():.3f})")

    plot(true, predicted, args.output)
    print(f"plot saved to {args.output}")


if __name__ == "__main__":
    main()
