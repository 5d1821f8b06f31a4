"""Checks that a graph is well formed."""

from stagejit.errors import LintError
from stagejit.ir.graph import Constant, Graph, Value


def lint(graph: Graph) -> None:
    """Raises a `LintError` that names the first node at fault."""
    defined: set[Value] = set()

    def define(value: Value, where: str) -> None:
        if value in defined or isinstance(value, Constant):
            raise LintError(f"{where} defines a value a second time")
        defined.add(value)

    def use(value: Value, where: str) -> None:
        if value.stage > graph.stage:
            raise LintError(f"{where} in stage {graph.stage} uses a value of the later stage {value.stage}")
        if value not in defined and not isinstance(value, Constant):
            raise LintError(f"{where} uses a value before its definition")

    for position, value in enumerate(graph.inputs):
        define(value, f"input {position}")
    for position, node in enumerate(graph.nodes):
        where = f"node {position} ({node.primitive.name})"
        for operand in node.operands:
            use(operand, where)
        try:
            inferred = node.primitive.infer(*node.operands, **node.attrs)
        except (TypeError, ValueError, IndexError) as error:
            raise LintError(f"{where} is ill-typed: {error}") from error
        expected = tuple(node.primitive.results(inferred))
        if tuple(output.type for output in node.outputs) != expected:
            raise LintError(f"{where} should give {', '.join(map(str, expected))}")
        for name, attribute in node.attrs.items():
            if isinstance(attribute, Graph):
                try:
                    lint(attribute)
                except LintError as error:
                    raise LintError(f"in the {name} of {where}, {error}") from None
        for output in node.outputs:
            define(output, where)
    for position, value in enumerate(graph.outputs):
        use(value, f"output {position}")
