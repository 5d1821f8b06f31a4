"""The short list of libraries whose code isn't searched. All other code is, wherever it is installed."""

import os
import sys
from enum import Enum, auto
from types import FunctionType
from typing import Any

# Their results depend only on their arguments and their objects' contents, but for the calls in `hazards.py`.
_PURE = {"numpy", "scipy", "pandas", "sympy", "opt_einsum", "ml_dtypes", "jax", "jaxlib", "torch"}
_PURE |= {"cupy", "cupyx", "cupy_backends", "cuda"}  # the last finds NVIDIA's libraries for CuPy and for us
# They show things to a person, so their clocks, files and threads are no concern of a trace.
_REPORTERS = {
    *("logging", "warnings", "_py_warnings", "traceback", "linecache", "pdb", "bdb"),
    *("tqdm", "rich", "loguru", "structlog", "absl", "matplotlib", "IPython", "ipykernel", "tensorboard", "wandb"),
}
_COMPUTING_PARTS_OF_REPORTERS = ("matplotlib.colors", "matplotlib.path", "matplotlib.tri")
_STANDARD_FOLDER = os.path.dirname(os.__file__)


class Author(Enum):
    """Whose code something is."""

    USER = auto()
    STAGEJIT = auto()
    STANDARD_LIBRARY = auto()
    PURE_LIBRARY = auto()
    REPORTER = auto()


_AUTHORS: dict[str, Author] = {}


def package_of(module: Any) -> str:
    return module.partition(".")[0] if isinstance(module, str) else ""


def _is_standard(package: str) -> bool:
    """A user's file may have the name of a standard module, and hide it."""
    path = getattr(sys.modules.get(package), "__file__", None)
    is_hidden = isinstance(path, str) and path.endswith(".py") and not path.startswith(_STANDARD_FOLDER)
    return package in sys.stdlib_module_names and not is_hidden


def author_of_module(module: Any) -> Author:
    """`module` is a module's name."""
    if not isinstance(module, str):
        return Author.USER
    if module not in _AUTHORS:
        package = package_of(module)
        if package == "stagejit":
            _AUTHORS[module] = Author.STAGEJIT
        elif package in _PURE or module.startswith(_COMPUTING_PARTS_OF_REPORTERS):
            _AUTHORS[module] = Author.PURE_LIBRARY
        elif package in _REPORTERS:
            _AUTHORS[module] = Author.REPORTER
        else:
            _AUTHORS[module] = Author.STANDARD_LIBRARY if _is_standard(package) else Author.USER
    return _AUTHORS[module]


def author_of_function(function: FunctionType) -> Author:
    return author_of_module(function.__globals__.get("__name__"))


def author_of_class(kind: type) -> Author:
    module = getattr(kind, "__module__", None)
    # A class that is made by a call, as by `make_dataclass`, names the module that made it.
    if module in ("abc", "types") and getattr(sys.modules[module], kind.__name__, None) is not kind:
        return Author.USER
    return author_of_module(module)


def users_classes(kind: type) -> list[type]:
    return [base for base in kind.__mro__ if author_of_class(base) is Author.USER]
