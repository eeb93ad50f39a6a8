"""A model that is called once, with or without a head, as one graph."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from onnxscript_ops.pretrained.calling import first_call
from onnxscript_ops.pretrained.checkpoint import Checkpoint
from onnxscript_ops.pretrained.errors import CheckpointError
from onnxscript_ops.pretrained.inputs import Batch
from onnxscript_ops.pretrained.parts import Call, Part, varying_axes
from onnxscript_ops.verifier.errors import one_line

#: Added to a picture's height and width. Many models take only multiples of their stride.
_OTHER_SIZES = ((32, 64), (-21, 11))
_OF_TEXT = ("input_ids", "attention_mask", "token_type_ids")


class Forward(torch.nn.Module):
    def __init__(self, checkpoint: Checkpoint, inputs: Sequence[str]) -> None:
        super().__init__()
        self.model, self.pooling, self.training = checkpoint.model, checkpoint.pooling, False
        self.inputs = list(inputs)
        self.outputs: list[str] = []
        self.options = {"use_cache": False} if "use_cache" in checkpoint.accepted else {}

    def forward(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        results = self.results(dict(zip(self.inputs, tensors)))
        return [results[name] for name in self.outputs]

    def results(self, batch: Batch) -> Batch:
        """The model's results, under transformers' names. One with a head gives only the head's."""
        result = self.model(**batch, **self.options, return_dict=True)
        if not isinstance(result, Mapping):
            raise TypeError(f"it gives a {type(result).__name__}, whose parts have no names")
        found = {name: x for name, x in result.items() if isinstance(x, Tensor) and x.ndim}
        if self.pooling is not None:
            tokens = next(iter(found.values()))
            pooled = self.pooling(tokens, batch["attention_mask"])
            return {"last_hidden_state": tokens, "sentence_embedding": pooled}
        if any("logits" in name for name in found):
            return {name: x for name, x in found.items() if "hidden_state" not in name}
        return found


def part(checkpoint: Checkpoint, batches: list[Batch], sample_count: int) -> Part:
    model = checkpoint.model
    if checkpoint.architecture.endswith("ForMultipleChoice"):
        batches = [_as_choices(batch, 1 + index % 3) for index, batch in enumerate(batches, 1)]
    module = Forward(checkpoint, list(batches[0]))
    lacks_padding = getattr(model.config.get_text_config(), "pad_token_id", None) is None
    if lacks_padding and _takes_only_one_row(module, batches[0]):
        checkpoint.notes.append("The model has no padding token, so it takes one text at a time.")
        batches = [{name: x[:1] for name, x in batch.items()} for batch in batches]
    module.outputs = checkpoint.trained(lambda: _results(checkpoint, module, batches[0]))

    def call(batch: Batch, is_sample: bool = True) -> Call:
        results = first_call(module, list(batch.values()))
        return Call(batch, dict(zip(module.outputs, results)), is_sample)

    calls = [call(batch, index < sample_count) for index, batch in enumerate(batches)]

    def if_taken(trials: list[Batch]) -> list[Call]:
        taken = []
        for batch in trials:
            with contextlib.suppress(Exception):  # this is how a model says that it does not
                taken.append(call(batch))
        return taken

    calls += if_taken(_with_more_texts(batches))
    fixed = Part("model", module, varying_axes([each.inputs for each in calls]), calls)
    others = if_taken(_at_other_sizes(batches))
    axes = varying_axes([each.inputs for each in calls + others])
    return Part("model", module, axes, calls + others, fixed if axes != fixed.axes else None)


def _as_choices(batch: Batch, rows: int) -> Batch:
    return {name: torch.stack([x.roll(n, 0) for n in range(rows)]) for name, x in batch.items()}


def _takes_only_one_row(module: Forward, batch: Batch) -> bool:
    try:
        first_call(module.results, batch)
    except Exception as error:
        return "padding token" in str(error)
    return False


def _results(checkpoint: Checkpoint, module: Forward, batch: Batch) -> Batch:
    try:
        return first_call(module.results, batch)
    except Exception as error:
        raise CheckpointError(
            f"{checkpoint.architecture} fails on its processor's {', '.join(batch)} "
            f"({one_line(error)}): choose another --task, or give onnxscript_ops.export an example."
        ) from error


def _with_more_texts(batches: list[Batch]) -> list[Batch]:
    """A batch with more texts than pictures or sounds, for a model such as CLIP."""
    texts = {name: x for name, x in batches[2].items() if name in _OF_TEXT}
    return (
        [batches[0] | texts] if "input_ids" in texts and texts.keys() != batches[0].keys() else []
    )


def _at_other_sizes(batches: list[Batch]) -> list[Batch]:
    """Batches with pictures of other sizes, since a processor may crop all to one size."""
    batch = batches[1]
    if "pixel_values" not in batch or batch["pixel_values"].ndim != 4:
        return []

    def resized(x: Tensor, more: tuple[int, int]) -> Tensor:
        size = [max(have + extra, 1) for have, extra in zip(x.shape[-2:], more)]
        planes = torch.nn.functional.interpolate(x.reshape(1, -1, *x.shape[-2:]).float(), size)
        return planes.reshape(*x.shape[:-2], *size).to(x.dtype)

    return [
        {name: resized(x, more) if name.startswith("pixel_") else x for name, x in batch.items()}
        for more in _OTHER_SIZES
    ]
