"""Checks that a step makes of its inputs, named so that the runtime's error explains itself."""

from __future__ import annotations

import torch

from onnxscript_ops.graph import Tensor, checks
from onnxscript_ops.registry import AsIs, implements


@torch.library.custom_op("onnxscript_ops::require", mutates_args=())
def require(x: torch.Tensor, holds: torch.Tensor, condition: str) -> torch.Tensor:
    """Gives `x` back, and stops unless `holds`. The graph keeps it only if the result is used."""
    if not holds:
        raise RuntimeError(f"assumption {condition}")
    return x.clone()


@require.register_fake
def _(x: torch.Tensor, holds: torch.Tensor, condition: str) -> torch.Tensor:
    return torch.empty_like(x)


@implements(require)
def _translated(x: AsIs, holds: AsIs, condition: str) -> Tensor:
    earlier = checks.token()
    checks.check(holds, condition, checks.ASSERTED)
    checked = checks.behind_checks(x)
    # Only `x` waits. If all later calls did, that would hide the causal mask from the fusions.
    checks.set_token(earlier)
    return checked


def scalar(size: int) -> torch.Tensor:
    """A size as a tensor, so that comparing it leaves the capture nothing to decide."""
    return torch.full((), size, dtype=torch.int64)
