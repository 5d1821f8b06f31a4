"""The nested values that go round a loop or come out of a branch, as flat lists, and the checks on their types."""

from collections.abc import Iterable, Iterator
from typing import Any, NoReturn

import numpy as np

from stagejit.eager.complex_tensor import is_complex
from stagejit.eager.dynamic import current
from stagejit.eager.handle import read
from stagejit.eager.tape import Var, record
from stagejit.eager.tensor import Tensor, wrap
from stagejit.errors import user_line
from stagejit.func.conventions import as_var, is_numeric
from stagejit.func.nesting import flatten_data, leaves_like
from stagejit.ir.types import FLOAT64, Type
from stagejit.ops.arithmetic import copy
from stagejit.trees import Carried, Tree, child_paths, paths, unflatten

_KIND_RANKS = {"b": 0, "u": 1, "i": 1, "f": 2}


def fresh(var: Var) -> Tensor:
    """A tensor with a place of its own on the tape, so that a gradient by it counts only what is computed from it."""
    return wrap(record(copy, var) if var.edge else var)


def _is_python_number(leaf: Any) -> bool:
    return type(current(leaf)) in (bool, int, float)


def float_dtype_in(*values: Any) -> np.dtype:
    """The dtype that a Python float takes beside these nested values: that of their widest array, or else float64."""
    leaves = flatten_data(values, is_numeric)[0]
    dtypes = [x.dtype for x in leaves if is_numeric(x) and not _is_python_number(x) and x.dtype.kind == "f"]
    return np.result_type(*dtypes) if dtypes else FLOAT64


def _settings(tree: Tree | None, path: str) -> Iterator[tuple[str, Any]]:
    """The fields of the dataclasses in a tree that aren't data."""
    if tree is not None and tree.kind is Carried:
        yield path, (tree.keys or (None,))[0]
    elif tree is not None:
        for child, child_path in zip(tree.children, child_paths(tree, path)):
            yield from _settings(child, child_path)


class Leaves:
    """The arrays and numbers of a nested value, and the types that later versions of that value must keep.

    A Python number has no dtype of its own. So a leaf that starts as one may take another dtype, once, and a later
    Python number takes the dtype of its leaf.

    name: what an error calls the value.
    """

    def __init__(self, value: Any, name: str, float_dtype: np.dtype = FLOAT64) -> None:
        self._name = name
        leaves, self._tree = flatten_data(value, is_numeric)
        self._is_present = [leaf is not None for leaf in leaves]
        self._settings = dict(_settings(self._tree, name))
        self.paths = [path for path, leaf in zip(paths(self._tree, name), leaves) if leaf is not None]
        leaves = [leaf for leaf in leaves if leaf is not None]
        for path, leaf in zip(self.paths, leaves):
            if not is_numeric(leaf):
                raise TypeError(f"{user_line()}: {path} must be an array or a number, not {type(leaf).__name__}")
        self._is_flexible = list(map(_is_python_number, leaves))
        self.vars = [read(Tensor(x, float_dtype)) if type(current(x)) is float else as_var(x) for x in leaves]
        self.types = [Type(x.dtype, x.shape) for x in self.vars]

    def nested(self, vars: Iterable[Var]) -> Any:
        """The value, with a fresh tensor for each of `vars`."""
        given = iter(vars)
        return unflatten(self._tree, (fresh(next(given)) if flag else None for flag in self._is_present))

    def matched(self, value: Any, rule: str) -> list[Var]:
        """The leaves of a later version of the value. `rule` is the sentence that an error starts with."""

        def refuse(detail: str) -> NoReturn:
            raise TypeError(f"{user_line()}: {rule}, but {detail}") from None

        try:
            leaves = leaves_like(self._tree, value, self._name, strict=True)
        except ValueError as error:
            refuse(str(error).replace("the first tree has", "there was"))
        for path, setting in _settings(flatten_data(value, is_numeric)[1], self._name) if self._settings else ():
            if setting is not self._settings.get(path) and np.any(setting != self._settings.get(path)):
                refuse(f"the setting {path} went from {self._settings.get(path)!r} to {setting!r}")
        present = []
        for position, (leaf, is_present) in enumerate(zip(leaves, self._is_present)):
            if not (is_numeric(leaf) if is_present else leaf is None):
                path, was = list(paths(self._tree, self._name))[position], "an array" if is_present else "None"
                refuse(f"{path} went from {was} to {'None' if leaf is None else f'a {type(leaf).__name__}'}")
            if is_complex(leaf):
                path = list(paths(self._tree, self._name))[position]
                refuse(f"{path} went from real to complex; make it complex from the start, as 0j is")
            present += [leaf] * is_present
        vars = list(map(self._converted, range(len(present)), present))
        for path, var, expected in zip(self.paths, vars, self.types):
            if (var.dtype, var.shape) != expected:
                now, before = (Type(x.dtype, current(x.shape)) for x in (var, expected))
                refuse(f"{path} went from {before} to {now}")
        return vars

    def _converted(self, position: int, leaf: Any) -> Var:
        dtype, shape = self.types[position]
        if _is_python_number(leaf) and _KIND_RANKS[np.dtype(type(current(leaf))).kind] <= _KIND_RANKS[dtype.kind]:
            return read(Tensor(leaf, dtype))
        var = as_var(leaf)
        if (
            self._is_flexible[position]
            and var.dtype != dtype
            and _KIND_RANKS[var.dtype.kind] >= _KIND_RANKS[dtype.kind]
        ):
            self._is_flexible[position], self.types[position] = False, Type(var.dtype, shape)
        return var
