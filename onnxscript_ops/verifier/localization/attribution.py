"""Which operator is wrong, in a step that an exporter has made out of several."""

from __future__ import annotations

import torch

from onnxscript_ops import runtimes
from onnxscript_ops.verifier.difference import measure, measure_form, worst
from onnxscript_ops.verifier.localization.probe import Probe
from onnxscript_ops.verifier.onnx_graph.graph import Piece, Values
from onnxscript_ops.verifier.references.provenance import Origin


def origin_of_fault(probe: Probe, step: Piece) -> Origin:
    """The last operator, unless putting an earlier one's right result in mends the step.

    No value holds such a result exactly, or the graph would have been cut there. But one may hold
    it in another shape, or as its reciprocal, where a product has become a quotient.
    """
    ends = {probe.reference.origin(index): index for index in step.nodes}
    last = probe.reference.origin(step.nodes[-1])
    for origin, index in ends.items():
        result = probe.reference.result_of(origin) if origin != last else None
        if result is not None and _mends(probe, step, probe.graph.nodes[index].output[0], result):
            return origin
    for origin in probe.reference.origins(step):
        result = probe.reference.result_of(origin)
        deleted = origin.fx_node not in {kept.fx_node for kept in ends}
        if deleted and result is not None and _mends_as_input(probe, step, result):
            return origin
    return last


def _mends_as_input(probe: Probe, step: Piece, result: torch.Tensor) -> bool:
    """Whether the result mends the step as its input, for an operator that was optimized away."""
    values = dict(probe.reference.values)
    alike = [name for name in step.inputs if measure_form(values[name], result).agrees]
    return any(_agrees(probe, step, values | {name: result}) for name in alike)


def _agrees(probe: Probe, piece: Piece, values: Values) -> bool:
    return worst(probe.differences(piece, probe.run_alone(piece, values))).agrees


def _mends(probe: Probe, step: Piece, name: str, result: torch.Tensor) -> bool:
    values = dict(probe.reference.values)
    outcome = probe.run_alone(probe.graph.cone([name], values), values)
    if isinstance(outcome, runtimes.RuntimeFailure):
        return False
    (held,) = outcome
    if (held.numel(), held.dtype) != (result.numel(), result.dtype):
        return False
    forms = [result.reshape(held.shape)]
    forms += [1 / forms[0]] if held.is_floating_point() else []
    if any(measure(held, form, probe.tolerance).agrees for form in forms):
        return False
    rest = probe.graph.cone(step.outputs, {*values, name})
    return any(_agrees(probe, rest, values | {name: form}) for form in forms)
