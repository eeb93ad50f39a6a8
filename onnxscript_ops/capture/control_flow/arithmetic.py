"""Python's and NumPy's functions of numbers, in forms that keep a symbolic value symbolic."""

from __future__ import annotations

import builtins
import functools
import gc
import math
import operator
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from onnxscript_ops.capture.control_flow import handlers, ordering
from onnxscript_ops.capture.control_flow.branches import branch, truth
from onnxscript_ops.capture.control_flow.conversion import CAUGHT, current
from onnxscript_ops.capture.control_flow.forms import form_of, number
from onnxscript_ops.capture.control_flow.lists import DynamicList
from onnxscript_ops.capture.control_flow.paths import State
from onnxscript_ops.capture.tracer import regions
from onnxscript_ops.capture.tracer.recording import Unconvertible
from onnxscript_ops.capture.tracer.regions import Region
from onnxscript_ops.torch_compat import SYMBOLS, is_fake, is_traced

if TYPE_CHECKING:
    from onnxscript_ops.capture.control_flow.sites import Site


def _as_integer(x: object) -> Any:
    return torch.sym_ite(x, 1, 0) if isinstance(x, torch.SymBool) else x


@form_of(int, operator.index)
def _integer(site: Site, x: object, *base: Any, **options: Any) -> Any:
    check_finite(x := _as_integer(number(x)))
    return torch.sym_int(x) if isinstance(x, SYMBOLS) else NotImplemented


@form_of(float)
def _real(site: Site, x: object) -> Any:
    x = _as_integer(number(x))
    return torch.sym_float(x) if isinstance(x, SYMBOLS) else NotImplemented


form_of(bool)(lambda site, x: truth(x))


def check_type_is_known(x: Any) -> None:
    this = current().recording
    for formula, site in (*this.maybe_integers.items(), *this.only_compared.items()):
        if x.node.expr.has(formula) and (isinstance(x, torch.SymFloat) or x.node.expr == formula):
            raise Unconvertible(site, "Python asks for the type of a number that it leaves")


def check_finite(x: object) -> None:
    """Add a check that `x` is finite, if the model catches what Python raises otherwise."""
    if isinstance(x, torch.SymFloat) and handlers.catches(ValueError, OverflowError):
        current().check(truth(regions.as_tensor(x).isfinite()), CAUGHT)


def may_be_nan(x: object) -> bool:
    if not isinstance(x, torch.SymFloat) or x.node.hint is not None:
        return False
    env = x.node.shape_env
    floats = (symbol for symbol in x.node.expr.free_symbols if not symbol.is_integer)
    return any(env.bound_sympy(symbol).lower < 0 for symbol in floats)


@form_of(divmod)
def _quotient_and_remainder(site: Site, a: Any, b: Any) -> Any:
    return (a // b, a % b) if isinstance(a, SYMBOLS) or isinstance(b, SYMBOLS) else NotImplemented


def _logical(site: Site, items: Any, is_all: bool) -> Any:
    if isinstance(items, torch.Tensor) and is_fake(items) and items.ndim == 1:
        return truth(items.all() if is_all else items.any())
    items, flags = iter(lazy := items), []

    def read(stops_at_a_symbol: bool) -> None:
        for flag in map(truth, items):
            flags.append(flag)
            if flag is (not is_all) or (stops_at_a_symbol and flag is not is_all):
                break

    read(stops_at_a_symbol=items is lazy)
    if flags and isinstance(flags[-1], torch.SymBool) and items is lazy:
        # Python may stop here, so what computes the other items must do nothing else.
        state = State(site, *(x for x in gc.get_referents(items) if not isinstance(x, Iterator)))
        path = state.run(Region(current().recording, site), lambda: read(False))
        if path.error or path.changes or not path.region.is_repeatable(but_for_bodies=True):
            raise Unconvertible(site, "it may stop before an item that has an effect")
        path.region.keep()
    if flags and flags[-1] is (not is_all):
        return not is_all
    open_flags = [flag for flag in flags if flag is not is_all] or [is_all]
    return functools.reduce(operator.and_ if is_all else operator.or_, open_flags)


form_of(all)(functools.partial(_logical, is_all=True))


form_of(any)(functools.partial(_logical, is_all=False))


def _stacked(items: Any) -> torch.Tensor:
    return items.stacked() if isinstance(items, DynamicList) else items


def extreme(site: Site, is_min: bool, *args: Any, **options: Any) -> Any:
    items = args[0] if len(args) == 1 else args
    if args and list(options) == ["key"]:
        return ordering.extreme(site, is_min, *args, **options)
    if options or not args:
        return NotImplemented
    if isinstance(items, DynamicList) or (isinstance(items, torch.Tensor) and items.ndim == 1):
        extreme = _extreme_row(_stacked(items), is_min)
        return extreme.item() if getattr(items, "has_numbers", False) else extreme
    items = list(items)
    if not any(isinstance(x, SYMBOLS) or is_traced(x) for x in items):
        return (builtins.min if is_min else builtins.max)(items, key=lambda x: x)

    def pick(a: Any, b: Any) -> Any:
        kinds, this = {regions.kind_of(a), regions.kind_of(b)}, current().recording
        if kinds <= {int, float} and not isinstance(a, SYMBOLS) and not isinstance(b, SYMBOLS):
            return b if (b < a if is_min else b > a) else a
        if kinds <= {int, float}:
            if may_be_nan(a) or may_be_nan(b):
                result = regions.as_number(this, pick(*map(regions.as_tensor, (a, b))), None)
            else:
                result = (torch.sym_min if is_min else torch.sym_max)(a, b)
            if len(kinds) > 1:
                this.maybe_integers[result.node.expr] = site
            return result
        x, other = (a, b) if torch.is_tensor(a) else (b, a)
        if torch.is_tensor(x) and x.numel() == 1 and not torch.is_tensor(other):
            if x.is_floating_point() or (x.dtype, regions.kind_of(other)) == (torch.int64, int):
                a, b = (y if y is x else x.new_full(x.shape, y) for y in (a, b))
        if torch.is_tensor(a) and torch.is_tensor(b) and (a.dtype, a.ndim) == (b.dtype, b.ndim):
            result = torch.where(b < a if is_min else b > a, b, a)
            this.may_share(site, [result, a, b])
            return result
        return branch(site, b < a if is_min else b > a, lambda: b, lambda: a)

    return functools.reduce(pick, items)


def _extreme_row(rows: torch.Tensor, is_min: bool) -> torch.Tensor:
    """The least or greatest row.

    As in Python, a NaN wins if it comes first, and is else ignored.
    """
    reduce = torch.amin if is_min else torch.amax
    if not rows.is_floating_point():
        return reduce(rows, 0)
    return reduce(torch.where(rows.isnan(), rows[0], rows), 0)


def _through_tensors(
    plain: Callable[..., Any], on_tensors: Callable[..., Any], takes_arrays: bool = False
) -> Any:
    """The symbolic form of a function that PyTorch's symbols lack, computed on tensors."""

    def form(site: Site, *args: Any) -> Any:
        args = args if takes_arrays else tuple(map(number, args))
        if not any(isinstance(x, SYMBOLS) for x in args):
            return NotImplemented
        this = current().recording
        examples = [this.ledger.value_of(x) for x in args]
        example = None if None in examples else float(plain(*examples))
        result = on_tensors(*map(regions.as_tensor, args))
        result = regions.as_number(this, result, example, _is_non_negative(plain.__name__, *args))
        check_finite(result)
        return result

    return form


def _is_non_negative(function: str, x: object, base: Any = 2) -> bool:
    """Whether the result, where Python has one, is known to be at least 0.

    That makes `2 ** ceil(log2(n))` an int.
    """
    if function in ("log", "log2", "log10"):
        return regions.kind_of(x) is int and isinstance(base, int | float) and base > 1
    return function in ("sqrt", "exp") and not may_be_nan(x)


def _logarithm(x: torch.Tensor, base: torch.Tensor | None = None) -> torch.Tensor:
    return x.log() if base is None else x.log() / base.log()


def _exact_at_powers(base: float) -> Callable[[torch.Tensor], torch.Tensor]:
    """A logarithm that is exact at powers of its base, since its result is often rounded next."""

    def logarithm(x: torch.Tensor) -> torch.Tensor:
        estimate = x.log() / math.log(base)
        return torch.where(base ** estimate.round() == x, estimate.round(), estimate)

    return logarithm


_ON_TENSORS = {"log": _logarithm, "log2": _exact_at_powers(2.0), "log10": _exact_at_powers(10.0)}


for _name in "sqrt exp log log2 log10 log1p sin cos tan tanh erf".split():
    _plain, _on_tensors = getattr(math, _name), _ON_TENSORS.get(_name) or getattr(torch, _name)
    form_of(_plain)(_through_tensors(_plain, _on_tensors))
    if hasattr(np, _name):
        form_of(getattr(np, _name))(_through_tensors(_plain, _on_tensors, takes_arrays=True))


form_of(math.hypot)(_through_tensors(math.hypot, lambda *xs: torch.stack(xs).norm()))


form_of(math.pow)(_through_tensors(math.pow, torch.pow))


def _classifying(on_tensors: Callable[..., Any]) -> Any:
    def form(site: Site, x: object) -> Any:
        x = number(x)
        return truth(on_tensors(regions.as_tensor(x))) if isinstance(x, SYMBOLS) else NotImplemented

    return form


for _name in ("isnan", "isinf", "isfinite"):
    form_of(getattr(math, _name))(_classifying(getattr(torch, _name)))


def _rounding(function: Callable[[Any], Any], to_float: bool) -> Any:
    def form(site: Site, x: object, *others: object, **options: Any) -> Any:
        x = x if to_float else number(x)
        if others or options or not isinstance(x, SYMBOLS):
            return NotImplemented
        is_real = to_float and isinstance(x, torch.SymFloat)
        return torch.sym_float(function(x)) if is_real else function(x)

    return form


for _python, _numpy in ((math.ceil, np.ceil), (math.floor, np.floor), (round, np.round)):
    form_of(_python)(_rounding(_python, to_float=False))
    form_of(_numpy)(_rounding(_python, to_float=True))


@form_of(np.prod)
def _product(site: Site, factors: Any, *others: object, **options: Any) -> Any:
    is_symbolic = isinstance(factors, list | tuple) and any(isinstance(x, SYMBOLS) for x in factors)
    are_integers = is_symbolic and all(regions.kind_of(x) is int for x in factors)
    if are_integers and np.dtype(options.get("dtype")) == np.int64:  # which it is by default
        del options["dtype"]
    return math.prod(factors) if is_symbolic and not others and not options else NotImplemented


@form_of(torch.equal)
def equal(site: Site, a: torch.Tensor, b: torch.Tensor) -> Any:
    if a.ndim != b.ndim:
        return False
    are_alike = _logical(site, [m == n for m, n in zip(a.shape, b.shape)], is_all=True)
    return branch(site, are_alike, lambda: truth((a == b).all()), lambda: False)


@form_of(torch.allclose)
def all_close(site: Site, *args: Any, **kwargs: Any) -> Any:
    return truth(torch.isclose(*args, **kwargs).all())
