"""What later releases of PyTorch have changed, put back as it is in the oldest that we support.

Each change is recognised by a name that came with it, since a nightly build's number says little.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
import torch._dynamo.config
from torch._subclasses.fake_tensor import FakeTensor
from torch.export import _trace

from onnxscript_ops.torch_compat.patches import patch


@contextlib.contextmanager
def as_in_every_release() -> Iterator[None]:
    with no_compile_context(), python_fake_tensors(), lists_made_in_python():
        yield


def in_dynamo() -> bool:
    """Whether Dynamo is tracing. The answer is right only under `no_compile_context`."""
    return torch._guards.CompileContext.try_get() is not None


@patch(
    "From 2.15, `torch.export` labels its logs with the context that tells Dynamo apart.",
    is_due=hasattr(_trace, "_non_strict_export_compile_context"),
)
def no_compile_context() -> Iterator[None]:
    with mock.patch.object(_trace, "_non_strict_export_compile_context", contextlib.nullcontext):
        yield


@patch(
    "From 2.16, a setting swaps in fake tensors that are written in C++, which no patch reaches.",
    is_due=hasattr(torch._dynamo.config, "use_cpp_fake_tensor"),
)
def python_fake_tensors() -> Iterator[None]:
    with torch._dynamo.config.patch(use_cpp_fake_tensor=False):
        yield


@patch(
    "From 2.16, `tolist` reads a length in C++, where that passes for a kernel's question.",
    is_due=hasattr(torch._C, "_fake_tensor_to_list"),
)
def lists_made_in_python() -> Iterator[None]:
    def tolist(x: torch.Tensor) -> Any:
        return [tolist(row) for row in x] if x.ndim else x.item()

    with mock.patch.object(FakeTensor, "tolist", tolist):
        yield
