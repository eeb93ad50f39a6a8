"""`patched`: for libraries that call `torch.onnx.export` themselves."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from onnxscript_ops.exporter.pipeline import export
from onnxscript_ops.torch_compat.redirection import redirected

_STOCK_EXPORT = torch.onnx.export


@contextlib.contextmanager
def patched(**overrides: Any) -> Iterator[None]:
    """Inside the block, `torch.onnx.export` is `onnxscript_ops.export`, in every thread.

    Args:
        overrides: Arguments of `export`, such as `target` or `verify`. They win over the caller's.
    """

    def ours(stock: Any, /, *args: Any, **kwargs: Any) -> Any:
        return export(*args, **{**kwargs, **overrides})

    with redirected(_STOCK_EXPORT, ours):
        yield
