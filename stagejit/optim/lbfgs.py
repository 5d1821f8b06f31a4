"""L-BFGS, on a history of fixed size, so that an iteration is a few matrix products and has no branch."""

import operator
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from stagejit.closure.compile import compile
from stagejit.eager.complex_tensor import real_tensors
from stagejit.eager.context import enable_grad, no_grad
from stagejit.eager.interception import running_tracer, under_vmap
from stagejit.eager.tensor import Tensor
from stagejit.optim.flat import bare, joined, pieces
from stagejit.optim.groups import ParamGroup, assign
from stagejit.optim.line_search import Trial, strong_wolfe
from stagejit.optim.optimizer import Optimizer, State, checked, placed, zeros_like
from stagejit.tracing.records import NeedsEagerError

_LEAST_CURVATURE = 1e-10  # as in PyTorch, a pair with a smaller `s @ y` is not added to the history


class _Memory(NamedTuple):
    """The state between iterations.

    The history holds pairs of a step s and the change y that it made in the gradient. They are the rows of `steps` and
    `changes`, which are used as a ring buffer. Rows that are not yet used are zero.
    """

    n_iter: Any
    d: Any  # the last direction
    t: Any  # the length of the last step along that direction
    prev_flat_grad: Any
    scale: Any  # the initial inverse Hessian is the identity times this
    next_row: Any  # a mask that is true at the row to be overwritten next
    steps: Any
    changes: Any
    curvatures: Any  # s @ y for each pair
    inverse: Any  # the inverse of R, where R[i, j] is s_i @ y_j if pair i is no newer than pair j, and otherwise 0


def _row_dots(rows: Any, vector: Any) -> Any:
    """`rows @ vector`, in a form that fuses with the work on the same rows."""
    return (rows * vector).sum(axis=1)


def _with_last_pair(memory: _Memory, grad: Any, active: Any) -> _Memory:
    """Adds the last step's pair to the history, in place of the oldest.

    With the pairs ordered by age, R is triangular. So its inverse is updated without a solve: the oldest pair's row and
    column are cleared, and one column is computed for the new pair.
    """
    s, y = memory.t * memory.d, grad - memory.prev_flat_grad
    curvature = s @ y
    keep = active & (curvature > _LEAST_CURVATURE)
    row = keep & memory.next_row
    others = np.where(row[:, None] | row, 0, memory.inverse)
    column = np.where(row, 1, -(others @ _row_dots(memory.steps, y))) / np.where(keep, curvature, 1)
    return memory._replace(
        scale=np.where(keep, curvature / np.where(keep, y @ y, 1), memory.scale),
        next_row=np.where(keep, np.concatenate([row[-1:], row[:-1]]), memory.next_row),
        steps=np.where(row[:, None], s, memory.steps),
        changes=np.where(row[:, None], y, memory.changes),
        curvatures=np.where(row, curvature, memory.curvatures),
        inverse=np.where(row, column[:, None], others),
    )


# Compiling this also avoids BLAS, whose idle threads would spin on the cores that a compiled closure needs.
@compile(nderivs=0)
def _advanced(memory: _Memory, grad: Any, lr: Any, active: Any) -> _Memory:
    """The state with the next direction, by the compact form of Byrd, Nocedal and Schnabel, if `active` is true."""
    memory = _with_last_pair(memory, grad, active)
    weights = memory.inverse @ _row_dots(memory.steps, grad)
    scaled = memory.scale * (grad - weights @ memory.changes)
    direction = (
        -scaled - ((memory.curvatures * weights - _row_dots(memory.changes, scaled)) @ memory.inverse) @ memory.steps
    )
    length = lr / np.where(memory.n_iter == 0, np.maximum(abs(grad).sum(), 1), 1)
    return memory._replace(
        n_iter=memory.n_iter + active,
        d=np.where(active, direction, memory.d),
        t=np.where(active, length, memory.t),
        prev_flat_grad=np.where(active, grad, memory.prev_flat_grad),
    )


def _positive(name: str, value: int) -> int:
    if operator.index(value) < 1:
        raise ValueError(f"Invalid {name}: {value} is not positive")
    return operator.index(value)


def _real_parameters(group: ParamGroup) -> list[Tensor]:
    return [part for parameter in group["params"] for part in real_tensors(parameter)]


class LBFGS(Optimizer):
    """Each `step` makes up to `max_iter` iterations, on one group of parameters."""

    def __init__(
        self,
        params: Iterable[Any],
        lr: float | Tensor = 1,
        max_iter: int = 20,
        max_eval: int | None = None,
        tolerance_grad: float = 1e-7,
        tolerance_change: float = 1e-9,
        history_size: int = 100,
        line_search_fn: str | None = None,
    ) -> None:
        defaults = {
            "lr": checked("learning rate", lr),
            "max_iter": _positive("max_iter", max_iter),
            "max_eval": max_iter * 5 // 4 if max_eval is None else _positive("max_eval", max_eval),
            "tolerance_grad": 1.0 * tolerance_grad,
            "tolerance_change": 1.0 * tolerance_change,
            "history_size": _positive("history_size", history_size),
            "line_search_fn": line_search_fn,
        }
        super().__init__(params, defaults)
        self._searches()

    def add_param_group(self, param_group: Mapping[str, Any]) -> None:
        if self.param_groups:
            raise ValueError("LBFGS doesn't support per-parameter options (parameter groups)")
        super().add_param_group(param_group)

    @no_grad()
    def step(self, closure: Callable[[], Any]) -> Any:  # type: ignore[override]
        """`closure` clears the gradients, fills them, and returns the loss. Gives what its first call returned."""
        group, searches = self._groups()[0], self._searches()
        trace = None if under_vmap() else running_tracer()
        if trace and searches:
            raise NeedsEagerError("the line search of LBFGS branches on every loss; compile its closure instead")
        state = self._state_of(group["params"][0], group)
        memory = _Memory(*(state[key] for key in _Memory._fields))
        lr, least_grad, least_change = (
            group._number(x, memory.d) for x in ("lr", "tolerance_grad", "tolerance_change")
        )

        before = trace.effects_so_far() if trace else []
        result, loss, grad = self._evaluate(closure)
        # To avoid a branch, a trace runs every iteration, and those after convergence change nothing. That is allowed
        # only if the closure draws no random numbers and updates no tensor, since the extra calls would then show.
        may_idle = trace is not None and [*map(id, trace.effects_so_far())] == [*map(id, before)]
        active, evaluations, counted = ~(abs(grad).max() <= least_grad), 1, state["func_evals"] + 1
        for iteration in range(1, group["max_iter"] + 1):
            if not (may_idle or active):
                break
            memory = _advanced(memory, grad, lr, active)
            slope, last_loss = (grad * memory.d).sum(), loss
            active = active & ~(slope > -least_change)
            if not (may_idle or active):
                break
            start = joined(_real_parameters(group))
            if searches:
                found, calls = strong_wolfe(
                    partial(self._trial, closure, start, memory.d),
                    Trial(0.0, float(loss), float(slope), grad),
                    float(memory.t),
                    float(least_change) / (float(abs(memory.d).max()) or 1.0),
                )
                memory, loss, grad = memory._replace(t=placed(found.step, memory.t)), found.loss, found.grad
            self._move_to(np.where(active, start + memory.t * memory.d, start))
            if not searches:
                if iteration == group["max_iter"]:
                    break
                (_, loss, grad), calls = self._evaluate(closure), 1
            evaluations, counted = evaluations + calls, counted + calls * active
            if evaluations >= group["max_eval"]:
                break
            is_still = (abs(memory.t * memory.d).max() <= least_change) | (abs(loss - last_loss) < least_change)
            active = active & ~(is_still | (abs(grad).max() <= least_grad))
        for key, value in {**memory._asdict(), "func_evals": counted}.items():
            assign(state[key], value)
        return result

    def _searches(self) -> bool:
        if (name := self.param_groups[0]["line_search_fn"]) not in (None, "strong_wolfe"):
            raise ValueError(f"line_search_fn must be None or 'strong_wolfe', not {name!r}")
        return name is not None

    def _evaluate(self, closure: Callable[[], Any]) -> tuple[Any, Any, Tensor]:
        """The closure's result, the loss, and the flat gradient."""
        with enable_grad():
            result = closure()
        if result is None or np.size(result) != 1:
            raise TypeError(f"the closure must return the loss, one number, not {result!r}")
        grads = [zeros_like(x) if x.grad is None else x.grad for x in _real_parameters(self.param_groups[0])]
        return result, Tensor(result).reshape(()), joined(grads)

    def _trial(self, closure: Callable[[], Any], start: Tensor, direction: Tensor, step: float) -> Trial:
        self._move_to(start + step * direction)
        _, loss, grad = self._evaluate(closure)
        return Trial(step, float(loss), float((grad * direction).sum()), grad)

    def _move_to(self, vector: Any) -> None:
        params = _real_parameters(self.param_groups[0])
        for parameter, piece in zip(params, pieces(bare(vector), params)):
            assign(parameter, piece)

    def _initial_state(self, parameter: Tensor, group: ParamGroup) -> State:
        if parameter is not group["params"][0]:
            return {}
        flat, rows = joined(_real_parameters(group)), group["history_size"]

        def zeros(*shape: int) -> Tensor:
            return placed(np.zeros(shape, flat.dtype), flat)

        memory = _Memory(
            n_iter=placed(0, flat).astype(np.int64),
            d=zeros(flat.size),
            t=zeros(),
            prev_flat_grad=zeros(flat.size),
            scale=placed(1, flat),
            next_row=placed(np.arange(rows), flat) == 0,
            steps=zeros(rows, flat.size),
            changes=zeros(rows, flat.size),
            curvatures=zeros(rows),
            inverse=zeros(rows, rows),
        )
        return {**memory._asdict(), "func_evals": memory.n_iter.copy()}

    def _fits(self, state: State, parameter: Tensor, group: ParamGroup) -> bool:
        if parameter is not group["params"][0] or "steps" not in state:
            return parameter is not group["params"][0]
        steps, dtype = state["steps"], np.result_type(*(x.dtype for x in _real_parameters(group)))
        return (len(steps), steps.dtype, steps.device) == (group["history_size"], dtype, parameter.device)
