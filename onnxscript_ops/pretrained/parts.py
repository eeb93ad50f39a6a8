"""One graph of a folder: what computes it, and the calls that it is exported and checked on."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import torch

from onnxscript_ops.precision.goal import Goal
from onnxscript_ops.pretrained.inputs import Batch

#: For each input, the names of its dynamic axes.
Axes = dict[str, dict[int, str]]


@dataclasses.dataclass(frozen=True)
class Call:
    """Inputs, and PyTorch's outputs for them.

    Only a float32 graph is checked on a call that is no sample.
    """

    inputs: Batch
    outputs: Batch
    is_sample: bool = True


@dataclasses.dataclass
class Part:
    """One graph. `module` maps a list of inputs to one of outputs, and `calls[0]` is the example.

    `plainer` is the same graph with fewer dynamic axes, for when this one is refused.
    """

    name: str
    module: torch.nn.Module
    axes: Axes
    calls: list[Call]
    plainer: Part | None = None
    #: With a cache, a narrow graph is held to its logits alone, which show the cache's error too.
    has_cache: bool = False


def held_to(calls: Sequence[Call], goal: Goal) -> list[Call]:
    return [call for call in calls if call.is_sample or goal.precision.startswith("float")]


def varying_axes(batches: Sequence[Batch]) -> Axes:
    """The axes in which the batches differ. Two that are always equal get one name."""
    axes: Axes = {}
    names: dict[tuple[int, ...], str] = {}
    for name, example in batches[0].items():
        axes[name] = {}
        for axis in range(example.ndim):
            sizes = tuple(batch[name].shape[axis] for batch in batches)
            if len(set(sizes)) == 1:
                continue
            label = _label(name, axis, example.ndim)
            # Transformers.js gives a picture's mask at a size of its own.
            is_apart = label in ("height", "width")
            if not is_apart and sizes in names:
                label = names[sizes]
            elif any(label in taken.values() for taken in axes.values()):
                label = f"{name}_{label}"
            axes[name][axis] = label
            if not is_apart:
                names[sizes] = label
    return axes


def _label(name: str, axis: int, rank: int) -> str:
    if axis == 0:
        return "batch_size"
    if name.startswith("pixel") and axis >= rank - 2:
        return "width" if axis == rank - 1 else "height"
    return "num_choices" if name == "input_ids" and axis < rank - 1 else "sequence_length"
