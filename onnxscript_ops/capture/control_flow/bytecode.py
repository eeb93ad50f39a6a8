"""What the instruction that a frame is at says about a decision."""

from __future__ import annotations

import dis
import functools
from types import CodeType, FrameType, TracebackType

_PASSING = ("COPY", "EXTENDED_ARG", "NOP", "NOT_TAKEN", "TO_BOOL")
_LEAVING = ("FOR_ITER", "RETURN", "YIELD", "RERAISE", "JUMP_BACKWARD")


@functools.lru_cache(256)
def _instructions(code: CodeType) -> tuple[list[dis.Instruction], dict[int, int]]:
    listed = list(dis.get_instructions(code))
    return listed, {instruction.offset: index for index, instruction in enumerate(listed)}


def _at(code: CodeType, offset: int) -> tuple[list[dis.Instruction], dict[int, int], int]:
    listed, indices = _instructions(code)
    while offset not in indices:  # it may be in the cache that follows an instruction
        offset -= 2
    return listed, indices, indices[offset]


def position(code: CodeType, offset: int) -> dis.Positions:
    listed, _, index = _at(code, offset)
    return listed[index].positions or dis.Positions()


def tracebacks(error: BaseException) -> list[TracebackType]:
    """Outermost first."""
    found, step = [], error.__traceback__
    while step is not None:
        found.append(step)
        step = step.tb_next
    return found


def is_raise(traceback: TracebackType) -> bool:
    """Whether an exception comes from a `raise` or an `assert` in this very frame."""
    listed, _, index = _at(traceback.tb_frame.f_code, traceback.tb_lasti)
    return listed[index].opname == "RAISE_VARARGS"


def answer_that_raises(frame: FrameType) -> bool | None:
    """The answer to the frame's question, if any, after which it does nothing but raise."""
    listed, indices, index = _at(frame.f_code, frame.f_lasti)
    # Tuples are compared item by item, and any one that differs settles the matter.
    comparison = listed[index].argval if listed[index].opname == "COMPARE_OP" else None
    if comparison not in (None, "==", "!="):
        return None
    index += comparison is not None
    while listed[index].opname in _PASSING:
        index += 1
    jump = listed[index]
    if "JUMP" not in jump.opname or not ("IF_TRUE" in jump.opname or "IF_FALSE" in jump.opname):
        return None
    jumps_if = "IF_TRUE" in jump.opname
    for answer, start in ((jumps_if, indices[jump.argval]), (not jumps_if, index + 1)):
        if _only_raises(listed, indices, start):
            if comparison is None:
                return answer
            return False if answer == (comparison == "!=") else None
    return None


def _only_raises(listed: list[dis.Instruction], indices: dict[int, int], index: int) -> bool:
    while (name := listed[index].opname) != "RAISE_VARARGS":
        if name.startswith(_LEAVING) or ("JUMP" in name and name != "JUMP_FORWARD"):
            return False
        index = indices[listed[index].argval] if name == "JUMP_FORWARD" else index + 1
    return True
