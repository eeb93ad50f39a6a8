"""What TorchScript's modules and graphs hold, and where Python calls into them."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from typing import Any

import torch

from onnxscript_ops.torch_compat.patches import patch
from onnxscript_ops.torch_compat.redirection import replaced

ScriptMethod = torch._C.ScriptMethod


@patch("TorchScript's interpreter needs the sizes and values of real tensors")
def torchscript_calls(call: Callable[..., Any]) -> Iterator[None]:
    def calling(compiled: Any, /, *args: Any, **kwargs: Any) -> Any:
        return call(compiled, *args, **kwargs)

    with (
        replaced(torch._C.ScriptFunction, "__call__", calling),
        replaced(ScriptMethod, "__call__", calling),
    ):
        yield


def compiled(module: torch.jit.ScriptModule) -> Any:
    """The module as TorchScript holds it."""
    return module._c


def members(compiled: Any) -> list[dict[str, Any]]:
    """A scripted module's parameters, buffers and children."""
    kinds: Any = torch._C.ParameterDict, torch._C.BufferDict, torch._C.ModuleDict
    return [dict(kind(compiled).items()) for kind in kinds]


def method(compiled: Any, name: str) -> Any:
    return compiled._get_method(name) if compiled._has_method(name) else None


def operator_of(node: Any) -> tuple[Any, bool]:
    """The overload that a node calls, or None, and whether it is one of the dispatcher's."""
    if node.schema() == "(no schema)":
        return None, False
    schema = torch._C.parse_schema(node.schema())
    namespace, name = schema.name.split("::")
    packet = getattr(getattr(torch.ops, namespace), name, None)
    op = getattr(packet, schema.overload_name or "default", None)
    return op, op is not None and torch._C._dispatch_has_kernel(op.name())


def fields(tuple_type: Any) -> list[str]:
    """A named tuple's fields, parsed from the text of its type: `NamedTuple(a : int, ...)`."""
    text = tuple_type.str().partition("(")[2]
    while (flat := re.sub(r"\([^()]*\)", "", text)) != text:
        text = flat
    names = re.findall(r"(\w+) : ", text)
    return names if len(names) == len(tuple_type.elements()) else []


def python_function(node: Any) -> Callable[..., Any]:
    """What a PythonOp calls. A method under `torch.jit.ignore` comes in a wrapper that binds it."""
    return getattr(node.pyobj(), "original_fn", node.pyobj())
