"""Keeps code that the example may not reach from acting on anything outside the trace."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from types import FrameType
from typing import TYPE_CHECKING

from onnxscript_ops.capture.control_flow import bytecode
from onnxscript_ops.capture.control_flow.conversion import current
from onnxscript_ops.capture.effects import calls, events
from onnxscript_ops.capture.effects.snapshot import Place, Snapshot
from onnxscript_ops.capture.tracer.recording import Restart, Unconvertible
from onnxscript_ops.torch_compat import frames
from onnxscript_ops.torch_compat.frames import Owner

if TYPE_CHECKING:
    from onnxscript_ops.capture.control_flow.sites import Site


_CALLING_FROM_C = frozenset(("FileIO", "filter", "map", "partial", "starmap"))


@contextlib.contextmanager
def watched(snapshot: Snapshot) -> Iterator[None]:
    """Add each called function to the snapshot, and stop calls that would have side effects."""
    conversion = current()
    conversion.snapshots.append(snapshot)
    update()
    try:
        yield
    finally:
        conversion.snapshots.pop()


def update() -> None:
    """Switch the vetting of calls on if the example may not reach this code, and else off."""
    events.profile(vet_event if _is_in_doubt() else None)


def _is_in_doubt() -> bool:
    conversion = current()
    return bool(doubted_site() or conversion.swallowed or conversion.has_guessed)


def doubted_site() -> Site | None:
    """The site that forbids side effects now, such as an arm that the example does not take."""
    conversion = current()
    sites = (region.site for region in reversed(conversion.recording.open) if not region.is_taken)
    # Our own branch is the one between a first and a later call, and real calls take both arms.
    doubted = (site for site in sites if frames.owner_of(site.file) is not Owner.TRACER)
    return next(doubted, conversion.skipped_write) if conversion.rewrites else None


def vet_event(frame: FrameType, event: str, called: object) -> None:
    if caller := calls.acting_caller(frame, event, called):
        _stop(frame.f_code if event == "call" else called, caller)


def vet_entry(frame: FrameType) -> None:
    """Have a function rewritten if it may make calls through C, which Python does not report."""
    code = frame.f_code
    if _is_in_doubt() and frames.owner_of(code.co_filename) is Owner.USER:
        given = (x for x in frame.f_locals.values() if type(x) is functools.partial)
        snapshot, names = current().snapshots[-1], {*code.co_names, *code.co_freevars}
        held = (x for x in snapshot.partials if snapshot.name_of(Place(id(x), None)) in names)
        partials = *given, *held
        if _CALLING_FROM_C & {*code.co_names} or any(map(calls.acts, partials)):
            if current().want(code.co_filename, bytecode.first_position(code)):
                raise Restart


def vet(function: object) -> None:
    """Stop a rewritten function's call if it has side effects.

    Python's profiler reports no call of a class or of a partial.
    """
    if _is_in_doubt() and calls.acts(function):
        _stop(function, frames.deciding_frame(outside_torch=True))


def _stop(function: object, caller: FrameType) -> None:
    if current().swallowed is not None:
        if (caller.f_code.co_filename, caller.f_lineno) in (current().acting_lines or ()):
            return  # clean-up that the real call runs too
        current().raise_swallowed()
    is_skipped = calls.is_message(function) or calls.writes_a_file(function)
    if is_skipped and current().want_frame(caller):
        raise Restart  # a rewritten function can leave the call out
    name = getattr(function, "co_name", None) or getattr(function, "__name__", repr(function))
    raise Unconvertible(doubted_site(), f"it calls `{name}`, which may act outside the graph")


def skip_write(site: Site) -> None:
    """Record a skipped write to a file.

    Later calls are vetted, since they might look for that file.
    """
    if current().skipped_write is None:
        current().skipped_write = doubted_site() or site
        update()
