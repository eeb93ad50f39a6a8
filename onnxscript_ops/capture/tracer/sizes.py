"""Records each size that Python reads as a size of that very tensor, and not of an equal one."""

from __future__ import annotations

import functools
import operator
from collections.abc import Collection, Iterable, Iterator
from typing import Any
from unittest import mock

import sympy
import torch
from torch.fx.experimental import proxy_tensor
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from onnxscript_ops.capture.effects import events
from onnxscript_ops.torch_compat import Keywords, symbols
from onnxscript_ops.torch_compat.fakes import SYMBOLS
from onnxscript_ops.torch_compat.patches import patch
from onnxscript_ops.torch_compat.private import FakeTensor, PythonReferenceAnalysis, sympy_interp

#: A key of a node's `meta`: the sizes of its result that Python has read as constants, by axis.
CONSTANT_SIZES = "constant_sizes"
COMPARISONS = (operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge)
_fetch_proxy = proxy_tensor.fetch_sym_proxy
_BASE = torch._C.TensorBase


def _read(x: torch.Tensor, size: Any, axis: int) -> Any:
    mode = proxy_tensor.get_proxy_mode()
    if mode is None or (tracked := mode.tracer.tensor_tracker.get(x)) is None:
        return size
    tracer, proxy = mode.tracer, tracked.proxy
    if isinstance(size, int) or size.node.expr.is_Integer:
        size = size if isinstance(size, int) else int(size.node.expr)
        proxy.node.meta.setdefault(CONSTANT_SIZES, {})[axis] = size
        return size
    own = torch.SymInt(symbols.with_formula(size.node))

    def record() -> Any:
        read = tracer.create_proxy("call_function", torch.ops.aten.sym_size.int, (proxy, axis), {})
        return proxy_tensor.set_meta(read, own)

    tracer.symnode_tracker[own] = proxy_tensor.Thunk(record)
    return own


def _shape(x: torch.Tensor) -> torch.Size:
    shape = _BASE.shape.__get__(x)  # type: ignore[attr-defined]
    if proxy_tensor.get_proxy_mode() is None:
        return shape
    return torch.Size([_read(x, size, axis) for axis, size in enumerate(shape)])


def _size(x: torch.Tensor, dim: int | None = None) -> Any:
    return _shape(x) if dim is None else _read(x, _BASE.size(x, dim), dim % x.ndim)


def _numel(x: torch.Tensor) -> Any:
    if proxy_tensor.get_proxy_mode() is None:
        return _BASE.numel(x)
    return functools.reduce(operator.mul, _shape(x), 1)


def twin(x: object, unknown: Collection[int] = ()) -> Any:
    """A copy of a fake tensor or a number that a tracer tells apart from it, sizes included.

    Along the `unknown` axes it has new symbols, which share only their example value with the old.
    """
    if isinstance(x, SYMBOLS):
        return type(x)(symbols.with_formula(x.node))
    if not isinstance(x, torch.Tensor):
        return x
    if not (unknown or x._has_symbolic_sizes_strides) or x.is_conj() or x.is_neg():
        return x.detach()
    sizes, env = list(map(twin, x.shape)), x.fake_mode.shape_env  # type: ignore[attr-defined]
    for axis in unknown:
        sizes[axis] = symbols.new_number(env, int, symbols.example(sizes[axis]), symbols.SIZE_RANGE)
    return x.detach().as_strided(sizes, x.stride(), x.storage_offset())


def _computed(
    mode: proxy_tensor.ProxyTorchDispatchMode,
    function: Any,
    types: Any,
    args: Any,
    kwargs: Keywords,
) -> Any:
    if function is operator.mul and any(type(x) is int and x == 1 for x in args):
        return args[type(args[0]) is int]
    with events.paused():
        result = function(*args)
    if function in COMPARISONS and isinstance(result, SYMBOLS):
        if not result.node.expr.free_symbols:  # sympy takes it that no size is 0
            result = function(*map(_perhaps_empty, args))
    if isinstance(result, SYMBOLS):
        result = type(result)(symbols.with_formula(result.node))
        proxy_tensor._sym_register(mode.tracer, function, args, result)
    return result


def traced(
    formula: sympy.Basic, tensors: Iterable[torch.Tensor], numbers: Iterable[torch.SymInt] = ()
) -> Any:
    """A formula as a number of the graph, or None if no size at hand gives one of its symbols."""
    tracer = proxy_tensor.get_proxy_mode().tracer  # type: ignore[union-attr]
    inputs = [
        x for x in tracer.tensor_tracker if tracer.tensor_tracker[x].proxy.node.op == "placeholder"
    ]
    sizes = [n for x in (*inputs, *tensors) for n in x.shape if isinstance(n, torch.SymInt)]
    sizes += numbers
    by_formula = {each: n for n in sizes for each in (n.node.expr, n.node._expr)}
    names = {each: sympy.Dummy(integer=True) for each in by_formula}
    named = symbols.definitions(sizes[0].node.shape_env) if sizes else {}
    while (formula := formula.xreplace(names)).free_symbols & named.keys():
        formula = formula.xreplace(named)
    values = {names[each]: n for each, n in by_formula.items()}
    if not formula.free_symbols <= values.keys():
        return None
    return sympy_interp(PythonReferenceAnalysis, values, formula)


def _argument_of(tracer: proxy_tensor.PythonKeyTracer) -> Any:
    """Pass a computed number as its node.

    PyTorch would pass a constant if its formula has become one.
    """
    plain = _fetch_proxy(tracer)

    def fetch(number: Any) -> Any:
        is_computed = number.node in tracer.symnode_tracker.sym_node_dict
        return proxy_tensor.get_proxy_slot(number, tracer).force() if is_computed else plain(number)

    return fetch


def _perhaps_empty(number: Any) -> Any:
    if not isinstance(number, SYMBOLS):
        return number
    env, formula = number.node.shape_env, number.node.expr
    positive = (symbol for symbol in formula.free_symbols if symbol.is_positive)
    aliases = {s: symbols.alias_of(env, s, env.backed_var_to_val.get(s)) for s in positive}
    return type(number)(symbols.with_formula(number.node, formula.xreplace(aliases)))


@patch("PyTorch records one size in the place of another that it takes to be equal.")
def sizes_read_from_their_tensors() -> Iterator[None]:
    methods: dict[str, Any] = {"size": _size, "numel": _numel, "nelement": _numel}
    with (
        mock.patch.multiple(FakeTensor, shape=property(_shape), **methods),
        mock.patch.object(proxy_tensor, "fetch_sym_proxy", _argument_of),
        mock.patch.object(proxy_tensor.ProxyTorchDispatchMode, "__sym_dispatch__", _computed),
    ):
        yield


@patch("`^` of two conditions is missing, or is an operator that a program may not hold.")
def exclusive_or() -> Iterator[None]:
    def differ(a: Any, b: Any) -> Any:
        return (a | b) & torch.sym_not(a & b)

    with mock.patch.multiple(torch.SymBool, create=True, __xor__=differ, __rxor__=differ):
        yield


@patch("PyTorch's symbol for an empty axis is positive all the same.")
def empty_axes() -> Iterator[None]:
    create: Any = ShapeEnv.create_symbol

    def created(env: ShapeEnv, val: Any, *args: Any, **kwargs: Any) -> Any:
        if type(val) is not int or val != 0 or len(args) > 3 or "positive" in kwargs:
            return create(env, val, *args, **kwargs)
        if (symbol := create(env, val, *args, **kwargs | {"positive": None})).is_Symbol:
            env.var_to_range[symbol] &= symbols.SIZE_RANGE
        return symbol

    with mock.patch.object(ShapeEnv, "create_symbol", created):
        yield
