"""How many pieces a dynamic axis is cut into matters only if Python counts them."""

from __future__ import annotations

import dis
import sys
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx.experimental import proxy_tensor

from onnxscript_ops.torch_adapter.fakes import pytree
from onnxscript_ops.torch_adapter.patches import patch
from onnxscript_ops.torch_adapter.redirection import rerouted

#: In the `meta` of a split or a chunk: the positions that Python has read, if it has done no more.
INDEXED = "indexed"
_UNPACKING = dis.opmap["UNPACK_SEQUENCE"]


def _counting(name: str) -> Callable[..., Any]:
    def method(self: Pieces, *args: Any) -> Any:
        caller = sys._getframe(1)
        if proxy_tensor.get_proxy_mode() is None:
            self.meta.pop(INDEXED, None)
        else:
            if caller.f_code.co_code[caller.f_lasti] != _UNPACKING:  # that raises at other counts
                int(self.length())
            self.meta.get(INDEXED, set()).update(range(tuple.__len__(self)))
        return getattr(tuple, name)(self, *args)

    return method


class Pieces(tuple[torch.Tensor, ...]):
    meta: dict[str, Any]
    #: Their number, and the one at a position, at any size.
    length: Callable[[], Any]
    at: Callable[[Any], torch.Tensor]

    __len__, __iter__ = _counting("__len__"), _counting("__iter__")
    __add__, __mul__ = _counting("__add__"), _counting("__mul__")

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return _counting("__getitem__")(self, index)
        if isinstance(index, int) and 0 <= index < tuple.__len__(self):
            self.meta.get(INDEXED, set()).add(index)
            return tuple.__getitem__(self, index)
        position = index + self.length() if index < 0 else index
        if not position < self.length():
            raise IndexError("tuple index out of range")
        return self.at(position)


pytree.register_pytree_node(
    Pieces,
    lambda pieces: (list(pieces), None),
    lambda items, context: tuple(items),
    serialized_type_name="onnxscript_ops.Pieces",
    flatten_with_keys_fn=lambda x: ([(pytree.SequenceKey(i), y) for i, y in enumerate(x)], None),
)


def _pieces(result: Any, x: torch.Tensor, dim: int, size: Any, if_empty: int) -> Any:
    """`result` has pieces of `size()` elements, and `if_empty` of them if there are none."""
    mode = proxy_tensor.get_proxy_mode()
    tracked = mode and result and mode.tracer.tensor_tracker.get(result[0])
    if not tracked or isinstance(torch._C.TensorBase.size(x, dim), int):
        return result

    def length() -> Any:
        n, step = x.size(dim), torch.sym_max(size(), 1)
        return torch.sym_max((n + step - 1) // step, if_empty * (1 - n))

    pieces = Pieces(result)
    pieces.meta, pieces.length = tracked.proxy.node.args[0].meta, length
    pieces.at = lambda i: torch.ops.aten.slice(x, dim, i * size(), (i + 1) * size())
    pieces.meta[INDEXED] = set()
    return pieces


def split(x: torch.Tensor, split_size: Any, dim: int = 0) -> Any:
    result = torch.Tensor.split(x, split_size, dim)
    is_even = isinstance(split_size, int | torch.SymInt)
    return _pieces(result, x, dim, lambda: split_size, 1) if is_even else result


def chunk(input: torch.Tensor, chunks: int, dim: int = 0) -> Any:
    result = torch.Tensor.chunk(input, chunks, dim)
    return _pieces(result, input, dim, lambda: (input.size(dim) + chunks - 1) // chunks, chunks)


def unbind(input: torch.Tensor, dim: int = 0) -> Any:
    int(input.size(dim))  # Python is to have that many tensors
    return torch.Tensor.unbind(input, dim)


@patch("Only a kernel decides how many tensors `split`, `chunk` and `unbind` give to Python.")
def pieces_counted() -> Iterator[None]:
    functions: dict[Any, Any] = {torch.split: split, torch.chunk: chunk, torch.unbind: unbind}

    def reroute(function: Any, args: Any, kwargs: Any) -> Any:
        return functions.get(function, function), args, kwargs

    with (
        mock.patch.multiple(FakeTensor, split=split, chunk=chunk, unbind=unbind),
        rerouted(reroute),
    ):
        yield


def is_only_indexed(node: torch.fx.Node) -> bool:
    """C++ reads a tuple unseen, and then uses all of it."""
    if INDEXED not in node.meta:
        return False
    used = {piece.args[1] for piece in node.users if piece.users}
    together = set.intersection(*(set(piece.users) for piece in node.users))
    is_passed_whole = any(isinstance(user.args[0], list | tuple) for user in together)
    return used <= node.meta[INDEXED] and not is_passed_whole
