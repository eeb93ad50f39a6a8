"""An autograd.Function with a `symbolic` is one call: its `forward` may be a placeholder."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.fx.experimental import proxy_tensor

from onnxscript_ops import torch_compat
from onnxscript_ops.torch_compat import Args, Keywords, on_real_tensors, pytree, symbolic
from onnxscript_ops.torch_compat.patches import patch
from onnxscript_ops.torch_compat.redirection import replaced

#: The opsets at which `symbolic` is tried for its shapes. The translation runs it again, at the
#: export's opset.
_OPSETS = (18, 11)
_FROM_DATA = -1


def adapting() -> contextlib.AbstractContextManager[None]:
    return functions_with_symbolic(_apply)


@torch.library.custom_op(
    "onnxscript_ops::symbolic",
    mutates_args=(),
    schema="(int call, Tensor[] inputs, ScalarType[] dtypes, int[] ranks, SymInt[] sizes) "
    "-> Tensor[]",
)
def _call(call: int, inputs: Sequence[Tensor], dtypes: Any, ranks: Any, sizes: Any) -> list[Tensor]:
    function, arguments = symbolic.CALLS[call]
    given = iter(inputs)
    results = function.apply(
        *pytree.tree_map_only(symbolic.Input, lambda _: next(given), arguments)
    )
    return [x.clone() for x in pytree.tree_leaves(results)]


@_call.register_fake
def _(call: int, inputs: Sequence[Tensor], dtypes: Any, ranks: Any, sizes: Any) -> list[Tensor]:
    new_size = torch.library.get_ctx().new_dynamic_size
    flat = (new_size() if type(size) is int and size == _FROM_DATA else size for size in sizes)
    device = inputs[0].device if inputs else "cpu"
    shapes = [[next(flat) for _ in range(rank)] for rank in ranks]
    return [torch.empty(shape, dtype=dtype, device=device) for shape, dtype in zip(shapes, dtypes)]


def _apply(
    function: Callable[..., Any], forward: Callable[..., Any], args: Args, kwargs: Keywords
) -> Any:
    if kwargs:
        raise TypeError(f"{function.__name__}.symbolic takes no keywords: pass them by position")
    inputs: list[Tensor] = []

    def described(x: Any) -> symbolic.Input:
        if not isinstance(x, Tensor):
            x = torch.scalar_tensor(x, dtype=torch.long if isinstance(x, torch.SymInt) else None)
        inputs.append(x)
        sizes = map(torch_compat.expression, x.shape)
        return symbolic.Input(x.dtype, tuple(n if isinstance(n, int) else None for n in sizes))

    arguments = pytree.tree_map_only((Tensor, *torch_compat.SYMBOLS), described, args)
    written = _written(function, arguments)
    dtypes, shapes = _results(written, inputs, lambda: _likeness(forward, args))
    if (function, arguments) not in symbolic.CALLS:
        symbolic.CALLS.append((function, arguments))
    call = symbolic.CALLS.index((function, arguments))
    sizes = [size for shape in shapes for size in shape]
    results = _call(call, inputs, dtypes, list(map(len, shapes)), sizes)
    return results[0] if written.is_one_tensor else tuple(results)


def _written(function: Any, arguments: Any) -> symbolic.Written:
    errors = []
    for opset in _OPSETS:
        try:
            return symbolic.write(function.symbolic, arguments, opset)
        except Exception as error:
            errors.append(error)
    raise RuntimeError(
        f"{function.__name__}.symbolic fails with {type(errors[0]).__name__}: {errors[0]}. "
        "Mend it, or delete it if forward computes the result"
    ) from errors[0]


def _results(
    written: symbolic.Written, inputs: list[Tensor], likeness: Callable[[], Any]
) -> tuple[list[Any], list[list[Any]]]:
    """The dtypes and shapes of the results: ONNX's inference, with `forward` filling the gaps."""
    dtypes: list[Any] = list(written.dtypes)
    shapes: list[Any] = [
        shape
        and [inputs[n.input].shape[n.axis] if isinstance(n, symbolic.SizeOf) else n for n in shape]
        for shape in written.shapes
    ]
    has_gaps = any(n is None for shape in shapes for n in shape or ())
    if None in dtypes or None in shapes or (has_gaps and not written.depends_on_data):
        for index, (dtype, sizes) in zip(range(len(dtypes)), likeness(), strict=True):
            dtypes[index] = dtypes[index] or dtype
            shapes[index] = [None] * len(sizes) if shapes[index] is None else shapes[index]
            if len(sizes) == len(shapes[index]) and not written.depends_on_data:
                shapes[index] = [b if a is None else a for a, b in zip(shapes[index], sizes)]
    return dtypes, [[_FROM_DATA if n is None else n for n in shape] for shape in shapes]


def _likeness(forward: Callable[..., Any], args: Args) -> list[tuple[torch.dtype, Sequence[Any]]]:
    try:
        results = forward(*pytree.tree_map_only(Tensor, torch.clone, args))
    except Exception:  # it needs real tensors, as an extension does. Their sizes prove nothing.
        with on_real_tensors():
            kinds = (Tensor, *torch_compat.SYMBOLS)
            results = forward(*pytree.tree_map_only(kinds, _real_like, args))
            return [(x.dtype, [None] * x.ndim) for x in pytree.tree_leaves(results)]
    return [(x.dtype, x.shape) for x in pytree.tree_leaves(results)]


def _real_like(x: Any) -> Any:
    if isinstance(x, Tensor):
        return torch.zeros([_real_like(n) for n in x.shape], dtype=x.dtype, device=x.device)
    return x if isinstance(x, int) else 2 if x.node.hint is None else x.node.hint


@patch("torch.export traces the forward of an autograd.Function, and ignores its symbolic")
def functions_with_symbolic(adapter: Callable[..., Any]) -> Iterator[None]:
    """Intercept each autograd.Function that has a `symbolic`.

    Its `forward` is replaced, since `apply` may be bound to a name already, or be written in C++.
    """

    def intercepted(function: Any) -> Any:
        forward = inspect.unwrap(function.forward, stop=lambda f: not hasattr(f, "intercepts"))
        takes_context = function.setup_context is torch.autograd.Function.setup_context

        @functools.wraps(forward)
        def either(*args: Any, **kwargs: Any) -> Any:
            if proxy_tensor.get_proxy_mode() is None:
                return forward(*args, **kwargs)
            if not takes_context:
                return adapter(function, forward, args, kwargs)
            unused = mock.Mock(needs_input_grad=(False,) * len(args))
            return adapter(function, functools.partial(forward, unused), args[1:], kwargs)

        either.intercepts = True  # type: ignore[attr-defined]
        return staticmethod(either)

    def watch(function: Any, **options: Any) -> None:
        if hasattr(function, "symbolic"):
            stack.enter_context(replaced(function, "forward", intercepted(function)))
        for subclass in function.__subclasses__():
            watch(subclass)

    with contextlib.ExitStack() as stack:
        watch(torch.autograd.Function)
        # `forward` may define such a class, or import it.
        stack.enter_context(
            replaced(torch.autograd.Function, "__init_subclass__", classmethod(watch))
        )
        yield
