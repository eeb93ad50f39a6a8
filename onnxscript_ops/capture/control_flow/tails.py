"""Changes to the shape of a function's branches, before they are rewritten."""

from __future__ import annotations

import ast
import copy
from collections.abc import Callable

from onnxscript_ops.capture.control_flow.liveness import within
from onnxscript_ops.capture.effects.snapshot import GENERATED

_BLOCKS = (ast.If, ast.For, ast.While, ast.With)
_FORK = "is_fork"
#: The longest chain of `elif`. Each nests an If in the last, and a file of more than some 30 levels
#: cannot be read.
LONGEST_CHAIN = 8


def duplicated(block: list[ast.stmt], is_wanted: Callable[[ast.AST], bool]) -> list[ast.stmt]:
    """Tail duplication: copy the rest of the block into the arms of each wanted statement.

    Arms that leave, say, None and a tensor in a variable cannot be merged. The results can.
    """
    for index, node in enumerate(block):
        if not any(map(is_wanted, within([node]))):
            continue
        rest = block[index + 1 :]
        if isinstance(node, ast.If):
            node.body = duplicated([*node.body, *copy.deepcopy(rest)], is_wanted)
            node.orelse = duplicated([*node.orelse, *rest], is_wanted)
        else:  # a loop or a call has no arms, so it is traced once for each outcome, with its tail
            test = ast.copy_location(ast.Constant(True), node)
            node = ast.copy_location(ast.If(test, [node, *duplicated(rest, is_wanted)], []), node)
            setattr(node, _FORK, True)
        return [*block[:index], node]
    return block


def is_fork(node: ast.AST) -> bool:
    return hasattr(node, _FORK)


def with_short_chains(block: list[ast.stmt]) -> list[ast.stmt]:
    """Split each long chain of `elif` in two. The second half runs if the first sets a flag."""
    done: list[ast.stmt] = []
    for node in block:
        chain = [node]
        while isinstance(chain[-1], ast.If) and list(map(type, chain[-1].orelse)) == [ast.If]:
            chain += chain[-1].orelse
        if len(chain) > LONGEST_CHAIN:
            last, second = chain[len(chain) // 2 - 1 : len(chain) // 2 + 1]
            flag = f"{GENERATED}goes_on_{second.lineno}"
            parsed = ast.parse(f"{flag} = False\n{flag} = True\nif {flag}: pass")
            for part in ast.walk(parsed):
                ast.copy_location(part, second.test)  # type: ignore[attr-defined]
            unset, last.orelse[0], rest = parsed.body  # type: ignore[attr-defined]
            rest.body = [second]  # type: ignore[attr-defined]
            if all(isinstance(link.body[-1], ast.Return) for link in chain[: len(chain) // 2]):  # type: ignore[attr-defined]
                rest = second  # the first half returns, so it needs no flag
            done += with_short_chains([unset, node, rest])
            continue
        for field in ("body", "orelse") if isinstance(node, _BLOCKS) else ():
            if hasattr(node, field):
                setattr(node, field, with_short_chains(getattr(node, field)))
        done.append(node)
    return done
