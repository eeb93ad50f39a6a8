"""Scatters on repeated indices: large, on several threads, at edge values and at old opsets."""

import pytest
import torch

from tests.support import DYNAMIC, EXACT, check, export, op_types, run

NAN, INF = torch.nan, torch.inf
REDUCTIONS = ("sum", "prod", "mean", "amax", "amin")


def accumulate(base, index, rows):
    return base.index_put((index,), rows, accumulate=True)


def test_no_update_is_lost_on_several_threads():
    def feed(slots, index):
        return torch.ones(slots, 64), index, torch.randint(-8, 9, (len(index), 64)).float()

    feeds = [
        feed(4000, torch.randint(-4000, 4000, (20000,))),  # mostly in rounds
        feed(3, torch.randint(3, (50000,))),  # by elements
        feed(2000, (torch.rand(30000) ** 4 * 2000).long()),  # both
        feed(1, torch.zeros(1, dtype=torch.int64)),
        feed(5, torch.zeros(0, dtype=torch.int64)),
    ]
    dynamic = [{0: DYNAMIC}] * 3
    check(accumulate, *feeds[0], replay=feeds[1:], dynamic=dynamic, threads=4, **EXACT)


def test_messages_are_read_from_their_source():
    def model(x, edges):
        messages = x[edges[0]]
        return x.scatter_add(0, edges[1, :, None].expand_as(messages), messages)

    x = torch.randint(9, (2000, 32)).float()
    program = check(model, x, torch.randint(2000, (2, 6000)), threads=4, **EXACT)
    assert [6000, 32] not in [node.outputs[0].shape for node in program.model.graph]


def test_the_plain_standard_gets_one_scatter_of_rows():
    feed = torch.zeros(500, 64), torch.randint(500, (2000,)), torch.ones(2000, 64)
    program = check(accumulate, *feed, target="onnx", **EXACT)
    assert op_types(program)["ScatterND"] == 1
    assert "Loop" not in op_types(program)


@pytest.mark.parametrize("reduce", REDUCTIONS)
def test_batched_rows_on_several_threads(reduce):
    def model(base, index, rows):
        return base.scatter_reduce(1, index.expand_as(rows), rows, reduce, include_self=False)

    rows = 2.0 ** torch.randint(-2, 3, (2, 1500, 48))
    check(model, torch.randn(2, 900, 48), torch.randint(900, (2, 1500, 1)), rows, threads=4)


def every_reduction(base, index, source):
    return [
        base.scatter_reduce(0, index, source, reduce, include_self=include_self)
        for reduce in REDUCTIONS
        for include_self in (True, False)
    ]


@pytest.mark.parametrize("opset", [14, 16, 20])
def test_nan_and_infinities_reach_only_their_own_slots(opset):
    base = torch.tensor([1, NAN, 2, 3, -INF, 5])
    index = torch.tensor([0, 0, 1, 2, 2, 3, 3, 4, 0])
    source = torch.tensor([NAN, 0, 2, 0, NAN, INF, -INF, -INF, 7])
    replay = [
        (base.nan_to_num(1, 1, 1), index.flip(0), torch.randn(9)),
        (base, index[:0], base[:0]),
    ]
    dynamic = [None, {0: DYNAMIC}, {0: DYNAMIC}]
    check(every_reduction, base, index, source, replay=replay, dynamic=dynamic, opset_version=opset)


@pytest.mark.parametrize("opset", [14, 20])
def test_whole_range_integers(opset):
    base, source = (torch.randint(-(2**63), 2**63 - 1, (n, 2)) for n in (4, 30))
    check(every_reduction, base, torch.randint(4, (30, 2)), source, opset_version=opset)


def test_complex_products():
    base, source = (torch.randn(n, 2, dtype=torch.complex128) for n in (3, 9))
    index = torch.randint(3, (9, 2))
    check(lambda x, i, s: x.scatter(0, i, s, reduce="multiply"), base, index, source)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_sums_are_rounded_once(dtype):
    feed = torch.zeros(1, dtype=dtype), torch.zeros(4096).long(), torch.ones(4096, dtype=dtype)
    assert run(export(accumulate, *feed), *feed)[0].item() == 4096


def test_a_cache_is_written_without_a_transpose():
    def model(cache, positions, keys):
        return cache.index_copy(2, positions, keys)

    feed = torch.randn(2, 3, 9, 4), torch.tensor([7, 2]), torch.randn(2, 3, 2, 4)
    kinds = op_types(check(model, *feed, **EXACT))
    assert kinds["ScatterND"] == 1
    assert not {"Transpose", "ScatterElements"} & set(kinds)
