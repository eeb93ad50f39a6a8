"""Tries out a release of PyTorch that we have not tried, before anything is exported with it."""

from __future__ import annotations

import contextvars
import functools
import linecache
import pkgutil
import sys
import types
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch

from onnxscript_ops import versions
from onnxscript_ops.errors import ExportError
from onnxscript_ops.torch_compat import names

_probing = contextvars.ContextVar("probing", default=False)


def require_fit_torch() -> None:
    """Raises ExportError if PyTorch has changed a name or a behaviour that we rely on."""
    if not versions.is_tried_torch(torch.__version__) and not _probing.get():
        if reason := _change_in(str(torch.__version__)):
            raise ExportError(versions.unfit_torch(reason))


@functools.cache
def _change_in(version: str) -> str | None:
    if lacking := names.missing():
        return f"it lacks {', '.join(lacking)}"
    with ThreadPoolExecutor(1) as thread:  # free of the caller's autocast and modes
        return thread.submit(_first_failure).result()


def _first_failure() -> str | None:
    _probing.set(True)
    for name, probe in all_probes().items():
        try:
            with warnings.catch_warnings(action="ignore"), torch.random.fork_rng(devices=[]):
                probe()
        except Exception as error:
            while isinstance(error.__cause__, Exception):
                error = error.__cause__
            summary = " ".join(f"{type(error).__name__}: {error}".split())[:200]
            return f"a trial export that relies on `{name}` fails ({summary})"
    return None


@functools.cache
def all_probes() -> dict[str, Callable[[], None]]:
    """Every probe, by name.

    `cases.py` is loaded as a user's file, since a capture takes none of ours for a model.
    """
    file, module = "<onnxscript_ops probes>", types.ModuleType("probes_of_pytorch")
    source = (pkgutil.get_data(__name__, "cases.py") or b"").decode()
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
    sys.modules[module.__name__] = module
    exec(compile(source, file, "exec", dont_inherit=True), vars(module))
    return module.PROBES
