"""Products with a sparse matrix, as a gather of rows and a sum by index."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx
from torch.overrides import TorchFunctionMode

from onnxscript_ops.capture.control_flow import need
from onnxscript_ops.capture.overrides.wrapping import forward_inside
from onnxscript_ops.torch_compat import Args, Keywords, is_traced, on_real_tensors, pytree
from onnxscript_ops.torch_compat.patches import patch
from onnxscript_ops.torch_compat.private import FakeTensorConverter
from onnxscript_ops.torch_compat.redirection import replaced

_PRODUCTS = {"mm", "mv", "matmul", "__matmul__", "spmm", "dsmm", "_sparse_mm"}
_SUMS_OF_PRODUCTS = {"addmm", "addmv", "_sparse_addmm"}


@contextlib.contextmanager
def adapting() -> Iterator[None]:
    with sparse_constants(lambda: need(_with_sparse_products)), sparse_from_traced():
        yield


@patch("A sparse tensor that is made of traced ones would be a value that ONNX lacks")
def sparse_from_traced() -> Iterator[None]:
    make, save = torch.sparse_coo_tensor, FunctionCtx.save_for_backward
    old = torch.sparse.FloatTensor  # type: ignore[attr-defined]

    def coordinates(indices: Any, values: Any, size: Any = None, **options: Any) -> Any:
        if not any(map(is_traced, (indices, values))) or len(size or ()) != 2:
            return make(indices, values, size, **options)
        need(_with_sparse_products)
        rows, columns = torch.as_tensor(indices).long()
        values = torch.as_tensor(values, dtype=options.get("dtype"))
        return Matrix(rows, columns, values, torch.Size(size))

    def of_old(indices: Any = None, *others: object, **options: Any) -> Any:
        if len(others) == 2 and any(map(is_traced, (indices, others[0]))):
            return coordinates(indices, *others)
        return old(*[indices] * (indices is not None), *others, **options)

    def saved(context: Any, *tensors: Any) -> None:
        """Save None for a sparse matrix, so that a backward pass that needs it fails."""
        dense: list[Any] = [None if isinstance(x, Matrix) else x for x in tensors]
        save(context, *dense)

    with (
        replaced(torch, "sparse_coo_tensor", coordinates),
        replaced(torch.sparse, "FloatTensor", of_old),
        replaced(FunctionCtx, "save_for_backward", saved),
    ):
        yield


@dataclasses.dataclass
class Matrix:
    """A sparse matrix as a list of entries. Entries at the same position add up."""

    rows: Tensor
    columns: Tensor
    entries: Tensor
    shape: torch.Size

    @classmethod
    def of(cls, x: Any) -> Any:
        if not _is_sparse_constant(x):
            return x
        with on_real_tensors():
            x = x.detach().to_sparse_coo().coalesce()
            rows, columns = (index.clone() for index in x.indices())
            return cls(rows, columns, x.values().clone(), x.shape)

    def coalesce(self) -> Matrix:
        return self

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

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

    mm = matmul = __matmul__

    def __rmatmul__(self, x: Tensor) -> Tensor:
        return self.t() @ x if x.ndim == 1 else (self.t() @ x.mT).mT

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Args = (),
        kwargs: Keywords | None = None,
    ) -> Any:
        return _product(func.__name__, *args, **kwargs or {})


def _is_sparse_constant(x: object) -> bool:
    if not isinstance(x, Tensor) or is_traced(x):
        return False
    with on_real_tensors():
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
    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Args = (),
        kwargs: Keywords | None = None,
    ) -> Any:
        given = pytree.tree_leaves((args, kwargs))
        if not any(map(_is_sparse_constant, given)):
            return func(*args, **kwargs or {})
        if any(map(is_traced, given)):
            return _product(func.__name__, *map(Matrix.of, args), **kwargs or {})
        with on_real_tensors():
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
        stack.enter_context(forward_inside(model, _SparseConstants))
        yield


@patch("A sparse constant would be captured as an input that ONNX lacks")
def sparse_constants(notify: Callable[[], Any]) -> Iterator[None]:
    convert = FakeTensorConverter.from_real_tensor

    def watching(converter: Any, mode: Any, t: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        with torch._C.DisableTorchFunction():
            if t.layout != torch.strided and not t.is_nested:
                notify()
        return convert(converter, mode, t, *args, **kwargs)

    with mock.patch.object(FakeTensorConverter, "from_real_tensor", watching):
        yield
