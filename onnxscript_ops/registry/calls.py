"""One call of a translation: its arguments bound and promoted, and its results typed."""

from __future__ import annotations

import contextvars
import dataclasses
import functools
import inspect
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import onnxscript
import torch

from onnxscript_ops.errors import Refusal
from onnxscript_ops.graph import Complex, Size, Tensor, constant, convert, full_like, wide
from onnxscript_ops.importer.foreign import Untyped
from onnxscript_ops.registry.declarations import COMMON, PARTWISE, WIDE, Translation

#: Arguments that cannot change a result's values.
_INERT = frozenset(
    """async_op cudnn_enable cudnn_enabled device implicit layout memory_format non_blocking
    pin_memory requires_grad scale_grad_by_freq sparse sparse_grad""".split()
)
#: How a schema gives a default dtype.
_DTYPE_CODES = {3: torch.int32, 4: torch.int64, 6: torch.float32}
_ROLES = {
    "index": r"\bIndex\b",
    "mask": r"\bMask\b",
    "operand": r"\b(Tensor|Complex|Numeric)\b",
}
#: A script's tensors are operands, unless it declares one of these types alone.
_SCRIPT_ROLES = {"INT64": "index", "INT32": "", "BOOL": "mask"}
_ONNX_TYPE = r"\b(?:U?INT\d+|B?FLOAT\d*|DOUBLE|BOOL)\b"


@dataclasses.dataclass
class Call:
    """What PyTorch knows about the call that is being translated."""

    op: Any
    #: PyTorch's fake tensors, for their dtype, strides and device: arguments by name, and result.
    fake_arguments: dict[str, Any]
    fake_result: Any
    #: The dtype that operands were promoted to, or else that of the first result.
    dtype: torch.dtype = torch.float32
    writes: dict[str, Any] = dataclasses.field(default_factory=dict)

    def overwrite(self, argument: str, value: Any) -> None:
        """Declare that the operator writes `value` into one of its arguments."""
        self.writes[argument] = value


_current: contextvars.ContextVar[Call] = contextvars.ContextVar("call")


def call() -> Call:
    return _current.get()


def leaves(tree: Any) -> Iterator[Any]:
    if isinstance(tree, list | tuple | dict):
        for branch in tree.values() if isinstance(tree, dict) else tree:
            yield from leaves(branch)
    else:
        yield tree


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    if isinstance(tree, list | tuple):
        return [map_leaves(function, branch) for branch in tree]
    if isinstance(tree, dict):
        return {key: map_leaves(function, branch) for key, branch in tree.items()}
    return function(tree)


@functools.cache
def _defaults(op: Any) -> dict[str, Any]:
    """Every argument of the schema, in order, with its default."""
    defaults = {}
    for argument in op._schema.arguments:
        value = argument.default_value if argument.has_default_value() else inspect.Parameter.empty
        if "ScalarType" in str(argument.real_type) and isinstance(value, int):
            value = _DTYPE_CODES[value]
        defaults[argument.name] = value
    return defaults


def by_name(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The schema's arguments, in its order, with defaults filled in."""
    defaults = _defaults(op)
    return {**defaults, **dict(zip(defaults, args)), **kwargs}


@functools.cache
def _parameters(op: Any, function: Callable[..., Any]) -> dict[str, tuple[str, str]]:
    """For each schema argument that the function takes: its parameter, and that one's role."""
    is_script = isinstance(function, onnxscript.OnnxFunction)
    parameters = inspect.signature(function).parameters
    positional = [p for p in parameters.values() if p.kind == p.POSITIONAL_OR_KEYWORD]
    names, taken = _defaults(op), {}
    for index, argument in enumerate(op._schema.arguments):
        parameter = parameters.get(argument.name)
        if parameter is None and not argument.kwarg_only and index < len(positional):
            if positional[index].name not in names and argument.name not in _INERT:
                parameter = positional[index]
        if parameter is not None:
            annotation = str(parameter.annotation)
            roles = [role for role, pattern in _ROLES.items() if re.search(pattern, annotation)]
            if "Tensor" in str(argument.type) and is_script:
                roles = [
                    _SCRIPT_ROLES.get("".join(set(re.findall(_ONNX_TYPE, annotation))), "operand")
                ]
            elif parameter.annotation is parameter.empty and "Tensor" in str(argument.type):
                roles = ["operand"]
            taken[argument.name] = parameter.name, roles[0] if roles else ""
    return taken


def run(translation: Translation, this: Call, arguments: dict[str, Any]) -> Any:
    """Call the function with the schema's `arguments`. It may decline, with NotImplemented."""
    parameters = _parameters(this.op, translation.function)
    for name, value in arguments.items():
        if name not in parameters and not _may_be_ignored(translation, this.op, name, value):
            raise Refusal(name, f"{value!r} is not implemented", "leave it at its default")
    operands = [name for name, (_, role) in parameters.items() if role == "operand"]
    this.dtype = _compute_dtype(translation, this, [arguments[name] for name in operands])
    bound = {
        parameter: map_leaves(
            functools.partial(_prepared, translation, this, role), arguments[name]
        )
        if role
        else arguments[name]
        for name, (parameter, role) in parameters.items()
    }
    token = _current.set(this)
    try:
        if translation.complex == PARTWISE and is_complex(bound, this.fake_result):
            return _run_partwise(translation, this, bound, {parameters[n][0] for n in operands})
        return _typed(translation, this, translation.function(**bound), this.fake_result)
    finally:
        _current.reset(token)


def _typed(translation: Translation, this: Call, result: Any, fake: Any) -> Any:
    """The result, with the expected type given to an untyped value such as another domain's."""
    if isinstance(result, list | tuple) and isinstance(fake, list | tuple):
        pairs = itertools.zip_longest(result, fake[: len(result)])
        return [_typed(translation, this, *pair) for pair in pairs]
    if not isinstance(fake, torch.Tensor):
        return result
    if isinstance(result, Untyped):
        is_widened = translation.compute == WIDE and wide(fake.dtype) == this.dtype
        dtype = this.dtype if is_widened else fake.dtype
        result = result.typed(dtype.to_real(), [None] * fake.ndim + [2] * fake.is_complex())
    elif not isinstance(translation.function, onnxscript.OnnxFunction):
        return result
    return Complex.unpack(result) if fake.is_complex() else result


def is_complex(arguments: Any, fake_result: Any) -> bool:
    return any(isinstance(x, Complex | complex) for x in leaves(arguments)) or any(
        isinstance(x, torch.Tensor) and x.is_complex() for x in leaves(fake_result)
    )


def _may_be_ignored(translation: Translation, op: Any, name: str, value: Any) -> bool:
    if name in _INERT or (name == "dtype" and translation.compute is not None):
        return True
    return value is None or (not isinstance(value, Tensor) and value == _defaults(op)[name])


def _compute_dtype(translation: Translation, this: Call, operands: list[Any]) -> torch.dtype:
    given = [x for x in leaves(operands) if x is not None]
    results = [x.dtype for x in leaves(this.fake_result) if isinstance(x, torch.Tensor)]
    dtype = common_dtype(given) if translation.compute == COMMON or not results else results[0]
    dtype = wide(dtype) if translation.compute == WIDE else dtype
    if not dtype.is_complex and (found := [x for x in given if isinstance(x, Complex)]):
        return dtype.to_complex() if dtype in (torch.float32, torch.float64) else found[0].dtype
    return dtype


def common_dtype(operands: Sequence[Any]) -> torch.dtype:
    """`torch.result_type`: tensors with axes outrank those without, which outrank numbers."""
    tiers: dict[int, torch.dtype] = {}
    numbers = []
    for x in operands:
        if isinstance(x, Tensor | Complex) and not getattr(x, "weak", False):
            rank = min(x.ndim, 1)
            tiers[rank] = torch.promote_types(tiers.get(rank, x.dtype), x.dtype)
        elif isinstance(x, Tensor):
            numbers.append(torch.zeros((), dtype=x.dtype).item())
        else:
            numbers.append(0 if isinstance(x, Size) else x)
    empties = [torch.empty([0] * rank, dtype=tiers[rank]) for rank in sorted(tiers, reverse=True)]
    dtype = empties[0].dtype if empties else torch.bool
    for other in [*empties[1:], *numbers]:
        dtype = torch.result_type(torch.empty(0, dtype=dtype), other)
    return dtype


def _prepared(translation: Translation, this: Call, role: str, x: Any) -> Any:
    if x is None:
        return None
    if role == "mask":
        return convert(x, torch.bool)
    if role == "index":  # bool and uint8 are masks where PyTorch accepts them as an index
        keep = isinstance(x, Tensor) and x.dtype in (torch.bool, torch.uint8)
        return x if keep else convert(x, torch.int64)
    if not isinstance(x, Tensor | Complex) or getattr(x, "weak", False):
        return constant(x, this.dtype)
    if translation.compute is None:
        return x
    if translation.compute == WIDE and isinstance(x, Tensor) and not x.is_float:
        first = next(leaves(this.fake_result)).dtype  # PyTorch rounds integers to a half type too
        x = x.to(first) if first.is_floating_point else x
    return convert(x, this.dtype)


def _run_partwise(
    translation: Translation, this: Call, bound: dict[str, Any], operands: set[str]
) -> Any:
    if is_complex([value for name, value in bound.items() if name not in operands], None):
        return NotImplemented
    this.dtype = this.dtype.to_real()

    def on(part: str) -> Any:
        def pick(x: Any) -> Any:
            if isinstance(x, Tensor) and part == "imag":
                return full_like(x, 0)
            return getattr(x, part) if isinstance(x, Complex) else x

        picked = {name: map_leaves(pick, bound[name]) for name in operands}
        return translation.function(**{**bound, **picked})

    real = on("real")
    return real if real is NotImplemented else _joined(real, on("imag"), this.fake_result)


def _joined(real: Any, imag: Any, fake: Any) -> Any:
    if isinstance(fake, list | tuple):
        return [_joined(*parts) for parts in zip(real, imag, fake, strict=True)]
    return Complex(real, imag) if isinstance(fake, torch.Tensor) and fake.is_complex() else real
