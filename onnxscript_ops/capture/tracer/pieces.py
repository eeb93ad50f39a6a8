"""`split`, `chunk` and `unbind` of a dynamic axis: only counting the pieces is a guard."""

from __future__ import annotations

import dis
import sys
from collections.abc import Callable, Iterator
from numbers import Integral
from typing import Any

import torch

from onnxscript_ops.capture.tracer.guards import Ledger
from onnxscript_ops.torch_compat import Args, Int, Keywords, trees
from onnxscript_ops.torch_compat.patches import patch
from onnxscript_ops.torch_compat.redirection import rerouted

_UNPACKING = dis.opmap["UNPACK_SEQUENCE"]


def _counting(name: str) -> Callable[..., Any]:
    def method(self: Pieces, *args: Any) -> Any:
        caller = sys._getframe(1)
        # Unpacking raises at other counts, so that no check is needed unless that is caught.
        if caller.f_code.co_code[caller.f_lasti] != _UNPACKING or self.is_in_try():
            int(self.length)
        return getattr(tuple, name)(self, *args)

    return method


class Pieces(tuple[torch.Tensor, ...]):
    """The pieces of a split tensor. The tuple itself holds as many as the example has."""

    #: The number of pieces, and the piece at a position, as they are at any size.
    length: Any
    at: Callable[[Any], torch.Tensor]
    is_in_try: Callable[[], bool]

    __len__, __iter__ = _counting("__len__"), _counting("__iter__")
    __add__, __mul__, __rmul__ = map(_counting, ("__add__", "__mul__", "__rmul__"))

    def __radd__(self, other: tuple[Any, ...]) -> tuple[Any, ...]:
        return (*other, *self)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return _counting("__getitem__")(self, index)
        index = index.item() if isinstance(index, torch.Tensor) else index
        if type(index) is not int or index not in (0, -1):  # even an empty axis gives one piece
            exists = (index >= -self.length) & (index < self.length)
            if not self.is_in_try():
                torch._check_index(exists, lambda: "tuple index out of range")
            elif not exists:
                raise IndexError("tuple index out of range")
        if isinstance(index, torch.SymInt):
            return self.at(index % self.length)
        return self.at(index + self.length if index < 0 else index)


trees.register_sequence(Pieces, tuple)


@patch("Only a kernel decides how many tensors `split`, `chunk` and `unbind` give to Python.")
def pieces_counted(ledger: Ledger) -> Iterator[None]:
    def pieces(x: torch.Tensor, dim: int, size: Any, if_empty: int) -> Pieces:
        def at(position: Int) -> torch.Tensor:
            return torch.ops.aten.slice(x, dim, position * size, (position + 1) * size)

        n, step = x.size(dim), torch.sym_max(size, 1)
        length = torch.sym_max((n + step - 1) // step, if_empty * (1 - n))
        result = Pieces(map(at, range(ledger.example_of(length))))
        result.length, result.at, result.is_in_try = length, at, ledger.is_in_try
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
        int(input.size(dim))  # a guard, since Python gets that many tensors
        return tuple(torch.ops.aten.unbind(input, dim))

    forms = {
        getattr(owner, form.__name__): form
        for owner in (torch, torch.Tensor)
        for form in (split, chunk, unbind)
    }

    def reroute(function: Callable[..., Any], args: Args, kwargs: Keywords) -> Any:
        for x in (*args, *kwargs.values()):
            if isinstance(x, Pieces):  # C++ would read the tuple's length without a guard
                len(x)
        return forms.get(function, function), args, kwargs

    with rerouted(reroute):
        yield
