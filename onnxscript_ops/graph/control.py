"""Branches and loops, written as Python functions over tensors, real or complex."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any

import onnx_ir as ir
import torch

from onnxscript_ops.graph.complex import Complex
from onnxscript_ops.graph.context import current
from onnxscript_ops.graph.operators import op
from onnxscript_ops.graph.parts import Numeric
from onnxscript_ops.graph.shapes import reshape
from onnxscript_ops.graph.size import Dim, is_static
from onnxscript_ops.graph.tensor import Tensor
from onnxscript_ops.graph.values import constant


def cond(condition: Tensor | bool, if_true: Callable[[], Any], if_false: Callable[[], Any]) -> Any:
    """Run one of two functions. Both return a tensor, or sequences of tensors alike."""
    if isinstance(condition, bool) or condition.value is not None:
        return if_true() if condition else if_false()
    builder, graphs, results = current(), {}, []
    for name, branch in (("then_branch", if_true), ("else_branch", if_false)):
        with builder.subgraph() as nodes:
            returned = branch()
            like = list(returned) if isinstance(returned, Sequence) else [returned]
            results.append(_flatten(like))
            graphs[name] = _graph(name, [], results[-1], nodes)
    if [(x.dtype, x.ndim) for x in results[0]] != [(x.dtype, x.ndim) for x in results[1]]:
        raise TypeError(f"the branches give {results[0]} and {results[1]}")
    kinds = [
        (a.dtype, [m if m == n else None for m, n in zip(a.shape, b.shape)])
        for a, b in zip(*results)
    ]
    outputs = _unflatten(_node("If", [condition], graphs, kinds), like)
    return outputs if isinstance(returned, Sequence) else outputs[0]


def loop(
    count: Dim | None,
    body: Callable[..., Sequence[Numeric]],
    state: Sequence[Numeric],
    *,
    proceed: Callable[..., Tensor] | None = None,
    resizes: bool | Sequence[Collection[int]] = False,
) -> list[Numeric]:
    """`state = body(step, *state)`, at most `count` times and while `proceed(*state)` holds.

    What the body returns beyond the state is stacked along a new first axis, and follows the state
    in the result. The state keeps its shapes unless `resizes`, which may list the axes of each.
    """
    builder, initial = current(), _flatten(state)
    start = constant(True) if proceed is None else reshape(proceed(*state), [])
    if isinstance(resizes, bool):
        resizes = [range(x.ndim * resizes) for x in state]
    kinds: list[Any] = [
        (part.dtype, [None if axis in axes else size for axis, size in enumerate(part.shape)])
        for x, axes in zip(state, resizes)
        for part in _flatten([x])
    ]
    with builder.subgraph() as nodes:
        step, going, *carried = (
            builder.wrap(ir.Value(), _carrier(dtype), shape)
            for dtype, shape in [(torch.int64, ()), (torch.bool, ()), *kinds]
        )
        received = [x.to(first.dtype) for x, first in zip(carried, initial)]
        returned = list(body(step, *_unflatten(received, state)))
        flat = _flatten(returned)
        if [(x.dtype, x.ndim) for x in flat[: len(kinds)]] != [(x.dtype, x.ndim) for x in initial]:
            raise TypeError(f"a loop turns its state {initial} into {flat}")
        again = going if proceed is None else reshape(proceed(*returned[: len(state)]), [])
        graph = _graph("body", [step, going, *carried], [again, *flat], nodes)
    length = count if proceed is None else None
    # A size that the body computes cannot be read from outside it.
    kinds += [
        (x.dtype, [length, *(n if is_static(n) else None for n in x.shape)])
        for x in flat[len(initial) :]
    ]
    limit = None if count is None else constant(count, torch.int64)
    return _unflatten(_node("Loop", [limit, start, *initial], {"body": graph}, kinds), returned)


def _carrier(dtype: torch.dtype) -> torch.dtype:
    """The type in which a value enters and leaves a subgraph. bfloat16 may do so from opset 16."""
    return torch.float32 if dtype == torch.bfloat16 and current().opset < 16 else dtype


def _flatten(values: Sequence[Numeric]) -> list[Tensor]:
    return [part for x in values for part in ((x.real, x.imag) if isinstance(x, Complex) else (x,))]


def _unflatten(flat: Sequence[Tensor], like: Sequence[Numeric]) -> list[Numeric]:
    parts, values = iter(flat), []
    for model in like:
        value: Numeric = next(parts)
        if isinstance(model, Complex):
            imag = next(parts)
            imag.shape = value.shape
            value = Complex(value, imag)
        values.append(value)
    return values


def _graph(
    name: str, inputs: list[Tensor], results: list[Tensor], nodes: list[ir.Node]
) -> ir.Graph:
    outputs: list[ir.Value] = []
    results = [x.to(_carrier(x.dtype)) for x in results]
    local = set(nodes)
    for x in results:
        # Each output must be the result of a node of this very graph, and be there once.
        own = x.ir.producer() in local and x.ir not in outputs
        outputs.append(x.ir if own else op.Identity(x).ir)
    return ir.Graph([x.ir for x in inputs], outputs, nodes=nodes, name=name)


def _node(
    op_type: str,
    inputs: Sequence[Tensor | None],
    graphs: dict[str, ir.Graph],
    kinds: Sequence[tuple[torch.dtype, Sequence[Dim | None]]],
) -> list[Tensor]:
    values = [None if x is None else x.to(_carrier(x.dtype)).ir for x in inputs]
    attributes = [ir.AttrGraph(name, graph) for name, graph in graphs.items()]
    node = ir.Node("", op_type, values, attributes, num_outputs=len(kinds))
    current().append(node)
    return [
        current().wrap(value, _carrier(dtype), shape).to(dtype)
        for value, (dtype, shape) in zip(node.outputs, kinds)
    ]
