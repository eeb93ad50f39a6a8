"""Makes a Case of a model and one example: every axis that PyTorch lets vary is dynamic."""

from __future__ import annotations

import copy
import inspect
import time
from collections.abc import Mapping

import torch
from torch.utils import _pytree as pytree

from benchmarks.case import Case, tensors

Inputs = tuple[torch.Tensor, ...]
#: An axis and its size in the example. It changes in every input that has it.
Axis = tuple[int, int]

MOST_WEIGHTS, MOST_ELEMENTS, MOST_SECONDS = 5e6, 2e5, 0.2


def resized(args: Inputs, sizes: Mapping[Axis, int]) -> Inputs:
    """The elements are drawn from the example's, so that they stay in the model's domain."""

    def redrawn(x: torch.Tensor) -> torch.Tensor:
        shape = [sizes.get(axis, axis[1]) for axis in enumerate(x.shape)]
        chosen = x.flatten()[torch.randint(x.numel(), shape)]
        if x.is_floating_point():
            return chosen * (1 - 0.1 * torch.rand(shape, dtype=x.dtype))
        return chosen

    return tuple(map(redrawn, args))


@torch.no_grad()
def _results(model: torch.nn.Module, args: Inputs) -> list[torch.Tensor]:
    leaves = pytree.tree_leaves(copy.deepcopy(model)(*map(torch.clone, args)))
    assert leaves and all(x is None or torch.is_tensor(x) for x in leaves), "other results"
    return tensors(leaves)


def at_every_size(model: torch.nn.Module, args: Inputs) -> Case:
    """Raises AssertionError where PyTorch's own result is no reference."""
    assert args and all(torch.is_tensor(x) and x.numel() for x in args), "other inputs"
    assert sum(x.numel() for x in model.parameters()) < MOST_WEIGHTS, "too large"
    assert sum(x.numel() for x in args) < MOST_ELEMENTS, "too large"
    start = time.process_time()
    ranks = [x.ndim for x in _results(model, args)]
    assert time.process_time() - start < MOST_SECONDS, "too slow"

    def serves(feed: Inputs) -> bool:
        """Finite results of the example's ranks, which a rounding of the inputs does not upset."""
        rounded = tuple(x * (1 + 2e-7) if x.is_floating_point() else x for x in feed)
        try:
            found = _results(model, feed)
            torch.testing.assert_close(found, _results(model, rounded), rtol=1e-4, atol=1e-4)
        except Exception:
            return False
        return [x.ndim for x in found] == ranks and all(x.isfinite().all() for x in found)

    assert ranks and serves(args), "random, not finite or ill-conditioned"
    larger: dict[Axis, int] = {}
    for axis, n in sorted({(axis, n) for x in args for axis, n in enumerate(x.shape) if n > 1}):
        for size in (n + 3 + axis, n * 2) if n < 32 else (n * 3 // 2,):
            if serves(resized(args, {**larger, (axis, n): size})):
                larger[axis, n] = size
                break
    others = [larger, *({axis: size} for axis, size in larger.items())]
    others += [{axis: 1} for axis in larger if axis[0] == 0]
    feeds = [feed for sizes in others if serves(feed := resized(args, sizes))]
    dynamic = torch.export.Dim.DYNAMIC
    shapes = tuple({i: dynamic for i, n in enumerate(x.shape) if (i, n) in larger} for x in args)
    signature = inspect.getfullargspec(model.forward)
    if signature.varargs and len(shapes) > (named := len(signature.args) - 1):
        shapes = (*shapes[:named], shapes[named:])
    return Case(model, args, feeds, shapes if larger else None, rtol=1e-3, rms_tol=1e-4)
