"""The same call at other sizes, to replay a graph that was exported with dynamic shapes.

Tensors are only ever cropped, since that keeps what an operator may rely on: values distinct,
sorted, or in its domain, and a matrix triangular or positive definite. So that a graph also meets
sizes above those it was captured at, it is captured on a crop and replayed on the whole.
"""

import random
import re

import sympy
import torch

from tests.consistency.calls import INTEGERS, fingerprint

#: PyTorch's kernels for these do not check indices, which a crop leaves pointing out of bounds.
#: Cropped offsets of grouped_mm end early, and the rest of its result is then uninitialised.
_TRUSTS_INDICES = re.compile(
    r"backward|ldl_solve|lu_unpack|ctc_loss|segment_reduce|unsafe|embedding_(bag|renorm)|grouped_mm"
)


def for_capture(call):
    """A slightly smaller call that PyTorch accepts, or else the call itself."""
    sizes = sorted({n for _, n in _free_axes(call) if n > 2})
    for chosen in [sizes, *([n] for n in sizes if len(sizes) > 1)]:
        smaller = _cropped(call, lambda axis, n, chosen=chosen: n - (n in chosen))
        if smaller.expected is not None:
            return smaller
    return call


def replays(call, captured, allows):
    """Other sizes than the captured ones: the call's own, axes of 1, and other proportions."""
    seen = [_shapes(captured)]

    def first(candidates):
        for other in candidates:
            if _shapes(other) not in seen and allows(other):
                seen.append(_shapes(other))
                return [other]
        return []

    def crops(resize):
        for chosen in _axis_groups(call):
            yield _cropped(call, lambda *axis, chosen=chosen: resize(*axis, axis in chosen))

    ones = crops(lambda axis, n, chosen: 1 if chosen else n)
    halves = crops(lambda axis, n, chosen: (n + 1) // 2 if chosen else n)
    return [*first([call]), *first(ones), *first(ones), *first(halves)]


def _axis_groups(call):
    """Sets of axes that may have to change together."""
    axes = _free_axes(call)
    by_size = {frozenset(a for a in axes if a[1] == n) for _, n in axes}
    alone = set() if _weights(call) else {frozenset([axis]) for axis in axes}
    groups = sorted(map(sorted, by_size | alone))
    random.Random(fingerprint(call.op, call.sample)).shuffle(groups)
    return [axes, *groups]


def _free_axes(call):
    """Pairs of an axis, counted from the last, and its size, that can be cropped in safety."""
    if _TRUSTS_INDICES.search(call.op.name()) and any(x.dtype in INTEGERS for x in call.tensors):
        return set()
    fixed = {0, 1, *(n for weight in _weights(call) for n in weight.shape)}
    axes = ((axis - x.ndim, n) for x in call.tensors for axis, n in enumerate(x.shape))
    return {(axis, n) for axis, n in axes if n not in fixed}


def _weights(call):
    """Those of a recurrent network, whose kernels crash on shapes that do not fit together."""
    return call.arguments.get("params", ())


def _cropped(call, resize):
    def crop(x):
        return x[tuple(slice(resize(axis - x.ndim, n)) for axis, n in enumerate(x.shape))]

    return call.with_tensors(map(crop, call.tensors)).copy()


def _shapes(call):
    return [x.shape for x in call.tensors]


class Constraints:
    """What a program assumes about its sizes. Read before translating, which may assume more."""

    def __init__(self, program):
        graph = program.graph
        self.inputs = [node.meta["val"] for node in graph.find_nodes(op="placeholder")]
        self.inputs = self.inputs[len(self.inputs) - len(program.graph_signature.user_inputs) :]
        self.outputs = [node.meta["val"] for node in graph.output_node().args[0]]
        self.ranges, self.conditions = dict(program.range_constraints), []
        if self.inputs and (sizes := self.inputs[0].fake_mode.shape_env):
            deferred = [each for group in sizes.deferred_runtime_asserts.values() for each in group]
            self.conditions = [sizes.replace(each.expr) for each in (*sizes.guards, *deferred)]

    def allow(self, call, inputs, outputs):
        """Whether the program serves a call, whose tensors are at these slices of its own."""
        given = _sizes(self.inputs[inputs], call.tensors)
        values = {formula: sympy.Integer(n) for formula, n in given if formula.is_Symbol}
        if any(formula.xreplace(values) != n for formula, n in given):
            return False
        if any(
            n not in self.ranges[symbol] for symbol, n in values.items() if symbol in self.ranges
        ):
            return False
        try:
            if any(condition.xreplace(values) == sympy.false for condition in self.conditions):
                return False
        except ZeroDivisionError:
            return False
        return call.expected is not None and self._predicts(call.expected.results, outputs, values)

    def _predicts(self, results, outputs, values):
        """A capture takes a dynamic size not to be 1, so it keeps an axis that `squeeze` drops."""
        fakes = self.outputs[outputs]
        if [x.ndim for x in fakes] != [x.ndim for x in results]:
            return False
        predicted = [(formula.xreplace(values), n) for formula, n in _sizes(fakes, results)]
        return all(size == n for size, n in predicted if size.is_Integer)


def _sizes(fakes, tensors):
    pairs = [pair for fake, x in zip(fakes, tensors) for pair in zip(fake.shape, x.shape)]
    return [(s.node.expr if isinstance(s, torch.SymInt) else sympy.Integer(s), n) for s, n in pairs]
