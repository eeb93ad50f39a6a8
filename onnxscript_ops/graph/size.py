"""Integers that are known only when the graph runs, with exact algebra on them.

A Size is a polynomial over atoms, so `2 * n - n` is `n`, and `(6 * n) // 3` is `2 * n`. No node is
recorded until a tensor operator needs the value.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
import hashlib
import operator
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, TypeAlias

import torch

from onnxscript_ops.errors import Refusal
from onnxscript_ops.graph.recorder import recorder

if TYPE_CHECKING:
    from onnxscript_ops.graph.tensor import Tensor


@dataclasses.dataclass(frozen=True)
class Read:
    """The length of one axis of `source` or, without an axis, its only element."""

    name: str
    source: Tensor = dataclasses.field(compare=False)
    axis: int | None = dataclasses.field(compare=False)
    is_count: bool = dataclasses.field(default=False, compare=False)
    #: The largest value, if this is the counter of a loop of known length.
    largest: int | None = dataclasses.field(default=None, compare=False)

    @property
    def non_negative(self) -> bool:
        return self.axis is not None or self.is_count


@dataclasses.dataclass(frozen=True)
class Derived:
    """`floordiv`, `mod`, `max`, `min` or `broadcast` of two integers."""

    function: str
    left: Dim
    right: Dim

    @functools.cached_property
    def name(self) -> str:
        """The formula as text.

        A long one is a digest, since nested texts would grow exponentially.
        """
        text = f"{self.function}({self.left}, {self.right})"
        return (
            text
            if len(text) <= _LONGEST_NAME
            else f"e{hashlib.sha1(text.encode()).hexdigest()[:12]}"
        )

    @functools.cached_property
    def non_negative(self) -> bool:
        left, right = non_negative(self.left), non_negative(self.right)
        known = {"max": left or right, "mod": right, "broadcast": True}
        return known.get(self.function, left and right)

    def __hash__(self) -> int:
        return hash(self.name)


_LONGEST_NAME = 120
Monomial: TypeAlias = "tuple[Read | Derived, ...]"


class Size:
    """A run-time integer. `==` asks if two are provably equal; `<` and its kin give tensors."""

    __slots__ = ("_text", "terms")

    def __init__(self, terms: dict[Monomial, int]) -> None:
        self.terms = dict(sorted(terms.items(), key=lambda t: (not t[0], [a.name for a in t[0]])))
        self._text = " + ".join(
            "*".join([str(factor)] * (factor != 1 or not atoms) + [atom.name for atom in atoms])
            for atoms, factor in self.terms.items()
        ).replace("+ -", "- ")

    def __repr__(self) -> str:
        return self._text

    def __hash__(self) -> int:
        return hash(self._text)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Size) and self._text == other._text

    def __index__(self) -> int:
        raise Refusal(
            "",
            f"it needs a size that is fixed at export time, but {self} is dynamic",
            "make that axis static in dynamic_shapes",
        )

    def __bool__(self) -> bool:
        return bool(self.__index__())

    def tensor(self) -> Tensor:
        """The value as an int64 tensor of rank 0, which adapts to a neighbour's dtype."""
        return recorder().coerce(self, torch.int64).weakened()

    def _real(self) -> Tensor:
        return self.tensor().to(torch.float64).weakened()

    def _beside(self, other: Any) -> Tensor:
        return self._real() if isinstance(other, float) else self.tensor()

    def __add__(self, other: Any) -> Any:
        if not isinstance(other, int | Size):
            return self._beside(other) + other
        total = collections.Counter(self.terms)
        total.update(_terms(other))
        return _from_terms(total)

    def __mul__(self, other: Any) -> Any:
        if not isinstance(other, int | Size):
            return self._beside(other) * other
        product: collections.Counter[Monomial] = collections.Counter()
        for left, a in self.terms.items():
            for right, b in _terms(other).items():
                product[tuple(sorted(left + right, key=lambda atom: atom.name))] += a * b
        return _from_terms(product)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Any:
        return self * -1

    def __sub__(self, other: Any) -> Any:
        return self + -other if isinstance(other, int | Size) else self._beside(other) - other

    def __rsub__(self, other: Any) -> Any:
        return -self + other

    def __pow__(self, exponent: Any) -> Any:
        if isinstance(exponent, int) and exponent >= 0:
            return functools.reduce(Size.__mul__, [self] * exponent) if exponent else 1
        return self._real() ** exponent

    def __truediv__(self, other: Any) -> Any:
        return self._real() / other

    def __rtruediv__(self, other: Any) -> Any:
        return other / self._real()

    def __floordiv__(self, other: Any) -> Any:
        return _floordiv(self, other) if isinstance(other, int | Size) else self.tensor() // other

    def __rfloordiv__(self, other: int) -> Any:
        return _floordiv(other, self)

    def __mod__(self, other: Any) -> Any:
        return _mod(self, other) if isinstance(other, int | Size) else self.tensor() % other

    def __rmod__(self, other: int) -> Any:
        return _mod(other, self)

    def __lt__(self, other: Any) -> Any:
        return self._beside(other) < other

    def __le__(self, other: Any) -> Any:
        return self._beside(other) <= other

    def __gt__(self, other: Any) -> Any:
        return self._beside(other) > other

    def __ge__(self, other: Any) -> Any:
        return self._beside(other) >= other


Dim: TypeAlias = int | Size


def of(atom: Read | Derived) -> Size:
    return Size({(atom,): 1})


def non_negative(size: Dim) -> bool:
    """Whether `size >= 0` is provable."""
    least = 0
    for atoms, factor in _terms(size).items():
        if not atoms:
            least += factor
        elif factor < 0 and len(atoms) == 1 and (largest := getattr(atoms[0], "largest", None)):
            least += factor * largest
        elif factor < 0 or not all(atom.non_negative for atom in atoms):
            return False
    return least >= 0


def at_most(a: Dim, b: Dim, depth: int = 2) -> bool:
    """Whether `a <= b` is provable."""
    if non_negative(b - a):
        return True
    low, high = (only_atom(a), only_atom(b)) if depth else (None, None)
    if isinstance(low, Derived) and low.function in ("min", "max"):
        parts = (at_most(part, b, depth - 1) for part in (low.left, low.right))
        if any(parts) if low.function == "min" else all(parts):
            return True
    if isinstance(high, Derived) and high.function in ("min", "max"):
        parts = (at_most(a, part, depth - 1) for part in (high.left, high.right))
        return any(parts) if high.function == "max" else all(parts)
    return False


def size_max(a: Dim, b: Dim) -> Dim:
    """`max`, for sizes that may be dynamic."""
    if at_most(b, a):
        return a
    return b if at_most(a, b) else of(Derived("max", *sorted((a, b), key=str)))


def size_min(a: Dim, b: Dim) -> Dim:
    """`min`, for sizes that may be dynamic."""
    if at_most(b, a):
        return b
    return a if at_most(a, b) else of(Derived("min", *sorted((a, b), key=str)))


def broadcast_size(a: Dim, b: Dim) -> Dim:
    """The common size of two axes, either of which may turn out to be the 1."""
    if isinstance(a, int) or isinstance(b, int):
        return b if a == 1 else a if isinstance(a, int) or b == 1 else b
    every = {*_broadcast_operands(a), *_broadcast_operands(b)}
    operands = sorted((size for size in every if _before_capping(size) not in every), key=str)
    return functools.reduce(lambda x, y: of(Derived("broadcast", x, y)), operands)


def _before_capping(size: Size) -> Dim | None:
    """`n`, if the size is `min(constant, n)`. If the two broadcast at all, the result is `n`."""
    atom = only_atom(size)
    if isinstance(atom, Derived) and atom.function == "min":
        for cap, other in ((atom.left, atom.right), (atom.right, atom.left)):
            if isinstance(cap, int) and cap >= 1:
                return other
    return None


def _broadcast_operands(size: Any) -> list[Size]:
    atom = only_atom(size)
    if isinstance(atom, Derived) and atom.function == "broadcast":
        return [*_broadcast_operands(atom.left), *_broadcast_operands(atom.right)]
    return [size]


def reads_in(size: Dim) -> set[Read]:
    """The lengths and elements that a size is computed from."""
    pending = [size]
    seen: set[Read | Derived] = set()
    while pending:
        for atom in {atom for atoms in _terms(pending.pop()) for atom in atoms} - seen:
            seen.add(atom)
            pending += (atom.left, atom.right) if isinstance(atom, Derived) else ()
    return {atom for atom in seen if isinstance(atom, Read)}


def only_atom(size: Dim) -> Read | Derived | None:
    (atoms, factor), *others = _terms(size).items()
    return atoms[0] if not others and factor == 1 and len(atoms) == 1 else None


def substituted(size: Dim, replacements: Mapping[Read, Dim]) -> Dim:
    """The size, with some of the lengths and elements in it replaced by other sizes."""
    functions = {"floordiv": operator.floordiv, "mod": operator.mod, "broadcast": broadcast_size}
    functions |= {"max": size_max, "min": size_min}

    @functools.cache
    def of_atom(atom: Read | Derived) -> Dim:
        if isinstance(atom, Read):
            return replacements.get(atom, of(atom))
        return functions[atom.function](of_size(atom.left), of_size(atom.right))

    def of_size(size: Dim) -> Dim:
        terms = _terms(size).items()
        return sum(functools.reduce(operator.mul, map(of_atom, atoms), n) for atoms, n in terms)

    return of_size(size)


def ceil_div(a: Dim, b: Dim) -> Dim:
    """`a / b` rounded up, for a positive `b`."""
    return (a + b - 1) // b


def is_from_data(size: Dim) -> bool:
    """Whether the size depends on an element of a tensor, and not only on the lengths of axes."""
    return any(read.axis is None for read in reads_in(size))


def is_static(*sizes: object) -> bool:
    return all(isinstance(size, int) for size in sizes)


def _terms(size: Dim) -> dict[Monomial, int]:
    return size.terms if isinstance(size, Size) else {(): int(size)}


def _from_terms(terms: dict[Monomial, int]) -> Dim:
    terms = {atoms: factor for atoms, factor in terms.items() if factor}
    return Size(terms) if any(terms) else terms.get((), 0)


def _exact_quotient(a: Dim, b: Dim) -> Dim | None:
    """`a / b`, if that is a polynomial and either it or `b` has a single term."""
    if a == b:
        return 1
    (divisor_atoms, divisor), *others = _terms(b).items()
    if divisor == 0:
        return None
    quotients = {}
    for atoms, factor in _terms(a).items():
        rest = collections.Counter(atoms)
        rest.subtract(divisor_atoms)
        if factor % divisor == 0 and all(count >= 0 for count in rest.values()):
            quotients[tuple(rest.elements())] = factor // divisor
    candidates = [dict([term]) for term in quotients.items()] if others else [quotients]
    return next((q for q in map(_from_terms, candidates) if q * b == a), None)


def _floordiv(a: Dim, b: Dim) -> Dim:
    if (quotient := _exact_quotient(a, b)) is not None:
        return quotient
    if isinstance(b, int) and b > 0:
        # Taking whole multiples out leaves a numerator that is seldom negative: one Div is enough.
        whole = {atoms: n // b for atoms, n in _terms(a).items() if not atoms or n % b == 0}
        outside = _from_terms(whole)
        rest = a - outside * b
        return outside + (rest // b if isinstance(rest, int) else of(Derived("floordiv", rest, b)))
    return of(Derived("floordiv", a, b))


def _mod(a: Dim, b: Dim) -> Dim:
    return 0 if _exact_quotient(a, b) is not None else of(Derived("mod", a, b))
