"""Arithmetic on symbols by Python's rules, where PyTorch's or sympy's are others."""

from __future__ import annotations

import contextlib
import functools
import math
import operator
import sys
from collections.abc import Callable, Iterator
from typing import Any

import sympy
import torch

from onnxscript_ops.capture.control_flow import Site, arithmetic, handlers, packing
from onnxscript_ops.capture.control_flow.conversion import CAUGHT, current, is_converting
from onnxscript_ops.capture.effects import events
from onnxscript_ops.capture.tracer import regions
from onnxscript_ops.capture.tracer.guards import Kind
from onnxscript_ops.capture.tracer.sizes import COMPARISONS
from onnxscript_ops.torch_compat import SYMBOLS, frames, is_traced, symbols
from onnxscript_ops.torch_compat.patches import patch
from onnxscript_ops.torch_compat.private import non_strict_utils, proxy_tensor
from onnxscript_ops.torch_compat.redirection import replaced

#: A rule takes the operation and its operands. It gives NotImplemented if PyTorch's own will do.
_Rule = Callable[[Callable[..., Any], Any, Any], Any]
_LARGEST_INTEGER = float(2**63 - 2**11)
#: A length times a smaller factor fits in 64 bits.
_LARGE_FACTOR = 2**32


@contextlib.contextmanager
def adapting() -> Iterator[None]:
    with arithmetic_of_python(), extremes_of_python():
        yield


def _divided(function: Callable[..., Any], a: Any, b: Any) -> Any:
    if isinstance(b, SYMBOLS) and handlers.catches(ZeroDivisionError):
        current().check(b != 0, CAUGHT)
    if function is operator.truediv or float not in map(regions.kind_of, (a, b)):
        return NotImplemented
    if not isinstance(b, SYMBOLS) and abs(math.frexp(b)[0]) == 0.5:  # this quotient is exact
        whole = torch.sym_float(math.floor(torch.sym_float(a) / b))
        return whole if function is operator.floordiv else a - whole * b
    # Python starts from the exact remainder, as tensors do, and not from the rounded quotient.
    this = current().recording
    examples = [this.ledger.value_of(x) for x in (a, b)]
    example = function(*examples) if None not in examples and examples[1] else None
    return regions.as_number(this, function(*map(regions.as_tensor, (a, b))), example)


def _compared(function: Callable[..., Any], a: object, b: object) -> Any:
    if not (arithmetic.may_be_nan(a) or arithmetic.may_be_nan(b)):
        return NotImplemented
    return regions.opaque_flag(current().recording, function, a, b)


def _grown(function: Callable[..., Any], a: object, b: object) -> Any:
    """Check that an integer result fits in 64 bits, where Python's could grow without limit."""
    if {regions.kind_of(a), regions.kind_of(b)} != {int}:
        return NotImplemented
    count = sum(map(_is_unbounded, (a, b)))
    if function in (operator.pow, operator.lshift):
        may_overflow = count > 0 or (isinstance(b, SYMBOLS) and not _is_from_floats(b))
    else:
        may_overflow = count > (0 if function is operator.mul and current().loops else 1)
    if may_overflow or _has_large_factor(function, a, b):
        x, y = map(regions.as_tensor, (a, b))
        estimate = x * 2.0**y if function is operator.lshift else function(x, y)
        fits = (estimate.abs() < _LARGEST_INTEGER).item()
        current().recording.ledger.check(fits, True, Kind.REPRESENTABLE)
    return NotImplemented


def _has_large_factor(function: Callable[..., Any], a: Any, b: Any) -> bool:
    """Whether even a length or a counter may outgrow 64 bits by it, as in a hash."""

    def factor(x: Any) -> int:
        constants = x.node.expr.atoms(sympy.Integer) if isinstance(x, SYMBOLS) else [x]
        return max([1, *(abs(int(n)) for n in constants)])

    if function is operator.mul:
        return factor(a) * factor(b) >= _LARGE_FACTOR
    if function is operator.add or isinstance(b, SYMBOLS) or b < 0:
        return False
    is_high_power = function is operator.pow and b > 3
    return is_high_power or function(factor(a), min(b, 64)) >= _LARGE_FACTOR


def _is_unbounded(x: object) -> bool:
    """Whether an integer may be of any size: it comes from data or a loop, and is no length."""
    if not isinstance(x, SYMBOLS):
        return False
    env = x.node.shape_env
    involved = symbols.underlying(env, x.node.expr)
    return any(s.is_integer and env.var_to_range[s].lower < -_LARGEST_INTEGER for s in involved)


def _is_from_floats(x: Any) -> bool:
    """Whether a number is computed from floats, as the exponent in `2 ** ceil(log2(n))` is."""
    return not all(symbol.is_integer for symbol in x.node.expr.free_symbols)


_RULES: dict[Callable[..., Any], _Rule] = {
    **dict.fromkeys((operator.floordiv, operator.mod, operator.truediv), _divided),
    **dict.fromkeys((operator.add, operator.mul, operator.pow, operator.lshift), _grown),
    **dict.fromkeys(COMPARISONS, _compared),
}


def _by_rule(plain: Callable[..., Any], function: Callable[..., Any], is_reflected: bool) -> Any:
    def method(x: Any, other: Any, *modulus: Any) -> Any:
        if events.hooks.trace is None:
            return plain(x, other, *modulus)
        file = sys._getframe(1).f_code.co_filename
        if frames.is_model_code(file, True) or file == arithmetic.__file__:
            if function is operator.mul and _is_repeated(other, x):
                if (site := Site.at(sys._getframe(1))) not in current().abandoned:
                    current().used.append(site)
                    return packing.repeated(site, other, x)
            is_number = regions.kind_of(other) in (int, float) and not modulus
            if is_number and is_converting() and proxy_tensor.get_proxy_mode():
                operands = (other, x) if is_reflected else (x, other)
                if (result := _RULES[function](function, *operands)) is not NotImplemented:
                    return result
        return plain(x, other, *modulus)

    return method


def _is_repeated(items: Any, count: object) -> bool:
    is_sequence = type(items) in (list, tuple) and any(x is not None for x in items)
    return is_sequence and type(count) is torch.SymInt and is_converting()


def _flags_compared(plain: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    def equal(flag: torch.SymBool, other: object) -> Any:
        if type(other) is bool:  # sympy fails on `(n > 4) == True`
            return flag if other else torch.sym_not(flag)
        return plain(flag, other)

    return equal


@patch("A float's `//` and `%` are inexact, no float is NaN, and an integer wraps at 64 bits.")
def arithmetic_of_python() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for kind in (torch.SymInt, torch.SymFloat):
            for function in _RULES:
                for prefix in ("", "r"):
                    name = f"__{prefix}{function.__name__}__"
                    if name in vars(kind) and (kind, _RULES[function]) != (torch.SymInt, _compared):
                        method = _by_rule(vars(kind)[name], function, bool(prefix))
                        stack.enter_context(replaced(kind, name, method))
        stack.enter_context(
            replaced(torch.SymBool, "__eq__", _flags_compared(torch.SymBool.__eq__))
        )
        yield


@patch("torch.export's `max` and `min` pass NaN on, and make a float of an int.")
def extremes_of_python() -> Iterator[None]:
    theirs = non_strict_utils._tensor_min_max

    def extreme(*args: Any, real_callable: Any, tensor_callable: Any, **options: Any) -> Any:
        frame = sys._getframe(1)
        if not frames.is_model_code(frame.f_code.co_filename, True) or not is_converting():
            callables = {"real_callable": real_callable, "tensor_callable": tensor_callable}
            return theirs(*args, **callables, **options)
        pick = functools.partial(real_callable, **options)
        if len(args) == 1 and not is_traced(args[0]):
            args = (list(args[0]),)
        if (site := Site.at(frame)) in current().abandoned:
            return pick(*args)
        result = arithmetic.extreme(site, tensor_callable is torch.minimum, *args, **options)
        return pick(*args) if result is NotImplemented else result

    with replaced(non_strict_utils, "_tensor_min_max", extreme):
        yield
