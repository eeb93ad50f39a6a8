"""The runtimes that a graph can be written for. A target is its tables and its passes, in order."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch

from onnxscript_ops.errors import ExportError
from onnxscript_ops.lowering import Pass, Target, openvino, optimization, tensorrt
from onnxscript_ops.lowering.batch_norm import fold_batch_norms
from onnxscript_ops.lowering.constants import fold_constants
from onnxscript_ops.lowering.contrib import attend_in_place, use_block_kernels
from onnxscript_ops.lowering.dead_code import remove_dead_nodes
from onnxscript_ops.lowering.declarations import undeclare_bounded_sizes
from onnxscript_ops.lowering.forms import choose_forms
from onnxscript_ops.lowering.fusions import fuse
from onnxscript_ops.lowering.half_precision import keep_half_precision
from onnxscript_ops.lowering.integer_products import multiply_integers
from onnxscript_ops.lowering.legalization import legalize, spell_for_opset
from onnxscript_ops.lowering.onnxruntime import (
    hide_near_norms,
    keep_residuals_apart,
    trust_extremes_with_nan,
    tune_for_onnxruntime,
)
from onnxscript_ops.lowering.packing import pack_weights
from onnxscript_ops.lowering.quantization import arrange_quantized_weights
from onnxscript_ops.lowering.saturation import avoid_saturation
from onnxscript_ops.lowering.weights import fold_into_weights, transpose_tied_tables
from onnxscript_ops.targets.tables import Kernels, faults

OLDEST_OPSET = 11
DEFAULT_OPSET = 20
DEFAULT_TARGET = "onnxruntime"
#: That of the ONNX Runtime whose kernels the default target lists.
DEFAULT_TARGET_VERSION = "1.32"

FUSE: tuple[Pass, ...] = (optimization(fuse),)
ARRANGE_QUANTIZED: tuple[Pass, ...] = (optimization(arrange_quantized_weights),)
LEGALIZE: tuple[Pass, ...] = (choose_forms, legalize)
CLEAN_UP: tuple[Pass, ...] = (
    transpose_tied_tables,
    remove_dead_nodes,
    fold_constants,
    fold_into_weights,
    fold_batch_norms,
    remove_dead_nodes,
    undeclare_bounded_sizes,
    spell_for_opset,
)
STANDARD_PASSES: tuple[Pass, ...] = (
    *FUSE,
    *ARRANGE_QUANTIZED,
    optimization(keep_half_precision),
    *LEGALIZE,
    *CLEAN_UP,
    pack_weights(casts_int4=True),
)
TENSORRT_PASSES: tuple[Pass, ...] = (
    *FUSE,
    *ARRANGE_QUANTIZED,
    optimization(keep_half_precision),
    *LEGALIZE,
    tensorrt.widen_bytes,
    legalize,
    *CLEAN_UP,
    tensorrt.refuse_what_is_left,
)
#: OpenVINO's Max, Min and Clip lose a NaN. What its provider hands back, ONNX Runtime runs.
OPENVINO_PASSES: tuple[Pass, ...] = (
    *FUSE,
    *ARRANGE_QUANTIZED,
    tune_for_onnxruntime,
    *LEGALIZE,
    hide_near_norms,
    keep_residuals_apart,
    *CLEAN_UP,
    pack_weights(casts_int4=False),
)
_AFTER_FUSING: tuple[Pass, ...] = (
    optimization(multiply_integers),
    *ARRANGE_QUANTIZED,
    avoid_saturation,
    trust_extremes_with_nan,
    tune_for_onnxruntime,
    *LEGALIZE,
    hide_near_norms,
    keep_residuals_apart,
    *CLEAN_UP,
)
ONNXRUNTIME_PASSES = (*FUSE, *_AFTER_FUSING, pack_weights(casts_int4=True))
ONNXRUNTIME_1_20_PASSES = (*FUSE, *_AFTER_FUSING, pack_weights(casts_int4=False))
CUDA_PASSES = tuple(step for step in ONNXRUNTIME_PASSES if step is not avoid_saturation)
CONTRIB_PASSES: tuple[Pass, ...] = (
    *FUSE,
    optimization(attend_in_place),
    optimization(use_block_kernels),
    *_AFTER_FUSING,
    pack_weights(casts_int4=True),
)

#: Each is built when it is first asked for, since that reads its tables.
TARGETS: dict[str, Callable[[str], Target]] = {
    "onnxruntime": lambda name: Target(
        name, 28, ONNXRUNTIME_PASSES, Kernels("onnxruntime"), faults("onnxruntime")
    ),
    "onnxruntime-contrib": lambda name: Target(
        name, 28, CONTRIB_PASSES, Kernels("onnxruntime"), faults("onnxruntime")
    ),
    "onnxruntime-1.20": lambda name: Target(
        name, 21, ONNXRUNTIME_1_20_PASSES, Kernels(name), faults("onnxruntime", name)
    ),
    # 22 is the newest opset that has passed there; at 28 a causal Attention node crashes.
    "onnxruntime-cuda": lambda name: Target(
        name, 22, CUDA_PASSES, Kernels("onnxruntime"), faults("onnxruntime", name)
    ),
    "openvino": lambda name: Target(
        name,
        21,
        OPENVINO_PASSES,
        Kernels("onnxruntime-1.20"),
        # The provider's ONNX Runtime has a sound Sqrt, and a guard would hide norms from OpenVINO.
        faults("onnxruntime", "onnxruntime-1.20", name) - {("Sqrt", torch.float32)},
        openvino.restriction,
    ),
    "tensorrt": lambda name: Target(
        name, 20, TENSORRT_PASSES, Kernels(name), restriction=tensorrt.restriction
    ),
    "onnx": lambda name: Target(name, 28, STANDARD_PASSES),
}


@functools.cache
def find(name: str) -> Target:
    if name not in TARGETS:
        raise ValueError(f"target must be one of {', '.join(map(repr, TARGETS))}, not {name!r}")
    return TARGETS[name](name)


def checked_opset(target: Target, opset: int | None) -> int:
    opset = DEFAULT_OPSET if opset is None else opset
    if not isinstance(opset, int) or not OLDEST_OPSET <= opset <= target.newest_opset:
        raise ExportError(
            f"opset_version must be from {OLDEST_OPSET} to {target.newest_opset} "
            f"for target {target.name!r}, not {opset!r}."
        )
    return opset
