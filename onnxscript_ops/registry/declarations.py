"""`@implements`, and the table that it fills."""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
import functools
import importlib
import pkgutil
from collections.abc import Callable, Iterator
from typing import Any, Literal, TypeAlias, TypeVar

import torch

from onnxscript_ops.graph import Tensor

F = TypeVar("F", bound=Callable[..., Any])
aten: Any = torch.ops.aten

# A parameter's annotation says what is done to its argument. `Tensor`, `Complex` and `Numeric`
# mark operands, which take part in promotion. These three do not:
Index: TypeAlias = Tensor  #: integers of any width arrive as int64
Mask: TypeAlias = Tensor  #: arrives as bool
AsIs: TypeAlias = Any  #: arrives untouched

Compute: TypeAlias = Literal["result", "wide", "common"]
RESULT: Compute = "result"  #: operands take the dtype of PyTorch's first result
WIDE: Compute = "wide"  #: the same, but float32 for a half type; results are rounded once
COMMON: Compute = "common"  #: operands take their common dtype, as for a comparison

OnComplex: TypeAlias = Literal["partwise", "native", "only"]
PARTWISE: OnComplex = (
    "partwise"  #: linear in its operands: run on the real, then the imaginary parts
)
NATIVE: OnComplex = "native"  #: the function takes real and complex operands alike
ONLY: OnComplex = "only"  #: this function is for complex calls, and another for real ones

_FAMILIES = "onnxscript_ops.ops"


@dataclasses.dataclass(frozen=True)
class Translation:
    function: Callable[..., Any]
    compute: Compute | None
    complex: OnComplex | None


#: The translations, by overload and by whether the call is complex. The last of a list is the one
#: in force.
_table: dict[tuple[Any, bool], list[Translation]] = {}


def implements(
    *overloads: Any, compute: Compute | None = None, complex: OnComplex | None = None
) -> Callable[[F], F]:
    """Register a function as the translation of one or more overloads.

    The function receives the schema's arguments, defaults filled in, by name or else by position.
    An argument that it has no parameter for is refused unless it holds its default. It may be an
    `@onnxscript.script` function. A plain one may call those, onnxscript's opsets and `aten`, and
    use Python's operators on tensors. Returning NotImplemented hands the call to PyTorch's
    decomposition. Results are checked against PyTorch's dtypes and shapes.

    Args:
        overloads: Such as `torch.ops.aten.glu.default`, or a `torch.library.custom_op`.
        compute: "result", "wide" or "common": the dtype that operands are cast to. Results are
            then cast to PyTorch's dtypes. With None, nothing is cast.
        complex: "partwise", "native" or "only": how complex calls are served, if at all.
    """
    if compute not in (None, RESULT, WIDE, COMMON) or complex not in (None, PARTWISE, NATIVE, ONLY):
        raise ValueError(f"implements does not know compute={compute!r}, complex={complex!r}")
    targets = [overload_of(overload) for overload in overloads]

    def register(function: F) -> F:
        if not getattr(function, "__module__", "").startswith(_FAMILIES):
            _load_families()  # first, so that the user's translation replaces ours
        served = {None: [False], ONLY: [True]}.get(complex, [False, True])
        for target in targets:
            for is_complex in served:
                translation = Translation(function, compute, complex)
                _table.setdefault((target, is_complex), []).append(translation)
        return function

    return register


def if_present(name: str) -> list[Any]:
    """The default overload of an ATen operator that not every supported PyTorch has, or nothing."""
    return [getattr(aten, name).default] if hasattr(aten, name) else []


def overload_of(op: Any) -> Any:
    """The overload that `op` stands for, or an error that lists the choices."""
    op = getattr(op, "_opoverload", op)  # what torch.library.custom_op returns
    if hasattr(op, "overloads") and not hasattr(op, "_schema"):
        names = op.overloads()
        if len(names) > 1:
            raise TypeError(f"{op} has several overloads: name one of {', '.join(names)}")
        return getattr(op, names[0])
    if not callable(op):
        raise TypeError(f"{op!r} is not an operator, such as torch.ops.aten.glu.default")
    return op


@functools.cache
def _load_families() -> None:
    package = importlib.import_module(_FAMILIES)
    for module in pkgutil.walk_packages(package.__path__, f"{_FAMILIES}."):
        importlib.import_module(module.name)


_waiting: dict[str, list[Callable[[Any], None]]] = {}


def when_defined(name: str) -> Callable[[Callable[[Any], None]], None]:
    """Call a function with the operator `namespace::name` once another library has defined it."""
    return _waiting.setdefault(name, []).append


_finders: list[Callable[[Any], Callable[..., Any] | None]] = []


def fallback(find: Callable[[Any], Callable[..., Any] | None]) -> None:
    """Ask `find` for the translation of each overload that has none registered."""
    _finders.append(find)


def _load() -> None:
    _load_families()
    for name in list(_waiting):
        namespace, operator = name.split("::")
        if packet := getattr(getattr(torch.ops, namespace), operator, None):
            for register in _waiting.pop(name):
                register(packet)


_bypassed: contextvars.ContextVar[Any] = contextvars.ContextVar("bypassed", default=None)


@contextlib.contextmanager
def only_our_own(op: Any) -> Iterator[None]:
    """Bypass the user's translation of an overload, so that it can call ours."""
    token = _bypassed.set(op)
    try:
        yield
    finally:
        _bypassed.reset(token)


def lookup(op: Any, is_complex: bool) -> Translation | None:
    _load_families()
    if (op, is_complex) not in _table and getattr(op, "namespace", "aten") != "aten":
        _load()
    if (op, is_complex) in _table:
        declared = _table[op, is_complex]
        if op is _bypassed.get():
            declared = [x for x in declared if x.function.__module__.startswith(_FAMILIES)]
        return declared[-1] if declared else None
    found = (find(op) for find in _finders if hasattr(op, "_schema") and not is_complex)
    return next((Translation(function, None, None) for function in found if function), None)


def declarations() -> dict[tuple[Any, bool], list[Translation]]:
    _load()
    return _table


def registered() -> list[Any]:
    """Every overload that has a translation of its own."""
    return sorted({op for op, _ in declarations() if hasattr(op, "_schema")}, key=str)
