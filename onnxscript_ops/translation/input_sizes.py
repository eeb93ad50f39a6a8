"""Checks of what a program from another capture takes for granted about its inputs' sizes.

Such a program is shaped by PyTorch's symbols: it reads one axis for another that has the same
symbol, and has lost each branch that a symbol's range settles.
"""

from __future__ import annotations

import ast
import functools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeAlias

import sympy
import torch
from torch.export import ExportedProgram

from onnxscript_ops import errors, origin
from onnxscript_ops.capture.tracer.guards import Kind
from onnxscript_ops.errors import Refusal
from onnxscript_ops.graph.context import current
from onnxscript_ops.registry import aten
from onnxscript_ops.registry.declarations import lookup
from onnxscript_ops.torch_compat import trees
from onnxscript_ops.translation.assumptions import check_assertion
from onnxscript_ops.translation.slots import Slot, values

Number: TypeAlias = Slot | int | float | bool
#: PyTorch gives this lower bound to every size that it chooses a range for, and does not check it.
_DEFAULT_MINIMUM = 2
_EXPORT_THE_MODULE = "export the module, and write its branches and loops in Python"
#: Python's operators, by the names that sympy and Python's syntax have for them.
_OPERATORS: dict[str, Callable[..., object]] = {
    name: op  # type: ignore[misc]
    for op, names in {
        operator.add: "Add",
        operator.sub: "Sub",
        operator.neg: "USub",
        operator.abs: "Abs abs",
        operator.mul: "Mul Mult",
        operator.floordiv: "FloorDiv CleanDiv",
        operator.mod: "Mod PythonMod",
        operator.truediv: "IntTrueDiv FloatTrueDiv Div",
        operator.pow: "Pow PowByNatural FloatPow",
        operator.eq: "Equality Eq",
        operator.ne: "Unequality NotEq",
        operator.lt: "StrictLessThan Lt",
        operator.le: "LessThan LtE",
        operator.gt: "StrictGreaterThan Gt",
        operator.ge: "GreaterThan GtE",
        operator.and_: "And",
        operator.or_: "Or",
        torch.sym_not: "Not",
        torch.sym_max: "Max max torch.sym_max",
        torch.sym_min: "Min min torch.sym_min",
        torch.sym_float: "ToFloat float torch.sym_float",
        torch.sym_sqrt: "OpaqueUnaryFn_sqrt math.sqrt torch._sym_sqrt",
        math.trunc: "TruncToInt math.trunc int",
        math.floor: "FloorToInt math.floor",
        math.ceil: "CeilToInt math.ceil",
        round: "RoundToInt round",
    }.items()
    for name in names.split()
}


def check_guards(guards: Iterable[tuple[sympy.Basic, str, int]], inputs: Iterable[Slot]) -> None:
    """Check guards that are in no node. Each comes with its file and line."""
    builder = current()
    sizes = {symbol.node._expr: size for symbol, size in _dynamic_sizes(inputs)}
    outside = builder.origin
    for guard, file, line in guards:
        builder.origin = {**outside, "source": origin.place(file, line) if file else ""}
        check_assertion(_of_formula(guard, sizes), Kind.ASSUMED.value)
    builder.origin = outside


def check_ranges(program: ExportedProgram, inputs: Iterable[Slot]) -> None:
    """Check that each size is in its stored range, and equals its formula in the other sizes."""
    given = [(symbol.node.expr, size) for symbol, size in _dynamic_sizes(inputs)]
    known: dict[sympy.Basic, Slot] = {}
    for formula, size in sorted(given, key=lambda pair: len(pair[0].atoms())):
        if unknown := () if formula in known else formula.free_symbols - known.keys():
            known.update(_solved(formula, size, unknown))
        _require(_call(operator.eq, size, _of_formula(formula, known)))
        known.setdefault(formula, size)
    for formula, size in known.items():
        if (bounds := program.range_constraints.get(formula)) is not None:
            if formula.is_Symbol and bounds.lower > _DEFAULT_MINIMUM:
                _require(_call(operator.ge, size, int(bounds.lower)))
            if formula.is_Symbol and bounds.upper.is_Integer:
                _require(_call(operator.le, size, int(bounds.upper)))


def warn_of_small_sizes(program: ExportedProgram, inputs: Iterable[Slot]) -> None:
    ranges = program.range_constraints
    symbols = {x for symbol, _ in _dynamic_sizes(inputs) for x in symbol.node.expr.free_symbols}
    if any(ranges[symbol].lower == _DEFAULT_MINIMUM for symbol in symbols & ranges.keys()):
        errors.warn(
            "The ExportedProgram was captured for sizes of 2 or more. At 0 and 1 the graph runs, "
            "as the program does, and takes the path of the larger sizes. Export the module if "
            "its Python treats those two apart."
        )


def check_stored_guards(program: ExportedProgram, inputs: Mapping[trees.Path, Slot]) -> None:
    """Check the guards of a program from a file.

    They are Python text, which is parsed and never run.
    """
    for text in program._guards_code:
        if ".stride()" not in text and ".storage_offset()" not in text:  # a graph has no layout
            _require(_of_syntax(ast.parse(text.strip(), mode="eval").body, inputs))


def _require(condition: Number) -> None:
    check_assertion(condition, Kind.DECLARED.value)


def _dynamic_sizes(inputs: Iterable[Slot]) -> Iterator[tuple[torch.SymInt, Slot]]:
    for slot in inputs:
        if isinstance(slot.fake, torch.SymInt):
            yield slot.fake, slot
        for axis, size in enumerate(getattr(slot.fake, "shape", ())):
            if isinstance(size, torch.SymInt):
                yield size, _call(aten.sym_size.int, slot, axis)


def _solved(
    formula: sympy.Expr, size: Slot, unknown: Iterable[sympy.Symbol]
) -> dict[sympy.Basic, Slot]:
    """The symbol of a size that is `factor * symbol + offset`."""
    symbol, *others = unknown
    offset, factor = formula.subs(symbol, 0), formula.coeff(symbol)
    if others or not (offset.is_Integer and factor.is_Integer and factor):
        return {formula: size}
    if formula == symbol:
        return {symbol: size}
    return {symbol: _call(operator.floordiv, _call(operator.sub, size, int(offset)), int(factor))}


def _call(op: Any, *args: Number) -> Slot:
    result = Slot(lookup(op, False).function(*values(args)), None)  # type: ignore[union-attr]
    result.call = op, args
    return result


def _applied(name: str, args: Iterable[Number], text: str) -> Number:
    if (op := _OPERATORS.get(name)) is None:
        raise _unreachable(text)
    first, *rest = args
    return functools.reduce(functools.partial(_call, op), rest, first) if rest else _call(op, first)


def _unreachable(text: str) -> Refusal:
    place = current().origin["source"] or "it"
    reason = f"{place} decides on a size that no check can reach ({text})"
    return Refusal("", reason, _EXPORT_THE_MODULE)


def _of_formula(formula: sympy.Basic, sizes: Mapping[sympy.Basic, Slot]) -> Number:
    if formula in sizes:
        return sizes[formula]
    if formula.is_Number:
        return int(formula) if formula.is_Integer else float(formula)
    if formula in (True, False):
        return bool(formula)
    args = (_of_formula(arg, sizes) for arg in formula.args)
    return _applied(type(formula).__name__, args, str(formula))


def _of_syntax(node: ast.expr, inputs: Mapping[trees.Path, Slot]) -> Number:
    def applied(op: ast.AST | str, *operands: ast.expr) -> Number:
        name = op if isinstance(op, str) else type(op).__name__
        return _applied(name, (_of_syntax(x, inputs) for x in operands), ast.unparse(node))

    match node:
        case ast.Constant(int() | float() as number):
            return number
        case ast.BinOp(left, op, right):
            return applied(op, left, right)
        case ast.UnaryOp(sign, operand):
            return applied(sign, operand)
        case ast.BoolOp(logic, operands):
            return applied(logic, *operands)
        case ast.Compare(first, signs, others):
            links = map(applied, signs, [first, *others], others)
            return functools.reduce(functools.partial(_call, operator.and_), links)
        case ast.Subscript(ast.Call(ast.Attribute(tensor, "size")), ast.Constant(int() as axis)):
            return _call(aten.sym_size.int, _input(tensor, inputs), axis)
        case ast.Call(function, operands):
            return applied(ast.unparse(function), *operands)
    return _input(node, inputs)


def _input(node: ast.expr, inputs: Mapping[trees.Path, Slot]) -> Slot:
    """The input that a source such as `L['batch'].images[0]` names."""
    path = _keys(node)
    if path[:1] == ("flat_args",) and path[1:] and path[1] in range(len(inputs)):
        return list(inputs.values())[path[1]]
    # The program names what `*args` collects `args_0`, and what `**kwargs` collects by its key.
    for spelling in (path, ("_".join(map(str, path[:2])), *path[2:]), path[1:]):
        if spelling in inputs:
            return inputs[spelling]
    raise _unreachable(ast.unparse(node))


def _keys(node: ast.expr) -> trees.Path:
    match node:
        case ast.Subscript(owner, ast.Constant(key)):
            return *_keys(owner), key
        case ast.Attribute(owner, name):
            return *_keys(owner), name
    return ()
