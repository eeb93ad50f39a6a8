"""The given inputs with other values, to reach the other side of a branch on data."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

Change = Callable[[torch.Tensor], torch.Tensor]

# The changes to floats, mild ones first. Constant inputs come last, since they are full of ties.
_OF_FLOATS: list[Change] = [
    torch.neg,
    torch.abs,
    lambda x: -x.abs(),
    lambda x: x / 16,
    lambda x: x * 16,
    lambda x: x.abs() * 256,
    lambda x: x.abs() * -256,
    lambda x: x / 4096,
    torch.zeros_like,
]
# Integers are often indices or masks, so they stay small.
_OF_OTHERS: list[Change] = [torch.ones_like, torch.zeros_like, lambda x: (x == 0).to(x.dtype)]
_MOST_CHANGED_ALONE = 4


def variants(arguments: Sequence[Any]) -> Iterator[list[Any]]:
    """The arguments with each change made to all the tensors that it suits, and then to each."""
    tensors = {n: x for n, x in enumerate(arguments) if isinstance(x, torch.Tensor) and x.numel()}
    floats = [n for n, x in tensors.items() if x.is_floating_point() and x.element_size() > 1]
    others = [n for n, x in tensors.items() if not (x.is_floating_point() or x.is_complex())]
    for changes, suited in ((_OF_FLOATS, floats), (_OF_OTHERS, others)):
        groups = [tuple(suited), *((n,) for n in suited[:_MOST_CHANGED_ALONE])]
        for change in changes:
            for group in filter(None, dict.fromkeys(groups)):
                yield [change(x) if n in group else x for n, x in enumerate(arguments)]
