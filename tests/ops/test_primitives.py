"""Tests generated from each primitive's record, so that declaring an operation is enough to test it."""

import numpy as np
import pytest
from harness import (
    all_modes,
    as_tensors,
    assert_gradients_match_differences,
    assert_same,
    assert_towers_close,
    backends,
    gradient_tower,
    on_hits,
)
from primitive_cases import (
    DECLARED,
    SPECIAL,
    applying,
    cases,
    differentiable,
    evaluated,
    evaluated_results,
    has_floats,
    inferred_types,
    integer_lists,
    operands_of,
)

import stagejit as sj
from stagejit.ir.primitive import Family


def check_values(primitive, example, backend, operand_lists):
    """All the lists go through one compiled call, which shares the cost of loading its code."""
    fn = applying(primitive, example)
    results = on_hits(lambda lists: [fn(*each) for each in lists], backend)(operand_lists)
    expected = [evaluated(primitive, example, each) for each in operand_lists]
    assert_same(results, expected)
    return results, expected


def test_every_primitive_has_an_example():
    assert len(DECLARED) > 40
    assert [x.name for x in DECLARED if not x.examples] == []


@cases()
def test_inferred_type_is_that_of_the_value(primitive, example):
    for dtype in (np.float32, np.float64):
        arrays = operands_of(example, dtype)
        results = evaluated_results(primitive, example, arrays)
        assert inferred_types(primitive, example, arrays) == [(x.dtype, x.shape) for x in results]


@backends
@cases()
def test_float_values_match_numpy(primitive, example, backend):
    check_values(primitive, example, backend, [operands_of(example, dtype) for dtype in (np.float32, np.float64)])


@backends
@cases(integer_lists)
def test_integer_and_boolean_values_match_numpy(primitive, example, backend):
    check_values(primitive, example, backend, integer_lists(primitive, example))


@cases(lambda primitive, x: primitive.family is Family.ELEMENTWISE and all(type(each) is tuple for each in x.operands))
def test_native_code_matches_numpy_on_special_values(primitive, example):
    grids = [x.ravel() for x in np.meshgrid(*[SPECIAL] * len(example.operands))]
    lists = [[x.astype(dtype) for x in grids] for dtype in (np.float32, np.float64)]
    for result, expected in zip(*check_values(primitive, example, "cpu", lists)):
        if primitive.evaluate not in (np.maximum, np.minimum):  # NumPy leaves their zeros' sign open
            zeros = expected == 0
            assert_same(np.signbit(result.numpy()[zeros]), np.signbit(expected[zeros]))


# A resolvent's rule holds only for operands that come from one decomposition, so it is tested through that.
@cases(lambda primitive, example: differentiable(primitive, example) and not primitive.name.endswith("resolvent"))
def test_rule_matches_finite_differences_to_third_order(primitive, example):
    # At an exact zero in a matrix, LAPACK may flip the sign of an eigenvector, so such elements are moved a little.
    arrays = [np.where(x == 0, 0.01, x) if x.dtype.kind == "f" else x for x in operands_of(example, np.float64)]
    assert_gradients_match_differences(applying(primitive, example), arrays)


@all_modes
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-11), (np.float32, 2e-4)])
@cases(differentiable)
def test_gradients_match_the_float64_tape_to_third_order(primitive, example, dtype, tolerance, jit):
    fn, arrays = applying(primitive, example), operands_of(example, dtype)
    exact = [x.astype(np.float64) if x.dtype.kind == "f" else x for x in arrays]
    tower = gradient_tower(jit(fn), as_tensors(arrays), 3)
    assert_towers_close(tower, gradient_tower(fn, as_tensors(exact), 3), tolerance)
    assert {x.dtype for _, gradients in tower for x in gradients} == {np.dtype(dtype)}


@all_modes
@cases(lambda primitive, example: primitive.derivative is None and has_floats(example))
def test_a_primitive_without_a_rule_makes_no_edge(primitive, example, jit):
    result = jit(applying(primitive, example))(*as_tensors(operands_of(example, np.float64)))
    assert isinstance(result, sj.Tensor) and not result.requires_grad
