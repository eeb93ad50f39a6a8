"""A call of one overload, and what PyTorch makes of it."""

import contextlib
import dataclasses
import functools
import operator
import re
import warnings
import zlib

import torch
from torch.utils import _pytree as pytree

FLOATS = (torch.float32, torch.float64, torch.float16, torch.bfloat16)
INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)
COMPLEX = (torch.complex64, torch.complex128)
DTYPES = (*FLOATS, *INTEGERS, torch.bool, *COMPLEX)

UNINITIALISED = re.compile(r"empty|resize")


def overload(name):
    """The overload that is written "aten.glu.default", or None if this PyTorch lacks it."""
    try:
        return operator.attrgetter(name)(torch.ops)
    except AttributeError:
        return None


def dtype_name(dtype):
    return str(dtype).removeprefix("torch.")


def fingerprint(*words):
    """A number that stands for the words in every process, as `hash` does not."""
    return zlib.crc32(" ".join(map(str, words)).encode())


@contextlib.contextmanager
def seeded(seed):
    state = torch.get_rng_state()
    torch.default_generator.manual_seed(seed)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        torch.set_rng_state(state)


def dense_copy(x):
    return x.detach().resolve_conj().resolve_neg().clone(memory_format=torch.contiguous_format)


def _map_arguments(function, tree):
    if isinstance(tree, list | tuple):
        return [_map_arguments(function, branch) for branch in tree]
    if isinstance(tree, dict):
        return {name: _map_arguments(function, branch) for name, branch in tree.items()}
    return function(tree)


def _has_counterpart(x):
    """Whether ONNX has a counterpart for an argument or a result."""
    if isinstance(x, torch.Tensor):
        return x.layout == torch.strided and x.is_cpu and not x.is_nested and x.dtype in DTYPES
    return not isinstance(x, torch.Generator | torch.UntypedStorage)


@dataclasses.dataclass
class Expected:
    results: list
    #: False where the values are random or uninitialised, so that only shapes and dtypes count.
    has_values: bool


@dataclasses.dataclass(eq=False)
class Call:
    op: object
    args: list
    kwargs: dict
    #: Where it comes from, such as "nn.functional.glu:3", and the dtype that was asked of that.
    sample: str = ""
    dtype: torch.dtype = torch.float32
    #: Gives the leading results of an operator that PyTorch cannot run on a CPU.
    reference: object = None

    def __getitem__(self, name):
        """An argument by its name in the schema, or its default."""
        return self.arguments[name]

    @functools.cached_property
    def arguments(self):
        schema = self.op._schema.arguments
        given = {**dict(zip((a.name for a in schema), self.args)), **self.kwargs}
        return {a.name: given.get(a.name, a.default_value) for a in schema}

    @functools.cached_property
    def _leaves(self):
        found = []
        _map_arguments(found.append, [self.args, self.kwargs])
        return found

    @property
    def tensors(self):
        return [x for x in self._leaves if isinstance(x, torch.Tensor)]

    @property
    def is_representable(self):
        return all(map(_has_counterpart, self._leaves))

    def map(self, function):
        args, kwargs = _map_arguments(function, [self.args, self.kwargs])
        return dataclasses.replace(self, args=args, kwargs=kwargs)

    def with_tensors(self, tensors):
        supply = iter(tensors)
        return self.map(lambda x: next(supply) if isinstance(x, torch.Tensor) else x)

    def copy(self):
        return self.with_tensors(map(dense_copy, self.tensors))

    def run(self, tensors):
        """Call the operator with other tensors in the place of these, such as fake ones."""
        other = self.with_tensors(tensors)
        return self.compared(self.op(*other.args, **other.kwargs))

    def compared(self, results):
        """Those of the operator's results that there is an answer for, as a list."""
        return _flat(results)[: len(self.expected.results) if self.reference else None]

    @functools.cached_property
    def expected(self):
        """PyTorch's answer, or None if it rejects the call."""
        with seeded(0), torch.no_grad():
            before = torch.get_rng_state()
            try:
                own = self.copy()
                results = _flat((self.reference or self.op)(*own.args, **own.kwargs))
            except Exception:
                return None
            is_random = not torch.equal(before, torch.get_rng_state())
        if not all(map(_has_counterpart, results)):
            return None
        return Expected(results, not is_random and not UNINITIALISED.search(self.op.name()))

    def __str__(self):
        shown = self.map(_Shown)
        named = [f"{name}={value}" for name, value in shown.kwargs.items()]
        return f"{self.op}({', '.join([*map(str, shown.args), *named])})"


def _flat(results):
    return [x for x in pytree.tree_leaves(results) if x is not None]


class _Shown:
    def __init__(self, value):
        self.value = value

    def __repr__(self):
        x = self.value
        return f"{dtype_name(x.dtype)}{list(x.shape)}" if isinstance(x, torch.Tensor) else repr(x)
