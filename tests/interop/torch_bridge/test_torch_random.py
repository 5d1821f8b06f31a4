"""Random draws inside a compiled part follow PyTorch's generator, so that a seed gives eager's run."""

import pytest
import torch
import torch.nn.functional as F
from bridge_harness import agree, compiled, leaf, native
from torch.utils.checkpoint import checkpoint

QUICK = {"options": {"backend": "numpy"}}


def noisy(x):
    torch.rand(3)  # nothing reads it, but it advances the generator
    y = F.dropout(x.transpose(0, 2).sin(), 0.3).transpose(0, 2) + torch.randn_like(x)
    y = F.dropout(y.exp(), 0.4, inplace=False) * torch.randint(1, 4, x.shape[:1])[:, None, None]
    z = torch.zeros_like(x)
    z[:, 1:].uniform_(1, 2)
    return F.alpha_dropout(F.dropout1d(y * z, 0.5), 0.2, True).tanh()


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_seed_gives_eager_s_draws(dynamic):
    fast = compiled(noisy, dynamic=dynamic, fullgraph=True, **QUICK)
    for rows in (5, 6)[: 1 + dynamic]:
        agree(noisy, x := leaf(rows, 3, 4), candidate=fast)
    states = []
    for function in (noisy, fast):
        torch.manual_seed(0)
        assert not torch.equal(function(x), function(x))
        states.append(torch.get_rng_state())
    assert torch.equal(*states)


def test_a_checkpoint_draws_the_same_mask_again():
    def layer(x):
        return F.dropout(x.sin(), 0.5).exp()

    fast = compiled(layer, **QUICK)
    agree(layer, leaf(20), candidate=lambda x: checkpoint(fast, x, use_reentrant=False))


def test_a_failed_stage_leaves_the_generator_where_eager_code_does():
    def fn(x, index):
        return F.dropout(x, 0.5)[index] + torch.rand(1)

    fast, x, states = compiled(fn, **QUICK), leaf(4), []
    with native():
        fast(x, torch.tensor([1]))
    for function in (fn, fast):
        torch.manual_seed(0)
        with pytest.raises(IndexError):
            function(x, torch.tensor([4]))
        states.append(torch.get_rng_state())
    assert torch.equal(*states)
