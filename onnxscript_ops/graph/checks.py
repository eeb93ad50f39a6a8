"""Nodes that stop a run, and show their name in the runtime's error, if a condition fails.

A GPU's kernels cannot raise, and skip a bad index, but their host compares shapes. Other runtimes
take a shape on trust, or skip what no result needs. So a failed check is a scatter that is wrong
twice over, with more indices than updates and each out of range, and its result flows on as data.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from onnxscript_ops.graph.complex import Complex
from onnxscript_ops.graph.context import current
from onnxscript_ops.graph.operators import op
from onnxscript_ops.graph.shapes import reshape
from onnxscript_ops.graph.size import Derived, Dim, Size, non_negative
from onnxscript_ops.graph.tensor import Tensor
from onnxscript_ops.graph.values import constant

#: The keys in a check's metadata. `CAUSE` says who made the condition.
CONDITION, CAUSE = "assumption", "assumption_cause"
ASSUMED, ASSERTED = "assumed by the capture", "asserted by the model"


def token() -> Tensor | None:
    """A zero that exists only once every check so far has passed."""
    return current().scope.token


def first_token() -> Tensor:
    """A constant that stands for the token where nothing has been checked yet."""
    return constant([0], torch.int64)


def set_token(zero: Tensor | None) -> None:
    current().scope.token = zero


def switch_off() -> None:
    current().writes_checks = False


def are_on() -> bool:
    return current().writes_checks


def check(condition: Tensor | bool, text: str, cause: str = ASSUMED) -> None:
    if condition is True or getattr(condition, "literal", None) or not are_on():
        return
    # In int64, which a GPU provider leaves on the host with the sizes.
    failed = reshape(~constant(condition, torch.bool), [1]).to(torch.int64)
    places = op.Expand(failed, _as_a_shape(failed + 1), shape=[None], tolerant=True)
    zero, earlier = first_token(), token()
    passed = op.ScatterElements(zero if earlier is None else earlier, places, zero, tolerant=True)
    node = passed.ir.producer()
    node.name = CONDITION
    node.metadata_props.update({CONDITION: text, CAUSE: cause})
    set_token(passed)


def _as_a_shape(length: Tensor) -> Tensor:
    """The same vector of one number, in the one form that tools for static shapes all take.

    ONNX Runtime's quantizer wants a symbol for it, which a Range gives. tract wants none, and
    loses it in int32.
    """
    steps = op.Range(constant(0), op.Squeeze(length, shape=()), 1, shape=[None], tolerant=True)
    return op.Shape(steps, shape=[1]).to(torch.int32).to(torch.int64)


def require_equal(size: Dim, value: int) -> None:
    """Have the graph stop unless a size has the value that a translation relies on."""
    if isinstance(size, Size):
        _check_once(lambda: size.tensor() == value, f"{formula(size)} == {value}")


def require_unequal(size: Dim, value: int) -> None:
    if isinstance(size, Size) and not non_negative(size - value - 1):
        _check_once(lambda: size.tensor() != value, f"{formula(size)} != {value}")


def assert_non_negative(size: Dim) -> None:
    """Check `size >= 0`, where PyTorch requires it too. The export does not warn of it."""
    if isinstance(size, Size) and not non_negative(size):
        _check_once(lambda: size.tensor() >= 0, f"{formula(size)} >= 0", ASSERTED)


def _check_once(condition: Callable[[], Tensor], text: str, cause: str = ASSUMED) -> None:
    if not current().scope.facts.get(text):
        check(condition(), text, cause)
        current().scope.facts[text] = True


def behind_checks(x: Any) -> Any:
    """The same value, but computed after the checks."""
    if (zero := token()) is None:
        return x
    if isinstance(x, Complex):
        return Complex(behind_checks(x.real), x.imag)
    zero = reshape(zero, []).to(x.dtype)
    return x | zero if x.dtype == torch.bool else x - zero


def depending_on_checks(results: list[Tensor]) -> list[Tensor]:
    """A graph's results, changed so that at least one of them depends on every check."""
    if (zero := token()) is None or not results:
        return results
    seen, pending = set(), [x.ir for x in results]
    while pending:
        node = pending.pop().producer()
        if node is not None and node not in seen and node.op_type not in ("Shape", "Size"):
            seen.add(node)
            pending += [x for x in node.inputs if x is not None]
    if zero.ir.producer() in seen:
        return results
    smallest = min(results, key=lambda x: x.ndim)
    return [behind_checks(x) if x is smallest else x for x in results]


def formula(size: Dim, depth: int = 6) -> str:
    """A size as Python would write it."""
    if not isinstance(size, Size):
        return str(size)
    terms = []
    for atoms, factor in size.terms.items():
        factors = [_spelled(atom, depth) for atom in atoms]
        if len(factors) > 1 or factor != 1:
            factors = [f"({text})" if " // " in text or " % " in text else text for text in factors]
        terms.append(" * ".join([str(factor)] * (factor != 1 or not atoms) + factors))
    return " + ".join(terms).replace("+ -1 * ", "- ").replace("+ -", "- ")


def _spelled(atom: Any, depth: int) -> str:
    if not isinstance(atom, Derived):
        return atom.name
    if depth == 0:
        return "..."
    parts = [formula(part, depth - 1) for part in (atom.left, atom.right)]
    if atom.function in ("floordiv", "mod"):
        left, right = (f"({text})" if " " in text else text for text in parts)
        return f"{left} {'%' if atom.function == 'mod' else '//'} {right}"
    return f"{'min' if atom.function == 'min' else 'max'}({', '.join(parts)})"
