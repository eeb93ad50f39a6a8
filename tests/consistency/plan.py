"""Which trials a run makes of an overload. The choice depends only on its name and the seed."""

import copy
import dataclasses
import functools
import itertools
import random

from onnxscript_ops import targets
from tests.consistency import sources
from tests.consistency.calls import DTYPES, fingerprint
from tests.consistency.known import MODES, aten
from tests.consistency.trials import Trial, can_be_exported

#: The default run: how many samples are evaluated in an overload's first dtype, float32 as a rule.
#: Each other dtype has one.
FIRST_DTYPE_SAMPLES = 4
#: The full matrix: how many samples each combination of dtype, mode and opset has.
FULL_SAMPLES = {"eager": 8, "static": 3, "dynamic": 3}
#: Runtimes have got these wrong in one dtype or at one opset only, so every run has their matrix.
ALWAYS_IN_FULL = (
    aten.glu.default,
    aten.native_layer_norm.default,
    aten._native_batch_norm_legit.default,
    aten._native_batch_norm_legit_no_training.default,
)
FEW_SAMPLES = {"eager": 3, "static": 1, "dynamic": 1}
#: How many more samples of each dtype are tried, for a mode that has had no verdict.
SPARE_SAMPLES = 2


@dataclasses.dataclass(frozen=True)
class Selection:
    """What the command line asks for. An empty field means everything."""

    full: bool = False
    dtypes: tuple = ()
    modes: tuple = ()
    opsets: tuple = ()
    sample: str | None = None
    seed: int = 0

    @property
    def is_narrowed(self):
        return bool(self.dtypes or self.modes or self.opsets or self.sample)


class Plan:
    def __init__(self, op, selection, newest_opset):
        self.op, self.selection = op, selection
        self.dtypes, self.modes = selection.dtypes or DTYPES, selection.modes or MODES
        usual = (targets.DEFAULT_OPSET, targets.OLDEST_OPSET, 18, newest_opset)
        self.opsets = selection.opsets or usual
        self.every_opset = range(targets.OLDEST_OPSET, newest_opset + 1)
        self._streams = functools.cache(self._stream)

    def _stream(self, dtype):
        return itertools.tee(sources.calls(self.op, dtype, self.selection.seed), 1)[0]

    def calls(self, dtype, mode):
        """Each call is recorded once, however often this is asked."""
        found = copy.copy(self._streams(dtype))
        if self.selection.sample:
            found = (call for call in found if call.sample == self.selection.sample)
        return found if mode == "eager" else filter(can_be_exported, found)

    def batches(self):
        """Lists of trials that share a mode and an opset."""
        if self.selection.is_narrowed:
            chosen = self._matrix(FULL_SAMPLES)
        elif self.op in ALWAYS_IN_FULL:
            counts = FULL_SAMPLES if self.selection.full else FEW_SAMPLES
            chosen = itertools.chain(self._matrix(counts), self._other_opsets())
        else:
            chosen = self._matrix(FULL_SAMPLES) if self.selection.full else self._few()
        return [batch for batch in chosen if batch]

    def spares(self, mode):
        """Further trials, for a mode in which all that were chosen are untraceable."""
        for dtype in self.dtypes:
            for call in _first(self.calls(dtype, mode), SPARE_SAMPLES):
                yield Trial(call, mode, self.opsets[0])

    def _matrix(self, counts):
        for dtype, mode in itertools.product(self.dtypes, self.modes):
            count = counts[mode]
            calls = _first(self.calls(dtype, mode), count * len(self.opsets))
            for turn, opset in enumerate(self.opsets):  # other samples for each, while they last
                share = calls[turn * count : (turn + 1) * count] or calls[:count]
                yield [Trial(call, mode, opset) for call in share]

    def _other_opsets(self):
        calls = itertools.cycle(_first(self.calls(DTYPES[0], "dynamic"), len(self.every_opset)))
        for opset, call in zip(self.every_opset, calls):
            if opset not in self.opsets:
                yield [Trial(call, "dynamic", opset)]

    def _few(self):
        """Every dtype eagerly, with the opsets in turn; and each kind of export, of two samples."""
        dtypes = [dtype for dtype in self.dtypes if _first(self.calls(dtype, "eager"), 1)]
        if not dtypes:
            return
        calls = _first(self.calls(dtypes[0], "eager"), FIRST_DTYPE_SAMPLES)
        for call, opset in zip(itertools.cycle(calls), self.opsets):
            yield [Trial(call, "eager", opset)]
        for dtype in dtypes[1:]:
            call = next(self.calls(dtype, "eager"))
            yield [Trial(call, "eager", self._pick(self.opsets, dtype))]

        for mode in ("static", "dynamic"):
            two = (dtypes[0], self._pick(dtypes, f"{mode} dtype"))
            samples = [_first(self.calls(dtype, mode), 5) for dtype in two]
            calls = dict.fromkeys(max(reversed(each), key=_has_room) for each in samples if each)
            yield [Trial(call, mode, self._pick(self.opsets, mode)) for call in calls]

    def _pick(self, choices, purpose):
        return random.Random(fingerprint(self.op, purpose) + self.selection.seed).choice(choices)

    def matching(self, row):
        """Every trial that a row matches, among the samples that any run may choose."""
        opsets = [opset for opset in self.opsets if opset in (row.opsets or self.opsets)]
        most = max(FULL_SAMPLES.values()) * len(self.opsets)
        for mode, opset, dtype in itertools.product(self.modes, opsets, row.dtypes or self.dtypes):
            trials = (Trial(call, mode, opset) for call in self.calls(dtype, mode))
            if mode in (row.modes or self.modes):
                yield from itertools.islice(filter(row.matches, trials), most)


def _first(calls, count):
    return list(itertools.islice(calls, count))


def _has_room(call):
    """Whether there are smaller sizes to replay it at."""
    return any(x.numel() > 2 for x in call.tensors)
