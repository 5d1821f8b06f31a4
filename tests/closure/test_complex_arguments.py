"""Complex tensors on the tape, and in compiled functions, transforms, files and optimisers."""

import copy
import pickle

import numpy as np
import pytest
from harness import all_modes, assert_close, hit, normal

import stagejit as sj
from stagejit.errors import GradientError

Z, W = (normal(2, 3, seed=seed) + 1j * normal(2, 3, seed=seed + 1) for seed in (0, 2))


def leaf(data):
    return sj.tensor(data, requires_grad=True)


def test_backward_fills_and_accumulates_grad():
    z = leaf(Z)
    z.real.sum().backward()
    assert_close(z.grad, np.ones((2, 3), complex))
    (z * W).backward(Z)
    assert_close(z.grad, 1 + Z * W.conj())
    assert z.is_leaf and z.grad.dtype == np.complex128
    with pytest.raises(GradientError, match="real scalar"):
        z.sum().backward()
    with pytest.raises(GradientError, match="in-place"):
        z += 1


def test_gradient_by_an_intermediate_counts_its_own_uses_only():
    x, z = leaf(Z.real), leaf(Z)
    half_constant, mirrored = x + 1j * W.imag, z.conj()
    loss = (half_constant * W).imag.sum() + (mirrored * W).real.sum() + x.sum() + z.real.sum()
    first, second = sj.grad(loss, [half_constant, mirrored])
    assert_close(first, 1j * W.conj())
    assert_close(second, W.conj())


def test_views_share_data():
    z, expected = sj.tensor(Z), Z.copy()
    for each in (z, expected):
        row, real = each[0], each.real
        row *= 2j
        real[1] = 5
        each.T[2] += each.T[0]
        each.imag = each.imag + 1
    assert_close(z, expected)


def test_copies_keep_data_grad_and_mark():
    parameter = sj.nn.Parameter(Z.astype(np.complex64))
    abs(parameter).sum().backward()
    for twin in (pickle.loads(pickle.dumps(parameter)), copy.deepcopy(parameter), copy.copy(parameter)):
        assert isinstance(twin, sj.nn.Parameter) and twin.requires_grad and twin.dtype == np.complex64
        assert_close(twin, Z, 1e-6)
        assert_close(twin.grad, Z / abs(Z), 1e-6)
    assert repr(sj.tensor([1j])) == "tensor([0.+1.j], dtype=complex128)"
    assert complex(sj.tensor(2j)) == 2j
    assert_close(np.from_dlpack(sj.tensor(Z)), Z)


@all_modes
def test_arguments_captures_results_and_updates(jit):
    state = {"weight": leaf(W)}

    def step(z, total):
        total += z.sum()
        return {"product": z * state["weight"], "same": z, "constant": sj.tensor(W)}

    step, z, total = jit(step), leaf(Z), sj.tensor(0j)
    for weight in (W, 2 * W):
        state["weight"] = leaf(weight)
        result = step(z, total := total.detach().copy())
        assert result["same"] is z
        assert_close(result["constant"], W)
        by_z, by_weight = sj.grad(result["product"].real.sum(), [z, state["weight"]])
        assert_close(by_z, weight.conj())
        assert_close(by_weight, Z.conj())
    assert_close(total, 2 * Z.sum())


@all_modes
def test_a_constant_part_keeps_its_shape(jit):
    assert_close(jit(lambda x: np.fft.fft(x.astype(complex)))(leaf(Z.real)), np.fft.fft(Z.real))


def test_ndarrays_numbers_and_changing_sizes():
    captured = W[0].copy()

    @sj.compile
    def turn(z, factor):
        z *= factor
        return np.fft.fft(z * captured), captured

    for rows in (2, 3, 4):
        turn(np.resize(Z, (rows, 3)), 1j)
    given = np.resize(Z, (5, 3))
    with hit(turn):
        spectrum, _ = turn(given, 1j)
    assert_close(given, 1j * np.resize(Z, (5, 3)))
    assert_close(spectrum, np.fft.fft(given * W[0]))
    captured.imag = 0
    assert_close(turn(Z.copy(), 2j)[0], np.fft.fft(2j * Z * W[0].real))
    assert_close(sj.compile(lambda z: z * z, ndarrays=True)(Z), Z * Z)


def test_numbers_that_keep_changing_share_a_trace(tmp_path):
    def evolve(z, dt, shift):
        return np.exp(-1j * dt * z) * np.exp(1j * dt) + np.where(z.real > 0, shift, z)

    compiled, z = sj.compile(evolve, backend="numpy"), sj.tensor(Z)
    for dt in (0.1, 0.2, 0.3):
        compiled(z, dt, dt * 1j)
    with hit(compiled):
        assert_close(compiled(z, 0.4, 1 + 2j), evolve(Z, 0.4, 1 + 2j))
    sj.save(compiled, tmp_path / "evolve.sj")
    assert_close(sj.load(tmp_path / "evolve.sj")(z, 0.5, 3j), evolve(Z, 0.5, 3j))


def test_minimisers_take_complex_parameters():
    def distance(z):
        return (abs(z - W) ** 2).sum()

    def closure():
        optimiser.zero_grad()
        (loss := distance(z)).backward()
        return loss

    optimiser = sj.optim.LBFGS([z := leaf(Z)])
    optimiser.step(closure)
    assert_close(z.detach(), W, 1e-6)
    assert_close(sj.optim.minimize(distance, Z).x, W, 1e-6)


def test_a_complex_tensor_may_key_a_dict():
    first, second = sj.tensor(Z), sj.tensor(W)
    scales = {first: 2.0}
    scaled = sj.compile(lambda z: z * scales.get(z, 3.0))
    for _ in range(2):
        assert_close(scaled(first), 2 * Z)
        assert_close(scaled(second), 3 * W)


@all_modes
def test_transforms(jit):
    def transforms(z, w):
        return [
            sj.func.grad(lambda z: (abs(z) ** 2).sum())(z),
            sj.func.jvp(np.sin, (z,), (w,))[1],
            sj.func.vjp(np.sin, z)[1](w)[0],
            sj.func.jvp(np.fft.fft, (z,), (w,))[1],
            sj.func.vmap(lambda a, b: np.fft.fft(a) * b.sum(), (-1, None), -1)(z, w),
            sj.func.jacfwd(lambda x: np.exp(1j * x))(z.real[0]),
            sj.func.jacrev(lambda x: np.fft.rfft(x))(z.real[0]),
            sj.func.jet(np.exp, (z,), ([w, 0 * w],))[1][1],
            sj.func.hvp(lambda z: (z**3).real.sum())(z, w),
        ]

    expected = [2 * Z, np.cos(Z) * W, np.cos(Z).conj() * W, np.fft.fft(W), np.fft.fft(Z, axis=0) * W.sum()]
    expected += [np.diag(1j * np.exp(1j * Z.real[0])), np.fft.rfft(np.eye(3)).T, np.exp(Z) * W * W, (6 * Z * W).conj()]
    for given in ((sj.tensor(Z), sj.tensor(W)), (Z, W)):
        for actual, wanted in zip(jit(transforms)(*given), expected, strict=True):
            assert_close(actual, wanted)


def test_transforms_of_ndarrays_give_ndarrays():
    assert sj.func.grad(lambda z: (z * z).imag)(1 + 2j) == 4 + 2j
    assert type(sj.func.vmap(sj.compile(np.exp))(Z)) is np.ndarray
    z = sj.tensor(Z)
    assert sj.func.tree_leaves({"z": z})[0] is z
    assert_close(sj.func.tree_map(np.multiply, [z], [W])[0], Z * W)
    with pytest.raises(GradientError, match="real result"):
        sj.func.grad(np.sum)(Z)


def test_verify_and_files(tmp_path):
    weight = leaf(W)
    function = sj.compile(lambda z, shift: np.fft.ifft(z * weight) ** 2 + shift, backend="numpy")
    sj.verify(function, (leaf(Z), 1j))
    sj.verify(sj.compile(np.multiply, backend="numpy"), (Z, weight))
    sj.save(function, tmp_path / "function.sj")
    loaded, z = sj.load(tmp_path / "function.sj"), leaf(Z[::-1])
    assert_close(loaded(z, 1j), np.fft.ifft(Z[::-1] * W) ** 2 + 1j)
    assert_close(*[sj.grad(abs(each(z, 1j)).sum(), [z])[0] for each in (loaded, function)])


@pytest.mark.parametrize(
    ("name", "options"), [("Adam", {"amsgrad": True}), ("SGD", {"momentum": 0.9, "dampening": 0.5})]
)
def test_optimisers_match_pytorch(name, options):
    torch = pytest.importorskip("torch")
    found = []
    for library, parameter in ((sj, sj.nn.Parameter(Z)), (torch, torch.tensor(Z, requires_grad=True))):
        optimiser = getattr(library.optim, name)([parameter], lr=0.01, weight_decay=0.1, **options)

        def step(optimiser=optimiser, parameter=parameter):
            optimiser.zero_grad()
            abs(parameter**2 - 1j).sum().backward()
            optimiser.step()

        run = sj.compile(step, backend="numpy") if library is sj else step
        for _ in range(4):
            run()
        assert library is torch or run.hits >= 2
        found.append(parameter.detach().numpy())
    assert_close(*found)
