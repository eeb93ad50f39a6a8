"""How far a result is from the expected one, and how far rounding alone could put it."""

from __future__ import annotations

import dataclasses
import math
import re

import torch

from onnxscript_ops import runtimes

_RELATIVE_TOLERANCE = {
    torch.float64: 1e-7,
    torch.float32: 1e-4,
    torch.float16: 1e-2,
    torch.bfloat16: 5e-2,
}
_BITS = {
    torch.float64: torch.int64,
    torch.float32: torch.int32,
    torch.float16: torch.int16,
    torch.bfloat16: torch.int16,
}
_SMALLEST_MASK, _GAP = 64, 16
# The start of ONNX Runtime's messages, which says nothing and names a temporary file.
_PREAMBLE = re.compile(r"\[ONNXRuntimeError\] : \d+ : \w+ : |Load model from .*? failed:")
_SYMPTOMS = {
    runtimes.LoadError: ("load", "does not load"),
    runtimes.RunError: ("run", "does not run"),
    runtimes.CrashError: ("crash", "crashes"),
    runtimes.HangError: ("hang", "hangs"),
}


@dataclasses.dataclass(frozen=True)
class Tolerance:
    """An element agrees within `atol + rtol * |expected|`. Integers and booleans must be equal.

    By default `rtol` follows the dtype, and `atol` is `rtol` times the tensor's typical magnitude.
    """

    rtol: float | None = None
    atol: float | None = None

    @property
    def explicit(self) -> bool:
        return self.rtol is not None or self.atol is not None

    def bounds(self, expected: torch.Tensor, typical: float | None = None) -> tuple[float, float]:
        """(rtol, atol) for this tensor, whose typical magnitude may be known already."""
        if not expected.is_floating_point():
            return 0.0, 0.0
        rtol = _RELATIVE_TOLERANCE.get(expected.dtype, 0.0) if self.rtol is None else self.rtol
        typical = typical_magnitude(expected) if typical is None else typical
        return rtol, rtol * typical if self.atol is None else self.atol


@dataclasses.dataclass(frozen=True)
class Difference:
    """The size of an error. Relative errors are to `|expected|` plus the typical magnitude."""

    symptom: str = ""  # none, or: values, shape, dtype, load, run, crash, hang, stop
    detail: str = "equal"
    absolute: float = 0.0  # of the worst element
    relative: float = 0.0  # of the worst element
    mean: float = 0.0  # relative, over all elements, each counted as 1 at most
    rms: float = 0.0  # likewise

    @property
    def agrees(self) -> bool:
        return not self.symptom

    @property
    def gave_results(self) -> bool:
        return self.symptom in ("", "values", "shape", "dtype")

    @classmethod
    def total(cls, symptom: str, detail: str) -> Difference:
        """A difference that cannot be measured element by element, such as a failure to run."""
        return cls(symptom, detail, math.inf, math.inf, math.inf, math.inf)

    @classmethod
    def of_failure(cls, failure: runtimes.RuntimeFailure) -> Difference:
        symptom, words = _SYMPTOMS[type(failure)]
        return cls.total(symptom, f"{words}: {_PREAMBLE.sub('', str(failure))}")


def worst(differences: list[Difference]) -> Difference:
    return max(differences, key=lambda d: (not d.agrees, d.relative), default=Difference())


def describe(tensor: torch.Tensor) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"


def typical_magnitude(tensor: torch.Tensor) -> float:
    """The root mean square, leaving out NaN, infinity, and masks such as -1e9."""
    magnitude = _wide(tensor).abs().flatten()
    if len(magnitude) and not magnitude.max() < _SMALLEST_MASK:
        limit = torch.finfo(tensor.dtype).max / 2 if tensor.is_floating_point() else math.inf
        magnitude = _without_masks(magnitude[magnitude < limit])
    largest = magnitude.max().item() if len(magnitude) else 0.0
    if not largest:
        return 0.0
    return (
        largest * torch.linalg.vector_norm(magnitude / largest).item() / math.sqrt(len(magnitude))
    )


def _without_masks(magnitude: torch.Tensor) -> torch.Tensor:
    """The magnitudes without those of masks, which are large and far above all others."""
    while len(magnitude) and (largest := magnitude.max()) >= _SMALLEST_MASK:
        is_large = magnitude > largest / _GAP
        rest = magnitude[~is_large]
        if not len(rest) or rest.max() * _GAP > magnitude[is_large].min():
            break
        if not rest.any():  # zeros have no scale of their own
            return magnitude.clamp(max=1)
        magnitude = rest
    return magnitude


def measure_form(actual: torch.Tensor, expected: torch.Tensor) -> Difference:
    """Compare only dtype and shape, which is all that can be asked of a random result."""
    if actual.dtype == expected.dtype and actual.shape == expected.shape:
        return Difference(detail="random, so only dtype and shape were compared")
    symptom = "shape" if actual.dtype == expected.dtype else "dtype"
    return Difference.total(symptom, f"gives {describe(actual)}, expected {describe(expected)}")


def measure(actual: torch.Tensor, expected: torch.Tensor, tolerance: Tolerance) -> Difference:
    if not (form := measure_form(actual, expected)).agrees:
        return form
    if expected.is_complex():
        actual, expected = torch.view_as_real(actual), torch.view_as_real(expected)
    got, want = _wide(actual).flatten(), _wide(expected).flatten()
    floating = expected.is_floating_point()
    if torch.equal(got, want) if floating else torch.equal(actual, expected):
        return Difference()
    error, size = (got - want).abs_(), want.abs()
    if not floating:  # int64 has more digits than float64
        error = error.maximum((actual != expected).flatten())
    elif not error.max().isfinite():
        same = (got == want) | (got.isnan() & want.isnan())
        error = error.nan_to_num(math.inf, math.inf).masked_fill(same, 0)
        size = size.nan_to_num(0, 0)
    typical = typical_magnitude(expected)
    rtol, atol = tolerance.bounds(expected, typical)
    absolute = error.max().item()
    relative = error / (size + (typical or 1.0))
    wrong = error > size.mul_(rtol).add_(atol) if absolute > atol else None
    count = 0 if wrong is None else int(wrong.count_nonzero())
    detail = f"off by {absolute:.2g} at most"
    if wrong is not None and count:
        at = int((relative.clamp(min=1e-30) * wrong).argmax())
        place = [int(i) for i in torch.unravel_index(torch.tensor(at), expected.shape or (1,))]
        values = [tensor.flatten()[at].item() for tensor in (actual, expected)]
        found, wanted = (f"{v:.{_digits(expected)}g}" if floating else v for v in values)
        detail = f"{count} of {len(want)} elements differ: {found} at {place}, expected {wanted}"
    largest = relative.max().item()
    capped = relative.clamp_(max=1)
    rms = torch.linalg.vector_norm(capped).item() / math.sqrt(len(want))
    symptom = "values" if count else ""
    return Difference(symptom, detail, absolute, largest, capped.mean().item(), rms)


def jitter(tensor: torch.Tensor, roughness: float, trial: int) -> torch.Tensor:
    """The tensor as another, equally good, kernel might have rounded it.

    `roughness` is the `Difference.rms` measured for the operator that made it. Half types move
    only as much as was measured, because their simple arithmetic leaves no freedom. Equal elements
    stay equal, round numbers such as 2.5 stay as they are, and trials 2n and 2n + 1 move in
    opposite directions, so that one of them crosses any threshold that lies close.
    """
    if tensor.dtype not in _BITS:
        return tensor
    eps = torch.finfo(tensor.dtype).eps
    least, most = (0, 1) if tensor.element_size() == 2 else (1, 64)
    ulps = min(max(4 * roughness / eps, least), most)
    if ulps == 0:
        return tensor
    reach = ulps * math.sqrt(3) if ulps > 0.6 else 0.5 / (1 - ulps**2)  # so that the RMS is `ulps`
    bits = tensor.view(_BITS[tensor.dtype])
    hashed = (bits.int() + 7919 * (trial // 2)) * 1_103_515_245
    hashed = (hashed ^ (hashed >> 15)) * 1_664_525_013
    offset = (hashed * ((-1) ** trial * reach / 2**31)).round().to(bits.dtype)
    lower_half = (1 << round(-math.log2(eps)) // 2) - 1
    moved = (bits + offset * (bits & lower_half != 0)).view(tensor.dtype)
    return torch.where(moved.isfinite() & tensor.isfinite(), moved, tensor)


def jitter_before_quantizing(tensor: torch.Tensor, trial: int) -> torch.Tensor:
    """The tensor, moved as an integer kernel's rounded bias would move it.

    That carries about one value in a hundred over the edge between two of 256 levels.
    """
    if not tensor.is_floating_point() or not tensor.numel():
        return tensor
    generator = torch.Generator().manual_seed(trial // 2)
    signs = torch.randint(2, tensor.shape, generator=generator) * 2 - 1
    step = (-1) ** trial * 1e-4 * tensor.abs().nan_to_num(0, 0).max().item()
    return tensor + (signs * step).to(tensor)


def _wide(tensor: torch.Tensor) -> torch.Tensor:
    narrow = tensor.is_floating_point() and tensor.dtype != torch.float64
    return tensor.float() if narrow else tensor.double()


def _digits(tensor: torch.Tensor) -> int:
    return {8: 16, 4: 8}.get(tensor.element_size(), 5)
