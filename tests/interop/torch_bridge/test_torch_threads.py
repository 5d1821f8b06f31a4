"""Stages run on PyTorch's own threads."""

import os

import pytest
import torch_process

PROGRAM = """
import os, torch, stagejit as sj

def threads():
    return len(os.listdir("/proc/self/task"))

torch.set_num_threads(3)
x = torch.randn(2**20, requires_grad=True)
(expected,) = torch.autograd.grad(x.sin().exp().sum(), x)
fn = torch.compile(lambda x: x.sin().exp(), backend="stagejit")
fn(x[:2].detach())
before = threads()
for count in (3, 1, 2):
    torch.set_num_threads(count)
    torch.testing.assert_close(torch.autograd.grad(fn(x).sum(), x)[0], expected)
    assert sj.get_num_threads() == count and threads() <= before
assert sj.counters().native_calls == 7
if not (child := os.fork()):  # which has no team to wait for
    os._exit(int(sj.compile(lambda x: x * 2 + 1)(x.detach().numpy()).numpy()[5] != 2 * x.detach().numpy()[5] + 1))
assert os.waitpid(child, 0)[1] == 0
"""


@pytest.mark.skipif(not os.path.isdir("/proc/self/task"), reason="it counts threads through /proc")
def test_no_thread_is_started_and_the_count_follows_pytorchs(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    torch_process.output_of(tmp_path / "program.py")
