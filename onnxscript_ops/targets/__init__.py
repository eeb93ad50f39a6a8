"""The runtimes that a graph can be written for. A target is a table of data."""

from __future__ import annotations

import functools
import importlib
import pkgutil

from onnxscript_ops.targets import workarounds
from onnxscript_ops.targets.lowering import Target
from onnxscript_ops.targets.tables import Kernels, faults

OLDEST_OPSET = 14
DEFAULT_OPSET = 20
DEFAULT_TARGET = "onnxruntime"

#: Name: (newest opset, table of kernels, tables of faults).
TARGETS: dict[str, tuple[int, str | None, tuple[str, ...]]] = {
    "onnxruntime": (28, "onnxruntime.kernels.txt", ("onnxruntime.faults.txt",)),
    "onnxruntime-1.20": (
        21,
        "onnxruntime-1.20.kernels.txt",
        ("onnxruntime.faults.txt", "onnxruntime-1.20.faults.txt"),
    ),
    "onnxruntime-cuda": (
        22,  # the newest that has passed there; at 28 a causal Attention node crashes
        "onnxruntime.kernels.txt",
        ("onnxruntime.faults.txt", "onnxruntime-cuda.faults.txt"),
    ),
    "openvino": (
        21,
        "onnxruntime-1.20.kernels.txt",
        ("onnxruntime.faults.txt", "onnxruntime-1.20.faults.txt", "openvino.faults.txt"),
    ),
    "onnx": (28, None, ()),
}


@functools.cache
def find(name: str) -> Target:
    if name not in TARGETS:
        raise ValueError(f"target must be one of {', '.join(map(repr, TARGETS))}, not {name!r}")
    for module in pkgutil.iter_modules(workarounds.__path__):
        importlib.import_module(f"{workarounds.__name__}.{module.name}")
    newest_opset, kernels, fault_tables = TARGETS[name]
    return Target(name, newest_opset, Kernels(kernels) if kernels else None, faults(*fault_tables))
