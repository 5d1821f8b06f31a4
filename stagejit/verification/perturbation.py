"""Finds other inputs for the same call, inside the function's domain."""

from collections.abc import Iterator

import numpy as np

from stagejit.verification.differences import is_float_array
from stagejit.verification.subject import Orders, Point, Subject, Sweep

# The largest relative changes to try. Moving towards zero comes first, since it keeps signs and keeps probabilities
# below 1. Some functions, such as arccosh, need their inputs moved away from zero.
_SHRINKINGS = (0.2, -0.2, 1e-3, -1e-3)


def perturbed(subject: Subject, sweep: Sweep) -> Point | None:
    """A point where every result is as finite as at the given one, or None if none was found."""
    allowed = _not_finite(subject.eager(subject.given, sweep))
    for point in _candidates(subject):
        try:
            if _not_finite(subject.eager(point, sweep)) <= allowed:
                return point
        except (IndexError, ValueError, ArithmeticError):
            continue  # a changed integer may be out of range, and a `Function` may check its input
    return None


def _not_finite(orders: Orders) -> set[tuple[int, str, bool]]:
    return {
        (order, name, bool(np.isnan(x).any()))
        for order, arrays in enumerate(orders)
        for name, x in arrays.items()
        if is_float_array(x) and not np.isfinite(x).all()
    }


def _candidates(subject: Subject) -> Iterator[Point]:
    floats = {name: x for name, x in subject.given.items() if is_float_array(x)}
    others = {name: _rearranged(x) for name, x in subject.given.items() if name not in floats}
    for changed in (others, {}) if others else ({},):
        for shrinking in _SHRINKINGS:
            moved = {name: _moved(x, shrinking, subject.rng(f"perturb {name}")) for name, x in floats.items()}
            yield subject.given | changed | moved


def _moved(x: np.ndarray, shrinking: float, rng: np.random.Generator) -> np.ndarray:
    change = shrinking * rng.uniform(0.25, 1, x.shape)
    typical = np.mean(abs(x), where=np.isfinite(x), dtype=float) if np.any(np.isfinite(x) & (x != 0)) else 1
    return np.where(x == 0, change * typical, x * (1 - change)).astype(x.dtype)


def _rearranged(x: np.ndarray) -> np.ndarray:
    """Integers or booleans in another order, so that indices stay valid. If that changes nothing, each is altered."""
    rolled = np.roll(x, 1, axis=0) if x.ndim else x
    if not np.array_equal(rolled, x):
        return rolled
    return np.asarray(~x if x.dtype == bool else np.where(x > 0, x - 1, x + 1), x.dtype)
