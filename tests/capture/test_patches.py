"""Each patch of PyTorch: a model that needs it, so that a test fails once PyTorch does without."""

import cProfile
import logging
import math
import pstats

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import randn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from onnxscript_ops import ExportError, export
from onnxscript_ops.capture import tracing
from onnxscript_ops.runtimes import RunError
from onnxscript_ops.torch_adapter import shortcuts
from onnxscript_ops.torch_adapter.patches import PATCHES
from tests import support
from tests.support import DYNAMIC

SPARSE = torch.eye(4).to_sparse()
WEIGHT = torch.ones(4, requires_grad=True)


class Placeholder(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 0 if torch.onnx.is_in_onnx_export() else -x)
    symbolic = staticmethod(lambda g, x: g.op("Neg", x))


def gradient(function):
    @torch.enable_grad()
    def model(x):
        x = x.clone().requires_grad_()
        return torch.autograd.grad(function(x).square().sum(), x)[0]

    return model


def jagged(x):
    return torch.nested.nested_tensor_from_jagged(x, torch.tensor([0, 1, 3])).sum(1)


def scripted():
    unit = torch.jit.CompilationUnit(
        "def f(x):\n  for i in range(x.size(0)):\n    x = x + i\n  return x\n"
    )
    return lambda x: unit.f(x)


def packed(x):
    return pad_packed_sequence(pack_padded_sequence(x, (x[0] * 0 + 2).long()))[0]


def pastes(x):
    a, b = (x[:2, :2] > 0).sum(0)
    y = torch.zeros_like(x)
    y[a : a + 2, b : b + 1] = (x * WEIGHT)[b : b + 2, a : a + 1]
    return y


def by_length(x):
    return x + 1 if x.shape[0] > 6 else x - 1


def assigns_at_a_size(x):
    y = x * 1
    y[:, x[0].argmax().item()] = 0
    return y


def writes_in_a_nested_branch(x):
    y = x * 1
    if x.shape[0] > 2:
        if x.shape[0] > 6:
            y += 1
    return y


class Assigning(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("last", torch.zeros(4))

    def forward(self, x):
        earlier, self.last = self.last, x[0]
        return earlier


def same_padding(x):
    for _ in range(3):
        extra = max((math.ceil(x.shape[0] / 2) - 1) * 2 + 3 - x.shape[0], 0)
        x = F.avg_pool1d(F.pad(x.t(), (extra // 2, extra - extra // 2)), 3, 2).t()
    return x


def layers(x):
    for _ in range(8):
        heads = x.view(1, x.shape[0], 2, 2).transpose(1, 2)
        x = F.scaled_dot_product_attention(heads, heads, heads).transpose(1, 2).reshape(-1, 4)
    return x


NEEDED = {
    "composite_shapes": lambda: lambda x: torch.cov(x.t()),
    "unique_rank": lambda: lambda x: torch.unique_consecutive(x.sign(), dim=-1),
    "lstsq_shapes": lambda: lambda x: torch.linalg.lstsq(x, x + 1).solution,
    "decisions_recorded": lambda: by_length,
    "pieces_counted": lambda: lambda x: x.split(2)[0] * 1,
    "calls_watched": lambda: lambda x: x * torch.equal(x, x),
    "nested_bodies_kept": lambda: writes_in_a_nested_branch,
    "constant_arguments": lambda: lambda x: torch.linspace(0, 1, x.shape[0]),
    "exclusive_or": lambda: lambda x: x + 1 if (x.shape[0] > 6) ^ True else x,
    "spare_symbols": lambda: pastes,
    "subscripts": lambda: assigns_at_a_size,
    "conds": lambda: lambda x: torch.cond(x.sum() > -99, lambda: by_length(x), lambda: x + 0),
    "functions_with_symbolic": lambda: Placeholder.apply,
    "data_attribute": lambda: lambda x: x - x.data.mean(),
    "shapes_as_tensors": lambda: lambda x: x * torch._shape_as_tensor(x)[0],
    "sequence_kernels": lambda: packed,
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
    with pytest.raises((ExportError, AssertionError, RunError)):
        check()


def _is_right(model, example, replay):
    options = {"dynamic": [{0: DYNAMIC}] * 2, "assumptions": "refuse"}
    try:
        support.check(model, *map(randn, example), replay=[[*map(randn, replay)]], **options)
    except (ExportError, AssertionError, RunError):
        return False
    return True


def _keeps_the_earlier_value(capfd):
    with pytest.warns(UserWarning, match="writes to"):
        program = export(Assigning(), torch.ones(2, 4))
    return not program(torch.ones(2, 4))[0].any()


def _says_it_is_exporting(capfd):
    program = support.export(lambda x: x + torch.onnx.is_in_onnx_export(), torch.zeros(()))
    return bool(support.run(program, torch.zeros(()))[0])


def _names_the_innermost_line(capfd):
    (node,) = support.export(torch.sin, randn(2)).model.graph
    (inner,) = support.export(lambda x: x.sin(), randn(2)).model.graph
    return "test_patches.py" in inner.metadata_props["source"] != node.metadata_props["source"]


def _fails_quietly(capfd):
    """PyTorch's handlers hold the stream that there was when it was imported."""
    log, records = logging.getLogger("torch._subclasses.fake_tensor"), []
    log.addHandler(handler := logging.Handler())
    handler.emit = records.append
    try:
        with pytest.raises(ExportError):
            support.export(lambda x: torch.mm(x, x), randn(2, 3))
    finally:
        log.removeHandler(handler)
    return not records and capfd.readouterr() == ("", "")


OBSERVED = {
    "assignments_left_to_us": _keeps_the_earlier_value,
    "empty_axes": lambda _: _is_right(lambda x, y: y * x[:1].shape[0], (0, 3), (2, 1)),
    "no_solving_of_guards": lambda _: _is_right(lambda x, y: x + y, (5, 5), (1, 3)),
    "sizes_read_from_their_tensors": lambda _: _is_right(
        lambda x, y: y / (x + y).shape[0] + (y + x).shape[0], (5, 5), (1, 3)
    ),
    "in_onnx_export": _says_it_is_exporting,
    "innermost_source_lines": _names_the_innermost_line,
    "quiet_failures": _fails_quietly,
}
SAVING_WORK = {
    "short_formulas": same_padding,
    "remembered_arithmetic": layers,
    "no_memory_formats": layers,
    "fewer_cache_entries": layers,
    "remembered_views": layers,
    "code_on_demand": layers,
}


@pytest.mark.parametrize("name", OBSERVED)
def test_the_patch_shows(name, monkeypatch, capfd):
    assert OBSERVED[name](capfd)
    monkeypatch.setattr(PATCHES[name], "enabled", False)
    assert not OBSERVED[name](capfd)


@pytest.mark.parametrize("name", SAVING_WORK)
def test_the_patch_saves_calls(name, monkeypatch):
    def calls():
        for _ in range(2):  # the first run fills caches
            with cProfile.Profile() as profile:
                support.export(SAVING_WORK[name], randn(9, 4), dynamic=[{0: DYNAMIC}])
        return pstats.Stats(profile).total_calls

    patched = calls()
    monkeypatch.setattr(PATCHES[name], "enabled", False)
    assert patched < calls()


def test_every_patch_has_a_test():
    assert {*NEEDED, *OBSERVED, *SAVING_WORK} == set(PATCHES)
    assert set(SAVING_WORK) == {name for name, x in PATCHES.items() if x.only_saves_time}


def test_a_patch_whose_target_is_gone(monkeypatch):
    monkeypatch.setattr(shortcuts, "_ARITHMETIC", ["gone"])
    support.check(torch.sin, randn(3))
    monkeypatch.delattr(torch._subclasses.fake_impls, "_unique")
    with pytest.raises(ExportError, match="lacks what the patch `unique_rank` changes"):
        support.export(torch.sin, randn(3))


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
        functions = pad_packed_sequence, F.interpolate, torch.autograd.functional.jacobian
        return [dict(vars(owner)) for owner in owners], [f.__code__ for f in functions]

    for _ in range(2):  # the first export may import more
        before = state()
        support.export(NEEDED["numpy_methods"](), randn(3))
    assert state() == before
