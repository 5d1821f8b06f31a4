"""Graphs that are built by hand, for the tests of the compiler's parts."""

import numpy as np

from stagejit.ir.graph import Constant, GraphBuilder
from stagejit.ir.types import FLOAT64, Type
from stagejit.ops.arithmetic import add, mul
from stagejit.ops.transcendental import exp, tanh

VECTOR = Type(FLOAT64, (3,))


def wasteful_graph():
    """12 tanh(x), with a dead node, a repeated node and a product of constants."""
    builder = GraphBuilder()
    x = builder.input(VECTOR)
    builder(exp, x)
    six = builder(mul, Constant(np.array(2.0)), Constant(np.array(3.0)))
    return builder.finish([builder(mul, builder(add, builder(tanh, x), builder(tanh, x)), six)])
