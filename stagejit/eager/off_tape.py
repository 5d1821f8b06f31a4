"""Finds the values that a `Function`'s backward takes as constants, though they may depend on its inputs.

Such a backward is right, but its own derivative lacks their terms.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from stagejit.eager.handle import read
from stagejit.eager.tape import Var
from stagejit.eager.tensor import Tensor
from stagejit.trees import flatten

_DISCRETE = int | str | bytes | slice | range | type | np.dtype | type(...) | None


def _may_vary(value: Any, used_numbers: bool) -> bool:
    if isinstance(value, Tensor):
        return value.dtype.kind == "f" and read(value).edge is None
    if isinstance(value, np.ndarray | np.generic):
        return used_numbers and value.dtype.kind not in "biuSU"
    return used_numbers and not isinstance(value, _DISCRETE)


def unconnected_attributes(attributes: Mapping[str, Any], harmless: Iterable[Any], used_numbers: bool) -> set[str]:
    """The attributes of a context that may hold what the forward computed from its inputs, without a gradient.

    Anything but a tensor can depend on the inputs only if the forward `used_numbers`, as by `.item()` or `.numpy()`.
    """
    known = set(map(id, harmless))
    return {
        name
        for name, value in attributes.items()
        if any(id(leaf) not in known and _may_vary(leaf, used_numbers) for leaf in flatten(value)[0])
    }


def sources_of(converted: Sequence[Var], given: Sequence[Var]) -> list[Var]:
    """Those of the `given` values that the `converted` ones may depend on. Detaching one first makes no difference."""
    if any(x.edge and all(x.data is not each.data for each in given) for x in converted):
        return list(given)
    return [each for each in given if any(x.data is each.data for x in converted)]
