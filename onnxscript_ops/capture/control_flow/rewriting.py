"""Rewrites one function, so that its branches and loops are calls of a Site's methods.

    if test:                  def then(): nonlocal y; y = a
        y = a         ->      def otherwise(): nonlocal y; y = b
    else:                     site.branch(test, then, otherwise)
        y = b

A block that returns, breaks or continues gives an Exit instead. Every node keeps its position.
"""

from __future__ import annotations

import ast
import itertools
from collections.abc import Callable, Collection, Sequence
from typing import Any

from onnxscript_ops.capture.control_flow import liveness, matching, tails
from onnxscript_ops.capture.control_flow.liveness import within
from onnxscript_ops.capture.effects.snapshot import GENERATED

Function = ast.FunctionDef | ast.Lambda
_JUMPS = (ast.Break, ast.Continue)
_BOUND_TO_A_FRAME = (ast.Yield, ast.YieldFrom, ast.Await, ast.NamedExpr)
_ITEM = f"{GENERATED}item"


def span(node: Any) -> tuple[int, int, int, int]:
    return node.lineno, node.end_lineno, node.col_offset, node.end_col_offset


def _exits(nodes: Sequence[ast.AST], in_loop: bool = False) -> bool:
    """Whether control may leave the statements by `return`, `break` or `continue`."""
    for node in nodes:
        if isinstance(node, ast.Return) or (isinstance(node, _JUMPS) and not in_loop):
            return True
        if isinstance(node, ast.For | ast.While):
            if _exits(node.body, in_loop=True) or _exits(node.orelse, in_loop):
                return True
        elif not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef | ast.expr):
            if _exits(list(ast.iter_child_nodes(node)), in_loop):
                return True
    return False


def _always_exits(block: Sequence[ast.stmt]) -> bool:
    last = block[-1] if block else None
    if isinstance(last, ast.If):
        return _always_exits(last.body) and _always_exits(last.orelse)
    return isinstance(last, (ast.Return, ast.Raise, *_JUMPS))


def _only_raises(block: Sequence[ast.stmt]) -> bool:
    return bool(block) and isinstance(block[-1], ast.Raise) and not _exits(block)


def _keeps_its_statements(function: ast.FunctionDef) -> bool:
    """Whether moving the function's statements into nested functions would change their meaning."""
    for node in within(function.body):
        if isinstance(node, ast.Yield | ast.YieldFrom):
            return True
        if isinstance(node, ast.Name) and node.id in ("locals", "eval", "exec"):
            return True
        if isinstance(node, ast.Try | ast.TryStar) and _exits([node]):
            if node.orelse or _exits(node.finalbody):
                return True
    return False


def _lambda(body: ast.expr, *parameters: str) -> ast.Lambda:
    return ast.copy_location(ast.Lambda(_signature(*parameters), body), body)


def _signature(*parameters: str) -> ast.arguments:
    return ast.arguments([], [ast.arg(name) for name in parameters], None, [], [], None, [])


def _load(name: str) -> ast.Name:
    return ast.Name(name, ast.Load())


class Rewriter(ast.NodeTransformer):
    """Rewrites one function's syntax tree.

    `site(node, **facts)` gives a string that will be replaced by that node's Site. `deciding` has
    the spans of the expressions with guards inside them. A span after "tail" is that of a statement
    into which the rest of the function is duplicated.
    """

    def __init__(
        self,
        function: Function,
        site: Callable[..., str],
        deciding: Collection[tuple[Any, ...]],
    ) -> None:
        self._function, self._site, self._deciding = function, site, deciding
        self._serial = itertools.count()

    def rewrite(self) -> None:
        function = self._function
        if isinstance(function, ast.Lambda):
            function.body = self.visit(function.body)
        elif _keeps_its_statements(function):
            function.body = [self.visit(statement) for statement in function.body]
        else:
            self._rewrite_statements(function)

    def _rewrite_statements(self, function: ast.FunctionDef) -> None:
        last = ast.copy_location(ast.Return(None), function.body[-1])
        matching.as_branches(function)
        body = tails.duplicated([*tails.with_short_chains(function.body), last], self._takes_tail)
        declarations = [
            node for node in within(body) if isinstance(node, ast.Global | ast.Nonlocal)
        ]
        self._globals = {n for d in declarations if isinstance(d, ast.Global) for n in d.names}
        outside = {name for declaration in declarations for name in declaration.names}
        parameters = {node.arg for node in ast.walk(function.args) if isinstance(node, ast.arg)}
        self._assigned = liveness.bound(body)
        self._private = (self._assigned | parameters) - liveness.seen_elsewhere(body)
        self._live = liveness.Liveness(body).after
        self._catches_unbound = liveness.catches_unbound(body)
        branching = (x for x in within(body) if isinstance(x, ast.If | ast.For | ast.While))
        self._unaliased: dict[ast.stmt, list[frozenset[str]]] = {
            node: [liveness.unaliased(body, node, only_lists) for only_lists in (True, False)]
            for node in branching
        }
        # A nested function can assign only those variables that this one is seen to have.
        targets: Any = [ast.Name(name, ast.Store()) for name in sorted(self._assigned - outside)]
        never = [ast.If(ast.Constant(False), [ast.Assign(targets, ast.Constant(None))], [])]
        block, name = self._define(self._block(body, frozenset()), function)
        result = self._call("result", function, ast.Call(name, [], []))
        function.body = [*declarations, *never * bool(targets), block, ast.Return(result)]

    def _takes_tail(self, node: ast.AST) -> bool:
        return isinstance(node, ast.stmt) and ("tail", *span(node)) in self._deciding

    def _call(self, method: str, at: Any, *args: ast.expr, **facts: Any) -> ast.Call:
        function = ast.Attribute(ast.Constant(self._site(at, **facts)), method, ast.Load())
        call = ast.Call(function, list(args), [])
        place = getattr(at, "test", None) or getattr(at, "iter", None) or at
        for node in (function.value, function, call):  # a frame reports the line where these end
            node.lineno = node.end_lineno = place.lineno
            node.col_offset = node.end_col_offset = place.col_offset
        return call

    def _define(self, body: list[ast.stmt], at: Any, *parameters: str) -> tuple[ast.stmt, ast.Name]:
        name = f"{GENERATED}{next(self._serial)}"
        assigned = liveness.bound(body) & self._assigned
        scopes = (ast.Global, assigned & self._globals), (ast.Nonlocal, assigned - self._globals)
        declared: list[ast.stmt] = [kind(sorted(names)) for kind, names in scopes if names]
        definition = ast.parse(f"def {name}({', '.join(parameters)}): pass").body[0]
        for node in ast.walk(definition):
            ast.copy_location(node, at)
        definition.body = [*declared, *body] or definition.body  # type: ignore[attr-defined]
        return definition, _load(name)

    def _facts(self, node: ast.stmt, live: frozenset[str]) -> dict[str, Any]:
        lists, unaliased = self._unaliased.get(node, [frozenset()] * 2)
        return {
            "private": self._private,
            "live": live | self._live.get(node, live),
            "lists": lists & self._private,
            "unaliased": unaliased & self._private,
            "catches_unbound": self._catches_unbound,
        }

    def _block(self, block: Sequence[ast.stmt], live: frozenset[str]) -> list[ast.stmt]:
        """Rewrite a block. `live` has the variables that are live after it."""
        done: list[ast.stmt] = []
        for index, node in enumerate(block):
            rest = list(block[index + 1 :])
            if isinstance(node, (ast.Return, *_JUMPS)):
                value = self.visit(getattr(node, "value", None) or ast.Constant(None))
                exit_ = self._call("exit", node, ast.Constant(type(node).__name__), value)
                return [*done, ast.copy_location(ast.Return(exit_), node)]
            if not _exits([node]):
                done += self._statement(node, frozenset())
                continue
            exits = [at for at, later in enumerate(rest) if _exits([later])]
            if len(exits) > tails.LONGEST_CHAIN:  # split in half, to limit the nesting of Ifs
                cut = exits[len(exits) // 2]
                before = live | liveness.read(*rest[cut:])
                facts = self._facts(node, live) | {"live": before}
                first, run_first = self._define(self._block([node, *rest[:cut]], before), node)
                after, run_rest = self._define(self._block(rest[cut:], live), node)
                outcome = self._call("unless_exited", rest[cut], run_first, run_rest, **facts)
                return [*done, first, after, ast.Return(outcome)]
            if isinstance(node, ast.If) and rest:  # the rest belongs to the arm that goes on
                if _always_exits(node.body):
                    node.orelse, rest = [*node.orelse, *rest], []
                elif _always_exits(node.orelse):
                    node.body, rest = [*node.body, *rest], []
            if not rest:
                return [*done, *self._statement(node, live, returns=True)]
            first, run_first = self._define(self._statement(node, live, returns=True), node)
            after, run_rest = self._define(self._block(rest, live), node)
            facts = self._facts(node, live)
            outcome = self._call("unless_exited", node, run_first, run_rest, **facts)
            return [*done, first, after, ast.Return(outcome)]
        return done

    def _statement(self, node: ast.stmt, live: frozenset[str], returns: bool = False) -> list[Any]:
        if isinstance(node, ast.Assert):
            error = ast.Call(_load("AssertionError"), [node.msg] if node.msg else [], [])
            failing = [ast.copy_location(ast.Raise(ast.copy_location(error, node), None), node)]
            node = ast.copy_location(ast.If(node.test, [], failing), node)  # type: ignore[arg-type]
        facts = self._facts(node, live)
        live = facts["live"]
        if tails.is_fork(node):
            parts = [self._define(self._block(node.body, live), node)]  # type: ignore[attr-defined]
            call = self._call("forked", node, parts[0][1], is_fork=True, **facts)
        elif isinstance(node, ast.If):
            test = self._test(node.test)
            if _only_raises(node.body) or _only_raises(node.orelse):
                facts["raising"] = _only_raises(node.body)
            parts = [self._define(self._block(arm, live), node) for arm in (node.body, node.orelse)]
            call = self._call("branch", node, test, *(name for _, name in parts), **facts)
        elif isinstance(node, ast.For | ast.While):
            if isinstance(node, ast.For):
                binding = ast.copy_location(ast.Assign([node.target], _load(_ITEM)), node.target)
                body = [self.visit(binding), *self._block(node.body, live)]
                parts, method = [self._define(body, node, _ITEM)], "for_loop"
                given = [self.visit(node.iter)]
            else:
                tested = ast.copy_location(ast.Return(self._test(node.test)), node.test)
                blocks: list[Any] = [[tested], self._block(node.body, live)]
                parts = [self._define(block, node) for block in blocks]
                method, given = "while_loop", []
            if node.orelse:
                parts.append(self._define(self._block(node.orelse, live), node))
            call = self._call(method, node, *given, *(name for _, name in parts), **facts)
        else:
            return self._other(node, live)
        last = ast.copy_location((ast.Return if returns else ast.Expr)(call), call)
        return [*(definition for definition, _ in parts), last]

    def _other(self, node: Any, live: frozenset[str]) -> list[ast.stmt]:
        if isinstance(node, ast.Global | ast.Nonlocal):
            return [ast.Pass()]
        if isinstance(node, ast.AnnAssign):  # a nonlocal variable may have no annotation
            plain = ast.Assign([node.target], node.value) if node.value else ast.Pass()
            return [self.visit(ast.copy_location(plain, node))]
        if not isinstance(node, ast.With | ast.Try | ast.TryStar | ast.Match):
            return [self.visit(node)]
        live |= liveness.read(node)
        for item in getattr(node, "items", ()):
            item.context_expr = self.visit(item.context_expr)
        for holder in (node, *getattr(node, "handlers", ()), *getattr(node, "cases", ())):
            for field in ("body", "orelse", "finalbody"):
                if block := getattr(holder, field, None):
                    setattr(holder, field, self._block(block, live))
        return [node]

    def _test(self, node: ast.expr) -> ast.expr:
        """Rewrite an expression of which only the truth matters."""
        if isinstance(node, ast.BoolOp) and _can_be_deferred(*node.values[1:]):
            operands = [self._call("truth", node, self._test(value)) for value in node.values]
            return self._chain(node, node.op, operands)
        if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not):
            return self._call("negation", node, self._test(node.operand))
        return self.visit(node)

    def _chain(self, at: ast.expr, operator: ast.boolop, operands: Sequence[ast.expr]) -> ast.expr:
        method = "both" if isinstance(operator, ast.And) else "either"
        *others, result = operands
        for operand in reversed(others):
            result = self._call(method, at, operand, _lambda(result))
        return result

    def visit_FunctionDef(self, node: ast.AST) -> ast.AST:
        return node

    visit_AsyncFunctionDef = visit_ClassDef = visit_Lambda = visit_TypeAlias = visit_FunctionDef

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.AST:
        is_plain = _can_be_deferred(*node.values[1:])
        self.generic_visit(node)
        return self._chain(node, node.op, node.values) if is_plain else node

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        return self._test(node) if isinstance(node.op, ast.Not) else self.generic_visit(node)

    def visit_IfExp(self, node: ast.IfExp) -> ast.AST:
        if not _can_be_deferred(node.body, node.orelse):
            return self.generic_visit(node)
        arms = (_lambda(self.visit(arm)) for arm in (node.body, node.orelse))
        return self._call("branch", node, self._test(node.test), *arms)

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        if len(node.ops) == 1 and isinstance(node.ops[0], ast.In | ast.NotIn):
            is_literal = isinstance(node.comparators[0], ast.Tuple | ast.List | ast.Set)
            decides = ast.Constant(is_literal or span(node) in self._deciding)
            operands = map(self.visit, (node.left, node.comparators[0]))
            found = self._call("membership", node, *operands, decides)
            return found if isinstance(node.ops[0], ast.In) else self._call("negation", node, found)
        if len(node.ops) == 1 and isinstance(node.ops[0], ast.Is | ast.IsNot):
            if not _is_none(node.comparators[0]):
                found = self._call(
                    "identical", node, *map(self.visit, (node.left, *node.comparators))
                )
                return (
                    found
                    if isinstance(node.ops[0], ast.Is)
                    else self._call("negation", node, found)
                )
        return self._forked(node, self.generic_visit)

    def visit_JoinedStr(self, node: ast.JoinedStr) -> ast.AST:
        def part(x: ast.expr) -> ast.expr:
            if not isinstance(x, ast.FormattedValue):
                return x
            spec = self.visit(x.format_spec) if x.format_spec else ast.Constant("")
            return self._call("field", node, self.visit(x.value), ast.Constant(x.conversion), spec)

        return self._call("joined", node, *map(part, node.values))

    def visit_Subscript(self, node: ast.Subscript) -> ast.AST:
        def item(x: ast.expr) -> ast.expr:
            may_be_a_list = isinstance(x, ast.Name | ast.Call | ast.ListComp)
            return self._call("index", x, self.visit(x)) if may_be_a_list else self.visit(x)

        def indexed(node: Any) -> ast.AST:
            node.value = self.visit(node.value)
            if isinstance(node.ctx, ast.Load) and (name := _around_one_field(node.slice)):
                return self._call("by_name", node, node.value, *map(self.visit, name))
            parts = node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]
            if not any(isinstance(x, ast.Slice) for x in parts):
                if not all(isinstance(x, ast.Constant) for x in parts):
                    method = "subscripted" if isinstance(node.ctx, ast.Load) else "assigned"
                    node.value = self._call(method, node, node.value)
            if isinstance(node.slice, ast.Tuple):
                node.slice.elts = list(map(item, node.slice.elts))
            else:
                node.slice = item(node.slice)
            return node

        return self._forked(node, indexed)

    def visit_Dict(self, node: ast.Dict | ast.DictComp) -> ast.AST:
        return self._call("table", node, self.generic_visit(node))  # type: ignore[arg-type]

    visit_DictComp = visit_Dict

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        if isinstance(node.op, ast.Mod):
            node.left = self._call("left_of_modulo", node, self.visit(node.left))
            node.right = self.visit(node.right)
            return self._forked(node, lambda visited: visited)
        return self._forked(node, self.generic_visit)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        def symbolic(call: Any) -> ast.AST:
            self.generic_visit(call)
            if isinstance(call.func, ast.Name) and call.func.id == "super" and not call.args:
                first = [*self._function.args.posonlyargs, *self._function.args.args][0]
                call.args = [_load("__class__"), _load(first.arg)]
            call.func = self._call("symbolic", call, call.func)
            decides = ast.Constant(span(call) in self._deciding)

            def checked(x: ast.expr) -> ast.expr:
                is_plain = isinstance(x, ast.Starred | ast.Constant)
                return x if is_plain else self._call("argument", call, x, decides)

            call.args = list(map(checked, call.args))
            for keyword in (keyword for keyword in call.keywords if keyword.arg):
                keyword.value = checked(keyword.value)
            return call

        return self._forked(node, symbolic)

    def _forked(self, node: ast.expr, visit: Callable[[Any], Any]) -> Any:
        """Rewrite an expression. One with a guard inside it is traced once for each outcome."""
        decides = span(node) in self._deciding or len(getattr(node, "ops", ())) > 1
        is_read = isinstance(getattr(node, "ctx", ast.Load()), ast.Load)
        decides = decides and is_read and _can_be_deferred(node)
        result = visit(node)
        return self._call("forked", node, _lambda(result)) if decides else result

    def visit_ListComp(self, node: ast.ListComp | ast.GeneratorExp) -> ast.AST:
        has_closure = any(isinstance(inner, ast.Lambda) for inner in ast.walk(node))
        is_plain = _can_be_deferred(node) and not node.generators[0].is_async and not has_closure
        is_filtered = is_plain and isinstance(node, ast.ListComp) and node.generators[-1].ifs
        if is_filtered:
            tests, node.generators[-1].ifs = node.generators[-1].ifs, []
            both = ast.copy_location(ast.BoolOp(ast.And(), tests), tests[0])
            test = self._test(both if len(tests) > 1 else tests[0])
        self.generic_visit(node)
        if not is_plain:
            return node
        source, node.generators[0].iter = (
            node.generators[0].iter,
            ast.Tuple([_load(_ITEM)], ast.Load()),
        )
        method = "listed" if isinstance(node, ast.ListComp) else "generated"
        items: ast.expr = node
        if is_filtered:
            node.elt = self._call("filtered", node, test, _lambda(node.elt))
            items = self._call("chained", node, node)
        return self._call(method, node, source, _lambda(items, _ITEM))

    visit_GeneratorExp = visit_ListComp


def _can_be_deferred(*nodes: ast.AST) -> bool:
    return not any(isinstance(x, _BOUND_TO_A_FRAME) for node in nodes for x in ast.walk(node))


def _is_none(node: ast.expr) -> bool:
    return isinstance(node, ast.Constant) and node.value is None


def _around_one_field(node: ast.expr) -> tuple[ast.expr, ast.expr, ast.expr] | None:
    """For `f"expert_{i}"`: the text before its one plain field, that field, and the text after."""
    parts = node.values if isinstance(node, ast.JoinedStr) else []
    fields = [x for x in parts if isinstance(x, ast.FormattedValue)]
    if len(fields) != 1 or fields[0].format_spec or fields[0].conversion >= 0:
        return None
    at, nothing = parts.index(fields[0]), ast.Constant("")
    return (parts[:at] or [nothing])[0], fields[0].value, (parts[at + 1 :] or [nothing])[0]
