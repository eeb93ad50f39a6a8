"""PyTorch's quantized kernels, as float operators between quantize and dequantize calls.

While the model is captured, a quantized tensor is the float tensor of its values, and its scale
and zero point are kept beside it.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from onnxscript_ops.capture.quantized import dynamic
from onnxscript_ops.capture.quantized.packed import STORAGE, Layer, Table, decomposed
from onnxscript_ops.errors import ExportError
from onnxscript_ops.torch_compat import Args, Keywords, pytree


class Grid(NamedTuple):
    scale: Any
    zero_point: Any
    dtype: torch.dtype
    axis: int | None = None

    def _apply(self, verb: str, x: torch.Tensor) -> torch.Tensor:
        storage = STORAGE[self.dtype]
        limits = torch.iinfo(storage).min, torch.iinfo(storage).max, storage
        if self.axis is not None:
            operator = getattr(decomposed, f"{verb}_per_channel")
            return operator(x, self.scale, self.zero_point, self.axis, *limits)
        return getattr(decomposed, f"{verb}_per_tensor")(x, self.scale, self.zero_point, *limits)

    def levels(self, x: torch.Tensor) -> torch.Tensor:
        return self._apply("quantize", x)

    def rounded(self, x: torch.Tensor) -> torch.Tensor:
        return self._apply("dequantize", self.levels(x))


def _layer(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x, layer: function(x, layer.weight.dequantize(), layer.bias, **layer.settings)


def _batch_norm(x: Any, weight: Any, bias: Any, mean: Any, variance: Any, eps: float) -> Any:
    return F.batch_norm(x, mean, variance, weight, bias, eps=eps)


def _embedding_bag(table: Table, indices: torch.Tensor, offsets: Any, *settings: Any) -> Any:
    """A quantized embedding bag. Its kernel always sums, whatever the mode."""
    _, _, pruned, factors, _, last_offset = settings
    if pruned:
        raise ExportError("A pruned quantized EmbeddingBag cannot be exported: do not prune it.")
    places = torch.arange(indices.numel()).reshape(indices.shape)
    options = {"per_sample_weights": factors, "include_last_offset": last_offset}
    return F.embedding_bag(places, table.rows(indices.flatten()), offsets, mode="sum", **options)


_CONVOLUTIONS = {
    name: _layer(getattr(F, name))
    for name in (f"{kind}{n}d" for kind in ("conv", "conv_transpose") for n in (1, 2, 3))
}
_linear = _layer(F.linear)

#: The float form of `torch.ops.quantized.<name>`, and of `<name>_relu`. It takes the schema's
#: arguments but for the result's scale and zero point.
_STATIC: dict[str, Callable[..., Any]] = {
    **_CONVOLUTIONS,
    **dict.fromkeys(("batch_norm", "batch_norm1d", "batch_norm2d", "batch_norm3d"), _batch_norm),
    "add": torch.add,
    "cat": torch.cat,
    "celu": F.celu,
    "clamp": torch.clamp,
    "conv2d_add": lambda x, other, layer: _CONVOLUTIONS["conv2d"](x, layer) + other,
    "dropout": lambda x, *settings: x,
    "elu": torch.ops.aten.elu,
    "group_norm": F.group_norm,
    "hardswish": F.hardswish,
    "instance_norm": lambda x, weight, bias, eps: F.instance_norm(
        x, weight=weight, bias=bias, eps=eps
    ),
    "layer_norm": F.layer_norm,
    "leaky_relu": lambda x, slope, inplace: F.leaky_relu(x, slope),
    "linear": _linear,
    "linear_leaky_relu": lambda x, layer, slope: F.leaky_relu(_linear(x, layer), slope),
    "linear_tanh": lambda x, layer: _linear(x, layer).tanh(),
    "matmul": torch.matmul,
    "mul": torch.mul,
    "relu6": F.relu6,
    "sigmoid": torch.sigmoid,
    "softmax": torch.softmax,
    "threshold": F.threshold,
}
_GRID_ARGUMENTS = (
    ("output_scale", "output_zero_point"),
    ("Y_scale_i", "Y_zero_point_i"),
    ("scale", "zero_point"),
)


def _dynamic_convolution(name: str, x: Any, layer: Layer, reduce_range: bool = False) -> Any:
    """A dynamically quantized convolution, which rounds its result to its input's grid."""
    limits = 0, 127 if reduce_range else 255
    scale, zero = decomposed.choose_qparams.tensor(x, *limits, dynamic.SMALLEST_SCALE, torch.uint8)
    grid = Grid(scale, zero, torch.quint8)
    return grid.rounded(_CONVOLUTIONS[name](grid.rounded(x), layer))


#: Kernels that take and give floats.
_DYNAMIC: dict[str, Callable[..., Any]] = {
    **{f"{name}_dynamic": functools.partial(_dynamic_convolution, name) for name in _CONVOLUTIONS},
    **dict.fromkeys(("linear_dynamic", "linear_dynamic_fp16"), dynamic.linear),
    "embedding_byte": Table.rows,
    **dict.fromkeys(("embedding_bag_byte", "embedding_bag_4bit"), _embedding_bag),
    "quantized_lstm": dynamic.network(dynamic.lstm_gates),
    "quantized_gru": dynamic.network(dynamic.gru_gates),
    "quantized_lstm_cell_dynamic": dynamic.cell(dynamic.lstm_gates),
    "quantized_gru_cell_dynamic": dynamic.cell(dynamic.gru_gates),
    "quantized_rnn_tanh_cell_dynamic": dynamic.cell(lambda x, h, state: [(x + h).tanh()]),
    "quantized_rnn_relu_cell_dynamic": dynamic.cell(lambda x, h, state: [(x + h).relu()]),
}

#: Functions whose result has the scale and zero point of their first quantized argument.
_KEEP_THE_GRID = frozenset(
    """__getitem__ T mT adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d avg_pool1d
    avg_pool2d avg_pool3d cat channel_shuffle chunk clamp clip clone concat contiguous cpu detach
    dropout expand expand_as flatten flip gather gelu hardtanh index_select interpolate leaky_relu
    max_pool1d max_pool2d max_pool3d mean movedim narrow pad permute pixel_shuffle pixel_unshuffle
    relu relu6 repeat reshape reshape_as select split squeeze stack t threshold transpose unbind
    unflatten unsqueeze view view_as""".split()
)
#: Functions whose result has a fixed scale: that scale, and their lowest value.
_BOUNDED = {"sigmoid": (1 / 256, 0), "hardsigmoid": (1 / 256, 0), "tanh": (1 / 128, -1)}
#: Functions that give the same result for the float tensor.
_IGNORE_THE_GRID = frozenset("argmax argmin eq ge gt le lt ne new_ones new_zeros".split())


class _ReferenceForm(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.grids: Any = WeakIdKeyDictionary()

    def first_grid(self, tree: object) -> Grid | None:
        tensors = (x for x in pytree.tree_leaves(tree) if isinstance(x, torch.Tensor))
        return next((self.grids[x] for x in tensors if x in self.grids), None)

    def quantized(self, x: torch.Tensor, grid: Grid) -> torch.Tensor:
        if grid.dtype not in STORAGE:
            raise ExportError(f"A tensor of {grid.dtype} cannot be exported: use torch.quint8.")
        y = grid.rounded(x)
        self.grids[y] = grid
        return y

    def __torch_function__(
        self, func: Any, types: Sequence[type], args: Args = (), kwargs: Keywords | None = None
    ) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        name = func.__self__.__name__ if name == "__get__" else name
        if func is torch.quantize_per_tensor:
            return self.quantized(args[0], Grid(*args[1:], **kwargs))
        if func is torch.quantize_per_channel:
            x, scale, zero_point, axis, dtype = args
            return self.quantized(x, Grid(scale, zero_point, dtype, axis))
        if str(func).startswith("quantized.") or name in ("quantized_lstm", "quantized_gru"):
            return self._kernel(func, name, args, kwargs)
        if (grid := self.first_grid((args, kwargs))) is None:
            return func(*args, **kwargs)
        return self._on_quantized(func, name, grid, args, kwargs)

    def _kernel(self, packet: Any, name: str, args: Args, kwargs: Keywords) -> Any:
        base = name if name in _DYNAMIC or name in _STATIC else name.replace("_relu", "")
        finish = (lambda y: y) if base == name else torch.relu
        if base in _DYNAMIC:
            return finish(_DYNAMIC[base](*args, **kwargs))
        if (grid := self.first_grid((args, kwargs))) is not None:
            if base.removesuffix("_scalar") in ("add", "mul") and len(args) + len(kwargs) == 2:
                y, grid = _with_scalar(base, grid, *args)
                return self.quantized(finish(y), grid)
            if base in _STATIC:
                operands, grid = _bound(packet, grid, args, kwargs)
                return self.quantized(finish(_STATIC[base](*operands)), grid)
        raise _no_reference_form(f"quantized.{name}")

    def _on_quantized(
        self, func: Callable[..., Any], name: str, grid: Grid, args: Args, kwargs: Keywords
    ) -> Any:
        x: Any = args[0] if args else None
        base = name if name.endswith("__") else name.rstrip("_")
        answers = {
            "dequantize": lambda: x.clone(),
            "dtype": lambda: grid.dtype,
            "int_repr": lambda: grid.levels(x),
            "is_quantized": lambda: True,
            "q_scale": lambda: grid.scale,
            "q_zero_point": lambda: grid.zero_point,
        }
        if name in answers:
            return answers[name]()
        result = func(*args, **kwargs)
        tensors = [y for y in pytree.tree_leaves(result) if isinstance(y, torch.Tensor)]
        if not tensors or name.strip("_") in _IGNORE_THE_GRID:
            return result
        if base in _BOUNDED and grid.dtype != torch.qint32:
            scale, lowest = _BOUNDED[base]
            zero_point = torch.iinfo(STORAGE[grid.dtype]).min - round(lowest / scale)
            grid = Grid(scale, zero_point, grid.dtype)
        elif base not in _KEEP_THE_GRID or grid.axis is not None:
            raise _no_reference_form(name)
        if result is x:  # it worked in place, or changed nothing
            self.grids[x] = grid
            return x.copy_(grid.rounded(x))
        return pytree.tree_map_only(torch.Tensor, lambda y: self.quantized(y, grid), result)


def _no_reference_form(name: str) -> ExportError:
    return ExportError(
        f"`{name}` on a quantized tensor cannot be exported: dequantize before it, with a "
        "DeQuantStub, or quantize the model with pt2e."
    )


def _bound(packet: Any, grid: Grid, args: Args, kwargs: Keywords) -> tuple[list[Any], Grid]:
    """A kernel's operands in the order of its schema, and the grid of its result."""
    names = [x.name for x in getattr(packet, packet.overloads()[0])._schema.arguments]
    given = {**dict(zip(names, args)), **kwargs}
    for pair in _GRID_ARGUMENTS:
        if pair[1] in names:
            scale, zero_point = (given.pop(name, None) for name in pair)
            grid = grid if scale is None else Grid(scale, zero_point, grid.dtype)
            break
    return [given[name] for name in names if name in given], grid


def _with_scalar(name: str, grid: Grid, x: object, number: Any) -> tuple[torch.Tensor, Grid]:
    """A quantized sum or product with a number, and its grid, which moves with the values."""
    x, number = (x, number) if isinstance(x, torch.Tensor) else (number, x)
    if isinstance(number, torch.Tensor) or isinstance(grid.scale, torch.Tensor):
        raise _no_reference_form(f"quantized.{name}")
    kind, (scale, zero, dtype, _) = torch.iinfo(STORAGE[grid.dtype]), grid
    if name.startswith("mul"):
        zero = zero if number > 0 else kind.max + kind.min - zero if number else 0
        return x * number, Grid(scale * abs(number) or 1.0, zero, dtype)
    steps = round(number / scale)
    moved = min(max(zero - steps, kind.min), kind.max)
    widened = 1 + abs(zero - steps - moved) / (kind.max - kind.min)
    return x + steps * scale, Grid(scale * widened, moved, dtype)


def in_reference_form(forward: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(forward)
    def run(*args: Any, **kwargs: Any) -> Any:
        with _ReferenceForm() as mode:
            result = forward(*args, **kwargs)
        if mode.first_grid(result) is not None:
            raise ExportError(
                "The model returns a quantized tensor, which ONNX lacks: end it with a "
                "DeQuantStub, or return the tensor's int_repr()."
            )
        return result

    return run
