"""PyTorch's OpInfo database, as the overloads that its samples call."""

import collections
import contextlib
import functools
import itertools
import pathlib
import re

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from tests.consistency.calls import (
    Call,
    fingerprint,
    seeded,
)

INDEX = pathlib.Path(__file__).with_name("opinfo_index.txt")
#: A few entries have thousands of samples, which differ little.
MOST_SAMPLES = 400
MOST_SOURCES = 6
_SYNONYMS = {
    "and": "bitwise_and",
    "or": "bitwise_or",
    "xor": "bitwise_xor",
    "lshift": "bitwise_left_shift",
    "rshift": "bitwise_right_shift",
    "shift_left": "bitwise_left_shift",
    "shift_right_arithmetic": "bitwise_right_shift",
    "moveaxis": "movedim",
    "rev": "flip",
}
_DECORATION = re.compile(r"^(special|linalg|fft|native|unsafe)_")


@functools.cache
def database():
    # Imported late: it takes seconds, and a run that selects other tests need not wait for it.
    from torch.testing._internal.common_methods_invocations import op_db

    return {info.full_name: info for info in op_db if info.supported_dtypes("cpu")}


@functools.lru_cache(maxsize=128)
def samples(name, dtype):
    """An entry's samples, the same on every run."""
    info, found = database().get(name), []
    if info is not None and dtype in info.supported_dtypes("cpu"):
        with seeded(fingerprint(name, dtype)):
            made = info.sample_inputs_func(info, "cpu", dtype, False)
            found = list(itertools.islice(made, MOST_SAMPLES))
    return found


class _Recorder(TorchDispatchMode):
    """Sees each composite operator whole, as `torch.export` does, and then the calls inside it."""

    def __init__(self, observe):
        super().__init__()
        self.observe, self.depth = observe, 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        self.observe(op, args, kwargs, self.depth)
        if not _is_only_composite(op):
            return op(*args, **kwargs)
        self.depth += 1
        try:
            with self:
                return op._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        finally:
            self.depth -= 1


@functools.cache
def _is_only_composite(op):
    has = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, op.name())
    if not torch._C._dispatch_has_kernel(op.name()):
        return False
    return has("CompositeImplicitAutograd") and not has("CPU")


def _watch(name, sample, observe):
    given = (sample.input, *sample.args)  # cloned, since a few entries write to them
    args = pytree.tree_map_only(torch.Tensor, torch.clone, given, is_leaf=_is_size)
    # Autograd would take composites apart. What was called before an error still counts.
    with seeded(0), torch.inference_mode(), _Recorder(observe), contextlib.suppress(Exception):
        database()[name].op(*args, **sample.kwargs)


def _is_size(x):
    return isinstance(x, torch.Size)


def record(name, sample, wanted):
    """The calls that a sample makes, of the overloads that `wanted` accepts."""
    found = []

    def observe(op, args, kwargs, depth):
        if wanted(op) and (call := Call(op, list(args), kwargs)).is_representable:
            found.append(call.copy())

    _watch(name, sample, observe)
    return [call.copy() for call in found]  # no longer inference tensors


def as_call(op, sample):
    """The sample's own arguments as a call of an overload, in a list that may be empty."""
    call = Call(op, [sample.input, *sample.args], sample.kwargs)
    return [call.copy()] if call.is_representable else []


def stem(name):
    """What `special.erf`, `special_erf` and `erf_` have in common."""
    word = _DECORATION.sub("", name.split(".")[-1].strip("_"))
    return _SYNONYMS.get(word, word)


def stem_of(op):
    name = op.overloadpacket.__name__
    return stem(name.removesuffix("_copy") if torch.Tag.view_copy in op.tags else name)


@functools.cache
def stems(name):
    """The names that an entry's operator goes by."""
    info = database().get(name)
    # These two are other operators, under familiar names.
    if info is None or name.startswith(("masked.", "sparse.")):
        return frozenset()
    names = [info.name, info.aten_name, *(alias.name for alias in info.aliases)]
    return frozenset(map(stem, names))


@functools.cache
def namesakes(word):
    return [name for name in database() if word in stems(name)]


@functools.cache
def index():
    """By overload: whether `torch.export` would capture it, and the entries that call it."""
    lines = INDEX.read_text(encoding="utf-8").splitlines()
    rows = (line.split() for line in lines if not line.startswith("#"))
    return {name: (level == "captured", sources) for name, level, *sources in rows}


@functools.cache
def callers_of_stem(word):
    """The entries that call any overload with this stem."""
    found = (names for name, (_, names) in index().items() if stem(name.split(".")[1]) == word)
    return list(dict.fromkeys(itertools.chain.from_iterable(found)))


def write_index():
    """Run the whole database to learn which entries call what. It depends on PyTorch alone."""
    callers, captured = collections.defaultdict(list), set()
    depths = {name: _depths(name) for name in database()}
    for name, reached in depths.items():
        for op, depth in reached.items():
            callers[op].append(name)
            captured.update([op] if depth == 0 else [])
    lines = [f"# Made by `python -m tests.consistency index`, from torch {torch.__version__}."]
    for op in sorted(callers, key=str):
        words = {stem_of(op), stem(op.overloadpacket.__name__)}
        own = [name for name in callers[op] if words & stems(name)]
        # An entry that calls little else is likely to be about this overload.
        others = sorted(callers[op], key=lambda name: len(depths[name]))[:MOST_SOURCES]
        lines.append(
            " ".join([str(op), "captured" if op in captured else "inner", *(own or others)])
        )
    INDEX.write_text("\n".join(lines) + "\n", encoding="utf-8")


def _depths(name):
    """For each overload that an entry calls, how many composite operators enclose it at least."""
    depths = {}

    def observe(op, args, kwargs, depth):
        if op.namespace == "aten" and Call(op, args, kwargs).is_representable:
            depths[op] = min(depth, depths.get(op, depth))

    for dtype, most in ((torch.float32, 60), (torch.int64, 6), (torch.complex64, 6)):
        found = samples(name, dtype)
        for sample in found[:: len(found) // most + 1]:
            _watch(name, sample, observe)
    return depths
