"""Which operators of a program `export` would refuse."""

from __future__ import annotations

import torch

from onnxscript_ops import targets
from onnxscript_ops.errors import ExportError, Unsupported
from onnxscript_ops.graph.builder import Builder
from onnxscript_ops.lowering import listing_all_refusals, lower
from onnxscript_ops.translation import walk


def unsupported(
    program: torch.export.ExportedProgram,
    opset: int | None = None,
    target: str = targets.DEFAULT_TARGET,
) -> list[Unsupported]:
    runtime = targets.find(target)
    builder = Builder(targets.checked_opset(runtime, opset))
    try:
        with listing_all_refusals(builder, runtime):
            translated = walk.translate(program, builder)
        lower(translated.model.graph, builder, runtime)
    except ExportError as error:
        if not error.unsupported:
            raise
        return error.unsupported
    return []
