"""A list of dynamic length in its general form, for what one tensor cannot stand for.

Its items may be tensors of different sizes, or tuples, dicts and records of them. A list takes this
form in the next trace once it has been asked for something that the plain form cannot do.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from onnxscript_ops.capture.control_flow import items as item_forms
from onnxscript_ops.capture.control_flow import lists
from onnxscript_ops.capture.control_flow.conversion import current
from onnxscript_ops.capture.control_flow.identity import Flag
from onnxscript_ops.capture.control_flow.items import Column, Layout
from onnxscript_ops.capture.control_flow.lists import DynamicList
from onnxscript_ops.capture.control_flow.merging import Mismatch
from onnxscript_ops.capture.tracer import regions
from onnxscript_ops.capture.tracer.recording import Restart, Unconvertible
from onnxscript_ops.torch_compat import SYMBOLS, Int, trees

if TYPE_CHECKING:
    from onnxscript_ops.capture.control_flow.sites import Site


def new_list(site: Site, items: Iterable[Any] = (), variable: str = "") -> DynamicList:
    """A DynamicList, or a PackedList if the plan asks for one here."""
    if (name := (site, variable)) in current().layouts:
        return PackedList(site, items, name)
    return DynamicList(site, items, name)


def as_planned(items: DynamicList) -> DynamicList:
    if isinstance(items, PackedList) or items.name not in current().layouts:
        return items
    return PackedList(items.site, items, items.name).standing_for(items.kind)


def packed(site: Site, items: Sequence[Any]) -> PackedList:
    """The items as a PackedList that is only to be read.

    Raises Mismatch if they differ too much.
    """
    if isinstance(items, PackedList):
        return items
    if isinstance(items, DynamicList):
        return PackedList(site, items, items.name, _layout_of_rows(items))
    layouts = (item_forms.taken_apart(x).layout for x in items)
    return PackedList(site, items, layout=functools.reduce(Layout.widened, layouts))


def repeated(site: Site, items: Sequence[Any], count: torch.SymInt) -> DynamicList:
    """`items * count`."""
    rows = new_list(site, items).standing_for(type(items))
    if len(items) > 1 or isinstance(rows, PackedList):
        return rows * count
    rows.tensor = rows.stacked().expand(torch.sym_max(count, 0), *rows.stacked().shape[1:])
    return rows


def _layout_of_rows(items: DynamicList) -> Layout:
    rows = Column.of(items.stacked())
    kinds = {dtype: kind for kind, dtype in regions.DTYPES.items()}
    column = Column(kinds[rows.kind]) if items.has_numbers else rows._replace(sizes=rows.sizes[1:])
    return Layout(Column, (column,))


class PackedList(DynamicList):
    """A list of dynamic length, held as one tensor for each column.

    A column with static sizes is stacked. Any other is flat, one item after another.
    """

    def __init__(
        self,
        site: Site,
        items: Iterable[Any] = (),
        name: Hashable = None,
        layout: Layout | None = None,
    ) -> None:
        super().__init__(site)
        self.name = name
        #: The layout of the items. It is None until a trace has put something in the list.
        self.layout: Any = layout or current().layouts.get(name)
        self.has_numbers = self.is_plain and self._forms[0].kind in regions.DTYPES
        self.clear()
        self.extend(items)

    @property
    def is_plain(self) -> bool:
        """Whether each item is one tensor or one number."""
        return self.layout is not None and self.layout.shell is Column

    @property
    def _forms(self) -> tuple[Column, ...]:
        return self.layout.columns if self.layout else ()

    def parts(self) -> dict[str, Any]:
        return {"layout": self.layout, "sizes": self.sizes, "columns": self.columns}

    @property
    def has_items(self) -> bool:
        return self.layout is not None

    @property
    def rank(self) -> int:
        return len(self._forms[0].sizes) if self.is_plain else self._refuse()

    @property
    def length(self) -> Any:
        return self.sizes.shape[0]

    def _refuse(self, *unused: Any, **named: Any) -> Any:
        raise Unconvertible(
            self.site, "a list that it fills is used in a way that we do not follow"
        )

    def clear(self) -> None:
        count = sum(form.sizes.count(None) for form in self._forms)
        #: One row for each item: a 1, so that no row is empty, and then the item's varying sizes.
        self.sizes = torch.zeros(0, 1 + count, dtype=torch.int64)
        self.columns = tuple(
            torch.zeros(0, *() if None in form.sizes else form.sizes, dtype=form.dtype)  # type: ignore[arg-type]
            for form in self._forms
        )

    def _fit(self, layout: Layout) -> None:
        try:
            wide = self.layout.widened(layout) if self.layout else layout
            planned = current().layouts.get(self.name)
            wide = planned.widened(wide) if planned and wide is not self.layout else wide
        except Mismatch as mismatch:
            raise Unconvertible(self.site, f"it fills a list, and {mismatch}") from None
        if wide is not self.layout:
            if self.name is None or wide is planned:
                self._refuse()
            current().layouts[self.name] = wide
            raise Restart

    def append(self, x: object) -> None:
        self.extend([x])

    def extend(self, items: Iterable[Any]) -> None:
        if isinstance(items := lists.listed(items), DynamicList):
            return self._add_list(items)
        try:
            given = list(map(item_forms.taken_apart, items))
        except Mismatch as mismatch:
            raise Unconvertible(self.site, f"it fills a list, and {mismatch}") from None
        for item in given:
            self._fit(item.layout)
            current().aliases.keep_unchanged(self.site, item.containers)
            current().aliases.put_in_a_list([*item.containers, *_tensors(item.leaves)])
        if given:
            by_column = zip(self._forms, zip(*(item.leaves for item in given)))
            rows = [_sizes_of(self._forms, item.leaves) for item in given]
            with current().recording.merging():
                sizes = _numbers([n for row in rows for n in row], int).reshape(len(rows), -1)
                self._add_rows(sizes, [_column(form, leaves) for form, leaves in by_column])
            self._shares([x for item in given for x in _tensors(item.leaves)])

    def _add_list(self, items: DynamicList) -> None:
        if not isinstance(items, PackedList):
            if not items.has_items:
                return
            self._fit(_layout_of_rows(items))
            forms, columns, counts = self._forms, [items.stacked()], [1, *items.stacked().shape[1:]]
            sizes = _numbers(counts, int).expand(items.length, -1)
            own: Sequence[Sequence[int | None]] = [[None] * (len(counts) - 1)]
        elif items.layout is None:
            return
        else:
            self._fit(items.layout)
            forms, columns, sizes = self._forms, list(items.columns), items.sizes
            own = [form.sizes for form in items._forms]
        with current().recording.merging():
            given = iter(ones := sizes.unbind(1))
            wanted = [next(given)]
            for n, ours in zip((n for x in own for n in x), (n for x in forms for n in x.sizes)):
                size = next(given) if n is None else ones[0] * n
                wanted += [size] * (ours is None)
            flat = (x.flatten() if None in form.sizes else x for x, form in zip(columns, forms))
            self._add_rows(torch.stack(wanted, 1), list(flat))
        self._shares(columns)

    def _add_rows(self, sizes: Tensor, columns: Sequence[Tensor]) -> None:
        self.sizes = torch.cat([self.sizes, sizes])
        earlier = self.columns
        self.columns = tuple(torch.cat([a, b.to(a.dtype)]) for a, b in zip(earlier, columns))
        self._shares(earlier)

    def _shares(self, tensors: Sequence[Tensor]) -> None:
        """Record that these tensors may share memory with the list, as its items do in Python."""
        own = [x for x, form in zip(self.columns, self._forms) if form.kind not in regions.DTYPES]
        if own and tensors:
            current().recording.may_share(self.site, [*own, *tensors])

    def _shapes(self, sizes: Tensor) -> Iterator[list[Any]]:
        """Each column's sizes, for one row of `self.sizes` or for all."""
        given = iter(sizes.unbind(-1)[1:])
        return ([next(given) if n is None else n for n in form.sizes] for form in self._forms)

    def item(self, index: Any) -> Any:
        this, row, leaves = current().recording, self.sizes[index], []
        with this.merging():
            shapes = zip(self._shapes(row), self._shapes(self.sizes))
            for column, form, (shape, all_shapes) in zip(self.columns, self._forms, shapes):
                if None in form.sizes:
                    shape = [_size(n) for n in shape]
                    start = _starts(_counts(all_shapes))[index]
                    leaves.append(column[start + torch.arange(math.prod(shape))].reshape(shape))
                elif form.kind in regions.DTYPES:
                    leaves.append(number := regions.as_number(this, column[index], None))
                    if form.has_ints:
                        this.maybe_integers[number.node.expr] = self.site
                else:
                    leaves.append(column[index].clone())
        self._shares(_tensors(leaves))
        item, containers = item_forms.put_together(self.layout, leaves)
        current().aliases.keep_unchanged(self.site, containers)
        current().aliases.taken_from_a_list(self.site, [*containers, *_tensors(leaves)])
        return item

    def taken(self, positions: Tensor) -> PackedList:
        """A list of the items at these positions."""
        (other := self.twin()).keep(positions)
        return other

    def keep(self, positions: Tensor) -> None:
        def gathered(column: Tensor, form: Column, shape: list[Any]) -> Tensor:
            if None not in form.sizes:
                return column.index_select(0, positions)
            counts = _counts(shape)
            starts, counts = _starts(counts)[positions], counts[positions]
            shifts = (starts - _starts(counts)).repeat_interleave(counts)
            return column[shifts + torch.arange(shifts.shape[0])]

        earlier = self.columns
        with current().recording.merging():
            self.columns = tuple(map(gathered, earlier, self._forms, self._shapes(self.sizes)))
            self.sizes = self.sizes.index_select(0, positions)
        self._shares(earlier)

    def put(self, position: Any, x: Any) -> None:
        """Replace the item at a position, or append `x` if the position is the list's length."""
        count = self.length
        positions = torch.arange(torch.sym_max(count, position + 1))
        self.append(x)
        self.keep(positions.masked_fill(positions == position, count))

    def position_of(self, x: object) -> Any:
        """The position of the first item that equals `x`, or else the list's length."""
        if self.layout is None or _is_zero(self.length):
            return 0
        wanted = item_forms.taken_apart(x)
        for layout in (self.layout, wanted.layout):
            are_numbers = all(form.kind in regions.DTYPES for form in layout.columns)
            if not (are_numbers and item_forms.is_key(layout.shell)):
                self._refuse()
        if not item_forms.are_alike(self.layout.shell, wanted.layout.shell, as_keys=True):
            return self.length
        matches = functools.reduce(
            operator.and_, map(_equal, self.columns, wanted.leaves), self.sizes[:, 0] == 1
        )
        return _size((matches.cumsum(0) == 0).sum())

    __lt__ = __le__ = __gt__ = __ge__ = count = _refuse  # type: ignore[assignment]

    def has(self, x: object) -> Flag:
        return False if _is_zero(self.length) else self.position_of(x) < self.length

    def _position(self, index: Any) -> Any:
        index = index.item() if isinstance(index, Tensor) else index
        is_inside = (index >= -self.length) & (index < self.length)
        require(self.site, is_inside, IndexError)
        if isinstance(index, SYMBOLS):
            return index % self.length
        return index + self.length if index < 0 else index

    def __contains__(self, x: object) -> bool:
        return bool(self.has(x))

    def index(self, x: object) -> Any:  # type: ignore[override]
        require(self.site, (position := self.position_of(x)) < self.length, ValueError)
        return position

    def __getitem__(self, index: Any) -> Any:
        if not isinstance(index, slice):
            return self.item(index)
        positions = torch.arange(self.length)
        return self.taken(positions.flip(0) if index == slice(None, None, -1) else positions[index])

    def __setitem__(self, index: Any, x: Any) -> None:
        self._refuse() if isinstance(index, slice) else self.put(self._position(index), x)

    def __delitem__(self, index: Any) -> None:
        if isinstance(index, slice):
            self._refuse()
        position, positions = self._position(index), torch.arange(self.length - 1)
        self.keep(positions + (positions >= position))

    def pop(self, index: Any = -1) -> Any:
        item = self.item(index)
        del self[index]
        return item

    def remove(self, x: Any) -> None:
        del self[self.index(x)]

    def insert(self, index: Any, x: object) -> None:
        positions = torch.arange(self.length)
        last = positions.new_full((1,), self.length)
        self.append(x)
        self.keep(torch.cat([positions[:index], last, positions[index:]]))

    def reverse(self) -> None:
        self.keep(torch.arange(self.length).flip(0))

    def copy(self) -> PackedList:
        return self.twin()

    def __mul__(self, count: Any) -> PackedList:
        return self.taken(torch.arange(self.length).repeat(torch.sym_max(count, 0)))

    __rmul__ = __mul__

    def _joined(self, first: Iterable[Any], second: Iterable[Any]) -> DynamicList:
        both = PackedList(self.site, first, self.name, self.layout)
        both.extend(second)
        return both.standing_for(self.kind)

    def _only_column(self, free_axis: int | None) -> tuple[Tensor, list[Any]]:
        """The single column and its items' sizes.

        The items must be tensors that differ along no axis but `free_axis`.
        """
        if not self.is_plain:
            self._refuse()
        (shape,) = self._shapes(self.sizes)
        for axis, sizes in enumerate(shape):
            if isinstance(sizes, Tensor) and axis != free_axis:
                are_equal: Any = (sizes == sizes[0]).all().item()
                require(self.site, are_equal, RuntimeError)
                shape[axis] = _size(sizes[0])
        return self.columns[0], shape

    def stacked(self) -> Tensor:
        column, shape = self._only_column(None)
        with current().recording.merging():
            return column.reshape(self.length, *shape)

    def joined(self, dim: int) -> Tensor:
        dim %= self.rank
        column, shape = self._only_column(dim)
        with current().recording.merging():
            lengths = shape[dim] * self.sizes[:, 0]
            outer, inner = math.prod(shape[:dim]), math.prod(shape[dim + 1 :])
            owners = torch.arange(self.length).repeat_interleave(lengths)
            starts, places = _starts(lengths)[owners], torch.arange(owners.shape[0])
            rows = starts * (outer - 1) + places + torch.arange(outer)[:, None] * lengths[owners]
            pieces = column.flatten().reshape(outer * owners.shape[0], inner)[rows]
            return pieces.reshape(*shape[:dim], owners.shape[0], *shape[dim + 1 :])

    def padded(self, value: float, on_the_left: bool) -> Tensor:
        """The items, stacked, each as long as the longest."""
        column, (lengths, *shape) = self._only_column(0)
        with current().recording.merging():
            lengths = (lengths * self.sizes[:, 0])[:, None]
            places = torch.arange(longest := _size(lengths.max()))
            places = places - (longest - lengths) if on_the_left else places
            rows = column.flatten().reshape(count := _size(lengths.sum()), *shape)
            rows = torch.cat([rows, rows.new_full((1, *shape), value)])
            is_inside = (places >= 0) & (places < lengths)
            return rows[(_starts(lengths) + places).masked_fill(~is_inside, count)]


trees.register_sequence(PackedList, list)


def require(site: Site, condition: Flag, error: type[Exception]) -> None:
    """Have the graph check a condition without which Python raises `error`."""
    if condition is False:
        raise error("the item is not there, or does not fit")
    if condition is not True:
        if not current().may_require(condition, True):
            raise Unconvertible(site, "the model catches the error of a missing item")
        current().require(condition, True, site.file, error)


def _tensors(leaves: Sequence[Any]) -> list[Tensor]:
    return [x for x in leaves if isinstance(x, Tensor)]


def _is_zero(count: Int) -> bool:
    return isinstance(count, int) and count == 0


def _equal(column: Tensor, number: Any) -> Tensor:
    value = regions.as_tensor(number, regions.kind_of(number))
    dtype = torch.promote_types(column.dtype, value.dtype)
    return column.to(dtype) == value.to(dtype)


def _size(n: Any) -> Any:
    is_traced = isinstance(n, Tensor)
    return regions.as_number(current().recording, n, None, True) if is_traced else n


def _counts(shape: Sequence[Any]) -> Tensor:
    """Each item's number of elements, from sizes of which one at least varies by item."""
    return functools.reduce(operator.mul, shape)


def _starts(counts: Tensor) -> Tensor:
    return counts.cumsum(0) - counts


def _sizes_of(forms: Sequence[Column], leaves: Sequence[Any]) -> list[Any]:
    pairs = (pair for form, x in zip(forms, leaves) for pair in zip(form.sizes, _shape(x)))
    return [1, *(size for known, size in pairs if known is None)]


def _shape(leaf: object) -> Sequence[Any]:
    return leaf.shape if isinstance(leaf, Tensor) else ()


def _numbers(numbers: Sequence[Any], kind: type) -> Tensor:
    if any(isinstance(x, SYMBOLS) for x in numbers):
        return torch.stack([regions.as_tensor(x, kind) for x in numbers])
    return torch.tensor(numbers, dtype=regions.DTYPES[kind])


def _column(form: Column, leaves: Sequence[Any]) -> Tensor:
    if form.kind in regions.DTYPES:
        return _numbers(leaves, form.kind)
    return (
        torch.cat([x.flatten() for x in leaves]) if None in form.sizes else torch.stack([*leaves])
    )
