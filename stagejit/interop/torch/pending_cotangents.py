"""The cotangents of a stage's hidden outputs, from when later stages compute them until its own backward runs.

PyTorch's engine doesn't know of hidden outputs (`convention.py`), so it can't carry their cotangents. It runs a stage's
backward only after that of every stage that took its ordering tensor, so all of them have arrived by then. They are
kept apart for each backward pass, since several passes may run over one graph at once.
"""

from typing import Any

import numpy as np
import torch

from stagejit.closure.node import Closure

# For each term: which output it belongs to, and None if it is an array, or else whether its tensor requires grad.
TermKinds = tuple[tuple[int, bool | None], ...]
# What the backward of one later stage adds to the cotangents: a `TermKinds`, followed by the terms themselves.
Contribution = tuple[Any, ...]
PendingCotangents = dict[int, list[Contribution]]  # by the id of the backward pass

current_pass = torch._C._current_graph_task_id
_at_end_of_pass = torch.autograd.Variable._execution_engine.queue_callback


def contribution_of(terms: list[tuple[int, Any]]) -> Contribution:
    """Each of `terms` is the index of an output, with an array or a tensor."""
    is_recorded = torch.is_grad_enabled()
    kinds = [None if type(x) is np.ndarray else is_recorded and x.requires_grad for _, x in terms]
    return tuple(zip([output for output, _ in terms], kinds)), *[x for _, x in terms]


def terms_of(contributions: list[Contribution]) -> list[tuple[int, Any]]:
    return [(output, term) for kinds, *terms in contributions for (output, _), term in zip(kinds, terms)]


def as_tensor(term: Any) -> torch.Tensor:
    return torch.from_numpy(term) if type(term) is np.ndarray else term


def _sum(x: Any, y: Any) -> Any:
    return np.asarray(x + y) if type(x) is type(y) is np.ndarray else as_tensor(x) + as_tensor(y)


class _DropUnread:
    """Drops the contributions that a backward pass has left unread, when that pass ends.

    In a recorded pass they are tensors whose history leads back to the pending cotangents through PyTorch's nodes,
    and Python's collector can't see such a cycle. The work is done in `__del__`, because a pass that ends in an
    exception releases its callbacks without calling them.
    """

    __slots__ = ("_key", "_pending")
    __call__ = int  # the engine calls the callback, and this does nothing without running any Python

    def __init__(self, pending: PendingCotangents, key: int) -> None:
        self._pending, self._key = pending, key

    def __del__(self) -> None:
        self._pending.pop(self._key, None)


def contribute_recorded(pending: PendingCotangents, contribution: Contribution) -> None:
    """`contribute`, for a pass with `create_graph=True`."""
    if (key := current_pass()) not in pending:
        _at_end_of_pass(_DropUnread(pending, key))
    contribute(pending, contribution)


def contribute(pending: PendingCotangents, contribution: Contribution) -> None:
    """The next stage adds up a few terms as it reads them. Each count needs a variant, so any more are added now."""
    contributions = pending.setdefault(current_pass(), [])
    if len(contributions) >= Closure.most_terms:
        totals: dict[int, Any] = {}
        for output, term in terms_of([contributions.pop(), contribution]):
            totals[output] = _sum(totals[output], term) if output in totals else term
        contribution = contribution_of(sorted(totals.items(), key=lambda item: item[0]))
    contributions.append(contribution)
