"""A small builder of Python functions, for the paths that run on every call."""

from collections.abc import Callable
from typing import Any


class Source:
    """The body of one function. Objects enter it by name and never as text, so nothing needs escaping."""

    def __init__(self, name: str, parameters: str) -> None:
        self._name = name
        self._lines = [f"def {name}({parameters}):"]
        self._objects: dict[str, Any] = {}
        self._names: dict[int, str] = {}
        self._variables = 0

    def constant(self, value: Any) -> str:
        if id(value) not in self._names:
            name = self._names[id(value)] = f"c{len(self._names)}"
            self._objects[name] = value
        return self._names[id(value)]

    def variable(self, prefix: str = "v") -> str:
        self._variables += 1
        return f"{prefix}{self._variables}"

    def line(self, text: str) -> None:
        self._lines.append(f"    {text}")

    def assign(self, expression: str) -> str:
        name = self.variable()
        self.line(f"{name} = {expression}")
        return name

    def unpack(self, expression: str, count: int) -> list[str]:
        names = [self.variable() for _ in range(count)]
        self.line(f"{listed(names)} = {expression}")
        return names

    def call(self, function: Callable[..., Any], *arguments: str) -> str:
        return f"{self.constant(function)}({', '.join(arguments)})"

    def __str__(self) -> str:
        return "\n".join(self._lines)

    def build(self) -> Callable[..., Any]:
        # The search for captured state tells our code from the user's by the name of its module.
        namespace = {"__name__": __name__, **self._objects}
        exec(compile(str(self), f"<stagejit {self._name}>", "exec"), namespace)
        return namespace.pop(self._name)


def listed(expressions: list[str]) -> str:
    """The source of a tuple of these expressions."""
    return f"({''.join(f'{expression}, ' for expression in expressions)})"
