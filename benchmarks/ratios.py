"""The comparisons drawn from a run of `run.py`. Each ratio is above 1 where stagejit is ahead."""

from dataclasses import dataclass
from statistics import geometric_mean
from typing import Any

Rows = dict[str, dict[str, Any]]  # one workload's figures, by contestant
Race = dict[str, Rows]  # by workload

PEERS = ("torch-eager", "torch-script", "torch-compile", "jax-jit", "jax-forward", "jax-jet", "jax-folx")


def figure(rows: Rows, contestant: str, key: str) -> float | None:
    """None where the contestant did not run, or gave a wrong answer."""
    row = rows.get(contestant)
    return None if row is None or "failed" in row else row[key]


@dataclass(frozen=True)
class Comparison:
    title: str
    ours: str
    peers: tuple[str, ...]
    key: str = "step_ms"

    def ratio(self, rows: Rows) -> float | None:
        ours = figure(rows, self.ours, self.key)
        theirs = [x for peer in self.peers if (x := figure(rows, peer, self.key)) is not None]
        return min(theirs) / ours if theirs and ours is not None else None

    def summary(self, race: Race) -> tuple[float, float] | None:
        """The geometric mean and the worst ratio. A mean that left out a failure would flatter, so there is none."""
        ratios = [self.ratio(rows) for rows in race.values()]
        return None if None in ratios else (geometric_mean(ratios), min(ratios))


WHOLE = Comparison("`sj-whole` against the fastest peer", "sj-whole", PEERS)
STAGED = Comparison("`sj-staged` against PyTorch's faster tape", "sj-staged", ("torch-eager", "torch-script"))
TORCH = Comparison("`sj-torch` against PyTorch's faster tape", "sj-torch", STAGED.peers)
COMPARISONS = (
    WHOLE,
    STAGED,
    TORCH,
    Comparison("`sj-torch-whole` against `torch-eager`", "sj-torch-whole", ("torch-eager",)),
    Comparison("`sj-eager` against `torch-eager`", "sj-eager", ("torch-eager",)),
    Comparison("`sj-whole` against `jax-jit`", "sj-whole", ("jax-jit",)),
    Comparison("`sj-staged` against `torch-eager`", "sj-staged", ("torch-eager",)),
    Comparison("`sj-whole` against `jax-scan`", "sj-whole", ("jax-scan",)),
    Comparison("`sj-whole` against JAX's forward modes", "sj-whole", ("jax-forward", "jax-jet", "jax-folx")),
    Comparison("`sj-whole` against `sj-baseline`", "sj-whole", ("sj-baseline",)),
    Comparison("First call against `sj-baseline`", "sj-whole", ("sj-baseline",), "first_call_s"),
    Comparison("First call against `jax-jit`", "sj-whole", ("jax-jit",), "first_call_s"),
    Comparison("Memory against the leanest peer", "sj-whole", PEERS, "peak_mb"),
)
