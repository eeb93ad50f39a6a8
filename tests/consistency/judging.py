"""Whether results equal PyTorch's: in number, shape and dtype exactly, in value by dtype."""

import torch

from tests.consistency.calls import FLOATS
from tests.consistency.invariants import comparable

#: An error counts relative to the element's magnitude plus that of a typical one.
TOLERANCE = {
    torch.float64: 1e-9,
    torch.float32: 2e-5,
    torch.float16: 2e-3,
    torch.bfloat16: 1.6e-2,
}
#: Where PyTorch's own result is further from float64's than that, ours may be this much further.
NOISE_MARGIN = 2
#: What is left of terms that cancel, relative to the inputs: in float64, and in float32.
RESIDUE_IN_DOUBLE, RESIDUE = 1e-12, 5e-7


def difference(call, results):
    """What is wrong with the results of a call, or an empty string."""
    actual, expected = _tensors(results), _tensors(call.expected.results)
    if len(actual) != len(expected):
        return f"{len(actual)} results, expected {len(expected)}"
    for number, (ours, theirs) in enumerate(zip(actual, expected)):
        if (ours.dtype, ours.shape) != (theirs.dtype, theirs.shape):
            return (
                f"result {number} is {ours.dtype}{list(ours.shape)}, "
                f"expected {theirs.dtype}{list(theirs.shape)}"
            )
    if not call.expected.has_values:
        return ""
    pairs = zip(comparable(call, actual), comparable(call, expected), strict=True)
    for number, (ours, theirs) in enumerate(pairs):
        wrong = _error(ours, theirs) > _tolerance(theirs)
        if wrong.any() and (precise := _in_double(call)) is not None:
            wrong &= ~_as_close(ours, theirs, precise[number])
            wrong &= ~_both_cancel(call, ours, precise[number])
        if wrong.any():
            return (
                f"result {number}: {int(wrong.sum())} of {wrong.numel()} differ, first "
                f"{ours[wrong][0].item()!r}, expected {theirs[wrong][0].item()!r}"
            )
    return ""


def _tensors(results):
    kinds = {float: torch.float64, complex: torch.complex128}
    return [torch.as_tensor(x, dtype=kinds.get(type(x))).resolve_conj() for x in results]


def _is_exact(x):
    return not x.is_floating_point() and not x.is_complex()


def _tolerance(x):
    return 0 if _is_exact(x) else TOLERANCE[x.dtype.to_real()]


def _error(x, reference):
    """For each element: 0 where they are the same, NaN included, and else a relative distance."""
    if _is_exact(reference):
        return (x != reference).double()
    subnormal = torch.finfo(reference.dtype).tiny  # below it, a type has fewer digits
    x, reference = _double(x), _double(reference)
    scale = reference.abs() + max(_typical(reference.abs()), subnormal)
    error = ((x - reference).abs() / scale).nan_to_num(torch.inf, torch.inf)
    return error.masked_fill((x == reference) | (x.isnan() & reference.isnan()), 0)


def _typical(sizes):
    """The median, unless that is rounding noise, as it is in `a @ a.inverse()`."""
    sizes = sizes[sizes.isfinite() & (sizes > 0)]
    if not sizes.numel():
        return 0.0
    return max(sizes.median().item(), sizes.clamp(max=1).square().mean().sqrt().item())


def _as_close(ours, theirs, precise):
    """Where ours is about as close to the float64 result as PyTorch's is at its worst."""
    if precise.shape != theirs.shape:
        return torch.zeros_like(theirs, dtype=torch.bool)
    precise = precise.to(theirs.dtype)
    noise = 0.0 if _is_exact(theirs) else _error(theirs, precise).nan_to_num(0, 0).max().item()
    return _error(ours, precise) <= max(_tolerance(theirs), NOISE_MARGIN * noise)


def _both_cancel(call, ours, precise):
    """Where the result is zero but for rounding, and so has no size to measure an error by."""
    sizes = [x.abs().nan_to_num(0, 0).max().item() for x in _double_inputs(call)]
    scale = min(1.0, max(sizes, default=0.0))
    if _is_exact(ours) or precise.shape != ours.shape:
        return torch.zeros_like(ours, dtype=torch.bool)
    residue = RESIDUE_IN_DOUBLE if ours.dtype == precise.dtype else RESIDUE
    return (precise.abs() < RESIDUE_IN_DOUBLE * scale) & (_double(ours).abs() < residue * scale)


def _double_inputs(call):
    return [_double(x) for x in call.tensors if x.numel() and not _is_exact(x)]


def _double(x):
    if isinstance(x, torch.dtype):
        return torch.float64 if x in FLOATS else torch.complex128 if x.is_complex else x
    return x.to(_double(x.dtype)) if isinstance(x, torch.Tensor) else x


def _in_double(call):
    """PyTorch's results when it computes in float64, if it can."""
    wide, default = call.map(_double), torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)  # what an integer input is computed in
    try:
        expected = wide.expected
    finally:
        torch.set_default_dtype(default)
    return None if expected is None else comparable(wide, _tensors(expected.results))
