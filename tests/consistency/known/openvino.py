"""From runs on the OpenVINO provider of ONNX Runtime 1.24.1, on a CPU."""

import torch

from tests.consistency.known import On, aten, prims, xfail

PROVIDER = On(runtime="onnxruntime", provider="OpenVINO")


def has_an_empty_tensor(call):
    values = (*call.tensors, *call.expected.results)
    return any(isinstance(x, torch.Tensor) and x.numel() == 0 for x in values)


def expand_of_an_empty_tensor(op, on):
    """Shared too, but another overload shows it on each."""
    return xfail(
        op,
        everywhere=True,
        on=on,
        when=has_an_empty_tensor,
        failure="load",
        message="ConvertBroadcast3",
        reason="Its optimizer fails on an Expand of an empty tensor",
    )


def faults_of_openvino(on):
    """Those that the provider shares with OpenVINO itself."""
    bitwise = (aten.bitwise_and, aten.bitwise_or, aten.bitwise_xor)
    bitwise += (aten.__and__, aten.__or__, aten.__xor__)
    return [
        xfail(
            *(overload for op in bitwise for overload in (op.Tensor, op.Scalar)),
            on=on,
            dtypes=[torch.int64],
            opsets=range(11, 18),
            failure="wrong",
            reason="It computes int64 in int32, too few bits for the workaround below opset 18",
        ),
        xfail(
            aten.view.dtype,
            prims.view_of_dtype.default,
            aten.detach_.default,
            on=on,
            dtypes=[torch.int64, torch.int32],
            failure="wrong",
            reason="It computes int64 in int32",
        ),
        xfail(
            aten.conv1d.default,
            aten.conv2d.default,
            on=on,
            dtypes=[torch.complex64],
            failure="wrong",
            reason="It gets the imaginary part wrong, which is a sum of two convolutions",
        ),
        xfail(
            aten.conv1d.default,
            everywhere=True,
            on=on,
            modes=["dynamic"],
            failure="load",
            message="support dynamic (weights shape|shapes for 'weights')",
            reason="A convolution's weights must have a static shape",
        ),
        xfail(
            aten.msort.default,
            everywhere=True,
            on=on,
            failure="load",
            message="TopK.*Default output not supported",
            reason="Its optimizer fails on some uses of TopK, as between two casts",
        ),
        xfail(
            aten.cosine_similarity.default,
            everywhere=True,
            on=on,
            modes=["dynamic"],
            failure="run",
            message="Concat node .* Argument shapes are inconsistent",
            reason="It gives some broadcasts between dynamic shapes the wrong shape",
        ),
        xfail(
            aten.scatter_add.default,
            everywhere=True,
            on=on,
            opsets=range(11, 16),
            failure="load",
            message="must have equal or intersecting dimensions",
            reason="GatherElements takes no index that is smaller than the data on another axis",
        ),
    ]


ROWS = [
    *faults_of_openvino(PROVIDER),
    xfail(
        aten.lcm.default,
        everywhere=True,
        on=PROVIDER,
        failure="load",
        message=r"does not support the following ONNX operations: com\.intel\.ai\.OpenVINO-EP",
        reason="The provider cannot read back its own nodes in the body of an If or a Loop",
    ),
    xfail(
        aten.lu_unpack.default,
        aten.native_dropout.default,
        everywhere=True,
        on=PROVIDER,
        failure="load",
        message="node not found in graph cache",
        reason="The provider loses a value when it takes its part of the graph",
    ),
    xfail(
        aten.binary_cross_entropy.default,
        everywhere=True,
        on=PROVIDER,
        failure="load",
        message="the graph is not acyclic",
        reason="The provider's parts of the graph depend on one another",
    ),
    xfail(
        aten.log.default,
        everywhere=True,
        on=PROVIDER,
        when=has_an_empty_tensor,
        failure="run",
        message="Failed to set tensor",
        reason="The provider rejects an empty tensor",
    ),
    xfail(
        aten.cat.default,
        aten.concat.default,
        aten.concatenate.default,
        on=PROVIDER,
        when=has_an_empty_tensor,
        failure="wrong",
        reason="The provider mixes up its inputs after an unused one",
    ),
    xfail(
        aten.addr.default,
        aten.copy.default,
        aten.expand_as.default,
        aten.fill.Tensor,
        aten.reshape_as.default,
        aten.slice_scatter.default,
        aten.view_as.default,
        on=PROVIDER,
        failure="wrong",
        message="differ, first",
        reason="The provider mixes up its inputs after an unused one",
    ),
    xfail(
        aten.reshape_as.default,
        on=PROVIDER,
        failure="run",
        message="Can't set the input tensor",
        reason="The provider mixes up its inputs after an unused one",
    ),
    xfail(
        aten.chunk.default,
        everywhere=True,
        on=PROVIDER,
        modes=["dynamic"],
        failure="run",
        message=r"Node \S+\.ScatterElements\S* of type ScatterElementsUpdate",
        reason="A check stops the run, but the error names its output and not its condition",
    ),
    xfail(
        aten.max_pool2d_with_indices_backward.default,
        aten.max_pool3d_with_indices_backward.default,
        on=PROVIDER,
        failure="run",
        message="ScatterElementsUpdate",
        reason="The provider finds an index out of range, where the CPU provider does not",
    ),
    expand_of_an_empty_tensor(aten.special_hermite_polynomial_he.default, PROVIDER),
    xfail(
        aten.col2im.default,
        on=PROVIDER,
        opsets=[11],
        failure="load",
        message="EliminateReshape",
        reason="Its optimizer fails on two Reshapes after a sum",
    ),
    xfail(
        aten.cosine_embedding_loss.default,
        on=PROVIDER,
        modes=["dynamic"],
        failure="run",
        message="Output tensor size mismatch",
        reason="The provider makes an output of another size than OpenVINO gives",
    ),
    xfail(
        aten.__rshift__.Tensor,
        on=PROVIDER,
        dtypes=[torch.int16],
        failure="wrong",
        reason="It gives 0 where a negative number is shifted down to -1",
    ),
    xfail(
        aten.fake_quantize_per_tensor_affine.default,
        on=PROVIDER,
        dtypes=[torch.float64],
        failure="wrong",
        reason="It has only float32's precision here",
    ),
    xfail(
        aten.native_layer_norm.default,
        on=PROVIDER,
        failure="load",
        message="LayerNormalization expects 1 output",
        reason="The provider's LayerNormalization gives no mean or deviation",
    ),
    xfail(
        aten.grid_sampler_2d.default,
        everywhere=True,
        on=PROVIDER,
        opsets=[20, 21],
        failure="load",
        message="is not a member of enum op::v9::GridSample",
        reason="The provider lacks the names that GridSample's modes have from opset 20",
    ),
]
