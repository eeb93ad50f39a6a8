"""Whole models go through `export`, and give PyTorch's numbers at other sizes."""

import functools

import pytest
import torch

import onnxscript_ops
from benchmarks import sweep, verdicts
from benchmarks.case import load
from benchmarks.cases import models

#: Where the sweep's rule leaves a model too large for a quick test.
SMALLER = {
    "llama": {"num_hidden_layers": 2},
    "mixtral": {"num_hidden_layers": 2},
    "swin": {"embed_dim": 12, "depths": [2, 2], "num_heads": [2, 2], "window_size": 4},
    "wav2vec2": {"num_hidden_layers": 2, "conv_dim": [16] * 7},
}


@pytest.mark.parametrize("architecture", ["llama", "mixtral", "swin", "wav2vec2", "clip"])
def test_a_shrunk_architecture(architecture):
    build = functools.partial(sweep.build, architecture, **SMALLER.get(architecture, {}))
    status, detail = verdicts.judge(build, verdicts.EXPORTERS["ours"])
    assert status == "ok", detail


@pytest.mark.parametrize("name", ["minilm", "t5_small"])
@pytest.mark.slow
def test_a_pretrained_model_as_it_is_loaded(name):
    torch.manual_seed(0)
    case = getattr(models, f"case_{name}")()
    case.model.requires_grad_(True)
    program = onnxscript_ops.export(case.model, case.args, dynamic_shapes=case.dynamic_shapes)
    case.check(load(program.model_proto.SerializeToString()))
