"""Random numbers that a graph would not draw as PyTorch does."""

from __future__ import annotations

import contextlib
import random
import sys
import threading
from collections.abc import Callable, Collection, Iterator
from typing import Any

import numpy as np
import torch

from onnxscript_ops.capture import failures
from onnxscript_ops.capture.control_flow.conversion import TracingFault, current
from onnxscript_ops.capture.effects import contents, events
from onnxscript_ops.capture.effects.snapshot import Place, Snapshot
from onnxscript_ops.capture.tracer.recording import Rule
from onnxscript_ops.errors import ExportError
from onnxscript_ops.torch_compat import (
    SYMBOLS,
    Args,
    Keywords,
    OpOverload,
    frames,
    on_real_tensors,
    pytree,
)
from onnxscript_ops.torch_compat.patches import patch
from onnxscript_ops.torch_compat.redirection import replaced

_FILLS = "bernoulli_ cauchy_ exponential_ geometric_ log_normal_ normal_ random_ uniform_".split()
_UNIFORM = [
    (random, random.random.__self__, ("random", "uniform")),  # type: ignore[attr-defined]
    (np.random, np.random.random.__self__, ("rand", "random", "random_sample", "uniform")),  # type: ignore[attr-defined]
]


@patch("One uniform draw from Python's generator, or from NumPy's, would become a constant.")
def uniform_draws() -> Iterator[None]:
    """Have PyTorch make the model's single uniform draws from Python's and NumPy's generators.

    LayerDrop makes such a draw, even where it then ignores it.
    """
    thread = threading.get_ident()

    def drawing(plain: Callable[..., Any], generator: object) -> Callable[..., Any]:
        unseeded = contents.read(generator)

        def draw(*ends: Any, **options: Any) -> Any:
            is_one = not options and len(ends) == 2 * (plain.__name__ == "uniform")
            is_models = frames.is_model_code(sys._getframe(1).f_code.co_filename, True)
            if is_one and is_models and thread == threading.get_ident():
                if contents.read(generator) == unseeded:
                    low, high = ends or (0, 1)
                    return low + (high - low) * torch.rand((), dtype=torch.float64).item()
            return plain(*ends, **options)

        draw.__self__ = generator  # type: ignore[attr-defined]
        return draw

    with contextlib.ExitStack() as stack:
        for module, generator, names in _UNIFORM:
            for name in names:
                stack.enter_context(
                    replaced(module, name, drawing(getattr(module, name), generator))
                )
        yield


def certain_draws() -> contextlib.AbstractContextManager[None]:
    """A draw with one outcome, as `randint(1, 1)` is, leaves Python's generator as it was."""
    generator: Any = random.randint.__self__  # type: ignore[attr-defined]
    unseeded, plain = generator.getstate(), generator._randbelow

    def below(count: int) -> int:
        is_certain = type(count) is int and count == 1 and generator.getstate() == unseeded
        return 0 if is_certain else plain(count)

    return replaced(generator, "_randbelow", below)


def is_random(op: Any, args: Any, kwargs: Any) -> bool:
    if not isinstance(op, OpOverload) or torch.Tag.nondeterministic_seeded not in op.tags:
        return False
    given = {x.name: x.default_value for x in op._schema.arguments}
    given |= dict(zip(given, args), **kwargs)
    switches = (
        given[name] for name in ("train", "training", "dropout", "dropout_p") if name in given
    )
    return all(x is None or bool(x) for x in switches)


def seeded_draws(seeded: Collection[torch.Generator] | None) -> Rule:
    """A rule that makes a seeded draw a constant, since a runtime would draw other numbers.

    `seeded` are the generators that the model's real call has seeded, if there was such a call.
    """
    unseeded = contents.read(torch.default_generator)

    def rule(record: Callable[[], Any], op: Any, args: Args, kwargs: Keywords) -> Any:
        if not is_random(op, args, kwargs):
            return record()
        given = (x for x in pytree.tree_leaves((args, kwargs)) if type(x) is torch.Generator)
        generator, conversion = next(given, torch.default_generator), current()
        held = conversion.snapshots[0].saved.values()  # an operator gets another Python object
        saved = next((s for x, s in held if _are_one_generator(x, generator)), None)
        is_default = _are_one_generator(torch.default_generator, generator)
        if (unseeded if is_default else saved) == contents.read(generator):
            if not _may_be_reseeded(generator):
                return record()
            if seeded is not None and not any(_are_one_generator(x, generator) for x in seeded):
                return record()
        # No snapshot of an arm holds the default generator.
        is_on_one_path = is_default and bool(conversion.recording.open or conversion.aliases.exist)
        drawn = None if seeded is None or is_on_one_path else _drawn_now(op, args, kwargs)
        if drawn is None:
            what = "it draws from a generator that it seeds, and a runtime draws other numbers"
            way_out = "draw those numbers once, in __init__, and keep them in a buffer"
            raise TracingFault(failures.refusal(frames.deciding_line(), what, way_out))
        with conversion.recording.mode:
            return args[0].copy_(drawn) if op._schema.is_mutable else drawn.clone()

    return rule


def _drawn_now(op: Any, args: Args, kwargs: Keywords) -> torch.Tensor | None:
    """The result of a random operator, or None if it depends on an input's size or values."""
    leaves, structure = pytree.tree_flatten((args, kwargs))
    if any(isinstance(x, SYMBOLS) for x in leaves) or kwargs.get("out") is not None:
        return None
    name = op.overloadpacket.__name__
    only_fills = name.endswith("_like") or name in _FILLS
    for index, x in enumerate(leaves):
        if index == 0 and only_fills and not x._has_symbolic_sizes_strides:
            with on_real_tensors():
                leaves[0] = torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device)
        elif isinstance(x, torch.Tensor):
            if (value := current().recording.constant(x)) is None:
                return None
            with on_real_tensors():
                leaves[index] = value.detach().clone()
    args, kwargs = pytree.tree_unflatten(leaves, structure)
    with on_real_tensors():
        return drawn if torch.is_tensor(drawn := op(*args, **kwargs)) else None


def _are_one_generator(x: object, generator: torch.Generator) -> bool:
    return type(x) is torch.Generator and x._cdata == generator._cdata  # type: ignore[attr-defined]


def _may_be_reseeded(generator: torch.Generator) -> bool:
    """Whether the model may have seeded the generator with the seed that it already had."""
    fresh = torch.Generator().manual_seed(generator.initial_seed())
    is_named = "manual_seed" in current().snapshots[0].names
    return is_named and contents.read(fresh) == contents.read(generator)


def is_python_generator(snapshot: Snapshot, place: Place) -> bool:
    return isinstance(snapshot.saved[place.owner][0], contents.PYTHON_GENERATORS)


def frozen_draws(snapshot: Snapshot, changes: dict[Place, Any]) -> list[tuple[str, int] | None]:
    """The lines that draw from Python's or NumPy's generators, whose numbers a trace would freeze.

    A model that seeds the generator draws constants, which its second call tests.
    """
    drawn = [place for place in changes if is_python_generator(snapshot, place)]
    lines = [snapshot.line_naming(snapshot.name_of(place), "random") for place in drawn]
    return [] if "seed" in snapshot.names else lines


@contextlib.contextmanager
def replaced_by(value: object) -> Iterator[None]:
    """Have each of the model's draws from the global generators give `value`."""

    def drawing(plain: Callable[..., Any]) -> Callable[..., Any]:
        def draw(*args: Any, **kwargs: Any) -> Any:
            is_models = frames.is_model_code(sys._getframe(1).f_code.co_filename, True)
            return value if is_models and events.hooks.trace else plain(*args, **kwargs)

        draw.__self__ = plain.__self__  # type: ignore[attr-defined]
        return draw

    with contextlib.ExitStack() as stack:
        for module, generator, _ in _UNIFORM:
            for name, plain in list(vars(module).items()):
                if getattr(plain, "__self__", None) is generator and name != "shuffle":
                    stack.enter_context(replaced(module, name, drawing(plain)))
        yield


def refusal(place: tuple[str, int] | None) -> ExportError:
    what = "it draws from Python's or NumPy's generator, and a graph would repeat that draw"
    return failures.refusal(place, what, "draw with PyTorch, as by torch.rand or torch.randint")
