"""Dicts that are written to under keys that are known only when the graph runs."""

from __future__ import annotations

import collections
import contextlib
import gc
from collections.abc import Hashable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NoReturn

from onnxscript_ops.capture.control_flow import lists
from onnxscript_ops.capture.control_flow.branches import branch
from onnxscript_ops.capture.control_flow.conversion import Conversion, current
from onnxscript_ops.capture.control_flow.forms import form_of
from onnxscript_ops.capture.control_flow.identity import Flag
from onnxscript_ops.capture.control_flow.packing import PackedList, require
from onnxscript_ops.capture.effects import contents
from onnxscript_ops.capture.effects.contents import UNDEFINED
from onnxscript_ops.capture.tracer.recording import Restart, Unconvertible
from onnxscript_ops.torch_compat import SYMBOLS

if TYPE_CHECKING:
    from onnxscript_ops.capture.control_flow.sites import Site

DICTS = (dict, collections.OrderedDict)


def holds_symbols(key: object) -> bool:
    return any(map(holds_symbols, key)) if issubclass(type(key), tuple) else type(key) in SYMBOLS  # type: ignore[call-overload]


def _are_one(a: Any, b: Any) -> bool:
    if issubclass(type(a), tuple) and issubclass(type(b), tuple):
        return len(a) == len(b) and all(map(_are_one, a, b))
    return a is b or (not holds_symbols((a, b)) and type(a) is type(b) and (a == b) is True)


class _Latest:
    """Caches the entry that was written last.

    It is valid while `sizes` is that of the dict's keys.
    """

    sizes: object = None
    key: object = None
    value: object = None


class DynamicDict(lists.Keyed):
    """A dict with dynamic keys, held as two lists of dynamic length."""

    #: Tells `Snapshot` to save and restore this object's attributes.
    is_state = True

    def __init__(self, site: Site, name: Hashable, entries: Mapping[Any, Any]) -> None:
        self.site, self.kind, self._latest = site, type(entries), _Latest()
        self._keys = PackedList(site, entries.keys(), (name, "keys"))
        self._values = PackedList(site, entries.values(), (name, "values"))
        self._keys.kind, self._values.kind = type({}.keys()), type({}.values())
        current().used.append(site)

    def _is_latest(self, key: object) -> bool:
        return self._latest.sizes is self._keys.sizes and _are_one(self._latest.key, key)

    def has(self, key: object) -> Flag:
        return self._is_latest(key) or self._keys.has(key)

    def _position(self, key: object) -> Any:
        position = self._keys.position_of(key)
        require(self.site, position < self._keys.length, KeyError)
        return position

    def __contains__(self, key: object) -> bool:
        return bool(self.has(key))

    def __getitem__(self, key: object) -> Any:
        return self._latest.value if self._is_latest(key) else self._values[self._position(key)]

    def __setitem__(self, key: object, value: object) -> None:
        position = self._keys.position_of(key)
        self._keys.put(position, key)
        self._values.put(position, value)
        vars(self._latest).update(sizes=self._keys.sizes, key=key, value=value)

    def __delitem__(self, key: object) -> None:
        position = self._position(key)
        del self._keys[position], self._values[position]

    def get(self, key: object, default: object = None) -> Any:
        return branch(self.site, self.has(key), lambda: self[key], lambda: default)

    def setdefault(self, key: object, default: object = None) -> Any:
        branch(self.site, self.has(key), lambda: None, lambda: self.__setitem__(key, default))
        return self[key]

    def pop(self, key: object, default: object = UNDEFINED) -> Any:
        def popped() -> Any:
            value = self[key]
            del self[key]
            return value

        if default is UNDEFINED:
            return popped()
        return branch(self.site, self.has(key), popped, lambda: default)

    def clear(self) -> None:
        self._keys.clear()
        self._values.clear()

    def keys(self) -> Any:
        return self._keys

    def values(self) -> Any:
        return self._values

    def items(self) -> Any:
        keys, values = self._keys, self._values
        pairs = lists.Indexed(lambda i: keys.length, lambda i: (keys[i], values[i]))
        return lists.DynamicRange(self.site, pairs, type({}.items()))

    def __len__(self) -> int:
        return len(self._keys)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.keys())

    def _refuse(self, *unused: object, **named: object) -> NoReturn:
        raise Unconvertible(
            self.site, "a dict that it fills is used in a way that we do not follow"
        )

    __eq__ = __ne__ = __or__ = __ror__ = __ior__ = __reversed__ = __reduce_ex__ = _refuse  # type: ignore[assignment]
    copy = update = popitem = move_to_end = _refuse  # type: ignore[assignment]


def made(site: Site, entries: dict[Any, Any]) -> dict[Any, Any]:
    """A dict that a rewritten function has just made, as a DynamicDict if the plan asks for one."""
    conversion = current()
    if (writer := conversion.keyed.get(site)) and writer not in conversion.abandoned:
        return DynamicDict(writer, site, entries)
    conversion.made_dicts[id(entries)] = site, entries
    return entries


form_of(dict)(lambda site: made(site, {}))
form_of(collections.OrderedDict)(lambda site: made(site, collections.OrderedDict()))


def make_dynamic(site: Site, entries: dict[Any, Any]) -> NoReturn:
    """Trace again, with a DynamicDict in this dict's place before anything refers to it."""
    conversion, snapshot = current(), current().snapshots[0]
    if (origin := conversion.made_dicts.get(id(entries))) and origin[0] not in conversion.keyed:
        conversion.keyed[origin[0]] = site
        raise Restart
    saved = snapshot.saved.values()
    places = [(owner, key) for owner, held in saved for key, x in held.items() if x is entries]
    others = (x for key, x in snapshot.seen.items() if key not in snapshot.saved)
    is_held_otherwise = any(x is entries for x in gc.get_referents(*others))
    if places and not is_held_otherwise and site not in conversion.kept_dicts:
        conversion.kept_dicts[site] = places
        raise Restart
    raise Unconvertible(site, "a dynamic number is the key of a dict that we cannot follow")


@contextlib.contextmanager
def exchanged(conversion: Conversion) -> Iterator[None]:
    """Exchange the model's own dicts that the plan names for DynamicDicts, during one call."""
    with contextlib.ExitStack() as stack:
        for site, places in conversion.kept_dicts.items():
            entries = (contents.read(places[0][0]) or {}).get(places[0][1])
            if type(entries) in DICTS and site not in conversion.abandoned:
                dynamic = DynamicDict(site, site, entries)  # type: ignore[arg-type]
                for owner, key in places:
                    contents.write(owner, key, dynamic)
                    stack.callback(contents.write, owner, key, entries)
        yield
