"""An operator inside a `try`: the graph has no handler, so it checks that none would run."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import sympy
import torch

from onnxscript_ops.capture.control_flow import handlers
from onnxscript_ops.capture.control_flow.branches import truth
from onnxscript_ops.capture.control_flow.conversion import CAUGHT, current
from onnxscript_ops.capture.tracer import sizes
from onnxscript_ops.torch_compat import (
    SYMBOLS,
    Args,
    Keywords,
    Operator,
    OpOverload,
    is_traced,
    on_real_tensors,
    pytree,
    symbols,
)
from onnxscript_ops.torch_compat.redirection import replaced

_FACTORIZATIONS = ("linalg_", "cholesky", "inverse", "lu_", "pinverse", "svd", "triangular_solve")
_NORMS = ("linalg_vector_norm", "linalg_norm", "linalg_cross", "linalg_multi_dot", "linalg_matmul")
_INTEGER_DIVISIONS = ("div", "floor_divide", "fmod", "remainder")


def checking_caught_errors(
    record: Callable[[], Any], op: Operator, args: Args, kwargs: Keywords
) -> Any:
    """A rule that adds checks against the errors of an operator that the model would catch."""
    if not handlers.catches(torch.linalg.LinAlgError, IndexError, ValueError):
        return record()
    this, given = current().recording, pytree.tree_leaves((args, kwargs))
    tensors = [x for x in given if is_traced(x)]
    if isinstance(op, OpOverload):
        with this.mode:
            for condition in _conditions_on_values(op, args, kwargs):
                is_tensor = isinstance(condition, torch.Tensor)
                current().check(truth(condition.all() if is_tensor else condition), CAUGHT)
    graph = this.tracer.graph
    last = graph._root.prev
    with contextlib.ExitStack() as stack:
        # A check must not teach that two sizes are equal: no trial could then tell them apart.
        stack.enter_context(replaced(this.ledger, "learns_equalities", False))
        for x in tensors[:1]:  # bypass the cache, so that the kernel's guards run
            stack.enter_context(replaced(x.fake_mode, "cache_enabled", False))
        try:
            result = record()
        except Exception:
            _check_sizes(this.ledger.told, given)  # the sizes at which it fails too
            raise
    axes = (n.node.expr for x in tensors for n in x.shape if isinstance(n, torch.SymInt))
    facts = dict.fromkeys((*this.ledger.told, *(sympy.Ne(n, 0) for n in axes)))
    start = last.next
    while start.op != "root" and start.target is not op:
        start = start.next
    with graph.inserting_before(start):  # so that the named check fails before the operator
        _check_sizes([fact for fact in facts if _raises_without(fact, op, args, kwargs)], given)
    name = getattr(op, "__name__", "").partition(".")[0]
    if name.startswith(_FACTORIZATIONS) and not name.endswith("_ex") and name not in _NORMS:
        with this.mode:
            for y in pytree.tree_leaves(result):
                current().check(truth(y.isfinite().all()), CAUGHT)
    return result


def _check_sizes(facts: list[sympy.Basic], given: list[Any]) -> None:
    conversion = current()
    with conversion.recording.mode:
        tensors = [x for x in given if is_traced(x)]
        numbers = [x for x in given if isinstance(x, torch.SymInt)]
        for fact in [fact for fact in facts if fact.free_symbols]:
            condition = sizes.traced(fact, tensors, numbers)
            if (
                condition is not None
                and conversion.recording.ledger.value_of(condition) is not False
            ):
                conversion.check(condition, CAUGHT)
                continue
            for size in (*numbers, *(n for x in tensors for n in x.shape)):
                if (
                    isinstance(size, torch.SymInt)
                    and size.node.expr.free_symbols & fact.free_symbols
                ):
                    conversion.assume(size)


def _raises_without(fact: sympy.Basic, op: Operator, args: Args, kwargs: Keywords) -> bool:
    """Whether the real operator raises at sizes for which the fact does not hold."""
    if not fact.free_symbols:
        return False
    env = symbols.active_env()
    trial = current().recording.ledger.sizes_in(env).general().satisfying(~fact)
    if trial(fact) is not sympy.false:
        return not env.bound_sympy(fact).is_singleton() and not isinstance(fact, sympy.Ne)

    def real(x: object) -> Any:
        if isinstance(x, SYMBOLS):
            return x.node.pytype(trial(x.node.expr))
        if not isinstance(x, torch.Tensor):
            return x
        shape = list(map(real, x.shape))
        is_matrix = x.ndim > 1 and op.__name__.startswith(_FACTORIZATIONS)
        values = torch.eye(*shape[-2:]) if is_matrix else torch.tensor(x.is_floating_point())
        return values.to(x.dtype).expand(shape).clone()

    with on_real_tensors(), torch.no_grad(), torch.random.fork_rng(devices=[]):
        try:
            op(*pytree.tree_map(real, args), **pytree.tree_map(real, kwargs))
        except Exception as error:
            return handlers.catches(type(error))
    return False


def _conditions_on_values(op: Any, args: Args, kwargs: Keywords) -> Iterator[Any]:
    """The conditions on its arguments' values without which the operator raises."""
    name = op.overloadpacket.__name__.removesuffix("_")
    given: dict[str, Any] = {x.name: x.default_value for x in op._schema.arguments}
    given |= dict(zip(given, args), **kwargs)
    x: Any = next(iter(given.values()), None)
    index = given.get("index")
    if name in _INTEGER_DIVISIONS and is_traced(given.get("other")):
        other = given["other"]
        is_whole = name != "div" or given.get("rounding_mode")
        if is_whole and not torch.result_type(x, other).is_floating_point:
            yield other != 0
    elif name == "multinomial":
        yield x.isfinite() & (x >= 0) & (x.sum(-1, keepdim=True) > 0)
    elif name == "embedding":
        yield _is_within(given["indices"], x.shape[0])
    elif name == "one_hot":
        yield x >= 0 if given["num_classes"] == -1 else _is_within(x, given["num_classes"])
    elif "ignore_index" in given and not (target := given["target"]).is_floating_point():
        yield _is_within(target, x.shape[x.ndim > 1]) | (target == given["ignore_index"])
    elif isinstance(index, torch.SymInt) and name == "select":
        yield _is_within(index + x.shape[given["dim"]], 2 * x.shape[given["dim"]])
    elif is_traced(index) and "dim" in given and x.ndim:
        yield _is_within(index, x.shape[given["dim"]])
    elif name in ("index", "index_put"):
        axis = 0
        for index in given["indices"]:
            is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
            if index is not None and not is_mask:
                yield _is_within(index + x.shape[axis], 2 * x.shape[axis])
            axis += index.ndim if is_mask else 1


def _is_within(index: Any, count: Any) -> Any:
    return (index >= 0) & (index < count)
