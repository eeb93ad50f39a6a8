"""What the instruction that a frame is at says about a guard."""

from __future__ import annotations

import dis
import functools
import itertools
import re
import weakref
from collections.abc import Callable, Iterator
from types import CodeType, FrameType, TracebackType
from typing import Any, NamedTuple

_PASSING = ("COPY", "EXTENDED_ARG", "NOP", "NOT_TAKEN", "TO_BOOL")
_CONSTANTS = ("LOAD_CONST", "LOAD_SMALL_INT")
_LEAVING = ("FOR_ITER", "RETURN", "YIELD", "RERAISE", "JUMP_BACKWARD")


@functools.lru_cache(256)
def _instructions(code: CodeType) -> tuple[list[dis.Instruction], dict[int, int]]:
    listed = list(dis.get_instructions(code))
    return listed, {instruction.offset: index for index, instruction in enumerate(listed)}


def _at(code: CodeType, offset: int) -> tuple[list[dis.Instruction], dict[int, int], int]:
    listed, indices = _instructions(code)
    while offset not in indices:  # the offset may lie in an instruction's inline cache
        offset -= 2
    return listed, indices, indices[offset]


def position(code: CodeType, offset: int) -> dis.Positions:
    listed, _, index = _at(code, offset)
    return listed[index].positions or dis.Positions()


def tracebacks(error: BaseException) -> list[TracebackType]:
    """The entries of an error's traceback, outermost first."""
    found, step = [], error.__traceback__
    while step is not None:
        found.append(step)
        step = step.tb_next
    return found


def is_raise(traceback: TracebackType) -> bool:
    """Whether an exception comes from a `raise` or an `assert` in this very frame."""
    listed, _, index = _at(traceback.tb_frame.f_code, traceback.tb_lasti)
    return listed[index].opname == "RAISE_VARARGS"


def answer_that_raises(frame: FrameType, is_equality: Callable[[], bool]) -> bool | None:
    """The outcome of the frame's guard, if any, after which the code does nothing but raise.

    `is_equality` tells whether the guard's condition is the result of `==`.
    """
    listed, indices, index = _at(frame.f_code, frame.f_lasti)
    # Tuples are compared item by item, and any one that differs settles the matter.
    comparison = listed[index].argval if listed[index].opname == "COMPARE_OP" else None
    # From Python 3.13 the instruction that compares also asks for the truth of its result.
    takes_truth = comparison is not None and listed[index].argrepr.startswith("bool(")
    has_number = listed[index - 1].opname in _CONSTANTS and type(listed[index - 1].argval) is int
    index += comparison is not None
    while listed[index].opname in _PASSING:
        index += 1
    jump = listed[index]
    if "JUMP" not in jump.opname or not ("IF_TRUE" in jump.opname or "IF_FALSE" in jump.opname):
        return None
    jumps_if = "IF_TRUE" in jump.opname
    for answer, start in ((jumps_if, indices[jump.argval]), (not jumps_if, index + 1)):
        if _only_raises(listed, indices, start):
            if comparison is None or (takes_truth and (has_number or not is_equality())):
                return answer
            return False if comparison == ("!=" if answer else "==") else None
    return None


def _only_raises(listed: list[dis.Instruction], indices: dict[int, int], index: int) -> bool:
    while (name := listed[index].opname) != "RAISE_VARARGS":
        if name.startswith(_LEAVING) or ("JUMP" in name and name != "JUMP_FORWARD"):
            return False
        index = indices[listed[index].argval] if name == "JUMP_FORWARD" else index + 1
    return True


class Question(NamedTuple):
    """An `is`, or a call of `type` or `id`. A stand-in cannot override these."""

    #: "is", "type" or "id".
    kind: str
    #: The operands of `is`. Each is a constant in a tuple, the names of a variable and its
    #: attributes, or None if it is neither.
    operands: list[tuple[object] | list[str] | None]


class _Step(NamedTuple):
    opname: str
    arg: int
    argval: Any
    offset: int
    is_jump_target: bool
    #: The line and the column where its expression starts.
    place: tuple[int | None, int | None]


def _steps(code: CodeType) -> Iterator[_Step]:
    """The code's instructions, with those that load or store two variables split in two."""
    start: dis.Instruction | None = None
    for x in dis.get_instructions(code):
        start = start or x  # jumps and trace events go to an instruction's prefix
        if x.opname in ("EXTENDED_ARG", "PRECALL"):
            continue
        at = x.positions or dis.Positions()
        place = at.lineno, at.col_offset
        step = _Step(x.opname, x.arg or 0, x.argval, start.offset, start.is_jump_target, place)
        if len(halves := re.findall("LOAD_FAST|STORE_FAST", x.opname)) == 2:
            yield step._replace(opname=halves[0], argval=x.argval[0])
            step = step._replace(opname=halves[1], argval=x.argval[1], is_jump_target=False)
        yield step
        start = None


#: Keyed by the id of a code object while it lives, since code objects are slow to hash.
_questions: dict[int, dict[int, Question]] = {}


def questions(code: CodeType) -> dict[int, Question]:
    """Each `is`, and each call of `type` or `id`, in the code, by its offset."""
    if id(code) not in _questions:
        may_ask = dis.opmap["IS_OP"] in code.co_code[::2] or {"type", "id"} & {*code.co_names}
        _questions[id(code)] = dict(_found_questions(code)) if may_ask else {}
        weakref.finalize(code, _questions.pop, id(code))
    return _questions[id(code)]


def round_questions(code: CodeType) -> Iterator[int]:
    """The offset of each question, and of the instruction after it."""
    asked = questions(code)
    for step, following in itertools.pairwise(_steps(code)):
        yield from (step.offset, following.offset) if step.offset in asked else ()


def _found_questions(code: CodeType) -> Iterator[tuple[int, Question]]:
    steps = list(_steps(code))
    for index, step in enumerate(steps):
        if step.opname == "IS_OP":
            start, second = _operand(steps, index - 1)
            if second != (None,):
                first = _operand(steps, start - 1)[1] if second else _local_before(steps, index)
                yield step.offset, Question("is", [first, second])
        elif step.opname == "LOAD_GLOBAL" and step.argval in ("type", "id") and step.arg & 1:
            yield step.offset, Question(step.argval, [])  # the low bit says that it is called


def _operand(steps: list[_Step], end: int) -> tuple[int, tuple[object] | list[str] | None]:
    """Where the operand that ends at this instruction starts, and what it is."""
    names: list[str] = []
    while steps[end].opname == "LOAD_ATTR" and not steps[end + 1].is_jump_target:
        names, end = [steps[end].argval, *names], end - 1
    step = steps[end]
    if steps[end + 1].is_jump_target:
        return end, None
    if step.opname in _CONSTANTS and not names:
        return end, (step.argval,)
    is_variable = step.opname.startswith(("LOAD_FAST", "LOAD_DEREF", "LOAD_GLOBAL"))
    return end, [step.argval, *names] if is_variable and isinstance(step.argval, str) else None


def _local_before(steps: list[_Step], index: int) -> list[str] | None:
    """The first operand of a comparison, if it is a local variable that the second leaves alone."""
    alike = [at for at in range(index) if steps[at].place == steps[index].place]
    if len(alike) == 1 and steps[alike[0]].opname.startswith("LOAD_FAST"):
        if not any(x.opname.startswith("STORE") for x in steps[alike[0] : index]):
            return [steps[alike[0]].argval]
    return None


def compares(frame: FrameType) -> bool:
    """Whether the expression that the frame is at has a comparison such as `<` in it."""
    listed, _, index = _at(frame.f_code, frame.f_lasti)
    line = (listed[index].positions or dis.Positions()).lineno
    same_line = (x for x in listed[:index] if x.positions and x.positions.lineno == line)
    return any(step.opname == "COMPARE_OP" for step in same_line)


def first_position(code: CodeType) -> dis.Positions:
    """A source position that lies inside the function's own body."""
    steps = (x.positions for x in _instructions(code)[0] if x.opname.startswith("LOAD_"))
    return next((x for x in steps if x and x.col_offset is not None), dis.Positions())
