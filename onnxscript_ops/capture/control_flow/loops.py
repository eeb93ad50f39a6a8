"""A Python loop over a dynamic range or axis, or until a condition, as a `torch.while_loop`."""

from __future__ import annotations

import collections
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, ClassVar

import torch

from onnxscript_ops.capture.control_flow import lists, long_loops, paths, speculation
from onnxscript_ops.capture.control_flow.branches import Block, branch, note_layout, truth
from onnxscript_ops.capture.control_flow.conversion import current, is_converting
from onnxscript_ops.capture.control_flow.identity import Flag
from onnxscript_ops.capture.control_flow.merging import (
    Exit,
    Merger,
    Mismatch,
    Varying,
    check_alike,
    filled,
)
from onnxscript_ops.capture.control_flow.paths import Path, State
from onnxscript_ops.capture.effects.contents import UNDEFINED
from onnxscript_ops.capture.effects.snapshot import Place
from onnxscript_ops.capture.tracer import regions
from onnxscript_ops.capture.tracer.recording import Unconvertible
from onnxscript_ops.capture.tracer.regions import Region
from onnxscript_ops.torch_compat import expression, symbols

if TYPE_CHECKING:
    from onnxscript_ops.capture.control_flow.sites import Site

#: The most iterations that are traced in line because they differ from the later ones, as one that
#: starts from None does.
_MOST_PEELED = 2
_MOST_TRIALS = 12
#: The most iterations in code that the example does not reach, which may wait for ever, say for
#: another thread.
_MOST_IN_DOUBT = 2000
Body = Callable[[Any], Exit | None]


@dataclasses.dataclass
class _Loop:
    """A loop's own variables, which are carried as the model's are."""

    #: Tells `Snapshot` to save and restore this object's attributes.
    is_state: ClassVar[bool] = True
    outcome: Exit
    #: The counter and its limit. Both are None in a `while` loop.
    index: Any = None
    end: Any = None
    goes_on: Flag = True


def for_loop(site: Site, sequence: Iterable[Any], body: Body, after: Block | None) -> Exit | None:
    is_kept = is_converting() and site not in current().abandoned
    if is_kept and isinstance(sequence, lists.DynamicGenerator):
        source, items_for = sequence.take()
        return for_loop(site, source, functools.partial(_on_item, site, body, items_for), after)
    if is_kept and isinstance(sequence, lists.DynamicRange) and sequence.beside is not None:
        positions = (index for index, _ in enumerate(sequence.beside))
        step = functools.partial(_if_reached, site, body, sequence.indexed)
        return for_loop(site, positions, step, after)
    if is_kept and lists.is_dynamic(sequence := lists.listed(sequence)):
        return _counted(site, lists.indexed(sequence), 0, Exit(), body, after)
    outcome = Exit()
    for index, item in enumerate(sequence):
        if outcome.leaves is False:
            outcome = body(item) or Exit()
        elif is_kept and isinstance(sequence, range):
            return _counted(site, lists.indexed(sequence), index, outcome, body, after)
        else:
            left = outcome._replace(skips=True, leaves=True)
            outcome = (
                branch(site, outcome.leaves, _giving(left), functools.partial(body, item)) or Exit()
            )
        if outcome.leaves is True:
            break
    return _finish(site, outcome, after)


def _on_item(site: Site, body: Body, items_for: Callable[..., Any], source: object) -> Any:
    """One iteration over a generator expression, whose item is computed only now."""
    items = list(items_for(source))
    if len(items) > 1:
        raise Unconvertible(site, "it reads from a generator that has several `for` clauses")
    return body(items[0]) if items else None


def _if_reached(site: Site, body: Body, items: lists.Indexed, index: int) -> Any:
    """One iteration of an unrolled loop, which a dynamic sequence may be too short for."""
    return branch(
        site, index < items.length_at(index), lambda: body(items.item(index)), _giving(None)
    )


def _giving(value: object) -> Block:
    return lambda: value


def _counted(
    site: Site, items: Any, start: int, outcome: Exit, body: Body, after: Block | None
) -> Exit | None:
    loop = _Loop(outcome=outcome._replace(skips=False), index=start, end=items.length)

    def iterate() -> None:
        loop.outcome = (body(items.item(loop.index)) or Exit())._replace(skips=False)
        loop.index += 1
        if not paths.are_equal(end := items.length_at(loop.index), loop.end):
            loop.end = end

    _repeat(site, loop, lambda: loop.index < loop.end, iterate)
    return _finish(site, loop.outcome, after)


def while_loop(site: Site, test: Block, body: Block, after: Block | None) -> Exit | None:
    loop = _Loop(outcome=Exit())

    def iterate() -> None:
        loop.outcome = (body() or Exit())._replace(skips=False)

    _repeat(site, loop, test, iterate)
    return _finish(site, loop.outcome, after)


def _finish(site: Site, outcome: Exit, after: Block | None) -> Exit | None:
    """Run the `else` block, and pass a `return` on."""
    flag = outcome.returns
    returned = None if flag is False else Exit(flag, flag, flag, outcome.value)
    return returned if after is None else branch(site, outcome.leaves, _giving(returned), after)


def _repeat(site: Site, loop: _Loop, test: Block, iterate: Block) -> None:
    def tested() -> Flag:
        return truth(test())

    def goes_on() -> Flag:
        return truth(branch(site, loop.outcome.leaves, _giving(False), tested))

    def step() -> None:
        iterate()
        loop.goes_on = goes_on()

    loop.goes_on, in_line = goes_on(), 0
    for count in itertools.count():
        if loop.goes_on is False:
            return
        if count == _MOST_IN_DOUBT and is_converting() and (doubted := speculation.doubted_site()):
            raise Unconvertible(doubted, "a loop in it does not end")
        if loop.goes_on is not True or long_loops.is_long(loop.end):
            if site in (conversion := current()).peeled and not in_line:
                in_line = 1
                site.give_up(
                    conversion.abandoned.get(site, "its first iteration is unlike the others")
                )
            elif site not in conversion.abandoned:
                try:
                    return _in_graph(site, loop, step)
                except Mismatch as mismatch:
                    if (in_line := in_line + 1) > _MOST_PEELED:
                        raise Unconvertible(site, str(mismatch)) from None
                    site.give_up(f"its first iteration is unlike the others: {mismatch}")
            if loop.goes_on is not True and not conversion.assume(loop.goes_on):
                return
        step()


def _in_graph(site: Site, loop: _Loop, step: Block) -> None:
    """Trace the body until all that changes between iterations is known, and is carried."""
    conversion = current()
    env = symbols.active_env()
    conversion.loops.append((site, set(env.var_to_range)))
    try:
        carried = _Carried(State(site, step), loop)
        forgotten: int | None = conversion.recording.forgotten_constants
        for _ in range(_MOST_TRIALS):
            path = carried.trace(step)
            if path.error is not None:
                path.region.discard()
                raise Unconvertible(
                    site, f"its body cannot be captured ({path.error})"
                ) from path.error
            if steps := carried.state.lists_to_prepare(path):
                path.region.discard()
                for prepare in steps:
                    prepare()
                carried = _Carried(State(site, step), loop)
                continue
            # The body may have read a small constant's value before it came to write to it.
            if is_stale := forgotten not in (None, conversion.recording.forgotten_constants):
                forgotten = None
            try:
                if not carried.has_grown(path) and not is_stale:
                    conversion.used.append(site)
                    return carried.record(path)
            except Mismatch:
                path.region.discard()
                raise
            path.region.discard()
        raise Unconvertible(site, "what it changes does not settle")
    finally:
        conversion.loops.pop()


def _with_known_sizes(like: torch.Tensor, sizes: dict[int, Any]) -> tuple[Any, dict[int, Any]]:
    """A tensor with those of the sizes that are plain integers, and the remaining sizes."""
    known = {axis: size for axis, size in sizes.items() if isinstance(size, int)}
    shape = [known.get(axis, size) for axis, size in enumerate(like.shape)]
    others = {axis: size for axis, size in sizes.items() if axis not in known}
    return like.new_empty(shape).requires_grad_(like.requires_grad) if known else like, others


class _Carried:
    """The values that one iteration hands to the next, as far as they have been found."""

    def __init__(self, state: State, loop: _Loop) -> None:
        self.state, self.this = state, current().recording
        is_counted = loop.end is not None and loop.outcome.leaves is False
        with regions.untraced():
            self._iterations = loop.end - loop.index if is_counted else None
        self._end = loop.end
        self._outcome, self._end_place = (Place(id(vars(loop)), x) for x in ("outcome", "end"))
        self._outdated = dict(self.this.outdated)
        known = {"goes_on": loop.goes_on} | ({} if loop.index is None else {"index": loop.index})
        self._carried = [Varying(value, value) for value in known.values()]
        self._counters = list(self._carried)
        #: The contents of each place that the body changes, with a Varying for each tensor or
        #: number that differs between iterations.
        self._templates: dict[Place, Any] = {
            Place(id(vars(loop)), name): x for name, x in zip(known, self._carried)
        }
        self._varying_axes: dict[Varying, set[int]] = collections.defaultdict(set)
        self._samples: dict[Varying, Any] = {x: x.first for x in self._carried}

    def trace(self, step: Block) -> Path:
        self.this.outdated = dict(self._outdated)
        self._initial = [self._initial_tensor(x) for x in self._carried]

        def iterate() -> None:
            self._inside = self._blanks(in_first_iteration=True)
            self._nodes = list(map(regions.carry, self._initial, self._inside))
            self._assign(self._inside, in_first_iteration=True)
            step()

        return self.state.run(Region(self.this, self.state.site), iterate)

    def _initial_tensor(self, x: Varying) -> torch.Tensor:
        sample = self._samples[x]
        if x.first is not UNDEFINED or not x.is_tensor:
            return paths.as_tensor(x.first, sample)
        with regions.untraced():
            sizes = [size if isinstance(size, int) else 0 for size in sample.shape]
        sizes = [0 if axis in self._varying_axes[x] else n for axis, n in enumerate(sizes)]
        return torch.zeros(sizes, dtype=sample.dtype, device=sample.device)

    def _blanks(self, in_first_iteration: bool) -> list[torch.Tensor]:
        blanks, value_of = [], self.this.ledger.value_of
        for x, initial in zip(self._carried, self._initial):
            like = self._samples[x] if x.first is UNDEFINED and x.is_tensor else initial
            with regions.untraced():
                sizes = {axis: value_of(initial.shape[axis]) for axis in self._varying_axes[x]}
                if not in_first_iteration:
                    sizes = {axis: self._final_size(x, initial, axis) for axis in sizes}
                    like, sizes = _with_known_sizes(like, sizes)
            blanks.append(regions.blank(like, sizes))
            if x.is_tensor:
                sources = initial, self._samples[x]
                self.this.may_share(self.state.site, [blanks[-1], *sources])
                current().aliases.merged(blanks[-1], self.state.site, None, *sources)
                note_layout(self.state.site, blanks[-1], sources)
        return blanks

    def _final_size(self, x: Varying, initial: torch.Tensor, axis: int) -> Any:
        """An axis's size after the loop, if each iteration adds the same amount to it."""
        inside = self._inside[self._carried.index(x)]
        may_break = self._templates.get(self._outcome, Exit()).leaves is not False
        may_break |= self._end_place in self._templates  # or it resizes the list that it reads
        growth = expression(x.second.shape[axis] - inside.shape[axis])
        if self._iterations is None or may_break or not isinstance(growth, int):
            return None
        return initial.shape[axis] + growth * self._iterations

    def _assign(self, tensors: list[torch.Tensor], in_first_iteration: bool) -> None:
        values: dict[Varying, Any] = dict(zip(self._carried, tensors))
        for x in (x for x in self._carried if not x.is_tensor):
            is_known = in_first_iteration and x.first is not UNDEFINED
            example = self.this.ledger.value_of(x.first) if is_known else None
            values[x] = regions.as_number(self.this, values[x], example, x in self._counters)
            if isinstance(values[x], torch.SymFloat) and regions.kind_of(x.first) is int:
                self.this.maybe_integers[values[x].node.expr] = self.state.site
        is_bounded = long_loops.is_long(self._end) and self._end_place not in self._templates
        if in_first_iteration and is_bounded:
            symbols.bound(values[self._counters[1]], self._end - 1)
        if in_first_iteration and self._end is not None and type(self._counters[1].first) is int:
            # After a first iteration in line, this settles `if step == 0`.
            symbols.bound_below(values[self._counters[1]], self._counters[1].first)
        held = filled(list(self._templates.values()), values, self.state.untouched())
        self.state.snapshot.write(dict(zip(self._templates, held)))
        current().aliases.exist = True

    def has_grown(self, path: Path) -> bool:
        """Record what an iteration has changed.

        Returns whether any of it is new, so that the body must be traced again.
        """
        merger = Merger(self.state.snapshot, path.region.owns, shares=False)
        for place in dict.fromkeys((*self._templates, *self.state.places(path))):
            before = (
                self._templates[place] if place in self._templates else self.state.before(place)
            )
            self._templates[place] = merger.merge(before, self.state.after(path, place))
        has_grown = bool(merger.found)
        for x, inside in zip(self._carried, self._inside):
            if x.second is UNDEFINED:
                x.second = self._samples[x] if not x.is_tensor else inside
            check_alike(self._samples[x], x.second)
            if x.is_tensor:
                has_grown |= self._note_axes(x, inside)
            elif regions.kind_of(x.second) is float and inside.dtype != torch.float64:
                has_grown, self._samples[x] = True, x.second
        for x in merger.found:
            self._carried.append(x)
            self._samples[x] = x.second
            if x.is_tensor and x.first is UNDEFINED:
                self._varying_axes[x].update(lists.varying_axes(x.second))
            elif x.is_tensor:
                self._note_axes(x, x.first)
        return has_grown

    def _note_axes(self, x: Varying, before: torch.Tensor) -> bool:
        with regions.untraced():
            sizes = enumerate(zip(before.shape, x.second.shape))
            axes = {axis for axis, pair in sizes if not paths.are_equal(*pair)}
        is_new = not axes <= self._varying_axes[x]
        self._varying_axes[x] |= axes
        return is_new

    def record(self, path: Path) -> None:
        with path.region, self.this.merging():
            tensors = [paths.as_tensor(x.second, self._samples[x]) for x in self._carried]
            given = [regions.node_of(x.contiguous()) for x in tensors]
        results = self._blanks(in_first_iteration=False)
        written, self.this.outdated = self.this.outdated, dict(self._outdated)
        regions.while_loop(path.region, self._nodes, given, results)
        self.this.outdated |= written
        self._assign(results, in_first_iteration=False)
