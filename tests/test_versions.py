"""A dependency of the wrong version gets a clear message."""

import pathlib
import tomllib

import pytest

from onnxscript_ops import versions


def test_the_ranges_are_those_that_are_declared():
    project = tomllib.loads(
        (pathlib.Path(__file__).parents[1] / "pyproject.toml").read_text("utf-8")
    )
    ranges = {f"{name}>={low},<{high}" for name, (low, high) in versions.RANGES.items()}
    assert ranges <= set(project["project"]["dependencies"])


def test_too_old_is_an_error_and_too_new_a_warning():
    with pytest.raises(ImportError, match=r'torch 2.9.1\+cpu: pip install "torch>=2.13,<2.15"'):
        versions.check("torch", "2.9.1+cpu")
    with pytest.warns(UserWarning, match="not been tried with torch 2.15.0a0"):
        versions.check("torch", "2.15.0a0")
