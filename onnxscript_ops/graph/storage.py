"""PyTorch tensors as the contents of initializers, without a copy."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_ir as ir
import torch

from onnxscript_ops.graph import dtypes
from onnxscript_ops.graph.dtypes import INTEGER_OF_WIDTH

#: A larger result is computed when the model loads, unless it is no larger than its inputs.
LARGEST_NEW_CONSTANT = 4096
_BLOCK_BYTES = 2 << 20


class StoredTensor(ir.Tensor):
    """A view of a torch tensor, of any strides and device, that is laid out only when written."""

    def __init__(self, tensor: torch.Tensor) -> None:
        super().__init__(tensor.detach(), dtype=dtypes.to_onnx(tensor.dtype))  # type: ignore[arg-type]

    def _array(self, tensor: Any) -> np.ndarray:
        if tensor.is_meta:
            raise ValueError(f"{self.name} holds no data: call apply_weights on the program first.")
        bits = tensor.resolve_neg().cpu().contiguous().view(INTEGER_OF_WIDTH[tensor.element_size()])
        return bits.numpy().view(self.dtype.numpy())

    def numpy(self) -> np.ndarray:
        return self._array(self.raw)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return self.numpy() if dtype is None else self.numpy().astype(dtype)

    def tobytes(self) -> bytes:
        return self.numpy().tobytes()

    def tofile(self, file: Any) -> None:
        tensor: Any = self.raw
        rows = torch.atleast_1d(tensor)
        # A transposed weight is laid out a block at a time, so that saving needs little memory.
        for block in rows.split(max(1, _BLOCK_BYTES * len(rows) // max(1, self.nbytes))):
            file.write(self._array(block).reshape(-1).view(np.uint8).data)


class ScaledTensor(StoredTensor):
    """A weight times one factor for each row, multiplied only when it is written."""

    def __init__(self, tensor: torch.Tensor, factors: torch.Tensor) -> None:
        super().__init__(tensor)
        self._factors = factors.reshape(-1, *[1] * (tensor.ndim - 1))

    def numpy(self) -> np.ndarray:
        return self._array(self.raw * self._factors)

    def tofile(self, file: Any) -> None:
        file.write(self.numpy().reshape(-1).view(np.uint8).data)
