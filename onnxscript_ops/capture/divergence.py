"""Finds the first line at which a captured program leaves the model's own run."""

from __future__ import annotations

import collections
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from onnxscript_ops.capture import failures
from onnxscript_ops.torch_compat import Args, Keywords, frames, pytree

Line = tuple[str, int]


class Sums(TorchFunctionMode):
    """Records the sum of each tensor that each line of the model computes in a real call."""

    def __init__(self) -> None:
        super().__init__()
        self.by_line: dict[Line, list[complex]] = collections.defaultdict(list)

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Args = (),
        kwargs: Keywords | None = None,
    ) -> Any:
        result = func(*args, **kwargs or {})
        written = args[:1] if result is None else ()
        self.by_line[frames.deciding_line()] += _sums((result, written))
        return result

    def finder(self, found: list[Line]) -> Callable[[torch.fx.Node, object], None]:
        """An observer for a run of the program, which adds each line that differs to `found`."""
        pending: list[tuple[Line, bool]] = []

        def observe(node: torch.fx.Node, value: object) -> None:
            if (line := failures.line_of(node)) is None or not (sums := _sums(value)):
                return
            # A function of PyTorch's may be several nodes, of which only the last is its result.
            if pending and pending[-1][0] != line and not pending[-1][1]:
                found.append(pending[-1][0])
            real = self.by_line.get(line, [])
            pending.append((line, any(abs(sums[0] - x) <= 1e-4 * abs(x) or x != x for x in real)))

        return observe


def _sums(tree: object) -> list[complex]:
    tensors = (x for x in pytree.tree_leaves(tree) if type(x) is torch.Tensor)
    plain = (x for x in tensors if x.layout == torch.strided and not x.is_quantized)
    return [x.detach().to(torch.complex128).sum().item() for x in plain]
