"""Derivatives of a draw by the parameters of its distribution, by implicit reparametrisation.

NumPy makes gamma and beta draws by rejection, so the derivative of an accepted candidate would be a biased estimate.
Instead the draw is taken to move with the parameters so that its distribution function keeps its value.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np

from stagejit.eager.context import enable_grad
from stagejit.eager.interception import intercepting
from stagejit.eager.tape import record
from stagejit.eager.tensor import Tensor, operand, shape_of, wrap
from stagejit.ir.graph import Graph, GraphBuilder
from stagejit.ir.types import Type
from stagejit.ops.batching import inline_batched
from stagejit.ops.shaping import reshaped
from stagejit.stages.implicit import implicit
from stagejit.trace import trace_function


@cache
def _graph_of(cdf: Callable[..., Any], count: int) -> Graph:
    """`cdf` for one draw, which is the first input, and `count` parameters."""
    with intercepting(None), enable_grad():
        examples = tuple(Tensor([0.5], requires_grad=True) for _ in range(count + 1))
        return trace_function(lambda x, *parameters: cdf(*parameters, x), examples, {}).graph


def at_fixed_quantile(sample: Tensor, cdf: Callable[..., Any], parameters: Sequence[Any]) -> Tensor:
    """`sample`, as the function of the parameters that keeps `cdf(*parameters, sample)` as it is."""
    shape, graph = shape_of(sample), _graph_of(cdf, len(parameters))
    size, builder, zeros = math.prod(shape), GraphBuilder(), np.zeros_like(sample)
    operands = [reshaped(record, operand(zeros + x), (size, 1)) for x in (sample, *parameters)]
    inputs = [builder.input(Type(sample.dtype, (size, 1))) for _ in operands]
    with intercepting(None):
        ((probabilities, _),) = inline_batched(builder, size, graph, inputs, [True] * len(inputs))
    return wrap(reshaped(record, record(implicit, *operands, body=builder.finish([probabilities])), shape))
