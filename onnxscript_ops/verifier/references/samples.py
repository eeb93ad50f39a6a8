"""What PyTorch gives for a call, as the inputs and outputs of the graph."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence

import torch
from torch.export import ExportedProgram

from onnxscript_ops.capture.overrides import objects
from onnxscript_ops.capture.state import KEYWORD, State
from onnxscript_ops.precision.running import GROWTH, Sample
from onnxscript_ops.verifier.errors import InputError, one_line
from onnxscript_ops.verifier.references.eager import EagerModel
from onnxscript_ops.verifier.references.replay import Replay
from onnxscript_ops.verifier.references.stateful import Stateful

Call = tuple[tuple[object, ...], Mapping[str, object]]
_VARIABLE = (torch.Tensor, torch.SymInt, torch.SymFloat, torch.SymBool)


def samples(
    captured: ExportedProgram,
    model: Callable[..., object] | None,
    state: State | None,
    calls: Sequence[Call],
) -> Iterator[Sample]:
    """A sample for each call, from `model` or else from the captured program.

    Each call starts from the first state, and leaves the model as it was. Raises InputError.

    A first state is mostly zeros, so the first call is then repeated, and two repeats are added.
    """
    replay = Replay(captured, asserting=model is None)
    if model is not None and state is not None:
        model = Stateful(model, state)

    def run(call: Call, held: dict[str, torch.Tensor]) -> tuple[Sample, dict[str, torch.Tensor]]:
        call = call[0], {**call[1], **({KEYWORD: held} if state else {})}
        arguments = replay.flatten(*objects.opened(call))
        replay.follow_autocast(arguments)
        reference = replay if model is None else EagerModel(model, replay, call)
        reference.follow_autocast(arguments)
        try:
            results = [x for x in reference.run(arguments) if x is not None]
        except Exception as error:
            raise InputError(f"PyTorch cannot run it: {one_line(error)}.") from error
        pairs = zip(replay.inputs, arguments)
        inputs = [x for node, x in pairs if isinstance(node.meta.get("val"), _VARIABLE)]
        sample = Sample(list(map(_as_onnx, inputs)), list(map(_as_onnx, results)), state=len(held))
        return sample, dict(zip(held, results[len(results) - len(held) :]))

    for call in calls:
        yield run(call, state.initial() if state else {})[0]
    if state is None or not (held := state.initial()):
        return
    with contextlib.suppress(InputError):  # the model takes no more calls, as with a full cache
        for count in range(1, 2 * GROWTH + 1):
            sample, held = run(calls[0], held)
            if count == 2:
                yield (second := sample)
        yield dataclasses.replace(sample, earlier=second)


def _as_onnx(x: torch.Tensor | float) -> torch.Tensor:
    x = torch.as_tensor(x).detach().cpu().resolve_conj().resolve_neg()
    return torch.view_as_real(x) if x.is_complex() else x
