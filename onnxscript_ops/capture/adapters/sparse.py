"""Products with a sparse matrix, as a gather of rows and a sum by index."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from onnxscript_ops.capture.adapters import recapture
from onnxscript_ops.torch_adapter import interception, pytree

_PRODUCTS = {"mm", "mv", "matmul", "__matmul__", "spmm", "dsmm", "_sparse_mm"}
_SUMS_OF_PRODUCTS = {"addmm", "addmv", "_sparse_addmm"}


@contextlib.contextmanager
def adapting() -> Iterator[None]:
    make = torch.sparse_coo_tensor

    def coordinates(indices: Any, values: Any, size: Any = None, **options: Any) -> Any:
        if not any(map(interception.is_traced, (indices, values))) or len(size or ()) != 2:
            return make(indices, values, size, **options)
        recapture.need(_with_sparse_products)
        rows, columns = torch.as_tensor(indices).long()
        values = torch.as_tensor(values, dtype=options.get("dtype"))
        return Matrix(rows, columns, values, torch.Size(size))

    with (
        interception.sparse_constants(lambda: recapture.need(_with_sparse_products)),
        interception.replaced(torch, "sparse_coo_tensor", coordinates),
    ):
        yield


@dataclasses.dataclass
class Matrix:
    """A sparse matrix by its entries. Those at one place add up."""

    rows: Tensor
    columns: Tensor
    entries: Tensor
    shape: torch.Size

    @classmethod
    def of(cls, x: Any) -> Any:
        if not _is_sparse_constant(x):
            return x
        with interception.on_real_tensors():
            x = x.detach().to_sparse_coo().coalesce()
            rows, columns = (index.clone() for index in x.indices())
            return cls(rows, columns, x.values().clone(), x.shape)

    def coalesce(self) -> Matrix:
        return self

    def t(self) -> Matrix:
        return Matrix(self.columns, self.rows, self.entries, self.shape[::-1])

    def to(self, *args: Any, **kwargs: Any) -> Matrix:
        return dataclasses.replace(self, entries=self.entries.to(*args, **kwargs))

    def to_dense(self) -> Tensor:
        places = self.rows, self.columns
        return self.entries.new_zeros(self.shape).index_put(places, self.entries, accumulate=True)

    def __matmul__(self, x: Tensor) -> Tensor:
        if x.ndim == 1:
            return (self @ x[:, None])[:, 0]
        terms = self.entries[:, None] * x.index_select(-2, self.columns)
        total = terms.new_zeros(*x.shape[:-2], self.shape[0], x.shape[-1])
        return total.index_add(-2, self.rows, terms)

    def __rmatmul__(self, x: Tensor) -> Tensor:
        return self.t() @ x if x.ndim == 1 else (self.t() @ x.mT).mT

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _product(func.__name__, *args, **kwargs or {})


def _is_sparse_constant(x: Any) -> bool:
    if not isinstance(x, Tensor) or interception.is_traced(x):
        return False
    with interception.on_real_tensors():
        return x.layout != torch.strided and not x.is_nested


def _product(name: str, *args: Any, beta: Any = 1, alpha: Any = 1) -> Any:
    def times(a: Any, b: Any) -> Any:
        if isinstance(a, Matrix) == isinstance(b, Matrix):
            raise TypeError("a product of two sparse matrices is sparse: make one of them dense")
        return a @ b if isinstance(a, Matrix) else b.__rmatmul__(a)

    if name in _PRODUCTS and len(args) == 2:
        return times(*args)
    if name in _SUMS_OF_PRODUCTS:
        return alpha * times(*args[1:]) + (beta * args[0] if beta else 0)
    if name == "linear" and isinstance(args[1], Matrix):
        y = times(args[0], args[1].t())
        return y if len(args) < 3 or args[2] is None else y + args[2]
    raise TypeError(f"`{name}` takes a sparse tensor, which ONNX lacks: call to_dense() on it")


class _SparseConstants(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = pytree.tree_leaves((args, kwargs))
        if not any(map(_is_sparse_constant, given)):
            return func(*args, **kwargs or {})
        if any(map(interception.is_traced, given)):
            return _product(func.__name__, *map(Matrix.of, args), **kwargs or {})
        with interception.on_real_tensors():
            return func(*args, **kwargs or {})


@contextlib.contextmanager
def _with_sparse_products(model: torch.nn.Module) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for module in model.modules():  # as plain attributes, sparse weights keep their contents
            for held in (module._parameters, module._buffers):
                if sparse := {name: x for name, x in held.items() if _is_sparse_constant(x)}:
                    dense = {name: x for name, x in held.items() if name not in sparse}
                    stack.enter_context(mock.patch.dict(held, dense, clear=True))
                    stack.enter_context(mock.patch.dict(vars(module), sparse))
        stack.enter_context(recapture.forward_inside(model, _SparseConstants))
        yield
