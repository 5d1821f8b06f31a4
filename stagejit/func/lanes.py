"""Eager control flow under `vmap`, where a condition may hold for some examples and not for others.

A body then runs for the whole batch. As in a compiled loop (`stages/loops/batching.py`), an example for which it
shouldn't run computes on the values of one for which it should, and its results are discarded.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from stagejit.eager.batcher import Batcher, Lane
from stagejit.eager.interception import innermost, intercepting
from stagejit.eager.tape import Var, new_var, plain_apply, record, stopped
from stagejit.eager.tensor import wrap
from stagejit.ops.arithmetic import where
from stagejit.stages.loops.running import row_of


class Condition:
    """The value of a boolean in every example of the `vmap`s that map it."""

    def __init__(self, var: Var) -> None:
        self._var, data, interceptor = var, var.data, innermost()
        self._batchers: list[Batcher] = []  # the outermost first, as are the axes of `_values`
        while type(data) is Lane:
            self._batchers[:0] = [data.batcher] * data.is_batched
            data, interceptor = data.var.data, data.batcher.parent
        with intercepting(interceptor):
            self._values = data if type(data) is np.ndarray else wrap(new_var((data, None)))._observed()
        self.holds_for_any, self.holds_for_all = bool(self._values.any()), bool(self._values.all())

    def _of_donor(self, data: Any) -> Any:
        """The data with the first example for which the condition holds in place of each example."""
        if type(data) is not Lane:
            return data
        with data.batcher.outside():
            whole = self._of_donor(data.var.data)
            if data.is_batched and data.batcher in self._batchers:
                donor = np.unravel_index(self._values.argmax(), self._values.shape)
                return row_of(plain_apply(), whole, int(donor[self._batchers.index(data.batcher)]))
        return Lane(data.batcher, new_var((whole, None)), data.is_batched)

    def _differs(self, data: Any) -> bool:
        is_lane = type(data) is Lane
        return is_lane and ((data.is_batched and data.batcher in self._batchers) or self._differs(data.var.data))

    def safe(self, var: Var) -> Var:
        return self.select(var, stopped(self._of_donor(var.data))) if self._differs(var.data) else var

    def select(self, if_true: Var, if_false: Var) -> Var:
        return record(where, self._var, if_true, if_false)

    def run(self, body: Callable[[Sequence[Var]], Sequence[Var]], arguments: Sequence[Var]) -> Sequence[Var]:
        """What `body` gives. The results are right only in the examples for which the condition holds."""
        arguments, guard = list(map(self.safe, arguments)), _Guard(self)
        with intercepting(guard), guard:
            return body(arguments)


class PassThrough(Batcher):
    """A `vmap` that maps nothing, and so passes every operation on. A subclass changes what it needs to."""

    def __init__(self) -> None:
        super().__init__(1, randomness="same")

    def data_for_new_leaf(self, var: Var) -> Any:
        return self.parent.data_for_new_leaf(var)


class _Guard(PassThrough):
    """Makes safe what a body captures."""

    def __init__(self, condition: Condition) -> None:
        super().__init__()
        self._condition = condition

    def seen_inside(self, var: Var) -> Var:
        return self._condition.safe(var)
