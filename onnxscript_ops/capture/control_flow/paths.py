"""Runs one side of a branch, or one pass of a loop, and undoes what it did to Python's state."""

from __future__ import annotations

import dataclasses
import functools
import types
from collections.abc import Callable
from typing import Any

import torch

from onnxscript_ops.capture.control_flow.conversion import current
from onnxscript_ops.capture.control_flow.lists import DynamicList
from onnxscript_ops.capture.control_flow.merging import Exit, Mismatch
from onnxscript_ops.capture.heap import UNDEFINED, Heap, Place, is_generated
from onnxscript_ops.torch_adapter import regions
from onnxscript_ops.torch_adapter.regions import Region


@dataclasses.dataclass
class Path:
    region: Region
    changes: dict[Place, Any]
    result: Any = None
    error: Exception | None = None


class State:
    """All that some blocks of one function can reach."""

    def __init__(self, site: Any, *blocks: Callable[..., Any]) -> None:
        self.site, self.heap = site, Heap((), blocks)
        own = (x for x in self.heap.seen.values() if isinstance(x, types.FunctionType))
        own = (block for block in own if is_generated(block.__code__))
        cells = (pair for x in own for pair in zip(x.__code__.co_freevars, x.__closure__ or ()))
        self._names = {Place(id(cell), None): name for name, cell in cells if name in site.private}
        held = (self.heap.before(place) for place in self._names)
        self.reads_an_iterator = any(any(x is it for it in self.heap.iterators) for x in held)

    def run(self, region: Region, block: Callable[[], Any]) -> Path:
        path, conversion = Path(region, {}), current()
        forks, conversion.forks = conversion.forks, 0  # no fork may cut a region short
        try:
            with region:
                path.result = block()
        except Exception as error:
            path.error = error
        finally:
            conversion.forks = forks
            path.changes = self.heap.undo()
        return path

    def untouched(self) -> dict[int, Any]:
        """For `filled`: what was there before holds no Varying."""
        return dict(self.heap.seen)

    def places(self, *paths: Path) -> list[Place]:
        """Those that a path has changed, and that may be read again."""
        changed = dict.fromkeys(place for path in paths for place in path.changes)
        return [p for p in changed if p not in self._names or self._names[p] in self.site.live]

    def after(self, path: Path, place: Place) -> Any:
        has_returned = isinstance(path.result, Exit) and path.result.returns is True
        if has_returned and place in self._names:
            return UNDEFINED
        value = path.changes[place] if place in path.changes else self.heap.before(place)
        if place.key is ... and not isinstance(value, list):
            raise Mismatch("it writes to a NumPy array")
        if value is UNDEFINED and place.key is not None and not self._is_list_state(place):
            raise Mismatch(f"only one path leaves an attribute or an item {place.key!r}")
        return value

    def _is_list_state(self, place: Place) -> bool:
        lists = (x for x in self.heap.seen.values() if isinstance(x, DynamicList))
        return any(id(vars(items)) == place.owner for items in lists)

    def lists_to_prepare(self, *paths: Path) -> list[Callable[[], Any]]:
        """What must be done to the lists that the paths fill, before they are traced again."""
        steps: dict[Place, Callable[[], Any]] = {}
        for place, name in self._names.items():
            items = self.heap.before(place)
            if type(items) is list and name in self.site.lists and name in self.site.live:
                grown = [len(path.changes.get(Place(id(items), ...), items)) for path in paths]
                is_replaced = any(isinstance(p.changes.get(place), DynamicList) for p in paths)
                if is_replaced or len({*grown, *[len(items)] * (len(paths) == 1)}) > 1:
                    steps[place] = lambda place=place, items=items: self.heap.write(  # type: ignore[misc]
                        {place: DynamicList(self.site, items)}
                    )
        for items in (x for x in self.heap.seen.values() if isinstance(x, DynamicList)):
            axis, numbers, contents = (Place(id(vars(items)), key) for key in items.parts())
            for changes in (path.changes for path in paths):
                if items.axis is None and axis in changes:
                    steps[axis] = functools.partial(items.join_along, changes[axis])
                if len(paths) > 1 and items.tensor is UNDEFINED and contents in changes:
                    like = changes[contents], changes.get(axis, items.axis)
                    steps[contents] = functools.partial(items.start_like, *like)
                if changes.get(numbers):
                    steps[numbers] = functools.partial(self.heap.write, {numbers: True})
        return list(steps.values())


def as_tensor(value: Any, other: Any) -> torch.Tensor:
    """One of a pair as a tensor like the other. One that is never read is empty, or zeros."""
    if isinstance(value, torch.Tensor):
        return value
    if isinstance(other, torch.Tensor) and value is not UNDEFINED:
        return regions.as_tensor(value, regions.kind_of(value))
    if isinstance(other, torch.Tensor):
        shape = [size if isinstance(size, int) else 0 for size in other.shape]
        return torch.zeros(shape, dtype=other.dtype, device=other.device)
    kinds = {regions.kind_of(x) for x in (value, other) if x is not UNDEFINED}
    kind = float if float in kinds else kinds.pop()
    return regions.as_tensor(kind() if value is UNDEFINED else value, kind)


def are_equal(a: Any, b: Any) -> bool:
    """Whether PyTorch has the same formula for two sizes."""
    return getattr(getattr(a, "node", None), "expr", a) == getattr(
        getattr(b, "node", None), "expr", b
    )
