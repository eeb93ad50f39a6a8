"""The runtimes that a graph can be written for. A target is its tables and its passes, in order."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch

from onnxscript_ops.errors import ExportError
from onnxscript_ops.lowering import (
    Pass,
    Target,
    onnxruntime,
    openvino,
    optimization,
    tensorrt,
    webgpu,
)
from onnxscript_ops.lowering.batch_norm import fold_batch_norms
from onnxscript_ops.lowering.bounds import check_indices, check_indices_from_sizes
from onnxscript_ops.lowering.constants import copy_constants_for_subgraphs, fold_constants
from onnxscript_ops.lowering.contrib import attend_in_place, fuse_skip_norms, use_block_kernels
from onnxscript_ops.lowering.dead_code import remove_dead_nodes
from onnxscript_ops.lowering.declarations import undeclare_bounded_sizes, undeclare_checked_sizes
from onnxscript_ops.lowering.empty import branch_round_empty_operands, skip_empty_operands
from onnxscript_ops.lowering.forms import choose_forms
from onnxscript_ops.lowering.fusions import fuse
from onnxscript_ops.lowering.half_precision import keep_half_precision
from onnxscript_ops.lowering.integer_products import multiply_integers
from onnxscript_ops.lowering.legalization import legalize, spell_for_opset
from onnxscript_ops.lowering.loop_invariants import tighten_loops
from onnxscript_ops.lowering.loop_writes import defer_writes
from onnxscript_ops.lowering.loops import count_loops
from onnxscript_ops.lowering.onnxruntime import (
    compare_for_nan,
    hide_near_norms,
    keep_residuals_apart,
    trust_extremes_with_nan,
    tune_for_onnxruntime,
)
from onnxscript_ops.lowering.packing import pack_weights
from onnxscript_ops.lowering.painting import paint_at_once
from onnxscript_ops.lowering.quantization import (
    arrange_quantized_weights,
    keep_activations,
    widen_in_subgraphs,
)
from onnxscript_ops.lowering.requantization import requantize
from onnxscript_ops.lowering.saturation import avoid_saturation
from onnxscript_ops.lowering.simplification import simplify
from onnxscript_ops.lowering.weights import fold_into_weights, transpose_tied_tables
from onnxscript_ops.lowering.writes import join_writes
from onnxscript_ops.targets.tables import Kernels, faults

OLDEST_OPSET = 11
DEFAULT_OPSET = 20
DEFAULT_TARGET = "onnxruntime"
#: The version of ONNX Runtime whose kernels the default target lists.
DEFAULT_TARGET_VERSION = "1.32"

#: The targets for which a long loop of known length stays a Loop. For the others it is unrolled.
QUICK_AT_LOOPS = frozenset(("onnxruntime", "onnxruntime-1.20", "onnxruntime-contrib"))

#: These passes come before FUSE, which takes the writes apart.
LINEARIZE_LOOPS: tuple[Pass, ...] = (
    optimization(count_loops),  # a trip count bounds the counters, which the next pass needs
    optimization(defer_writes),
)
#: This pass follows the last workaround, since no size can be read later from what it drops or
#: moves.
TIGHTEN_LOOPS: tuple[Pass, ...] = (optimization(tighten_loops),)
FUSE: tuple[Pass, ...] = (
    optimization(join_writes),  # it leaves Slices and Concats, which the patterns below look for
    optimization(paint_at_once),  # before a workaround spells a Where otherwise
    optimization(simplify),  # before fusing: an idle mask would keep attention from its quick forms
    optimization(fuse),  # while the nodes are still as the model spelled them
)
#: This pass comes before the composites are expanded, since it needs each Linear whole.
ARRANGE_QUANTIZED: tuple[Pass, ...] = (optimization(arrange_quantized_weights),)
LEGALIZE: tuple[Pass, ...] = (
    optimization(requantize),  # after the last pass that moves a DequantizeLinear
    choose_forms,  # a composite that is left gets its definition next
    legalize,
)
CLEAN_UP: tuple[Pass, ...] = (
    transpose_tied_tables,  # it leaves a Transpose for fold_into_weights
    remove_dead_nodes,  # a weight is folded only if it has a single reader
    fold_constants,  # after the workarounds, which compute with constants
    fold_into_weights,
    fold_batch_norms,  # once its operands are stored, and no longer computed
    remove_dead_nodes,  # those that folding has bypassed
    undeclare_bounded_sizes,  # after the last pass that reads declared shapes
    undeclare_checked_sizes,
    spell_for_opset,  # every earlier pass reads the newest spelling
)
STANDARD_PASSES: tuple[Pass, ...] = (
    *LINEARIZE_LOOPS,
    *FUSE,
    *ARRANGE_QUANTIZED,
    optimization(keep_half_precision),  # after fusing, whose patterns are in float32
    *LEGALIZE,
    *TIGHTEN_LOOPS,
    *CLEAN_UP,
    pack_weights(casts_int4=True),  # last, since no tensor of ours has four bits
)
TENSORRT_PASSES: tuple[Pass, ...] = (
    count_loops,  # first, while a loop's condition is still a comparison of sizes
    *FUSE,
    *ARRANGE_QUANTIZED,
    optimization(keep_half_precision),
    *LEGALIZE,
    tensorrt.widen_bytes,  # widening has just put casts round the bytes
    legalize,
    *CLEAN_UP,
    tensorrt.refuse_what_is_left,  # what was dead or constant is no reason to refuse
)
#: OpenVINO's Max, Min and Clip lose a NaN. What its provider hands back, ONNX Runtime runs.
OPENVINO_PASSES: tuple[Pass, ...] = (
    *FUSE,
    *ARRANGE_QUANTIZED,
    keep_activations,  # these two look for the DequantizeLinear that arranging leaves
    widen_in_subgraphs,
    openvino.mend_for_openvino,  # these two replace composites
    tune_for_onnxruntime,
    *LEGALIZE,
    hide_near_norms,  # these two look for nodes that definitions and workarounds write too
    keep_residuals_apart,
    *CLEAN_UP,
    pack_weights(casts_int4=False),
)
_AFTER_FUSING: tuple[Pass, ...] = (
    optimization(multiply_integers),  # it takes the layers that need more than arranging
    *ARRANGE_QUANTIZED,
    keep_activations,  # these two look for the DequantizeLinear that arranging leaves
    widen_in_subgraphs,
    avoid_saturation,  # on the integer products that are left
    trust_extremes_with_nan,  # these two replace composites
    tune_for_onnxruntime,
    *LEGALIZE,
    compare_for_nan,  # these three look for nodes that definitions and workarounds write too
    hide_near_norms,
    keep_residuals_apart,
    *TIGHTEN_LOOPS,
    *CLEAN_UP,
    copy_constants_for_subgraphs,  # after folding, which makes equal constants one again
)
ONNXRUNTIME_PASSES = (
    *LINEARIZE_LOOPS,
    *FUSE,
    check_indices_from_sizes,  # GPUs run this graph too. Fusing takes out some lookups
    *_AFTER_FUSING,
    pack_weights(casts_int4=True),
)
ONNXRUNTIME_1_20_PASSES = (*LINEARIZE_LOOPS, *FUSE, *_AFTER_FUSING, pack_weights(casts_int4=False))
CUDA_PASSES: tuple[Pass, ...] = (
    *LINEARIZE_LOOPS,
    *FUSE,
    check_indices,  # after fusing, which takes out some lookups
    # CUDA's MatMulNBits never rounds its rows.
    *(step for step in _AFTER_FUSING if step not in (avoid_saturation, keep_activations)),
    pack_weights(casts_int4=True),
)
WEBGPU_PASSES: tuple[Pass, ...] = (
    *FUSE,
    check_indices,  # after fusing, which takes out some lookups
    *ARRANGE_QUANTIZED,
    keep_activations,  # these two look for the DequantizeLinear that arranging leaves
    widen_in_subgraphs,
    trust_extremes_with_nan,  # these two replace composites
    tune_for_onnxruntime,
    *LEGALIZE,
    webgpu.mend_for_webgpu,  # after the composites, whose definitions hold such nodes
    legalize,  # what the mending wrote
    compare_for_nan,  # after the workarounds, which write IsNaN too
    hide_near_norms,  # before a branch hides the mean from it
    skip_empty_operands,  # after the workarounds, which call the same kernels
    branch_round_empty_operands,
    legalize,  # what stands for the empty results
    *CLEAN_UP,
    copy_constants_for_subgraphs,  # after folding, which makes equal constants one again
    webgpu.branch_on_the_host,  # after every pass that reads an If, since no tensor is a string
    pack_weights(casts_int4=True),
)
CONTRIB_PASSES: tuple[Pass, ...] = (
    *LINEARIZE_LOOPS,
    *FUSE,
    check_indices_from_sizes,  # before its own operators hide the lookups
    optimization(attend_in_place),  # after fusing has found the rotary embeddings
    optimization(fuse_skip_norms),  # after fusing has found the norms
    optimization(use_block_kernels),  # before the weights are arranged for standard operators
    *_AFTER_FUSING,
    pack_weights(casts_int4=True),
)


def _onnxruntime(
    name: str, opset: int, passes: tuple[Pass, ...], *more_faults: str, kernels: str = "onnxruntime"
) -> Target:
    faulty = faults("onnxruntime", *more_faults)
    return Target(name, opset, passes, Kernels(kernels), faulty, onnxruntime.restriction)


#: The targets by name. Each is built when it is first asked for, since that reads its tables.
TARGETS: dict[str, Callable[[str], Target]] = {
    "onnxruntime": lambda name: _onnxruntime(name, 28, ONNXRUNTIME_PASSES),
    "onnxruntime-contrib": lambda name: _onnxruntime(name, 28, CONTRIB_PASSES),
    "onnxruntime-1.20": lambda name: _onnxruntime(
        name, 21, ONNXRUNTIME_1_20_PASSES, name, kernels=name
    ),
    # 22 is the newest opset that has passed there; at 28 a causal Attention node crashes.
    "onnxruntime-cuda": lambda name: _onnxruntime(name, 22, CUDA_PASSES, name),
    "webgpu": lambda name: Target(
        name,
        21,
        WEBGPU_PASSES,
        Kernels("onnxruntime"),
        # The provider's own Sigmoid is sound.
        faults("onnxruntime", name) - {("Sigmoid", torch.float32)},
        webgpu.restriction,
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
