"""Text that holds a symbol's value. It may go into a message, but nothing may read it."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from onnxscript_ops.capture.control_flow.conversion import Unspelled, current, is_converting
from onnxscript_ops.capture.control_flow.forms import form_of
from onnxscript_ops.capture.effects import calls, contents
from onnxscript_ops.capture.tracer.recording import Restart, Unconvertible
from onnxscript_ops.torch_compat import frames

if TYPE_CHECKING:
    from types import FrameType

    from onnxscript_ops.capture.control_flow.sites import Site

_CONVERSIONS: dict[int, Callable[[object], object]] = {
    ord("s"): str,
    ord("r"): repr,
    ord("a"): ascii,
}
_ACTING_FOR_THE_MODEL = {
    os.path.join(os.path.dirname(__file__), f"{name}.py")
    for name in (
        "arithmetic",
        "choices",
        "ordering",
        "functions",
        "sequences",
        "tables",
        "sites",
        "text",
    )
}
_KEEPING = ("append", "dict", "format", "isinstance", "join", "repr", "setattr", "str")
_REFORMATTING = """__mul__ __rmul__ capitalize center expandtabs ljust lower lstrip removeprefix
    removesuffix replace rjust rstrip strip title upper zfill""".split()
_READ = "a result may depend on text that holds a dynamic number"
_READERS = """__contains__ __eq__ __ge__ __getitem__ __gt__ __hash__ __iter__ __le__ __len__ __lt__
    __mul__ __ne__ __rmul__""".split()


def acts_for_the_model(caller: FrameType) -> bool:
    is_ours = caller.f_code.co_filename in _ACTING_FOR_THE_MODEL
    return is_converting() and (is_ours or frames.model_behind(caller) is not None)


class Text(str):
    site: Site

    def __new__(cls, site: Site, shown: str = "<a dynamic number>") -> Text:
        text = super().__new__(cls, shown)
        text.site = site
        return text

    def __add__(self, other: str) -> Text:
        return Text(self.site, str.__add__(self, other))

    def __radd__(self, other: str) -> Text:
        return Text(self.site, str.__add__(other, self))

    def __bool__(self) -> bool:
        return True

    def __format__(self, spec: str) -> str:
        return self._copied(sys._getframe(1))

    def __repr__(self) -> str:
        return self._copied(sys._getframe(1))

    def __str__(self) -> str:
        return self._copied(sys._getframe(1))

    def __int__(self) -> int:
        raise Unconvertible(self.site, _READ)

    __float__ = __int__

    def check_is_passed_on(self, function: object) -> None:
        """Give up unless the callee is one that we watch, or one that only shows or stores the
        text.

        A function in C could read it unseen.
        """
        function = getattr(function, "func", function) if type(function) is partial else function
        owner = contents.owner_of_module(getattr(function, "__module__", None) or "builtins")
        is_error = isinstance(function, type) and issubclass(function, BaseException)
        is_known = is_error or calls.is_message(function) or calls.writes_a_file(function)
        name, holder = getattr(function, "__name__", ""), getattr(function, "__self__", None)
        is_kept = name in _KEEPING and (type(holder) is not str or name in METHODS)
        if owner is frames.Owner.PYTHON and not (is_known or is_kept):
            raise Unconvertible(self.site, _READ)

    def _copied(self, caller: FrameType) -> str:
        """The text, for formatting into other text.

        Only a rewritten function may do that, since it keeps the result a Text.
        """
        if not acts_for_the_model(caller):
            return str.__str__(self)
        if current().is_formatting:
            raise Unspelled
        if current().want_frame(frames.deciding_frame(outside_torch=True)):
            raise Restart
        raise Unconvertible(self.site, _READ)


def _reading(method: Callable[..., object]) -> Callable[..., object]:
    def read(self: Text, *args: object, **kwargs: object) -> object:
        if not acts_for_the_model(sys._getframe(1)):
            return method(self, *args, **kwargs)
        if method.__name__ not in _REFORMATTING:
            raise Unconvertible(self.site, _READ)
        return Text(self.site, str(method(self, *args, **kwargs)))

    return read


for _name in (*_READERS, *(name for name in vars(str) if not name.startswith(("_", "maketrans")))):
    setattr(Text, _name, _reading(getattr(str, _name)))


class Template:
    """Wraps the string on the left of `%`, so that formatting a symbol gives a Text."""

    def __init__(self, site: Site, text: str) -> None:
        self._site, self._text = site, text

    def __mod__(self, values: object) -> str:
        return spelled(self._site, str.__mod__, self._text, values)


def spelled(site: Site, spell: Callable[..., Any], *args: object, **kwargs: object) -> Any:
    """What `spell` gives, or a Text if that needs a symbol's value."""
    if not is_converting() or site in (conversion := current()).abandoned:
        return spell(*args, **kwargs)
    outside, conversion.is_formatting = conversion.is_formatting, True
    try:
        return spell(*args, **kwargs)
    except Unspelled:
        return Text(site)
    finally:
        conversion.is_formatting = outside


def field(value: object, conversion: int, spec: str) -> str:
    """One field of an f-string."""
    return format(_CONVERSIONS[conversion](value) if conversion >= 0 else value, spec)


def joined(site: Site, separator: str, parts: Any) -> str:
    parts = list(parts)
    texts = [part for part in (separator, *parts) if isinstance(part, Text)]
    whole = str.join(separator, parts)
    return Text(texts[0].site, whole) if texts else whole


def _spelling(function: Callable[..., str]) -> Callable[..., str]:
    return lambda site, *args, **kwargs: spelled(site, function, *args, **kwargs)


for _function in (str, repr, format):
    form_of(_function)(_spelling(_function))
METHODS = {"format": _spelling(str.format), "join": joined}
