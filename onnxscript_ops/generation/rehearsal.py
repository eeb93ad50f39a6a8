"""Decodes with our steps in PyTorch, beside `model.generate`, before anything is exported.

A graph equals its step. But a model may do more between steps than a step knows of.
"""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor

from onnxscript_ops.errors import ExportError
from onnxscript_ops.generation import media, parts, steps, trials

_STEPS = 3


@torch.no_grad()
def hold(graphs: Mapping[str, steps.Step]) -> None:
    """Refuses a model that differs. If only padded rows do, the graph is to stop at padding."""
    decoder = parts.decoder_of(graphs)
    if not isinstance(decoder, parts.Decoder):
        return
    model = decoder.model
    for trial in trials.of(graphs):
        if (problem := _problem(graphs, decoder, trial)) is None:
            continue
        if len(trial.prompts) > 1:
            decoder.takes_padding = False
        elif trial.others:
            medium = next(
                x for x, token in decoder.placeholders.items() if token in trial.prompts[0]
            )
            raise media.refusal(model, medium, f"on {trial.name}, {problem}.")
        else:
            way_out = "call model.eval()" if model.training else "use export, in a loop of your own"
            raise ExportError(
                f"{type(model).__name__} cannot be exported for generation: {problem}.\n"
                f"  What to do: {way_out}."
            )


def _problem(
    graphs: Mapping[str, steps.Step], decoder: parts.Decoder, trial: trials.Trial
) -> str | None:
    if len(trial.prompts) > 1 and not decoder.settings.allows_padding:
        return None
    try:
        answer = trials.answer(decoder, trial, _STEPS)
    except Exception as error:
        return f"model.generate fails with {type(error).__name__}: {error}"
    device, settings = decoder.model.device, decoder.settings
    ids, mask = (x.to(device) for x in trial.padded(settings.runtimes_padding))
    past = decoder.empty_past(len(ids))
    for step, tokens in enumerate(answer.tokens.T):
        try:
            logits, *past = decoder(ids, mask, past, *_placed(graphs, ids, trial, step))
        except RuntimeError as error:
            return f"its cached step fails with {error}"
        last = mask[:, -logits.shape[1] :].sum(1) - 1 if decoder.all_logits else 0
        logits = decoder.scores.unbiased(logits[range(len(ids)), last])
        if (worst := trials.error(logits, answer, step).max()) > tolerance(decoder.model):
            return f"its logits differ from those of model.generate by {worst:.2g}"
        ids, mask = tokens[:, None].to(device), torch.nn.functional.pad(mask, (0, 1), value=1)
    return None


def tolerance(model: torch.nn.Module) -> float:
    """The error allowed in a rehearsal. Narrow types make the order of sums visible."""
    is_plain = all(
        type(x) is torch.nn.Parameter and x.dtype in (torch.float32, torch.float64)
        for x in model.parameters()
    )
    return 1e-3 if is_plain else 0.1


def _placed(
    graphs: Mapping[str, steps.Step], ids: Tensor, trial: trials.Trial, step: int
) -> list[Tensor]:
    if not isinstance(placer := graphs.get("embedding.onnx"), media.Placer):
        return []
    none = torch.zeros(0, placer.width, dtype=placer.model.dtype, device=ids.device)
    features = dict.fromkeys(placer.placeholders, none)
    for tower in graphs.values():
        if isinstance(tower, media.Tower) and step == 0 and tower.token in trial.prompts[0]:
            features[tower.medium] = tower(list(tower.example.values()))[0]
    return placer(ids, list(features.values()))
