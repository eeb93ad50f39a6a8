"""Graphs that other consumers can take: no branch or odd dtype, old opsets, TensorRT, tools."""

import collections

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
import transformers
from onnx.reference import ReferenceEvaluator
from onnxruntime import quantization
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from onnxruntime.tools.symbolic_shape_infer import SymbolicShapeInference
from onnxruntime.transformers.float16 import convert_float_to_float16

import onnxscript_ops
from tests.support import DYNAMIC, EXACT, check, export, op_types, run

LOWEST = torch.finfo(torch.float32).min
SPECIAL = torch.tensor([torch.nan, torch.inf, -torch.inf, LOWEST, -LOWEST, 0.0, 1e-44, -1.0, 1.0])
GUARDED = {
    "max_pool": lambda x: F.max_pool2d(x, 2),
    "max_pool after relu": lambda x: F.max_pool2d(x.relu(), 3, 2, 1),
    "max_pool with indices": lambda x: F.max_pool2d(x, 2, return_indices=True),
    "sort": lambda x: x.sort(stable=True),
    "sort descending": lambda x: x.sort(dim=2, descending=True, stable=True),
    "topk": lambda x: (x.topk(3).values, x.topk(3, largest=False).values),
    "max": lambda x: (*x.max(-1), x.min(1).values, x.amax((2, 3)), x.argmin(2)),
    "any": lambda x: ((x > 0).any(-1), (x > 0).all(1), F.pad(x > 0, (1, 1))),
    "clamp": lambda x: (x.clamp(-1, 1), x.clamp(min=0.5), torch.minimum(x, x.flip(-1))),
}


def awkward(*shape):
    """Few distinct values, so that windows and rows often hold nothing but infinities."""
    generator = torch.Generator().manual_seed(0)
    odds = torch.tensor([1.0, 2, 12, 3, 1, 1, 1, 1, 1])
    return SPECIAL[odds.multinomial(np.prod(shape), True, generator=generator)].view(shape)


def unportable(program):
    odd = (ir.DataType.UINT8, ir.DataType.DOUBLE)
    return [
        node.op_type
        for node in program.model.graph.all_nodes()
        if node.op_type in ("If", "Loop") or any(x.dtype in odd for x in node.outputs)
    ]


@pytest.mark.parametrize("target", ["onnxruntime", "onnx"])
@pytest.mark.parametrize("name", GUARDED)
def test_a_guard_is_exact_without_a_branch(name, target):
    options = {"dynamic": True, "replay": [(awkward(3, 4, 12, 10),)], "target": target}
    assert unportable(check(GUARDED[name], awkward(2, 3, 8, 6), **options, **EXACT)) == []


def test_guards_do_not_need_max_to_pass_nan_on():
    def model(x):
        return x.clamp(-1, 1), torch.maximum(x, x.flip(-1)), F.max_pool2d(x, 2)

    x = awkward(1, 2, 6, 6)
    proto = export(model, x, target="onnx").model_proto
    losing = {"Max": np.fmax, "Clip": lambda x, low, high: np.fmin(np.fmax(x, low), high)}
    kernels = [
        type(
            name,
            (onnx.reference.op_run.OpRun,),
            {"op_domain": "", "_run": lambda self, *xs, f=f: (f(*xs),)},
        )
        for name, f in losing.items()
    ]
    with np.errstate(all="ignore"):
        results = ReferenceEvaluator(proto, new_ops=kernels).run(
            None, {proto.graph.input[0].name: x.numpy()}
        )
    torch.testing.assert_close(
        tuple(map(torch.from_numpy, results[:2])), model(x)[:2], equal_nan=True
    )


@pytest.mark.parametrize("dynamic", [None, True])
def test_long_sums_stay_in_float32(dynamic):
    def model(x):
        return x.sum(0), x.mean(), x.cumsum(0)[-3:], (x + x.cumsum(1)).std(0), x.t().sum(1)

    x = torch.full((1_000_003, 2), 0.1)
    program = export(model, x, dynamic=dynamic)
    assert unportable(program) == []
    for feed in [x, x[:5000], x[:3]] if dynamic else [x]:
        expected = [y.float() for y in model(feed.double())]
        torch.testing.assert_close(run(program, feed), expected, rtol=1e-4, atol=1e-7)


@pytest.mark.parametrize("dynamic", [None, True])
def test_long_means_survive_the_float16_converter(dynamic):
    def model(x):
        return x.mean((2, 3)), x.mean(), x.mean((0, 2)), x.std((2, 3)), x.var()

    x = 255 * torch.rand(2, 2, 301, 333)
    halved = convert_float_to_float16(export(model, x, dynamic=dynamic).model_proto)
    session = onnxruntime.InferenceSession(halved.SerializeToString())
    for feed in [x, x[..., :3, :11], x[..., :2, :2]] if dynamic else [x]:
        results = session.run(None, {halved.graph.input[0].name: feed.half().numpy()})
        actual = [torch.from_numpy(y).float() for y in results]
        torch.testing.assert_close(actual, list(model(feed)), rtol=5e-3, atol=0)


def test_a_mean_of_whole_numbers_is_rounded_once():
    lengths = (0, 1, 3, 32, 33, 1000, 1025, 40_001, 1_100_000)
    feeds = [((torch.arange(2 * n).view(2, n) % 3).float(),) for n in lengths]
    check(lambda x: x.mean(1), torch.ones(2, 5), dynamic=True, replay=feeds, **EXACT)
    check(lambda x: x.mean(1), *feeds[-2], **EXACT)


@pytest.mark.parametrize(("mean", "spread"), [(1e6, 1.0), (0, 1e30), (0, 1e-30), (3.3, 0)])
def test_a_deviation_is_right_at_any_scale(mean, spread):
    x = torch.randn(4, 100, generator=torch.Generator().manual_seed(0)) * spread + mean
    check(lambda x: x.std(1), x, rtol=1e-5, atol=0)


def test_assume_finite_writes_no_guard_and_says_so():
    def model(x, mask):
        pooled = F.max_pool2d(x, 2).clamp(-1, 1)
        return F.scaled_dot_product_attention(pooled, pooled, pooled, mask).topk(2)[0], x.amax(1)

    x, mask = torch.randn(1, 2, 8, 8), torch.ones(4, 4).tril().bool()
    program = check(model, x, mask, assume_finite=True, target="onnx")
    assert program.model.metadata_props["assume_finite"] == "true"
    once = "MaxPool Clip Transpose Div Where Add Softmax TopK ReduceMax".split()
    assert op_types(program) == collections.Counter([*once, "MatMul", "MatMul"])
    assert "assume_finite" not in export(model, x, mask).model.metadata_props


@pytest.mark.parametrize("masked", [True, False])
def test_the_transformers_optimizer_fuses_bert(masked):
    from onnxruntime.transformers import optimizer

    sizes = {"hidden_size": 32, "num_attention_heads": 4, "intermediate_size": 64}
    config = transformers.BertConfig(
        vocab_size=50, num_hidden_layers=2, initializer_range=0.2, **sizes
    )
    bert = transformers.BertModel(config, add_pooling_layer=False).eval()
    feeds = {"input_ids": torch.randint(50, (2, 7))}
    if masked:
        feeds["attention_mask"] = (torch.arange(7) < torch.tensor([[7], [4]])).long()
    shapes = dict.fromkeys(feeds, {0: "batch", 1: "length"})
    program = onnxscript_ops.export(bert, kwargs=feeds, dynamic_shapes=shapes, assume_finite=True)
    fused = optimizer.optimize_model(program.model_proto, "bert", 4, 32, opt_level=0).model
    counts = collections.Counter(node.op_type for node in fused.graph.node)
    assert counts["Attention"] == 2 and counts["SkipLayerNormalization"] >= 4
    session = onnxruntime.InferenceSession(fused.SerializeToString())
    kinds = {x.name: np.int32 if "int32" in x.type else np.int64 for x in session.get_inputs()}
    (actual,) = session.run(
        None, {name: x.numpy().astype(kinds[name]) for name, x in feeds.items()}
    )
    torch.testing.assert_close(torch.from_numpy(actual), bert(**feeds)[0], rtol=1e-3, atol=1e-4)


def test_the_quantizer_infers_the_shapes_of_checks_and_deviations():
    def model(x):
        assert x.shape[0] != 5
        assert x.sum() > 0
        return x / x.std(1, keepdim=True)

    program = export(model, torch.rand(4, 3), dynamic=[{0: DYNAMIC}])
    inferred = SymbolicShapeInference.infer_shapes(program.model_proto)
    assert all(x.type.tensor_type.HasField("shape") for x in inferred.graph.value_info)


class Tied(torch.nn.Module):
    def __init__(self, bias):
        super().__init__()
        self.embedding, self.head = torch.nn.Embedding(96, 64), torch.nn.Linear(64, 96, bias=bias)
        self.head.weight = self.embedding.weight
        self.eval()

    def forward(self, ids):
        return self.head(self.embedding(ids).tanh())


@pytest.mark.parametrize(("shape", "bias"), [((2, 5), False), ((2, 5), True), ((5,), True)])
def test_quantizers_reach_a_tied_head(shape, bias, tmp_path):
    model, ids = Tied(bias), torch.randint(96, shape)
    program = check(model, ids, dynamic=[{0: DYNAMIC}], rtol=1e-4, atol=1e-4)
    assert (
        sum(x.const_value.size == 96 * 64 for x in program.model.graph.initializers.values()) == 1
    )
    quantization.quantize_dynamic(program.model_proto, tmp_path / "int8.onnx")
    quantized = {"MatMulInteger": onnx.load(tmp_path / "int8.onnx")}
    if len(shape) > 1:  # this one takes no Gemm, tied or not
        quantizer = MatMulNBitsQuantizer(program.model_proto, block_size=32)
        quantizer.process()
        quantized["MatMulNBits"] = quantizer.model.model
    for op_type, proto in quantized.items():
        assert op_type in [node.op_type for node in proto.graph.node]
        session = onnxruntime.InferenceSession(proto.SerializeToString())
        (actual,) = session.run(None, {proto.graph.input[0].name: ids.numpy()})
        assert (torch.from_numpy(actual) - model(ids)).norm() < 0.15 * model(ids).norm()


def test_a_tied_weight_can_be_replaced():
    model, other, ids = Tied(False), Tied(False), torch.randint(96, (2, 5))
    program = onnxscript_ops.export(model, (ids,))
    program.apply_weights({"embedding.weight": other.embedding.weight})
    torch.testing.assert_close(program(ids)[0], other(ids), rtol=1e-4, atol=1e-4)


OLD_FORMS = {
    "softmax": lambda x: (x.softmax(1), x.log_softmax(0), x.softmax(-1)),
    "comparisons": lambda x: (x >= 0, x.long() <= 0, x.long().clamp(-1, 1), x.long().relu()),
    "triangle": lambda x: (x.tril(1), (x > 0).triu(-1)),
    "resize": lambda x: (
        F.interpolate(x, scale_factor=2),
        F.interpolate(x, (5, 7), mode="bilinear"),
    ),
    "reshape": lambda x: (x.flatten(0, 1), x[:, :0].reshape(0, 5), x.sum((1, 2))),
    "layers": lambda x: F.scaled_dot_product_attention(
        F.hardswish(x), F.gelu(x), x, is_causal=True
    ),
}


@pytest.mark.parametrize("opset", [11, 12, 13])
@pytest.mark.parametrize("name", OLD_FORMS)
def test_old_opsets(name, opset):
    x, other = torch.randn(2, 3, 4, 6), torch.randn(3, 2, 5, 4)
    options = {"dynamic": True, "replay": [(other,)], "rtol": 1e-4, "atol": 1e-5}
    assert check(OLD_FORMS[name], x, opset_version=opset, **options).model.opset_imports == {
        "": opset
    }


def test_tensorrt_gets_what_its_table_lists():
    def model(x, image):
        return (
            F.max_pool1d(x[0], 2),
            F.max_pool2d(x, 2, dilation=2, return_indices=True),
            F.interpolate(x, scale_factor=2, mode="bicubic"),
            (x > 0).cumsum(-1).clamp(1, 3),
            (image.permute(1, 0) + 200).float(),
            x[0].index_add(0, torch.tensor([0, 0]), x[1, :2]),
        )

    x, image = torch.randn(2, 3, 6, 6), torch.randint(256, (4, 5), dtype=torch.uint8)
    program = check(model, x, image, target="tensorrt", rtol=1e-4, atol=1e-5)
    assert unportable(program) == []
    assert not op_types(program).keys() & {"MaxPool", "Resize", "CumSum", "Clip", "ScatterND"}


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (lambda x: x.sort(), "ranks at most 3839"),
        (lambda x: x.double(), "float64"),
        (lambda x: torch.native_layer_norm(x, [4000], None, None, 1e-5), "statistics"),
    ],
)
def test_tensorrt_refuses_the_rest(model, reason):
    with pytest.raises(onnxscript_ops.ExportError, match=f"(?s){reason}.*target='onnx'"):
        export(model, torch.randn(2, 4000), target="tensorrt")


def smoothed(x):
    state, states = torch.zeros(3), [torch.ones(3)]
    for row in x:
        state = 0.5 * state + row
        states.append(state)
    return torch.stack(states)


def backwards_by_three(x):
    rows, place = [x[0]], x.shape[0] - 2
    while place >= 1:
        rows.append(x[place] * 2)
        place -= 3
    return torch.stack(rows)


def from_both_ends(x):
    rows, low, high = [x[0]], 1, x.shape[0] - 1
    while low < high:
        rows.append(x[low] - x[high])
        low, high = low + 1, high - 2
    return torch.stack(rows)


def until_it_is_large(x):
    row, rows = x[0], []
    while row.sum() < 100:
        row = row * 2
        rows.append(row)
    return torch.stack(rows)


def doubling(x):
    while x.sum() < 100:
        x = torch.cat([x, x + 1])
    return x


@pytest.mark.parametrize("model", [smoothed, backwards_by_three, from_both_ends])
def test_tensorrt_gets_the_number_of_rows_that_a_loop_stacks(model):
    others = [(torch.randn(rows, 3),) for rows in range(1, 9)]
    options = {"dynamic": [{0: DYNAMIC}], "replay": others, "target": "tensorrt"}
    graph = check(model, torch.randn(9, 3), **options).model.graph
    (loop,) = (node for node in graph if node.op_type == "Loop")
    assert loop.inputs[0] is not None and loop.inputs[1].const_value.numpy()


@pytest.mark.parametrize(
    ("model", "reason"), [(until_it_is_large, "number is known"), (doubling, "keep its shape")]
)
def test_tensorrt_refuses_other_loops_that_grow(model, reason):
    with pytest.raises(onnxscript_ops.ExportError, match=f"(?s){reason}.*target='onnx'"):
        export(model, torch.ones(4, 3), dynamic=[{0: DYNAMIC}], target="tensorrt")


def test_tensorrt_adds_wide_rows_without_a_loop():
    arguments = torch.randn(8, 256), torch.randint(8, (64,)), torch.randn(64, 256)
    program = check(lambda x, i, rows: x.index_add(0, i, rows), *arguments, target="tensorrt")
    assert not op_types(program).keys() & {"Loop", "ScatterND"}


@pytest.mark.parametrize("opset", [13, 20])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_the_bits_of_a_float_by_arithmetic(dtype, opset):
    integer = {2: torch.int16, 4: torch.int32, 8: torch.int64}[dtype.itemsize]
    info, generator = torch.finfo(dtype), torch.Generator().manual_seed(0)
    noise = torch.randint(256, (1 << 19,), dtype=torch.uint8, generator=generator).view(dtype)
    powers = torch.tensor(2.0, dtype=torch.float64).pow(torch.arange(-1074, 1024)).to(dtype)
    edges = torch.tensor([0, info.max, info.tiny, torch.inf], dtype=dtype)
    below = (powers.view(integer) - 1).view(dtype)
    x = torch.cat([noise, powers, below, edges, -edges])
    x = torch.cat([x[~x.isnan()], torch.tensor([torch.nan], dtype=dtype)])
    check(lambda x: x.view(integer), x, opset_version=opset, **EXACT)
