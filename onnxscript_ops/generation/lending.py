"""Replaces an attribute for the length of a block."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def lent(owner: object, name: str, value: object) -> Iterator[None]:
    """Set an attribute in the instance's dictionary, where it also hides a module's buffer."""
    held = vars(owner)
    earlier = {name: held[name]} if name in held else {}
    held[name] = value
    try:
        yield
    finally:
        del held[name]
        held.update(earlier)
