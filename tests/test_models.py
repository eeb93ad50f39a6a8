"""Whole models go through `export`, and give PyTorch's numbers at other sizes."""

import pytest
import torch

import onnxscript_ops
from benchmarks import sweep
from benchmarks.case import load
from benchmarks.cases import models


@pytest.mark.parametrize("architecture", ["llama", "mixtral", "swin", "wav2vec2", "clip"])
def test_a_shrunk_architecture(architecture):
    status, detail = sweep.verdict(architecture)
    assert status == "ok", detail


@pytest.mark.parametrize("name", ["minilm", "t5_small"])
def test_a_pretrained_model_as_it_is_loaded(name):
    torch.manual_seed(0)
    case = getattr(models, f"case_{name}")()
    case.model.requires_grad_(True)
    program = onnxscript_ops.export(case.model, case.args, dynamic_shapes=case.dynamic_shapes)
    case.check(load(program.model_proto.SerializeToString()))
