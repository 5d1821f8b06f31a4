"""The back end of `torch.compile(model, backend="stagejit")`, whose results can be differentiated to any order."""

from stagejit.interop.torch.entry import backend, prepare_pytorch

__all__ = ["backend"]

prepare_pytorch()
