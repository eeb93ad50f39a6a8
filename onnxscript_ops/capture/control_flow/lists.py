"""Lists of tensors, and other sequences, whose length is known only when the graph runs."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable, Hashable, Iterable, Iterator, MappingView, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import torch

from onnxscript_ops.capture.control_flow.conversion import current
from onnxscript_ops.capture.effects.contents import UNDEFINED
from onnxscript_ops.capture.tracer import regions
from onnxscript_ops.capture.tracer.pieces import Pieces
from onnxscript_ops.capture.tracer.recording import Restart, Unconvertible
from onnxscript_ops.torch_compat import SYMBOLS, Args, Keywords, expression, symbols, trees

if TYPE_CHECKING:
    from onnxscript_ops.capture.control_flow.sites import Site

NUMBERS = (bool, int, float, *SYMBOLS)
_JOINS = (torch.cat, torch.concat, torch.concatenate)


class Indexed(NamedTuple):
    """A range, or what `enumerate`, `zip` or `reversed` makes of one or of a tensor."""

    #: The length that a loop finds on reaching a position. Its body may have changed a list's.
    length_at: Callable[[Any], Any]
    item: Callable[[Any], Any]

    @classmethod
    def fixed(cls, length: Any, item: Callable[[Any], Any]) -> Indexed:
        return cls(lambda index: length, item)

    @property
    def length(self) -> Any:
        return self.length_at(0)

    def each(self) -> Iterator[Any]:
        """The items, under a guard on the length, and another each time that it changes."""

        def positions(formula: object, length: int, index: int = 0) -> Iterator[int]:
            while index < length:
                yield index
                if expression(now := self.length_at(index := index + 1)) != formula:
                    formula, length = expression(now), int(now)

        return map(self.item, positions(expression(first := self.length), int(first)))


class DynamicRange:
    """A sequence of dynamic length. Any use but in a converted loop puts a guard on its length."""

    def __init__(
        self, site: Site, items: Indexed, kind: type, beside: Iterable[object] | None = None
    ) -> None:
        """`kind` is the class that the model takes this object for, such as `range` or `zip`.

        `beside` is a plain sequence that it is zipped with, and so is no longer than.
        """
        self.site, self.kind, self._indexed, self._is_read = site, kind, items, False
        self.beside = beside

    @property
    def indexed(self) -> Indexed:
        if self._is_read:
            raise Unconvertible(self.site, "it makes an iterator that is read twice")
        self._is_read = issubclass(self.kind, Iterator)
        return self._indexed

    def __len__(self) -> int:
        return int(self._indexed.length)

    def __getitem__(self, index: Any) -> Any:
        is_position = isinstance(index, int | torch.SymInt) and index >= 0
        if is_position and not index < self.indexed.length:
            raise IndexError("index out of range")
        return self.indexed.item(index) if is_position else list(self)[index]

    def __iter__(self) -> Iterator[Any]:
        return self.indexed.each()


class Keyed(dict[Any, Any]):
    """A dict whose `keys()` are a dynamic list."""


class DynamicGenerator:
    """A generator expression over a dynamic sequence. Nothing is computed until it is read."""

    kind = types.GeneratorType

    def __init__(self, site: Site, source: Any, items_for: Callable[[Any], Iterable[Any]]) -> None:
        self.site, self._parts = site, [source, items_for]

    def take(self) -> list[Any]:
        if not (parts := self._parts):
            raise Unconvertible(self.site, "it makes a generator that is read twice")
        self._parts = []
        return parts

    def __iter__(self) -> Iterator[Any]:
        source, items_for = self.take()
        return (x for item in source for x in items_for(item))


def listed(items: Any) -> Any:
    """A dynamic generator or dict as a dynamic list. Anything else is returned as it is."""
    if isinstance(items, Keyed):
        return items.keys()
    return items.site.listed(*items.take()) if isinstance(items, DynamicGenerator) else items


def indexed(sequence: Any) -> Indexed | None:
    """The sequence's length and item function, or None if it takes no symbolic position."""
    if isinstance(sequence, DynamicRange | DynamicList):
        items = sequence.indexed
        is_of_a_dict = issubclass(sequence.kind, MappingView)  # which no loop may resize
        return Indexed.fixed(items.length, items.item) if is_of_a_dict else items
    if isinstance(sequence, Pieces):
        return Indexed.fixed(sequence.length, sequence.at)
    if isinstance(sequence, torch.Tensor) and sequence.ndim:
        return Indexed.fixed(sequence.shape[0], functools.partial(sequence.select, 0))
    if isinstance(sequence, range):
        return Indexed.fixed(len(sequence), lambda index: sequence.start + index * sequence.step)
    return None


def backwards(items: Indexed) -> Indexed:
    """As `reversed`, which starts at the last position, and ends early if a list has shrunk."""
    length = items.length

    def length_at(index: Any) -> Any:
        if expression(now := items.length) == expression(length):
            return length
        return length * torch.sym_min(torch.sym_max(now - (length - 1 - index), 0), 1)

    return Indexed(length_at, lambda index: items.item(length - 1 - index))


def as_tensor(sequence: Any) -> torch.Tensor | None:
    """The items of a dynamic list or range as one tensor. None for any other sequence."""
    if isinstance(sequence, DynamicRange) and sequence.kind is range:
        return sequence.indexed.item(torch.arange(sequence.indexed.length))
    return sequence.stacked() if isinstance(sequence, DynamicList) else None


def is_dynamic(sequence: Any) -> bool:
    if isinstance(sequence, torch.Tensor):
        return sequence.ndim > 0 and isinstance(sequence.shape[0], torch.SymInt)
    return isinstance(sequence, DynamicRange | DynamicList | Pieces)


class _Items:
    """What C code finds in a DynamicList. Its `__torch_function__` handles `stack` and `cat`."""

    def __init__(self, owner: DynamicList | None) -> None:
        self.owner = owner

    @classmethod
    def of(cls, owner: DynamicList) -> list[_Items]:
        """With fillers: `heapq` would leave one element as it is, but fails to compare these."""
        return [cls(owner), cls(None), cls(None), cls(None)]

    @classmethod
    def __torch_function__(
        cls,
        function: Callable[..., Any],
        types: Sequence[type],
        args: Args = (),
        kwargs: Keywords | None = None,
    ) -> Any:
        options = dict(zip(("tensors", "dim"), args), **(kwargs or {}))
        if function in (torch.vstack, torch.hstack):
            items = options["tensors"]
            rank = items.rank
            if rank == 1 and function is torch.vstack:
                return torch.stack(items)
            return torch.cat(items, int(rank > 1 and function is torch.hstack))
        dim = options.get("dim", options.get("axis", 0))
        held = list.__iter__(options["tensors"]) if function in (torch.stack, *_JOINS) else ()
        items = [y for x in held if (y := x.owner if isinstance(x, cls) else x) is not None]
        if function is torch.stack:
            parts = [x.stacked() if isinstance(x, DynamicList) else x[None] for x in items]
            return torch.cat(parts).movedim(0, dim)
        if function in _JOINS:
            return torch.cat(
                [x.joined(dim) if isinstance(x, DynamicList) else x for x in items], dim
            )
        raise TypeError(f"{function.__name__} cannot take a list of a dynamic length")


class DynamicList(list[Any]):
    """A list of dynamic length, held as one tensor.

    The items are stacked or, if their lengths along `axis` differ, concatenated along it.
    """

    #: Tells `Snapshot` to save and restore this object's attributes.
    is_state = True
    tensor: Any = UNDEFINED
    axis: int | None
    #: The class that the model takes this object for.
    kind: type = list

    def __init__(self, site: Site, items: Iterable[Any] = (), name: Hashable = None) -> None:
        """`name` identifies this list, and those that are made from it, in the plan."""
        super().__init__(_Items.of(self))
        self.site, self.name, self.axis = site, name or (site, ""), None
        #: Whether the items are Python's numbers, and not tensors.
        self.has_numbers = False
        self.extend(items)

    def parts(self) -> dict[str, Any]:
        return {"axis": self.axis, "has_numbers": self.has_numbers, "tensor": self.tensor}

    def twin(self) -> Self:
        twin = list.__new__(type(self))
        list.extend(twin, _Items.of(twin))
        vars(twin).update(vars(self))
        return twin

    @property
    def rank(self) -> int:
        """The rank of each item."""
        return self.tensor.ndim - (self.axis is None)

    @property
    def has_items(self) -> bool:
        """Whether the dtype and shape of the items are known. The list may still be empty."""
        return self.tensor is not UNDEFINED

    @property
    def length(self) -> Any:
        return 0 if self.tensor is UNDEFINED else self.stacked().shape[0]

    @property
    def indexed(self) -> Indexed:
        return Indexed(lambda index: self.length, self.__getitem__)

    def _refuse(self, *unused: Any, **named: Any) -> Any:
        """Trace again with this list as a PackedList, or give up if that was already planned."""
        if self.name in current().layouts:
            raise Unconvertible(
                self.site, "a list that it fills is used other than by stack or cat"
            )
        current().layouts[self.name] = None
        raise Restart

    def sort(self, **options: Any) -> None:
        """Never runs in a rewritten function, which calls `ordering.sort` in its place."""
        self._refuse()

    def has(self, x: object) -> Any:
        return self._refuse()

    def padded(self, value: float, on_the_left: bool) -> torch.Tensor:
        return self.stacked() if self.axis is None else self._refuse()

    __setitem__ = __delitem__ = __contains__ = __mul__ = __rmul__ = _refuse  # type: ignore[assignment]
    __lt__ = __le__ = __gt__ = __ge__ = _refuse  # type: ignore[assignment]
    clear = copy = count = index = pop = remove = reverse = _refuse  # type: ignore[assignment]

    def __eq__(self, other: object) -> Any:
        return self.length == 0 if type(other) is self.kind and not other else self._refuse()

    def __ne__(self, other: object) -> Any:
        return torch.sym_not(self == other)

    def append(self, x: Any) -> None:
        is_number = isinstance(x, NUMBERS)
        if self.tensor is UNDEFINED:
            self.has_numbers = is_number
        if is_number != self.has_numbers or not (is_number or isinstance(x, torch.Tensor)):
            self._refuse()
        if not is_number:
            current().aliases.put_in_a_list([x])
            current().repeating.update([self.name] * current().recording.is_shared(x))
        x = regions.as_tensor(x, regions.kind_of(x)) if is_number else x
        if len(axes := varying_axes(x)) > 1 and self.name not in current().layouts:
            self._refuse()
        if self.axis is None and axes:
            self.join_along(axes[0])
        self._add(x[None] if self.axis is None else x)

    def _add(self, piece: torch.Tensor) -> None:
        if self.tensor is UNDEFINED:
            self.tensor = self._copy_of(piece, piece.clone())
        elif self.tensor.dtype != piece.dtype or self.tensor.ndim != piece.ndim:
            self._refuse()
        else:
            axis = self.axis or 0
            shape = [*piece.shape[:axis], self.tensor.shape[axis], *piece.shape[axis + 1 :]]
            if _may_be_ragged(self.tensor.shape, shape, axis):
                self._refuse()
            both = torch.cat([self.tensor.reshape(shape), piece], axis)
            self.tensor = self._copy_of(self.tensor, self._copy_of(piece, both))

    def _copy_of(self, source: torch.Tensor, copy: torch.Tensor) -> torch.Tensor:
        """Note that in Python the two hold the same items, so that a write would show in both."""
        if not self.has_numbers:
            current().recording.may_share(self.site, [source, copy])
        return copy

    def extend(self, items: Iterable[Any]) -> None:
        if not isinstance(items := listed(items), DynamicList):
            for x in items:
                self.append(x)
        elif type(items) is not DynamicList:
            self._refuse()
        elif items.tensor is not UNDEFINED:
            if self.tensor is UNDEFINED:
                self.has_numbers = items.has_numbers
            if self.axis is None and items.axis is not None:
                self.join_along(items.axis)
            current().repeating.add(self.name)
            piece = items.stacked() if self.axis is None else items.joined(self.axis)
            self._add(self._copy_of(items.tensor, piece))

    def insert(self, index: Any, x: object) -> None:
        if index != 0:
            self._refuse()
        vars(self).update(([x] + self).parts())

    def __add__(self, items: Iterable[Any]) -> DynamicList:  # type: ignore[override]
        return self._joined(self, items)

    def __radd__(self, items: Iterable[Any]) -> DynamicList:
        return self._joined(items, self)

    def _joined(self, first: Iterable[Any], second: Iterable[Any]) -> DynamicList:
        both = DynamicList(self.site, first, self.name)
        both.extend(second)
        return both.standing_for(self.kind)

    def standing_for(self, kind: type) -> Self:
        self.kind = kind
        return self

    def __iadd__(self, items: Iterable[Any]) -> DynamicList:  # type: ignore[misc]
        if self.kind is tuple:
            return self + items
        self.extend(items)
        return self

    def start_like(self, tensor: torch.Tensor, axis: int | None) -> None:
        """Make this an empty list whose tensor can be merged with `tensor`."""
        with regions.untraced():
            sizes = [n if isinstance(n, int) else 0 for n in tensor.shape]
        sizes[axis or 0] = 0
        self.axis, self.tensor = axis, torch.zeros(sizes, dtype=tensor.dtype, device=tensor.device)

    def join_along(self, axis: Any) -> None:
        if self.tensor is not UNDEFINED:
            self.tensor = self._copy_of(self.tensor, self.joined(axis))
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
        return self.indexed.each()

    def __reversed__(self) -> Iterator[Any]:
        return backwards(self.indexed).each()

    def __getitem__(self, index: Any) -> Any:
        if not isinstance(index, slice):
            row = self.stacked()[index]
            if self.name in current().repeating:  # a write to the view would reach one place only
                row = self._copy_of(row, row.clone())
            current().aliases.taken_from_a_list(self.site, [] if self.has_numbers else [row])
            return row.item() if self.has_numbers else row
        rows = self.stacked()
        rows = self._copy_of(rows, rows.flip(0)) if index == slice(None, None, -1) else rows[index]
        part = rows_of(self.site, rows, self.has_numbers).standing_for(self.kind)
        part.name = self.name
        return part


# Unregistered, it would be a leaf to code that walks a result, which would miss its tensors.
trees.register_sequence(DynamicList, list)


def rows_of(site: Site, tensor: torch.Tensor, as_numbers: bool = False) -> DynamicList:
    rows = DynamicList(site)
    if as_numbers:  # Python's numbers have 64 bits
        wide = torch.float64 if tensor.is_floating_point() else torch.int64
        tensor = tensor.to(torch.bool if tensor.dtype == torch.bool else wide, copy=True)
    rows.tensor, rows.has_numbers = tensor, as_numbers
    return rows


def _may_be_ragged(held: Sequence[Any], new: Sequence[Any], axis: int) -> bool:
    """Whether a list's items, of the first shape, may not all have the second."""

    def is_of_inputs(n: Any) -> bool:
        if not isinstance(n, torch.SymInt):
            # An empty list has a size of 0 where that of its items is not known yet.
            return n != 0 or (type(held[axis]) is int and held[axis] > 0)
        env = n.node.shape_env
        return all(map(env.var_to_sources.get, symbols.underlying(env, n.node.expr)))

    pairs = [(m, n) for m, n in zip(held, new) if expression(m) != expression(n)]
    pairs = [(m, n) for m, n in pairs if is_of_inputs(m) and (type(n) is int or is_of_inputs(n))]
    if len(pairs) == 1 and current().loops:
        # Two inputs' batches, as a rule. The plain form is quicker, and fails if they differ.
        return symbols.example(pairs[0][0]) != symbols.example(pairs[0][1])
    return bool(pairs)


def varying_axes(x: torch.Tensor) -> list[int]:
    """The axes whose sizes may differ from one iteration of the enclosing loops to the next."""
    if not (loops := current().loops):
        return []
    with regions.untraced():
        shape: Any = x.shape
    sizes = [(axis, n.node) for axis, n in enumerate(shape) if isinstance(n, torch.SymInt)]
    return [axis for axis, n in sizes if symbols.underlying(n.shape_env, n.expr) - loops[-1][1]]
