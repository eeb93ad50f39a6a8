"""Reads the tables in `data/`, which say what kernels a runtime has and which are faulty."""

from __future__ import annotations

import collections
import functools
from collections.abc import Iterator
from importlib import resources

import torch

from onnxscript_ops.graph import dtypes
from onnxscript_ops.graph.schemas import signature
from onnxscript_ops.lowering.target import data_variable

#: Operators that stay in float16: the CPU provider widens them by itself, and a GPU needs them so.
_KEPT_IN_FLOAT16 = frozenset(
    """Attention AveragePool BatchNormalization Conv ConvTranspose Einsum GRU Gemm GlobalAveragePool
    LSTM MatMul MaxPool RNN Softmax""".split()
)
_NO_LAST_VERSION = 99


def _rows(file: str) -> Iterator[list[str]]:
    text = (resources.files(__package__) / "data" / file).read_text(encoding="utf-8")
    for line in text.splitlines():
        if line.strip() and not line.startswith("#"):
            yield [cell.strip() for cell in line.split("|")]


def _dtypes(cell: str) -> frozenset[torch.dtype]:
    return frozenset(getattr(torch, name) for name in cell.split())


def faults(*tables: str) -> frozenset[tuple[str, torch.dtype]]:
    """The faulty kernels in these tables. A row is `operator | dtypes, or * | what is wrong`."""
    return frozenset(
        (op_type, dtype)
        for table in tables
        for op_type, types, *_ in _rows(f"{table}.faults.txt")
        for dtype in (dtypes.FROM_ONNX.values() if types == "*" else _dtypes(types))
    )


class Kernels:
    """A runtime's kernels, read from a table.

    Its rows are `operator | first and last version | type variable, or * | dtypes`.
    """

    def __init__(self, table: str) -> None:
        self._rows = collections.defaultdict(list)
        for op_type, versions, variable, types in _rows(f"{table}.kernels.txt"):
            first, last = map(int, versions.split())
            # A kernel with no last version serves its first alone, not the operator's later ones.
            last = first if last == _NO_LAST_VERSION else last
            self._rows[op_type].append((range(first, last + 1), variable, _dtypes(types)))
        self.runs = functools.cache(self._runs)

    def _runs(self, op_type: str, opset: int, variable: str, dtype: torch.dtype) -> bool:
        known = signature(op_type, opset)
        assert known is not None
        if dtype == torch.float16 and op_type in _KEPT_IN_FLOAT16:
            dtype = torch.float32
        rows = [row for row in self._rows[op_type] if known.schema.since_version in row[0]]
        names = (variable, "*") if variable == data_variable(op_type, opset) else (variable,)
        listed = [types for _, name, types in rows if name in names]
        # A kernel leaves out the variables that it does not restrict.
        return any(dtype in types for types in listed) if listed else bool(rows)
