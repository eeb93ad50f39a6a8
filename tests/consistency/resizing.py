"""The same call at other sizes, to replay a graph that was exported with dynamic shapes.

Tensors are only ever cropped, since that keeps what an operator may rely on: values distinct,
sorted, or in its domain, and a matrix triangular or positive definite. So that a graph also meets
sizes above those it was captured at, it is captured on a crop and replayed on the whole. At any
size that PyTorch takes, the graph must agree with it. Only where the call has become another kind
of call (`is_alike`) may the graph have fixed the axis, or stop at a check that it has listed.
"""

import operator
import random
import re

import torch

from onnxscript_ops import torch_compat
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
    """Recurrent networks, batch norms and cdist's gradient do not check these sizes."""
    if "cdist_backward" in call.op.name():
        return [call[call.op._schema.arguments[0].name]]
    if "batch_norm" in call.op.name():
        return [x for x in call.tensors if x.ndim == 1]
    return call.arguments.get("params", ())


def _cropped(call, resize):
    def crop(x):
        return x[tuple(slice(resize(axis - x.ndim, n)) for axis, n in enumerate(x.shape))]

    return call.with_tensors(map(crop, call.tensors)).copy()


def _shapes(call):
    return [x.shape for x in call.tensors]


def fits(call, declared):
    """Whether a call has the sizes that the graph has fixed."""
    return all(n == m for n, m in _beside(call, declared) if isinstance(m, int))


def is_alike(call, captured):
    """No axis has become 1, which may broadcast, and there are as many results, of those ranks."""
    ranks = ([x.ndim for x in each.expected.results] for each in (call, captured))
    return operator.eq(*ranks) and all(n > 1 or n == m for n, m in _beside(call, _shapes(captured)))


def _beside(call, shapes):
    return (pair for x, shape in zip(call.tensors, shapes) for pair in zip(x.shape, shape))


def is_worth_replaying(call, captured, declared):
    """PyTorch takes it, and the graph either does or should."""
    try:  # first without data, since some real kernels write out of bounds at a wrong shape
        with torch_compat.faking(torch_compat.new_fake_mode()):
            call.op(*(fake := call.map(_without_data)).args, **fake.kwargs)
    except Exception:
        return False
    return call.expected is not None and (fits(call, declared) or is_alike(call, captured))


def _without_data(x):
    return torch.empty(x.shape, dtype=x.dtype) if isinstance(x, torch.Tensor) else x
