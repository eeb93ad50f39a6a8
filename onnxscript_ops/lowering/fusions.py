"""Finds what a model spells out step by step, and makes one node of it.

The formula stays the same: only the order in which a kernel rounds may differ.
"""

from __future__ import annotations

import math
from typing import Any

import torch

from onnxscript_ops.graph import Tensor, flatten, full, op, product, reshape
from onnxscript_ops.graph.context import current
from onnxscript_ops.lowering.rewriting import Rules, readers
from onnxscript_ops.numerics import attention, rotary
from onnxscript_ops.numerics.rms import fuses, rms_normalize

fuse = Rules("fuse")


def either_way(x: Tensor, op_type: str) -> list[tuple[Tensor, ...]]:
    """The operands of a commutative node, in both orders."""
    operands = x.made_by(op_type)
    return [operands, operands[::-1]] if operands else []


def _is_square_of(square: Tensor, x: Tensor) -> bool:
    if power := square.made_by("Pow"):
        return power[0].ir is x.ir and power[1].literal == 2
    return any(a.ir is b.ir is x.ir for a, b in either_way(square, "Mul"))


def _over_a_root(y: Tensor) -> tuple[Tensor, Tensor] | None:
    """x and z, if y is x / sqrt(z) or x · rsqrt(z)."""
    if (quotient := y.made_by("Div")) and (root := quotient[1].made_by("Sqrt")):
        return quotient[0], root[0]
    for x, factor in either_way(y, "Mul"):
        if (inverted := factor.made_by("Reciprocal")) and (root := inverted[0].made_by("Sqrt")):
            return x, root[0]
    return None


def _averaged(mean: Tensor) -> Tensor | None:
    """x, if this is its mean along the last axis, which is kept."""
    if len(operands := mean.made_by("ReduceMean") or ()) != 2:
        return None
    x, axes = operands
    if axes is None or not x.has_shape or axes.entries not in ((-1,), (x.ndim - 1,)):
        return None
    return x if mean.shape == (*x.shape[:-1], 1) else None


def _as_rms_norm(y: Tensor) -> tuple[Tensor, float] | None:
    """x and eps, if y is x / sqrt(mean(x²) + eps) along the last axis."""
    if (parts := _over_a_root(y)) is None:
        return None
    x, radicand = parts
    for mean, eps in either_way(radicand, "Add"):
        squares = _averaged(mean)
        if squares is not None and eps.literal is not None:
            if _is_square_of(squares, x) and fuses(x, x.ndim - 1):
                return x, eps.literal
    return None


def _weight_of(y: Tensor) -> Tensor | None:
    """The vector that y's only user multiplies it by."""
    users = readers(y.ir)
    if len(users) != 1 or users[0].op_type != "Mul" or users[0].graph is not y.ir.graph:
        return None
    operands = current().operands(users[0]) if users[0] in current().requests else ()
    others = [x for x in operands if x.ir is not y.ir]
    fits = others and others[0].has_shape and others[0].shape == y.shape[-1:]
    return others[0] if fits else None


def _normalized(x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    """The RMS norm of `x`, written as a layer norm if `x` was centred."""
    rows, mean = x.made_by("Sub") or (x, x)
    averaged = _averaged(mean)
    if averaged is None or averaged.ir is not rows.ir:
        return rms_normalize(x, x.ndim - 1, weight, eps)
    weight = full(x.shape[-1:], 1, x.dtype) if weight is None else weight
    return op.LayerNormalization(rows, weight, axis=x.ndim - 1, epsilon=eps, shape=x.shape)


@fuse.matching("Div", "Mul")
def _norm_without_weight(y: Tensor) -> Tensor | None:
    found = _as_rms_norm(y)
    if found is None or _weight_of(y) is not None:
        return None
    return _normalized(found[0], None, found[1])


@fuse.matching("Mul")
def _norm_with_weight(scaled: Tensor) -> Tensor | None:
    for y, weight in either_way(scaled, "Mul"):
        if (found := _as_rms_norm(y)) and _weight_of(y) is weight:
            return _normalized(found[0], weight, found[1])
    return None


@fuse.matching("Add")
def _layer_norm_with_bias(shifted: Tensor) -> Tensor | None:
    for y, bias in either_way(shifted, "Add"):
        operands = y.made_by("LayerNormalization")
        if operands and len(operands) == 2 and y.ir.index() == 0 and len(y.ir.uses()) == 1:
            if bias.has_shape and bias.shape == operands[1].shape and y.dtype == torch.float32:
                settings = {name: y.attribute(name) for name in ("axis", "epsilon")}
                return op.LayerNormalization(*operands, bias, **settings, shape=y.shape)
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


@fuse.matching("Add")
def _rotary_embedding(y: Tensor) -> Tensor | None:
    """x · cos + (-b, a) · sin, where (a, b) are the halves of x."""
    for straight, crossed in either_way(y, "Add") if y.is_float else ():
        for x, cos in either_way(straight, "Mul"):
            for turned, sin in either_way(crossed, "Mul"):
                if _is_rotation_of(turned, x) and y.ndim == x.ndim:
                    return rotary.rotate(x, cos, sin)
    return None


def _other_operand(y: Tensor, op_type: str, number: float) -> Tensor | None:
    """x, if y is x plus or times the number."""
    rounded = torch.tensor(number, dtype=y.dtype).item()
    return next((x for x, other in either_way(y, op_type) if other.literal == rounded), None)


@fuse.matching("Mul")
def _gelu(y: Tensor) -> Tensor | None:
    """0.5 x · (1 + tanh(√(2/π) (x + 0.044715 x³))), as GPT-2 and its heirs write it."""
    if y.dtype != torch.float32:
        return None
    for half, gate in either_way(y, "Mul"):
        x, tanh = _other_operand(half, "Mul", 0.5), _other_operand(gate, "Add", 1)
        if x is None or tanh is None or not (angle := tanh.made_by("Tanh")):
            continue
        cubic = _other_operand(angle[0], "Mul", math.sqrt(2 / math.pi))
        for linear, rest in () if cubic is None else either_way(cubic, "Add"):
            cube = _other_operand(rest, "Mul", 0.044715)
            power = None if cube is None else cube.made_by("Pow")
            if power and power[0].ir is linear.ir is x.ir and power[1].literal == 3:
                return op.Gelu(x, approximate="tanh")
    return None


@fuse.matching("Mul")
def _swish(y: Tensor) -> Tensor | None:
    """x · sigmoid(c x), as in SiLU. A coarse Sigmoid shows only where the product is tiny."""
    for x, gate in either_way(y, "Mul") if y.dtype == torch.float32 else ():
        if not (argument := gate.made_by("Sigmoid")):
            continue
        scaled = either_way(argument[0], "Mul")
        if argument[0].ir is x.ir or any(a.ir is x.ir and b.literal for a, b in scaled):
            return x * op.Sigmoid(argument[0], tolerant=True)
    return None


def _unflattened(rows: Tensor) -> Tensor | None:
    """The tensor whose leading axes were merged into a matrix. The view back then costs no node."""
    source = rows.made_by("Reshape")
    if source and source[0].has_shape and rows.ndim == 2 and source[0].ndim > 2:
        return source[0] if source[0].shape[-1] == rows.shape[-1] != 0 else None
    return None


@fuse.replacing("MatMul", "Gemm")
def _batched_product(a: Tensor, b: Tensor, c: Tensor | None = None, **settings: Any) -> Any:
    batched = _unflattened(a)
    if (
        batched is None
        or settings
        or not b.has_shape
        or b.ndim != 2
        or (c is not None and c.ndim > 1)
    ):
        return None
    return flatten(batched @ b if c is None else batched @ b + c, 0, -2)


@fuse.replacing("DotProductAttention")
def _shared_heads(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, **settings: Any) -> Any:
    """Attention that reads keys and values in place, where the model repeats them for each head."""
    if q.ndim < 3 or not q.shape[-3:-2] == k.shape[-3:-2] == v.shape[-3:-2]:
        return None
    keys, values = _unrepeated(k), _unrepeated(v)
    if keys is k and values is v:
        return None
    return attention.attention(q, keys, values, mask, **settings | {"grouped": True})


def _unrepeated(x: Tensor) -> Tensor:
    """Keys or values [..., head, position, width] before each head was repeated in a row."""
    merged = x.made_by("Reshape") or x.made_by("Squeeze")
    if merged and (source := _copied(merged[0])) is not None:
        copies = merged[0].shape
        if (
            len(copies) == x.ndim + 1
            and (*copies[:-4], product(copies[-4:-2]), *copies[-2:]) == x.shape
            and source.shape == (*copies[:-3], 1, *copies[-2:])
        ):
            return reshape(source, [*copies[:-3], *copies[-2:]])
    if (taken := x.made_by("Gather")) and (x.attribute("axis") or 0) % x.ndim == x.ndim - 3:
        source, index = taken[0], _known_index(taken[1])
        heads = source.shape[-3] if source.ndim == x.ndim else None
        if index and isinstance(heads, int):
            if index == [head for head in range(heads) for _ in range(len(index) // heads)]:
                return source
    return x


def _copied(x: Tensor) -> Tensor | None:
    """The tensor that `x` is several copies of."""
    if (parts := x.made_by("Concat")) and all(part.ir is parts[0].ir for part in parts):
        return parts[0]
    return (x.made_by("Expand") or [None])[0]


def _known_index(index: Tensor) -> list[int] | None:
    if index.ndim != 1:
        return None
    if (quotient := index.made_by("Div")) and quotient[0].value is not None and quotient[1].literal:
        return quotient[0].value.div(quotient[1].literal, rounding_mode="trunc").tolist()
    return None if index.value is None else index.value.tolist()
