"""Captures a model again and again, until each of its decisions is in the graph or is checked."""

from __future__ import annotations

import traceback
from collections.abc import Callable

from torch.export import ExportedProgram

from onnxscript_ops import torch_adapter
from onnxscript_ops.capture import control_flow
from onnxscript_ops.capture.control_flow import Conversion, Restart
from onnxscript_ops.capture.heap import Heap
from onnxscript_ops.torch_adapter import symbols, tracing
from onnxscript_ops.torch_adapter.recording import Unconvertible

#: After a failure that names no site, the last ones used are given up: so many, and then all.
_MOST_SUSPECTS = 6


def until_settled(
    trace: Callable[[], ExportedProgram], heap: Heap, conversion: Conversion
) -> ExportedProgram:
    """Raises what the first capture that could go no further has raised."""
    first_error: Exception | None = None
    failures = 0
    while True:
        try:
            with (
                conversion.attempt() as recording,
                control_flow.converted(conversion),
                tracing.self_contained(recording),
            ):
                program = trace()
            if not conversion.wants_more:
                program.graph_module.meta[tracing.SELF_CONTAINED] = recording.ledger.in_bodies
                if env := torch_adapter.fake_mode_of(program.graph).shape_env:
                    symbols.declare_ours(program, env)
                return program
        except Restart:
            pass
        except Unconvertible as refusal:
            if not conversion.wants_more:
                conversion.abandon(refusal.site, refusal.reason)
        except Exception as error:
            if isinstance(error, tracing.FixedAxis) and not conversion.wants_more:
                raise
            if not conversion.wants_more and not conversion.want_frames_of(error):
                first_error, failures = first_error or error, failures + 1
                used = [site for site in conversion.used if site not in conversion.abandoned]
                if not used:
                    raise first_error  # noqa: B904
                summary = traceback.format_exception_only(error)[0].splitlines()[0][:200]
                for site in set(used[-1 if failures <= _MOST_SUSPECTS else 0 :]):
                    conversion.abandon(site, f"the code after it then fails ({summary})")
        heap.undo()
