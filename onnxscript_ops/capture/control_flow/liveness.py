"""Which variables of a function may still be read after each of its statements."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence

_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)
Names = frozenset[str]


def within(nodes: Sequence[ast.AST]) -> Iterator[ast.AST]:
    """The nodes and their descendants, but not what is inside a function or a class."""
    for node in nodes:
        yield node
        if not isinstance(node, _SCOPES):
            yield from within(list(ast.iter_child_nodes(node)))


def read(*nodes: ast.AST | None) -> Names:
    names = set()
    for node in (inner for outer in nodes if outer is not None for inner in ast.walk(outer)):
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Store):
            names.add(node.id)
        elif isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
            names.add(node.target.id)
    return frozenset(names)


def bound(nodes: Sequence[ast.AST]) -> Names:
    """The names that are assigned in this scope."""
    names: set[str] = set()
    private: set[ast.AST] = set()
    for node in within(nodes):
        if isinstance(node, ast.comprehension):
            private.update(ast.walk(node.target))
        elif node not in private:
            names |= bound_by(node)
        private.update(getattr(node, "type_params", ()))
    return frozenset(names)


def bound_by(node: ast.AST) -> set[str]:
    """The name that the node itself assigns, if any."""
    if isinstance(node, ast.Name):
        return set() if isinstance(node.ctx, ast.Load) else {node.id}
    if isinstance(node, ast.alias):
        return {(node.asname or node.name).partition(".")[0]}
    name = getattr(node, "name", None) or getattr(node, "rest", None)
    return {name} if isinstance(name, str) else set()


def seen_elsewhere(body: Sequence[ast.stmt]) -> Names:
    """The names that a closure, a handler or an enclosing scope may read at any time."""
    names: set[str] = set()
    for node in within(body):
        if isinstance(node, (*_SCOPES, ast.GeneratorExp)):
            names |= read(node)
        elif isinstance(node, ast.Try | ast.TryStar):
            names |= read(*node.handlers, *node.finalbody)
        elif isinstance(node, ast.Nonlocal | ast.Global):
            names.update(node.names)
    return frozenset(names)


class Liveness:
    def __init__(self, body: Sequence[ast.stmt]) -> None:
        #: The live variables after each statement. Those after a loop include what its next
        #: iteration reads.
        self.after: dict[ast.stmt, Names] = {}
        self._block(body, frozenset(), frozenset())

    def _block(self, block: Sequence[ast.stmt], live: Names, at_jump: Names) -> Names:
        for statement in reversed(block):
            live = self._statement(statement, live, at_jump)
        return live

    def _statement(self, node: ast.stmt, live: Names, at_jump: Names) -> Names:
        self.after[node] = live
        if isinstance(node, ast.Return | ast.Raise):
            return read(node)
        if isinstance(node, ast.Break | ast.Continue):
            return at_jump
        if isinstance(node, ast.If):
            if any(isinstance(inner, ast.Break | ast.Continue) for inner in within([node])):
                self.after[node] |= at_jump
            arms = (self._block(arm, live, at_jump) for arm in (node.body, node.orelse))
            return read(node.test).union(*arms)
        if isinstance(node, ast.For | ast.While):
            is_for = isinstance(node, ast.For)
            head = live | self._block(node.orelse, live, at_jump)
            head |= read(node.target if is_for else node.test)  # type: ignore[union-attr]
            assigned = _assigned(node.target) if isinstance(node, ast.For) else frozenset()
            while (more := head | self._block(node.body, head, head) - assigned) != head:
                head = more
            self.after[node] = head
            return head | read(getattr(node, "iter", None))
        if isinstance(node, ast.Assign):
            return live.difference(*map(_assigned, node.targets)) | read(node)
        if isinstance(node, ast.With):
            return self._block(node.body, live, at_jump) | read(*node.items)
        live |= read(node)
        for inner in ast.iter_child_nodes(node):  # the blocks of `try` and `match`
            block = [inner] if isinstance(inner, ast.stmt) else getattr(inner, "body", [])
            if isinstance(block, list) and not isinstance(node, _SCOPES):
                self._block(block, live, at_jump)
        return live


def _assigned(target: ast.expr) -> Names:
    if isinstance(target, ast.Tuple | ast.List):
        return frozenset().union(*map(_assigned, target.elts))
    return frozenset([target.id] if isinstance(target, ast.Name) else [])


def unaliased(body: Sequence[ast.stmt], until: ast.stmt, only_lists: bool) -> Names:
    """The variables to whose object nothing else refers, up to the end of a statement."""
    made, escaped, is_new = set(), set(), _is_new_list if only_lists else _is_new_object
    harmless: set[ast.AST] = set()
    for node in within(body):
        if isinstance(node, ast.Assign | ast.AnnAssign):
            targets = getattr(node, "targets", None) or [node.target]  # type: ignore[union-attr]
            pairs = [(targets[0], node.value)] * (len(targets) == 1)
            if pairs and isinstance(targets[0], ast.Tuple) and isinstance(node.value, ast.Tuple):
                pairs = list(zip(targets[0].elts, node.value.elts))
            for target, value in pairs:
                if isinstance(target, ast.Name) and is_new(value):
                    made.add(target.id)
                    harmless.add(target)
        elif isinstance(node, ast.Attribute | ast.Subscript):
            harmless.add(node.value)
        elif isinstance(node, ast.AugAssign):
            harmless.add(node.target)
        elif isinstance(node, ast.BinOp):
            harmless.update((node.left, node.right))
        elif isinstance(node, ast.If | ast.IfExp | ast.While | ast.UnaryOp):
            harmless.add(getattr(node, "test", None) or node.operand)  # type: ignore[union-attr]
        elif isinstance(node, ast.Call) and ast.unparse(node.func).split(".")[-1] in _READERS:
            harmless.update(node.args)
        elif isinstance(node, ast.Name) and node not in harmless:
            escaped.update([node.id] if node.lineno <= (until.end_lineno or 0) else [])
    return frozenset(made - escaped)


_READERS = (
    "len",
    "stack",
    "cat",
    "concat",
    "sum",
    "sorted",
    "tensor",
    "max",
    "min",
    "vstack",
    "hstack",
)


def _is_new_list(value: ast.expr | None) -> bool:
    is_call = isinstance(value, ast.Call) and ast.unparse(value.func) == "list"
    return is_call or isinstance(value, ast.List | ast.ListComp)


def _is_new_object(value: ast.expr | None) -> bool:
    return _is_new_list(value) or isinstance(value, ast.Call | ast.BinOp | ast.Dict | ast.DictComp)


def catches_unbound(body: Sequence[ast.stmt]) -> bool:
    kinds = [x.type for x in within(body) if isinstance(x, ast.ExceptHandler)]
    suppressed = [x.context_expr for x in within(body) if isinstance(x, ast.withitem)]
    names = {"NameError", "UnboundLocalError", "Exception", "BaseException"}
    return None in kinds or bool(read(*kinds, *suppressed) & names)
