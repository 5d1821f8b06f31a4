"""Adaptive Runge-Kutta steps, controlled as in Hairer, Nørsett and Wanner, Solving Ordinary Differential Equations I.

A derivative goes through the steps, whose sizes it takes as given. Those sizes must therefore suit the derivatives too,
which the solution alone can't ensure: at an equilibrium it has no error, however long the step. So a tangent, the
*probe*, is integrated beside it, and a step must also keep the probe's error small. It follows a perturbation of the
first state and of the function's parameters.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from stagejit.eager.context import enable_grad, is_differentiable, no_grad
from stagejit.eager.handle import read
from stagejit.eager.tape import next_order
from stagejit.eager.tensor import Tensor, wrap
from stagejit.func import cond, jvp
from stagejit.func.perturbations import marked_as_transformed, perturbed
from stagejit.modes import errstate
from stagejit.scipy._solving import watched_for_jumps
from stagejit.scipy.integrate._probing import in_no_special_direction, probe_tangents
from stagejit.stages.tangent import NoForwardRuleError

_SAFETY, _MOST_SHRINKING, _MOST_GROWTH = 0.9, 0.2, 10
# The probe's tolerance is this much looser than the solution's, so that it leaves the usual steps as they are.
_PROBE_SLACK, _MOST_PROBE_ERROR = 30, 0.05
_SHORTEST_PROBED_STEP = 1e-11  # relative to the time. A jump in the probe's slope must not stop the solution.


class State(NamedTuple):
    """The solution after the last step that was accepted."""

    t: Any
    y: Any
    slope: Any
    probe: Any
    weight: Any  # of the parameters' perturbation, which is scaled along with the probe
    size: Any  # of the next step to try
    was_rejected: Any
    has_failed: Any
    has_stepped: Any
    tries: Any
    # The last step, as a polynomial in the fraction of it that is done.
    start: Any
    width: Any
    coefficients: Any


def _combined(weights: Sequence[float], slopes: Sequence[Any]) -> Any:
    first, *others = [float(weight) * slope for weight, slope in zip(weights, slopes) if weight]
    return sum(others, first)


def _root_mean_square(x: Any) -> Any:
    return np.sqrt(np.mean(x * x))


@dataclass
class Stepper:
    """Times are float64, whatever the dtype of the solution.

    tableau: SciPy's class for the method, of which only the coefficients are used.
    """

    function: Callable[[Any, Any], Tensor]
    tableau: Any
    end: Tensor
    direction: Any
    rtol: Any
    atol: Any
    max_step: Any

    def first_state(self, t: Tensor, y: Tensor, size: Any = None) -> State:
        slope, false = self.function(t, y), Tensor(False)
        size = self._first_size(t, y, slope).detach() if size is None else Tensor(size, np.float64)
        probe = in_no_special_direction(np.ones_like(y.detach()))
        coefficients = np.stack([y, slope, *[np.zeros_like(y)] * (self.tableau.P.shape[1] - 1)])
        one, has_failed = Tensor(1.0), np.isnan(self.end - t)
        return State(t, y, slope, probe, one, size, false, has_failed, false, Tensor(0), t, one, coefficients)

    def _first_size(self, t: Tensor, y: Tensor, slope: Tensor) -> Tensor:
        """From the sizes of the solution and of its first two derivatives."""
        scale, span = self.atol + self.rtol * abs(y), abs(self.end - t)
        with errstate(all="ignore"):
            height, speed = (_root_mean_square(x / scale).astype(np.float64) for x in (y, slope))
            trial = np.minimum(np.where((height < 1e-5) | (speed < 1e-5), 1e-6, 0.01 * height / speed), span)
            step = self.direction * trial
            bend = (
                _root_mean_square((self.function(t + step, y + step.astype(y.dtype) * slope) - slope) / scale) / trial
            )
            rate, order = np.fmax(speed, bend), self.tableau.error_estimator_order + 1
            size = np.where(rate <= 1e-15, np.maximum(1e-6, trial * 1e-3), (0.01 / rate) ** (1 / order))
        return np.minimum(np.minimum(100 * trial, size), span)

    def _stages(self, t: Any, y: Any, slope: Any, width: Any) -> tuple[Any, Any, list[Any]]:
        """The solution after one step, its error, and the slopes on the way."""
        tableau, slopes, h = self.tableau, [slope], width.astype(y.dtype)
        for weights, fraction in zip(tableau.A[1:], tableau.C[1:]):
            slopes.append(self.function(t + fraction * width, y + h * _combined(weights, slopes)))
        following = y + h * _combined(tableau.B, slopes)
        slopes.append(self.function(t + width, following))
        return following, h * _combined(tableau.E, slopes), slopes

    def _probed(self, state: State, width: Any, moves_parameters: bool) -> tuple[Any, Any]:
        """The solution after a step and its error, and the same two for the probe."""
        t, width, first = state.t.detach(), width.detach(), state.y.detach()

        def step(y: Any) -> tuple[Any, Any]:
            return self._stages(t, y, self.function(t, y), width)[:2]

        if moves_parameters:
            start, y = next_order(), perturbed(read(first))
            with enable_grad(), marked_as_transformed([y]):
                results = step(wrap(y))
            with suppress(NoForwardRuleError):
                assert y.edge is not None
                return results, probe_tangents(results, start, state.weight, {y.edge: [read(state.probe)]})
        return jvp(step, (first,), (state.probe,))

    def _judged(self, state: State, width: Any, moves_parameters: bool) -> tuple[Any, Any, Any]:
        """The probe and its weight after a step, and the step's error in units of its tolerance."""
        (y, error), (probe, probe_error) = self._probed(state, width, moves_parameters)
        ratio = _root_mean_square(error / (self.atol + self.rtol * np.maximum(abs(state.y), abs(y))))
        length, least = _root_mean_square(probe), 4 * float(np.finfo(y.dtype).eps)
        tolerance = np.clip(_PROBE_SLACK * np.max(self.rtol + self.atol), _PROBE_SLACK * least, _MOST_PROBE_ERROR)
        probe_ratio = _root_mean_square(probe_error) / np.maximum(length, 1) / tolerance
        is_usable = np.isfinite(probe_ratio) & (length > 0)  # an infinite slope must not stop the solution itself
        is_usable = is_usable & (abs(width) > _SHORTEST_PROBED_STEP * abs(state.t))
        ratio = np.maximum(ratio, np.where(is_usable, probe_ratio, 0)).astype(np.float64)
        weight = np.where(is_usable, np.clip(state.weight / length, least, 1), state.weight)
        return np.where(is_usable, probe / length, state.probe).astype(y.dtype), weight, ratio

    def tried(self, state: State) -> State:
        """The state after one more try, which either takes a step or makes the next one smaller."""
        t, y, is_differentiated = state.t, state.y, is_differentiable()
        size, left = np.minimum(state.size, self.max_step), self.end - t
        is_last = size >= self.direction * left
        width = np.where(is_last, left, self.direction * size)
        # A step that is turned down may overflow. Trying it off the tape keeps that out of the gradient.
        with errstate(all="ignore"), no_grad():
            probe, weight, ratio = self._judged(state, width, is_differentiated)
            is_taken, factor = ratio < 1, _SAFETY * ratio ** (-1 / (self.tableau.error_estimator_order + 1))
        most = np.where(state.was_rejected, 1.0, _MOST_GROWTH)
        size = abs(width.detach()) * np.where(is_taken, np.minimum(factor, most), np.fmax(factor, _MOST_SHRINKING))
        has_failed = ~is_taken & ~(size > 10 * np.finfo(np.float64).eps * abs(t) + np.finfo(np.float64).tiny)

        def taken() -> State:
            # Only this run is watched, since in the trial the probe makes every state require grad.
            stages = watched_for_jumps(self._stages, "Solve up to the time of the switch, and again from there.")
            following, _, slopes = stages(t, y, state.slope, width)
            terms = [width.astype(y.dtype) * _combined(weights, slopes) for weights in self.tableau.P.T]
            moved = {"t": np.where(is_last, self.end, t + width), "y": following, "slope": slopes[-1], "probe": probe}
            return state._replace(**moved, weight=weight, start=t, width=width, coefficients=np.stack([y, *terms]))

        state = cond(is_taken, taken, lambda: state)._replace(has_stepped=state.has_stepped | is_taken)
        return state._replace(size=size, was_rejected=~is_taken, has_failed=has_failed, tries=state.tries + 1)

    def is_before(self, state: State, time: Any) -> Any:
        """Even the first time needs a step, or the derivatives by that time would be missing."""
        return ((self.direction * (time - state.t) > 0) | ~state.has_stepped) & ~state.has_failed


def solution_at(state: State, time: Any) -> Tensor:
    """The solution at a time within the last step."""
    fraction = ((time - state.start) / state.width).astype(state.y.dtype)
    *lower, value = state.coefficients
    for coefficient in reversed(lower):
        value = value * fraction + coefficient
    return value
