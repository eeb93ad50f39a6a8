import torch

from tests.consistency.known import aten, xfail

_WITHOUT_GRADIENTS = (
    aten.embedding_bag.default,
    aten.embedding_bag.padding_idx,
    aten._embedding_bag_forward_only.default,
)

ROWS = [
    xfail(
        *_WITHOUT_GRADIENTS,
        aten._embedding_bag.default,
        dtypes=[torch.bfloat16],
        when=lambda call: call["mode"] == 0,
        failure="wrong",
        message=r"^result 1 is torch.int64\[\d+\], expected torch.int64\[0\]",
        reason="The bags are right; offset2bag, which only gradients use, has the length that "
        "torch.export gives it, where PyTorch's kernel leaves it empty",
    ),
    xfail(
        *_WITHOUT_GRADIENTS,
        when=lambda call: call["include_last_offset"],
        failure="wrong",
        message=r"^result [23] is torch.int64\[",
        reason="The bags are right; with include_last_offset, torch.export and PyTorch's kernel "
        "disagree by one on the lengths of the results that only gradients use",
    ),
]
