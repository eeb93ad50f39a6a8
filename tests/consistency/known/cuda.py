"""From runs on the CUDA provider of ONNX Runtime 1.32, with use_tf32=0, on an NVIDIA H200."""

import torch

from tests.consistency.known import On, aten, xfail

CUDA = On(runtime="onnxruntime", provider="CUDA")

ROWS = [
    xfail(
        aten.index_put.default,
        aten.trapezoid.x,
        everywhere=True,
        on=CUDA,
        failure="run",
        message="Can't reduce on dim with value of 0",
        reason="The provider cannot reduce an empty axis",
    ),
    xfail(
        aten.group_norm.default,
        aten.native_group_norm.default,
        on=CUDA,
        when=lambda call: call["eps"] < 0,
        failure="wrong",
        reason="The provider does not honour a negative epsilon",
    ),
    xfail(
        aten.scaled_dot_product_attention.default,
        aten._scaled_dot_product_flash_attention_for_cpu.default,
        on=CUDA,
        dtypes=[torch.float16],
        failure="wrong",
        reason="The scores are rounded to float16, where PyTorch's fused kernel keeps float32",
    ),
    xfail(
        aten.rms_norm.default,
        on=CUDA,
        dtypes=[torch.bfloat16],
        opsets=range(14, 23),
        failure="load",
        message="SimplifiedLayerNormalization",
        reason="The optimizer fuses it into a kernel that does not exist for these types",
    ),
    xfail(
        aten.linalg_tensorsolve.default,
        on=CUDA,
        dtypes=[torch.float32],
        failure="wrong",
        reason="One sample is off by 6e-5 of its size, which is more than the tolerance",
    ),
]
