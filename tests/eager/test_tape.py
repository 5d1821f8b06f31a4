"""The eager tape, against the behaviour that PyTorch documents for its own."""

import copy
import pickle

import numpy as np
import pytest
from harness import assert_close, assert_same, derivatives, leaf

import stagejit as sj


def test_a_tensor_copies_its_data_and_lends_it_read_only():
    data = np.ones(2)
    x = sj.tensor(data)
    data[0] = 5
    assert x.tolist() == [1, 1]
    with pytest.raises(ValueError, match="read-only"):
        x.numpy()[0] = 5
    assert not np.asarray(x).flags.writeable


def test_tensors_hash_by_identity():
    a, b = sj.tensor([1.0, 2.0]), sj.tensor([1.0, 2.0])
    assert {a: "a", b: "b"}[b] == "b"


def test_only_floats_can_require_grad():
    with pytest.raises(RuntimeError, match="floating"):
        sj.tensor([1], requires_grad=True)
    x = leaf([1.5])
    assert not (x > 0).requires_grad and not x.astype(int).requires_grad


def test_backward_accumulates_into_leaves_only():
    x = leaf(3.0)
    assert x.grad is None
    for _ in range(2):
        inner = x * x
        (inner * 2).backward()
    assert (x.grad.item(), x.grad.requires_grad, inner.grad, x.is_leaf, inner.is_leaf) == (24, False, None, True, False)
    x.grad = None
    (x * 5).backward()
    x.grad[...] += 1
    assert x.grad.item() == 6


def test_two_leaves_do_not_share_a_grad():
    a, b = leaf([1.0]), leaf([1.0])
    (a + b).sum().backward()
    a.grad *= 5
    assert (a.grad.item(), b.grad.item()) == (5, 1)


def test_grad_returns_a_tuple_and_leaves_grad_alone():
    x = leaf(3.0)
    inner = x * x
    found = sj.grad(inner * inner, [inner, x, x])
    assert type(found) is tuple and [g.item() for g in found] == [18, 108, 108]
    assert x.grad is None and not found[0].requires_grad


def test_a_gradient_has_its_inputs_dtype_and_shape():
    x = leaf([[1.0], [2.0]], np.float32)
    assert_same(sj.grad((x * np.ones((3, 2, 4))).sum(), x)[0], np.float32([[12], [12]]))


def test_backward_with_create_graph_gives_a_differentiable_grad():
    x = leaf(2.0)
    (x**3).backward(create_graph=True)
    assert [x.grad.item(), *derivatives(x.grad, x, 2)] == [12, 12, 6]


def test_retain_graph_allows_exactly_one_more_pass():
    x = leaf(3.0)
    y = x * x
    y.backward(retain_graph=True)
    y.backward()
    with pytest.raises(RuntimeError, match="retain_graph"):
        y.backward()
    assert x.grad.item() == 12


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda x: (x * 2).backward(), "scalar outputs"),
        (lambda x: (x * 2).backward(np.ones(3)), "shape"),
        (lambda x: x.detach().sum().backward(), "does not require grad"),
        (lambda x: sj.grad(x.sum(), x.detach()), "does not require grad"),
        (lambda x: sj.grad(x.sum(), leaf(1.0)), "allow_unused"),
        (lambda x: (x * 2).requires_grad_(False), "leaf"),
        (lambda x: x.__iadd__(1), "leaf"),
        (lambda x: x[:1].__iadd__(1), "leaf"),
        (lambda x: setattr(x, "grad", sj.tensor(1.0)), "shape"),
        (np.asarray, "detach"),
        (lambda x: np.zeros(2).__iadd__(x), "detach"),
    ],
)
def test_misuse_raises_a_runtime_error(action, message):
    x = leaf([1.0, 2.0])
    with pytest.raises(RuntimeError, match=message):
        action(x)
    assert (x.tolist(), x.grad) == ([1, 2], None)


def test_grad_modes_nest_decorate_and_survive_errors():
    x = leaf(1.0)
    with sj.no_grad():
        with sj.enable_grad():
            assert (x * 2).requires_grad
        assert not (x * 2).requires_grad
    assert not sj.no_grad()(lambda: x * 2)().requires_grad
    with pytest.raises(ZeroDivisionError), sj.no_grad():
        _ = 1 / 0
    assert (x * 2).requires_grad


def test_an_update_under_no_grad_keeps_the_leaf():
    x = leaf(3.0)
    with sj.no_grad():
        x -= 1
    (x * x).backward()
    assert (x.is_leaf, x.grad.item()) == (True, 4)


def test_detach_shares_data_but_no_gradient():
    x = leaf([1.0, 2.0])
    detached = x.detach()
    detached += 1
    assert (x.tolist(), x.requires_grad, detached.requires_grad) == ([2, 3], True, False)


def test_a_write_does_not_change_a_saved_value():
    x = leaf(0.0)
    y = np.exp(x)
    y *= 3
    assert derivatives(y, x, 2) == [3, 3]


def test_a_cotangent_is_differentiable():
    x, v = leaf([1.0, 2.0]), leaf([3.0, 4.0])
    (slope,) = sj.grad(x**2, x, v, create_graph=True)
    assert_close(sj.grad(slope.sum(), v)[0], [2, 4])


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_duplicated_leaf_is_independent(duplicate):
    x = leaf([3.0])
    other = duplicate(x)
    (other * other).sum().backward()
    assert (other.grad.tolist(), x.grad) == ([6], None)


def test_only_a_true_square_shares_its_two_gradients():
    x = sj.tensor([2.0, 3.0], requires_grad=True)
    for product, factor in ((x * x, 2), (x * x.detach(), 1), (x * x.detach().requires_grad_(), 1)):
        (slope,) = sj.grad(product.sum(), [x], create_graph=True)
        assert slope.tolist() == [2 * factor, 3 * factor]
    (slope,) = sj.grad(((x * x) * (x * x)).sum(), [x], create_graph=True)
    assert sj.grad(slope.sum(), [x])[0].tolist() == [48, 108]


def test_an_index_is_not_mistaken_for_an_equal_one_of_another_type():
    x = sj.tensor(np.arange(6.0).reshape(2, 3))
    assert (x[1].shape, x[True].shape, x[0:1].shape) == ((3,), (1, 2, 3), (1, 3))
    with pytest.raises(IndexError):
        x[1.0]
    with pytest.raises(TypeError):
        x[0:1.0]
