"""Lists what could be float16, has the search choose, and converts the graph."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Collection, Sequence

import onnx_ir as ir
import torch

from onnxscript_ops import errors, runtimes
from onnxscript_ops.lowering import Target
from onnxscript_ops.precision import operators, running
from onnxscript_ops.precision.float16 import centring, hazards, ranges
from onnxscript_ops.precision.float16.conversion import FLOAT, HALF, convert
from onnxscript_ops.precision.float16.emulation import emulate
from onnxscript_ops.precision.goal import Goal
from onnxscript_ops.precision.report import UNTRIED, Kept
from onnxscript_ops.precision.running import Sample
from onnxscript_ops.precision.search import Progress, search

_LOSSY = "it is among those that lose most"
#: The gain of narrowing a product, and any other node. A weight's bytes are worth more than either.
_PRODUCT_GAIN, _OTHER_GAIN = 0.25, 0.01


@dataclasses.dataclass(frozen=True, eq=False)
class _Choice:
    """A node that computes in float16, or a weight that is stored in it."""

    name: str
    is_weight: bool
    gain: float
    counts: bool
    #: The node itself or, for a weight, its first reader.
    node: ir.Node

    def kept(self, reason: str) -> Kept:
        return Kept.at(self.node.metadata_props, reason, self.name if self.is_weight else None)


def narrow(
    model: ir.Model, target: Target, samples: Sequence[Sample], goal: Goal, progress: Progress
) -> tuple[float, list[Kept]]:
    """Converts the model in place. Returns its error, and what stayed wide."""
    stored = {x.dtype for x in model.graph.initializers.values() if operators.is_matrix(x)}
    if ir.DataType.BFLOAT16 in stored:
        raise goal.refusal("the model's weights are bfloat16", "call model.float() first")
    centring.centre_norms(model, samples)
    working = running.working_copy(model)
    choices, kept = _choices(
        model, target, samples[0].state, *ranges.out_of_range(working, samples)
    )
    if not choices and HALF not in stored:
        if stored:
            reason = "no weight can be float16"
            if kept:
                reason += f", not even {kept[0].what} at {kept[0].source}, since {kept[0].reason}"
            is_untried = bool(kept) and kept[0].reason == UNTRIED
            way_out = "give real samples" if is_untried else "export a float32 model"
            raise goal.refusal(reason, f"{way_out}, or leave precision out")
        errors.warn(
            "Nothing in this graph is safe in float16, so it stays as it is. The program's "
            "`precision` says why."
        )

    @functools.cache
    def halved(name: str) -> torch.Tensor:
        return running.contents(working.graph.initializers[name]).half()

    def converted(copy: ir.Model, chosen: Collection[_Choice]) -> ir.Model:
        nodes = {x.name for x in chosen if not x.is_weight}
        convert(copy, nodes, [x.name for x in chosen if x.is_weight], halved)
        return copy

    def estimate(chosen: Collection[_Choice]) -> float:
        emulate(copy := converted(working.clone(), chosen))
        try:
            return running.Trial(copy).error(samples)
        except runtimes.RunError:  # a rounding has broken a check or an index
            return math.inf

    def confirm(chosen: Collection[_Choice]) -> float:
        return running.deployed_error(converted(working.clone(), chosen), samples)

    outcome = search(choices, estimate, confirm, goal, progress)
    converted(model, outcome.narrow)
    # A weight that only a float16 node reads has been narrowed along with it.
    lost = [x for x in outcome.wide if not x.is_weight or x.name in model.graph.initializers]
    return outcome.error, list(dict.fromkeys([*(x.kept(_LOSSY) for x in lost), *kept]))


def emulated(model: ir.Model) -> running.Trial:
    """A float16 graph, ready to run as a GPU would run it."""
    emulate(copy := running.working_copy(model))
    return running.Trial(copy)


def _choices(
    model: ir.Model, target: Target, state: int, out_of_range: dict[str, str], reached: set[str]
) -> tuple[list[_Choice], list[Kept]]:
    """What the search may narrow, and what stays wide without a trial."""
    graph, foreseen = model.graph, hazards.hazards(model.graph, state)
    matrices = {
        x: x.const_value.size
        for x in graph.initializers.values()
        if x.const_value is not None and x.dtype == FLOAT and operators.is_matrix(x) and x.uses()
    }
    typical = sorted(matrices.values())[len(matrices) // 2] if matrices else 1
    reasons: dict[_Choice, str | None] = {}
    for weight, size in matrices.items():
        readers = weight.consumers()
        is_reached = any(node.name in reached for node in readers)
        choice = _Choice(str(weight.name), True, max(size, 1), True, readers[0])
        reasons[choice] = hazards.unfit(weight) if is_reached else UNTRIED
    others = []
    for node in graph.all_nodes():
        if not operators.operands(node) or operators.is_one_of(node, operators.MOVES):
            continue
        if not any(x.dtype == FLOAT for x in node.outputs) or node.op_type in ("If", "Loop"):
            continue
        if not _has_narrow_form(node, target):
            others.append(
                Kept.at(node.metadata_props, "it needs an operator that always stays in float32")
            )
            continue
        is_product = node.op_type in operators.PRODUCTS
        size = matrices.get(operators.weight_of(node) or node.outputs[0], typical)
        gain = max(size, 1) * (_PRODUCT_GAIN if is_product else _OTHER_GAIN)
        choice = _Choice(str(node.name), False, gain, is_product or not matrices, node)
        reason = out_of_range.get(choice.name) or foreseen.get(node)
        reasons[choice] = reason if node.name in reached else UNTRIED

    def kind(choice: _Choice) -> tuple[bool, bool, str, str]:
        """A key that groups the same source line of each layer, since those tend to lose alike."""
        source = choice.node.metadata_props.get("source", "")
        return choice.is_weight, choice.counts, choice.node.op_type, source

    free = sorted((choice for choice, reason in reasons.items() if reason is None), key=kind)
    barred = sorted((x for x in reasons if reasons[x]), key=lambda x: x.name not in out_of_range)
    return free, [*(choice.kept(str(reasons[choice])) for choice in barred), *others]


def _has_narrow_form(node: ir.Node, target: Target) -> bool:
    """Whether the node may compute in float16 on this target.

    A runtime that lacks a float16 kernel casts by itself, so only its faults matter. Summing a
    product in float16 is no fault here, since it is measured.
    """
    is_sound = (node.op_type, torch.float16) not in target.faults
    is_sound |= node.op_type in operators.PRODUCTS
    return operators.is_one_of(node, operators.ARITHMETIC) and len(node.outputs) == 1 and is_sound
