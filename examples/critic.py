"""A convolutional critic learns to tell rings from discs, under a gradient penalty (Gulrajani et al., 2017).

The penalty draws the norm of the critic's gradient by its input towards 1, between real and fake images, so
training differentiates a gradient. The discs stand in for a generator's output. The rest of the loss rewards a
steeper critic, so the norm settles a little above 1: by about the gap in score over twice the penalty's weight.
"""

import argparse
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from tqdm import trange

import stagejit as sj
from stagejit import nn

SIDE, BATCH, PENALTY = 16, 32, 10.0


def images(rng: np.random.Generator, count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Rings, discs, and a random point on the line between each ring and its disc."""
    centre, radius = rng.uniform(6.0, 9.0, (2, 2, count, 1, 1, 1)), rng.uniform(3.0, 5.0, (2, count, 1, 1, 1))
    outside = np.hypot(np.arange(SIDE)[:, None] - centre[0], np.arange(SIDE) - centre[1]) - radius
    real, fake = 0.25 * np.exp(-(outside[0] ** 2)), 0.25 / (1 + np.exp(2 * outside[1]))
    between = fake + rng.random((count, 1, 1, 1)) * (real - fake)
    return real.astype(np.float32), fake.astype(np.float32), between.astype(np.float32)


def network(width: int) -> nn.Module:
    first, second = nn.Conv2d(1, width, 4, stride=2, padding=1), nn.Conv2d(width, 2 * width, 4, stride=2, padding=1)
    return nn.Sequential(first, nn.SiLU(), second, nn.SiLU(), nn.Flatten(), nn.Linear(2 * width * (SIDE // 4) ** 2, 1))


def gradient_norms(critic: nn.Module, x: sj.Tensor) -> sj.Tensor:
    x = sj.tensor(x, requires_grad=True)
    (slope,) = sj.grad(critic(x).sum(), [x], create_graph=True)
    return np.sqrt((slope**2).sum(axis=(1, 2, 3)))


def loss_and_norms(critic: nn.Module, real: sj.Tensor, fake: sj.Tensor, between: sj.Tensor) -> tuple[sj.Tensor, ...]:
    norms = gradient_norms(critic, between)
    return (critic(fake) - critic(real)).mean() + PENALTY * ((norms - 1) ** 2).mean(), norms


def train(critic: nn.Module, rng: np.random.Generator, steps: int) -> np.ndarray:
    """Gives the gradient norms, by step and image."""
    optimizer, history = sj.optim.Adam(critic.parameters(), betas=(0.5, 0.9)), []

    @sj.compile
    def step(*batch: sj.Tensor) -> sj.Tensor:
        optimizer.zero_grad()
        loss, norms = loss_and_norms(critic, *batch)
        loss.backward()
        optimizer.step()
        return norms.detach()

    for done in (progress := trange(steps, mininterval=0.5)):
        optimizer.param_groups[0]["lr"] = 3e-3 * (1 - done / steps)
        history.append(step(*images(rng, BATCH)).numpy())
        progress.set_postfix_str(f"gradient norm {history[-1].mean():.3f}", refresh=False)
    return np.stack(history)


def plot(history: np.ndarray, real: np.ndarray, fake: np.ndarray, path: Path) -> None:
    figure = Figure(figsize=(10, 4), layout="constrained")
    samples, norms = figure.subplots(1, 2, width_ratios=[2, 3])
    samples.imshow(np.block([list(real[:4, 0]), list(fake[:4, 0])]), cmap="gray_r")
    samples.set(title="Real (above) and fake images", xticks=[], yticks=[])
    steps = np.arange(1, len(history) + 1)
    norms.axhline(1, color="0.5", linestyle="--")
    norms.fill_between(steps, history.min(axis=1), history.max(axis=1), alpha=0.3, label="range in a batch")
    norms.semilogx(steps, history.mean(axis=1), label="mean")
    norms.set(title="Norm of the critic's gradient", xlabel="step")
    norms.legend()
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seed", type=int, default=0, help="for the images and the initial weights")
    parser.add_argument("--output", type=Path, default=Path("critic.png"), help="where to save the plot")
    parser.add_argument("--quick", action="store_true", help="train a narrow critic, briefly")
    args = parser.parse_args()
    if not args.output.parent.is_dir():
        parser.error(f"--output: there is no folder {args.output.parent}")
    width, steps = (4, 200) if args.quick else (8, 3000)
    rng = np.random.default_rng(args.seed)
    sj.random.seed(args.seed)
    critic, (real, fake, between) = network(width), images(rng, 500)

    # The loss holds a gradient already, so its first order is the critic's second.
    print(sj.verify(sj.compile(loss_and_norms, nderivs=1), (critic, *images(rng, 2))), flush=True)

    before = gradient_norms(critic, between).detach().numpy()
    history = train(critic, rng, steps)
    for name, norms in [("before", before), ("after", gradient_norms(critic, between).detach().numpy())]:
        print(f"held-out gradient norm {name} training: {norms.mean():.3f}, standard deviation {norms.std():.3f}")
    print(f"real images score higher by {(critic(real) - critic(fake)).mean().item():.3f}")

    plot(history, real, fake, args.output)
    print(f"plot saved to {args.output}")


if __name__ == "__main__":
    main()
