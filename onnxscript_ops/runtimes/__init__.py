"""Anything that can run an ONNX model, behind one small interface.

    session = resolve("onnxruntime@.venv-1.20").load(model)
    outputs = session.run({"x": torch.ones(3)})

This package knows nothing of the rest of onnxscript_ops.
"""

from onnxscript_ops.runtimes.errors import (
    CrashError,
    HangError,
    LoadError,
    RunError,
    RuntimeFailure,
    UnavailableError,
)
from onnxscript_ops.runtimes.runtime import Platform, Runtime, Session
from onnxscript_ops.runtimes.spec import resolve

__all__ = [
    "CrashError",
    "HangError",
    "LoadError",
    "Platform",
    "RunError",
    "Runtime",
    "RuntimeFailure",
    "Session",
    "UnavailableError",
    "resolve",
]
