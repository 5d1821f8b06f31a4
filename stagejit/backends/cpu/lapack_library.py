"""Finds the LAPACK routines that SciPy exports for Cython, and the width of the integers that they take."""

import ctypes
import re
from functools import cache
from importlib import import_module
from typing import NamedTuple

from stagejit.backends.cpu import jit
from stagejit.backends.cpu.assembly import I32, I64, Ty
from stagejit.errors import UnsupportedError

# Each routine's parameters, which are all pointers: to a character, an integer or a double.
_PARAMETERS = {
    "dgesv": "iidiidii",
    "dgetrf": "iidiii",
    "dpotrf": "cidii",
    "dsyevd": "ccididdiiii",
    "dtrtrs": "ccciididii",
}
FUNCTIONS = tuple(_PARAMETERS)

_DOUBLE = re.compile(r"\w+cython_lapack_d \*")  # Cython's name for SciPy's typedef
_INTEGERS = {
    **dict.fromkeys(["int", "int32_t", "npy_int32"], I32),
    **dict.fromkeys(["int64_t", "npy_int64", "long long", "PY_LONG_LONG"], I64),
    "long": I64 if ctypes.sizeof(ctypes.c_long) == 8 else I32,
}


class Lapack(NamedTuple):
    addresses: tuple[int, ...]  # of the `FUNCTIONS`; they are a kernel's static arguments
    integer: Ty


def _integer_type(signatures: dict[str, str]) -> Ty:
    """Reads LAPACK's integer type from the routines' C signatures. A wrong width would silently give wrong numbers."""

    def expected(name: str, integer: str) -> str:
        spellings = {"c": "char *", "i": f"{integer} *", "d": "double *"}
        return f"void ({', '.join(spellings[kind] for kind in _PARAMETERS[name])})"

    for integer, ty in _INTEGERS.items():
        if all(_DOUBLE.sub("double *", given) == expected(name, integer) for name, given in signatures.items()):
            return ty
    raise UnsupportedError(
        f"the cpu back end can't call this SciPy's LAPACK, whose signatures it doesn't know: {signatures}. "
        'Compile this function with backend="numpy", or install a released build of SciPy.'
    )


@cache
def library() -> Lapack:
    capsules = import_module("scipy.linalg.cython_lapack").__pyx_capi__
    name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(jit.python_api("PyCapsule_GetName"))
    opened = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.py_object, ctypes.c_char_p)(
        jit.python_api("PyCapsule_GetPointer")
    )
    names = {function: name_of(capsules[function]) for function in FUNCTIONS}  # Cython names each by its signature
    integer = _integer_type({function: name.decode() for function, name in names.items()})
    return Lapack(tuple(opened(capsules[function], name) for function, name in names.items()), integer)
