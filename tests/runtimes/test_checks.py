"""A failed check stops the run on every runtime. The nox sessions install the other ones."""

import functools
import os

import onnx
import pytest
import torch
from onnx.reference import ReferenceEvaluator

from onnxscript_ops import runtimes
from tests.support import DYNAMIC, export

#: The spec of each runtime, in which a variable's value takes the place of the braces.
ELSEWHERE = {
    "ONNXSCRIPT_OPS_ORT_1_20": "onnxruntime@{}",
    "ONNXSCRIPT_OPS_OPENVINO": "onnxruntime:OpenVINO@{}",
    "ONNXSCRIPT_OPS_NATIVE_OPENVINO": "openvino@{}",
    "ONNXSCRIPT_OPS_WEB": "web@{}",
    "ONNXSCRIPT_OPS_WEBGPU": "{}",
}
SPECS = ["onnxruntime", "reference"]
SPECS += [spec.format(os.environ[name]) for name, spec in ELSEWHERE.items() if name in os.environ]


def on_a_size(x):
    assert x.shape[0] % 2 == 0
    return x.flip(0)


def on_data(x):
    assert x.sum() > 0
    return x.relu()


@functools.cache
def exported(model):
    return export(model, torch.ones(4, 3), dynamic=[{0: DYNAMIC}], input_names=["x"]).model_proto


@pytest.fixture(scope="module", params=SPECS)
def runtime(request):
    with runtimes.resolve(request.param) as started:
        yield started


@pytest.mark.parametrize("optimize", [True, False])
@pytest.mark.parametrize("model", [on_a_size, on_data])
def test_a_failed_check_stops_the_run(runtime, model, optimize):
    session, x = runtime.load(exported(model), optimize=optimize), torch.rand(6, 3)
    platform = runtime.platform
    names_the_node = platform.runtime != "reference" and platform.provider != "OpenVINO"
    torch.testing.assert_close(session.run({"x": x}), [model(x)])
    with pytest.raises(runtimes.RunError, match="assumption" if names_the_node else None):
        session.run({"x": -torch.ones(5, 3)})


def test_a_check_needs_no_kernel_to_look_at_an_index():
    """A GPU's kernels skip a bad one, so the shapes of a failed check must be at fault too."""
    graph = exported(on_data).graph
    (check,) = (node for node in graph.node if node.name.startswith("assumption"))
    nodes = graph.node[: list(graph.node).index(check)]
    outputs = [onnx.ValueInfoProto(name=name) for name in check.input[1:]]
    cut = onnx.helper.make_graph(nodes, "before", graph.input, outputs, graph.initializer)
    before = ReferenceEvaluator(cut, opsets={"": 20})
    for sign, lengths in (1, [1, 1]), (-1, [2, 1]):
        operands = before.run(None, {"x": sign * torch.ones(2, 3).numpy()})
        assert list(map(len, operands)) == lengths
