"""`torch.cond`, traced as any Python branch is, so that its sides may decide and write too."""

from __future__ import annotations

import contextlib
from typing import Any

from onnxscript_ops.capture.control_flow import Site
from onnxscript_ops.torch_adapter import frames, interception


def adapting() -> contextlib.AbstractContextManager[None]:
    return interception.conds(_cond)


def _cond(pred: Any, true_fn: Any, false_fn: Any, operands: Any) -> Any:
    frame = frames.deciding_frame()
    site = Site(frame.f_code.co_filename, frame.f_lineno, frame.f_lasti, is_explicit=True)
    return site.branch(pred, lambda: true_fn(*operands), lambda: false_fn(*operands))
