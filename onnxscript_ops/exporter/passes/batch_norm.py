"""Folds an inference BatchNormalization into the Conv before it, as runtimes do when they load."""

from __future__ import annotations

import onnx_ir as ir
import torch

from onnxscript_ops.exporter.program import Rearranged
from onnxscript_ops.graph.builder import Builder
from onnxscript_ops.graph.storage import ScaledTensor


def fold_batch_norms(graph: ir.Graph, builder: Builder) -> dict[str, Rearranged]:
    folded = {}
    for norm in graph.all_nodes():
        if norm.op_type != "BatchNormalization" or len(norm.outputs) > 1:
            continue
        convolved = norm.inputs[0]
        conv = convolved.producer() if convolved else None
        if conv is None or conv.op_type != "Conv" or conv.graph is not norm.graph:
            continue
        # Its shape may be read elsewhere, since that stays as it is.
        readers = [node for node in conv.outputs[0].consumers() if node.op_type != "Shape"]
        if readers == [norm] and not conv.outputs[0].is_graph_output():
            names = [x.name for x in (*conv.inputs[1:], *norm.inputs[1:]) if x and x.name]
            if kernel := _fold(conv, norm, builder):
                folded.update(dict.fromkeys(names, Rearranged(kernel, None)))
    return folded


def _fold(conv: ir.Node, norm: ir.Node, builder: Builder) -> ir.Value | None:
    """Returns the new kernel, if the two could be folded."""
    known = [_contents(x, builder) for x in (*conv.inputs[1:], *norm.inputs[1:])]
    stored = [x for x in known if x is not None]
    kernel_value = conv.inputs[1]
    # A half type would round the product, and a shared kernel would be stored twice.
    if len(stored) < len(known) or any(x.dtype != torch.float32 for x in stored):
        return None
    if kernel_value is None or len(kernel_value.uses()) > 1 or norm.outputs[0].is_graph_output():
        return None
    kernel, *bias = stored[:-4]
    gain, shift, mean, variance = (x.double() for x in stored[-4:])
    scale = gain / (variance + norm.attributes.get_float("epsilon", 1e-5)).sqrt()
    shift = shift + ((bias[0].double() if bias else 0) - mean) * scale
    if not (scale.float().isfinite().all() and shift.float().isfinite().all()):
        return None
    name = kernel_value.name or "kernel"
    new_kernel = builder.weight(kernel, f"{name}.normalized")
    new_kernel.ir.const_value = ScaledTensor(kernel, scale.float())
    new_bias = builder.weight(shift.float(), f"{name}.normalized_bias")
    conv.resize_inputs(3)
    for index, tensor in enumerate((new_kernel, new_bias), 1):
        tensor.annotate()
        conv.replace_input_with(index, tensor.ir)
    # The Conv now holds the batch norm's result, and no longer its own.
    conv.metadata_props.pop("fx_outputs", None)
    if held := norm.metadata_props.get("fx_outputs"):
        conv.metadata_props["fx_outputs"] = held
    norm.outputs[0].replace_all_uses_with(conv.outputs[0])
    return new_kernel.ir


def _contents(value: ir.Value | None, builder: Builder) -> torch.Tensor | None:
    tensor = builder.tensors.get(value) if value is not None else None
    if tensor is None:
        return None
    return tensor.value if tensor.weight is None else tensor.weight
