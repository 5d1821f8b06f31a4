"""Calls of NumPy's array functions, written in the operands of `expressions.ARRAYS`."""

import numpy as np
from expressions import each_of

# `z` has zeros and ties, `h` has NaNs, and `e` is empty.
EXPRESSIONS = """
np.einsum('ij,kj->ik', m, z); np.einsum('ij,j', m, v); np.einsum('ji', m); np.einsum('ii', q); np.einsum('ii->i', q)
np.einsum('iij,kj->k', c, q); np.einsum('iii', c); np.einsum('iji->ji', c); np.einsum('i,j', v, w)
np.einsum(',i', s, v); np.einsum('...j,...j', x, m); np.einsum('b...,b...->...', x, x); np.einsum('i...k->k...', x)
np.einsum('ij->', m); np.einsum('ij,jk,kl,ml->im', q, q, m, z); np.einsum('bij,bkj->bki', x, x)
np.einsum('ij,ij,ij->j', m, m[:1], z); np.einsum(m, [0, 1], v, [1]); np.einsum(x, [..., 2, 1], [1, ..., 2])
np.einsum('ij,jk', e, m); np.einsum('ij,ik', e, e); np.einsum('aB,Bc', q, m)
np.einsum('bij,bjk->bik', np.tile(x, 2), np.tile(x, 2).mT); np.einsum('ij,kl->i', m, q); np.tensordot(x, m)
np.tensordot(q, m, 1); np.tensordot(v, q, 0); np.tensordot(x, m.T, ([2, 1], [0, 1])); np.dot(m, x.mT); np.inner(x, m)
np.inner(s, v); np.vdot(m, z); np.kron(m, q); np.kron(v, x); np.kron(s, v); np.vecdot(x, v); np.cross(q, q[0])
np.cross(m, z, axis=0); np.cross(q, q.T, axisa=0, axisc=0)
x[:, None] @ x.mT; np.dstack([m, z]); np.dstack([v, v])
np.block([[m, q], [v, q[0]]]); np.block([s, v]); np.append(m, v); np.append(m, z, 0); np.insert(v, 1, s)
np.insert(m, 1, q[0], 1); np.insert(v, np.array([3, 0, 3]), w[:3]); np.delete(m, -1, 1); np.delete(v, 0)
np.unstack(x, axis=1)[2]; np.hsplit(m, 2)[1]; np.vsplit(m, [1])[1]; np.dsplit(x, 2)[0]; np.broadcast_arrays(v, m)[0]
np.atleast_1d(s); np.atleast_2d(s, v)[1]; np.atleast_3d(v); np.atleast_3d(m); np.atleast_3d(s); np.rollaxis(x, 2, 1)
np.fliplr(x); np.flipud(m); np.rot90(m); np.rot90(x, 2); np.rot90(x, -1, (2, 0)); np.rot90(m, 4); np.rollaxis(x, 0, 3)
m.reshape(2, 6, order='F'); x.ravel('F'); x.flatten('F'); x.reshape(-1, 8, order='F'); np.resize(v, (2, 5))
np.tile(v, 2); np.tile(m, (2, 1, 2)); np.tile(x, (2, 0)); np.tile(s, 3); np.repeat(m, 2); m.repeat(2, 0)
np.repeat(s, 3); np.roll(v, 1); np.roll(m, -5); np.roll(x, (1, 7), (0, 2)); np.roll(m, (1, 2), 1); np.roll(m, 0, 0)
np.roll(e, 1, 0); np.pad(m, 1); np.pad(m, ((0, 2), (1, 0)), constant_values=2); np.pad(m, 1, constant_values=s)
np.pad(e, (1, 2)); np.pad(m, (1, 2), 'edge'); np.pad(m, (2, 0), 'reflect'); np.pad(m, (3, 1), 'symmetric')
np.pad(m, (0, 3), 'wrap'); np.pad(v, 9, 'reflect'); np.pad(v, (5, 0), 'wrap')
np.pad(m, 2, 'reflect', reflect_type='odd'); np.pad(v[:1], 2, 'reflect'); np.meshgrid(v, w[:3])[0]
np.meshgrid(v, w, v[:2], indexing='ij')[2]; np.meshgrid(v, w[:3], sparse=True)[1]; np.linspace(s, 2, 5)
np.linspace(v, w, 3, False, axis=1); np.linspace(0, s, 4, retstep=True)[1]; np.logspace(0, s, 3)
np.take(v, i * 3, mode='wrap'); np.take(m, i * 2, 1, mode='clip'); np.take_along_axis(m, k, 1)
np.take_along_axis(m, i, None); np.diag(v); np.diag(v, -2); np.diag(m, 1); np.diagflat(q, 1); m.diagonal(-1)
np.diagonal(x, 1, 2, 0); m.diagonal(7); np.trace(q); x.trace(1, 1, 2); np.trace(e); np.tril(m); np.triu(x, 1)
np.tril(m, -1); np.triu(e); np.diag(v[:0], 1); z.prod(1); z.prod(0, initial=2); z.prod(where=b); m.sum(0, where=b)
m.sum(initial=2); z.max(1, initial=2.5); z.min(0, initial=9, where=b); e.max(0, initial=1); np.ptp(z, 1)
m.mean(1, where=b); z.var(1, ddof=1); z.std(0); np.var(m, correction=1); m.var(1, where=b); np.std(m, 0, mean=v[None])
np.nansum(h, 0); np.nanmean(h, 1); np.nanprod(h); np.nanvar(h, 0); np.nanstd(h, ddof=1); np.nanmax(h, 1); np.nanmin(h)
np.average(m); np.average(m, 1, w); np.average(x, (2, 1), z.T + 3, keepdims=True); np.average(m, 1, w, True)[1]
np.cov(m); np.cov(v, w); np.cov(m, rowvar=False, bias=True); np.cov(v); np.cov(m, aweights=w); np.corrcoef(m)[0, 1:]
np.diff(m); np.diff(x, 2, 1); np.diff(m, prepend=s, append=q); np.diff(v, 5); np.ediff1d(m, s, w); np.diff(v, 0)
np.gradient(v); np.gradient(m, s)[0]; np.gradient(m, w, axis=1); np.trapezoid(m); np.trapezoid(m, w)
np.trapezoid(x, dx=s, axis=0); np.polyval(v, z); np.polyval(w[:1], s); np.vander(v); np.vander(z[0], 3, True)
np.polyder(v, 2); np.trapezoid(m, z, axis=0); np.convolve(v, w[:2]); np.convolve(w[:3], v, 'same')
np.convolve(v, w[:2], 'valid'); np.convolve(v, w, 'same'); np.correlate(v, w[:3]); np.correlate(w[:2], v, 'full')
np.correlate(w[:2], v, 'same'); np.correlate(w[:3], v); np.einsum('ij,kj', n, n); np.einsum('ij,kj', b, b)
np.einsum('ij->i', b); np.einsum('ij->', n); np.einsum('ij,', f, 2.0); np.einsum('ij,j', f, [1, 2, 3, 4])
np.einsum('ij,ij', n, n, dtype=float); np.einsum(' i j , j -> i ', np.ones((2, 4)), v)
np.einsum('ij,jk,kl', q, q, m, optimize=np.einsum_path('ij,jk,kl', q, q, m)[0]); into(np.einsum, v, 'ij->j', m)
np.einsum('i,i,i', v, w, v, optimize=['einsum_path', (0, 1, 2)]); np.einsum('ij,jk,k', q, m, v, optimize='optimal')
np.tensordot(n, f); np.inner(b, b); np.kron([1, 2], f); np.cross([1, 0, 0], n[:, :3]); np.vdot(n, n)
into(np.dot, q, m, m.T); m @ [s, s, 1, 2]; np.outer([s, 1], v); into(np.outer, m, q[0], v); np.dot(2, n)
np.stack([n, n], dtype=float); np.hstack([v, v], dtype=int, casting='unsafe'); into(np.concatenate, v, [v[:1], w[1:]])
np.concatenate([v, [s, 1]]); np.block([[[s]], [[1]]]); np.block(v); np.append(n, 1); np.append([1, 2], v)
np.dstack([s, 1]); np.insert(n, [1], [[1], [2], [3]], 1); np.insert(m, 1, [v, w], 0); np.insert(v, slice(0, 4, 2), 7)
np.insert(n, 2, 1.5); np.insert(v, i, w); np.insert(v, [], []); np.insert(v, -1, w); np.insert(np.ones(3), 3, s)
np.insert(v, [2], w); np.delete(m, [0, 2], 1); np.delete(v, slice(1, None, 2)); np.delete(v, b[0]); np.delete(m, i)
np.split(v, abs(i[1:3]))[2]; np.repeat(m, [1, 0, 2], 0); np.repeat(v, abs(i)); np.repeat(v, [2]); np.repeat(n, 0)
np.tile(b, ()); np.roll(s, 1); np.pad(n, 1, constant_values=((1, 2), (3, 4))); np.pad(b, 1); np.pad(s, 1)
np.pad(v, 0, 'edge'); np.pad(v, 6, 'symmetric'); np.pad(v, (1, 2), constant_values=(s, 3))
np.pad(v, 4, 'symmetric', reflect_type='odd'); np.pad(f, [[1], [2]], 'wrap'); windows(v, 2); windows(v, 4)
windows(m, (2, 3)); windows(x, (2, 2), (2, 2)); windows(m, 1, 0); windows(v, 0); windows(n, 3, -1)
np.meshgrid([1, 2], v)[0]; np.meshgrid(m)[0]; np.linspace(f[0, 0], 2, 3); np.linspace(i, 9, 4, dtype=int)
np.linspace(s, 1, 1); np.linspace(s, [1, 2], 0); np.logspace(s, 1, 3, base=w); np.take(s, 0); np.take(v, 7, mode='wrap')
into(np.take, v, w, i); np.take_along_axis(np.arange(12).reshape(3, 4), k, 1); np.take_along_axis(m, i[None], 0)
np.take_along_axis(m[:1], k, -1); after(np.put_along_axis, m, k, s, 1); after(np.put_along_axis, m, i[None], v, 0)
after(np.put_along_axis, v, i, w, None); after(np.fill_diagonal, m, s); after(np.fill_diagonal, q, v[:2])
after(np.fill_diagonal, c, v); after(np.fill_diagonal, n, 2.5); after(np.fill_diagonal, np.tile(m, (4, 1)), w, True)
after(np.copyto, m, v); after(np.copyto, m, 2, where=b); after(np.add.at, v, i, w)
after(np.add.at, m, (k[:, 1] % 3, k[:, 0]), s); after(np.subtract.at, m, (slice(1, 3), i), v); after(np.add.at, m, i, v)
after(np.add.at, m, b, 1); after(np.add.at, m, 1, v); after(np.add.at, v, [], 1); after(np.add.at, n, [0, 0], 100)
after(np.add.at, f, [1, 1], v); after(np.add.at, b, [0, 0], b[1]); after(np.add.at, x, (0, ..., i), s)
after(np.maximum.at, v, i, -w); after(np.minimum.at, m, [0, 0, 2], x[0]); after(np.minimum.at, n, [1, 1], n[::2])
after(np.maximum.at, h, [0, 0], h[1:]); after(np.minimum.at, m, [2, 2], h[1:]); after(np.maximum.at, v - np.inf, i, w)
np.bincount(abs(i)); np.bincount([1, 1, 4, 0], w); np.bincount(b[0], f[0], 3); np.bincount(i[:0], minlength=2)
np.nonzero(z)[1]; b.nonzero()[0]; np.flatnonzero(n); np.argwhere(b); np.where(m > 0)[1]; np.argwhere(s); m[np.where(b)]
np.count_nonzero(z); np.count_nonzero(n, 1, keepdims=True); np.compress([0, 1], m, 1); np.extract(b, m); v[[i[0], 1]]
np.tril(v); np.triu(b); np.tril(h, -1); np.trace(n); np.trace(b, dtype=float); np.diag(b[0])
q[np.triu_indices_from(q, 1)]; q[np.diag_indices_from(q)]; m[np.tril_indices_from(m)]; m.copy('F')
m.astype(np.float32, 'F'); m.reshape(12, copy=True); np.ones_like(m, order='F'); np.full_like(m, [s, 1, 2, 3])
np.zeros_like(v, device='cpu'); np.empty_like(m, shape=(0, 2)); np.zeros(3, like=v); np.ones((2, 1), int, like=v)
np.full((2, 4), v, like=v); np.eye(2, 3, 1, like=v); np.identity(2, like=v); np.array([v, w], like=v)
np.asarray([[s, 1]], np.float32, like=v); np.array(v, ndmin=2, like=v); np.array([1], like=v); np.arange(4, like=v)
np.arange(1, 2, 0.25, like=v); np.tri(2, 3, like=v); np.full(2, 7, like=v); n.sum(where=b[0], initial=1)
n.max(initial=-5, where=b); b.min(0, initial=True, where=b[0]); b.any(1, where=~b); b.all(where=b)
into(np.sum, v, m, 0); into(np.mean, v, n, 0); into(np.max, v, m, 0); into(np.std, v, m, 0); into(np.argmax, i, m, 0)
np.add.reduce(m, initial=1); np.logical_and.reduce(b); f.mean(0, where=b); f.var(0, where=b); n.var(1, where=b)
np.ptp(n); v.var(ddof=4); e.mean(0); e.var(0); np.nanmean(h[:1], 0); np.nanmax(h[:1], 0); np.nanvar(h, 0, ddof=2)
np.nansum(n); np.nanmin(n); np.average(n, 0, [1, 2, 3]); np.average(f, weights=f * f)
np.average(f, 0, returned=True)[1]; np.average([1, 2, 3, 4], weights=w); np.cov(n); np.cov(m, z, False, ddof=0)
np.cov(m, fweights=[1, 2, 0, 3], aweights=w); np.cov(f, dtype=np.float32); np.corrcoef(v, w); np.diff(b)
np.diff(n, prepend=0); np.ediff1d(n); np.gradient(n, 2)[1]; np.gradient(f, w, axis=1); np.trapezoid(n)
np.trapezoid([1, 2, 3, 4], w); np.gradient(v, edge_order=2); np.gradient(m, w, axis=-1, edge_order=2)
np.gradient(m, [0, 1, 3], 0.5, edge_order=2)[0]; np.polyval([1, 0, 2], f); np.polyval(v, 2); np.polyval([], v)
np.polynomial.polynomial.polyval(m, [1, 2, 3]); np.vander(n[0], 2); np.vander(v, 0); np.convolve(n[0], n[1])
np.convolve(b[0], b[1]); np.convolve(v, [1, np.inf]); np.correlate(f[0], [1, 2], 'same'); np.convolve(s, v)
after(np.put, m, i, w[:2]); after(np.put, v, [9], s, 'clip'); np.choose(abs(i), [v, 2, m]); np.choose(i, m, mode='wrap')
np.unravel_index(m.argmax(), m.shape)[1]; m[np.ix_(i, b[0])]; np.isin(n, i); np.isin(k, [3], invert=True); np.unique(v)
np.unique(n, return_counts=True)[1]; np.unique(k, False, True)[1]; np.unique(b, axis=1); np.nanargmax(h, 0)
np.nanargmin(h); np.apply_along_axis(np.diag, 1, x); np.apply_along_axis(np.sum, 0, m); np.geomspace(s, w, 3)
np.polyadd(v, [1, 2]); np.polysub(s, v); np.vecdot(m, m, axis=0); np.maximum.reduce(n, dtype=float); np.matmul(m, v)
after(np.putmask, m, b, v[:3]); after(np.putmask, n, b.T, 2); after(np.place, m, b, w[:3]); after(np.place, v, b[0], s)
np.piecewise(m, [m < 0, m > 1], [np.cumsum, s, np.square]); np.piecewise(v, v > 0, [np.add], 2); np.nancumsum(h, 1)
np.piecewise(s, [s > 0], [np.negative, 1]); np.piecewise(n, [b], [1, 2])
np.nancumprod(h); np.unwrap(5 * m); np.unwrap(f, axis=0, period=1); np.unwrap(z, 2.5, period=2); np.unwrap(z, period=2)
np.linspace(s, 1, 3, device='cpu'); np.quantile(n, 1, 0); np.unique(h, equal_nan=False)
np.std(s); m.std((0, 1)); np.std(f, dtype=float); np.std(m[:1], 1, keepdims=True)
"""

# NumPy refuses each of these.
ERRORS = """
np.einsum('ij,jk', m, m); np.einsum('i', m); np.einsum('ijk', m); np.einsum('ii', m); np.einsum('ij->k', m)
np.einsum('i,i', v); np.einsum('ij->ii', q); np.einsum('...j->j', m); np.einsum('i.j', m); np.einsum('i1', m)
np.einsum(v, [52]); np.einsum('i,i', v, v, dtype=int); np.tensordot(m, m, 1); np.tensordot(m[:, :1], m, 1)
np.inner(m, q); np.vdot(m, v); np.cross(v, v); np.vecdot(m, v[:1]); np.block([[v], v])
np.block([v, (v, v)]); np.block([v, []]); np.append(m, v, 0); np.insert(v, 5, 1); np.delete(v, 4); np.vsplit(v, 2)
np.dsplit(m, 2); np.unstack(s); np.stack([v, v], dtype=int); np.fliplr(v); np.rot90(m, axes=(0, 0))
np.rollaxis(m, 0, 3); np.broadcast_arrays(m, q); np.tile(v, -1); np.repeat(v, -1); np.repeat(v, [1, 2])
np.roll(m, 1, 2); m.T.reshape(12, copy=False); np.pad(v, -1); np.pad(v, 1.5); np.pad(e, 1, 'edge')
np.pad(v, 1, 'edge', constant_values=1); np.pad(m, [1, 2, 3]); windows(v, 5); windows(m, 2); windows(v, -1)
np.meshgrid(v, indexing='yx'); np.linspace(s, 1, -1); np.take(v, [0], mode='odd'); np.take_along_axis(m, i, 1)
np.take_along_axis(m, m, 1); np.take_along_axis(q, k, 1); np.diag(x); np.diagonal(v); np.diagonal(m, 0, 1, 1)
after(np.fill_diagonal, x, 1); after(np.add.at, v, [4], 1); after(np.add.at, v, [0, 1], w); after(np.copyto, n, 0.5)
np.nonzero(s); np.bincount(i); np.bincount(k); np.bincount([1], v); np.bincount(v); m.max(where=b); m.sum(where=n)
v.sum(where=b); into(np.sum, q, m, 0); np.var(m, ddof=1, correction=1); np.average(m, weights=w); np.average(m, 0, w)
np.average(v, weights=w * 0); np.cov(x); np.cov(m, aweights=-w); np.diff(s); np.diff(v, -1); np.gradient(v[:1])
np.gradient(m, 1, 2, 3); np.gradient(v, w[:3]); np.convolve(m, v); np.convolve(v, v[:0]); np.vander(m)
m.astype(int, casting='safe'); np.ones_like(m, order='Z'); np.compress(b, m); np.choose(i, m)
np.unravel_index(i, (2, 2)); np.nanargmax(h[:1], 0); np.geomspace(s, 0); after(np.put, v, 4, 1)
"""

# NumPy itself is the oracle, so each of these is tried only with the releases that have it.
NUMPY = np.lib.NumpyVersion(np.__version__)
if NUMPY >= "2.2.0":
    EXPRESSIONS += "np.matvec(x, v); np.vecmat(q[0], x)\n"
    ERRORS += "np.matvec(v, v)\n"
if NUMPY >= "2.3.0":
    EXPRESSIONS += "np.take_along_axis(m, k); np.sort(np.unique(m, sorted=False)); np.square(s, out=...)\n"
    EXPRESSIONS += "np.add.reduce(v, out=...)\n"
if NUMPY >= "2.4.0":
    EXPRESSIONS += "np.pad(m, {1: (1, 2)}); np.pad(x, {0: 1, -1: (0, 2)}, 'edge')\n"
    ERRORS += "np.pad(m, {2: 1})\n"
if NUMPY >= "2.5.0":
    EXPRESSIONS += "np.sort(m, 0, descending=True); np.argsort(h, stable=True, descending=True)\n"
    ERRORS += "np.sort(v, kind='stable', descending=True)\n"
else:
    EXPRESSIONS += "np.cross(v[:2], w[:2]); np.cross(q[:, :2], q)\n"

ALL = each_of(EXPRESSIONS)
