"""NumPy calls on the model's tensors, as PyTorch's operators."""

from __future__ import annotations

import contextlib
import functools
import operator
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from onnxscript_ops.capture.control_flow import need
from onnxscript_ops.capture.control_flow.conversion import current
from onnxscript_ops.capture.overrides.wrapping import forward_inside
from onnxscript_ops.capture.tracer.recording import Rule
from onnxscript_ops.torch_compat import (
    Args,
    Keywords,
    Operator,
    is_traced,
    on_real_tensors,
    pytree,
    storage_of,
)
from onnxscript_ops.torch_compat.patches import patch
from onnxscript_ops.torch_compat.private import FakeTensor, numpy_on_tensors
from onnxscript_ops.torch_compat.redirection import replaced

_LIFTS = (torch.ops.aten.lift_fresh.default, torch.ops.aten.lift_fresh_copy.default)
_LIBRARIES = ("numpy", "scipy", "torch", "onnx", "onnxscript_ops")


def adapting() -> contextlib.AbstractContextManager[None]:
    def numpy(x: torch.Tensor, **options: Any) -> Array:
        need(_with_arrays)
        return Array(x.detach())

    return numpy_methods({"numpy": numpy, "__array__": _values})


def _values(x: object, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
    """A read-only array of a constant tensor's values, for NumPy code that cannot be traced."""
    need(_with_arrays)
    if (value := current().recording.constant(_tensors(x))) is None:
        raise TypeError("this call needs an array's values, which exist only when the graph runs")
    with on_real_tensors():
        array = np.array(value.detach().numpy(), dtype)
    array.flags.writeable = bool(copy)
    return array


def _by_numpy(function: Callable[..., Any], name: str, args: Args, kwargs: Keywords) -> Any:
    """Call a NumPy function that PyTorch lacks, which is possible if no input reaches it."""
    try:
        args, kwargs = pytree.tree_map_only((Array, FakeTensor), _values, (args, kwargs))
    except TypeError:
        raise TypeError(f"PyTorch has no counterpart of {name}: write it with tensors") from None
    return function(*args, **kwargs)


def _call(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call one of PyTorch's versions of NumPy's functions."""
    ndarray = numpy_on_tensors.ndarray

    def given(x: object) -> Any:
        if isinstance(x, np.dtype) or (isinstance(x, type) and issubclass(x, np.generic)):
            return np.dtype(x).name
        if isinstance(x, np.ndarray | np.generic):
            return ndarray(torch.as_tensor(np.copy(x)))
        return ndarray(x.tensor) if isinstance(x, Array) else x

    args, kwargs = pytree.tree_map(given, (args, kwargs))
    return pytree.tree_map_only(ndarray, lambda x: Array(x.tensor), function(*args, **kwargs))


def _by_counterpart(function: Callable[..., Any], args: Args, kwargs: Keywords) -> Any:
    module = getattr(function, "__module__", "numpy")
    path = f"{module}.{function.__name__}".removeprefix("numpy.")
    try:
        counterpart = operator.attrgetter(path)(numpy_on_tensors)
    except AttributeError:
        return _by_numpy(function, path, args, kwargs)
    return _call(counterpart, *args, **kwargs)


def _ufunc(self: Any, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
    if method != "__call__":
        return _by_numpy(getattr(ufunc, method), f"{ufunc.__name__}.{method}", args, kwargs)
    if "out" in kwargs:
        (kwargs["out"],) = kwargs["out"]
    result = _by_counterpart(ufunc, args, kwargs)
    return _tensors(result) if isinstance(self, torch.Tensor) else result


def _tensors(tree: object) -> Any:
    return pytree.tree_map_only(Array, lambda x: x.tensor, tree)


def _method(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args: _call(function, *args)


class Array(np.lib.mixins.NDArrayOperatorsMixin):
    """A tensor that is being traced, behind NumPy's interface."""

    #: The class that the model takes this object for.
    kind = np.ndarray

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

    def __array_function__(
        self, function: Callable[..., Any], types: Sequence[type], args: Args, kwargs: Keywords
    ) -> Any:
        return _by_counterpart(function, args, kwargs)

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Args = (),
        kwargs: Keywords | None = None,
    ) -> Any:
        return func(*_tensors(args), **_tensors(kwargs or {}))

    __array__ = _values
    __array_ufunc__ = _ufunc
    __getitem__ = _method(operator.getitem)
    __setitem__ = _method(operator.setitem)
    __len__, __bool__, __int__, __float__ = map(_method, (len, bool, int, float))
    __index__ = _method(operator.index)


class _TensorsOfArrays(TorchFunctionMode):
    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Args = (),
        kwargs: Keywords | None = None,
    ) -> Any:
        if args and isinstance(args[0], Array) and func is torch.tensor:
            return torch.as_tensor(args[0].tensor, **kwargs or {}).clone()
        if any(isinstance(x, Array) for x in pytree.tree_leaves(args)):
            args = _tensors(args)
        return func(*args, **kwargs or {})


@contextlib.contextmanager
def _with_arrays(model: torch.nn.Module) -> Iterator[None]:
    with (
        array_conversions(),
        numpy_methods({"__array_ufunc__": _ufunc}),
        forward_inside(model, _TensorsOfArrays),
        model.register_forward_hook(lambda m, x, y: _tensors(y), prepend=True),
    ):
        yield


@patch("Neither NumPy nor PyTorch lets an object of ours take over the making of an array")
def array_conversions() -> Iterator[None]:
    from_numpy = torch.from_numpy

    def converting(make: Any) -> Callable[..., Any]:
        def convert(*args: Any, **kwargs: Any) -> Any:
            held = pytree.tree_leaves(args[:1])
            if any(isinstance(x, Array) or is_traced(x) for x in held):
                return _call(getattr(numpy_on_tensors, make.__name__), *args, **kwargs)
            return make(*args, **kwargs)

        return convert

    def creating(make: Any) -> Callable[..., Any]:
        def create(*args: Any, **kwargs: Any) -> Any:  # the model may write traced values to it
            if sys._getframe(1).f_globals["__name__"].partition(".")[0] in _LIBRARIES:
                return make(*args, **kwargs)
            return _call(getattr(numpy_on_tensors, make.__name__), *args, **kwargs)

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
            stack.enter_context(replaced(owner, name, function))
        yield


@patch("A fake tensor has no NumPy array")
def numpy_methods(methods: dict[str, Callable[..., Any]]) -> Iterator[None]:
    """Give traced tensors these NumPy methods. A real tensor keeps its own."""

    def of_constant(method: Callable[..., Any], x: object, *args: Any, **kwargs: Any) -> Any:
        with on_real_tensors():
            return method(x, *args, **kwargs)

    with contextlib.ExitStack() as stack:
        for name, method in methods.items():
            stack.enter_context(replaced(FakeTensor, name, method))
            if plain := getattr(torch.Tensor, name, None):
                own = functools.partialmethod(functools.partial(of_constant, plain))
                stack.enter_context(replaced(torch.Tensor, name, own))
        yield


def holding_arrays_still() -> Rule:
    """A rule that raises if an array changes while a tensor from `from_numpy` shares it."""
    lifted: dict[int, tuple[torch.Tensor, torch.Tensor, torch.Tensor]] = {}

    def rule(record: Callable[[], Any], op: Operator, args: Args, kwargs: Keywords) -> Any:
        tensors = (x for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor))
        for key in lifted.keys() & set(map(storage_of, tensors)) if lifted else ():
            with on_real_tensors():
                if not torch.allclose(*lifted[key][:2], rtol=0, atol=0, equal_nan=True):
                    raise RuntimeError("a NumPy array changes while a tensor shares its memory")
        if op not in _LIFTS or is_traced(x := args[0]) or x.untyped_storage().resizable():
            return record()
        with on_real_tensors():
            shared, x.data = x.detach(), x.clone()
        result = record()
        lifted[storage_of(result)] = shared, x, result
        return result

    return rule
