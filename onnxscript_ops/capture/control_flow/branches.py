"""A Python branch on a size or on data, as a `torch.cond`."""

from __future__ import annotations

import functools
import traceback
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch

from onnxscript_ops.capture.control_flow import bytecode, handlers, identity, paths, speculation
from onnxscript_ops.capture.control_flow.conversion import CAUGHT, Undecided, current
from onnxscript_ops.capture.control_flow.identity import Flag
from onnxscript_ops.capture.control_flow.lists import DynamicList, Keyed, listed
from onnxscript_ops.capture.control_flow.merging import (
    Exit,
    Merger,
    Mismatch,
    filled,
    is_number_on_one_path,
)
from onnxscript_ops.capture.control_flow.paths import Path, State
from onnxscript_ops.capture.effects.contents import UNDEFINED
from onnxscript_ops.capture.tracer import regions
from onnxscript_ops.capture.tracer.recording import Restart, Unconvertible
from onnxscript_ops.capture.tracer.regions import Region
from onnxscript_ops.torch_compat import frames, is_fake, storage_of

if TYPE_CHECKING:
    from onnxscript_ops.capture.control_flow.sites import Site

Block = Callable[[], Any]
#: An expression with more hidden guards than this has the others checked.
_MOST_FORKS = 4
#: How deeply a branch may nest inside itself, by recursion.
_DEEPEST = 6


def truth(value: object) -> Flag:
    """`bool(value)`, or a SymBool if the answer depends on sizes or data."""
    if isinstance(value, DynamicList | Keyed):
        value = listed(value).length
    if isinstance(value, torch.Tensor) and is_fake(value):
        value = value.reshape(()).bool().item()
    if isinstance(value, torch.SymInt | torch.SymFloat):
        value = value != 0
    if isinstance(value, torch.SymBool) and current().known(value) is None:
        if current().recording.ledger.guard(value).is_open:
            return value
    return bool(value)


def branch(site: Site, test: object, then: Block, otherwise: Block) -> Any:
    if isinstance(condition := truth(test), bool):
        return then() if condition else otherwise()
    conversion = current()
    if site.raising is not None and conversion.may_require(condition, not site.raising):
        conversion.require(condition, not site.raising, site.file)
        return otherwise() if site.raising else then()
    is_too_deep = sum(region.site == site for region in conversion.recording.open) == _DEEPEST
    if site in conversion.abandoned or site.raising is not None or is_too_deep:
        site.give_up(conversion.abandoned.get(site, "it recurs" if is_too_deep else CAUGHT))
        return then() if conversion.assume(condition) else otherwise()
    state = State(site, then, otherwise)

    def arm(answer: bool) -> Path:
        region = Region(conversion.recording, site, (condition, answer))
        return state.run(region, then if answer else otherwise)

    arms = arm(True), arm(False)
    if errors := [path.error for path in arms if path.error is not None]:
        return _without_failed_arm(state, condition, arms, errors)
    if steps := state.lists_to_prepare(*arms):
        for path in reversed(arms):
            path.region.discard()
        for step in steps:
            step()
        return branch(site, condition, then, otherwise)
    try:
        return _merged(state, condition, arms)
    except Mismatch as mismatch:
        site.give_up(str(mismatch))
    # A condition on sizes can be decided again in a later iteration.
    is_on_sizes = condition.node.hint is not None
    if site.statement is not None and (is_on_sizes or site.is_if):
        if conversion.want_tail(site.file, site.statement):
            raise Restart
        if is_on_sizes and conversion.forks:
            for path in reversed(arms):
                path.region.discard()
            raise Undecided(condition)
        if is_on_sizes and conversion.want_callers_tail():
            raise Restart
    answer = conversion.recording.ledger.example_of(condition)
    return _only(state, arms, answer, lambda: conversion.assume(condition, answer))


def _only(state: State, arms: Sequence[Path], answer: bool, check: Block) -> Any:
    """Keep one arm in line, behind a check."""
    kept, dropped = arms if answer else reversed(arms)
    dropped.region.discard()
    with kept.region.before():
        check()
    kept.region.keep()
    state.snapshot.write(kept.changes)
    return kept.result


def _without_failed_arm(
    state: State, condition: torch.SymBool, arms: Sequence[Path], errors: Sequence[BaseException]
) -> Any:
    conversion, answer = current(), arms[0].error is None
    if any(map(conversion.want_frames_of, errors)):
        raise Restart
    stack = bytecode.tracebacks(errors[0])  # empty if a TracingFault carried the error
    file = stack[-1].tb_frame.f_code.co_filename if stack else ""
    is_meant = bool(stack) and bytecode.is_raise(stack[-1]) and frames.is_model_code(file)
    is_meant |= isinstance(errors[0], SystemExit)
    is_meant |= not conversion.rewrites  # a decomposition raises where its operator does
    ledger = conversion.recording.ledger
    is_caught = conversion.rewrites and handlers.catches(*map(type, errors))
    taken = (ledger.value_of if is_meant and not is_caught else ledger.example_of)(condition)
    if len(errors) == 2 or (taken == (not answer) and conversion.recording.follows_example):
        if is_caught:
            state.site.give_up(CAUGHT)
            _only(state, arms, taken, lambda: conversion.assume(condition, taken))
        for path in () if is_caught else reversed(arms):
            path.region.discard()
        raise errors[-1 if taken is False else 0]
    if is_meant:
        check = functools.partial(conversion.require, condition, answer, file, type(errors[0]))
        return _only(state, arms, answer, check)
    summary = traceback.format_exception_only(errors[0])[0].splitlines()[0]
    state.site.give_up(f"its other arm cannot be captured ({summary[:200]})")
    return _only(state, arms, answer, lambda: conversion.assume(condition, answer))


def _merged(state: State, condition: torch.SymBool, arms: Sequence[Path]) -> Any:
    this, site = current().recording, state.site
    merger = Merger(state.snapshot, lambda x: any(p.region.owns(x) for p in arms), shares=True)
    aliases = current().aliases
    results = [path.result for path in arms]
    if any(isinstance(result, Exit) for result in results):
        results = [result or Exit() for result in results]
    places = state.places(*arms)
    merged = [merger.merge(*(state.after(path, place) for path in arms)) for place in places]
    merged.append(merger.merge(*results))

    flags = [x for x in merger.found if _are_flags_from_outside((x.first, x.second), arms)]
    others = [x for x in merger.found if x not in flags]
    pairs = [(x.first, x.second) for x in others]
    tensors, given = [], []
    for index, path in enumerate(arms):
        with path.region, this.merging():
            tensors.append([paths.as_tensor(pair[index], pair[1 - index]) for pair in pairs])
            given.append((path.region, [regions.node_of(x.contiguous()) for x in tensors[-1]]))
    taken = this.ledger.value_of(condition)
    outputs = [_either(a, b, taken, pair) for a, b, pair in zip(*tensors, pairs)]
    regions.cond(condition, given, outputs, site.is_explicit)
    values = {x: identity.choice(condition, x.first, x.second) for x in flags}
    for varying, output, pair, *sources in zip(others, outputs, pairs, *tensors):
        this.may_share(site, [output, *sources])
        is_tensor = varying.is_tensor and not is_number_on_one_path(*pair)
        values[varying] = output if is_tensor else _number(site, output, pair, taken)
        if is_tensor:
            aliases.merged(output, site, condition, *pair)
            note_layout(site, output, sources)
    aliases.exist |= bool(merger.found)
    *written, result = filled(merged, values, made := state.untouched())
    for copy, originals in merger.copies:
        aliases.merged(made.get(id(copy), copy), site, condition, *originals)
    for group in merger.twins(state.replaceable(places), aliases.is_copy):
        aliases.keep_unchanged(site, (made.get(id(x), x) for x in group))
    state.snapshot.write(dict(zip(places, written)))
    current().used.append(site)
    return result


def _are_flags_from_outside(pair: tuple[object, object], arms: Sequence[Path]) -> bool:
    return all(
        isinstance(x, bool | torch.SymBool) and not path.region.owns(x)
        for x, path in zip(pair, arms)
    )


def note_layout(site: Site, output: torch.Tensor, sources: Sequence[torch.Tensor]) -> None:
    """Note that the output's strides are unknown, if an arm's result may not be contiguous."""
    this = current().recording
    unknown = this.unknown_layouts.keys() | this.reshaped.keys()
    with regions.untraced(), this.merging():
        if not all(x.is_contiguous() and storage_of(x) not in unknown for x in sources):
            this.unknown_layouts[storage_of(output)] = site


def _either(a: torch.Tensor, b: torch.Tensor, taken: bool | None, pair: Any) -> torch.Tensor:
    ledger, sizes = current().recording.ledger, {}
    if pair[0] is UNDEFINED or pair[1] is UNDEFINED:  # the sizes of the zeros say nothing
        a = b = b if pair[0] is UNDEFINED else a
    with regions.untraced():
        for axis, (m, n) in enumerate(zip(a.shape, b.shape)):
            if not paths.are_equal(m, n):
                sizes[axis] = None if taken is None else ledger.value_of(m if taken else n)
    return regions.blank(b if b.requires_grad else a, sizes)


def _number(site: Site, output: torch.Tensor, pair: tuple[Any, Any], taken: bool | None) -> Any:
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


def forked(site: Site, expression: Block, depth: int = 0) -> Any:
    """Trace an expression once for each outcome of the guards inside it."""
    conversion = current()
    if depth == _MOST_FORKS or site in conversion.abandoned:
        return expression()
    state, region = State(site, expression), Region(conversion.recording, site)
    conversion.forks += 1
    try:
        with region.in_line(), speculation.watched(state.snapshot):
            result = expression()
            conversion.raise_swallowed()
            return result
    except Undecided as undecided:
        condition, conversion.swallowed = undecided.condition, None
    finally:
        conversion.forks -= 1
    state.snapshot.undo()
    if not region.owns(condition):
        region.discard()
    elif condition.node.hint is not None and region.is_repeatable():
        region.keep()  # it computes the size that the condition tests
    else:
        raise Unconvertible(site, "it decides on what it has computed itself")

    def again() -> Any:
        return forked(site, expression, depth + 1)

    return branch(site, condition, again, again)
