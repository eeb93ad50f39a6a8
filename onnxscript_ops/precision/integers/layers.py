"""Finds the weights of a translated graph that can be quantized, and the products that use them."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection

import onnx_ir as ir
import torch

from onnxscript_ops.graph import Tensor
from onnxscript_ops.graph.schemas import Request
from onnxscript_ops.lowering import Lowering
from onnxscript_ops.lowering.dead_code import is_check, remove_dead_nodes
from onnxscript_ops.lowering.quantization import Quantized

_CONVOLUTIONS = ("Conv", "ConvTranspose")
#: A shorter row would spend most of what it saves on its scale.
_SHORTEST_ROW = 4
#: A weight with a last axis below this is a convolution's, even if it is reshaped before use.
_WIDEST_KERNEL = 32


@dataclasses.dataclass(frozen=True)
class Product:
    """x · weightᵀ + bias, or x · weight + bias if the weight `is_transposed`."""

    x: Tensor
    weight: Tensor
    bias: Tensor | None
    is_transposed: bool

    @staticmethod
    def of(request: Request) -> Product | None:
        x, weight, bias, *_ = *request.inputs, None, None, None
        settings = request.attributes
        if request.op_type not in ("Linear", "MatMul", "Gemm") or x is None or weight is None:
            return None
        if not (x.has_shape and weight.has_shape and weight.ndim == 2 and x.is_float):
            return None
        if settings.get("transA") or {settings.get("alpha", 1), settings.get("beta", 1)} != {1}:
            return None
        is_transposed = request.op_type != "Linear" and not settings.get("transB")
        if (source := weight.made_by("Transpose")) and list(weight.attribute("perm")) == [1, 0]:
            weight, is_transposed = source[0], not is_transposed
        return Product(x, weight, bias, is_transposed)


@dataclasses.dataclass
class Layer:
    """A weight, seen as a matrix with a row for each output, and all that reads it."""

    weight: Tensor
    name: str
    #: The metadata of its first reader.
    origin: dict[str, str]
    is_transposed: bool
    rows: int
    products: list[ir.Node] = dataclasses.field(default_factory=list)
    lookups: list[ir.Node] = dataclasses.field(default_factory=list)
    has_other_readers: bool = False

    @property
    def depth(self) -> int:
        return int(self.weight.numel) // self.rows

    @property
    def is_quantized(self) -> bool:
        """Whether the model came with this weight quantized."""
        return self.weight.contents is None

    @property
    def only_multiplies(self) -> bool:
        """Whether only products read the weight, so that its columns may be scaled."""
        return not (self.is_quantized or self.lookups or self.has_other_readers)

    def matrix(self) -> torch.Tensor:
        assert self.weight.contents is not None
        contents = self.weight.contents.cpu().float()
        return contents.mT if self.is_transposed else contents.reshape(self.rows, -1)


def find(lowering: Lowering, parameters: Collection[str]) -> list[Layer]:
    """The layers, in an order that is the same for each translation of a program.

    Buffers and constants count only where they multiply: others are tables and masks.
    """
    remove_dead_nodes(lowering)
    builder, layers, others = lowering.builder, dict[ir.Value, Layer](), set[ir.Value]()

    def layer_of(weight: Tensor, node: ir.Node, is_transposed: bool = False) -> Layer:
        if weight.ir not in layers:
            *leading, last = map(int, weight.shape)
            is_kernel = weight.ndim > 2 and (node.op_type in _CONVOLUTIONS or last < _WIDEST_KERNEL)
            rows = leading[0] if is_kernel else last if is_transposed else weight.numel // last
            stored = Quantized.matrix(weight)
            name = (stored.levels if stored else weight).ir.name or "a constant"
            origin = dict(node.metadata_props)
            layers[weight.ir] = Layer(weight, name, origin, is_transposed, int(rows))
        return layers[weight.ir]

    for node in lowering.graph.all_nodes():
        request = None if is_check(node) else builder.request_of(node)
        if request is None:
            others.update(x for x in node.inputs if x is not None)
            continue
        product = Product.of(request)
        if product and (_is_float_matrix(product.weight) or Quantized.matrix(product.weight)):
            layer = layer_of(product.weight, node, product.is_transposed)
            if layer.is_transposed == product.is_transposed:
                layer.products.append(node)
            else:
                layer.has_other_readers = True
            continue
        for index, x in enumerate(request.inputs):
            if x is None or not _is_float_matrix(x) or _only_feeds_products(node, lowering):
                continue
            is_lookup = node.op_type == "Gather" and x.ndim == 2
            is_lookup &= not request.attributes.get("axis")
            if x.ir.name in parameters or (node.op_type in _CONVOLUTIONS and index == 1):
                if not layer_of(x, node).is_transposed and is_lookup:
                    layers[x.ir].lookups.append(node)
                    continue
            others.add(x.ir)
    for value in others & layers.keys():
        layers[value].has_other_readers = True
    return [layer for layer in layers.values() if layer.depth >= _SHORTEST_ROW]


def _is_float_matrix(x: Tensor) -> bool:
    contents = x.contents
    if contents is None or not x.is_float or x.dtype == torch.float64:
        return False
    return contents.ndim > 1 and contents.numel() > 0


def _only_feeds_products(node: ir.Node, lowering: Lowering) -> bool:
    """Whether the node is a Transpose that `Product.of` looks through for each of its readers."""
    if node.op_type != "Transpose" or node.outputs[0].is_graph_output():
        return False
    requests = map(lowering.builder.request_of, node.outputs[0].consumers())
    products = (Product.of(request) if request else None for request in requests)
    return all(x is not None and x.weight.ir is node.inputs[0] for x in products)
