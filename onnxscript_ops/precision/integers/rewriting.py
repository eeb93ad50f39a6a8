"""The passes that put quantized layers into a translated graph, and stand-ins for trying them."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence

import onnx_ir as ir
import torch

from onnxscript_ops.graph import Tensor, assumes_finite, constant, op, reshape, rough_sum
from onnxscript_ops.graph.context import current
from onnxscript_ops.graph.schemas import Request
from onnxscript_ops.lowering import Lowering
from onnxscript_ops.lowering.dead_code import remove_dead_nodes, subgraphs
from onnxscript_ops.lowering.quantization import Quantized, may_be_rounded
from onnxscript_ops.lowering.rewriting import rewrite
from onnxscript_ops.numerics import contraction
from onnxscript_ops.numerics.indices import provided
from onnxscript_ops.origin import inherited
from onnxscript_ops.precision.integers.grids import BLOCKS, Grid, block_of
from onnxscript_ops.precision.integers.layers import Layer, Product

_FINITE = "what is rounded to int8 holds no NaN or infinity"


@dataclasses.dataclass(frozen=True)
class Form:
    """How one layer is written."""

    #: The quantized weight. None leaves the weight as the model has it.
    grid: Grid | None
    #: Whether its products round their inputs to int8.
    rounds: bool = False
    #: The inputs are divided by this. The grid has been multiplied by it.
    smoothing: torch.Tensor | None = None


def quantize(
    lowering: Lowering, layers: Sequence[Layer], forms: Sequence[Form], by_blocks: bool
) -> None:
    """Write each layer in its form.

    With `by_blocks` the runtime's kernel rounds the inputs, and otherwise the graph does.
    """
    builder = lowering.builder
    chosen = [(layer, form) for layer, form in zip(layers, forms) if form.grid or form.rounds]
    stored = {id(x): _stored(x, form.grid) for x, form in chosen if form.grid}
    readers = {node: pair for pair in chosen for node in (*pair[0].products, *pair[0].lookups)}

    rounding = {node for layer, form in chosen if form.rounds for node in layer.products}
    foremost = set() if assumes_finite() else _foremost(lowering.graph, rounding)
    finite: dict[tuple[ir.Graph | None, ir.Value], Tensor] = {}

    def rule(node: ir.Node, request: Request) -> Tensor | None:
        if node not in readers:
            return None
        layer, form = readers[node]
        weight = stored[id(layer)].dequantized() if form.grid else layer.weight
        if (product := Product.of(request)) is None:
            return op.Gather(weight.to(layer.weight.dtype), request.inputs[1], axis=0)
        x = product.x.to(weight.dtype)
        if node in foremost:
            if (key := (node.graph, product.x.ir)) not in finite:
                finite[key] = provided(rough_sum(x.to(torch.float32) * 0) == 0, x, _FINITE)
            x = finite[key]
        if form.smoothing is not None:
            x = x * constant(1 / form.smoothing)
        if form.rounds:
            x = may_be_rounded(x) if by_blocks else _rounded_as_a_whole(x)
        weight = weight.mT if layer.is_transposed and not form.grid else weight
        return _linear(x, weight, product)

    rewrite(lowering.graph, builder, rule)
    remove_dead_nodes(lowering)
    for layer in (x for x, form in chosen if form.grid and x.weight.ir.uses()):
        builder.origin = inherited(layer.origin)
        with builder.subgraph() as nodes:
            matrix = stored[id(layer)].widened().to(layer.weight.dtype)
            whole = matrix.mT if layer.is_transposed else reshape(matrix, layer.weight.shape)
        lowering.graph.insert_before(lowering.graph[0], nodes)
        layer.weight.ir.replace_all_uses_with(whole.ir)


def _foremost(graph: ir.Graph, rounding: set[ir.Node]) -> set[ir.Node]:
    """The rounding products that the caller's floats reach before any other one does.

    Rounding makes a number of NaN, and one infinity spoils the scale of all the other elements.
    """
    given = {x for x in graph.inputs if x.dtype is not None and x.dtype.is_floating_point()}
    rounded, found = set[ir.Value](), set[ir.Node]()

    def visit(body: ir.Graph) -> None:
        for node in body:
            inputs = set(node.inputs)
            for inner in subgraphs(node):
                for marked in (given, rounded):
                    marked.update(x for x, y in zip(inner.inputs, node.inputs) if y in marked)
                visit(inner)
                inputs.update(inner.outputs)
            if node in rounding and inputs & given and not inputs & rounded:
                found.add(node)
            if node in rounding or inputs & rounded:
                rounded.update(node.outputs)
            elif inputs & given and node.op_type not in ("Shape", "Size"):
                given.update(node.outputs)

    visit(graph)
    return found


def _stored(layer: Layer, grid: Grid) -> Quantized:
    is_by_rows = grid.scale.shape[1] == 1 and (grid.zero is None or layer.depth not in BLOCKS)

    def weight(contents: torch.Tensor, part: str) -> Tensor:
        contents = contents.flatten() if is_by_rows and part != "levels" else contents
        return current().weight(contents, f"{layer.name.replace(' ', '_')}.{part}")

    zero = None if grid.zero is None else weight(grid.zero, "zero")
    axis, block = (0, None) if is_by_rows else (1, layer.depth // grid.scale.shape[1])
    return Quantized(weight(grid.levels, "levels"), weight(grid.scale, "scale"), zero, axis, block)


def _linear(x: Tensor, weight: Tensor, product: Product) -> Tensor:
    bias = None if product.bias is None else product.bias.to(x.dtype)
    if bias is None or bias.shape == weight.shape[:1]:
        return contraction.linear(x, weight, bias).to(product.x.dtype)
    return (contraction.linear(x, weight, None) + bias).to(product.x.dtype)


def _rounded_as_a_whole(x: Tensor) -> Tensor:
    levels, scale, zero = op.DynamicQuantizeLinear(x, outputs=3, shape=x.shape)
    return op.DequantizeLinear(levels, scale, zero, shape=x.shape)


def _rounded_by_blocks(x: Tensor, block: int) -> Tensor:
    """`x` rounded to int8 block by block, as MatMulNBits rounds it."""
    blocks = reshape(x, [*x.shape[:-1], x.shape[-1] // block, block])
    peaks = op.ReduceMax(abs(blocks), [-1], shape=[*blocks.shape[:-1], 1])
    scale = op.Max(peaks / 127, torch.finfo(torch.float32).tiny)
    return reshape(op.Round(blocks / scale) * scale, x.shape)


@dataclasses.dataclass(frozen=True)
class Controls:
    """The initializers through which a trial gives a layer any of its forms."""

    layer: Layer
    weight: ir.Value
    rounds: ir.Value
    smoothing: ir.Value

    def giving(self, form: Form) -> Iterator[tuple[ir.Value, torch.Tensor]]:
        """Each of the initializers, with the contents that give the layer this form."""
        yield self.rounds, torch.tensor(form.rounds)
        if form.smoothing is not None:
            yield self.smoothing, form.smoothing
        if form.grid:
            matrix, weight = form.grid.values(), self.layer.weight
            matrix = matrix if form.smoothing is None else matrix.div_(form.smoothing)
            matrix = matrix.mT if self.layer.is_transposed else matrix
            yield self.weight, matrix.reshape(*map(int, weight.shape)).to(weight.dtype).contiguous()


def stand_in(lowering: Lowering, layers: Sequence[Layer], by_blocks: bool) -> list[Controls]:
    """Leaves the layers in floats. Each product reads `Where(rounds, rounded input, input)`."""
    builder, controls = lowering.builder, []
    inputs: dict[ir.Node, Callable[[Tensor], Tensor]] = {}
    for layer in layers:
        rounds = builder.weight(torch.tensor(False), "rounds")
        smoothing = builder.weight(torch.ones(layer.depth), "smoothing")
        weight = layer.weight
        if weight.contents is not None:  # a constant would be folded into what it meets
            weight = builder.weight(weight.contents, "weight")
            layer.weight.ir.replace_all_uses_with(weight.ir)
        controls.append(Controls(layer, weight.ir, rounds.ir, smoothing.ir))
        stored = Quantized.matrix(layer.weight)
        block = stored.block_size if stored and stored.axis == 1 else None
        block = block if block and not layer.depth % block else block_of(layer.depth)
        gated = _gate(rounds, smoothing, block if by_blocks else None)
        inputs.update(dict.fromkeys(layer.products, gated))
    _replace_first_inputs(lowering, inputs)
    return controls


def _gate(rounds: Tensor, smoothing: Tensor, block: int | None) -> Callable[[Tensor], Tensor]:
    def gated(x: Tensor) -> Tensor:
        wide = x.to(torch.float32)
        if block:
            rounded = _rounded_by_blocks(wide, block)
        else:
            rounded = _rounded_as_a_whole(wide / smoothing) * smoothing
        return op.Where(rounds, rounded, wide, shape=x.shape).to(x.dtype)

    return gated


def _replace_first_inputs(
    lowering: Lowering, changes: Mapping[ir.Node, Callable[[Tensor], Tensor]]
) -> None:
    builder = lowering.builder

    def rule(node: ir.Node, request: Request) -> list[Tensor] | None:
        x, *others = request.inputs or [None]
        if node not in changes or x is None:
            return None
        return builder.record(dataclasses.replace(request, inputs=[changes[node](x), *others]))

    rewrite(lowering.graph, builder, rule)
