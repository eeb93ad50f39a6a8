"""Small models, each of which is exported rightly only if one patch of PyTorch takes effect.

A probe has the name of its patch, and raises if it fails.
"""

from __future__ import annotations

import copy
import functools
import random
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import flex_attention
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from onnxscript_ops.errors import ExportError
from onnxscript_ops.exporter.evaluation import installed_target
from onnxscript_ops.exporter.pipeline import export
from onnxscript_ops.torch_compat.private import scan

Model = Callable[..., Any]
Shapes = Sequence[Sequence[int]]
PROBES: dict[str, Callable[[], None]] = {}
_SPARSE = torch.eye(4, dtype=torch.float32).to_sparse()
_WEIGHT = torch.ones(4, requires_grad=True)


class _Function(torch.nn.Module):
    def __init__(self, function: Model) -> None:
        super().__init__()
        self.function = function

    def forward(self, *inputs: Tensor) -> Any:
        return self.function(*inputs)


def _drawn(shapes: Shapes) -> tuple[Tensor, ...]:
    source = torch.Generator().manual_seed(0)
    return tuple(torch.randn(shape, generator=source, dtype=torch.float32) for shape in shapes)


def _exported(model: torch.nn.Module, inputs: tuple[Tensor, ...], **options: Any) -> Any:
    return export(model.eval(), inputs, verbose=False, target=installed_target(), **options)


def _compare(model: Model, example: Shapes, other: Shapes) -> None:
    axes = (tuple({0: torch.export.Dim.DYNAMIC} for _ in example),)
    options = {"kwargs": {}, "dynamic_shapes": axes, "assumptions": "refuse"}
    program = _exported(_Function(model), _drawn(example), **options)
    for shapes in (example, other):
        with torch.no_grad():
            expected = model(*_drawn(shapes))
        torch.testing.assert_close(program(*_drawn(shapes))[0], expected)


def _probe(
    name: str, example: Shapes = ((5, 4),), other: Shapes = ((7, 4),)
) -> Callable[[Model], Model]:
    """Registers a model whose graph must equal it at both sizes."""

    def register(model: Model) -> Model:
        PROBES[name] = lambda: _compare(model, example, other)
        return model

    return register


def _gradient(function: Model) -> Model:
    @torch.enable_grad()
    def model(x: Tensor) -> Tensor:
        x = x.clone().requires_grad_()
        return torch.autograd.grad(function(x).square().sum(), x)[0]

    return model


@_probe("guards_recorded")
def _by_length(x: Tensor) -> Tensor:
    return x + 1 if x.shape[0] > 6 else x - 1


@_probe("no_compile_context")
def _halved(x: Tensor) -> Tensor:
    while x.norm() > 1:
        x = x / 2
    return x


@_probe("lists_made_in_python")
def _over_a_list(x: Tensor) -> Tensor:
    for value in x[:, 0].tolist():
        x = x + value
    return x


@_probe("nested_bodies_kept")
def _writes_in_a_nested_branch(x: Tensor) -> Tensor:
    y = x * 1
    if x.shape[0] > 2:
        if x.shape[0] > 6:
            y += 1
    return y


@_probe("spare_symbols")
def _pastes(x: Tensor) -> Tensor:
    a, b = (x[:2, :2] > 0).sum(0)
    y = torch.zeros_like(x)
    y[a : a + 2, b : b + 1] = (x * _WEIGHT.float())[b : b + 2, a : a + 1]
    return y


@_probe("subscripts")
def _assigns_at_a_size(x: Any) -> Tensor:
    y = x * 1
    y[:, x[0].argmax().item()] = 0
    return y[[0, x.shape[0] - 1], x.shape[0] % 4]


@_probe("sequence_kernels")
def _packed(x: Tensor) -> Tensor:
    return pad_packed_sequence(pack_padded_sequence(x, (x[0] * 0 + 2).long()))[0]


@_probe("jagged_tensors")
def _jagged(x: Tensor) -> Tensor:
    return torch.nested.nested_tensor_from_jagged(x[:3], torch.tensor([0, 1, 3])).sum(1)


@_probe("remembered_views")
def _layers(x: Tensor) -> Tensor:
    """Layers that pass through the patches which only save time, and must change no result."""
    for _ in range(2):
        heads = x.view(1, x.shape[0], 2, 2).transpose(1, 2)
        x = F.scaled_dot_product_attention(heads, heads, heads).transpose(1, 2).reshape(-1, 4)
    return x


class _Placeholder(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 0 if torch.onnx.is_in_onnx_export() else -x)
    symbolic = staticmethod(lambda g, x: g.op("Neg", x))


@_probe("layouts_at_every_size", other=[[1, 4]])
def _by_layout(x: Tensor) -> Tensor:
    return x + 1 if x[:, :2].is_contiguous() else x


@_probe("chunks_of_one_size")
def _chunked_loss(x: Tensor) -> Tensor:
    options = torch.nn.LinearCrossEntropyOptions(batch_chunk_size=2)
    return F.linear_cross_entropy(x, x[:3], (x[:, 0] > 0).long(), options=options)


@_probe("copies_of_sizes")
def _copies_a_size(x: Tensor) -> Tensor:
    size = x.shape[0]
    nodes = [getattr(each, "node", None) for each in (size, copy.deepcopy(size))]
    return x + (nodes[0] is nodes[1])


@functools.lru_cache(2)
def _doubled(size: int) -> int:
    return 2 * size


_ONE_LINERS: dict[str, Model] = {
    "composite_shapes": lambda x: torch.cov(x.t()),
    "unique_rank": lambda x: torch.unique_consecutive(x.sign(), dim=-1),
    "missing_fakes": lambda x: torch.linalg.lstsq(x + 4 * torch.eye(x.size(0), 4).float(), x)[0],
    "pieces_counted": lambda x: x.split(2)[0] * 1,
    "calls_watched": lambda x: x * torch.equal(x, x),
    "constant_arguments": lambda x: torch.linspace(0, 1, x.shape[0]),
    "exclusive_or": lambda x: x + 1 if (x.shape[0] > 6) ^ True else x,
    "conds": lambda x: torch.cond(x.sum() > -99, lambda: _by_length(x), lambda: x + 0),
    "functions_with_symbolic": _Placeholder.apply,
    "data_attribute": lambda x: x - x.data.mean(),
    "shapes_as_tensors": lambda x: x * torch._shape_as_tensor(x)[0],
    "addresses": lambda x: x + (x.data_ptr() == x.t().data_ptr()),
    "measured_results": lambda x: F.max_pool1d(x.T, 2, ceil_mode=True),
    "dynamic_composites": lambda x: torch.gradient(x)[0],
    "arithmetic_of_python": lambda x: x + (x.shape[0] / x.shape[0]) // 0.1,
    "extremes_of_python": lambda x: max((x * 0).sum(), (x * torch.nan).sum()),
    "classes_of_numbers": lambda x: x + isinstance(x.shape[0], int),
    "text_of_numbers": lambda x: torch._assert(True, f"{x.shape[0]:3d}") or x + 1,
    "hashes_of_sizes": lambda x: x + _doubled(x.shape[0]),
    "sparse_constants": lambda x: torch.sparse.mm(_SPARSE, x.T),
    "numpy_methods": lambda x: torch.from_numpy(np.tanh(x.numpy())),
    "array_conversions": lambda x: torch.from_numpy(np.asarray(x) * 2),
    "dynamic_scale_factors": lambda x: F.interpolate(x[None], scale_factor=x.shape[0] / 4)[0],
    "flex_by_formula": lambda x: flex_attention(*[x.repeat(1, 1, 1, 4)] * 3),
    "jacobian_at_once": lambda x: torch.autograd.functional.jacobian(torch.sin, x[:, 0]),
    "padded_forms": _packed,
    "sparse_from_traced": lambda x: (
        torch.sparse_coo_tensor(torch.arange(4).repeat(2, 1), x[0], (4, 4)) @ x.T
    ),
    "compiled_scans": lambda x: scan(lambda c, y: (c + y, (c * y, -y)), x[:, 0] * 1, x.T)[0],
    "function_transforms": torch.vmap(torch.sin),
    "backward_passes": _gradient(lambda x: F.linear(x, x).tanh()),
    "kernels_for_dynamic_sizes": torch.vmap(torch.func.grad(lambda x: x[1:].sum())),
    "kernels_that_differentiate": _gradient(lambda x: F.pad(x, (1, 1), "replicate")),
}
for _name, _model in _ONE_LINERS.items():
    _probe(_name)(_model)
_probe("empty_axes", [[0], [3]], [[2], [1]])(lambda x, y: y * x[:1].shape[0])
_probe("no_solving_of_guards", [[5], [5]], [[1], [3]])(lambda x, y: x + y)
_probe("sizes_read_from_their_tensors", [[5], [5]], [[1], [3]])(
    lambda x, y: y / (x + y).shape[0] + (y + x).shape[0]
)


def _probe_itself(probe: Callable[[], None]) -> None:
    PROBES[probe.__name__] = probe


@_probe_itself
def torchscript_calls() -> None:
    unit = torch.jit.CompilationUnit(
        "def f(x):\n  for i in range(x.size(0)):\n    x = x + i\n  return x\n"
    )
    _compare(lambda x: unit.f(x), [[5]], [[7]])


@_probe_itself
def in_onnx_export() -> None:
    program = _exported(_Function(lambda x: x + torch.onnx.is_in_onnx_export()), _drawn([[1]]))
    torch.testing.assert_close(program(*_drawn([[1]]))[0], _drawn([[1]])[0] + 1)


class _Assigning(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("last", torch.zeros(4, dtype=torch.float32))

    def forward(self, x: Tensor) -> Tensor:
        earlier: Tensor = self.last  # type: ignore[has-type]
        self.last = x[0]
        return earlier


@_probe_itself
def assignments_left_to_us() -> None:
    inputs = _drawn([[2, 4]])
    program = _exported(_Assigning(), inputs, state=False)
    torch.testing.assert_close(program(*inputs)[0], _Assigning()(*inputs))


class _Scaled(torch.nn.Parameter):
    scale = 3


class _Weighted(torch.nn.Module):
    """It has a weight of a class of its own, and an optimizer."""

    def __init__(self, function: Model) -> None:
        super().__init__()
        self.function, self.weight = function, _Scaled(torch.ones(4, dtype=torch.float32))
        self.optimizer = torch.optim.SGD([self.weight], lr=0.5)

    def forward(self, x: Tensor) -> Tensor:
        return self.function(self, x)


def _compare_weighted(function: Model) -> None:
    inputs = _drawn([[4]])
    program = _exported(_Weighted(function), inputs, state=False, assumptions="refuse")
    torch.testing.assert_close(program(*inputs)[0], _Weighted(function)(*inputs).detach())


@_probe_itself
def attributes_of_weights() -> None:
    _compare_weighted(lambda self, x: x * self.weight.scale)


@_probe_itself
def conversions_of_modules() -> None:
    _compare_weighted(lambda self, x: x * self.float().weight)


@_probe_itself
def classes_of_weights() -> None:
    _compare_weighted(lambda self, x: x + isinstance(self.weight, _Scaled))


@_probe_itself
def optimizers_on_fakes() -> None:
    @torch.enable_grad()
    def step(self: _Weighted, x: Tensor) -> Tensor:
        self.optimizer.zero_grad()
        (self.weight * x).sum().backward()
        self.optimizer.step()
        return self.weight * x

    _compare_weighted(step)


@_probe_itself
def modules_left_by_errors() -> None:
    class Forgiving(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.inner = torch.nn.Module()  # to call it raises

        def forward(self, x: Tensor) -> Tensor:
            try:
                return self.inner(x)
            except NotImplementedError:
                return -x

    inputs = _drawn([[2]])
    program = _exported(torch.nn.Sequential(Forgiving()), inputs)
    torch.testing.assert_close(program(*inputs)[0], -inputs[0])


@_probe_itself
def innermost_source_lines() -> None:
    (node,) = _exported(_Function(lambda x: x.sin()), _drawn([[2]])).model.graph
    (outer,) = _exported(_Function(torch.sin), _drawn([[2]])).model.graph
    if node.metadata_props["source"] == outer.metadata_props["source"]:
        raise AssertionError("a node does not name the line that made it")


@_probe_itself
def uniform_draws() -> None:
    _exported(_Function(lambda x: x + random.random()), _drawn([[2]]))


@_probe_itself
def other_threads_noticed() -> None:
    def model(x: Tensor) -> Tensor:
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(torch.sin, x).result()

    try:
        _compare(model, [[5]], [[7]])
    except ExportError as error:
        if "another thread" not in str(error):
            raise
    else:
        raise AssertionError("another thread's work is not refused")
