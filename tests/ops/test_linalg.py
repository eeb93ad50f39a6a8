"""Linear algebra on hard matrices, held against float64 and against its defining equations.

Most graphs are exported once with every axis dynamic, and then serve all sizes.
"""

import functools

import onnx_ir as ir
import pytest
import torch
from torch import linalg

from onnxscript_ops import runtimes
from tests import support
from tests.support import DYNAMIC, check, export, op_types

DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.complex128], ids=str)
SHAPES = [(3, 7, 7), (2, 9, 4), (2, 3, 8), (1, 1, 1), (2, 1, 5), (0, 3, 3), (2, 0, 0), (2, 3, 0)]
SQUARES = [shape for shape in SHAPES if shape[1] == shape[2]]


def exported(function, *args, dynamic=True, **options):
    """The function as ONNX Runtime computes it."""
    model = export(function, *args, dynamic=dynamic, **options).model
    session = runtimes.resolve().load(ir.to_proto(model))
    is_complex = [x.is_complex() for x in support.pytree.tree_leaves(function(*args))]

    def run(*args):
        feeds = zip(model.graph.inputs, support.as_onnx(args), strict=True)
        results = session.run({value.name: x.contiguous() for value, x in feeds})
        return [torch.view_as_complex(x) if c else x for x, c in zip(results, is_complex)]

    return run


@functools.cache
def for_any_size(function, dtype, square=True):
    return exported(function, definite(2, 5, dtype) if square else randn(2, 5, 6, dtype=dtype))


def randn(*shape, dtype):
    return torch.randn(shape, dtype=dtype)


def definite(batch, n, dtype):
    a = randn(batch, n, n, dtype=dtype)
    return a @ a.mH + torch.eye(n)


def exact(a):
    return a.to(torch.promote_types(a.dtype, torch.float64))


def with_spectrum(values, m, n, dtype, hermitian=False):
    wide = torch.promote_types(dtype, torch.float64)
    u, v = (linalg.qr(randn(3, size, len(values), dtype=wide)).Q for size in (m, n))
    return (u * values @ (u if hermitian else v).mH).to(dtype)


def hard_matrices(m, n, dtype, hermitian=False):
    """Ill-conditioned, of low rank, with one repeated value, constant, zero, huge and minute."""
    k = min(m, n)
    spectra = [torch.logspace(0, -12, k), torch.ones(max(k // 3, 1)), torch.ones(k)]
    found = [with_spectrum(values, m, n, dtype, hermitian) for values in spectra]
    plain = torch.stack([torch.ones(m, n), torch.zeros(m, n), torch.eye(m, n)]).to(dtype)
    return torch.cat([*found, plain, found[0] * 1e30, found[2] * 1e-25])


def assert_near(actual, expected, roundings=30):
    """Within so many roundings of each expected matrix's, or vector's, largest element."""
    assert actual.shape == expected.shape
    if actual.numel():
        error = (exact(actual) - expected).abs().flatten(1).amax(1)
        allowed = roundings * torch.finfo(actual.dtype).eps * expected.abs().flatten(1).amax(1)
        assert (error <= allowed).all(), error / allowed


def assert_orthonormal(columns, roundings=30):
    gram = columns.mH @ columns
    assert_near(gram, torch.eye(gram.shape[-1]).expand_as(gram), roundings)


def factorizations(a):
    return linalg.lu_factor_ex(a), linalg.lu(a), linalg.qr(a), linalg.qr(a, "complete")


def of_squares(a):
    return linalg.inv_ex(a), linalg.det(a), linalg.slogdet(a), linalg.matrix_exp(a)


def of_definite(a):
    lower = linalg.cholesky(a)
    return lower, torch.cholesky_inverse(lower), torch.cholesky_solve(a, lower.mH, upper=True)


@DTYPES
@pytest.mark.parametrize("function", [factorizations, of_squares, of_definite])
def test_one_graph_serves_every_size(function, dtype):
    ours = for_any_size(function, dtype, function is not factorizations)
    for shape in SHAPES if function is factorizations else SQUARES:
        a = definite(*shape[:2], dtype) if function is of_definite else randn(*shape, dtype=dtype)
        tolerance = 1000 * torch.finfo(dtype).eps
        expected = support.pytree.tree_leaves(function(a))
        torch.testing.assert_close(ours(a), expected, rtol=tolerance, atol=tolerance)


def assert_svd(ours, a):
    u, s, vh = ours(a)
    k = s.shape[-1]
    assert_near(s, linalg.svdvals(exact(a)))
    assert_near(u[..., :k] * s[..., None, :] @ vh[..., :k, :], exact(a))
    assert_orthonormal(u)
    assert_orthonormal(vh.mH)


@DTYPES
def test_svd_of_hard_matrices(dtype):
    ours = for_any_size(linalg.svd, dtype, False)
    for m, n in [(2, 2), (3, 3), (12, 12), (13, 5), (4, 9)]:
        assert_svd(ours, hard_matrices(m, n, dtype))
    for shape in SHAPES:
        assert_svd(ours, randn(*shape, dtype=dtype))


@pytest.mark.parametrize("shape", [(2, 2), (3, 3), (4, 3)])
def test_svd_of_small_matrices_in_a_dynamic_batch(shape):
    a = torch.cat([hard_matrices(*shape, torch.float32), torch.randn(2000, *shape)])
    assert_svd(exported(linalg.svd, a[:5], dynamic=[{0: DYNAMIC}]), a)


@DTYPES
def test_eigh_of_hard_matrices(dtype):
    ours = for_any_size(linalg.eigh, dtype)
    randoms = [randn(*shape, dtype=dtype) for shape in SQUARES]
    for a in [hard_matrices(n, n, dtype, True) for n in (2, 3, 13)] + [x + x.mH for x in randoms]:
        values, vectors = ours(a.tril() + torch.full_like(a, torch.nan).triu(1))
        assert_near(values, linalg.eigvalsh(exact(a)))
        assert_near(vectors * values[..., None, :] @ vectors.mH, exact(a))
        assert_orthonormal(vectors)


@DTYPES
def test_eig_satisfies_its_equation(dtype):
    ours = for_any_size(linalg.eig, dtype)
    cycle, jordan = torch.eye(6).roll(1, 0), torch.eye(6) + torch.ones(5).diag(1)
    awkward = torch.stack([cycle, jordan, jordan.mT, jordan - torch.eye(6)]).to(dtype)
    for a in [awkward, hard_matrices(5, 5, dtype), *(randn(*s, dtype=dtype) for s in SQUARES)]:
        values, vectors = ours(a)
        a = a.to(vectors.dtype)
        assert_near(a + (a @ vectors - vectors * values[..., None, :]), exact(a), 100)
        assert_near(vectors.norm(dim=1), torch.ones(values.shape))


def test_eigenvalues_of_a_real_matrix_are_real_or_conjugate():
    a = torch.randn(20, 6, 6)
    weights = torch.logspace(0, 10, 6)
    for matrices in (a, a * weights / weights[:, None]):  # the second needs balancing
        values = for_any_size(linalg.eig, torch.float32)(matrices)[0]
        expected = linalg.eigvals(a.double())
        assert (values[:, None] - expected[..., None]).abs().amin(-1).max() < 1e-4
        assert (values[:, None] == values[..., None].conj()).any(-1).all()
        assert torch.equal((values.imag == 0).sum(-1), (expected.imag == 0).sum(-1))


@pytest.mark.parametrize("function", [linalg.svd, linalg.eigh, linalg.eig], ids=["svd", "h", "eig"])
def test_a_matrix_that_is_not_finite_gives_nan_and_spares_the_others(function):
    a = definite(3, 5, torch.float32)
    a[0, 2, 1], a[1, 0, 0] = torch.nan, torch.inf
    for result in for_any_size(function, torch.float32, function is not linalg.svd)(a):
        assert result[:2].isnan().all() and result[2].isfinite().all()


def pinv_and_rank(a):
    return linalg.pinv(a), linalg.matrix_rank(a)


@DTYPES
def test_pinv_and_rank_of_deficient_matrices(dtype):
    ours = for_any_size(pinv_and_rank, dtype, False)
    for m, n, rank in [(3, 3, 2), (20, 8, 3), (8, 20, 1), (5, 5, 0)]:
        a = with_spectrum(torch.linspace(1, 3, rank), m, n, dtype)
        inverse, ranks = ours(a)
        assert ranks.tolist() == [rank] * 3
        assert_near(inverse, linalg.pinv(exact(a), rtol=1e-4))


@pytest.mark.parametrize("n", [2, 3, 4, 24])
def test_solve_is_backward_stable_on_ill_conditioned_matrices(n):
    a, b = with_spectrum(torch.logspace(0, -6, n), n, n, torch.float32), torch.randn(3, n, 2)
    a[0] = torch.eye(n).flip(0) + 1e-20  # useless without pivoting
    (x,) = exported(linalg.solve, a, b, dynamic=None)(a, b)
    residual = (a.double() @ x.double() - b).norm(dim=1) / x.norm(dim=1)
    assert residual.max() < 4 * torch.finfo(torch.float32).eps


@pytest.mark.parametrize("n", [3, 6])
def test_singular_matrices_give_info_and_nothing_plausible(n):
    def function(a):
        raising = linalg.inv(a), linalg.solve(a, a), linalg.cholesky(a), linalg.lu_factor(a)[0]
        return *raising, *infos(a)

    def infos(a):
        forms = linalg.inv_ex(a), linalg.solve_ex(a, a), linalg.cholesky_ex(a)
        return [x.info for x in (*forms, linalg.lu_factor_ex(a), linalg.ldl_factor_ex(a))]

    a = definite(4, n, torch.float32)
    ours = exported(function, a, dynamic=None)
    a[0], a[1, 1], a[1, :, 1], a[2, -1], a[2, :, -1] = 0, 0, 0, 0, 0
    results = ours(a)
    for result in results[:4]:
        assert not result[:3].isfinite().any() and result[3].isfinite().all()
    torch.testing.assert_close(results[4:], infos(a))


def test_determinants_of_singular_matrices():
    a = torch.tensor([[[1.0, 2], [2, 4]], [[0, 0], [0, 0]], [[0, 1], [1, 0]], [[1, torch.nan]] * 2])
    check(lambda a: (linalg.det(a), linalg.slogdet(a), a.logdet(), linalg.cond(a[:3], 1)), a)


@pytest.mark.parametrize(
    ("dtype", "hermitian"),
    [(torch.float64, False), (torch.complex128, False), (torch.complex128, True)],
)
def test_ldl_of_indefinite_matrices_has_lapacks_blocks(dtype, hermitian):
    def function(a, b):
        factors, pivots = linalg.ldl_factor(a, hermitian=hermitian)
        return factors, pivots, linalg.ldl_solve(factors, pivots, b, hermitian=hermitian)

    def feed(batch, n):
        a = randn(batch, n, n, dtype=dtype)
        return a + (a.mH if hermitian else a.mT), randn(batch, n, 2, dtype=dtype)

    many = feed(30, 7)
    assert (function(*many)[1] < 0).any()
    check(function, *many, dynamic=True, replay=[feed(30, 2), feed(1, 1)], rtol=1e-9, atol=1e-9)


def test_lstsq_of_a_deficient_matrix():
    def function(a, b):
        return *linalg.lstsq(a, b, driver="gelsd"), linalg.lstsq(a, b, driver="gels").solution

    full, b = randn(3, 7, 4, dtype=torch.float64), randn(3, 7, 2, dtype=torch.float64)
    ours = exported(function, full, b, dynamic=[{0: DYNAMIC}] * 2)
    torch.testing.assert_close(ours(full, b), list(function(full, b)))

    deficient = full * torch.tensor([1, 1, 0, 1])
    solution, residuals, rank, _, assuming_full_rank = ours(deficient, b)
    assert_near(solution, linalg.pinv(deficient) @ b)
    assert rank.tolist() == [3] * 3
    assert residuals.isnan().all() and assuming_full_rank.isnan().all()


def test_triangular_solves_read_one_triangle_only():
    def function(a, b):
        unit = linalg.solve_triangular(a, b.mT, upper=False, left=False, unitriangular=True)
        return linalg.solve_triangular(a, b, upper=False), unit

    a = definite(1, 6, torch.float64).tril() + torch.full((6, 6), torch.nan).triu(1)
    check(function, a, randn(2, 3, 6, 4, dtype=torch.float64))


def test_matrix_exp_scales_each_matrix_by_itself():
    skew = torch.randn(4, 5, 5).double()
    a = (skew - skew.mT) * torch.tensor([0, 1e-3, 1, 300])[:, None, None]
    broken = a.clone()
    broken[0, 0, 0] = torch.inf
    check(linalg.matrix_exp, a, replay=[(broken,)], rtol=0, atol=1e-11)


def test_small_inverses_have_no_loop_and_large_ones_do_not_grow():
    small, medium, large = (
        op_types(export(linalg.inv, torch.randn(2, n, n))) for n in (4, 90, 200)
    )
    assert "Loop" not in small
    assert medium == large


@pytest.mark.parametrize("options", [{"opset_version": 14}, {"target": "onnx"}])
def test_other_opsets_and_targets(options):
    def function(a):
        return of_squares(a), linalg.svdvals(a), linalg.eigvalsh(a), linalg.ldl_factor(a)

    check(function, definite(2, 5, torch.float64) / 9, dynamic=True, **options)


@pytest.mark.parametrize("function", [linalg.matrix_rank, linalg.pinv])
def test_tolerances_do_not_widen_the_batch_of_empty_matrices(function):
    def thresholded(a, tolerance):
        return function(a, atol=tolerance)

    tolerance = torch.tensor([0.1, 1.0])
    program = exported(thresholded, torch.randn(2, 3, 4), tolerance)
    for shape in (1, 0, 0), (1, 3, 0), (2, 0, 3), (2, 3, 3):
        a = torch.randn(shape)
        torch.testing.assert_close(program(a, tolerance), [thresholded(a, tolerance)])


@pytest.mark.parametrize("multiply", [linalg.multi_dot, torch.ops.aten.chain_matmul.default])
def test_a_chain_of_matrices_with_every_axis_dynamic(multiply):
    def chain(*sizes):
        return [torch.randn(shape) for shape in zip(sizes, sizes[1:])]

    def product(a, b, c, d):
        return multiply([a, b, c, d])

    program, others = exported(product, *chain(2, 3, 4, 5, 6)), chain(3, 1, 5, 2, 4)
    torch.testing.assert_close(program(*others), [product(*others)])


@pytest.mark.skipif(not hasattr(torch.ops.aten, "cholesky"), reason="this PyTorch lacks it")
def test_the_old_cholesky_keeps_the_shape_of_an_empty_tensor():
    replay = [(torch.ones(0, 5, 1, dtype=torch.float64),)]
    check(torch.cholesky, definite(2, 5, torch.float64), dynamic=True, replay=replay)
