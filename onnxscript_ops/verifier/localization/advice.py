"""What to do about a culprit."""

from __future__ import annotations

import re

import torch

from onnxscript_ops.verifier.localization.blame import Verdict
from onnxscript_ops.verifier.onnx_graph.graph import all_nodes
from onnxscript_ops.verifier.onnx_graph.instrument import float16_values
from onnxscript_ops.verifier.references import provenance

_PRODUCTS = {"Conv", "ConvTranspose", "Einsum", "Gemm", "MatMul"}


def advise(verdict: Verdict, symptom: str) -> str:
    graph, platform = verdict.probe.graph, verdict.probe.runtime.platform
    ours = provenance.is_ours(graph)
    if verdict.blame == "translation":
        if provenance.is_stock(graph):
            return "Export with onnxscript_ops.export, which has its own translations."
        return "Report it, with a reproducer, to the exporter's maintainers."
    op_types = {node.op_type for node in all_nodes(graph.nodes[i] for i in verdict.piece.nodes)}
    version = tuple(int(part) for part in re.findall(r"\d+", platform.version)[:2])
    on_cpu = (platform.runtime, platform.provider) == ("onnxruntime", "CPU")
    normalizes = "LayerNormalization" in op_types or {"ReduceMean", "Sub", "Sqrt"} <= op_types
    if on_cpu and symptom == "values" and normalizes and (1, 16) <= version <= (1, 26):
        return (
            "ONNX Runtime 1.16 to 1.26 lose precision in LayerNormalization at a large mean. "
            'Upgrade, or use onnxscript_ops.export(..., target="onnxruntime-1.20"), '
            "which centres the input first."
        )
    if on_cpu and symptom == "load" and not ours and "torch" in graph.proto.producer_name:
        return "Export with onnxscript_ops.export, which avoids kernels that the runtime lacks."
    dtypes = {verdict.probe.reference.values[name].dtype for name in verdict.piece.inputs}
    halves = float16_values(graph, verdict.piece) or torch.float16 in dtypes
    if platform.provider == "OpenVINO" and symptom == "values" and halves:
        return (
            "OpenVINO holds float16 in float32, and does not round. "
            'onnxscript_ops.export(..., target="openvino") rounds by arithmetic.'
        )
    if platform.provider == "WebGpu":
        return (
            'onnxscript_ops.export(..., target="webgpu") works around the known faults of WebGPU. '
            "If this graph is for that target, send the runtime's maintainers a reproducer."
        )
    if platform.provider == "CUDA" and symptom == "values":
        if op_types & _PRODUCTS and verdict.probe.runtime.options.get("use_tf32") != "0":
            return (
                "By default CUDA multiplies float32 matrices with ten bits of mantissa. "
                "Set the provider's option use_tf32=0."
            )
        if "Softmax" in op_types and torch.float64 in dtypes:
            return (
                "CUDA's float64 Softmax has only the precision of float32. "
                'onnxscript_ops.export(..., target="onnxruntime-cuda") spells it out.'
            )
    if on_cpu and not ours and "Cast" in op_types and halves:
        return (
            "The runtime computes float16 in float32, and drops the rounding next to a cast. "
            "onnxscript_ops.export keeps it, by writing Cast, operator, Cast."
        )
    if verdict.blame == "optimizer" and verdict.witness is verdict.probe.runtime:
        return "Lower the session's graph optimization level, or send the runtime a reproducer."
    return "Use another version or provider, or send the runtime's maintainers a reproducer."
