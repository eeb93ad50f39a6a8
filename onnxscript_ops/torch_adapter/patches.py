"""The register of what we change in PyTorch for the length of a capture.

`tests/capture/test_patches.py` has a case for each patch, which fails once PyTorch does without it.
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch

from onnxscript_ops.errors import ExportError


@dataclasses.dataclass
class Patch:
    """Calling it gives the context in which it holds."""

    name: str
    reason: str
    manager: Callable[..., contextlib.AbstractContextManager[Any]]
    only_saves_time: bool
    enabled: bool = True

    @contextlib.contextmanager
    def __call__(self, *args: Any) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            try:
                if self.enabled:
                    stack.enter_context(self.manager(*args))
            except (AttributeError, KeyError) as error:
                if not self.only_saves_time:
                    raise ExportError(
                        f"torch {torch.__version__} lacks what the patch `{self.name}` changes "
                        f"({error}): install a version that onnxscript-ops declares."
                    ) from error
            yield


PATCHES: dict[str, Patch] = {}


def patch(reason: str, *, only_saves_time: bool = False) -> Callable[[Callable[..., Any]], Patch]:
    """Registers a generator that changes PyTorch, yields once, and undoes the change."""

    def register(generator: Callable[..., Iterator[None]]) -> Patch:
        name, manager = generator.__name__, contextlib.contextmanager(generator)
        PATCHES[name] = Patch(name, reason, manager, only_saves_time)
        return PATCHES[name]

    return register


@contextlib.contextmanager
def kernels_installed(kernels: list[tuple[Any, Any, Callable[..., Any]]]) -> Iterator[None]:
    """Each entry is an overload, a dispatch key, and the kernel that it has meanwhile."""
    with contextlib.ExitStack() as stack:
        for op, key, kernel in kernels:
            stack.enter_context(mock.patch.dict(op.py_kernels, {key: kernel}))
            op._dispatch_cache.clear()
            stack.callback(op._dispatch_cache.clear)
        yield
