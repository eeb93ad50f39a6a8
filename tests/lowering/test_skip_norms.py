"""A residual sum and its RMS norm become one of ONNX Runtime's own kernels."""

import torch
from torch import nn, randn

from tests.support import DYNAMIC, check, op_types


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.RMSNorm(64), nn.RMSNorm(64, eps=0.1)
        for scale in self.parameters():
            nn.init.normal_(scale)

    def forward(self, x):
        y = x + x.sin()
        z = y + self.first(y)
        return self.first(z), self.second(z), z, self.first(x + x[:1])


def test_only_one_norm_of_a_sum_that_does_not_broadcast_is_fused():
    torch.manual_seed(0)
    others = [[randn(1, 1, 64)], [randn(3, 5, 64)], [randn(2, 0, 64)]]
    options = {"target": "onnxruntime-contrib", "opset_version": 23}
    axes = [{0: DYNAMIC, 1: DYNAMIC}]
    program = check(Residual().eval(), randn(2, 3, 64), replay=others, dynamic=axes, **options)
    counts = op_types(program)
    assert (counts["SkipSimplifiedLayerNormalization"], counts["RMSNormalization"]) == (2, 2)
