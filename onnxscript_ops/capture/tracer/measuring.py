"""The results of a kernel that takes only plain sizes, found by running it at several.

Many of ATen's kernels read a size as a C++ integer, which would fix its axis, and some have no form
without data. Our translations of them hold at any size, so all that is wanted is the results' form.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import re
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import sympy
import torch

from onnxscript_ops.capture.tracer.guards import Ledger, SizeRead
from onnxscript_ops.capture.tracer.sizes import twin
from onnxscript_ops.registry.declarations import declarations
from onnxscript_ops.torch_compat import Operator, fakes, symbols
from onnxscript_ops.torch_compat.fakes import SYMBOLS, pytree
from onnxscript_ops.torch_compat.patches import kernels_installed, patch
from onnxscript_ops.torch_compat.private import FakeTensorMode, fake_tensor

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
#: What a kernel in C++ says when it meets a symbolic size.
_WANTS_PLAIN = re.compile("with symbolic|only concrete integers")
Trial = tuple[symbols.Assignment, list[torch.Tensor]]


def at_any_size(record: Callable[[], Any], ledger: Ledger, op: Operator, call: Any) -> Any:
    """Record a call without fixing an axis, if possible. `call` is its `(args, kwargs)`."""
    if not _makes_new_tensors(op):
        return record()
    try:
        # A decomposition would read the size again, so there nothing is gained.
        with ledger.withholding_sizes((op, False) in declarations()):
            return record()
    except Exception as error:
        is_unsupported = isinstance(error, fake_tensor.UnsupportedOperatorException)
        if not (isinstance(error, SizeRead) or is_unsupported or _WANTS_PLAIN.search(str(error))):
            raise
    if (result := _measured(ledger, op, call)) is None:
        return record()
    ledger.guesses += 1  # a size that no trial has changed may not be a constant
    with measured_results(op, result):
        return record()


@functools.cache
def _makes_new_tensors(op: Operator) -> bool:
    if not isinstance(op, fakes.OpOverload) or op.namespace != "aten":
        return False
    is_view = torch.Tag.view_copy in op.tags or any(x.alias_info for x in op._schema.returns)
    return not (is_view or op._schema.is_mutable)


def _measured(ledger: Ledger, op: Operator, call: Any) -> Any:
    """The call's fake results with dynamic sizes, or None if they cannot be measured."""
    given = pytree.tree_leaves(call)
    numbers = [n for x in given for n in (x.shape if torch.is_tensor(x) else [x])]
    sizes = [n for n in numbers if isinstance(n, SYMBOLS) and n.node.expr.free_symbols]
    if not sizes or any(type(n) is not torch.SymInt or n.node.hint is None for n in sizes):
        return None
    env = sizes[0].node.shape_env
    here = ledger.sizes_in(env)
    with env.ignore_fresh_unbacked_symbols():
        if (first := _run(op, call, here)) is None:
            return None
        results, structure = first

        def run(at: symbols.Assignment) -> list[torch.Tensor] | None:
            found, spec = _run(op, call, at) or ([], None)
            is_alike = spec == structure and all(a.ndim == b.ndim for a, b in zip(found, results))
            return found if is_alike else None

        axes = symbols.underlying(env, sympy.Tuple(*(n.node.expr for n in sizes)))
        others, stuck = _varied(sorted(axes, key=str), here, run)
    if not others:
        return None
    for symbol in stuck:  # such as channels, which must match the weights
        ledger.check(symbols.size_of(env, symbol), int(here(symbol)), None)
    trials = [(here, results), *others]
    made = [_generalised(trials, index, sizes) for index in range(len(results))]
    return pytree.tree_unflatten(made, structure)


def _run(op: Operator, call: Any, at: symbols.Assignment) -> tuple[list[torch.Tensor], Any] | None:
    """The results at plain sizes, unless the kernel fails, or they depend on data or are views."""

    def plain(x: Any) -> Any:
        if isinstance(x, torch.SymInt):
            return int(at(x.node.expr))
        if not fakes.is_traced(x) or not x._has_symbolic_sizes_strides:
            return x
        shape, strides = ([*map(plain, numbers)] for numbers in (x.shape, x.stride()))
        return torch.empty_strided(shape, strides, dtype=x.dtype, device=x.device)

    try:
        args, kwargs = pytree.tree_map(plain, call)
        results, structure = pytree.tree_flatten(op(*args, **kwargs))
    except Exception:
        return None
    given = pytree.tree_leaves((args, kwargs))
    is_plain = all(fakes.is_traced(y) and not y._has_symbolic_sizes_strides for y in results)
    is_new = not any(fakes.shares_storage(x, y) for x in given for y in results)
    return (results, structure) if is_plain and is_new else None


def _varied(
    axes: list[sympy.Symbol],
    here: symbols.Assignment,
    run: Callable[[symbols.Assignment], list[torch.Tensor] | None],
) -> tuple[list[Trial], list[sympy.Symbol]]:
    """Trials at other sizes, and the axes that could not be varied.

    Each axis is tried alone, with the axes of equal size, and with all the others.
    """
    trials: list[Trial] = []
    stuck = dict.fromkeys(axes)
    equals = collections.defaultdict(list)
    for axis in axes:
        equals[here(axis)].append(axis)
    for group in (*([axis] for axis in axes), *equals.values(), axes):
        for grow in (lambda n: 2 * n + 257, lambda n: 2 * n, lambda n: n + 1):
            if stuck.keys() & set(group):
                at = here.changed({axis: grow(here(axis)) for axis in group})
                if (results := run(at)) is not None:
                    trials.append((at, results))
                    stuck = {axis: None for axis in stuck if axis not in group}
    return trials, list(stuck)


def _generalised(trials: list[Trial], index: int, sizes: list[Any]) -> torch.Tensor:
    """A fake result, each of whose sizes is a constant, an argument's size or a new symbol."""

    def size(axis: int) -> Any:
        seen = [results[index].shape[axis] for _, results in trials]
        if len(set(seen)) == 1:
            return seen[0]
        for n in sizes:
            if [at(n.node.expr) for at, _ in trials] == seen:
                return twin(n)
        return symbols.new_number(sizes[0].node.shape_env, int, seen[0], symbols.SIZE_RANGE)

    like = trials[0][1][index]
    shape = [size(axis) for axis in range(like.ndim)]
    return torch.empty_permuted(shape, like.dim_order(), dtype=like.dtype, device=like.device)


@patch("The kernels of max_pool1d, kron, histogram and many more take only plain sizes.")
def measured_results(op: Operator, result: Any) -> Iterator[None]:
    dispatch = FakeTensorMode.dispatch

    def giving(mode: FakeTensorMode, called: Any, *args: Any, **kwargs: Any) -> Any:
        return result if called is op else dispatch(mode, called, *args, **kwargs)

    with contextlib.ExitStack() as stack:
        if fakes.is_composite(op):
            stack.enter_context(kernels_installed([(op, _COMPOSITE, lambda *_, **__: result)]))
        stack.enter_context(mock.patch.object(FakeTensorMode, "dispatch", giving))
        yield
