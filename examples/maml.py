"""Second-order MAML learns to fit a new sinusoid in one gradient step (Finn, Abbeel and Levine, 2017).

The loss is that of the weights after the step, so training differentiates a gradient; `vmap` batches the tasks.
The baseline is the same network pretrained on all tasks, and then given its best step size.
"""

import argparse
from itertools import pairwise
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from tqdm import trange

import stagejit as sj

SHOTS, TASKS_PER_STEP, STEP_SIZE = 10, 25, 0.01
GRID = np.linspace(-5.0, 5.0, 100, dtype=np.float32)

Weights = list[sj.Tensor]


def sinusoids(rng: np.random.Generator, x: np.ndarray) -> np.ndarray:
    """A new task for each row of `x`: its points (x, y), in an array of shape (tasks, points, 2)."""
    amplitude, phase = rng.uniform([0.1, 0.0], [5.0, np.pi], (len(x), 2)).T[..., None]
    return np.stack([x, amplitude * np.sin(x - phase)], axis=-1, dtype=np.float32)


def initial_weights(rng: np.random.Generator) -> Weights:
    arrays = []
    for fan_in, fan_out in pairwise([1, 40, 40, 1]):
        arrays += [rng.normal(scale=np.sqrt(1 / (fan_in + fan_out)), size=(fan_in, fan_out)), np.zeros(fan_out)]
    return [sj.tensor(array, np.float32, requires_grad=True) for array in arrays]


def predict(weights: Weights, x: sj.Tensor) -> sj.Tensor:
    w1, b1, w2, b2, w3, b3 = weights
    return (np.maximum(np.maximum(x[:, None] @ w1 + b1, 0) @ w2 + b2, 0) @ w3 + b3)[:, 0]


def error(weights: Weights, points: sj.Tensor) -> sj.Tensor:
    return ((predict(weights, points[:, 0]) - points[:, 1]) ** 2).mean()


def adapted(weights: Weights, shots: sj.Tensor, step_size: float) -> Weights:
    return [w - step_size * slope for w, slope in zip(weights, sj.func.grad(error)(weights, shots))]


def error_after_step(weights: Weights, tasks: sj.Tensor, step_size: float) -> sj.Tensor:
    """Each task adapts to its first points, and is scored on the rest."""
    return sj.func.vmap(lambda points: error(adapted(weights, points[:SHOTS], step_size), points[SHOTS:]))(tasks).mean()


def train(name: str, rng: np.random.Generator, steps: int, meta: bool) -> Weights:
    weights = initial_weights(rng)
    optimizer = sj.optim.Adam(weights)

    @sj.compile
    def step(tasks: sj.Tensor) -> sj.Tensor:
        optimizer.zero_grad()
        loss = error_after_step(weights, tasks, STEP_SIZE) if meta else error(weights, tasks.reshape(-1, 2))
        loss.backward()
        optimizer.step()
        return loss.detach()

    for done in (progress := trange(steps, desc=f"{name:10}", mininterval=0.5)):
        optimizer.param_groups[0]["lr"] = 5e-3 * (1 - done / steps)
        loss = step(sinusoids(rng, rng.uniform(-5.0, 5.0, (TASKS_PER_STEP, 2 * SHOTS))))
        progress.set_postfix_str(f"loss {loss.item():.3f}", refresh=False)
    return [w.detach() for w in weights]


def held_out_tasks(rng: np.random.Generator, count: int) -> sj.Tensor:
    return sj.tensor(sinusoids(rng, np.hstack([rng.uniform(-5.0, 5.0, (count, SHOTS)), np.tile(GRID, (count, 1))])))


def plot(models: dict[str, tuple[Weights, float]], tasks: sj.Tensor, path: Path) -> None:
    figure = Figure(figsize=(12, 4), layout="constrained")
    for axes, points in zip(figure.subplots(1, len(tasks), sharey=True), tasks):
        axes.plot(*points[SHOTS:].numpy().T, color="0.75", linewidth=4, label="task")
        axes.plot(*points[:SHOTS].numpy().T, "k^", label="shots")
        for name, (weights, step_size) in models.items():
            axes.plot(GRID, predict(adapted(weights, points[:SHOTS], step_size), GRID), label=f"{name}, one step")
        axes.set(xlabel="x")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=4)
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seed", type=int, default=0, help="for the tasks and the initial weights")
    parser.add_argument("--output", type=Path, default=Path("maml.png"), help="where to save the plot")
    parser.add_argument("--quick", action="store_true", help="train briefly, and score on fewer tasks")
    args = parser.parse_args()
    if not args.output.parent.is_dir():
        parser.error(f"--output: there is no folder {args.output.parent}")
    steps, count = (1000, 100) if args.quick else (30_000, 1000)
    rng = np.random.default_rng(args.seed)
    meta, pretrained = train("MAML", rng, steps, meta=True), train("pretrained", rng, steps, meta=False)

    # The baseline's step size is chosen on the very tasks that score it, which can only favour it.
    tasks, score = held_out_tasks(rng, count), sj.compile(error_after_step)
    theirs, best = min((score(pretrained, tasks, size).item(), size) for size in np.geomspace(1e-3, 0.3, 20).tolist())
    ours = score(meta, tasks, STEP_SIZE).item()
    print(f"the pretrained network's best step size: {best:.3f}")
    print(f"held-out MSE after one step: MAML {ours:.3f}, pretrained {theirs:.3f}, ratio {ours / theirs:.3f}")

    plot({"MAML": (meta, STEP_SIZE), "pretrained": (pretrained, best)}, tasks[:3], args.output)
    print(f"plot saved to {args.output}")


if __name__ == "__main__":
    main()
