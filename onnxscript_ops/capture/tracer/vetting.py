"""Refuses a node that reads what a converted branch or loop has left unsound."""

from __future__ import annotations

import torch

from onnxscript_ops.capture.tracer.recording import MAYBE_A_NUMBER, Recording, Unconvertible
from onnxscript_ops.capture.tracer.sizes import COMPARISONS
from onnxscript_ops.torch_compat.fakes import expression, storage_of
from onnxscript_ops.torch_compat.private import HigherOrderOperator

aten = torch.ops.aten
_SIZE = aten.sym_size.int


def vet(this: Recording, node: torch.fx.Node) -> None:
    """Raises if a new node reads what a converted branch or loop has left unsound."""
    if node.op == "output":
        this.drop_strays()
    for source in node.all_input_nodes:
        if source._erased or "site" in source.meta:
            node.meta["site"] = source.meta.get("site")
            # C++ may compare the sizes of a tensor that has left the graph, and drop the
            # answer.
            is_arithmetic = node.op == "call_function" and not hasattr(node.target, "namespace")
            if not (is_arithmetic or node.target is _SIZE):
                reason = "a tensor that it makes is kept where we cannot follow it"
                raise Unconvertible(node.meta["site"], reason)
            this.strays.append(node)
        value = source.meta.get("val")
        if this.outdated and isinstance(value, torch.Tensor) and node.target is not _SIZE:
            if (site := this.outdated.get(storage_of(value))) is not None:
                reason = "a tensor is written to that shares memory on one of its paths only"
                raise Unconvertible(site, reason)
        if this.only_compared and isinstance(value, torch.SymInt) and not _only_compares(node):
            if (site := this.only_compared.get(value.node.expr)) is not None:
                raise Unconvertible(site, "one path leaves a tensor, and the other a Python int")
        if isinstance(value, torch.SymFloat) and not _ignores_type_of_numbers(node):
            for formula in filter(value.node.expr.has, this.maybe_integers):
                reason = "a number is an int on one of its paths, and that decides a dtype"
                raise Unconvertible(this.maybe_integers[formula], reason)
        if (site := source.meta.get(MAYBE_A_NUMBER)) and not _is_absorbed(source, node):
            raise Unconvertible(site, "the sum of nothing is a number", peels=True)


def _is_absorbed(source: torch.fx.Node, node: torch.fx.Node) -> bool:
    """Whether the node's result would be the same if the source were a number."""

    def form(each: torch.fx.Node) -> object:
        x = each.meta.get("val")
        return isinstance(x, torch.Tensor) and (x.dtype, [expression(n) for n in x.shape])

    others = (x for x in node.all_input_nodes if MAYBE_A_NUMBER not in x.meta)
    is_pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ())
    return is_pointwise and form(source) in map(form, others)


def _only_compares(node: torch.fx.Node) -> bool:
    """Whether the node compares a number, or passes it to a branch or a loop."""
    hands_on = node.target is aten.scalar_tensor.default or isinstance(
        node.target, HigherOrderOperator
    )
    return hands_on or node.target in COMPARISONS


def _ignores_type_of_numbers(node: torch.fx.Node) -> bool:
    if node.op == "call_function" and not hasattr(node.target, "_schema"):
        return True
    values = (source.meta.get("val") for source in node.all_input_nodes)
    has_floats = any(isinstance(x, torch.Tensor) and x.is_floating_point() for x in values)
    return node.op != "output" and (has_floats or node.target is aten.scalar_tensor.default)
