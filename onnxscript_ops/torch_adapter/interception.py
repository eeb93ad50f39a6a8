"""The places inside PyTorch at which the adapters of a capture take over."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch._higher_order_ops import utils as hop_utils
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorConverter
from torch.fx.experimental import proxy_tensor
from torch.utils import _python_dispatch

from onnxscript_ops.torch_adapter import recording
from onnxscript_ops.torch_adapter.patches import patch
from onnxscript_ops.torch_adapter.redirection import rerouted


@contextlib.contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """As `mock.patch.object`, also for an attribute that is inherited or found by `__getattr__`."""
    own = vars(owner).get(name, replaced)
    setattr(owner, name, value)
    try:
        yield
    finally:
        delattr(owner, name) if own is replaced else setattr(owner, name, own)


@contextlib.contextmanager
def on_real_tensors() -> Iterator[None]:
    """Inside a capture: operators compute, and are not recorded."""
    with _python_dispatch._disable_current_modes(), torch._C.DisableTorchFunction():
        yield


def is_traced(x: Any) -> bool:
    return isinstance(x, FakeTensor)


@patch("torch.export traces the forward of an autograd.Function, and ignores its symbolic")
def functions_with_symbolic(adapter: Callable[..., Any]) -> Iterator[None]:
    """Their `forward` is replaced: `apply` may be bound to a name already, or be written in C++."""

    def intercepted(function: Any) -> Any:
        forward = inspect.unwrap(function.forward, stop=lambda f: not hasattr(f, "intercepts"))
        takes_context = function.setup_context is torch.autograd.Function.setup_context

        @functools.wraps(forward)
        def either(*args: Any, **kwargs: Any) -> Any:
            if proxy_tensor.get_proxy_mode() is None:
                return forward(*args, **kwargs)
            if not takes_context:
                return adapter(function, forward, args, kwargs)
            unused = mock.Mock(needs_input_grad=(False,) * len(args))
            return adapter(function, functools.partial(forward, unused), args[1:], kwargs)

        either.intercepts = True  # type: ignore[attr-defined]
        return staticmethod(either)

    def watch(function: Any, **options: Any) -> None:
        if hasattr(function, "symbolic"):
            stack.enter_context(replaced(function, "forward", intercepted(function)))
        for subclass in function.__subclasses__():
            watch(subclass)

    with contextlib.ExitStack() as stack:
        watch(torch.autograd.Function)
        # `forward` may define such a class, or import it.
        stack.enter_context(
            replaced(torch.autograd.Function, "__init_subclass__", classmethod(watch))
        )
        yield


@patch("`.data` gives a tensor that the tracer has never seen, and setting it goes unrecorded")
def data_attribute() -> Iterator[None]:
    plain: Any = torch._C.TensorBase.data

    def read(x: torch.Tensor) -> torch.Tensor:
        return x.detach() if proxy_tensor.get_proxy_mode() else plain.__get__(x)

    def write(x: torch.Tensor, value: torch.Tensor) -> None:
        if (mode := proxy_tensor.get_proxy_mode()) is None or not is_traced(value):
            return plain.__set__(x, value)
        slot = proxy_tensor.get_proxy_slot(x, mode.tracer, None)
        is_given = slot is None or slot.proxy.node.op in ("placeholder", "get_attr")
        if is_given and (x.dtype, x.shape) == (value.dtype, value.shape):
            x.detach().copy_(value)  # so that it counts as a write to an input or to state
        elif is_given:
            raise RuntimeError("setting .data changes the shape or dtype of an input or a weight")
        else:
            value = value.detach()
            slot = proxy_tensor.get_proxy_slot(value, mode.tracer)
            plain.__set__(x, value)
            mode.tracer.tensor_tracker[x] = slot

    with replaced(torch.Tensor, "data", property(read, write)):
        yield


@patch("The old exporter's way to compute with a shape writes it to real memory")
def shapes_as_tensors() -> Iterator[None]:
    with (
        replaced(torch, "_shape_as_tensor", lambda x: torch.tensor([*x.shape], dtype=torch.long)),
        replaced(torch, "_reshape_from_tensor", lambda x, shape: x.reshape(shape.tolist())),
    ):
        yield


@patch("A symbolic integer is no index in an assignment, nor beside a tensor")
def subscripts(simplify: Callable[[torch.Tensor, Any], tuple[torch.Tensor, Any]]) -> Iterator[None]:
    def reroute(function: Any, args: Any, kwargs: Any) -> Any:
        if function in (torch.Tensor.__getitem__, torch.Tensor.__setitem__):
            args = *simplify(*args[:2]), *args[2:]
        return function, args, kwargs

    with rerouted(reroute):
        yield


@patch("ATen takes a constant for the steps of `linspace`, the window of a pooling, and the like")
def constant_arguments(form_for: Callable[[Any, Any, Any], Any]) -> Iterator[None]:
    with rerouted(lambda *call: (form_for(*call), *call[1:])):
        yield


@patch("Dynamo traces the sides of `torch.cond`, and follows the example at their own branches")
def conds(adapter: Callable[..., Any]) -> Iterator[None]:
    compiled = hop_utils._hop_compile_and_call

    def called(function: Any, args: Any, kwargs: Any = None) -> Any:
        is_cond = function.__name__ == "_cond_op_wrapper" and recording.active() is not None
        return adapter(*args) if is_cond else compiled(function, args, kwargs)

    with mock.patch.object(hop_utils, "_hop_compile_and_call", called):
        yield


@patch("The kernels that pack and pad sequences read their lengths")
def sequence_kernels(pack: Callable[..., Any], pad: Callable[..., Any]) -> Iterator[None]:
    pad = functools.partial(pad, torch._C._nn.pad_sequence)
    with (
        replaced(torch._VF, "_pack_padded_sequence", pack),
        replaced(torch._C._nn, "pad_sequence", pad),
    ):
        yield


@patch("A sparse constant would be captured as an input that ONNX lacks")
def sparse_constants(notify: Callable[[], Any]) -> Iterator[None]:
    convert = FakeTensorConverter.from_real_tensor

    def watching(converter: Any, mode: Any, t: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        with torch._C.DisableTorchFunction():
            if t.layout != torch.strided and not t.is_nested:
                notify()
        return convert(converter, mode, t, *args, **kwargs)

    with mock.patch.object(FakeTensorConverter, "from_real_tensor", watching):
        yield


@patch("A fake tensor has no NumPy array")
def numpy_methods(methods: dict[str, Callable[..., Any]]) -> Iterator[None]:
    """The methods are for traced tensors. A constant gives its own array."""

    def of_constant(method: Callable[..., Any], x: Any, *args: Any, **kwargs: Any) -> Any:
        with on_real_tensors():
            return method(x, *args, **kwargs)

    with contextlib.ExitStack() as stack:
        for name, method in methods.items():
            stack.enter_context(replaced(FakeTensor, name, method))
            if plain := getattr(torch.Tensor, name, None):
                own = functools.partialmethod(functools.partial(of_constant, plain))
                stack.enter_context(replaced(torch.Tensor, name, own))
        yield


def numpy_on_tensors() -> Any:
    """PyTorch's implementation of NumPy's interface."""
    from torch import _numpy

    return _numpy
