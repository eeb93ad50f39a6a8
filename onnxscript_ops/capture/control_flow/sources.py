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
import os
import sys
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any, NamedTuple

from onnxscript_ops.capture.control_flow import bytecode
from onnxscript_ops.capture.control_flow.rewriting import Function, span
from onnxscript_ops.capture.effects.contents import UNDEFINED

_SCAFFOLD = "scaffold"
_PYTEST = "_pytest.assertion.rewrite"
_rewrite: contextvars.ContextVar[Any] = contextvars.ContextVar("rewrite", default=None)


class Definition(NamedTuple):
    """A function or a lambda in a file."""

    file: str
    span: tuple[int, int, int, int]


@functools.lru_cache(32)
def _parsed(source: str) -> ast.Module:
    return ast.parse(source)


def _source(file: str) -> str:
    return "".join(linecache.getlines(file) or _lines_of_no_file(file))


def _lines_of_no_file(file: str) -> list[str]:
    """The source of a module in a zip archive, or of code typed at the interactive prompt."""
    for module in list(sys.modules.values()):
        if type(module) is ModuleType and vars(module).get("__file__") == file:
            return linecache.getlines(file, vars(module))
    typed = getattr(linecache, "_interactive_cache", {}) if file != "<string>" else {}
    return next((entry[2] for key, entry in typed.items() if key[0] == file), [])


def _contains(node: Any, position: dis.Positions) -> bool:
    start, end = (
        (position.lineno, position.col_offset),
        (position.end_lineno, position.end_col_offset),
    )
    return (node.lineno, node.col_offset) <= start and end <= (node.end_lineno, node.end_col_offset)


def path_to(file: str, position: dis.Positions, tree: ast.AST | None = None) -> list[Any]:
    """The syntax nodes that enclose a position, outermost first. Empty if there is no source."""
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


def path_in_function(frame: FrameType) -> list[ast.AST]:
    """The syntax nodes that enclose the frame's instruction, from its function inwards."""
    path = path_to(frame.f_code.co_filename, bytecode.position(frame.f_code, frame.f_lasti))
    starts = [index for index, node in enumerate(path) if isinstance(node, Function)]
    return path[starts[-1] :] if starts else []


def value_of(node: ast.AST, frame: FrameType) -> Any:
    """The value of a name, an attribute or a tuple of those. UNDEFINED for all else."""
    if isinstance(node, ast.Tuple):
        return tuple(value_of(item, frame) for item in node.elts)
    names: list[str] = []
    while isinstance(node, ast.Attribute):
        names, node = [node.attr, *names], node.value
    return look_up([node.id, *names], frame) if isinstance(node, ast.Name) else UNDEFINED


def look_up(names: Sequence[str], frame: FrameType) -> Any:
    """The value of a dotted name. UNDEFINED if a part is missing, or is a property."""
    scopes = (x for x in (frame.f_locals, frame.f_globals, frame.f_builtins) if names[0] in x)
    value = next(scopes, {}).get(names[0], UNDEFINED)
    for name in names[1:]:
        if isinstance(getattr(type(value), name, None), property) or value is UNDEFINED:
            return UNDEFINED
        value = getattr(value, name, UNDEFINED)
    return value


def definition_at(file: str, position: dis.Positions) -> Definition | None:
    functions = [node for node in path_to(file, position) if isinstance(node, Function)]
    return Definition(file, span(functions[-1])) if functions else None


def can_fork(file: str, position: dis.Positions) -> bool:
    """Whether the position is that of a call or an operation, which may have a guard inside."""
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
        vars(node)["type_params"] = []  # those that its body reads are free variables
        # A variable that only an annotation names is free too, and the rewriter drops those.
        free: list[ast.expr] = [ast.Name(name, ast.Load()) for name in like.co_freevars]
        node.body.append(ast.If(ast.Constant(False), [ast.Expr(ast.Tuple(free, ast.Load()))], []))
    for parameter in [x for x in ast.walk(node.args) if isinstance(x, ast.arg)]:
        parameter.annotation = None
    node.args.defaults, node.args.kw_defaults = [], [None] * len(node.args.kw_defaults)
    lines = f"class {owner or _SCAFFOLD}:\n def {_SCAFFOLD}({', '.join(like.co_freevars)}): pass"
    tree: Any = ast.parse(lines)
    scaffold = tree.body[0].body[0]
    # Without `global`, a function that calls itself would find its name in the scaffold.
    is_global = isinstance(node, ast.FunctionDef) and node.name not in like.co_freevars
    scaffold.body = [ast.Global([node.name]), inner] if is_global else [inner]  # type: ignore[union-attr]
    tree.body = tree.body if owner else [scaffold]
    flags = like.co_flags & __future__.annotations.compiler_flag
    code = compile(ast.fix_missing_locations(tree), like.co_filename, "exec", flags, True)
    for _ in range(3 if owner else 2):
        code = [const for const in code.co_consts if isinstance(const, CodeType)][-1]
    return code.replace(co_qualname=like.co_qualname)


@functools.lru_cache(32)
def _all_code(source: str, file: str, flags: int, line: int | None, for_pytest: bool) -> set[Any]:
    """What the source compiles to: the whole file, or as in a notebook, one statement of it."""
    tree = ast.parse(source)
    if for_pytest:  # pytest rewrites the assertions in test files
        sys.modules[_PYTEST].rewrite_asserts(tree, source.encode())
    if line is not None:
        tree.body = [x for x in tree.body if line <= (x.end_lineno or 0)][:1]
    found, pending = set(), [compile(tree, file, "exec", flags, dont_inherit=True)]
    while pending:
        found.add(_essence(code := pending.pop()))
        pending += (const for const in code.co_consts if isinstance(const, CodeType))
    return found


def _essence(code: CodeType) -> Hashable:
    constants = tuple(
        _essence(x) if isinstance(x, CodeType) else x if isinstance(x, frozenset) else repr(x)
        for x in code.co_consts
    )
    names = code.co_name, code.co_names, code.co_varnames, code.co_freevars
    return code.co_code, constants, names, code.co_linetable, code.co_firstlineno


def _compiles_to(code: CodeType) -> bool:
    """Whether the code's file still compiles to it.

    The file may have been edited since its import.
    """
    flags = code.co_flags & __future__.annotations.compiler_flag
    flags |= ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
    ways = [(None, False), (code.co_firstlineno, False), *[(None, True)] * (_PYTEST in sys.modules)]
    file = code.co_filename
    with warnings.catch_warnings(action="ignore"), contextlib.suppress(SyntaxError):
        return any(_essence(code) in _all_code(_source(file), file, flags, *way) for way in ways)
    return False


def with_constants(code: CodeType, change: Callable[[Any], Any]) -> CodeType:
    changed = tuple(map(change, code.co_consts))
    is_same = all(a is b for a, b in zip(changed, code.co_consts))
    return code if is_same else code.replace(co_consts=changed)


def _find(definition: Definition, source: str) -> tuple[Function, str | None]:
    """The definition's syntax node, and the name of the class that encloses it."""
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
    """Give rewritten code, for now, to each function that is or contains one of the definitions."""
    files = {definition.file for definition in definitions}
    nodes = {definition: _find(definition, _source(definition.file)) for definition in definitions}

    @functools.cache
    def new_code(code: CodeType, file: str) -> CodeType:
        for definition, (node, owner) in nodes.items():
            if definition.file == file and _is_code_of(code, node):
                if _compiles_to(code):
                    own = copy.deepcopy(node)
                    inner = [x for x in ast.walk(own) if isinstance(x, Function)]
                    for function in reversed(inner):
                        if Definition(file, span(function)) in nodes:
                            rewrite(file, function)
                    if (new := _compiled(own, code, owner)).co_freevars == code.co_freevars:
                        return finish(new)
        return with_constants(code, lambda x: new_code(x, file) if isinstance(x, CodeType) else x)

    functions = _all_functions() if files else []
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


def _all_functions() -> list[FunctionType]:
    """Every live function, even after `gc.freeze()`, which servers call before they fork."""

    def listed() -> list[FunctionType]:
        return [x for x in gc.get_objects() if type(x) is FunctionType]

    # This one is older than any freeze. `gc.get_freeze_count()` also counts Python's own objects.
    if os.walk in (functions := listed()):
        return functions
    gc.unfreeze()
    try:
        return listed()
    finally:
        gc.freeze()


def as_rewritten(function: Callable[..., Any]) -> Any:
    """Rewrite a function that was compiled during the capture, after the others were rewritten."""
    if (new_code := _rewrite.get()) is not None:
        function.__code__ = new_code(function.__code__, function.__code__.co_filename)
    return function
