"""Python's and NumPy's functions of numbers, in forms that keep a symbolic value symbolic."""

from __future__ import annotations

import builtins
import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from onnxscript_ops.capture.control_flow.branches import branch, truth
from onnxscript_ops.capture.control_flow.conversion import current
from onnxscript_ops.capture.control_flow.forms import form_of, number
from onnxscript_ops.capture.control_flow.lists import DynamicList
from onnxscript_ops.torch_adapter import SYMBOLS, is_fake, regions


def _as_integer(x: Any) -> Any:
    return torch.sym_ite(x, 1, 0) if isinstance(x, torch.SymBool) else x


@form_of(int, operator.index)
def _integer(site: Any, x: Any, *base: Any, **options: Any) -> Any:
    x = _as_integer(number(x))
    return torch.sym_int(x) if isinstance(x, SYMBOLS) else NotImplemented


@form_of(float)
def _real(site: Any, x: Any) -> Any:
    x = _as_integer(number(x))
    return torch.sym_float(x) if isinstance(x, SYMBOLS) else NotImplemented


form_of(bool)(lambda site, x: truth(x))


@form_of(isinstance)
def _is_instance(site: Any, x: Any, kinds: Any) -> Any:
    if not isinstance(x, SYMBOLS):
        return NotImplemented
    return isinstance(x, kinds) or issubclass(regions.kind_of(x), kinds)


@form_of(divmod)
def _quotient_and_remainder(site: Any, a: Any, b: Any) -> Any:
    return (a // b, a % b) if isinstance(a, SYMBOLS) or isinstance(b, SYMBOLS) else NotImplemented


def _logical(site: Any, items: Any, is_all: bool) -> Any:
    if isinstance(items, torch.Tensor) and is_fake(items) and items.ndim == 1:
        return truth(items.all() if is_all else items.any())
    result = is_all
    for item in items:
        if isinstance(flag := truth(item), bool):
            if flag != is_all:
                return flag
        else:
            result = flag if result is is_all else result & flag if is_all else result | flag
    return result


form_of(all)(functools.partial(_logical, is_all=True))


form_of(any)(functools.partial(_logical, is_all=False))


def _stacked(items: Any) -> torch.Tensor:
    return items.stacked() if isinstance(items, DynamicList) else items


def extreme(site: Any, is_min: bool, *args: Any, **options: Any) -> Any:
    items = args[0] if len(args) == 1 else args
    if options or not args:
        return NotImplemented
    if isinstance(items, DynamicList) or (isinstance(items, torch.Tensor) and items.ndim == 1):
        extreme = (torch.amin if is_min else torch.amax)(_stacked(items), 0)
        return extreme.item() if getattr(items, "has_numbers", False) else extreme
    items = list(items)
    if not any(isinstance(x, SYMBOLS) or torch.is_tensor(x) for x in items):
        return (builtins.min if is_min else builtins.max)(items)

    def pick(a: Any, b: Any) -> Any:
        if regions.kind_of(a) is regions.kind_of(b) in (int, float):
            return (torch.sym_min if is_min else torch.sym_max)(a, b)
        x, other = (a, b) if torch.is_tensor(a) else (b, a)
        if torch.is_tensor(x) and x.ndim == 0 and not torch.is_tensor(other):
            if x.is_floating_point() or (x.dtype, regions.kind_of(other)) == (torch.int64, int):
                a, b = (y if y is x else x.new_full((), y) for y in (a, b))
                return torch.where(b < a if is_min else b > a, b, a)
        return branch(site, b < a if is_min else b > a, lambda: b, lambda: a)

    return functools.reduce(pick, items)


def _through_tensors(plain: Any, on_tensors: Any, takes_arrays: bool = False) -> Any:
    """For a function that PyTorch's symbols lack."""

    def form(site: Any, *args: Any) -> Any:
        args = args if takes_arrays else tuple(map(number, args))
        if not any(isinstance(x, SYMBOLS) for x in args):
            return NotImplemented
        this = current().recording
        examples = [this.ledger.value_of(x) for x in args]
        example = None if None in examples else float(plain(*examples))
        result = on_tensors(*map(regions.as_tensor, args))
        return regions.as_number(this, result, example, _is_non_negative(plain.__name__, *args))

    return form


def _is_non_negative(function: str, x: Any, base: Any = 2) -> bool:
    """Wherever Python has a result. So `2 ** ceil(log2(n))` is known to be an int."""
    if function in ("log", "log2", "log10"):
        return regions.kind_of(x) is int and isinstance(base, int | float) and base > 1
    return function in ("sqrt", "exp")


def _logarithm(x: torch.Tensor, base: torch.Tensor | None = None) -> torch.Tensor:
    return x.log() if base is None else x.log() / base.log()


def _exact_at_powers(base: float) -> Callable[[torch.Tensor], torch.Tensor]:
    """A logarithm of a size is often rounded next."""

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
    def form(site: Any, x: Any) -> Any:
        x = number(x)
        return truth(on_tensors(regions.as_tensor(x))) if isinstance(x, SYMBOLS) else NotImplemented

    return form


for _name in ("isnan", "isinf", "isfinite"):
    form_of(getattr(math, _name))(_classifying(getattr(torch, _name)))


def _rounding(function: Callable[[Any], Any], to_float: bool) -> Any:
    def form(site: Any, x: Any, *others: Any, **options: Any) -> Any:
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
def _product(site: Any, factors: Any, *others: Any, **options: Any) -> Any:
    is_symbolic = isinstance(factors, list | tuple) and any(isinstance(x, SYMBOLS) for x in factors)
    return math.prod(factors) if is_symbolic and not others and not options else NotImplemented


@form_of(torch.equal)
def equal(site: Any, a: torch.Tensor, b: torch.Tensor) -> Any:
    if a.ndim != b.ndim:
        return False
    are_alike = _logical(site, [m == n for m, n in zip(a.shape, b.shape)], is_all=True)
    return branch(site, are_alike, lambda: truth((a == b).all()), lambda: False)


@form_of(torch.allclose)
def all_close(site: Any, *args: Any, **kwargs: Any) -> Any:
    return truth(torch.isclose(*args, **kwargs).all())
