"""How a library class, whose code the search doesn't follow, has its objects' state guarded."""

from collections.abc import Iterable


class Stateful:
    """The names and the order of its attributes are guarded, and the values of those that it declares."""

    __slots__ = ()

    def _guarded_attributes(self) -> Iterable[str]:
        """The attributes and methods that the library's own code may read."""
        raise NotImplementedError
