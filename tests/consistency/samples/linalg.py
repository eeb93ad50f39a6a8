"""Matrix products and linear algebra, in the spellings that OpInfo does not use."""

import torch

from tests.consistency.samples import aten, call, samples


@samples(aten.frobenius_norm.dim, aten.nuclear_norm.dim)
def over_two_axes(make):
    yield call(make(3, 4), [0, 1])
    yield call(make(3, 2, 4), [-1, 0], True)


@samples(aten.nuclear_norm.default)
def nuclear_norm(make):
    yield call(make(3, 4))
    yield call(make(4, 2), True)


@samples(aten.linalg_cond.p_str)
def condition_number(make):
    for norm in ("fro", "nuc"):
        yield call(make(2, 3, 3, low=-1, high=1) + 4 * torch.eye(3).to(make.dtype), norm)


@samples(aten.chain_matmul.default)
def chain(make):
    yield call([make(2, 3)])
    yield call([make(5, 2), make(2, 6), make(6, 3), make(3, 1)])


@samples(aten._int_mm.default)
def int_mm(make):
    if make.dtype == torch.int8:
        yield call(make(17, 16, low=-128, high=127), make(16, 8, low=-128, high=127))


@samples(aten._sparse_addmm.default)
def sparse_addmm(make):
    yield call(make(3, 5), make(3, 4), make(4, 5))
    yield call(make(5), make(3, 4), make(4, 5), beta=2, alpha=3)


@samples(aten._grouped_mm.default)
def grouped_mm(make):
    ends = torch.tensor([8, 8, 16], dtype=torch.int32)
    yield call(make(16, 8), make(3, 8, 16), ends)
    yield call(make(3, 4, 8), make(8, 16), ends)
    yield call(make(4, 16), make(16, 8), ends)
    yield call(make(3, 4, 8), make(3, 8, 16))


@samples(aten._scaled_mm.default)
def scaled_mm(make):
    if make.dtype in (torch.float16, torch.bfloat16, torch.float32):
        a, b = (make(16, 16).to(torch.float8_e4m3fn) for _ in range(2))
        scales = [make(low=0.5, high=2, dtype=torch.float32) for _ in range(2)]
        yield call(a, b, *scales, None, None, make.dtype)
        yield call(a, b, *scales, make(16), None, make.dtype)


def _product_into(a, b, dtype):
    return a.to(dtype) @ b.to(dtype)


def _sum_into(c, a, b, dtype, beta=1, alpha=1):
    return beta * c.to(dtype) + alpha * _product_into(a, b, dtype)


def _into_float32(batch, addend):
    def generator(make):
        if make.dtype in (torch.float16, torch.bfloat16):
            operands = make(*batch, 3, 4), make(*batch, 4, 5), torch.float32
            yield call(make(*batch, 3, 5), *operands, alpha=2) if addend else call(*operands)

    return generator


samples(aten.mm.dtype, reference=_product_into)(_into_float32([], addend=False))
samples(aten.bmm.dtype, reference=_product_into)(_into_float32([2], addend=False))
samples(aten.addmm.dtype, reference=_sum_into)(_into_float32([], addend=True))
