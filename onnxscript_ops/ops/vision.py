"""torchvision's detection operators. They are registered once torchvision has defined them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import torch

from onnxscript_ops.graph import (
    Dim,
    Tensor,
    arange,
    composite,
    concat,
    constant,
    flatten,
    full,
    isnan,
    item,
    loop,
    op,
    reduce_any,
    reduce_max,
    reduce_min,
    reshape,
    take,
    where,
    wide,
)
from onnxscript_ops.numerics import sliding
from onnxscript_ops.numerics.ordering import sort
from onnxscript_ops.numerics.resampling import TRIANGLE, blend, clamped, neighbours
from onnxscript_ops.registry import WIDE, implements, when_defined

F = TypeVar("F", bound=Callable[..., Any])


def _torchvision(name: str, **options: Any) -> Callable[[F], F]:
    def register(function: F) -> F:
        @when_defined(f"torchvision::{name}")
        def once_defined(packet: Any) -> None:
            implements(packet.default, **options)(function)

        return function

    return register


@_torchvision("nms")
def nms(dets: Tensor, scores: Tensor, iou_threshold: float) -> Tensor:
    dets, scores = dets.to(wide(dets.dtype)), scores.to(wide(scores.dtype))
    # ONNX would turn an inverted box round. For torchvision it overlaps nothing.
    low, high = dets[:, :2], op.Max(dets[:, :2], dets[:, 2:])
    if dets.dtype != torch.float32 or not 0 <= iou_threshold <= 1:
        return _greedy(low, high, scores, iou_threshold)
    boxes, ranks = concat([low, high], 1), where(isnan(scores), torch.inf, scores)
    # torchvision compares a float32 overlap with a float64 threshold.
    limit = torch.tensor([iou_threshold], dtype=torch.float32, device="cpu")
    limit = limit if limit.item() <= iou_threshold else limit.nextafter(torch.zeros_like(limit))
    most = [dets.shape[0]]
    return op.NonMaxSuppression(boxes[None], ranks[None, None], most, limit, shape=[None, 3])[:, 2]


def _greedy(low: Tensor, high: Tensor, scores: Tensor, threshold: float) -> Tensor:
    """Keep the best box that is left and drop those that overlap it, until none is left."""
    order = sort(scores, 0, True)[1]
    low, high, count = take(low, order, 0), take(high, order, 0), order.shape[0]
    numbers, areas = arange(count), _area(high - low)

    def keep_best(step: Tensor, left: Tensor) -> list[Tensor]:
        best = reduce_min(where(left, numbers, count))
        shared = _area(op.Max(op.Min(high, high[best]) - op.Max(low, low[best]), 0))
        overlap = (shared / (areas + areas[best] - shared)).to(torch.float64)
        return [left & (numbers != best) & ~(overlap > threshold), order[best]]

    return loop(None, keep_best, [full([count], True, torch.bool)], proceed=reduce_any)[1]


def _area(sides: Tensor) -> Tensor:
    return sides[:, 0] * sides[:, 1]


def _each_region(x: Tensor, rois: Tensor, body: Callable[..., list[Tensor]]) -> list[Tensor]:
    """Stack `body(image, box)` over the regions."""

    def region(step: Tensor) -> list[Tensor]:
        roi = rois[step]
        return body(x[roi[0].to(torch.int64)], roi[1:])

    return loop(rois.shape[0], region, [])


@_torchvision("roi_align", compute=WIDE)
def roi_align(
    x: Tensor,
    rois: Tensor,
    spatial_scale: float,
    pooled_height: int,
    pooled_width: int,
    sampling_ratio: int,
    aligned: bool,
) -> Tensor:
    sizes = pooled_height, pooled_width
    return _aligned(
        x, rois, scale=spatial_scale, sizes=sizes, ratio=sampling_ratio, centred=aligned
    )


def _pooled(x: Tensor, rois: Tensor, *others: Tensor, sizes: Any, **settings: Any) -> Any:
    return [(x.dtype, [rois.shape[0], x.shape[1], *sizes])]


@composite("AlignedRegions", _pooled)
def _aligned(
    x: Tensor, rois: Tensor, *, scale: float, sizes: Any, ratio: int, centred: bool
) -> Tensor:
    return op.RoiAlign(
        x,
        rois[:, 1:] * scale,  # as an attribute it would be rounded to float32
        rois[:, 0].to(torch.int64),
        output_height=sizes[0],
        output_width=sizes[1],
        sampling_ratio=max(ratio, 0),
        coordinate_transformation_mode="half_pixel" if centred else "output_half_pixel",
        shape=[rois.shape[0], x.shape[1], *sizes],
    )


@_aligned.without("RoiAlign")
def _aligned_by_taps(
    x: Tensor, rois: Tensor, *, scale: float, sizes: Any, ratio: int, centred: bool
) -> Tensor:
    def align(image: Tensor, box: Tensor) -> list[Tensor]:
        box = box * scale - (0.5 if centred else 0)
        for axis, count in enumerate(sizes, 1):
            start, extent = box[2 - axis], box[4 - axis] - box[2 - axis]
            size = (extent if centred else op.Max(extent, 1)) / count
            image = blend(image, axis, *_bin_taps(start, size, count, ratio, image.shape[axis]))
        return [image]

    return reshape(_each_region(x, rois, align)[0], [rois.shape[0], x.shape[1], *sizes])


def _bin_taps(
    start: Tensor, size: Tensor, count: Dim, sampling_ratio: int, length: Dim
) -> tuple[Tensor, Tensor]:
    """Indices and weights that average evenly spread samples in each of `count` bins."""
    wanted = constant(sampling_ratio, size.dtype) if sampling_ratio > 0 else op.Ceil(size)
    samples = op.Max(wanted, 1)
    within = (arange(item(samples.to(torch.int64))).to(size.dtype) + 0.5) * size / samples
    source = start + arange(count).to(size.dtype)[:, None] * size + within
    counted = (source >= -1) & (source <= length) & (wanted > 0)
    index, weights = neighbours(source, TRIANGLE)
    weights = where(counted[..., None], weights / samples, 0)
    return flatten(clamped(index.to(torch.int64), length - 1), 1), flatten(weights, 1)


@_torchvision("roi_pool", compute=WIDE)
def roi_pool(
    x: Tensor, rois: Tensor, spatial_scale: float, pooled_height: int, pooled_width: int
) -> tuple[Tensor, Tensor]:
    _, channels, height, width = x.shape
    shape = [rois.shape[0], channels, pooled_height, pooled_width]
    lowest, total = torch.finfo(torch.float32).min, height * width

    def pool(image: Tensor, box: Tensor) -> list[Tensor]:
        scaled = box * spatial_scale
        corners = op.Sign(scaled) * op.Floor(abs(scaled) + 0.5)
        rows = _bins(corners[1], corners[3], pooled_height, height)[:, :, None]
        columns = _bins(corners[0], corners[2], pooled_width, width)
        # Across first, as (channel, row, bin, column); then down, as (channel, bin, row, bin).
        candidates = where(columns & (image > lowest)[:, :, None], image[:, :, None], lowest)
        across = reduce_max(candidates, 3)
        places = sliding.numbered([height, 1, width])
        places = sliding.first_place(candidates == across[..., None], places, [3], total)
        candidates = where(rows, across[:, None], lowest)
        best = reduce_max(candidates, 2)
        place = sliding.first_place(candidates == best[:, :, None], places[:, None], [2], total)
        filled = reduce_any(rows, 1) & reduce_any(columns, 1)
        return [where(filled, best, 0), where(best > lowest, place, -1)]

    maxima, places = (reshape(y, shape) for y in _each_region(x, rois, pool))
    return _region_maxima(x, rois, maxima, sizes=shape[2:], scale=spatial_scale), places


@composite("RegionMaxima", _pooled)
def _region_maxima(x: Tensor, rois: Tensor, by_loop: Tensor, *, sizes: Any, scale: float) -> Tensor:
    return op.MaxRoiPool(x, rois, pooled_shape=sizes, spatial_scale=scale, shape=by_loop.shape)


_region_maxima.without("MaxRoiPool")(lambda x, rois, by_loop, **settings: by_loop)


def _bins(first: Tensor, last: Tensor, count: Dim, length: Dim) -> Tensor:
    """Whether each bin holds each pixel of an axis."""
    size = op.Max(last - first + 1, 1) / count
    number, pixel = arange(count).to(size.dtype)[:, None], arange(length).to(size.dtype) - first
    return (pixel >= op.Floor(number * size)) & (pixel < op.Ceil((number + 1) * size))


@_torchvision("deform_conv2d", compute=WIDE)
def deform_conv2d(
    x: Tensor,
    weight: Tensor,
    offset: Tensor,
    mask: Tensor,
    bias: Tensor,
    stride_h: int,
    stride_w: int,
    pad_h: int,
    pad_w: int,
    dilation_h: int,
    dilation_w: int,
    groups: int,
    offset_groups: int,
    use_mask: bool,
) -> Tensor:
    return op.DeformConv(
        *(x, weight, offset, bias, mask if use_mask else None),
        strides=[stride_h, stride_w],
        pads=[pad_h, pad_w] * 2,
        dilations=[dilation_h, dilation_w],
        group=groups,
        offset_group=offset_groups,
        shape=[x.shape[0], weight.shape[0], *offset.shape[2:]],
    )
