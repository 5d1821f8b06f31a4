"""Finds the LAPACK and BLAS routines that SciPy exports for Cython, and the width of the integers that they take."""

import ctypes
import re
from functools import cache
from importlib import import_module
from typing import Any, NamedTuple

from stagejit.backends.cpu import jit
from stagejit.backends.cpu.assembly import I32, I64, Ty
from stagejit.errors import UnsupportedError

# Each routine's parameters, which are all pointers: to a character, an integer, a double or a function.
_BLAS = {"dgemm": "cciiiddididdi", "dtrsm": "cccciiddidi", "dtrsv": "cccididi"}
_PARAMETERS = {
    **_BLAS,
    "dgbtrf": "iiiidiii",
    "dgbtrs": "ciiiidiidii",
    "dgees": "ccfidiidddidiii",
    "dgeev": "ccididddididii",
    "dgeqrf": "iididdii",
    "dgesdd": "ciididdididiii",
    "dgesv": "iidiidii",
    "dgetrf": "iidiii",
    "dgtsv": "iiddddii",
    "dorgqr": "iiididdii",
    "dpotrf": "cidii",
    "dsyevd": "ccididdiiii",
    "dtrsyl": "cciiididididi",
    "dtrtrs": "ccciididii",
}
FUNCTIONS = tuple(_PARAMETERS)

_DOUBLE = re.compile(r"\w+cython_(lapack|blas)_d \*")  # Cython's name for SciPy's typedef
_CALLBACK = re.compile(r"\w*dselect2 \*")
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
        spellings = {"c": "char *", "i": f"{integer} *", "d": "double *", "f": "void *"}
        return f"void ({', '.join(spellings[kind] for kind in _PARAMETERS[name])})"

    plain = {name: _CALLBACK.sub("void *", _DOUBLE.sub("double *", given)) for name, given in signatures.items()}
    for integer, ty in _INTEGERS.items():
        if all(given == expected(name, integer) for name, given in plain.items()):
            return ty
    raise UnsupportedError(
        f"the cpu back end can't call this SciPy's LAPACK, whose signatures it doesn't know: {signatures}. "
        'Compile this function with backend="numpy", or install a released build of SciPy.'
    )


def exports(function: str) -> dict[str, Any]:
    """The table in which SciPy keeps the capsule of `function`."""
    return import_module(f"scipy.linalg.cython_{'blas' if function in _BLAS else 'lapack'}").__pyx_capi__


@cache
def library() -> Lapack:
    capsules = {function: exports(function)[function] for function in FUNCTIONS}
    name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(jit.python_api("PyCapsule_GetName"))
    opened = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.py_object, ctypes.c_char_p)(
        jit.python_api("PyCapsule_GetPointer")
    )
    names = {function: name_of(capsules[function]) for function in FUNCTIONS}  # Cython names each by its signature
    integer = _integer_type({function: name.decode() for function, name in names.items()})
    return Lapack(tuple(opened(capsules[function], name) for function, name in names.items()), integer)
