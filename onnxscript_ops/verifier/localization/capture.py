"""The line at which a model and its captured program part ways.

PyTorch keeps no source line for most of its guards, so this is found by experiment too: the first
tensor that the model computes and the program does not, and the branch that led there.
"""

from __future__ import annotations

import contextlib
import dataclasses
import math
import os
import sys
from collections.abc import Sequence
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode, resolve_name

from onnxscript_ops import origin
from onnxscript_ops.torch_compat import pytree
from onnxscript_ops.verifier.references.eager import EagerModel
from onnxscript_ops.verifier.references.replay import Replay

Line = tuple[str, int]
_LIBRARIES = (
    os.path.dirname(torch.__file__) + os.sep,
    os.path.dirname(origin.__file__) + os.sep,
    contextlib.__file__,
    "<frozen",
    "<string>",
)
_LARGEST_SAMPLE = 1 << 16
_RETURN = 0  # as a line number


@dataclasses.dataclass(frozen=True)
class Parting:
    op: str = "the model"  # the PyTorch function whose result differs first
    line: str = ""  # which calls it
    branch: str = ""  # the last before it that goes another way than for the example
    last: str = ""  # where neither is known: the last line that computes a tensor


def locate(
    model: EagerModel, replay: Replay, arguments: Sequence[Any], example: Sequence[Any] | None
) -> Parting:
    """Where the model and the program part. `example` has arguments on which they agree, if any."""
    steps, usual = _Trace.of(model, arguments), _Trace.of(model, example) if example else None
    lost = _lost(steps, replay, arguments)
    if usual and example:  # a program need not hold every tensor, as where it fuses or drops some
        never_held = {(result.op, result.line) for result in _lost(usual, replay, example)}
        lost = [result for result in lost if (result.op, result.line) not in never_held]
    first = lost[0] if lost else None
    branch = ""
    if usual:
        known = {start for start, _ in usual.jumps}
        before = list(steps.jumps)[: first.jumps if first else None]
        new = [jump[0] for jump in before if jump[0] in known and jump not in usual.jumps]
        branch = origin.place(*new[-1]) if new else ""
    if first is None:  # each tensor is there, by chance or in the wrong place
        return Parting(
            branch=branch, last=origin.place(*steps.results[-1].line) if steps.results else ""
        )
    return Parting(first.op, origin.place(*first.line), branch)


class _Digest(NamedTuple):
    """Enough of a tensor to know it again, in whichever shape."""

    numel: int
    total: float
    size: float

    @classmethod
    def of(cls, tensor: torch.Tensor) -> _Digest:
        x = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
        x = x.detach().flatten()[:: 1 + x.numel() // _LARGEST_SAMPLE].double().nan_to_num(0, 0, 0)
        weights = torch.linspace(1, 2, len(x), dtype=x.dtype, device=x.device)  # order counts
        return cls(tensor.numel(), (x * weights).sum().item(), x.abs().sum().item())

    def is_like(self, other: _Digest, tolerance: float) -> bool:
        bound = tolerance * self.size
        return math.dist(self[1:], other[1:]) <= bound


class _Result(NamedTuple):
    op: str
    line: Line
    digest: _Digest
    tolerance: float
    jumps: int  # how many different ones came before it


class _Trace(TorchFunctionMode):
    """The tensors that a model's own code computes, and the way that it takes from line to line."""

    def __init__(self) -> None:
        super().__init__()
        self.results: list[_Result] = []
        self.jumps: dict[tuple[Line, int], None] = {}

    @classmethod
    def of(cls, model: EagerModel, arguments: Sequence[Any]) -> _Trace:
        trace = cls()
        with contextlib.suppress(Exception):  # what was seen until then may still tell the line
            model.run(arguments, trace)
        return trace

    def __enter__(self) -> _Trace:
        self._debugger = sys.gettrace()
        sys.settrace(self._on_call)
        return super().__enter__()

    def __exit__(self, *exception: Any) -> None:
        sys.settrace(self._debugger)
        super().__exit__(*exception)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        caller = frame = sys._getframe(1)
        while frame.f_back and frame.f_code.co_filename.startswith(_LIBRARIES):
            frame = frame.f_back
            if frame.f_code is EagerModel._call.__code__:  # the whole model is PyTorch's own
                frame = caller
                break
        line, op = (frame.f_code.co_filename, frame.f_lineno), resolve_name(func) or str(func)
        for x in _tensors(result):
            tolerance = max(1e-5, torch.finfo(x.dtype).eps) if x.is_floating_point() else 1e-5
            self.results.append(_Result(op, line, _Digest.of(x), tolerance, len(self.jumps)))
        return result

    def _on_call(self, frame: FrameType, event: str, argument: Any) -> Any:
        file, last = frame.f_code.co_filename, frame.f_lineno
        if file.startswith(_LIBRARIES):
            return None

        def on_line(frame: FrameType, event: str, argument: Any) -> Any:
            nonlocal last
            self.jumps[(file, last), _RETURN if event == "return" else frame.f_lineno] = None
            last = frame.f_lineno
            return on_line

        return on_line


def _lost(trace: _Trace, replay: Replay, arguments: Sequence[Any]) -> list[_Result]:
    """The model's tensors that the program does not compute."""
    held: dict[int, set[_Digest]] = {}

    def keep(node: Any, result: Any) -> Any:
        for digest in map(_Digest.of, _tensors(result)):
            held.setdefault(digest.numel, set()).add(digest)
        return result

    keep(None, [*arguments, *replay.stored.values()])
    with contextlib.suppress(Exception):  # it may well fail at these sizes
        replay.run(arguments, keep)
    return [
        result
        for result in trace.results
        if not any(
            result.digest.is_like(x, result.tolerance) for x in held.get(result.digest.numel, ())
        )
    ]


def _tensors(result: Any) -> list[torch.Tensor]:
    found = [x for x in pytree.tree_leaves(result) if isinstance(x, torch.Tensor)]
    return [x for x in found if x.layout == torch.strided and not (x.is_quantized or x.is_meta)]
