"""A line search for the strong Wolfe conditions: Nocedal and Wright's bracket and zoom, with PyTorch's constants."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

_DECREASE, _CURVATURE = 1e-4, 0.9
_MOST_TRIALS = 25
_MARGIN = 0.1  # of a bracket, which two trials in a row may not fall in


class Trial(NamedTuple):
    step: float
    loss: float
    slope: float
    grad: Any

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.loss) and math.isfinite(self.slope)


def _cubic_minimum(one: Trial, other: Trial, least: float, most: float) -> float:
    """The minimum of the cubic with both trials' losses and slopes, kept in bounds; failing that, their middle."""
    left, right = (one, other) if one.step < other.step else (other, one)
    try:
        bend = left.slope + right.slope - 3 * (right.loss - left.loss) / (right.step - left.step)
        root = math.sqrt(bend * bend - left.slope * right.slope)
        share = (right.slope + root - bend) / (right.slope - left.slope + 2 * root)
    except (ValueError, ZeroDivisionError):
        share = math.nan
    if not math.isfinite(share):
        return (least + most) / 2
    return min(max(right.step - share * (right.step - left.step), least), most)


def strong_wolfe(evaluate: Callable[[float], Trial], start: Trial, step: float, resolution: float) -> tuple[Trial, int]:
    """The trial to accept, which is never worse than `start`, and the number of evaluations.

    Steps that differ by `resolution` or less count as the same. A loss that isn't finite counts as too high.
    """

    def is_too_high(trial: Trial) -> bool:
        return not trial.is_finite or trial.loss > start.loss + _DECREASE * trial.step * start.slope

    def is_flat(trial: Trial) -> bool:
        return abs(trial.slope) <= -_CURVATURE * start.slope

    low = start
    for count in range(1, _MOST_TRIALS + 1):
        high = evaluate(step)
        if is_too_high(high) or (count > 2 and high.loss >= low.loss):
            break
        if is_flat(high):
            return high, count
        if high.slope >= 0:
            break
        low, step = high, _cubic_minimum(low, high, step + 0.01 * (step - low.step), 10 * step)

    was_near_end = False
    while True:
        if high.is_finite and high.loss < low.loss:
            low, high = high, low
        least, most = sorted([low.step, high.step])
        if count >= _MOST_TRIALS or most - least <= resolution:
            return low, count
        margin = _MARGIN * (most - least)
        step = _cubic_minimum(low, high, least, most) if high.is_finite else low.step + _MARGIN * (high.step - low.step)
        is_near_end = min(most - step, step - least) < margin
        if is_near_end and (was_near_end or step in (least, most)):
            step, is_near_end = min(max(step, least + margin), most - margin), False
        trial, count, was_near_end = evaluate(step), count + 1, is_near_end
        if is_too_high(trial) or trial.loss >= low.loss:
            high = trial
        elif is_flat(trial):
            return trial, count
        else:
            low, high = trial, low if trial.slope * (high.step - low.step) >= 0 else high
