"""Tracing below autograd and vmap, where their work has turned into ordinary operators.

torch.export traces above them. There it sees neither what a backward pass reads, nor the
operators that a batching rule calls.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch.fx.experimental import proxy_tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from onnxscript_ops.capture.overrides.transform_kernels import (
    kernels_for_dynamic_sizes,
    kernels_that_differentiate,
)
from onnxscript_ops.torch_compat.patches import patch
from onnxscript_ops.torch_compat.private import eager_transforms, vmap
from onnxscript_ops.torch_compat.redirection import redirected

#: The functions that every transform of torch.func calls.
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
    """Move the tracer below autograd. It goes on recording into the same graph."""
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
        kernels_that_differentiate(),
    ):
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
    """Call `notify` if a backward pass starts while the tracer is still above autograd."""

    def watching(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if _is_above_autograd():
            notify()
        return function(*args, **kwargs)

    with (
        redirected(torch.autograd.graph._engine_run_backward, watching),
        redirected(torch.autograd.forward_ad.enter_dual_level, watching),
    ):
        yield
