"""Distances and losses, where OpInfo's small samples do not reach."""

import pytest
import torch
import torch.nn.functional as F

from tests.support import DYNAMIC, check, export, op_types, run

DIRECT = "donot_use_mm_for_euclid_dist"


def test_euclidean_cdist_holds_no_tensor_of_differences():
    program = export(torch.cdist, torch.randn(100, 32), torch.randn(90, 32))
    ranks = {len(value.shape) for node in program.model.graph for value in node.outputs}
    assert max(ranks) <= 2
    assert op_types(program)["MatMul"] == 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_euclidean_cdist_is_accurate_for_close_points_far_from_the_origin(dtype):
    x = (100 + torch.randn(60, 32)).to(dtype)
    y = torch.cat([x, x + 0.01 * torch.randn_like(x)])
    (actual,) = run(export(torch.cdist, x, y), x, y)
    expected = torch.cdist(x.double(), y.double(), compute_mode=DIRECT).to(dtype)
    torch.testing.assert_close(actual, expected, rtol=1e-6, atol=0)


@pytest.mark.parametrize("width", [3, 9])
def test_distances_of_any_number_of_points(width):
    orders = (0, 1, 2, 3, torch.inf)

    def model(x, y):
        return *(
            torch.cdist(x, y, p, DIRECT if p != 2 else "use_mm_for_euclid_dist_if_necessary")
            for p in orders
        ), F.pdist(y)

    def make(batch, n, m):
        return torch.randn(batch, n, width), torch.randn(m, width)

    infinite = make(2, 3, 4)
    infinite[0][0, 1, 2] = torch.inf
    more = [make(1, 1, 1), make(2, 0, 3), make(0, 2, 3), make(3, 20, 7), infinite]
    check(model, *make(2, 4, 5), dynamic=[{0: DYNAMIC, 1: DYNAMIC}, {0: DYNAMIC}], replay=more)


def test_cross_entropy_with_masked_classes_and_ignored_samples():
    def model(x, target, weight):
        plain = [F.cross_entropy(x, target, reduction=r) for r in ("none", "mean", "sum")]
        return *plain, F.cross_entropy(x.clamp(min=-9), target, weight, label_smoothing=0.1)

    def make(samples, ignored, classes=5):  # with weights and smoothing, PyTorch fixes the classes
        x, target = torch.randn(samples, classes), torch.randint(1, classes, (samples,))
        x[:, 0], target[:ignored] = -torch.inf, -100
        return x, target, torch.rand(classes)

    more = [make(1, 0), make(3, 3), make(0, 0), make(50, 7)]
    check(model, *make(6, 2), dynamic=True, replay=more)


def test_binary_cross_entropy_at_its_extremes():
    logits, target = torch.cartesian_prod(
        torch.tensor([-1e4, -30.0, 0.0, 30.0, 1e4]), torch.tensor([0.0, 0.3, 1.0])
    ).unbind(1)

    def model(x, p, target):
        from_logits = F.binary_cross_entropy_with_logits(x, target, reduction="none")
        return from_logits, F.binary_cross_entropy(p, target, reduction="none")

    check(model, logits, logits.sigmoid(), target)


@pytest.mark.parametrize("concatenated", [False, True])
def test_ctc_loss_serves_any_lengths(concatenated):
    def model(*given):
        mean = F.ctc_loss(*given, blank=3, zero_infinity=True)
        return mean, F.ctc_loss(*given, blank=3, reduction="none")

    def make(frames, lengths):
        rows = torch.randint(3, (len(lengths), max(lengths) + 1))
        targets = torch.cat([row[:n] for row, n in zip(rows, lengths)]) if concatenated else rows
        log_probs = torch.randn(max(frames), len(frames), 4).log_softmax(2)
        return log_probs, targets, torch.tensor(frames), torch.tensor(lengths)

    # The second has too few frames for its labels, and the third has no labels.
    more = [make([1], [1]), make([2, 9], [4, 3]), make([3, 0], [0, 0]), make([80, 61], [20, 25])]
    check(model, *make([12, 9, 10], [4, 0, 2]), dynamic=True, replay=more, rtol=1e-5, atol=1e-5)


def test_capturing_leaves_pytorchs_own_kernels_in_place():
    x = torch.randn(3, 8)
    before = x.cov()
    program = export(torch.cov, x)
    with torch._dispatch.python.enable_python_dispatcher():
        torch.testing.assert_close(program.exported_program.module()(x), before)


@pytest.mark.skipif(not hasattr(F, "linear_cross_entropy"), reason="new in PyTorch 2.13")
@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
def test_chunked_linear_cross_entropy(reduction):
    options = torch.nn.LinearCrossEntropyOptions(batch_chunk_size=2)

    def model(x, matrix, target, weight):
        return F.linear_cross_entropy(
            x, matrix, target, weight=weight, reduction=reduction, options=options
        )

    check(
        model, torch.randn(5, 4), torch.randn(3, 4), torch.tensor([2, -100, 0, 1, 2]), torch.rand(3)
    )


@pytest.mark.skipif(not hasattr(F, "linear_cross_entropy"), reason="new in PyTorch 2.13")
@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_the_gradients_that_the_chunked_loss_prepares(reduction):
    from torch.nn.modules.linear_cross_entropy import _linear_cross_entropy_batch_chunked as loss

    def model(*tensors):
        return loss(*tensors, reduction, 1, 0.0, 2, "accurate", torch.float32, *[True] * 4)

    target = torch.tensor([2, 1, 0, 1, 2])
    check(model, torch.randn(5, 4), torch.randn(3, 4), target, torch.randn(3), torch.rand(3))
