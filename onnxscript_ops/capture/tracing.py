"""From the user's model and example inputs to an ExportedProgram."""

from __future__ import annotations

import contextlib
import dataclasses
import gc
import linecache
import re
import traceback
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch.export import Dim, ExportedProgram

from onnxscript_ops import origin, torch_adapter
from onnxscript_ops.capture import adapters, quantized
from onnxscript_ops.errors import ExportError
from onnxscript_ops.torch_adapter import pytree


@contextlib.contextmanager
def paused_collector() -> Iterator[None]:
    """Tracing makes many objects and frees few, so that collecting them is time lost."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def capture(
    model: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], dynamic_shapes: Any
) -> ExportedProgram:
    shapes = pytree.tree_map(lambda x: Dim.DYNAMIC if isinstance(x, str) else x, dynamic_shapes)
    args, kwargs = _distinct((args, kwargs))

    def attempt(shapes: Any) -> ExportedProgram:
        return torch.export.export(
            model,
            args,
            kwargs,
            dynamic_shapes=shapes,
            strict=False,
            prefer_deferred_runtime_asserts_over_guards=True,
        )

    with (
        quantized.capturable(model) as model,
        adapters.adapted(model) as model,
        torch_adapter.capturing() as branches,
        _mode_of_weights(model),
        _plain_tensors_restored(model),
        model.register_forward_hook(_open_dataclasses),
    ):
        try:
            try:
                program = attempt(shapes)
            except Exception as error:
                program = attempt(shapes := _narrowed(shapes, error))
            if not torch_adapter.fits_its_examples(program):
                with torch_adapter.small_sizes_fixed():
                    program = attempt(shapes)
        except Exception as error:
            place = origin.source_line("".join(traceback.format_tb(error.__traceback__)))
            raise ExportError(
                f"torch.export cannot capture the model, at {place}. PyTorch says:\n"
                f"{type(error).__name__}: {error}"
            ) from error
    if places := [origin.place(*line) for line in sorted(branches) if _is_worth_a_warning(*line)]:
        warnings.warn(
            f"Python branches on a dynamic size at {', '.join(places)}. The graph holds the branch "
            "that the example took, and may be wrong at sizes that take the other. Use torch.cond, "
            "or bound the axis with Dim(min=, max=).",
            stacklevel=4,
        )
    return program


def _mode_of_weights(model: torch.nn.Module) -> contextlib.AbstractContextManager[Any]:
    """Weights that were made in inference mode can be traced only in it."""
    made_there = any(x.is_inference() and x.requires_grad for x in model.parameters())
    return torch.inference_mode() if made_there else contextlib.nullcontext()


def _is_worth_a_warning(file: str, line: int) -> bool:
    """It is in the user's own code, and its other branch is a result and not an error."""
    if "site-packages" in Path(file).parts:
        return False
    source = "".join(linecache.getlines(file)[line - 1 : line + 8])
    return not (re.match(r"\s*assert\b|(?:(?!:\s*(#.*)?\n)[\s\S])*:\s*(#.*\s*)*raise\b", source))


def _open_dataclasses(module: torch.nn.Module, args: Any, output: Any) -> Any:
    """torch.export takes only the dataclasses that were registered with it; others become dicts."""

    def is_closed(x: Any) -> bool:
        return dataclasses.is_dataclass(x) and not isinstance(x, type)

    def opened(x: Any) -> Any:
        fields = {field.name: getattr(x, field.name) for field in dataclasses.fields(x)}
        return pytree.tree_map_only(is_closed, opened, fields)

    if any(map(is_closed, pytree.tree_leaves(output))):
        return pytree.tree_map_only(is_closed, opened, output)
    return None


def _narrowed(shapes: Any, error: Exception) -> Any:
    """The ranges that PyTorch suggests for a Dim that was too wide. It must stay dynamic."""
    if torch_adapter.is_constraint_violation(error):
        with contextlib.suppress(Exception):
            refine = torch.export.dynamic_shapes.refine_dynamic_shapes_from_suggested_fixes
            narrowed = refine(error.msg, shapes)  # type: ignore[attr-defined]
            pairs = zip(pytree.tree_leaves(shapes), pytree.tree_leaves(narrowed), strict=True)
            if not any(isinstance(old, Dim) and isinstance(new, int) for old, new in pairs):
                return narrowed
    raise error


def _distinct(inputs: Any) -> Any:
    """One example tensor passed twice would be captured as one input, and the other ignored."""
    seen: set[int] = set()

    def own(x: torch.Tensor) -> torch.Tensor:
        address = x.untyped_storage().data_ptr() if x.layout == torch.strided else id(x)
        repeated = address in seen
        seen.add(address)
        return x.detach().clone() if repeated else x

    copies = [own(x) if isinstance(x, torch.Tensor) else x for x in pytree.tree_leaves(inputs)]
    if all(a is b for a, b in zip(copies, pytree.tree_leaves(inputs))):
        return inputs
    return pytree.tree_unflatten(copies, pytree.tree_structure(inputs))


@contextlib.contextmanager
def _plain_tensors_restored(model: torch.nn.Module) -> Iterator[None]:
    """Tracing really writes to a tensor attribute that is neither a parameter nor a buffer."""
    plain = [x for m in model.modules() for x in vars(m).values() if isinstance(x, torch.Tensor)]
    saved = [(x, x.detach().clone()) for x in plain if x.layout == torch.strided and not x.is_meta]
    versions = [0 if x.is_inference() else x._version for x, _ in saved]
    try:
        yield
    finally:
        for (x, contents), version in zip(saved, versions):
            if x.is_inference():  # it counts no versions
                if not torch.equal(_bytes(x), _bytes(contents)):
                    with torch.inference_mode():
                        x.copy_(contents)
            elif x._version != version:
                x.detach().copy_(contents)


def _bytes(x: torch.Tensor) -> torch.Tensor:
    return x.detach().flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8)
