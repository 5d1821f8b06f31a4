"""A compiler for NumPy code that differentiates its own gradients."""

from stagejit import func, interop, nn, optim, random, scipy, special, testing
from stagejit import numpy_api as _numpy_api  # noqa: F401  (importing it makes NumPy's functions take tensors)
from stagejit.backends.counters import counters
from stagejit.backends.cpu.threads import get_num_threads, set_num_threads
from stagejit.closure.compile import compile
from stagejit.closure.snapshot import trace
from stagejit.eager.context import enable_grad, no_grad, scope
from stagejit.eager.function import Function, traceable
from stagejit.eager.grad import grad
from stagejit.eager.tensor import Tensor, from_dlpack, tensor
from stagejit.errors import VerificationError
from stagejit.saving.files import load, save
from stagejit.verify import verify

__all__ = [
    "Function",
    "Tensor",
    "VerificationError",
    "compile",
    "counters",
    "enable_grad",
    "from_dlpack",
    "func",
    "get_num_threads",
    "grad",
    "interop",
    "load",
    "nn",
    "no_grad",
    "optim",
    "random",
    "save",
    "scipy",
    "scope",
    "set_num_threads",
    "special",
    "tensor",
    "testing",
    "trace",
    "traceable",
    "verify",
]
