"""Making complex tensors, taking them apart, and their elementary functions."""

from __future__ import annotations

import math

from onnxscript_ops.graph import Complex, Numeric, Tensor, conj, full_like, isnan, op, where
from onnxscript_ops.numerics import complex_functions, integers
from onnxscript_ops.numerics.elementary import atan2, complex_abs, complex_exp, complex_sqrt
from onnxscript_ops.ops.arithmetic import literal, times
from onnxscript_ops.ops.powers import FLOAT_POWERS, POWERS
from onnxscript_ops.registry import NATIVE, ONLY, WIDE, AsIs, aten, implements


@implements(aten.complex.default, complex=NATIVE)
def from_parts(real: AsIs, imag: AsIs) -> Complex:
    return Complex(real, imag)


@implements(aten.polar.default, complex=NATIVE)
def polar(size: AsIs, angle: AsIs) -> Complex:
    return Complex(size * op.Cos(angle), size * op.Sin(angle))


@implements(aten.view_as_complex.default, complex=NATIVE)
def view_as_complex(pairs: AsIs) -> Complex:
    return Complex.unpack(pairs)


@implements(aten.view_as_real.default, complex=NATIVE)
def view_as_real(z: AsIs) -> Tensor:
    return z.pack()


@implements(aten.real.default, complex=NATIVE)
def real(x: AsIs) -> Tensor:
    return x.real if isinstance(x, Complex) else x


@implements(aten.imag.default, complex=NATIVE)
def imag(z: AsIs) -> Tensor:
    return z.imag


# PyTorch conjugates and negates lazily, with a flag. Here a tensor always holds what it means.
@implements(
    aten.conj.default,
    aten._conj.default,
    aten.conj_physical.default,
    aten._conj_physical.default,
    complex=NATIVE,
)
def conjugate(x: AsIs) -> Numeric:
    return conj(x)


@implements(aten._neg_view.default, complex=NATIVE)
def neg_view(x: AsIs) -> Numeric:
    return -x


@implements(aten.resolve_conj.default, aten.resolve_neg.default, complex=NATIVE)
def resolve(x: AsIs) -> Numeric:
    return x


@implements(aten.angle.default, compute=WIDE, complex=NATIVE)
def angle(x: Numeric) -> Tensor:
    if isinstance(x, Complex):
        return atan2(x.imag, x.real)
    return where(isnan(x), math.nan, (x < 0).to(x.dtype) * math.pi)


implements(aten.abs.default, aten.absolute.default, compute=WIDE, complex=ONLY)(complex_abs)
implements(aten.sqrt.default, compute=WIDE, complex=ONLY)(complex_sqrt)
implements(aten.exp.default, compute=WIDE, complex=ONLY)(complex_exp)
for _name in "log log1p expm1 sin cos tan sinh cosh tanh asin acos atan asinh acosh atanh".split():
    _function = getattr(complex_functions, _name)
    implements(getattr(aten, _name).default, compute=WIDE, complex=ONLY)(_function)


@implements(aten.sgn.default, compute=WIDE, complex=ONLY)
def sgn(z: Complex) -> Complex:
    size = complex_abs(z)
    return z / where(size == 0, 1.0, size)


@implements(aten.reciprocal.default, compute=WIDE, complex=ONLY)
def reciprocal(z: Complex) -> Complex:
    return 1 / z


@implements(aten.rsqrt.default, compute=WIDE, complex=ONLY)
def rsqrt(z: Complex) -> Complex:
    return 1 / complex_sqrt(z)


@implements(aten.square.default, compute=WIDE, complex=ONLY)
def square(z: Complex) -> Complex:
    return z * z


@implements(*POWERS, *FLOAT_POWERS, compute=WIDE, complex=ONLY)
def power(base: Complex, exponent: Complex) -> Complex:
    known = literal(exponent)
    if known == 0:
        return full_like(base, 1)
    if known in (0.5, -0.5):
        return complex_sqrt(base) if known > 0 else rsqrt(base)
    if known in (-2, -1, 1, 2, 3, 4):
        product = integers.repeated_product(base, int(abs(known)))
        return product if known > 0 else 1 / product
    return complex_exp(times(complex_functions.log(base), exponent))


@implements(aten.exp2.default, compute=WIDE, complex=ONLY)
def exp2(z: Complex) -> Complex:
    return polar(2.0**z.real, z.imag * math.log(2))


@implements(aten.ldexp.Tensor, compute=WIDE, complex=ONLY)
def ldexp(z: Complex, exponent: Complex) -> Complex:
    return z * exp2(exponent)


@implements(aten.log2.default, compute=WIDE, complex=ONLY)
def log2(z: Complex) -> Complex:
    return complex_functions.log(z) / math.log(2)


@implements(aten.log10.default, compute=WIDE, complex=ONLY)
def log10(z: Complex) -> Complex:
    return complex_functions.log(z) / math.log(10)


@implements(aten.logaddexp.default, compute=WIDE, complex=ONLY)
def logaddexp(a: Complex, b: Complex) -> Complex:
    larger, smaller = where(a.real < b.real, b, a), where(a.real < b.real, a, b)
    gap = smaller - larger
    gap = Complex(where(a.real == b.real, 0.0, gap.real), gap.imag)  # equal infinities
    return larger + complex_functions.log1p(complex_exp(gap))


@implements(aten.sigmoid.default, compute=WIDE, complex=ONLY)
def sigmoid(z: Complex) -> Complex:
    left = z.real < 0
    small = complex_exp(where(left, z, -z))  # at most 1, so that nothing overflows
    return where(left, small, 1.0) / (small + 1)


@implements(aten.silu.default, compute=WIDE, complex=ONLY)
def silu(z: Complex) -> Complex:
    return z * sigmoid(z)


@implements(aten.sinc.default, compute=WIDE, complex=ONLY)
def sinc(z: Complex) -> Complex:
    turned = z * math.pi
    return where((z.real == 0) & (z.imag == 0), 1.0, complex_functions.sin(turned) / turned)
