"""Finds calls of an overload: in OpInfo, among its siblings' calls there, or in `samples/`."""

import dataclasses
import functools
import itertools
import random

import torch

from onnxscript_ops.registry.declarations import declarations, registered
from tests.consistency import opinfo
from tests.consistency.calls import DTYPES, Call, fingerprint, overload, seeded
from tests.consistency.samples import Make, generators

LARGEST_INPUT = 20_000
#: One sample of an operator written in Python may call the same overload very often.
MOST_CALLS_OF_A_SAMPLE = 2


def subjects():
    """What is tested: our translations, and what PyTorch's operators are captured as."""
    captured = (overload(name) for name, (on_top, _) in opinfo.index().items() if on_top)
    ours = (op for op in registered() if is_ours(op))
    return sorted({*ours, *filter(None, captured)}, key=str)


def is_ours(op):
    """Whether the library translates an operator of PyTorch's own directly."""
    return op.namespace in ("aten", "prims") and bool(families(op))


def families(op):
    """The modules of `onnxscript_ops.ops` that hold an overload's translations."""
    table = declarations()
    found = (*table.get((op, False), ()), *table.get((op, True), ()))
    modules = (getattr(each.function, "__module__", "") for each in found)
    prefix = "onnxscript_ops.ops."
    return [module.removeprefix(prefix) for module in modules if module.startswith(prefix)]


def calls(op, dtype, seed=0):
    """Calls that PyTorch accepts. The seed decides their order, and not their values."""
    recorded = (_recorded(op, dtype, seed, *each) for each in _entries(op))
    streams = [_written(op, dtype, seed), *recorded]
    random.Random(fingerprint(op, dtype) + seed).shuffle(streams)
    return _in_turn(map(_accepted, streams))


def is_reached(op):
    return any(next(calls(op, dtype), None) for dtype in DTYPES)


def _accepted(stream):
    small = (c for c in stream if sum(x.numel() for x in c.tensors) <= LARGEST_INPUT)
    return (call for call in small if not _crashes_pytorch(call) and call.expected is not None)


def _crashes_pytorch(call):
    """Batch norm reads a second axis, and in inference running statistics, there or not."""
    name, given = call.op.name(), call.arguments
    if name == "aten::batch_norm" and given["input"].ndim < 2:
        return True
    if "batch_norm" not in name or given.get("training", "with_update" in name):
        return False
    return given.get("running_mean") is None or given.get("running_var") is None


def _in_turn(streams):
    streams = list(streams)
    while streams:
        stream = streams.pop(0)
        if (call := next(stream, None)) is not None:
            streams.append(stream)
            yield call


def _written(op, dtype, seed):
    found = []
    for generator, reference in generators().get(op, ()):
        with seeded(fingerprint(generator.__name__, dtype)):
            made = list(generator(Make(dtype)))
        for number, (args, kwargs) in enumerate(made):
            label = f"samples.{generator.__name__}:{number}"
            found.append(Call(op, args, kwargs, label, dtype, reference))
    random.Random(fingerprint(op, dtype) + seed).shuffle(found)
    yield from (call.copy() for call in found)


@functools.cache
def _entries(op):
    """OpInfo entries by name, each with whether it calls only siblings of the overload."""
    _, callers = opinfo.index().get(str(op), (False, []))
    word = opinfo.stem_of(op)
    related = opinfo.namesakes(word)
    if set(callers) & set(related):
        related = []
    elif not callers and not related:
        related = opinfo.callers_of_stem(word) or _namesakes_of_start(word)
    return [(name, False) for name in callers] + [(name, True) for name in related]


def _namesakes_of_start(word):
    """`cdist` for `_cdist_forward`. A gradient takes other arguments, and may not check them."""
    while "_" in word and "backward" not in word:
        word = word.rpartition("_")[0]
        if found := opinfo.namesakes(word):
            return found
    return []


def _recorded(op, dtype, seed, name, through_siblings):
    def wanted(seen):
        return opinfo.stem_of(seen) in siblings if through_siblings else seen is op

    word = opinfo.stem_of(op)
    siblings = {word} if name in opinfo.callers_of_stem(word) else set()
    if any(word.startswith(each) for each in opinfo.stems(name)):
        siblings |= opinfo.stems(name)

    numbered = list(enumerate(opinfo.samples(name, dtype)))
    random.Random(fingerprint(op, dtype, name) + seed).shuffle(numbered)
    for number, sample in numbered:
        seen = opinfo.record(name, sample, wanted)
        if through_siblings and not seen and word in opinfo.stems(name):
            seen = opinfo.as_call(op, sample)  # Python's binding took a short cut, or another name
        found = filter(None, (_rebound(call, op) for call in seen))
        for count, call in enumerate(itertools.islice(found, MOST_CALLS_OF_A_SAMPLE)):
            label = f"{name}:{number}" + f".{count}" * bool(count)
            yield dataclasses.replace(call, sample=label, dtype=dtype)


def _rebound(call, op):
    """A sibling's call with its arguments fitted to the schema of `op`, or None."""
    if call.op is op:
        return call
    given, schema = call.arguments, op._schema.arguments
    unclaimed = [None if name in {a.name for a in schema} else name for name in given]
    args, kwargs = [], {}
    for argument, neighbour in zip(schema, itertools.chain(unclaimed, itertools.repeat(None))):
        name = argument.name if argument.name in given else neighbour
        value = _fitted(given[name], str(argument.real_type)) if name else _UNFIT
        if value is _UNFIT and argument.has_default_value():
            if argument.kwarg_only:
                continue
            value = argument.default_value
        elif value is _UNFIT:
            value = _fitted(False if str(argument.type) == "bool" else None, str(argument.type))
        if value is _UNFIT:
            return None
        if argument.kwarg_only:
            kwargs[argument.name] = value
        else:
            args.append(value)
    return Call(op, args, kwargs)


_UNFIT = object()
_PYTHON_TYPES = {
    "bool": (bool,),
    "int": (int,),
    "SymInt": (int,),
    "float": (float, int),
    "number": (bool, int, float, complex),
    "str": (str,),
    "ScalarType": (torch.dtype,),
    "Layout": (torch.layout,),
    "Device": (torch.device,),
    "MemoryFormat": (torch.memory_format,),
}


def _fitted(value, kind):
    """A value as a schema's type takes it: a tensor for a number, or a list for one axis."""
    if kind.startswith("Optional["):
        return None if value is None else _fitted(value, kind[len("Optional[") : -1])
    if kind.startswith("List["):
        items = value if isinstance(value, list) else [value]
        items = [_fitted(item, kind[len("List[") : -1]) for item in items]
        return _UNFIT if any(item is _UNFIT for item in items) else items
    if isinstance(value, list):
        return _fitted(value[0], kind) if len(value) == 1 else _UNFIT
    if kind == "Tensor":
        value = torch.tensor(value) if type(value) in _PYTHON_TYPES["number"] else value
        return value if isinstance(value, torch.Tensor) else _UNFIT
    if isinstance(value, torch.Tensor) and kind in ("number", "float") and value.numel():
        value = value.flatten()[0].item()
    return value if type(value) in _PYTHON_TYPES.get(kind, ()) else _UNFIT
