"""Runs one arm of a branch, or one iteration of a loop, and undoes its writes to Python's state."""

from __future__ import annotations

import dataclasses
import functools
import types
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from onnxscript_ops.capture.control_flow import bytecode, handlers, packing, speculation
from onnxscript_ops.capture.control_flow.conversion import TracingFault, current
from onnxscript_ops.capture.control_flow.lists import DynamicList
from onnxscript_ops.capture.control_flow.merging import Exit, Mismatch
from onnxscript_ops.capture.effects import events
from onnxscript_ops.capture.effects.contents import UNDEFINED
from onnxscript_ops.capture.effects.snapshot import Place, Snapshot, is_generated
from onnxscript_ops.capture.tracer import regions
from onnxscript_ops.capture.tracer.recording import Unconvertible
from onnxscript_ops.capture.tracer.regions import Region

if TYPE_CHECKING:
    from onnxscript_ops.capture.control_flow.sites import Site


@dataclasses.dataclass
class Path:
    region: Region
    changes: dict[Place, Any]
    result: Any = None
    error: BaseException | None = None


class State:
    """The Python state that some blocks of one function can reach."""

    def __init__(self, site: Site, *blocks: object) -> None:
        self.site, self.snapshot = site, Snapshot(blocks)
        own = (x for x in self.snapshot.seen.values() if type(x) is types.FunctionType)
        own = (block for block in own if is_generated(block.__code__))
        cells = (pair for x in own for pair in zip(x.__code__.co_freevars, x.__closure__ or ()))
        self._names = {Place(id(cell), None): name for name, cell in cells if name in site.private}

    def run(self, region: Region, block: Callable[[], Any]) -> Path:
        path, conversion, with_gradients = Path(region, {}), current(), torch.is_grad_enabled()
        forks, conversion.forks = conversion.forks, 0  # no fork may cut a region short
        try:
            with region, speculation.watched(self.snapshot):
                path.result = block()
                conversion.raise_swallowed()
                conversion.aliases.check_copies()
        except (Exception, SystemExit) as error:
            path.error = error
        except KeyboardInterrupt as error:
            if not bytecode.is_raise(bytecode.tracebacks(error)[-1]):
                raise  # a real Ctrl-C
            path.error = error
        except TracingFault as fault:
            path.error, conversion.swallowed = fault.error, None
        finally:
            conversion.forks = forks
            path.changes = self.snapshot.undo()
            conversion.aliases.accept_copies()
            conversion.writers = dict.fromkeys(path.changes, self.site) | conversion.writers
            speculation.update()
            events.rearm()
            if torch.is_grad_enabled() != with_gradients:
                torch.set_grad_enabled(with_gradients)
                raise Unconvertible(self.site, "it leaves gradients switched on or off")
        return path

    def replaceable(self, places: list[Place]) -> set[Place]:
        """The places that hold the only reference to their value."""
        variables = (p for p in places if self._names.get(p) in self.site.unaliased)
        return {*variables, *(place for place in places if place.key is not None)}

    def untouched(self) -> dict[int, Any]:
        """The objects that existed before, which `filled` need not search for a Varying."""
        return dict(self.snapshot.seen)

    def places(self, *paths: Path) -> list[Place]:
        """The places that one of the paths has changed, and that may be read again."""
        changed = dict.fromkeys(place for path in paths for place in path.changes)
        for owner in {place.owner for place in changed if self.snapshot.is_table(place.owner)}:
            orders = ([p.key for p in path.changes if p.owner == owner] for path in paths)
            held = self.snapshot.saved[owner][1]
            if len({tuple(key for key in keys if key not in held) for keys in orders}) > 1:
                raise Mismatch("its paths leave other keys in a dict, or in another order")
        return [p for p in changed if p not in self._names or self._names[p] in self.site.live]

    def before(self, place: Place) -> Any:
        return self._readable(place, self.snapshot.before(place))

    def after(self, path: Path, place: Place) -> Any:
        has_returned = isinstance(path.result, Exit) and path.result.returns is True
        if has_returned and place in self._names:
            return UNDEFINED
        value = path.changes[place] if place in path.changes else self.snapshot.before(place)
        if place.key is ... and isinstance(value, bytes):
            raise Mismatch(f"it changes a {type(self.snapshot.saved[place.owner][0]).__name__}")
        if value is UNDEFINED and place.key is not None and not self._is_list_state(place):
            raise Mismatch(f"only one path leaves an attribute or an item {place.key!r}")
        return self._readable(place, value)

    def _readable(self, place: Place, value: object) -> object:
        """The value, unless it is unset and the model would catch the error of reading it.

        An unset variable reads as zeros in the graph, which is sound only where Python stops.
        """
        if value is UNDEFINED and place.key is None and place in self._names:
            if self.site.catches_unbound or handlers.catches(UnboundLocalError):
                raise Mismatch(f"it may leave `{self._names[place]}` unset")
        return value

    def _is_list_state(self, place: Place) -> bool:
        lists = (x for x in self.snapshot.seen.values() if isinstance(x, DynamicList))
        return any(id(vars(items)) == place.owner for items in lists)

    def lists_to_prepare(self, *paths: Path) -> list[Callable[[], Any]]:
        """The steps that prepare the lists that the paths fill, before another trace."""
        steps: dict[Place, Callable[[], Any]] = {}
        for place, name in self._names.items():
            items = self.snapshot.before(place)
            if type(items) is list and name in self.site.lists and name in self.site.live:
                grown = [len(path.changes.get(Place(id(items), ...), items)) for path in paths]
                is_replaced = any(isinstance(p.changes.get(place), DynamicList) for p in paths)
                if is_replaced or len({*grown, *[len(items)] * (len(paths) == 1)}) > 1:
                    steps[place] = functools.partial(self._make_dynamic, place, items)
        for items in (x for x in self.snapshot.seen.values() if type(x) is DynamicList):
            axis, numbers, contents = (Place(id(vars(items)), key) for key in items.parts())
            for changes in (path.changes for path in paths):
                if items.axis is None and axis in changes:
                    steps[axis] = functools.partial(items.join_along, changes[axis])
                if len(paths) > 1 and items.tensor is UNDEFINED and contents in changes:
                    like = changes[contents], changes.get(axis, items.axis)
                    steps[contents] = functools.partial(items.start_like, *like)
                if changes.get(numbers):
                    steps[numbers] = functools.partial(self.snapshot.write, {numbers: True})
        return list(steps.values())

    def _make_dynamic(self, place: Place, items: list[Any]) -> None:
        self.snapshot.write({place: packing.new_list(self.site, items, self._names[place])})


def as_tensor(value: object, other: object) -> torch.Tensor:
    """`value` as a tensor that can be merged with `other`.

    An UNDEFINED one becomes empty, or zeros.
    """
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


def are_equal(a: object, b: object) -> bool:
    """Whether PyTorch has the same formula for two sizes."""
    return getattr(getattr(a, "node", None), "expr", a) == getattr(
        getattr(b, "node", None), "expr", b
    )
