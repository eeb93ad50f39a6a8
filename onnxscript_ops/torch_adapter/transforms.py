"""Tracing below autograd and vmap, where their work has turned into ordinary operators.

torch.export traces above them. There it sees neither what a backward pass reads, nor the
operators that a batching rule calls.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch._functorch import eager_transforms, vmap
from torch.fx.experimental import proxy_tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from onnxscript_ops.torch_adapter.patches import patch
from onnxscript_ops.torch_adapter.redirection import redirected

aten: Any = torch.ops.aten
#: What the transforms of torch.func all come down to.
_TRANSFORMS = [
    (vmap, "_flat_vmap"),
    (vmap, "lazy_load_decompositions"),
    (eager_transforms, "grad_and_value_impl"),
    (eager_transforms, "_vjp_with_argnums"),
    (eager_transforms, "_jvp_with_argnums"),
    (eager_transforms, "_autograd_grad"),
]


def _is_above_autograd() -> bool:
    return getattr(proxy_tensor.get_proxy_mode(), "pre_dispatch", False)


@contextlib.contextmanager
def below_autograd() -> Iterator[None]:
    """Go on recording into the same graph."""
    if not _is_above_autograd():
        yield
        return
    above: Any = proxy_tensor.get_proxy_mode()
    below = proxy_tensor.ProxyTorchDispatchMode(
        above.tracer,
        above.tracing_mode,
        _allow_fake_constant=above._allow_fake_constant,
        _error_on_data_dependent_ops=above._error_on_data_dependent_ops,
    )
    with (
        proxy_tensor._temp_remove_pre_dispatch_torch_function_mode(),
        below,
        sdpa_kernel(SDPBackend.MATH),  # the backward pass of a fused kernel is one operator
        kernels_for_dynamic_sizes(),
    ):
        yield


def _linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> Any:
    return x @ weight.t() if bias is None else x @ weight.t() + bias


def _slice_backward(
    grad: torch.Tensor, sizes: Any, dim: int, start: Any, end: Any, step: Any
) -> torch.Tensor:
    size = sizes[dim]
    start = torch.sym_max(start + size, 0) if start < 0 else torch.sym_min(start, size)
    if step != 1:
        end = start + grad.shape[dim] * step
        return torch.slice_scatter(grad.new_zeros(sizes), grad, dim, start, end, step)
    later_axes = [0, 0] * (len(sizes) - 1 - dim % len(sizes))
    return torch.nn.functional.pad(grad, [*later_axes, start, size - start - grad.shape[dim]])


def _select_backward(grad: torch.Tensor, sizes: Any, dim: int, index: Any) -> torch.Tensor:
    return _slice_backward(grad.unsqueeze(dim), sizes, dim, index, None, 1)


def _zero_view(x: torch.Tensor, sizes: Any) -> torch.Tensor:
    shape = torch.empty(x.shape).view(sizes).shape
    return aten._efficientzerotensor(shape, dtype=x.dtype, device=x.device)


def _zero_product(a: Any, b: Any) -> torch.Tensor:
    tensors = [x for x in (a, b) if isinstance(x, torch.Tensor)]
    shape, dtype = torch.broadcast_shapes(*(x.shape for x in tensors)), torch.result_type(a, b)
    return aten._efficientzerotensor(shape, dtype=dtype, device=tensors[0].device)


def _with_zeros(op: Any, *operands: Any, **kwargs: Any) -> torch.Tensor:
    def plain(x: Any) -> Any:
        is_zero = isinstance(x, torch.Tensor) and x._is_zerotensor()
        return torch.zeros(x.shape, dtype=x.dtype, device=x.device) if is_zero else x

    return op(*map(plain, operands), **kwargs)


@patch("These kernels of vmap and of forward-mode derivatives fix the sizes that they read")
def kernels_for_dynamic_sizes() -> Iterator[None]:
    keys = torch._C.DispatchKey
    kernels = [
        (aten.linear.default, keys.FuncTorchDynamicLayerFrontMode, _linear),
        (aten.slice_backward.default, keys.FuncTorchDynamicLayerFrontMode, _slice_backward),
        (aten.select_backward.default, keys.FuncTorchDynamicLayerFrontMode, _select_backward),
        (aten.view.default, keys.ZeroTensor, _zero_view),
        (aten.mul.Tensor, keys.ZeroTensor, _zero_product),
        (aten.add.Tensor, keys.ZeroTensor, functools.partial(_with_zeros, torch.add)),
        (aten.sub.Tensor, keys.ZeroTensor, functools.partial(_with_zeros, torch.sub)),
    ]
    with contextlib.ExitStack() as stack:
        for op, key, kernel in kernels:
            stack.enter_context(mock.patch.dict(op.py_kernels, {key: kernel}))
            op._dispatch_cache.clear()
            stack.callback(op._dispatch_cache.clear)
        yield


@patch("torch.export records vmap's and grad's bookkeeping, and not what they compute")
def function_transforms() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for module, name in _TRANSFORMS:
            lowered = below_autograd()(getattr(module, name))
            stack.enter_context(mock.patch.object(module, name, lowered))
        yield


@patch("A backward pass reads tensors that torch.export has not traced")
def backward_passes(notify: Callable[[], Any]) -> Iterator[None]:
    """Calls `notify` when autograd is used above itself, which is too late to go below."""

    def watching(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if _is_above_autograd():
            notify()
        return function(*args, **kwargs)

    with (
        redirected(torch.autograd.graph._engine_run_backward, watching),
        redirected(torch.autograd.forward_ad.enter_dual_level, watching),
    ):
        yield
