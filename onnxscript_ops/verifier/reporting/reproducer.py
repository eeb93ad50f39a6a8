"""A folder to attach to a bug report: a small model, its inputs and outputs, and a script."""

from __future__ import annotations

import base64
import dataclasses
import importlib.metadata
import importlib.resources
import json
import pathlib
from typing import Any

import numpy as np
import onnx
import torch

from onnxscript_ops import runtimes
from onnxscript_ops.runtimes.tensors import ONNX_TYPES, to_bytes
from onnxscript_ops.verifier.difference import measure
from onnxscript_ops.verifier.errors import InputError
from onnxscript_ops.verifier.localization.blame import Verdict
from onnxscript_ops.verifier.onnx_graph.graph import (
    all_nodes,
    all_tensors,
    rename,
    subgraphs,
    value_info,
)
from onnxscript_ops.verifier.onnx_graph.instrument import instrument
from onnxscript_ops.verifier.reporting import writing
from onnxscript_ops.verifier.reporting.findings import Culprit
from onnxscript_ops.verifier.reporting.random_weights import RandomWeights

Tensors = dict[str, torch.Tensor]


def write(culprit: Culprit, folder: pathlib.Path, weights: bool) -> pathlib.Path:
    writing.check_new_folder(folder)
    verdict = culprit._verdict
    if verdict is None:
        raise InputError("The fault is the capture's, so there is no wrong node to reproduce.")
    probe, piece = verdict.probe, verdict.piece
    values = probe.reference.values
    if verdict.whole_file:
        model, feeds = onnx.ModelProto(), dict(probe.reference.feeds)
        model.CopyFrom(probe.graph.proto)
    else:
        model, feeds = probe.graph.model([piece], values), {n: values[n] for n in piece.inputs}
    expected = [values[name] for name in piece.outputs if name in values]  # none after a crash
    random_weights = None if weights else RandomWeights(verdict, model, feeds)
    onnx.external_data_helper.load_external_data_for_model(model, str(probe.graph.folder))
    if random_weights:
        gives_results = culprit.error.gave_results
        expected = _expected_anew(verdict, random_weights, model, feeds) if gives_results else []
        if not _disagrees(verdict, model, feeds, expected):
            raise _needs_weights("The fault does not show with random weights")
    _declare_outputs(model, verdict, expected)
    feeds = _anonymize(model, feeds)
    outputs = {value.name: tensor for value, tensor in zip(model.graph.output, expected)}
    case = {
        "op": culprit.op,
        "blame": culprit.blame,
        "evidence": culprit.evidence,
        "weights": "real" if weights else "random" if random_weights else "none",
        "platform": dataclasses.asdict(probe.runtime.platform),
        "provider_options": probe.runtime.options,
        "threads": probe.threads,
        "session_config": probe.graph.load_options.get("config", {}),
        "versions": _versions(),
        "inputs": {name: {"type": ONNX_TYPES[tensor.dtype]} for name, tensor in feeds.items()},
        "outputs": {
            name: dict(zip(("rtol", "atol"), probe.tolerance.bounds(t)), type=ONNX_TYPES[t.dtype])
            for name, t in outputs.items()
        },
    }
    with writing.staged(folder) as draft:
        draft.mkdir()
        _save(draft, model, feeds, outputs, case)
    return folder


def _needs_weights(reason: str) -> InputError:
    return InputError(
        f"{reason}, so the reproducer needs the real ones: pass weights=True (--weights)."
    )


def _expected_anew(
    verdict: Verdict, random_weights: RandomWeights, model: onnx.ModelProto, feeds: Tensors
) -> list[torch.Tensor]:
    if (results := random_weights.pytorch_results()) is not None:
        return results
    if verdict.witness is None:
        raise _needs_weights("The exporter has merged weights, which PyTorch cannot follow")
    strict = instrument(model, verdict.probe.graph, verdict.piece)
    try:
        return verdict.witness.load(strict, optimize=False).run(feeds)[: len(model.graph.output)]
    except runtimes.RuntimeFailure:
        raise _needs_weights("The nodes do not run with random weights") from None


def _disagrees(
    verdict: Verdict, model: onnx.ModelProto, feeds: Tensors, expected: list[torch.Tensor]
) -> bool:
    probe = verdict.probe
    try:
        results = probe.runtime.load(model, threads=probe.threads, **probe.graph.load_options).run(
            feeds
        )
    except runtimes.RuntimeFailure:
        return True
    return not all(measure(*pair, probe.tolerance).agrees for pair in zip(results, expected))


def _declare_outputs(
    model: onnx.ModelProto, verdict: Verdict, expected: list[torch.Tensor]
) -> None:
    """Declare outputs as the nodes give them, since a wrong type or rank may be the very fault."""
    if verdict.whole_file:
        return
    inferred = onnx.shape_inference.infer_shapes(model).graph
    types = {value.name: value.type for value in (*inferred.output, *inferred.value_info)}
    for position, value in enumerate(model.graph.output):
        if position < len(expected):
            value.type.CopyFrom(value_info("", expected[position]).type)
            for dim in value.type.tensor_type.shape.dim:
                dim.Clear()
        if (found := types[value.name].tensor_type).HasField("shape"):
            value.type.tensor_type.CopyFrom(found)


def _anonymize(model: onnx.ModelProto, feeds: Tensors) -> Tensors:
    """Remove the names and notes that tell of the user's code. Returns the feeds, renamed."""
    graph = model.graph
    names = {
        n: f"value_{i}" for i, n in enumerate(o for node in graph.node for o in node.output) if n
    }
    for kind, values in [
        ("output", graph.output),
        ("input", graph.input),
        ("constant", graph.initializer),
    ]:
        names |= {value.name: f"{kind}_{position}" for position, value in enumerate(values)}
    for value in (*graph.input, *graph.output, *graph.initializer, *graph.value_info):
        value.name = names.get(value.name, value.name)
    for node in graph.node:
        rename(node, names)
    nodes = list(all_nodes([*graph.node, *(n for f in model.functions for n in f.node)]))
    for position, node in enumerate(nodes):
        node.name = f"{node.op_type}_{position}"
    graphs = [graph, *(body for node in nodes for body in subgraphs(node))]
    declared = [value for g in graphs for value in (*g.input, *g.output, *g.value_info)]
    parts: list[Any] = [model, *graphs, *nodes, *declared, *(t for _, t in all_tensors(model))]
    for part in parts:
        part.ClearField("doc_string")
        part.ClearField("metadata_props")
    return {names[name]: tensor for name, tensor in feeds.items()}


def _save(
    folder: pathlib.Path,
    model: onnx.ModelProto,
    feeds: Tensors,
    expected: Tensors,
    case: dict[str, Any],
) -> None:
    onnx.save(model, folder / "model.onnx")
    for name, tensors in [("inputs", feeds), ("expected", expected)]:
        arrays: dict[str, Any] = {key: _as_array(tensor) for key, tensor in tensors.items()}
        np.savez_compressed(folder / f"{name}.npz", **arrays)
    script = "run.py"
    if case["platform"]["runtime"] == "web":  # which has no numpy
        script = "run.mjs"
        for name, tensor in (feeds | expected).items():
            entry = case["inputs"].get(name) or case["outputs"][name]
            entry.update(shape=list(tensor.shape), data=base64.b64encode(to_bytes(tensor)).decode())
    (folder / "case.json").write_text(json.dumps(case, indent=2), encoding="utf-8")
    template = importlib.resources.files(__package__).joinpath(f"templates/{script}")
    (folder / script).write_bytes(template.read_bytes())


def _as_array(tensor: torch.Tensor) -> np.ndarray:
    """A tensor for numpy: bfloat16 as float32, which holds it exactly, and 8-bit floats as bits."""
    if tensor.is_floating_point() and tensor.element_size() == 1:
        return tensor.view(torch.uint8).numpy()
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy()


def _versions() -> dict[str, str]:
    found = {"torch": str(torch.__version__)}  # a wheel's own version may leave out the build
    for package in ("onnx", "onnxscript", "onnxscript-ops"):
        try:
            found[package] = importlib.metadata.version(package)
        except importlib.metadata.PackageNotFoundError:
            found[package] = "not installed"
    return found
