"""Work that PyTorch's tracer repeats or does needlessly, and that a capture can do without."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental import proxy_tensor
from torch.fx.experimental.sym_node import SymNode

_ARITHMETIC = "add sub mul int_floordiv eq ne lt le gt ge sym_max sym_min sym_and sym_or".split()


@contextlib.contextmanager
def shortcuts() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for name in (f"_{name}" for name in _ARITHMETIC):
            if method := getattr(SymNode, name, None):
                stack.enter_context(mock.patch.object(SymNode, name, _remembered(method)))
        # Each node's "tensor_meta" need not say which memory format the tensor is in.
        brief = functools.partial(proxy_tensor._extract_tensor_metadata, include_contiguity=False)
        stack.enter_context(mock.patch.object(proxy_tensor, "_extract_tensor_metadata", brief))
        cached = _without_symbolic_views(FakeTensorMode._cached_dispatch_impl)
        stack.enter_context(mock.patch.object(FakeTensorMode, "_cached_dispatch_impl", cached))
        yield


def _without_symbolic_views(cached: Callable[..., Any]) -> Callable[..., Any]:
    """A view with dynamic sizes takes longer to rebuild from the cache than to make."""

    def dispatch(mode: Any, op: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if getattr(op, "is_view", False) and getattr(args[0], "_has_symbolic_sizes_strides", False):
            return mode._dispatch_impl(op, types, args, kwargs)
        return cached(mode, op, types, args, kwargs)

    return dispatch


def _remembered(method: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """Every layer of a model asks the same questions about the same sizes and strides."""
    answers: dict[Any, Any] = {}

    def remembering(a: Any, b: Any) -> Any:
        if not isinstance(b, SymNode) or proxy_tensor.get_proxy_mode():  # it is to be recorded
            return method(a, b)
        key = (a.expr, b.expr, a.hint, b.hint, a.pytype, b.pytype, id(a.shape_env))
        if key not in answers:
            answers[key] = method(a, b)
        return answers[key]

    return remembering
