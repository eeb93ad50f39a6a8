"""A `match` statement as branches, so that its values and guards may depend on sizes and data.

match subject:                    match subject:
    case [1, n] if test: a            case [first, n]: fits = True
    case _: b               ->        case _: fits = False
                                  if fits and first == 1 and test: a
                                  else: b
"""

from __future__ import annotations

import ast
from typing import Any

from onnxscript_ops.capture.control_flow import liveness
from onnxscript_ops.capture.effects.snapshot import GENERATED


def as_branches(function: ast.FunctionDef) -> None:
    _Matches(function).generic_visit(function)


class _Matches(ast.NodeTransformer):
    def __init__(self, function: ast.FunctionDef) -> None:
        self._function = function

    def visit_FunctionDef(self, node: ast.AST) -> ast.AST:
        return node

    visit_AsyncFunctionDef = visit_ClassDef = visit_FunctionDef

    def visit_Match(self, node: ast.Match) -> Any:
        subject = _name("subject", node)
        taken = self._bound_elsewhere(node)
        self.generic_visit(node)
        rest: list[ast.stmt] = []
        for case in reversed(node.cases):
            rest = _case(case, subject, rest, taken)
        return [
            _at(ast.Assign([ast.Name(subject, ast.Store())], node.subject), node.subject),
            *rest,
        ]

    def _bound_elsewhere(self, node: ast.Match) -> frozenset[str]:
        """The names that are bound outside the patterns, which a failed case must not overwrite."""
        own = {x for case in node.cases for x in ast.walk(case.pattern)}
        names = {x.arg for x in ast.walk(self._function.args) if isinstance(x, ast.arg)}
        for x in liveness.within(self._function.body):
            if isinstance(x, ast.Global | ast.Nonlocal):
                names.update(x.names)
            elif x not in own:
                names |= liveness.bound_by(x)
        return frozenset(names)


def _case(
    case: ast.match_case, subject: str, rest: list[ast.stmt], taken: frozenset[str]
) -> list[ast.stmt]:
    pattern, values = case.pattern, _Values()
    if not liveness.bound([pattern]) & taken:
        pattern = values.visit(pattern)
    tests = [*values.tests, *filter(None, [case.guard])]
    cases = [ast.match_case(pattern, None, [_at(ast.Pass(), pattern)])]
    if not _always_fits(pattern):
        fits = _name("fits", case.pattern)

        def setting(value: bool) -> list[ast.stmt]:
            return [_at(ast.Assign([ast.Name(fits, ast.Store())], ast.Constant(value)), pattern)]

        cases[0].body = setting(True)
        cases.append(ast.match_case(_at(ast.MatchAs(), pattern), None, setting(False)))
        tests.insert(0, _at(ast.Name(fits, ast.Load()), pattern))
    binding = _at(ast.Match(ast.Name(subject, ast.Load()), cases), case.pattern)
    if not tests:
        return [binding, *case.body]
    test = tests[0] if len(tests) == 1 else _at(ast.BoolOp(ast.And(), tests), case.pattern)
    branch = _at(ast.If(test, case.body, rest), case.pattern)
    last: Any = (rest or case.body)[-1]
    branch.end_lineno, branch.end_col_offset = last.end_lineno, last.end_col_offset
    return [binding, branch]


def _always_fits(pattern: ast.pattern) -> bool:
    if isinstance(pattern, ast.MatchOr):
        return _always_fits(pattern.patterns[-1])
    return isinstance(pattern, ast.MatchAs) and (
        not pattern.pattern or _always_fits(pattern.pattern)
    )


class _Values(ast.NodeTransformer):
    """Replaces each value in a pattern by a capture, and collects the comparisons."""

    def __init__(self) -> None:
        self.tests: list[ast.expr] = []

    def visit_MatchValue(self, node: ast.MatchValue) -> ast.AST:
        return self._one_of(node, [node])

    def visit_MatchOr(self, node: ast.MatchOr) -> ast.AST:
        are_values = all(isinstance(x, ast.MatchValue) for x in node.patterns)
        return self._one_of(node, node.patterns) if are_values else node

    def _one_of(self, node: ast.pattern, options: list[Any]) -> ast.AST:
        name = _name("value", node)
        tests: list[ast.expr] = [
            _at(ast.Compare(ast.Name(name, ast.Load()), [ast.Eq()], [x.value]), x) for x in options
        ]
        self.tests.append(tests[0] if len(tests) == 1 else _at(ast.BoolOp(ast.Or(), tests), node))
        return _at(ast.MatchAs(name=name), node)


def _name(role: str, node: Any) -> str:
    return f"{GENERATED}{role}_{node.lineno}_{node.col_offset}"


def _at(new: Any, place: ast.AST) -> Any:
    return ast.fix_missing_locations(ast.copy_location(new, place))
