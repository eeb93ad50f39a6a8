"""Jagged tensors that `forward` makes. Below autograd they are their values and offsets."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch.fx.experimental import proxy_tensor
from torch.nested._internal import nested_tensor

from onnxscript_ops.torch_adapter.interception import on_real_tensors
from onnxscript_ops.torch_adapter.patches import patch
from onnxscript_ops.torch_adapter.redirection import redirected


@patch("A jagged tensor cannot be made while FX traces")
def jagged_tensors(go_below_autograd: Callable[[], Any]) -> Iterator[None]:
    def making(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        go_below_autograd()
        with on_real_tensors():
            nested_tensor._nt_view_dummy()  # PyTorch keeps the first that it makes
        with mock.patch.object(torch.fx._symbolic_trace, "is_fx_tracing", lambda: False):
            return function(*args, **kwargs)

    def unrecorded(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """The ragged size is no value of the graph."""
        with proxy_tensor.disable_proxy_modes_tracing():
            return function(*args, **kwargs)

    with (
        redirected(torch.nested.nested_tensor_from_jagged, making),
        redirected(nested_tensor.NestedTensor.__new__, unrecorded),
        redirected(nested_tensor._get_sdpa_extreme_seqlen, lambda _, pick, x: pick(x).item()),
    ):
        yield
