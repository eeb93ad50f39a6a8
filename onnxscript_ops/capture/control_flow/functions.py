"""Python's and NumPy's functions of numbers, in forms that keep a symbolic value symbolic.

Each takes the site and the call's arguments, and gives NotImplemented if the plain one will do.
"""

from __future__ import annotations

import builtins
import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from onnxscript_ops.capture.control_flow import lists
from onnxscript_ops.capture.control_flow.branches import branch, truth
from onnxscript_ops.capture.control_flow.conversion import current
from onnxscript_ops.capture.control_flow.lists import DynamicList, DynamicRange
from onnxscript_ops.capture.heap import UNDEFINED
from onnxscript_ops.torch_adapter import SYMBOLS, is_fake, pytree, regions

_FORMS: dict[Any, Callable[..., Any]] = {}


def symbolic_form(site: Any, function: Any) -> Any:
    owner, name = getattr(function, "__self__", None), getattr(function, "__name__", None)
    if isinstance(owner, torch.Tensor) and name in _METHODS:
        form = functools.partial(_METHODS[name], site, owner)
    elif isinstance(owner, torch.SymFloat) and name == "is_integer":
        form = functools.partial(operator.eq, owner, torch.sym_float(math.floor(owner)))
    elif isinstance(owner, torch.Size) and name == "numel":
        form = functools.partial(math.prod, owner)
    elif function is builtins.min or function is builtins.max:  # torch.export has its own
        form = functools.partial(_extreme, site, function is builtins.min)
    elif id(function) in _FORMS:
        form = functools.partial(_FORMS[id(function)], site)
    else:
        return function

    def call(*args: Any, **kwargs: Any) -> Any:
        if not args and owner is None or (result := form(*args, **kwargs)) is NotImplemented:
            return function(*args, **kwargs)
        if isinstance(result, (*SYMBOLS, DynamicRange, DynamicList)):
            current().used.append(site)
        return result

    return call


def _form_of(*functions: Any) -> Callable[[Any], Any]:
    def register(form: Any) -> Any:
        _FORMS.update(dict.fromkeys(map(id, functions), form))
        return form

    return register


def _number(x: Any) -> Any:
    return x.item() if isinstance(x, torch.Tensor) and is_fake(x) else x


def _as_integer(x: Any) -> Any:
    return torch.sym_ite(x, 1, 0) if isinstance(x, torch.SymBool) else x


@_form_of(len)
def _length(site: Any, x: Any) -> Any:
    if isinstance(x, DynamicList):
        return x.length
    return lists.indexed(x).length if lists.is_dynamic(x) else NotImplemented  # type: ignore[union-attr]


@_form_of(int, operator.index)
def _integer(site: Any, x: Any, *base: Any, **options: Any) -> Any:
    x = _as_integer(_number(x))
    return torch.sym_int(x) if isinstance(x, SYMBOLS) else NotImplemented


@_form_of(float)
def _real(site: Any, x: Any) -> Any:
    x = _as_integer(_number(x))
    return torch.sym_float(x) if isinstance(x, SYMBOLS) else NotImplemented


_form_of(bool)(lambda site, x: truth(x))


@_form_of(isinstance)
def _is_instance(site: Any, x: Any, kinds: Any) -> Any:
    if not isinstance(x, SYMBOLS):
        return NotImplemented
    return isinstance(x, kinds) or issubclass(regions.kind_of(x), kinds)


@_form_of(divmod)
def _quotient_and_remainder(site: Any, a: Any, b: Any) -> Any:
    return (a // b, a % b) if isinstance(a, SYMBOLS) or isinstance(b, SYMBOLS) else NotImplemented


@_form_of(range)
def _range(site: Any, *limits: Any) -> Any:
    limits = tuple(map(_number, limits))
    if not any(isinstance(limit, torch.SymInt) for limit in limits):
        return NotImplemented
    start, stop, step = (0, *limits, 1) if len(limits) == 1 else (*limits, 1)[:3]
    distance, stride = (stop - start, step) if step > 0 else (start - stop, -step)
    length = torch.sym_max((distance + stride - 1) // stride, 0)
    return DynamicRange(length, lambda index: start + index * step, is_range=True)


@_form_of(enumerate)
def _enumerated(site: Any, sequence: Any, start: Any = 0) -> Any:
    if not lists.is_dynamic(sequence):
        return NotImplemented
    length, item = lists.indexed(sequence)  # type: ignore[misc]
    return DynamicRange(length, lambda index: (index + start, item(index)))


@_form_of(reversed)
def _reversed(site: Any, sequence: Any) -> Any:
    if not lists.is_dynamic(sequence):
        return NotImplemented
    length, item = lists.indexed(sequence)  # type: ignore[misc]
    return DynamicRange(length, lambda index: item(length - 1 - index))


@_form_of(zip)
def _zipped(site: Any, *sequences: Any, strict: bool = False) -> Any:
    parts: list[Any] = [lists.indexed(sequence) for sequence in sequences]
    if not any(map(lists.is_dynamic, sequences)) or any(part is None for part in parts):
        return NotImplemented
    for part in parts[1:] if strict else ():
        torch._check(part.length == parts[0].length)
    length = functools.reduce(torch.sym_min, (part.length for part in parts))
    return DynamicRange(length, lambda index: tuple(part.item(index) for part in parts))


@_form_of(map)
def _mapped(site: Any, function: Any, *sequences: Any) -> Any:
    return map(symbolic_form(site, function), *sequences)


@_form_of(sum)
def _total(site: Any, items: Any, start: Any = 0) -> Any:
    if not isinstance(items, DynamicList):
        return NotImplemented
    if items.tensor is UNDEFINED:
        return start
    if items.has_numbers:
        return start + items.stacked().sum().item()
    rows = start + items.stacked()[:0] if isinstance(start, int) else items.stacked()
    return start + items.stacked().sum(0, dtype=rows.dtype)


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


_form_of(all)(functools.partial(_logical, is_all=True))
_form_of(any)(functools.partial(_logical, is_all=False))


def _stacked(items: Any) -> torch.Tensor:
    return items.stacked() if isinstance(items, DynamicList) else items


def _extreme(site: Any, is_min: bool, *args: Any, **options: Any) -> Any:
    items = args[0] if len(args) == 1 else args
    if options:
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


def _through_tensors(plain: Callable[..., Any], on_tensors: Callable[..., Any]) -> Any:
    """For a function that PyTorch's symbols lack."""

    def form(site: Any, *args: Any) -> Any:
        args = tuple(map(_number, args))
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
    _form_of(_plain, getattr(np, _name, _plain))(_through_tensors(_plain, _on_tensors))


_form_of(math.hypot)(_through_tensors(math.hypot, lambda *xs: torch.stack(xs).norm()))
_form_of(math.pow)(_through_tensors(math.pow, torch.pow))


def _classifying(on_tensors: Callable[..., Any]) -> Any:
    def form(site: Any, x: Any) -> Any:
        x = _number(x)
        return truth(on_tensors(regions.as_tensor(x))) if isinstance(x, SYMBOLS) else NotImplemented

    return form


for _name in ("isnan", "isinf", "isfinite"):
    _form_of(getattr(math, _name))(_classifying(getattr(torch, _name)))


def _rounding(function: Callable[[Any], Any], to_float: bool) -> Any:
    def form(site: Any, x: Any, *others: Any, **options: Any) -> Any:
        x = x if to_float else _number(x)
        if others or options or not isinstance(x, SYMBOLS):
            return NotImplemented
        is_real = to_float and isinstance(x, torch.SymFloat)
        return torch.sym_float(function(x)) if is_real else function(x)

    return form


for _python, _numpy in ((math.ceil, np.ceil), (math.floor, np.floor), (round, np.round)):
    _form_of(_python)(_rounding(_python, to_float=False))
    _form_of(_numpy)(_rounding(_python, to_float=True))


@_form_of(np.prod)
def _product(site: Any, factors: Any, *others: Any, **options: Any) -> Any:
    is_symbolic = isinstance(factors, list | tuple) and any(isinstance(x, SYMBOLS) for x in factors)
    return math.prod(factors) if is_symbolic and not others and not options else NotImplemented


@_form_of(torch.equal)
def _equal(site: Any, a: torch.Tensor, b: torch.Tensor) -> Any:
    if a.ndim != b.ndim:
        return False
    are_alike = _logical(site, [m == n for m, n in zip(a.shape, b.shape)], is_all=True)
    return branch(site, are_alike, lambda: truth((a == b).all()), lambda: False)


@_form_of(torch.allclose)
def _all_close(site: Any, *args: Any, **kwargs: Any) -> Any:
    return truth(torch.isclose(*args, **kwargs).all())


@_form_of(torch.unbind)
def _unbound(site: Any, x: torch.Tensor, dim: int = 0) -> Any:
    is_dynamic = isinstance(x.shape[dim], torch.SymInt)
    return lists.rows_of(site, x.movedim(dim, 0)) if is_dynamic else NotImplemented


def _listed(site: Any, x: torch.Tensor) -> Any:
    is_dynamic = x.ndim == 1 and lists.is_dynamic(x)
    return lists.rows_of(site, x, as_numbers=True) if is_dynamic else NotImplemented


@_form_of(torch.split)
def _split(site: Any, x: torch.Tensor, sizes: Any = None, dim: int = 0, **named: Any) -> Any:
    if not isinstance(sizes, DynamicList):
        return NotImplemented
    ends = sizes.stacked().cumsum(0)
    starts = ends - sizes.stacked()
    return DynamicRange(
        sizes.length, lambda i: torch.ops.aten.slice(x, dim, starts[i].item(), ends[i].item())
    )


@_form_of(torch.tensor, torch.as_tensor)
def _tensor(site: Any, items: Any, dtype: Any = None, device: Any = None, **others: Any) -> Any:
    if (x := lists.as_tensor(items)) is None:
        items = list(items) if isinstance(items, torch.Size) else items
        is_symbolic = any(isinstance(item, SYMBOLS) for item in pytree.tree_leaves(items))
        return torch.tensor(items, dtype=dtype, device=device) if is_symbolic else NotImplemented
    is_python_float = getattr(items, "has_numbers", False) and x.is_floating_point()
    dtype = dtype or (torch.get_default_dtype() if is_python_float else x.dtype)
    return x.reshape(x.shape[0]).to(device, dtype, copy=True)


def _new_tensor(site: Any, x: torch.Tensor, items: Any, **options: Any) -> Any:
    return _tensor(site, items, **{"dtype": x.dtype, "device": x.device, **options})


def _legacy_tensor(dtype: Any, site: Any, *args: Any) -> Any:
    """Integers and a torch.Size are a shape to these constructors."""
    is_data = len(args) == 1 and not isinstance(args[0], torch.Size | torch.SymInt)
    return _tensor(site, args[0], dtype or torch.get_default_dtype()) if is_data else NotImplemented


for _kind in (torch.FloatTensor, torch.DoubleTensor, torch.IntTensor, torch.LongTensor):
    _form_of(_kind)(functools.partial(_legacy_tensor, _kind.dtype))
_form_of(torch.Tensor)(functools.partial(_legacy_tensor, None))


@_form_of(list, tuple)
def _copied(site: Any, items: Any) -> Any:
    if isinstance(items, torch.Tensor) and items.ndim:
        return _unbound(site, items)
    if isinstance(items, DynamicRange) and items.is_range:
        return lists.rows_of(site, lists.as_tensor(items), as_numbers=True)  # type: ignore[arg-type]
    return items[:] if isinstance(items, DynamicList) and items.axis is None else NotImplemented


_METHODS: dict[Any, Any] = {
    "allclose": _all_close,
    "equal": _equal,
    "new_tensor": _new_tensor,
    "split": _split,
    "tolist": _listed,
    "unbind": _unbound,
}
