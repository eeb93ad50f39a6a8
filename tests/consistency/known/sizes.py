"""Calls whose graph takes fewer sizes than PyTorch does. It is refused, or stops at a check."""

import torch

from tests.consistency.known import aten, xfail

ROWS = [
    xfail(
        aten.cross.default,
        when=lambda call: call["dim"] is None,
        failure="fixed",
        reason="Without `dim` it works along the first axis of size 3, so that axis is fixed",
    ),
    xfail(
        aten.trapz.x,
        aten.trapezoid.x,
        aten.cumulative_trapezoid.x,
        when=lambda call: call["x"].shape == (1, 3),
        failure="fixed",
        reason="If the example has two points, and `x` is broadcast, their number is fixed",
    ),
    xfail(
        aten.gru_cell.default,
        aten.rnn_tanh_cell.default,
        dtypes=[torch.complex64, torch.complex128],
        failure="fixed",
        pytorch="<2.16",
        reason="For complex numbers, the graph checks that the weights have the example's sizes",
    ),
    xfail(
        aten.linalg_lstsq.default,
        failure="fixed",
        message="stops",
        reason="Only a tall matrix has residuals, so the graph stops if it is not as the example",
    ),
    xfail(
        aten.resize_as_.default,
        failure="fixed",
        reason="PyTorch's tracer fixes the sizes of the template",
    ),
]
