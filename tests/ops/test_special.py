"""Special functions over their whole domain, against SciPy and mpmath in higher precision."""

import math

import mpmath
import numpy as np
import pytest
import torch
from scipy import special

from onnxscript_ops import evaluate, translation_table
from tests.support import Function, check, op_types

aten = torch.ops.aten
both_precisions = pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)


def spread(low, high, dtype):
    """Points that cover every binade of an interval, and its moderate part densely."""
    info = torch.finfo(dtype)
    sizes = np.concatenate(
        [np.geomspace(info.tiny * 8, info.max / 8, 200), np.arange(0.003, 30, 0.0371)]
    )
    x = torch.tensor(np.concatenate([sizes, -sizes])).to(dtype)
    return x[(low < x) & (x < high)]


def error(actual, exact, floor=0.0):
    """The worst, in units of the dtype's epsilon, relative to |exact| or else to `floor`."""
    info, exact = torch.finfo(actual.dtype), torch.as_tensor(np.asarray(exact, dtype=float))
    scale = torch.maximum(exact.abs(), torch.as_tensor(floor, dtype=torch.float64))
    errors = (actual.double() - exact).abs() / scale.clamp(min=info.tiny) / info.eps
    return (
        torch.where(actual == exact.to(actual.dtype), 0, errors).nan_to_num(math.inf).max().item()
    )


def precisely(function):
    def on_arrays(*arrays):
        with mpmath.workdps(30):
            return [float(function(*map(mpmath.mpf, point))) for point in zip(*arrays)]

    return on_arrays


INF = math.inf
#: Operator, reference, interval, and the size below which the error counts as absolute.
UNARY = [
    ("erf", special.erf, -INF, INF, 0),
    ("erfc", precisely(mpmath.erfc), -1e9, 1e9, 0),
    ("special_erfcx", precisely(lambda x: mpmath.exp(x * x) * mpmath.erfc(x)), -30, 30, 0),
    ("special_erfcx", special.erfcx, 0, INF, 0),
    ("erfinv", special.erfinv, -1, 1, 0),
    ("special_ndtri", special.ndtri, 0, 1, 0),
    ("special_log_ndtr", special.log_ndtr, -1e15, 2, 0),
    ("lgamma", precisely(mpmath.loggamma), 0, 1e30, 0),
    ("lgamma", special.gammaln, -INF, INF, 2),
    ("digamma", special.digamma, 0, INF, 1),
    ("digamma", precisely(mpmath.digamma), -9, -1e-9, 3),
    ("i0", special.i0, -80, 80, 0),
    ("special_i1", special.i1, -80, 80, 0),
    ("special_i0e", special.i0e, -INF, INF, 0),
    ("special_i1e", special.i1e, -INF, INF, 0),
    ("special_modified_bessel_k0", special.k0, 0, INF, 0),
    ("special_modified_bessel_k1", special.k1, 0, INF, 0),
    ("special_scaled_modified_bessel_k0", special.k0e, 0, INF, 0),
    ("special_scaled_modified_bessel_k1", special.k1e, 0, INF, 0),
    ("special_bessel_j0", special.j0, -100, 100, 1),
    ("special_bessel_j1", special.j1, -100, 100, 0.5),
    ("special_bessel_y0", special.y0, 0, 100, 1),
    ("special_bessel_y1", special.y1, 0, 100, 1),
    ("special_airy_ai", precisely(mpmath.airyai), -8, 3, 0.5),
]


@both_precisions
@pytest.mark.parametrize(
    ("name", "exact", "low", "high", "floor"), UNARY, ids=[r[0] for r in UNARY]
)
def test_functions_of_one_argument(name, exact, low, high, floor, dtype):
    x = spread(low, high, dtype)
    assert error(evaluate(getattr(aten, name).default, x), exact(x.double().numpy()), floor) < 16


@both_precisions
def test_erfinv_next_to_one(dtype):
    x = 1 - torch.logspace(math.log10(torch.finfo(dtype).eps), -1, 200, dtype=dtype)
    assert error(evaluate(aten.erfinv.default, x), special.erfinv(x.double().numpy())) < 8


@both_precisions
def test_airy_tails_lose_only_what_their_argument_does(dtype):
    x = torch.linspace(-100, 20, 150, dtype=dtype)
    exact = torch.tensor(precisely(mpmath.airyai)(x.double().numpy()), dtype=torch.float64)
    floor = torch.where(x < 0, 0.3, exact) * (1 + x.abs() ** 1.5)
    assert error(evaluate(aten.special_airy_ai.default, x), exact, floor) < 4


@both_precisions
@pytest.mark.parametrize("n", [1, 2, 5, 20])
def test_polygamma(n, dtype):
    x = spread(1e-6, 1e12, dtype)
    exact = special.polygamma(n, x.double().numpy())
    assert error(evaluate(aten.polygamma.default, n, x), exact) < 8 + n


@both_precisions
def test_zeta(dtype):
    s = torch.tensor([1.0001, 1.5, 2, 7.25, 30, 300], dtype=dtype)
    q = torch.tensor([1e-3, 0.5, 1, 3.75, 9, 120, 1e5, 1e20], dtype=dtype)
    s, q = torch.cartesian_prod(s, q).unbind(1)
    exact = special.zeta(s.double().numpy(), q.double().numpy())
    assert error(evaluate(aten.special_zeta.default, s, q), exact) < 16


def test_polygamma_in_place():
    def model(x):
        y = x.clone()
        y[1:].polygamma_(2).mul_(2)
        return y

    check(model, torch.linspace(0.5, 3, 4))


def test_zeta_left_of_zero():
    s, q = torch.tensor([[2.0], [3.0], [6.0], [2.5]]), torch.tensor([-1e-9, -0.3, -2, -250.75, 4])
    check(torch.special.zeta, s.double(), q.double(), rtol=1e-13, atol=0)


@both_precisions
@pytest.mark.parametrize(
    ("name", "exact"), [("igamma", special.gammainc), ("igammac", special.gammaincc)]
)
def test_incomplete_gamma(name, exact, dtype):
    a = torch.tensor([1e-20, 1e-4, 0.3, 1, 2.5, 11.9, 12, 60, 100, 101, 900, 1e5], dtype=dtype)
    ratio = torch.tensor([1e-3, 0.2, 0.59, 0.61, 0.9, 0.995, 1, 1.005, 1.1, 1.39, 1.41, 3])
    x = torch.cat([a[:, None] * ratio, torch.tensor([0.01, 1, 1.01, 7, 50]).expand(len(a), -1)], 1)
    expected = exact(a[:, None].double().numpy(), x.double().numpy())
    # Far in a tail the result is exp(-t), and rounding t costs t units, in SciPy too.
    floor = np.maximum(-special.xlogy(expected, expected), 1e-290) if dtype == torch.float64 else 0
    assert error(evaluate(getattr(aten, name).default, a[:, None], x), expected, floor) < 64


def test_loops_serve_any_size():
    def model(a, x):
        return (
            torch.igamma(a, x),
            torch.special.zeta(a + 1, x),
            torch.special.legendre_polynomial_p(x, a),
        )

    def feed(size):
        return torch.linspace(0.5, 8, size), torch.linspace(0.1, 3, size)

    check(model, *feed(5), dynamic=True, replay=[feed(1), feed(0), feed(40)], rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("function", [torch.xlogy, torch.special.xlog1py])
def test_xlogy_broadcasts_a_dynamic_axis_of_size_one(function):
    replay = [(torch.rand(3, 2), torch.rand(6, 1, 2))]
    check(function, torch.rand(4, 5), torch.rand(4, 1, 5), dynamic=True, replay=replay)


def test_small_coefficients_survive_the_stock_optimizer():
    x = torch.linspace(-8, 8, 33)
    program = torch.onnx.export(
        Function(torch.i0), (x,), custom_translation_table=translation_table(), verbose=False
    )
    assert error(program(x)[0], special.i0(x.double().numpy())) < 16


POLYNOMIALS = [name for name in dir(torch.special) if "_polynomial_" in name]


@pytest.mark.parametrize("name", POLYNOMIALS)
def test_polynomials_of_known_and_unknown_degree(name):
    function = getattr(torch.special, name)
    x = torch.tensor([-1.5, -1, -0.3, 0, 0.4, 1, 1.25], dtype=torch.float64)
    degrees = [-1, -0.5, 1, 2.75, 12, 41]
    n = torch.tensor(degrees, dtype=torch.float64)[:, None]

    def model(x, n):
        return function(x, n), [function(x, degree) for degree in degrees]

    check(model, x, n, rtol=1e-11, atol=1e-12)


def test_a_low_degree_needs_no_loop():
    program = check(lambda x: torch.special.chebyshev_polynomial_t(x, 3), torch.linspace(-2, 2, 9))
    assert set(op_types(program)) <= {"Add", "Sub", "Mul"}


def test_a_polynomial_of_nan_is_nan():
    """PyTorch returns an uninitialised variable here."""
    x, n = torch.tensor([math.nan]), torch.tensor([3.0])
    assert evaluate(aten.special_legendre_polynomial_p.default, x, n).isnan().all()
