"""From runs on OpenVINO 2026.5.1 itself, on a CPU."""

import torch

from tests.consistency.known import On, aten, xfail

OPENVINO = On(runtime="openvino")
DOUBLES = (torch.float64, torch.complex128)


def has_doubles(call):
    values = (*call.tensors, *call.expected.results)
    return any(getattr(x, "dtype", None) in DOUBLES for x in values)


def has_an_empty_tensor(call):
    values = (*call.tensors, *call.expected.results)
    return any(isinstance(x, torch.Tensor) and x.numel() == 0 for x in values)


ROWS = [
    xfail(
        aten.log.default,
        everywhere=True,
        on=OPENVINO,
        when=has_doubles,
        failure="wrong",
        message="differ, first",
        reason="It computes float64 in float32",
    ),
    xfail(
        aten.special_expit.default,
        everywhere=True,
        on=OPENVINO,
        when=has_an_empty_tensor,
        failure="wrong",
        message=r"is torch\.\w+\[\], expected",
        reason="It takes an empty constant for a scalar",
    ),
    xfail(
        aten.bucketize.Tensor,
        everywhere=True,
        on=OPENVINO,
        when=has_an_empty_tensor,
        failure="load",
        message="While validating ONNX node",
        reason="It takes an empty constant for a scalar, and then refuses what reads it",
    ),
    xfail(
        aten.cauchy_.default,
        everywhere=True,
        on=OPENVINO,
        failure="load",
        message=r"Random\w+Like-\d+ with a message",
        reason="It cannot convert RandomUniformLike with a dtype other than float32",
    ),
    xfail(
        aten.bitwise_xor.Tensor,
        aten.__xor__.Tensor,
        on=OPENVINO,
        dtypes=[torch.int64],
        opsets=range(11, 18),
        failure="wrong",
        reason="It miscomputes the arithmetic that replaces BitwiseXor",
    ),
    xfail(
        aten.msort.default,
        on=OPENVINO,
        dtypes=[torch.bool],
        failure="load",
        message="Default output not supported",
        reason="Its optimizer fails on a TopK between two casts",
    ),
]
