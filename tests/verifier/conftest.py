import pytest

from onnxscript_ops import runtimes
from onnxscript_ops.verifier.localization.blame import Witnesses


@pytest.fixture(scope="session")
def local():
    """ONNX Runtime in this process, which saves each test the start of another."""
    return runtimes.resolve()


@pytest.fixture(autouse=True)
def witnesses_in_this_process(monkeypatch):
    """For the same reason. The command line's tests start them as a user's run does."""
    monkeypatch.setattr(Witnesses, "_start", lambda self, spec: runtimes.resolve(spec))
