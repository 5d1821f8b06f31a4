"""One JAX primitive that runs any of our graphs. It is how `to_jax` keeps our derivative rules under JAX's transforms.

Each derivative is the same primitive again, on a graph that we derive, so transforms nest to any depth. JAX builds
reverse mode from forward mode: it applies the JVP rule, and then transposes the linear part. Our JVP rule therefore
binds a `_Tangents`, whose transpose is our own backward pass.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from stagejit.backends.jax.executable import rerun_in_numpy
from stagejit.backends.jax.precision import check_x64, narrowed
from stagejit.backends.jax.render import render
from stagejit.closure.compiled_stage import CompiledStage, CompiledVariant
from stagejit.closure.pull_back import pull_back
from stagejit.errors import UnsupportedError
from stagejit.fuse.lowering import lower
from stagejit.fuse.scans import prune_scans
from stagejit.ir.graph import Graph, GraphBuilder, Value, nested_nodes
from stagejit.ir.primitive import Family
from stagejit.ir.types import FLOAT64, Type
from stagejit.ops.arithmetic import copy
from stagejit.ops.shaping import filled
from stagejit.stages.activity import downstream
from stagejit.stages.loops.counted_call import counted_call
from stagejit.stages.passes import remove_dead_code
from stagejit.stages.stage import Options, Stage
from stagejit.stages.tangent import NoForwardRuleError, check_custom_backwards

Positions = tuple[int, ...]
# For each enclosing `jax.vmap`, outermost first, which inputs it maps. Their batch axes come first, in that order.
Batches = tuple[tuple[bool, ...], ...]


class DifferentiableGraph:
    """A graph that the primitive can run, with a cache of the graphs that are derived from it.

    Nothing is saved between them. A derived graph takes the original inputs, and recomputes what it needs of the
    original; under `jax.jit`, XLA merges the repeated work. `types` are those of the outputs as JAX sees them, which
    without x64 mode are at most 32 bits wide.
    """

    def __init__(self, types: Sequence[Type], make_graph: Callable[[], Graph]) -> None:
        self.types, self._make_graph = types, make_graph
        self.pull_back, self.push_forward = cache(self._pull_back), cache(partial(_Tangents, self))
        self.jitted = cache(lambda batches: jax.jit(partial(self.call, batches)))

    @staticmethod
    def of(graph: Graph) -> DifferentiableGraph:
        pruned = remove_dead_code(graph)
        check_x64(any(x.dtype == FLOAT64 for x in graph.outputs))
        return DifferentiableGraph(
            [Type(jax.dtypes.canonicalize_dtype(x.dtype), x.shape) for x in graph.outputs], lambda: pruned
        )

    @cached_property
    def graph(self) -> Graph:
        return self._make_graph()

    def __repr__(self) -> str:
        return f"<graph {id(self):x}>"

    @cached_property
    def lowered(self) -> Graph:
        graph = lower(self.graph, optimize=True)
        for node in nested_nodes(graph.nodes):
            if node.primitive is counted_call:
                raise UnsupportedError(
                    "to_jax can't hand JAX the derivative of a while_loop, whose storage grows; use scan or fori_loop"
                )
            if node.primitive.runs_in_python:
                raise UnsupportedError(
                    f"to_jax can't hand JAX {node.attrs.get('callback', node.primitive)}, which runs as Python"
                )
        return graph

    @cached_property
    def _compiled(self) -> CompiledStage:
        builder = GraphBuilder()
        inputs = [builder.input(x.type) for x in self.graph.inputs]
        # JAX gives each output its own cotangent, so each must be a distinct value, even if it repeats another.
        graph = builder.finish([builder(copy, x) for x in builder.inline(self.graph, inputs)])
        return CompiledStage(Stage(graph, [x.dtype.kind == "f" for x in inputs], Options()))

    def _pull_back(self, seeded: Positions, needed: Positions) -> tuple[DifferentiableGraph, Positions]:
        """The backward pass as a graph, and the positions of the inputs whose gradients it returns.

        It takes this graph's inputs, and then the cotangents of the `seeded` outputs. Of the gradients by the
        `needed` inputs, it returns those that aren't absent.
        """
        stage, builder = self._compiled.stage, GraphBuilder()
        inputs = [builder.input(x.type) for x in stage.graph.inputs]
        terms = {stage.results[at] - len(inputs): [builder.input(self.types[at])] for at in seeded}
        saved = self._compiled.pick_saved([*inputs, *builder.inline(stage.graph, inputs)])
        wanted = tuple(at in needed for at in range(len(inputs)))

        def run(variant: CompiledVariant, operands: Sequence[Value]) -> Sequence[Value]:
            return builder.inline(variant.compiled.stage.graph, operands)

        # JAX may differentiate the result by any cotangent, so the pass counts as recorded.
        found = pull_back(self._compiled, saved, terms, wanted, (), run, requires_grad=lambda _: True)
        gradients = {at: x for at, x in enumerate(found) if x is not None}
        return DifferentiableGraph.of(builder.finish(list(gradients.values()))), tuple(gradients)

    def _widened(self, arrays: Sequence[Any]) -> list[Any]:
        """The arrays in the graph's own dtypes, which JAX may have narrowed to 32 bits."""
        return [x.astype(value.dtype) for x, value in zip(arrays, self.graph.inputs)]

    def _render(self, *arrays: Any) -> tuple[list[Any], Any]:
        """Runs the graph as JAX operations. Narrowing an output fails the call if it changes a value."""
        exact, succeeded = render(self.lowered, self._widened(arrays))
        outputs = [x.astype(type.dtype) for x, type in zip(exact, self.types)]
        for x, output in zip(exact, outputs):
            if x.dtype != output.dtype:
                succeeded = (x == output).all() & (succeeded is None or succeeded)
        return outputs, succeeded

    def call(self, batches: Batches, *arrays: Any) -> tuple[list[Any], Any]:
        """The outputs, and a flag for each call in the batch that says if it succeeded, or None if none can fail."""
        function: Callable[..., Any] = self._render
        for batched in reversed(batches):
            function = jax.vmap(function, [0 if flag else None for flag in batched])
        with jax.enable_x64(True):
            return function(*arrays)

    def check(self, batches: Batches, succeeded: Any, *arrays: Any) -> np.bool_:
        """Raises the error of the first call in the batch that failed, by running that call again in NumPy."""
        for place in np.argwhere(~np.asarray(succeeded)):
            indices = [tuple(i for i, batched in zip(place, batches) if batched[at]) for at in range(len(arrays))]
            given = self._widened([np.asarray(x)[(*index, ...)] for x, index in zip(arrays, indices)])
            for result, type in zip(rerun_in_numpy(self.lowered, given), self.types):
                with jax.enable_x64(result.dtype == type.dtype):
                    narrowed(result)
        return np.True_


class _Tangents(DifferentiableGraph):
    """The forward derivative of `primal`.

    It takes the primal's inputs, and then the tangents of the `perturbed` ones. It returns the tangents of the
    `affected` outputs, which are those that depend on a perturbed input. Reverse mode only transposes it and never runs
    it, so its graph is not derived until it is needed.
    """

    def __init__(self, primal: DifferentiableGraph, perturbed: Positions) -> None:
        self.primal, self.perturbed = primal, perturbed
        reached = downstream(primal.graph, [primal.graph.inputs[at] for at in perturbed])
        self.affected = tuple(at for at, x in enumerate(primal.graph.outputs) if x in reached)
        super().__init__([primal.types[at] for at in self.affected], self._derive)

    def _derive(self) -> Graph:
        """Derives the forward derivative from our reverse rules, by differentiating the backward pass.

        The backward pass is linear in its cotangents, so its own backward pass by them is the forward derivative,
        whatever their values are. We give it zeros.
        """
        count, builder = len(self.primal.graph.inputs), GraphBuilder()
        inputs = [builder.input(x.type) for x in self.primal.graph.inputs]
        tangents = {at: builder.input(inputs[at].type) for at in self.perturbed}
        backward, by = self.primal.pull_back(self.affected, self.perturbed)
        cotangents = range(count, count + len(self.affected))
        forward, given = backward.pull_back(tuple(range(len(by))), tuple(cotangents))
        # A user's backward need not be linear. It isn't if the result still reads the cotangents, or if they pass
        # through an operation that has no derivative.
        used = {x for node in prune_scans(forward.graph).nodes for x in node.operands}
        carried = downstream(backward.graph, backward.graph.inputs[count:])
        cut = {x for node in backward.graph.nodes if node.primitive.derivative is None for x in node.operands}
        is_linear = used.isdisjoint(forward.graph.inputs[count : cotangents.stop]) and cut.isdisjoint(carried)
        try:
            for loop in (node for node in self.primal.graph.nodes if node.family is Family.CONTROL):
                check_custom_backwards(loop.attrs["body"])
        except NoForwardRuleError:
            is_linear = False
        if not is_linear:
            raise UnsupportedError("forward mode needs each Function's backward to be linear in its cotangents")
        zeros = [filled(builder, 0, type) for type in self.types]
        found = dict(zip(given, builder.inline(forward.graph, [*inputs, *zeros, *(tangents[at] for at in by)])))
        return remove_dead_code(builder.finish([found.get(at, zero) for at, zero in zip(cotangents, zeros)]))


_PRIMITIVE = Primitive("stagejit")
_PRIMITIVE.multiple_results = True


def bind(function: DifferentiableGraph, arrays: Sequence[Any], batches: Batches = ()) -> Sequence[Any]:
    return _PRIMITIVE.bind(*arrays, function=function, batches=batches) if function.types else []


@_PRIMITIVE.def_impl
def _run(*arrays: Any, function: DifferentiableGraph, batches: Batches) -> list[Any]:
    outputs, succeeded = function.jitted(batches)(*arrays)
    if succeeded is not None:
        function.check(batches, succeeded, *arrays)
    return outputs


def _run_staged(*arrays: Any, function: DifferentiableGraph, batches: Batches) -> list[Any]:
    """The primitive under `jax.jit`. Only a call that fails calls back to Python, to raise the error.

    The outputs are made to depend on that callback, since XLA would otherwise remove it as dead code.
    """
    outputs, succeeded = function.call(batches, *arrays)
    if succeeded is None:
        return outputs
    check = partial(jax.pure_callback, partial(function.check, batches), jax.ShapeDtypeStruct((), bool))
    passed = lax.cond(succeeded.all(), lambda: np.True_, lambda: check(succeeded, *arrays))
    return [jnp.where(passed, x, jnp.zeros_like(x)) for x in outputs]


@_PRIMITIVE.def_abstract_eval
def _types(*arrays: Any, function: DifferentiableGraph, batches: Batches) -> list[Any]:
    sizes = [
        arrays[at].shape[sum(outer[at] for outer in batches[:level])]
        for level, at in enumerate(batched.index(True) for batched in batches)
    ]
    return [jax.core.ShapedArray((*sizes, *type.shape), type.dtype) for type in function.types]


def _with_more(batches: Batches, like: Sequence[int | None]) -> Batches:
    """`batches`, extended by one more input for each item of `like`.

    The new input is mapped like the input at that position. For None it is mapped at every level, as outputs are.
    """
    return tuple((*batched, *(at is None or batched[at] for at in like)) for batched in batches)


def _jvp(
    primals: Sequence[Any], tangents: Sequence[Any], function: DifferentiableGraph, batches: Batches
) -> tuple[Any, Any]:
    outputs = bind(function, primals, batches)
    floats = [at for at, x in enumerate(function.graph.inputs) if x.dtype.kind == "f"]
    perturbed = tuple(at for at in floats if type(tangents[at]) is not ad.Zero)
    linear = function.push_forward(perturbed)
    made = bind(linear, [*primals, *(tangents[at] for at in perturbed)], _with_more(batches, perturbed))
    found = dict(zip(linear.affected, made))
    return outputs, [found.get(at, ad.Zero(jax.typeof(x).to_tangent_aval())) for at, x in enumerate(outputs)]


def _transpose(cotangents: Sequence[Any], *arrays: Any, function: DifferentiableGraph, batches: Batches) -> list[Any]:
    """Transposes a `_Tangents` by its tangents, which is the backward pass of its primal."""
    count = len(function.primal.graph.inputs) if isinstance(function, _Tangents) else len(arrays)
    if not isinstance(function, _Tangents) or any(map(ad.is_undefined_primal, arrays[:count])):
        raise UnsupportedError("a function from to_jax can't be transposed; use jax.vjp")
    seeds = {at: x for at, x in zip(function.affected, cotangents) if type(x) is not ad.Zero}
    places = {at: place for place, at in enumerate(function.perturbed, count) if ad.is_undefined_primal(arrays[place])}
    backward, by = function.primal.pull_back(tuple(seeds), tuple(places))
    seeded = _with_more(tuple(batched[:count] for batched in batches), [None] * len(seeds))
    gradients: list[Any] = [None] * len(arrays)
    for at, gradient in zip(by, bind(backward, [*arrays[:count], *seeds.values()], seeded)):
        # An input that a `vmap` doesn't map is shared by the whole batch, so its gradient is summed over that axis.
        shared = [level for level, batched in enumerate(batches) if not batched[places[at]]]
        gradients[places[at]] = gradient.sum(shared) if shared else gradient
    return gradients


def _batch(
    arrays: Sequence[Any], axes: Sequence[int | None], function: DifferentiableGraph, batches: Batches
) -> tuple[Any, Any]:
    moved = [x if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in zip(arrays, axes)]
    return bind(function, moved, (tuple(axis is not None for axis in axes), *batches)), [0] * len(function.types)


mlir.register_lowering(_PRIMITIVE, mlir.lower_fun(_run_staged))
ad.primitive_jvps[_PRIMITIVE] = _jvp
ad.primitive_transposes[_PRIMITIVE] = _transpose
batching.primitive_batchers[_PRIMITIVE] = _batch
