"""Which calls the code that the example does not reach may make, and which a trace skips.

The model's own functions and its libraries' are watched from inside. That leaves functions that
are written in C, and those of Python and PyTorch themselves.
"""

from __future__ import annotations

import builtins
import functools
import gc
import logging
import os
import pathlib
import pprint
import re
import shutil
import sys
import time
import traceback
import types
import warnings
from typing import Any

import numpy as np
import torch

from onnxscript_ops.capture.effects.contents import owner_of_module
from onnxscript_ops.torch_compat.frames import (
    TORCH_FOLDER,
    Owner,
    is_importing,
    model_behind,
    owner_of,
)

_LEVELS = "critical debug error exception info log warn warning".split()
#: Calls that only show a message. No result can depend on them.
_MESSAGES = [
    *(builtins.print, builtins.breakpoint, pprint.pprint, time.sleep, gc.collect),
    *(warnings.warn, warnings.warn_explicit, warnings.simplefilter, warnings.filterwarnings),
    *(traceback.print_exc, traceback.print_stack, np.set_printoptions, torch.set_printoptions),
    *(torch.autograd.set_detect_anomaly, torch.cuda.empty_cache, torch.cuda.synchronize),
    *(getattr(kind, name) for kind in (logging, logging.Logger) for name in _LEVELS),
    *(getattr(logging.LoggerAdapter, name) for name in _LEVELS),
]
#: Calls that write a file. No result depends on them, unless the model goes on to look at the file.
_FILE_WRITERS = [
    *(torch.save, np.save, np.savez, np.savez_compressed, np.savetxt, shutil.rmtree),
    *(os.remove, os.unlink, os.mkdir, os.makedirs),
    *(getattr(pathlib.Path, name) for name in "mkdir touch unlink write_bytes write_text".split()),
]
_HARMLESS_MODULES = frozenset(
    """_abc _bisect _collections _contextvars _functools _heapq _json _operator _random _sre
    _statistics _string _struct _weakref array builtins cmath collections contextvars datetime
    decimal functools itertools math numpy random re torch types unicodedata weakref""".split()
)
_HARMLESS_FUNCTIONS = {
    "sys": "_getframe exc_info exception exit getrecursionlimit getrefcount getsizeof intern",
    "posix": "fspath getpid",
    "nt": "fspath getpid",
    "time": "monotonic monotonic_ns perf_counter perf_counter_ns process_time time time_ns",
    "_thread": "__enter__ __exit__ get_ident",
    "_warnings": "_filters_mutated",
}
#: The functions that have side effects, though their modules are otherwise harmless.
_ACTING = re.compile(
    r"_*(set_(?!$|state)|set[A-Z]|seterr|use_|enable|disable$|manual_seed|seed$|init_process"
    r"|register_module_\w*hook|register_(full_)?backward|cache_clear|basicConfig|add[A-Z]|save|export$|(open|input|print|breakpoint|tofile|dump|set__|put|put_nowait|set|register_hook)$)"
)
_ACTING_PARTS_OF_TORCH = tuple(
    os.path.join(TORCH_FOLDER, *part.split("/"))
    for part in """cuda/ distributed/ hub.py multiprocessing/ package/ profiler/ serialization.py
        utils/cpp_extension.py utils/data/ utils/tensorboard/""".split()
)
_IN_C = (types.MethodDescriptorType, types.ClassMethodDescriptorType, types.BuiltinFunctionType)
_QUERIES = ("is_", "get_", "current_", "device_count")


def _identity(function: Any) -> object:
    """An object that is the same for a function, its bound methods, and the frames that run it."""
    function = getattr(function, "__func__", function)
    if isinstance(function, type):
        function = function.__init__  # type: ignore[misc]
    function = getattr(function, "__wrapped__", function)  # a decorator's code is shared
    return getattr(function, "__code__", function)


def _identities(functions: list[Any]) -> dict[int, object]:
    return {id(each): each for each in map(_identity, functions)}


_MESSAGE_IDS = _identities(_MESSAGES)
#: The identities of the functions that write files, by id.
FILE_WRITERS = _identities(_FILE_WRITERS)


def _is_callable_of_python(function: object) -> bool:
    """Whether it is a plain function, method or class, whose attributes are safe to read."""
    kinds = (types.FunctionType, types.MethodType, types.BuiltinFunctionType, types.CodeType, type)
    return issubclass(type(function), kinds) or type(function) is type(np.save)


def is_message(function: Any) -> bool:
    """Whether a function, or a function's code, only shows a message."""
    if not _is_callable_of_python(function):
        return False
    owner, name = getattr(function, "__self__", None), getattr(function, "__name__", "")
    if isinstance(owner, logging.Logger):
        return name.removesuffix("_once") in _LEVELS
    if owner is not None and (owner is sys.stdout or owner is sys.stderr):
        return name in ("write", "flush")
    identity = _identity(function)
    return id(identity) in _MESSAGE_IDS or getattr(identity, "co_name", "") == "set_trace"


def writes_a_file(function: object) -> bool:
    return _is_callable_of_python(function) and id(_identity(function)) in FILE_WRITERS


def acting_caller(frame: types.FrameType, event: str, called: object) -> types.FrameType | None:
    """The model's frame, if this profile event is a call from it that has side effects."""
    if event == "call":
        owner, called = owner_of(frame.f_code.co_filename), frame.f_code
        caller = model_behind(frame.f_back) if owner in (Owner.PYTHON, Owner.TORCH) else None
        if owner is Owner.PYTHON and caller is not frame.f_back:
            return None  # what Python's own functions do is seen where they reach C
    elif event != "c_call":
        return None
    else:
        caller = model_behind(frame)
        is_lock = getattr(called, "__name__", "") in ("acquire", "release")
        if is_lock and owner_of(frame.f_code.co_filename) is not Owner.USER:
            return None  # libraries give back the locks that they take
    return caller if caller and acts(called) and not is_importing(frame) else None


def acts(function: Any) -> bool:
    """Whether a call may have side effects outside the trace. An unknown function may."""
    if isinstance(function, functools.partial):
        return acts(function.func)
    if is_message(function) or writes_a_file(function):
        return True
    if isinstance(function, types.CodeType):
        return _acts_in_python(function)
    if isinstance(function, types.BuiltinFunctionType):
        owner = function.__self__
        is_method = owner is not None and not isinstance(owner, types.ModuleType)
        if is_method:
            kind = owner if isinstance(owner, type) else type(owner)
            homes = (x for x in kind.__mro__ if type(vars(x).get(function.__name__)) in _IN_C)
            return _acts_in_c(next(homes, kind).__module__, function.__name__)
        return _acts_in_c(function.__module__ or "builtins", function.__name__)
    kind = function if isinstance(function, type) else type(function)
    runs = (kind.__init__, kind.__new__) if kind is function else (kind.__call__,)  # type: ignore[misc]
    if any(isinstance(x, types.FunctionType) for x in runs) or not callable(function):
        return False  # its frame is seen when it runs
    return owner_of_module(kind.__module__) is not Owner.USER and _acts_in_c(kind.__module__, "")


@functools.cache
def _acts_in_c(module: str, name: str) -> bool:
    top = module.partition(".")[0]
    if top in _HARMLESS_MODULES or owner_of_module(module) is Owner.TRACER:
        return top in ("builtins", "functools", "numpy", "torch") and bool(_ACTING.match(name))
    return name not in _HARMLESS_FUNCTIONS.get(top, "").split()


def _acts_in_python(code: types.CodeType) -> bool:
    if owner_of(code.co_filename) not in (Owner.PYTHON, Owner.TORCH):
        return False
    is_outside = code.co_filename.startswith(_ACTING_PARTS_OF_TORCH)
    is_context = code.co_name in ("save_for_backward", "set_materialize_grads")
    is_context |= code.co_filename.startswith(os.path.join(TORCH_FOLDER, "cuda", "amp"))
    return not is_context and bool(
        _ACTING.match(code.co_name) or (is_outside and not code.co_name.startswith(_QUERIES))
    )
