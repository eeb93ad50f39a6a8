"""Each patch of PyTorch: a model that needs it, so that a test fails once PyTorch does without."""

import cProfile
import logging
import math
import pstats
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from onnxruntime.capi import onnxruntime_pybind11_state as runtime_errors
from torch import randn
from torch.nn.utils.rnn import pad_packed_sequence

from onnxscript_ops import ExportError, export
from onnxscript_ops.capture.tracer import shortcuts
from onnxscript_ops.exporter import probes
from onnxscript_ops.torch_compat import new_fake_mode
from onnxscript_ops.torch_compat.patches import PATCHES
from onnxscript_ops.torch_compat.private import FakeTensorMode
from tests import support
from tests.support import DYNAMIC

PROBES = probes.all_probes()
RUN_ERRORS = (runtime_errors.Fail, runtime_errors.InvalidArgument, runtime_errors.RuntimeException)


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


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", [name for name in PROBES if not PATCHES[name].only_saves_time])
def test_the_probe_needs_its_patch(name, monkeypatch):
    PROBES[name]()
    if PATCHES[name].is_due:  # or else this release of PyTorch has just done without it
        monkeypatch.setattr(PATCHES[name], "enabled", False)
        with pytest.raises((ExportError, AssertionError, *RUN_ERRORS)):
            PROBES[name]()


def _traces_in_python(capfd):
    """Whatever PyTorch is set to do."""
    is_set = {"use_cpp_fake_tensor": True} if PATCHES["python_fake_tensors"].is_due else {}
    with torch._dynamo.config.patch(is_set):
        return type(new_fake_mode()) is FakeTensorMode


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


def _restores_an_array(capfd):
    def model(x):
        x.numpy()[0] = 7
        return x * 2

    with warnings.catch_warnings(action="ignore"):
        export(model, x := torch.zeros(2))
    return not x.any()


OBSERVED = {
    "arrays_journaled": _restores_an_array,
    "python_fake_tensors": _traces_in_python,
    "quiet_failures": _fails_quietly,
}
SAVING_WORK = {
    "short_formulas": same_padding,
    "remembered_arithmetic": layers,
    "no_memory_formats": layers,
    "fewer_cache_entries": layers,
    "remembered_views": layers,
    "remembered_results": layers,
    "proofs_not_sought": layers,
    "plain_bookkeeping": layers,
    "code_on_demand": layers,
}


@pytest.mark.parametrize("name", OBSERVED)
def test_the_patch_shows(name, monkeypatch, capfd):
    assert OBSERVED[name](capfd)
    monkeypatch.setattr(PATCHES[name], "enabled", False)
    assert OBSERVED[name](capfd) != PATCHES[name].is_due


@pytest.mark.parametrize("name", SAVING_WORK)
@pytest.mark.slow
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
    assert {*PROBES, *OBSERVED, *SAVING_WORK} == set(PATCHES)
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
        support.export(lambda x: torch.from_numpy(np.tanh(x.numpy())), randn(3))
    assert state() == before
