"""Prompts to try a folder on, and what `model.generate` makes of them."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
from collections.abc import Mapping

import torch
from torch import Tensor
from transformers import GenerationMixin

from onnxscript_ops.generation import media, parts, steps
from onnxscript_ops.generation.caches import History

_LENGTHS = (7, 3)
#: Drawn tokens and beams cannot be compared step by step.
GREEDY = {"do_sample": False, "num_beams": 1, "num_return_sequences": 1}
#: Settings that are cleared for greedy search, where transformers would remark on them, and the
#: limits of length.
_CLEARED = """temperature top_k top_p min_p top_h typical_p epsilon_cutoff eta_cutoff early_stopping
length_penalty max_new_tokens forced_eos_token_id cache_implementation use_mtp
prompt_lookup_num_tokens assistant_early_exit prefill_chunk_size""".split()


@dataclasses.dataclass
class Trial:
    name: str
    #: The decoder's prompts, each without padding.
    prompts: list[list[int]]
    #: The inputs of the encoder or the towers.
    others: dict[str, Tensor] = dataclasses.field(default_factory=dict)

    def padded(self, token: int, *, left: bool = False) -> tuple[Tensor, Tensor]:
        """The ids and their mask."""
        length = max(map(len, self.prompts))

        def filled(rows: list[list[int]], filler: int) -> Tensor:
            gaps = [[filler] * (length - len(row)) for row in rows]
            return torch.tensor([y + x if left else x + y for x, y in zip(rows, gaps)])

        return filled(self.prompts, token), filled([[1] * len(x) for x in self.prompts], 0)


@dataclasses.dataclass
class Answer:
    tokens: Tensor
    #: The logits by batch, step and token, as the model gave them and as its settings left them.
    logits: Tensor
    scores: Tensor


def of(graphs: Mapping[str, steps.Step]) -> list[Trial]:
    decoder = parts.decoder_of(graphs)
    settings = decoder.settings
    if isinstance(encoder := graphs.get("encoder.onnx"), steps.Encoder):
        starts = settings["decoder_start_token_id"], settings["bos_token_id"], 0
        start = next(x for x in starts if isinstance(x, int))
        return [Trial("one input", [[start]], {k: x[:1] for k, x in encoder.example.items()})]
    config = decoder.model.config
    special = {
        x for name, x in config.to_dict().items() if "token_i" in name and isinstance(x, int)
    }
    special |= {settings.filler, *settings.ends}
    plain = [x for x in range(3, min(settings.vocabulary, 1000)) if x not in special] or [0]
    room = max(2, settings.context // 2)
    long, short = (
        [plain[(37 * i + n) % len(plain)] for i in range(min(n, room))] for n in _LENGTHS
    )
    # A batch of two would look like beams.
    batch = [long, short] + [short] * (settings["num_beams"] == 2)
    found = [Trial("one prompt", [long]), Trial("a padded batch", batch)]
    for tower in graphs.values():
        if isinstance(tower, media.Tower):
            prompt = short + [tower.token] * tower.count + long
            found.append(
                Trial(f"a prompt with {tower.medium.name} features", [prompt], tower.example)
            )
    return found


def answer(decoder: parts.Decoder | parts.CrossDecoder, trial: Trial, count: int) -> Answer:
    """Up to `count` greedy tokens, under the model's other settings."""
    model, settings = copy.copy(decoder.model), decoder.settings
    ids, mask = (x.to(model.device) for x in trial.padded(settings.filler, left=True))
    model.generation_config = config = copy.deepcopy(settings.given)
    vars(config).update(dict.fromkeys(_CLEARED), **GREEDY, pad_token_id=settings.filler)
    if ids.shape[1] <= (short := getattr(decoder, "short_context", None) or 0):
        count = min(count, short + 1 - ids.shape[1])  # the graph may stop beyond it
    config.max_length = min(ids.shape[1] + count, max(settings.context, ids.shape[1] + 1))
    config.use_cache = not isinstance(decoder.layout, History)
    if isinstance(decoder, parts.Decoder):
        marks = media.marks(decoder, ids, decoder.placeholders) if trial.others else {}
        inputs = {"input_ids": ids, "attention_mask": mask, **marks}
    else:
        inputs = {"decoder_input_ids": ids}
    wanted = {"output_logits": True, "output_scores": True, "return_dict_in_generate": True}
    # Whisper's own `generate` would choose the prompt.
    with _any_placeholder(decoder):
        result = GenerationMixin.generate(model, **inputs, **trial.others, **wanted)
    logits, scores = (torch.stack(x, 1).float().cpu() for x in (result.logits, result.scores))
    return Answer(result.sequences[:, -logits.shape[1] :].cpu(), logits, scores)


def _any_placeholder(decoder: steps.Step) -> contextlib.AbstractContextManager[object]:
    """Clamp the ids that the model looks up, since its table may lack a placeholder's row."""
    if not getattr(decoder, "placeholders", None):
        return contextlib.nullcontext()
    table = decoder.model.get_input_embeddings()
    return table.register_forward_pre_hook(lambda _, x: x[0].clamp_max(table.num_embeddings - 1))


def error(found: Tensor, answer: Answer, step: int) -> Tensor:
    """For each row, how far the logits are from the model's, relative to their spread."""
    expected, found = answer.logits[:, step], found.float().cpu()[:, : answer.logits.shape[2]]
    # What the settings hide or force is seen in the choice of a token.
    counts = (answer.scores[:, step] > torch.finfo().min) & expected.isfinite()
    counts &= counts.sum(1, keepdim=True) > 1
    off, size = ((x.where(counts, 0)).norm(dim=1) for x in (found - expected, expected))
    return (off / size.clamp_min(1e-30)).nan_to_num(torch.inf)
