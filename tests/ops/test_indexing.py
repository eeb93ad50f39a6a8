"""Views, creation, padding, indexing and bags, beyond what OpInfo's samples reach."""

import pytest
import torch
import torch.nn.functional as F

from onnxscript_ops import ExportError
from onnxscript_ops.runtimes import RunError
from tests.support import DYNAMIC, EXACT, check, export, op_types, run

NAN, INF = torch.nan, torch.inf


def replayed(model, *shapes, **options):
    """Check a function of one tensor, with every axis dynamic, at several shapes."""
    first, *rest = [(torch.randn(shape),) for shape in shapes]
    return check(model, *first, replay=rest, dynamic=True, **EXACT, **options)


def test_regular_parts_at_any_size():
    def model(x):
        return (
            x[1:-1, ::2],
            x[-3:, x.shape[0] - 4 :],
            x.roll((2, -7), (0, 1)),
            x.roll(x.shape[0]),
            x.flip(0, 1),
            x.diagonal(2),
            x.diagonal(-1),
            x.tril(x.shape[1] - x.shape[0]),
            x.repeat(2, 1, 3),
            x.repeat_interleave(3, 0),
            x.repeat_interleave(2, 1),
            x.repeat_interleave(x.shape[0], 1),
            x.tensor_split(3, 1),
            torch.diag_embed(x, -1),
            torch.eye(*x.shape),
        )

    replayed(model, (8, 7), (1, 1), (2, 9), (0, 3), (3, 0))


def test_chunk_cat_of_many_dynamic_tensors_needs_no_branch():
    def model(*tensors):
        return torch._chunk_cat(list(tensors), 0, 3)

    first, *rest = ([torch.randn(rows + i, 2) for i in range(12)] for rows in (4, 1, 3))
    program = check(model, *first, replay=rest, dynamic=True, **EXACT)
    assert "If" not in op_types(program)


def test_writes_to_regular_parts_at_any_size():
    def model(x):
        y = x.clone()
        y[1:-1] = x[1:-1] * 2
        y[:, 1::3] = 5
        y[-1] = x[0]
        y[:, 0] += 1
        y[x.shape[0] // 2 :, -2:] *= 3
        y.diagonal(1).zero_()
        return y

    replayed(model, (8, 7), (1, 1), (2, 9))


def test_fill_diagonal():
    replayed(lambda x: x.clone().fill_diagonal_(7), (4, 6), (3, 6))
    check(lambda x: x.clone().fill_diagonal_(7, wrap=True), torch.randn(7, 3))


@pytest.mark.parametrize("model", [lambda x: x.unbind(0), lambda x: x * len(x)])
def test_an_axis_that_the_model_fixes_is_static(model):
    assert export(model, torch.ones(3, 2), dynamic=True).model.graph.inputs[0].shape[0] == 3


def test_dynamic_pieces():
    replayed(lambda x: (x.chunk(2, 1), x.split([2, x.shape[0] - 2])), (5, 8), (3, 5), (2, 2))


def test_squeeze_drops_an_axis_that_is_one_in_the_example():
    replayed(lambda x: (x.squeeze(1), x.squeeze()), (3, 1, 4), (2, 1, 5))
    program = check(lambda x: x.squeeze(0), torch.ones(4, 3), dynamic=[{0: DYNAMIC}])
    assert [entry.condition for entry in program.assumptions] == ["args_0.shape[0] != 1"]
    with pytest.raises(ExportError, match="to be dynamic"):
        export(lambda x: x.squeeze(0), torch.ones(1, 3), dynamic=[{0: DYNAMIC}])


def test_columns_are_strided_slices():
    feeds = [(torch.randn(rows, 4),) for rows in (700, 1, 0)]
    program = check(
        lambda x: (x.unbind(-1), x[:, -1]), *feeds[0], replay=feeds[1:], dynamic=[{0: DYNAMIC}]
    )
    assert "Gather" not in op_types(program)


@pytest.mark.parametrize(("size", "step"), [(40, 16), (32, 16), (7, 3), (4, 4), (3, 5)])
def test_unfold_at_any_length(size, step):
    replayed(lambda x: x.unfold(1, size, step), (3, 300), (1, size), (2, 77))
    check(lambda x: x.unfold(0, size, step), torch.randn(300, 3), **EXACT)


def test_shifted_windows_are_one_gather():
    def model(x):
        return x.roll((-1, -2), (1, 2)).view(-1, 2, 3, 2, 3, 16).transpose(2, 3)

    program = check(model, torch.randn(2, 6, 6, 16), **EXACT)
    ranks = [len(node.outputs[0].shape) for node in program.model.graph if node.op_type == "Gather"]
    transposed = [node.outputs[0] for node in program.model.graph if node.op_type == "Transpose"]
    assert ranks == [6]
    assert not any(value.dtype.is_floating_point() for value in transposed)


def test_transposing_what_was_gathered():
    def model(x, i):
        y = x[:, i]
        return y.transpose(1, 2), y.transpose(0, 1), y.view(4, 2, 3, 16).transpose(1, 2), y.mT

    check(model, torch.randn(2, 5, 16), torch.randint(-5, 5, (3, 4)), **EXACT)


@pytest.mark.parametrize("mode", ["constant", "reflect", "replicate", "circular"])
def test_padding_that_also_crops(mode):
    def model(x):
        return F.pad(x, (2, -1, -1, 1), mode), F.pad(x, (0, x.shape[1] - 4), mode)

    replayed(model, (2, 6, 7), (1, 3, 5), (3, 7, 4))


def test_padding_is_not_fused_into_a_pool():
    def model(x):
        padded = F.pad(x, (1, 1, 1, 1))
        return F.max_pool2d(padded, 2), F.avg_pool2d(F.pad(x, (1, 0)), 3, 1, 1, False, False)

    check(model, -torch.rand(1, 2, 4, 4))


def test_ranges_at_any_size():
    def model(x):
        n = x.shape[0]
        return (
            torch.arange(n, 0, -2),
            torch.arange(3, 20 * n, n, dtype=torch.int32),
            torch.arange(0, n, 0.25, dtype=torch.float64),
            torch.arange(2**60, 2**60 + n),
            torch.full((n, 2), n),
        )

    replayed(model, (5,), (1,), (12,))


def test_a_long_range_does_not_drift():
    check(lambda x: x + torch.arange(0, 1e4, 0.1), torch.zeros(()), rtol=2e-7, atol=0.0)


@pytest.mark.parametrize("width", [1, 3, 20])
def test_index_tensors_with_negative_entries(width):
    def feed(count):
        return torch.randn(3, 5, 6, width), *(torch.randint(-n, n, (count,)) for n in (3, 5, 6))

    def model(x, b, i, j):
        return x[:, i, j], x[b, :, j], x[b[:, None], i, j], x[:, :, j], x.take(j)

    feeds = [feed(count) for count in (40, 1, 0)]
    dynamic = [None] + [{0: DYNAMIC}] * 3
    check(model, *feeds[0], replay=feeds[1:], dynamic=dynamic, **EXACT)


def test_an_index_out_of_range_fails_when_the_graph_runs():
    x, zero = torch.randn(3, 4), torch.zeros(2, dtype=torch.int64)
    program = export(lambda x, i, j: x[i, j], x, zero, zero.clone())
    with pytest.raises(RunError):
        run(program, x, zero, zero + 4)


def test_masks_with_any_number_of_hits():
    def model(x, mask):
        filled, rows, added = x.clone(), x.clone(), x.clone()
        filled[:, mask] = x[0, 0, 0]
        rows[:, mask] = x[:, mask] * 2
        added.index_put_((torch.tensor([1]), mask), x[0, 0, 0], accumulate=True)
        wide = mask[..., None].expand_as(x[0])
        scattered = x[0].masked_scatter(wide, x[1])
        return filled, rows, added, scattered, x.masked_select(wide), torch.where(mask)

    x = torch.randn(2, 3, 4, 5)
    masks = [torch.rand(3, 4) < share for share in (0.5, 0, 1)]
    check(model, x, masks[0], replay=[(x, mask) for mask in masks[1:]], **EXACT)


def test_nonzero_counts_nan_but_not_negative_zero():
    x = torch.tensor([[NAN, -0.0, 1e-300], [0, INF, 0]], dtype=torch.float64)
    check(lambda x: (x.nonzero(), x[0, 0].nonzero(), x[0, 1].nonzero()), x)


def test_gathering_whole_rows():
    def model(x, i):
        return x.gather(1, i.expand(-1, -1, 20)), x.take_along_dim(i - 5, 1)

    program = check(model, torch.randn(2, 5, 20), torch.randint(5, (2, 3, 1)), **EXACT)
    assert "GatherElements" not in op_types(program)


def test_repeat_interleave_by_counts_at_the_oldest_opset():
    x, counts = torch.randn(4, 2), [[2, 0, 0, 3], [0, 0, 0, 0], [0, 1, 5, 0]]
    first, *rest = [(x, torch.tensor(row)) for row in counts]
    check(lambda x, n: x.repeat_interleave(n, 0), *first, replay=rest, opset_version=14)


def test_as_strided_follows_the_layout_in_memory():
    def model(x):
        laid_out = x.t().contiguous().t()
        return laid_out.as_strided((2, 3), (2, 1), 1), x[1:].as_strided((2, 2), (1, 3))

    check(model, torch.randn(3, 4), **EXACT)
    replayed(lambda x: x.as_strided((x.shape[0], 2), (x.stride(0), 1)), (3, 4), (1, 2), (5, 3))


def test_as_strided_of_a_tensor_that_the_data_sizes():
    def overlapping_chunks(x):
        x = x.view(x.shape[0], torch.div(x.shape[1], 4, rounding_mode="trunc"), 4)
        return x.as_strided((x.shape[0], 2 * x.shape[1] - 1, 4), (x.stride(0), x.stride(1) // 2, 1))

    replayed(overlapping_chunks, (3, 8), (1, 4), (2, 20))


def test_as_strided_refuses_memory_that_the_graph_lacks():
    def model(x):
        return torch.as_strided_scatter(x[:, ::2], x[0, :2], (2,), (1,))

    with pytest.raises(ExportError, match="gaps or overlaps"):
        export(model, torch.randn(3, 4))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_bits_as_floats(dtype):
    tiny = torch.finfo(dtype).tiny
    edges = torch.tensor([0, -0.0, INF, -INF, NAN, tiny, -tiny / 4, 1], dtype=dtype)
    octets = torch.cat([edges.view(torch.uint8), torch.randint(256, (4096,), dtype=torch.uint8)])
    check(lambda x: (x.view(dtype), x.view(dtype)[:2].reciprocal()), octets, **EXACT)


@pytest.mark.parametrize("opset", [20, 26])
def test_the_bits_of_a_float(opset):
    x = torch.tensor([1.5, -0.0, NAN, -INF])
    check(lambda x: (x.view(torch.int32), x.view(torch.uint8)), x, opset_version=opset)


def test_whole_range_integers_are_moved_exactly():
    x = torch.tensor([[2**63 - 1, -(2**63)], [2**53 + 1, -3]])

    def model(x):
        moved = F.pad(x, (1, 0), value=2**62 + 1), x.tril(), x.repeat(2, 2), x.diag_embed()
        return moved, x.view(torch.int16), x.view(torch.uint8).flip(1).view(torch.int64)

    check(model, x)


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
@pytest.mark.parametrize("padding", [None, 1])
def test_bags(mode, padding):
    def model(table, even, indices, offsets):
        options = {"mode": mode, "padding_idx": padding}
        return (
            F.embedding_bag(even, table, **options),
            F.embedding_bag(indices, table, offsets, **options),
        )

    table = torch.randn(6, 3)
    table[1, 0], table[2, 1] = INF, NAN
    first = table, torch.randint(6, (4, 3)), torch.randint(6, (9,)), torch.tensor([0, 0, 4, 9])
    other = table, torch.ones(1, 2).long(), torch.tensor([1, 2, 3, 3, 2]), torch.tensor([0, 3])
    dynamic = [None, {0: DYNAMIC, 1: DYNAMIC}, {0: DYNAMIC}, {0: DYNAMIC}]
    check(model, *first, replay=[other], dynamic=dynamic)


def test_bags_of_one_length_need_no_scatter():
    bag = torch.nn.EmbeddingBag(9, 4).eval()
    program = check(bag, torch.randint(9, (5, 3)), dynamic=[{0: DYNAMIC}])
    assert not {"ScatterElements", "Loop"} & set(op_types(program))


@pytest.mark.parametrize(
    ("read", "gathers"),
    [
        (lambda x, i, j: x[i[:, None, None], j], False),
        (lambda x, i, j: x[i], False),
        (lambda x, i, j: x[i, j[:, None]], True),
        (lambda x, i, j: x[i, i], True),
        (lambda x, i, j: x[:, j], True),
        (lambda x, i, j: x[i[:, None], j + 1], True),
    ],
)
def test_indexing_by_ranges_in_order_needs_no_gather(read, gathers):
    def model(x, y):
        return read(x, torch.arange(y.shape[0]), torch.arange(y.shape[1]))

    x, dynamic = torch.randn(6, 7, 2), [None, dict.fromkeys((0, 1), torch.export.Dim.DYNAMIC)]
    replay = [(x, torch.ones(1, 6)), (x, torch.ones(5, 1))]
    program = check(model, x, torch.ones(3, 4), replay=replay, dynamic=dynamic)
    assert any(name.startswith("Gather") for name in op_types(program)) == gathers


@pytest.mark.parametrize("shape", [(3, 4), (2, 1), (3, 0)])
def test_take_along_dim_wraps_any_index(shape):
    check(lambda x, i: x.take_along_dim(i, 1), torch.randn(shape), torch.randint(-20, 20, shape))


@pytest.mark.parametrize(("crop", "left"), [(1, 0), (2, 1)])
def test_circular_padding_stops_where_it_crops_what_it_has_to_repeat(crop, left):
    def model(x):
        return F.pad(x, (-crop, crop), "circular")

    just_enough = [(torch.randn(1, 2, 2 * crop),)]
    program = check(
        model, torch.randn(1, 2, 6), dynamic=True, replay=just_enough, assumptions="refuse"
    )
    with pytest.raises(RunError, match="assumption"):
        run(program, torch.randn(1, 2, crop + left))
    with pytest.raises(ExportError, match="crops what it has to repeat"):
        export(model, torch.randn(1, 2, crop + left))


def test_circular_padding_by_dynamic_widths_stops_there_too():
    def model(x, widths):
        return F.pad(x, (-widths.shape[0], widths.shape[1]), "circular")

    x = torch.randn(1, 2, 6)
    program = check(model, x, torch.ones(2, 3), dynamic=True, replay=[(x, torch.ones(6, 0))])
    for widths in (6, 2), (4, 3):
        with pytest.raises(RunError, match="assumption"):
            run(program, x, torch.ones(widths))
