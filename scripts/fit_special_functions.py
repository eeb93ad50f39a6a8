"""Write the polynomials of onnxscript_ops/numerics/special/coefficients.txt, using mpmath.

    python scripts/fit_special_functions.py

Each function below is smooth on its interval. It is interpolated at Chebyshev points, and the
series is cut where its terms no longer show in float32, and in float64. The modules beside the
table say how a special function is put together from these pieces.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from pathlib import Path

import mpmath as mp
from mpmath import mpf

TABLE = Path(__file__).parents[1] / "onnxscript_ops/numerics/special/coefficients.txt"
TOLERANCES = {"float32": 2.0**-26, "float64": 2.0**-55}
POINTS = 56
mp.mp.dps = 50


def scaled_erfc(u: mpf) -> mpf:
    x = 4 / u - 4
    return (x + 0.5) * mp.exp(x * x) * mp.erfc(x)


def erfinv_over_x(w: mpf) -> mpf:
    """erfinv(x) / x, where w = -log(1 - x²). It is solved for in erfc, as x may round to 1."""
    x = mp.sqrt(-mp.expm1(-w))
    log_complement = -w - mp.log1p(x)
    return mp.findroot(lambda y: mp.log(mp.erfc(y)) - log_complement, mp.sqrt(w)) / x


def lgamma_without_zeros(log_x: mpf) -> mpf:
    x = mp.exp(log_x)
    return mp.loggamma(x) / ((x - 1) * (x - 2))


def hankel(order: int, u: mpf) -> mp.mpc:
    """P + i x Q at x = u^(-1/2), where J + i Y = (P + i Q) exp(i phase) / √x."""
    x = 1 / mp.sqrt(u)
    slow = mp.hankel1(order, x) * mp.sqrt(x) * mp.expj(-(x - (2 * order + 1) * mp.pi / 4))
    return mp.mpc(slow.real, slow.imag * x)


def y_regular_part(order: int, z: mpf) -> mpf:
    x = mp.sqrt(z)
    singular = 2 / mp.pi * (mp.log(x) * mp.besselj(order, x) - order / x)
    return (mp.bessely(order, x) - singular) / x**order


def k_regular_part(order: int, z: mpf) -> mpf:
    x = mp.sqrt(z)
    return (mp.besselk(order, x) + (-1) ** order * mp.log(x / 2) * mp.besseli(order, x)) * x**order


def airy_decaying(u: mpf) -> mpf:
    """Ai(x) x^(1/4) exp(ζ) at ζ = 2/3 x^(3/2) = 1 / u."""
    x = (1.5 / u) ** (mpf(2) / 3)
    return mp.airyai(x) * x**0.25 * mp.exp(1 / u)


def airy_waves(u: mpf) -> mp.mpc:
    """P + i ζ Q at ζ = u^(-1/2), where (Bi + i Ai)(-x) = (P + i Q) exp(i (ζ + π/4)) / x^(1/4)."""
    zeta = 1 / mp.sqrt(u)
    x = (1.5 * zeta) ** (mpf(2) / 3)
    slow = mp.mpc(mp.airybi(-x), mp.airyai(-x)) * x**0.25 * mp.expj(-(zeta + mp.pi / 4))
    return mp.mpc(slow.real, slow.imag * zeta)


Piece = tuple[str, float, float, Callable[[mpf], mpf]]


def pieces() -> Iterator[Piece]:
    yield "erf", 0, 1, lambda z: mp.erf(mp.sqrt(z)) / mp.sqrt(z)
    yield "erfcx", 0, 1, scaled_erfc
    yield "erfinv_centre", 0, 5, erfinv_over_x
    yield "erfinv_flank", 2.125, 4, lambda root: erfinv_over_x(root * root)
    yield "erfinv_tail", 2.75, 6.75, lambda v: erfinv_over_x(mp.exp(v)) / mp.exp(v / 2)
    yield "lgamma", 0, 2.5, lgamma_without_zeros
    yield "stirling", 0, 1 / 128, lambda u: stirling_remainder(1 / mp.sqrt(u)) / mp.sqrt(u)
    yield "digamma", 0, 0.375, lambda u: (mp.digamma(1 / u) + mp.log(u)) / u
    yield "j0", 0, 25, lambda z: (mp.besselj(0, mp.sqrt(z)) - 1) / z
    yield "j1", 0, 25, lambda z: mp.besselj(1, mp.sqrt(z)) / mp.sqrt(z)
    for order in (0, 1):
        yield from bessel_pieces(order)
    yield "airy_left", -4, -1, mp.airyai
    yield "airy_right", -1, 2, mp.airyai
    yield "airy_decaying", 0, 0.53125, airy_decaying
    yield "airy_p", 0, 9 / 256, lambda u: airy_waves(u).real
    yield "airy_q", 0, 9 / 256, lambda u: airy_waves(u).imag


def stirling_remainder(x: mpf) -> mpf:
    return mp.loggamma(x) - (x - 0.5) * mp.log(x) + x - mp.log(2 * mp.pi) / 2


def bessel_pieces(n: int) -> Iterator[Piece]:
    yield f"y{n}", 0, 25, lambda z: y_regular_part(n, z)
    yield f"p{n}", 0, 0.04, lambda u: hankel(n, u).real
    yield f"q{n}", 0, 0.04, lambda u: hankel(n, u).imag
    yield f"i{n}_far", 0, 0.125, lambda u: mp.besseli(n, 1 / u) * mp.exp(-1 / u) / mp.sqrt(u)
    yield f"k{n}", 0, 4, lambda z: k_regular_part(n, z)
    yield f"k{n}_far", 0, 0.5, lambda u: mp.besselk(n, 1 / u) * mp.exp(1 / u) / mp.sqrt(u)


def chebyshev_series(function: Callable[[mpf], mpf], low: float, high: float) -> list[mpf]:
    angles = [mp.pi * (k + 0.5) / POINTS for k in range(POINTS)]
    values = [function(low + (mpf(high) - low) * (1 + mp.cos(a)) / 2) for a in angles]
    series = [mp.fdot(values, [mp.cos(n * a) for a in angles]) * 2 / POINTS for n in range(POINTS)]
    return [series[0] / 2, *series[1:]]


def in_powers(series: list[mpf]) -> list[mpf]:
    """The same polynomial, by T(n + 1) = 2 t T(n) - T(n - 1)."""
    total = [mpf(0)] * len(series)
    before, now = [0, 1], [1]  # T(-1) = T(1)
    for coefficient in series:
        for power, count in enumerate(now):
            total[power] += coefficient * count
        doubled = [0, *(2 * count for count in now)]
        before, now = now, [a - b for a, b in zip(doubled, [*before, 0, 0])]
    return total


def shortened(terms: list[mpf], sizes: list[mpf], tolerance: float) -> list[mpf]:
    length = max((n + 1 for n, size in enumerate(sizes) if size > tolerance), default=0)
    if length > len(terms) - 4:
        raise ArithmeticError("the series has not converged: narrow the interval")
    return terms[: max(2, length)]


def temme_series(count: int, length: int = 48) -> Iterator[list[mpf]]:
    """The Taylor series of c_k(η) in Temme's expansion of igamma (DLMF 8.12.8 to 8.12.12)."""
    mu = [mpf(0), mpf(1)]  # η² / 2 = μ - log(1 + μ), so μ μ' = η (1 + μ)
    for n in range(2, length + 2):
        cross = sum((n + 1 - i) * mu[i] * mu[n + 1 - i] for i in range(2, n))
        mu.append((mu[n - 1] - cross) / (n + 1))
    inverse = [mpf(1)]  # of μ / η
    for n in range(1, length + 1):
        inverse.append(-sum(mu[i + 1] * inverse[n - i] for i in range(1, n + 1)))
    first = row = inverse[1:]
    for _ in range(count):
        yield row
        row = [(n + 2) * row[n + 2] - row[1] * first[n] for n in range(len(row) - 2)]


def rows() -> Iterator[tuple[str, str, float, float, list[mpf]]]:
    for name, low, high, function in pieces():
        series = chebyshev_series(function, low, high)
        sizes = [abs(term) / max(map(abs, series)) for term in series]
        for dtype, tolerance in TOLERANCES.items():
            yield name, dtype, low, high, in_powers(shortened(series, sizes, tolerance))
    for k, series in enumerate(temme_series(7)):  # for a > 100 and |η| < 1/2
        sizes = [abs(term) / 2**n / 100**k for n, term in enumerate(series)]
        yield f"temme{k}", "float64", -1, 1, shortened(series, sizes, TOLERANCES["float64"])


def main() -> None:
    lines = [
        "# Written by scripts/fit_special_functions.py.",
        "# name | dtype | interval, mapped to [-1, 1] | coefficients, the constant term first",
    ]
    for name, dtype, low, high, coefficients in rows():
        numbers = " ".join(repr(float(c)) for c in coefficients)
        lines.append(f"{name} | {dtype} | {low} {high} | {numbers}")
    TABLE.write_text("\n".join(lines) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
