"""A Python branch on a size or on data, as a `torch.cond`."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Sequence
from typing import Any

import torch

from onnxscript_ops.capture.control_flow import bytecode, paths
from onnxscript_ops.capture.control_flow.conversion import Restart, Undecided, current
from onnxscript_ops.capture.control_flow.lists import DynamicList
from onnxscript_ops.capture.control_flow.merging import (
    Exit,
    Merger,
    Mismatch,
    filled,
    is_number_on_one_path,
)
from onnxscript_ops.capture.control_flow.paths import Path, State
from onnxscript_ops.capture.heap import UNDEFINED
from onnxscript_ops.torch_adapter import frames, is_fake, regions
from onnxscript_ops.torch_adapter.recording import Unconvertible
from onnxscript_ops.torch_adapter.regions import Region

Block = Callable[[], Any]
#: An expression with more hidden decisions than this has the others checked.
_MOST_FORKS = 4
#: How often a branch may be inside itself.
_DEEPEST = 6


def truth(value: Any) -> Any:
    """`bool(value)`, or a SymBool if it is open."""
    if isinstance(value, DynamicList):
        value = value.length
    if isinstance(value, torch.Tensor) and is_fake(value):
        value = value.reshape(()).bool().item()
    if isinstance(value, torch.SymInt | torch.SymFloat):
        value = value != 0
    if isinstance(value, torch.SymBool) and current().known(value) is None:
        if current().recording.ledger.decision(value).is_open:
            return value
    return bool(value)


def branch(site: Any, test: Any, then: Block, otherwise: Block) -> Any:
    if isinstance(condition := truth(test), bool):
        return then() if condition else otherwise()
    conversion = current()
    taken = conversion.recording.ledger.value_of(condition)
    if site.raising is not None and (
        taken != site.raising or not conversion.recording.follows_example
    ):
        conversion.require(condition, not site.raising, site.file)
        return otherwise() if site.raising else then()
    state = State(site, then, otherwise)
    is_too_deep = sum(region.site == site for region in conversion.recording.open) == _DEEPEST
    if (
        site in conversion.abandoned
        or state.reads_an_iterator
        or site.raising is not None
        or is_too_deep
    ):
        reason = "it recurs" if is_too_deep else "it reads from an iterator"
        site.give_up(conversion.abandoned.get(site, reason))
        return then() if conversion.assume(condition) else otherwise()

    def side(answer: bool) -> Path:
        region = Region(conversion.recording, site, (condition, answer))
        return state.run(region, then if answer else otherwise)

    sides = side(True), side(False)
    if errors := [path.error for path in sides if path.error is not None]:
        return _without_failed_side(state, condition, sides, errors)
    if steps := state.lists_to_prepare(*sides):
        for path in reversed(sides):
            path.region.discard()
        for step in steps:
            step()
        return branch(site, condition, then, otherwise)
    try:
        return _merged(state, condition, sides)
    except Mismatch as mismatch:
        site.give_up(str(mismatch))
    is_on_sizes = condition.node.hint is not None  # so it will be known again, in another pass
    if site.statement is not None and (is_on_sizes or site.key[1] == "If"):
        if conversion.want_tail(site.file, site.statement):
            raise Restart
        if is_on_sizes and conversion.forks:
            for path in reversed(sides):
                path.region.discard()
            raise Undecided(condition)
        if is_on_sizes and conversion.want_callers_tail():
            raise Restart
    answer = conversion.recording.ledger.example_of(condition)
    return _only(state, sides, answer, lambda: conversion.assume(condition, answer))


def _only(state: State, sides: Sequence[Path], answer: bool, check: Block) -> Any:
    """Keep one side in line, behind a check."""
    kept, dropped = sides if answer else reversed(sides)
    dropped.region.discard()
    with kept.region.before():
        check()
    kept.region.keep()
    state.heap.write(kept.changes)
    return kept.result


def _without_failed_side(state: State, condition: Any, sides: Any, errors: list[Exception]) -> Any:
    conversion, answer = current(), sides[0].error is None
    if any(map(conversion.want_frames_of, errors)):
        raise Restart
    *_, last = bytecode.tracebacks(errors[0])
    file = last.tb_frame.f_code.co_filename
    is_meant = bytecode.is_raise(last) and frames.is_model_code(file)
    is_meant |= not conversion.rewrites  # a decomposition raises where its operator does
    ledger = conversion.recording.ledger
    taken = ledger.value_of(condition) if is_meant else ledger.example_of(condition)
    if len(errors) == 2 or (taken == (not answer) and conversion.recording.follows_example):
        for path in reversed(sides):
            path.region.discard()
        raise errors[-1 if taken is False else 0]
    if is_meant:
        return _only(state, sides, answer, lambda: conversion.require(condition, answer, file))
    summary = traceback.format_exception_only(errors[0])[0].splitlines()[0]
    state.site.give_up(f"its other side cannot be captured ({summary[:200]})")
    return _only(state, sides, answer, lambda: conversion.assume(condition, answer))


def _merged(state: State, condition: torch.SymBool, sides: Sequence[Path]) -> Any:
    this, site = current().recording, state.site
    merger = Merger(state.heap, lambda x: any(p.region.owns(x) for p in sides), shares=True)
    results = [path.result for path in sides]
    if any(isinstance(result, Exit) for result in results):
        results = [result or Exit() for result in results]
    places = state.places(*sides)
    merged = [merger.merge(*(state.after(path, place) for path in sides)) for place in places]
    merged.append(merger.merge(*results))

    flags = [x for x in merger.found if _are_flags_from_outside((x.first, x.second), sides)]
    others = [x for x in merger.found if x not in flags]
    pairs = [(x.first, x.second) for x in others]
    tensors, given = [], []
    for index, path in enumerate(sides):
        with path.region:
            tensors.append([paths.as_tensor(pair[index], pair[1 - index]) for pair in pairs])
            given.append((path.region, [regions.node_of(x.contiguous()) for x in tensors[-1]]))
    taken = this.ledger.value_of(condition)
    outputs = [_either(a, b, taken, pair) for a, b, pair in zip(*tensors, pairs)]
    regions.cond(condition, given, outputs, site.is_explicit)
    values = {x: _choice(condition, x.first, x.second) for x in flags}
    for varying, output, pair, *sources in zip(others, outputs, pairs, *tensors):
        this.may_share(site, [output, *sources])
        is_tensor = varying.is_tensor and not is_number_on_one_path(*pair)
        values[varying] = output if is_tensor else _number(site, output, pair, taken)
    *written, result = filled(merged, values, state.untouched())
    state.heap.write(dict(zip(places, written)))
    current().used.append(site)
    return result


def _are_flags_from_outside(pair: tuple[Any, Any], sides: Sequence[Path]) -> bool:
    return all(
        isinstance(x, bool | torch.SymBool) and not path.region.owns(x)
        for x, path in zip(pair, sides)
    )


def _choice(condition: Any, a: Any, b: Any) -> Any:
    """`a if condition else b`, as a formula that PyTorch can reason about."""
    a = True if paths.are_equal(a, condition) else a
    b = False if paths.are_equal(b, condition) else b
    if a is True or b is False:
        other = b if a is True else a
        if isinstance(other, bool):
            return condition
        return condition | other if a is True else condition & other
    if isinstance(a, bool) or isinstance(b, bool):
        return _choice(torch.sym_not(condition), b, a)
    return (condition & a) | (torch.sym_not(condition) & b)


def _either(a: torch.Tensor, b: torch.Tensor, taken: bool | None, pair: Any) -> torch.Tensor:
    ledger, sizes = current().recording.ledger, {}
    if pair[0] is UNDEFINED or pair[1] is UNDEFINED:  # the sizes of the zeros say nothing
        a = b = b if pair[0] is UNDEFINED else a
    with regions.untraced():
        for axis, (m, n) in enumerate(zip(a.shape, b.shape)):
            if not paths.are_equal(m, n):
                sizes[axis] = None if taken is None else ledger.value_of(m if taken else n)
    return regions.blank(b if b.requires_grad else a, sizes)


def _number(site: Any, output: torch.Tensor, pair: tuple[Any, Any], taken: bool | None) -> Any:
    this, chosen = current().recording, UNDEFINED if taken is None else pair[not taken]
    example = (
        None if chosen is UNDEFINED or torch.is_tensor(chosen) else this.ledger.value_of(chosen)
    )
    number = regions.as_number(this, output, example)
    formulas = {x.node.expr for x in pair if isinstance(x, torch.SymInt)}
    if any(map(torch.is_tensor, pair)) or formulas & this.only_compared.keys():
        this.only_compared[number.node.expr] = site
    if isinstance(number, torch.SymFloat) and any(regions.kind_of(x) is int for x in pair):
        this.maybe_integers[number.node.expr] = site
    return number


def forked(site: Any, expression: Block, depth: int = 0) -> Any:
    """Trace an expression once for each answer to the conditions that it decides."""
    conversion = current()
    if depth == _MOST_FORKS or site in conversion.abandoned:
        return expression()
    state, region = State(site, expression), Region(conversion.recording, site)
    conversion.forks += 1
    try:
        with region.in_line():
            return expression()
    except Undecided as undecided:
        condition = undecided.condition
    finally:
        conversion.forks -= 1
    state.heap.undo()
    if not region.owns(condition):
        region.discard()
    elif condition.node.hint is not None and region.is_repeatable():
        region.keep()  # for the size that it gives
    else:
        raise Unconvertible(site, "it decides on what it has computed itself")

    def again() -> Any:
        return forked(site, expression, depth + 1)

    return branch(site, condition, again, again)
