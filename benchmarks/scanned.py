"""The recurrent workloads' losses, written with `jax.lax.scan` over a stacked sequence."""

from more_workloads import gru_loss
from workloads import lstm_loss


def scanned_lstm_loss(scan, lib, cell, params, h0, c0, xs):
    def unroll(xs):
        (h, _), _ = scan(lambda state, x: (cell(params, x, *state), None), (h0, c0), xs)
        return (h,)

    (slopes,), (h,) = lib.grad(unroll, [xs])
    return (h * h).mean() + len(xs) * (slopes * slopes).mean()


def scanned_gru_loss(scan, lib, cell, params, h0, xs):
    def unroll(h):
        h, _ = scan(lambda h, x: (cell(params, x, h), None), h, xs)
        return (h,)

    (slope,), (h,) = lib.grad(unroll, [h0])
    return (h * h).mean() + (slope * slope).mean()


# For each unrolled loss: its scanned form, and how many arrays of a batch come before the sequence.
SCANNED = {lstm_loss: (scanned_lstm_loss, 2), gru_loss: (scanned_gru_loss, 1)}
