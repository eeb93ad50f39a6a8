"""Fake arguments for a call that no capture has seen."""

from __future__ import annotations

import itertools
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from onnxscript_ops.torch_compat.fakes import OpOverload, new_fake_mode

_modes = itertools.count(1)


def overload_for(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if isinstance(operator, OpOverload):
        return operator
    overloads = [getattr(operator, name) for name in operator.overloads()]
    plain = [op for op in overloads if not any(x.is_out for x in op._schema.arguments)]
    if len(plain) == 1:
        return plain[0]
    resolve = torch._C._jit_resolve_packet  # type: ignore[attr-defined]
    return getattr(operator, resolve(operator._qualified_op_name, *args, **kwargs))


def separate_fake_mode() -> FakeTensorMode:
    """A fake mode that numbers its symbols apart from other modes': they compare by name."""
    mode, first = new_fake_mode(), next(_modes) * 1_000_000
    for counter in ("unbacked_symint_counter", "unbacked_symfloat_counter"):
        is_int = isinstance(getattr(mode.shape_env, counter), int)
        setattr(mode.shape_env, counter, first if is_int else itertools.count(first))
    return mode


def new_number(mode: Any, kind: type) -> Any:
    with mode.shape_env.ignore_fresh_unbacked_symbols():
        return getattr(mode.shape_env, f"create_unbacked_{kind.__name__.lower()}")()


def new_size(mode: Any) -> Any:
    size = new_number(mode, torch.SymInt)
    torch._check(size >= 0)
    return size
