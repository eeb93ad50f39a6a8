"""`torch.cond`, traced as any Python branch is, so that its arms may decide and write too."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

from onnxscript_ops.capture.control_flow import Site
from onnxscript_ops.capture.effects import events
from onnxscript_ops.capture.tracer import interception, session
from onnxscript_ops.torch_compat import Args, Keywords, frames
from onnxscript_ops.torch_compat.patches import patch
from onnxscript_ops.torch_compat.private import hop_utils


def adapting() -> contextlib.AbstractContextManager[None]:
    return conds(_cond)


def _cond(pred: Any, true_fn: Any, false_fn: Any, operands: Any) -> Any:
    site = Site.at(frames.deciding_frame(), is_explicit=True)
    return site.branch(pred, lambda: true_fn(*operands), lambda: false_fn(*operands))


@patch("Dynamo traces the arms of `torch.cond`, and follows the example at their own branches")
def conds(adapter: Callable[..., Any]) -> Iterator[None]:
    compiled = hop_utils._hop_compile_and_call

    def called(function: Callable[..., Any], args: Args, kwargs: Keywords | None = None) -> Any:
        is_cond = function.__name__ == "_cond_op_wrapper" and interception.active() is not None
        if is_cond:
            return adapter(*args)
        with events.paused():
            return compiled(session.new_to_dynamo(function), args, kwargs)

    with mock.patch.object(hop_utils, "_hop_compile_and_call", called):
        yield
