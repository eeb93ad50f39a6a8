"""Derivatives and vmap in `forward`, as the ordinary operators that compute them."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from onnxscript_ops.capture.control_flow import need
from onnxscript_ops.capture.overrides import transforms
from onnxscript_ops.capture.overrides.wrapping import forward_inside
from onnxscript_ops.torch_compat import pytree
from onnxscript_ops.torch_compat.patches import patch
from onnxscript_ops.torch_compat.redirection import redirected


@contextlib.contextmanager
def adapting() -> Iterator[None]:
    with (
        transforms.function_transforms(),
        transforms.backward_passes(lambda: need(whole_forward)),
        jacobian_at_once(),
    ):
        yield


@patch("`jacobian` takes a backward pass for each row, which fixes their number")
def jacobian_at_once() -> Iterator[None]:
    with redirected(torch.autograd.functional.jacobian, _jacobian):
        yield


def whole_forward(model: torch.nn.Module) -> contextlib.AbstractContextManager[None]:
    """Trace all of `forward` below autograd, since `grad` does not say where its part began."""
    return forward_inside(model, transforms.below_autograd)


def _jacobian(
    original: Callable[..., Any],
    func: Callable[..., Any],
    inputs: Any,
    create_graph: bool = False,
    strict: bool = False,
    vectorize: bool = False,
    strategy: str = "reverse-mode",
) -> Any:
    """`torch.autograd.functional.jacobian`, with all rows computed at once."""
    need(whole_forward)
    several = isinstance(inputs, tuple)
    with torch.enable_grad():
        xs = [
            x.view_as(x) if create_graph and x.requires_grad else x.detach().requires_grad_()
            for x in (inputs if several else [inputs])
        ]

        def of(y: torch.Tensor) -> Any:
            def row(direction: torch.Tensor) -> tuple[torch.Tensor, ...]:
                options = {"create_graph": create_graph, "allow_unused": True}
                found = torch.autograd.grad(y, xs, direction, retain_graph=True, **options)
                return tuple(torch.zeros_like(x) if g is None else g for g, x in zip(found, xs))

            if y.requires_grad:
                basis = torch.eye(y.numel(), dtype=y.dtype, device=y.device)
                rows = torch.vmap(row)(basis.reshape(y.numel(), *y.shape))
                blocks = [block.reshape(y.shape + x.shape) for block, x in zip(rows, xs)]
            else:
                blocks = [x.new_zeros(y.shape + x.shape) for x in xs]
            return tuple(blocks) if several else blocks[0]

        return pytree.tree_map(of, func(*xs))
