"""The shapes of results that PyTorch's fake tensors get wrong, or cannot find without data."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch._subclasses import fake_impls

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_fake_unique = fake_impls._unique


def _ctc_loss(
    log_probs: torch.Tensor,
    targets: torch.Tensor,
    input_lengths: Any,
    target_lengths: Any,
    blank: int = 0,
    reduction: int = 1,
    zero_infinity: bool = False,
) -> torch.Tensor:
    shape = () if reduction else log_probs.shape[1:-1]
    return torch.empty(shape, dtype=log_probs.dtype, device=log_probs.device)


def _covariance(x: torch.Tensor, **options: Any) -> torch.Tensor:
    variables = x.shape[0] if x.ndim == 2 else 1
    dtype = torch.result_type(x, 1.0)
    if (weights := options.get("aweights")) is not None:
        dtype = torch.promote_types(dtype, weights.dtype)
    return torch.empty((variables, variables), dtype=dtype, device=x.device).squeeze()


def _unique(mode: Any, op: Any, x: Any, dim: int | None, *args: Any, **kwargs: Any) -> Any:
    """PyTorch's fake unique_consecutive has the wrong rank for `dim=-1`."""
    return _fake_unique(mode, op, x, dim and dim % max(x.ndim, 1), *args, **kwargs)


#: Composite operators whose own kernels look at the data.
_KERNELS: dict[Any, Any] = {
    torch.ops.aten.ctc_loss.IntList: _ctc_loss,
    torch.ops.aten.ctc_loss.Tensor: _ctc_loss,
    torch.ops.aten.cov.default: _covariance,
    torch.ops.aten.corrcoef.default: _covariance,
}


@contextlib.contextmanager
def shape_kernels() -> Iterator[None]:
    """These give no values, so they are only for where every tensor is fake."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(fake_impls, "_unique", _unique))
        for op, kernel in _KERNELS.items():
            stack.enter_context(mock.patch.dict(op.py_kernels, {_COMPOSITE: kernel}))
            op._dispatch_cache.clear()
            stack.callback(op._dispatch_cache.clear)
        yield
