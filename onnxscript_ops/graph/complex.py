"""Complex tensors, held as their two real parts and packed only at the graph's edges."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from onnxscript_ops.graph.parts import Numeric, Parts
from onnxscript_ops.graph.recorder import recorder
from onnxscript_ops.graph.shapes import broadcast, flatten, reshape
from onnxscript_ops.graph.size import Dim
from onnxscript_ops.graph.tensor import Tensor


class Complex(Parts):
    """Two real tensors of one dtype and shape, with the arithmetic of complex numbers."""

    def __init__(self, real: Tensor, imag: Tensor) -> None:
        if real.shape != imag.shape:
            real, imag = broadcast(real, imag)
        super().__init__(real, imag)

    @staticmethod
    def of(x: Any, dtype: torch.dtype) -> Complex:
        """A number or tensor, real or complex, as a complex one with parts as wide as `dtype`."""
        dtype, builder = dtype.to_real(), recorder()
        if isinstance(x, Complex | complex):
            return Complex(builder.coerce(x.real, dtype), builder.coerce(x.imag, dtype))
        return Complex(builder.coerce(x, dtype), builder.coerce(0, dtype))

    @staticmethod
    def unpack(pairs: Tensor) -> Complex:
        flat, shape = flatten(pairs), pairs.shape[:-1]
        # Strided slices of a vector take a fraction of the time of a Gather along the last axis.
        real, imag = (reshape(_every_other(flat, start), shape) for start in (0, 1))
        recorder().memo["pairs", real.ir, imag.ir] = pairs
        return Complex(real, imag)

    def pack(self) -> Tensor:
        """The real tensor with a last axis of 2."""
        pairs = recorder().memo.get(("pairs", self.real.ir, self.imag.ir))
        if pairs is not None:
            return pairs
        return recorder().emit("Concat", self.real[..., None], self.imag[..., None], axis=self.ndim)

    def refine(self, sizes: Sequence[Dim | None]) -> None:
        self.real.refine(sizes)
        self.imag.refine(sizes)

    @property
    def dtype(self) -> torch.dtype:
        return self.real.dtype.to_complex()

    @property
    def shape(self) -> tuple[Dim, ...]:
        return self.real.shape

    @property
    def ndim(self) -> int:
        return self.real.ndim

    @property
    def numel(self) -> Dim:
        return self.real.numel

    @property
    def mT(self) -> Complex:
        return Complex(self.real.mT, self.imag.mT)

    def to(self, dtype: torch.dtype) -> Complex:
        """This tensor with parts of another width.

        `convert` also changes between real and complex.
        """
        return Complex.of(self, dtype)

    def __repr__(self) -> str:
        return f"complex {self.real!r}"

    def __getitem__(self, key: Any) -> Complex:
        return Complex(self.real[key], self.imag[key])

    __iter__ = None

    def __neg__(self) -> Complex:
        return Complex(-self.real, -self.imag)

    def __add__(self, other: Any) -> Complex:
        if isinstance(other, Complex | complex):
            return Complex(self.real + other.real, self.imag + other.imag)
        return Complex(self.real + other, self.imag)

    def __sub__(self, other: Any) -> Complex:
        if isinstance(other, Complex | complex):
            return Complex(self.real - other.real, self.imag - other.imag)
        return Complex(self.real - other, self.imag)

    def __rsub__(self, other: Any) -> Complex:
        return Complex.of(other, self.dtype) - self

    def __mul__(self, other: Any) -> Complex:
        return bilinear(lambda a, b: a * b, self, other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __matmul__(self, other: Any) -> Complex:
        return bilinear(Tensor.__matmul__, self, other)

    def __rmatmul__(self, other: Tensor) -> Complex:
        return bilinear(Tensor.__matmul__, other, self)

    def __truediv__(self, other: Any) -> Complex:
        if not isinstance(other, Complex | complex):
            return Complex(self.real / other, self.imag / other)
        divisor, emit = Complex.of(other, self.dtype), recorder().emit
        # Scaling keeps |divisor|² in range. With a unit of 1, division by 0 gives infinite parts.
        scale = emit("Max", abs(divisor.real), abs(divisor.imag))
        unit = Complex(emit("Where", scale == 0, 1, divisor.real / scale), divisor.imag / scale)
        unit.imag = emit("Where", scale == 0, 0, unit.imag)
        return self * conj(unit) / abs_squared(unit) / scale

    def __rtruediv__(self, other: Any) -> Complex:
        return Complex.of(other, self.dtype) / self


def _every_other(vector: Tensor, start: int) -> Tensor:
    end = torch.iinfo(torch.int64).max
    return recorder().emit("Slice", vector, [start], [end], [0], [2], shape=[vector.shape[0] // 2])


def conj(x: Numeric) -> Numeric:
    return Complex(x.real, -x.imag) if isinstance(x, Complex) else x


def real_part(x: Numeric) -> Tensor:
    return x.real if isinstance(x, Complex) else x


def abs_squared(x: Numeric) -> Tensor:
    return x.real * x.real + x.imag * x.imag if isinstance(x, Complex) else x * x


def convert(x: Any, dtype: torch.dtype) -> Numeric:
    """A number or tensor as a tensor of `dtype`, by PyTorch's rules for complex values."""
    if dtype.is_complex:
        return Complex.of(x, dtype)
    if not isinstance(x, Complex | complex):
        return recorder().coerce(x, dtype)
    if dtype == torch.bool:
        return convert(x.real, dtype) | convert(x.imag, dtype)
    return convert(x.real, dtype)


def bilinear(product: Callable[[Any, Any], Tensor], a: Any, b: Any) -> Numeric:
    """A product that is linear in each side, such as MatMul or Conv, on real or complex sides."""
    if not isinstance(b, Complex | complex):
        if not isinstance(a, Complex):
            return product(a, b)
        return Complex(product(a.real, b), product(a.imag, b))
    if not isinstance(a, Complex):
        return Complex(product(a, b.real), product(a, b.imag))
    return Complex(
        product(a.real, b.real) - product(a.imag, b.imag),
        product(a.real, b.imag) + product(a.imag, b.real),
    )
