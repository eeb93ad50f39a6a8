"""From runs on onnxruntime-web 1.31.1, under Node 20."""

import torch

from tests.consistency.known import On, aten, xfail

WEB = On(runtime="web")

ROWS = [
    xfail(
        aten.glu.default,
        aten._scaled_mm.default,
        everywhere=True,
        on=WEB,
        failure="load",
        message="unsupported data type: (16|17|19)",
        reason="A model's inputs and outputs cannot be bfloat16 or float8",
    ),
    xfail(
        aten._scaled_dot_product_attention_math.default,
        aten._scaled_dot_product_cudnn_attention.default,
        aten._scaled_dot_product_efficient_attention.default,
        aten._scaled_dot_product_flash_attention_for_cpu.default,
        aten._scaled_dot_product_fused_attention_overrideable.default,
        aten.scaled_dot_product_attention.default,
        aten.addbmm.default,
        aten.addmm.default,
        aten.fft_ifft.default,
        aten.fft_ihfft.default,
        on=WEB,
        dtypes=[torch.float64],
        failure="wrong",
        reason="Its optimizer fuses a factor into a float64 MatMul, and rounds it to float32",
    ),
    xfail(
        aten.silu.default,
        on=WEB,
        dtypes=[torch.float32],
        when=lambda call: bool((call["self"] < -5).any()),
        failure="wrong",
        reason="Its logistic function has an absolute error, so a small result is coarse",
    ),
    xfail(
        aten.bucketize.Tensor,
        on=WEB,
        dtypes=[torch.bfloat16],
        failure="load",
        message="Could not find an implementation for Pad",
        reason="It has no Pad for bfloat16",
    ),
]
