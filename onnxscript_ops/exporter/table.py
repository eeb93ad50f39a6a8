"""`translation_table`: our translations, inside the stock exporter."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import onnx_ir as ir
import onnxscript
import torch

from onnxscript_ops import origin, targets, torch_compat
from onnxscript_ops.exporter import probes
from onnxscript_ops.exporter.naming import Names, stored_values
from onnxscript_ops.graph import Tensor, reshape
from onnxscript_ops.graph import op as onnx_op
from onnxscript_ops.graph.builder import Builder
from onnxscript_ops.graph.schemas import Request
from onnxscript_ops.importer import scripts
from onnxscript_ops.lowering import Lowering, Target, lower
from onnxscript_ops.lowering.dead_code import remove_dead_nodes
from onnxscript_ops.lowering.legalization import legalize, spell_for_opset
from onnxscript_ops.lowering.rewriting import rewrite
from onnxscript_ops.registry.calls import leaves
from onnxscript_ops.registry.declarations import declarations
from onnxscript_ops.translation import walk
from onnxscript_ops.translation.conformance import arriving, conform, leaving
from onnxscript_ops.translation.slots import Slot, values
from onnxscript_ops.translation.translator import Translator, arguments_of, needed

_LAYOUT_QUERIES = (torch.ops.aten.sym_storage_offset.default, torch.ops.aten.sym_stride.int)
_NEUTRAL = {"Add": 0, "Sub": 0, "Mul": 1, "Div": 1}


def _hide_from_stock_optimizer(lowering: Lowering) -> None:
    """Hide `x + 1e-8` and `x * 1.00001` from the stock optimizer, which would delete them.

    It does so only if the constant has rank 0.
    """
    builder = lowering.builder

    def with_vectors(node: ir.Node, request: Request) -> Tensor | None:
        neutral, operands = _NEUTRAL.get(node.op_type), builder.operands(node)
        if neutral is None or not any(_is_nearly(x.literal, neutral) for x in operands):
            return None
        vectors = [x if x.literal is None else reshape(x, [1]) for x in operands]
        result = builder.emit(node.op_type, *vectors, tolerant=True)
        return result if any(x.ndim for x in operands) else reshape(result, [])

    rewrite(lowering.graph, builder, with_vectors)


def _is_nearly(number: float | None, neutral: int) -> bool:
    return number is not None and 0 < abs(number - neutral) < 1e-4


def translation_table(*, target: str = targets.DEFAULT_TARGET) -> dict[Any, Callable[..., Any]]:
    """Our translations, for `torch.onnx.export(..., custom_translation_table=...)`.

    It covers every operator that the stock exporter translates, so that none falls back to torchlib
    unnoticed. Complex inputs are the exception: the stock exporter shows them to no table.
    """
    probes.require_fit_torch()
    runtime = for_stock(target)
    ours = [op for op, is_complex in declarations() if not is_complex]
    return {op: _entry(op, runtime) for op in (*ours, *torch_compat.stock_operators())}


def for_stock(target: str) -> Target:
    """The target, with the passes that a graph needs before the stock optimizer sees it."""
    runtime = targets.find(target)
    passes = [step for step in runtime.passes if step is not spell_for_opset]
    passes += [_hide_from_stock_optimizer, legalize, remove_dead_nodes, spell_for_opset]
    return dataclasses.replace(runtime, passes=tuple(passes))


def _entry(op: Any, target: Target) -> Callable[..., Any]:
    def translate(*args, **kwargs):  # type: ignore[no-untyped-def]  # the stock exporter reads these
        return _translate(torch_compat.stock_node(op), (args, kwargs), target)

    return translate


def _translate(node: torch.fx.Node, stock_arguments: Any, target: Target) -> Any:
    recorder: Any = onnxscript.evaluator.default()
    builder = Builder(targets.checked_opset(target, recorder.opset.version))
    translator = Translator(builder, torch_compat.fake_mode_of(node.graph))
    slots: dict[torch.fx.Node, Slot] = {}
    borrowed: dict[ir.Value, ir.Value] = {}
    with scripts.recording(builder):
        builder.origin = origin.describe(node, {})
        for source, value in zip(leaves((node.args, node.kwargs)), leaves(stock_arguments)):
            if isinstance(source, torch.fx.Node) and source not in slots:
                fake, twin = source.meta["val"], ir.Value()
                slots[source] = Slot(_received(builder, twin, value, fake), fake)
                borrowed[twin] = value
        args, kwargs = arguments_of(node, slots)
        fake = node.meta.get("val")
        if node.target in _LAYOUT_QUERIES and node not in needed(node.graph):
            results = 0  # only the stock exporter's assertions read it, and it drops them
        else:
            results = values(translator.attempt(node.target, args, kwargs, fake))
        walk.raise_refusals(translator)
        outputs = own_values([] if fake is None else list(leaves(results)), list(leaves(fake)))
    graph = ir.Graph([], outputs, nodes=builder.nodes)
    lower(graph, builder, target)
    outputs = list(graph.outputs)
    recorder.nodes.extend(handed_over(graph, builder, borrowed, node.name))
    return outputs if fake is None or isinstance(fake, list | tuple) else outputs[0]


def _received(builder: Builder, twin: ir.Value, value: ir.Value, fake: Any) -> Any:
    if isinstance(fake, torch.SymFloat):  # float32, in the stock exporter
        return conform(builder.wrap(twin, torch.float32, ()), fake)
    if isinstance(fake, (torch.Tensor, *torch_compat.SYMBOLS)):
        return arriving(twin, fake)
    return fake


def own_values(results: list[Any], fakes: list[Any]) -> list[ir.Value]:
    """The results, each as a value of its own, since the stock exporter renames them."""
    outputs: list[ir.Value] = []
    for result, fake in zip(results, fakes):
        tensor = leaving(0 if result is None else result)
        tensor = tensor.to(torch.float32) if isinstance(fake, torch.SymFloat | float) else tensor
        if tensor.ir.producer() is None or tensor.ir in outputs:
            tensor = onnx_op.Identity(tensor)
        outputs.append(tensor.ir)
    return outputs


def handed_over(
    graph: ir.Graph, builder: Builder, borrowed: dict[ir.Value, ir.Value], stem: str
) -> list[ir.Node]:
    """The nodes that the outputs need, free of any graph, with constants as nodes too."""
    names, nodes = Names(), []
    for value in stored_values(graph.all_nodes()):
        attribute = ir.AttrTensor("value", value.const_value)  # type: ignore[arg-type]
        constant = ir.Node("", "Constant", [], [attribute])
        value.replace_all_uses_with(constant.outputs[0])
        nodes.append(constant)
    inner = [value for subgraph in graph.subgraphs() for value in subgraph.inputs]
    for node in (*nodes, *graph.all_nodes()):
        node.name = names.claim(f"{stem}/{node.op_type}")
        inner += node.outputs
    for value in inner:
        value.name = names.claim(f"{stem}.value")
        if value in builder.tensors:
            builder.tensors[value].annotate()
            # Our names for dynamic sizes start afresh with each call.
            if value.shape is not None:
                value.shape = ir.Shape([n if isinstance(n, int) else None for n in value.shape])
    for twin, value in borrowed.items():
        twin.replace_all_uses_with(value)
    nodes += graph
    graph.outputs.clear()
    graph.remove(list(graph))
    return nodes
