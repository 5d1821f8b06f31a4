"""Summaries of the values that can't be guarded attribute by attribute. Equal summaries mean equal contents."""

import gc
import pickle
import random
import sys
from collections import UserString
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from operator import is_
from types import BuiltinMethodType, FunctionType, MethodType
from typing import Any

import numpy as np

from stagejit.closure.captured.libraries import package_of
from stagejit.closure.signature import static_key
from stagejit.devices import library_of, to_host
from stagejit.holders import is_a, members_of, own_dict

Summary = Callable[[Any], Any]


def array_content(array: np.ndarray) -> Any:
    return array.dtype, array.shape, np.ndarray.tobytes(array)


def text_content(array: np.ndarray) -> Any:
    """The summary of an array of variable-length strings, whose text isn't in the array's own bytes."""
    return array.dtype, array.shape, array.tolist()


class Members:
    """Tests whether a container still has these members, or a dict these keys."""

    def __init__(self, members: list[Any]) -> None:
        self._members, self._key = members, static_key(members)
        self.is_empty = not members

    def __call__(self, container: Any) -> bool:
        now = members_of(container)
        return len(now) == len(self._members) and (all(map(is_, now, self._members)) or static_key(now) == self._key)


class SpecialMethods:
    """Tests whether a class still has the same special methods.

    To keep a cache hit fast, the guard calls this only if the number of the class's members differs from `count`.
    """

    def __init__(self, members: Mapping[str, Any]) -> None:
        self.count, self._names = len(members), self._names_in(members)

    @staticmethod
    def _names_in(members: Mapping[str, Any]) -> set[str]:
        return {name for name, member in members.items() if name.startswith("__") and hasattr(type(member), "__get__")}

    def __call__(self, members: Mapping[str, Any]) -> bool:
        if is_same := self._names_in(members) == self._names:
            self.count = len(members)  # copying or pickling an object adds `__slotnames__` to its class
        return is_same


def _is_from(value: Any, package: str, *names: str) -> bool:
    """Whether the value has one of these classes of an optional package. It never imports the package."""
    return any(is_a(value, getattr(sys.modules.get(package), name, ())) for name in names)


# Random generators


def is_generator(value: Any) -> bool:
    kinds = np.random.Generator, np.random.RandomState, np.random.BitGenerator, np.random.SeedSequence, random.Random
    return (is_a(value, kinds) and not is_a(value, random.SystemRandom)) or _is_from(value, "torch", "Generator")


def global_generators() -> dict[str, Any]:
    generators = {"np.random": vars(np.random)["random"].__self__, "random": vars(random)["random"].__self__}
    torch = getattr(sys.modules.get("torch"), "default_generator", None)
    return generators if torch is None else {**generators, "torch": torch}


def global_generator_read_by(function: Any) -> Any:
    """The global generator whose state this function returns, if any.

    Code that saves the state can restore it after a draw, so an unchanged state doesn't prove that nothing was drawn.
    """
    if is_a(function, FunctionType):
        is_reader = function.__module__ == "torch.random" and function.__name__ in ("fork_rng", "get_rng_state")
        return global_generators()["torch"] if is_reader else None
    if is_a(function, MethodType | BuiltinMethodType) and getattr(function, "__name__", "") in (
        "get_state",
        "getstate",
    ):
        return next((x for x in global_generators().values() if x is function.__self__), None)
    return None


def generator_state(generator: Any) -> Any:
    """The generator's whole state, including how many child generators it has spawned."""
    if isinstance(generator, np.random.Generator):
        return generator_state(generator.bit_generator)
    if isinstance(generator, np.random.BitGenerator):
        return generator.state, getattr(generator.seed_seq, "state", None)
    if isinstance(generator, np.random.SeedSequence):
        return generator.state
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def set_generator_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        set_generator_state(generator.bit_generator, state)
    elif isinstance(generator, np.random.BitGenerator):
        generator.state = state[0]
        if state[1] is not None:
            set_generator_state(generator.seed_seq, state[1])
    elif isinstance(generator, np.random.SeedSequence):
        np.random.SeedSequence.__init__(generator, **state)  # its fields are read-only
    else:
        (generator.setstate if isinstance(generator, random.Random) else generator.set_state)(state)


def _comparable(state: Any) -> Any:
    if isinstance(state, dict | tuple):
        return [_comparable(x) for x in (state.values() if isinstance(state, dict) else state)]
    return np.asarray(state).tobytes() if hasattr(state, "__array__") else state


def generator_content(generator: Any) -> Any:
    state = generator_state(generator)
    return state if isinstance(generator, random.Random) else _comparable(state)


# Arrays and tables of other libraries, and objects that are written in C


def _values_content(values: Any) -> Any:
    array = np.asarray(values)
    content = _Cells(array) if array.dtype.hasobject else array_content(array)
    return content, _Labels(values.categories) if _is_from(values, "pandas", "Categorical") else None


class _Cells:
    """An array of objects, such as a column of text. They are compared by content only if any was replaced."""

    def __init__(self, array: np.ndarray) -> None:
        self._array = array.copy()  # keeps the objects alive, so that no others can take their addresses

    def __eq__(self, other: Any) -> bool:
        if array_content(self._array) == array_content(other._array):
            return True
        return static_key(self._array.tolist()) == static_key(other._array.tolist())


class _Labels:
    """A pandas index. Only its names can change in place, so its labels are compared only if it was replaced."""

    def __init__(self, index: Any) -> None:
        self._index, self._names = index, tuple(index.names)

    def __eq__(self, other: Any) -> bool:
        return self._names == other._names and (self._index is other._index or self._index.identical(other._index))


def _series_content(series: Any) -> Any:
    return _values_content(series.values), _Labels(series.index), series.name, dict(series.attrs)


def _frame_content(frame: Any) -> Any:
    values = _values_content(frame.to_numpy())
    return values, _Labels(frame.index), _Labels(frame.columns), dict(frame.attrs)


def _mixed_frame_content(frame: Any) -> Any:
    """Goes column by column, since one array for columns of mixed dtypes would box every number."""
    columns = [_values_content(column.values) for _, column in frame.items()]
    return columns, _Labels(frame.index), _Labels(frame.columns), dict(frame.attrs)


def is_torch_leaf(value: Any) -> bool:
    return _is_from(value, "torch", "Tensor") and value.is_leaf and value.requires_grad


def _torch_content(tensor: Any) -> Any:
    dense = tensor.detach().to_dense().cpu().resolve_conj().reshape(-1)
    dense = dense.clone(memory_format=sys.modules["torch"].contiguous_format)  # one element may have any stride
    return tensor.dtype, tensor.shape, dense.view(sys.modules["torch"].uint8).numpy().tobytes()


def _device_content(array: Any) -> Any:
    return array_content(to_host(array))


def _buffer_content(value: Any) -> Any:
    with memoryview(value) as view:
        return view.format, view.shape, view.tobytes()


def is_immutable(value: Any) -> bool:
    """Whether a library's object can be trusted not to change.

    An object that is hashed by value is taken to be immutable, except for a `UserString`, whose text can be replaced.
    """
    kind = type(value)
    if is_a(value, UserString):
        return False
    is_hashed_by_value = kind.__hash__ not in (None, object.__hash__) and kind.__eq__ is not object.__eq__
    is_jax_array = package_of(kind.__module__) in ("jax", "jaxlib") and hasattr(kind, "__array__")
    return is_hashed_by_value or is_jax_array or _is_from(value, "pandas", "Index")


def array_summary(value: Any) -> Summary | None:
    """The function that summarises a writable array, table or buffer of another library. None for any other value."""
    if _is_from(value, "pandas", "Series"):
        return _series_content
    if _is_from(value, "pandas", "DataFrame"):
        is_uniform = value.dtypes.nunique() == 1 and isinstance(value.dtypes.iloc[0], np.dtype)
        return _frame_content if is_uniform else _mixed_frame_content
    if _is_from(value, "torch", "Tensor"):
        return _torch_content
    if _is_from(value, "cupy", "ndarray") and library_of(value):
        return _device_content
    with suppress(TypeError, ValueError, BufferError), memoryview(value):
        return _buffer_content
    return None


def objects_in(value: Any) -> Iterator[Any]:
    """The cells of an array or a table that may have state of their own."""
    if is_a(value, np.ndarray):
        if value.dtype == object:
            yield from np.asarray(value).flat
        for field in value.dtype.names or ():
            yield from objects_in(np.asarray(value)[field])
    elif _is_from(value, "pandas", "Series", "DataFrame"):
        columns = [value] if value.ndim == 1 else [column for _, column in value.items()]
        yield from (cell for column in columns if column.dtype == object for cell in column.to_numpy())


def holds_an_address(value: Any) -> bool:
    """Whether the value is a raw pointer to data or to a function. No guard can see what that leads to."""
    interface = (own_dict(value) or {}).get("__array_interface__")
    if type(interface) is dict and type(interface.get("data")) is tuple:
        return True
    return _is_from(value, "_ctypes", "_Pointer", "CFuncPtr")


def byte_count(value: Any, summary: Summary) -> int:
    if summary in (_series_content, _frame_content, _mixed_frame_content):
        return 8 * value.size
    if summary is pickle.dumps:
        return len(summary(value))
    return memoryview(value).nbytes if summary is _buffer_content else value.nbytes


def native_summary(value: Any) -> Summary | None:
    """Summarises the state that an object keeps in C by pickling it, provided that this gives repeatable bytes."""
    with suppress(Exception):
        if pickle.dumps(value) == pickle.dumps(value):
            return pickle.dumps
    return None


# `functools.lru_cache`


class CacheEntries:
    """Tests whether a cache still has the entries that it has now. Others may be added."""

    def __init__(self, cached: Any) -> None:
        referents = gc.get_referents(cached)  # the garbage collector is the only way to reach the entries
        at = max(at for at, x in enumerate(referents) if type(x) is dict and x is not vars(cached))
        self._table = referents[at]
        self._entries = list(self._table.values())
        keys = set(map(id, self._table))
        in_links = [x for x in referents[:at] if id(x) not in keys and x is not cached.__wrapped__]
        self.results = self._entries if cached.cache_info().maxsize is None else in_links

    def __call__(self, _cached: Any) -> bool:
        return len(self._table) >= len(self._entries) and all(map(is_, self._table.values(), self._entries))
