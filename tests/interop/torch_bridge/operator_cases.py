"""Expressions that reach each PyTorch operator of the bridge, in groups that share their operands."""

import math

import torch
import torch.nn.functional as F
from bridge_harness import leaf

POINTS = [-1e4, -100, -30, -6, -3, -1, -0.5, -1e-3, 0, 1e-3, 0.3, 0.5, 1, 2, 3, 6, 20, 30, 100, 1e4]
INDEX, ROWS = torch.tensor([2, 0, 2, 1]), torch.tensor([[2, 0, 2, 1], [0, 0, 1, 1], [1, 2, 0, 0]])
MASK = ROWS > 0
TIED = [[2.0, 2, 1, 0], [0, 0, 0, 0], [-1, 3, 3, -3]]
NAMES = {"torch": torch, "F": F, "S": torch.special, "math": math, "INDEX": INDEX, "ROWS": ROWS, "MASK": MASK}
NAMES |= {"L": torch.linalg, "aten": torch.ops.aten}

# Expressions, separated by semicolons, in the operands of their group.
UNARY = """
    x.abs(); x.sqrt(); x.exp(); x.exp2(); x.expm1(); x.log(); x.log2(); x.log10(); x.log1p(); x.sin(); x.cos(); x.tan()
    x.sinh(); x.cosh(); x.tanh(); x.asin(); x.acos(); x.atan(); x.asinh(); x.abs().acosh(); x.atanh(); x.floor()
    x.ceil(); x.trunc(); x.round(); x.frac(); x.sign(); x.sgn(); x.deg2rad(); x.rad2deg(); -x; x.reciprocal(); x.rsqrt()
    x.sigmoid(); x.erf(); x.erfc(); (x.abs() + 0.5).lgamma(); (x.abs() + 0.5).digamma(); x.square(); x**3; x**0; x**1
    x**-1; x**-0.5; x**0.5; x**2.5; x**9; 2**x; 1 - x; x / 3; x % 2; x.fmod(2); x.detach() // 2
    x.div(2, rounding_mode="trunc"); x.clamp(-1, 1); x.clamp(min=0); x.clamp_min(0.5); x.clamp_max(0.5); x.clamp(2, 1)
    x.log().nan_to_num(); x.relu(); F.threshold(x, 1, 2); F.leaky_relu(x); F.hardtanh(x); F.relu6(x); F.hardswish(x)
    F.elu(x); F.elu(x, 2); F.selu(x); F.celu(x, 2); F.softplus(x); F.softplus(x, 2, 6); F.gelu(x)
    F.gelu(x, approximate="tanh"); F.silu(x); F.mish(x); F.logsigmoid(x); F.hardshrink(x); F.softshrink(x)
    F.softsign(x); F.tanhshrink(x); x * x.detach(); x.clone().relu_()
    (x + 0.125).clamp(-9, 9).sinc(); x.logit(1e-3); (x.abs() + 0.5).polygamma(2); torch.special.entr(x.abs()); x.angle()
    x.round(decimals=1)
    x.isnan(), x.isinf(), x.isfinite(), x.signbit(), (x > 0).logical_not(), x.int(), x.float(), x.bool()
"""
BINARY = """
    x + y; x.add(y, alpha=2); x.sub(y, alpha=3); torch.rsub(x, y); x * y; x / y; x.maximum(y); x.minimum(y); x.atan2(y)
    x.hypot(y); x.logaddexp(y); x.abs() ** (y.abs() + 2).clamp(max=4); x.addcmul(x, y, value=2); x.addcdiv(x, y)
    x.lerp(y, 0.3); x.lerp(y, x.sin()); x.clamp(min=y); x.clamp_min(y); x.clamp_max(y); x.clamp(y - 1, y + 1)
    x % (y.abs() + 0.7); x.fmod(y.abs() + 0.7); x.div(y.abs() + 0.7, rounding_mode="floor"); torch.where(x > y, x, y)
    x == y, x != y, x < y, x <= y, x > y, x >= y, x == 1, x != 1, x < 1, x <= 1, x > 1, x >= 1
    x.logical_and(y), x.logical_or(y), x.logical_xor(y), (x > 0) & (y > 0), (x > 0) | (y > 0), ~(x > 0) ^ (y > 0)
    x.long() & 3, x.long() | 3, x.long() ^ 3, x.long() // 3, x.long() % -3, x.long().div(3, rounding_mode="trunc")
    x.long() / 3, x.int() * 0.5, x.long() + y.float()
    x.detach().float() * y.detach().sum(), (x > 0) + (y > 0), x.long() > 0.5
    x.fmax(y); x.fmin(y.log()); x.copysign(y); x.logaddexp2(y); x.xlogy(y.abs() + 1); torch.special.xlog1py(x, y.abs())
    x.clamp(y, y.abs()); x.div(y, rounding_mode="trunc")
    F.binary_cross_entropy(x.clamp(-9, 9).sigmoid(), y.sigmoid(), reduction="none")
    F.mse_loss(x, y, reduction="none"); F.l1_loss(x, y, reduction="none"); F.smooth_l1_loss(x, y, reduction="none")
    F.huber_loss(x, y, reduction="none", delta=2); F.binary_cross_entropy_with_logits(x, y.sigmoid(), reduction="none")
    F.soft_margin_loss(x.clamp(-9, 9), y.detach().sign(), reduction="none"); F.prelu(x[None] + 0.1, y)
"""
SPECIAL = """
    (x / 7).erfinv(); S.erfcx(x); S.ndtri(x.sigmoid()); S.log_ndtr(x); S.ndtr(x); x.i0(); S.i0e(x); S.i1(x); S.i1e(x)
    torch.igamma(x.detach().exp(), x.abs()); torch.igammac(x.detach().abs(), x.exp()); S.multigammaln(x.abs() + 1, 2)
    S.modified_bessel_i0(x), S.modified_bessel_i1(x), S.spherical_bessel_j0(x), S.bessel_j0(x), S.bessel_j1(x)
    S.modified_bessel_k0(x), S.modified_bessel_k1(x), S.scaled_modified_bessel_k0(x), S.scaled_modified_bessel_k1(x)
"""
REDUCTIONS = """
    x.sort(); x.sort(dim=1, descending=True, stable=True); F.nll_loss(x, INDEX[:3], reduction="none")
    F.pairwise_distance(x, x.sin()); torch.ops.aten.norm(x)
    x.sum(); x.sum(1, keepdim=True); x.mean(); x.mean((0, 1)); x.prod(); x.prod(1); x.amax(1); x.amin(); x.max()
    x.min(); x.max(1); x.min(0, keepdim=True); x.argmax(1), x.argmin(), x.any(), x.any(1), x.all(), x.all(0)
    x.logsumexp(1); x.norm(dim=1); x.norm(); x.norm(1, 1); x.norm(3, 1); x.norm(math.inf, 1); F.normalize(x + 1)
    x.var(1); x.var(correction=0); x.std(1); torch.var_mean(x, 0); torch.std_mean(x, 0, keepdim=True); x.cumsum(1)
    x.cumprod(1); x.softmax(1); (100 * x).softmax(0); x.log_softmax(1); (100 * x).log_softmax(1); (x > 0).sum(1)
    x.masked_fill(~MASK, -math.inf).softmax(1); torch.ops.aten._safe_softmax(x.masked_fill(x == 0, -math.inf), 1)
    F.cross_entropy(x, INDEX[:3]); F.cross_entropy(x, INDEX[:3], x[2].detach().abs(), ignore_index=0)
    F.cross_entropy(x.view(1, 3, 2, 2), INDEX.view(1, 2, 2)); F.mse_loss(x, x.sin())
    F.cosine_similarity(x + 1, x.cos()); x.sqrt().nansum(1); x.aminmax(dim=1); x.norm(-math.inf, 1); x.dist(x.sin())
    x.scatter_reduce(0, ROWS, x.flip(1), "amax"); x.scatter_reduce(1, ROWS, -x, "amin", include_self=False)
    x.index_reduce(1, INDEX, x - 4, "amax", include_self=False); x.index_reduce(1, INDEX, x.sin(), "mean")
    x[0, 0].max(0); x[0, 0].sort(); x[0, 0].gather(0, INDEX[1]); x[0, 0].index_add(0, INDEX[1], x[0, 2])
"""
MOVEMENTS = """
    x.index_copy(0, INDEX[:2], y[:2]); x.index_fill(1, INDEX, 2); torch.slice_copy(x, 1, 1); torch.t_copy(x)
    x.slice_scatter(y[:, :2], 1, -3, None, 2); x.select_scatter(y[0], 0, -1); x.diagonal_scatter(y[:, 0], 1)
    x.scatter_reduce(0, ROWS, y, "sum"); x.scatter_reduce(1, ROWS, y, "mean", include_self=False)
    x.view(2, 6).sin(); x.t().reshape(-1).sin(); x[None].squeeze().sin(); x[:, None].squeeze(1).sin(); x[...].sin()
    x[None].squeeze((0, 1)).sin(); x[:1].expand(2, 4).sin(); x.permute(1, 0).sin(); x.transpose(0, 1).sin(); x.flip(1)
    x.diagonal(1).sin(); x.diagonal(-1).sin(); x[-2:, ::2].sin(); x[:, 4:].sin(); x[-1].sin(); x.split(3, 1)[1].sin()
    x.split([1, 3], 1)[1].sin(); x.unbind(1)[2].sin(); torch.cat([x, y.float()], 1); torch.stack([x, y], 1)
    x.roll(1, 1); F.pad(x, (1, 2, -1, 1), value=2); F.pad(x, (2, 1), "reflect"); F.pad(x, (2, 1), "replicate")
    x.rot90(); F.pad(x[None], (1, 2, 1, 0), "reflect"); F.pad(x[None], (1, 2, 1, 0), "replicate"); x.repeat(2, 1, 2)
    x.tril(); x.triu(1); x[0].diag_embed(); x[:, :3].trace(); F.pixel_shuffle(x.view(4, 1, 3), 2); F.glu(x)
    F.pixel_unshuffle(x.view(1, 2, 6), 2); x[INDEX]; x[:, INDEX - 3]; x[INDEX, INDEX]
    x.view(3, 2, 2)[INDEX, :, INDEX % 2]; x.index_select(1, INDEX); x.index_add(1, INDEX, y, alpha=2); x.gather(0, ROWS)
    x.gather(1, ROWS[:2]); x.scatter_add(0, ROWS, y); x.scatter(1, ROWS[:, :1], y[:, :1]); x.scatter(1, ROWS, 2.0)
    F.embedding(ROWS, x); F.embedding(ROWS, x, padding_idx=2); x.index_put((INDEX,), y[0], accumulate=True)
    x.index_put((INDEX[:2],), y[:2]); x.index_put((MASK,), y.sum()); x.masked_fill(MASK, 2)
    x.masked_fill(MASK, y.sum()); x.clone().copy_(y[0]); x.clone().fill_(2); x.clone().fill_(y.sum()); x.clone().zero_()
    x.unfold(1, 2, 1).sin(); x.view(12).unfold(0, 4, 6).sin(); x.take(-ROWS); x.put(INDEX, y[0], accumulate=True)
    x.masked_scatter(MASK, y); x.narrow_copy(1, -3, 2); torch.block_diag(x, y); F.channel_shuffle(x[..., None], 2)
    x[:, :3].addbmm(x.view(2, 3, 2), y.view(2, 2, 3)); (x.abs() + 1).mvlgamma(2); x * torch.tensor([1.0, 2, 3, 4])
    x + torch.zeros(4) + torch.ones(4) + torch.full((4,), 2) + torch.arange(4) + torch.arange(1, 5) + torch.eye(3, 4)
    x + torch.arange(0, 2, 0.5, dtype=x.dtype) + torch.linspace(0, 1, 4, dtype=x.dtype) + torch.eye(4)[0]
    torch.zeros_like(x), torch.ones_like(x), torch.full_like(x, 2), x.new_zeros(2), x.new_ones(2), x.new_full((2,), 3)
    torch.empty(2).fill_(1), torch.empty_like(x).fill_(1), x.new_empty(2).fill_(1), torch.where(MASK, x, 1.0); x @ y.T
    x[None] @ y.T[None]; x @ y[0]; x[0] @ y[0]; x[0].vdot(y[0]); x[0].outer(y[0]); torch.einsum("ij,kj", x, y)
    x[:, :3].addmm(x, y.T, beta=2, alpha=3); x[:, 0].addmv(x, y[0]); x.addr(y[:, 0], y[0]); x[:, :3].cross(y[:, 1:], 1)
    x[None, :, :3].baddbmm(x[None], y.T[None]); F.linear(x[None], y, y[:, 0])
"""
IMAGES = """
    F.interpolate(x, scale_factor=2); F.interpolate(x[0], 18); F.interpolate(x[None], scale_factor=2); F.unfold(x, 2)
    F.interpolate(x, (7, 4)); F.interpolate(x, scale_factor=1.7, mode="nearest-exact"); F.adaptive_max_pool2d(x, (1, 2))
    F.interpolate(x, (7, 4), mode="bilinear"); F.interpolate(x, (3, 8), mode="bicubic", align_corners=True)
    F.grid_sample(x, w[:2, ..., :2], align_corners=False); F.grid_sample(x, w[:2, ..., :2], "bicubic", "border", True)
    F.grid_sample(x[None], w[None], "bilinear", "reflection", False)
    F.conv2d(x, w, b); F.conv2d(x, w, None, 2, (1, 2), (1, 2)); F.conv2d(x, w[:, :2], b, 1, "same", groups=2)
    F.conv1d(x[:, :, 0], w[:, :, 0], b, 2, 1); F.conv3d(x[:, :, None], w[:, :, None], b, padding=1)
    F.conv_transpose2d(x, w, b, 2, 1, 1); F.conv_transpose1d(x[:, :, 0], w[:, :2, 0], b, 3, groups=2, dilation=2)
    F.max_pool2d(x, 2); F.max_pool2d(x.round(), 3, 2, 1, ceil_mode=True, return_indices=True); F.max_pool1d(x[0], 2)
    F.max_pool3d(x, 2); F.avg_pool2d(x, 2); F.avg_pool2d(x, 3, 2, 1, True); F.avg_pool2d(x, 3, 2, 1, True, False)
    F.avg_pool3d(x, 2, divisor_override=3); F.adaptive_avg_pool2d(x, (2, 4)); F.adaptive_avg_pool3d(x, (3, 2, 4))
    F.adaptive_avg_pool2d(x, 1); F.layer_norm(x, (5, 6), x[0, 0], x[0, 1]); F.layer_norm(x, (6,)); F.rms_norm(x, (6,))
    F.group_norm(x, 2, b, b.sin()); F.instance_norm(x, weight=b); F.batch_norm(x, None, None, b, b.sin(), True)
    F.batch_norm(x, b.detach() + 0, b.detach().exp(), b); x.contiguous(memory_format=torch.channels_last).sin()
    F.scaled_dot_product_attention(x, x.sin(), x.cos()); F.scaled_dot_product_attention(x, x, x, is_causal=True)
    F.scaled_dot_product_attention(x, x, x, torch.ones(5, 5).tril(-1) > 0, scale=0.3)
    F.scaled_dot_product_attention(x, x[:, :2], x[:, 2:], enable_gqa=True)
"""

# `a` is square, `p` is positive definite in either triangle, and `b` is tall.
LINEAR_ALGEBRA = """
    L.cholesky(p + p.T); L.cholesky_ex(p + p.T, upper=True); b.cholesky_solve(p.tril()); p.triu().cholesky_inverse(True)
    L.solve(a, b); L.solve(torch.stack([a, p]), b.T); L.solve(a, b.T, left=False); L.inv(a); L.det(a); L.slogdet(a)
    L.solve_triangular(p, b, upper=True); L.solve_triangular(a, b.T, upper=False, left=False, unitriangular=True)
    L.lu_factor(b); L.lu(b.T); L.lu_solve(*L.lu_factor(a), b); L.lu_solve(*L.lu_factor(a), b.T, left=False); L.qr(b)
    L.eigvalsh(p); L.eigh(p, "U")[1] ** 2; L.svd(b).U ** 2; L.svdvals(b); L.cond(a); L.matrix_norm(b, "nuc")
    L.matrix_exp(a); L.pinv(b); L.pinv(p + p.T, atol=1e-9, hermitian=True); L.matrix_rank(b.detach())
    a.matrix_power(-2); L.inv_ex(a); L.qr(b.detach(), "r").R
    torch.lu_unpack(*L.lu_factor(b)); aten._linalg_det(a); aten._linalg_slogdet(a.T); aten._linalg_solve_ex(a, b)
"""


def matrices():
    return {"a": leaf(3, 3), "p": leaf(3, 3) / 4 + torch.diag(torch.tensor([2.0, 4, 6])), "b": leaf(3, 2)}


def points(dtype):
    return {"x": torch.tensor(POINTS, dtype=dtype)}


def pairs():
    x, y = torch.cartesian_prod(*[torch.tensor([-100, -2, -1, 0, 0.5, 1, 2, 30.0]).double()] * 2).T
    return {"x": x.contiguous(), "y": y.contiguous()}


GROUPS = {
    "unary-float64": (UNARY, lambda: points(torch.float64)),
    "unary-float32": (UNARY, lambda: points(torch.float32)),
    "special": (SPECIAL, lambda: {"x": torch.tensor([-2.5, -0.3, 0.1, 1, 2.75]).double()}),
    "binary": (BINARY, pairs),
    "reductions": (REDUCTIONS, lambda: {"x": torch.tensor(TIED).double()}),
    "movements": (MOVEMENTS, lambda: {"x": leaf(3, 4), "y": leaf(3, 4)}),
    "linear-algebra": (LINEAR_ALGEBRA, matrices),
    "images": (IMAGES, lambda: {"x": leaf(2, 4, 5, 6), "w": leaf(4, 4, 3, 3), "b": leaf(4)}),
}


def cases(text):
    return [case.strip() for line in text.strip().splitlines() for case in line.split(";")]
