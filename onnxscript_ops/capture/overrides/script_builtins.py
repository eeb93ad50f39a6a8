"""TorchScript's operators on numbers and containers, in Python, where sizes can stay dynamic."""

from __future__ import annotations

import functools
from math import ceil, floor  # noqa: F401  # for the generated source
from typing import Any

import torch

#: TorchScript holds a dtype as its number.
DTYPES = {
    **dict(enumerate([torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64])),
    **dict(enumerate([torch.float16, torch.float32, torch.float64, torch.complex32], 5)),
    **{9: torch.complex64, 10: torch.complex128, 11: torch.bool, 15: torch.bfloat16},
}
_TYPES: dict[str, Any] = {
    "TensorType": torch.Tensor,
    "IntType": (int, torch.SymInt),
    "FloatType": (float, torch.SymFloat),
    "BoolType": (bool, torch.SymBool),
    "StringType": str,
    "NoneType": type(None),
    "ListType": list,
    "TupleType": tuple,
    "DictType": dict,
}
_BINARY = {
    **{"add": "+", "sub": "-", "mul": "*", "div": "/", "floordiv": "//", "remainder": "%"},
    **{"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="},
    **{"__and__": "&", "__or__": "|", "__xor__": "^", "__is__": "is", "__isnot__": "is not"},
}
_METHODS = "append clear copy extend get insert pop remove reverse setdefault update".split()
#: The Python for each operator, by its name and number of inputs. None stands for any number.
_BUILTINS: dict[tuple[str, int | None], str] = {
    **{(name, 2): f"{{0}} {sign} {{1}}" for name, sign in _BINARY.items()},
    **{(name, 1): f"{{0}}.{name}()" for name in _METHODS},
    **{(name, 2): f"{{0}}.{name}({{1}})" for name in _METHODS},
    **{(name, 3): f"{{0}}.{name}({{1}}, {{2}})" for name in _METHODS},
    **{(name, 1): f"list({{0}}.{name}())" for name in ("keys", "values", "items")},
    **{(name, 1): f"{{0}}.{name}" for name in ("device", "is_cuda", "is_nested", "requires_grad")},
    **{(name, 1): f"_script.{name}({{0}})" for name in ("floor", "ceil")},
    **{(name, 1): "{0}" for name in ("ListUnpack", "TupleUnpack", "unchecked_cast")},
    **{(name, 1): "_script.as_int({0})" for name in ("Int", "IntImplicit")},
    **{(name, 1): "_script.as_float({0})" for name in ("Float", "FloatImplicit")},
    **{(name, 2): "{0}[{1}]" for name in ("__getitem__", "TupleIndex")},
    **{(name, None): "None" for name in ("Uninitialized", "Print", "warn")},
    **{(name, None): "_script.tensor({all})" for name in ("tensor", "as_tensor")},
    ("Bool", 1): "_script.as_bool({0})",
    ("NumToTensor", 1): "_script.as_tensor({0})",
    ("ScalarImplicit", 1): "{0}.item()",
    ("__contains__", 2): "{1} in {0}",
    ("__derive_index", 3): "{1} + {0} * {2}",
    ("__not__", 1): "_script.torch.sym_not({0})",
    ("__range_length", 3): "_script.torch.sym_max(0, -(({0} - {1}) // {2}))",
    ("_set_item", 3): "{0}.__setitem__({1}, {2})",
    ("abs", 1): "abs({0})",
    ("add_", 2): "{0}.__iadd__({1})",
    ("data", 1): "{0}.detach()",
    ("dict", 0): "dict()",
    ("dtype", 1): "_script.code_of({0}.dtype)",
    ("format", None): "str.format({all})",
    ("is_scripting", 0): "True",
    ("len", 1): "_script.length({0})",
    ("list", 1): "list({0})",
    ("max", None): "_script.extreme(_script.torch.sym_max, {all})",
    ("min", None): "_script.extreme(_script.torch.sym_min, {all})",
    ("neg", 1): "-{0}",
    ("pow", 2): "_script.as_float({0}) ** {1}",
    ("shape", 1): "list({0}.shape)",
    ("slice", 4): "{0}[{1}:{2}:{3}]",
    ("sqrt", 1): "_script.torch.sym_sqrt({0})",
    ("tolist", None): "{0}.tolist()",
}
#: Operators that the dispatcher has too, but whose kernels would fix a dynamic size.
_QUERIES: dict[tuple[str, int | None], str] = {
    ("dim", 1): "{0}.ndim",
    ("item", 1): "{0}.item()",
    ("numel", 1): "{0}.numel()",
    ("size", 1): "list({0}.shape)",
    ("size", 2): "{0}.shape[{1}]",
}


def template(kind: str, count: int, takes_tensors: bool) -> str | None:
    namespace, name = kind.split("::")
    table = _QUERIES if takes_tensors else _BUILTINS | _QUERIES
    found = table.get((name, count)) or table.get((name, None))
    return found if namespace in ("aten", "prim") else None


def _number(x: object) -> Any:
    return x.item() if isinstance(x, torch.Tensor) else x


def as_int(x: object) -> Any:
    return torch.sym_int(_number(x.long() if isinstance(x, torch.Tensor) else x))


def as_float(x: object) -> Any:
    return torch.sym_float(_number(x))


def as_bool(x: object) -> Any:
    return _number(x != 0)


def as_tensor(x: Any) -> torch.Tensor:
    is_float = isinstance(x, float | torch.SymFloat)
    dtype = (
        torch.float64 if is_float else torch.bool if is_instance(x, ["BoolType"]) else torch.long
    )
    return torch.scalar_tensor(x, dtype=dtype)


def tensor(
    data: Any, dtype: int | None, device: torch.device | None, requires_grad: bool = False
) -> torch.Tensor:
    make = torch.as_tensor if isinstance(data, torch.Tensor) else torch.tensor
    return make(data, dtype=None if dtype is None else DTYPES[dtype], device=device)


def code_of(dtype: torch.dtype) -> int:
    return next(code for code, other in DTYPES.items() if other == dtype)


def length(x: Any) -> Any:
    return x.shape[0] if isinstance(x, torch.Tensor) else len(x)


def extreme(of_two: Any, *given: Any) -> Any:
    return functools.reduce(of_two, given if given[1:] else given[0])


def is_instance(x: object, kinds: list[str]) -> bool:
    if isinstance(x, bool):
        return "BoolType" in kinds
    return any(isinstance(x, _TYPES[kind]) for kind in kinds)
