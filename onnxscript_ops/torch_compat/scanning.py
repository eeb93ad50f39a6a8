"""The `scan` operator itself. PyTorch's public wrapper would compile the step with Dynamo first."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch._higher_order_ops.scan import scan_op


def scan(
    step: Callable[..., Sequence[torch.Tensor]],
    state: list[torch.Tensor],
    sequences: list[torch.Tensor],
    others: tuple[torch.Tensor, ...],
) -> Sequence[torch.Tensor]:
    """`step(*state, *rows, *others)` gives the next state, and then the results to stack."""
    return scan_op(step, state, sequences, others)
