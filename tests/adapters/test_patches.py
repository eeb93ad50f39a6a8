"""Each of the adapters' patches of PyTorch: a model that needs it, and that fails without it."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import randn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint

from onnxscript_ops import ExportError
from onnxscript_ops.capture import tracing
from onnxscript_ops.torch_adapter.patches import PATCHES
from tests import support
from tests.support import DYNAMIC

SPARSE = torch.eye(4).to_sparse()


class Placeholder(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 0 if torch.onnx.is_in_onnx_export() else -x)
    symbolic = staticmethod(lambda g, x: g.op("Neg", x))


def rows(x):
    return x.view(x.size(0), -1) / x.size(0)


def gradient(function):
    @torch.enable_grad()
    def model(x):
        x = x.clone().requires_grad_()
        return torch.autograd.grad(function(x).square().sum(), x)[0]

    return model


def jagged(x):
    return torch.nested.nested_tensor_from_jagged(x, torch.tensor([0, 1, 3])).sum(1)


def scripted():
    helper = torch.jit.script(rows)
    return lambda x: helper(x)


NEEDED = {
    "functions_with_symbolic": lambda: Placeholder.apply,
    "data_attribute": lambda: lambda x: x - x.data.mean(),
    "no_checkpointing": lambda: lambda x: checkpoint(torch.sin, x, use_reentrant=True),
    "shapes_as_tensors": lambda: lambda x: x * torch._shape_as_tensor(x)[0],
    "sequence_kernels": lambda: lambda x: pad_sequence([x, x[:2]]),
    "sparse_constants": lambda: lambda x: torch.sparse.mm(SPARSE, x.T),
    "numpy_methods": lambda: lambda x: torch.from_numpy(np.tanh(x.numpy())),
    "torchscript_calls": scripted,
    "jagged_tensors": lambda: lambda x: jagged(x[:3]),
    "function_transforms": lambda: torch.vmap(torch.sin),
    "backward_passes": lambda: gradient(lambda x: F.linear(x, x).tanh()),
    "kernels_for_dynamic_sizes": lambda: torch.vmap(torch.func.grad(lambda x: x[1:].sum())),
    "kernels_that_differentiate": lambda: gradient(lambda x: F.pad(x, (1, 1), "replicate")),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", NEEDED)
def test_the_patch_is_needed(name, monkeypatch):
    def check():
        options = {"dynamic": [{0: DYNAMIC}], "replay": [[randn(7, 4)]], "assumptions": "refuse"}
        support.check(NEEDED[name](), randn(5, 4), **options)

    monkeypatch.setattr(tracing, "_strictly", lambda trace: None)
    check()
    monkeypatch.setattr(PATCHES[name], "enabled", False)
    with pytest.raises((ExportError, AssertionError)):
        check()


def test_pytorch_is_left_as_it_was():
    def state():
        owners = (
            torch,
            torch.Tensor,
            torch.autograd.Function,
            torch.nn.LSTM,
            torch.ScriptFunction,
            np,
        )
        functions = pad_sequence, checkpoint.__wrapped__, torch.autograd.functional.jacobian
        return [dict(vars(owner)) for owner in owners], [f.__code__ for f in functions]

    for _ in range(2):  # the first export may import more
        before = state()
        support.export(NEEDED["numpy_methods"](), randn(3))
    assert state() == before
