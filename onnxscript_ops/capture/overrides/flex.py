"""`flex_attention`, as its formula: the scores, modified and masked one by one, and a softmax."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import flex_attention as flex
from torch.overrides import TorchFunctionMode

from onnxscript_ops.torch_compat import Args, Keywords
from onnxscript_ops.torch_compat.patches import patch
from onnxscript_ops.torch_compat.redirection import redirected


def adapting() -> contextlib.AbstractContextManager[None]:
    return flex_by_formula()


@patch("`flex_attention` is one operator, whose bodies take single elements")
def flex_by_formula() -> Iterator[None]:
    with redirected(flex.flex_attention, _attention), redirected(flex.create_block_mask, _mask):
        yield


class _IndexingByTensors(TorchFunctionMode):
    """Indexes by a tensor of rank 0 as a tensor.

    Under vmap it is not the number that PyTorch takes it for.
    """

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Args = (),
        kwargs: Keywords | None = None,
    ) -> Any:
        if func is Tensor.__getitem__:
            keys = args[1] if isinstance(args[1], tuple) else args[1:]
            if all(isinstance(key, Tensor | int) for key in keys):
                return torch.ops.aten.index(args[0], [torch.as_tensor(key) for key in keys])
        return func(*args, **kwargs or {})


def _at_every_position(function: Callable[..., Tensor], like: Tensor, *scores: Tensor) -> Tensor:
    """`function(*scores, batch, head, query, key)`, which is written for single elements."""
    for axis in reversed(range(4)):
        moving = [0] * len(scores) + [0 if other == axis else None for other in range(4)]
        function = torch.vmap(function, in_dims=tuple(moving))
    positions = [torch.arange(size, device=like.device) for size in like.shape]
    with _IndexingByTensors():
        return function(*scores, *positions)


def _attention(
    original: Callable[..., Any],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable[..., Tensor] | None = None,
    block_mask: Any = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: Any = None,
    *,
    return_aux: Any = None,
) -> Any:
    if enable_gqa:
        key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    wide = torch.promote_types(query.dtype, torch.float32)
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    scores = query.to(wide) @ key.to(wide).mT * scale
    if score_mod is not None:
        scores = _at_every_position(score_mod, scores, scores).to(wide)
    if block_mask is not None:  # its blocks only say where the compiled kernel may skip work
        scores = scores.where(_at_every_position(block_mask.mask_mod, scores), -math.inf)
    largest = scores.amax(-1)
    weights = scores.softmax(-1).masked_fill(largest[..., None] == -math.inf, 0)
    y = weights.to(query.dtype) @ value.to(query.dtype)
    if return_aux is not None:
        lse = scores.logsumexp(-1) if return_aux.lse else None
        return y, flex.AuxOutput(lse, largest if return_aux.max_scores else None)
    return (y, scores.logsumexp(-1)) if return_lse else y


def _mask(
    original: Callable[..., Any],
    mask_mod: Callable[..., Tensor],
    B: Any,
    H: Any,
    Q_LEN: Any,
    KV_LEN: Any,
    *settings: Any,
    **named_settings: object,
) -> flex.BlockMask:
    """`create_block_mask` with a single block, since dividing dynamic lengths would fix them."""
    count = torch.ones(1, 1, 1, dtype=torch.int32)
    return flex.BlockMask.from_kv_blocks(
        count, count[None] - 1, BLOCK_SIZE=1 << 30, mask_mod=mask_mod, seq_lengths=(Q_LEN, KV_LEN)
    )
