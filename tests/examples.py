"""Each example of generation is short, and gives PyTorch's own tokens."""

import pathlib
import runpy

import pytest
import torch

EXAMPLES = pathlib.Path(__file__).parents[1] / "examples"


def smollm2(model, prompt, **others):
    return model.generate(torch.tensor([prompt]), max_new_tokens=100)[0].tolist()


def t5(model, source, **others):
    return model.generate(torch.from_numpy(source["input_ids"]), max_new_tokens=100)[0].tolist()


def whisper(model, features, **others):
    settings = {"language": "en", "task": "transcribe", "return_dict_in_generate": True}
    return model.generate(torch.from_numpy(features), **settings).sequences[0].tolist()


@pytest.mark.parametrize("in_pytorch", [smollm2, t5, whisper])
def test_an_example(in_pytorch, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = EXAMPLES / f"{in_pytorch.__name__}.py"
    assert len(path.read_text("utf-8").splitlines()) < 20
    scope = runpy.run_path(str(path))
    *tokens, end = in_pytorch(**scope)
    assert end == scope["model"].generation_config.eos_token_id
    assert scope["generator"].get_sequence(0).tolist() == tokens  # the runtime drops the end token
