"""`draw`, a random draw inside a graph.

Most draws are made before a stage runs, and are its inputs. That can't be done where data decide how many there are, as
in a `while_loop`. There the generator's state is a value of the graph, so a draw is a pure function like any other.
"""

from typing import Protocol

import numpy as np

from stagejit.ir.primitive import Family, Primitive
from stagejit.ir.types import Type


class Sampler(Protocol):
    @property
    def type(self) -> Type:
        """That of a sample."""

    def __call__(self, state: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A sample, and the generator's state after it."""


draw = Primitive(
    "draw",
    Family.CALL,
    lambda state, sampler: (sampler.type, state.type),
    lambda state, sampler: sampler(state),
    None,
    has_several_results=True,
    runs_in_python=True,
)
