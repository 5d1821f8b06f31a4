"""Device tensors through DLPack, pickle and saved files."""

import io
import pickle

import numpy as np
import pytest
from extras import needs, optional
from harness import assert_same, hit

import stagejit as sj

jax = optional("jax")
torch = optional("torch")


@pytest.mark.parametrize("device", ["cpu", "jax"])
@needs("jax", "torch")
def test_dlpack_copies_both_ways(device):
    x = sj.tensor([1.0, 2.0], np.float32, device=device)
    exported = torch.from_dlpack(x)
    back = sj.from_dlpack(exported)
    exported += 1
    assert (exported.tolist(), x.tolist(), back.tolist()) == ([2, 3], [1, 2], [1, 2])
    with pytest.raises(BufferError, match="detach"):
        np.from_dlpack(x.requires_grad_())


def test_pickle_keeps_the_device_and_all_64_bits():
    with jax.enable_x64(False):
        copy = pickle.loads(pickle.dumps(sj.tensor([2**40, 1], device="jax")))
        assert (copy.device, copy.tolist()) == ("jax", [2**40, 1])


@needs("jax")
def test_a_saved_function_runs_wherever_its_arguments_are():
    w = sj.tensor([2.0, 3.0], np.float32, device="jax")
    compiled = sj.compile(lambda x: w * x**2)
    compiled(sj.tensor([1.0, 1.0], np.float32, requires_grad=True, device="jax"))
    sj.save(compiled, file := io.BytesIO())
    loaded = sj.load(io.BytesIO(file.getvalue()))
    for device in ("jax", "cpu"):
        x = sj.tensor([1.0, 2.0], np.float32, requires_grad=True, device=device)
        with hit(loaded):
            y = loaded(x)
        assert y.device == device
        assert_same(sj.grad(y.sum(), x)[0], np.float32([4, 12]))
