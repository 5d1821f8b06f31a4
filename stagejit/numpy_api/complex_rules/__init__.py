"""NumPy's functions on complex operands, each computed from real parts. A function with no rule here is refused."""

from stagejit.numpy_api.complex_rules import eigen, elementwise, linalg, linear, products, reductions  # noqa: F401
