"""The back end of `torch.compile(model, backend="stagejit")`, whose results can be differentiated to any order."""

from stagejit.interop.torch.entry import backend

__all__ = ["backend"]
