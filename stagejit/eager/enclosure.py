"""The base of the interceptors whose block may read the tensors from outside it, but not change them."""

from typing import Any, NoReturn

from stagejit.eager.handle import read
from stagejit.eager.interception import Interceptor, innermost
from stagejit.eager.tape import Var
from stagejit.eager.tensor import UNREAD, Tensor, wrap


class Enclosure(Interceptor):
    """Its block is `with intercepting(enclosure), enclosure`, whose end checks that nothing was changed.

    The block stands for many runs of its code, so one write can't do what all of theirs would.
    """

    parent: Interceptor

    def __init__(self) -> None:
        super().__init__(innermost())
        self._proxies: dict[Tensor, Tensor] = {}  # by the tensor outside
        self._originals: dict[Tensor, Tensor] = {}  # by the proxy
        self._initial: dict[Tensor, Any] = {}  # the data that each read-only tensor started with
        self._replaced: list[tuple[Any, Any]] = []  # the data before and after each call of `distinct`

    def __enter__(self) -> None:
        pass

    def __exit__(self, error: type[BaseException] | None, *_details: object) -> None:
        try:
            if error is None:
                self._check_unchanged()
        finally:
            # Each is in a reference cycle with this interceptor.
            self._proxies, self._originals, self._initial, self._replaced = {}, {}, {}, []

    def refuse_write(self) -> NoReturn:
        raise NotImplementedError

    def refuse_grad(self) -> NoReturn:
        """Raises, because the block has set the `.grad` of a tensor from outside."""
        raise NotImplementedError

    def _is_unchanged(self, now: Any, initial: Any) -> bool:
        """Making an argument a leaf gives it other data, which is no write."""
        return now is initial or any(old is initial and new is now for old, new in self._replaced)

    def _check_unchanged(self) -> None:
        if not all(self._is_unchanged(read(x).data, data) for x, data in self._initial.items()):
            self.refuse_write()
        if any(x._grad is not UNREAD and x._grad is not self.read_grad(x) for x in self._originals):
            self.refuse_grad()

    def read_only(self, var: Var) -> Tensor:
        tensor = wrap(var)
        self._initial[tensor] = var.data
        return tensor

    def seen_inside(self, var: Var) -> Var:
        """The value that the block sees for that of a tensor from outside."""
        return var

    def proxy(self, tensor: Tensor) -> Tensor:
        if tensor not in self._proxies:
            with self.outside():
                var = self.seen_inside(read(tensor))
            proxy = self._proxies[tensor] = self.read_only(var)
            proxy._grad, self._originals[proxy] = UNREAD, tensor
        return self._proxies[tensor]

    def is_proxy(self, tensor: Tensor) -> bool:
        return tensor in self._originals

    def start_gradient(self, proxy: Tensor) -> None:
        if read(proxy).data is self._initial[proxy]:  # otherwise it has been written to, which `__exit__` reports
            with self.outside():
                proxy._var = self.seen_inside(read(self._originals[proxy].requires_grad_()))
            self._initial[proxy] = proxy._var.data

    def read_grad(self, proxy: Tensor) -> Tensor | None:
        with self.outside():
            return self._originals[proxy].grad
