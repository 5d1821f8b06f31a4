"""Remembers what each object held before the trace."""

from typing import Any

from stagejit.holders import CONTAINERS, is_a, item_of, members_of, own_dict, slot_values


class Originals:
    """A shallow copy of each holder, made when the search first sees it.

    A function is searched only when it starts to run, and by then its callers may have changed what it reads. They
    can have done so only through holders that the search of their own code had already seen. So these copies show
    the state as it was before the trace.
    """

    def __init__(self) -> None:
        # Each entry keeps its holder alive, so that no other object can take the same `id`.
        self._copies: dict[int, tuple[Any, Any]] = {}
        self._slots: dict[int, tuple[Any, dict[str, Any]]] = {}

    def items(self, container: Any) -> Any:
        """The original items: as a dict if the container is one, and otherwise as a list."""
        if id(container) not in self._copies:
            if type(container) is dict:
                copy: Any = container.copy()
            elif is_a(container, dict):
                copy = {key: item_of(container, key) for key in members_of(container)}
            else:
                copy = members_of(container)
            self._copies[id(container)] = container, copy
        return self._copies[id(container)][1]

    def attributes(self, holder: Any) -> dict[str, Any]:
        """The original entries of the holder's `__dict__`."""
        if is_a(holder, type):
            if id(holder) not in self._copies:
                self._copies[id(holder)] = holder, dict(own_dict(holder))
            return self._copies[id(holder)][1]
        namespace = own_dict(holder)
        return self.items(namespace) if is_a(namespace, dict) else {}

    def slots(self, holder: Any) -> dict[str, Any]:
        """The original `slot_values`."""
        if id(holder) not in self._slots:
            self._slots[id(holder)] = holder, slot_values(holder)
        return self._slots[id(holder)][1]

    def remember(self, holder: Any) -> None:
        """Makes the copies now, because the code may write to the holder before anything asks for them."""
        if is_a(holder, CONTAINERS):
            self.items(holder)
        self.attributes(holder)
        self.slots(holder)
