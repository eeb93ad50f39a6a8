"""Fake tensors and symbolic sizes, and tracing a decomposition with them."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias
from unittest import mock

import torch
import torch.fx.experimental._config
from torch import _decomp
from torch._dispatch.python import enable_python_dispatcher
from torch._higher_order_ops import auto_functionalize
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx.experimental import proxy_tensor
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils import _python_dispatch, _pytree

from onnxscript_ops.torch_compat.releases import python_fake_tensors
from onnxscript_ops.torch_compat.shape_kernels import gives_only_shapes, shape_kernels

pytree = _pytree
HigherOrderOperator = torch._ops.HigherOrderOperator
OpOverload = torch._ops.OpOverload
SYMBOLS = (torch.SymInt, torch.SymFloat, torch.SymBool)
#: An integer that may be symbolic, such as a size.
Int: TypeAlias = int | torch.SymInt
#: What the tracer records a call of, and that call's arguments and keywords.
Operator: TypeAlias = OpOverload | HigherOrderOperator
Args: TypeAlias = Sequence[Any]
Keywords: TypeAlias = dict[str, Any]

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd


@contextlib.contextmanager
def size_oblivious() -> Iterator[None]:
    """Keep an axis dynamic even if its example size is 0 or 1."""
    with torch.fx.experimental._config.patch(backed_size_oblivious=True):  # type: ignore[attr-defined]
        yield


def expression(size: Any) -> Any:
    """What a symbolic size is equal to: a Python number, or a hashable formula."""
    if not isinstance(size, SYMBOLS):
        return size
    formula = size.node.expr
    if formula.is_Symbol and isinstance(size, torch.SymInt):
        # A size that the model has fixed, as `len(x)` does, stays a symbol with a range of one.
        bounds = size.node.shape_env.var_to_range.get(formula)
        formula = bounds.lower if bounds is not None and bounds.is_singleton() else formula
    return int(formula) if formula.is_Integer else formula


def shares_storage(a: Any, b: Any) -> bool:
    both = isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor)
    return both and a.layout == b.layout == torch.strided and torch._C._is_alias_of(a, b)  # type: ignore[attr-defined]


def storage_of(x: torch.Tensor) -> int:
    """A key that is equal for tensors that share memory."""
    is_plain = x.layout == torch.strided and torch._C._has_storage(x)
    return x.untyped_storage()._cdata if is_plain else id(x)


def written_tensors(op: Any, args: Any, kwargs: Any) -> list[Any]:
    """The arguments that a call writes to."""
    if not isinstance(op, OpOverload):
        return []
    # Norms update their running statistics, although their schemas do not say so.
    if not op._schema.is_mutable and not op.__name__.split(".")[0].endswith(("h_norm", "e_norm")):
        return []
    given = dict(zip((argument.name for argument in op._schema.arguments), args), **kwargs)
    names = [a.name for a in op._schema.arguments if a.alias_info and a.alias_info.is_write]
    if given.get("training") or given.get("use_input_stats"):
        names += ["running_mean", "running_var"]
    return [x for x in pytree.tree_leaves([given.get(name) for name in names]) if x is not None]


def written_storages(module: torch.fx.GraphModule) -> set[int]:
    """The memory of the fake tensors that a graph or its subgraphs write to."""
    graphs = (part.graph for part in module.modules() if isinstance(part, torch.fx.GraphModule))
    calls = ((node.target, node.args, node.kwargs) for graph in graphs for node in graph.nodes)
    return {storage_of(x.meta["val"]) for call in calls for x in written_tensors(*call)}


def is_fake(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, FakeTensor) or tensor.is_meta


def new_fake_mode() -> FakeTensorMode:
    with python_fake_tensors():
        return FakeTensorMode(shape_env=ShapeEnv(), static_shapes=True, allow_non_fake_inputs=True)


def fake_mode_of(graph: torch.fx.Graph) -> FakeTensorMode:
    fakes = (x for node in graph.nodes for x in pytree.tree_leaves(node.meta.get("val")))
    return next((x.fake_mode for x in fakes if isinstance(x, FakeTensor)), None) or new_fake_mode()


@contextlib.contextmanager
def faking(mode: FakeTensorMode) -> Iterator[None]:
    """Operators run on fake tensors, as they did when the model was captured."""
    with contextlib.ExitStack() as stack:
        if mode.shape_env is not None:
            stack.enter_context(mode.shape_env.ignore_fresh_unbacked_symbols())
        stack.enter_context(mock.patch.object(mode, "allow_non_fake_inputs", True))
        stack.enter_context(shape_kernels())
        with mode, torch.no_grad(), enable_python_dispatcher(), size_oblivious():
            yield


def trace(function: Callable[..., Any], fakes: Sequence[Any]) -> torch.fx.GraphModule:
    """The operators that a function calls, composite ones whole. Call it while `faking`."""
    # The graph is only walked, so Python code need not be generated for it.
    with mock.patch.object(torch.fx.GraphModule, "recompile", lambda self: None):
        return proxy_tensor.make_fx(function, pre_dispatch=True)(*fakes)


def is_composite(op: Any) -> bool:
    return _COMPOSITE in op.py_kernels or _has_kernel(op, "CompositeImplicitAutograd")


def is_autocast(op: Any, device: str) -> bool:
    return _has_kernel(op, f"Autocast{device.upper()}")


def _has_kernel(op: Any, key: str) -> bool:
    name = op.name()
    return torch._C._dispatch_has_kernel(name) and torch._C._dispatch_has_kernel_for_dispatch_key(
        name, getattr(torch._C.DispatchKey, key)
    )


def decomposition(op: Any) -> Callable[..., Any] | None:
    """PyTorch's decomposition of an operator into others, or None."""
    if gives_only_shapes(op):  # the kernel that we put in its place computes no values
        return None
    if is_composite(op):
        return functools.partial(_composite_kernel, op)
    return _decomp.decomposition_table.get(op) or getattr(op, "impl_aten", None)


def writing_to_clones(op: Any) -> Callable[..., Any] | None:
    """The computation of `op`, if it is a functional wrapper from `run_decompositions`."""

    def on_arguments(writer: Any, **kwargs: Any) -> Any:
        names, _ = auto_functionalize.get_mutable_args(writer)
        kwargs |= {name: _cloned(kwargs[name]) for name in names}
        return auto_functionalize.auto_functionalized_dense(writer, (), **kwargs)

    def on_bases(writer: Any, **kwargs: Any) -> Any:
        kwargs["_all_bases"] = _cloned(kwargs.get("_all_bases", []))
        return auto_functionalize.auto_functionalized_v2_dense(writer, (), **kwargs)

    # PyTorch's own clones go through `as_strided`, which would turn each write into a scatter.
    return {"auto_functionalized": on_arguments, "auto_functionalized_v2": on_bases}.get(op.name())


def _cloned(tree: Any) -> Any:
    return pytree.tree_map_only(torch.Tensor, torch.clone, tree)


def _composite_kernel(op: Any, *args: Any, **kwargs: Any) -> Any:
    with torch._C.DisableTorchFunction():  # the tracer's mode would call the operator whole
        return op.decompose(*args, **kwargs)


@contextlib.contextmanager
def on_real_tensors() -> Iterator[None]:
    """Suspend the capture, so that operators compute and are not recorded."""
    with _python_dispatch._disable_current_modes(), torch._C.DisableTorchFunction():
        yield


def is_traced(x: Any) -> bool:
    return isinstance(x, FakeTensor)
