"""The kernels that take the place of PyTorch's, while a capture is below autograd."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch

from onnxscript_ops.torch_compat import shape_kernels
from onnxscript_ops.torch_compat.patches import kernels_installed, patch
from onnxscript_ops.torch_compat.private import _functorch, decomposition_table, tree_map

aten: Any = torch.ops.aten
Key = torch._C.DispatchKey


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


def _batch_first(x: Any) -> Any:
    """The tensor behind x, with the axis of the innermost vmap in front; or None if it has none."""
    value, axis = _functorch._unwrap_batched(x, _functorch.current_level())
    return None if axis is None else value.movedim(axis, 0)


def _below_vmap() -> Any:
    return torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(Key.FuncTorchBatched))


def _batched(x: torch.Tensor) -> torch.Tensor:
    return _functorch._add_batch_dim(x, 0, _functorch.current_level())


def _cat(tensors: list[torch.Tensor], dim: int = 0) -> torch.Tensor:
    with _below_vmap():
        moved = [_batch_first(x) for x in tensors]
        if (like := next((x for x in moved if x is not None), None)) is None:
            return torch.cat(tensors, dim)
        parts = [
            x.expand(like.shape[0], *x.shape) if y is None else y for x, y in zip(tensors, moved)
        ]
        return _batched(torch.cat(parts, dim + 1 if dim >= 0 else dim))


def _as_more_samples(op: Any, x: torch.Tensor, *rest: Any) -> Any:
    """A batching rule for an operator that treats each slice of its first axis alike."""
    with _below_vmap():
        moved, *others = (_batch_first(y) for y in (x, *rest) if isinstance(y, torch.Tensor))
        if moved is not None and all(other is None for other in others):
            results = op(moved.flatten(0, 1), *rest)
            return tree_map(lambda y: _batched(y.unflatten(0, moved.shape[:2])), results)
    return op._op_dk(Key.FuncTorchBatched, x, *rest)


@patch("These kernels of vmap and of forward-mode derivatives fix the sizes that they read.")
def kernels_for_dynamic_sizes() -> Iterator[None]:
    norms = [aten.native_layer_norm, aten.native_layer_norm_backward, aten.native_batch_norm]
    pools = aten.max_pool2d_with_indices, aten.avg_pool2d, aten._adaptive_avg_pool2d
    spatial = [packet.default for packet in (aten.convolution, *pools)]
    kernels: list[Any] = [
        (aten.linear.default, Key.FuncTorchDynamicLayerFrontMode, _linear),
        (aten.slice_backward.default, Key.FuncTorchDynamicLayerFrontMode, _slice_backward),
        (aten.select_backward.default, Key.FuncTorchDynamicLayerFrontMode, _select_backward),
        (aten.cat.default, Key.FuncTorchBatched, _cat),
        *((op, Key.FuncTorchBatched, functools.partial(_as_more_samples, op)) for op in spatial),
        *((op.default, Key.FuncTorchBatched, decomposition_table[op.default]) for op in norms),
        (aten.view.default, Key.ZeroTensor, _zero_view),
        (aten.mul.Tensor, Key.ZeroTensor, _zero_product),
        (aten.add.Tensor, Key.ZeroTensor, functools.partial(_with_zeros, torch.add)),
        (aten.sub.Tensor, Key.ZeroTensor, functools.partial(_with_zeros, torch.sub)),
    ]
    with kernels_installed(kernels):
        yield


def _pdist(x: torch.Tensor, p: float = 2) -> torch.Tensor:
    is_pair = torch.ones(x.shape[0], x.shape[0], dtype=torch.bool, device=x.device).triu(1)
    return torch.cdist(x, x, p, "donot_use_mm_for_euclid_dist")[is_pair]


@patch("Some operators have a backward operator that nothing decomposes, or only a shape kernel.")
def kernels_that_differentiate() -> Iterator[None]:
    composite = Key.CompositeImplicitAutograd
    packets = [aten.grid_sampler_2d, *(getattr(aten, f"replication_pad{n}d") for n in (1, 2, 3))]
    kernels = [(op.default, Key.Autograd, decomposition_table[op.default]) for op in packets]
    kernels.append((aten._pdist_forward.default, Key.Autograd, _pdist))
    for op in shape_kernels._KERNELS:  # here they would be traced, in the place of the operator
        own = decomposition_table.get(op) or functools.partial(op._op_dk, composite)
        kernels.append((op, composite, own))
    with (
        kernels_installed(kernels),
        mock.patch.object(torch._C, "_get_mkldnn_enabled", lambda: False),
    ):
        yield
