"""A weight as integers and scales, which torchao computes from a copy."""

from __future__ import annotations

import dataclasses

import torch

from onnxscript_ops.errors import ExportError

#: The lengths of the blocks that share a scale, where runtimes have a kernel for them.
BLOCKS = (32, 16)
#: torchao makes several copies of what it is given, so it gets this many elements at a time.
_PIECE = 1 << 20


@dataclasses.dataclass(frozen=True)
class Grid:
    """A matrix as `(levels - zero) * scale`, with a scale for each block of each row."""

    levels: torch.Tensor
    scale: torch.Tensor
    zero: torch.Tensor | None

    def values(self) -> torch.Tensor:
        blocks = self.levels.reshape(*self.scale.shape, -1).float()
        if self.zero is not None:
            blocks -= self.zero[..., None]
        return blocks.mul_(self.scale[..., None]).flatten(1)


def require_torchao() -> None:
    try:
        import torchao.quantization  # noqa: F401
    except ImportError as error:
        raise ExportError("int8 and int4 need torchao: run `pip install torchao`.") from error


def block_of(depth: int) -> int:
    return next((block for block in BLOCKS if depth % block == 0), depth)


def quantize(matrix: torch.Tensor, bits: int, block: int) -> Grid:
    """A quantized matrix: asymmetric at four bits, and symmetric at eight, as kernels want."""
    from torchao.quantization import IntxUnpackedToInt8Tensor, MappingType

    mapping = MappingType.ASYMMETRIC if bits == 4 else MappingType.SYMMETRIC
    dtype = getattr(torch, f"int{bits}")
    pieces = [
        IntxUnpackedToInt8Tensor.from_hp(rows.contiguous(), (1, block), dtype, mapping_type=mapping)
        for rows in matrix.split(max(1, _PIECE // matrix.shape[1]))
    ]
    levels, scale = torch.cat([x.qdata for x in pieces]), torch.cat([x.scale for x in pieces])
    return Grid(levels, scale, torch.cat([x.zero_point for x in pieces]) if bits == 4 else None)
