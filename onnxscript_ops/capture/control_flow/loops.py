"""A Python loop over a dynamic range or axis, or until a condition, as a `torch.while_loop`."""

from __future__ import annotations

import collections
import functools
import types
from collections.abc import Callable, Iterable
from typing import Any

import torch

from onnxscript_ops.capture.control_flow import lists, paths
from onnxscript_ops.capture.control_flow.branches import Block, branch, truth
from onnxscript_ops.capture.control_flow.conversion import current, is_converting
from onnxscript_ops.capture.control_flow.merging import (
    Exit,
    Merger,
    Mismatch,
    Varying,
    check_alike,
    filled,
)
from onnxscript_ops.capture.control_flow.paths import Path, State
from onnxscript_ops.capture.heap import UNDEFINED, Place
from onnxscript_ops.torch_adapter import expression, regions
from onnxscript_ops.torch_adapter.recording import Unconvertible
from onnxscript_ops.torch_adapter.regions import Region

#: The first pass may differ from the others, as when it starts from None. It is traced in line.
_MOST_PASSES_IN_LINE = 2
_MOST_TRIALS = 12


def for_loop(site: Any, sequence: Iterable[Any], body: Callable[[Any], Any], after: Any) -> Any:
    is_kept = is_converting() and site not in current().abandoned
    if is_kept and lists.is_dynamic(sequence):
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


def _giving(value: Any) -> Block:
    return lambda: value


def _counted(site: Any, items: Any, start: int, outcome: Exit, body: Any, after: Any) -> Any:
    loop = types.SimpleNamespace(
        outcome=outcome._replace(skips=False), index=start, end=items.length
    )

    def one_pass() -> None:
        loop.outcome = (body(items.item(loop.index)) or Exit())._replace(skips=False)
        loop.index += 1

    _repeat(site, loop, lambda: loop.index < items.length, one_pass)
    return _finish(site, loop.outcome, after)


def while_loop(site: Any, test: Block, body: Block, after: Any) -> Any:
    loop = types.SimpleNamespace(outcome=Exit())

    def one_pass() -> None:
        loop.outcome = (body() or Exit())._replace(skips=False)

    _repeat(site, loop, test, one_pass)
    return _finish(site, loop.outcome, after)


def _finish(site: Any, outcome: Exit, after: Any) -> Exit | None:
    """Run the `else` block, and pass a `return` on."""
    flag = outcome.returns
    returned = None if flag is False else Exit(flag, flag, flag, outcome.value)
    return returned if after is None else branch(site, outcome.leaves, _giving(returned), after)


def _repeat(site: Any, loop: Any, test: Block, one_pass: Block) -> None:
    def tested() -> Any:
        return truth(test())

    def goes_on() -> Any:
        return truth(branch(site, loop.outcome.leaves, _giving(False), tested))

    def step() -> None:
        one_pass()
        loop.goes_on = goes_on()

    loop.goes_on, in_line = goes_on(), 0
    while loop.goes_on is not False:
        if loop.goes_on is not True:
            if site in (conversion := current()).peeled and not in_line:
                in_line = 1
                site.give_up(conversion.abandoned.get(site, "its first pass is unlike the others"))
            elif site not in conversion.abandoned:
                try:
                    return _in_graph(site, loop, step)
                except Mismatch as mismatch:
                    if (in_line := in_line + 1) > _MOST_PASSES_IN_LINE:
                        raise Unconvertible(site, str(mismatch)) from None
                    site.give_up(f"its first pass is unlike the others: {mismatch}")
            if not conversion.assume(loop.goes_on):
                return
        step()


def _in_graph(site: Any, loop: Any, step: Block) -> None:
    """Trace the body until all that changes from pass to pass is known, and is carried."""
    conversion = current()
    env = loop.goes_on.node.shape_env
    conversion.loops.append((site, set(env.var_to_range)))
    try:
        carried = _Carried(State(site, step), loop)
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
            try:
                if not carried.has_grown(path):
                    conversion.used.append(site)
                    return carried.record(path)
            except Mismatch:
                path.region.discard()
                raise
            path.region.discard()
        raise Unconvertible(site, "what it changes does not settle")
    finally:
        conversion.loops.pop()


class _Carried:
    """The values that one pass hands to the next, as far as they have been found."""

    def __init__(self, state: State, loop: Any) -> None:
        if state.reads_an_iterator:
            raise Unconvertible(state.site, "it reads from an iterator")
        self.state, self.this = state, current().recording
        is_counted = hasattr(loop, "end") and loop.outcome.leaves is False
        with regions.untraced():
            self._passes = loop.end - loop.index if is_counted else None
        self._outcome = Place(id(vars(loop)), "outcome")
        self._outdated = dict(self.this.outdated)
        known = {name: getattr(loop, name) for name in ("goes_on", "index") if hasattr(loop, name)}
        self._carried = [Varying(value, value) for value in known.values()]
        self._counters = list(self._carried)
        #: What each place that changes holds, with a Varying for each tensor or number that does.
        self._templates: dict[Place, Any] = {
            Place(id(vars(loop)), name): x for name, x in zip(known, self._carried)
        }
        self._varying_axes: dict[Varying, set[int]] = collections.defaultdict(set)
        self._samples: dict[Varying, Any] = {x: x.first for x in self._carried}

    def trace(self, step: Block) -> Path:
        self.this.outdated = dict(self._outdated)
        self._initial = [self._initial_tensor(x) for x in self._carried]

        def one_pass() -> None:
            self._inside = self._blanks(in_first_pass=True)
            self._nodes = list(map(regions.carry, self._initial, self._inside))
            self._assign(self._inside, in_first_pass=True)
            step()

        return self.state.run(Region(self.this, self.state.site), one_pass)

    def _initial_tensor(self, x: Varying) -> torch.Tensor:
        sample = self._samples[x]
        if x.first is not UNDEFINED or not x.is_tensor:
            return paths.as_tensor(x.first, sample)
        with regions.untraced():
            sizes = [size if isinstance(size, int) else 0 for size in sample.shape]
        sizes = [0 if axis in self._varying_axes[x] else n for axis, n in enumerate(sizes)]
        return torch.zeros(sizes, dtype=sample.dtype, device=sample.device)

    def _blanks(self, in_first_pass: bool) -> list[torch.Tensor]:
        blanks, value_of = [], self.this.ledger.value_of
        for x, initial in zip(self._carried, self._initial):
            like = self._samples[x] if x.first is UNDEFINED and x.is_tensor else initial
            with regions.untraced():
                sizes = {axis: value_of(initial.shape[axis]) for axis in self._varying_axes[x]}
                if not in_first_pass:
                    sizes = {axis: self._final_size(x, initial, axis) for axis in sizes}
            blanks.append(regions.blank(like, sizes))
            if x.is_tensor:
                self.this.may_share(self.state.site, [blanks[-1], initial, self._samples[x]])
        return blanks

    def _final_size(self, x: Varying, initial: torch.Tensor, axis: int) -> Any:
        """That of an axis that each pass adds as much to, so that PyTorch can match it."""
        inside = self._inside[self._carried.index(x)]
        may_break = self._templates.get(self._outcome, Exit()).leaves is not False
        growth = expression(x.second.shape[axis] - inside.shape[axis])
        if self._passes is None or may_break or not isinstance(growth, int):
            return None
        return initial.shape[axis] + growth * self._passes

    def _assign(self, tensors: list[torch.Tensor], in_first_pass: bool) -> None:
        values: dict[Varying, Any] = dict(zip(self._carried, tensors))
        for x in (x for x in self._carried if not x.is_tensor):
            is_known = in_first_pass and x.first is not UNDEFINED
            example = self.this.ledger.value_of(x.first) if is_known else None
            values[x] = regions.as_number(self.this, values[x], example, x in self._counters)
            if isinstance(values[x], torch.SymFloat) and regions.kind_of(x.first) is int:
                self.this.maybe_integers[values[x].node.expr] = self.state.site
        held = filled(list(self._templates.values()), values, self.state.untouched())
        self.state.heap.write(dict(zip(self._templates, held)))

    def has_grown(self, path: Path) -> bool:
        """Take in what a pass has changed. If any of it is new, the body must be traced again."""
        merger = Merger(self.state.heap, path.region.owns, shares=False)
        for place in dict.fromkeys((*self._templates, *self.state.places(path))):
            before = self._templates.get(place, self.state.heap.before(place))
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
        with path.region:
            tensors = [paths.as_tensor(x.second, self._samples[x]) for x in self._carried]
            given = [regions.node_of(x.contiguous()) for x in tensors]
        results = self._blanks(in_first_pass=False)
        written, self.this.outdated = self.this.outdated, dict(self._outdated)
        regions.while_loop(path.region, self._nodes, given, results)
        self.this.outdated |= written
        self._assign(results, in_first_pass=False)
