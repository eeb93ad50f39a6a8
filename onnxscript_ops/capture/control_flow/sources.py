"""Finds the source of a running function, compiles its rewritten form, and puts that in place."""

from __future__ import annotations
import __future__

import ast
import contextlib
import contextvars
import copy
import dis
import functools
import gc
import linecache
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from onnxscript_ops.capture.control_flow.rewriting import Function, span

_SCAFFOLD = "scaffold"
_rewrite: contextvars.ContextVar[Any] = contextvars.ContextVar("rewrite", default=None)


class Definition(NamedTuple):
    """A function or a lambda in a file."""

    file: str
    span: tuple[int, int, int, int]


@functools.lru_cache(32)
def _parsed(source: str) -> ast.Module:
    return ast.parse(source)


def _source(file: str) -> str:
    return "".join(linecache.getlines(file))


def _contains(node: Any, position: dis.Positions) -> bool:
    start, end = (
        (position.lineno, position.col_offset),
        (position.end_lineno, position.end_col_offset),
    )
    return (node.lineno, node.col_offset) <= start and end <= (node.end_lineno, node.end_col_offset)


def path_to(file: str, position: dis.Positions, tree: ast.AST | None = None) -> list[Any]:
    """The nodes round a position, outermost first. There are none without the source."""
    if None in position:
        return []
    try:
        pending = [tree or _parsed(_source(file))]
    except SyntaxError:
        return []
    path = []
    while pending:
        node = pending.pop()
        if not hasattr(node, "lineno"):
            pending += ast.iter_child_nodes(node)
        elif _contains(node, position):
            path.append(node)
            pending = list(ast.iter_child_nodes(node))
    return path


def definition_at(file: str, position: dis.Positions) -> Definition | None:
    functions = [node for node in path_to(file, position) if isinstance(node, Function)]
    return Definition(file, span(functions[-1])) if functions else None


def can_fork(file: str, position: dis.Positions) -> bool:
    """Whether the position is that of a call or an operation, which may decide out of sight."""
    kinds = ast.Call | ast.Compare | ast.BinOp | ast.Subscript
    return any(isinstance(x, kinds) and span(x) == position for x in path_to(file, position)[-2:])


def _is_code_of(code: CodeType, node: Function) -> bool:
    first = min(x.lineno for x in (node, *getattr(node, "decorator_list", ())))
    if (code.co_name, code.co_firstlineno) != (getattr(node, "name", "<lambda>"), first):
        return False
    if isinstance(node, ast.FunctionDef):
        return True
    places = [dis.Positions(*place) for place in code.co_positions() if place[2] or place[3]]
    inner = [x.body for x in ast.walk(node.body) if isinstance(x, ast.Lambda)]
    return all(_contains(node.body, place) for place in places) and not any(
        all(_contains(body, place) for place in places) for body in inner
    )


def _compiled(node: Function, like: CodeType, owner: str | None) -> CodeType:
    """The function's code, with the same free variables and private names as `like` has."""
    inner: Any = node
    if isinstance(node, ast.Lambda):
        inner = ast.copy_location(ast.Expr(node), node)
    else:
        node.decorator_list, node.returns = [], None
    node.args.defaults, node.args.kw_defaults = [], [None] * len(node.args.kw_defaults)
    lines = f"class {owner or _SCAFFOLD}:\n def {_SCAFFOLD}({', '.join(like.co_freevars)}): pass"
    tree: Any = ast.parse(lines)
    scaffold = tree.body[0].body[0]
    # Or else a function that calls itself would find its name in the scaffold.
    is_global = isinstance(node, ast.FunctionDef) and node.name not in like.co_freevars
    scaffold.body = [ast.Global([node.name]), inner] if is_global else [inner]  # type: ignore[union-attr]
    tree.body = tree.body if owner else [scaffold]
    flags = like.co_flags & __future__.annotations.compiler_flag
    code = compile(ast.fix_missing_locations(tree), like.co_filename, "exec", flags, True)
    for _ in range(3 if owner else 2):
        code = [const for const in code.co_consts if isinstance(const, CodeType)][-1]
    return code.replace(co_qualname=like.co_qualname)


def _operations(code: CodeType) -> set[Any]:
    found = set()
    for step in dis.get_instructions(code):
        if isinstance(step.argval, CodeType):
            found |= _operations(step.argval)
        elif step.opname.startswith(("LOAD_CONST", "LOAD_GLOBAL", "BINARY_OP", "COMPARE_OP")):
            is_set = isinstance(step.argval, frozenset)
            found.add((step.argval if is_set else repr(step.argval), step.positions))
    return found


def _is_source_of(code: CodeType, node: Function, owner: str | None) -> bool:
    """A file may have been edited since it was imported. Test runners rewrite assertions."""
    asserts = [inner for inner in ast.walk(node) if isinstance(inner, ast.Assert)]
    missing = _operations(_compiled(node, code, owner)) - _operations(code)
    return all(
        text == "None" or None in place or any(_contains(inner, place) for inner in asserts)
        for text, place in missing
    )


def with_constants(code: CodeType, change: Callable[[Any], Any]) -> CodeType:
    changed = tuple(map(change, code.co_consts))
    is_same = all(a is b for a, b in zip(changed, code.co_consts))
    return code if is_same else code.replace(co_consts=changed)


def _find(definition: Definition, source: str) -> tuple[Function, str | None]:
    """A copy of the definition's node that may be changed, and the class round it."""
    line, end_line, column, end_column = definition.span
    position = dis.Positions(line, end_line, column, end_column)
    path = path_to(definition.file, position, _parsed(source))
    classes = [node.name for node in path if isinstance(node, ast.ClassDef)]
    node = next(node for node in reversed(path) if isinstance(node, Function))
    return node, classes[-1] if classes else None


@contextlib.contextmanager
def rewritten(
    definitions: list[Definition],
    rewrite: Callable[[str, Function], None],
    finish: Callable[[CodeType], CodeType],
) -> Iterator[None]:
    """Each function object that runs, or makes, one of the definitions has its rewritten code."""
    files = {definition.file for definition in definitions}
    nodes = {definition: _find(definition, _source(definition.file)) for definition in definitions}

    @functools.cache
    def new_code(code: CodeType, file: str) -> CodeType:
        for definition, (node, owner) in nodes.items():
            if definition.file == file and _is_code_of(code, node):
                if _is_source_of(code, copy.deepcopy(node), owner):
                    own = copy.deepcopy(node)
                    inner = [x for x in ast.walk(own) if isinstance(x, Function)]
                    for function in reversed(inner):
                        if Definition(file, span(function)) in nodes:
                            rewrite(file, function)
                    if (new := _compiled(own, code, owner)).co_freevars == code.co_freevars:
                        return finish(new)
        return with_constants(code, lambda x: new_code(x, file) if isinstance(x, CodeType) else x)

    functions = (x for x in (gc.get_objects() if files else ()) if type(x) is FunctionType)
    originals = [(x, x.__code__) for x in functions if x.__code__.co_filename in files]
    token = _rewrite.set(new_code)
    try:
        for function, code in originals:
            function.__code__ = new_code(code, code.co_filename)
        yield
    finally:
        _rewrite.reset(token)
        for function, code in originals:
            function.__code__ = code


def as_rewritten(function: Any) -> Any:
    """For a function that is compiled during a capture, and so was not there to be rewritten."""
    if (new_code := _rewrite.get()) is not None:
        function.__code__ = new_code(function.__code__, function.__code__.co_filename)
    return function
