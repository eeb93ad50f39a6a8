"""Stands in for transformers' helpers of recurrent layers, while a step runs.

Theirs have a shortcut for a single token, whose two sides one graph cannot hold.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import Cache
from transformers.activations import ACT2FN

from onnxscript_ops import graph
from onnxscript_ops.generation.checks import scalar
from onnxscript_ops.generation.lending import lent
from onnxscript_ops.registry import AsIs, implements


def _convolution(
    conv1d: torch.nn.Conv1d,
    hidden_states: Tensor,
    cache: Cache,
    layer_idx: int,
    activation: str | None = None,
    state_idx: int = 0,
    dilation: int = 1,
    **_: object,
) -> Tensor:
    reach = (conv1d.kernel_size[0] - 1) * dilation
    joined = cache.update_conv_state(hidden_states, layer_idx, state_idx=state_idx)
    window = joined[..., joined.shape[-1] - hidden_states.shape[-1] - reach :].to(
        conv1d.weight.dtype
    )
    y = F.conv1d(window, conv1d.weight, conv1d.bias, dilation=dilation, groups=window.shape[1])
    return (y if activation is None else ACT2FN[activation](y)).to(hidden_states.dtype)


@torch.library.custom_op("onnxscript_ops::linear_recurrence", mutates_args=())
def _states(state: Tensor, decays: Tensor, terms: Tensor) -> Tensor:
    """`state = decay * state + term` along the first axis, with each state on the way."""
    return torch.stack([state := decay * state + term for decay, term in zip(decays, terms)])


@_states.register_fake
def _(state: Tensor, decays: Tensor, terms: Tensor) -> Tensor:
    return terms.new_empty(terms.shape)


@implements(_states)
def _translated(state: AsIs, decays: AsIs, terms: AsIs) -> graph.Tensor:
    def step(time: graph.Tensor, state: graph.Tensor) -> list[graph.Tensor]:
        return [decays[time] * state + terms[time]] * 2

    states = graph.loop(terms.shape[0], step, [state])[1]
    states.refine(terms.shape)
    return states


def _state(cache: Cache, layer: int) -> Tensor:
    state = cache.get_recurrent_state(layer)
    assert state is not None  # our layers start from zeros
    return state.float()


def _selective_scan(
    module: Any,
    x: Tensor,
    steps: Tensor,
    B: Tensor,
    C: Tensor,
    gate: Tensor,
    cache: Cache,
    **_: object,
) -> Tensor:
    """Mamba's scan, from the cached state. Its own starts from zeros for several tokens."""
    bias = 0 if module.dt_proj.bias is None else module.dt_proj.bias.float()
    inputs, steps = x.permute(2, 0, 1).float(), F.softplus(steps.permute(2, 0, 1) + bias)
    decays = (steps[..., None] * -module.A_log.float().exp()).exp()
    terms = (steps * inputs)[..., None] * B.transpose(0, 1)[:, :, None].float()
    states = _states(_state(cache, module.layer_idx), decays, terms)
    cache.update_recurrent_state(states[-1], module.layer_idx)
    y = (states @ C.transpose(0, 1)[..., None].float())[..., 0] + inputs * module.D.float()
    return y.permute(1, 2, 0) * F.silu(gate)


def _chunked_scan(
    module: Any, x: Tensor, B: Tensor, C: Tensor, dt: Tensor, cache: Cache, **_: object
) -> Tensor:
    """Mamba 2's scan.

    A chunk is no longer than the call, so one path also serves a single token.
    """
    (batch, count), heads = x.shape[:2], module.num_heads
    length = torch.sym_min(count, module.chunk_size)
    chunks = (count + module.chunk_size - 1) // module.chunk_size

    def chunked(t: Tensor, groups: int) -> Tensor:
        """The tensor with the axes (chunk, batch, head, token, width)."""
        width = t.shape[2] // groups
        padded = F.pad(t.float(), (0, 0, 0, chunks * length - count))
        split = padded.reshape(batch, chunks, length, groups, width).permute(1, 0, 3, 2, 4)
        return split.repeat_interleave(heads // groups, 2) if 1 < groups < heads else split

    dt = F.softplus(dt + module.dt_bias.to(dt.dtype))
    # transformers limits the step except in its shortcut.
    is_shortcut = (scalar(count) == 1) & (scalar(cache.layers[module.layer_idx].seen) > 0)
    steps = chunked(dt.where(is_shortcut, dt.clamp(*module.time_step_limit)), heads)
    inputs, B, C = chunked(x, heads), chunked(B, module.n_groups), chunked(C, module.n_groups)
    logs, terms = steps * -module.A_log.float().exp()[:, None, None], inputs * steps
    places = torch.arange(length, device=x.device)
    # How much of each column's token is left at each row's, and of the chunk's first state.
    left = (logs * (places[:, None] > places)).cumsum(3).exp() * (places[:, None] >= places)
    of_first = logs.cumsum(3).exp()
    first = _state(cache, module.layer_idx)
    added = (terms.mT * left.narrow(3, length - 1, 1)) @ B
    states = _states(first, of_first.narrow(3, length - 1, 1), added)
    cache.update_recurrent_state(states[-1], module.layer_idx)
    starts = torch.cat([first[None], states]).narrow(0, 0, chunks)
    y = (C @ B.mT * left) @ terms + C @ starts.mT * of_first + inputs * module.D[:, None, None]
    return y.permute(1, 0, 3, 2, 4).reshape(batch, chunks * length, x.shape[2]).narrow(1, 0, count)


def _mask(config: object, inputs_embeds: Tensor, attention_mask: Tensor, **_: object) -> Tensor:
    count = inputs_embeds.shape[1]
    return attention_mask.narrow(1, attention_mask.shape[1] - count, count)


def for_any_length(model: torch.nn.Module | None) -> Callable[[], AbstractContextManager[None]]:
    """A function that gives a context in which the model's recurrent layers use our helpers.

    The result holds the Python modules themselves, so a capture notes their globals before a block
    begins. If it first met them within one, it would put our helpers back for good at its end.
    """
    names = sorted({type(module).__module__ for module in model.modules()} if model else ())
    helpers = {"causal_conv1d_forward", "create_recurrent_attention_mask"}
    files = [sys.modules[name] for name in names if name in sys.modules]
    recurrent = [file for file in files if helpers & vars(file).keys()]
    return lambda: _with_our_helpers(recurrent)  # unlike a module, a function can be deep-copied


@contextlib.contextmanager
def _with_our_helpers(files: list[ModuleType]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for module in files:
            stack.enter_context(lent(module, "causal_conv1d_forward", _convolution))
            stack.enter_context(lent(module, "create_recurrent_attention_mask", _mask))
            stack.enter_context(lent(module, "mamba_scan_forward", _selective_scan))
            stack.enter_context(lent(module, "mamba2_scan_forward", _chunked_scan))
            if any(name.startswith("torch_chunk_") for name in vars(module)):
                # For other exporters it unrolls a triangular solve, into thousands of nodes.
                stack.enter_context(lent(module, "is_torchdynamo_exporting", lambda: False))
        yield
