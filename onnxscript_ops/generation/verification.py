"""`verify=True`: decodes in onnxruntime-genai itself, beside `model.generate`."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import onnxruntime
import torch

from onnxscript_ops.errors import ExportError
from onnxscript_ops.generation import media, parts, rehearsal, steps, trials
from onnxscript_ops.precision.goal import Goal
from onnxscript_ops.verifier import Report, VerificationError
from onnxscript_ops.verifier.difference import Difference
from onnxscript_ops.verifier.reporting.findings import Run

_STEPS = 8


def require_the_runtime() -> None:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # stops its reports over the network
    try:
        import onnxruntime_genai  # noqa: F401
    except ImportError as error:
        raise ExportError(
            "verify=True decodes in onnxruntime-genai: pip install onnxruntime-genai."
        ) from error


def tolerance_for(model: torch.nn.Module, goal: Goal | None) -> float:
    """The error allowed in the trials. It is above the goal's, since the steps' errors add up."""
    return max(rehearsal.tolerance(model), 2 * goal.tolerance if goal else 0)


def verify(folder: Path, graphs: Mapping[str, steps.Step], tolerance: float | None = None) -> None:
    """Decode the trials, or raise VerificationError.

    `tolerance` is relative to the logits' size.
    """
    decoder, runs = parts.decoder_of(graphs), []
    tolerance = rehearsal.tolerance(decoder.model) if tolerance is None else tolerance
    takes_padding = getattr(decoder, "takes_padding", True) and decoder.settings.allows_padding
    for trial in trials.of(graphs):
        if len(trial.prompts) == 1 or takes_padding:
            answer = trials.answer(decoder, trial, _STEPS)
            try:
                difference = _difference(folder, graphs, trial, answer, tolerance)
            except RuntimeError as error:
                difference = Difference.total("run", f"fails: {error}")
            runs.append(Run(trial.name, {"logits": difference}))
    if not all(run.agrees for run in runs):
        raise VerificationError(Report("onnxruntime-genai", "model.generate", ok=False, runs=runs))


def _difference(
    folder: Path,
    graphs: Mapping[str, steps.Step],
    trial: trials.Trial,
    answer: trials.Answer,
    tolerance: float,
) -> Difference:
    import onnxruntime_genai as genai

    decoder = parts.decoder_of(graphs)
    ids = trial.padded(decoder.settings.runtimes_padding)[0]
    runtime = genai.Model(str(folder))
    parameters = genai.GeneratorParams(runtime)
    length = ids.shape[1] + answer.tokens.shape[1]
    parameters.set_search_options(batch_size=len(ids), max_length=length, **trials.GREEDY)
    generator = genai.Generator(runtime, parameters)
    for name, array in (kept := _other_inputs(folder, graphs, trial)).items():
        generator.set_model_input(name, array)
    generator.append_tokens(ids.numpy().astype(np.int32))
    is_live, ends = torch.ones(len(ids), dtype=torch.bool), torch.tensor(decoder.settings.ends)
    for step, expected in enumerate(answer.tokens.T):
        logits = decoder.scores.unbiased(torch.tensor(generator.get_logits()[:, -1]))
        if (worst := float(trials.error(logits, answer, step)[is_live].max())) > tolerance:
            return Difference("values", f"off by {worst:.2g} for new token {step + 1}", rms=worst)
        generator.generate_next_token()
        found, scores = torch.tensor(generator.get_next_tokens()).long(), answer.scores[:, step]
        # Between two tokens that tie within the tolerance either is right, and the row is over.
        behind = scores.amax(1) - scores[range(len(ids)), found.clamp_max(scores.shape[1] - 1)]
        spread = answer.logits[:, step].nan_to_num(0, 0, 0).square().mean(1).sqrt()
        if (is_live & ~(behind <= 2 * tolerance * spread)).any():
            detail = f"new token {step + 1} is {found.tolist()}, not {expected.tolist()}"
            return Difference.total("values", detail)
        is_live &= (found == expected) & ~torch.isin(expected, ends)
        if not is_live.any():
            break
    del kept  # the runtime does not copy the arrays
    return Difference()


def _other_inputs(
    folder: Path, graphs: Mapping[str, steps.Step], trial: trials.Trial
) -> dict[str, np.ndarray]:
    given = {name: x.cpu().contiguous().numpy() for name, x in trial.others.items()}
    for tower in graphs.values():
        if isinstance(tower, media.Tower) and tower.token in trial.prompts[0]:
            return given | {tower.medium.count: np.array([tower.count])}
    if not given or "input_features" in given:
        return given
    encoder = onnxruntime.InferenceSession(folder / "encoder.onnx")
    results = dict(zip((x.name for x in encoder.get_outputs()), encoder.run(None, given)))
    masks = {f"encoder_{name}": x for name, x in given.items() if name == "attention_mask"}
    return {name: x for name, x in results.items() if name.startswith("cross.")} | masks
