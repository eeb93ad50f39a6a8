"""The Python state that some code can reach, so that its writes can be found and undone."""

from __future__ import annotations

import collections
import contextlib
import functools
import inspect
import sys
import sysconfig
import types
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from onnxscript_ops import torch_adapter


class _Undefined:
    def __repr__(self) -> str:
        return "UNDEFINED"


#: In the place of a variable, an attribute or an item that is not there.
UNDEFINED: Any = _Undefined()
_ATOMS = frozenset((type(None), bool, int, float, complex, str, bytes, range, torch.dtype))
_LIBRARIES = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
_ENTRY_POINTS = ("forward", "__call__")
_PACKAGE = "onnxscript_ops"
#: No call of a module runs these.
_IDLE_HOOKS = ("_backward_", "_state_dict_", "_load_state_dict_")
_LARGEST_WATCHED_ARRAY = 1 << 16


class Place(NamedTuple):
    """A variable, an item or an attribute; or, with the key `...`, all of a container."""

    owner: int
    key: Any


class Heap:
    """A snapshot. The globals of installed libraries are not in it."""

    def __init__(self, roots: Iterable[Any], outer_roots: Iterable[Any] = ()) -> None:
        #: By id: an object, and what it held.
        self.saved: dict[int, tuple[Any, dict[Any, Any]]] = {}
        #: The ids of all that was reached, and of what `roots` hold other than through code.
        self.seen: dict[int, Any] = {}
        self.owned: set[int] = set()
        self.references: collections.Counter[int] = collections.Counter()
        #: Reading from one of these cannot be undone.
        self.iterators: list[Iterator[Any]] = []
        self._names: set[str] = set(_ENTRY_POINTS)
        code = self._walk(list(roots), follow_code=False)
        self.owned = set(self.seen)
        self._walk([*code, *outer_roots], follow_code=True)

    def _walk(self, pending: list[Any], follow_code: bool) -> list[Any]:
        code = []
        while pending:
            if type(x := pending.pop()) in _ATOMS:
                continue
            self.references[id(x)] += 1
            if id(x) in self.seen:
                continue
            if isinstance(x, _CODE) and not follow_code:
                code.append(x)
                continue
            self.seen[id(x)] = x
            if (contents := _contents(x)) is not None:
                self.saved[id(x)] = x, contents
            pending += self._parts(x, contents)
        return code

    def _parts(self, x: Any, contents: dict[Any, Any] | None) -> Iterable[Any]:
        if isinstance(x, (torch.Tensor, np.ndarray, *torch_adapter.SYMBOLS)):
            return ()
        if isinstance(x, _CODE):
            return self._reached_by(x)
        if isinstance(x, Iterator):
            self.iterators.append(x)
        parts = list((contents or {}).values())
        if isinstance(x, tuple):
            parts += x
        if isinstance(x, torch.nn.Module):
            idle = (held for name, held in vars(x).items() if name.startswith(_IDLE_HOOKS))
            hooks = *x._forward_pre_hooks.values(), *x._forward_hooks.values()
            ours = (f for f in hooks if str(getattr(f, "__module__", "")).startswith(_PACKAGE))
            self.seen.update((id(held), held) for held in (*idle, *ours))
        kind: Any = type(x)
        if _has_own_state(kind):
            parts += [kind, *([vars(x)] if hasattr(x, "__dict__") else [])]
        return parts

    def _reached_by(self, x: Any) -> Iterable[Any]:
        if isinstance(x, functools.partial):
            return x.func, x.args, x.keywords
        if isinstance(x, types.MethodType):
            return x.__self__, x.__func__
        if isinstance(x, types.FunctionType):
            names = names_in(x.__code__)
            self._names |= names
            cells = list(x.__closure__ or ())
            if _is_installed(x.__module__) and not is_generated(x.__code__):
                return cells
            scope = x.__globals__
            self.saved[id(scope)] = scope, dict(scope)
            return *cells, x.__defaults__, *(scope[name] for name in names if name in scope)
        if _is_installed(x.__module__ if isinstance(x, type) else x.__name__):
            return ()
        self.saved[id(x)] = x, dict(vars(x))
        held = [value for name, value in vars(x).items() if name in self._names]
        return *held, *getattr(x, "__bases__", ())

    def before(self, place: Place) -> Any:
        owner, contents = self.saved[place.owner]
        return _whole(owner, contents) if place.key is ... else contents.get(place.key, UNDEFINED)

    def changes(self) -> dict[Place, Any]:
        """What each place that was written to holds now."""
        changed = {}
        for key, (owner, was) in self.saved.items():
            now = _contents(owner) if not isinstance(owner, _CODE) else dict(vars(owner))
            assert now is not None
            if len(now) == len(was) and all(map(_is_same, now.values(), was.values())):
                if not isinstance(owner, dict) or now.keys() == was.keys():
                    continue
            if isinstance(owner, _WHOLES) and (len(now) != len(was) or not isinstance(owner, list)):
                changed[Place(key, ...)] = _whole(owner, now)
                continue
            for name in {**was, **now}:
                if not _is_same(value := now.get(name, UNDEFINED), was.get(name, UNDEFINED)):
                    if name != "__warningregistry__":
                        changed[Place(key, name)] = value
        return changed

    def write(self, values: dict[Place, Any]) -> None:
        for place, value in values.items():
            _write(self.saved[place.owner][0], place.key, value)

    def undo(self) -> dict[Place, Any]:
        """Returns the changes."""
        changes = self.changes()
        self.write({place: self.before(place) for place in changes})
        return changes


_CODE = (types.FunctionType, types.MethodType, functools.partial, types.ModuleType, type)
_WHOLES = (list, set, collections.deque, np.ndarray)
_ARRAY = "bytes"
#: The name of each function that `control_flow` makes of a block of the user's starts with this.
GENERATED = "_onnxscript_"


def is_generated(code: types.CodeType) -> bool:
    return code.co_name.startswith(GENERATED)


@functools.cache
def names_in(code: types.CodeType) -> frozenset[str]:
    inner = (names_in(const) for const in code.co_consts if isinstance(const, types.CodeType))
    return frozenset(code.co_names).union(*inner)


@functools.cache
def _is_installed(module: str | None) -> bool:
    top = (module or "").partition(".")[0]
    if top in sys.stdlib_module_names - {"__main__"} or top in ("torch", _PACKAGE):
        return True
    return str(getattr(sys.modules.get(top), "__file__", "")).startswith(_LIBRARIES)


@functools.cache
def _has_own_state(kind: type) -> bool:
    """A logger, a lock or a file is no part of a model, and nor is the tracer."""
    if issubclass(kind, types.SimpleNamespace | torch.nn.Module):
        return True
    top = kind.__module__.partition(".")[0]
    is_machinery = top == "torch" or (top == _PACKAGE and not hasattr(kind, "is_state"))
    return not is_machinery and (top not in sys.stdlib_module_names or top == "__main__")


@functools.cache
def slots_of(kind: type) -> list[str]:
    members = inspect.getmembers_static(kind, inspect.ismemberdescriptor)
    return [name for name, _ in members if not name.startswith("__")]


def _contents(x: Any) -> dict[Any, Any] | None:
    if isinstance(x, dict):
        return dict(dict.items(x))
    if isinstance(x, types.CellType):
        with contextlib.suppress(ValueError):
            return {None: x.cell_contents}
        return {}
    if isinstance(x, np.ndarray):
        is_watched = x.size <= _LARGEST_WATCHED_ARRAY and x.dtype != object
        return {_ARRAY: x.tobytes()} if is_watched else None
    if isinstance(x, _WHOLES):
        return dict(enumerate(list.__iter__(x) if isinstance(x, list) else x))
    kind: Any = type(x)
    if not isinstance(x, (*_CODE, torch.Tensor)) and _has_own_state(kind) and slots_of(kind):
        return {name: getattr(x, name) for name in slots_of(kind) if hasattr(x, name)}
    return None


def _is_same(a: Any, b: Any) -> bool:
    return a is b or (type(a) is type(b) and type(a) in (int, str, bytes) and a == b)


def _whole(owner: Any, contents: dict[Any, Any]) -> Any:
    return contents[_ARRAY] if isinstance(owner, np.ndarray) else list(contents.values())


def _write(owner: Any, key: Any, value: Any) -> None:
    if isinstance(owner, np.ndarray):
        owner[...] = np.frombuffer(value, owner.dtype).reshape(owner.shape)
    elif key is ...:
        owner.clear()
        (owner.update if isinstance(owner, set) else owner.extend)(value)
    elif isinstance(owner, dict | list):
        kind = collections.OrderedDict if isinstance(owner, collections.OrderedDict) else dict
        if value is UNDEFINED:
            kind.pop(owner, key, None)  # type: ignore[arg-type]
        else:
            (list if isinstance(owner, list) else kind).__setitem__(owner, key, value)  # type: ignore[index]
    else:
        name = "cell_contents" if key is None else key
        if value is UNDEFINED:
            with contextlib.suppress(AttributeError):
                delattr(owner, name)
        else:
            (setattr if isinstance(owner, _CODE) else object.__setattr__)(owner, name, value)
