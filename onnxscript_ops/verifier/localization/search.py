"""From "the outputs differ" to the smallest pieces that are wrong on their own.

1. Scan: every operator alone, on the reference's inputs, so that none inherits an error.
2. Run what is left, optimized. If it agrees, every fault has been found.
3. Otherwise the fault needs several operators together, and looking at the values between them
   would hide it. Cut the graph into ever wider windows until one disagrees, and shrink that.
"""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Iterator, Sequence

import tqdm

from onnxscript_ops.verifier.difference import Difference, worst
from onnxscript_ops.verifier.localization.attribution import origin_of_fault
from onnxscript_ops.verifier.localization.probe import Probe
from onnxscript_ops.verifier.onnx_graph.graph import Piece
from onnxscript_ops.verifier.references.provenance import Origin

# Operators with several right results: the signs of factors, the order of ties.
_CHOOSING = re.compile(r"svd|eig|_qr|sort|topk|kthvalue|median|\.mode\.", re.IGNORECASE)
_FIRST_WIDTH = 4
_SHRINK_BUDGET = 150  # sessions for one fault; the piece that is left still disagrees


@dataclasses.dataclass(frozen=True)
class Fault:
    steps: tuple[Piece, ...]
    piece: Piece
    difference: Difference
    origin: Origin
    whole_file: bool = False  # it shows only in the file as it is, and in no piece


class Search:
    def __init__(self, probe: Probe, progress: tqdm.tqdm) -> None:
        self.probe, self._progress = probe, progress
        self.own_error: dict[Piece, Difference] = {}  # of each step, after `scan`
        self.rounding = 0.0  # the relative error of what is left, once shown to be only rounding
        self._remaining = [s for s in probe.steps if not probe.reference.is_random(s)]

    def faults(self, harmless_too: bool = True) -> list[Fault]:
        found = self.scan()
        doubtful = [
            f for f in found if _is_a_choice(f) or (self._is_slight(f) and not harmless_too)
        ]
        if doubtful and self._harmless([step for fault in doubtful for step in fault.steps]):
            return [fault for fault in found if fault not in doubtful]
        while self._remaining and (more := self._among_several()):
            found += more
        return sorted(found, key=lambda fault: fault.piece.nodes[-1:])

    def scan(self) -> list[Fault]:
        probe, steps = self.probe, self.probe.steps
        found = []
        self._stage("each operator alone", len(steps))
        for step, outcome in zip(steps, probe.run(steps, optimize=False)):
            differences = probe.differences(step, outcome)
            self.own_error[step] = worst(differences)
            probe.note_roughness(step, differences)
            # Confirmed alone, as its neighbours in the session may have been the cause.
            if probe.fault(step, differences) and (difference := probe.test(step, optimize=False)):
                found.append(self._take([step], step, difference))
            self._progress.update()
        return self._independent(found)

    def _is_slight(self, fault: Fault) -> bool:
        """Whether a fault is just over the tolerance, as a fast but sound algorithm can be."""
        probe = self.probe
        rtol, _ = probe.tolerance.bounds(probe.reference.values[fault.piece.outputs[0]])
        return fault.difference.relative < 10 * rtol

    def _harmless(self, steps: list[Piece]) -> bool:
        """Whether the rest of the graph agrees, up to rounding, with these steps left in."""
        rest = self.probe.join(self._remaining + steps)
        (outcome,) = self.probe.run([rest], optimize=True)
        return self._beyond_rounding(rest, self.probe.differences(rest, outcome)) is None

    def _beyond_rounding(self, rest: Piece, differences: list[Difference]) -> Difference | None:
        self._stage("sensitivity to rounding", 1)
        difference = self.probe.fault(rest, differences)
        if difference is None:
            self.rounding = worst(differences).relative
        return difference

    def _among_several(self) -> list[Fault]:
        probe, rest = self.probe, self.probe.join(self._remaining)
        self._stage("the rest of the graph", 1)
        (outcome,) = probe.run([rest], optimize=True)
        differences = probe.differences(rest, outcome)
        if worst(differences).agrees:
            return []
        # Narrow windows come before the test for rounding, which is coarse on a whole model.
        if found := self._in_windows(_FIRST_WIDTH):
            return found
        difference = self._beyond_rounding(rest, differences)
        if difference is None:
            return []
        width = _FIRST_WIDTH
        while (width := 4 * width) < len(self._remaining):
            if found := self._in_windows(width):
                return found
        return [self._shrink(self._remaining, rest, difference)]

    def _in_windows(self, width: int) -> list[Fault]:
        """Search windows of this width.

        A second pass is shifted by half, so that no short run of steps is cut both times.
        """
        probe, found = self.probe, []
        for start in (0, -width // 2):
            steps = self._remaining
            windows = [steps[max(i, 0) : i + width] for i in range(start, len(steps), width)]
            windows = [window for window in windows if window]
            pieces = [probe.join(window) for window in windows]
            self._stage(f"windows of {width} operators", len(pieces))
            for window, piece, outcome in zip(windows, pieces, probe.run(pieces, optimize=True)):
                suspect = probe.fault(piece, probe.differences(piece, outcome))
                if suspect and (difference := probe.test(piece, optimize=True)):
                    found.append(self._shrink(window, piece, difference))
                self._progress.update()
        return found

    def _shrink(self, steps: list[Piece], piece: Piece, difference: Difference) -> Fault:
        """Delta debugging: drop ever shorter runs of steps while the rest still disagrees."""
        budget, length = _SHRINK_BUDGET, len(steps)
        while length > 1 and len(steps) > 1:
            length, start = (min(length, len(steps)) + 1) // 2, 0
            while start < len(steps) > length and budget:
                fewer = steps[:start] + steps[start + length :]
                budget -= 1
                if smaller := next(self._disagreeing(fewer), None):
                    steps, (piece, difference) = fewer, smaller
                else:
                    start += length
        return self._take(steps, piece, difference)

    def _disagreeing(self, steps: list[Piece]) -> Iterator[tuple[Piece, Difference]]:
        for piece in dict.fromkeys(self.probe.join(steps, way) for way in ("sinks", "boundary")):
            if difference := self.probe.test(piece, optimize=True):
                yield piece, difference

    def _take(self, steps: Sequence[Piece], piece: Piece, difference: Difference) -> Fault:
        """Make a fault of these steps, whose results come from the reference from now on."""
        self._remaining = [step for step in self._remaining if step not in steps]
        first = next((step for step in steps if step.nodes), None)
        reference = self.probe.reference
        if first is not None and len(steps) == 1:
            origin = origin_of_fault(self.probe, first)
        elif first is not None:
            origin = reference.origin(first.nodes[-1])
        else:  # a folded constant, or an input that is handed straight on
            origin = [Origin("Identity"), *reference.origins(piece)][-1]
        return Fault(tuple(steps), piece, difference, origin)

    def _independent(self, faults: list[Fault]) -> list[Fault]:
        """The faults, with those of one cause merged.

        One fault can spoil several steps: the results of one operator, or the readers of a value
        that the reference does not know, and that no sound step reads.
        """
        reference = self.probe.reference
        spoilt = {fault.piece for fault in faults}
        cleared = {index for step in self.probe.steps if step not in spoilt for index in step.nodes}
        own = {fault.origin for fault in faults}

        def common_cause(fault: Fault, other: Fault) -> Origin | None:
            if fault.origin.fx_node and fault.origin == other.origin:
                return fault.origin
            shared = sorted(set(fault.piece.nodes) & set(other.piece.nodes) - cleared)
            computed = [i for i in shared if self.probe.graph.nodes[i].op_type != "Constant"]
            origins = [origin for origin in map(reference.origin, computed) if origin not in own]
            # Where the reference has the result, `origin_of_fault` has tried it already.
            untried = [origin for origin in origins if reference.result_of(origin) is None]
            return untried[-1] if untried and fault.difference.gave_results else None

        kept: list[Fault] = []
        for fault in faults:
            for position, other in enumerate(kept):
                if cause := common_cause(fault, other):
                    steps = other.steps + fault.steps
                    kept[position] = dataclasses.replace(other, steps=steps, origin=cause)
                    break
            else:
                kept.append(fault)
        return kept

    def _stage(self, name: str, total: int) -> None:
        self._progress.set_description(name, refresh=False)
        self._progress.n, self._progress.total = 0, total
        self._progress.update(0)


def _is_a_choice(fault: Fault) -> bool:
    return fault.difference.symptom == "values" and bool(_CHOOSING.search(fault.origin.op))
