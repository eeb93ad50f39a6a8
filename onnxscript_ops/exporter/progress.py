"""Shows on a terminal how far a long export has come."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import tqdm

_QUIET_SECONDS = 1.0


@contextlib.contextmanager
def stage(
    name: str, verbose: bool | None, total: int | None = None, unit: str = "nodes"
) -> Iterator[Callable[[], Any]]:
    """Yields a function to call after each step. By default only a terminal is written to."""
    on_terminal = sys.stderr is not None and sys.stderr.isatty()
    if verbose and not on_terminal:
        print(f"onnxscript_ops: {name}", file=sys.stderr)
    if verbose is False or not on_terminal:
        yield lambda: None
        return
    layout = None if total else "{desc}: {elapsed}"
    delay = 0 if verbose else _QUIET_SECONDS
    done = threading.Event()
    with tqdm.tqdm(
        desc=name,
        total=total,
        unit=f" {unit}",
        bar_format=layout,
        delay=delay,
        miniters=0,
        leave=bool(verbose),
    ) as bar:

        def keep_the_clock_running() -> None:
            while not done.wait(0.5):
                bar.update(0)

        clock = threading.Thread(target=keep_the_clock_running, daemon=True)
        clock.start()
        try:
            yield bar.update
        finally:
            done.set()
            clock.join()
