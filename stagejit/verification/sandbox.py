"""The interceptor under which `verify` runs a function's own Python, as the reference for its compiled code."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from stagejit.eager.context import IN_BACKWARD
from stagejit.eager.function_call import FunctionCall
from stagejit.eager.handle import read
from stagejit.eager.interception import Interceptor, Rewindable
from stagejit.eager.tensor import Tensor
from stagejit.ir.evaluation import evaluate
from stagejit.ir.primitive import Attrs, Family, Primitive
from stagejit.ir.types import FLOAT64, Shape
from stagejit.ops.arithmetic import stop_gradient
from stagejit.verification.draws import Draws
from stagejit.verification.hooks import Hook

FLOAT32 = np.dtype(np.float32)


def widened(value: Any) -> Any:
    return value.astype(FLOAT64) if isinstance(value, np.ndarray) and value.dtype == FLOAT32 else value


class Sandbox(Interceptor):
    """Computes each operation at once with NumPy, on the ordinary tape, and passes the result through the hooks.

    As in a trace, a compiled function that is called inside runs its Python. A tensor from outside is replaced by a
    stand-in, so that the run changes nothing of the user's. With `wide`, every float32 becomes float64.
    """

    in_compiled_function = True
    inlines_functions = False  # the reference must not share the tracer's handling of a `Function`
    retains_graphs = True  # a compiled step's loss can be differentiated even after its own `backward()`

    def __init__(self, *hooks: Hook, draws: Draws, wide: bool = False) -> None:
        super().__init__()
        self.hooks, self.wide, self.draws = hooks, wide, draws
        self.stand_ins: dict[Tensor, Tensor] = {}

    def __call__(self, primitive: Primitive, /, *operands: Any, **attrs: Any) -> Any:
        if self.wide and primitive.family is not Family.CALL:
            operands = tuple(map(widened, operands))
            attrs = {key: FLOAT64 if isinstance(x, np.dtype) and x == FLOAT32 else x for key, x in attrs.items()}
        result = evaluate(primitive, *operands, **attrs)
        for hook in self.hooks:
            result = hook(primitive, operands, result)
        return result

    def apply_recorded(self, primitive: Primitive, operands: Sequence[Any], datas: Sequence[Any], attrs: Attrs) -> Any:
        # A derivative rule stops a value only where it supplies that value's derivative in another way. The hooks must
        # not see such a stop, or finite differences would keep the value fixed, as they do for the user's `detach`.
        if primitive is stop_gradient and IN_BACKWARD.get():
            return datas[0]
        return self(primitive, *datas, **attrs)

    def computes_in(self, dtype: np.dtype) -> np.dtype:
        return FLOAT64 if self.wide and dtype == FLOAT32 else dtype

    def proxy(self, tensor: Tensor) -> Tensor:
        if tensor not in self.stand_ins:
            with self.outside():
                data, edge = read(tensor)
            self.stand_ins[tensor] = Tensor(widened(data) if self.wide else data, requires_grad=edge is not None)
        return self.stand_ins[tensor]

    def apply_function(self, call: FunctionCall) -> Any:
        return call.run_opaque(self)

    def host_input(
        self,
        function: Callable[..., np.ndarray],
        arguments: tuple[Any, ...],
        shape: Shape,
        generator: Rewindable | None = None,
    ) -> Any:
        self.draws.watch([] if generator is None else [generator])
        with self.outside():
            array = function(*arguments)
        array = array if generator is None else self.draws.held(array, self.wide)
        return widened(array) if self.wide else array
