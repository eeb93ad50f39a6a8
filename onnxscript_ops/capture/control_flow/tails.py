"""Tail duplication: the rest of a function moves into both sides of a branch.

Sides that leave, say, None and a tensor in a variable cannot be merged. The function's results can.
"""

from __future__ import annotations

import ast
import copy
from collections.abc import Callable

from onnxscript_ops.capture.control_flow.liveness import within

_FORK = "is_fork"


def duplicated(block: list[ast.stmt], is_wanted: Callable[[ast.AST], bool]) -> list[ast.stmt]:
    """The block, in which each wanted statement goes on to the block's end."""
    for index, node in enumerate(block):
        if not any(map(is_wanted, within([node]))):
            continue
        rest = block[index + 1 :]
        if isinstance(node, ast.If):
            node.body = duplicated([*node.body, *copy.deepcopy(rest)], is_wanted)
            node.orelse = duplicated([*node.orelse, *rest], is_wanted)
        else:  # no tail can move into a loop or a call, so that is traced once for each answer
            test = ast.copy_location(ast.Constant(True), node)
            node = ast.copy_location(ast.If(test, [node, *duplicated(rest, is_wanted)], []), node)
            setattr(node, _FORK, True)
        return [*block[:index], node]
    return block


def is_fork(node: ast.AST) -> bool:
    return hasattr(node, _FORK)
