"""The shapes of results that PyTorch's fake tensors get wrong, or cannot find without data."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch._subclasses import fake_impls

from onnxscript_ops.torch_compat import symbols
from onnxscript_ops.torch_compat.composites import dynamic_composites
from onnxscript_ops.torch_compat.patches import kernels_installed, patch

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_fake_unique = fake_impls._unique


def _ctc_loss(
    log_probs: torch.Tensor,
    targets: torch.Tensor,
    input_lengths: Any,
    target_lengths: Any,
    blank: int = 0,
    reduction: int = 1,
    zero_infinity: bool = False,
) -> torch.Tensor:
    shape = () if reduction else log_probs.shape[1:-1]
    return torch.empty(shape, dtype=log_probs.dtype, device=log_probs.device)


def _covariance(x: torch.Tensor, **options: Any) -> torch.Tensor:
    variables = x.shape[0] if x.ndim == 2 else 1
    dtype = torch.result_type(x, 1.0)
    if (weights := options.get("aweights")) is not None:
        dtype = torch.promote_types(dtype, weights.dtype)
    is_one = symbols.example(variables) == 1
    return torch.empty(() if is_one else (variables, variables), dtype=dtype, device=x.device)


def _chain(factors: list[torch.Tensor]) -> torch.Tensor:
    """The shape of `multi_dot`. PyTorch's kernel reads every size to order the products."""
    fits = all(x.ndim == 2 for x in factors[1:-1]) and all(x.ndim in (1, 2) for x in factors)
    torch._check(fits, lambda: "a chain of products needs matrices, or a vector at either end")
    return functools.reduce(torch.matmul, factors).clone()


def _unique(mode: Any, op: Any, x: Any, dim: int | None, *args: Any, **kwargs: Any) -> Any:
    """Fake `unique`. PyTorch's has the wrong rank for unique_consecutive with `dim=-1`.

    The real one also takes a vector's `dim=0` as no `dim`, and gives only the results asked for.
    """
    if kwargs.get("unique_consecutive") and x.ndim == 1 and dim == 0:
        dim = None
    return _fake_unique(mode, op, x, dim and dim % max(x.ndim, 1), *args, **kwargs)


def _lstsq(mode: Any, op: Any, a: Any, b: Any, rcond: Any = None, *, driver: Any = None) -> Any:
    """Fake `lstsq`, which PyTorch lacks: its residuals are empty at a deficient rank.

    Ours are NaN.
    """
    driver = (driver or ("gelsy" if a.device.type == "cpu" else "gels")).lower()
    (*own, m, n), real = a.shape, a.dtype.to_real()
    vectors = b.ndim == 1 or (b.ndim == a.ndim - 1 and b.shape == a.shape[:-1])
    batch = torch.broadcast_shapes(own, b.shape[: -1 if vectors else -2])
    columns = 1 if vectors else b.shape[-1]
    values = [*own, torch.sym_min(m, n)] if driver in ("gelsd", "gelss") else [0]
    with mode:
        return (
            a.new_empty([*batch, n] if vectors else [*batch, n, columns]),
            a.new_empty([*batch, columns] if driver != "gelsy" and m > n else [0], dtype=real),
            a.new_empty([0] if driver == "gels" else own, dtype=torch.int64),
            a.new_empty(values, dtype=real),
        )


def _histogram(
    mode: Any, op: Any, points: torch.Tensor, edges: list[torch.Tensor], **options: object
) -> torch.Tensor:
    with mode:
        return points.new_empty([x.shape[0] - 1 for x in edges])


def _istft(
    spectrum: torch.Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: torch.Tensor | None = None,
    center: bool = True,
    normalized: bool = False,
    onesided: bool | None = None,
    length: int | None = None,
    return_complex: bool = False,
) -> torch.Tensor:
    """The shape of `istft`. PyTorch's fake kernel fails at an odd `n_fft`."""
    *batch, bins, count = spectrum.shape
    torch._check(spectrum.is_complex(), lambda: "istft needs a complex spectrum")
    onesided = bins != n_fft if onesided is None else onesided
    expected = n_fft // 2 + 1 if onesided else n_fft
    torch._check(bins == expected, lambda: f"istft needs {expected} bins, not {bins}")
    torch._check(not (onesided and return_complex), lambda: "a one-sided istft is real")
    if length is None:
        length = (hop_length or n_fft // 4) * (count - 1) + (n_fft % 2 if center else n_fft)
    dtype = spectrum.dtype if window is None else torch.promote_types(spectrum.dtype, window.dtype)
    return spectrum.new_empty(*batch, length, dtype=dtype if return_complex else dtype.to_real())


def _recurrent(network: Any) -> Any:
    """A recurrent network's shape kernel. PyTorch's runs step by step, which fixes the length."""
    stepwise = network.py_kernels.get(_COMPOSITE) or functools.partial(network._op_dk, _COMPOSITE)

    def shapes(x: torch.Tensor, hx: Any, *rest: Any) -> Any:
        if torch.is_autocast_enabled(x.device.type):  # the steps decide the dtype
            return stepwise(x, hx, *rest)
        *_, bidirectional, batch_first = rest
        states = hx if isinstance(hx, list | tuple) else [hx]
        steps, batch = x.shape[batch_first], x.shape[not batch_first]
        y = x.new_empty(steps, batch, states[0].shape[2] * (1 + bidirectional))
        return y.transpose(0, 1) if batch_first else y, *(h.new_empty(h.shape) for h in states)

    return shapes


_NETWORKS = [
    getattr(torch.ops.aten, kind).input for kind in ("lstm", "gru", "rnn_tanh", "rnn_relu")
]


_FAKE_QUANTIZERS = [
    torch.ops.aten.fake_quantize_per_tensor_affine.default,
    torch.ops.aten.fake_quantize_per_tensor_affine.tensor_qparams,
    torch.ops.aten.fake_quantize_per_channel_affine.default,
]
#: Composite operators whose own kernels look at the data, or at a dynamic length.
_KERNELS: dict[Any, Any] = {
    torch.ops.aten.ctc_loss.IntList: _ctc_loss,
    torch.ops.aten.ctc_loss.Tensor: _ctc_loss,
    torch.ops.aten.cov.default: _covariance,
    torch.ops.aten.corrcoef.default: _covariance,
    torch.ops.aten.istft.default: _istft,
    torch.ops.aten.linalg_multi_dot.default: _chain,
    torch.ops.aten.chain_matmul.default: _chain,
    **dict.fromkeys(_FAKE_QUANTIZERS, lambda x, *grid: torch.empty_like(x)),
    **{network: _recurrent(network) for network in _NETWORKS},
}


def gives_only_shapes(op: Any) -> bool:
    return op in _KERNELS


@patch("The kernels of ctc_loss, cov, istft, multi_dot and the RNNs need data or fixed sizes.")
def composite_shapes() -> Iterator[None]:
    with kernels_installed([(op, _COMPOSITE, kernel) for op, kernel in _KERNELS.items()]):
        yield


@patch("The fake unique_consecutive has the wrong rank for some axes.")
def unique_rank() -> Iterator[None]:
    with mock.patch.object(fake_impls, "_unique", _unique):
        yield


@patch("There is no fake lstsq, and no fake histogramdd for given edges.")
def missing_fakes() -> Iterator[None]:
    kernels = {
        torch.ops.aten.linalg_lstsq.default: _lstsq,
        torch.ops.aten._histogramdd_from_bin_tensors.default: _histogram,
    }
    with mock.patch.dict(fake_impls.op_implementations_dict, kernels):
        yield


@contextlib.contextmanager
def shape_kernels() -> Iterator[None]:
    """Install the kernels that give only shapes. Use it only where every tensor is fake."""
    with composite_shapes(), unique_rank(), missing_fakes(), dynamic_composites():
        yield
