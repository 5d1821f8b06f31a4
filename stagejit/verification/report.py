"""What `verify` counts, and how it words a failure."""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from stagejit.errors import VerificationError

EAGER, DIFFERENCES, PERTURBED = CHECKS = ("eager", "finite differences", "perturbed inputs")
INNER = "inner gradients"  # counted at order 0, since the function takes them to compute its results


@dataclass(repr=False)
class Report:
    """`made` and `skipped` count comparisons by `(order, check)`. One comparison covers one array."""

    function: str
    nderivs: int
    seed: int
    made: Counter[tuple[int, str]] = field(default_factory=Counter)
    skipped: Counter[tuple[int, str]] = field(default_factory=Counter)
    overruled: int | None = None  # the order from which another library's eager gradients aren't the reference
    # For a call on another library's tensors: its operators by name, and those of them that weren't compiled.
    operators: Counter[str] = field(default_factory=Counter)
    uncompiled: Counter[str] = field(default_factory=Counter)

    def count(self, order: int, check: str, is_made: bool) -> None:
        (self.made if is_made else self.skipped)[order, check] += 1

    def trusts_eager(self, order: int) -> bool:
        return self.overruled is None or order < self.overruled

    def failure(self, order: int, problem: str) -> VerificationError:
        return VerificationError(f"{self.function}, stage {order}: {problem} (seed {self.seed})")

    def _cell(self, order: int, check: str) -> str:
        made, skipped = self.made[order, check], self.skipped[order, check]
        return f"{made} made, {skipped} skipped" if made or skipped else "-"

    def coverage(self) -> str:
        total = self.operators.total()
        names = [name if count == 1 else f"{name} ({count})" for name, count in self.uncompiled.most_common()]
        rest = f"; not compiled: {', '.join(names)}" if names else ""
        return f"compiled {total - self.uncompiled.total()} of {total} operators{rest}"

    def __repr__(self) -> str:
        rows: list[tuple[str, ...]] = [("order", *CHECKS)]
        rows += [(str(order), *(self._cell(order, check) for check in CHECKS)) for order in range(self.nderivs + 1)]
        widths = [max(map(len, column)) for column in zip(*rows)]
        table = ["   ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        if self.made[0, INNER] or self.skipped[0, INNER]:
            table.append(f"{INNER} against {DIFFERENCES}: {self._cell(0, INNER)}")
        if self.operators:
            table.append(self.coverage())
        if self.overruled is not None:
            table.append(f"eager code differs from order {self.overruled} on; finite differences side with ours")
        return "\n".join([f"verified {self.function} to order {self.nderivs} (seed {self.seed})", *table])


def quantity(order: int, name: str) -> str:
    return f"the order-{order} gradient by {name}" if order else name


def element(position: int | np.integer, shape: tuple[int, ...]) -> str:
    return f"element {[int(index) for index in np.unravel_index(position, shape)]}"
