"""What each kind of Python object holds, and how that is put back."""

from __future__ import annotations

import array
import collections
import contextlib
import contextvars
import enum
import functools
import inspect
import io
import pickle
import random
import re
import sys
import threading
import types
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from onnxscript_ops.torch_compat import SYMBOLS, frames, on_real_tensors
from onnxscript_ops.torch_compat.frames import Owner
from onnxscript_ops.torch_compat.private import FakeTensor


class _Undefined:
    def __repr__(self) -> str:
        return "UNDEFINED"


#: Stands for a variable, an attribute or an item that does not exist.
UNDEFINED: Any = _Undefined()
Contents = dict[Hashable, object]


class Kind(enum.Enum):
    IMMUTABLE = enum.auto()
    #: A logger, a lock, a file, or a part of the tracer: no state of a model.
    OUTSIDE = enum.auto()
    DICT = enum.auto()
    #: A list, a deque or a set.
    ITEMS = enum.auto()
    CELL = enum.auto()
    CONTEXT_VARIABLE = enum.auto()
    TENSOR = enum.auto()
    #: A module or a class.
    NAMESPACE = enum.auto()
    #: An object that keeps its state in C, and gives it as bytes: an array, or a generator of
    #: random numbers.
    PACKED = enum.auto()
    #: An iterator, or an array that is a file: what is done to it cannot be undone.
    ITERATOR = enum.auto()
    OBJECT = enum.auto()


class _Packing(NamedTuple):
    pack: Callable[[Any], bytes]
    unpack: Callable[[Any, bytes], object]


def _unpack_array(x: np.ndarray, packed: bytes) -> None:
    x[...] = np.frombuffer(packed, x.dtype).reshape(x.shape)


def _unpack_buffer(x: Any, packed: bytes) -> None:
    x[:] = array.array(x.typecode, packed) if isinstance(x, array.array) else packed


@on_real_tensors()
def _pack_generator(x: torch.Generator) -> bytes:
    return x.get_state().numpy().tobytes()


@on_real_tensors()
def _unpack_generator(x: torch.Generator, packed: bytes) -> None:
    x.set_state(torch.frombuffer(bytearray(packed), dtype=torch.uint8))


def _pickling(get: Callable[[Any], object], put: Callable[[Any, Any], object]) -> _Packing:
    return _Packing(lambda x: pickle.dumps(get(x)), lambda x, packed: put(x, pickle.loads(packed)))


PYTHON_GENERATORS = (random.Random, np.random.RandomState, np.random.BitGenerator)
_PACKINGS: dict[type, _Packing] = {
    np.ndarray: _Packing(np.ndarray.tobytes, _unpack_array),
    bytearray: _Packing(bytes, _unpack_buffer),
    array.array: _Packing(bytes, _unpack_buffer),
    torch.Generator: _Packing(_pack_generator, _unpack_generator),
    random.Random: _pickling(random.Random.getstate, random.Random.setstate),
    np.random.RandomState: _pickling(lambda x: x.get_state(False), lambda x, s: x.set_state(s)),
    np.random.BitGenerator: _pickling(lambda x: x.state, lambda x, s: setattr(x, "state", s)),
}
_IMMUTABLE = (
    *(type(None), int, float, complex, str, bytes, range, enum.Enum, np.generic, np.dtype),
    *(torch.dtype, torch.device, types.CodeType, *SYMBOLS),
)
_OUTSIDE_MODULES = frozenset(
    "_thread asyncio concurrent logging multiprocessing os threading typing warnings".split()
)
#: The parts of PyTorch whose objects a model may keep state in.
_MODELS_IN_TORCH = ("torch.ao", "torch.distributions", "torch.nn", "torch.optim")
#: The attributes that the tracer keeps on its tensors.
_OF_FAKES = re.compile(
    "|".join(
        [
            *FakeTensor.__annotations__,
            r"_\w+_memo\w*|_\w+_capsule\w*|_is_param|_is_buffer|persistent|_debug_trace|_fake_\w+|_dynamo_\w+|_backward_\w+|_post_acc\w+",
        ]
    )
)


@functools.cache
def owner_of_module(name: str | None) -> Owner:
    module = sys.modules.get(name or "") or sys.modules.get((name or "").partition(".")[0])
    if isinstance(file := vars(module).get("__file__") if module else None, str):
        return frames.owner_of(file)
    top = (name or "").partition(".")[0]
    is_built_in = top in sys.stdlib_module_names and top != "__main__"
    return Owner.PYTHON if is_built_in else Owner.TORCH if top == "torch" else Owner.USER


def kind_of(x: object) -> Kind:
    if type(x) is np.memmap and not x.flags.writeable:
        return Kind.IMMUTABLE
    return _kind_of_class(type(x))  # type: ignore[arg-type]


@functools.cache
def _kind_of_class(kind: type) -> Kind:
    for bases, found in (
        (_IMMUTABLE, Kind.IMMUTABLE),
        ((type, types.ModuleType), Kind.NAMESPACE),
        (types.CellType, Kind.CELL),
        (contextvars.ContextVar, Kind.CONTEXT_VARIABLE),
        (torch.Tensor, Kind.TENSOR),
        (np.memmap, Kind.ITERATOR),
        ((io.IOBase, types.FrameType, types.TracebackType), Kind.OUTSIDE),
        (tuple(_PACKINGS), Kind.PACKED),
        (dict, Kind.DICT),
        ((list, set, collections.deque), Kind.ITEMS),
        ((tuple, torch.nn.Module, threading.local, threading.Event), Kind.OBJECT),
    ):
        if issubclass(kind, bases):
            return found
    module = str(kind.__module__)
    owner = owner_of_module(module)
    if issubclass(kind, Iterator) and owner in (Owner.PYTHON, Owner.TORCH):
        return Kind.ITERATOR
    if owner is Owner.TRACER:
        return Kind.OBJECT if hasattr(kind, "is_state") else Kind.OUTSIDE
    if owner is Owner.TORCH:
        return Kind.OBJECT if module.startswith(_MODELS_IN_TORCH) else Kind.OUTSIDE
    is_outside = any(str(x.__module__).partition(".")[0] in _OUTSIDE_MODULES for x in kind.mro())
    return Kind.OUTSIDE if is_outside and owner is Owner.PYTHON else Kind.OBJECT


@functools.cache
def slots_of(kind: type) -> list[str]:
    members = inspect.getmembers_static(kind, inspect.ismemberdescriptor)
    return [name for name, _ in members if not name.startswith("__")]


def attributes_of(x: object) -> dict[str, object] | None:
    """The object's `__dict__`, found without running any of its code."""
    if issubclass(type(x), threading.local):
        return threading.local.__getattribute__(x, "__dict__")  # type: ignore[arg-type]
    return object.__getattribute__(x, "__dict__") if type(x).__dictoffset__ else None


def read(x: Any) -> Contents | None:
    """What an object holds directly, by key.

    An ordinary object's attributes are read from its dict.
    """
    if type(x) in (dict, collections.OrderedDict):  # the common case
        return dict(x)
    match kind_of(x):
        case Kind.DICT:
            return dict(_plain_class(x).items(x))
        case Kind.ITEMS:
            return dict(enumerate(_plain_class(x).__iter__(x)))
        case Kind.CELL:
            with contextlib.suppress(ValueError):
                return {None: x.cell_contents}
            return {}
        case Kind.CONTEXT_VARIABLE:
            with contextlib.suppress(LookupError):
                return {"value": x.get()}
            return {}
        case Kind.TENSOR:
            return _of_tensor(x)
        case Kind.NAMESPACE:
            return dict(vars(x))
        case Kind.PACKED if isinstance(x, np.ndarray) and x.dtype.hasobject:
            return dict(enumerate(x.flat))
        case Kind.PACKED if not isinstance(x, np.ndarray) or x.flags.writeable:
            return {...: _packing(x).pack(x)}
        case Kind.OBJECT if slots := slots_of(type(x)):  # type: ignore[arg-type]
            return {name: _slot(x, name) for name in slots}
    return None


def write(x: Any, key: Any, value: Any) -> None:
    """Set one of the object's contents. With the key `...`, replace all of them."""
    kind = kind_of(x)
    if kind is Kind.PACKED:
        _packing(x).unpack(x, value) if key is ... else x.flat.__setitem__(key, value)
    elif kind is Kind.CONTEXT_VARIABLE:
        x.set(None if value is UNDEFINED else value)  # only a token could unset it
    elif key is ...:
        _plain_class(x).clear(x)
        if kind is Kind.DICT:
            for item in value.items():
                _plain_class(x).__setitem__(x, *item)
        else:
            (set.update if isinstance(x, set) else _plain_class(x).extend)(x, value)
    elif kind in (Kind.DICT, Kind.ITEMS):
        if value is not UNDEFINED:
            _plain_class(x).__setitem__(x, key, value)
        elif dict.__contains__(x, key):
            _plain_class(x).__delitem__(x, key)
    elif kind is Kind.TENSOR and key in ("grad", "requires_grad"):
        with torch._C.DisableTorchFunction():
            if x.is_leaf and value is not UNDEFINED:
                setattr(x, key, value)
    else:
        setter: Any = type if isinstance(x, type) else object
        name = "cell_contents" if kind is Kind.CELL else key
        if value is not UNDEFINED:
            setter.__setattr__(x, name, value)
        else:
            with contextlib.suppress(AttributeError):
                setter.__delattr__(x, name)


def _of_tensor(x: torch.Tensor) -> Contents:
    held: Contents = {key: part for key, part in vars(x).items() if not _OF_FAKES.fullmatch(key)}
    if type(x) in (torch.Tensor, torch.nn.Parameter):
        with torch._C.DisableTorchFunction():
            held |= {"requires_grad": x.requires_grad, "grad": x.grad} if x.is_leaf else {}
    return held


def _plain_class(x: object) -> Any:
    """The built-in class whose methods reach the items, whatever a subclass makes of them."""
    plain = (collections.OrderedDict, dict, list, set, collections.deque)
    return next(kind for kind in plain if issubclass(type(x), kind))


def _packing(x: object) -> _Packing:
    return next(packing for kind, packing in _PACKINGS.items() if isinstance(x, kind))


def _slot(x: object, name: str) -> object:
    try:
        return object.__getattribute__(x, name)
    except AttributeError:
        return UNDEFINED
