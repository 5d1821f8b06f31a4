"""`Module`. Parameters, buffers and submodules are plain attributes, so a guard fetches them at no extra cost."""

from __future__ import annotations

import textwrap
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache
from types import FunctionType
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from stagejit.closure.captured.bytecode import reads_of
from stagejit.closure.captured.stateful import Stateful
from stagejit.closure.compile import Compilable, CompiledFunction, Compiler, is_importable
from stagejit.devices import is_device_name, library_for
from stagejit.eager.complex_tensor import real_tensors
from stagejit.eager.context import no_grad, scope
from stagejit.eager.handle import read
from stagejit.eager.interception import is_intercepted
from stagejit.eager.tensor import Tensor
from stagejit.errors import TracingError
from stagejit.ir.types import supported
from stagejit.nn.compiled import Forward, FromCompiled, compiled_class
from stagejit.nn.parameter import Parameter


class IncompatibleKeys(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]


class Module(Stateful, Compilable):
    """The base of layers and models. Assign parameters and submodules as attributes, and define `forward`."""

    # A compiled module shares its `__dict__` with the original, so what must differ between them is kept in slots.
    __slots__ = ("__dict__", "__weakref__", "_compiled_call_", "_place_in_parent")

    _compiler: ClassVar[Compiler | None] = None
    _compiled_call_: CompiledFunction | None
    # The first module that this one was assigned to, and its attribute name there.
    _place_in_parent: tuple[weakref.ref[Module], str] | None
    _buffer_names: tuple[str, ...]
    _transient_names: tuple[str, ...]
    training: bool

    hits, misses, has_trace_for = FromCompiled(), FromCompiled(), FromCompiled()
    graph_for, profile, jit_debug_info = FromCompiled(), FromCompiled(), FromCompiled()

    def __new__(cls, /, *_args: Any, **_kwargs: Any) -> Self:
        self = super().__new__(cls)
        self._compiled_call_, self._place_in_parent = cls._compiler and cls._compiler(Forward(self)), None
        vars(self).update(training=True, _buffer_names=(), _transient_names=())
        return self

    def __init__(self) -> None:
        pass

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(vars(self).get(name), Parameter) and not (value is None or isinstance(value, Parameter)):
            raise TypeError(f"the parameter {name} can be replaced only by a Parameter or None; or write {name}[...] =")
        if isinstance(value, Module) and not (value._place_in_parent and value._place_in_parent[0]()):
            value._place_in_parent = weakref.ref(self), name
        object.__setattr__(self, name, value)

    # Calling

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} doesn't define forward")

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return (
            self._scoped_forward(args, kwargs)
            if self._compiled_call_ is None
            else self._compiled_call_(*args, **kwargs)
        )

    def _scoped_forward(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not is_intercepted():
            return self.forward(*args, **kwargs)
        with scope(self._scope_name() or type(self).__name__):
            return self.forward(*args, **kwargs)

    def _scope_name(self) -> str | None:
        if self._place_in_parent is None:
            return None
        parent, name = self._place_in_parent[0](), self._place_in_parent[1]
        # A parent with no `forward` is never called, so it opens no scope of its own.
        prefix = parent._scope_name() if parent is not None and type(parent).forward is Module.forward else None
        return f"{prefix}.{name}" if prefix else name

    # Members

    def register_buffer(self, name: str, tensor: Any, persistent: bool = True) -> None:
        """State that isn't trained. It is cast with the module and, if `persistent`, is in its `state_dict`."""
        self._check_new_name(name, name in self._buffer_names)
        setattr(self, name, tensor if tensor is None or isinstance(tensor, Tensor) else Tensor(tensor))
        self._buffer_names = (*(x for x in self._buffer_names if x != name), name)
        self._transient_names = (*(x for x in self._transient_names if x != name), *([] if persistent else [name]))

    def register_parameter(self, name: str, param: Tensor | None) -> None:
        if param is not None and not isinstance(param, Parameter):
            raise TypeError(f"{name} must be a Parameter or None, not {type(param).__name__}")
        self._check_new_name(name, isinstance(vars(self).get(name, False), Parameter | None))
        setattr(self, name, param)

    def add_module(self, name: str, module: Module | None) -> None:
        if module is not None and not isinstance(module, Module):
            raise TypeError(f"{name} must be a Module or None, not {type(module).__name__}")
        self._check_new_name(name, isinstance(vars(self).get(name, False), Module | None))
        setattr(self, name, module)

    def _check_new_name(self, name: str, may_exist: bool) -> None:
        if not isinstance(name, str) or not name or "." in name or not name.isprintable():
            raise KeyError(f"a member's name must be text without a dot, not {name!r}")
        if not may_exist and hasattr(self, name):
            raise KeyError(f"the attribute {name} already exists")

    def _submodules(self) -> list[tuple[str, Module]]:
        return [(name, x) for name, x in vars(self).items() if isinstance(x, Module)]

    def _own_parameters(self) -> list[tuple[str, Tensor]]:
        return [(name, x) for name, x in vars(self).items() if isinstance(x, Parameter)]

    def _own_buffers(self) -> list[tuple[str, Tensor]]:
        return [(name, x) for name in self._buffer_names if isinstance(x := vars(self).get(name), Tensor)]

    def _walk(self, path: str, ancestors: tuple[int, ...] = ()) -> Iterator[tuple[str, Module]]:
        """Visits a shared module once for each of its names."""
        if id(self) not in ancestors:
            yield path, self
            for name, module in self._submodules():
                yield from module._walk(_joined(path, name), (*ancestors, id(self)))

    def _members(self, own: Callable[[Module], Any], prefix: str, recurse: bool) -> Iterator[tuple[str, Tensor]]:
        modules = self._walk(prefix) if recurse else [(prefix, self)]
        return ((_joined(path, name), x) for path, module in modules for name, x in own(module))

    def named_children(self) -> Iterator[tuple[str, Module]]:
        return _distinct(self._submodules())

    def named_modules(self, *, prefix: str = "") -> Iterator[tuple[str, Module]]:
        return _distinct(self._walk(prefix))

    def named_parameters(self, prefix: str = "", recurse: bool = True) -> Iterator[tuple[str, Tensor]]:
        return _distinct(self._members(Module._own_parameters, prefix, recurse))

    def named_buffers(self, prefix: str = "", recurse: bool = True) -> Iterator[tuple[str, Tensor]]:
        return _distinct(self._members(Module._own_buffers, prefix, recurse))

    def children(self) -> Iterator[Module]:
        return (x for _, x in self.named_children())

    def modules(self) -> Iterator[Module]:
        return (x for _, x in self.named_modules())

    def parameters(self, recurse: bool = True) -> Iterator[Tensor]:
        return (x for _, x in self.named_parameters(recurse=recurse))

    def buffers(self, recurse: bool = True) -> Iterator[Tensor]:
        return (x for _, x in self.named_buffers(recurse=recurse))

    # Changes to the whole tree

    def apply(self, fn: Callable[[Module], Any]) -> Self:
        for module in self.children():
            module.apply(fn)
        fn(self)
        return self

    def train(self, mode: bool = True) -> Self:
        if not isinstance(mode, bool):
            raise ValueError(f"the training mode must be True or False, not {mode!r}")
        self.training = mode
        for module in self.children():
            module.train(mode)
        return self

    def eval(self) -> Self:
        return self.train(False)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        for parameter in self.parameters():
            parameter.requires_grad_(requires_grad)
        return self

    def zero_grad(self, set_to_none: bool = True) -> None:
        for parameter in self.parameters():
            parameter.grad = None if set_to_none or parameter.grad is None else Tensor(np.zeros_like(parameter))

    def astype(self, dtype: Any) -> Self:
        """Casts the floating-point parameters and buffers in place. Each stays the same `Tensor` object."""
        dtype = supported(np.dtype(dtype))
        if dtype.kind != "f":
            raise TypeError(f"a module can be cast only to a floating-point dtype, not {dtype}")
        for tensor in (*self.parameters(), *self.buffers()):
            for part in real_tensors(tensor):  # a complex tensor gets the same precision
                if part.dtype.kind == "f" and part.dtype != dtype:
                    _convert(part, dtype=dtype)
        return self

    def to(self, *targets: Any, device: str | None = None, dtype: Any = None) -> Self:
        """Takes a dtype, a device, or both. Each parameter and buffer stays the same `Tensor` object."""
        for target in (*targets, dtype):
            if isinstance(target, str) and is_device_name(target):
                device = target
            elif target is not None:
                self.astype(target)
        if device is not None:
            library_for(device)
            for tensor in (*self.parameters(), *self.buffers()):
                if tensor.to(device) is not tensor:
                    _convert(tensor, device=device)
        return self

    # Saving

    def _saved_tensors(self) -> dict[str, Tensor]:
        def own(module: Module) -> list[tuple[str, Tensor]]:
            return [x for x in module._own_parameters() + module._own_buffers() if x[0] not in module._transient_names]

        return dict(self._members(own, "", True))

    def state_dict(self) -> dict[str, Tensor]:
        """Detached copies of the parameters and the persistent buffers, which `np.savez(path, **state)` accepts."""
        return {name: Tensor(x) for name, x in self._saved_tensors().items()}

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> IncompatibleKeys:
        """Copies values into the module's tensors. If it raises, nothing has been changed."""
        own = self._saved_tensors()
        keys = IncompatibleKeys([x for x in own if x not in state_dict], [x for x in state_dict if x not in own])
        values = {k: Tensor(state_dict[k], x.dtype, device=x.device) for k, x in own.items() if k in state_dict}
        problems = [f"{kind} {names}" for kind, names in keys._asdict().items() if strict and names]
        for name, value in values.items():
            if value.shape != own[name].shape:
                problems.append(f"size mismatch for {name}: {value.shape} given, {own[name].shape} expected")
        if problems:
            raise RuntimeError(f"can't load the state of {type(self).__name__}: {'; '.join(problems)}")
        with no_grad():
            for name, value in values.items():
                own[name][...] = value
        return keys

    def __reduce__(self) -> tuple[Any, ...]:
        cls = type(self)
        while not is_importable(cls) and "_uncompiled_class" in vars(cls):
            cls = vars(cls)["_uncompiled_class"]
        return _rebuilt, (cls, self._compiled_call_ and self._compiled_call_._compiler), self.__getstate__()

    def __getstate__(self) -> dict[str, Any]:
        return dict(vars(self))

    def __setstate__(self, state: dict[str, Any]) -> None:
        for name, value in state.items():
            Module.__setattr__(self, name, value)

    def extra_repr(self) -> str:
        plain = bool | int | float | tuple
        shown = {name: x for name, x in vars(self).items() if isinstance(x, plain) and not name.startswith("_")}
        return ", ".join(f"{name}={x!r}" for name, x in shown.items() if name != "training")

    def __repr__(self) -> str:
        lines = [f"({name}): {module!r}" for name, module in self._submodules()]
        inside = "\n" + textwrap.indent("\n".join(lines), "  ") + "\n" if lines else ""
        return f"{type(self).__name__}({self.extra_repr()}{inside})"

    # For `sj.compile`

    def _guarded_attributes(self) -> list[str]:
        read = _read_by_layer(type(self))
        members = [name for name, x in vars(self).items() if name in read or isinstance(x, Tensor | Module | None)]
        return [*members, "forward", "train"]

    @classmethod
    def _compile_class(cls, compiler: Compiler) -> type[Self]:
        return compiled_class(cls, compiler)

    def _compile_instance(self, compiler: Compiler) -> Self:
        twin = _rebuilt(type(self), compiler)
        twin.__dict__ = vars(self)
        return twin

    def _compiled_function(self) -> Any:
        is_compiled = isinstance(getattr(self.forward, "__func__", self.forward), CompiledFunction)
        return self._compiled_call_ or (self.forward if is_compiled else None)


def _rebuilt(cls: type[Module], compiler: Compiler | None) -> Any:
    module = Module.__new__(cls)
    module._compiled_call_ = compiler and compiler(Forward(module))
    return module


@cache
def _read_by(owner: type) -> frozenset[str]:
    methods = [x for x in vars(owner).values() if isinstance(x, FunctionType)]
    return frozenset(name for method in methods for name, _ in reads_of(method.__code__).attributes)


def _read_by_layer(cls: type) -> set[str]:
    """The attributes that stagejit's own methods of `cls` read.

    The search for captured state finds the user's reads.
    """
    owners = [x for x in cls.__mro__ if x.__module__.startswith(f"{__package__}.")]
    return {name for owner in owners for name in _read_by(owner)} | {"training"}


def _joined(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def _distinct(named: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    first: dict[int, tuple[str, Any]] = {}
    for name, value in named:
        first.setdefault(id(value), (name, value))
    return iter(first.values())


def _convert(tensor: Tensor, **target: Any) -> None:
    if is_intercepted():
        raise TracingError("a compiled function can't cast or move a module; do that before the call")
    for part in real_tensors(tensor):
        requires_grad, grad = part.requires_grad, part.grad
        part._var, part._sharing = read(Tensor(part, **target)), None
        part.requires_grad_(requires_grad)
        part.grad = None if grad is None else Tensor(grad, **target)
