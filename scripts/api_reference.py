"""Writes docs/api.md from the docstrings of the public names.

Run it as `nox -s docs`, or `python -m scripts.api_reference`.
"""

from __future__ import annotations

import enum
import inspect
import pathlib
import re
import textwrap
from collections.abc import Iterator
from typing import Any

import onnxscript_ops
from onnxscript_ops import authoring
from onnxscript_ops.exporter.program import Program
from onnxscript_ops.registry import declarations

PAGE = pathlib.Path(__file__).resolve().parents[1] / "docs" / "api.md"
HEAD = """\
# API reference

<!-- Generated from docstrings. Run `nox -s docs` to update it. -->
"""
#: The members that are public. A class has others for the package's own use.
MEMBERS = {
    "Untyped": ["typed"],
    "Program": ["__call__", "reset_state", "save", "apply_weights", "optimize"],
}


class _Text(str):
    __repr__ = str.__str__


def signature(name: str, function: Any) -> str:
    def plain(p: inspect.Parameter) -> inspect.Parameter:
        is_enum = isinstance(p.default, enum.Enum) or hasattr(type(p.default), "__members__")
        return p.replace(annotation=p.empty, default=_Text(p.default) if is_enum else p.default)

    parameters = [plain(p) for p in inspect.signature(function).parameters.values()]
    return f"{name}{inspect.Signature([p for p in parameters if p.name != 'self'])}"


def block(text: str) -> str:
    return "```text\n" + textwrap.fill(text, 100, subsequent_indent="    ") + "\n```"


def markdown(docstring: str) -> str:
    """`Args:` and the like become lists."""
    text = re.sub(r"\n {8,}", " ", docstring)
    text = re.sub(r"^ {4}([\w., *]+): ", r"- `\1`: ", text, flags=re.M)
    text = re.sub(r"^Args:\n", "", text, flags=re.M)
    return re.sub(r"^(Returns|Raises):\n", r"\1:\n\n", text, flags=re.M)


def comment(name: str) -> str:
    """What the `#:` beside a constant says."""
    source = inspect.getsource(declarations)
    found = re.search(rf"^{name}: \w+ = (?:\(\n)?.*#: (.*)", source, re.M)
    return found[1] if found else ""


def item(name: str, method: Any) -> str:
    return f"- `{signature(name, method)}`: {' '.join(method.__doc__.split())}"


def entry(name: str, thing: Any) -> Iterator[str]:
    yield f"### `{name}`"
    if inspect.isfunction(thing) or name == "Refusal":
        yield block(signature(name, thing))
    yield markdown(inspect.cleandoc(thing.__doc__))
    if name in MEMBERS:
        yield "\n".join(item(f"{name}.{x}", getattr(thing, x)) for x in MEMBERS[name])


def sections() -> Iterator[str]:
    yield "## `onnxscript_ops`"
    for name in sorted(onnxscript_ops.__all__, key=lambda name: (name[0].isupper(), name)):
        yield from entry(name, getattr(onnxscript_ops, name))
    yield from entry("Program", Program)
    yield "## `onnxscript_ops.authoring`"
    yield str(authoring.__doc__)
    constants = {name: text for name in authoring.__all__ if (text := comment(name))}
    for name in authoring.__all__:
        yield from () if name in constants else entry(name, getattr(authoring, name))
    yield "### Promotion, complex numbers and annotations"
    rows = (f"| `{name}` | {text[0].upper()}{text[1:]} |" for name, text in constants.items())
    yield "\n".join(["| Name | Meaning |", "|---|---|", *rows])


def page() -> str:
    return HEAD + "\n" + "\n\n".join(sections()) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
