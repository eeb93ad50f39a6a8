"""No operator fixes an axis that PyTorch lets vary."""

import copy
import itertools
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn

from onnxscript_ops import ExportError
from tests import support
from tests.support import DYNAMIC

GENERATOR = torch.Generator()
BILINEAR = nn.Bilinear(3, 3, 2)


def after_pooling(x):
    y = F.max_pool1d(F.avg_pool1d(x, 2), 2)
    return y[..., : y.shape[-1] // 2 + 1] if y.shape[-1] > 2 else y * y.shape[1]


def by_addresses(x):
    aliases = x, x.mT, x[..., 1:], x + 0
    return [x * (y.data_ptr() == x.data_ptr()) + (y.data_ptr() != x.data_ptr()) for y in aliases]


def with_ties(x):
    x = x.round().where(x < 1.5, torch.nan)
    return F.adaptive_max_pool2d(x, (None, x.shape[-1] // 2 + 1), return_indices=True)


MODELS = {
    "a pooling's result": after_pooling,
    "bilinear": lambda x: BILINEAR(x.mT, x.mT.cos()),
    "kron": lambda x: torch.kron(x[0], x[:, 0]),
    "histogramdd": lambda x: torch.histogramdd(x.mT, bins=[2, 3, 2]),
    "given edges": lambda x: torch.histogramdd(x.mT, bins=[torch.linspace(-2, 2, 4)] * 3)[0],
    "a count by NumPy": lambda x: x.flatten()[: int(np.prod(x.shape, dtype=np.int64) / 3)],
    "combinations": lambda x: [torch.combinations(x[0, 0], r, r == 2) for r in range(4)],
    "uneven gradient": lambda x: torch.gradient(
        x, spacing=[x[0, 0].exp().cumsum(0) + torch.arange(x.shape[2])], dim=[2], edge_order=2
    ),
    "even gradient": lambda x: torch.gradient(x, spacing=0.5, dim=(1, 2), edge_order=2),
    "masks of bytes": lambda x: (x[(x > 0).byte()], x[:, (x[0] > 0).byte()]),
    "addresses": by_addresses,
    "draws": lambda x: (
        torch.rand(*x.shape, generator=GENERATOR).floor()
        + torch.randn(x.shape, generator=GENERATOR).isfinite()
        + torch.randint(4, 5, x.shape, generator=GENERATOR)
    ),
    "a copied shape": lambda x: x[:1].expand(copy.deepcopy(list(x.shape))) + x,
    "adaptive maxima": with_ties,
    "adaptive means": lambda x: F.adaptive_avg_pool1d(x, x.shape[-1] // 3),
}


@pytest.mark.parametrize("name", MODELS)
def test_the_axes_stay_dynamic(name):
    options = {"dynamic": [{0: DYNAMIC, 2: DYNAMIC}], "assumptions": "refuse"}
    torch.manual_seed(0)
    others = [[randn(1, 3, 5)], [randn(4, 3, 19)]]
    support.check(MODELS[name], randn(2, 3, 8), replay=others, **options)


def test_an_axis_that_must_match_a_weight_is_fixed():
    with pytest.raises(ExportError, match="axis 1 .* needs it to be 3"):
        support.export(lambda x: BILINEAR(x, x), randn(2, 3), dynamic=[{0: DYNAMIC, 1: DYNAMIC}])


def test_windows_are_added_up_at_corners_from_a_list():
    def model(x):
        starts = [min(3 * i, x.shape[0] - 4) for i in range(math.ceil((x.shape[0] - 4) / 3) + 1)]
        total = torch.zeros_like(x)
        for start, left in itertools.product(starts, starts):
            total[start : start + 4, left : left + 4] += x[start : start + 4, left : left + 4].exp()
        return total

    others = [[randn(4, 4)], [randn(13, 15)]]
    support.check(model, randn(8, 9), replay=others, dynamic=True, assumptions="refuse")
