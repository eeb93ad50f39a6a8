"""Decides whether a graph may forget what the model writes."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

from torch.export import ExportedProgram

from onnxscript_ops.capture import comparison
from onnxscript_ops.capture.effects.snapshot import holds_traced
from onnxscript_ops.capture.overrides import draws
from onnxscript_ops.capture.reference import Caller, Reference
from onnxscript_ops.capture.state import probes
from onnxscript_ops.capture.state.histories import histories
from onnxscript_ops.capture.state.lasting import Write


@dataclasses.dataclass
class Review:
    """Each `by_` method returns the writes that it finds a later call's results to depend on."""

    #: The writes of the last trace.
    writes: list[Write]
    reference: Reference | None
    #: Traces a later call, with probes for these writes.
    trace_later: Callable[[list[Write], probes.Answers], ExportedProgram]

    def refuse_frozen_draws(self, lines: list[tuple[str, int] | None]) -> None:
        if lines and self._by_probes([Write("", lines[0], False, None, is_a_draw=True)]):
            raise draws.refusal(lines[0])

    def by_the_second_call(self) -> list[Write]:
        real = self.reference
        if real is None or not real.calls[1:] or comparison.difference(*real.calls) is None:
            return []
        if real.has_drawn or not real.written:
            raise draws.refusal(None)
        return self._of_real_calls()

    def by_the_traces(self) -> list[Write]:
        read = [write for write in self.writes if write.varies and write.is_read]
        assigned = [write for write in self.writes if write.assignment]
        if any(holds_traced(write.assignment[2]) for write in assigned if not write.varies):  # type: ignore[index]
            assigned = [write for write in assigned if write.varies]  # the caches are filled again
        return read or self._by_probes(assigned)

    def by_other_inputs(self, program: ExportedProgram, caller: Caller) -> list[Write]:
        """The last resort for what looks like a cache: real calls on other inputs first."""
        if (real := self.reference) and real.calls and (self.writes or real.written):
            for history in histories(program, caller.example.opened):
                results = caller.after(history)
                if results is not None and comparison.difference(real.calls[0], results):
                    varying = [write for write in self.writes if write.varies]
                    return varying or self.writes or self._of_real_calls()
        return []

    def _by_probes(self, writes: list[Write]) -> list[Write]:
        if not (varying := [write for write in writes if write.varies]):
            return []
        try:
            read = probes.first_read(lambda answers: self.trace_later(writes, answers))
        except Exception:  # a probe reached code that needs a real value
            return varying
        return [read] if read else []

    def _of_real_calls(self) -> list[Write]:
        written = self.reference.written.values() if self.reference else ()
        return [Write(path, line, True, None) for path, line in written]
