import torch

from tests.consistency.known import aten, xfail

HALVES = [torch.float16, torch.bfloat16]

ROWS = [
    xfail(
        aten._native_batch_norm_legit_functional.default,
        aten._batch_norm_with_update_functional.default,
        dtypes=HALVES,
        failure="wrong",
        message=r"is torch\.float32\[\d+\], expected",
        reason="The new running statistics are float32, as torch.export declares them",
    ),
    xfail(
        aten._weight_norm_interface.default,
        dtypes=[torch.float16],
        failure="wrong",
        message=r"result 1 is torch\.float16",
        pytorch="<2.16",
        reason="The norm is float16, as torch.export declares it",
    ),
    xfail(
        aten.lstm.input,
        aten.gru.input,
        aten.rnn_tanh.input,
        dtypes=[torch.complex64, torch.complex128],
        failure="refused",
        message="complex",
        reason="Recurrent networks are translated for real tensors only",
    ),
]
