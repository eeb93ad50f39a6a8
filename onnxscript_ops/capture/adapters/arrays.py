"""NumPy calls on the model's tensors, as PyTorch's operators."""

from __future__ import annotations

import contextlib
import functools
import operator
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from onnxscript_ops.capture.adapters import recapture
from onnxscript_ops.torch_adapter import interception, pytree

_LIBRARIES = ("numpy", "scipy", "torch", "onnx", "onnxscript_ops")


def adapting() -> contextlib.AbstractContextManager[None]:
    def numpy(x: torch.Tensor, **options: Any) -> Array:
        recapture.need(_with_arrays)
        return Array(x.detach())

    return interception.numpy_methods({"numpy": numpy, "__array__": _no_values})


def _no_values(*args: Any, **kwargs: Any) -> Any:
    recapture.need(_with_arrays)
    raise TypeError("this call needs the values of an array, which exist only when the graph runs")


def _call(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call one of PyTorch's versions of NumPy's functions."""
    ndarray = interception.numpy_on_tensors().ndarray

    def given(x: Any) -> Any:
        if isinstance(x, np.dtype) or (isinstance(x, type) and issubclass(x, np.generic)):
            return np.dtype(x).name
        if isinstance(x, np.ndarray | np.generic):
            return ndarray(torch.as_tensor(np.copy(x)))
        return ndarray(x.tensor) if isinstance(x, Array) else x

    args, kwargs = pytree.tree_map(given, (args, kwargs))
    return pytree.tree_map_only(ndarray, lambda x: Array(x.tensor), function(*args, **kwargs))


def _counterpart(function: Any) -> Callable[..., Any]:
    module = getattr(function, "__module__", "numpy")
    path = f"{module}.{function.__name__}".removeprefix("numpy.")
    try:
        return operator.attrgetter(path)(interception.numpy_on_tensors())
    except AttributeError:
        raise TypeError(f"PyTorch has no counterpart of {path}: write it with tensors") from None


def _ufunc(self: Any, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
    if method != "__call__":
        raise TypeError(f"PyTorch has no {ufunc.__name__}.{method}: write it with tensors")
    if "out" in kwargs:
        (kwargs["out"],) = kwargs["out"]
    result = _call(_counterpart(ufunc), *args, **kwargs)
    return _tensors(result) if isinstance(self, torch.Tensor) else result


def _tensors(tree: Any) -> Any:
    return pytree.tree_map_only(Array, lambda x: x.tensor, tree)


def _method(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args: _call(function, *args)


class Array(np.lib.mixins.NDArrayOperatorsMixin):
    """A tensor that is being traced, behind NumPy's interface."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(str(self.tensor.dtype).removeprefix("torch."))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        found = _call(getattr, self, name)
        return functools.partial(_call, found) if callable(found) else found

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return _call(_counterpart(function), *args, **kwargs)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*_tensors(args), **_tensors(kwargs or {}))

    __array__ = _no_values
    __array_ufunc__ = _ufunc
    __getitem__ = _method(operator.getitem)
    __setitem__ = _method(operator.setitem)
    __len__, __bool__, __int__, __float__ = map(_method, (len, bool, int, float))
    __index__ = _method(operator.index)


class _TensorsOfArrays(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if args and isinstance(args[0], Array) and func is torch.tensor:
            return torch.as_tensor(args[0].tensor, **kwargs or {}).clone()
        if any(isinstance(x, Array) for x in pytree.tree_leaves(args)):
            args = _tensors(args)
        return func(*args, **kwargs or {})


@contextlib.contextmanager
def _with_arrays(model: torch.nn.Module) -> Iterator[None]:
    """The conversions that neither library lets an object of ours take over."""
    from_numpy = torch.from_numpy

    def converting(make: Any) -> Callable[..., Any]:
        def convert(*args: Any, **kwargs: Any) -> Any:
            held = pytree.tree_leaves(args[:1])
            if any(isinstance(x, Array) or interception.is_traced(x) for x in held):
                return _call(
                    getattr(interception.numpy_on_tensors(), make.__name__), *args, **kwargs
                )
            return make(*args, **kwargs)

        return convert

    def creating(make: Any) -> Callable[..., Any]:
        def create(*args: Any, **kwargs: Any) -> Any:  # the model may write traced values to it
            if sys._getframe(1).f_globals["__name__"].partition(".")[0] in _LIBRARIES:
                return make(*args, **kwargs)
            return _call(getattr(interception.numpy_on_tensors(), make.__name__), *args, **kwargs)

        return create

    with contextlib.ExitStack() as stack:
        for owner, name, function in [
            (torch, "from_numpy", lambda x: x.tensor if isinstance(x, Array) else from_numpy(x)),
            *(
                (np, f.__name__, converting(f))
                for f in (np.array, np.asarray, np.ascontiguousarray)
            ),
            *((np, f, creating(getattr(np, f))) for f in ("zeros", "ones", "empty", "full")),
        ]:
            stack.enter_context(interception.replaced(owner, name, function))
        stack.enter_context(interception.numpy_methods({"__array_ufunc__": _ufunc}))
        stack.enter_context(recapture.forward_inside(model, _TensorsOfArrays))
        stack.enter_context(model.register_forward_hook(lambda m, x, y: _tensors(y), prepend=True))
        yield
