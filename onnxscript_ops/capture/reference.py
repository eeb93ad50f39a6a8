"""The model's own calls, on the example and on other inputs. What it writes is undone."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import operator
import os
import random
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import numpy as np
import torch

from onnxscript_ops.capture import quantized
from onnxscript_ops.capture.effects import calls, events, journal
from onnxscript_ops.capture.effects.journal import Journal
from onnxscript_ops.capture.effects.snapshot import Place, Snapshot
from onnxscript_ops.capture.inputs import Arguments, Example
from onnxscript_ops.capture.overrides import draws, objects
from onnxscript_ops.capture.tracer import session
from onnxscript_ops.torch_compat import on_real_tensors, pytree

SEED = 0x5EED
#: A place, or the storage of a tensor that is written to in place.
Written = Place | int
#: A call on other inputs may run this many times the example's operators, since a loop might never
#: end.
_MOST_EFFORT = 40


@dataclasses.dataclass
class Reference:
    """The results of real calls on the example.

    A second call is made if the first wrote anything.
    """

    #: The flattened results of each call, or the error of a later call.
    calls: list[list[Any]] = dataclasses.field(default_factory=list)
    error: BaseException | None = None
    #: How a user would spell each thing that was written to, and a line that names it.
    written: dict[Written, tuple[str, tuple[str, int] | None]] = dataclasses.field(
        default_factory=dict
    )
    #: The places that the second call left with other contents than the first did.
    drifting: set[Written] = dataclasses.field(default_factory=set)
    has_drawn: bool = False


class _Unreached(BaseException):
    """Stops a later call before a side effect that the first call on the example did not have."""


class Caller:
    """Makes real calls of the model.

    Only the side effects of the example's own path are allowed.
    """

    def __init__(self, model: torch.nn.Module, example: Example, with_gradients: bool) -> None:
        self._model, self.example, self._with_gradients = model, example, with_gradients
        self.acting_lines: set[tuple[str, int]] = set()
        #: A line that makes a generator of random numbers without a seed.
        self.unseeded_draw: tuple[str, int] | None = None
        #: PyTorch's generators that the model seeds.
        self.seeded: list[torch.Generator] = []
        self._operators: int | None = None

    def on_example(self, count: int) -> Reference:
        found, prints = Reference(), list[dict[Written, list[object]]]()
        with self._calling() as (call, record):
            while len(prints) < (2 if found.has_drawn else count) and all(prints):
                try:
                    found.calls.append(call(self.example.opened))
                except _Unreached:
                    found.drifting = set(found.written)
                    return found
                except (Exception, SystemExit) as error:
                    found.error = None if found.calls else error
                    found.calls += [[error]] * bool(found.calls)
                    return found
                with events.paused(), on_real_tensors():
                    prints.append(_fingerprints(record, found))
        found.drifting = {
            key for key, now in prints[-1].items() if not _are_alike(prints[0].get(key, []), now)
        }
        return found

    def after(self, history: list[Arguments]) -> list[Any] | None:
        """The results on the example, if the model has had these calls before it and survived."""
        with self._calling() as (call, _):
            try:
                return [call(arguments) for arguments in (*history, self.example.opened)][-1]
            except (Exception, SystemExit, _Unreached, journal.TooLong):
                return None

    @contextlib.contextmanager
    def _calling(self) -> Iterator[tuple[Callable[[Arguments], list[Any]], Journal]]:
        given = self.example.given, self.example.opened
        inputs = Snapshot(given)

        def call(arguments: Arguments) -> list[Any]:
            torch.default_generator.manual_seed(SEED)
            is_first, record.operators = self._operators is None, 0
            record.limit = None if is_first else _MOST_EFFORT * ((self._operators or 0) + 100)
            events.profile(self._note_act if is_first else self._stop_new_act)
            try:
                result = model(*arguments[0], **arguments[1])
            finally:
                events.profile(None)
                self._operators = self._operators or record.operators
            with events.paused(), on_real_tensors():
                results = [kept(x) for x in pytree.tree_leaves(result)]
                inputs.undo()
                record.snapshot.rewind(torch.Generator)  # so that each call draws the same
                record.undo_tensors(only=list(inputs.seen.values()))
            return results

        with (
            quantized.capturable(self._model) as model,
            uncompiled(self._with_gradients),
            session.in_onnx_export(),
            objects.opening_outputs(model),
            journal.undone(model, given) as record,
        ):
            yield call, record

    def _note_act(self, frame: FrameType, event: str, called: Any) -> None:
        if event == "c_call" and type(getattr(called, "__self__", None)) is torch.Generator:
            self.seeded += [called.__self__] * (called.__name__ == "manual_seed")
        if caller := calls.acting_caller(frame, event, called):
            self.acting_lines.add(line := (caller.f_code.co_filename, caller.f_lineno))
            if called is os.urandom and frame.f_globals is vars(random):
                self.unseeded_draw = line

    def _stop_new_act(self, frame: FrameType, event: str, called: object) -> None:
        if caller := calls.acting_caller(frame, event, called):
            if (caller.f_code.co_filename, caller.f_lineno) not in self.acting_lines:
                raise _Unreached


@contextlib.contextmanager
def uncompiled(with_gradients: bool) -> Iterator[None]:
    """Run the model eagerly, and off the fast path of transformer layers, which zeroes padding."""
    fast_path = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with (
            torch.set_grad_enabled(with_gradients),
            torch.compiler.set_stance("force_eager"),
            session.compiled_scans(),
            draws.uniform_draws(),
        ):
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(fast_path)


def kept(x: object) -> Any:
    x = torch.from_numpy(np.array(x)) if isinstance(x, np.ndarray | np.generic) else x
    return x.detach().clone() if isinstance(x, torch.Tensor) else x


def _fingerprints(record: Journal, found: Reference) -> dict[Written, list[object]]:
    snapshot, values = record.snapshot, dict[Written, object]()
    for place, value in snapshot.changes().items():
        if draws.is_python_generator(snapshot, place):
            found.has_drawn, values[place] = True, None
        elif not snapshot.is_of_a_library(place):
            values[place] = value
            found.written[place] = snapshot.described(place)
    for key, x in record.written_tensors().items():
        values[key], holder = x, snapshot.holders.get(id(x))
        found.written[key] = snapshot.described(holder) if holder else ("a tensor", None)
    return {key: fingerprint(value) for key, value in values.items()}


def fingerprint(value: object) -> list[object]:
    found: list[object] = []
    for x in Snapshot.parts_of(value):
        if isinstance(x, torch.Tensor) and x.layout == torch.strided and not x.is_quantized:
            x = x.detach().flatten()
            x = (torch.view_as_real(x.resolve_conj()).flatten() if x.is_complex() else x).double()
            sums = x.relu().sum(), (-x).relu().sum(), x[::2].abs().sum()
            found += x.shape, *(total.item() for total in sums)
        elif isinstance(x, Iterator):
            found.append(f"{x} {operator.length_hint(x)}")
        else:
            found.append(repr(x) if isinstance(x, int | float | str | bytes | np.generic) else None)
    return found


def _are_alike(a: list[object], b: list[object]) -> bool:
    """Whether two lists agree to rounding, as after a repeated write such as normalising."""
    close = (
        math.isclose(x, y, rel_tol=1e-6) if type(x) is float and type(y) is float else x == y
        for x, y in zip(a, b)
    )
    return len(a) == len(b) and (repr(a) == repr(b) or all(close))
