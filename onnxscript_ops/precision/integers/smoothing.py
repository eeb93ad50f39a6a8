"""Moves the size of a product's largest input features into its weights, as SmoothQuant does.

One scale serves all the features of an input, so a few large ones leave the others no levels.
"""

from __future__ import annotations

import itertools

import torch

#: Smoothing costs a node, so it must be expected to shrink the error by this factor.
_LEAST_GAIN = 1.3
_MOST_ROWS = 1024


def factors(peaks: torch.Tensor, matrix: torch.Tensor) -> torch.Tensor | None:
    """What to divide each feature by, and to multiply its column by. None if that does not help.

    `peaks` has each feature's largest magnitude. None is enlarged: the samples may have missed it.
    """
    if not peaks.any() or not matrix.any():
        return None
    sizes = matrix.abs()
    columns, typical = sizes.amax(0), peaks[peaks > 0].median()
    columns = (columns / columns[columns > 0].median()).clamp(min=1)
    sizes = sizes[:: 1 + len(sizes) // _MOST_ROWS]
    squares, spread = sizes.square().sum(0), peaks.clamp(max=typical) / 3

    def noise(by: torch.Tensor) -> float:
        """The result's squared error, from the input's steps and from the weights'."""
        of_input = (1.5 * (peaks / by).max() / 255) ** 2 * (squares * by**2).sum()
        of_weights = ((sizes * by).amax(1) / 127).square().sum() * (spread / by).square().sum()
        return float(of_input + of_weights)

    excesses = [peaks / typical / n / room for n in (1, 2, 4) for room in (1, columns)]
    trials = itertools.product(excesses, (0.25, 0.5, 0.75, 1))
    best = min((excess.clamp(min=1) ** power for excess, power in trials), key=noise)
    return best if _LEAST_GAIN**2 * noise(best) < noise(torch.ones_like(best)) else None
