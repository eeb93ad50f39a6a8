"""The Python objects that some code can reach, so that its writes can be found and undone."""

from __future__ import annotations

import collections
import dis
import functools
import gc
import operator
import sys
import threading
import types
import weakref
from collections.abc import Hashable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from onnxscript_ops.capture.effects import contents, events
from onnxscript_ops.capture.effects.contents import UNDEFINED, Contents, Kind
from onnxscript_ops.torch_compat import SYMBOLS, frames
from onnxscript_ops.torch_compat.frames import Owner
from onnxscript_ops.torch_compat.private import FakeTensor

#: The name of each function that `control_flow` makes of a block of the user's starts with this.
GENERATED = "_onnxscript_"
CACHED_FUNCTION = type(functools.cache(len))
_TRACED = (FakeTensor, *SYMBOLS)
_ATOMS = frozenset((type(None), bool, int, float, str, torch.dtype))
#: No call of a module runs these.
_IDLE_HOOKS = ("_backward_", "_state_dict_", "_load_state_dict_")
_METHODS = (types.MethodType, types.BuiltinMethodType, types.MethodWrapperType)


class Place(NamedTuple):
    """A variable, an item or an attribute; or, with the key `...`, all of a container."""

    owner: int
    key: Any


class Snapshot:
    """Saves the objects that some roots reach, and the globals of each function that is then
    called.

    An object is immutable, or is saved here, or is an iterator, which `readable_iterator` reports,
    or is written in C, and then `effects.calls` decides whether its methods may be called.
    """

    def __init__(self, roots: Iterable[object]) -> None:
        #: Each object, with what it held, by its id.
        self.saved: dict[int, tuple[Any, Contents]] = {}
        self.seen: dict[int, Any] = {}
        self.references: collections.Counter[int] = collections.Counter()
        self.iterators: list[object] = []
        self.partials: list[functools.partial[object]] = []
        #: The code that has been called, by id, and the names in it.
        self.called: dict[int, types.CodeType] = {}
        self.names = {"forward", "__call__"}
        #: For each object, the place at which it was first found.
        self.holders: dict[int, Place] = {}
        self._attribute_dicts: set[int] = set()
        self._of_libraries: set[int] = set()
        #: The globals that were first seen when a function was called, perhaps already patched.
        self._late: set[int] = set()
        self._namespaces: list[Any] = []
        self._caches: list[tuple[dict[Hashable, object], dict[int, Hashable]]] = []
        with events.paused():
            self._walk([(x, None) for x in roots], in_library=False)

    @classmethod
    def parts_of(cls, value: object) -> list[object]:
        """The value, and all that can be reached from it."""
        found = cls([value])
        held = [part for _, parts in found.saved.values() for part in parts.values()]
        tuples = (x for x in found.seen.values() if issubclass(type(x), tuple))
        return [
            value,
            *found.seen.values(),
            *held,
            *(x for each in tuples for x in tuple.__iter__(each)),
        ]

    def add_call(self, code: types.CodeType, scope: dict[str, Any]) -> None:
        """Save the globals that a function can name, before it runs."""
        if id(code) in self.called:
            return
        names = {*code.co_names, code.co_name}
        if names & {"getattr", "globals", "vars"}:
            names.update(x for x in code.co_consts if type(x) is str)
        self.called[id(code)], new = code, names - self.names
        self.names |= new
        for namespace in list(self._namespaces):
            self._walk(self._named_in(namespace, new), id(namespace) in self._of_libraries)
        in_library = frames.owner_of(code.co_filename) is Owner.LIBRARY
        if id(scope) not in self.saved:
            self.saved[id(scope)] = scope, {**scope}  # type: ignore[dict-item]
            self._of_libraries.update([id(scope)] * in_library)
            self._late.add(id(scope))
        held = self.saved[id(scope)][1]
        named = (name for name in names if name in held)
        self._walk([(held[name], Place(id(scope), name)) for name in named], in_library)

    def _walk(self, start: list[tuple[Any, Place | None]], in_library: bool) -> None:
        """Save all that the objects reach, breadth first, so that each has its shortest path."""
        pending = collections.deque(start)
        while pending:
            x, holder = pending.popleft()
            if type(x) in _ATOMS:
                continue
            self.references[key := id(x)] += 1
            kind = contents.kind_of(x)
            if key in self.seen or kind in (Kind.IMMUTABLE, Kind.OUTSIDE):
                continue
            self.seen[key] = x
            if holder is not None:
                self.holders[key] = holder
            if kind is Kind.NAMESPACE:
                self._add_namespace(x)
                continue
            if in_library:
                self._of_libraries.add(key)
            if (held := contents.read(x)) is not None:
                self.saved.setdefault(key, (x, held))
                pending += [(part, Place(key, name)) for name, part in held.items()]
            if kind is Kind.ITERATOR:
                self.iterators.append(x)
            elif kind is not Kind.TENSOR and type(x) not in (dict, list):
                pending += [(part, Place(key, None)) for part in self._other_parts(x)]

    def _other_parts(self, x: Any) -> list[object]:
        kind = type(x)
        if issubclass(kind, _METHODS):
            return [x.__self__, getattr(x, "__func__", None)]
        parts: list[object] = [kind]
        if (attributes := contents.attributes_of(x)) is not None:
            self._attribute_dicts.add(id(attributes))
            parts.append(attributes)
        if kind is types.FunctionType:
            parts += *(x.__closure__ or ()), x.__defaults__, x.__kwdefaults__
        elif issubclass(kind, tuple):
            parts += tuple.__iter__(x)
        elif kind is np.random.Generator:
            parts.append(x.bit_generator)
        elif kind is CACHED_FUNCTION:
            held = gc.get_referents(x)
            table = [d for d in held if type(d) is dict and d is not attributes][-1]
            self._caches.append((table, {id(key): key for key in table}))
            parts += (part for part in held if part is not table)
        elif issubclass(kind, weakref.ref):
            parts.append(weakref.ref.__call__(x))
        elif kind in (staticmethod, classmethod):
            parts.append(x.__func__)
        elif kind is functools.partial:
            self.partials.append(x)
            parts += x.func, x.args, x.keywords
        elif issubclass(kind, torch.nn.Module) and attributes is not None:
            idle = (held for name, held in attributes.items() if name.startswith(_IDLE_HOOKS))
            hooks = *x._forward_pre_hooks.values(), *x._forward_hooks.values()
            ours = (f for f in hooks if _owner_of(f) is Owner.TRACER)
            self.seen.update((id(held), held) for held in (*idle, *ours))
            self._attribute_dicts.update(map(id, (x._modules, x._parameters, x._buffers)))
        return parts

    def _add_namespace(self, x: Any) -> None:
        owner = _owner_of(x)
        if isinstance(x, type) and owner not in (Owner.USER, Owner.LIBRARY):
            return
        scope = x if isinstance(x, type) else vars(x)  # a module's dict is its functions' globals
        self.saved.setdefault(id(scope), (scope, dict(vars(x))))
        self._namespaces.append(x)
        if owner is not Owner.USER:
            self._of_libraries.update((id(x), id(scope)))
        bases = [(base, None) for base in vars(type)["__bases__"].__get__(x)] if scope is x else []
        self._walk([*self._named_in(x, self.names), *bases], owner is not Owner.USER)

    def _named_in(self, namespace: Any, names: set[str]) -> list[tuple[Any, Place | None]]:
        owner = id(namespace if isinstance(namespace, type) else vars(namespace))
        scope = self.saved[owner][1]
        found = [(scope[name], Place(owner, name)) for name in names & scope.keys()]
        if _owner_of(namespace) in (Owner.USER, Owner.LIBRARY):
            return found  # type: ignore[return-value]
        # Of Python's and PyTorch's own state, a model reaches only the random number generators.
        functions = (types.FunctionType, *_METHODS)
        bound = ((getattr(x, "__self__", x) if type(x) in functions else x, at) for x, at in found)
        leading = (list, types.ModuleType, *contents.PYTHON_GENERATORS)
        return [pair for pair in bound if issubclass(type(pair[0]), leading)]

    def before(self, place: Place) -> Any:
        owner, held = self.saved[place.owner]
        return _whole(owner, held) if place.key is ... else held.get(place.key, UNDEFINED)

    def changes(self) -> dict[Place, Any]:
        """What each place that was written to holds now."""
        changed: dict[Place, Any] = {}
        with events.paused():
            for key, (owner, was) in list(self.saved.items()):
                now = owner if type(owner) is dict else contents.read(owner) or {}
                if len(now) != len(was) or not _are_same(now, was):
                    changed |= self._differences(key, owner, was, dict(now))
            if changed and (shared := _held_by_other_threads()):
                return {p: x for p, x in changed.items() if p.owner not in shared or self._ours(p)}
        return changed

    def _differences(
        self, key: int, owner: object, was: Contents, now: Contents
    ) -> dict[Place, Any]:
        kind = contents.kind_of(owner)
        is_resized = kind is Kind.ITEMS and (len(now) != len(was) or not isinstance(owner, list))
        is_ordered = kind is Kind.DICT and "__builtins__" not in was
        # Items can be put back one by one only if that leaves the keys in their order.
        if is_resized and len(now) == len(was) and all(map(_is_same, now.values(), was.values())):
            return {}
        if is_resized or (
            is_ordered and not all(map(_is_same, [*now, *[UNDEFINED] * len(was)], was))
        ):
            return {Place(key, ...): _whole(owner, now)}
        return {
            Place(key, name): value
            for name in {**was, **now}
            if not _is_same(value := now.get(name, UNDEFINED), old := was.get(name, UNDEFINED))
            and not (_is_bookkeeping(name, old) and not self.is_table(key))
            and not _is_private_to_torch(was, name)
            and not (key in self._of_libraries and _is_filled_lazily(old, value))
            and not (key in self._late and callable(old) and not self._is_assigned(name))
        }

    def _is_assigned(self, name: Hashable) -> bool:
        return any(name in _written_names(code) for code in self.called.values())

    def _ours(self, place: Place) -> bool:
        """Whether this thread can have written to a place that another thread holds too."""
        owner, was = self.saved[place.owner]
        now = contents.read(owner) or {}
        if holds_traced(list(now.values()) if place.key is ... else now.get(place.key)):
            return True
        return self._is_assigned(self.name_of(place))

    def write(self, values: dict[Place, Any]) -> None:
        for place, value in values.items():
            contents.write(self.saved[place.owner][0], place.key, value)

    def undo(self, *, keeps_caches: bool = False) -> dict[Place, Any]:
        """Undo the changes, and return them.

        With `keeps_caches`, the libraries' own state stays.
        """
        changes = self.changes()
        undone = [p for p in changes if not (keeps_caches and self.is_of_a_library(p))]
        self.write({place: self.before(place) for place in undone})
        for table, keys in () if keeps_caches else self._caches:
            for key in [key for key in table if id(key) not in keys]:
                del table[key]  # `functools` allows for an entry that vanishes
        return changes

    def rewind(self, kind: type) -> None:
        """Undo the changes to the objects of one class."""
        for x, held in self.saved.values():
            for key, value in held.items() if type(x) is kind else ():
                contents.write(x, key, value)

    def is_table(self, key: int) -> bool:
        """Whether the object of this id is a dict of data, and not one of attributes or globals."""
        owner, held = self.saved.get(key, (None, {}))
        is_names = key in self._attribute_dicts or "__builtins__" in held
        return issubclass(type(owner), dict) and not is_names

    def is_of_a_library(self, place: Place) -> bool:
        is_generator = isinstance(self.saved[place.owner][0], contents.PYTHON_GENERATORS)
        return place.owner in self._of_libraries and not is_generator

    def readable_iterator(self, kind: type = object) -> Place | None:
        """The place of an iterator that was there before, and that the called code can name."""
        for x in (x for x in self.iterators if isinstance(x, kind)):
            keys = (p.key for p in self._way_to(id(x)) if p.owner in self._attribute_dicts)
            if id(x) not in self._of_libraries and next(keys, None) in {None, *self.names}:
                return self.holders.get(id(x), Place(id(x), None))
        return None

    def is_only_in(self, x: object, places: set[Place]) -> bool:
        """Whether every way to the object leads through one of the places."""
        key = id(x)
        while self.references[key] == 1 and (place := self.holders.get(key)) is not None:
            if place in places:
                return True
            key = place.owner
        return False

    def _way_to(self, key: int) -> Iterator[Place]:
        while (place := self.holders.get(key)) is not None:
            yield place
            key = place.owner

    def described(self, place: Place) -> tuple[str, tuple[str, int] | None]:
        """A place's path, and a source line that names it."""
        return self.path_of(place), self.line_naming(self.name_of(place))

    def path_of(self, place: Place) -> str:
        """A place as a user would spell it, such as `encoder.cache.0`."""
        keys = [self._key_of(p) for p in (place, *self._way_to(place.owner))]
        hidden = ("_modules", "_buffers", "_parameters", "forward")
        return ".".join(str(k) for k in reversed(keys) if k not in (None, ..., *hidden))

    def name_of(self, place: Place) -> str:
        """The nearest variable or attribute that leads to a place."""
        for step in (place, *self._way_to(place.owner)):
            if isinstance(key := self._key_of(step), str) and not self.is_table(step.owner):
                return key
        return ""

    def _key_of(self, place: Place) -> Any:
        """A place's key. For a closure's cell, that is the variable's name."""
        cell, holder = self.seen.get(place.owner), self.holders.get(place.owner)
        if isinstance(cell, types.CellType) and holder is not None:
            if isinstance(function := self.seen.get(holder.owner), types.FunctionType):
                pairs = zip(function.__code__.co_freevars, function.__closure__ or ())
                return next((name for name, each in pairs if each is cell), None)
        return place.key

    def line_naming(self, *names: str) -> tuple[str, int] | None:
        """A line of the code that has been called on which one of the names stands."""
        for code in self.called.values():
            steps = [x for x in dis.get_instructions(code) if isinstance(x.argval, str)]
            for step in sorted(steps, key=lambda step: not step.opname.startswith("STORE")):
                if step.argval in names and step.positions and step.positions.lineno:
                    return code.co_filename, step.positions.lineno
        return None


def is_generated(code: types.CodeType) -> bool:
    return code.co_name.startswith(GENERATED)


def holds_traced(value: object) -> bool:
    """Whether a fake tensor or a symbol can be reached from the value."""
    return any(issubclass(type(x), _TRACED) for x in Snapshot.parts_of(value))


def _owner_of(x: object) -> Owner:
    is_module = issubclass(type(x), types.ModuleType)
    name = vars(x).get("__name__") if is_module else getattr(x, "__module__", None)
    return contents.owner_of_module(str(name))


def _is_bookkeeping(name: object, old: object) -> bool:
    """Whether the name is one that the interpreter, or PyTorch's compiler, adds to a namespace."""
    return old is UNDEFINED and isinstance(name, str) and name.startswith("__")


def _is_private_to_torch(held: Contents, name: object) -> bool:
    """Whether the name is a private global of PyTorch's, which is no state of a model."""
    is_private = isinstance(name, str) and name.startswith("_") and "__builtins__" in held
    return is_private and contents.owner_of_module(str(held.get("__name__"))) is Owner.TORCH


def _is_filled_lazily(old: object, new: object) -> bool:
    """Whether a write is a library's lazy import or registration, which undoing would break."""
    is_unset = old is UNDEFINED or old is None
    return is_unset and (issubclass(type(new), (type, types.ModuleType)) or not holds_traced(new))


def _is_same(a: object, b: object) -> bool:
    return a is b or (type(a) is type(b) and type(a) in (int, str, bytes) and a == b)


def _are_same(a: Contents, b: Contents) -> bool:
    return all(map(operator.is_, a.values(), b.values())) and all(map(operator.is_, a, b))


def _whole(owner: object, held: Contents) -> object:
    if isinstance(owner, dict):
        return held
    return held[...] if ... in held else list(held.values())


@functools.lru_cache(1024)
def _written_names(code: types.CodeType) -> set[str]:
    """The names on the code's lines that may write: by assignment, or by a mutating method."""
    lines: dict[int | None, list[dis.Instruction]] = collections.defaultdict(list)
    for step in dis.get_instructions(code):
        lines[step.positions and step.positions.lineno].append(step)  # type: ignore[index]

    def may_write(step: dis.Instruction) -> bool:
        is_store = step.opname.startswith(("STORE_", "DELETE_")) and "FAST" not in step.opname
        return is_store or (isinstance(step.argval, str) and step.argval in _MUTATORS)

    writing = (steps for steps in lines.values() if any(map(may_write, steps)))
    return {x.argval for steps in writing for x in steps if isinstance(x.argval, str)}


_MUTATORS = frozenset(
    """add append appendleft clear discard extend insert pop popitem popleft remove reverse
    setattr setdefault sort update""".split()
)


def _held_by_other_threads() -> set[int]:
    """The objects that the user's code in other threads has in its variables."""
    others = Snapshot([])
    for ident, frame in sys._current_frames().items():
        step: types.FrameType | None = frame
        while step is not None and ident != threading.get_ident():
            if frames.owner_of(step.f_code.co_filename) is Owner.USER:
                others._walk([(x, None) for x in step.f_locals.values()], in_library=False)
                others.add_call(step.f_code, step.f_globals)
            step = step.f_back
    return set(others.saved)
