"""A model with its inputs, and how a graph is held against it."""

from __future__ import annotations

import copy
import dataclasses
import logging
import multiprocessing
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import onnxruntime
import torch
from torch.utils import _pytree as pytree


class Function(torch.nn.Module):
    """A plain function as a module. Its dynamic_shapes are one tuple: ((spec, spec, ...),)."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function
        self.eval()

    def forward(self, *args: Any) -> Any:
        return self.function(*args)


class Wrapped(torch.nn.Module):
    """A model behind `call(model, *tensors)`."""

    def __init__(self, model: Any, call: Callable[..., Any]) -> None:
        super().__init__()
        self.model, self.call = model, call
        self.eval()

    def forward(self, *args: Any) -> Any:
        return self.call(self.model, *args)


@dataclasses.dataclass
class Case:
    """A model, the inputs it is traced with, and further inputs that the same graph must serve."""

    model: Any
    args: tuple[Any, ...]
    more_args: Sequence[tuple[Any, ...]] = ()
    dynamic_shapes: Any = None
    rtol: float = 1e-4
    atol: float | None = None  # None: `rms_tol`, times the output's RMS where that exceeds 1
    rms_tol: float | None = None  # None: `rtol`

    def __post_init__(self) -> None:
        if not isinstance(self.model, torch.nn.Module):
            self.model = Function(self.model)

    def check(self, session: onnxruntime.InferenceSession) -> None:
        for args in (self.args, *self.more_args):
            with torch.no_grad():
                expected = tensors(self.model(*copy.deepcopy(args)))  # it may write to them
            for got, want in zip(session.run(None, feed(session, args)), expected, strict=True):
                want = torch.view_as_real(want.resolve_conj()) if want.is_complex() else want
                size = max(1.0, want.double().nan_to_num(0, 0, 0).square().mean().sqrt().item())
                atol = (self.rms_tol or self.rtol) * size if self.atol is None else self.atol
                torch.testing.assert_close(torch.from_numpy(got), want, rtol=self.rtol, atol=atol)


def tensors(tree: Any) -> list[torch.Tensor]:
    return [x.detach() for x in pytree.tree_leaves(tree) if isinstance(x, torch.Tensor)]


def feed(session: onnxruntime.InferenceSession, args: Any) -> dict[str, Any]:
    return {x.name: y.numpy() for x, y in zip(session.get_inputs(), tensors(args), strict=True)}


def load(
    model: str | bytes, threads: int = 1, provider: str = "CPU"
) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    name = f"{provider}ExecutionProvider"
    # By default CUDA multiplies float32 matrices with ten bits of mantissa, which no check passes.
    settings = {"use_tf32": "0"} if provider == "CUDA" else {}
    session = onnxruntime.InferenceSession(model, options, providers=[(name, settings)])
    if name not in session.get_providers():
        raise RuntimeError(f"{name} did not start, and the CPU took its place")
    return session


def one_call(session: onnxruntime.InferenceSession, inputs: dict[str, Any]) -> Callable[[], Any]:
    """What is timed. On CUDA the tensors stay on the device, or the copies would hide the rest."""
    if "CUDAExecutionProvider" not in session.get_providers():
        return lambda: session.run(None, inputs)
    binding = session.io_binding()
    for name, array in inputs.items():
        binding.bind_ortvalue_input(name, onnxruntime.OrtValue.ortvalue_from_numpy(array, "cuda"))
    for output in session.get_outputs():
        binding.bind_output(output.name, "cuda")
    return lambda: (session.run_with_iobinding(binding), binding.synchronize_outputs())


def quieten() -> None:
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    torch.set_num_threads(1)


def apart(job: Callable[..., Any], *args: Any) -> Any:
    """Run a job in a process of its own, so that it inherits no other's caches or peak memory."""
    method = "fork" if "fork" in multiprocessing.get_all_start_methods() else "spawn"
    with ProcessPoolExecutor(1, multiprocessing.get_context(method)) as pool:
        return pool.submit(job, *args).result()
