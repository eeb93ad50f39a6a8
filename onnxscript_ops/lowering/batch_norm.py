"""Folds an inference BatchNormalization into the Conv before it, as runtimes do when they load."""

from __future__ import annotations

import onnx_ir as ir
import torch

from onnxscript_ops.graph.builder import Builder
from onnxscript_ops.graph.storage import ScaledTensor
from onnxscript_ops.lowering.rewriting import readers
from onnxscript_ops.lowering.target import Lowering, Rearranged, optimization


@optimization
def fold_batch_norms(lowering: Lowering) -> None:
    folded = {}
    for norm in lowering.graph.all_nodes() if lowering.weights_are_fixed else ():
        if norm.op_type != "BatchNormalization" or len(norm.outputs) > 1:
            continue
        conv = _only_source(norm)
        if conv is not None and _keeps_channels(conv):  # a 1-D convolution may run as a 2-D one
            conv = _only_source(conv)
        if conv is not None and conv.op_type == "Conv":
            names = [x.name for x in (*conv.inputs[1:], *norm.inputs[1:]) if x and x.name]
            if kernel := _fold(conv, norm, lowering.builder):
                folded.update(dict.fromkeys(names, Rearranged(kernel, None)))
    earlier = {name: folded.get(str(x.value.name), x) for name, x in lowering.rearranged.items()}
    lowering.rearranged = folded | earlier


def _only_source(node: ir.Node) -> ir.Node | None:
    """The node that gives the first input, if nothing else reads that value's elements."""
    value = node.inputs[0]
    source = value.producer() if value is not None else None
    if value is None or source is None or source.graph is not node.graph or value.is_graph_output():
        return None
    return source if readers(value) == [node] else None


def _keeps_channels(node: ir.Node) -> bool:
    if node.op_type not in ("Reshape", "Squeeze"):
        return False
    before, after = (None if x is None else x.shape for x in (node.inputs[0], node.outputs[0]))
    return before is not None and after is not None and before[:2] == after[:2]


def _fold(conv: ir.Node, norm: ir.Node, builder: Builder) -> ir.Value | None:
    """Fold a batch norm into a convolution's weights. Returns the new kernel, or None."""
    known = [builder.contents(x) for x in (*conv.inputs[1:], *norm.inputs[1:])]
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
    # The node before the batch norm now holds its result, and no longer its own.
    last = _only_source(norm) or conv
    for node in (conv, last):
        node.metadata_props.pop("fx_outputs", None)
    if held := norm.metadata_props.get("fx_outputs"):
        last.metadata_props["fx_outputs"] = held
    norm.outputs[0].replace_all_uses_with(last.outputs[0])
    return new_kernel.ir
