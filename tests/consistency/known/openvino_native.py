"""From runs on OpenVINO 2026.5.1 itself, on a CPU."""

import torch

from tests.consistency.known import On, aten, skip, xfail
from tests.consistency.known.openvino import (
    expand_of_an_empty_tensor,
    faults_of_openvino,
    has_an_empty_tensor,
)

OPENVINO = On(runtime="openvino")
DOUBLES = (torch.float64, torch.complex128)


def has_doubles(call):
    values = (*call.tensors, *call.expected.results)
    return any(getattr(x, "dtype", None) in DOUBLES for x in values)


ROWS = [
    *faults_of_openvino(OPENVINO),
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
        aten.linalg_eig.default,
        aten.special_zeta.self_scalar,
        aten.pdist.default,
        on=OPENVINO,
        modes=["dynamic"],
        failure="wrong",
        message="differ, first",
        reason="It computes the graph's float64 steps in float32",
    ),
    xfail(
        aten.fft_fft.default,
        everywhere=True,
        on=OPENVINO,
        modes=["dynamic"],
        failure="load",
        message="FFT op input element type must be",
        reason="It has no DFT in float64, which a transform of dynamic length takes",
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
    expand_of_an_empty_tensor(aten.pow.Tensor_Tensor, OPENVINO),
    xfail(
        aten.cauchy_.default,
        everywhere=True,
        on=OPENVINO,
        failure="load",
        message=r"Random\w+Like-\d+ with a message",
        reason="It cannot convert RandomUniformLike with a dtype other than float32",
    ),
    xfail(
        aten.special_zeta.default,
        aten.special_zeta.other_scalar,
        on=OPENVINO,
        failure="wrong",
        message=r"first 3\.40282\d+e\+38, expected inf",
        reason="It makes an infinite float64 constant finite",
    ),
    xfail(
        aten.var.dim,
        aten.std_mean.dim,
        on=OPENVINO,
        dtypes=[torch.complex64],
        failure="wrong",
        message=r"first 0\.0,",
        reason="It leaves zeros in a sum of squares over a middle axis",
    ),
    xfail(
        aten.polygamma.default,
        aten.special_polygamma.default,
        on=OPENVINO,
        failure="load",
        message="not enough registers",
        reason="It fuses a long formula into one kernel, and cannot compile that",
    ),
    xfail(
        aten.scatter_add.default,
        everywhere=True,
        on=OPENVINO,
        opsets=range(11, 16),
        failure="run",
        message="must have equal or intersecting dimensions",
        reason="GatherElements takes no index that is smaller than the data on another axis",
    ),
    xfail(
        aten._grouped_mm.default,
        on=OPENVINO,
        failure="load",
        message="Accessing out-of-range dimension",
        reason="It cannot convert this Loop",
    ),
    skip(
        aten.take.default,
        aten.pdist.default,
        aten._pdist_forward.default,
        on=OPENVINO,
        when=has_an_empty_tensor,
        reason="It divides by zero, and crashes",
    ),
    skip(
        aten.__rshift__.Tensor,
        on=OPENVINO,
        dtypes=[torch.int8],
        reason="It divides by zero, and crashes",
    ),
    skip(
        aten.special_chebyshev_polynomial_v.x_scalar,
        aten.special_chebyshev_polynomial_w.x_scalar,
        aten.special_shifted_chebyshev_polynomial_t.x_scalar,
        aten.special_shifted_chebyshev_polynomial_u.x_scalar,
        aten.special_shifted_chebyshev_polynomial_v.x_scalar,
        aten.special_shifted_chebyshev_polynomial_w.x_scalar,
        on=OPENVINO,
        dtypes=[torch.float64],
        reason="It hangs",
    ),
    skip(
        aten.upsample_bicubic2d.default,
        on=OPENVINO,
        dtypes=[torch.float64, torch.uint8],
        opsets=[11],
        reason="It hangs",
    ),
]
