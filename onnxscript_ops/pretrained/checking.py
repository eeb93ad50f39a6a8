"""Runs a graph's file in ONNX Runtime, and measures it against PyTorch's results."""

from __future__ import annotations

import math
from collections.abc import Sequence
from pathlib import Path

import onnx
import torch

from onnxscript_ops import runtimes
from onnxscript_ops.precision.error import relative_error
from onnxscript_ops.precision.goal import Goal
from onnxscript_ops.pretrained import graphs
from onnxscript_ops.pretrained.parts import Call
from onnxscript_ops.pretrained.summary import Row
from onnxscript_ops.verifier.difference import Difference, Tolerance, describe, measure
from onnxscript_ops.verifier.errors import one_line


def check(folder: Path, file: str, calls: Sequence[Call], goal: Goal, bounded: int | None) -> Row:
    """Measure one file on the calls: its first `bounded` outputs, or all of them."""
    path, tolerance = folder / file, goal.tolerance
    if not path.is_file():
        return Row(file, 0, math.inf, tolerance, "it is missing")
    size = sum(x.stat().st_size for x in [path, *graphs.data_of(path)])
    try:
        error, fault = _worst(path, calls, goal, bounded)
    except runtimes.RuntimeFailure as failure:
        error, fault = math.inf, one_line(Exception(Difference.of_failure(failure).detail))
    return Row(file, size, error, tolerance, fault)


def _worst(path: Path, calls: Sequence[Call], goal: Goal, bounded: int | None) -> tuple[float, str]:
    # A weight in a data file is mapped, and to pack it would hold it twice. Floats lose only time.
    config = {"session.disable_prepacking": "1"} if goal.precision == "float32" else {}
    with runtimes.resolve("onnxruntime") as runtime:
        session = runtime.load(path, threads=torch.get_num_threads(), config=config)
        names = [x.name for x in onnx.load(path, load_external_data=False).graph.output]
        if names != list(calls[0].outputs):
            return math.inf, f"it gives {names[:3]}, and the model {list(calls[0].outputs)[:3]}"
        worst, fault = 0.0, ""
        for call in calls:
            results = session.run(call.inputs)[:bounded]
            for (name, expected), actual in zip(call.outputs.items(), results):
                if (error := relative_error(actual, expected)) > max(worst, goal.tolerance):
                    key, given = next(iter(call.inputs.items()))
                    detail = measure(actual, expected, Tolerance(rtol=goal.tolerance)).detail
                    fault = f"{name}, for {key} of {describe(given)}: {detail}"
                worst = max(worst, error)
    return worst, fault
