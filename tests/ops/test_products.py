"""Matrix products, einsum and mixtures of experts."""

import pytest
import torch
import torch.nn.functional as F

from onnxscript_ops import ExportError
from onnxscript_ops.runtimes import RunError
from tests.support import DYNAMIC, EXACT, check, export, op_types, run


def test_a_transposed_matrix_times_a_vector():
    """ONNX Runtime's fusion of Transpose and MatMul gets this wrong if it sees the vector."""
    check(lambda a, v: (a.mT @ v, torch.mv(a[0].T, v)), torch.randn(2, 3, 4), torch.randn(3))


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int32, torch.int64], ids=str)
def test_integer_products_wrap_exactly(dtype):
    def function(a, b):
        return a @ b, torch.addmm(a, a, b, beta=3, alpha=5), a[0] @ b[0], torch.kron(a, b)

    info = torch.iinfo(dtype)
    a, b = torch.randint(info.min, info.max, (2, 9, 9), dtype=dtype)
    check(function, a, b, **EXACT)


def test_empty_contractions_are_zero():
    def function(a, b, c):
        return a @ b, torch.addmm(c, a, b, beta=2), F.linear(a, b.T, c), a @ b[:, 0]

    def feed(k):
        return torch.randn(3, k), torch.randn(k, 4), torch.randn(4)

    check(function, *feed(0))
    check(function, *feed(5), dynamic=True, replay=[feed(0), feed(1)])


def test_addmm_ignores_nan_at_beta_zero_and_keeps_float64_factors():
    def function(c, a):
        return torch.addmm(c * torch.nan, a, a, beta=0), torch.addmm(c, a, a, beta=0.1, alpha=0.3)

    check(function, *torch.randn(2, 3, 3, dtype=torch.float64), rtol=1e-14, atol=1e-14)


def test_float16_products_are_scaled_before_they_can_overflow():
    def function(c, a):
        return torch.baddbmm(c, a, a, alpha=1 / 64), torch.addmm(c[0], a[0], a[0], alpha=1 / 64)

    check(function, torch.ones(2, 8, 8).half(), torch.full((2, 8, 8), 200.0).half())


def test_linear_layers_take_one_or_two_nodes():
    layer, weight = torch.nn.Linear(6, 4), torch.nn.Parameter(torch.randn(6, 4))

    def flattened(x):
        return torch.addmm(layer.bias, x.view(-1, 6), weight).view(*x.shape[:-1], 4)

    x, dynamic = torch.randn(2, 5, 6), [{0: DYNAMIC, 1: DYNAMIC}]
    assert op_types(check(layer, x[0])) == {"Gemm": 1}
    for model in (layer, flattened):
        program = check(model, x, dynamic=dynamic, replay=[(torch.randn(1, 3, 6),)])
        assert op_types(program) == {"MatMul": 1, "Add": 1}


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bhwc,hkc->bhwk", [(2, 3, 9, 4), (3, 5, 4)]),
        ("bhwc,wkc->bhwk", [(2, 3, 9, 4), (9, 5, 4)]),
        ("bqhd,bkhd->bhqk", [(2, 3, 4, 5), (2, 6, 4, 5)]),
        ("...ij, ...jk", [(2, 1, 3, 4), (5, 4, 2)]),
        ("i...i,jA", [(3, 2, 3), (4, 5)]),
        ("iii->", [(3, 3, 3)]),
        ("ij,jk->ki", [(2, 1), (4, 3)]),
        ("ab,bcx,cd,a->d", [(2, 3), (3, 4, 2), (4, 5), (2,)]),
        ("...,->", [(2, 3), ()]),
        ("ij,jk", [(2, 0), (0, 3)]),
    ],
)
def test_einsum(equation, shapes):
    operands = [torch.randn(shape) for shape in shapes]
    check(lambda *xs: torch.einsum(equation, *xs), *operands)
    if all(min(shape, default=2) > 1 for shape in shapes):
        ones = [torch.randn([1] * len(shape)) for shape in shapes]
        check(lambda *xs: torch.einsum(equation, *xs), *operands, dynamic=True, replay=[ones])


def test_cross_finds_its_axis_when_the_graph_runs():
    replay = [torch.randn(2, 3, 3).unbind(), torch.randn(2, 5, 3).unbind()]
    check(torch.cross, *torch.randn(2, 4, 3), dynamic=[{0: DYNAMIC}] * 2, replay=replay)


def ends(*counts):
    return torch.tensor(counts).cumsum(0).int()


class Experts(torch.nn.Module):
    def __init__(self, product, dtype):
        super().__init__()
        self.product, self.weight = product, torch.nn.Parameter(torch.randn(3, 8, 16, dtype=dtype))

    def forward(self, x, offs):
        return self.product(x, self.weight.mT, offs)


def test_grouped_mm_in_each_of_its_forms():
    def function(x, w, offs):
        pairs = [(x, w.mT), (w, x.T), (x, x.T)]
        return [torch._grouped_mm(*pair, offs) for pair in pairs], torch._grouped_mm(w, w.mT)

    x, w = torch.randn(16, 16).bfloat16(), torch.randn(3, 8, 16).bfloat16()
    check(function, x, w, ends(8, 0, 8), replay=[(x, w, ends(0, 0, 16))])


@pytest.mark.parametrize(("dtype", "loops"), [(torch.float32, 0), (torch.float16, 1)], ids=str)
def test_the_operator_that_transformers_uses_for_experts(dtype, loops):
    pytest.importorskip("transformers.integrations.moe")

    def feed(rows, *counts):
        return torch.randn(rows, 16, dtype=dtype), ends(*counts)

    model = Experts(lambda *args: torch.ops.transformers.grouped_mm_fallback(*args), dtype)
    replay = [feed(1, 0, 1, 0), feed(6, 2, 0, 1), feed(2, 0, 0, 0), feed(0, 0, 0, 0)]
    program = check(model, *feed(5, 1, 2, 2), dynamic=[{0: DYNAMIC}, None], replay=replay)
    assert op_types(program)["Loop"] == loops


def test_scaled_mm_of_float8():
    def function(a, b, scale, **options):
        return torch._scaled_mm(a, b.T, scale, scale, out_dtype=torch.float32, **options)

    a, b = (torch.randn(16, 16).to(torch.float8_e4m3fn) for _ in range(2))
    scale = torch.tensor(0.5)
    check(function, a, b, scale, opset_version=21)
    with pytest.raises(ExportError, match="scale_result"):
        export(lambda a, b, s: function(a, b, s, scale_result=s), a, b, scale, opset_version=21)


def small_integers(*shapes):
    return [torch.randint(99, shape, dtype=torch.int8) for shape in shapes]


@pytest.mark.parametrize(
    ("equation", "example", "same_dtype", "other_dtype"),
    [
        ("ik,j->ij", [(2, 3), (4,)], [(1, 5), (1,)], [(2, 1), (4,)]),
        ("ik,kj->ij", [(2, 3), (3, 4)], [(2, 1), (1, 4)], [(2, 1), (3, 4)]),
        ("ik,kj->ij", [(2, 1), (3, 4)], [(3, 1), (5, 2)], [(2, 3), (3, 4)]),
        ("ik,kj->ij", [(2, 1), (3, 4)], [(3, 1), (5, 2)], [(2, 1), (1, 4)]),
    ],
)
def test_an_integer_einsum_stops_where_pytorch_would_give_another_dtype(
    equation, example, same_dtype, other_dtype
):
    def model(a, b):
        return torch.einsum(equation, a, b)

    example, other = small_integers(*example), small_integers(*other_dtype)
    assert model(*example).dtype != model(*other).dtype
    with pytest.warns(UserWarning, match="The graph stops"):
        program = check(model, *example, dynamic=True, replay=[small_integers(*same_dtype)])
    # From PyTorch 2.16, the axis that is assumed to be 1 is declared so, and the runtime checks it.
    with pytest.raises(RunError, match=r"assumption|Got: 3 Expected: 1"):
        run(program, *other)


def test_an_integer_einsum_of_one_operand_widens_at_any_size():
    example, other = small_integers((2, 1), (2, 3))
    check(lambda x: torch.einsum("ik->i", x), example, dynamic=True, replay=[(other,)])


def test_an_integer_einsum_is_refused_if_only_the_example_keeps_it_narrow():
    example = small_integers((2, 1), (4,))
    with pytest.raises(ExportError, match="cast the operands to int64"):
        export(lambda a, b: torch.einsum("ik,j->ij", a, b), *example, dynamic=True)
