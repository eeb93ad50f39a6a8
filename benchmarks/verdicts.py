"""The verdict on one whole model: exported once, and run at every size that PyTorch takes."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import os
import tempfile
from collections.abc import Callable, Sequence
from typing import Any

import torch

from benchmarks.case import Case, load


def axes_that_vary(tensors: Sequence[torch.Tensor]) -> dict[int, Any]:
    sizes = enumerate(zip(*(x.shape for x in tensors)))
    return {axis: torch.export.Dim.DYNAMIC for axis, each in sizes if len(set(each)) > 1}


def judge(build: Callable[[], Case], export: Callable[..., Any]) -> tuple[str, str]:
    """One of ok, stopped (at a check of the graph), refused, broken, wrong and not built."""
    torch.manual_seed(0)
    stage = "not built"
    try:
        case = build()
        _run(case, case.args)
        stage = "refused"
        with tempfile.TemporaryDirectory() as folder:  # one protobuf message holds only 2 GB
            path, shapes = os.path.join(folder, "model.onnx"), case.dynamic_shapes
            model = _alone(case, case.args).model  # a tracer may leave its tensors in the model
            program = export(model, case.args, path, dynamic_shapes=shapes, verbose=False)
            stage = "broken"
            session = load(path)
        _alone(case, case.args).check(session)
        served = [args for args in case.more_args if _is_served(case, args)]
        for args in served:
            stage = "other sizes"
            _alone(case, args).check(session)
    except Exception as error:
        if stage in ("broken", "other sizes"):
            is_check = stage == "other sizes" and "assumption" in str(error)
            stage = (
                "wrong" if type(error) is AssertionError else "stopped" if is_check else "broken"
            )
        return stage, " ".join(str(error).split())[:400]
    checks = [x for x in getattr(program, "assumptions", ()) if not x.raises]
    notes = [f"assumes {x.condition} at {x.source}" for x in checks]
    return "ok", "; ".join([f"{1 + len(served)} sizes", *notes])


def _alone(case: Case, args: Any) -> Case:
    """Some models remember the size of their last input, so each run has a copy."""
    weights = {id(x): x for x in case.model.parameters()}
    return dataclasses.replace(
        case, model=copy.deepcopy(case.model, weights), args=args, more_args=()
    )


@torch.no_grad()
def _run(case: Case, args: Any) -> None:
    _alone(case, args).model(*copy.deepcopy(args))


def _is_served(case: Case, args: Any) -> bool:
    with contextlib.suppress(AssertionError, IndexError, RuntimeError, ValueError):
        _run(case, args)
        return True
    return False
