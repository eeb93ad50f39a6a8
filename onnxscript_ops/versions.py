"""Says in one sentence when a dependency is a version that this release was not run with."""

from __future__ import annotations

import re
import warnings

import onnx
import onnxruntime
import onnxscript
import torch

#: The oldest that works, and the first that has not been tried. pyproject.toml declares the same.
RANGES = {
    "torch": ("2.13", "2.15"),
    "onnx": ("1.24", "2"),
    "onnxruntime": ("1.32", "2"),
    "onnxscript": ("0.7.2", "0.8"),
}


def _numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:3]]


def check(name: str, version: str) -> None:
    oldest, untried = RANGES[name]
    advice = f'pip install "{name}>={oldest},<{untried}"'
    if _numbers(version) < _numbers(oldest):
        raise ImportError(f"onnxscript_ops cannot work with {name} {version}: {advice}")
    if _numbers(version) >= _numbers(untried):
        message = f"onnxscript_ops has not been tried with {name} {version}. If it fails: {advice}"
        warnings.warn(message, stacklevel=2)


# By the modules' own word, since builds such as onnxruntime-gpu go by other package names.
for _module in (torch, onnx, onnxruntime, onnxscript):
    check(_module.__name__, _module.__version__)
