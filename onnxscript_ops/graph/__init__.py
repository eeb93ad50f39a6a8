"""The vocabulary that translations are written in: typed tensors, sizes and ONNX's operators."""

from onnxscript_ops.graph.checks import require_equal
from onnxscript_ops.graph.complex import (
    Complex,
    abs_squared,
    bilinear,
    conj,
    convert,
    real_part,
)
from onnxscript_ops.graph.composites import composite
from onnxscript_ops.graph.context import assumes_finite, opset
from onnxscript_ops.graph.control import cond, loop
from onnxscript_ops.graph.dtypes import FLOATS, HALVES, INTEGERS, extremes, wide
from onnxscript_ops.graph.inference import broadcast_shape
from onnxscript_ops.graph.operators import op
from onnxscript_ops.graph.parts import Numeric, partwise
from onnxscript_ops.graph.reductions import (
    Axes,
    reduce_all,
    reduce_any,
    reduce_max,
    reduce_mean,
    reduce_min,
    reduce_prod,
    reduce_sum,
    rough_sum,
)
from onnxscript_ops.graph.shapes import (
    axes_of,
    axis_of,
    broadcast,
    expand,
    flatten,
    move_axis,
    permute,
    product,
    replaced,
    reshape,
    squeeze,
    transpose,
    unsqueeze,
)
from onnxscript_ops.graph.size import (
    Dim,
    Size,
    ceil_div,
    is_static,
    non_negative,
    size_max,
    size_min,
)
from onnxscript_ops.graph.slicing import (
    concat,
    flip,
    narrow,
    pad,
    slice_length,
    sliced,
    stack,
    take,
    take_along,
)
from onnxscript_ops.graph.tensor import Scalar, Tensor
from onnxscript_ops.graph.values import (
    arange,
    constant,
    full,
    full_like,
    isfinite,
    isinf,
    isnan,
    item,
    positions,
    where,
)
