"""From runs on the OpenVINO provider of ONNX Runtime 1.24.1, on a CPU."""

import torch

from tests.consistency.known import On, aten, xfail

OPENVINO = On(runtime="onnxruntime", provider="OpenVINO")

ROWS = [
    xfail(
        aten.lcm.default,
        aten.msort.default,
        everywhere=True,
        on=OPENVINO,
        failure="load",
        message=r"does not support the following ONNX operations: com\.intel\.ai\.OpenVINO-EP",
        reason="The provider cannot read back its own nodes in the body of an If or a Loop",
    ),
    xfail(
        aten.lu_unpack.default,
        aten.native_dropout.default,
        everywhere=True,
        on=OPENVINO,
        failure="load",
        message="node not found in graph cache",
        reason="The provider loses a value when it takes its part of the graph",
    ),
    xfail(
        aten.log.default,
        everywhere=True,
        on=OPENVINO,
        when=lambda call: any(x.numel() == 0 for x in call.tensors),
        failure="run",
        message="Failed to set tensor",
        reason="The provider rejects an empty tensor",
    ),
    xfail(
        aten.argmax.default,
        on=OPENVINO,
        dtypes=[torch.float16],
        failure="load",
        message="the graph is not acyclic",
        reason="The provider's parts of the graph depend on one another",
    ),
    xfail(
        aten.bitwise_xor.Tensor,
        aten.__xor__.Tensor,
        on=OPENVINO,
        dtypes=[torch.int64],
        opsets=range(14, 18),
        failure="wrong",
        reason="The provider miscomputes the arithmetic that replaces BitwiseXor",
    ),
    xfail(
        aten.max_pool2d_with_indices_backward.default,
        on=OPENVINO,
        failure="run",
        message="ScatterElementsUpdate",
        reason="The provider finds an index out of range, where the CPU provider does not",
    ),
]
