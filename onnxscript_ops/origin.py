"""Where in the user's model an FX node comes from."""

from __future__ import annotations

import functools
import os
import re
import sys
from collections.abc import Mapping
from pathlib import Path

import torch

UNKNOWN_SOURCE = "an unknown line"
_FRAME = re.compile(r'File "(.+?)", line (\d+)')
_LIBRARIES = (
    os.path.dirname(torch.__file__) + os.sep,
    os.path.dirname(__file__) + os.sep,
)


def inherited(metadata: Mapping[str, str]) -> dict[str, str]:
    """The part of a node's metadata that passes to the nodes which serve or replace it."""
    return {key: text for key, text in metadata.items() if key != "fx_outputs"}


def operator_name(op: object) -> str:
    return str(op) if hasattr(op, "_schema") else getattr(op, "__name__", str(op))


def describe(node: torch.fx.Node, enclosing: dict[str, str], named: bool = True) -> dict[str, str]:
    """The metadata for a node's ONNX nodes. What it lacks comes from the call around it."""
    modules = [path for path, _ in (node.meta.get("nn_module_stack") or {}).values()]
    return {
        "aten_op": operator_name(node.target),
        "module": modules[-1] if modules else enclosing.get("module", ""),
        "source": source_line(node.meta.get("stack_trace") or "")
        or enclosing.get("source", UNKNOWN_SOURCE),
        "fx_node": "/".join(filter(None, (enclosing.get("fx_node"), node.name if named else ""))),
    }


def frames_in(stack_trace: str) -> list[tuple[str, str]]:
    """The file and the line number of each frame of a node's stack trace, outermost first."""
    return _FRAME.findall(stack_trace)


@functools.lru_cache(4096)
def source_line(stack_trace: str) -> str:
    """`file:line` of the innermost frame that is the user's own, if any is."""
    frames = frames_in(stack_trace)
    frames = [frame for frame in frames if not frame[0].startswith(_LIBRARIES)] or frames
    return place(*frames[-1]) if frames else ""


def place(file: str, line: int | str) -> str:
    return f"{_import_path(file)}:{line}"


def _import_path(file: str) -> str:
    """The path from the folder that Python imports it from, which keeps the home folder private."""
    path = Path(file)
    roots = [Path(entry).absolute() for entry in sys.path if isinstance(entry, str)]
    inside = [
        root for root in roots if path.is_relative_to(root) and root not in Path.home().parents
    ]
    return (
        path.relative_to(max(inside, key=lambda root: len(root.parts))).as_posix()
        if inside
        else path.name
    )
