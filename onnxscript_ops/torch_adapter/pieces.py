"""How many pieces a dynamic axis is cut into matters only if Python counts them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx.experimental import proxy_tensor

from onnxscript_ops.torch_adapter.fakes import pytree
from onnxscript_ops.torch_adapter.patches import patch

#: In the `meta` of a split or a chunk: the positions that Python has read, if it has done no more.
INDEXED = "indexed"


def _counting(name: str) -> Callable[..., Any]:
    def method(self: Pieces, *args: Any) -> Any:
        self.meta.pop(INDEXED, None)
        return getattr(tuple, name)(self, *args)

    return method


class Pieces(tuple[torch.Tensor, ...]):
    meta: dict[str, Any]

    __len__, __iter__, __add__, __mul__ = map(
        _counting, ("__len__", "__iter__", "__add__", "__mul__")
    )

    def __getitem__(self, index: Any) -> Any:
        if type(index) is not int or index < 0:
            return _counting("__getitem__")(self, index)
        self.meta.get(INDEXED, set()).add(index)
        return tuple.__getitem__(self, index)


pytree.register_pytree_node(
    Pieces,
    lambda pieces: (list(pieces), None),
    lambda items, context: tuple(items),
    serialized_type_name="onnxscript_ops.Pieces",
    flatten_with_keys_fn=lambda x: ([(pytree.SequenceKey(i), y) for i, y in enumerate(x)], None),
)


def _watched(cut: Callable[..., Any]) -> Callable[..., Any]:
    def method(x: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        result, mode = cut(x, *args, **kwargs), proxy_tensor.get_proxy_mode()
        tracked = mode and result and mode.tracer.tensor_tracker.get(result[0])
        dim = args[1] if len(args) > 1 else kwargs.get("dim", 0)
        if not tracked or isinstance(torch._C.TensorBase.size(x, dim), int):
            return result
        pieces = Pieces(result)
        pieces.meta = tracked.proxy.node.args[0].meta
        pieces.meta[INDEXED] = set()
        return pieces

    return method


def unbind(x: torch.Tensor, dim: int = 0) -> Any:
    int(x.size(dim))  # Python is to have that many tensors
    return torch.Tensor.unbind(x, dim)


@patch("Only a kernel decides how many tensors `split`, `chunk` and `unbind` give to Python.")
def pieces_counted() -> Iterator[None]:
    cuts = {name: _watched(getattr(torch.Tensor, name)) for name in ("split", "chunk")}
    with mock.patch.multiple(FakeTensor, unbind=unbind, **cuts):
        yield


def is_only_indexed(node: torch.fx.Node) -> bool:
    """C++ reads a tuple unseen, and then uses all of it."""
    if INDEXED not in node.meta:
        return False
    together = set.intersection(*(set(piece.users) for piece in node.users))
    is_passed_whole = any(isinstance(user.args[0], list | tuple) for user in together)
    used = {piece.args[1] for piece in node.users if piece.users}
    return used <= node.meta[INDEXED] and not is_passed_whole
