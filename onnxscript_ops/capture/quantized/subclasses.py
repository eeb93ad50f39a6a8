"""The tensor subclasses that torchao's `quantize_` leaves as weights, as modules with buffers."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F

from onnxscript_ops.capture.quantized import packed
from onnxscript_ops.errors import ExportError
from onnxscript_ops.torch_compat import Args, Keywords, pytree

torchao: Any = torch.ops.torchao
_INT8 = -128, 127


class _Weight(torch.nn.Module):
    """Takes a weight's place in calls such as `F.linear`, through `__torch_function__`."""

    qdata: torch.Tensor
    scale: torch.Tensor
    zero_point: torch.Tensor | None
    requires_grad = False

    def __init__(self, weight: Any, weights: packed.Weights) -> None:
        super().__init__()
        self.shape, self.ndim = weight.shape, weight.ndim
        self.dtype, self.device = weight.dtype, weight.device
        self.block_size = list(weight.block_size)
        zero = weight.zero_point
        zero = zero if zero is not None and zero.any() else None
        weights.store(self, qdata=weight.qdata, scale=weight.scale, zero_point=zero)

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def dim(self) -> int:
        return self.ndim

    def dequantize(self) -> torch.Tensor:
        operands = self.qdata, self.block_size, self.scale, self.zero_point
        return torchao.dequantize_affine(*operands, torch.int8, *_INT8, self.dtype)

    def layer(
        self, function: Callable[..., Any], x: torch.Tensor, *args: Any, **kwargs: Any
    ) -> torch.Tensor:
        return function(x, self.dequantize(), *args, **kwargs)

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Args = (),
        kwargs: Keywords | None = None,
    ) -> Any:
        if func in (F.linear, F.conv2d) and isinstance(args[1], _Weight):
            return args[1].layer(func, args[0], *args[2:], **kwargs or {})
        args, kwargs = pytree.tree_map_only(_Weight, _Weight.dequantize, (args, kwargs or {}))
        return func(*args, **kwargs)


class _Intx(_Weight):
    """Weights of one to eight bits. Inputs may be rounded to int8, with a scale for each token."""

    def __init__(self, weight: Any, weights: packed.Weights) -> None:
        super().__init__(weight, weights)
        self.rounds_inputs = weight.activation_quantization is not None

    def layer(
        self, function: Callable[..., Any], x: torch.Tensor, *args: Any, **kwargs: Any
    ) -> torch.Tensor:
        if self.rounds_inputs:
            block = [1] * (x.ndim - 1) + [x.shape[-1]]
            grid = torchao.choose_qparams_affine(
                x, "ASYMMETRIC", block, torch.int8, *_INT8, zero_point_dtype=torch.int8
            )
            levels = torchao.quantize_affine(x, block, *grid, torch.int8, *_INT8)
            x = torchao.dequantize_affine(levels, block, *grid, torch.int8, *_INT8, x.dtype)
        return super().layer(function, x, *args, **kwargs)


class _Int8(_Weight):
    """int8 weights. If inputs are quantized too, the product is one of integers."""

    act_pre_scale: torch.Tensor | None
    act_quant_scale: torch.Tensor | None
    act_quant_zero_point: torch.Tensor | None

    def __init__(self, weight: Any, weights: packed.Weights) -> None:
        super().__init__(weight, weights)
        self.inputs = weight.act_quant_kwargs
        if self.inputs is not None:
            packed.define_operators()
            self.has_one_input_scale = type(self.inputs.granularity).__name__ == "PerTensor"
        for name in ("act_pre_scale", "act_quant_scale", "act_quant_zero_point"):
            self.register_buffer(name, getattr(weight, name))

    def layer(  # type: ignore[override]
        self, function: Callable[..., Any], x: torch.Tensor, bias: Any = None
    ) -> torch.Tensor:
        dtype, x = x.dtype, x if self.act_pre_scale is None else x * self.act_pre_scale
        if self.inputs is None:
            return F.linear(x, self.dequantize().to(x.dtype), bias).to(dtype)
        rows = x.reshape(-1, x.shape[-1])
        scale, zero = self._grid(rows)
        steps = rows * (1.0 / scale)
        steps = steps if zero is None else steps.round() + zero
        levels = packed.decomposed.quantize_per_tensor(steps, 1.0, 0, *self.limits, torch.int8)
        y = (torch.ops.aten._int_mm(levels, self.qdata.t()).float() * scale).to(dtype)
        if zero is not None and self.inputs.mapping_type.name == "ASYMMETRIC":
            y = y - (zero * scale * self.qdata.sum(-1).float()).to(dtype)
        y = (y * self.scale.flatten()).reshape(*x.shape[:-1], self.shape[0])
        return (y if bias is None else y + bias).to(dtype)

    @property
    def limits(self) -> tuple[int, int]:
        return (-64, 63) if self.inputs.reduce_range else _INT8

    def _grid(self, rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | None]:
        """The scale and the zero point, as columns."""
        scale, zero = self.act_quant_scale, self.act_quant_zero_point
        if scale is None:
            mapping, eps = self.inputs.mapping_type.name, torch.finfo(torch.float32).eps
            rows = rows.reshape(1, -1) if self.has_one_input_scale else rows
            low, high = self.limits
            if mapping == "SYMMETRIC":  # torchao's operator would find both ends of the range
                scale = (rows.abs().amax(1) / ((high - low) / 2)).clamp(min=eps).float()
            else:
                block, kinds = [1, rows.shape[1]], (torch.float32, torch.int8)
                scale, zero = torchao.choose_qparams_affine(
                    rows, mapping, block, torch.int8, low, high, eps, *kinds
                )
        return scale.reshape(-1, 1), None if zero is None else zero.reshape(-1, 1)


_KINDS = {"IntxUnpackedToInt8Tensor": _Intx, "Int8Tensor": _Int8}


def edits(modules: dict[str, torch.nn.Module], weights: packed.Weights) -> Iterator[packed.Edit]:
    for path, module in modules.items():
        for name, x in {**module._parameters, **module._buffers}.items():
            kind = type(x)
            if not kind.__module__.startswith("torchao."):
                continue
            if kind.__name__ not in _KINDS:
                raise ExportError(
                    f"`{'.'.join(filter(None, (path, name)))}` is torchao's {kind.__name__}, which "
                    "cannot be exported. Quantize with IntxWeightOnlyConfig (int4 or int8), "
                    "Int8WeightOnlyConfig, or one of the Int8DynamicActivation configurations."
                )
            yield module, name, _KINDS[kind.__name__](x, weights)
