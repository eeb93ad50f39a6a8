"""Keeps a long loop of known length in the graph, where it would otherwise be unrolled.

It is found by tracing it for a while. Its sequence then poses as a dynamic one. Nothing may be lost
by that: if the capture gives anything up, the model is traced again with every such loop unrolled.
"""

from __future__ import annotations

import ast
import collections
import contextlib
import contextvars
import itertools
import sys
from collections.abc import Callable, Hashable, Iterator
from typing import TYPE_CHECKING, Any

import torch

from onnxscript_ops.capture.control_flow import bytecode, lists, sources
from onnxscript_ops.capture.control_flow.conversion import Conversion
from onnxscript_ops.capture.tracer.recording import Restart
from onnxscript_ops.torch_compat import Args, Keywords, Operator, frames, is_fake

if TYPE_CHECKING:
    from onnxscript_ops.capture.control_flow.sites import Site

#: A loop with fewer iterations than this is unrolled.
LONG = 100
#: How often one call must repeat for its loop to count as long. It is below LONG, since the first
#: iterations may take another path.
_ENOUGH_CALLS = 96
_current: contextvars.ContextVar[LongLoops | None] = contextvars.ContextVar("loops", default=None)


class LongLoops:
    """Finds the long loops of one capture."""

    def __init__(self) -> None:
        #: The file and line of each `for` in which an operator was called very often.
        self.heads: set[tuple[str, int]] = set()
        #: Whether any of those loops has turned out to be long.
        self.are_kept = False

    @contextlib.contextmanager
    def watching(self, plan: Conversion) -> Iterator[None]:
        """Count the operator calls of one call of the model, to find the loops that repeat them."""
        counts: collections.Counter[Hashable] = collections.Counter()
        halfway: dict[Hashable, torch.fx.Node] = {}

        def count(call: Callable[[], Any], op: Operator, args: Args, kwargs: Keywords) -> Any:
            counts[place := (op, *_stack())] += 1
            if counts[place] == _ENOUGH_CALLS // 2:
                halfway[place] = next(iter(reversed(plan.recording.tracer.graph.nodes)))
            elif counts[place] == _ENOUGH_CALLS and not _has_new_weights(halfway[place]):
                self._want_enclosing_loops(plan)
            return call()

        plan.recording.rules.append(count)
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)

    def _want_enclosing_loops(self, plan: Conversion) -> None:
        has_news = False
        for frame in frames.model_frames():
            file, position = (
                frame.f_code.co_filename,
                bytecode.position(frame.f_code, frame.f_lasti),
            )
            if heads := {(file, line) for line in _heads(sources.path_to(file, position))}:
                has_news |= plan.want(file, position) or not heads <= self.heads
                self.heads |= heads
        if has_news:
            raise Restart


def _stack() -> Iterator[int]:
    """The instruction offsets of the call stack: a cheap and nearly unique key for a call site."""
    frame: Any = sys._getframe(2)
    while frame := frame.f_back:
        yield frame.f_lasti


def _has_new_weights(start: torch.fx.Node) -> bool:
    """Whether a weight is first used after this node, as happens in a loop over layers."""
    later = set(itertools.takewhile(lambda node: node is not start, reversed(start.graph.nodes)))
    inputs = start.graph.find_nodes(op="placeholder")
    return any(next(iter(x.users), None) in later for x in inputs)


def _heads(path: list[ast.AST]) -> Iterator[int]:
    for node in path:
        if isinstance(node, ast.For | ast.ListComp):
            sequence = (node if isinstance(node, ast.For) else node.generators[0]).iter
            yield from (node.lineno, *range(sequence.lineno, (sequence.end_lineno or 0) + 1))


def is_long(length: object) -> bool:
    """Whether a loop of that known length is to be kept."""
    loops = _current.get()
    return loops is not None and loops.are_kept and type(length) is int and length >= LONG


def kept(site: Site, sequence: Any) -> Any:
    """A long range or tensor in a loop's head, made dynamic. Anything else is returned as it is."""
    is_indexed = isinstance(sequence, range) or (
        isinstance(sequence, torch.Tensor) and is_fake(sequence)
    )
    if not is_indexed or (loops := _watched(site)) is None:
        return sequence
    items = lists.indexed(sequence)
    if items is None or type(items.length) is not int or items.length < LONG:
        return sequence
    loops.are_kept = True
    return lists.DynamicRange(site, items, range if isinstance(sequence, range) else tuple)


def keeping(site: Site, function: Callable[..., Any], form: Any) -> Any:
    """Wrap a function's form, so that in a loop's head it makes a long sequence dynamic."""
    if _watched(site) is None:
        return form
    if any(function is builtin for builtin in (enumerate, reversed, zip)):
        return lambda *args, **options: form(*(kept(site, x) for x in args), **options)
    owner = getattr(function, "__self__", None)
    is_method = isinstance(owner, torch.Tensor) and getattr(function, "__name__", "") == "unbind"
    if not (is_method or function is torch.unbind):
        return form

    def unbind(*args: Any, **options: Any) -> Any:
        given: Any = (*[owner] * is_method, *args, *options.values(), 0)
        x, dim = given[:2]
        rows = kept(site, x.movedim(dim, 0)) if isinstance(x, torch.Tensor) else None
        return rows if isinstance(rows, lists.DynamicRange) else form(*args, **options)

    return unbind


def _watched(site: Site) -> LongLoops | None:
    loops = _current.get()
    return loops if loops is not None and (site.file, site.line) in loops.heads else None
