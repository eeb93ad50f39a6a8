import logging

import pytest
import torch

from onnxscript_ops import runtimes
from tests.consistency.plan import Selection
from tests.consistency.trials import Runner

#: Seconds of silence after which a runtime in another process counts as hung.
PATIENCE = 60


@pytest.fixture(autouse=True)
def _quiet():
    """PyTorch logs a traceback for each call that it cannot trace, which would bury a report."""
    logging.disable(logging.ERROR)
    yield
    logging.disable(logging.NOTSET)


@pytest.fixture(scope="session")
def runner(pytestconfig):
    option = pytestconfig.option
    try:
        runtime = runtimes.resolve(option.runtime, isolate=option.isolate, timeout=PATIENCE)
    except runtimes.UnavailableError as error:
        pytest.exit(str(error), returncode=pytest.ExitCode.USAGE_ERROR)
    with runtime:
        yield Runner(runtime, option.target)


@pytest.fixture(scope="session")
def selection(pytestconfig):
    option = pytestconfig.option
    return Selection(
        option.full,
        tuple(getattr(torch, name) for name in option.dtype),
        tuple(option.mode),
        tuple(option.opset),
        option.sample,
        option.seed,
    )
