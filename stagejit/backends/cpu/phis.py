"""The phi nodes that put a function's variables into SSA form.

LLVM's own pass could do so, but llvmlite never frees what it sets up for a run of passes.
"""

import re
from dataclasses import dataclass, field

_PHI_NAME = re.compile(r"%phi\d+")


@dataclass
class Phi:
    name: str
    type: str
    incoming: dict[str, str] = field(default_factory=dict)  # for each block that leads here, the value from it


def resolved(lines: list[str | Phi]) -> str:
    """The text of a function's body, without the phis that merge only one value or that nothing uses."""
    phis = {x.name: x for x in lines if isinstance(x, Phi)}
    replaced: dict[str, str] = {}

    def final(name: str) -> str:
        while name in replaced:
            name = replaced[name]
        return name

    # Removing one phi may leave another with only one value.
    count = -1
    while count != len(replaced):
        count = len(replaced)
        for name, phi in phis.items():
            if name not in replaced and len(values := set(map(final, phi.incoming.values())) - {name}) == 1:
                (replaced[name],) = values

    unvisited = list(set(map(final, _PHI_NAME.findall("\n".join(x for x in lines if isinstance(x, str))))))
    used = set(unvisited)
    for name in unvisited:
        sources = set(map(final, phis[name].incoming.values())) - used if name in phis else set()
        used |= sources
        unvisited += sources

    def text(phi: Phi) -> str:
        return f"  {phi.name} = phi {phi.type} {', '.join(f'[{x}, %{block}]' for block, x in phi.incoming.items())}"

    kept = [x if isinstance(x, str) else text(x) for x in lines if isinstance(x, str) or x.name in used]
    return _PHI_NAME.sub(lambda match: final(match[0]), "\n".join(kept))
