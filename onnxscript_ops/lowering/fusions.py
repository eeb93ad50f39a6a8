"""RMSNorm, GELU and rotary embeddings that a model spells out, in the form that runs fastest.

The formula stays the same: only the order in which a kernel rounds may differ.
"""

from __future__ import annotations

import collections
import math
from collections.abc import Callable

import onnx_ir as ir
import torch

from onnxscript_ops.graph import Tensor, concat, constant, expand, narrow, native, op, reshape
from onnxscript_ops.graph.builder import Builder
from onnxscript_ops.graph.context import current
from onnxscript_ops.numerics.rms import fuses, rms_normalize


def fuse(graph: ir.Graph, builder: Builder) -> None:
    """Rewrite the outermost graph. What is replaced stays behind as dead nodes."""
    saved = builder.nodes, builder.memo, builder.origin
    # What was remembered so far may lie later in the graph than the node that would reuse it.
    builder.memo = collections.ChainMap()
    try:
        with builder.recording():
            for node in list(graph):
                for rewrite in _REWRITES.get(node.op_type, ()) if node in builder.operands else ():
                    builder.nodes, builder.origin = [], dict(node.metadata_props)
                    builder.origin.pop("fx_outputs", None)
                    old = builder.tensors[node.outputs[0]]
                    if old.has_shape and (new := rewrite(old)) is not None:
                        graph.insert_before(node, builder.nodes)
                        _replace(old, new)
                        break
    finally:
        builder.nodes, builder.memo, builder.origin = saved
    for tensor in builder.tensors.values():
        if tensor.ir.type is None:
            tensor.annotate()


def _replace(old: Tensor, new: Tensor) -> None:
    before, after = old.ir.producer(), new.ir.producer()
    assert before is not None and after is not None
    if held := before.metadata_props.get("fx_outputs"):
        after.metadata_props["fx_outputs"] = held
    new.refine(old.shape)
    new.ir.name, old.ir.name = old.ir.name, None
    old.ir.replace_all_uses_with(new.ir, replace_graph_outputs=True)
    old.ir = new.ir  # later matches reach it through their own operands


def _either_way(x: Tensor, op_type: str) -> list[tuple[Tensor, ...]]:
    """The operands of a commutative node, in both orders."""
    operands = x.made_by(op_type)
    return [operands, operands[::-1]] if operands else []


def _is_square_of(square: Tensor, x: Tensor) -> bool:
    if power := square.made_by("Pow"):
        return power[0].ir is x.ir and power[1].literal == 2
    return any(a.ir is b.ir is x.ir for a, b in _either_way(square, "Mul"))


def _as_rms_norm(y: Tensor) -> tuple[Tensor, float] | None:
    """x and eps, if y is x / sqrt(mean(x²) + eps) along the last axis."""
    if not (quotient := y.made_by("Div")) or not (root := quotient[1].made_by("Sqrt")):
        return None
    x = quotient[0]
    for mean, eps in _either_way(root[0], "Add"):
        reduced = mean.made_by("ReduceMean")
        if reduced and eps.literal is not None and _is_square_of(reduced[0], x):
            if mean.shape == (*x.shape[:-1], 1) and _axes(mean) in ([-1], [x.ndim - 1]):
                return (x, eps.literal) if fuses(x, x.ndim - 1) else None
    return None


def _axes(mean: Tensor) -> list[int] | None:
    _, *axes = mean.made_by("ReduceMean") or (None,)
    if not axes:
        return list(mean.attribute("axes") or ())
    return None if axes[0] is None or axes[0].value is None else axes[0].value.tolist()


def _weight_of(y: Tensor) -> Tensor | None:
    """The vector that y's only user multiplies it by."""
    users = [node for node in y.ir.consumers() if node.op_type != "Shape"]
    if len(users) != 1 or users[0].op_type != "Mul" or users[0].graph is not y.ir.graph:
        return None
    others = [x for x in current().operands.get(users[0], ()) if x.ir is not y.ir]
    fits = others and others[0].has_shape and others[0].shape == y.shape[-1:]
    return others[0] if fits else None


def _rms_norm_without_weight(y: Tensor) -> Tensor | None:
    found = _as_rms_norm(y)
    if found is None or _weight_of(y) is not None:
        return None
    return rms_normalize(found[0], y.ndim - 1, None, found[1])


def _rms_norm_with_weight(scaled: Tensor) -> Tensor | None:
    for y, weight in _either_way(scaled, "Mul"):
        if (found := _as_rms_norm(y)) and _weight_of(y) is weight:
            return rms_normalize(found[0], y.ndim - 1, weight, found[1])
    return None


def _is_half_of(part: Tensor, x: Tensor, start: int) -> bool:
    """Whether `part` is half of x's last axis, from `start` on."""
    width = int(x.shape[-1])
    if (split := part.made_by("Split")) and split[0].ir is x.ir:
        node = part.ir.producer()
        halves = node is not None and len(node.outputs) == 2
        return (
            halves and part.shape == (*x.shape[:-1], width // 2) and part.ir.index() == bool(start)
        )
    if not (cut := part.made_by("Slice")) or cut[0].ir is not x.ir or len(cut) != 4:
        return False
    first, _, axes = (bound.entries for bound in cut[1:])
    return (
        part.shape == (*x.shape[:-1], width // 2)
        and axes in ((-1,), (x.ndim - 1,))
        and first in ((start,), (start - width,))
    )


def _is_rotation_of(turned: Tensor, x: Tensor) -> bool:
    """Whether `turned` is (-b, a), where (a, b) are the halves of x."""
    parts, width = turned.made_by("Concat"), x.shape[-1] if x.has_shape and x.ndim else None
    if not parts or len(parts) != 2 or not isinstance(width, int) or turned.shape != x.shape:
        return False
    negated = parts[0].made_by("Neg")
    return (
        negated is not None
        and _is_half_of(negated[0], x, width // 2)
        and _is_half_of(parts[1], x, 0)
    )


def _has_equal_halves(table: Tensor) -> bool:
    """Whether the last axis is provably some vector twice over."""
    if table.value is not None:
        first, second = table.value.chunk(2, -1)
        return torch.equal(first, second)
    if parts := table.made_by("Concat"):
        on_last_axis = table.attribute("axis") in (-1, table.ndim - 1)
        return on_last_axis and len(parts) == 2 and parts[0].ir is parts[1].ir
    for source, factor in _either_way(table, "Mul"):
        if factor.shape == ():
            return _has_equal_halves(source)
    for op_type in ("Cast", "Cos", "Sin", "Expand", "Reshape", "Unsqueeze", "Squeeze"):
        if (operands := table.made_by(op_type)) and operands[0].has_shape:
            return operands[0].shape[-1:] == table.shape[-1:] and _has_equal_halves(operands[0])
    return False


def _as_rotary_node(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor | None:
    if x.ndim != 4 or not native("RotaryEmbedding", x.dtype) or cos.shape != sin.shape:
        return None
    sizes = (1,) * (4 - cos.ndim) + cos.shape
    head_axis = next((axis for axis in (1, 2) if sizes[axis] == 1), None)
    if head_axis is None or not isinstance(x.shape[head_axis], int) or sizes[3] != x.shape[3]:
        return None
    if not (_has_equal_halves(cos) and _has_equal_halves(sin)):
        return None
    length, half = x.shape[3 - head_axis], x.shape[3] // 2
    cos, sin = (
        expand(
            narrow(reshape(table, [sizes[0], sizes[3 - head_axis], sizes[3]]), 2, 0, half),
            [x.shape[0], length, half],
        )
        for table in (cos, sin)
    )
    if head_axis == 1:
        return op.RotaryEmbedding(x, cos, sin)
    rows = reshape(x, [*x.shape[:2], x.shape[2] * x.shape[3]])
    return reshape(op.RotaryEmbedding(rows, cos, sin, num_heads=x.shape[2]), x.shape)


def _rotary_embedding(y: Tensor) -> Tensor | None:
    """x · cos + (-b, a) · sin, where (a, b) are the halves of x."""
    for straight, crossed in _either_way(y, "Add") if y.is_float else ():
        for x, cos in _either_way(straight, "Mul"):
            for turned, sin in _either_way(crossed, "Mul"):
                if not _is_rotation_of(turned, x) or y.shape != x.shape:
                    continue
                if (fused := _as_rotary_node(x, cos, sin)) is not None:
                    return fused
                if sin.shape != x.shape:  # the sign moves to the table, which all layers share
                    half = int(x.shape[-1]) // 2
                    signed = sin * constant([-1.0] * half + [1.0] * half, x.dtype)
                    halves = op.Split(x, [half, half], axis=x.ndim - 1, outputs=2)
                    return straight + concat(halves[::-1], -1) * signed
    return None


def _other_operand(y: Tensor, op_type: str, number: float) -> Tensor | None:
    """x, if y is x plus or times the number."""
    rounded = torch.tensor(number, dtype=y.dtype).item()
    return next((x for x, other in _either_way(y, op_type) if other.literal == rounded), None)


def _gelu(y: Tensor) -> Tensor | None:
    """0.5 x · (1 + tanh(√(2/π) (x + 0.044715 x³))), as GPT-2 and its heirs write it."""
    if y.dtype != torch.float32 or not native("Gelu", y.dtype):
        return None
    for half, gate in _either_way(y, "Mul"):
        x, tanh = _other_operand(half, "Mul", 0.5), _other_operand(gate, "Add", 1)
        if x is None or tanh is None or not (angle := tanh.made_by("Tanh")):
            continue
        cubic = _other_operand(angle[0], "Mul", math.sqrt(2 / math.pi))
        for linear, rest in () if cubic is None else _either_way(cubic, "Add"):
            cube = _other_operand(rest, "Mul", 0.044715)
            power = None if cube is None else cube.made_by("Pow")
            if power and power[0].ir is linear.ir is x.ir and power[1].literal == 3:
                return op.Gelu(x, approximate="tanh")
    return None


_REWRITES: dict[str, list[Callable[[Tensor], Tensor | None]]] = {
    "Div": [_rms_norm_without_weight],
    "Mul": [_rms_norm_with_weight, _gelu],
    "Add": [_rotary_embedding],
}


def keep_residuals_apart(graph: ir.Graph, builder: Builder) -> None:
    """Spell the Add before a LayerNormalization as Sum, which is the same.

    ONNX Runtime would fuse the two into SkipLayerNormalization, whose CPU kernel is several times
    slower than both together, and less exact.
    """
    if builder.target.is_standard:
        return
    for norm in graph.all_nodes():
        x = norm.inputs[0] if norm.op_type == "LayerNormalization" else None
        residual = x.producer() if x is not None and x.dtype == ir.DataType.FLOAT else None
        if residual is not None and residual.op_type == "Add" and not residual.domain:
            shapes = [None if term is None else term.shape for term in residual.inputs]
            if all(shape is not None and len(shape) == 3 for shape in shapes):
                residual.op_type = "Sum"
