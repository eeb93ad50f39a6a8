"""The weights that torch.ao's `convert` packs into opaque objects, as modules with buffers."""

from __future__ import annotations

import collections
import importlib
from collections.abc import Iterator
from typing import Any, TypeAlias, TypeVar

import torch
import torch.nn.functional as F

from onnxscript_ops.errors import ExportError

M = TypeVar("M", bound=torch.nn.Module)
#: A module, the name of an attribute, and what that is during the capture.
Edit: TypeAlias = tuple[torch.nn.Module, str, Any]

decomposed: Any = torch.ops.quantized_decomposed
STORAGE = {torch.quint8: torch.uint8, torch.qint8: torch.int8, torch.qint32: torch.int32}


def define_operators() -> None:
    """PyTorch defines `torch.ops.quantized_decomposed` only with its quantizer."""
    importlib.import_module("torch.ao.quantization.quantize_fx")


class Weights:
    """Finds tied weights again: quantizers give each user of a weight a copy of its own."""

    def __init__(self) -> None:
        self._seen: dict[Any, list[dict[str, torch.Tensor]]] = collections.defaultdict(list)

    def store(self, module: M, **parts: torch.Tensor | None) -> M:
        """Give a module its buffers: those of an earlier one, if all are equal."""
        given = {name: x.detach() for name, x in parts.items() if x is not None}
        key = tuple((name, x.dtype, x.shape, x.device) for name, x in given.items())
        for earlier in self._seen[key]:
            if all(torch.equal(earlier[name], given[name]) for name in reversed(given)):
                given = earlier
                break
        else:
            self._seen[key].append(given)
        for name in parts:
            module.register_buffer(name, given.get(name))
        return module


class Weight(torch.nn.Module):
    """A weight in float16, or in integers with a scale and zero point per tensor or channel."""

    levels: torch.Tensor
    scale: torch.Tensor
    zero_point: torch.Tensor | None

    def __init__(self, weight: torch.Tensor, weights: Weights) -> None:
        super().__init__()
        self.axis = None
        if not weight.is_quantized:
            weights.store(self, levels=weight.half())
            return
        if weight.qscheme() in (torch.per_tensor_affine, torch.per_tensor_symmetric):
            scale, zero = torch.tensor(weight.q_scale()), torch.tensor(weight.q_zero_point())
        else:
            self.axis = weight.q_per_channel_axis()
            scale, zero = weight.q_per_channel_scales(), weight.q_per_channel_zero_points()
        levels = weight.int_repr().contiguous()
        zero_point = zero.to(levels.dtype) if self.axis is None or zero.any() else None
        weights.store(self, levels=levels, scale=scale.float(), zero_point=zero_point)

    def dequantize(self) -> torch.Tensor:
        if self.levels.is_floating_point():
            return self.levels.float()
        kind = torch.iinfo(self.levels.dtype)
        operands = self.levels, self.scale, self.zero_point
        limits = kind.min, kind.max, self.levels.dtype
        if self.axis is None:
            return decomposed.dequantize_per_tensor.tensor(*operands, *limits)
        return decomposed.dequantize_per_channel(*operands, self.axis, *limits)


class Layer(torch.nn.Module):
    """The weight and bias of a linear layer or a convolution, and the latter's settings."""

    bias: torch.Tensor | None

    def __init__(self, packed: Any, weights: Weights, is_1d: bool = False) -> None:
        super().__init__()
        weight, bias = packed.unpack()
        self.settings: dict[str, Any] = {}
        if packed._has_method("stride"):
            names = ["stride", "padding", "dilation", *["output_padding"] * packed.transpose()]
            self.settings = {name: getattr(packed, name)()[is_1d:] for name in names}
            self.settings["groups"] = packed.groups()
            weight = weight.squeeze(2) if is_1d else weight  # it is packed as a 2-d one
        self.weight = Weight(weight, weights)
        self.register_buffer("bias", None if bias is None else bias.detach())


class Table(torch.nn.Module):
    """An embedding of eight or four bits, with a scale and an offset for each row."""

    levels: torch.Tensor
    scale: torch.Tensor
    offset: torch.Tensor

    def __init__(self, packed: Any, weights: Weights) -> None:
        super().__init__()
        table = packed.unpack()
        self.width, self.is_4_bit = table.shape[1], table.dtype == torch.quint4x2
        scale = table.q_per_channel_scales().float()[:, None]
        offset = -table.q_per_channel_zero_points()[:, None] * scale
        if self.is_4_bit:
            scale, offset = scale.half(), offset.half()
        levels = table.int_repr().reshape(table.shape[0], -1)
        weights.store(self, levels=levels, scale=scale, offset=offset)

    def rows(self, indices: torch.Tensor) -> torch.Tensor:
        levels = F.embedding(indices, self.levels)  # which rejects a negative index
        if self.is_4_bit:
            levels = torch.stack([levels % 16, levels // 16], -1).flatten(-2)[..., : self.width]
        return levels * self.scale[indices].float() + self.offset[indices].float()


class Cell(torch.nn.Module):
    """The two linear layers of one direction of one layer of a recurrent network."""

    def __init__(self, packed: Any, weights: Weights) -> None:
        super().__init__()
        _, _, _, flags, layers = packed.__getstate__()[0]
        self.reduce_range = any(flags)
        self.input, self.hidden = (Layer(layer, weights) for layer in layers)


def _is_packed(x: object) -> bool:
    if not isinstance(x, torch.ScriptObject):
        return False
    return x._type().name().endswith(("PackedParamsBase", "CellParamsBase"))  # type: ignore[attr-defined]


def is_converted(module: torch.nn.Module) -> bool:
    """Whether the module runs PyTorch's quantized kernels."""
    homes = ("torch.ao.nn.quantized", "torch.ao.nn.intrinsic.quantized")
    if type(module).__name__.endswith("FloatFunctional"):
        return False
    if any(kind.__module__.startswith(homes) for kind in type(module).__mro__):
        return True
    return any(map(_is_packed, vars(module).values()))


def edits(modules: dict[str, torch.nn.Module], weights: Weights) -> Iterator[Edit]:
    for path, module in modules.items():
        if not is_converted(module):
            continue
        define_operators()
        for name, x in {**vars(module), **module._buffers}.items():
            if _is_packed(x):
                yield module, name, _unpacked(x, module, name, weights, path)
            elif isinstance(x, torch.Tensor) and x.is_quantized:
                yield module, name, x.dequantize()
            elif isinstance(x, torch.Tensor) and name in ("scale", "zero_point"):
                yield module, name, x.item()  # forward takes float() and int() of them


def _unpacked(
    packed: Any, owner: torch.nn.Module, name: str, weights: Weights, path: str
) -> torch.nn.Module:
    kind = packed._type().name()
    if kind == "CellParamsBase":
        return Cell(packed, weights)
    if kind == "EmbeddingPackedParamsBase":
        return Table(packed, weights)
    if "sparse" in packed._type().qualified_name():
        raise ExportError(f"`{path}` has sparse quantized weights: convert it to a dense layer.")
    return Layer(packed, weights, is_1d=_is_1d(owner, name))


def _is_1d(owner: torch.nn.Module, name: str) -> bool:
    if isinstance(owner, torch.fx.GraphModule):
        nodes = owner.graph.find_nodes(op="get_attr", target=name)
        return any("1d" in str(user.target) for node in nodes for user in node.users)
    return len(getattr(owner, "kernel_size", ())) == 1
