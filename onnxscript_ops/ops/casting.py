"""Changes of dtype. A change of device or memory format means nothing to a graph."""

from __future__ import annotations

from typing import Any

import torch

from onnxscript_ops.graph import Complex, Numeric, convert, dtypes, expand, op, reshape
from onnxscript_ops.registry import NATIVE, AsIs, aten, call, implements

#: The dtypes in which PyTorch turns an overflow into infinity or NaN, where Cast would saturate.
_OVERFLOWING = (torch.float8_e5m2, torch.float8_e5m2fnuz, torch.float8_e4m3fnuz)


@implements(
    aten._to_copy.default,
    aten.to.device,
    aten.to.dtype,
    aten.to.dtype_layout,
    aten.to.other,
    aten.type_as.default,
    torch.ops.prims.convert_element_type.default,
    complex=NATIVE,
)
def to(x: AsIs, *, dtype: Any = None, other: AsIs = None, copy: bool = False) -> Numeric:
    """A cast to the dtype of PyTorch's result, however the call has named it."""
    dtype = call().fake_result.dtype
    if dtype in _OVERFLOWING and not isinstance(x, Complex) and x.dtype != dtype:
        return op.Cast(x, to=dtypes.to_onnx(dtype), saturate=0)
    return convert(x, dtype)


@implements(aten.copy.default, complex=NATIVE)
def copy(x: AsIs, src: AsIs) -> Numeric:
    source = convert(src, x.dtype)
    if source.ndim > x.ndim:  # leading axes of size 1
        source = reshape(source, source.shape[source.ndim - x.ndim :])
    return expand(source, x.shape)
