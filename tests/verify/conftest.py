import pytest

from onnxscript_ops import runtimes


@pytest.fixture(scope="session")
def local():
    """ONNX Runtime in this process, which saves each test the start of another."""
    return runtimes.resolve()
