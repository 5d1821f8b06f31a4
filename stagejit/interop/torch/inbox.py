"""The cotangents of a closure's bundled values, on their way to it.

The engine runs a closure only after all that took its token, so by then they have all arrived. An inbox holds
them apart for each backward pass, since several may run over one graph at once.
"""

from typing import Any

import numpy as np
import torch

from stagejit.closure.node import Closure

# For each term, its output, and None if it is an array or else whether its tensor requires grad.
Pattern = tuple[tuple[int, bool | None], ...]
Letter = tuple[Any, ...]  # a pattern, and then its terms
Inbox = dict[int, list[Letter]]

current_pass = torch._C._current_graph_task_id
_at_end_of_pass = torch.autograd.Variable._execution_engine.queue_callback


def letter_of(terms: list[tuple[int, Any]]) -> Letter:
    is_recorded = torch.is_grad_enabled()
    kinds = [None if type(x) is np.ndarray else is_recorded and x.requires_grad for _, x in terms]
    return tuple(zip([output for output, _ in terms], kinds)), *[x for _, x in terms]


def terms_of(letters: list[Letter]) -> list[tuple[int, Any]]:
    return [(output, term) for pattern, *terms in letters for (output, _), term in zip(pattern, terms)]


def as_tensor(term: Any) -> torch.Tensor:
    return torch.from_numpy(term) if type(term) is np.ndarray else term


def _sum(x: Any, y: Any) -> Any:
    return np.asarray(x + y) if type(x) is type(y) is np.ndarray else as_tensor(x) + as_tensor(y)


class _Sweeper:
    """A pass holds its callbacks until it ends, even by an exception. This one then drops its unread letters.

    Those of a recorded pass lead back to the inbox through PyTorch's nodes, a cycle that nothing would collect.
    """

    __slots__ = ("_inbox", "_key")
    __call__ = int  # does nothing, and in C

    def __init__(self, inbox: Inbox, key: int) -> None:
        self._inbox, self._key = inbox, key

    def __del__(self) -> None:
        self._inbox.pop(self._key, None)


def post_recorded(inbox: Inbox, letter: Letter) -> None:
    if (key := current_pass()) not in inbox:
        _at_end_of_pass(_Sweeper(inbox, key))
    post(inbox, letter)


def post(inbox: Inbox, letter: Letter) -> None:
    """The next stage adds a few terms as it reads them. Each count is a variant, so more are added here."""
    letters = inbox.setdefault(current_pass(), [])
    if len(letters) >= Closure.most_terms:
        totals: dict[int, Any] = {}
        for output, term in terms_of([letters.pop(), letter]):
            totals[output] = _sum(totals[output], term) if output in totals else term
        letter = letter_of(sorted(totals.items(), key=lambda item: item[0]))
    letters.append(letter)
