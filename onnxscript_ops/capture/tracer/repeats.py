"""Spares the kernel of a call that a trace has already made with arguments of the same form."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Iterator
from typing import Any
from unittest import mock

import torch

from onnxscript_ops.capture.tracer.evident import Form, evident_form
from onnxscript_ops.capture.tracer.guards import Ledger
from onnxscript_ops.capture.tracer.sizes import twin
from onnxscript_ops.torch_compat import Keywords
from onnxscript_ops.torch_compat.fakes import OpOverload, shares_storage
from onnxscript_ops.torch_compat.patches import patch
from onnxscript_ops.torch_compat.private import (
    FakeTensor,
    fake_tensor,
    no_python_dispatcher,
    proxy_tensor,
)
from onnxscript_ops.torch_compat.redirection import replaced

#: Beside the pointwise ones, operators whose result has a form that follows from their arguments'.
_LAYERS = {
    f"aten::{name}"
    for name in """addmm baddbmm batch_norm bmm cat contiguous conv1d conv2d conv3d cumsum embedding
    group_norm layer_norm linear matmul max_pool1d mean mm rms_norm scaled_dot_product_attention
    softmax stack sum upsample_bicubic2d upsample_bilinear2d upsample_linear1d upsample_nearest1d
    upsample_nearest2d upsample_nearest3d upsample_trilinear3d
    """.split()
}
_PLAIN = (bool, int, float, str, type(None), torch.dtype, torch.device, torch.memory_format)


class _Unusual(Exception):
    """An argument has more to it than its form."""


@dataclasses.dataclass
class _Result:
    form: Form
    device: torch.device
    mode: Any
    has_history: bool

    def new(self) -> FakeTensor:
        shape, strides, dtype = self.form
        layout = [*map(twin, shape)], [*map(twin, strides)]
        with no_python_dispatcher(), fake_tensor.in_kernel_invocation_manager(self.mode):
            meta = torch.empty_strided(*layout, dtype=dtype, device="meta")
        return FakeTensor(self.mode, meta, self.device)


class _Computed(torch.autograd.Function):
    """Gives a result a history. A model that differentiates is traced again, below autograd."""

    @staticmethod
    def forward(context: object, result: _Result, *sources: torch.Tensor) -> FakeTensor:
        return result.new()


@patch("Each layer has the same kernels work out the same sizes again.", only_saves_time=True)
def remembered_results(ledger: Ledger) -> Iterator[None]:
    proxy_call, call = proxy_tensor.proxy_call, OpOverload.__call__
    results: dict[Hashable, _Result] = {}
    upcoming: tuple[OpOverload, Any] | None = None

    def announcing(mode: Any, op: Any, pre_dispatch: bool, args: Any, kwargs: Keywords) -> Any:
        nonlocal upcoming
        upcoming = (op, args[0]) if pre_dispatch and args and _is_a_layer(op) else None
        try:
            return proxy_call(mode, op, pre_dispatch, args, kwargs)
        finally:
            upcoming = None

    def remembering(op: OpOverload, /, *args: Any, **kwargs: Any) -> Any:
        nonlocal upcoming
        if upcoming is None or op is not upcoming[0] or args[0] is not upcoming[1]:
            return call(op, *args, **kwargs)
        upcoming, tensors = None, list[FakeTensor]()
        try:
            key = op, _form((args, *kwargs.items()), tensors), _settings(tensors), ledger.stance
        except _Unusual:
            return call(op, *args, **kwargs)
        if key not in results and (form := evident_form(op, args, kwargs, tensors, ledger.general)):
            is_tracked = torch.is_grad_enabled() and any(x.requires_grad for x in tensors)
            has_history = is_tracked and (form.dtype.is_floating_point or form.dtype.is_complex)
            results[key] = _Result(form, tensors[0].device, tensors[0].fake_mode, has_history)
        if known := results.get(key):
            return _Computed.apply(known, *tensors) if known.has_history else known.new()
        with replaced(tensors[0].fake_mode, "cache_enabled", False):  # it would never be read
            y = call(op, *args, **kwargs)
        if _is_ordinary(y) and not any(shares_storage(x, y) for x in tensors):
            if type(offset := y.storage_offset()) is int and offset == 0:
                form = Form(y.shape, y.stride(), y.dtype)
                results[key] = _Result(form, y.device, y.fake_mode, y.requires_grad)
        return y

    with (
        mock.patch.object(proxy_tensor, "proxy_call", announcing),
        mock.patch.object(OpOverload, "__call__", remembering),
    ):
        yield


def _is_a_layer(op: object) -> bool:
    if type(op) is not OpOverload or op.namespace != "aten" or op._schema.is_mutable:
        return False
    if torch.Tag.nondeterministic_seeded in op.tags:
        return False
    return torch.Tag.pointwise in op.tags or op._schema.name in _LAYERS


def _is_ordinary(x: object) -> bool:
    is_dense = type(x) is FakeTensor and x.layout == torch.strided and x.constant is None
    return is_dense and not (x.is_conj() or x.is_neg() or x.is_nested)  # type: ignore[attr-defined]


def _form(x: Any, tensors: list[FakeTensor]) -> Hashable:
    """All that a kernel can know of an argument. Its tensors are added to `tensors`."""
    if type(x) in _PLAIN:
        return type(x).__name__, x
    if isinstance(x, list | tuple):
        return tuple([_form(item, tensors) for item in x])
    if type(x) is torch.SymInt and x.node.hint is not None:  # what is known of data keeps growing
        return x.node.expr
    if not _is_ordinary(x):
        raise _Unusual
    tensors.append(x)
    layout = _form((x.shape, x.stride(), x.storage_offset()), tensors)
    return layout, x.dtype, x.device, x.requires_grad


def _settings(tensors: list[FakeTensor]) -> Hashable:
    # The cache is off while the guards of a kernel are being collected.
    if not tensors or not tensors[0].fake_mode.cache_enabled or torch._C._is_any_autocast_enabled():
        raise _Unusual
    modes = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
    return *modes, torch.get_default_dtype(), torch.backends.cuda.flash_sdp_enabled()
