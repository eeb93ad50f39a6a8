"""Whether a call gives a view or a copy, where that depends on the sizes or on a branch."""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any

import sympy
import torch
import torch.nn.functional as F

from onnxscript_ops.capture.control_flow import Site
from onnxscript_ops.capture.control_flow.conversion import current, is_converting
from onnxscript_ops.capture.effects import events
from onnxscript_ops.capture.tracer import regions, sizes
from onnxscript_ops.capture.tracer.recording import Unconvertible
from onnxscript_ops.torch_compat import frames, is_traced, storage_of, symbols
from onnxscript_ops.torch_compat.patches import patch
from onnxscript_ops.torch_compat.private import Min
from onnxscript_ops.torch_compat.redirection import rerouted

#: Functions that give a view of a contiguous tensor, and may copy another.
_VIEW_OR_COPY = {
    getattr(owner, name)
    for owner in (torch, torch.Tensor)
    for name in "contiguous flatten ravel reshape reshape_as".split()
    if hasattr(owner, name)
}
_DROPOUTS = {getattr(F, name) for name in dir(F) if "dropout" in name and name[0] != "_"}
_ON_STRIDES = {torch.Tensor.stride, torch.Tensor.storage_offset}
_ASKED = "Python asks for the strides of its result"
_Formulas = tuple[sympy.Expr, ...]


def adapting() -> contextlib.AbstractContextManager[None]:
    return layouts_at_every_size()


@patch("PyTorch tells a view from a copy, and answers is_contiguous, for one choice of sizes.")
def layouts_at_every_size() -> Iterator[None]:
    def reroute(function: Any, args: Any, kwargs: Any) -> Any:
        if function in _DROPOUTS and (kwargs.get("training") is False or kwargs.get("p") == 0):
            return (lambda x: x), args[:1], {}  # the tensor itself, where a trace makes a copy
        is_question = function is torch.Tensor.is_contiguous
        if not (is_question or function in _VIEW_OR_COPY or function in _ON_STRIDES):
            return function, args, kwargs
        x = args[0] if args else kwargs.get("input")
        if not (is_traced(x) and is_converting()) or current().recording.is_merging:
            return function, args, kwargs
        layout = kwargs.get("memory_format", torch.contiguous_format)
        site = current().recording.unknown_layouts.get(storage_of(x))
        if function not in _VIEW_OR_COPY and storage_of(x) in current().recording.reshaped:
            _check_is_a_copy(*current().recording.reshaped[storage_of(x)])
        if function in _ON_STRIDES:
            if site is not None and frames.is_called_by_model():
                raise Unconvertible(site, _ASKED)
            return function, args, kwargs
        with events.paused():
            formula = None if site else _open_question(x, layout, function.__name__)
        if site is None and formula is None:
            if function is torch.Tensor.contiguous and x._has_symbolic_sizes_strides:
                return _contiguous, (x, layout), {}
            return function, args, kwargs
        if is_question:
            return functools.partial(_is_contiguous, site, formula), (x,), {}
        others = {name: value for name, value in kwargs.items() if name != "input"}
        return functools.partial(_view_or_copy, function, site, formula), (x, *args[1:]), others

    with rerouted(reroute):
        yield


def _contiguous(x: torch.Tensor, layout: torch.memory_format) -> torch.Tensor:
    """As `Tensor.contiguous`, which would trace dozens of comparisons for each tensor."""
    recording = current().recording
    with events.paused(), regions.untraced(), torch._C.DisableTorchFunction():
        key = *_formulas(x), layout, recording.ledger.stance
        if key not in recording.contiguous:
            recording.contiguous[key] = x.contiguous(memory_format=layout) is x
    if recording.contiguous[key]:
        return x
    options = {} if layout == torch.contiguous_format else {"memory_format": layout}
    result = torch.ops.aten.contiguous.default(x, **options)
    current().aliases.made_contiguous[id(result)] = result, x, layout
    return result


def _formulas(x: torch.Tensor) -> tuple[_Formulas, _Formulas]:
    return tuple(map(sympy.sympify, x.shape)), tuple(map(sympy.sympify, x.stride()))


def _check_is_a_copy(x: torch.Tensor, reshaped: torch.Tensor) -> None:
    if frames.is_called_by_model():
        differs = functools.reduce(operator.or_, map(operator.ne, x.shape, reshaped.shape))
        current().check(differs, "Python asks for strides that a reshape may have kept")


def _is_contiguous(site: Site | None, formula: sympy.Basic, x: torch.Tensor) -> Any:
    if site is not None:
        raise Unconvertible(site, _ASKED)
    return _answer(formula, x) | (x.numel() == 0)


def _answer(formula: sympy.Basic, x: torch.Tensor) -> Any:
    if (answer := sizes.traced(formula, [x])) is None:
        raise RuntimeError("whether a tensor is contiguous depends on sizes that are not at hand")
    return answer


def _view_or_copy(
    function: Callable[..., torch.Tensor],
    site: Site | None,
    formula: sympy.Basic,
    x: torch.Tensor,
    *args: Any,
    **options: Any,
) -> torch.Tensor:
    """A copy where PyTorch may give a view.

    It is sound unless one is written to and the other read.
    """
    conversion = current()
    site = site or Site.at(frames.deciding_frame())
    layout = options.get("memory_format", torch.contiguous_format)
    if is_copied := site not in conversion.abandoned:
        source = x.clone(memory_format=layout)
    else:
        source, answer = x, _answer(formula, x)
        if isinstance(answer, torch.SymBool):
            conversion.assume(answer)
    with conversion.recording.merging():
        result = function(source, *args, **options)
    if function is torch.Tensor.contiguous:
        conversion.aliases.made_contiguous[id(result)] = result, x, layout
    if is_copied:
        conversion.recording.may_share(site, [x, result])
        conversion.recording.unknown_layouts.pop(storage_of(result), None)
    return result


def _open_question(x: torch.Tensor, layout: torch.memory_format, call: str) -> sympy.Basic | None:
    """The condition on sizes that decides a call's outcome, or None if there is none.

    For `is_contiguous` it is the answer. For another call it says when the call gives a view or a
    copy, as it does at these sizes. A copy that is spared because some sizes are 1 needs no
    condition: the translation allows for it.
    """
    if not x._has_symbolic_sizes_strides or x.layout != torch.strided:  # type: ignore[attr-defined]
        return None
    with regions.untraced(), torch._C.DisableTorchFunction():
        shape, strides = _formulas(x)
    if layout != torch.contiguous_format:  # the channels come last
        shape, strides = ((*each[:1], *each[2:], *each[1:2]) for each in (shape, strides))
    env = x.fake_mode.shape_env  # type: ignore[attr-defined]
    known = current().recording.layout_questions
    example = current().recording.ledger.sizes_in(env)
    if (key := (shape, strides, call, example)) not in known:
        terms = [_condition(shape, strides)]
        if "contiguous" not in call:  # a reshape needs only some neighbouring axes to be one run
            terms += (sympy.Eq(a, b * n) for a, b, n in zip(strides, strides[1:], shape[1:]))
        smallest = 1 if call == "is_contiguous" else 2
        trials = _trials(example.general(), sympy.Tuple(*shape, *strides), smallest)
        sound = [at for at in trials if all((at(n) or 0) > 0 for n in shape)]
        varying = [x for x in terms if {at(x) for at in sound} >= {sympy.true, sympy.false}]
        held = [x if call == "is_contiguous" or example(x) != sympy.false else ~x for x in varying]
        known[key] = sympy.And(*held) if held else None
    return known[key]


def _trials(
    example: symbols.Assignment, formulas: sympy.Tuple, smallest: int
) -> Iterator[symbols.Assignment]:
    """Sizes on both sides of each number that a slice may be cut at."""
    formulas = symbols.expanded(example.env, formulas)
    axes = [symbol for symbol in formulas.free_symbols if symbol.is_integer]
    cuts = {abs(int(n)) for x in formulas.atoms(Min) for n in x.atoms(sympy.Integer)}
    has_cuts = bool(formulas.atoms(Min)) or not all(n.is_Symbol or n.is_Integer for n in formulas)
    cuts |= {int(example(axis)) for axis in axes} if has_cuts else set()
    yield example
    for axis in axes:
        for size in {smallest, *cuts, *(cut + 1 for cut in cuts)}:
            if size >= smallest and size in example.env.var_to_range.get(axis, symbols.SIZE_RANGE):
                yield example.changed({axis: sympy.Integer(size)})


def _condition(shape: _Formulas, strides: _Formulas) -> sympy.Basic:
    terms, step = [], 1
    for size, stride in zip(reversed(shape), reversed(strides)):
        terms.append(sympy.Eq(size, 1) | sympy.Eq(stride, step))
        step = step * size
    return sympy.And(*terms)
