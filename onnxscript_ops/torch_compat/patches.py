"""The register of what we change in PyTorch for the length of a capture.

A patch has a probe in `exporter/probes/cases.py`, which shows that it takes effect. The tests run
each without its patch too, and so fail once PyTorch does without it.
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

from onnxscript_ops import versions
from onnxscript_ops.errors import ExportError


@dataclasses.dataclass
class Patch:
    """One temporary change to PyTorch. Calling it gives the context in which the change holds."""

    name: str
    reason: str
    manager: Callable[..., contextlib.AbstractContextManager[Any]]
    only_saves_time: bool
    #: False on a release of PyTorch from before the change that calls for it.
    is_due: bool
    enabled: bool = True

    @contextlib.contextmanager
    def __call__(self, *args: Any) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            try:
                if self.enabled and self.is_due:
                    stack.enter_context(self.manager(*args))
            except (AttributeError, KeyError) as error:
                if not self.only_saves_time:
                    lack = f"it lacks what the patch `{self.name}` changes ({error})"
                    raise ExportError(versions.unfit_torch(lack)) from error
            yield


PATCHES: dict[str, Patch] = {}


def patch(
    reason: str, *, only_saves_time: bool = False, is_due: bool = True
) -> Callable[[Callable[..., Any]], Patch]:
    """Registers a generator that changes PyTorch, yields once, and undoes the change."""

    def register(generator: Callable[..., Iterator[None]]) -> Patch:
        name, manager = generator.__name__, contextlib.contextmanager(generator)
        PATCHES[name] = Patch(name, reason, manager, only_saves_time, is_due)
        return PATCHES[name]

    return register


@contextlib.contextmanager
def kernels_installed(kernels: list[tuple[Any, Any, Callable[..., Any]]]) -> Iterator[None]:
    """Install kernels while the context is open.

    Each entry is `(overload, dispatch key, kernel)`.
    """
    with contextlib.ExitStack() as stack:
        for op, key, kernel in kernels:
            stack.enter_context(mock.patch.dict(op.py_kernels, {key: kernel}))
            op._dispatch_cache.clear()
            stack.callback(op._dispatch_cache.clear)
        yield
