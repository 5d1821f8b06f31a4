"""Compiled values and derivatives for `scipy.optimize`, which wants one float64 vector."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from stagejit.closure.compile import compile
from stagejit.devices import to_host
from stagejit.eager.context import enable_grad
from stagejit.eager.grad import grad
from stagejit.eager.handle import read
from stagejit.eager.tensor import Tensor
from stagejit.func import hessian
from stagejit.func.nesting import flatten_data, leaves_like
from stagejit.optim.flat import joined, pieces
from stagejit.trees import paths, unflatten

_WITHOUT_GRADIENT = {"nelder-mead", "powell", "cobyla", "cobyqa"}
_WITH_HESSP = {"newton-cg", "trust-ncg", "trust-krylov", "trust-constr"}
_WITH_HESS = {"dogleg", "trust-exact"}


def _as_array(leaf: Any, path: str) -> np.ndarray:
    array = to_host(read(leaf).data) if isinstance(leaf, Tensor) else np.asarray(leaf)
    if array.dtype.kind not in "fiu":
        raise TypeError(f"{path} must be a real number or array, not {leaf!r}")
    return array if array.dtype.kind == "f" else array.astype(np.float64)


def _for_scipy(result: Tensor) -> np.ndarray:
    return np.array(to_host(read(result).data), np.float64)


def _or_zeros(found: Sequence[Any], leaves: list[Tensor]) -> list[Any]:
    return [np.zeros_like(leaf) if x is None else x for leaf, x in zip(leaves, found)]


def _slopes(loss: Tensor, leaves: list[Tensor], create_graph: bool = False) -> list[Any]:
    """The gradients. It raises if the loss uses no leaf, since SciPy would then report success at the start."""
    found = grad(loss, leaves, allow_unused=True, create_graph=create_graph) if loss.requires_grad else ()
    if all(x is None for x in found):
        raise ValueError(
            "the objective doesn't depend on params; compute with the values that it is passed, not with a module's own"
        )
    return _or_zeros(found, leaves)


class Objective:
    """The scalar `fn(params, *args)` as a function of one vector. `params` gives the nesting, dtypes and `x0`.

    Further arguments of a method, such as SciPy's own `args`, follow `args`.
    """

    def __init__(self, fn: Callable[..., Any], params: Any, args: Any = ()) -> None:
        if not callable(fn):
            raise TypeError(f"fn must be callable, not {fn!r}")
        self._fn, self._args = fn, args if isinstance(args, tuple) else (args,)
        self._given, self._tree = flatten_data(params)
        self._arrays = list(map(_as_array, self._given, paths(self._tree, "params")))
        if not any(x.size for x in self._arrays):
            raise ValueError("params has nothing to optimise")
        self.x0 = self.flatten(params)
        self._compiled = {
            name: compile(getattr(self, f"_{name}"), nderivs=0) for name in ("value", "fun_and_jac", "hessp", "hess")
        }

    def flatten(self, params: Any) -> np.ndarray:
        """The vector for anything that is nested and shaped like the parameters, such as their bounds."""
        arrays = list(map(_as_array, leaves_like(self._tree, params, "params"), paths(self._tree, "params")))
        if [x.shape for x in arrays] != [x.shape for x in self._arrays]:
            raise ValueError("these values differ from the parameters in their nesting or their shapes")
        return _for_scipy(joined(arrays))

    def unflatten(self, x: Any) -> Any:
        """New parameters. Each is a tensor, an ndarray or a float, as it was given."""

        def like(given: Any, array: np.ndarray, piece: np.ndarray) -> Any:
            if isinstance(given, Tensor):
                return Tensor(piece, array.dtype, given.requires_grad, device=given.device)
            return piece.astype(array.dtype) if isinstance(given, np.ndarray) else array.dtype.type(piece)

        return unflatten(self._tree, map(like, self._given, self._arrays, pieces(self._vector(x), self._arrays)))

    def fun(self, x: Any, *args: Any) -> float:
        """The value."""
        return self._run("value", args, x).item()

    def jac(self, x: Any, *args: Any) -> np.ndarray:
        """The gradient."""
        return self.fun_and_jac(x, *args)[1]

    def fun_and_jac(self, x: Any, *args: Any) -> tuple[float, np.ndarray]:
        """For `jac=True`. It spares the second forward pass that `fun` and `jac` would make."""
        value, gradient = self._run("fun_and_jac", args, x)
        return value.item(), _for_scipy(gradient)

    def hessp(self, x: Any, p: Any, *args: Any) -> np.ndarray:
        """The Hessian at `x` times `p`."""
        return _for_scipy(self._run("hessp", args, x, p))

    def hess(self, x: Any, *args: Any) -> np.ndarray:
        return _for_scipy(self._run("hess", args, x))

    def jit_debug_info(self) -> str:
        """The `jit_debug_info` of each compiled function that has been called."""
        infos = {name: compiled.jit_debug_info() for name, compiled in self._compiled.items()}
        return "\n\n".join(f"{name}\n{info}" for name, info in infos.items() if "signature" in info or "eager" in info)

    def _vector(self, x: Any) -> np.ndarray:
        vector = np.asarray(x, np.float64)
        if vector.shape != self.x0.shape:
            raise ValueError(f"expected a vector of shape {self.x0.shape}, but got the shape {vector.shape}")
        return vector

    @enable_grad()
    def _run(self, name: str, args: tuple[Any, ...], *vectors: Any) -> Any:
        """Calls a compiled function. The user's `fn` is passed as an argument, so that its state is guarded."""
        return self._compiled[name](self._fn, (*self._args, *args), *map(self._vector, vectors))

    # What is compiled

    def _leaves(self, x: Any, requires_grad: bool = True) -> list[Tensor]:
        return [Tensor(piece, y.dtype, requires_grad) for piece, y in zip(pieces(x, self._arrays), self._arrays)]

    def _loss(self, fn: Callable[..., Any], args: tuple[Any, ...], leaves: list[Tensor]) -> Tensor:
        loss = fn(unflatten(self._tree, iter(leaves)), *args)
        if not isinstance(loss, Tensor) or loss.size != 1:
            what = f"the shape {loss.shape}" if isinstance(loss, Tensor) else f"a {type(loss).__name__}"
            raise TypeError(f"the objective must return a tensor of one element, but gave {what}")
        return loss.reshape(())

    def _value(self, fn: Callable[..., Any], args: tuple[Any, ...], x: Any) -> Tensor:
        return self._loss(fn, args, self._leaves(x)).detach()

    def _fun_and_jac(self, fn: Callable[..., Any], args: tuple[Any, ...], x: Any) -> tuple[Tensor, Tensor]:
        loss = self._loss(fn, args, leaves := self._leaves(x))
        return loss.detach(), joined(_slopes(loss, leaves))

    def _hessp(self, fn: Callable[..., Any], args: tuple[Any, ...], x: Any, p: Any) -> Tensor:
        loss = self._loss(fn, args, leaves := self._leaves(x))
        slopes = zip(_slopes(loss, leaves, create_graph=True), self._leaves(p, requires_grad=False))
        curved = [(slope, direction) for slope, direction in slopes if slope.requires_grad]
        outputs, weights = [slope for slope, _ in curved], [direction for _, direction in curved]
        found = grad(outputs, leaves, weights, allow_unused=True) if curved else [None] * len(leaves)
        return joined(_or_zeros(found, leaves))

    def _hess(self, fn: Callable[..., Any], args: tuple[Any, ...], x: Any) -> Tensor:
        def of_vector(x: Tensor) -> Tensor:
            return self._loss(
                fn, args, [piece.astype(y.dtype) for piece, y in zip(pieces(x, self._arrays), self._arrays)]
            )

        return hessian(of_vector)(Tensor(x))


def minimize(fn: Callable[..., Any], params: Any, args: Any = (), method: Any = None, **options: Any) -> Any:
    """`scipy.optimize.minimize` of `fn(params, *args)`, with the derivatives that `method` uses.

    The result's `x` is nested like `params`. Bounds, constraints and callbacks see the flat vector.
    """
    import scipy.optimize  # at the top of the file, this would double the time of `import stagejit`

    if passed := sorted({"jac", "hess", "hessp"}.intersection(options)):
        raise TypeError(f"minimize supplies the derivatives itself, so it takes no {passed[0]}; see Objective")
    objective, name = Objective(fn, params, args), method.lower() if isinstance(method, str) else None
    values: set[float] = set()

    def fun(x: Any) -> float:
        values.add(value := objective.fun(x))
        return value

    given: dict[str, Any] = {"fun": fun} if name in _WITHOUT_GRADIENT else {"fun": objective.fun_and_jac, "jac": True}
    if name in _WITH_HESSP:
        given["hessp"] = objective.hessp
    if name in _WITH_HESS:
        given["hess"] = objective.hess
    result = scipy.optimize.minimize(x0=objective.x0, method=method, **given, **options)
    if len(values) == 1:
        objective.jac(result.x)  # this raises if SciPy stopped at once because the objective ignores params
    result.x = objective.unflatten(result.x)
    return result
