"""Tells the user's code, which is searched, from the few libraries whose code isn't.

Any code that isn't listed here counts as the user's, wherever it is installed.
"""

import os
import sys
from enum import Enum, auto
from types import FunctionType
from typing import Any


def package_of(module: Any) -> str:
    return module.partition(".")[0] if isinstance(module, str) else ""


def _by_package(*modules: str) -> dict[str, str]:
    """Maps each package to one of its submodules, by which it is told from a user's module of the same name."""
    return {package_of(module): module for module in modules}


# Pure libraries: apart from the calls in `hazards.py`, a result depends only on the arguments and what they hold.
_PURE = _by_package(
    *("numpy._core", "scipy._lib", "pandas._libs", "sympy.multipledispatch", "opt_einsum.path_random"),
    *("ml_dtypes._finfo", "jax._src", "jaxlib.xla_client", "torch._C", "cupy._core", "cupyx._runtime"),
    *("cupy_backends.cuda", "cuda.pathfinder"),  # the last finds NVIDIA's libraries for CuPy and for us
)
# Reporters: libraries that show things to a person. Their clocks, files and threads don't affect a trace's result.
_REPORTERS = _by_package(
    *("tqdm._monitor", "rich._extension", "matplotlib.cbook", "IPython.terminal", "ipykernel.connect"),
    *("loguru._logger", "structlog._config", "absl.logging", "tensorboard.lazy", "wandb.sdk"),
)
_STANDARD_REPORTERS = {"logging", "warnings", "_py_warnings", "traceback", "linecache", "pdb", "bdb"}
_COMPUTING_PARTS_OF_REPORTERS = tuple(
    f"matplotlib.{part}" for part in ("bezier", "colors", "mlab", "path", "transforms", "tri")
)
_STANDARD_FOLDER = os.path.dirname(os.__file__)


class Author(Enum):
    """Whose code something is."""

    USER = auto()
    STAGEJIT = auto()
    STANDARD_LIBRARY = auto()
    PURE_LIBRARY = auto()
    REPORTER = auto()


_AUTHORS: dict[str, Author] = {}


def _is_standard(package: str) -> bool:
    """A user's file may have the name of a standard module, and hide it."""
    path = getattr(sys.modules.get(package), "__file__", None)
    is_hidden = isinstance(path, str) and path.endswith(".py") and not path.startswith(_STANDARD_FOLDER)
    return package in sys.stdlib_module_names and not is_hidden


def _find_author(module: str) -> Author:
    package = package_of(module)
    if package == "stagejit":  # `stagejit.numpy` calls NumPy for the user, and so must not hide a hazard there
        is_numpy = f"{module}.".startswith(("stagejit.numpy.", "stagejit.numpy_api.on_data."))
        return Author.PURE_LIBRARY if is_numpy else Author.STAGEJIT
    if _is_standard(package):
        return Author.REPORTER if package in _STANDARD_REPORTERS else Author.STANDARD_LIBRARY
    if (_PURE.get(package) or _REPORTERS.get(package)) not in sys.modules or module.startswith("absl.flags"):
        return Author.USER
    is_pure = package in _PURE or module.startswith(_COMPUTING_PARTS_OF_REPORTERS)
    return Author.PURE_LIBRARY if is_pure else Author.REPORTER


def author_of_module(module: Any) -> Author:
    """`module` is a module's name."""
    if not isinstance(module, str):
        return Author.USER
    if (author := _AUTHORS.get(module)) is None:
        author = _AUTHORS[module] = _find_author(module)
    return author


def forget_authors() -> None:
    """Clears the cache of authors, because an import may have changed which module a name refers to."""
    _AUTHORS.clear()


def author_of_function(function: FunctionType) -> Author:
    return author_of_module(function.__globals__.get("__name__"))


def author_of_class(kind: type) -> Author:
    module = getattr(kind, "__module__", None)
    # A class that is made by a call, as by `make_dataclass`, names the module that made it. One that is defined
    # by `exec`, among globals that have no `__name__`, names the built-ins.
    is_misnamed = module in ("abc", "types") or vars(kind).get("__module__") == "builtins"
    if is_misnamed and getattr(sys.modules[str(module)], kind.__name__, None) is not kind:
        return Author.USER
    return author_of_module(module)


def users_classes(kind: type) -> list[type]:
    return [base for base in kind.__mro__ if author_of_class(base) is Author.USER]
