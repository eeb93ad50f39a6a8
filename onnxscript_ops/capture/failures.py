"""Says in a few lines why a capture has failed, where, and what to do."""

from __future__ import annotations

import linecache
import re
import traceback

from onnxscript_ops import origin
from onnxscript_ops.errors import ExportError
from onnxscript_ops.torch_adapter import frames, tracing

_LONGEST_QUOTE = 300
#: By what PyTorch's message holds: what has happened, and the way out.
_KNOWN = {
    r"unhashable type: non-nested SymInt": (
        "a dynamic size is used as the key of a dict, a set or a cache",
        "compute the value without that key, or make the axis static",
    ),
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


def explained(error: Exception, reasons: dict[tuple[str, int], str]) -> ExportError:
    """`reasons` says, by file and line, why a branch or a loop was not kept."""
    if isinstance(error, tracing.FixedAxis):
        name = ".".join(re.findall(r"\['?(\w+)'?\]", error.source)) or error.source
        what = (
            f"axis {error.axis} of `{name}` is to be dynamic, but this needs it to be {error.size}"
        )
        if reason := reasons.get(error.place or ("", 0)):
            what += f". The branch or loop cannot be kept, because {reason}"
        way_out = "leave that axis out of dynamic_shapes, or write the line to take any size"
        return _error(error.place, what, way_out)
    said = " ".join(str(error).strip().split("\n\n")[0].split())[:_LONGEST_QUOTE]
    said = f"{type(error).__name__}: {said}"
    what, way_out = next((v for k, v in _KNOWN.items() if re.search(k, said)), _OTHERWISE)
    if "dynamic_shapes" in what:
        what += f" ({said})"
    return _error(_users_line(error), what or f"it raises {said.rstrip('.')}", way_out)


def located(error: ExportError) -> ExportError:
    """An adapter's refusal, with the line of the model that has led to it."""
    if (place := _users_line(error)) is not None:
        error.args = (f"{error}\n  {_at(place)}",)
    return error


def _users_line(error: Exception) -> tuple[str, int] | None:
    places = [(x.filename, x.lineno or 0) for x in traceback.extract_tb(error.__traceback__)]
    own = [place for place in places if frames.is_model_code(place[0], outside_torch=True)]
    return own[-1] if own else None


def _at(place: tuple[str, int]) -> str:
    return f"At {origin.place(*place)}: {linecache.getline(*place).strip()}"


def _error(place: tuple[str, int] | None, what: str, way_out: str) -> ExportError:
    lines = [f"The model cannot be captured: {what}."]
    if place is not None:
        lines.append(_at(place))
    return ExportError("\n  ".join([*lines, f"What to do: {way_out}."]))
