"""How a library class, whose code the search doesn't follow, has its objects' state guarded."""

from collections.abc import Iterable


class Stateful:
    """A base class for stagejit's own stateful objects, such as modules.

    The names and the order of all attributes are guarded, and so are the values of those in `_guarded_attributes`.
    """

    __slots__ = ()

    def _guarded_attributes(self) -> Iterable[str]:
        """The attributes and methods that the library's own code may read."""
        raise NotImplementedError
