"""How many pieces a dynamic axis is cut into matters only if Python counts them."""

from __future__ import annotations

import dis
import sys
from collections.abc import Callable, Iterator
from numbers import Integral
from typing import Any

import torch

from onnxscript_ops.torch_adapter import trees
from onnxscript_ops.torch_adapter.patches import patch
from onnxscript_ops.torch_adapter.redirection import rerouted

_UNPACKING = dis.opmap["UNPACK_SEQUENCE"]


def _counting(name: str) -> Callable[..., Any]:
    def method(self: Pieces, *args: Any) -> Any:
        caller = sys._getframe(1)
        if caller.f_code.co_code[caller.f_lasti] != _UNPACKING:  # that raises at other counts
            int(self.length)
        return getattr(tuple, name)(self, *args)

    return method


class Pieces(tuple[torch.Tensor, ...]):
    """As many slices as the example has."""

    #: Their number, and the one at a position, at any size.
    length: Any
    at: Callable[[Any], torch.Tensor]

    __len__, __iter__ = _counting("__len__"), _counting("__iter__")
    __add__, __mul__ = _counting("__add__"), _counting("__mul__")

    def __radd__(self, other: tuple[Any, ...]) -> tuple[Any, ...]:
        return (*other, *self)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return _counting("__getitem__")(self, index)
        position = index + self.length if index < 0 else index
        is_in_example = isinstance(position, int) and position < tuple.__len__(self)
        if not is_in_example and not position < self.length:
            raise IndexError("tuple index out of range")
        return self.at(position)


trees.register_sequence(Pieces, tuple)


@patch("Only a kernel decides how many tensors `split`, `chunk` and `unbind` give to Python.")
def pieces_counted(example_of: Callable[[Any], int]) -> Iterator[None]:
    def pieces(x: torch.Tensor, dim: int, size: Any, if_empty: int) -> Pieces:
        def at(position: Any) -> torch.Tensor:
            return torch.ops.aten.slice(x, dim, position * size, (position + 1) * size)

        n, step = x.size(dim), torch.sym_max(size, 1)
        length = torch.sym_max((n + step - 1) // step, if_empty * (1 - n))
        result = Pieces(map(at, range(example_of(length))))
        result.length, result.at = length, at
        return result

    def split(x: torch.Tensor, split_size: Any = None, dim: int = 0, **named: Any) -> Any:
        size = named.get("split_size_or_sections", split_size)
        size = size.tolist() if isinstance(size, torch.Tensor) else size
        if not isinstance(size, Integral | torch.SymInt):
            return torch.split_with_sizes(x, size, dim)
        if isinstance(size, Integral) and isinstance(x.size(dim), int):
            return tuple(torch.ops.aten.split.Tensor(x, size, dim))
        return pieces(x, dim, size, 1)

    def chunk(input: torch.Tensor, chunks: Any, dim: int = 0) -> Any:
        if isinstance(chunks, int) and isinstance(input.size(dim), int):
            return tuple(torch.ops.aten.chunk(input, chunks, dim))
        return pieces(input, dim, (input.size(dim) + chunks - 1) // chunks, chunks)

    def unbind(input: torch.Tensor, dim: int = 0) -> Any:
        int(input.size(dim))  # Python is to have that many tensors
        return tuple(torch.ops.aten.unbind(input, dim))

    forms = {
        getattr(owner, form.__name__): form
        for owner in (torch, torch.Tensor)
        for form in (split, chunk, unbind)
    }

    def reroute(function: Any, args: Any, kwargs: Any) -> Any:
        for x in (*args, *kwargs.values()):
            if isinstance(x, Pieces):  # C++ reads a tuple unseen
                len(x)
        return forms.get(function, function), args, kwargs

    with rerouted(reroute):
        yield
