"""A value of the graph that knows its dtype and shape, and has Python's operators."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import onnx_ir as ir
import torch

from onnxscript_ops.errors import Refusal
from onnxscript_ops.graph import dtypes
from onnxscript_ops.graph.recorder import recorder
from onnxscript_ops.graph.size import Dim, Read, Size, is_static, of
from onnxscript_ops.graph.storage import LARGEST_NEW_CONSTANT


def _operator(op_type: str, *, on_bool: str = "", swap: bool = False) -> Callable[..., Any]:
    def method(self: Tensor, other: Any) -> Any:
        if not isinstance(other, Tensor | Size | int | float):
            return _with_complex(self, other, op_type, swap)
        name = on_bool if on_bool and self.dtype == torch.bool else op_type
        result = recorder().emit(name, *((other, self) if swap else (self, other)))
        return result.weakened() if self.weak and getattr(other, "weak", True) else result

    return method


def _with_complex(x: Tensor, other: Any, op_type: str, swap: bool) -> Any:
    if not isinstance(other, complex):
        return NotImplemented
    method = {"Add": "add", "Sub": "sub", "Mul": "mul", "Div": "truediv"}[op_type]
    number = recorder().complex_number(other, x.dtype)
    return getattr(number, f"__{'' if swap else 'r'}{method}__")(x)


class Tensor:
    """An ONNX value. Its operators are ONNX's: both sides have one dtype; integer `/` truncates.

    Python numbers and Sizes take the dtype of the tensor beside them.
    """

    def __init__(
        self, node_value: ir.Value, dtype: torch.dtype, shape: Sequence[Dim | None] | None
    ) -> None:
        self.ir = node_value
        self.dtype = dtype
        #: The contents, where they are known at export time and are not a weight.
        self.value: torch.Tensor | None = None
        #: The contents of a parameter or buffer. The user may replace them after the export, so
        #: they may decide how fast a graph is, and never whether it is right.
        self.weight: torch.Tensor | None = None
        #: The elements of a small integer tensor that was made from sizes.
        self.entries: tuple[Dim, ...] | None = None
        #: Whether it stands for a Python number, and so adapts to a neighbour's dtype.
        self.weak = False
        self._shape: tuple[Dim, ...] | None = None
        if shape is not None:
            self.shape = shape

    @property
    def shape(self) -> tuple[Dim, ...]:
        if self._shape is None:
            raise Refusal("", "the rank of an intermediate result is unknown", "pass shape= for it")
        return self._shape

    @shape.setter
    def shape(self, sizes: Sequence[Dim | None]) -> None:
        self._shape = tuple(
            of(Read(recorder().fresh_name("d"), self, axis)) if size is None else size
            for axis, size in enumerate(sizes)
        )

    def refine(self, sizes: Sequence[Dim | None]) -> None:
        """Replace dynamic sizes by better formulas for them. None leaves a size as it is."""
        present = self._shape if self._shape is not None else [None] * len(sizes)
        pairs = list(zip(present, sizes))
        if len(present) != len(sizes) or any(is_static(a, b) and a != b for a, b in pairs):
            raise ValueError(f"a tensor of shape {list(present)} was to have shape {list(sizes)}")
        self.shape = [have if want is None or is_static(have) else want for have, want in pairs]

    @property
    def has_shape(self) -> bool:
        return self._shape is not None

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def numel(self) -> Dim:
        return math.prod(self.shape)  # type: ignore[arg-type]

    @property
    def is_float(self) -> bool:
        return self.dtype.is_floating_point

    @property
    def literal(self) -> Any:
        """The Python number that a constant of rank 0 holds; otherwise None."""
        return self.value.item() if self.value is not None and self.value.ndim == 0 else None

    @property
    def contents(self) -> torch.Tensor | None:
        """`value` or `weight`, whichever it has."""
        return self.value if self.weight is None else self.weight

    def made_by(self, op_type: str) -> tuple[Tensor, ...] | None:
        """The inputs of the node that computes this, if it is an `op_type` and may be bypassed."""
        node = self.ir.producer()
        if node is None or node.op_type != op_type or not recorder().optimize:
            return None
        return recorder().operands(node) if node in recorder().requests else None

    def attribute(self, name: str) -> Any:
        """An attribute of the node that computes this."""
        node = self.ir.producer()
        request = None if node is None else recorder().requests.get(node)
        return None if request is None else request.attributes.get(name)

    def annotate(self) -> None:
        """Write the dtype and shape on the ONNX value."""
        self.ir.type = ir.TensorType(dtypes.to_onnx(self.dtype))
        if self._shape is not None:
            self.ir.shape = ir.Shape([n if isinstance(n, int) else str(n) for n in self._shape])

    def weakened(self) -> Tensor:
        twin = copy.copy(self)
        twin.weak = True
        return twin

    def to(self, dtype: torch.dtype) -> Tensor:
        if dtype == self.dtype:
            return recorder().tensors[self.ir] if self.weak else self
        if self.value is not None and self.value.numel() <= LARGEST_NEW_CONSTANT:
            return recorder().constant(self.value.to(dtype))
        if (cast := self.made_by("Cast")) and dtypes.holds(self.dtype, cast[0].dtype):
            source = cast[0]
            # An integer wraps where the same number as a float does not.
            if source.is_float == self.is_float or dtypes.holds(dtype, source.dtype):
                return source.to(dtype)
        return recorder().emit("Cast", self, to=dtypes.to_onnx(dtype))

    @property
    def mT(self) -> Tensor:
        return recorder().transpose(self, -1, -2)

    def __getitem__(self, key: Any) -> Tensor:
        return recorder().subscript(self, key)

    def __repr__(self) -> str:
        return f"{dtypes.name(self.dtype)}{list(self.shape) if self.has_shape else '[...]'}"

    def __bool__(self) -> bool:
        if self.value is not None:
            return bool(self.value)
        raise Refusal("", "Python branches on a value that is known only when the graph runs")

    __iter__ = None
    __hash__ = object.__hash__

    __add__ = _operator("Add")
    __radd__ = _operator("Add")
    __sub__ = _operator("Sub")
    __rsub__ = _operator("Sub", swap=True)
    __mul__ = _operator("Mul")
    __rmul__ = _operator("Mul")
    __truediv__ = _operator("Div")
    __rtruediv__ = _operator("Div", swap=True)
    __pow__ = _operator("Pow")
    __rpow__ = _operator("Pow", swap=True)
    __mod__ = _operator("Mod")
    __and__ = __rand__ = _operator("BitwiseAnd", on_bool="And")
    __or__ = __ror__ = _operator("BitwiseOr", on_bool="Or")
    __xor__ = __rxor__ = _operator("BitwiseXor", on_bool="Xor")
    __lt__ = _operator("Less")
    __le__ = _operator("LessOrEqual")
    __gt__ = _operator("Greater")
    __ge__ = _operator("GreaterOrEqual")
    __eq__ = _operator("Equal")  # type: ignore[assignment]

    def __ne__(self, other: Any) -> Any:  # type: ignore[override]
        return ~(self == other)

    def __matmul__(self, other: Any) -> Any:
        if not isinstance(other, Tensor):
            return NotImplemented
        return recorder().emit("MatMul", self, other)

    def __floordiv__(self, other: Any) -> Tensor:
        """Integer division that rounds down, as Python's does."""
        return (self - self % other) / other

    def _unary(self, op_type: str) -> Tensor:
        result = recorder().emit(op_type, self)
        return result.weakened() if self.weak else result

    def __neg__(self) -> Tensor:
        return self._unary("Neg")

    def __abs__(self) -> Tensor:
        return self._unary("Abs")

    def __invert__(self) -> Tensor:
        if negated := self.made_by("Not"):
            return negated[0]
        return self._unary("Not" if self.dtype == torch.bool else "BitwiseNot")


#: A Python number, or one that is computed from sizes or data when the graph runs.
Scalar: TypeAlias = Any
