"""Says in a few lines why a capture has failed, where, and what to do."""

from __future__ import annotations

import linecache
import re
import traceback

from onnxscript_ops import origin
from onnxscript_ops.errors import ExportError
from onnxscript_ops.origin import frames_in
from onnxscript_ops.torch_compat import frames

_LONGEST_QUOTE = 300
#: What has happened, and the way out, by a pattern in PyTorch's message.
_KNOWN = {
    r"Could not (guard on|extract)|data-dependent|DataDependentOutput|DynamicOutputShape": (
        "Python needs a value that is known only when the graph runs",
        "compute it with tensor operators, or pass it in as a Python argument",
    ),
    r"data pointer|\.numpy\(\) is not supported|Cannot access storage|no fake impl|Meta tensors": (
        "code outside PyTorch's operators needs the contents of a tensor",
        "wrap that code in torch.library.custom_op with register_fake, and translate the "
        "operator with onnxscript_ops.implements",
    ),
    r"dynamic_shapes|not in range \[": (
        "dynamic_shapes does not fit the example inputs",
        "give one entry for each argument, nested as the argument is, with None for a static one",
    ),
}
_OTHERWISE = (
    "",
    "call the model on the example inputs to see that it runs. If it does, wrap the code at that "
    "line in torch.library.custom_op, and translate it with onnxscript_ops.implements",
)


class FixedAxis(Exception):
    """The model holds for one size of an axis that was to be dynamic."""

    def __init__(self, source: str, axis: int, size: int, place: tuple[str, int] | None) -> None:
        super().__init__(f"axis {axis} of {source} is fixed at {size}")
        self.source, self.axis, self.size, self.place = source, axis, size, place


def explained(error: Exception, reasons: dict[tuple[str, int], str]) -> ExportError:
    """The error to show for a failed capture.

    `reasons` says, by file and line, why a branch or a loop was not kept.
    """
    if isinstance(error, FixedAxis):
        name = ".".join(re.findall(r"\['?(\w+)'?\]", error.source)) or error.source
        what = (
            f"axis {error.axis} of `{name}` is to be dynamic, but this needs it to be {error.size}"
        )
        if reason := reasons.get(error.place or ("", 0)):
            what += f". It cannot be kept in the graph, because {reason}"
        way_out = "leave that axis out of dynamic_shapes, or write the line to take any size"
        return refusal(error.place, what, way_out)
    if isinstance(error, AssertionError) and not str(error) and not _is_from_model(error):
        what = "the tracer cannot follow what it does here"
        return refusal(users_line(error), what, _OTHERWISE[1])
    said = " ".join(str(error).strip().split("\n\n")[0].split())[:_LONGEST_QUOTE]
    said = f"{type(error).__name__}: {said}"
    what, way_out = next((v for k, v in _KNOWN.items() if re.search(k, said)), _OTHERWISE)
    if "dynamic_shapes" in what:
        what += f" ({said})"
    return refusal(users_line(error), what or f"it raises {said.rstrip('.')}", way_out)


def located(error: ExportError) -> ExportError:
    """An override's refusal, with the line of the model that has led to it."""
    place = users_line(error) or users_line(error.__cause__ or error)
    if place is not None and "\n  At " not in str(error):
        error.args = (f"{error}\n  {_at(place)}",)
    return error


def users_line(error: BaseException) -> tuple[str, int] | None:
    places = [(x.filename, x.lineno or 0) for x in traceback.extract_tb(error.__traceback__)]
    own = [place for place in places if frames.is_model_code(place[0], outside_torch=True)]
    return own[-1] if own else None


def _is_from_model(error: BaseException) -> bool:
    raisers = traceback.extract_tb(error.__traceback__)[-1:]
    return any(frames.is_model_code(x.filename, outside_torch=True) for x in raisers)


def _at(place: tuple[str, int]) -> str:
    return f"At {origin.place(*place)}: {linecache.getline(*place).strip()}"


def refusal(place: tuple[str, int] | None, what: str, way_out: str) -> ExportError:
    lines = [f"The model cannot be captured: {what}."]
    if place is not None:
        lines.append(_at(place))
    return ExportError("\n  ".join([*lines, f"What to do: {way_out}."]))


def summary(error: BaseException) -> str:
    return traceback.format_exception_only(error)[0].splitlines()[0][:_LONGEST_QUOTE]


def line_of(node: object) -> tuple[str, int] | None:
    """The line that has made a node of a program."""
    trace = getattr(node, "meta", {}).get("stack_trace") or ""
    found = frames_in(trace)
    return (found[-1][0], int(found[-1][1])) if found else None
