"""Jagged tensors that `forward` makes. Below autograd they are their values and offsets."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch.fx.experimental import proxy_tensor

from onnxscript_ops.torch_compat import is_traced, on_real_tensors
from onnxscript_ops.torch_compat.patches import patch
from onnxscript_ops.torch_compat.private import nested_tensor
from onnxscript_ops.torch_compat.redirection import redirected


@patch("A jagged tensor cannot be made while FX traces")
def jagged_tensors(go_below_autograd: Callable[[], Any]) -> Iterator[None]:
    def making(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        go_below_autograd()
        with on_real_tensors():
            nested_tensor._nt_view_dummy()  # PyTorch keeps the first that it makes
        with mock.patch.object(torch.fx._symbolic_trace, "is_fx_tracing", lambda: False):
            return function(*args, **kwargs)

    def unrecorded(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Call a function without tracing it: the ragged size is no value of the graph."""
        with proxy_tensor.disable_proxy_modes_tracing():
            return function(*args, **kwargs)

    with (
        redirected(torch.nested.nested_tensor_from_jagged, making),
        redirected(torch.nested.nested_tensor, _from_list),
        redirected(torch.nested.as_nested_tensor, _from_list),
        redirected(nested_tensor.NestedTensor.__new__, unrecorded),
        redirected(nested_tensor._get_sdpa_extreme_seqlen, lambda _, pick, x: pick(x).item()),
    ):
        yield


def _from_list(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Tensors that differ along their first axis alone become a jagged tensor, in either layout."""
    given = args[0] if len(args) == 1 and isinstance(args[0], list | tuple) else ()
    tensors = list(given)
    if not any(map(is_traced, tensors)) or kwargs.keys() - {"layout", "dtype", "device"}:
        return function(*args, **kwargs)
    if any(x.ndim == 0 or x.shape[1:] != tensors[0].shape[1:] for x in tensors):
        return function(*args, **kwargs)
    values = torch.cat(tensors).to(kwargs.get("device"), kwargs.get("dtype") or tensors[0].dtype)
    lengths: list[Any] = [x.shape[0] for x in tensors]
    ends = itertools.accumulate(lengths, initial=0)
    return torch.nested.nested_tensor_from_jagged(
        values.detach() if function.__name__ == "nested_tensor" else values,
        torch.stack([values.new_full((), end, dtype=torch.int64) for end in ends]),
        min_seqlen=functools.reduce(torch.sym_min, lengths),
        max_seqlen=functools.reduce(torch.sym_max, lengths),
    )
