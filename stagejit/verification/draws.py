"""Makes every run of the call draw the same random numbers, and leaves the generators as they were."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from stagejit.eager.interception import Rewindable
from stagejit.random import FALLBACK_SEED


class Draws:
    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._states: dict[Rewindable, Any] = {}
        self._narrow: list[np.ndarray] = []
        self._count = 0

    def watch(self, generators: Iterable[Rewindable]) -> None:
        """Notes the generators' states, which `rewound` restores. Call it before they are drawn from."""
        for generator in generators:
            if generator not in self._states:
                self._states[generator] = generator.get_state()

    def held(self, drawn: np.ndarray, wide: bool) -> np.ndarray:
        """The draw to use. A float64 run reuses the last ordinary run's, since a stream depends on the dtype."""
        position, self._count = self._count, self._count + 1
        if not wide:
            self._narrow[position:] = [drawn]
        elif position < len(self._narrow) and self._narrow[position].shape == drawn.shape:
            return self._narrow[position]
        return drawn

    @contextmanager
    def rewound(self) -> Iterator[None]:
        """A block for one run, after which every generator is back in its first state."""
        self._count, token = 0, FALLBACK_SEED.set(self._seed)
        try:
            yield
        finally:
            FALLBACK_SEED.reset(token)
            for generator, state in self._states.items():
                generator.set_state(state)
