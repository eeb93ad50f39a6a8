"""A program and a model that were saved to files, made ready for `verify`."""

from __future__ import annotations

import contextlib
import logging
import warnings
import zipfile
from collections.abc import Iterator
from typing import Any

import onnx_ir as ir
import torch
from torch.export import ExportedProgram

from onnxscript_ops.verifier.errors import InputError
from onnxscript_ops.verifier.inputs import feeds
from onnxscript_ops.verifier.onnx_graph import loading
from onnxscript_ops.verifier.references.replay import Replay


def read_program(path: loading.Path) -> ExportedProgram:
    """Load a .pt2 file. It can hold pickled code, which this runs, as torch.export.load does."""
    try:
        with open(path, "rb") as file, _quiet():
            if not zipfile.is_zipfile(file):
                raise InputError(f"{path} is truncated, or is not a file from torch.export.save.")
            file.seek(0)
            return torch.export.load(file)
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except Exception as error:
        raise InputError(
            f"{path} is truncated, or is not a program that PyTorch {torch.__version__} can load."
        ) from error


def pair(program: ExportedProgram, path: loading.Path) -> torch.onnx.ONNXProgram:
    """The ONNX file with the program that its nodes' notes refer to."""
    model = ir.from_proto(loading.read_model(path))
    if any("pkg.torch.onnx.fx_node" in node.metadata_props for node in model.graph):
        # The stock exporter names values after its own decomposition of the program.
        with _quiet(), contextlib.suppress(torch.onnx.OnnxExporterError):
            opset = model.opset_imports.get("")
            again = torch.onnx.export(program, opset_version=opset, optimize=False, verbose=False)
            if again is not None and again.exported_program is not None:
                examples, program = program.example_inputs, again.exported_program
                program.example_inputs = examples
    return torch.onnx.ONNXProgram(model, program)


def arguments(program: ExportedProgram, path: loading.Path) -> tuple[Any, Any]:
    """(args, kwargs) with the tensors in a file, and the traced values for all else."""
    replay = Replay(program)
    traced = {node.name: node.meta.get("val") for node in replay.inputs}
    kinds = (torch.Tensor, torch.SymInt, torch.SymFloat, torch.SymBool)
    given = feeds.by_name(
        path, [name for name, value in traced.items() if isinstance(value, kinds)]
    )
    for name, tensor in given.items():
        if not isinstance(traced[name], torch.Tensor) and tensor.numel() != 1:
            raise InputError(f"Input {name!r} must be one number, not {tensor.numel()}.")
        traced[name] = tensor if isinstance(traced[name], torch.Tensor) else tensor.item()
    args, kwargs = program.call_spec.in_spec.unflatten(list(traced.values()))
    replay.flatten(args, kwargs)  # a wrong one is refused now, not after a long export
    return args, kwargs


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Silence PyTorch, which logs whole tracebacks before an error that we put in a sentence."""
    before = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(before)
