"""Records ONNX nodes: the one place where a translation's calls become a graph."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import onnx_ir as ir
import torch

from onnxscript_ops.graph import dtypes, recorder, shapes, size_nodes, slicing
from onnxscript_ops.graph.complex import Complex
from onnxscript_ops.graph.inference import infer
from onnxscript_ops.graph.schemas import Request, Signature, modernized, signature
from onnxscript_ops.graph.scope import Scope
from onnxscript_ops.graph.size import Dim, Read, Size, is_static
from onnxscript_ops.graph.storage import StoredTensor
from onnxscript_ops.graph.tensor import Tensor
from onnxscript_ops.origin import inherited

RANDOM_OPS = frozenset(
    """Bernoulli Dropout Multinomial RandomNormal RandomNormalLike RandomUniform
    RandomUniformLike""".split()
)
#: The domain of composites, which no finished graph holds.
COMPOSITE_DOMAIN = "onnxscript_ops"
RESHAPES = ("Reshape", "Squeeze", "Unsqueeze")
_ARITHMETIC = ("Add", "Sub", "Mul", "Div")
_SHARED_CONSTANT_BYTES = 1 << 22


class Builder:
    """A graph under construction. It knows no target, and is spelled as in the newest opset.

    With `optimize`, equal nodes are recorded once. With `assume_finite`, the user vouches that no
    tensor holds NaN or infinity, and that no attention mask hides a whole row.
    """

    def __init__(self, opset: int, *, optimize: bool = True, assume_finite: bool = False) -> None:
        self.opset, self.optimize, self.assume_finite = opset, optimize, assume_finite
        self.nodes: list[ir.Node] = []
        #: Metadata for the nodes that are recorded next.
        self.origin: dict[str, str] = {}
        self.tensors: dict[ir.Value, Tensor] = {}
        #: The request that each node was recorded from. Control flow and other domains' nodes have
        #: none.
        self.requests: dict[ir.Node, Request] = {}
        self.domains: dict[str, int] = {}
        #: What the user calls each axis of the inputs: see `labels.py`.
        self.labels: dict[Read, Dim] = {}
        self.scope = Scope()
        #: False if the user has asked for a graph without checks.
        self.writes_checks = True
        self._forwarded: dict[ir.Value, list[Tensor]] = {}
        self._constants: dict[Hashable, Tensor] = {}
        self._serial = itertools.count()

    @property
    def memo(self) -> collections.ChainMap[Hashable, Any]:
        return self.scope.memo

    @contextlib.contextmanager
    def recording(self) -> Iterator[Builder]:
        """Make this the graph that `op` and tensors record into.

        `importer.scripts.recording` does the same for onnxscript's opsets and scripts too.
        """
        token = recorder.active.set(self)
        try:
            yield self
        finally:
            recorder.active.reset(token)

    @contextlib.contextmanager
    def subgraph(self) -> Iterator[list[ir.Node]]:
        outer = self.nodes, self.scope
        self.nodes, self.scope = [], self.scope.child()
        try:
            yield self.nodes
        finally:
            self.nodes, self.scope = outer

    @contextlib.contextmanager
    def at(self, node: ir.Node) -> Iterator[None]:
        """Record into a finished graph, just before a node and with its origin."""
        saved = self.nodes, self.scope, self.origin
        # What was remembered so far may lie later in the graph.
        self.nodes, self.scope = [], Scope()
        self.origin = origin_of(node)
        try:
            yield
            assert node.graph is not None
            if self.nodes:
                node.graph.insert_before(node, self.nodes)
        finally:
            self.nodes, self.scope, self.origin = saved

    def fresh_name(self, prefix: str) -> str:
        return f"{prefix}{next(self._serial)}"

    def wrap(
        self, value: ir.Value, dtype: torch.dtype, shape: Sequence[Dim | None] | None
    ) -> Tensor:
        """The Tensor for a graph input or for a node's output."""
        dtypes.to_onnx(dtype)
        self.tensors[value] = Tensor(value, dtype, shape)
        return self.tensors[value]

    def contents(self, value: ir.Value | None) -> torch.Tensor | None:
        """What a constant or a weight holds."""
        return self.tensors[value].contents if value in self.tensors else None

    def weight(self, contents: torch.Tensor, name: str) -> Tensor:
        stored = ir.Value(name=name, const_value=StoredTensor(contents))
        tensor = self.wrap(stored, contents.dtype, contents.shape)
        tensor.weight = None if contents.is_meta else contents.detach()
        return tensor

    def constant(self, contents: torch.Tensor) -> Tensor:
        stored = StoredTensor(contents)
        # By bytes, since -0.0 == 0.0 and NaN != NaN.
        identity = stored.tobytes() if stored.nbytes <= _SHARED_CONSTANT_BYTES else id(stored)
        key = (contents.dtype, contents.shape, identity)
        if key not in self._constants:
            self._constants[key] = self.new_constant(contents)
        return self._constants[key]

    def new_constant(self, contents: torch.Tensor) -> Tensor:
        """A constant that is not shared with equal ones."""
        stored = ir.Value(const_value=StoredTensor(contents))
        tensor = self.wrap(stored, contents.dtype, contents.shape)
        tensor.value = contents.detach().cpu()
        if contents.dtype == torch.int64 and contents.ndim <= 1 and contents.numel() <= 16:
            tensor.entries = tuple(contents.reshape(-1).tolist())
        return tensor

    def coerce(self, x: Any, dtype: torch.dtype) -> Tensor:
        """A tensor, a Size, a number or a list of them, as a tensor of `dtype`."""
        if isinstance(x, Tensor):
            return x.to(dtype)
        if isinstance(x, Size):
            return size_nodes.scalar(self, x).to(dtype)
        if isinstance(x, torch.Tensor):
            return self.constant(x.to(dtype))
        if isinstance(x, list | tuple) and any(isinstance(item, Size | Tensor) for item in x):
            return size_nodes.vector(self, x, dtype)
        key = (dtype, repr(x)) if isinstance(x, int | float | list | tuple) else None
        if key is None or key not in self._constants:
            exact = torch.as_tensor(x, dtype=natural_dtype(x), device="cpu")
            self._constants[key] = self.constant(exact.to(dtype))
        return self._constants[key]

    def complex_number(self, number: complex, dtype: torch.dtype) -> Complex:
        return Complex.of(number, dtype)

    subscript = staticmethod(slicing.subscript)
    transpose = staticmethod(shapes.transpose)

    def emit(self, op_type: str, *inputs: Any, **options: Any) -> Any:
        """Record one ONNX operator.

        Options are its attributes, `outputs` for their number, `shape` for that of the first, and
        `tolerant` if the caller can bear whatever faults a runtime's kernel is known to have.
        """
        results = self.record(self.request(op_type, *inputs, **options))
        return results[0] if len(results) == 1 and "outputs" not in options else results

    def request(
        self,
        op_type: str,
        *inputs: Any,
        outputs: int | None = None,
        shape: Sequence[Dim | None] | None = None,
        tolerant: bool = False,
        **attributes: Any,
    ) -> Request:
        newest = signature(op_type)
        if newest is None:
            raise AttributeError(f"ONNX has no operator {op_type}")
        given = list(inputs)
        while given and given[-1] is None:
            given.pop()
        attributes = {name: value for name, value in attributes.items() if value is not None}
        operands = self._typed(newest, given)
        outputs = outputs or max(1, newest.min_outputs)
        return modernized(Request(op_type, operands, attributes, outputs, shape, tolerant))

    def _typed(self, known: Signature, inputs: list[Any]) -> list[Tensor | None]:
        """Give each literal the dtype of the tensors that share its type variable."""
        bound: dict[str, torch.dtype] = {}
        for index, x in enumerate(inputs):
            if isinstance(x, Tensor) and not x.weak:
                if bound.setdefault(known.input_type(index), x.dtype) != x.dtype:
                    raise TypeError(f"{known.schema.name} got mixed dtypes: {inputs}")
        typed: list[Tensor | None] = []
        for index, x in enumerate(inputs):
            if x is None or (isinstance(x, Tensor) and not x.weak):
                typed.append(x)
                continue
            variable = known.input_type(index)
            if variable not in bound:
                bound[variable] = _unbound_dtype(known, variable, inputs, typed)
            dtype = bound[variable]
            if isinstance(x, float) and not dtype.is_floating_point and not x.is_integer():
                raise TypeError(f"{known.schema.name} got {x} beside a tensor of {dtype}")
            typed.append(self.coerce(x, dtype))
        return typed

    def record(self, request: Request) -> list[Tensor]:
        """Append the node exactly as it is asked for."""
        first = next(iter(request.inputs), None)
        if request.op_type in RESHAPES and request.shape is not None and first is not None:
            if first.value is not None and all(isinstance(n, int) for n in request.shape):
                return [self.constant(first.value.reshape(request.shape))]  # type: ignore[arg-type]
        if (key := request.key()) in self.memo:
            return self.memo[key]
        values = [None if x is None else x.ir for x in request.inputs]
        if request.composite:
            kinds = request.composite.kinds(*request.inputs, **request.attributes)
            node = ir.Node(COMPOSITE_DOMAIN, request.op_type, values, num_outputs=len(kinds))
        else:
            known = signature(request.op_type)
            assert known is not None
            attributes = known.to_attributes(request.attributes)
            kinds = infer(request, known, attributes)
            if request.op_type in _ARITHMETIC and _is_statically_empty(kinds[0][1]):
                shape: Any = kinds[0][1]
                return [self.constant(torch.empty(shape, dtype=kinds[0][0]))]
            node = ir.Node("", request.op_type, values, attributes, num_outputs=request.outputs)
        results = [self.wrap(value, *kind) for value, kind in zip(node.outputs, kinds)]
        self.append(node)
        self.requests[node] = request
        if self.may_share(request):
            self.memo[key] = results
        return results

    def may_share(self, request: Request) -> bool:
        """Whether equal nodes may be merged.

        Draws may not, nor an Identity, which exists to be distinct.
        """
        return self.optimize and request.op_type not in RANDOM_OPS and request.op_type != "Identity"

    def request_of(self, node: ir.Node) -> Request | None:
        """What a node computes, from the inputs that it has now."""
        request = self.requests.get(node)
        if request is None:
            return None
        return dataclasses.replace(request, inputs=self.operands(node))

    def operands(self, node: ir.Node) -> tuple[Any, ...]:
        return tuple(None if value is None else self.tensors[value] for value in node.inputs)

    def replace(self, old: Tensor, new: Tensor) -> None:
        """Let `new` serve all users of `old`, and the sizes that are to be read from it."""
        value = old.ir
        value.replace_all_uses_with(new.ir, replace_graph_outputs=True)
        followers = [self.tensors[value], *self._forwarded.pop(value, ())]
        for tensor in followers:
            tensor.ir = new.ir
        self._forwarded.setdefault(new.ir, []).extend(followers)

    def append(self, node: ir.Node) -> None:
        node.metadata_props.update(self.origin)
        self.nodes.append(node)


def origin_of(node: ir.Node) -> dict[str, str]:
    """The metadata that nodes inherit from the one that they serve or replace."""
    return inherited(node.metadata_props)


def _is_statically_empty(shape: Sequence[Dim | None] | None) -> bool:
    return shape is not None and 0 in shape and is_static(*shape)


def natural_dtype(x: Any) -> torch.dtype:
    """The dtype that holds a literal exactly."""
    if isinstance(x, list | tuple):
        return functools.reduce(torch.promote_types, map(natural_dtype, x)) if x else torch.int64
    if isinstance(x, Tensor | torch.Tensor):
        return x.dtype
    if isinstance(x, int | Size):
        return torch.bool if isinstance(x, bool) else torch.int64
    return torch.float64 if isinstance(x, float) else torch.as_tensor(x).dtype


def _unbound_dtype(
    known: Signature, variable: str, inputs: list[Any], before: list[Tensor | None]
) -> torch.dtype:
    sharing = [x for i, x in enumerate(inputs) if x is not None and known.input_type(i) == variable]
    dtype, allowed = natural_dtype(sharing), known.allowed[variable]
    if dtype.is_floating_point or known.schema.name == "Pow":  # Pow's exponent has its own variable
        beside = inputs if known.schema.name == "Pow" else before
        tensors = [x for x in beside if isinstance(x, Tensor) and not x.weak]
        floats = [x.dtype for x in tensors if x.is_float and x.dtype in allowed]
        dtype = floats[0] if floats else dtype
    return next(iter(allowed)) if len(allowed) == 1 else dtype
