"""The settings that the runtime lacks, applied to the logits in the graph."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from onnxscript_ops.generation.checks import require, scalar
from onnxscript_ops.generation.settings import Settings


class Scores(torch.nn.Module):
    """Applies the settings to the next token's logits alone, and not to those of the text."""

    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self.training, self.vocabulary = False, settings.vocabulary
        self.forced = settings["forced_bos_token_id"]
        self.removes_invalid = bool(settings["remove_invalid_values"])
        self.lacks_end = not settings.ends
        self.beams, self.shortest = settings["num_beams"], settings.search()["min_length"]
        self.barred_ends = [] if settings.beams_may_end else settings.ends
        biases = [(tokens[0], bias) for tokens, bias in settings.biases()]
        self.bias = self._sums(biases)
        self.suppressed = self._marks(settings["suppress_tokens"])
        self.suppressed_first = self._marks(settings["begin_suppress_tokens"])

    def _sums(self, terms: list[tuple[int, float]]) -> Tensor | None:
        sums = torch.zeros(self.vocabulary)
        for token, term in terms:
            if 0 <= token < self.vocabulary:
                sums[token] += term
        return sums if sums.any() else None

    def _marks(self, tokens: list[int] | None) -> Tensor | None:
        sums = self._sums([(token, 1) for token in tokens or ()])
        return None if sums is None else sums > 0

    def forward(self, logits: Tensor, seen: int, count: int, last: Tensor | None) -> Tensor:
        """The changed logits.

        `last` has each row's last position, if there are logits for others.
        """
        changed = self._changed(logits, seen, count)
        if last is not None and changed is not logits:
            is_last = torch.arange(count, device=logits.device) == last
            changed = torch.where(is_last[..., None], changed, logits)
        if self.barred_ends:
            changed = self._unless_a_beam_ends(changed, seen + count, last)
        return F.pad(changed, (0, 1), value=-torch.inf) if self.lacks_end else changed

    def _unless_a_beam_ends(self, logits: Tensor, length: int, last: Tensor | None) -> Tensor:
        """Check that no beam is about to end: no end token is among a row's `num_beams` best."""
        rows, _, width = logits.shape
        x = logits if last is None else logits.gather(1, last[..., None].expand(rows, 1, width))
        better = (x > x[..., self.barred_ends].amax(2, keepdim=True)).long().sum(2).amin()
        is_exempt = (scalar(rows) % self.beams != 0) | (scalar(length) < self.shortest)
        condition = f"no beam is about to end, under num_beams={self.beams}"
        return require(logits, (better >= self.beams) | is_exempt, condition)

    def unbiased(self, logits: Tensor) -> Tensor:
        """A row of the graph's logits as the model gave it, where it is not hidden."""
        logits = logits[:, : self.vocabulary]
        return logits if self.bias is None else logits - self.bias.to(logits)

    def _changed(self, x: Tensor, seen: int, count: int) -> Tensor:
        """The logits with the settings applied, in the order of transformers' processors."""
        # A prompt is the first call, or a later one with several tokens.
        is_first = (scalar(seen) == 0) | (scalar(count) > 1)
        if self.bias is not None:
            x = x + self.bias.to(x)
        if self.forced is not None:
            only = torch.where(torch.arange(self.vocabulary) == self.forced, 0.0, -torch.inf)
            is_forced = scalar(seen + count) == 1
            x = torch.where(is_forced, only.to(x), x)
            is_first = (is_first & ~is_forced) | (scalar(seen) == 1)
        if self.removes_invalid:
            x = x.nan_to_num()
        if self.suppressed is not None:
            x = x.masked_fill(self.suppressed.to(x.device), -torch.inf)
        if self.suppressed_first is not None:
            x = x.masked_fill(self.suppressed_first.to(x.device) & is_first, -torch.inf)
        return x
