"""Generates programs of nested loops and branches, which run on stagejit, on JAX, or as Python's own control flow."""

from collections.abc import Callable
from random import Random
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

import stagejit as sj


def _python_scan(f, carry, xs=None, length=None, reverse=False, **_options):
    count, ys = length or len(xs), {}
    for index in range(count)[:: -1 if reverse else 1]:
        carry, ys[index] = f(carry, None if xs is None else xs[index])
    return carry, np.stack([ys[index] for index in range(count)])


def _python_while(cond_fun, body_fun, value, **_options):
    while cond_fun(value):
        value = body_fun(value)
    return value


def _python_fori(lower, upper, body_fun, value, **_options):
    for index in range(int(lower), int(upper)):
        value = body_fun(sj.tensor(index), value)
    return value


def library(module: Any, control: Any, grad: Any, takes_checkpoint: bool = False) -> SimpleNamespace:
    names = ("scan", "while_loop", "fori_loop", "cond", "checkpoint")
    chunks = {"checkpoint": True} if takes_checkpoint else {}
    return SimpleNamespace(np=module, grad=grad, chunks=chunks, **{name: getattr(control, name) for name in names})


_PYTHON = SimpleNamespace(
    scan=_python_scan,
    while_loop=_python_while,
    fori_loop=_python_fori,
    cond=lambda pred, if_true, if_false, *operands: (if_true if pred else if_false)(*operands),
    checkpoint=lambda f: f,
)
UNROLLED, ROLLED = library(np, _PYTHON, sj.func.grad), library(np, sj.func, sj.func.grad, takes_checkpoint=True)

# From the library, the weights and a state to the next state. A state is two arrays of rows, and a scalar.
Block = Callable[[Any, Any, Any], Any]

# Each keeps the state bounded, so that rounding errors don't grow.
_ROW_STEPS: list[Block] = [
    lambda lib, w, s: (lib.np.tanh(s[0] @ w[0] + w[1]), s[1], s[2]),
    lambda lib, w, s: (s[1], lib.np.sin(s[0] + s[1] @ w[0].T), s[2]),
    lambda lib, w, s: (s[0] * lib.np.cos(s[2]), 0.5 * (s[1] + s[0] * lib.np.tanh(w[1] * w[1])), s[2]),
    lambda lib, w, s: (lib.np.where(s[0] > 0.1, lib.np.sin(s[1]), 0.5 * s[0]), s[1], s[2]),
    lambda lib, w, s: (s[0], s[1], s[2] + 0.1),
    lambda lib, w, s: (s[0] - 0.2 * lib.grad(lambda x: lib.np.sin(x @ w[0]).sum())(s[0]), lib.np.tanh(s[1]), s[2]),
    lambda lib, w, s: (lib.np.concatenate([s[0][:, 1:], s[1][:, :1]], 1), s[1] / (1 + s[0] ** 2), s[2]),
    lambda lib, w, s: (lib.np.tanh(s[0] + s[1].mean(1, keepdims=True)), s[1], s[2]),
]
_MIXING_STEPS: list[Block] = [
    lambda lib, w, s: (s[0], s[1], lib.np.sin(s[2] + (s[0] * s[1]).mean())),
    lambda lib, w, s: (lib.np.tanh(s[0] - s[0].mean(0)), s[1][::-1], s[2]),
    lambda lib, w, s: (s[0], s[1] * lib.np.cos(w[1][(s[2] > 0.3) * 1]), s[2]),
]


def _in_turn(blocks: list[Block]) -> Block:
    def run(lib, w, state):
        for block in blocks:
            state = block(lib, w, state)
        return state

    return run


def _scan(random: Random, body: Block) -> Block:
    length, reverse, has_rows, chunks = random.randint(2, 5), *(random.random() < x for x in (0.3, 0.6, 0.2))

    def run(lib, w, state):
        def step(state, row):
            state = body(lib, w, state if row is None else (lib.np.sin(state[0] + row), *state[1:]))
            return state, state[1] * state[2]

        rows = lib.np.stack([state[1] * (1 + at) for at in range(length)]) if has_rows else None
        (a, b, t), ys = lib.scan(step, state, rows, length, reverse, **(lib.chunks if chunks else {}))
        return a, lib.np.tanh(b + (ys * np.arange(length)[:, None, None]).mean(0)), t

    return run


def _while(random: Random, body: Block) -> Block:
    chunks = random.random() < 0.2

    def run(lib, w, state):
        def step(carry):
            return carry[0] + 0.6 + 0.3 * lib.np.tanh(carry[1][0][0, 0]), body(lib, w, carry[1])

        first = 2 * state[1][0, 0], state
        total, (a, b, t) = lib.while_loop(lambda carry: carry[0] < 1, step, first, **(lib.chunks if chunks else {}))
        return a, b, t + 0.1 * lib.np.sin(total)

    return run


def _fori(random: Random, body: Block) -> Block:
    depends_on_data = random.random() < 0.5

    def run(lib, w, state):
        upper = 1 + (state[0][0, :3] > 0).sum() if depends_on_data else 4
        return lib.fori_loop(1, upper, lambda i, s: body(lib, w, (s[0] * lib.np.cos(w[1][i]), *s[1:])), state)

    return run


def _cond(random: Random, body: Block) -> Block:
    other = random.choice([*_ROW_STEPS, lambda lib, w, state: state])
    return lambda lib, w, s: lib.cond(s[0][0, 1] > 0, lambda s: body(lib, w, s), lambda s: other(lib, w, s), s)


def _checkpoint(_random: Random, body: Block) -> Block:
    return lambda lib, w, state: lib.checkpoint(lambda s: body(lib, w, s))(state)


def _body(random: Random, depth: int, steps: list[Block]) -> Block:
    blocks = random.choices(steps, k=random.randint(1, 3))
    if depth:
        construct = random.choice([_scan, _scan, _while, _fori, _cond, _checkpoint])
        blocks.insert(random.randint(0, len(blocks)), construct(random, _body(random, depth - 1, steps)))
    return _in_turn(blocks)


class LoopProgram(NamedTuple):
    block: Block
    rows: int
    width: int

    def arrays(self, draw: int = 0) -> list[np.ndarray]:
        rng, state = np.random.default_rng(draw), (self.rows, self.width)
        return [0.6 * rng.normal(size=shape) for shape in (state, state, (self.width, self.width), (self.width,))]

    def loss(self, lib: Any, a: Any, b: Any, matrix: Any, bias: Any) -> Any:
        last = self.block(lib, (matrix, bias), (a, b, lib.np.array(0.25)))
        unused = sum(lib.np.sin(x).mean() for x in (a, b, matrix, bias))  # so that every gradient exists
        return lib.np.sin(last[0] + 2 * last[1]).mean() + last[2] ** 2 + unused


def nested_loops(random: Random) -> LoopProgram:
    block = _body(random, random.randint(1, 2), [*_ROW_STEPS, *_MIXING_STEPS])
    return LoopProgram(block, random.randint(1, 5), random.randint(4, 6))


def loop_over_rows(random: Random) -> LoopProgram:
    """One loop over a batch that threads can share. Its rows are mostly independent."""
    steps = _ROW_STEPS if random.random() < 0.7 else [*_ROW_STEPS, *_MIXING_STEPS]
    block = random.choice([_scan, _scan, _fori])(random, _body(random, 0, steps))
    return LoopProgram(block, random.randint(20, 150), random.choice([4, 7, 16, 33]))
