"""cloudpickle stores the bytecode of a function from `to_jax`, so what release 0.1.0's code names must stay."""

import pickle
from pkgutil import resolve_name

import numpy as np
import pytest

jax = pytest.importorskip("jax")


def release(name):
    return resolve_name(f"stagejit.{name}")


def test_the_steps_of_the_releases_exported_function_still_work():
    slots = pickle.loads(b"cstagejit.interop.jax_export\n_Slots\n)R.")
    static = release("closure.signature:Static")(release("closure.signature:static_key")(3), 3)

    def call(x):
        leaves, tree = jax.tree.flatten(((x, 3), {}))
        x, _ = release("interop.jax_export:_as_arrays")(leaves)
        signature = [release("ir.types:Type")(x.dtype, x.shape), static]
        slot = slots.get(jax.config.jax_enable_x64, tree, *signature)
        with release("eager.context:tracing")(None), release("eager.context:GradMode")(True):
            slot["trace"] = release("interop.jax_export:_Trace")(lambda x, k: k * np.sin(x), tree, signature)
        match = slot.get("trace").match()
        assert not isinstance(match, release("closure.guards:Miss"))
        return slot["trace"]([x], match)

    assert jax.grad(call)(0.0) == 3
