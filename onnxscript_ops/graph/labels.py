"""What the names and Dims of the inputs' axes say about sizes.

Nothing holds a caller to them, so each axis keeps a size of its own. They may be relied on only
where a check or a kernel stops the run if they are untrue.
"""

from __future__ import annotations

import re

from onnxscript_ops.graph.context import current
from onnxscript_ops.graph.size import Dim, Read, of, only_atom, substituted

#: How PyTorch names a derived Dim: `2*n + 1`.
_DERIVED = re.compile(r"(?:(\d+)\*)?([^\W\d]\w*)(?: ([+-] \d+))?")


def declare(size: Dim, label: str, example: int) -> None:
    """Record an input axis's label. Axes of one name that differ in the example stay apart."""
    atom, match = only_atom(size), _DERIVED.fullmatch(label)
    if isinstance(atom, Read):
        factor, root, offset = match.groups() if match else (None, label, None)
        factor, offset = int(factor or 1), int((offset or "0").replace(" ", ""))
        name = f"<{root} = {(example - offset) // max(factor, 1)}>"
        current().labels[atom] = factor * of(Read(name, atom.source, atom.axis)) + offset


def as_labelled(size: Dim) -> Dim:
    """A size in terms of the labels. It is for comparing, and cannot be computed."""
    return substituted(size, current().labels)


def are_labelled_equal(first: Dim, *others: Dim) -> bool:
    return all(size == first or as_labelled(size) == as_labelled(first) for size in others)
