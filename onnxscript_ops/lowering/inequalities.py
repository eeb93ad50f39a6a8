"""Proves how sizes are ordered, by taking their minima, maxima and quotients apart.

It proves more than `graph.size.at_most` and takes longer, so only the passes over writes ask it.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable, Iterator

from onnxscript_ops.graph import Dim, Size, non_negative, size_max, size_min
from onnxscript_ops.graph.size import Derived, Read, broadcast_size, of, reads_in, substituted

#: How many atoms one proof may take apart. Each can double its cost.
_DEEPEST = 8
_TYPICAL_SIZE = 256


class Order:
    """Compares sizes, given that none of the `facts` is negative. False means unproven."""

    def __init__(self, facts: Iterable[Dim] = ()) -> None:
        self._facts = [part for fact in facts for part in _consequences(fact)]
        self._proofs: dict[tuple[Dim, int], bool] = {}
        self._simplified: dict[Read | Derived, Dim] = {}

    def given(self, *facts: Dim) -> Order:
        return Order([*self._facts, *facts])

    def at_most(self, a: Dim, b: Dim) -> bool:
        return a == b or self._is_non_negative(b - a, _DEEPEST)

    def equal(self, a: Dim, b: Dim) -> bool:
        return self.at_most(a, b) and self.at_most(b, a)

    def simplified(self, size: Dim) -> Dim:
        """The same number, without the choices whose outcome is provable."""
        if not isinstance(size, Size):
            return size
        return sum(
            functools.reduce(operator.mul, map(self._simplified_atom, atoms), factor)
            for atoms, factor in size.terms.items()
        )

    def _simplified_atom(self, atom: Read | Derived) -> Dim:
        if isinstance(atom, Read):
            return of(atom)
        if atom not in self._simplified:
            left, right = self.simplified(atom.left), self.simplified(atom.right)
            self._simplified[atom] = self._applied(atom.function, left, right)
        return self._simplified[atom]

    def _applied(self, function: str, left: Dim, right: Dim) -> Dim:
        if function in ("floordiv", "mod"):
            return (
                of(Derived(function, left, right))
                if right == 0
                else _DIVISIONS[function](left, right)
            )
        if function == "broadcast":
            return left if self.equal(left, right) else broadcast_size(left, right)
        for low, high in ((left, right), (right, left)):
            if self.at_most(low, high):
                return low if function == "min" else high
        return (size_min if function == "min" else size_max)(left, right)

    def _is_non_negative(self, size: Dim, depth: int) -> bool:
        if not isinstance(size, Size):
            return size >= 0
        if (size, depth) not in self._proofs:
            is_plain = non_negative(size) or any(_follows(size, fact) for fact in self._facts)
            self._proofs[size, depth] = is_plain or (depth > 0 and self._by_cases(size, depth - 1))
        return self._proofs[size, depth]

    def _by_cases(self, size: Size, depth: int) -> bool:
        # Where both operands must be tried, nothing is lost, so those atoms go first.
        terms = [term for term in _linear_terms(size) if _can_be_bounded(term[0])]
        if not terms:
            return False
        atom, factor, rest = max(terms, key=lambda x: (_needs_both(*x[:2]), len(x[0].name)))
        if atom.function == "floordiv":
            lost = atom.right - 1
            bound = factor * (atom.left - lost if factor > 0 else atom.left)
            cases = [rest * atom.right + bound + lost, *[rest] * (factor > 0 and atom.non_negative)]
        elif atom.function == "mod":
            cases = [rest if factor > 0 else rest + factor * (atom.right - 1)]
        else:
            cases = [rest + factor * atom.left, rest + factor * atom.right]
        proofs = (self._is_non_negative(case, depth) for case in cases)
        return all(proofs) if _needs_both(atom, factor) else any(proofs)


_DIVISIONS = {"floordiv": operator.floordiv, "mod": operator.mod}


def typical(size: Dim) -> int:
    """A guess at a size's value. It may decide how fast a graph is, never whether it is right."""
    try:
        return int(substituted(size, dict.fromkeys(reads_in(size), _TYPICAL_SIZE)))
    except ZeroDivisionError:
        return _TYPICAL_SIZE


def _linear_terms(size: Dim) -> Iterator[tuple[Derived, int, Dim]]:
    """Each derived atom that is a term by itself, with its factor and the sum of the others."""
    for atoms, factor in size.terms.items() if isinstance(size, Size) else ():
        if len(atoms) == 1 and isinstance(atoms[0], Derived):
            yield atoms[0], factor, size - factor * of(atoms[0])


def _can_be_bounded(atom: Derived) -> bool:
    return atom.function not in _DIVISIONS or (isinstance(atom.right, int) and atom.right > 0)


def _needs_both(atom: Derived, factor: int) -> bool:
    """Whether a lower bound of the term must hold for both of the atom's operands."""
    return atom.function in ("broadcast", "min" if factor > 0 else "max")


def _follows(size: Size, fact: Dim) -> bool:
    """Whether the size is a positive multiple of the fact, plus something that is not negative."""
    shared = fact.terms.items() if isinstance(fact, Size) else ()
    ratios = {size.terms.get(atoms, 0) // factor for atoms, factor in shared if atoms}
    return any(ratio > 0 and non_negative(size - ratio * fact) for ratio in ratios)


def _consequences(fact: Dim) -> Iterator[Dim]:
    """The fact, and the same without the atoms that hide what it says of their operands."""
    yield fact
    for atom, factor, rest in _linear_terms(fact):
        if factor < 0 or not _can_be_bounded(atom):
            continue
        if atom.function == "floordiv":
            yield from _consequences(rest * atom.right + factor * atom.left)
        for operand, other in ((atom.left, atom.right), (atom.right, atom.left)):
            is_forced = atom.function == "max" and non_negative(-1 - rest - factor * other)
            if atom.function == "min" or is_forced:
                yield from _consequences(rest + factor * operand)
