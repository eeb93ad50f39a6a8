"""Lists of tensors, and other sequences, whose length is known only when the graph runs."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch

from onnxscript_ops.capture.control_flow.conversion import current
from onnxscript_ops.capture.heap import UNDEFINED
from onnxscript_ops.torch_adapter import SYMBOLS, regions, symbols, trees
from onnxscript_ops.torch_adapter.pieces import Pieces
from onnxscript_ops.torch_adapter.recording import Unconvertible

NUMBERS = (bool, int, float, *SYMBOLS)
_JOINS = (torch.cat, torch.concat, torch.concatenate)


class Indexed(NamedTuple):
    """A range, or what `enumerate`, `zip` or `reversed` makes of one or of a tensor."""

    length: Any
    item: Callable[[Any], Any]


class DynamicRange:
    """Where it is not the subject of a converted loop, its length is decided."""

    def __init__(self, length: Any, item: Callable[[Any], Any], is_range: bool = False) -> None:
        self.indexed, self.is_range = Indexed(length, item), is_range

    def __len__(self) -> int:
        return int(self.indexed.length)

    def __getitem__(self, index: Any) -> Any:
        is_position = isinstance(index, int | torch.SymInt) and index >= 0
        if is_position and not index < self.indexed.length:
            raise IndexError("index out of range")
        return self.indexed.item(index) if is_position else list(self)[index]

    def __iter__(self) -> Iterator[Any]:
        return map(self.indexed.item, range(len(self)))


def indexed(sequence: Any) -> Indexed | None:
    """A sequence that can be read at a symbolic position."""
    if isinstance(sequence, DynamicRange):
        return sequence.indexed
    if isinstance(sequence, DynamicList):
        rows = rows_of(sequence.site, sequence.stacked(), sequence.has_numbers)
        return Indexed(rows.length, rows.__getitem__)
    if isinstance(sequence, Pieces):
        return Indexed(sequence.length, sequence.at)
    if isinstance(sequence, torch.Tensor) and sequence.ndim:
        return Indexed(sequence.shape[0], functools.partial(sequence.select, 0))
    if isinstance(sequence, range):
        return Indexed(len(sequence), lambda index: sequence.start + index * sequence.step)
    return None


def as_tensor(sequence: Any) -> torch.Tensor | None:
    """The items of a dynamic list or range."""
    if isinstance(sequence, DynamicRange) and sequence.is_range:
        return sequence.indexed.item(torch.arange(sequence.indexed.length))
    return sequence.stacked() if isinstance(sequence, DynamicList) else None


def is_dynamic(sequence: Any) -> bool:
    if isinstance(sequence, torch.Tensor):
        return sequence.ndim > 0 and isinstance(sequence.shape[0], torch.SymInt)
    return isinstance(sequence, DynamicRange | DynamicList | Pieces)


class _Items:
    """PyTorch finds this in a DynamicList that it is given, and asks it what to do."""

    def __init__(self, owner: DynamicList) -> None:
        self.owner = owner

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        options = dict(zip(("tensors", "dim"), args), **(kwargs or {}))
        if function in (torch.vstack, torch.hstack):
            items = options["tensors"]
            rank = items.tensor.ndim - (items.axis is None)
            if rank == 1 and function is torch.vstack:
                return torch.stack(items)
            return torch.cat(items, int(rank > 1 and function is torch.hstack))
        dim = options.get("dim", options.get("axis", 0))
        items = (
            list(list.__iter__(options["tensors"])) if function in (torch.stack, *_JOINS) else []
        )
        if function is torch.stack:
            parts = [x.owner.stacked() if isinstance(x, cls) else x[None] for x in items]
            return torch.cat(parts).movedim(0, dim)
        if function in _JOINS:
            return torch.cat([x.owner.joined(dim) if isinstance(x, cls) else x for x in items], dim)
        raise TypeError(f"{function.__name__} cannot take a list of a dynamic length")


class DynamicList(list[Any]):
    """The tensors are held stacked or, if their lengths along `axis` differ, joined along it."""

    #: For `Heap`.
    is_state = True
    tensor: Any = UNDEFINED
    axis: int | None

    def __init__(self, site: Any, items: Iterable[Any] = ()) -> None:
        super().__init__([_Items(self)])
        self.site, self.axis = site, None
        #: Whether the items are Python's numbers, and not tensors.
        self.has_numbers = False
        self.extend(items)

    def parts(self) -> dict[str, Any]:
        return {"axis": self.axis, "has_numbers": self.has_numbers, "tensor": self.tensor}

    @property
    def length(self) -> Any:
        return 0 if self.tensor is UNDEFINED else self.stacked().shape[0]

    def _refuse(self, *unused: Any) -> Any:
        raise Unconvertible(self.site, "a list that it fills is used other than by stack or cat")

    __setitem__ = __delitem__ = __contains__ = __eq__ = __mul__ = __reversed__ = _refuse  # type: ignore[assignment]
    clear = copy = count = index = pop = remove = reverse = sort = _refuse  # type: ignore[assignment]

    def append(self, x: Any) -> None:
        is_number = isinstance(x, NUMBERS)
        if self.tensor is UNDEFINED:
            self.has_numbers = is_number
        if is_number != self.has_numbers or not (is_number or isinstance(x, torch.Tensor)):
            self._refuse()
        x = regions.as_tensor(x, regions.kind_of(x)) if is_number else x
        if self.axis is None and (axes := varying_axes(x)):
            self.join_along(axes[0])
        self._add(x[None] if self.axis is None else x)

    def _add(self, piece: torch.Tensor) -> None:
        if self.tensor is UNDEFINED:
            self.tensor = piece.clone()
        elif self.tensor.dtype != piece.dtype or self.tensor.ndim != piece.ndim:
            self._refuse()
        else:
            axis = self.axis or 0
            shape = [*piece.shape[:axis], self.tensor.shape[axis], *piece.shape[axis + 1 :]]
            self.tensor = torch.cat([self.tensor.reshape(shape), piece], axis)  # it may be empty
        current().recording.may_share(self.site, [piece, self.tensor])

    def extend(self, items: Iterable[Any]) -> None:
        if not isinstance(items, DynamicList):
            for x in items:
                self.append(x)
        elif items.tensor is not UNDEFINED:
            if self.tensor is UNDEFINED:
                self.has_numbers = items.has_numbers
            if self.axis is None and items.axis is not None:
                self.join_along(items.axis)
            self._add(items.stacked() if self.axis is None else items.joined(self.axis))

    def insert(self, index: Any, x: Any) -> None:
        if index != 0:
            self._refuse()
        vars(self).update(([x] + self).parts())

    def __add__(self, items: Iterable[Any]) -> DynamicList:  # type: ignore[override]
        return DynamicList(self.site, self).__iadd__(items)

    def __radd__(self, items: Iterable[Any]) -> DynamicList:
        return DynamicList(self.site, items).__iadd__(self)

    def __iadd__(self, items: Iterable[Any]) -> DynamicList:  # type: ignore[misc]
        self.extend(items)
        return self

    def start_like(self, tensor: torch.Tensor, axis: int | None) -> None:
        """It stays empty, in a form that can be merged with `tensor`."""
        with regions.untraced():
            sizes = [n if isinstance(n, int) else 0 for n in tensor.shape]
        sizes[axis or 0] = 0
        self.axis, self.tensor = axis, torch.zeros(sizes, dtype=tensor.dtype, device=tensor.device)

    def join_along(self, axis: Any) -> None:
        if self.tensor is not UNDEFINED:
            self.tensor = self.joined(axis)
        self.axis = axis

    def stacked(self) -> torch.Tensor:
        return self.tensor if self.axis is None and self.tensor is not UNDEFINED else self._refuse()

    def joined(self, dim: int) -> torch.Tensor:
        if self.axis is not None:
            return self.tensor if dim % self.tensor.ndim == self.axis else self._refuse()
        dim %= self.stacked().ndim - 1
        return self.tensor.movedim(0, dim).flatten(dim, dim + 1)

    def __len__(self) -> int:
        return int(self.length)

    def __bool__(self) -> bool:
        return bool(self.length)

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, index: Any) -> Any:
        if not isinstance(index, slice):
            return self.stacked()[index].item() if self.has_numbers else self.stacked()[index]
        rows = self.stacked().flip(0) if index == slice(None, None, -1) else self.stacked()[index]
        return rows_of(self.site, rows, self.has_numbers)


# Or else code that walks a result would take it for a leaf, and pass its tensors over.
trees.register_sequence(DynamicList, list)


def rows_of(site: Any, tensor: torch.Tensor, as_numbers: bool = False) -> DynamicList:
    rows = DynamicList(site)
    rows.tensor, rows.has_numbers = tensor, as_numbers
    return rows


def repeated(site: Any, item: Any, count: torch.SymInt) -> DynamicList:
    """`[item] * count`."""
    items = DynamicList(site, [item])
    row = items.stacked()
    return rows_of(site, row.expand(torch.sym_max(count, 0), *row.shape[1:]), items.has_numbers)


def varying_axes(x: torch.Tensor) -> list[int]:
    """The axes whose sizes may differ from one pass of the enclosing loops to the next."""
    if not (loops := current().loops):
        return []
    with regions.untraced():
        shape: Any = x.shape
    sizes = [(axis, n.node) for axis, n in enumerate(shape) if isinstance(n, torch.SymInt)]
    return [axis for axis, n in sizes if symbols.underlying(n.shape_env, n.expr) - loops[-1][1]]
