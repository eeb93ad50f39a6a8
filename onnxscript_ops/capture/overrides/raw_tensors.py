"""What reaches a tensor's memory past the tracer: `.data`, addresses, and raw shapes."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx.experimental import proxy_tensor

from onnxscript_ops.capture import failures
from onnxscript_ops.capture.control_flow.conversion import TracingFault, current, is_converting
from onnxscript_ops.capture.tracer.recording import Unconvertible
from onnxscript_ops.torch_compat import SYMBOLS, frames, is_traced, storage_of
from onnxscript_ops.torch_compat.patches import patch
from onnxscript_ops.torch_compat.private import FakeTensor
from onnxscript_ops.torch_compat.redirection import replaced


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


class _Address:
    """Stands for `x.data_ptr()`, which attention layers compare to recognise self-attention."""

    def __init__(self, x: torch.Tensor) -> None:
        current().aliases.refuse_id(x)
        if (site := current().recording.unknown_layouts.get(storage_of(x))) is not None:
            raise Unconvertible(site, "Python asks for the address of its result")
        self._storage, self._offset = storage_of(x), x.storage_offset() * x.element_size()

    def __eq__(self, other: object) -> Any:
        if not isinstance(other, _Address):
            raise TypeError(
                "a graph has no addresses: data_ptr() can only be compared with another"
            )
        if self._storage == other._storage:
            return self._offset == other._offset
        if current().recording.may_be_one(self._storage, other._storage):
            what = "it compares the address of a tensor with that of a copy, which some sizes spare"
            raise TracingFault(failures.refusal(frames.deciding_line(), what, "clone() the tensor"))
        return False


@patch("A traced tensor has no address")
def addresses() -> Iterator[None]:
    plain = FakeTensor.data_ptr

    def data_ptr(x: FakeTensor) -> Any:
        is_asked_by_model = is_converting() and frames.model_behind(sys._getframe(1)) is not None
        return _Address(x) if is_asked_by_model else plain(x)

    with replaced(FakeTensor, "data_ptr", data_ptr):
        yield


@patch("A deep copy of a size copies the whole tracer, and with it the memory of its tensors")
def copies_of_sizes() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for kind in SYMBOLS:
            stack.enter_context(replaced(kind, "__deepcopy__", lambda number, memo: number))
        yield
