"""Lists what could be int8 or int4, has the search choose, and gives the pass that writes it."""

from __future__ import annotations

import collections
import dataclasses
import enum
import functools
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import TypeAlias

import onnx_ir as ir
import torch

from onnxscript_ops import runtimes
from onnxscript_ops.errors import ExportError
from onnxscript_ops.lowering import Lowering, Pass, Target
from onnxscript_ops.lowering.quantization import keep_activations
from onnxscript_ops.lowering.saturation import avoid_saturation
from onnxscript_ops.precision import recurrence, running
from onnxscript_ops.precision.goal import Goal
from onnxscript_ops.precision.integers import grids, layers, rewriting, smoothing
from onnxscript_ops.precision.integers.rewriting import Controls, Form
from onnxscript_ops.precision.probing import Probe
from onnxscript_ops.precision.report import UNTRIED, Kept, stored_bytes
from onnxscript_ops.precision.running import Sample
from onnxscript_ops.precision.search import Progress, search

#: Translates the program anew, and lowers it after one more pass. Its flag says whether the weights
#: are fixed.
Draft: TypeAlias = Callable[[Pass, bool], ir.Model]

#: The opsets that first have a scale for each row, and int4 with a scale for each block.
OPSETS = {"int8": 13, "int4": 21}


class _Step(enum.Enum):
    """What can be done to a layer, by what it is worth for each weight: bytes, or else speed."""

    INT8 = 3.0
    INT4 = 0.5
    ROUND_INPUTS = 0.25
    #: Rounds the inputs too, but without the node that smooths them first.
    ROUND_UNSMOOTHED = 0.01


_IMPLIED = {_Step.INT4: _Step.INT8, _Step.ROUND_UNSMOOTHED: _Step.ROUND_INPUTS}
_CONSEQUENCES = {
    _Step.INT8: "its weight is not quantized",
    _Step.INT4: "its weight is int8",
    _Step.ROUND_INPUTS: "its input is not rounded",
}


@dataclasses.dataclass(frozen=True)
class _Choice:
    layers: tuple[int, ...]
    step: _Step
    gain: float
    counts: bool


@dataclasses.dataclass(frozen=True)
class Plan:
    #: The pass that writes the choice, to run before the target's own.
    quantize: Pass
    error: float
    wide: list[Kept]
    original_size: int


def _is_finite(matrix: torch.Tensor) -> bool:
    """Whether every element is finite, without the memory that `isfinite` would take."""
    return math.isfinite(matrix.amin()) and math.isfinite(matrix.amax())


def plan(
    draft: Draft,
    parameters: Collection[str],
    target: Target,
    samples: Sequence[Sample],
    goal: Goal,
    progress: Progress,
) -> Plan:
    """Choose the form of each layer. `parameters` names the weights that the model has learnt."""
    study = _Study(draft, parameters, target, samples, goal)
    choices = list(study.choices())
    if not choices and not any(layer.is_quantized for layer in study.layers):
        raise goal.refusal(
            "the samples run no layer with a matrix of weights to quantize",
            "give real samples that do, or leave precision out",
        )
    choices.sort(key=lambda choice: choice.step.value)
    outcome = search(choices, study.estimate, study.confirm, goal, progress)
    narrow = outcome.narrow
    return Plan(study.pass_for(narrow), outcome.error, study.kept(narrow), study.size)


def _multiplied(controls: Controls) -> list[str]:
    """The names of the float32 values that a layer's products and convolutions take."""
    inputs = [gate.inputs[2] for gate in controls.rounds.consumers()]
    inputs += [x.inputs[0] for x in controls.weight.consumers() if x.op_type.startswith("Conv")]
    return [
        str(x.name)
        for x in inputs
        if x is not None and x.dtype == ir.DataType.FLOAT and x.const_value is None
    ]


class _Study:
    """One graph in floats, which can stand in for any choice of forms."""

    def __init__(
        self,
        draft: Draft,
        parameters: Collection[str],
        target: Target,
        samples: Sequence[Sample],
        goal: Goal,
    ) -> None:
        self._draft, self._parameters, self._samples = draft, parameters, samples
        self._is_int4 = goal.precision == "int4"
        # Only ONNX Runtime's CPU provider is known to have a quick product of two int8 matrices.
        self._by_blocks = self._is_int4 or avoid_saturation not in target.passes
        #: Whether the runtime may round the inputs of each quantized layer, with nothing to prevent
        #: it.
        self._always_rounds = keep_activations not in target.passes
        self.layers: list[layers.Layer] = []
        self._controls: list[Controls] = []
        self._grid = functools.cache(self._quantized)

        def stand_in(lowering: Lowering) -> None:
            self.layers = layers.find(lowering, parameters)
            self._controls = rewriting.stand_in(lowering, self.layers, self._by_blocks)

        model = draft(stand_in, False)
        self._fed = set(model.graph.initializers)
        added = {x for each in self._controls for x in (each.rounds, each.smoothing)}
        self.size = stored_bytes(x for x in model.graph.initializers.values() if x not in added)
        #: The layers that multiply each input. They round it once, so they must agree on how.
        self._sharing: dict[tuple[str, ...], list[int]] = collections.defaultdict(list)
        for index, controls in enumerate(self._controls):
            if gates := controls.rounds.consumers():
                inputs = tuple(str(gate.inputs[2].name) for gate in gates if gate.inputs[2])
                self._sharing[inputs].append(index)
        self._smoothing: dict[int, torch.Tensor] = {}
        self._barred: dict[int, str] = {}
        converging = recurrence.in_converging_loops(model.graph)
        #: The layers whose inputs must not be rounded.
        self._converging = {
            index
            for index, controls in enumerate(self._controls)
            if converging.intersection(controls.rounds.consumers())
        }
        if self._always_rounds:
            self._barred = dict.fromkeys(self._converging, recurrence.CONVERGING)
        self._observe(model)
        names = [
            str(x.name)
            for each in self._controls
            for x in (each.weight, each.rounds, each.smoothing)
        ]
        self._trial = functools.cache(lambda: running.Trial(model.clone(), names))

    def _observe(self, model: ir.Model) -> None:
        """Runs the samples, to see which layers they reach and how large each feature gets."""
        smoothable = {
            inputs: [self.layers[index] for index in group]
            for inputs, group in self._sharing.items()
            if not self._by_blocks and all(self.layers[index].only_multiplies for index in group)
        }
        widths = {name: group[0].depth for names, group in smoothable.items() for name in names}
        given = [_multiplied(each) for each in self._controls]
        probe = Probe(model.clone(), {name: 1 for names in given for name in names} | widths)
        runs = [probe.run(sample.inputs) for sample in self._samples]
        ran = set().union(*(nodes for _, nodes in runs))
        nonzero = {name for peaks, _ in runs for name, peak in peaks.items() if peak.any()}
        for index, (layer, each) in enumerate(zip(self.layers, self._controls)):
            is_idle = given[index] and nonzero.isdisjoint(given[index]) and not layer.lookups
            readers = *each.weight.consumers(), *each.rounds.consumers()
            if is_idle or not any(x.name in ran for x in readers):
                self._barred[index] = UNTRIED
            elif not layer.is_quantized and not _is_finite(layer.matrix()):
                self._barred[index] = "it holds NaN or infinity"
        for names, group in smoothable.items():
            if seen := [peaks[name] for peaks, _ in runs for name in names if name in peaks]:
                matrix = torch.cat([layer.matrix() for layer in group])
                if (found := smoothing.factors(torch.stack(seen).amax(0), matrix)) is not None:
                    self._smoothing.update(dict.fromkeys(self._sharing[names], found))

    def choices(self) -> Iterator[_Choice]:
        def choice(group: Sequence[int], step: _Step, counts: bool) -> _Choice:
            size = sum(self.layers[index].rows * self.layers[index].depth for index in group)
            return _Choice(tuple(group), step, step.value * size, counts)

        free = [index not in self._barred for index in range(len(self.layers))]
        for index, layer in enumerate(self.layers):
            if free[index] and not layer.is_quantized:
                yield choice([index], _Step.INT8, not self._is_int4)
                if self._is_int4:
                    yield choice([index], _Step.INT4, True)
        for group in () if self._always_rounds else self._sharing.values():
            if self._converging.intersection(group):
                continue
            given = [index for index in group if self.layers[index].is_quantized]
            if group := [i for i in group if free[i] and (self._is_int4 or i not in given)]:
                yield choice(group, _Step.ROUND_INPUTS, self._is_int4 and bool(given))
                if group[0] in self._smoothing:
                    yield choice(group, _Step.ROUND_UNSMOOTHED, False)

    def _steps(self, chosen: Collection[_Choice]) -> list[set[_Step]]:
        """For each layer, the steps that are chosen and those that they imply."""
        steps: list[set[_Step]] = [set() for _ in self.layers]
        for choice in chosen:
            for index in choice.layers:
                steps[index] |= {choice.step, _IMPLIED.get(choice.step, choice.step)}
        return steps

    def _quantized(self, index: int, bits: int, is_smoothed: bool) -> grids.Grid:
        layer = self.layers[index]
        matrix = layer.matrix() * self._smoothing[index] if is_smoothed else layer.matrix()
        block = grids.block_of(layer.depth) if self._is_int4 else layer.depth
        return grids.quantize(matrix, bits, block)

    def _form(self, index: int, steps: set[_Step]) -> Form:
        bits = 4 if _Step.INT4 in steps else 8 if _Step.INT8 in steps else None
        rounds = _Step.ROUND_INPUTS in steps
        rounds |= self._always_rounds and bool(bits or self.layers[index].is_quantized)
        factors = self._smoothing.get(index)
        factors = factors if rounds and _Step.ROUND_UNSMOOTHED not in steps else None
        return Form(self._grid(index, bits, factors is not None) if bits else None, rounds, factors)

    def estimate(self, chosen: Collection[_Choice]) -> float:
        fed = {
            str(value.name): contents
            for index, steps in enumerate(self._steps(chosen))
            for value, contents in self._controls[index].giving(self._form(index, steps))
            if value.name in self._fed
        }
        try:
            return self._trial().error(self._samples, fed)
        except runtimes.RunError:  # a rounding has broken a check or an index
            return math.inf

    def confirm(self, chosen: Collection[_Choice]) -> float:
        self._trial.cache_clear()  # so that only one session holds memory at a time
        return running.deployed_error(self._draft(self.pass_for(chosen), True), self._samples)

    def pass_for(self, chosen: Collection[_Choice]) -> Pass:
        forms = [self._form(index, steps) for index, steps in enumerate(self._steps(chosen))]
        # To round the inputs of a float product would lose and gain nothing.
        forms = [x if x.grid or y.is_quantized else Form(None) for x, y in zip(forms, self.layers)]
        parameters, by_blocks = self._parameters, self._by_blocks
        studied = [(x.name, x.rows, x.depth) for x in self.layers]

        def quantize(lowering: Lowering) -> None:
            found = layers.find(lowering, parameters)
            if [(x.name, x.rows, x.depth) for x in found] != studied:
                raise ExportError("The model has other layers each time that it is translated.")
            rewriting.quantize(lowering, found, forms, by_blocks)

        return quantize

    def kept(self, chosen: Collection[_Choice]) -> list[Kept]:
        found, offered = [], self._steps(list(self.choices()))
        for index, (layer, steps) in enumerate(zip(self.layers, self._steps(chosen))):
            missing = [step for step in _CONSEQUENCES if step in offered[index] - steps]
            missing = missing[:1] if _Step.INT8 in missing else missing
            reasons = [f"it is among those that lose most, so {_CONSEQUENCES[x]}" for x in missing]
            reasons += [self._barred[index]] if index in self._barred else []
            if index in self._converging - self._barred.keys():
                reasons.append(f"{recurrence.CONVERGING}, so its input is not rounded")
            found += [Kept.at(layer.origin, reason, layer.name) for reason in reasons]
        return found
