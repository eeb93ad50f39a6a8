"""Watches the model's Python while it is traced, for what no stand-in can notice by itself."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator
from types import FrameType, TracebackType

import torch

from onnxscript_ops.capture import failures
from onnxscript_ops.capture.control_flow import (
    Site,
    bytecode,
    functions,
    handlers,
    sources,
    speculation,
)
from onnxscript_ops.capture.control_flow.bytecode import Question
from onnxscript_ops.capture.control_flow.conversion import Conversion, TracingFault, Undecided
from onnxscript_ops.capture.control_flow.identity import is_probe
from onnxscript_ops.capture.effects import calls, events
from onnxscript_ops.capture.effects.contents import UNDEFINED
from onnxscript_ops.capture.effects.journal import copy_iterators
from onnxscript_ops.capture.effects.snapshot import Snapshot
from onnxscript_ops.capture.tracer.recording import Restart, Unconvertible
from onnxscript_ops.torch_compat import SYMBOLS, frames
from onnxscript_ops.torch_compat.frames import is_importing

_STAND_INS = re.compile(
    r"Sym(Int|Float|Bool)|[Ff]ake ?[Tt]ensor|Dynamic[A-Z]|symbolic|data pointer"
)
#: Errors that Python raises for its own numbers too, and so are not caused by tracing.
_OF_ANY_NUMBER = re.compile(r"not iterable|non-iterable|has no len|not subscriptable|not callable")
_TRACERS_ERRORS = ("torch._subclasses", "torch.fx", "torch._dynamo")


class Monitor:
    def __init__(self, conversion: Conversion, snapshot: Snapshot) -> None:
        self._conversion, self._snapshot = conversion, snapshot
        self._shadowed: str | None = None

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Watch one call of the model, and undo its writes afterwards."""
        conversion = self._conversion
        conversion.recording.ledger.on_answer = speculation.update
        copy_iterators(self._snapshot)
        try:
            with events.tracing(self._on_call), speculation.watched(self._snapshot):
                yield
                conversion.raise_swallowed()
                conversion.aliases.check_copies()
        except Exception:
            conversion.raise_swallowed()
            raise
        finally:
            self._snapshot.undo()

    def _on_call(self, frame: FrameType, event: str, argument: object) -> events.Hook | None:
        code = frame.f_code
        if not frames.is_model_code(code.co_filename, True):
            if id(code) in calls.FILE_WRITERS and (caller := frames.model_behind(frame.f_back)):
                self._keep_from_writing(caller, code.co_name)
            return None
        conversion = self._conversion
        if id(code) not in conversion.snapshots[-1].called:
            if is_importing(frame):
                return None
            for snapshot in conversion.snapshots:
                snapshot.add_call(code, frame.f_globals)
            speculation.vet_entry(frame)
            if conversion.recording.open and conversion.snapshots[-1].readable_iterator():
                raise Unconvertible(
                    conversion.recording.open[-1].site, "it reads from an iterator or a mapped file"
                )
        events.step(frame, bytecode.round_questions(code) if bytecode.questions(code) else None)
        return self._in_frame

    def _keep_from_writing(self, caller: FrameType, name: str) -> None:
        if not is_importing(caller):
            if self._conversion.want_frame(caller):
                raise Restart  # a rewritten function leaves the call out
            place = caller.f_code.co_filename, caller.f_lineno
            what = f"`{name}` writes to a file, and its results may depend on that"
            raise TracingFault(failures.refusal(place, what, "move that call out of the model"))

    def _in_frame(self, frame: FrameType, event: str, argument: object) -> events.Hook:
        if self._shadowed is not None:
            del frame.f_globals[self._shadowed]
            self._shadowed = None
        if event == "exception":
            self._on_exception(*argument[1:])  # type: ignore[index]
        elif event == "opcode" and (
            question := bytecode.questions(frame.f_code).get(frame.f_lasti)
        ):
            if question.kind == "is":
                self._on_identity(frame, question)
            elif question.kind not in frame.f_globals:
                # For this one instruction, the built-in's name gives its symbolic form.
                builtin, self._shadowed = frame.f_builtins[question.kind], question.kind
                frame.f_globals[question.kind] = functions.symbolic_form(Site.at(frame), builtin)
        return self._in_frame

    def _on_identity(self, frame: FrameType, question: Question) -> None:
        """Have the function rewritten if its `is` may answer otherwise than in a real call."""
        conversion, aliases = self._conversion, self._conversion.aliases
        a, b = (
            x[0] if isinstance(x, tuple) else sources.look_up(x, frame) if x else UNDEFINED
            for x in question.operands
        )
        is_misled = a is not b and (
            any(type(x) in SYMBOLS or aliases.is_merged(x) or is_probe(x) for x in (a, b))
            or aliases.list_behind(a, b) is not None
            or aliases.copy_among(a, b) is not None
        )
        known = [x for x in (a, b) if x is not UNDEFINED]
        is_open = len(known) < 2 and all(map(aliases.may_have_a_stand_in, known))
        may_be = is_open and (
            aliases.exist
            or conversion.recording.has_flags
            or any(type(x) is torch.SymBool for x in frame.f_locals.values())
            or bytecode.compares(frame)
        )
        may_be = may_be or (len(known) == 1 and aliases.was_made_contiguous(known[0]))
        if (is_misled or may_be) and conversion.want_frame(frame):
            conversion.has_guessed = True
            speculation.update()
        elif is_misled:
            for x in (a, b):
                aliases.refuse_id(x)
            place = frame.f_code.co_filename, frame.f_lineno
            what = "`is` is asked of a dynamic number, where that cannot be rewritten"
            raise TracingFault(failures.refusal(place, what, "compare it with =="))

    def _on_exception(self, error: BaseException, traceback: TracebackType) -> None:
        if isinstance(error, Restart | Undecided | TracingFault):
            events.rearm()
            if self._conversion.acting_lines is not None or handlers.catches(type(error)):
                self._conversion.swallowed = error
                speculation.update()
        elif isinstance(error, Exception) and _is_of_tracing(error, traceback):
            if handlers.catches(type(error)):
                self._conversion.swallowed = TracingFault(error)
                raise self._conversion.swallowed


def _is_of_tracing(error: Exception, traceback: TracebackType) -> bool:
    """Whether a stand-in caused the error, so that a real call would not have raised it."""
    while traceback.tb_next is not None:
        traceback = traceback.tb_next
    if frames.is_model_code(traceback.tb_frame.f_code.co_filename) and bytecode.is_raise(traceback):
        return False
    if isinstance(error, AttributeError) and error.name is not None:
        real = functions.python_type(error.obj)
        return real is not type(error.obj) and hasattr(real, error.name)
    is_ours = frames.owner_of(traceback.tb_frame.f_code.co_filename) is frames.Owner.TRACER
    if type(error).__module__.startswith(_TRACERS_ERRORS) or (is_ours and type(error) is TypeError):
        return True
    said = " ".join(x for x in error.args if type(x) is str)
    return bool(_STAND_INS.search(said)) and not _OF_ANY_NUMBER.search(said)
