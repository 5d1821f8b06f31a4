"""On PyTorch's tape, PyTorch's semantics win."""

import gc
import sys
import weakref
from contextlib import suppress

import pytest
import torch
import torch.nn.functional as F
from bridge_harness import agree, assert_matches, compiled, leaf, native, tower
from torch.autograd import forward_ad, grad
from torch.utils.checkpoint import checkpoint

import stagejit as sj

QUICK = {"options": {"backend": "numpy"}}


def same_outcome(program, fn, *left):
    """`program(fn)` gives the same with `fn` compiled."""
    torch.manual_seed(0)
    expected = program(fn)
    with native(*left):
        torch.manual_seed(0)
        actual = program(compiled(fn, **QUICK))
    for got, wanted in zip(actual, expected, strict=True):
        assert_matches(got, wanted)


def test_gradient_stops():
    def fn(x):
        with torch.no_grad():
            frozen = x.sin()
            with torch.enable_grad():
                thawed = x.cos()
        return x * x.detach() + x * x.data + frozen * thawed, frozen, x.detach()

    agree(fn, leaf(3), order=3, left=["_get_data_attr"], **QUICK)


class ScaledCube(torch.autograd.Function):
    """Its backward is deliberately not its forward's derivative, and differs when it is recorded."""

    @staticmethod
    def forward(ctx, x, scale):
        ctx.save_for_backward(x)
        ctx.scale = scale
        return x**3

    @staticmethod
    def backward(ctx, g):
        (x,) = ctx.saved_tensors
        return g * x**2 * (ctx.scale if torch.is_grad_enabled() else 7), None


def test_a_users_function_keeps_its_own_backward_at_every_order():
    agree(
        lambda x: ScaledCube.apply(x.sin(), 5).cos(),
        leaf(3),
        order=3,
        left=["ScaledCube.apply"],
        fullgraph=True,
        **QUICK,
    )


class Constants:
    scales = (torch.tensor([1.0, 2, 3]),)


def scaled(x):
    return x * Constants.scales[0]


class ScaledSine(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return scaled(x.sin())

    @staticmethod
    def backward(ctx, g):
        return scaled(g * ctx.saved_tensors[0].cos())


def test_a_users_function_may_read_a_global_tensor():
    def fn(x):
        return ScaledSine.apply(x.cos()).exp()

    agree(fn, leaf(3), left=["a whole frame"], **QUICK)


def test_a_nested_region_has_a_second_derivative():
    region = torch.compiler.nested_compile_region(lambda x: x.sin())
    agree(lambda x: region(region(x)) * x, leaf(3), left=["nested_compile_region"], **QUICK)


def test_unsupported_parts_run_in_pytorch_between_compiled_ones():
    def fn(x):
        y = x.sin().logcumsumexp(0) + x.cos().logcumsumexp(0)
        return F.dropout(torch.fft.fft(y).sigmoid().abs().tanh(), 0.5).exp()

    agree(fn, leaf(6), order=3, left=["logcumsumexp", "sigmoid"], **QUICK)


def test_half_precision_and_autocast():
    def fn(x, w):
        with torch.autocast("cpu"):
            y = x.sin() @ w
        return y.float().tanh()

    agree(fn, leaf(2, 3, dtype=torch.float32), leaf(3, 3, dtype=torch.float32), left=["matmul", "float"], **QUICK)


@pytest.mark.parametrize("inside", [torch.func.vmap(torch.sin), torch.sin])
def test_a_graph_left_to_pytorch_does_not_leave_autocast_open(inside, monkeypatch):
    def fn(x, w):
        with torch.autocast("cpu"):
            return inside(x @ w)

    monkeypatch.setattr("stagejit.interop.torch.capture._Recorder._check", None)  # so that any capture fails
    x, w, fast = torch.ones(2, 2), leaf(2, 2, dtype=torch.float32), compiled(fn)
    fast(x, w)
    w.detach().zero_()
    assert not fast(x, w).any()


def test_sparse_and_meta_tensors():
    agree(lambda x: torch.sparse.mm((y := x.sin()).to_sparse() * 2, y).cos(), leaf(3, 3), **QUICK)
    with native("sin"):
        result = compiled(lambda x, y: (x.sin(), y.cos()), **QUICK)(torch.ones(2, device="meta"), leaf(2))
    assert result[0].is_meta


def test_a_subclass_stays_one():
    class Tagged(torch.Tensor):
        pass

    x = leaf(3).as_subclass(Tagged)
    result = compiled(lambda x: x.sin() * 2)(x)
    assert type(result) is Tagged
    assert torch.equal(result, x.sin() * 2)


def test_writes_in_place():
    def fn(x):
        out = torch.zeros(2, 3, dtype=x.dtype)
        out[:, 1:] = x[:2].sin()
        row = out[0]
        row += x
        out.t()[2].mul_(x[:2])
        return out, row, out.sum().exp()

    agree(fn, leaf(3), **QUICK)


def test_writes_to_inputs_and_aliases_of_them():
    def fn(x, total):
        total += x.sin()
        return total[1:], x.t(), x.cos().view(1, -1).expand(2, -1)

    def program(fn):
        x, total = leaf(3), leaf(3) * 1
        tail, alias, _ = fn(x, total)
        tail *= 2
        return alias.data_ptr() == x.data_ptr(), total, *tower(total.exp(), [x], 2)[-1]

    same_outcome(program, fn, "iadd")


def test_an_input_that_gains_a_gradient_through_an_alias():
    def fn(whole, part, x):
        before = part.sum()
        whole += x.sin()
        return part.exp() + before

    def program(fn):
        x, whole = leaf(3), leaf(3).detach()
        return tower(fn(whole, whole[1:], x), [x], 2)[-1]

    same_outcome(program, fn, "iadd", "come to require grad")


def test_a_recorded_gradient_may_be_written_to():
    def program(fn):
        x, y, w = leaf(3), leaf(3), leaf(3)
        slopes = grad(fn(x, y, w).sum(), [x, y], create_graph=True)
        slopes[0].mul_(2)
        return tower(slopes, [x, y, w], 2)[-1]

    same_outcome(program, lambda x, y, w: (x + (y * w) * 3).sin())


def test_results_are_separate_unless_eager_shares_them():
    def program(fn):
        results = fn(leaf(3), counts := torch.arange(3))
        for step, x in enumerate(results):
            x.detach().add_(step)
        return *[x.detach() for x in results], counts

    same_outcome(program, lambda x, n: (x * 1, x.clone(), x * 2, x * 2, n * 1, n + 1, n + 1, *(x + 1).chunk(2)))


def test_strides_of_results():
    agree(lambda x: (x.t().sin(), (x * 2).t(), (x * 3)[:, ::2], x.t().contiguous()), leaf(3, 4), **QUICK)


def test_a_transposed_result_from_no_grad_may_be_written_to():
    def program(fn):
        with torch.no_grad():
            y = fn(x := leaf(2, 3))
        return tower(y.add_(x.t()).exp(), [x], 1)[-1]

    same_outcome(program, lambda x: x.t().sin())


@pytest.mark.parametrize("link", [lambda x: x[1:] - x[:-1], lambda x: x[1:], lambda x: x.sin().view(2, 2)])
def test_gradient_by_an_intermediate_inside_forward(link):
    def forces(x):
        r = link(x)
        (slope,) = grad((r**3).sum() + x.sum(), r, create_graph=True, materialize_grads=True)
        return slope * r

    agree(forces, leaf(4), **QUICK)


@pytest.mark.parametrize("traces_grad", [False, True])
def test_forces_by_positions_that_forward_makes_require_grad(traces_grad):
    def forces(positions, w):
        positions = positions.detach().requires_grad_()
        r = positions[1:] - positions[:-1]
        by_positions, by_r = grad((r * w).tanh().sum(), [positions, r], create_graph=True)
        return by_positions.sum() + by_r.square().sum()

    x, w = leaf(4).detach(), leaf(3)
    expected = grad(forces(x, w), w)
    with torch._dynamo.config.patch(trace_autograd_ops=traces_grad):
        before = sj.counters().native_calls
        torch.testing.assert_close(grad(compiled(forces, **QUICK)(x, w), w), expected)
    assert sj.counters().native_calls > before


def test_many_recorded_passes_feed_one_closure():
    def program(fn):
        x = leaf(6)
        rows = [grad(y, x, create_graph=True)[0] for y in fn(x)]
        return tower(sum(row.sin().sum() for row in rows), [x], 2)[-1]

    same_outcome(program, lambda x: (x.sin().exp() * x.cos().sum()).tanh() * 2)


def test_one_result_feeds_another():
    def program(fn):
        h, y = fn(torch.tensor(2.0, requires_grad=True))
        h.retain_grad()
        seen = []
        h.register_hook(seen.append)
        (h + y).backward(retain_graph=True)
        assert h.grad == 49
        return *seen, *grad(h + y, h)

    same_outcome(program, lambda x: (h := x**2, h**3))


def test_a_hook_inside_forward():
    def fn(x):
        y = x.sin()
        y.register_hook(lambda g: g * g)
        return y.exp()

    agree(fn, leaf(3), left=["register_hook"], **QUICK)


@pytest.mark.parametrize("target", ["x", "y", "index", "first", "second"])
def test_a_later_write_fails_exactly_where_it_would_eagerly(target):
    def program(fn):
        source = leaf(3)
        values = {"x": source * 1, "y": source * 2, "index": torch.arange(3)}
        values["first"], values["second"] = fn(**values)
        loss = values["first"].sum() + values["second"].sum()
        values[target] += 1
        try:
            return tower(loss, [source], 2)[-1]
        except RuntimeError as error:
            return ["modified by an inplace operation" in str(error)]

    same_outcome(program, lambda x, y, index: ((z := x * (x + y) * (index + 1)).exp(), 1 / (z + 9) + 0))


def test_a_write_to_a_saved_value_inside_forward_is_reported():
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        compiled(lambda x: x.exp().add_(1))(leaf(3)).sum().backward()


def test_a_partial_pass_ignores_a_write_that_it_does_not_read():
    def program(fn):
        x, w = leaf(3), leaf(3)
        y = fn(x, w).sum()
        w.detach().add_(1)
        return grad(y, x)

    same_outcome(program, lambda x, w: x.sin() + w.sin())


def test_retain_graph_and_independent_results():
    x = leaf(3)
    with native():
        first, second = compiled(lambda x: ((h := x + 1).sin(), h.cos()), **QUICK)(x)
        first.sum().backward(retain_graph=True)
        first.sum().backward()
        second.sum().backward()
    torch.testing.assert_close(x.grad, 2 * (x + 1).cos() - (x + 1).sin())
    with pytest.raises(RuntimeError, match="second time"):
        first.sum().backward()


def test_an_absent_cotangent_is_not_zeros():
    x = torch.tensor(3.0, requires_grad=True)
    with native():
        square, _ = compiled(lambda x: ((y := x * x) + 0, (y - 9).sqrt()), **QUICK)(x)
        assert grad(square, x)[0] == 6


def test_a_pass_computes_only_the_gradients_that_it_needs(monkeypatch):
    asked, derive = [], sj.stages.stage.Stage.next
    monkeypatch.setattr(sj.stages.stage.Stage, "next", lambda self, x: asked.append(x.needed) or derive(self, x))
    x, w = leaf(2, 3), leaf(3, 3)
    y = compiled(lambda x, w: (x @ w).tanh(), **QUICK)(x, w).sum()
    grad(y, x, create_graph=True), y.backward(inputs=[w])
    assert asked == [(True, False), (False, True)]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients(mode):
    layer, x = torch.nn.Linear(3, 2).double(), leaf(2, 2, 3)
    with mode(), native():
        assert_matches(compiled(lambda x: layer(x).softmax(1), **QUICK)(x), layer(x).softmax(1))


def test_nothing_outlives_the_graph_and_nothing_is_copied():
    fn, x = compiled(lambda x: x.sin().exp().sin()), leaf(3)
    tower(fn(x), [x], 3)
    gc.disable()
    try:
        y = fn(x)
        arrays = [weakref.ref(array) for array in y.grad_fn.state[1:-1]]
        assert x.data_ptr() in [array().ctypes.data for array in arrays]
        (slope,) = grad(y.sum(), x, create_graph=True)
        del y, slope
        assert arrays and not any(array() is not None for array in arrays)
    finally:
        gc.enable()


@pytest.mark.parametrize("fails", [False, True])
def test_cotangents_that_a_pass_never_reads_are_dropped(fails):
    def program(fn):
        x, errors = leaf(3), [ZeroDivisionError] * fails

        def hook(_):
            if errors:
                raise errors.pop()

        y = fn(copy := x * 1)
        memory = weakref.ref(copy.untyped_storage())
        (slope,) = grad(y.exp().sum(), x, create_graph=True)
        y.register_hook(hook)
        with suppress(ZeroDivisionError):  # either way it stops before the forward pass's node
            grad(slope.square().sum(), x if fails else y, create_graph=True)
        (later,) = grad(slope.square().sum(), x, retain_graph=True)
        del y, copy, slope
        gc.collect()
        return later, memory() is None

    same_outcome(program, lambda x: x.sin().exp().sin())


def test_a_pass_inside_a_pass_keeps_its_own_cotangents():
    def program(fn):
        y, inner = fn(x := leaf(3)), []
        loss = grad(y.exp().sum(), x, create_graph=True)[0].square().sum()

        def hook(_):
            handle.remove()
            inner.extend(grad(loss, x, 3 * torch.ones_like(loss), retain_graph=True))

        handle = y.register_hook(hook)
        return *grad(loss, x, retain_graph=True), *inner

    same_outcome(program, lambda x: x.sin().exp().sin())


def test_checkpointing_and_hooks_on_saved_tensors():
    def program(fn):
        x = leaf(3)
        with torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach().clone(), lambda t: t):
            y = fn(x)
        return tower([y, checkpoint(fn, x, use_reentrant=False)], [x], 2)[-1]

    same_outcome(program, lambda x: x.sin().exp().sin())


def test_batched_dual_sparse_and_zero_cotangents():
    def program(fn):
        x, rows = leaf(3, 1), torch.eye(3, dtype=torch.float64)[..., None]
        y = fn(x)
        (batched,) = grad(y, x, rows, is_grads_batched=True, create_graph=True)
        (mapped,) = torch.func.vmap(lambda row: grad(y, x, row, retain_graph=True))(rows)
        with forward_ad.dual_level():
            dual = forward_ad.unpack_dual(grad(y, x, forward_ad.make_dual(rows[0], rows[1]), retain_graph=True)[0])
        sparse = grad(F.embedding(torch.tensor([1]), y * 1, sparse=True).sum(), x, retain_graph=True)[0].to_dense()
        zero = grad(y.sgn().sum(), x, retain_graph=True)[0] + 0
        hessian = torch.autograd.functional.hessian(lambda x: fn(x).sum(), x, vectorize=True)
        return batched, mapped, *dual, sparse, zero, hessian, *grad(batched.square().sum(), x)

    same_outcome(program, lambda x: x.sin().exp())


def test_transforms_around_and_inside():
    def fn(x):
        return x.sin().exp().sum()

    x, fast = leaf(3), compiled(fn, **QUICK)
    fast(x)
    for transform in (torch.func.grad, torch.func.vmap, torch.func.hessian):
        torch.testing.assert_close(transform(fast)(x), transform(fn)(x))
        torch.testing.assert_close(compiled(transform(fn))(x), transform(fn)(x))
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x, torch.ones_like(x))
        torch.testing.assert_close(forward_ad.unpack_dual(fast(dual)), forward_ad.unpack_dual(fn(dual)))


def test_a_bad_index_gets_pytorchs_error():
    fn = compiled(lambda x, index: x.index_select(0, index).sin())
    with native():
        fn(leaf(3), torch.tensor([0, 2]))
    for bad in (3, -1):
        with pytest.raises(IndexError, match="index out of range in self"):
            fn(leaf(3), torch.tensor([0, bad]))


def test_sizes_that_depend_on_data():
    def fn(x):
        return x.sin()[x > 0].exp().sum()

    fast = compiled(fn, fullgraph=True, **QUICK)
    agree(fn, torch.tensor([1.0, 2, -1, 3], requires_grad=True), candidate=fast, left=["getitem"])
    agree(fn, torch.tensor([1.0, -2, -1, -3], requires_grad=True), candidate=fast, left=["size is outside"])


def test_an_unknown_option_is_refused():
    with pytest.raises(Exception, match="stagejit has no option 'fuse'"):
        compiled(torch.sin, options={"fuse": True})(leaf(2))


@pytest.mark.parametrize("missing", ["an import", "a function"])
def test_without_one_of_pytorchs_internals_the_graph_is_left_to_it(missing, monkeypatch, caplog):
    if missing == "an import":
        monkeypatch.setitem(sys.modules, "stagejit.interop.torch.assembly", None)
    else:
        monkeypatch.delattr(torch._C._autograd, "_get_current_graph_task_keep_graph")
    x = leaf(1000)
    assert_matches(tower(compiled(lambda x: x.sin())(x), [x], 2)[-1][0], tower(x.sin(), [x], 2)[-1][0])
    assert "runs in PyTorch" in caplog.text


def test_a_prologue_that_cannot_be_trimmed_stays(monkeypatch):
    monkeypatch.delattr("stagejit.interop.torch.prologue.GuardBuilder")
    agree(lambda x: x.sin(), leaf(3), **QUICK)


class Tripled(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x):
        return x * 1

    @staticmethod
    def setup_context(ctx, inputs, output):
        pass

    @staticmethod
    def backward(ctx, g):
        return 3 * g


@pytest.mark.parametrize(
    "transform",
    [torch.func.grad, torch.func.jacrev, lambda f: lambda x: torch.func.vmap(torch.func.grad(f))(x[None])[0]],
    ids=["grad", "jacrev", "vmap of grad"],
)
def test_a_users_backward_is_kept_under_a_transform(transform):
    assert compiled(transform(lambda x: Tripled.apply(x) ** 2))(torch.tensor(2.0)) == 12


def is_traced_into_by_another_back_end(function):
    graphs = []
    torch.compile(lambda x: function.apply(x), backend=lambda graph, _: graphs.append(graph) or graph)(leaf(2))
    return "autograd_function_apply" in graphs[0].code


def test_a_users_function_is_left_unmarked_for_other_back_ends():
    agree(lambda x: Tripled.apply(x.sin()) ** 2, leaf(2), left=["Tripled.apply"], **QUICK)
    assert is_traced_into_by_another_back_end(Tripled)
    assert not torch._dynamo.callback_handler.end_callbacks


def test_a_users_function_is_left_unmarked_when_compiling_fails(monkeypatch):
    def interrupt(*args):
        raise KeyboardInterrupt

    monkeypatch.setattr("stagejit.interop.torch.assembly.assembled", interrupt)
    with pytest.raises(KeyboardInterrupt):
        compiled(lambda x: Tripled.apply(x) ** 2)(leaf(2))
    assert is_traced_into_by_another_back_end(Tripled)


def test_a_mark_that_the_user_made_stays():
    marked = torch.compiler.allow_in_graph(type("Marked", (Tripled,), {}))
    agree(lambda x: marked.apply(Tripled.apply(x.sin())), leaf(2), left=["Tripled.apply", "Marked.apply"], **QUICK)
    assert not is_traced_into_by_another_back_end(marked)


def test_a_users_function_is_kept_whole_in_each_later_graph():
    def fn(x):
        y = ScaledCube.apply(x.sin(), 5)
        torch._dynamo.graph_break()
        return ScaledCube.apply(y.cos(), 2)

    candidate = compiled(fn, **QUICK)
    for size in (2, 3):
        agree(fn, leaf(size), candidate=candidate, left=["ScaledCube.apply"] * 2)


def test_a_users_forward_passes_no_gradient_to_a_tensor_that_it_closes_over():
    w = leaf(2)

    class Scaled(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * w

        @staticmethod
        def backward(ctx, g):
            return g * w

    result = compiled(lambda x: Scaled.apply(x) + w, **QUICK)(torch.full((2,), 5.0))
    assert grad(result.sum(), w)[0].tolist() == [1, 1]


@pytest.mark.parametrize("target", [0, 1], ids=["the base", "a part"])
def test_a_write_after_an_unsafe_split_reaches_the_shared_memory(target):
    def fn(x):
        y = x.sin()
        first, second = y.unsafe_split(2)
        (y, first)[target].add_(1)
        return y.cos(), first.cos(), second

    agree(fn, leaf(4).detach(), left=["add_"], **QUICK)
