"""Elementary functions of complex tensors, with C99's branch cuts.

The inverse functions follow Kahan, "Branch Cuts for Complex Elementary Functions" (1987).
"""

from __future__ import annotations

from onnxscript_ops.graph import Complex, conj, op, where
from onnxscript_ops.numerics import elementary
from onnxscript_ops.numerics.elementary import atan2, complex_sqrt, product_or_zero


def times_i(z: Complex) -> Complex:
    return Complex(-z.imag, z.real)


def over_i(z: Complex) -> Complex:
    return Complex(z.imag, -z.real)


def log(z: Complex) -> Complex:
    size, scale = elementary.scaled_hypot(z.real, z.imag)
    return Complex(op.Log(size) - op.Log(scale), atan2(z.imag, z.real))


def log1p(z: Complex) -> Complex:
    x, y, plain = z.real, z.imag, log(z + 1)
    small = 0.5 * elementary.log1p(x * (2 + x) + y * y)
    return Complex(where(op.Max(abs(x), abs(y)) < 0.5, small, plain.real), plain.imag)


def expm1(z: Complex) -> Complex:
    x, y = z.real, z.imag
    half_sine = op.Sin(y * 0.5)
    real = elementary.expm1(x) * op.Cos(y) - 2 * half_sine * half_sine
    return Complex(real, product_or_zero(op.Exp(x), op.Sin(y)))


def sinh(z: Complex) -> Complex:
    x, y = z.real, z.imag
    return Complex(product_or_zero(op.Sinh(x), op.Cos(y)), product_or_zero(op.Cosh(x), op.Sin(y)))


def cosh(z: Complex) -> Complex:
    x, y = z.real, z.imag
    return Complex(op.Cosh(x) * op.Cos(y), product_or_zero(op.Sinh(x), op.Sin(y)))


def tanh(z: Complex) -> Complex:
    """tanh by the addition theorem, in which nothing overflows."""
    a, b, secant = op.Tanh(z.real), op.Tan(z.imag), op.Reciprocal(op.Cosh(z.real))
    return Complex(a * (1 + b * b), b * secant * secant) / (1 + (a * b) * (a * b))


def sin(z: Complex) -> Complex:
    return over_i(sinh(times_i(z)))


def cos(z: Complex) -> Complex:
    return cosh(times_i(z))


def tan(z: Complex) -> Complex:
    return over_i(tanh(times_i(z)))


def asin(z: Complex) -> Complex:
    below, above = complex_sqrt(-z + 1), complex_sqrt(z + 1)
    return Complex(atan2(z.real, (below * above).real), op.Asinh((conj(below) * above).imag))


def acos(z: Complex) -> Complex:
    below, above = complex_sqrt(-z + 1), complex_sqrt(z + 1)
    return Complex(2 * atan2(below.real, above.real), op.Asinh((conj(above) * below).imag))


def acosh(z: Complex) -> Complex:
    below, above = complex_sqrt(z - 1), complex_sqrt(z + 1)
    return Complex(op.Asinh((conj(below) * above).real), 2 * atan2(below.imag, above.real))


def atanh(z: Complex) -> Complex:
    return (log1p(z) - log1p(-z)) * 0.5


def asinh(z: Complex) -> Complex:
    return over_i(asin(times_i(z)))


def atan(z: Complex) -> Complex:
    return over_i(atanh(times_i(z)))
