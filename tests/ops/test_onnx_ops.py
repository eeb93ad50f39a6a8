import onnx_ir as ir
import pytest
import torch

from onnxscript_ops import ExportError
from tests.support import DYNAMIC, check, export, op_types, run

ops = torch.onnx.ops


@pytest.mark.parametrize("opset", [18, 23])
def test_rotary_embedding(opset):
    def model(x, cos, sin, positions):
        flat = x.transpose(1, 2).flatten(2)
        return (
            ops.rotary_embedding(x, cos, sin, positions),
            ops.rotary_embedding(x, cos[positions], sin[positions], interleaved=True),
            ops.rotary_embedding(
                flat, cos[:, :2], sin[:, :2], positions, num_heads=3, rotary_embedding_dim=4
            ),
        )

    inputs = torch.randn(2, 3, 5, 8), *torch.randn(2, 9, 4), torch.randint(9, (2, 5))
    program = check(model, *inputs, opset_version=opset)
    assert op_types(program)["RotaryEmbedding"] == 3 * (opset >= 23)


@pytest.mark.parametrize("opset", [18, 23])
def test_attention(opset):
    def model(q, k, v, past, mask):
        flat = [x.transpose(1, 2).flatten(2) for x in (q, k, v)]
        return (
            ops.attention(q, k, v, is_causal=True, scale=0.3),
            ops.attention(q, k, v, mask > -1, past, past),
            ops.attention(*flat, q_num_heads=4, kv_num_heads=2, softmax_precision=11),
            *(
                ops.attention(q, k, v, mask, past, past, softcap=2.0, qk_matmul_output_mode=mode)
                for mode in range(4)
            ),
        )

    inputs = torch.randn(2, 4, 3, 8), *torch.randn(3, 2, 2, 5, 8), torch.randn(3, 10)
    check(model, *inputs, opset_version=opset)


def test_symbolic_node_runs():
    def model(x):
        y = ops.symbolic("LeakyRelu", [x], {"alpha": 0.25}, dtype=x.dtype, shape=x.shape)
        sizes = torch.tensor([1, 2])
        shapes = [(x.shape[0], 1), (x.shape[0], 2)]
        return ops.symbolic_multi_out(
            "Split", [y, sizes], {"axis": 1}, dtypes=[x.dtype] * 2, shapes=shapes
        )

    program, x = export(model, torch.randn(2, 3), dynamic=[{0: DYNAMIC}]), torch.randn(5, 3)
    expected = torch.nn.functional.leaky_relu(x, 0.25).split([1, 2], 1)
    torch.testing.assert_close(run(program, x), list(expected))


def test_symbolic_node_of_another_domain():
    attributes = {"i": 1, "f": 0.5, "s": "a", "ints": [1], "floats": [0.5, 2.0], "texts": ["b"]}

    def made():
        return ops.symbolic(
            "custom.domain::Made",
            [torch.ones(2), None, torch.ones(3), None],
            attributes,
            dtype=torch.int32,
            shape=[4],
            version=2,
            metadata_props={"note": "kept"},
        )

    model = export(lambda x: x + made(), torch.ones(4, dtype=torch.int32)).model
    (node,) = (node for node in model.graph if node.domain == "custom.domain")
    assert model.opset_imports["custom.domain"] == 2
    assert [x is None for x in node.inputs] == [False, True, False]
    assert (node.outputs[0].dtype, node.metadata_props["note"]) == (ir.DataType.INT32, "kept")
    held = {name: attribute.value for name, attribute in node.attributes.items()}
    assert {k: list(v) if isinstance(v, tuple) else v for k, v in held.items()} == attributes


def test_symbolic_node_of_a_later_opset_is_refused():
    def model(x):
        return ops.symbolic("Swish", [x], dtype=x.dtype, shape=x.shape, version=24)

    with pytest.raises(ExportError, match="opset_version=24"):
        export(model, torch.ones(2))
