"""`sj.interop.from_jax`: a JAX function as a node of the tape, whose backward is another such node."""

from collections.abc import Callable, Sequence
from functools import cache, wraps
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import io_callback
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun

from stagejit.backends.jax.precision import as_jax, narrowed
from stagejit.devices import HOST, common_device, device_of, library_of, moved
from stagejit.eager.context import GradMode
from stagejit.eager.handle import read, read_in_mode
from stagejit.eager.interception import innermost, is_intercepted
from stagejit.eager.opaque import trace_opaque
from stagejit.eager.tape import TapeNode, Terms, Var, freed_error, new_var, record
from stagejit.eager.tensor import Tensor, wrap
from stagejit.errors import UnsupportedError
from stagejit.ir.primitive import Apply
from stagejit.ir.types import supported

Flat = Callable[..., Sequence[Any]]  # from JAX's arrays to JAX's arrays


def _for_jax(data: Any) -> Any:
    return as_jax(data if device_of(data) == "jax" else moved(data, HOST))


def _sharded_like(cotangent: Any, output: Any) -> Any:
    """On `Explicit` mesh axes the sharding is part of a type."""
    own, wanted = jax.typeof(cotangent).sharding, jax.typeof(output).sharding
    if not wanted.mesh.explicit_axes or own == wanted:
        return cotangent
    return jax.sharding.reshard(cotangent, wanted if isinstance(output, jax.core.Tracer) else output.sharding)


@cache
def _input_output_effects() -> frozenset[Any]:
    """JAX has no public name for them."""
    traced = jax.make_jaxpr(lambda: [io_callback(print, None, ordered=ordered) for ordered in (False, True)])()
    return frozenset(traced.effects)


def _not_again(*_arrays: Any) -> Sequence[Any]:
    raise UnsupportedError(
        "from_jax can't differentiate a function that calls io_callback, as one from to_jax does if it captures data, "
        "since the backward pass would call it again; pass the data as arguments"
    )


class _JaxNode(TapeNode):
    def __init__(self, function: Flat, operands: Sequence[Var]) -> None:
        super().__init__([x.edge for x in operands])
        self.function = function
        self.operands: Sequence[Var] | None = operands

    def backward(self, ap: Apply, terms: Terms, needed: tuple[bool, ...], taps: tuple[int, ...]) -> Sequence[Any]:
        if self.operands is None:
            raise freed_error()
        function, count = self.function, len(needed)
        seeded, wanted = sorted(terms), [at for at, flag in enumerate(needed) if flag]

        def pull_back(*arrays: Any) -> Sequence[Any]:
            def seeded_outputs(*varied: Any) -> list[Any]:
                """Leaving the others out keeps their cotangents absent, where zeros could make a NaN."""
                outputs = function(*(dict(enumerate(arrays[:count])) | dict(zip(wanted, varied))).values())
                return [outputs[at] for at in seeded]

            outputs, backward = jax.vjp(seeded_outputs, *(arrays[at] for at in wanted))
            return backward(list(map(_sharded_like, arrays[count:], outputs)))

        def apply(*tensors: Tensor) -> tuple[Tensor, ...]:
            return tuple(map(wrap, _recorded(pull_back, list(map(read_in_mode, tensors)))))

        cotangents = [terms[at][0] if ap is record else new_var((terms[at][0], None)) for at in seeded]
        with GradMode(ap is record):
            made = _call("from_jax.backward", apply, list(map(wrap, [*self.operands, *cotangents])))
        gradients = [read(x) if ap is record else read(x).data for x in made]
        return list(map(dict(zip(wanted, gradients)).get, range(count)))

    def release(self, terms: Terms) -> None:
        self.operands = None


def _call(name: str, apply: Callable[..., Any], args: Sequence[Any]) -> Any:
    """A trace or a `vmap` has no values yet, and calls `apply` when it does."""
    return trace_opaque(innermost(), name, apply, args) if is_intercepted() else apply(*args)


def _recorded(function: Flat, operands: Sequence[Var], repeatable: bool = True) -> list[Var]:
    """The results are put where the operands are."""
    device = common_device([x.data for x in operands])
    outputs = [moved(jnp.asarray(x), device) for x in function(*[_for_jax(x.data) for x in operands])]
    node = _JaxNode(function if repeatable else _not_again, operands) if any(x.edge for x in operands) else None
    return [
        new_var((x, (node, at) if supported(x.dtype).kind == "f" and node else None)) for at, x in enumerate(outputs)
    ]


def _as_argument(leaf: Any) -> Any:
    """A NumPy scalar stays a number, since it may be a size."""
    if isinstance(leaf, np.number):
        narrowed(leaf)
    return Tensor(leaf) if isinstance(leaf, np.ndarray) or library_of(leaf) else leaf


def imported(fn: Callable[..., Any]) -> Callable[..., Any]:
    def apply(tree: Any, *leaves: Any) -> tuple[Any, ...]:
        """The results' nesting, and then the results."""
        operands = {at: read_in_mode(x) for at, x in enumerate(leaves) if isinstance(x, Tensor)}

        def of_arrays(*arrays: Any) -> Any:
            args, kwargs = jax.tree.unflatten(tree, (dict(enumerate(leaves)) | dict(zip(operands, arrays))).values())
            return fn(*args, **kwargs)

        # A backward pass runs this record again, so it sees what `fn` captures as that is now.
        traced, types = jax.make_jaxpr(of_arrays, return_shape=True)(*(_for_jax(x.data) for x in operands.values()))
        constants = [x if isinstance(x, jax.Array) else jnp.array(x) for x in traced.consts]
        function = jaxpr_as_fun(ClosedJaxpr(traced.jaxpr, constants))
        outputs = _recorded(function, list(operands.values()), _input_output_effects().isdisjoint(traced.effects))
        return jax.tree.structure(types), *map(wrap, outputs)

    @wraps(fn, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        leaves, tree = jax.tree.flatten((args, kwargs))
        leaves = list(map(_as_argument, leaves))
        nesting, *results = _call(getattr(fn, "__name__", "from_jax"), apply, [tree, *leaves])
        return jax.tree.unflatten(nesting, results)

    del call.__wrapped__  # `fn` runs on every call, so a compiled caller has nothing of it to guard
    return call
