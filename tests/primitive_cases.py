"""The examples in each primitive's record, as test cases and operands."""

import numpy as np
import pytest

from stagejit.eager.tape import record
from stagejit.eager.tensor import operand, wrap
from stagejit.ir.graph import Value
from stagejit.ir.primitive import PRIMITIVES, Family
from stagejit.ir.types import DTYPES, Type

DECLARED = [x for x in PRIMITIVES.values() if x.family not in (Family.CALL, Family.CONTROL)]
CASES = {f"{x.name}-{i}": (x, example) for x in DECLARED for i, example in enumerate(x.examples)}
SPECIAL = np.array([0.0, -0.0, 1.0, -1.0, 0.5, -2.5, 3.0, 1e-30, -1e30, np.inf, -np.inf, np.nan])


def cases(keep=lambda primitive, example: True):
    kept = [pytest.param(*case, id=name) for name, case in CASES.items() if keep(*case)]
    return pytest.mark.parametrize(("primitive", "example"), kept)


def has_floats(example):
    return any(isinstance(x, tuple) or x.dtype.kind == "f" for x in example.operands)


def differentiable(primitive, example):
    return primitive.derivative is not None and has_floats(example)


def operands_of(example, dtype):
    """The example's operands, with every float array in `dtype`, whether it is given as a shape or written out."""
    rng = np.random.default_rng(0)
    arrays = [rng.uniform(example.low, example.high, x) if isinstance(x, tuple) else x for x in example.operands]
    return [x.astype(dtype) if x.dtype.kind == "f" else x for x in arrays]


def joined(results):
    """A primitive's several results in one array, so that the same tests serve for any number of them."""
    return results[0] if len(results) == 1 else np.concatenate([x.ravel() for x in results])


def applying(primitive, example):
    def apply(*tensors):
        return joined(list(map(wrap, primitive.results(record(primitive, *map(operand, tensors), **example.attrs)))))

    return apply


def evaluated_results(primitive, example, arrays):
    with np.errstate(all="ignore"):
        return list(map(np.asarray, primitive.results(primitive.evaluate(*arrays, **example.attrs))))


def inferred_types(primitive, example, arrays):
    return list(primitive.results(primitive.infer(*[Value(Type(x.dtype, x.shape)) for x in arrays], **example.attrs)))


def evaluated(primitive, example, arrays):
    return joined(evaluated_results(primitive, example, arrays))


def integer_operands(primitive, example, dtype):
    """Extreme and small integers in place of the example's data, or None if the primitive can't take them."""
    rng = np.random.default_rng(1)
    limits = [0, 1] if dtype.kind == "b" else [np.iinfo(dtype).min, np.iinfo(dtype).max]
    pool = np.concatenate([np.array(limits, dtype), np.arange(-3, 4).astype(dtype)])
    arrays = []
    for x in example.operands:
        is_data = isinstance(x, tuple) or (primitive.family is Family.ELEMENTWISE and x.dtype.kind != "b")
        arrays.append(rng.choice(pool, x if isinstance(x, tuple) else x.shape) if is_data else x)
    for attempt in (arrays, [*arrays[:-1], np.maximum(arrays[-1], dtype.type(0))]):  # exponents can't be negative
        try:
            inferred = inferred_types(primitive, example, attempt)[0]
            return attempt if evaluated_results(primitive, example, attempt)[0].dtype == inferred.dtype else None
        except (TypeError, ValueError):
            continue
    return None


def integer_lists(primitive, example):
    dtypes = sorted((x for x in DTYPES if x.kind != "f"), key=str)
    return [arrays for dtype in dtypes if (arrays := integer_operands(primitive, example, dtype))]
