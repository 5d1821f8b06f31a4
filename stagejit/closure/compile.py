"""`sj.compile`, and the function that it returns."""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Callable
from functools import cached_property, partial, update_wrapper
from operator import attrgetter
from types import FunctionType
from typing import Any, NamedTuple, Protocol, Self, TypeVar, overload

from stagejit.backends import check_backend
from stagejit.closure.cache import Args, CachedFunction, Kwargs, Lookup, own_call_missed
from stagejit.closure.device_arguments import as_tensors, has_device_arrays
from stagejit.closure.eager_call import call_eagerly
from stagejit.closure.guards import Miss
from stagejit.closure.listing import Listing, ran_stages, stage_listing
from stagejit.closure.profile import Profile, profile_stages
from stagejit.closure.replay import Fallback, Replay
from stagejit.closure.retracing import RetracingCache
from stagejit.eager.batcher import first_example
from stagejit.eager.handle import read
from stagejit.eager.interception import in_compiled_function, intercepting
from stagejit.eager.tape import new_var
from stagejit.eager.tensor import Tensor, wrap
from stagejit.environment import is_switched_on
from stagejit.errors import TracingError
from stagejit.stages.stage import Options
from stagejit.tracing.shared_calls import call_within_trace
from stagejit.trees import flatten, unflatten


def checked_options(
    nderivs: int | None, optimize: bool = True, backend: str | None = None, ndarrays: bool = False
) -> Options:
    if nderivs is not None and (isinstance(nderivs, bool) or not isinstance(nderivs, int)):
        raise TypeError(f"nderivs must be an integer or None, not {nderivs!r}")
    if nderivs is not None and nderivs < 0:
        raise ValueError(f"nderivs must not be negative, but is {nderivs}")
    return Options(nderivs, bool(optimize), check_backend(backend), bool(ndarrays))


def is_importable(value: Any) -> bool:
    """Whether pickle would find this class or function by its name."""
    found = sys.modules.get(getattr(value, "__module__", ""))
    for name in getattr(value, "__qualname__", "").split("."):
        found = getattr(found, name, None)
    return found is value


class Compiler(NamedTuple):
    """`sj.compile` with its options chosen."""

    options: Options
    enabled: bool

    def __call__(self, fn: Callable[..., Any]) -> CompiledFunction:
        return CompiledFunction(fn, self.options, self.enabled)


class Compilable:
    """A callable object that `sj.compile` turns into another of its own kind, and not into a function."""

    __slots__ = ()

    @classmethod
    def _compile_class(cls, compiler: Compiler) -> type[Self]:
        raise NotImplementedError

    def _compile_instance(self, compiler: Compiler) -> Self:
        raise NotImplementedError

    def _compiled_function(self) -> Any:
        """The compiled function or bound method that a call of the object runs, or None."""
        raise NotImplementedError


def function_behind(fn: Any) -> Any:
    """The compiled function or method that a compiled module runs. Any other callable is returned as it is."""
    return (fn._compiled_function() or fn) if isinstance(fn, Compilable) else fn


def _first_example_of(args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
    """The arguments of a call under `vmap`, with a plain tensor of one example in place of each mapped one."""
    leaves, tree = flatten((args, kwargs))
    inner = {x: read(x) for x in leaves if isinstance(x, Tensor) and x._interceptor is not None}
    with intercepting(None):
        examples = {x: wrap(new_var((first_example(data), edge))) for x, (data, edge) in inner.items()}
    return unflatten(tree, (examples.get(x, x) if isinstance(x, Tensor) else x for x in leaves))


class CompiledFunction(CachedFunction):
    """Traces its function once for each signature, and replays the compiled stages after that."""

    __wrapped__: Callable[..., Any]
    _cache: RetracingCache

    def __init__(self, fn: Callable[..., Any], options: Options, enabled: bool) -> None:
        update_wrapper(self, fn, updated=())
        self._options, self._enabled = options, enabled
        self._cache = RetracingCache(fn, options)
        self._fallbacks: Counter[str] = Counter()

    @property
    def misses(self) -> int:
        """How many traces have been made."""
        return self._cache.traces

    def _replay_for(self, args: Args, kwargs: Kwargs) -> Lookup:
        if not self._enabled or is_switched_on("STAGEJIT_DISABLE"):
            return Fallback("disabled by " + ("STAGEJIT_DISABLE" if self._enabled else "enabled=False")), False
        replay, is_hit = super()._replay_for(args, kwargs)
        if not (is_hit or isinstance(replay, Fallback)):
            self._cache.dataclasses.add_classes(replay.traced.tree)
        return replay, is_hit

    def _call_after_lookup(self, args: Args, kwargs: Kwargs) -> tuple[Any, bool]:
        """Comes here when no recent replay takes the arguments as they are. One may take a dataclass's fields."""
        converted = self._cache.dataclasses.converted(args, kwargs)
        if converted is None or has_device_arrays(args, kwargs):
            return super()._call_after_lookup(args, kwargs)
        for recent in self._cache.recent:
            if type(result := recent.run(*converted, False)) is not Miss:
                return result, True
        return self._run_lookup(*converted)

    def _as_looked_up(self, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
        """The arguments in the form in which a call would look them up in the cache."""
        args, kwargs = as_tensors(args, kwargs)
        converted = self._cache.dataclasses.converted(args, kwargs)
        if converted is None or any(type(x.run(args, kwargs, True)) is not Miss for x in self._cache.recent):
            return args, kwargs
        return converted

    def _fall_back(self, reason: str, args: Args, kwargs: Kwargs) -> Any:
        self._fallbacks[reason] += 1
        return call_eagerly(self.__wrapped__, args, kwargs)

    def _call_nested(self, args: Args, kwargs: Kwargs) -> tuple[Any, bool]:
        """In a trace, running the Python inlines it. Under `vmap`, it is traced for one example and then batched."""
        if in_compiled_function():
            return call_within_trace(self, partial(call_eagerly, self.__wrapped__, args, kwargs)), False
        args, kwargs = as_tensors(*self._cache.dataclasses.converted(args, kwargs) or (args, kwargs))
        for recent in self._cache.recent:
            if type(result := recent.run_nested(args, kwargs)) is not Miss:
                return result, True
        example = _first_example_of(args, kwargs)
        try:
            with intercepting(None):
                replay, is_hit = self._replay_for(*example)
        except TracingError as error:  # as when the function captures a mapped tensor
            return Fallback(f"it can't be traced apart from the vmap around it: {error}"), False
        result = replay if isinstance(replay, Fallback) else replay.run_nested(args, kwargs)
        return own_call_missed(result) if isinstance(result, Miss) else result, is_hit

    def _traced_for(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Replay:
        replay, _ = self._replay_for(*as_tensors(args, kwargs))
        if isinstance(replay, Fallback):
            raise TracingError(f"this call has no trace, and runs eagerly: {replay.reason}")
        return replay

    def has_trace_for(self, /, *args: Any, **kwargs: Any) -> bool:
        """Whether a call with these arguments would find a trace in the cache."""
        return self._has_trace_for(*self._as_looked_up(args, kwargs))

    def graph_for(self, /, *args: Any, **kwargs: Any) -> str:
        """The listing of the full stages up to `nderivs`, or to stage 1 where that is None."""
        return stage_listing(self._traced_for(*self._as_looked_up(args, kwargs)), lowered=True)

    def profile(self, /, *args: Any, **kwargs: Any) -> Profile:
        """Time, FLOPs and bytes for each kernel of the stages that `graph_for` lists. It updates nothing."""
        args, kwargs = self._as_looked_up(args, kwargs)
        replay = self._traced_for(args, kwargs)
        match = replay.run(args, kwargs, True)
        return profile_stages(replay.compiled.stage, match.inputs, match.sizes)

    def jit_debug_info(self) -> str:
        """The counters, the stage variants that have run, the reason for each retrace, and every fallback."""
        used = sorted({str(replay.compiled.stage.options.backend) for replay in self._cache.replays()})
        backends = ", ".join(used) or self._options.backend or "cpu"
        lines = [f"hits: {self.hits}", f"misses: {self.misses}", f"backend: {backends}"]
        for replay in self._cache.replays():
            lines += [f"signature {replay.signature}", *(f"  {line}" for line in ran_stages(replay))]
        lines += [f"retrace: {reason}" for reason in self._cache.retraces]
        lines += [f"fallback to eager, {count} call(s): {reason}" for reason, count in self._fallbacks.items()]
        return Listing("\n".join(lines))

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else _BoundFunction(self, instance)

    @property
    def _compiler(self) -> Compiler:
        return Compiler(self._options, self._enabled)

    def __reduce__(self) -> str | tuple[Any, ...]:
        """Pickles by name where pickle would find it again, and otherwise by value. A copy starts with no traces."""
        if not is_importable(self):
            return CompiledFunction, (self.__wrapped__, self._options, self._enabled)
        if self.__module__ == "__main__" and isinstance(self.__wrapped__, FunctionType):
            return _from_main, (self._original, self._options, self._enabled)
        return self.__wrapped__.__qualname__

    @cached_property
    def _original(self) -> FunctionType:
        """A copy of the Python function, for pickling a compiled function that was defined in `__main__`.

        The decorator has taken the function's name, so the copy gets a name of its own, by which pickle refers to it.
        cloudpickle sends its code instead, since another process has another `__main__`.
        """
        fn: Any = self.__wrapped__
        twin = FunctionType(fn.__code__, fn.__globals__, fn.__name__, fn.__defaults__, fn.__closure__)
        twin.__kwdefaults__, twin.__module__ = fn.__kwdefaults__, fn.__module__
        twin.__qualname__ = f"{fn.__qualname__}._original"
        return twin

    def __repr__(self) -> str:
        return f"<compiled {self.__wrapped__!r}>"


def _from_main(fn: FunctionType, options: Options, enabled: bool) -> CompiledFunction:
    """Unpickles a function from `__main__`. If `fn` came by name, this process has the compiled function already."""
    if is_importable(fn):
        return attrgetter(fn.__qualname__.removesuffix("._original"))(sys.modules["__main__"])
    return CompiledFunction(fn, options, enabled)


class _BoundFunction:
    """A compiled method of one object."""

    def __init__(self, function: CompiledFunction, instance: Any) -> None:
        self.__func__, self.__self__ = function, instance

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.__func__(self.__self__, *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return _BoundFunction, (self.__func__, self.__self__)

    def __getattr__(self, name: str) -> Any:
        attribute = getattr(object.__getattribute__(self, "__func__"), name)
        takes_arguments = name in ("has_trace_for", "graph_for", "profile", "__wrapped__")
        return partial(attribute, self.__self__) if takes_arguments else attribute


_Module = TypeVar("_Module", bound=Compilable | type[Compilable])


class _Decorator(Protocol):
    @overload
    def __call__(self, fn: _Module, /) -> _Module: ...

    @overload
    def __call__(self, fn: Callable[..., Any], /) -> CompiledFunction: ...


@overload
def compile(
    fn: _Module,
    *,
    nderivs: int | None = None,
    optimize: bool = True,
    enabled: bool = True,
    backend: str | None = None,
    ndarrays: bool = False,
) -> _Module: ...


@overload
def compile(
    fn: Callable[..., Any],
    *,
    nderivs: int | None = None,
    optimize: bool = True,
    enabled: bool = True,
    backend: str | None = None,
    ndarrays: bool = False,
) -> CompiledFunction: ...


@overload
def compile(
    fn: None = None,
    *,
    nderivs: int | None = None,
    optimize: bool = True,
    enabled: bool = True,
    backend: str | None = None,
    ndarrays: bool = False,
) -> _Decorator: ...


def compile(
    fn: Any = None,
    *,
    nderivs: int | None = None,
    optimize: bool = True,
    enabled: bool = True,
    backend: str | None = None,
    ndarrays: bool = False,
) -> Any:
    """Compiles `fn` and its derivatives. Use it bare or with arguments, as a decorator or a call.

    fn: a function, a method, a module or a module's class. A module gives another that shares its state.
    nderivs: how many times the results may be differentiated; None allows any order.
    optimize: False skips simplification and fusion.
    enabled: False runs `fn` eagerly, as the environment variable `STAGEJIT_DISABLE=1` does.
    backend: "cpu" for native code, "cupy", "jax", or "numpy" for the reference interpreter. None follows the data.
    ndarrays: True gives ndarrays, as SciPy's optimisers need. A call that is being differentiated still gives tensors.
    """
    compiler = Compiler(checked_options(nderivs, optimize, backend, ndarrays), enabled)

    def decorate(function: Any) -> Any:
        if isinstance(function, Compilable):
            return function._compile_instance(compiler)
        if isinstance(function, type) and issubclass(function, Compilable):
            return function._compile_class(compiler)
        if not callable(function) or isinstance(function, type):
            raise TypeError(f"compile takes a function or a module, and its options by keyword, but got {function!r}")
        return compiler(function)

    return decorate if fn is None else decorate(fn)
